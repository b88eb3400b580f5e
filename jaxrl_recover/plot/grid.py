"""Levels and observations along one axis or two, and a policy's answers there."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Real, Shaped

from jaxrl_recover._jax import replace
from jaxrl_recover.inputs import Numbers, as_floats
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.numerics.arrays import is_key
from jaxrl_recover.plot.axes import axes_or_new, entry_number, whole_ticks
from jaxrl_recover.solving.listing import observed_names
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.result import SolveResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Axis: TypeAlias = int | str
"""An entry of the observation, by its number or its name, or "h" for the level."""
Limits: TypeAlias = tuple[float, float] | None
Point: TypeAlias = Numbers | Mapping[str, float] | None
"""An observation, or some of its entries by name."""

_POINTS, _WHOLE_NUMBERS = 160, 64
_MARGIN = 0.12  # A policy that stops goes no further than its boundary, which should show.


def _ticks(low: float, middle: float, high: float, ends: Limits) -> Real[np.ndarray, " ticks"]:
    """Return the points along one axis: whole numbers if the entry takes few of those."""
    first, last = (low, high) if ends is None else ends
    if not np.any(np.array([low, middle, high]) % 1) and last - first <= _WHOLE_NUMBERS:
        return np.arange(np.ceil(first), last + 1)
    margin = _MARGIN * (last - first) * (ends is None)
    return np.linspace(first - margin, last + margin, _POINTS)


class Grid:
    """The points at which a policy is drawn. `ticks` has the numbers along each axis.

    The arguments are those of `plot.policy`.
    """

    def __init__(
        self,
        result: SolveResult,
        h: int | None,
        axes: Sequence[Axis | None],
        limits: Sequence[Limits],
        at: Point,
        names: Sequence[str] | None,
    ) -> None:
        if not isinstance(result, SolveResult):
            raise TypeError(f"result must be one of solve, got {type(result).__name__}")
        self.policy, (low, middle, high) = result.policy, np.asarray(result.region)
        horizon, own = self.policy.horizon, observed_names(self.policy)
        given = list(names or ())
        base = middle if isinstance(at, Mapping | None) else as_floats("at", at)
        self.at = np.array(base).ravel()
        if len(given) > len(own) or len(self.at) != len(own):
            raise ValueError(f"at and names are for an observation's {len(own)} entries")
        named = getattr(self.policy, "columns", None) or self.policy.reader.seen.is_named
        shown = own if named else [f"Entry {entry}" for entry in range(len(own))]
        self.names = [*given, *shown[len(given) :]]

        def number(what: str, entry: Axis) -> int:
            return entry_number(what, entry, self.names if entry in given else own)

        for name, value in at.items() if isinstance(at, Mapping) else ():
            self.at[number("each name in at", name)] = as_floats("at", value)
        what = 'x and y, unless "h",'
        axes = [axis if axis in (None, "h") else number(what, axis) for axis in axes]
        self.h = int(as_level((horizon or 0) // 2 if h is None else h, horizon))
        spare: list[Axis] = [*map(int, np.flatnonzero(high > low))] or [0]
        if horizon and horizon > 1 and h is None and len(axes) > 1:
            spare.insert(0 if len(spare) == 1 else len(spare), "h")
        unused = (axis for axis in spare if axis not in axes)
        chosen = [next(unused, None) if axis is None else axis for axis in axes]
        self.ticks: dict[Axis, np.ndarray] = {}
        for axis, ends in zip(chosen, limits, strict=True):
            if axis == "h":
                self.ticks[axis] = np.unique(np.linspace(0, (horizon or 1) - 1, _POINTS).round())
            elif axis is not None:
                self.ticks[axis] = _ticks(low[axis], middle[axis], high[axis], ends)

    def evaluate(self, function: Callable[..., jax.Array]) -> Shaped[np.ndarray, "..."]:
        """Return `function(policy, h, state)` everywhere, with the last axis along x."""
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
        """Return a policy, and the function that turns an observation into what it takes.

        A mask, limits or a rule needs a state, which is rebuilt if the observation is all of it.
        """
        reader = self.policy.reader
        if not (reader.allowed or reader.limits or isinstance(self.policy, RulePolicy)):
            return replace(self.policy, reader=reader.bare()), lambda row: row
        if reader.observe is not None or (layout := reader.layout) is None:
            raise ValueError(
                "a policy with allowed or limits, or a rule given as start, needs whole states. It "
                "is drawn only if it has no observe, and is not from an older file"
            )

        def as_state(row: jax.Array) -> State:
            parts = zip(layout.split(row), layout.leaves, strict=True)
            return layout.structure.unflatten(
                part if is_key(part) else part.astype(like.dtype) for part, like in parts
            )

        return self.policy, as_state

    def label(self, ax: "Axes", title: str) -> None:
        """Name the axes. With only one, `title` is for the other."""
        labels = ["Level" if axis == "h" else self.names[int(axis)] for axis in self.ticks]
        ax.set(xlabel=labels[0], ylabel=[*labels, title][1])
        for axis, ticks in zip("xy", self.ticks.values(), strict=False):
            if not np.any(ticks % 1):
                whole_ticks(ax, axis)

    def draw(
        self,
        ax: "Axes | None",
        shown: Shaped[np.ndarray, "..."],
        title: str,
        listed: Shaped[np.ndarray, " actions"] | None = None,
    ) -> "Axes":
        """Draw a line or a map of `shown`. Each of the `listed` actions gets its own colour."""
        from matplotlib import colormaps

        ax = axes_or_new(ax)
        self.label(ax, title)
        if self.policy.horizon and "h" not in self.ticks:
            ax.set_title(f"Level {self.h}")
        if shown.ndim == 1:
            ax.plot(*self.ticks.values(), shown)
        elif listed is None:
            mesh = ax.pcolormesh(*self.ticks.values(), shown, shading="nearest")
            ax.figure.colorbar(mesh, ax=ax, label=title)
        else:
            colours, count = colormaps["viridis"].resampled(len(listed)), len(listed)
            ranks = np.where(np.isnan(shown), np.nan, np.searchsorted(listed, shown))
            scale: dict[str, Any] = {"cmap": colours, "vmin": -0.5, "vmax": count - 0.5}
            mesh = ax.pcolormesh(*self.ticks.values(), ranks, shading="nearest", **scale)
            bar = ax.figure.colorbar(mesh, ax=ax, label=title)
            bar.set_ticks(range(count), labels=[f"{action:g}" for action in listed])
        return ax
