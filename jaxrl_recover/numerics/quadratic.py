"""The maximum of a quadratic, concave or not, over all vectors or over a ball."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero

_MAX_NEWTON_STEPS = 100


class Quadratic(NamedTuple):
    """a -> gradient . a + a . hessian a / 2, on points (..., m)."""

    gradient: jax.Array
    hessian: jax.Array

    def __call__(self, points: jax.Array) -> jax.Array:
        return jnp.sum((self.gradient + points @ self.hessian / 2) * points, axis=-1)

    def slope_at(self, point: jax.Array) -> jax.Array:
        return self.gradient + self.hessian @ point


def maximize_unbounded(quadratic: Quadratic, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The maximiser, and whether there is one. Slopes and curvatures up to `flat` count as 0.

    If there is none, the point is the best along the directions that do curve down.
    """
    curvatures, axes = jnp.linalg.eigh(quadratic.hessian)
    slopes = quadratic.gradient @ axes
    curves_down = curvatures < -flat
    level = (curvatures <= flat) & (jnp.abs(slopes) <= flat)
    point = axes @ jnp.where(curves_down, -slopes / nonzero(curvatures), 0)
    return point, jnp.all(curves_down | level)


def maximize_on_ball(quadratic: Quadratic, radius: jax.Array | float) -> jax.Array:
    """The trust-region problem, by Newton's method on its multiplier (More and Sorensen, 1983)."""
    curvatures, axes = jnp.linalg.eigh(quadratic.hessian * radius)
    slopes = quadratic.gradient @ axes
    size = nonzero(jnp.maximum(jnp.abs(curvatures).max(), jnp.abs(slopes).max()))
    # The multiplier is measured from its lowest allowed value, which keeps tiny excesses exact.
    # Subtracting before scaling keeps the last gap at 0 when the compiler fuses operations.
    gaps, slopes = (jnp.maximum(curvatures[-1], 0) - curvatures) / size, slopes / size

    def point_at(excess: jax.Array) -> jax.Array:
        return slopes / nonzero(gaps + excess)

    def newton(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        excess, _, steps = state
        point = point_at(excess)
        rate = jnp.sum(point**2 / nonzero(gaps + excess)) / nonzero(point @ point)
        return (
            excess + jnp.maximum(jnp.linalg.norm(point) - 1, 0) / nonzero(rate),
            excess,
            steps + 1,
        )

    # From below the root, the iterates rise to it and never overshoot.
    lowest = jnp.maximum(jnp.max(jnp.abs(slopes) - gaps), 0)
    excess, _, _ = jax.lax.while_loop(
        lambda state: (state[0] > state[1]) & (state[2] < _MAX_NEWTON_STEPS),
        newton,  # type: ignore[arg-type]
        (lowest, -jnp.ones_like(lowest), jnp.int32(0)),
    )
    point = point_at(excess)
    # The hard case: there is no slope along the axis that curves up most, and room to go along it.
    hard = (excess == 0) & (curvatures[-1] > 0)
    point = point.at[-1].add(jnp.where(hard, jnp.sqrt(jnp.maximum(1 - point @ point, 0)), 0))
    point = axes @ point
    return radius * point / jnp.maximum(1, jnp.linalg.norm(point))
