"""Coordinates in which the inputs have unit covariance, applied to weights and not to data."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.tracing import pytree

MAX_DENSE_DIM = 512
"""Above this dimension only the columns' scales are equalised, so that no d x d array exists."""


@pytree
class Whitening:
    """Maps a row of weights on whitened inputs to the same affine function of the raw inputs.

    With a `mean`, the whitened input ends in a constant 1, and rows have d + 1 entries.
    """

    mean: jax.Array | None
    scale: jax.Array
    factor: jax.Array | None  # Cholesky factor of the correlations.
    inverse_factor: jax.Array | None

    @property
    def size(self) -> int:
        return len(self.scale) + (self.mean is not None)

    def to_raw(self, rows: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Weights (m, d) and biases (m,) from whitened rows (m, size)."""
        weights = rows[:, : len(self.scale)]
        if self.inverse_factor is not None:
            weights = weights @ self.inverse_factor
        weights = weights / self.scale
        return weights, None if self.mean is None else rows[:, -1] - weights @ self.mean

    def from_raw(self, weights: jax.Array, biases: jax.Array | None) -> jax.Array:
        """The inverse of `to_raw`."""
        rows = weights * self.scale
        if self.factor is not None:
            rows = rows @ self.factor
        if self.mean is None or biases is None:
            return rows
        return jnp.column_stack([rows, biases + weights @ self.mean])

    def pull_back(self, weights: jax.Array, biases: jax.Array | None) -> jax.Array:
        """The transpose of `to_raw`: a raw gradient as a gradient in the whitened rows."""
        like = jnp.zeros((len(weights), self.size), weights.dtype)
        return jax.linear_transpose(self.to_raw, like)((weights, biases))[0]

    def project(self, x: jax.Array, rows: jax.Array) -> jax.Array:
        """The whitened inputs times the rows, (n, m)."""
        weights, biases = self.to_raw(rows)
        return x @ weights.T if biases is None else x @ weights.T + biases

    def correlate(self, x: jax.Array, values: jax.Array) -> jax.Array:
        """The mean of each column of `values` (n, m) times the whitened input, (m, size)."""
        biases = None if self.mean is None else values.sum(axis=0)
        return self.pull_back(values.T @ x, biases) / len(x)


def whiten(x: jax.Array, *, affine: bool) -> Whitening:
    """Whiten the rows of `x`: about their mean if `affine`, else about the origin."""
    count, dim = x.shape
    resolution = jnp.finfo(x.dtype).eps
    mean = x.mean(axis=0) if affine else None
    centred = x if mean is None else x - mean
    scale = rms(centred, axis=0)
    if mean is not None:
        scale = jnp.where(scale > 8 * resolution * jnp.abs(mean), scale, jnp.abs(mean))
    scale = nonzero(scale)
    if dim > MAX_DENSE_DIM:
        return Whitening(mean, scale, None, None)
    identity = jnp.eye(dim, dtype=x.dtype)
    standard = centred / scale
    # The ridge keeps dependent columns from being blown up into directions of pure round-off.
    factor = jnp.linalg.cholesky(standard.T @ standard / count + 8 * dim * resolution * identity)
    inverse = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
    return Whitening(mean, scale, factor, inverse)
