"""Fits to noisy labels, and their standard errors.

Refinement is weighted by the inverse variance, and is robust to outliers if asked. Standard errors
come from a matrix-free sketch of the parameters' covariance.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled, pytree
from jaxrl_recover.numerics.arrays import bits, draw_evenly, flatten_floats, masked, nonzero, rms
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.curve import blank_curve, extend_curve
from jaxrl_recover.numerics.linearization import Linearization, linearize, solve_linear
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model
from jaxrl_recover.recovery.refine import Samples, model_jacobian, refine, round_off
from jaxrl_recover.recovery.residual_tests import (
    InputProjections,
    Strata,
    noise_variances,
    project_inputs,
)
from jaxrl_recover.recovery.weights import Multiplicities
from jaxrl_recover.storage.files import register

# Tukey's biweight ignores residuals beyond this many deviations, and is 95% efficient.
_BIWEIGHT_CUTOFF = 4.685
MAD_TO_DEVIATION = 1.4826

_DRAWS_AT_ONCE = 8


@dataclasses.dataclass(frozen=True)
class NoiseSettings:
    """The tuning of iteratively reweighted least squares, and of the bootstrap that follows it.

    Attributes:
        passes: The most passes of reweighting.
        tolerance: Passes end once one moves the predictions by this share of a standard error.
        robust_passes: The most passes under the robust loss.
        robust_tolerance: The tolerance under that loss. Its passes close in slowly, and a fit that
            stops short of their fixed point does not move with its data as its derivative says.
        draws: The draws of the bootstrap.
        rows_per_parameter: Given twice as many rows, the bootstrap uses so many for each parameter.
        min_rows: The fewest rows that it uses then.
    """

    passes: int = 3
    tolerance: float = 0.1
    robust_passes: int = 20
    robust_tolerance: float = 1e-3
    draws: int = 64
    rows_per_parameter: int = 20
    min_rows: int = 2048


NOISE_DEFAULTS = NoiseSettings()


class Noise(NamedTuple):
    """The estimated noise at each sample, in units of the labels' RMS.

    Attributes:
        variances: Of the noise.
        trust: The robust loss's weight, from 1 down to 0 for an outlier.
        stiffness: The loss's mean curvature over its mean weight: 1 for least squares.
        original: False for the copies that stand in for rows of weight 0, if there may be any.
        strata: The choices behind `variances`, which a derivative needs.
    """

    variances: Float[Array, " n"]
    trust: Float[Array, " n"]
    stiffness: Float[Array, ""]
    original: Bool[Array, " n"] | None = None
    strata: Strata | None = None

    @property
    def weights(self) -> Float[Array, " n"]:
        """The samples' weights in the fit, of mean 1."""
        weights = self.trust * (self.variances.min() / self.variances)
        weights = weights if self.original is None else masked(weights, self.original)
        return weights / nonzero(weights.mean())


class _ReweightingState(NamedTuple):
    estimate: Estimate
    noise: Noise
    change: jax.Array  # How far the last pass moved the predictions, in noise deviations.
    passes: jax.Array
    curve: jax.Array


