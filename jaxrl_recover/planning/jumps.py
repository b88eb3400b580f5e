"""Whether a simulator's random outcomes jump as its parameters change.

A derivative holds the random draws fixed. So it misses a change in the chance of a discrete
outcome, which under any one key shows only as a jump.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin, begin_at_reset, random_actions
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import choose, flatten_floats, is_key, nonzero, take
from jaxrl_recover.planning.samplers import draw_query


@dataclasses.dataclass(frozen=True)
class JumpTuning:
    """How jumps are searched for.

    Attributes:
        trials: The random lines through the parameters that are bisected.
        batch: How many trials a CPU runs at once.
        halvings: The bisection steps of each trial.
        relative_change: How far a parameter moves, as a share of its size.
        steps: The length of each episode. A parameter may cause a jump through a later state.
    """

    trials: int = 4096
    batch: int = 256
    halvings: int = 14
    relative_change: float = 0.2
    steps: int = 3


def dynamics(sim: Simulator) -> tuple[PyTree, ...]:
    """Return the functions whose leaves `has_jump` moves."""
    return sim.reset, sim.step, sim.terminal


def has_jump(sim: Simulator, marks: tuple[bool, ...], dtype: np.dtype) -> Bool[Array, ""]:
    """Return whether short episodes, under fixed keys, are discontinuous in the marked leaves.

    `marks` has one entry for each leaf of `dynamics(sim)`.
    """
    return bisect_for_jump(sim, marks, dtype, JumpTuning())


@compiled("marks", "dtype", "tuning", level=1)
def bisect_for_jump(
    sim: Simulator, marks: tuple[bool, ...], dtype: np.dtype, tuning: JumpTuning
) -> Bool[Array, ""]:
    """Return whether any random line through the marked leaves crosses a jump.

    Each trial bisects its line, and keeps the half over which the outcome changes more. Only a
    jump does not shrink with the interval.
    """
    signature, (leaves, structure) = find_signature(sim, dtype), jax.tree.flatten(dynamics(sim))
    vector, rebuild = flatten_floats([it for it, mark in zip(leaves, marks, strict=True) if mark])

    def moved_by(change: Array) -> Simulator:
        moved = iter(rebuild(vector + change))
        parts = [next(moved) if mark else it for it, mark in zip(leaves, marks, strict=True)]
        reset, step, terminal = jax.tree.unflatten(structure, parts)
        return replace(sim, reset=reset, step=step, terminal=terminal)

    def trial(key: Array) -> Array:
        level_key, query_key, play_key, line_key = jax.random.split(key, 4)
        h = jax.random.randint(level_key, (), 0, sim.horizon, jnp.int32)
        if sim.locate is None and sim.probe is None:
            states = begin_at_reset(query_key, sim, signature, 1).states
        else:
            states = take(draw_query(query_key, sim, signature, h, homogeneous=False).state, None)
        most = tuning.relative_change
        line = jax.random.uniform(line_key, vector.shape, vector.dtype, -most, most)

        def outcome(place: Array) -> Array:
            moved = moved_by(place * line * nonzero(vector))
            return _outcomes(play_key, moved, signature, h, states, tuning.steps)

        def halve(_: Array, ends: PyTree) -> PyTree:
            low, high = ends
            middle = (place := (low[0] + high[0]) / 2), outcome(place)
            left = jnp.abs(middle[1] - low[1]).sum() > jnp.abs(high[1] - middle[1]).sum()
            return choose(left, (low, middle), (middle, high))

        places = jnp.array([-1, 1], vector.dtype)
        first = jax.lax.map(outcome, places)
        ends = tuple(take((places, first), side) for side in (0, 1))
        (_, low), (_, high) = jax.lax.fori_loop(0, tuning.halvings, halve, ends)
        round_off = 100 * jnp.finfo(dtype).eps * jnp.abs(first).sum()
        return jnp.abs(high - low).sum() > jnp.abs(first[1] - first[0]).sum() / 16 + round_off

    keys = jax.random.split(jax.random.key(0), tuning.trials)
    return jax.lax.map(trial, keys, batch_size=at_once(tuning.batch)).any()


def _outcomes(
    key: Array, sim: Simulator, signature: Signature, h: Int[Array, ""], states: State, steps: int
) -> Float[Array, " k"]:
    """Return a state from `reset` and, under noise, the end of a random episode from `states`."""
    reset_key, action_key, step_key = jax.random.split(key, 3)
    seen: list[PyTree] = [begin_at_reset(reset_key, sim, signature, 1).states]

    def step(offset: Array, episodes: Episodes) -> Episodes:
        action = random_actions(jax.random.fold_in(action_key, offset), sim, signature, 1)
        level = jnp.minimum(h + offset, sim.horizon - 1)
        after = advance(step_key, sim, signature, level, episodes, action)
        return choose(h + offset < sim.horizon, after, episodes)

    if sim.stochastic:  # Without noise, Q itself jumps, and has its derivative everywhere else.
        start = begin(sim, signature, h, states, 1)
        seen.append(jax.lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, start))
    leaves = [it for it in jax.tree.leaves(seen) if not is_key(it)]
    return jnp.concatenate([it.ravel().astype(signature.dtype) for it in leaves])
