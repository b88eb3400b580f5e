"""What all pictures share. matplotlib is optional, so it is imported only to draw."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl_recover.inputs import as_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None") -> "Axes":
    """Return `ax`, or the Axes of a new figure if it is None."""
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def whole_ticks(ax: "Axes", axis: str) -> None:
    """Put the ticks of the axis "x" or "y" at whole numbers."""
    from matplotlib.ticker import MaxNLocator

    getattr(ax, f"{axis}axis").set_major_locator(MaxNLocator("auto", integer=True))


def entry_number(what: str, entry: int | str, names: Sequence[str]) -> int:
    """Return the place of an entry that is given by its name or its number."""
    if isinstance(entry, str) and entry in names:
        return names.index(entry)
    if isinstance(entry, str) or as_count(what, entry, 0) >= len(names):
        raise ValueError(
            f"{what} must be one of {list(names)!s:.200}, or of the entries below {len(names)}; "
            f"got {entry!r}"
        )
    return int(entry)
