"""A test, on random segments, of whether the return is concave in the sequence of actions."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Real

from jaxrl_recover._device import power_of_two
from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Ball, Box, Integers, sample_many
from jaxrl_recover.mdp.limits import ends
from jaxrl_recover.mdp.rare_outcomes import sized_work
from jaxrl_recover.mdp.rollouts import advance, begin, begin_at_reset, permitted, stuck
from jaxrl_recover.mdp.simulator import Signature, Simulator, find_signature, with_horizon
from jaxrl_recover.solving.diagnose import Facts

ROUND_OFF = 1024  # A return's, in units of the float type's epsilon times its terms' sizes.
REMEDY = "If step clips an action, give limits in place of the clip"
NO_GRADIENT = "concave=True needs a step and limits that JAX can differentiate in reverse"
_SEGMENTS, _STEPS, _ENDLESS = 1024, 2**20, 64
_FEWEST = 16
# Short segments show what a strong curvature hides from long ones. None has its middle at a round
# number, where a kink may be.
_LENGTHS = 0.97, 0.11, 0.013
_SHOWN = 200  # Numbers of a sequence, in an error.


class _Segments(NamedTuple):
    """Segments between sequences of actions, each on one path of noise.

    An axis of 3 holds the two ends, and then the middle.

    Attributes:
        sizes: The sum of the sizes of all three sequences' rewards.
        limits: Minus the low limit, and the high one.
        feasible: Neither end met empty limits.
        rises: What the gradient at the middle predicts for the way to the second end.
    """

    returns: Float[np.ndarray, "3 n"]
    sizes: Float[np.ndarray, " n"]
    actions: Float[np.ndarray, "horizon 3 n dim"]
    limits: Float[np.ndarray, "horizon 3 n 2 dim"] | None
    feasible: Bool[np.ndarray, " n"]
    rises: Float[np.ndarray, " n"] | None

    @property
    def convexity(self) -> np.ndarray:
        """How far the middle's return is below the mean of the ends'."""
        return self.returns[:2].mean(axis=0) - self.returns[2]


def seems_concave(
    key: jax.Array, sim: Simulator, signature: Signature, budget: int | None
) -> tuple[bool, int]:
    """Return whether no segment shows otherwise, and the steps taken.

    A return that never varies proves nothing, and an episode that may end is taken for a jump.
    """
    sim = with_horizon(sim, _ENDLESS) if sim.horizon is None else sim
    count = min(min(budget or _STEPS, _STEPS) // (3 * sim.horizon), _SEGMENTS)
    if sim.terminal is not None or count < _FEWEST:
        return False, 0
    found = jax.device_get(_segments(key, sim, 1.0, count, signature.dtype, False))
    with np.errstate(invalid="ignore", over="ignore"):
        convex = found.convexity > ROUND_OFF * np.finfo(signature.dtype).eps * found.sizes
    varies = np.any(found.returns[0] != found.returns[1])
    return bool(varies and not convex.any()), 3 * count * sim.horizon


def why_no_concave_bound(sim: Simulator, facts: Facts) -> str | None:
    """Return why gradient penalties cannot bound this problem, or None if they can."""
    if isinstance(sim.actions, Integers):
        return "Integers get one only from a whole table. Give rr.Finite(actions.rows())"
    if not sim.concave:
        return (
            "continuous actions cannot all be tried. Give concave=True if the return is concave "
            "in them, or a Finite grid"
        )
    if not isinstance(sim.actions, Box | Ball):
        return "unbounded actions could gain without limit. Give a Box or a Ball"
    if sim.horizon is None:
        return "continuous actions get one only with a horizon"
    if sim.terminal is not None:
        return "the return may jump where terminal ends an episode. Give rewards of 0 there instead"
    if facts.on_host:
        return NO_GRADIENT
    try:
        segments = partial(_segments, count=_FEWEST, dtype=facts.signature.dtype, claimed=True)
        jax.eval_shape(segments, jax.eval_shape(jax.random.key, 0), sim, 1.0)
    except (ValueError, NotImplementedError):  # A callback, or a loop of no fixed length.
        return NO_GRADIENT
    return None


def check_concave(key: jax.Array, sim: Simulator, facts: Facts, budget: int | None) -> int:
    """Test a claim of `concave=True` that a bound will rest on. Return the steps taken.

    A counterexample raises `ValueError`. A budget too small for the test pays for no bound either.
    """
    if not sim.concave or why_no_concave_bound(sim, facts):
        return 0
    each, dtype = 3 * len(_LENGTHS) * sim.horizon, facts.signature.dtype
    count = np.clip(sized_work(_STEPS, facts.signature) // (3 * sim.horizon), _FEWEST, _SEGMENTS)
    if (count := min(count, (budget or 2**62) // (10 * each))) < _FEWEST:
        return 0
    count = power_of_two(count)  # Like budgets share a program.
    for number, length in enumerate(_LENGTHS):
        found = _segments(jax.random.fold_in(key, number), sim, length, count, dtype, True)
        with np.errstate(invalid="ignore", over="ignore"):
            fault = _counterexample(jax.device_get(found), ROUND_OFF * np.finfo(dtype).eps)
        if fault:
            raise ValueError(f"concave=True is refused. On one path of noise, {fault}")
    return count * each


def _counterexample(found: _Segments, round_off: float) -> str | None:
    """Describe the segment that most clearly breaks the claim, if any does."""

    def worst(excess: np.ndarray) -> tuple[int, ...] | None:
        excess = np.nan_to_num(np.where(found.feasible, excess, 0), posinf=0)
        return np.unravel_index(excess.argmax(), excess.shape) if excess.max() > 1 else None  # type: ignore[return-value]

    def sequences(number: int, levels: int | None = None) -> str:
        first, second = (_shown(found.actions[:levels, it, number]) for it in (0, 1))
        return f"take the two sequences of actions\n  {first}\n  {second}\n"

    if found.limits is not None:
        limits = np.moveaxis(found.limits, 2, -1)  # (H, 3, 2, dim, n)
        sizes = np.abs(np.nan_to_num(limits)).max(axis=(0, 1, 2, 4), keepdims=True)[0, 0]
        if at := worst((limits[:, :2].mean(axis=1) - limits[:, 2]) / (round_off * sizes)):
            h, side, entry, number = at
            first, second, middle = (2 * side - 1) * limits[h, :, side, entry, number]
            return (
                f"{sequences(number, h)}Then the {('low', 'high')[side]} limit of entry {entry} at "
                f"level {h} is {first:.6g} and {second:.6g}, but {middle:.6g} for the sequence "
                "halfway between. Give limits that are affine in earlier actions, or concave=False."
            )
    # One path's rewards may be small by chance, and the simulator's round-off is not.
    sizes = np.where(np.isfinite(found.sizes), found.sizes, 0)
    tolerance = round_off * np.maximum(found.sizes, np.median(sizes))
    first, second, middle = found.returns
    if at := worst(found.convexity / tolerance):
        return (
            f"{sequences(*at)}They return {first[at]:.6g} and {second[at]:.6g}, but the sequence "
            f"halfway between returns {middle[at]:.6g}, which is less than their mean. {REMEDY}. "
            "Otherwise give concave=False."
        )
    assert found.rises is not None
    low, high = second - middle, middle - first
    if at := worst(np.maximum(low - found.rises, found.rises - high) / (2 * tolerance)):
        return (
            f"{sequences(*at)}The return rises by {high[at]:.6g} over the first half of the way "
            f"between them and by {low[at]:.6g} over the second, but its gradient at the middle "
            f"gives {found.rises[at]:.6g}. So the return is not concave, or step has a "
            f"stop_gradient or a wrong custom derivative. {REMEDY}. Otherwise give concave=False."
        )
    return None


def _shown(actions: Real[np.ndarray, "levels dim"]) -> str:
    """Return a sequence of actions on one line."""
    rows = actions[:, 0] if actions.shape[1] == 1 else actions
    text = np.array2string(rows, precision=6, separator=", ", threshold=_SHOWN)
    return " ".join(text.split())


@compiled("count", "dtype", "claimed", level=0)
def _segments(
    key: jax.Array, sim: Simulator, length: float, count: int, dtype: np.dtype, claimed: bool
) -> _Segments:
    """Play two feasible sequences and their mean. If concavity is `claimed`, give every field.

    Random actions are held for a while, and are often on the boundary. The two sequences differ on
    a few steps, or on all. The second goes the share `length` of the way to other such actions.
    """
    signature, horizon = find_signature(sim, dtype), sim.horizon
    start_key, pool_key, step_key = jax.random.split(key, 3)
    pool = sample_many(pool_key, sim.actions, 2 * count, dtype)
    pool = jax.vmap(sim.actions.project)(1.5 * pool - pool.mean(axis=0) / 2)
    numbers = np.arange(count, dtype=np.int32)
    lasting, gaps = (horizon ** (it / 8) for it in (numbers % 8, numbers // 8 % 9))
    spans, phases = (jnp.asarray(it, jnp.float32) for it in (lasting, numbers / count))
    rest = 1 - jnp.asarray(length, pool.dtype)
    starts = begin_at_reset(start_key, sim, signature, count).states
    starts = jax.tree.map(lambda it: jnp.concatenate([it] * 3), starts)
    start = begin(sim, signature, jnp.int32(0), starts, 3 * count)

    def level(shifts: jax.Array, episodes: PyTree, h: jax.Array) -> PyTree:
        changes = (h.astype(jnp.float32) / spans + phases).astype(jnp.int32)
        row = (numbers + 7919 * changes * (2 * numbers + 1)) % count
        differs, states = (h + numbers) % gaps.astype(np.int32) == 0, episodes.states
        fixed = jax.lax.stop_gradient(states)
        wanted = jnp.vstack([pool[row], pool[jnp.where(differs, row + count, row)], pool[row]])
        first, second, _ = permitted(sim, h, fixed, wanted).reshape(3, count, -1)
        wanted = jnp.vstack([first, second + rest * (first - second), first])
        first, second, _ = permitted(sim, h, fixed, wanted).reshape(3, count, -1)
        actions = permitted(sim, h, fixed, jnp.vstack([first, second, (first + second) / 2]))
        actions = actions.at[2 * count :].add(shifts[:, None] * (second - first) / 2)
        keys = jnp.tile(jax.random.split(jax.random.fold_in(step_key, h), count), 3)
        after = advance(keys, sim, signature, h, episodes, actions, since=0)
        limits = None
        if claimed and sim.limits is not None and isinstance(sim.actions, Box):
            low, high = jax.vmap(partial(ends, sim.actions, sim.limits, h))(states)
            limits = jnp.stack([-low, high], axis=1)
        seen = jnp.abs(after.returns - episodes.returns), actions, limits, stuck(sim, h, episodes)
        return after, jax.tree.map(lambda it: it.reshape(3, count, *it.shape[1:]), seen)

    def play(shifts: jax.Array) -> tuple[jax.Array, _Segments]:
        levels = jnp.arange(horizon, dtype=jnp.int32)
        end, seen = jax.lax.scan(jax.checkpoint(partial(level, shifts)), start, levels)
        sizes, actions, limits, empty = seen
        returns: PyTree = end.returns.reshape(3, count)
        feasible = ~empty[:, :2].any(axis=(0, 1))
        found = _Segments(returns, sizes.sum(axis=(0, 1)), actions, limits, feasible, None)
        return returns[2].sum(), found

    if not claimed:
        return play(jnp.zeros(count, pool.dtype))[1]
    rises, found = jax.grad(play, has_aux=True)(jnp.zeros(count, pool.dtype))
    return found._replace(rises=rises)
