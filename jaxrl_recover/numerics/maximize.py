"""Maxima over a set of actions.

Any function's is sought by ascent. A quadratic's is exact, and so is that of a concave
piecewise-linear function on a cube, by a simplex method of fixed shape.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover.numerics.arrays import bits, choose, nonzero, rms, sign

_MAX_NEWTON_STEPS = 100


Objective = Callable[[jax.Array], jax.Array]
Projection = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class MaximizeSettings:
    """The tuning of projected gradient ascent.

    Attributes:
        max_steps: The most gradient steps from each start.
        newton_steps: The most Newton steps from the best point that they reach.
        max_newton_dim: The most variables for Newton's method, which holds a square matrix.
        box_starts: The starts for a quadratic on a box that is too large to enumerate.
    """

    max_steps: int = 200
    newton_steps: int = 8
    max_newton_dim: int = 128
    box_starts: int = 32


_DEFAULTS = MaximizeSettings()


class _AscentPoint(NamedTuple):
    point: Float[Array, " m"]
    value: Float[Array, ""]
    gradient: Float[Array, " m"]


def climb_from(
    starts: Float[Array, "count m"],
    objective: Objective,
    project: Projection,
    *,
    flat: jax.Array | float = 0.0,
    limit: float = jnp.inf,
    wanted: jax.Array | bool = True,
    settings: MaximizeSettings = _DEFAULTS,
) -> tuple[Float[Array, " m"], Bool[Array, ""]]:
    """Ascend from each start, and return the highest point and whether it ran away.

    Slopes up to `flat` count as 0, and a point whose norm passes `limit` has run away.
    Where not `wanted`, no step is taken.
    """
    extent = nonzero(jnp.median(rms(starts - jnp.median(starts, axis=0), axis=1)))
    extent = extent * starts.shape[1] ** 0.5
    resolution = jnp.finfo(starts.dtype).eps

    def at(point: jax.Array) -> _AscentPoint:
        return _AscentPoint(point, *jax.value_and_grad(objective)(point))

    def step(
        state: tuple[_AscentPoint, jax.Array, jax.Array],
    ) -> tuple[_AscentPoint, jax.Array, jax.Array]:
        here, length, count = state
        direction = here.gradient / nonzero(jnp.linalg.norm(here.gradient))
        there = at(project(here.point + length * direction))
        move = there.point - here.point
        # Barzilai and Borwein's step, from the curvature along the last move.
        curvature = move @ (here.gradient - there.gradient)
        secant = (move @ move) / nonzero(curvature) * jnp.linalg.norm(there.gradient)
        onward = jnp.where(curvature > 0, jnp.minimum(secant, 100 * length), 4 * length)
        better = there.value > here.value
        length = jnp.where(better, jnp.minimum(onward, 1e6 * extent), length / 4)
        return choose(better, there, here), jnp.where(jnp.any(move != 0), length, 0), count + 1

    def climbing(state: tuple[_AscentPoint, jax.Array, jax.Array]) -> jax.Array:
        here, length, count = state
        inside = jnp.linalg.norm(here.point) < limit
        sloped = jnp.linalg.norm(here.gradient) > flat
        moving = (length > resolution * extent) & (count < settings.max_steps)
        return wanted & sloped & moving & inside

    def climb(start: jax.Array) -> _AscentPoint:
        return jax.lax.while_loop(climbing, step, (at(start), extent, jnp.int32(0)))[0]

    tops = jax.vmap(climb)(starts)
    best = jnp.argmax(jnp.nan_to_num(tops.value, nan=-jnp.inf))
    point = tops.point[best]
    escaped = (jnp.linalg.norm(point) >= limit) | jnp.isposinf(tops.value[best])
    if len(point) <= settings.max_newton_dim:
        unsettled = wanted & ~escaped & (jnp.linalg.norm(tops.gradient[best]) > flat)
        point = _newton_finish(point, objective, project, extent, unsettled, settings)
    return point, escaped | (jnp.linalg.norm(point) >= limit)


def _newton_finish(
    start: Float[Array, " m"],
    objective: Objective,
    project: Projection,
    extent: jax.Array,
    wanted: jax.Array,
    settings: MaximizeSettings,
) -> Float[Array, " m"]:
    """Solve a = project(a + t grad(a)) by Newton's method, as values give only half the digits."""
    resolution = jnp.finfo(start.dtype).eps
    identity = jnp.eye(len(start), dtype=start.dtype)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point, steps = state
        (value, gradient), curve = jax.linearize(jax.value_and_grad(objective), point)
        hessian = jax.vmap(curve)(identity)[1]
        rate = 1 / nonzero(jnp.linalg.norm(hessian) + jnp.linalg.norm(gradient) / extent)
        ahead, projected = jax.linearize(project, point + rate * gradient)
        jacobian = (1 + 4 * resolution) * identity - jax.vmap(projected)(
            identity + rate * hessian
        ).T
        move = jnp.linalg.solve(jacobian, ahead - point)
        trial = project(point + move)
        terms = jnp.abs(value) + jnp.abs(gradient) @ jnp.abs(point)
        good = objective(trial) >= value - 8 * resolution * terms
        onward = good & (jnp.linalg.norm(move) > resolution**0.75 * extent)
        return jnp.where(good, trial, point), jnp.where(onward, steps + 1, settings.newton_steps)

    first = start, jnp.int32(0)
    return jax.lax.while_loop(
        lambda state: wanted & (state[1] < settings.newton_steps), step, first
    )[0]


