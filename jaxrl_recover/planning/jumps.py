"""Whether a simulator's random outcomes jump as its parameters change.

A derivative holds the random draws fixed. So it misses a change in the chance of a discrete
outcome, which under any one key shows only as a jump.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin, begin_at_reset, random_actions
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import choose, flatten_floats, nonzero, take
from jaxrl_recover.planning.samplers import draw_query

_TRIALS, _AT_ONCE, _HALVINGS = 4096, 256, 14
_REACH = 0.2  # How far a parameter moves, beside its size.
_STEPS = 3  # A parameter may cause a jump through the state that it leads to.


def dynamics(sim: Simulator) -> tuple[PyTree, ...]:
    """Return the functions whose leaves `has_jump` moves."""
    return sim.reset, sim.step, sim.terminal


@compiled("marks", "dtype", level=1)
def has_jump(sim: Simulator, marks: tuple[bool, ...], dtype: np.dtype) -> jax.Array:
    """Whether short episodes, under fixed keys, are discontinuous in the marked leaves.

    Each trial bisects a random line through those leaves, and keeps the half with the larger
    change. Only a jump does not shrink with the interval.
    """
    signature, (leaves, structure) = find_signature(sim, dtype), jax.tree.flatten(dynamics(sim))
    vector, rebuild = flatten_floats([it for it, mark in zip(leaves, marks, strict=True) if mark])

    def moved_by(change: jax.Array) -> Simulator:
        moved = iter(rebuild(vector + change))
        parts = [next(moved) if mark else it for it, mark in zip(leaves, marks, strict=True)]
        reset, step, terminal = jax.tree.unflatten(structure, parts)
        return replace(sim, reset=reset, step=step, terminal=terminal)

    def trial(key: jax.Array) -> jax.Array:
        level_key, query_key, play_key, line_key = jax.random.split(key, 4)
        h = jax.random.randint(level_key, (), 0, sim.horizon, jnp.int32)
        if sim.locate is None and sim.probe is None:
            states = begin_at_reset(query_key, sim, signature, 1).states
        else:
            states = take(draw_query(query_key, sim, signature, h, homogeneous=False).state, None)
        line = jax.random.uniform(line_key, vector.shape, vector.dtype, -_REACH, _REACH)

        def outcome(place: jax.Array) -> jax.Array:
            moved = moved_by(place * line * nonzero(vector))
            return _play(play_key, moved, signature, h, states)

        def halve(_: jax.Array, ends: PyTree) -> PyTree:
            low, high = ends
            middle = (place := (low[0] + high[0]) / 2), outcome(place)
            left = jnp.abs(middle[1] - low[1]).sum() > jnp.abs(high[1] - middle[1]).sum()
            return choose(left, (low, middle), (middle, high))

        places = jnp.array([-1, 1], vector.dtype)
        first = jax.lax.map(outcome, places)
        ends = tuple(take((places, first), side) for side in (0, 1))
        (_, low), (_, high) = jax.lax.fori_loop(0, _HALVINGS, halve, ends)
        round_off = 100 * jnp.finfo(dtype).eps * jnp.abs(first).sum()
        return jnp.abs(high - low).sum() > jnp.abs(first[1] - first[0]).sum() / 16 + round_off

    keys = jax.random.split(jax.random.key(0), _TRIALS)
    return jax.lax.map(trial, keys, batch_size=at_once(_AT_ONCE)).any()


def _play(
    key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array, states: State
) -> jax.Array:
    """Return as one vector a start, and under noise what random actions make of one given state."""
    reset_key, action_key, step_key = jax.random.split(key, 3)
    seen: list[PyTree] = [begin_at_reset(reset_key, sim, signature, 1).states]

    def step(offset: jax.Array, episodes: Episodes) -> Episodes:
        action = random_actions(jax.random.fold_in(action_key, offset), sim, signature, 1)
        level = jnp.minimum(h + offset, sim.horizon - 1)
        after = advance(step_key, sim, signature, level, episodes, action)
        return choose(h + offset < sim.horizon, after, episodes)

    if sim.stochastic:  # Without noise, Q itself jumps, and has its derivative everywhere else.
        start = begin(sim, signature, h, states, 1)
        seen.append(jax.lax.fori_loop(jnp.int32(0), jnp.int32(_STEPS), step, start))
    leaves = [
        it for it in jax.tree.leaves(seen) if not jnp.issubdtype(it.dtype, jax.dtypes.prng_key)
    ]
    return jnp.concatenate([it.ravel().astype(signature.dtype) for it in leaves])
