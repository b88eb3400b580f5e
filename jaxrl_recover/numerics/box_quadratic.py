"""The maximum of a quadratic over a box: by active sets if concave, else face by face."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import bits, choose, nonzero
from jaxrl_recover.numerics.ascent import climb_from
from jaxrl_recover.numerics.quadratic import Quadratic

MAX_ENUMERATED = 10
"""Above this dimension, a quadratic that is not concave is left to multi-start ascent."""
_STARTS = 32


def maximize_on_box(
    quadratic: Quadratic, low: jax.Array, high: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The best point found, and whether it is proved best."""
    dim, width = len(low), high - low
    # Units in which each variable's own terms have size 1, however uneven the box.
    sizes = jnp.abs(jnp.diag(quadratic.hessian)) + jnp.abs(quadratic.gradient) / nonzero(width)
    units = jnp.where(width > 0, 1 / jnp.sqrt(nonzero(sizes)), 0)
    point, proved = _by_active_sets(quadratic, units, low, high)
    if dim <= MAX_ENUMERATED:
        return _by_faces(quadratic, low, high, point, ~proved), jnp.bool_(True)
    # Fixed starts, so that the answer is a function of the problem.
    starts = jax.random.uniform(jax.random.key(0), (_STARTS, dim), low.dtype, low, high)
    climbed, _ = climb_from(
        starts, quadratic.__call__, lambda a: jnp.clip(a, low, high), wanted=~proved
    )
    return jnp.where(proved, point, climbed), proved


def _solve_free(matrix: jax.Array, free: jax.Array, targets: jax.Array) -> jax.Array:
    """Solve in the free variables, for targets (..., m). NaN unless that block is definite."""
    block = jnp.where(free & free[:, None], matrix, jnp.eye(len(free), dtype=matrix.dtype))
    factor = jnp.linalg.cholesky(block)
    return jax.scipy.linalg.cho_solve((factor, True), jnp.where(free, targets, 0).T).T


def _by_active_sets(
    quadratic: Quadratic, units: jax.Array, low: jax.Array, high: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Newton steps in the variables off their bounds. Proved if concave and no slope is left."""
    dim = len(low)
    resolution = 8 * dim * jnp.finfo(low.dtype).eps
    matrix = resolution * jnp.eye(dim, dtype=low.dtype) - quadratic.hessian * units * units[:, None]
    concave = jnp.isfinite(jnp.linalg.cholesky(matrix)).all()

    def usable_slope(point: jax.Array) -> jax.Array:
        slope = quadratic.slope_at(point)
        terms = jnp.abs(quadratic.gradient) + jnp.abs(quadratic.hessian) @ jnp.abs(point)
        has_room = jnp.where(slope > 0, point < high, point > low)
        return jnp.where(has_room & (jnp.abs(slope) > resolution * terms), slope * units, 0)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point, steps = state
        slope, free = usable_slope(point), (point > low) & (point < high)
        # One variable leaves its bound, and only once the free ones are at their best.
        free |= (jnp.arange(dim) == jnp.argmax(jnp.abs(slope))) & ~jnp.any(free & (slope != 0))
        heading = units * _solve_free(matrix, free, slope)
        walls = jnp.where(heading > 0, high, low)
        room = jnp.where(heading == 0, jnp.inf, (walls - point) / nonzero(heading))
        length = jnp.minimum(room.min(), 1)
        moved = jnp.where(room <= length, walls, jnp.clip(point + length * heading, low, high))
        return moved, steps + 1

    point, _ = jax.lax.while_loop(
        lambda state: concave & jnp.any(usable_slope(state[0]) != 0) & (state[1] < 20 * dim + 20),
        step,
        (jnp.clip(jnp.zeros_like(low), low, high), jnp.int32(0)),
    )
    return point, concave & jnp.all(usable_slope(point) == 0) & jnp.isfinite(point).all()


def _by_faces(
    quadratic: Quadratic, low: jax.Array, high: jax.Array, start: jax.Array, wanted: jax.Array
) -> jax.Array:
    """The best stationary point of any face. A face that is not concave peaks on its edge."""
    dim = len(low)
    corners = jnp.where(bits(jnp.arange(2**dim), dim), high, low)

    def try_free_set(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, code = state
        free = bits(code, dim)
        fixed = jnp.where(free, 0, corners)
        slopes = quadratic.gradient + fixed @ quadratic.hessian
        points = jnp.clip(fixed + _solve_free(-quadratic.hessian, free, slopes), low, high)
        values = jnp.nan_to_num(quadratic(points), nan=-jnp.inf)
        return choose(quadratic(best) >= values.max(), best, points[jnp.argmax(values)]), code + 1

    first = jnp.where(wanted, low, start), jnp.int32(0)
    return jax.lax.while_loop(lambda state: wanted & (state[1] < 2**dim), try_free_set, first)[0]
