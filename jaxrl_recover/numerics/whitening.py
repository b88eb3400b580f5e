"""Coordinates in which the inputs have unit covariance, applied to weights and not to data."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrl_recover._jax import branch, compiled, is_eager, pytree, replace
from jaxrl_recover.numerics.arrays import fixed_probes, nonzero, unit_rows
from jaxrl_recover.numerics.chunks import (
    Chunks,
    by_bands,
    by_rows,
    column_peaks,
    first_row,
    over_rows,
)

MAX_DENSE_DIM = 512
"""Above this dimension only the columns' scales are equalised, so that no d x d array exists."""
# Above this dimension the d x d work is worth skipping for inputs that are white already.
_ALWAYS_DENSE_DIM = 128

Moments = tuple[jax.Array, jax.Array]
"""Each column's mean and deviation."""


@pytree
class Whitening:
    """Maps a row of weights on whitened inputs to the same affine function of the raw inputs.

    With a `mean`, the whitened input ends in a constant 1, and rows have d + 1 entries.
    """

    mean: Float[Array, " d"] | None
    scale: Float[Array, " d"]
    factor: Float[Array, "d d"] | None  # Cholesky factor of the correlations.
    inverse_factor: Float[Array, "d d"] | None
    moments: Moments | None = None  # The inputs' own, for whoever else needs them.

    @property
    def size(self) -> int:
        return len(self.scale) + (self.mean is not None)

    def to_raw(
        self, rows: Float[Array, "m size"]
    ) -> tuple[Float[Array, "m d"], Float[Array, " m"] | None]:
        """Return the weights and biases on the raw inputs that these whitened rows stand for."""
        weights = rows[:, : len(self.scale)]
        if self.inverse_factor is not None:
            weights = weights @ self.inverse_factor
        weights = weights / self.scale
        return weights, None if self.mean is None else rows[:, -1] - weights @ self.mean

    def from_raw(
        self, weights: Float[Array, "m d"], biases: Float[Array, " m"] | None
    ) -> Float[Array, "m size"]:
        """Return the whitened rows that stand for these weights and biases on the raw inputs."""
        rows = weights * self.scale
        if self.factor is not None:
            rows = rows @ self.factor
        if self.mean is None or biases is None:
            return rows
        return jnp.column_stack([rows, biases + weights @ self.mean])

    def apply(self, x: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        """Return the whitened inputs themselves, with no constant."""
        standard = (x if self.mean is None else x - self.mean) / self.scale
        return standard if self.inverse_factor is None else standard @ self.inverse_factor.T

    def pull_back(
        self, weights: Float[Array, "m d"], biases: Float[Array, " m"] | None
    ) -> Float[Array, "m size"]:
        """Map a gradient in the raw weights and biases to one in the whitened rows."""
        like = jnp.zeros((len(weights), self.size), weights.dtype)
        return jax.linear_transpose(self.to_raw, like)((weights, biases))[0]

    def project(self, x: Float[Array, "n d"], rows: Float[Array, "m size"]) -> Float[Array, "n m"]:
        """Return the products of the whitened inputs with the rows."""
        weights, biases = self.to_raw(rows)
        products = by_rows(lambda x: x @ weights.T, x)
        return products if biases is None else products + biases

    def correlate(
        self, x: Float[Array, "n d"], values: Float[Array, "n m"]
    ) -> Float[Array, "m size"]:
        """Return the mean of each column of `values` times the whitened input."""
        biases = None if self.mean is None else values.sum(axis=0)
        return self.pull_back(over_rows(lambda x, values: values.T @ x, x, values), biases) / len(x)

    def second_moment(
        self, x: Float[Array, "n d"], signal: Float[Array, " n"], block: Float[Array, "size m"]
    ) -> Float[Array, "size m"]:
        """Return mean(signal x x^T) @ block in whitened coordinates, with no square matrix."""
        return self.correlate(x, signal[:, None] * self.project(x, block.T)).T

    def whole_second_moment(
        self, x: Float[Array, "n d"], signal: Float[Array, " n"]
    ) -> Float[Array, "size size"]:
        """Return the matrix mean(signal x x^T) in whitened coordinates, from one pass over `x`."""

        def sums(x: jax.Array, signal: jax.Array) -> tuple[jax.Array, jax.Array]:
            standard = (x if self.mean is None else x - self.mean) / self.scale
            return (signal[:, None] * standard).T @ standard, signal @ standard

        matrix, edge = over_rows(sums, x, signal / len(x))
        if (inverse := self.inverse_factor) is not None:
            matrix, edge = inverse @ matrix @ inverse.T, inverse @ edge
        if self.mean is None:
            return matrix
        return jnp.block([[matrix, edge[:, None]], [edge, signal.mean()]])


def already_white(dim: int, dtype: DTypeLike, *, affine: bool = False) -> Whitening:
    """Return the whitening that changes nothing, for standard Gaussian inputs."""
    return Whitening(jnp.zeros(dim, dtype) if affine else None, jnp.ones(dim, dtype), None, None)


def whiten(x: Float[Array, "n d"], *, affine: bool, rough: bool = False) -> Whitening:
    """Whiten the rows of `x`: about their mean if `affine`, else about the origin.

    `rough` leaves correlations alone wherever removing them would take noticeable time.
    """
    dim = x.shape[1]
    scaled = _equalize(x, affine, decorrelated=dim <= _ALWAYS_DENSE_DIM)
    if dim <= _ALWAYS_DENSE_DIM or rough or dim > MAX_DENSE_DIM:
        return scaled
    white, unchanged = _looks_white(scaled, x)
    # Traced branches must give one structure. The host can spare the products with the identity.
    return branch(
        white, lambda: scaled if is_eager() else unchanged, lambda: _decorrelate(scaled, x)
    )


@compiled("affine", "decorrelated")
def _equalize(x: Float[Array, "n d"], affine: bool, decorrelated: bool) -> Whitening:
    """Return the whitening that equalises the columns' scales, and if asked decorrelates them."""
    mean, spread = column_moments(x)
    scale = jnp.where(spread > 0, spread, jnp.abs(mean)) if affine else jnp.hypot(mean, spread)
    scaled = Whitening(mean if affine else None, nonzero(scale), None, None, (mean, spread))
    return _decorrelate(scaled, x) if decorrelated else scaled


@compiled(level=1)
def _decorrelate(scaled: Whitening, x: Float[Array, "n d"]) -> Whitening:
    """Add the Cholesky factor of the correlations to a whitening that only scales the columns."""

    def gram(x: jax.Array, counted: jax.Array) -> jax.Array:
        standard = (x if scaled.mean is None else x - scaled.mean) / scaled.scale * counted
        return standard.T @ standard

    identity = jnp.eye(x.shape[1], dtype=x.dtype)
    correlations = over_rows(gram, x, jnp.ones((len(x), 1), x.dtype)) / len(x)
    # The ridge keeps dependent columns from being blown up into directions of round-off.
    ridge = 8 * x.shape[1] * jnp.finfo(x.dtype).eps
    factor = jnp.linalg.cholesky(correlations + ridge * identity)
    inverse = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
    return replace(scaled, factor=factor, inverse_factor=inverse)


def column_moments(x: Float[Array, "n d"]) -> Moments:
    """Return each column's mean and deviation. A column constant to round-off has deviation 0."""
    if isinstance(x, Chunks):
        mean, spread = _chunked_moments(x)
    else:
        mean, spread = (part.ravel()[: x.shape[1]] for part in by_bands(_band_moments, x))
    return mean, jnp.where(spread > 8 * jnp.finfo(x.dtype).eps * jnp.abs(mean), spread, 0)


def _band_moments(x: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = x[0] + jnp.mean(x - x[0], axis=0)
    # Each of these is one pass with no copy. A deviation that is not round-off keeps its square.
    peak = nonzero(jnp.max(jnp.abs(x), axis=0))
    return mean, peak * jnp.sqrt(jnp.mean(((x - mean) / peak) ** 2, axis=0))


def _chunked_moments(x: Chunks) -> tuple[jax.Array, jax.Array]:
    first, shares = first_row(x), jnp.full(len(x), 1 / len(x), x.dtype)
    mean = first + over_rows(lambda x, shares: shares @ (x - first), x, shares)
    peak = nonzero(column_peaks(lambda x: x - mean, x))
    squares = over_rows(lambda x, shares: shares @ ((x - mean) / peak) ** 2, x, shares)
    return mean, peak * jnp.sqrt(squares)


@compiled(level=0)
def _looks_white(scaled: Whitening, x: Float[Array, "n d"]) -> tuple[jax.Array, Whitening]:
    """Return whether the correlations C are no larger than chance, and the whitening if so.

    Chance makes |(C - I) p|^2 = d / n.
    """
    # The answer changes how fast solvers converge, and not what they find.
    probes = unit_rows(fixed_probes((8, scaled.size), x.dtype))
    excess = scaled.correlate(x, scaled.project(x, probes)) - probes
    white = jnp.sum(excess**2) / len(probes) < 1.25 * scaled.size / len(x)
    identity = jnp.eye(x.shape[1], dtype=x.dtype)
    return white, replace(scaled, factor=identity, inverse_factor=identity)
