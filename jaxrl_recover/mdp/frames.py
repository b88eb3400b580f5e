"""Data frames. pandas is optional, so it is imported only when one is asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


def side_by_side(
    before: Mapping[str, Any], states: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all the columns. The state's keep their names, so one of ours may gain a `_`."""

    def free(name: str) -> str:
        return free(f"{name}_") if name in states else name

    first, last = ({free(name): it for name, it in ours.items()} for ours in (before, after))
    return {**first, **states, **last}


def data_frame(columns: Mapping[str, Any], index: Any = None) -> "DataFrame":
    try:
        import pandas
    except ImportError:
        raise ImportError("a data frame needs pandas: run `pip install pandas`") from None
    return pandas.DataFrame(columns, index=index)