class Quadratic(NamedTuple):
    """The function a -> gradient . a + a . hessian a / 2, on points (..., m)."""

    gradient: Float[Array, " m"]
    hessian: Float[Array, "m m"]

    def __call__(self, points: jax.Array) -> jax.Array:
        return jnp.sum((self.gradient + points @ self.hessian / 2) * points, axis=-1)

    def slope_at(self, point: jax.Array) -> jax.Array:
        return self.gradient + self.hessian @ point


def maximize_unbounded(
    quadratic: Quadratic, flat: jax.Array
) -> tuple[Float[Array, " m"], Bool[Array, ""]]:
    """Return the maximiser, and whether one exists. Slopes and curvatures up to `flat` count as 0.

    If there is none, the point is the best along the directions that do curve down.
    """
    curvatures, axes = jnp.linalg.eigh(quadratic.hessian)
    slopes = quadratic.gradient @ axes
    curves_down = curvatures < -flat
    level = (curvatures <= flat) & (jnp.abs(slopes) <= flat)
    point = axes @ jnp.where(curves_down, -slopes / nonzero(curvatures), 0)
    return point, jnp.all(curves_down | level)


def maximize_on_ball(quadratic: Quadratic, radius: jax.Array | float) -> Float[Array, " m"]:
    """Solve the trust-region problem by the Newton method of More and Sorensen (1983)."""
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


MAX_ENUMERATED = 10
"""Above this dimension, a quadratic that is not concave is left to multi-start ascent."""


def maximize_on_box(
    quadratic: Quadratic, low: Float[Array, " m"], high: Float[Array, " m"]
) -> tuple[Float[Array, " m"], Bool[Array, ""]]:
    """Return the best point found in the box, and whether it is proved to be the best."""
    dim, width = len(low), high - low
    # Units in which each variable's own terms have size 1, however uneven the box.
    sizes = jnp.abs(jnp.diag(quadratic.hessian)) + jnp.abs(quadratic.gradient) / nonzero(width)
    units = jnp.where(width > 0, 1 / jnp.sqrt(nonzero(sizes)), 0)
    point, proved = _by_active_sets(quadratic, units, low, high)
    if dim <= MAX_ENUMERATED:
        return _by_faces(quadratic, low, high, point, ~proved), jnp.bool_(True)
    # Fixed starts, so that the answer is a function of the problem.
    starts = jax.random.uniform(
        jax.random.key(0), (_DEFAULTS.box_starts, dim), low.dtype, low, high
    )
    climbed, _ = climb_from(
        starts, quadratic.__call__, lambda a: jnp.clip(a, low, high), wanted=~proved
    )
    return jnp.where(proved, point, climbed), proved


