"""Looking in the residuals for what the model lacks: a trend, a rare unit, a higher degree.

A missing unit, a wrong activation or an offset leaves a trend in the residuals' mean, and noise
that varies with x leaves one in their size. Both are sought by binning the samples along a few
projections, each of which gives one number for each sample.

A unit that is rarely on leaves a small patch of large residuals, which binned trends take for noise
of high variance. The difference is that one hinge, relu(u.x + b), can explain it.

Terms above a polynomial's degree misfit most on a few outlying samples, so binned trends take them
for uneven noise. They are tested as further features.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover.numerics.arrays import (
    draw_evenly,
    gram_inverse,
    masked,
    nonzero,
    rms,
    select_float,
)
from jaxrl_recover.numerics.chunks import Chunks, by_rows, over_rows
from jaxrl_recover.numerics.least_squares import least_squares
from jaxrl_recover.numerics.linearization import solve_linear
from jaxrl_recover.numerics.moments import power_iteration
from jaxrl_recover.numerics.whitening import Whitening, column_moments, whiten
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.refine import model_jacobian

# In deviations from a projection's mean.
_EDGES = (-2.2, -1.6, -1.1, -0.7, -0.35, -0.12, 0.12, 0.35, 0.7, 1.1, 1.6, 2.2)
_BINS = len(_EDGES) + 1
_POWER_STEPS = 10
_FEW_INPUTS = 96  # Up to this many, a whole matrix of moments costs less than those steps.
_VARIANCE_PASSES = 3

_NEAR_HINGE, _LEAST_NEAR_HINGE = 64, 1024  # Samples for each input, and in all.

_DIRECTIONS = 3
_SPAN_STEPS = 4
_PROBES = 32
_MAX_SAMPLES = 20_000  # With more than this, the binned trends see such terms.
# The Wald statistic for each term. It is about 1 by chance, and up to 4 under very uneven noise.
_CHANCE = 4.5


class InputProjections(NamedTuple):
    """The inputs, with the two projections of them that do not depend on the residuals."""

    x: Float[Array, "n d"]
    whitening: Whitening
    fixed: Float[Array, "2 n"]


def project_inputs(x: Float[Array, "n d"], predictions: Float[Array, " n"]) -> InputProjections:
    """Return the whitened inputs, with their predictions and their distances from the mean."""
    whitening = whiten(x, affine=True)
    distances = by_rows(lambda x: jnp.linalg.norm(standardized(x, whitening), axis=1), x)
    return InputProjections(x, whitening, jnp.stack([predictions, distances]))


def standardized(x: Float[Array, "n d"], whitening: Whitening) -> Float[Array, "n d"]:
    assert whitening.mean is not None
    return (x - whitening.mean) / whitening.scale


def has_trend(
    key: jax.Array, projections: InputProjections, residuals: Float[Array, " n"], copies: ArrayLike
) -> Bool[Array, ""]:
    """Return whether the residuals' mean depends on x beyond chance. Each occurs `copies` times."""
    residuals = residuals / nonzero(rms(residuals))
    # An odd function of a direction has no second moment there, but its size does.
    signals = jnp.stack([residuals, jnp.abs(residuals)])
    bins, chance = _binned_projections(key, projections, signals)
    return jnp.any(bin_scores(bins, residuals, _BINS) > copies * chance)


def bin_scores(
    bins: Int[Array, "projections n"], residuals: Float[Array, " n"], count: int
) -> Float[Array, " projections"]:
    """Return the chi-square score of residuals of unit RMS, for each row of bins."""
    columns = jnp.column_stack([residuals, residuals**2, jnp.ones_like(residuals)])
    sums, squares, counts = jnp.moveaxis(_bin_sums(bins, columns, count), -1, 0)
    # Each bin is measured against its own scatter, so that uneven noise is no trend. It is
    # taken to be at least the average, since a bin may have missed skewed noise's rare values.
    return jnp.sum(sums**2 / nonzero(jnp.maximum(squares, counts)), axis=1)


class _VarianceState(NamedTuple):
    variances: jax.Array
    bins: jax.Array
    passes: jax.Array
    found: jax.Array  # The latest pass found a factor.