def scaled_residuals(
    model: Model, x: Float[Array, "n d"], y: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return the labels less the predictions, in units of the labels' RMS."""
    return (y - model(x)) / nonzero(rms(y))


def robust_deviation(values: Float[Array, " n"]) -> Float[Array, ""]:
    """Return the deviation about zero that the median magnitude implies for normal values."""
    return MAD_TO_DEVIATION * jnp.median(jnp.abs(values))


def shrink_outliers(y: Float[Array, " n"], guess: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return the labels with those far from a `guess` drawn in to it, so that a fit can start."""
    offsets = y - guess
    # A ReLU network can be exactly zero on most inputs, and its median deviation with it.
    cutoff = nonzero(
        jnp.maximum(4 * robust_deviation(offsets), jnp.quantile(jnp.abs(offsets), 0.8))
    )
    return guess + offsets / jnp.maximum(1, jnp.abs(offsets) / cutoff) ** 2


@compiled("family", "robust", "settings", level=1)
def reweight(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    samples: Samples,
    robust: bool,
    settings: NoiseSettings,
) -> tuple[Estimate, Noise]:
    """Alternate between estimating the noise and weighted least squares."""
    (x, y, _, given), (model, _, history) = samples, estimate
    count = len(y)
    projections = project_inputs(x, model(x))
    # Stop once a step gains a small fraction of one sample's squared error.
    stall = max(0.05 / count, round_off(y.dtype))

    def one_pass(state: _ReweightingState) -> _ReweightingState:
        before = scaled_residuals(state.estimate.model, x, y)
        noise = _estimate_noise(key, projections, before, state.noise, robust, given)
        solution = refine(state.estimate.model, samples, noise.weights, stall=stall, max_steps=50)
        moved = scaled_residuals(solution.params, x, y) - before
        change = jnp.sqrt(jnp.mean(noise.trust * moved**2 / noise.variances))
        curve = extend_curve(state.curve, state.passes, rms(before + moved))
        found = Estimate(solution.params, solution.converged)
        return _ReweightingState(found, noise, change, state.passes + 1, curve)

    def unfinished(state: _ReweightingState) -> jax.Array:
        standard_error = (family.dimension(x.shape[1]) / count) ** 0.5
        passes = settings.robust_passes if robust else settings.passes
        rest = settings.robust_tolerance if robust else settings.tolerance
        return (state.change > rest * standard_error) & (state.passes < passes)

    one, ones = jnp.ones((), y.dtype), jnp.ones_like(y)
    noise = Noise(ones, ones, one, None, Strata.even(ones))
    if given is not None:
        noise = noise._replace(variances=1 / given.precisions, original=given.original)
    unfitted = Estimate(model, jnp.bool_(False))
    first = _ReweightingState(unfitted, noise, jnp.inf * one, jnp.int32(0), blank_curve(y.dtype))
    final = jax.lax.while_loop(unfinished, one_pass, first)
    history = None if history is None else history.with_stage("reweighting", final.curve)
    return final.estimate._replace(history=history), final.noise


def _estimate_noise(
    key: jax.Array,
    projections: InputProjections,
    residuals: Float[Array, " n"],
    previous: Noise,
    robust: bool,
    given: Multiplicities | None,
) -> Noise:
    """Return the variances and the robust weights that these residuals imply."""
    # Labels can be exact in places, which must not get infinite weight.
    floor = round_off(residuals.dtype) ** 2
    trust, stiffness = previous.trust, previous.stiffness
    if robust:
        standard = residuals / jnp.sqrt(previous.variances)
        cutoff = _cutoff(standard, floor / previous.variances)
        inside = jnp.maximum(1 - (standard / cutoff) ** 2, 0)
        trust = inside**2
        stiffness = jnp.sum(inside * (5 * inside - 4)) / trust.sum()
    precisions, original = (1, True) if given is None else given[:2]
    kept = ((trust > 0) & original).astype(trust.dtype)
    variances, strata = noise_variances(key, projections, precisions * residuals**2, kept)
    return Noise(
        _floored(variances, floor) / precisions, trust, stiffness, previous.original, strata
    )


def _cutoff(standard: Float[Array, " n"], floor: jax.Array) -> jax.Array:
    """Return the standardised residual beyond which a label is ignored. `floor` is a variance."""
    return _BIWEIGHT_CUTOFF * jnp.maximum(robust_deviation(standard), jnp.sqrt(floor))


def _floored(variances: jax.Array, floor: jax.Array | float) -> jax.Array:
    return jnp.maximum(variances, jnp.maximum(floor, 1e-3 * jnp.mean(variances)))


def settled_weights(
    strata: Strata,
    residuals: Float[Array, " n"],
    precisions: Float[Array, " n"],
    sources: Int[Array, " n"],
    floor: jax.Array,
    robust: bool,
) -> Float[Array, " n"]:
    """Return the weights at which `reweight` comes to rest, as a smooth function of its data.

    `reweight` saw the rows `sources`. The others have precision 0, and get the mean variance.
    """
    seen, known = residuals[sources], precisions[sources]
    # Without the floor, labels that are matched exactly would divide by 0.
    variances = _floored(strata.variances(jnp.maximum(known * seen**2, floor / 4)), floor)
    weights = precisions / jnp.where(precisions > 0, variances, variances.mean())
    if not robust:
        return weights
    cutoff = _cutoff(seen * jnp.sqrt(known / variances), floor * known / variances)
    return weights * jnp.maximum(1 - weights * (residuals / cutoff) ** 2, 0) ** 2


@pytree
class Uncertainty:
    """How the parameters might have come out under other noise.

    Attributes:
        draws: Changes of the model's flattened float leaves, one a row.
        floor: The error that inactive parameters, such as zeroed units, could hide.
    """

    draws: Float[Array, "draws D"]
    floor: Float[Array, ""]


@pytree
class Sketch(Uncertainty):
    """An uncertainty that also carries the noise's `strata`. No result keeps those."""

    strata: Strata


def without_strata(uncertainty: Uncertainty | None) -> Uncertainty | None:
    return None if uncertainty is None else Uncertainty(uncertainty.draws, uncertainty.floor)


def sketch_uncertainty(
    key: jax.Array,
    family: Family,
    model: Model,
    samples: Samples,
    noise: Noise,
    settings: NoiseSettings = NOISE_DEFAULTS,
) -> Uncertainty:
    """Estimate the uncertainty by a linearised wild bootstrap of the residuals' signs.

    It stays valid where the estimated variances are wrong, since the residuals carry the truth.
    """
    x, y, preconditioner, given = samples
    count, parameters = len(y), family.dimension(x.shape[1])
    labels = count if given is None else given.original.sum(dtype=y.dtype)
    roots = jnp.sqrt(noise.weights / count)
    jacobian = linearize(lambda params: roots * params(x), model, preconditioner)
    # The fit has absorbed some of the noise, and all of it at a sample that decides a parameter
    # alone. The estimated variance speaks for such samples.
    squares = 0.75 * scaled_residuals(model, x, y) ** 2 + 0.25 * noise.variances
    sizes = (
        roots * jnp.sqrt(squares * labels / jnp.maximum(labels - parameters, 1)) / noise.stiffness
    )
    length, kept = (
        nonzero(jnp.linalg.norm(sizes)),
        max(settings.rows_per_parameter * parameters, settings.min_rows),
    )
    if count >= 2 * kept and not isinstance(x, Chunks) and given is None:
        rows, stands_for = _importance_sample(key, jacobian, sizes / length, kept)
        some, scales = x[rows], roots[rows] * jnp.sqrt(stands_for)
        jacobian = linearize(lambda params: scales * params(some), model, preconditioner)
        # The inverse of a matrix from fewer rows is larger, on average by this much.
        sizes = sizes[rows] * ((1 - parameters / kept) / (1 - parameters / count)) ** 0.5

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = jax.random.rademacher(key, sizes.shape, y.dtype) * sizes / length
        fit = solve_linear(jacobian, target, tolerance=1e-3, max_steps=300)
        return fit.solution, jnp.sum((target - fit.remainder) ** 2)

    draws, absorbed = jax.lax.map(
        draw, jax.random.split(key, settings.draws), batch_size=at_once(_DRAWS_AT_ONCE)
    )
    hidden = jnp.maximum(0.7 * parameters / labels - absorbed.mean(), 0)
    scale = length * nonzero(rms(y))
    parts = scale * draws, scale * jnp.sqrt(hidden)
    return Uncertainty(*parts) if noise.strata is None else Sketch(*parts, noise.strata)


def _importance_sample(
    key: jax.Array, jacobian: Linearization, sizes: Float[Array, " n"], count: int
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Return an importance sample of the rows, and how many rows each one stands for.

    It favours rare inputs and large errors, so that they are not missed.
    """
    signs = 2 * bits(jax.random.bits(key, sizes.shape, jnp.uint8), 8).astype(sizes.dtype) - 1
    hat_matrix = jax.vmap(
        lambda cotangent: jacobian.forward(jacobian.precondition(jacobian.backward(cotangent))), 1
    )
    leverage = jnp.nan_to_num(rms(hat_matrix(signs), axis=0) ** 2)
    influence = leverage * sizes**2 * len(sizes)
    odds = 1 + (leverage / nonzero(leverage.mean()) + influence / nonzero(influence.mean()))
    rows = draw_evenly(odds, count, jnp.full((), 0.5))
    return rows, odds.sum() / count / odds[rows]


def draw_effects(model: Model, uncertainty: Uncertainty, x: jax.Array) -> Float[Array, "draws ..."]:
    """Return how each draw of the uncertainty moves the predictions at `x`."""
    vector, rebuild = flatten_floats(model)
    _, effect = jax.linearize(lambda values: rebuild(values)(x), vector)
    return jax.lax.map(effect, uncertainty.draws, batch_size=at_once(_DRAWS_AT_ONCE))


def label_responses(
    family: Family, model: Model, x: Float[Array, "n d"], errors: Float[Array, "draws n"]
) -> Float[Array, "draws D"]:
    """Return how the flattened parameters would move, for each row of errors in the labels."""
    jacobian = model_jacobian(model, x, Hooks(family).preconditioner(x))

    def response(error: jax.Array) -> jax.Array:
        size = nonzero(rms(error))
        target = error / size / len(x) ** 0.5
        return size * solve_linear(jacobian, target, tolerance=1e-2, max_steps=100).solution

    return jax.lax.map(response, errors, batch_size=at_once(_DRAWS_AT_ONCE))


@compiled()
def standard_error(model: Model, uncertainty: Uncertainty, x: jax.Array) -> Float[Array, "..."]:
    """Return the standard error of the predictions at `x`."""
    return jnp.hypot(rms(draw_effects(model, uncertainty, x), axis=0), uncertainty.floor)


register(Uncertainty, "rr.Uncertainty")
