"""Looking in the residuals for an interaction, such as x1 x2 x3, which no one projection shows.

The residuals are larger where its factors are, and that singles out a few columns or directions.
The samples are sorted into cells by those jointly, and each cell's mean is tested. So are the means
of cells around a few of the samples.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover.numerics.arrays import masked, nonzero, rms
from jaxrl_recover.numerics.chunks import Chunks, by_rows, over_rows
from jaxrl_recover.recovery.residual_tests import (
    InputProjections,
    bin_scores,
    curved_directions,
    standardized,
)

# The bins along each of the leading coordinates. Every grid has 64 cells.
_GRIDS = np.array(
    [(64, 1, 1, 1, 1, 1), (8, 8, 1, 1, 1, 1), (4, 4, 4, 1, 1, 1), (4, 4, 2, 2, 1, 1), (2,) * 6]
)
_CELLS = 64
_CHANCE = 150  # A chi-square score of 64 cells passes this once in 10^8.
# So many columns are scanned one by one and in threes, on so many samples.
_SCANNED_COLUMNS, _SCANNED_ROWS, _SCANNED_BINS = 32, 1024, 24


def has_interaction(
    key: jax.Array,
    projections: InputProjections,
    residuals: Float[Array, " n"],
    sizes: Float[Array, " n"],
    copies: ArrayLike,
) -> Bool[Array, ""]:
    """Return whether the residuals' mean depends on a few coordinates jointly, beyond chance.

    The `residuals` are in units of their local deviation, and their `sizes` are not.
    Up to `copies` samples may share their noise, as the outputs at one input can.
    """
    x, whitening, _ = projections
    residuals, dim = residuals / nonzero(rms(residuals)), x.shape[1]
    count = min(dim, _GRIDS.shape[1])
    sizes = sizes / nonzero(sizes + sizes.mean() / 2)
    sizes = (sizes - sizes.mean()) / nonzero(sizes.std())

    def leading_columns(scores: jax.Array) -> jax.Array:
        best = jax.lax.top_k(scores, count)[1]
        return by_rows(lambda x: standardized(x, whitening)[:, best], x)

    directions = curved_directions(key, projections, sizes, count)
    coordinates = [
        leading_columns(_size_scores(projections, sizes)),
        whitening.project(x, directions),
    ]
    # A choice by the residuals' size suits their sign too, as far as the noise is skewed.
    skew = jnp.mean(sizes * residuals) ** 2
    choices = [skew * 6 * math.log(dim), skew * 3 * (2.5 * dim + 4 * dim**0.5)]
    if 1 < dim <= _SCANNED_COLUMNS and not isinstance(x, Chunks):
        coordinates.append(leading_columns(_scanned_scores(projections, residuals)))
        choices.append(12 * math.log(dim))
    cells = jax.vmap(_cells)(jnp.stack(coordinates))
    scores = bin_scores(cells.reshape(-1, len(x)), residuals, _CELLS).reshape(len(choices), -1)
    return jnp.any(scores.max(axis=1) > copies * (_CHANCE + jnp.array(choices, scores.dtype)))


def has_local_trend(
    projections: InputProjections, residuals: Float[Array, " n"], copies: ArrayLike
) -> Bool[Array, ""]:
    """Return whether the residuals' mean differs among neighbourhoods of x, beyond chance.

    These follow the inputs' clusters, within which no projection resolves much.
    """
    x, whitening, _ = projections
    if isinstance(x, Chunks):
        return jnp.bool_(False)
    standard = standardized(x, whitening)
    centres = standard[np.linspace(0, len(x) - 1, _CELLS, dtype=np.int32)]
    cells = jnp.argmax(standard @ centres.T - jnp.sum(centres**2, axis=1) / 2, axis=1)
    scores = bin_scores(cells[None], residuals / nonzero(rms(residuals)), _CELLS)
    return scores[0] > copies * _CHANCE


def _size_scores(projections: InputProjections, sizes: Float[Array, " n"]) -> Float[Array, " d"]:
    """Return how strongly the residuals' size follows each column, or that column's own size."""

    def trends(x: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
        standard = standardized(x, projections.whitening)
        return sizes @ standard, sizes @ jnp.abs(standard)

    linear, folded = over_rows(trends, projections.x, sizes)
    return linear**2 + 3 * folded**2  # The size of a normal draw has a third of its variance.


def _scanned_scores(
    projections: InputProjections, residuals: Float[Array, " n"]
) -> Float[Array, " d"]:
    """Return each column's best score, by its own bins or in a product of signs with two others.

    This finds a ripple or a parity, which leave the residuals' size even.
    """
    step = -(-len(residuals) // _SCANNED_ROWS)
    z, signs = (
        standardized(projections.x[::step], projections.whitening),
        jnp.sign(residuals[::step]),
    )
    input_signs, signs = jnp.sign(z) - jnp.sign(z).mean(axis=0), signs - signs.mean()
    moments = jax.lax.map(
        lambda column: (input_signs.T * (signs * column)) @ input_signs, input_signs.T
    )
    i, j, k = np.indices(moments.shape, sparse=True)
    triples = jnp.max(masked(moments**2, (i != j) & (j != k) & (i != k)), axis=(1, 2)) / len(z)
    alone = bin_scores(_bin_indices(z, np.int32(_SCANNED_BINS)).T, signs, _SCANNED_BINS)
    return jnp.maximum(triples, alone - 1.5 * _SCANNED_BINS)


def _cells(z: Float[Array, "n coordinates"]) -> Int[Array, "grids n"]:
    """Return each sample's cell in each grid, from at most 6 coordinates."""
    bins = _GRIDS[:, None, : z.shape[1]].astype(np.int32)
    strides = np.cumprod(bins, axis=-1, dtype=np.int32) // bins
    return jnp.sum(_bin_indices(z, bins) * strides, axis=-1, dtype=jnp.int32)


def _bin_indices(z: Float[Array, "n coordinates"], bins: np.ndarray | np.int32) -> jax.Array:
    """Return each entry's bin along its column. Normal draws fill the bins about evenly."""
    z = z - z.mean(axis=0)
    ranks = jax.nn.sigmoid(1.7 * z / nonzero(rms(z, axis=0)))
    return jnp.minimum((ranks * bins.astype(ranks.dtype)).astype(jnp.int32), bins - 1)
