"""Multi-start projected gradient ascent: the argmax when no exact method applies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import ActionSet, Unbounded
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.recovery.family import Maximum

_STARTS = 32
_MAX_STEPS = 200
# An unbounded action that has climbed this far is taken to climb for ever.
_ESCAPED = 1e7


class _Climber(NamedTuple):
    action: jax.Array
    value: jax.Array
    gradient: jax.Array


def ascend(
    key: jax.Array,
    objective: Callable[[jax.Array], jax.Array],
    actions: ActionSet,
    dtype: Any,
    flat: jax.Array | float = 0.0,
) -> Maximum:
    """The best of several local maxima. It is never called exact. Slopes up to `flat` are 0."""
    starts = jax.vmap(lambda key: actions.sample(key, dtype))(jax.random.split(key, _STARTS))
    extent = nonzero(rms(starts - starts.mean(axis=0))) * starts.shape[1] ** 0.5
    limit = _ESCAPED if isinstance(actions, Unbounded) else jnp.inf
    resolution = jnp.finfo(dtype).eps

    def at(action: jax.Array) -> _Climber:
        return _Climber(action, *jax.value_and_grad(objective)(action))

    def step(state: tuple[_Climber, jax.Array, jax.Array]) -> tuple[_Climber, jax.Array, jax.Array]:
        here, length, count = state
        heading = here.gradient / nonzero(jnp.linalg.norm(here.gradient))
        there = at(actions.project(here.action + length * heading).astype(dtype))
        move = there.action - here.action
        # Barzilai and Borwein's step, from the curvature along the last move.
        curvature = move @ (here.gradient - there.gradient)
        secant = (move @ move) / nonzero(curvature) * jnp.linalg.norm(there.gradient)
        onward = jnp.where(curvature > 0, jnp.minimum(secant, 100 * length), 4 * length)
        better = there.value > here.value
        length = jnp.where(better, jnp.minimum(onward, 1e6 * extent), length / 4)
        return choose(better, there, here), jnp.where(jnp.any(move != 0), length, 0), count + 1

    def climbing(state: tuple[_Climber, jax.Array, jax.Array]) -> jax.Array:
        here, length, count = state
        inside = jnp.linalg.norm(here.action) < limit
        sloped = jnp.linalg.norm(here.gradient) > flat
        return sloped & (length > resolution * extent) & (count < _MAX_STEPS) & inside

    def climb(start: jax.Array) -> _Climber:
        return jax.lax.while_loop(climbing, step, (at(start), extent, jnp.int32(0)))[0]

    tops = jax.vmap(climb)(starts)
    best = jnp.argmax(jnp.nan_to_num(tops.value, nan=-jnp.inf))
    escaped = (jnp.linalg.norm(tops.action[best]) >= limit) | jnp.isposinf(tops.value[best])
    return Maximum(tops.action[best], jnp.bool_(False), ~escaped)
