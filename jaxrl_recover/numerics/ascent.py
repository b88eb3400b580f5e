"""Multi-start projected gradient ascent, with a Newton finish."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, nonzero, rms

Objective = Callable[[jax.Array], jax.Array]
Projection = Callable[[jax.Array], jax.Array]

_MAX_STEPS, _NEWTON_STEPS = 200, 8
# Newton's method holds a square matrix for each problem.
_MAX_NEWTON_DIM = 128


class _Climber(NamedTuple):
    point: jax.Array
    value: jax.Array
    gradient: jax.Array


def climb_from(
    starts: jax.Array,
    objective: Objective,
    project: Projection,
    *,
    flat: jax.Array | float = 0.0,
    limit: float = jnp.inf,
    wanted: jax.Array | bool = True,
) -> tuple[jax.Array, jax.Array]:
    """The highest local maximum reached from `starts` (count, m), and whether it ran away.

    Slopes up to `flat` count as 0, and a point whose norm passes `limit` has run away.
    Where not `wanted`, no step is taken.
    """
    extent = nonzero(jnp.median(rms(starts - jnp.median(starts, axis=0), axis=1)))
    extent = extent * starts.shape[1] ** 0.5
    resolution = jnp.finfo(starts.dtype).eps

    def at(point: jax.Array) -> _Climber:
        return _Climber(point, *jax.value_and_grad(objective)(point))

    def step(state: tuple[_Climber, jax.Array, jax.Array]) -> tuple[_Climber, jax.Array, jax.Array]:
        here, length, count = state
        heading = here.gradient / nonzero(jnp.linalg.norm(here.gradient))
        there = at(project(here.point + length * heading))
        move = there.point - here.point
        # Barzilai and Borwein's step, from the curvature along the last move.
        curvature = move @ (here.gradient - there.gradient)
        secant = (move @ move) / nonzero(curvature) * jnp.linalg.norm(there.gradient)
        onward = jnp.where(curvature > 0, jnp.minimum(secant, 100 * length), 4 * length)
        better = there.value > here.value
        length = jnp.where(better, jnp.minimum(onward, 1e6 * extent), length / 4)
        return choose(better, there, here), jnp.where(jnp.any(move != 0), length, 0), count + 1

    def climbing(state: tuple[_Climber, jax.Array, jax.Array]) -> jax.Array:
        here, length, count = state
        inside = jnp.linalg.norm(here.point) < limit
        sloped = jnp.linalg.norm(here.gradient) > flat
        moving = (length > resolution * extent) & (count < _MAX_STEPS)
        return wanted & sloped & moving & inside

    def climb(start: jax.Array) -> _Climber:
        return jax.lax.while_loop(climbing, step, (at(start), extent, jnp.int32(0)))[0]

    tops = jax.vmap(climb)(starts)
    best = jnp.argmax(jnp.nan_to_num(tops.value, nan=-jnp.inf))
    point = tops.point[best]
    escaped = (jnp.linalg.norm(point) >= limit) | jnp.isposinf(tops.value[best])
    if len(point) <= _MAX_NEWTON_DIM:
        unsettled = wanted & ~escaped & (jnp.linalg.norm(tops.gradient[best]) > flat)
        point = _newton_finish(point, objective, project, extent, unsettled)
    return point, escaped | (jnp.linalg.norm(point) >= limit)


def _newton_finish(
    start: jax.Array,
    objective: Objective,
    project: Projection,
    extent: jax.Array,
    wanted: jax.Array,
) -> jax.Array:
    """Solve a = project(a + t grad(a)). Values alone give half of a maximiser's digits."""
    resolution = jnp.finfo(start.dtype).eps
    identity = jnp.eye(len(start), dtype=start.dtype)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point, steps = state
        (value, gradient), curve = jax.linearize(jax.value_and_grad(objective), point)
        hessian = jax.vmap(curve)(identity)[1]
        rate = 1 / nonzero(jnp.linalg.norm(hessian) + jnp.linalg.norm(gradient) / extent)
        ahead, turn = jax.linearize(project, point + rate * gradient)
        jacobian = (1 + 4 * resolution) * identity - jax.vmap(turn)(identity + rate * hessian).T
        move = jnp.linalg.solve(jacobian, ahead - point)
        trial = project(point + move)
        terms = jnp.abs(value) + jnp.abs(gradient) @ jnp.abs(point)
        good = objective(trial) >= value - 8 * resolution * terms
        onward = good & (jnp.linalg.norm(move) > resolution**0.75 * extent)
        return jnp.where(good, trial, point), jnp.where(onward, steps + 1, _NEWTON_STEPS)

    first = start, jnp.int32(0)
    return jax.lax.while_loop(lambda state: wanted & (state[1] < _NEWTON_STEPS), step, first)[0]
