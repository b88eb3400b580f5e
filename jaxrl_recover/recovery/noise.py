"""Fits to noisy labels, and their standard errors.

Refinement is weighted by the inverse variance, and is robust to outliers if asked. Standard errors
come from a matrix-free sketch of the parameters' covariance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled, pytree
from jaxrl_recover.numerics.arrays import bits, draw_evenly, flatten_floats, masked, nonzero, rms
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.curve import blank_curve, extend_curve
from jaxrl_recover.numerics.linearization import Linearization, linearize, solve_linear
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model
from jaxrl_recover.recovery.refine import Samples, model_jacobian, refine, round_off
from jaxrl_recover.recovery.residual_tests import Strata, Views, make_views, noise_variances
from jaxrl_recover.recovery.weights import Multiplicities
from jaxrl_recover.storage.files import register

# Tukey's biweight ignores residuals beyond this many deviations, and is 95% efficient.
_BIWEIGHT_REACH = 4.685
MAD_TO_DEVIATION = 1.4826
_PASSES, _ROBUST_PASSES = 3, 20
# The change at which passes end, in standard errors. Robust passes close in slowly, and a fit that
# stops short of their fixed point does not move with its data as its derivative says.
_REST, _ROBUST_REST = 0.1, 1e-3

_DRAWS, _DRAWS_AT_ONCE = 64, 8
# From twice as many samples, the draws are made on so many.
_ROWS_A_PARAMETER, _LEAST_ROWS = 20, 2048


class Noise(NamedTuple):
    """For each sample, in units of the labels' RMS.

    Attributes:
        variances: Of the noise.
        trust: The robust loss's weight, from 1 down to 0 for an outlier.
        stiffness: The loss's mean curvature over its mean weight: 1 for least squares.
        original: False for the copies that stand in for rows of weight 0, if there may be any.
        strata: The choices behind `variances`, which a derivative needs.
    """

    variances: jax.Array
    trust: jax.Array
    stiffness: jax.Array
    original: jax.Array | None = None
    strata: Strata | None = None

    @property
    def weights(self) -> jax.Array:
        """Of mean 1."""
        weights = self.trust * (self.variances.min() / self.variances)
        weights = weights if self.original is None else masked(weights, self.original)
        return weights / nonzero(weights.mean())


class _Pass(NamedTuple):
    estimate: Estimate
    noise: Noise
    change: jax.Array  # How far the last pass moved the predictions, in noise deviations.
    passes: jax.Array
    curve: jax.Array


def scaled_residuals(model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    return (y - model(x)) / nonzero(rms(y))


def robust_deviation(values: jax.Array) -> jax.Array:
    return MAD_TO_DEVIATION * jnp.median(jnp.abs(values))


def tame_outliers(y: jax.Array, guess: jax.Array) -> jax.Array:
    """The labels, with those far from a `guess` drawn in to it, so that a plain fit can start."""
    offsets = y - guess
    # A ReLU network can be exactly zero on most inputs, and its median deviation with it.
    reach = nonzero(jnp.maximum(4 * robust_deviation(offsets), jnp.quantile(jnp.abs(offsets), 0.8)))
    return guess + offsets / jnp.maximum(1, jnp.abs(offsets) / reach) ** 2


@compiled("family", "robust", level=1)
def reweight(
    key: jax.Array, family: Family, estimate: Estimate, samples: Samples, robust: bool
) -> tuple[Estimate, Noise]:
    """Alternate between estimating the noise and weighted least squares."""
    (x, y, _, given), (model, _, history) = samples, estimate
    count = len(y)
    views = make_views(x, model(x))
    # Stop once a step gains a small fraction of one sample's squared error.
    stall = max(0.05 / count, round_off(y.dtype))

    def one_pass(state: _Pass) -> _Pass:
        before = scaled_residuals(state.estimate.model, x, y)
        noise = _estimate_noise(key, views, before, state.noise, robust, given)
        solution = refine(state.estimate.model, samples, noise.weights, stall=stall, max_steps=50)
        moved = scaled_residuals(solution.params, x, y) - before
        change = jnp.sqrt(jnp.mean(noise.trust * moved**2 / noise.variances))
        curve = extend_curve(state.curve, state.passes, rms(before + moved))
        found = Estimate(solution.params, solution.converged)
        return _Pass(found, noise, change, state.passes + 1, curve)

    def unfinished(state: _Pass) -> jax.Array:
        standard_error = (family.dimension(x.shape[1]) / count) ** 0.5
        passes, rest = (_ROBUST_PASSES, _ROBUST_REST) if robust else (_PASSES, _REST)
        return (state.change > rest * standard_error) & (state.passes < passes)

    one, ones = jnp.ones((), y.dtype), jnp.ones_like(y)
    noise = Noise(ones, ones, one, None, Strata.even(ones))
    if given is not None:
        noise = noise._replace(variances=1 / given.precisions, original=given.original)
    unfitted = Estimate(model, jnp.bool_(False))
    first = _Pass(unfitted, noise, jnp.inf * one, jnp.int32(0), blank_curve(y.dtype))
    final = jax.lax.while_loop(unfinished, one_pass, first)
    history = None if history is None else history.with_stage("reweighting", final.curve)
    return final.estimate._replace(history=history), final.noise


def _estimate_noise(
    key: jax.Array,
    views: Views,
    residuals: jax.Array,
    previous: Noise,
    robust: bool,
    given: Multiplicities | None,
) -> Noise:
    # Labels can be exact in places, which must not get infinite weight.
    floor = round_off(residuals.dtype) ** 2
    trust, stiffness = previous.trust, previous.stiffness
    if robust:
        standard = residuals / jnp.sqrt(previous.variances)
        reach = _reach(standard, floor / previous.variances)
        inside = jnp.maximum(1 - (standard / reach) ** 2, 0)
        trust = inside**2
        stiffness = jnp.sum(inside * (5 * inside - 4)) / trust.sum()
    precisions, original = (1, True) if given is None else given[:2]
    kept = ((trust > 0) & original).astype(trust.dtype)
    variances, strata = noise_variances(key, views, precisions * residuals**2, kept)
    return Noise(
        _floored(variances, floor) / precisions, trust, stiffness, previous.original, strata
    )


def _reach(standard: jax.Array, floor: jax.Array) -> jax.Array:
    """The standardised residual beyond which a label is ignored. `floor` is a variance."""
    return _BIWEIGHT_REACH * jnp.maximum(robust_deviation(standard), jnp.sqrt(floor))


def _floored(variances: jax.Array, floor: jax.Array | float) -> jax.Array:
    return jnp.maximum(variances, jnp.maximum(floor, 1e-3 * jnp.mean(variances)))


def settled_weights(
    strata: Strata,
    residuals: jax.Array,
    precisions: jax.Array,
    sources: jax.Array,
    floor: jax.Array,
    robust: bool,
) -> jax.Array:
    """Return the weights at which `reweight` comes to rest, as a smooth function of its data.

    `reweight` saw the rows `sources`. The others have precision 0, and get the mean variance.
    """
    seen, known = residuals[sources], precisions[sources]
    # Without the floor, labels that are matched exactly would divide by 0.
    variances = _floored(strata.variances(jnp.maximum(known * seen**2, floor / 4)), floor)
    weights = precisions / jnp.where(precisions > 0, variances, variances.mean())
    if not robust:
        return weights
    reach = _reach(seen * jnp.sqrt(known / variances), floor * known / variances)
    return weights * jnp.maximum(1 - weights * (residuals / reach) ** 2, 0) ** 2


@pytree
class Uncertainty:
    """How the parameters might have come out under other noise.

    Attributes:
        draws: Changes of the model's flattened float leaves, one a row.
        floor: The error that parameters at rest, such as zeroed units, could hide.
    """

    draws: jax.Array
    floor: jax.Array


@pytree
class Sketch(Uncertainty):
    """An uncertainty that also carries the noise's `strata`. No result keeps those."""

    strata: Strata


