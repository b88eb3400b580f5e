"""Whether the samples pin a fitted function down. Matching the labels does not prove it.

Every test is a linear solve in the model's Jacobian J, matrix-free, and is then read on fresh
inputs that fill all d dimensions at the data's scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms, unit_rows
from jaxrl_recover.numerics.chunks import by_bands, by_rows
from jaxrl_recover.numerics.least_squares import Linearization, solve_linear
from jaxrl_recover.numerics.whitening import column_moments, whiten
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.refine import Samples, model_jacobian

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
    fresh: jax.Array | None = None,
) -> Evidence:
    """Test the model's Jacobian on `x`. Where not `needed`, the solves are skipped."""
    x, hooks = samples.x, Hooks(family)
    fresh_key, change_key, label_key = jax.random.split(key, 3)
    growth = jnp.ones((), x.dtype)
    if fresh is None:
        fresh = fresh_inputs(fresh_key, x)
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
    distinct = 1 + jnp.sum(jnp.diff(jnp.sort(phases[0])) > 16 * _PHASE * jnp.finfo(x.dtype).eps)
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
