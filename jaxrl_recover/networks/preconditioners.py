"""Preconditioners for networks: about the inverse of J^T J / n, by structure or outright.

The block of J^T J / n for units i and j is mean(g_i g_j x x^T), with g the units' slopes. It is
close to mean(g_i g_j) times the inputs' covariance, a Kronecker product that is cheap to invert
and that absorbs faint units, nearly parallel units and badly scaled inputs alike. A small network
gets the whole matrix, and a solve then takes a step or two. So does a larger one of smooth units,
which overlap in more ways.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import pytree, replace
from jaxrl_recover.networks.elementwise import slopes
from jaxrl_recover.networks.model import DeepNetwork, Network, count_outputs
from jaxrl_recover.numerics.arrays import flatten_floats, gram_inverse, gram_solver
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.whitening import Whitening

_RIDGE = 1e-4
_ROWS_PER_PARAMETER, _LEAST_ROWS = 4, 2048
_MOST_IN_SPAN, _ROWS_IN_SPAN, _KRONECKER_SHARE = 16, 16, 0.05
# From so many entries of x, the passes that the span's block saves outweigh its compilation.
_MIN_ENTRIES_FOR_SPAN = 2**20
# Up to so many weights, and so many products to form it, the whole matrix is the quicker.
_MOST_IN_WHOLE, _PRODUCTS_IN_WHOLE = 256, 2**26
RowPreconditioner = Callable[[jax.Array], jax.Array]
_Net = TypeVar("_Net", Network, DeepNetwork)


def mean_gram_inverse(columns: Float[Array, "n k"]) -> Float[Array, "k k"]:
    """Return the inverse of the columns' matrix of mean products."""
    return gram_inverse(columns.T @ columns / len(columns), _RIDGE)


def slope_gram_inverse(x: Float[Array, "n d"], network: Network) -> Float[Array, "k k"]:
    """Return the inverse of mean(g_i g_j) for the units' slopes g, over samples and outputs."""
    gains, v = slopes(network.act, network.preactivations(x)), network.v
    if v.ndim == 1:
        return mean_gram_inverse(v * gains)
    return gram_inverse((gains.T @ gains) * (v @ v.T) / (len(x) * v.shape[1]), _RIDGE)


