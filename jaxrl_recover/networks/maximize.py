"""The exact maximum of a piecewise-linear network over a ball or a box of actions.

With affine features the network is `linear.a + sum_i weights[i] relu(offsets[i] + slopes[i].a)`
in the action a. A unit of positive weight is the larger of its two linear pieces, so fixing a
piece for each leaves a concave function, and the best of those maxima is the answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover.actions import ActionSet, Ball, Box
from jaxrl_recover.networks.model import Network
from jaxrl_recover.numerics.arrays import bits, choose, nonzero, rms, unit_rows
from jaxrl_recover.numerics.maximize import maximize_concave
from jaxrl_recover.recovery.family import Maximum

MAX_EXACT_WIDTH = 10
"""The work doubles with each unit on a box, and up to quadruples on a ball."""
_PATTERNS_AT_ONCE = 32


class _Pieces(NamedTuple):
    linear: Float[Array, " m"]
    weights: Float[Array, " k"]
    offsets: Float[Array, " k"]
    slopes: Float[Array, "k m"]

    def __call__(self, points: Float[Array, "*batch m"]) -> Float[Array, "*batch"]:
        """Return the value less that at 0, so that a large offset rounds no difference away."""
        moves = points @ self.slopes.T
        on = self.offsets > 0
        changes = jnp.where(
            on, jnp.maximum(moves, -self.offsets), jax.nn.relu(moves + self.offsets)
        )
        return points @ self.linear + changes @ self.weights


class _Incumbent(NamedTuple):
    point: Float[Array, " m"]
    value: Float[Array, ""]
    exact: Bool[Array, ""]


# `TwoLayer.maximize` can be called outside `plan`, where a GPU would default to TF32.
@jax.default_matmul_precision("highest")
def maximize_network(
    network: Network, offset: Float[Array, " d"], slope: Float[Array, "d m"], actions: ActionSet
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


def _no_incumbent(pieces: _Pieces) -> _Incumbent:
    origin = jnp.zeros_like(pieces.linear)
    return _Incumbent(origin, jnp.array(-jnp.inf, origin.dtype), jnp.bool_(True))


def _better(best: _Incumbent, found: _Incumbent) -> _Incumbent:
    return choose(found.value > best.value, found, best)._replace(exact=best.exact & found.exact)


def _on_unit_cube(pieces: _Pieces) -> _Incumbent:
    """Solve a linear program for each on/off pattern of the positive units that could be best."""
    penalties, width = jnp.maximum(-pieces.weights, 0), len(pieces.weights)

    def solve_next(state: tuple[_Incumbent, jax.Array]) -> tuple[_Incumbent, jax.Array]:
        best, upper_bounds = state
        code = jnp.argmax(upper_bounds)
        linear = pieces.linear + jnp.where(bits(code, width), pieces.weights, 0) @ pieces.slopes
        point, proved = maximize_concave(linear, penalties, pieces.offsets, pieces.slopes)
        remaining = jnp.where(jnp.arange(2**width) == code, -jnp.inf, upper_bounds)
        return _better(best, _Incumbent(point, pieces(point), proved)), remaining

    start = _no_incumbent(pieces), _upper_bounds(pieces)
    return jax.lax.while_loop(lambda state: state[1].max() > state[0].value, solve_next, start)[0]


def _upper_bounds(pieces: _Pieces) -> Float[Array, " patterns"]:
    """Return a bound on each pattern's linear program, which is -inf if a negative unit is on.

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


def _on_unit_ball(pieces: _Pieces) -> _Incumbent:
    """Try every on/off pattern, for each set of negative units that are held at their kinks.

    On that flat the function is linear, so its maximum is on the sphere. If it is constant, the
    flat's point nearest the origin serves.
    """
    width = len(pieces.weights)
    patterns = bits(jnp.arange(2**width), width)
    gradients = pieces.linear + jnp.where(patterns, pieces.weights, 0) @ pieces.slopes

    negative = pieces.weights < 0

    def consider(code: jax.Array, best: _Incumbent) -> _Incumbent:
        normals, nearest = _flat(pieces, negative & bits(code, width)[jnp.cumsum(negative) - 1])
        directions = gradients
        for _ in range(2):  # Normalising a short projection magnifies its round-off.
            directions = unit_rows(directions - directions @ normals.T @ normals)
        radius = jnp.sqrt(jnp.maximum(1 - nearest @ nearest, 0))
        points = jnp.vstack([nearest + radius * directions, nearest])
        points = points / jnp.maximum(1, jnp.linalg.norm(points, axis=1, keepdims=True))
        values = jnp.nan_to_num(pieces(points), nan=-jnp.inf)
        return _better(best, _Incumbent(points[jnp.argmax(values)], values.max(), jnp.bool_(True)))

    return jax.lax.fori_loop(0, jnp.left_shift(1, negative.sum()), consider, _no_incumbent(pieces))


def _flat(
    pieces: _Pieces, at_kink: Bool[Array, " k"]
) -> tuple[Float[Array, "k m"], Float[Array, " m"]]:
    """Return unit normals of the flat where the marked units are 0, and its point nearest 0."""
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
