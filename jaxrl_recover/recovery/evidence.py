"""Whether the samples pin a model down, which matching their labels does not prove.

Every test is a linear solve in the model's Jacobian J, matrix-free, and is then read on fresh
inputs that fill all d dimensions at the data's scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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

    determined: Bool[Array, ""]
    checked: Bool[Array, ""]
    amplification: Float[Array, ""]
    distinct: Int[Array, ""]


class Coverage(NamedTuple):
    """The inputs on which a model is tried, and how the samples lie beside them."""

    fresh: Float[Array, "m d"]
    phases: Float[Array, "3 n"]  # Three projections of the samples, (3, n).
    growth: Float[Array, ""] | None  # Of the model's values, if `fresh` was given and not drawn.
    reach: Float[Array, ""] | None  # For a polynomial, the most that a term can grow.
    floor: jax.Array | float  # A solve that is asked for more than this diverges.


def fresh_inputs(
    key: jax.Array, x: Float[Array, "n d"], moments: Moments | None = None
) -> Float[Array, "m d"]:
    """Draw independent Gaussian columns with the means and scales of those of `x`."""
    mean, spread = moments or column_moments(x)
    # A constant column has no scale of its own, and must still vary.
    spread = jnp.where(spread > 0, spread, nonzero(jnp.maximum(jnp.abs(mean), spread.max())))
    return mean + spread * jax.random.normal(key, (_FRESH_POINTS, x.shape[1]), x.dtype)


def find_coverage(
    key: jax.Array,
    family: Family,
    model: Model,
    x: Float[Array, "n d"],
    moments: Moments,
    given: Float[Array, "m d"] | None,
) -> Coverage:
    """Return the fresh inputs, which are drawn unless `given`, and how they compare with `x`."""
    fresh, growth = fresh_inputs(key, x, moments) if given is None else given, None
    if given is not None:  # They can be of another scale, and errors are relative to values there.
        growth = jnp.maximum(1, rms(model(fresh)) / nonzero(rms(model(x))))
    degree = Hooks(family).top_degree
    reach = None if degree is None else largest_stretch(x, fresh) ** degree
    floor = attainable(0.0, x, moments) if has_raw_offsets(family) else 0.0
    return Coverage(fresh, _phases(x, moments), growth, reach, floor)


def gather_evidence(
    family: Family, model: Model, samples: Samples, coverage: Coverage, needed: Bool[Array, ""]
) -> Evidence:
    """Test whether the samples pin the model down. The solves are skipped unless it is `needed`."""
    parameters = family.dimension(samples.x.shape[1])
    ample = parameters >= _SMALL_MODEL and len(samples.y) >= 2 * parameters
    ample &= samples.weights is None  # With them, most rows may be copies.
    return _solve(model, samples, _pose(family, model, coverage, ample), needed, ample)


class _LinearTests(NamedTuple):
    """The right-hand sides of the linear tests, and what their results are compared with."""

    fresh: Float[Array, "m d"]  # With the family's stress points.
    change: Float[
        Array, " D"
    ]  # Of parameters, with every direction about equally visible on `fresh`.
    inactive: Bool[Array, ""]  # Some parameter does nothing there.
    labels: Float[Array, "solves n"]  # Arbitrary ones, of unit norm: (1, n) or (3, n).
    distinct: Int[Array, ""]
    growth: Float[Array, ""]
    reach: Float[Array, ""] | None
    floor: Float[Array, ""]


@compiled("family", "ample", level=0)
def _pose(family: Family, model: Model, coverage: Coverage, ample: bool) -> _LinearTests:
    """Return a random change of the parameters and arbitrary labels, for the linear tests."""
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
    inactive = jnp.any(gradient == 0)
    return _LinearTests(fresh, change, inactive, labels, 1 + apart.sum(), growth, reach, floor)


class _LinearTestState(NamedTuple):
    change: Float[Array, " D"]  # What is left of it.
    visible: Float[Array, ""]  # Its largest effect on a fresh prediction.
    amplification: Float[Array, ""]
    unfitted: Float[Array, " n"]  # The squares of what is left of the arbitrary labels, (n,).
    solves: Int[Array, ""]


@compiled("ample", level=1)
def _solve(
    model: Model, samples: Samples, tests: _LinearTests, needed: jax.Array, ample: bool
) -> Evidence:
    """Fit the arbitrary labels, then remove from the change what the samples see of it.

    One loop does both, so that the solver is compiled once.
    """
    fresh, labels = tests.fresh, tests.labels
    on_data = model_jacobian(model, samples.x, samples.preconditioner)
    on_fresh = model_jacobian(model, fresh, lambda _: lambda gradient: gradient).forward
    limit, spare = _THRESHOLDS[labels.dtype.itemsize]

    def solve(state: _LinearTestState) -> _LinearTestState:
        arbitrary, seen = state.solves < len(labels), on_data.forward(state.change)
        size = jnp.linalg.norm(seen)
        tolerance = limit / (8 * jnp.where(state.solves < len(labels) + 2, state.visible, 1))
        tolerance = jnp.where(arbitrary, 0.5 if ample else spare / 1000, tolerance)
        fit = solve_linear(
            on_data,
            jnp.where(arbitrary, labels[state.solves % len(labels)], seen / nonzero(size)),
            tolerance=jnp.maximum(tolerance, tests.floor),
            max_steps=_MAX_SOLVE_STEPS,
        )
        response = jnp.where(arbitrary, masked(fit.solution, state.solves == 0), state.change)
        gain = jnp.linalg.norm(on_fresh(response)) / jnp.where(arbitrary, 1, nonzero(size))
        change = jnp.where(arbitrary, state.change, state.change - size * fit.solution)
        return _LinearTestState(
            change,
            jnp.where(arbitrary, 1, jnp.max(jnp.abs(on_fresh(change))) * len(fresh) ** 0.5),
            jnp.maximum(state.amplification, gain),
            state.unfitted + jnp.where(arbitrary, fit.remainder**2, 0),
            state.solves + 1,
        )

    one = jnp.ones((), labels.dtype)
    final = jax.lax.while_loop(
        lambda state: (state.visible > limit) & (state.solves < len(labels) + _MAX_PASSES) & needed,
        solve,
        _LinearTestState(tests.change, one, one, jnp.zeros_like(labels[0]), jnp.int32(0)),
    )
    checked = ample | (final.unfitted.min() * labels.shape[1] / len(labels) > spare**2)
    amplification = final.amplification / tests.growth
    # Inactive parameters, such as a zeroed unit's, escape the linear tests. Where fresh inputs
    # lie far from the data, they could do anything there.
    could_hide = tests.inactive & (amplification > _FAR_FROM_DATA)
    if tests.reach is not None:  # What a polynomial's terms could do there has a bound.
        reach = jnp.where(tests.inactive, tests.reach / tests.growth, 0)
        amplification, could_hide = jnp.maximum(amplification, reach), jnp.bool_(False)
    determined = (final.visible <= limit) & ~could_hide
    return Evidence(determined, checked, amplification, tests.distinct)


def largest_stretch(x: Float[Array, "n d"], fresh: Float[Array, "m d"]) -> Float[Array, ""]:
    """Return how many times larger in RMS an affine function can be on `fresh` than on `x`."""
    whitening = whiten(x, affine=True)

    def stretch(_: jax.Array, rows: jax.Array) -> jax.Array:
        return unit_rows(whitening.correlate(fresh, whitening.project(fresh, rows)))

    rows = jax.lax.fori_loop(0, 10, stretch, fixed_probes((4, whitening.size), x.dtype))
    on_fresh, on_data = (rms(whitening.project(inputs, rows), axis=0) for inputs in (fresh, x))
    # The rows have unit size on `x`, or less where whitening met a missing direction.
    return jnp.max(on_fresh / jnp.maximum(on_data, jnp.finfo(x.dtype).eps))


def _phases(x: Float[Array, "n d"], moments: Moments) -> Float[Array, "3 n"]:
    """Return three projections of the centred samples, so large that their sines look random."""
    mean, spread = moments
    directions = fixed_probes((3, x.shape[1]), x.dtype) / nonzero(spread)

    def on_band(band: jax.Array, columns: jax.Array) -> jax.Array:
        centre, axes = (
            jnp.take(part, columns, axis=-1, fill_value=0) for part in (mean, directions)
        )
        return (band - centre) @ axes.T

    def project(x: jax.Array) -> jax.Array:
        # Centring takes a copy, and only columns far from zero need it to keep their digits.
        return jax.lax.cond(
            jnp.all(jnp.abs(mean) <= spread),
            lambda: x @ directions.T - directions @ mean,
            lambda: by_bands(on_band, x).sum(axis=0),
        )

    return _PHASE / x.shape[1] ** 0.5 * by_rows(project, x).T