def span_preconditioner(
    gains: Float[Array, "n k"], z: Float[Array, "n k"], rows: Float[Array, "k size"], has_bias: bool
) -> RowPreconditioner:
    """Return about the inverse of J^T J / n, as a map on a network's whitened rows.

    `gains` are the output's slopes in the preactivations `z`. They depend on the
    inputs within the rows' span, so the Kronecker product is far off there, above all for a
    rotation of two rows. That block is small enough to be formed and inverted.
    """
    (count, width), gram = z.shape, gains.T @ gains / len(z)
    outside = gram_inverse(gram, _RIDGE)
    if width > _MOST_IN_SPAN:
        return lambda gradient: outside @ gradient
    stride = max(count // max(_ROWS_IN_SPAN * width**2, _LEAST_ROWS), 1)
    gains, z = gains[::stride], z[::stride]
    if has_bias:
        z = jnp.pad(z, ((0, 0), (0, 1)), constant_values=1)
        rows = jnp.vstack([rows, jnp.zeros_like(rows[0]).at[-1].set(1)])
    overlaps, jacobian = rows @ rows.T, (gains[:, :, None] * z[:, None]).reshape(len(z), -1)
    # Some of the product stays, for a unit that is on at few of these samples.
    block = jacobian.T @ jacobian / len(z) + _KRONECKER_SHARE * jnp.kron(gram, overlaps)
    inside, duals = gram_inverse(block, _RIDGE), gram_inverse(overlaps, _RIDGE) @ rows

    def apply(gradient: jax.Array) -> jax.Array:
        along = gradient @ rows.T
        within = (inside @ along.ravel()).reshape(along.shape)
        return outside @ (gradient - along @ duals) + within @ rows

    return apply


def is_small(x: Float[Array, "n d"], network: Network) -> bool:
    """Return whether the whole of J^T J is cheap to form and to invert."""
    size = network.w.size + len(network.w) * (network.b is not None)
    cheap = size <= _MOST_IN_WHOLE and len(x) * size**2 <= _PRODUCTS_IN_WHOLE
    return cheap and not isinstance(x, Chunks)


def full_preconditioner(
    gains: Float[Array, "n k"], x: Float[Array, "n d"], whitening: Whitening
) -> RowPreconditioner:
    """Return the inverse of J^T J / n as a map on a network's whitened rows, given its slopes."""
    white = whitening.project(x, jnp.eye(whitening.size, dtype=x.dtype))
    jacobian = (gains[:, :, None] * white[:, None]).reshape(len(x), -1)
    solve = gram_solver(jacobian.T @ jacobian / len(x), _RIDGE)
    return lambda gradient: solve(gradient.ravel()).reshape(gradient.shape)


@pytree
class Kronecker:
    """The preconditioner for two-layer networks on the inputs `x`."""

    whitening: Whitening
    x: Float[Array, "n d"]

    def __call__(self, network: Network) -> Callable[[Network], Network]:
        """Return the map from a gradient to a step. A v of signs takes no step."""
        whitening = self.whitening
        if network.is_signed and is_small(self.x, network):
            gains = network.v * slopes(network.act, network.preactivations(self.x))
            precondition = full_preconditioner(gains, self.x, whitening)
        elif network.is_signed and math.prod(self.x.shape) >= _MIN_ENTRIES_FOR_SPAN:
            z, rows = network.preactivations(self.x), whitening.from_raw(network.w, network.b)
            precondition = span_preconditioner(
                network.v * slopes(network.act, z), z, rows, network.b is not None
            )
        else:
            precondition = partial(jnp.matmul, slope_gram_inverse(self.x, network))

        def inner(gradient: Network) -> Network:
            w, b = whitening.to_raw(precondition(whitening.pull_back(gradient.w, gradient.b)))
            return replace(gradient, v=jnp.zeros_like(gradient.v), w=w, b=b)

        if network.is_signed:
            return inner
        outputs = count_outputs(network)
        outer = outputs * mean_gram_inverse(network.act(network.preactivations(self.x)))

        def apply(gradient: Network) -> Network:
            c = None if gradient.c is None else outputs * gradient.c
            return replace(inner(gradient), v=outer @ gradient.v, c=c)

        return apply


@pytree
class GaussNewton:
    """The whole inverse of J^T J / n for a small network of any kind, from some rows of `x`."""

    whitening: Whitening
    x: Float[Array, "n d"]

    def __call__(self, network: _Net) -> Callable[[_Net], _Net]:
        vector, rebuild = flatten_floats(network)
        outputs, whitening = count_outputs(network), self.whitening
        wanted = max(_ROWS_PER_PARAMETER * len(vector), _LEAST_ROWS) // outputs
        wanted = min(max(wanted, _ROWS_PER_PARAMETER * network.w.size), len(self.x))
        x = self.x[np.linspace(0, len(self.x) - 1, wanted).round().astype(int)]

        def to_raw(change: jax.Array) -> jax.Array:
            """Unwhiten a change of the first layer, which loses no digits while it is white."""
            tree = rebuild(change)
            w, b = whitening.to_raw(
                tree.w if tree.b is None else jnp.column_stack([tree.w, tree.b])
            )
            return flatten_floats(replace(tree, w=w, b=b))[0]

        pull = jax.linear_transpose(to_raw, vector)

        def gradients(point: jax.Array) -> jax.Array:
            rows = jax.jacrev(lambda values: rebuild(values)(point).ravel())(vector)
            return jax.vmap(pull)(rows)[0]

        jacobian = jax.vmap(gradients)(x).reshape(-1, len(vector))
        # A kinked unit may be on for few samples, and all of those left out.
        ridge = _RIDGE if network.act.kinked_part else float(jnp.finfo(x.dtype).eps) ** (2 / 3)
        inverse = gram_inverse(jacobian.T @ jacobian / len(jacobian), ridge)
        return lambda gradient: rebuild(to_raw(inverse @ pull(flatten_floats(gradient)[0])[0]))


NetworkPreconditioner = Kronecker | GaussNewton
