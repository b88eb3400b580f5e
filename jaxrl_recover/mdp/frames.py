"""Data frames. pandas is optional, so it is imported only when one is asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame


def side_by_side(
    before: Mapping[str, Any], states: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all the columns in order. A name that the state also has gains a trailing `_`."""

    def free(name: str) -> str:
        return free(f"{name}_") if name in states else name

    first, last = (
        {free(name): column for name, column in ours.items()} for ours in (before, after)
    )
    return {**first, **states, **last}


def data_frame(columns: Mapping[str, Any], index: Any = None) -> "DataFrame":
    """Return a pandas data frame, or raise an `ImportError` that says how to get pandas."""
    try:
        import pandas
    except ImportError:
        raise ImportError("a data frame needs pandas: run `pip install pandas`") from None
    return pandas.DataFrame(columns, index=index)
