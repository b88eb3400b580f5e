"""Recovery by moments: Algorithms 7 and 8 of Huang et al., repaired, and an alpha-free estimate.

Algorithm 7 contracts its moments with a random vector alpha, which is nearly orthogonal to some
row, and spends a quarter of the samples on each step. This uses whole moments and all samples,
and first removes from the labels the lower orders, which only add variance.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network, scale_output, signed_rows
from jaxrl_recover.numerics.arrays import nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.least_squares import polyak_descent
from jaxrl_recover.numerics.moments import hermite_moment, power_iteration
from jaxrl_recover.numerics.tensor import decompose_symmetric, row_powers
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.refine import relative_residual, round_off

_PASSES = 3
_ALTERNATIONS = 20


Moments = Callable[..., jax.Array]
"""factors -> M_j(factors), with the factors of `hermite_moment`. A pytree, such as a Partial."""


def moment_orders(activation: Activation) -> tuple[int, int, int, int]:
    """j2 and j3 of Definition A.16, and l1 and l2 of lines 21 to 27."""
    odd, even = activation.first_order(1, 3), activation.first_order(2, 4)
    j2, j3 = activation.first_order(2, 3, 4), activation.first_order(3, 4)
    if j2 is None or j3 is None:
        raise ValueError(
            f"activation {activation} has zero third and fourth moments, so moments fix its rows "
            'only up to a rotation. Use method="auto", which recovers the function.'
        )
    return j2, j3, odd or even or 0, even or 3


def split_moments(x: jax.Array, y: jax.Array) -> list[Moments]:
    """Line 3: the moments of four equal parts of the samples."""
    parts = zip(jnp.array_split(x, 4), jnp.array_split(y, 4), strict=True)
    return [Partial(hermite_moment, *part) for part in parts]


@compiled("dim", "width", "activation", "dtype")
def algorithm_7(
    key: jax.Array,
    moments: Sequence[Moments],
    dim: int,
    width: int,
    activation: Activation,
    dtype: jnp.dtype,
) -> Network:
    """The method of moments, from four independent estimates of them."""
    alpha_key, power_key, tensor_key = jax.random.split(key, 3)
    alpha = unit_rows(jax.random.normal(alpha_key, (dim,), dtype))
    j2, j3, _, _ = moment_orders(activation)

    p2_times = Partial(_contract_block, moments[0], [alpha] * (j2 - 2))
    subspace = power_iteration(
        power_key, p2_times, dim, width, shifted=True, max_steps=20_000, dtype=dtype
    ).vectors
    r3 = moments[1](subspace, subspace, subspace, *[alpha] * (j3 - 3))
    factors = decompose_symmetric(tensor_key, r3, width).factors
    return _signs_and_norms(moments[2], moments[3], subspace, factors, alpha, activation)


def algorithm_8(start: Network, x: jax.Array, y: jax.Array) -> Estimate:
    """Gradient descent on w (Equation 17) from Algorithm 7's estimate, with v held fixed."""
    scale = nonzero(rms(y))
    start = scale_output(start, 1 / scale)
    residual = Partial(_residual_of_rows, x, y / scale, start)
    solution = polyak_descent(residual, start.w, target=2 * round_off(y.dtype))
    return Estimate(scale_output(replace(start, w=solution.params), scale), solution.converged)


def _contract_block(moment: Moments, alphas: list[jax.Array], block: jax.Array) -> jax.Array:
    return moment(None, block, *alphas)


def _residual_of_rows(x: jax.Array, y: jax.Array, network: Network, w: jax.Array) -> jax.Array:
    return relative_residual(x, y, replace(network, w=w))


def _signs_and_norms(
    first: Moments,
    second: Moments,
    subspace: jax.Array,
    factors: jax.Array,
    alpha: jax.Array,
    activation: Activation,
) -> Network:
    """Lines 21 to 34. `directions` are the unit rows up to signs s."""
    _, _, l1, l2 = moment_orders(activation)
    directions = factors @ subspace.T
    overlaps = directions @ alpha
    q2 = second(subspace, subspace, *[alpha] * (l2 - 2))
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


def moment_estimate(
    key: jax.Array, x: jax.Array, y: jax.Array, width: int, activation: Activation
) -> Network:
    span_key, tensor_key = jax.random.split(key)
    j2, j3, _, _ = moment_orders(activation)
    curved = _remove_orders(x, y, 1)
    find_span = _span_from_second_moment if j2 == 2 else _span_from_third_moment
    subspace = find_span(span_key, x, curved, width)
    inner = x @ subspace
    tensor = hermite_moment(inner, _remove_orders(inner, curved, 2), *[None] * j3)
    factors = decompose_symmetric(tensor_key, tensor, width).factors

    z = inner @ factors.T
    sides = jnp.ones(width, y.dtype)
    if activation.parity == 0:
        both = jnp.abs(regress(jnp.hstack([activation(z), activation(-z)]), y))
        sides = jnp.where(both[:width] >= both[width:], sides, -sides)
    amplitudes = regress(activation(z * sides), y)
    directions = sides[:, None] * factors @ subspace.T
    return Network(*signed_rows(amplitudes, directions, activation), activation=activation)


def _remove_orders(x: jax.Array, y: jax.Array, highest: int) -> jax.Array:
    """`y` less its regression on the Hermite polynomials of `x` up to order 1 or 2."""

    def subtract(rest: jax.Array, part: jax.Array) -> jax.Array:
        return rest - regress(part[:, None], rest)[0] * part

    def one_pass(_: jax.Array, rest: jax.Array) -> jax.Array:
        rest = rest - rest.mean()
        rest = subtract(rest, x @ hermite_moment(x, rest, None))
        if highest == 2:
            form = hermite_moment(x, rest, None, None)
            rest = subtract(rest, jnp.sum((x @ form) * x, axis=1) - jnp.trace(form))
        return rest

    return jax.lax.fori_loop(0, _PASSES, one_pass, y)


def _span_from_second_moment(key: jax.Array, x: jax.Array, y: jax.Array, width: int) -> jax.Array:
    operator = Partial(hermite_moment, x, y, None)
    return power_iteration(
        key, operator, x.shape[1], width, tolerance=1e-5, max_steps=200, dtype=y.dtype
    ).vectors


def _span_from_third_moment(key: jax.Array, x: jax.Array, y: jax.Array, width: int) -> jax.Array:
    """For odd activations: alternate V <- the leading left singular vectors of M_3(I, V, V)."""

    def alternate(_: jax.Array, subspace: jax.Array) -> jax.Array:
        unfolded = hermite_moment(x, y, None, subspace, subspace).reshape(x.shape[1], -1)
        return jnp.linalg.svd(unfolded, full_matrices=False)[0][:, :width]

    magnitude = jnp.abs(y) - jnp.abs(y).mean()
    start = _span_from_second_moment(key, x, magnitude, width)
    return jax.lax.fori_loop(0, _ALTERNATIONS, alternate, start)
