"""A policy's actions and values, against entries of the observation."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped

from jaxrl_recover.actions import ActionSet, Finite, Integers
from jaxrl_recover.mdp.layout import action_layout
from jaxrl_recover.mdp.simulator import as_level
from jaxrl_recover.plot.axes import axes_or_new, entry_number, whole_ticks
from jaxrl_recover.plot.grid import Axis, Grid, Limits, Point
from jaxrl_recover.solving.result import LoggedResult, SolveResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEW_ACTIONS = 16  # Each gets a colour of its own.
_DASHES = "-", "--", ":", "-."  # Levels often agree, and their lines must still show.


def policy(
    result: SolveResult,
    ax: "Axes | None" = None,
    *,
    h: int | None = None,
    x: Axis | None = None,
    y: Axis | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
    at: Point = None,
    names: Sequence[str] | None = None,
    entry: int = 0,
) -> "Axes":
    """Draw a map of the policy's action, such as an exercise boundary or an order for a stock.

    Args:
        result: Of `solve` or `solve_logged`.
        ax: None makes a new figure.
        h: The level, unless it is an axis. None is the middle one.
        x: An entry of the observation, by number or name, or "h". None is the first that varies.
        y: Likewise. None is the second. With only one, it is drawn against the level.
        xlim: None is a little more than the range in which the policy's episodes go.
        ylim: Likewise.
        at: The other entries: an observation, or a dict of some by name. None is their medians.
        names: Of the observation's entries. None is the names in a dict or a named tuple.
        entry: The one to show, of an action that is a vector.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.policy(result, h=0, names=["Stock", "On its way"]).get_xlabel()
        'Stock'
    """
    grid = Grid(result, h, (x, y), (xlim, ylim), at, names)
    actions = _actions_of(result)
    title, shown = _title(actions, entry), _chosen(grid, actions, entry)
    if not isinstance(actions, Finite):
        return grid.draw(ax, shown, title)
    listed = np.unique(np.reshape(actions.array, (len(actions.array), -1))[:, entry])
    return grid.draw(ax, shown, title, listed if len(listed) <= _FEW_ACTIONS else None)


def value(
    result: SolveResult,
    ax: "Axes | None" = None,
    *,
    h: int | None = None,
    x: Axis | None = None,
    y: Axis | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
    at: Point = None,
    names: Sequence[str] | None = None,
) -> "Axes":
    """Draw a map of the estimated value. The arguments are those of `policy`.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.value(result, h=0, names=["Stock", "On its way"]).get_ylabel()
        'On its way'
    """
    grid = Grid(result, h, (x, y), (xlim, ylim), at, names)
    shown = grid.evaluate(lambda policy, h, state: policy.q(h, state, policy(h, state)))
    return grid.draw(ax, shown, "Estimated value")


def action(
    result: SolveResult,
    ax: "Axes | None" = None,
    *,
    h: int | Sequence[int] | None = None,
    x: Axis | None = None,
    xlim: Limits = None,
    at: Point = None,
    names: Sequence[str] | None = None,
    entry: int = 0,
) -> "Axes":
    """Draw the action against one entry of the observation, with a line for each level in `h`.

    With no `h`, those are the first, the middle and the last. The other arguments are those of
    `policy`.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> len(rr.plot.action(result, h=[0, 1], x="Stock", names=["Stock"]).lines)
        2
    """
    grid, actions = Grid(result, None, (x,), (xlim,), at, names), _actions_of(result)
    horizon, title = result.policy.horizon, _title(actions, entry)
    ((axis, ticks),) = grid.ticks.items()
    usual = np.unique([0, (horizon or 0) // 2, (horizon or 1) - 1])
    levels = [int(as_level(level, horizon)) for level in np.ravel(usual if h is None else h)]
    if axis != "h":
        grid.ticks["h"] = np.array(levels)
    lines = np.atleast_2d(_chosen(grid, actions, entry))
    ax, discrete = axes_or_new(ax), isinstance(actions, Finite | Integers)
    for level, line, dashes in zip(levels, lines, itertools.cycle(_DASHES), strict=False):
        label = f"Level {level}" if horizon and axis != "h" else None
        ax.plot(ticks, line, dashes, label=label, drawstyle="steps-mid" if discrete else "default")
    grid.ticks = {axis: ticks}
    grid.label(ax, title)
    if discrete and not np.any(lines % 1 > 0):
        whole_ticks(ax, "y")
    if horizon and axis != "h":
        ax.legend()
    return ax


def _actions_of(result: SolveResult) -> ActionSet:
    return result.policy.actions if isinstance(result, LoggedResult) else result.policy.action_set


def _title(actions: ActionSet, entry: int) -> str:
    names = action_layout(actions, float).columns
    entry = entry + len(names) if -len(names) <= entry < 0 else entry
    return names[entry_number("entry", entry, names)].capitalize()


def _chosen(grid: Grid, actions: ActionSet, entry: int) -> Shaped[np.ndarray, "..."]:
    """Return one entry of the policy's action, and NaN in a state where none is allowed."""
    found = grid.evaluate(lambda policy, h, state: jnp.ravel(policy(h, state))[entry])
    if isinstance(actions, Finite):
        return np.where(np.isin(found, actions.array), found, np.nan)
    if isinstance(actions, Integers):
        return np.where(found >= np.min(actions.low), found, np.nan)
    return found
