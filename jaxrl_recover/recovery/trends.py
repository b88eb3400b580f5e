"""Looking for structure in residuals, along a few one-dimensional views of the inputs.

A missing unit, a wrong activation or an offset leaves a trend in the residuals' mean, and noise
that varies with x leaves one in their size. Both are sought by binning the samples along each view.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.chunks import by_rows, over_rows
from jaxrl_recover.numerics.power import power_iteration
from jaxrl_recover.numerics.whitening import Whitening, whiten

# In deviations from a view's mean.
_EDGES = (-2.2, -1.6, -1.1, -0.7, -0.35, -0.12, 0.12, 0.35, 0.7, 1.1, 1.6, 2.2)
_BINS = len(_EDGES) + 1
_POWER_STEPS = 10
_VARIANCE_PASSES = 3


class Views(NamedTuple):
    """The inputs, with the views of them that do not depend on the residuals, (2, n)."""

    x: jax.Array
    whitening: Whitening
    fixed: jax.Array


def make_views(x: jax.Array, predictions: jax.Array) -> Views:
    whitening = whiten(x, affine=True)
    distances = by_rows(lambda x: jnp.linalg.norm(_standardized(x, whitening), axis=1), x)
    return Views(x, whitening, jnp.stack([predictions, distances]))


def _standardized(x: jax.Array, whitening: Whitening) -> jax.Array:
    assert whitening.mean is not None
    return (x - whitening.mean) / whitening.scale


def has_trend(key: jax.Array, views: Views, residuals: jax.Array) -> jax.Array:
    """Whether the residuals' mean depends on x by more than chance explains."""
    residuals = residuals / nonzero(rms(residuals))
    # An odd function of a direction has no second moment there, but its size does.
    signals = jnp.stack([residuals, jnp.abs(residuals)])
    bins, chance = _binned_views(key, views, signals)
    # Each bin is measured against its own scatter, so that uneven noise is no trend. It is
    # taken to be at least the average, since a bin may have missed skewed noise's rare values.
    scatter = jnp.maximum(_bin_sums(bins, residuals**2), _bin_sums(bins, jnp.ones_like(residuals)))
    scores = _bin_sums(bins, residuals) ** 2 / nonzero(scatter)
    return jnp.any(scores.sum(axis=1) > chance)


def noise_variances(key: jax.Array, views: Views, squares: jax.Array, kept: jax.Array) -> jax.Array:
    """The noise variance at each sample, from the squared residuals of the `kept` ones.

    It is constant but for a factor from each view that shows more than chance.
    """

    def add_factor(index: jax.Array, variances: jax.Array) -> jax.Array:
        ratios = kept * squares / variances
        # Sizes, as their tails are lighter than those of squares.
        sizes = jnp.sqrt(ratios)
        sizes = kept * (sizes - sizes.sum() / kept.sum())
        sizes = sizes / nonzero(rms(sizes))
        bins, chance = _binned_views(jax.random.fold_in(key, index), views, sizes[None])
        counts = _bin_sums(bins, kept)
        excess = jnp.sum(_bin_sums(bins, sizes) ** 2 / nonzero(counts), axis=1) / chance
        best = jnp.argmax(excess)
        sums, counts = _bin_sums(bins[best][None], ratios)[0], counts[best]
        # Imaginary samples at the present level steady the thin bins. Heavy-tailed noise needs
        # more, or a bin that missed its rare values would get a weight that biases the fit.
        within = ratios / nonzero(sums / nonzero(counts))[bins[best]]
        imagined = jnp.maximum(within @ within / kept.sum() - 1, 2)
        factors = (sums + imagined) / (counts + imagined)
        return jnp.where(excess[best] > 1, variances * factors[bins[best]], variances)

    level = nonzero(kept @ squares / kept.sum())
    return jax.lax.fori_loop(0, _VARIANCE_PASSES, add_factor, jnp.full_like(squares, level))


def _binned_views(key: jax.Array, views: Views, signals: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each sample's bin in each view, and the chi-square score that chance reaches in each.

    The views are the fixed ones, and the directions and the columns along which the signals
    have the strongest linear and quadratic trends.
    """
    x, whitening, fixed = views
    dim = x.shape[1]
    signals = jnp.tanh((signals - signals.mean(axis=1, keepdims=True)) / 2)
    signals = signals - signals.mean(axis=1, keepdims=True)

    def curved_direction(signal: jax.Array) -> jax.Array:
        operator = Partial(Whitening.second_moment, whitening, x, signal)
        size = whitening.size
        pairs = power_iteration(key, operator, size, 2, max_steps=_POWER_STEPS, dtype=x.dtype)
        return pairs.vectors.T

    curved = jax.lax.map(curved_direction, signals).reshape(-1, whitening.size)
    directions = jnp.vstack([whitening.correlate(x, signals.T), curved])
    values = jnp.vstack(
        [fixed, _strongest_column(x, whitening, signals[0]), whitening.project(x, directions).T]
    )
    values = values - values.mean(axis=1, keepdims=True)
    values = values / nonzero(rms(values, axis=1))[:, None]
    bins = jnp.sum(values[..., None] > jnp.array(_EDGES, x.dtype), axis=-1, dtype=jnp.int32)
    # Choosing a column or a direction to suit the residuals raises what chance can reach.
    choice = (
        [0] * len(fixed)
        + [2 * jnp.log(dim)]
        + [2.5 * (dim - 1) + 4 * (dim - 1) ** 0.5] * len(directions)
    )
    return bins, 2.8 * _BINS + jnp.array(choice, x.dtype)


def _strongest_column(x: jax.Array, whitening: Whitening, signal: jax.Array) -> jax.Array:
    def trends(x: jax.Array, signal: jax.Array) -> tuple[jax.Array, jax.Array]:
        standard = _standardized(x, whitening)
        return signal @ standard, signal @ standard**2

    linear, quadratic = over_rows(trends, x, signal)
    best = jnp.argmax(linear**2 + quadratic**2 / 2)
    return by_rows(lambda x: _standardized(x, whitening)[:, best], x)


def _bin_sums(bins: jax.Array, values: jax.Array) -> jax.Array:
    # A masked sum, since a scatter adds in a different order on each GPU run.
    return jnp.sum(jnp.where(bins[:, None] == jnp.arange(_BINS)[:, None], values, 0), axis=-1)
