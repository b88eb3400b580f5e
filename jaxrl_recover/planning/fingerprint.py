"""Telling simulators apart by their answers, since their code cannot be compared."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    random_actions,
)
from jaxrl_recover.planning.probes import draw_query
from jaxrl_recover.planning.signature import find_signature
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.tracing import compiled

_PROBES = 16


@compiled("dtype")
def fixed_answers(sim: Simulator, dtype: Any) -> Any:
    """What happens on each level at fixed queries, or with none to be had, in fixed episodes."""
    signature = find_signature(sim, dtype)
    count = 1 if sim.sequential else _PROBES
    reset_key, query_key, step_key = jax.random.split(jax.random.key(0, impl="threefry2x32"), 3)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, Any]:
        key = jax.random.fold_in(query_key, h)
        if sim.locate is None and sim.probe is None:
            actions = random_actions(key, sim, signature, count)
        else:
            draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
            states, actions, *_ = jax.vmap(draw)(jax.random.split(key, count))
            episodes = begin(sim, signature, h, states, count)
        x = _seen(sim, h, episodes, actions)
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (x, after.returns, after.running, _seen(sim, h, after, actions))

    start = begin_at_reset(reset_key, sim, signature, count)
    first = _seen(sim, jnp.int32(0), start, random_actions(query_key, sim, signature, count))
    answers = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return first, answers, sim.actions, sim.radius, sim.value_range


def _seen(sim: Simulator, h: jax.Array, episodes: Episodes, actions: jax.Array) -> jax.Array:
    """States as their features show them: they may also hold a clock or a serial number."""
    return jax.vmap(partial(sim.features, h))(episodes.states, actions)


def same_answers(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of arrays agree up to the round-off of another machine."""

    def agree(one: np.ndarray, other: np.ndarray) -> bool:
        if one.shape != other.shape or one.dtype.kind != "f" or other.dtype.kind != "f":
            return np.array_equal(one, other)
        slack = max(np.finfo(array.dtype).eps for array in (one, other)) ** 0.75
        size = np.max(np.abs(one), initial=0, where=np.isfinite(one))
        return np.allclose(one, other, rtol=0, atol=slack * size, equal_nan=True)

    pairs = zip(map(np.asarray, first), map(np.asarray, second), strict=False)
    return len(first) == len(second) and all(agree(*pair) for pair in pairs)