def _solve_free(
    matrix: Float[Array, "m m"], free: Bool[Array, " m"], targets: Float[Array, "*batch m"]
) -> Float[Array, "*batch m"]:
    """Solve in the free variables. The result is NaN unless their block is definite."""
    block = jnp.where(free & free[:, None], matrix, jnp.eye(len(free), dtype=matrix.dtype))
    factor = jnp.linalg.cholesky(block)
    return jax.scipy.linalg.cho_solve((factor, True), jnp.where(free, targets, 0).T).T


def _by_active_sets(
    quadratic: Quadratic,
    units: Float[Array, " m"],
    low: Float[Array, " m"],
    high: Float[Array, " m"],
) -> tuple[Float[Array, " m"], Bool[Array, ""]]:
    """Maximise by the active-set method, and return the point and whether it is proved best.

    It is proved if the quadratic is concave and no usable slope is left.
    """
    dim = len(low)
    resolution = 8 * dim * jnp.finfo(low.dtype).eps
    matrix = resolution * jnp.eye(dim, dtype=low.dtype) - quadratic.hessian * units * units[:, None]
    concave = jnp.isfinite(jnp.linalg.cholesky(matrix)).all()

    def usable_slope(point: jax.Array) -> jax.Array:
        slope = quadratic.slope_at(point)
        terms = jnp.abs(quadratic.gradient) + jnp.abs(quadratic.hessian) @ jnp.abs(point)
        can_move = jnp.where(slope > 0, point < high, point > low)
        return jnp.where(can_move & (jnp.abs(slope) > resolution * terms), slope * units, 0)

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        point, steps = state
        slope, free = usable_slope(point), (point > low) & (point < high)
        # One variable leaves its bound, and only once the free ones are at their best.
        free |= (jnp.arange(dim) == jnp.argmax(jnp.abs(slope))) & ~jnp.any(free & (slope != 0))
        direction = units * _solve_free(matrix, free, slope)
        bounds = jnp.where(direction > 0, high, low)
        distances = jnp.where(direction == 0, jnp.inf, (bounds - point) / nonzero(direction))
        length = jnp.minimum(distances.min(), 1)
        moved = jnp.where(
            distances <= length, bounds, jnp.clip(point + length * direction, low, high)
        )
        return moved, steps + 1

    point, _ = jax.lax.while_loop(
        lambda state: concave & jnp.any(usable_slope(state[0]) != 0) & (state[1] < 20 * dim + 20),
        step,
        (jnp.clip(jnp.zeros_like(low), low, high), jnp.int32(0)),
    )
    return point, concave & jnp.all(usable_slope(point) == 0) & jnp.isfinite(point).all()


def _by_faces(
    quadratic: Quadratic,
    low: Float[Array, " m"],
    high: Float[Array, " m"],
    start: Float[Array, " m"],
    wanted: jax.Array,
) -> Float[Array, " m"]:
    """Return the best stationary point of any face of the box, or `start` if not `wanted`.

    A face on which the quadratic is not concave peaks on its edge.
    """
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


class _Vertex(NamedTuple):
    tableau: Float[Array, "k variables"]  # The constraints, solved for the basic variables.
    gains: Float[Array, " variables"]  # Reduced costs.
    values: Float[Array, " variables"]
    basis: Int[Array, " k"]  # The basic variable of each row.
    steps: Int[Array, ""]


