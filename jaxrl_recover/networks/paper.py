"""Algorithms 7 and 8 of Huang et al., as printed but for the repairs that make them right."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.networks.activations import Activation, Smooth
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import optax_descent
from jaxrl_recover.networks.model import Network, signed_rows
from jaxrl_recover.numerics.arrays import sign, unit_rows
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.moments import hermite_moment, iterate_from
from jaxrl_recover.numerics.polyak import polyak_descent
from jaxrl_recover.numerics.tensor import decompose_symmetric, row_powers
from jaxrl_recover.recovery.refine import relative_residual, round_off

_MAX_POWER_STEPS = 20_000

Moments = Callable[..., jax.Array]
"""factors -> M_j(factors), with the factors of `hermite_moment`. A pytree, such as a Partial."""


def has_moments(activation: Activation | Smooth) -> bool:
    """Return whether the third or fourth moment tells one rotation of the rows from another."""
    return bool(activation.hermite(3) or activation.hermite(4))


def check_moments(activation: Activation | Smooth) -> None:
    if not has_moments(activation):
        raise ValueError(
            f"activation {activation} has zero third and fourth moments, so moments fix its rows "
            'only up to a rotation. Use method="auto", which recovers the function.'
        )


def moment_orders(activation: Activation) -> tuple[int, int, int, int]:
    """Return j2 and j3 of Definition A.16, and l1 and l2 of lines 21 to 27."""
    check_moments(activation)
    odd, even, j2, j3 = (
        next((order for order in orders if activation.hermite(order)), 0)
        for orders in ((1, 3), (2, 4), (2, 3, 4), (3, 4))
    )
    return j2, j3, odd or even, even or 3


def split_moments(x: Float[Array, "n d"], y: Float[Array, " n"], count: int = 4) -> list[Moments]:
    """Return the moments of `count` equal parts of the samples (line 3)."""
    parts = zip(jnp.array_split(x, count), jnp.array_split(y, count), strict=True)
    return [Partial(hermite_moment, *part) for part in parts]


@compiled("dim", "width", "activation", "dtype")
def algorithm_7(
    key: jax.Array,
    moments: Sequence[Moments],
    dim: int,
    width: int,
    activation: Activation,
    dtype: jnp.dtype,
    start: Float[Array, "k d"] | None = None,
) -> tuple[Network, Float[Array, "d k"]]:
    """Return the network and its rows' span, from four independent estimates of the moments.

    The power iteration begins from those of the rows `start` (k, d) that are not zero.
    """
    alpha_key, power_key, tensor_key = jax.random.split(key, 3)
    alpha = unit_rows(jax.random.normal(alpha_key, (dim,), dtype))

    span = estimate_span(power_key, moments[0], alpha, width, activation, start)
    factors = decompose_in_span(tensor_key, moments[1], span, alpha, activation)
    network = solve_signs_and_norms(moments[2], moments[3], span, factors, alpha, activation)
    return network, span


def estimate_span(
    key: jax.Array,
    moment: Moments,
    alpha: Float[Array, " d"],
    width: int,
    activation: Activation,
    start: Float[Array, "k d"] | None,
) -> Float[Array, "d k"]:
    """Return the rows' span V, by shifted power iteration on the matrix P_2 (lines 4 to 19)."""
    j2 = moment_orders(activation)[0]
    p2_times = Partial(_contract_block, moment, [alpha] * (j2 - 2))
    blocks = jax.random.normal(key, (2, len(alpha), width), alpha.dtype)
    if start is not None:
        blocks = jnp.where(start.any(axis=1), start.T, blocks)
    tolerance = 100 * float(jnp.finfo(alpha.dtype).eps)
    return iterate_from(p2_times, blocks, tolerance, _MAX_POWER_STEPS).vectors


def decompose_in_span(
    key: jax.Array,
    moment: Moments,
    span: Float[Array, "d k"],
    alpha: Float[Array, " d"],
    activation: Activation,
) -> Float[Array, "k k"]:
    """Return the rows' directions in the span, up to sign, as the factors of R_3 = P_3(V, V, V)."""
    j3 = moment_orders(activation)[1]
    r3 = moment(span, span, span, *[alpha] * (j3 - 3))
    return decompose_symmetric(key, r3, span.shape[1]).factors


def solve_signs_and_norms(
    first: Moments,
    second: Moments,
    span: Float[Array, "d k"],
    factors: Float[Array, "k k"],
    alpha: Float[Array, " d"],
    activation: Activation,
) -> Network:
    """Find each row's sign and norm from two moments, and return the network (lines 21 to 34)."""
    _, _, l1, l2 = moment_orders(activation)
    directions = factors @ span.T
    overlaps = directions @ alpha
    q2 = second(span, span, *[alpha] * (l2 - 2))
    r = jnp.linalg.lstsq(row_powers(factors, 2).T, q2.ravel())[0]
    from_r = r / (activation.hermite(l2) * overlaps ** (l2 - 2))  # v s^l2 |w|^p
    if activation.parity > 0:
        amplitudes = from_r
    else:
        z = jnp.linalg.lstsq(directions.T, first(None, *[alpha] * (l1 - 1)))[0]
        amplitudes = z / (activation.hermite(l1) * overlaps ** (l1 - 1))  # v s |w|^p
    if activation.parity == 0:
        s = sign(from_r * amplitudes)
        amplitudes, directions = s * amplitudes, s[:, None] * directions
    return Network(*signed_rows(amplitudes, directions, activation), activation=activation)


def algorithm_8(
    data: NetworkData, start: Network, optimizer: optax.GradientTransformation | None = None
) -> Solution:
    """Refine w by gradient descent (Equation 17) with v fixed. The step is Polyak's by default."""
    if optimizer is not None:
        return optax_descent(data, start, optimizer)
    residual = Partial(_residual_of_rows, data.x, data.y, start)
    solution = polyak_descent(residual, start.w, target=2 * round_off(data.y.dtype))
    return solution._replace(params=replace(start, w=solution.params))


def _contract_block(moment: Moments, alphas: list[jax.Array], block: jax.Array) -> jax.Array:
    return moment(None, block, *alphas)


def _residual_of_rows(x: jax.Array, y: jax.Array, network: Network, w: jax.Array) -> jax.Array:
    return relative_residual(x, y, replace(network, w=w))
