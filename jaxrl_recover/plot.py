"""Pictures of a fit or of a solve. Each takes and returns Axes. They need the `plot` extra."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import Numbers, as_count, as_floats
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.result import Certificate, LoggedResult, SolveResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["history", "policy", "progress", "value"]

Axis: TypeAlias = int | Literal["h"]
"""An entry of the observation, or the level."""
Limits: TypeAlias = tuple[float, float] | None

_POINTS, _WHOLE_NUMBERS = 160, 64
_MARGIN = 0.12  # A policy that stops goes no further than its boundary, which should show.
_FEW_ACTIONS = 16  # Each gets a colour of its own.


def policy(
    result: SolveResult,
    ax: "Axes | None" = None,
    *,
    h: int | None = None,
    x: Axis | None = None,
    y: Axis | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
    at: Numbers | None = None,
    names: Sequence[str] | None = None,
    entry: int = 0,
) -> "Axes":
    """A map of the policy's action, such as an exercise boundary or the order for each stock.

    Args:
        result: Of `solve` or `solve_logged`.
        ax: None makes a new figure.
        h: The level, unless it is an axis. None is the middle one.
        x: An entry of the observation, or "h". None is the first entry that varies.
        y: Likewise. None is the second. With only one, it is drawn against the level.
        xlim: None is a little more than the range in which the policy's episodes go.
        ylim: Likewise.
        at: The observation that gives the other entries. None is their medians.
        names: Of the observation's entries, for the labels.
        entry: The one to show, of an action that is a vector.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.policy(result, h=0, names=["Stock", "On its way"]).get_xlabel()
        'Stock'
    """
    grid = _Grid(result, h, (x, y), (xlim, ylim), at, names)
    shown = grid.evaluate(lambda policy, h, state: jnp.ravel(policy(h, state))[entry])
    actions = result.policy.actions if grid.logged else result.policy.action_set
    if not isinstance(actions, Finite):
        return grid.draw(ax, shown, "Action")
    listed = np.unique(np.reshape(actions.array, (len(actions.array), -1))[:, entry])
    return grid.draw(ax, shown, "Action", listed if len(listed) <= _FEW_ACTIONS else None)


def value(
    result: SolveResult,
    ax: "Axes | None" = None,
    *,
    h: int | None = None,
    x: Axis | None = None,
    y: Axis | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
    at: Numbers | None = None,
    names: Sequence[str] | None = None,
) -> "Axes":
    """A map of the estimated value. The arguments are those of `policy`.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.value(result, h=0, names=["Stock", "On its way"]).get_ylabel()
        'On its way'
    """
    grid = _Grid(result, h, (x, y), (xlim, ylim), at, names)
    shown = grid.evaluate(lambda policy, h, state: policy.q(h, state, policy(h, state)))
    return grid.draw(ax, shown, "Estimated value")


def progress(result: Certificate, ax: "Axes | None" = None) -> "Axes":
    """The return after each pass, and then the value and the bound at each look.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> rr.plot.progress(result).has_data()
        True
    """
    if not isinstance(result, Certificate):
        raise TypeError(f"result must be one of solve or certify, got {type(result).__name__}")
    passes, looks = np.asarray(getattr(result, "pass_values", ())), np.asarray(result.looks)
    ax, labels = _axes(ax), [f"pass {it + 1}" for it in range(len(passes))]
    labels += [f"look {it + 1}" for it in range(len(looks))] or ["final"]
    places = np.arange(len(passes), len(labels))
    if len(passes):
        ax.plot(passes, "o:", color="0.55", label="Return, on the episodes that chose")
    values = looks[:, 1] if len(looks) else [float(result.value.mean)]
    ax.plot(places, values, "o-", color="C0", label="Value")
    ax.errorbar(places[-1], values[-1], 2 * float(result.value.stderr), color="C0", capsize=4)
    if len(looks):
        ax.plot(places, looks[:, 2], "v-", color="C1", label="Bound on the optimum")
        ax.fill_between(places, values, looks[:, 2], color="C1", alpha=0.15)
    ax.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
    ax.set_ylabel("Return")
    ax.legend()
    return ax


def history(fit: Fit, ax: "Axes | None" = None) -> "Axes":
    """The residual after each step of a fit, in one colour for each stage.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> rr.plot.history(rr.recover(key, rr.Polynomial(2), x, x[:, 0] * x[:, 1])).get_yscale()
        'log'
    """
    if not isinstance(fit, Fit) or fit.history is None:
        raise TypeError("fit must be one of recover or select, which keep a history")
    ax, done = _axes(ax), 0
    for stage in fit.history:
        steps, residuals = fit.history[stage]
        colour = f"C{fit.history.stages.index(stage)}"
        ax.plot(done + steps, residuals, ".-", color=colour, label=stage)
        done += steps[-1] + 1
    ax.set(xlabel="Step", ylabel="Relative residual", yscale="log")
    if done:
        ax.legend()
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _ticks(low: float, middle: float, high: float, ends: Limits) -> np.ndarray:
    first, last = (low, high) if ends is None else ends
    if not np.any(np.array([low, middle, high]) % 1) and last - first <= _WHOLE_NUMBERS:
        return np.arange(np.ceil(first), last + 1)
    margin = _MARGIN * (last - first) * (ends is None)
    return np.linspace(first - margin, last + margin, _POINTS)


class _Grid:
    """Levels and observations along one axis or two."""

    def __init__(
        self,
        result: SolveResult,
        h: int | None,
        axes: Sequence[Axis | None],
        limits: Sequence[Limits],
        at: Numbers | None,
        names: Sequence[str] | None,
    ) -> None:
        if not isinstance(result, SolveResult):
            raise TypeError(f"result must be one of solve, got {type(result).__name__}")
        self.policy, self.logged = result.policy, isinstance(result, LoggedResult)
        (low, middle, high), horizon = np.asarray(result.region), result.policy.horizon
        self.at = middle if at is None else np.ravel(as_floats("at", at))
        self.names = [f"Entry {it}" for it in range(len(low))] if names is None else list(names)
        if len(self.at) != len(low) or len(self.names) > len(low):
            raise ValueError(f"at and names are for an observation's {len(low)} entries")
        self.h = int(as_level((horizon or 0) // 2 if h is None else h, horizon))
        spare: list[Axis] = [int(it) for it in np.flatnonzero(high > low)] or [0]
        if horizon and horizon > 1 and h is None:
            spare.insert(0 if len(spare) == 1 else len(spare), "h")
        unused = iter(it for it in spare if it not in axes)
        chosen = [next(unused, None) if it is None else it for it in axes]
        self.ticks: dict[Axis, np.ndarray] = {}
        for axis, ends in zip(chosen, limits, strict=True):
            if axis == "h":
                self.ticks[axis] = np.unique(np.linspace(0, (horizon or 1) - 1, _POINTS).round())
            elif axis is not None:
                if as_count("x and y", axis, 0) >= len(low):
                    raise ValueError(f'x and y must be "h" or entries below {len(low)}, got {axis}')
                self.ticks[axis] = _ticks(low[axis], middle[axis], high[axis], ends)

    def evaluate(self, function: Callable[..., jax.Array]) -> np.ndarray:
        mesh = dict(zip(self.ticks, np.meshgrid(*self.ticks.values()), strict=True))
        shape = next(iter(mesh.values())).shape
        levels = np.broadcast_to(mesh.pop("h", self.h), shape).astype(np.int32).ravel()
        seen = np.tile(self.at, (len(levels), 1))
        for axis, numbers in mesh.items():
            seen[:, int(axis)] = numbers.ravel()
        policy, as_state = self._on_observations()
        each = jax.vmap(lambda h, row: function(policy, h, as_state(row)))
        return np.asarray(jax.jit(each)(levels, seen)).reshape(shape)

    def _on_observations(self) -> tuple[object, Callable[[jax.Array], State]]:
        """A mask, limits or a rule needs a state, rebuilt if the observation is all of it."""
        reader = self.policy.reader
        if not (reader.allowed or reader.limits or isinstance(self.policy, RulePolicy)):
            bare = replace(reader, observe=None, terminal=None, layout=None)
            return replace(self.policy, reader=bare), lambda row: row
        if reader.observe is not None or reader.layout is None:
            raise ValueError(
                "a policy with allowed or limits, or a rule given as start, needs whole states. It "
                "is drawn only if it has no observe, and was not loaded"
            )
        leaves, structure = reader.layout

        def as_state(row: jax.Array) -> State:
            parts = jnp.split(row, np.cumsum([it.size for it in leaves])[:-1])
            typed = (
                it.reshape(like.shape).astype(like.dtype)
                for it, like in zip(parts, leaves, strict=True)
            )
            return structure.unflatten(typed)

        return self.policy, as_state

    def draw(
        self, ax: "Axes | None", shown: np.ndarray, title: str, listed: np.ndarray | None = None
    ) -> "Axes":
        from matplotlib import colormaps

        ax = _axes(ax)
        labels = [
            "Level" if it == "h" else dict(enumerate(self.names)).get(it, f"Entry {it}")
            for it in self.ticks
        ]
        if self.policy.horizon and "h" not in self.ticks:
            ax.set_title(f"Level {self.h}")
        ax.set(xlabel=labels[0], ylabel=[*labels, title][1])
        if shown.ndim == 1:
            ax.plot(*self.ticks.values(), shown)
        elif listed is None:
            mesh = ax.pcolormesh(*self.ticks.values(), shown, shading="nearest")
            ax.figure.colorbar(mesh, ax=ax, label=title)
        else:
            colours, count = colormaps["viridis"].resampled(len(listed)), len(listed)
            ranks = np.searchsorted(listed, shown)
            scale: dict[str, Any] = {"cmap": colours, "vmin": -0.5, "vmax": count - 0.5}
            mesh = ax.pcolormesh(*self.ticks.values(), ranks, shading="nearest", **scale)
            bar = ax.figure.colorbar(mesh, ax=ax, label=title)
            bar.set_ticks(range(count), labels=[f"{it:g}" for it in listed])
        return ax
