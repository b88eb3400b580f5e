"""The verdict on an estimate. It is reached the same way for every family."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import branch, compiled, is_traced, replace
from jaxrl_recover.inputs import check_positive
from jaxrl_recover.numerics.arrays import all_finite, masked
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.whitening import Moments, column_moments
from jaxrl_recover.recovery.evidence import (
    Coverage,
    Evidence,
    find_coverage,
    gather_evidence,
    largest_stretch,
)
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model, in_stages
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.heads import Heads
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.interactions import has_interaction, has_local_trend
from jaxrl_recover.recovery.noise import Noise, Uncertainty, scaled_residuals, sketch_uncertainty
from jaxrl_recover.recovery.origin import Origin, centre_labels, shift_model
from jaxrl_recover.recovery.outliers import has_outliers
from jaxrl_recover.recovery.refine import Samples, attainable, prepare, relative_residual, round_off
from jaxrl_recover.recovery.residual_tests import (
    has_higher_terms,
    has_hinge,
    has_trend,
    project_inputs,
)
from jaxrl_recover.status import Status, first_status

# By the float type's size: the residual that counts as round-off, and the error on fresh
# inputs that an exact model is promised to be within.
_TOLERANCE = {4: 1e-5, 8: 1e-10}
_PROMISED_ERROR = {4: 1e-3, 8: 1e-6}
# The most that it may be off by beside that, in units in the last place of the labels' mean.
_MAGNIFIED_ROUNDINGS = 32
# Beyond 2D, the samples that it takes to measure the noise.
_SAMPLES_FOR_NOISE = 10
NOT_SUMMED = np.int32(0)
# Standard errors rest on a linearisation, so the noise may not be magnified beyond the labels'
# own deviation. The limit stays within these: ordinary data reach the first, and the solves behind
# the standard errors are too loose beyond the second.
_NOISE_AMPLIFICATION_LIMITS = (8, 100)


class Domain(NamedTuple):
    """The inputs on which a model has to be right, in place of all of them.

    Attributes:
        inputs: A spread of them.
        sampled: There are no others, and each is among the samples.
        generic: The samples are such that, if they fix the model locally, they fix it outright.
    """

    inputs: Float[Array, "m d"]
    sampled: Bool[Array, ""]
    generic: Bool[Array, ""]


def default_tolerance(dtype: DTypeLike) -> float:
    """Return the relative residual that counts as exact in this float type."""
    return _TOLERANCE[jnp.dtype(dtype).itemsize]


def promised_error(dtype: DTypeLike) -> float:
    """Return the relative error on fresh inputs that an `EXACT` model is promised to be within."""
    return _PROMISED_ERROR[jnp.dtype(dtype).itemsize]


def excused_error(size: jax.Array, origin: jax.Array, summed: ArrayLike) -> jax.Array:
    """Return the error of an exact model on fresh sums of rewards, of this `size` about `origin`.

    Equal rewards all round one way, so their errors add up.
    """
    roundings = _MAGNIFIED_ROUNDINGS + jnp.asarray(summed, size.dtype) / 2
    share = jnp.minimum(roundings * jnp.finfo(size.dtype).eps, promised_error(size.dtype))
    return promised_error(size.dtype) * size + share * jnp.abs(origin)


def least_samples(parameters: int, *, noisy: bool) -> int:
    """Return the fewest labels from which a fit of so many parameters can be `ok`."""
    return 2 * parameters + _SAMPLES_FOR_NOISE if noisy else parameters + 1


def check_tolerance(tolerance: float | jax.Array) -> None:
    check_positive("tolerance", tolerance)
    if not is_traced(tolerance) and tolerance >= 1:
        raise ValueError(
            f"tolerance is relative to the labels and must be below 1, got {tolerance}"
        )


@in_stages()
def judge(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    tolerance: jax.Array,
    noise: Noise | None = None,
    domain: Domain | None = None,
    summed: ArrayLike = NOT_SUMMED,
) -> Fit:
    """Return the estimate with its verdict.

    `noise` is given if the labels may be noisy, and `domain` if only some inputs matter.
    """
    (y, origin), given = centre_labels(family, y, summed), estimate.model
    estimate = estimate._replace(model=shift_model(family, given, origin, -1))
    samples = Samples(x, y, None) if estimate.converged is None else prepare(family, x, y)
    fit = judge_samples(key, family, estimate, samples, tolerance, origin, noise, domain)
    return replace(fit, model=given)


class _MatchFindings(NamedTuple):
    residual: Float[Array, ""]
    non_finite: Bool[Array, ""]
    matched: Bool[Array, ""]
    credible: Bool[Array, ""]  # It is matched, or need not be.
    redundant: Bool[Array, ""]  # It is credible, but some part of it does nothing on the samples.


class _NoiseFindings(NamedTuple):
    noise: Noise
    uncertainty: Uncertainty
    trend: Bool[Array, ""]  # The residuals' mean depends on x. Outliers on one side can do that.
    missing_part: Bool[Array, ""]  # A further unit or term explains them.
    thin: Bool[Array, ""]  # The samples are too thin in some direction for this family.


def judge_samples(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    samples: Samples,
    tolerance: jax.Array,
    origin: Origin,
    noise: Noise | None,
    domain: Domain | None,
    reports_outliers: bool = False,
) -> Fit:
    """Judge an estimate on samples that are already centred and prepared."""
    model, converged, history = estimate
    if converged is None:
        return _unrefined(model, history, samples.x, samples.y, origin)
    inputs = None if domain is None else domain.inputs
    findings, coverage = _examine(
        key, family, model, samples, tolerance, origin, noise is not None, inputs
    )
    evidence = gather_evidence(family, model, samples, coverage, findings.credible)

    def is_ambiguous() -> jax.Array:
        return Hooks(family).is_ambiguous(key, model, samples.x, coverage.fresh, findings.redundant)

    ambiguous = branch(findings.redundant, is_ambiguous, lambda: findings.redundant)
    noisy = None if noise is None else _examine_noise(key, family, model, samples, noise, coverage)
    sizes = family.dimension(samples.x.shape[1]), len(samples.y)
    outliers = None
    if reports_outliers and noise is not None:
        outliers = has_outliers(model, samples, noise, sizes[0])
    return _decide(
        estimate, findings, evidence, ambiguous, noisy, outliers, domain, tolerance, origin, *sizes
    )


def _residual(
    model: Model, x: Float[Array, "n d"], y: Float[Array, " n"], moments: Moments | None = None
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Return the relative residual, and whether anything is NaN or infinite."""
    residual = jnp.linalg.norm(relative_residual(x, y, model))
    # A NaN in x reaches its column's mean, which is needed anyway. In chunks, the residual tells.
    means = None if isinstance(x, Chunks) else (moments or column_moments(x))[0]
    return residual, ~all_finite((means, y, model, residual))


