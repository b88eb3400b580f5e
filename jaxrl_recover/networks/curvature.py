"""A preconditioner for least squares in a network's rows.

The block of J^T J / n for units i and j is mean(g_i g_j x x^T), with g the units' slopes. It is
close to mean(g_i g_j) times the inputs' covariance, a Kronecker product that is cheap to invert
and that absorbs faint units, nearly parallel units and badly scaled inputs alike.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl_recover.networks.model import Network
from jaxrl_recover.numerics.arrays import gram_inverse
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.tracing import replace

_RIDGE = 1e-4


def slopes(function: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
    """The derivative of an entrywise function."""
    return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def mean_gram_inverse(columns: jax.Array) -> jax.Array:
    return gram_inverse(columns.T @ columns / len(columns), _RIDGE)


def unit_mixing(x: jax.Array, network: Network) -> jax.Array:
    """The inverse of mean(g_i g_j), (k, k)."""
    return mean_gram_inverse(network.v * slopes(network.act, network.preactivations(x)))


def precondition_network(
    whitening: Whitening, x: jax.Array, network: Network
) -> Callable[[Network], Network]:
    """Gradient to step. The step in v is zero, which keeps it at +1 or -1."""
    mixing = unit_mixing(x, network)

    def apply(gradient: Network) -> Network:
        w, b = whitening.to_raw(mixing @ whitening.pull_back(gradient.w, gradient.b))
        return replace(gradient, v=jnp.zeros_like(gradient.v), w=w, b=b)

    return apply