def maximize_concave(
    linear: Float[Array, " m"],
    penalties: Float[Array, " k"],
    offsets: Float[Array, " k"],
    slopes: Float[Array, "k m"],
) -> tuple[Float[Array, " m"], Bool[Array, ""]]:
    """Maximise linear.a - sum_i penalties[i] relu(offsets[i] + slopes[i].a) over [-1, 1]^m.

    As a linear program, row i is split as above_i - below_i, both at least 0, and above_i is
    charged its penalty (at least 0). Returns the maximiser, and whether it was proved optimal.
    """
    rows, dim = slopes.shape
    dtype = slopes.dtype
    resolution = jnp.finfo(dtype).eps
    reach = jnp.abs(slopes).sum(axis=1)
    penalties = penalties * reach
    # Rows scaled to reach 1 have no kink in the cube beyond an offset of 1. Free rows get none.
    offsets = jnp.where(penalties > 0, jnp.clip(offsets / nonzero(reach), -2, 2), 2)
    slopes = slopes / nonzero(reach)[:, None]

    corner = sign(linear - (penalties * (offsets > 0).astype(dtype)) @ slopes)
    levels = offsets + slopes @ corner
    identity, zeros = jnp.eye(rows, dtype=dtype), jnp.zeros(rows, dtype)
    tableau = -sign(levels)[:, None] * jnp.hstack([slopes, -identity, identity])
    costs = jnp.concatenate([linear, -penalties, zeros])
    costs = costs / nonzero(jnp.max(jnp.abs(costs)))
    basis = dim + jnp.arange(rows) + jnp.where(levels < 0, rows, 0)
    values = jnp.concatenate([corner, jnp.maximum(levels, 0), jnp.maximum(-levels, 0)])
    lower = jnp.concatenate([jnp.full(dim, -1, dtype), zeros, zeros])
    upper = jnp.concatenate([jnp.ones(dim, dtype), zeros + jnp.inf, zeros + jnp.inf])
    variables = jnp.arange(len(costs))

    def improvement(vertex: _Vertex) -> jax.Array:
        free = jnp.where(vertex.gains > 0, vertex.values < upper, vertex.values > lower)
        gains = jnp.abs(vertex.gains)
        return jnp.where(free & (gains > 8 * resolution), gains, 0)

    def pivot(vertex: _Vertex) -> _Vertex:
        # Dantzig's rule is quick, and Bland's, which takes over late, cannot cycle.
        use_bland = vertex.steps > 2 * len(costs)
        gains = improvement(vertex)
        entering = jnp.where(use_bland, jnp.argmax(gains > 0), jnp.argmax(gains))
        direction = sign(vertex.gains[entering])
        column = vertex.tableau[:, entering]
        rates = -direction * column
        bounds = jnp.where(rates > 0, upper[vertex.basis], lower[vertex.basis])
        ratios = jnp.maximum((bounds - vertex.values[vertex.basis]) / nonzero(rates), 0)
        ratios = jnp.where(
            jnp.abs(rates) > 64 * resolution * jnp.max(jnp.abs(rates)), ratios, jnp.inf
        )
        preference = jnp.where(use_bland, -vertex.basis.astype(dtype), jnp.abs(rates))
        row = jnp.argmax(jnp.where(ratios <= ratios.min(), preference, -jnp.inf))
        span = upper[entering] - lower[entering]
        swaps = ratios[row] < span
        distance = jnp.minimum(ratios[row], span)
        # The objective is bounded, so a gain along an endless edge is round-off.
        endless = jnp.isinf(distance)
        distance = jnp.where(endless, 0, distance)

        enters = variables == entering
        moves = rates @ (vertex.basis[:, None] == variables).astype(dtype)
        values = vertex.values + distance * jnp.where(enters, direction, moves)
        values = jnp.where(swaps & (variables == vertex.basis[row]), bounds[row], values)
        pivot_row = vertex.tableau[row] / nonzero(column[row])
        leaves = jnp.arange(rows) == row
        tableau = jnp.where(
            leaves[:, None], pivot_row, vertex.tableau - jnp.outer(column, pivot_row)
        )
        reduced = jnp.where(swaps, vertex.gains - vertex.gains[entering] * pivot_row, vertex.gains)
        return _Vertex(
            tableau=jnp.where(swaps, tableau, vertex.tableau),
            gains=jnp.where(enters & (swaps | endless), 0, reduced),
            values=values,
            basis=jnp.where(swaps & leaves, entering, vertex.basis),
            steps=vertex.steps + 1,
        )

    final = jax.lax.while_loop(
        lambda vertex: (improvement(vertex).max() > 0) & (vertex.steps < 50 * len(costs)),
        pivot,
        _Vertex(tableau, costs - costs[basis] @ tableau, values, basis, jnp.int32(0)),
    )
    return jnp.clip(final.values[:dim], -1, 1), improvement(final).max() == 0
