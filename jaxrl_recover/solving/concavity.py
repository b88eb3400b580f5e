"""A test, on random segments, of whether the return is concave in the sequence of actions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import sample_many
from jaxrl_recover.mdp.rollouts import advance, begin, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import Signature, Simulator, find_signature, with_horizon

_SEGMENTS, _STEPS, _ENDLESS = 1024, 2**20, 64
_FEWEST = 16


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
    (first, second, middle), sizes = jax.device_get(_segments(key, sim, count, signature.dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        sag = (first + second) / 2 - middle
        convex = sag > 1024 * np.finfo(signature.dtype).eps * sizes.sum(axis=0)
    return bool(np.any(first != second) and not convex.any()), 3 * count * sim.horizon


@compiled("count", "dtype", level=0)
def _segments(key: jax.Array, sim: Simulator, count: int, dtype: np.dtype) -> PyTree:
    """Return the returns of two sequences and their mean on the same noise, (3, count).

    Also return the sums of the rewards' sizes. Random actions are held for a while, and are often
    on the boundary. The two sequences differ on a few steps, or on all.
    """
    signature, horizon = find_signature(sim, dtype), sim.horizon
    start_key, pool_key, step_key = jax.random.split(key, 3)
    pool = sample_many(pool_key, sim.actions, 2 * count, dtype)
    pool = jax.vmap(sim.actions.project)(1.5 * pool - pool.mean(axis=0) / 2)
    numbers = jnp.arange(count)
    spans, gaps = (horizon ** (it / 8) for it in (numbers % 8, numbers // 8 % 9))

    def level(carry: PyTree, h: jax.Array) -> PyTree:
        episodes, sizes = carry
        row = (
            numbers + 7919 * (h / spans + numbers / count).astype(int) * (2 * numbers + 1)
        ) % count
        differs = (h + numbers) % gaps.astype(int) == 0
        wanted = jnp.vstack([pool[row], pool[row + count * differs], pool[row]])
        first, second, _ = permitted(sim, h, episodes.states, wanted).reshape(3, count, -1)
        actions = permitted(
            sim, h, episodes.states, jnp.vstack([first, second, (first + second) / 2])
        )
        keys = jnp.tile(jax.random.split(jax.random.fold_in(step_key, h), count), 3)
        after = advance(keys, sim, signature, h, episodes, actions, since=0)
        return (after, sizes + jnp.abs(after.returns - episodes.returns)), None

    starts = begin_at_reset(start_key, sim, signature, count).states
    starts = jax.tree.map(lambda it: jnp.concatenate([it] * 3), starts)
    start = begin(sim, signature, jnp.int32(0), starts, 3 * count)
    end, sizes = jax.lax.scan(level, (start, start.returns), jnp.arange(horizon, dtype=jnp.int32))[
        0
    ]
    return end.returns.reshape(3, count), sizes.reshape(3, count)