def without_strata(uncertainty: Uncertainty | None) -> Uncertainty | None:
    return None if uncertainty is None else Uncertainty(uncertainty.draws, uncertainty.floor)


def sketch_uncertainty(
    key: jax.Array, family: Family, model: Model, samples: Samples, noise: Noise
) -> Uncertainty:
    """A linearised wild bootstrap: refit the residuals under random signs.

    It stays valid where the estimated variances are wrong, since the residuals carry the truth.
    """
    x, y, preconditioner, given = samples
    count, parameters = len(y), family.dimension(x.shape[1])
    labels = count if given is None else given.original.sum(dtype=y.dtype)
    roots = jnp.sqrt(noise.weights / count)
    jacobian = linearize(lambda it: roots * it(x), model, preconditioner)
    # The fit has absorbed some of the noise, and all of it at a sample that decides a parameter
    # alone. The estimated variance speaks for such samples.
    squares = 0.75 * scaled_residuals(model, x, y) ** 2 + 0.25 * noise.variances
    sizes = (
        roots * jnp.sqrt(squares * labels / jnp.maximum(labels - parameters, 1)) / noise.stiffness
    )
    length, kept = nonzero(jnp.linalg.norm(sizes)), max(_ROWS_A_PARAMETER * parameters, _LEAST_ROWS)
    if count >= 2 * kept and not isinstance(x, Chunks) and given is None:
        rows, stands_for = _telling_rows(key, jacobian, sizes / length, kept)
        some, scales = x[rows], roots[rows] * jnp.sqrt(stands_for)
        jacobian = linearize(lambda it: scales * it(some), model, preconditioner)
        # The inverse of a matrix from fewer rows is larger, on average by this much.
        sizes = sizes[rows] * ((1 - parameters / kept) / (1 - parameters / count)) ** 0.5

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = jax.random.rademacher(key, sizes.shape, y.dtype) * sizes / length
        fit = solve_linear(jacobian, target, tolerance=1e-3, max_steps=300)
        return fit.solution, jnp.sum((target - fit.remainder) ** 2)

    draws, absorbed = jax.lax.map(
        draw, jax.random.split(key, _DRAWS), batch_size=at_once(_DRAWS_AT_ONCE)
    )
    at_rest = jnp.maximum(0.7 * parameters / labels - absorbed.mean(), 0)
    scale = length * nonzero(rms(y))
    parts = scale * draws, scale * jnp.sqrt(at_rest)
    return Uncertainty(*parts) if noise.strata is None else Sketch(*parts, noise.strata)


