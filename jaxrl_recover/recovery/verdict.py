"""The verdict on an estimate. It is reached the same way for every family.

Matching the labels does not prove that the samples pin the function down. Every test of that is a
linear solve in the model's Jacobian J, matrix-free, and is then read on fresh inputs that fill all
d dimensions at the data's scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl_recover._jax import branch, compiled, is_traced
from jaxrl_recover.inputs import check_positive
from jaxrl_recover.numerics.arrays import all_finite, nonzero, rms, sort_floats, unit_rows
from jaxrl_recover.numerics.chunks import Chunks, by_bands, by_rows
from jaxrl_recover.numerics.least_squares import Linearization, solve_linear
from jaxrl_recover.numerics.whitening import column_moments, whiten
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model, in_stages
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.noise import Noise, Uncertainty, scaled_residuals, sketch_uncertainty
from jaxrl_recover.recovery.refine import (
    Samples,
    model_jacobian,
    prepare,
    relative_residual,
    round_off,
)
from jaxrl_recover.recovery.residual_tests import has_higher_terms, has_hinge, has_trend, make_views
from jaxrl_recover.status import Status, first_status

# By the float type's size: the residual that counts as round-off, and the error on fresh
# inputs that an exact model is promised to be within.
_TOLERANCE = {4: 1e-5, 8: 1e-10}
_PROMISED_ERROR = {4: 1e-3, 8: 1e-6}
# Beyond 2D, the samples that it takes to measure the noise.
_SAMPLES_FOR_NOISE = 10
# Standard errors rest on a linearisation, so the noise may not be magnified beyond the labels'
# own size. The limit stays within these: ordinary data reach the first, and the solves behind
# the standard errors are too loose beyond the second.
_NOISE_AMPLIFICATION_LIMITS = (8, 100)

_FRESH_POINTS = 576
_MAX_SOLVE_STEPS = 1000
_MAX_PASSES = 5
_PHASE = 100  # Large enough that the sine of such a phase looks random.
_FAR_FROM_DATA = 8.0  # As an amplification.
# Below this many parameters, chance can leave a few of them resting on just enough samples.
_SMALL_MODEL = 256


class _Thresholds(NamedTuple):
    hidden: float  # The share of a random change that may escape the data.
    spare: float  # The least share of an arbitrary label that must resist being fitted.


_THRESHOLDS = {4: _Thresholds(3e-4, 1e-3), 8: _Thresholds(1e-7, 1e-6)}


class Evidence(NamedTuple):
    """What the samples say about a model.

    Attributes:
        determined: No change of parameters moves fresh predictions and spares the data's.
        checked: No sample decides a parameter alone, so that any label there would have fitted.
            It is taken as given for a large model with ample samples.
        amplification: The RMS change of fresh predictions for a unit RMS change of labels.
        distinct: The number of different inputs.
    """

    determined: jax.Array
    checked: jax.Array
    amplification: jax.Array
    distinct: jax.Array


class Domain(NamedTuple):
    """The inputs on which a model has to be right, in place of all of them.

    Attributes:
        inputs: A spread of them, (m, d).
        sampled: There are no others, and each is among the samples.
        generic: The samples are such that, if they fix the model locally, they fix it outright.
    """

    inputs: jax.Array
    sampled: jax.Array
    generic: jax.Array


def default_tolerance(dtype: DTypeLike) -> float:
    return _TOLERANCE[jnp.dtype(dtype).itemsize]


def promised_error(dtype: DTypeLike) -> float:
    return _PROMISED_ERROR[jnp.dtype(dtype).itemsize]


def check_tolerance(tolerance: float | jax.Array) -> None:
    check_positive("tolerance", tolerance)
    if not is_traced(tolerance) and tolerance >= 1:
        raise ValueError(
            f"tolerance is relative to the labels and must be below 1, got {tolerance}"
        )


@compiled(level=1)
def attainable(tolerance: jax.Array, x: jax.Array) -> jax.Array:
    """`tolerance`, or the round-off of inputs that spend their digits on being far from zero."""
    mean, spread = column_moments(x)
    distances = jnp.where(spread > 0, mean / nonzero(spread), 0)
    return jnp.maximum(tolerance, round_off(x.dtype) * rms(distances))


@in_stages()
def judge(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    noise: Noise | None = None,
    domain: Domain | None = None,
) -> Fit:
    """`noise` is given if the labels may be noisy, and `domain` if only some inputs matter."""
    samples = Samples(x, y, None) if estimate.converged is None else prepare(family, x, y)
    return judge_samples(key, family, estimate, samples, tolerance, noise, domain)


class _Findings(NamedTuple):
    residual: jax.Array
    broken: jax.Array
    evidence: Evidence
    matched: jax.Array
    fresh: jax.Array  # The inputs on which the model was tried.
    slack: jax.Array  # It passed there, but some part of it does nothing on the samples.


class _UnderNoise(NamedTuple):
    noise: Noise
    uncertainty: Uncertainty
    structured: jax.Array  # The residuals depend on x.


def judge_samples(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    samples: Samples,
    tolerance: jax.Array,
    noise: Noise | None,
    domain: Domain | None,
) -> Fit:
    """`judge`, for a caller that has prepared the samples."""
    model, converged = estimate
    if converged is None:
        return _unrefined(model, samples.x, samples.y)
    inputs = None if domain is None else domain.inputs
    findings = _examine(key, family, model, samples, tolerance, noise is not None, inputs)

    def has_room() -> jax.Array:
        room_key = jax.random.split(key, 4)[3]
        return Hooks(family).has_room(room_key, model, samples.x, findings.fresh, findings.slack)

    room = branch(findings.slack, has_room, lambda: findings.slack)
    noisy = None if noise is None else _examine_noise(key, family, model, samples, noise)
    parameters = family.dimension(samples.x.shape[1])
    return _decide(estimate, findings, room, noisy, domain, tolerance, parameters, len(samples.y))


def _residual(model: Model, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """And whether anything is NaN or infinite."""
    residual = jnp.linalg.norm(relative_residual(x, y, model))
    # A NaN in x reaches its column's mean, which is needed anyway. In chunks, the residual tells.
    means = None if isinstance(x, Chunks) else column_moments(x)[0]
    return residual, ~all_finite((means, y, model, residual))


@compiled(level=1)
def _unrefined(model: Model, x: jax.Array, y: jax.Array) -> Fit:
    residual, broken = _residual(model, x, y)
    status = first_status((broken, Status.NON_FINITE), otherwise=Status.UNREFINED)
    return Fit(model, status, residual, jnp.int32(len(y)))


@compiled("family", level=1)
def _examine(
    key: jax.Array,
    family: Family,
    model: Model,
    samples: Samples,
    tolerance: jax.Array,
    noisy: bool,
    inputs: jax.Array | None,
) -> _Findings:
    residual, broken = _residual(model, samples.x, samples.y)
    matched = residual <= jnp.where(noisy, tolerance, attainable(tolerance, samples.x))
    key, needed = jax.random.split(key, 3)[0], matched | noisy
    fresh = fresh_inputs(jax.random.split(key, 3)[0], samples.x) if inputs is None else inputs
    evidence = gather_evidence(key, family, model, samples, needed, fresh, given=inputs is not None)
    slack = needed & evidence.determined & Hooks(family).has_slack(model, samples.x)
    return _Findings(residual, broken, evidence, matched, fresh, slack)


@compiled("family", level=1)
def _examine_noise(
    key: jax.Array, family: Family, model: Model, samples: Samples, noise: Noise
) -> _UnderNoise:
    _, trend_key, sketch_key = jax.random.split(key, 3)
    structured = _has_structure(trend_key, family, model, samples.x, samples.y, noise)
    return _UnderNoise(
        noise, sketch_uncertainty(sketch_key, family, model, samples, noise), structured
    )


@compiled(level=0)
def _decide(
    estimate: Estimate,
    findings: _Findings,
    room: jax.Array,
    noisy: _UnderNoise | None,
    domain: Domain | None,
    tolerance: jax.Array,
    parameters: int,
    count: int,
) -> Fit:
    (model, converged), (residual, broken, evidence, matched) = estimate, findings[:4]
    assert converged is not None
    dtype = residual.dtype
    pinned = evidence.determined & evidence.checked & ~room
    if domain is not None:
        pinned = domain.sampled | pinned & domain.generic
        evidence = evidence._replace(
            distinct=jnp.where(domain.sampled, 2 * parameters, evidence.distinct)
        )
    fresh_error = evidence.amplification * jnp.maximum(residual, round_off(dtype))
    # That is only an estimate, so it must be well within the promise.
    stable = fresh_error <= jnp.maximum(promised_error(dtype) / 10, 10 * tolerance)
    cases: list[tuple[jax.Array | bool, Status]] = [
        (broken, Status.NON_FINITE),
        (evidence.distinct <= parameters, Status.UNDERDETERMINED),
        (matched & pinned & stable, Status.EXACT),
        (matched, Status.UNDERDETERMINED),
    ]
    uncertainty = None
    if noisy is None:
        cases.append((converged, Status.MISFIT))
    else:
        noise, uncertainty, structured = noisy
        gain = evidence.amplification
        deviation = jnp.sqrt(noise.variances.mean())
        linear_regime = gain < jnp.clip(1 / deviation, *_NOISE_AMPLIFICATION_LIMITS)
        cases += [
            (evidence.distinct < 2 * parameters, Status.UNDERDETERMINED),
            (noise.trust.sum() < 2 * parameters + _SAMPLES_FOR_NOISE, Status.UNDERDETERMINED),
            (structured, Status.MISFIT),
            (~pinned | ~linear_regime, Status.UNDERDETERMINED),
            (converged, Status.NOISY),
        ]
    status = first_status(*cases, otherwise=Status.NOT_CONVERGED)
    return Fit(model, status, residual, jnp.int32(count), uncertainty)


def _has_structure(
    key: jax.Array, family: Family, model: Model, x: jax.Array, y: jax.Array, noise: Noise
) -> jax.Array:
    views, residuals = make_views(x, model(x)), scaled_residuals(model, x, y)
    # An outlier counts with its sign: a model that disowns a whole region is a misfit.
    standard = jnp.where(noise.trust < 0.5, jnp.sign(residuals), residuals / noise.variances**0.5)
    trusted = jnp.where(noise.trust < 0.5, 0, residuals)
    return (
        has_trend(key, views, standard)
        | has_hinge(x, views.whitening, residuals)
        | has_higher_terms(key, family, model, x, trusted)
    )


class _Leftover(NamedTuple):
    change: jax.Array
    visible: jax.Array  # Its largest effect on a fresh prediction.
    amplification: jax.Array
    passes: jax.Array


def fresh_inputs(key: jax.Array, x: jax.Array) -> jax.Array:
    """Independent Gaussian columns with the means and scales of those of `x`."""
    mean, spread = column_moments(x)
    # A constant column has no scale of its own, and must still vary.
    spread = jnp.where(spread > 0, spread, nonzero(jnp.maximum(jnp.abs(mean), spread.max())))
    return mean + spread * jax.random.normal(key, (_FRESH_POINTS, x.shape[1]), x.dtype)


def gather_evidence(
    key: jax.Array,
    family: Family,
    model: Model,
    samples: Samples,
    needed: jax.Array,
    fresh: jax.Array,
    *,
    given: bool,
) -> Evidence:
    """Test the model's Jacobian on `x`. Where not `needed`, the solves are skipped."""
    x, hooks = samples.x, Hooks(family)
    _, change_key, label_key = jax.random.split(key, 3)
    growth = jnp.ones((), x.dtype)
    if not given:
        fresh = jnp.vstack([fresh, hooks.stress_points(model, fresh)])
    else:  # Given inputs can be of another scale, and errors count relative to the values there.
        growth = jnp.maximum(1, rms(model(fresh)) / nonzero(rms(model(x))))
    on_data = model_jacobian(model, x, samples.preconditioner)
    on_fresh = model_jacobian(model, fresh, hooks.preconditioner(fresh))
    steps = jnp.where(needed, _MAX_SOLVE_STEPS, 0)
    limit = _THRESHOLDS[x.dtype.itemsize].hidden

    def remove_seen_part(state: _Leftover) -> _Leftover:
        seen = on_data.forward(state.change)
        size = jnp.linalg.norm(seen)
        tolerance = jnp.where(state.passes < 2, limit / (8 * state.visible), limit / 8)
        fit = solve_linear(on_data, seen / nonzero(size), tolerance=tolerance, max_steps=steps)
        change = state.change - size * fit.solution
        gain = jnp.linalg.norm(on_fresh.forward(state.change)) / nonzero(size)
        visible = jnp.max(jnp.abs(on_fresh.forward(change))) * len(fresh) ** 0.5
        return _Leftover(change, visible, jnp.maximum(state.amplification, gain), state.passes + 1)

    # A random change of parameters, with every direction about equally visible on fresh inputs.
    noise = jax.random.normal(change_key, (len(fresh),), x.dtype)
    gradient = on_fresh.backward(noise)
    change = on_fresh.precondition(gradient)
    change = change / nonzero(jnp.linalg.norm(on_fresh.forward(change)))
    one = jnp.ones((), x.dtype)
    leftover = jax.lax.while_loop(
        lambda state: (state.visible > limit) & (state.passes < _MAX_PASSES) & needed,
        remove_seen_part,
        _Leftover(change, one, one, jnp.int32(0)),
    )
    phases = _phases(label_key, x)
    # Equal rows can differ by round-off, here 16 units in the last place.
    distinct = 1 + jnp.sum(jnp.diff(sort_floats(phases[0])) > 16 * _PHASE * jnp.finfo(x.dtype).eps)
    checked, response = _fit_arbitrary_labels(on_data, phases, family.dimension(x.shape[1]), steps)
    amplification = jnp.maximum(leftover.amplification, jnp.linalg.norm(on_fresh.forward(response)))
    amplification = amplification / growth
    # Parameters at rest, such as a zeroed unit's, escape the linear tests. Where fresh inputs
    # lie far from the data, they could do anything there.
    at_rest = jnp.any(gradient == 0)
    could_hide = at_rest & (amplification > _FAR_FROM_DATA)
    if hooks.top_degree is not None:  # What a polynomial's terms could do there has a bound.
        reach = _largest_stretch(x, fresh) ** hooks.top_degree / growth
        amplification = jnp.maximum(amplification, jnp.where(at_rest, reach, 0))
        could_hide = jnp.bool_(False)
    return Evidence((leftover.visible <= limit) & ~could_hide, checked, amplification, distinct)


