"""A fan chart of simulated episodes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.frames import side_by_side
from jaxrl_recover.mdp.simulate import Paths
from jaxrl_recover.plot.axes import axes_or_new, entry_number, whole_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHARES = 0.05, 0.25, 0.5, 0.75, 0.95


def fan(
    paths: Paths,
    ax: "Axes | None" = None,
    *,
    y: int | str = 0,
    label: str | None = None,
    examples: int = 3,
) -> "Axes":
    """Draw the median on each level, within bands that hold 50% and 90% of the episodes.

    An episode that has ended keeps its last state, and has no action or reward. Each call on the
    same Axes takes the next colour.

    Args:
        paths: Of `simulate`.
        ax: None makes a new figure.
        y: A column of `paths.frame()`: an entry of the state, "action" or "reward". A number
            counts from the state's first entry.
        label: For the legend, to tell policies apart.
        examples: How many single episodes to draw as thin lines.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> paths = rr.simulate(key, shop.simulator, lambda h, state: 1)
        >>> rr.plot.fan(paths, y="reward").get_ylabel()
        'reward'
    """
    if not isinstance(paths, Paths):
        raise TypeError(f"paths must be a result of rr.simulate, got {type(paths).__name__}")
    columns, examples = side_by_side({}, *paths.columns()), as_count("examples", examples, 0)
    name = list(columns)[entry_number("y", y, list(columns))]
    running, numbers = np.asarray(paths.running), columns[name].astype(float)
    length, is_state = running.any(axis=0).sum(), numbers.shape != running.shape
    numbers = (
        numbers[:, : length + 1] if is_state else np.where(running, numbers, np.nan)[:, :length]
    )
    if not numbers.size:
        raise ValueError("every episode starts in a terminal state, so none took a step")
    levels, bands = np.arange(numbers.shape[1]), np.nanquantile(numbers, _SHARES, axis=0)
    ax = axes_or_new(ax)
    (median,) = ax.plot(levels, bands[2], linewidth=2, label=label or "Median")
    for inner, text in ((1, "50% of episodes"), (0, "90% of episodes")):
        style: Any = {"color": median.get_color(), "alpha": 0.15 + 0.1 * inner, "linewidth": 0}
        ax.fill_between(
            levels, bands[inner], bands[-1 - inner], label=None if label else text, **style
        )
    ax.plot(levels, numbers[:examples].T, color=median.get_color(), linewidth=0.6, alpha=0.6)
    ax.set(xlabel="Level", ylabel=name)
    whole_ticks(ax, "x")
    ax.legend()
    return ax
