"""Telling whether a least-squares fit rests on gross outliers.

A long tail is noise, and its mean is wanted. Outliers stand apart from the other residuals, or
hold nearly all of their variance.
"""

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import nonzero, rms, select_float, unit_rows
from jaxrl_recover.numerics.linearization import linearize, solve_linear
from jaxrl_recover.recovery.family import Model
from jaxrl_recover.recovery.noise import MAD_TO_DEVIATION, Noise, scaled_residuals
from jaxrl_recover.recovery.refine import Samples

_GROSS = 6  # In robust deviations.
# The least robust deviation, as a share of the estimated one. Labels may be exact in places.
_LEAST_DEVIATION = 0.25
# Shares of the samples: the most that can be outliers, and the fewest that can prove to be skew.
_LARGEST_SHARE, _SKEWED_SHARE = 1 / 3, 0.01
_DOMINANT = 0.9  # A share of the variance.


@compiled(level=1)
def has_outliers(model: Model, samples: Samples, noise: Noise) -> jax.Array:
    """Whether some labels are gross outliers, and the model might be another without them."""
    residuals = scaled_residuals(model, samples.x, samples.y)
    standard = residuals / noise.variances**0.5
    distances = jnp.abs(standard - _median(standard))
    reach = _GROSS * jnp.maximum(MAD_TO_DEVIATION * _median(distances), _LEAST_DEVIATION)
    gross = distances > reach
    count, between = gross.sum(), jnp.sum(~gross & (distances > reach / 2))
    apart = count > between + 2 * jnp.sqrt(samples.copies * (count + between))
    # A few huge ones pass for a high variance around them, so their size is taken as it is.
    dominant = jnp.sum(gross * residuals**2) > _DOMINANT * jnp.sum(residuals**2)
    # Where most labels are equal, as with clicks or claims, the rare ones are the whole signal.
    events = jnp.mean(samples.y == _median(samples.y)) >= 0.5
    suspect = (apart | dominant) & (count <= _LARGEST_SHARE * len(gross)) & ~events
    many = suspect & (count >= _SKEWED_SHARE * len(gross))
    return suspect & ~(many & _are_needed(model, samples, residuals, noise.weights * ~gross, many))


def _are_needed(
    model: Model, samples: Samples, residuals: jax.Array, weights: jax.Array, wanted: jax.Array
) -> jax.Array:
    """Whether the other labels, refitted alone, lie to one side. The rare ones then balance them.

    That shows skewed noise, of an even size or of one that varies as the weights do. A family with
    a constant takes up the first kind, and so cannot tell it from outliers.
    """
    roots = jnp.sqrt(weights / len(weights))
    target = roots * residuals / nonzero(jnp.linalg.norm(roots * residuals))
    jacobian = linearize(lambda it: roots * it(samples.x), model, samples.preconditioner)
    left = solve_linear(jacobian, target, tolerance=1e-4, max_steps=100 * wanted).remainder
    sides = unit_rows(jnp.stack([roots, jnp.sign(roots)])) @ left
    return jnp.abs(sides).max() > jnp.maximum(5 * rms(left) * samples.copies**0.5, 0.01)


def _median(values: jax.Array) -> jax.Array:
    return select_float(values, len(values) // 2)