class Strata(NamedTuple):
    """The choices behind an estimate of the noise, which a small change of the data leaves alone.

    Attributes:
        bins: Each sample's bin for each factor of the variance. -1 is no factor.
        kept: The samples that count.
    """

    bins: Int[Array, "factors n"]
    kept: Bool[Array, " n"]

    @classmethod
    def even(cls, kept: jax.Array) -> "Strata":
        """Return the strata of noise that has one size everywhere."""
        return cls(jnp.full((_VARIANCE_PASSES, len(kept)), -1, jnp.int8), kept > 0)

    def variances(self, squares: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return what `noise_variances` makes of these squared residuals, under these choices."""
        kept = self.kept.astype(squares.dtype)

        def scaled(variances: jax.Array, bins: jax.Array) -> tuple[jax.Array, None]:
            counts = _bin_sums(bins[None], kept)[0]
            factors = _bin_factors(bins, kept * squares / variances, kept, counts)
            return variances * jnp.where(bins < 0, 1, factors), None

        even = jnp.full_like(squares, nonzero(kept @ squares / kept.sum()))
        return jax.lax.scan(scaled, even, self.bins)[0]


def noise_variances(
    key: jax.Array,
    projections: InputProjections,
    squares: Float[Array, " n"],
    kept: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Strata]:
    """Estimate the noise variance at each sample, from the squared residuals of the `kept` ones.

    It is constant but for a factor from each projection that shows more than chance.
    """

    def add_factor(state: _VarianceState) -> _VarianceState:
        variances, chosen, index, _ = state
        ratios = kept * squares / variances
        # Sizes, as their tails are lighter than those of squares.
        sizes = jnp.sqrt(ratios)
        sizes = kept * (sizes - sizes.sum() / kept.sum())
        sizes = sizes / nonzero(rms(sizes)) * kept.mean() ** 0.5
        bins, chance = _binned_projections(jax.random.fold_in(key, index), projections, sizes[None])
        counts = _bin_sums(bins, kept)
        excess = jnp.sum(_bin_sums(bins, sizes) ** 2 / nonzero(counts), axis=1) / chance
        best = jnp.argmax(excess)
        found = excess[best] > 1
        variances *= jnp.where(found, _bin_factors(bins[best], ratios, kept, counts[best]), 1)
        chosen = chosen.at[index].set(jnp.where(found, bins[best], -1).astype(chosen.dtype))
        return _VarianceState(variances, chosen, index + 1, found)

    level, strata = nonzero(kept @ squares / kept.sum()), Strata.even(kept)
    even = _VarianceState(jnp.full_like(squares, level), strata.bins, jnp.int32(0), jnp.bool_(True))
    final = jax.lax.while_loop(
        lambda state: state.found & (state.passes < _VARIANCE_PASSES), add_factor, even
    )
    return final.variances, strata._replace(bins=final.bins)


def _bin_factors(
    bins: Int[Array, " n"], ratios: Float[Array, " n"], kept: Float[Array, " n"], counts: jax.Array
) -> Float[Array, " n"]:
    """Return for each sample the mean of `ratios` in its bin, shrunk towards 1."""
    sums = _bin_sums(bins[None], ratios)[0]
    # Imaginary samples at the present level steady the thin bins. Heavy-tailed noise needs
    # more, or a bin that missed its rare values would get a weight that biases the fit.
    within = ratios / nonzero(sums / nonzero(counts))[bins]
    imagined = jnp.maximum(within @ within / kept.sum() - 1, 2)
    return ((sums + imagined) / (counts + imagined))[bins]


def _binned_projections(
    key: jax.Array, projections: InputProjections, signals: Float[Array, "signals n"]
) -> tuple[Int[Array, "projections n"], Float[Array, " projections"]]:
    """Return each sample's bin along each projection, and the chi-square score that chance reaches.

    The projections are the fixed ones, and the directions and the columns along which the signals
    have the strongest linear and quadratic trends.
    """
    x, whitening, fixed = projections
    dim = x.shape[1]
    signals = jnp.tanh((signals - signals.mean(axis=1, keepdims=True)) / 2)
    signals = signals - signals.mean(axis=1, keepdims=True)
    curved = jax.lax.map(partial(curved_directions, key, projections, count=2), signals)
    curved = curved.reshape(-1, whitening.size)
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
        + [2 * math.log(dim)]
        + [2.5 * (dim - 1) + 4 * (dim - 1) ** 0.5] * len(directions)
    )
    return bins, 2.8 * _BINS + jnp.array(choice, x.dtype)


def curved_directions(
    key: jax.Array, projections: InputProjections, signal: Float[Array, " n"], count: int
) -> Float[Array, "count size"]:
    """Return the whitened rows along which a signal of mean 0 has the strongest quadratic trend."""
    x, whitening, _ = projections
    operator, size = Partial(Whitening.second_moment, whitening, x, signal), whitening.size
    if size <= _FEW_INPUTS:
        operator = Partial(jnp.matmul, whitening.whole_second_moment(x, signal))
    pairs = power_iteration(key, operator, size, count, max_steps=_POWER_STEPS, dtype=x.dtype)
    return pairs.vectors.T


def _strongest_column(
    x: Float[Array, "n d"], whitening: Whitening, signal: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return the column along which the signal has the strongest linear or quadratic trend."""

    def trends(x: jax.Array, signal: jax.Array) -> tuple[jax.Array, jax.Array]:
        standard = standardized(x, whitening)
        return signal @ standard, jnp.sum(signal[:, None] * standard**2, axis=0)

    linear, quadratic = over_rows(trends, x, signal)
    best = jnp.argmax(linear**2 + quadratic**2 / 2)
    return by_rows(lambda x: x[:, best], x) / whitening.scale[best]


def _bin_sums(
    bins: Int[Array, "projections n"], values: Float[Array, " n *columns"], count: int = _BINS
) -> Float[Array, "projections count *columns"]:
    """Return the sum of the values in each bin."""
    # A product, since a scatter adds in a different order on each GPU run.
    numbers = jnp.arange(count, dtype=bins.dtype)[:, None]
    return jax.lax.map(lambda row: (row == numbers).astype(values.dtype) @ values, bins)


def has_hinge(
    x: Float[Array, "n d"], whitening: Whitening, residuals: Float[Array, " n"], copies: ArrayLike
) -> Bool[Array, ""]:
    """Return whether a hinge, up or down, explains more of the residuals than chance could."""
    residuals = residuals / nonzero(rms(residuals))
    both_ways = jnp.stack([residuals, -residuals])
    return jax.lax.map(partial(_rises_along_hinge, x, whitening, copies), both_ways).any()


def _rises_along_hinge(
    x: Float[Array, "n d"], whitening: Whitening, copies: ArrayLike, residuals: Float[Array, " n"]
) -> Bool[Array, ""]:
    """Fit one rising hinge to the residuals, and return whether it explains more than chance."""
    size = whitening.size
    # The start points at the largest residuals, and is on for a few times as many samples.
    peaks = jnp.clip(jnp.int32(max(size, 10) * copies), 1, max(len(x) // 10, 1))
    excess = jnp.maximum(residuals - select_float(residuals, jnp.maximum(len(x) - peaks - 1, 0)), 0)
    row = whitening.correlate(x, jnp.sqrt(excess)[:, None]).at[0, -1].set(0)
    along = whitening.project(x, row)[:, 0]
    kink = select_float(along, jnp.maximum(len(x) - 4 * peaks - 1, 0))
    shape = jax.nn.relu(along - kink)
    start = row.at[0, -1].set(-kink) * jnp.abs(shape @ residuals) / nonzero(shape @ shape)

    # It is fitted on the samples that it is likely to reach, and judged on all.
    some, seen, near = x, residuals, max(_NEAR_HINGE * size, _LEAST_NEAR_HINGE)
    if len(x) >= 2 * near and not isinstance(x, Chunks):
        rows = draw_evenly(
            (along >= select_float(along, len(x) - near)).astype(x.dtype), near, jnp.full((), 0.5)
        )
        some, seen = x[rows], residuals[rows]
    row = least_squares(
        Partial(_errors, some, whitening, seen),
        start,
        preconditioner=Partial(_scaling, 4 * peaks.astype(x.dtype)),
        stall=1e-4 * len(x) / len(some),
        max_steps=20,
        max_linear_steps=20,
    ).params
    on, remainder = whitening.project(x, row)[:, 0] > 0, _errors(x, whitening, residuals, row)
    # Any `size` samples can be matched, so only those beyond that number are evidence.
    spare = on.sum(dtype=remainder.dtype) / copies - size
    scatter = jnp.maximum(
        jnp.sum(masked(remainder**2, on)) / copies / jnp.maximum(spare, 1), jnp.mean(remainder**2)
    )
    explained = (residuals @ residuals - remainder @ remainder) / copies
    return (spare >= max(5, size / 2)) & (explained > (6 * size + 40) * scatter)


def _scaling(active: jax.Array, row: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Return a hinge's preconditioner: on whitened inputs, J^T J is about `active` times I."""
    return lambda gradient: gradient / active


def _errors(x: jax.Array, whitening: Whitening, residuals: jax.Array, row: jax.Array) -> jax.Array:
    return jax.nn.relu(whitening.project(x, row)[:, 0]) - residuals


def has_higher_terms(
    key: jax.Array,
    family: Family,
    model: Model,
    x: Float[Array, "n d"],
    residuals: Float[Array, " n"],
    copies: ArrayLike,
) -> Bool[Array, ""]:
    """Return whether terms of the next two degrees explain the residuals, along a few directions.

    Those are where the model varies most, or where the residuals are largest.
    """
    hooks = Hooks(family)
    degree, parameters = hooks.top_degree, family.dimension(x.shape[1])
    if degree is None:
        return jnp.bool_(False)
    kept = max(_MAX_SAMPLES, 4 * parameters)
    x, residuals = x[:kept], residuals[:kept]
    direction_key, probe_key = jax.random.split(key)
    mean, spread = column_moments(x)
    standard = (x if hooks.homogeneity else x - mean) / nonzero(spread)
    gradients = jax.grad(lambda x: model(x).sum())(x) * spread

    def terms_along(rows: jax.Array) -> jax.Array:
        z = standard @ _main_directions(direction_key, rows)
        z /= nonzero(rms(z, axis=0))
        return jnp.hstack([_products(z, degree + 1), _products(z, degree + 2)])

    terms = jax.vmap(terms_along)(jnp.stack([gradients, residuals[:, None] * standard]))
    if len(x) < parameters + 2 * terms.shape[-1]:
        return jnp.bool_(False)
    scores = jax.lax.map(partial(_wald_statistic, probe_key, family, model, x, residuals), terms)
    return jnp.any(scores > _CHANCE * terms.shape[-1] * copies)


def _wald_statistic(
    key: jax.Array,
    family: Family,
    model: Model,
    x: Float[Array, "n d"],
    residuals: Float[Array, " n"],
    terms: Float[Array, "n size"],
) -> Float[Array, ""]:
    """Return the Wald statistic of `terms`, as further features beside the model's Jacobian."""
    count, size = terms.shape
    jacobian = model_jacobian(model, x, Hooks(family).preconditioner(x))

    def beyond_the_model(column: jax.Array) -> jax.Array:
        target = column / nonzero(rms(column)) / count**0.5
        return solve_linear(jacobian, target, tolerance=1e-4, max_steps=200).remainder

    probes = jax.random.rademacher(key, (count, _PROBES), x.dtype)
    columns = jax.vmap(beyond_the_model, 1, 1)(jnp.column_stack([terms, residuals, probes]))
    basis = jnp.linalg.qr(columns[:, :size])[0]
    coefficients = basis.T @ columns[:, size:]
    remainder = columns[:, size:] - basis @ coefficients
    # Each sample's noise is what a fit without it would leave there, which allows for uneven
    # noise. What is left of the probes measures one minus its leverage.
    variances = (remainder[:, 0] / nonzero(count * jnp.mean(remainder[:, 1:] ** 2, axis=1))) ** 2
    effect = coefficients[:, 0]
    return effect @ gram_inverse(basis.T * variances @ basis) @ effect


def _main_directions(key: jax.Array, rows: Float[Array, "n d"]) -> Float[Array, "d directions"]:
    """Return roughly the leading right singular vectors, as columns."""
    rows /= nonzero(rms(rows))
    start = jax.random.normal(key, (rows.shape[1], min(_DIRECTIONS, rows.shape[1])), rows.dtype)
    return jax.lax.fori_loop(
        0, _SPAN_STEPS, lambda _, block: jnp.linalg.qr(rows.T @ (rows @ block))[0], start
    )


def _products(z: Float[Array, "n directions"], degree: int) -> Float[Array, "n terms"]:
    """Return every product of `degree` columns."""
    factors = itertools.combinations_with_replacement(range(z.shape[1]), degree)
    return z[:, np.array(list(factors))].prod(axis=-1)
