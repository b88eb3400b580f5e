"""Telling whether a least-squares fit rests on gross outliers.

A long tail is noise, and its mean is wanted. Outliers stand apart from the other residuals, or
hold nearly all of their variance.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import (
    flatten_floats,
    masked,
    nonzero,
    rms,
    select_float,
    unit_rows,
)
from jaxrl_recover.numerics.linearization import linearize, solve_linear
from jaxrl_recover.recovery.family import Model
from jaxrl_recover.recovery.noise import MAD_TO_DEVIATION, Noise, scaled_residuals
from jaxrl_recover.recovery.refine import Samples

_GROSS = 6  # In robust deviations.
# The least robust deviation, as a share of the estimated one. Labels may be exact in places.
_LEAST_DEVIATION = 0.25
# Shares of the samples: the most that can be outliers, and the fewest that can prove to be skew.
_LARGEST_SHARE, _SKEWED_SHARE = 1 / 3, 0.01
# Shares of the variance: of a tail that is worth a refit, and of one that is outliers.
_HEAVY, _DOMINANT = 0.2, 0.9
# An error in the predictions, in the labels' deviations, past which a linear refit is too rough.
_BLURRED = 0.1


@compiled("parameters", level=1)
def has_outliers(model: Model, samples: Samples, noise: Noise, parameters: int) -> Bool[Array, ""]:
    """Return whether some labels are gross outliers, without which the model might differ."""
    y, deviations = samples.y, noise.variances**0.5
    # Outliers drag the fit, which blurs the gap between them and the other residuals.
    residuals = scaled_residuals(model, samples.x, y)
    far = _distances(residuals / deviations) > _GROSS / 2
    roots = jnp.sqrt(masked(noise.weights, ~far) / len(y))
    heavy = jnp.sum(masked(residuals**2, far)) > _HEAVY * jnp.sum(residuals**2)
    refitted = _after_refit(model, samples, residuals, roots, heavy)

    distances = _distances(refitted / deviations)
    gross = distances > _GROSS
    count = gross.sum(dtype=y.dtype)
    between = jnp.sum(~gross & (distances > _GROSS / 2), dtype=y.dtype)
    apart = count > between + 2 * jnp.sqrt(samples.copies * (count + between))
    # A few huge ones pass for a high variance around them, so their size is taken as it is.
    energy = jnp.sum(masked(refitted**2, gross))
    dominant = energy > _DOMINANT * jnp.sum(refitted**2)
    # Where most labels are equal, as with clicks or claims, the rare ones are the whole signal.
    events = jnp.mean(y == _median(y)) >= 0.5
    suspect = (apart | dominant) & (count <= _LARGEST_SHARE * len(y)) & ~events

    blur = jnp.sqrt(energy * parameters) / len(y) * rms(y)
    can_tell = (count >= _SKEWED_SHARE * len(y)) & (blur < _BLURRED * y.std(where=~gross))
    left = roots * refitted / nonzero(jnp.linalg.norm(roots * residuals))
    return suspect & ~(heavy & can_tell & _is_skewed(left, roots, samples.copies))


def _distances(standard: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return each value's distance from the median, in robust deviations."""
    distances = jnp.abs(standard - _median(standard))
    return distances / jnp.maximum(MAD_TO_DEVIATION * _median(distances), _LEAST_DEVIATION)


def _after_refit(
    model: Model,
    samples: Samples,
    residuals: Float[Array, " n"],
    roots: Float[Array, " n"],
    wanted: Bool[Array, ""],
) -> Float[Array, " n"]:
    """Return all the residuals after a linearised fit with the weights `roots**2`, if `wanted`."""
    size = nonzero(jnp.linalg.norm(roots * residuals))
    weighted = linearize(lambda params: roots * params(samples.x), model, samples.preconditioner)
    max_steps = jnp.where(wanted, 100, 0)
    step = solve_linear(weighted, roots * residuals / size, tolerance=1e-4, max_steps=max_steps)
    vector, rebuild = flatten_floats(model)
    _, change = jax.jvp(lambda params: rebuild(params)(samples.x), (vector,), (step.solution,))
    return residuals - size * change


def _is_skewed(
    remainder: Float[Array, " n"], roots: Float[Array, " n"], copies: jax.Array | int
) -> Bool[Array, ""]:
    """Return whether the usual labels' residuals have one sign, so that the rare ones balance them.

    That shows skewed noise, of an even size or of one that varies as the weights do. A family with
    a constant takes up the first kind, and so cannot tell it from outliers.
    """
    means = unit_rows(jnp.stack([roots, jnp.sign(roots)])) @ remainder
    return jnp.abs(means).max() > jnp.maximum(5 * rms(remainder) * copies**0.5, 0.01)


def _median(values: jax.Array) -> jax.Array:
    return select_float(values, len(values) // 2)