@compiled(level=1)
def _unrefined(
    model: Model, history: History | None, x: jax.Array, y: jax.Array, origin: Origin
) -> Fit:
    """Return the fit of an estimate that was never refined, and so cannot be `ok`."""
    residual, non_finite = _residual(model, x, y)
    status = first_status((non_finite, Status.NON_FINITE), otherwise=Status.UNREFINED)
    return Fit(model, status, residual / origin.size, jnp.int32(len(y)), history=history)


@compiled("family", level=1)
def _examine(
    key: jax.Array,
    family: Family,
    model: Model,
    samples: Samples,
    tolerance: jax.Array,
    origin: Origin,
    noisy: bool,
    inputs: jax.Array | None,
) -> tuple[_MatchFindings, Coverage]:
    """Return how well the model matches its labels, and the fresh inputs for the linear tests."""
    moments = samples.column_moments()
    residual, non_finite = _residual(model, samples.x, samples.y, moments)
    share = jnp.where(noisy, tolerance, attainable(tolerance, samples.x, moments))
    matched = residual <= origin.allowance(share)
    credible = matched | noisy
    redundant = credible & Hooks(family).has_redundancy(model, samples.x)
    coverage = find_coverage(key, family, model, samples.x, moments, inputs)
    return _MatchFindings(residual, non_finite, matched, credible, redundant), coverage