def _largest_stretch(x: jax.Array, fresh: jax.Array) -> jax.Array:
    """How many times larger in RMS an affine function can be on `fresh` than on `x`."""
    whitening = whiten(x, affine=True)
    # Fixed probes: power iteration needs only some start.
    probes = jax.random.normal(jax.random.key(0), (4, whitening.size), x.dtype)

    def stretch(_: jax.Array, rows: jax.Array) -> jax.Array:
        return unit_rows(whitening.correlate(fresh, whitening.project(fresh, rows)))

    rows = jax.lax.fori_loop(0, 10, stretch, probes)
    on_fresh, on_data = (rms(whitening.project(it, rows), axis=0) for it in (fresh, x))
    # The rows have unit size on `x`, or less where whitening met a missing direction.
    return jnp.max(on_fresh / jnp.maximum(on_data, jnp.finfo(x.dtype).eps))


def _phases(key: jax.Array, x: jax.Array) -> jax.Array:
    """Three random projections of the inputs, (3, n)."""
    mean, spread = column_moments(x)
    directions = jax.random.normal(key, (3, x.shape[1]), x.dtype) / nonzero(spread)

    def on_band(band: jax.Array, columns: jax.Array) -> jax.Array:
        centre, axes = (jnp.take(it, columns, axis=-1, fill_value=0) for it in (mean, directions))
        return (band - centre) @ axes.T

    return _PHASE / x.shape[1] ** 0.5 * by_rows(lambda x: by_bands(on_band, x).sum(axis=0), x).T


def _fit_arbitrary_labels(
    jacobian: Linearization, phases: jax.Array, parameters: int, steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether noise resists being fitted, and the change of parameters that tries to fit it."""
    count = phases.shape[1]
    spare = _THRESHOLDS[phases.dtype.itemsize].spare
    # The noise is a function of x, so that a repeated input is no new equation.
    labels = jnp.sin(phases + 1) * (2 / count) ** 0.5
    if parameters >= _SMALL_MODEL and count >= 2 * parameters:
        fit = solve_linear(jacobian, labels[0], tolerance=0.5, max_steps=steps)
        return jnp.bool_(True), fit.solution
    fits = jax.vmap(
        lambda target: solve_linear(jacobian, target, tolerance=spare / 1000, max_steps=steps)
    )(labels)
    return rms(fits.remainder, axis=0).min() * count**0.5 > spare, fits.solution[0]
