"""The exact maximum of a piecewise-linear network over a ball or a box of actions.

With affine features the network is `linear.a + sum_i weights[i] relu(offsets[i] + slopes[i].a)`
in the action a. A unit of positive weight is the larger of its two linear pieces, so fixing a
piece for each leaves a concave function, and the best of those maxima is the answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import ActionSet, Ball, Box
from jaxrl_recover.networks.model import Network
from jaxrl_recover.numerics.arrays import bits, choose, nonzero, rms, unit_rows
from jaxrl_recover.numerics.maximize import maximize_concave
from jaxrl_recover.recovery.family import Maximum

MAX_EXACT_WIDTH = 10
"""The work doubles with each unit on a box, and up to quadruples on a ball."""
_PATTERNS_AT_ONCE = 32


class _Pieces(NamedTuple):
    linear: jax.Array
    weights: jax.Array
    offsets: jax.Array
    slopes: jax.Array

    def __call__(self, points: jax.Array) -> jax.Array:
        """The value less that at 0, so that a large offset does not round the differences away."""
        moves = points @ self.slopes.T
        on = self.offsets > 0
        changes = jnp.where(
            on, jnp.maximum(moves, -self.offsets), jax.nn.relu(moves + self.offsets)
        )
        return points @ self.linear + changes @ self.weights


class _Best(NamedTuple):
    point: jax.Array
    value: jax.Array
    exact: jax.Array


# `TwoLayer.maximize` can be called outside `plan`, where a GPU would default to TF32.
@jax.default_matmul_precision("highest")
def maximize_network(
    network: Network, offset: jax.Array, slope: jax.Array, actions: ActionSet
) -> Maximum | None:
    """Maximise `network(offset + slope @ action)`; None where no exact method applies."""
    if network.act.degree != 1 or len(network.w) > MAX_EXACT_WIDTH:
        return None
    if isinstance(actions, Ball):
        best = _on_unit_ball(_pieces(network, offset, slope * actions.radius))
        action = actions.radius * best.point
    elif isinstance(actions, Box):
        centre, half = (actions.high + actions.low) / 2, (actions.high - actions.low) / 2
        best = _on_unit_cube(_pieces(network, offset + slope @ centre, slope * half))
        action = actions.project(centre + half * best.point)
    else:
        return None
    return Maximum(action, best.exact, jnp.bool_(True))


def _pieces(network: Network, offset: jax.Array, slope: jax.Array) -> _Pieces:
    leak = network.act.leak
    slopes = network.w @ slope
    scale = nonzero(rms(slopes))
    slopes, offsets = slopes / scale, network.preactivations(offset) / scale
    return _Pieces(leak * network.v @ slopes, (1 - leak) * network.v, offsets, slopes)


def _nothing(pieces: _Pieces) -> _Best:
    origin = jnp.zeros_like(pieces.linear)
    return _Best(origin, jnp.array(-jnp.inf, origin.dtype), jnp.bool_(True))


def _better(best: _Best, found: _Best) -> _Best:
    return choose(found.value > best.value, found, best)._replace(exact=best.exact & found.exact)


def _on_unit_cube(pieces: _Pieces) -> _Best:
    """One linear program for each on/off pattern of the positive units that could be the best."""
    penalties, width = jnp.maximum(-pieces.weights, 0), len(pieces.weights)

    def solve_next(state: tuple[_Best, jax.Array]) -> tuple[_Best, jax.Array]:
        best, ceilings = state
        code = jnp.argmax(ceilings)
        linear = pieces.linear + jnp.where(bits(code, width), pieces.weights, 0) @ pieces.slopes
        point, proved = maximize_concave(linear, penalties, pieces.offsets, pieces.slopes)
        left = jnp.where(jnp.arange(2**width) == code, -jnp.inf, ceilings)
        return _better(best, _Best(point, pieces(point), proved)), left

    start = _nothing(pieces), _ceilings(pieces)
    return jax.lax.while_loop(lambda state: state[1].max() > state[0].value, solve_next, start)[0]


def _ceilings(pieces: _Pieces) -> jax.Array:
    """For each pattern, the most that its program can reach. It is -inf if a negative unit is on.

    Such a unit lies below both of its linear pieces, so every choice of them gives a bound.
    """
    width = len(pieces.weights)
    patterns = bits(jnp.arange(2**width), width)

    def highest(on: jax.Array) -> jax.Array:
        gradient = pieces.linear + jnp.where(on, pieces.weights, 0) @ pieces.slopes
        losses = jnp.where(on == (pieces.offsets > 0), 0, jnp.abs(pieces.offsets))
        return jnp.abs(gradient).sum() - losses @ pieces.weights

    bounds = jax.lax.map(highest, patterns, batch_size=min(2**width, _PATTERNS_AT_ONCE))
    for unit, weight in enumerate(pieces.weights):
        off, on = bounds.reshape(-1, 2, 2**unit).swapaxes(0, 1)
        pair = jnp.where(weight > 0, off, jnp.minimum(off, on)), on
        bounds = jnp.stack(pair, axis=1).ravel()
    needless = jnp.any(patterns & ~(pieces.weights > 0), axis=1)
    return jnp.where(needless, -jnp.inf, jnp.nan_to_num(bounds, nan=jnp.inf))


def _on_unit_ball(pieces: _Pieces) -> _Best:
    """For each set of negative units held at their kinks, try every pattern of the others.

    On that flat the function is linear, so its maximum is on the sphere. If it is constant, the
    flat's point nearest the origin serves.
    """
    width = len(pieces.weights)
    patterns = bits(jnp.arange(2**width), width)
    gradients = pieces.linear + jnp.where(patterns, pieces.weights, 0) @ pieces.slopes

    negative = pieces.weights < 0

    def consider(code: jax.Array, best: _Best) -> _Best:
        normals, nearest = _flat(pieces, negative & bits(code, width)[jnp.cumsum(negative) - 1])
        directions = gradients
        for _ in range(2):  # Normalising a short projection magnifies its round-off.
            directions = unit_rows(directions - directions @ normals.T @ normals)
        room = jnp.sqrt(jnp.maximum(1 - nearest @ nearest, 0))
        points = jnp.vstack([nearest + room * directions, nearest])
        points = points / jnp.maximum(1, jnp.linalg.norm(points, axis=1, keepdims=True))
        values = jnp.nan_to_num(pieces(points), nan=-jnp.inf)
        return _better(best, _Best(points[jnp.argmax(values)], values.max(), jnp.bool_(True)))

    return jax.lax.fori_loop(0, jnp.left_shift(1, negative.sum()), consider, _nothing(pieces))


def _flat(pieces: _Pieces, at_kink: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Orthonormal normals of the flat where the marked units are 0, and its point nearest 0."""
    resolution = jnp.finfo(pieces.slopes.dtype).eps

    def add(unit: jax.Array, flat: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        normals, nearest = flat
        row = normal = pieces.slopes[unit]
        for _ in range(2):
            normal = normal - (normals @ normal) @ normals
        length = jnp.linalg.norm(normal)
        # A dependent unit is skipped: the same flat turns up for a smaller set.
        new = at_kink[unit] & (length > 8 * resolution * jnp.linalg.norm(row))
        normal = jnp.where(new, normal / nonzero(length), 0)
        shift = jnp.where(new, (pieces.offsets[unit] + row @ nearest) / nonzero(length), 0)
        return normals.at[unit].set(normal), nearest - shift * normal

    whole_space = jnp.zeros_like(pieces.slopes), jnp.zeros_like(pieces.linear)
    return jax.lax.fori_loop(0, len(at_kink), add, whole_space)