@compiled("family", level=1)
def _examine_noise(
    key: jax.Array, family: Family, model: Model, samples: Samples, noise: Noise, coverage: Coverage
) -> _NoiseFindings:
    """Test the residuals for structure, and estimate the model's uncertainty."""
    _, trend_key, sketch_key = jax.random.split(key, 3)
    trend, missing_part = _find_structure(trend_key, family, model, samples, noise)
    thin = jnp.bool_(False)
    if Hooks(family).ill_conditioned:
        # Noise can leave a unit saturated off the samples, where no linearisation sees it.
        thin = largest_stretch(samples.x, coverage.fresh) > _NOISE_AMPLIFICATION_LIMITS[0]
    uncertainty = sketch_uncertainty(sketch_key, family, model, samples, noise)
    return _NoiseFindings(noise, uncertainty, trend, missing_part, thin)


@compiled(level=0)
def _decide(
    estimate: Estimate,
    findings: _MatchFindings,
    evidence: Evidence,
    ambiguous: jax.Array,
    noisy: _NoiseFindings | None,
    outliers: jax.Array | None,
    domain: Domain | None,
    tolerance: jax.Array,
    origin: Origin,
    parameters: int,
    count: int,
) -> Fit:
    """Return the fit with the first status that the tests' results call for."""
    (model, converged, history), (residual, non_finite, matched) = estimate, findings[:3]
    assert converged is not None
    dtype = residual.dtype
    identified = evidence.determined & evidence.checked & ~ambiguous
    if domain is not None:
        identified = domain.sampled | identified & domain.generic
        evidence = evidence._replace(
            distinct=jnp.where(domain.sampled, 2 * parameters, evidence.distinct)
        )
    fresh_error = evidence.amplification * jnp.maximum(
        residual, round_off(dtype) * origin.deviation
    )
    # That is only an estimate, so it must be well within the promise.
    stable = fresh_error <= 10 * origin.allowance(
        jnp.maximum(promised_error(dtype) / 100, tolerance)
    )
    cases: list[tuple[jax.Array | bool, Status]] = [
        (non_finite, Status.NON_FINITE),
        (evidence.distinct <= parameters, Status.UNDERDETERMINED),
        (matched & identified & stable, Status.EXACT),
        (matched, Status.UNDERDETERMINED),
    ]
    uncertainty = None
    if noisy is None:
        cases.append((converged, Status.MISFIT))
    else:
        noise, uncertainty, trend, missing_part, thin = noisy
        gain = evidence.amplification
        trusted = jnp.sum(noise.trust, where=noise.original)
        deviation = jnp.sqrt(noise.variances.mean())
        linear_regime = gain < jnp.clip(origin.deviation / deviation, *_NOISE_AMPLIFICATION_LIMITS)
        cases += [
            (evidence.distinct < 2 * parameters, Status.UNDERDETERMINED),
            (trusted < least_samples(parameters, noisy=True), Status.UNDERDETERMINED),
            (missing_part, Status.MISFIT),
            (False if outliers is None else outliers, Status.OUTLIERS),
            (trend, Status.MISFIT),
            (~identified | ~linear_regime | thin, Status.UNDERDETERMINED),
            (converged, Status.NOISY),
        ]
    status = first_status(*cases, otherwise=Status.NOT_CONVERGED)
    return Fit(model, status, residual / origin.size, jnp.int32(count), uncertainty, history)


def _find_structure(
    key: jax.Array, family: Family, model: Model, samples: Samples, noise: Noise
) -> tuple[Bool[Array, ""], Bool[Array, ""]]:
    """Return whether the residuals have a trend, and whether a unit or a term explains them."""
    x, y, copies = samples.x, samples.y, samples.copies
    projections, residuals = project_inputs(x, model(x)), scaled_residuals(model, x, y)
    # An outlier counts with its sign: a model that disowns a whole region is a misfit.
    # The signs are centred, since outliers may all lie on one side.
    trusted, signs = noise.trust >= 0.5, masked(jnp.sign(residuals), noise.trust < 0.5)
    standard = jnp.where(trusted, residuals / noise.variances**0.5, 0) + signs - signs.mean()
    outputs = family.count if isinstance(family, Heads) else 1
    trend = has_trend(key, projections, standard, copies)
    trend |= has_interaction(key, projections, standard, jnp.abs(residuals), outputs * copies)
    trend |= has_local_trend(projections, standard, outputs * copies)
    term = has_higher_terms(key, family, model, x, jnp.where(trusted, residuals, 0), copies)
    centred = residuals - jnp.mean(masked(residuals, ~trusted))
    return trend, has_hinge(x, projections.whitening, centred, copies) | term
