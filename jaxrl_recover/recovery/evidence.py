"""Whether the samples pin a model down, which matching their labels does not prove.

Every test is a linear solve in the model's Jacobian J, matrix-free, and is then read on fresh
inputs that fill all d dimensions at the data's scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import fixed_probes, masked, nonzero, rms, sort_floats, unit_rows
from jaxrl_recover.numerics.chunks import by_bands, by_rows
from jaxrl_recover.numerics.linearization import solve_linear
from jaxrl_recover.numerics.whitening import Moments, column_moments, whiten
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.refine import Samples, attainable, has_raw_offsets, model_jacobian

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


class Coverage(NamedTuple):
    """The inputs on which a model is tried, and how the samples lie beside them."""

    fresh: jax.Array
    phases: jax.Array  # Three projections of the samples, (3, n).
    growth: jax.Array | None  # Of the model's values, if `fresh` was given and not drawn.
    reach: jax.Array | None  # For a polynomial, the most that a term can grow.
    floor: jax.Array | float  # A solve that is asked for more than this diverges.


def fresh_inputs(key: jax.Array, x: jax.Array, moments: Moments | None = None) -> jax.Array:
    """Independent Gaussian columns with the means and scales of those of `x`."""
    mean, spread = moments or column_moments(x)
    # A constant column has no scale of its own, and must still vary.
    spread = jnp.where(spread > 0, spread, nonzero(jnp.maximum(jnp.abs(mean), spread.max())))
    return mean + spread * jax.random.normal(key, (_FRESH_POINTS, x.shape[1]), x.dtype)


def find_coverage(
    key: jax.Array,
    family: Family,
    model: Model,
    x: jax.Array,
    moments: Moments,
    given: jax.Array | None,
) -> Coverage:
    fresh, growth = fresh_inputs(key, x, moments) if given is None else given, None
    if (
        given is not None
    ):  # They can be of another scale, and errors count relative to values there.
        growth = jnp.maximum(1, rms(model(fresh)) / nonzero(rms(model(x))))
    degree = Hooks(family).top_degree
    reach = None if degree is None else largest_stretch(x, fresh) ** degree
    floor = attainable(0.0, x, moments) if has_raw_offsets(family) else 0.0
    return Coverage(fresh, _phases(x, moments), growth, reach, floor)


def gather_evidence(
    family: Family, model: Model, samples: Samples, coverage: Coverage, needed: jax.Array
) -> Evidence:
    """Where it is not `needed`, the solves are skipped."""
    parameters = family.dimension(samples.x.shape[1])
    ample = parameters >= _SMALL_MODEL and len(samples.y) >= 2 * parameters
    ample &= samples.weights is None  # With them, most rows may be copies.
    return _solve(model, samples, _pose(family, model, coverage, ample), needed, ample)


class _Questions(NamedTuple):
    fresh: jax.Array  # With the family's stress points.
    change: jax.Array  # Of parameters, with every direction about equally visible on `fresh`.
    at_rest: jax.Array  # Some parameter does nothing there.
    labels: jax.Array  # Arbitrary ones, of unit norm: (1, n) or (3, n).
    distinct: jax.Array
    growth: jax.Array
    reach: jax.Array | None
    floor: jax.Array


@compiled("family", "ample", level=0)
def _pose(family: Family, model: Model, coverage: Coverage, ample: bool) -> _Questions:
    (fresh, phases, growth, reach, floor), hooks = coverage, Hooks(family)
    if growth is None:
        fresh = jnp.vstack([fresh, hooks.stress_points(model, fresh)])
        growth = jnp.ones((), fresh.dtype)
    on_fresh = model_jacobian(model, fresh, hooks.preconditioner(fresh))
    gradient = on_fresh.backward(fixed_probes((len(fresh),), fresh.dtype))
    change = on_fresh.precondition(gradient)
    change = change / nonzero(jnp.linalg.norm(on_fresh.forward(change)))
    # They are a function of x, so that a repeated input is no new equation.
    labels = jnp.sin(phases[: 1 if ample else None] + 1) * (2 / phases.shape[1]) ** 0.5
    # Equal rows can differ by round-off, here 16 units in the last place.
    apart = jnp.diff(sort_floats(phases[0])) > 16 * _PHASE * jnp.finfo(fresh.dtype).eps
    floor = jnp.maximum(floor, 4 * hooks.ill_conditioned * jnp.finfo(fresh.dtype).eps ** (2 / 3))
    # Of many arbitrary labels a model can fit so little that round-off is a large share of it.
    floor = jnp.maximum(floor, jnp.finfo(fresh.dtype).eps * (phases.shape[1] / len(change)) ** 0.5)
    floor = jnp.minimum(floor.astype(fresh.dtype), _THRESHOLDS[fresh.dtype.itemsize].spare / 4)
    at_rest = jnp.any(gradient == 0)
    return _Questions(fresh, change, at_rest, labels, 1 + apart.sum(), growth, reach, floor)


class _Answers(NamedTuple):
    change: jax.Array  # What is left of it.
    visible: jax.Array  # Its largest effect on a fresh prediction.
    amplification: jax.Array
    resisted: jax.Array  # The squares of what is left of the arbitrary labels, (n,).
    solves: jax.Array


@compiled("ample", level=1)
def _solve(
    model: Model, samples: Samples, questions: _Questions, needed: jax.Array, ample: bool
) -> Evidence:
    """Fit the arbitrary labels, then remove from the change what the samples see of it.

    One loop does both, so that the solver is compiled once.
    """
    fresh, labels = questions.fresh, questions.labels
    on_data = model_jacobian(model, samples.x, samples.preconditioner)
    on_fresh = model_jacobian(model, fresh, lambda _: lambda gradient: gradient).forward
    limit, spare = _THRESHOLDS[labels.dtype.itemsize]

    def solve(state: _Answers) -> _Answers:
        arbitrary, seen = state.solves < len(labels), on_data.forward(state.change)
        size = jnp.linalg.norm(seen)
        tolerance = limit / (8 * jnp.where(state.solves < len(labels) + 2, state.visible, 1))
        tolerance = jnp.where(arbitrary, 0.5 if ample else spare / 1000, tolerance)
        fit = solve_linear(
            on_data,
            jnp.where(arbitrary, labels[state.solves % len(labels)], seen / nonzero(size)),
            tolerance=jnp.maximum(tolerance, questions.floor),
            max_steps=_MAX_SOLVE_STEPS,
        )
        response = jnp.where(arbitrary, masked(fit.solution, state.solves == 0), state.change)
        gain = jnp.linalg.norm(on_fresh(response)) / jnp.where(arbitrary, 1, nonzero(size))
        change = jnp.where(arbitrary, state.change, state.change - size * fit.solution)
        return _Answers(
            change,
            jnp.where(arbitrary, 1, jnp.max(jnp.abs(on_fresh(change))) * len(fresh) ** 0.5),
            jnp.maximum(state.amplification, gain),
            state.resisted + jnp.where(arbitrary, fit.remainder**2, 0),
            state.solves + 1,
        )

    one = jnp.ones((), labels.dtype)
    answers = jax.lax.while_loop(
        lambda state: (state.visible > limit) & (state.solves < len(labels) + _MAX_PASSES) & needed,
        solve,
        _Answers(questions.change, one, one, jnp.zeros_like(labels[0]), jnp.int32(0)),
    )
    checked = ample | (answers.resisted.min() * labels.shape[1] / len(labels) > spare**2)
    amplification = answers.amplification / questions.growth
    # Parameters at rest, such as a zeroed unit's, escape the linear tests. Where fresh inputs
    # lie far from the data, they could do anything there.
    could_hide = questions.at_rest & (amplification > _FAR_FROM_DATA)
    if questions.reach is not None:  # What a polynomial's terms could do there has a bound.
        reach = jnp.where(questions.at_rest, questions.reach / questions.growth, 0)
        amplification, could_hide = jnp.maximum(amplification, reach), jnp.bool_(False)
    determined = (answers.visible <= limit) & ~could_hide
    return Evidence(determined, checked, amplification, questions.distinct)


def largest_stretch(x: jax.Array, fresh: jax.Array) -> jax.Array:
    """How many times larger in RMS an affine function can be on `fresh` than on `x`."""
    whitening = whiten(x, affine=True)

    def stretch(_: jax.Array, rows: jax.Array) -> jax.Array:
        return unit_rows(whitening.correlate(fresh, whitening.project(fresh, rows)))

    rows = jax.lax.fori_loop(0, 10, stretch, fixed_probes((4, whitening.size), x.dtype))
    on_fresh, on_data = (rms(whitening.project(it, rows), axis=0) for it in (fresh, x))
    # The rows have unit size on `x`, or less where whitening met a missing direction.
    return jnp.max(on_fresh / jnp.maximum(on_data, jnp.finfo(x.dtype).eps))


def _phases(x: jax.Array, moments: Moments) -> jax.Array:
    mean, spread = moments
    directions = fixed_probes((3, x.shape[1]), x.dtype) / nonzero(spread)

    def on_band(band: jax.Array, columns: jax.Array) -> jax.Array:
        centre, axes = (jnp.take(it, columns, axis=-1, fill_value=0) for it in (mean, directions))
        return (band - centre) @ axes.T

    def project(x: jax.Array) -> jax.Array:
        # Centring takes a copy, and only columns far from zero need it to keep their digits.
        return jax.lax.cond(
            jnp.all(jnp.abs(mean) <= spread),
            lambda: x @ directions.T - directions @ mean,
            lambda: by_bands(on_band, x).sum(axis=0),
        )

    return _PHASE / x.shape[1] ** 0.5 * by_rows(project, x).T
