"""The alpha-free moment estimate.

Algorithm 7 contracts its moments with a random vector alpha, which is nearly orthogonal to some
row, and spends a quarter of the samples on each step. This uses whole moments and all samples,
and first removes from the labels the lower orders, which only add variance.
"""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network, signed_rows
from jaxrl_recover.networks.paper import moment_orders
from jaxrl_recover.numerics.arrays import regress
from jaxrl_recover.numerics.hermite import hermite_moment
from jaxrl_recover.numerics.power import power_iteration
from jaxrl_recover.numerics.tensor import decompose_symmetric

_PASSES = 3
_ALTERNATIONS = 20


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