def _telling_rows(
    key: jax.Array, jacobian: Linearization, sizes: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Some samples, and how many each stands for. Rare inputs and large errors are not missed."""
    signs = 2 * bits(jax.random.bits(key, sizes.shape, jnp.uint8), 8).astype(sizes.dtype) - 1
    echoes = jax.vmap(lambda it: jacobian.forward(jacobian.precondition(jacobian.backward(it))), 1)
    leverage = jnp.nan_to_num(rms(echoes(signs), axis=0) ** 2)
    influence = leverage * sizes**2 * len(sizes)
    odds = 1 + (leverage / nonzero(leverage.mean()) + influence / nonzero(influence.mean()))
    rows = draw_evenly(odds, count, jnp.full((), 0.5))
    return rows, odds.sum() / count / odds[rows]


def draw_effects(model: Model, uncertainty: Uncertainty, x: jax.Array) -> jax.Array:
    """How each draw moves the predictions, (draws, ...)."""
    vector, rebuild = flatten_floats(model)
    _, effect = jax.linearize(lambda values: rebuild(values)(x), vector)
    return jax.lax.map(effect, uncertainty.draws, batch_size=at_once(_DRAWS_AT_ONCE))


def label_responses(family: Family, model: Model, x: jax.Array, errors: jax.Array) -> jax.Array:
    """How the flattened parameters would move, for each row of label errors (draws, n)."""
    jacobian = model_jacobian(model, x, Hooks(family).preconditioner(x))

    def response(error: jax.Array) -> jax.Array:
        size = nonzero(rms(error))
        target = error / size / len(x) ** 0.5
        return size * solve_linear(jacobian, target, tolerance=1e-2, max_steps=100).solution

    return jax.lax.map(response, errors, batch_size=at_once(_DRAWS_AT_ONCE))


@compiled()
def standard_error(model: Model, uncertainty: Uncertainty, x: jax.Array) -> jax.Array:
    return jnp.hypot(rms(draw_effects(model, uncertainty, x), axis=0), uncertainty.floor)


register(Uncertainty, "rr.Uncertainty")
