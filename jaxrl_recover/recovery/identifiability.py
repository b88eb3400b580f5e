"""Whether the samples pin a fitted function down. Matching the labels does not prove it.

Every test is a linear solve in the model's Jacobian J, matrix-free, and is then read on fresh
inputs that fill all d dimensions at the data's scale.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.linearization import Linearization, linearize, solve_linear
from jaxrl_recover.recovery.family import Family, Model
from jaxrl_recover.recovery.refine import family_preconditioner

_FRESH_POINTS = 1024
_MAX_SOLVE_STEPS = 2000
# Below this many parameters, chance can leave a few of them resting on just enough samples.
_SMALL_MODEL = 256


class _Thresholds(NamedTuple):
    solve: float  # Accuracy of the linear solves.
    hidden: float  # The share of a random change that may escape the data.
    spare: float  # The least share of an arbitrary label that must resist being fitted.


_THRESHOLDS = {4: _Thresholds(1e-6, 3e-4, 1e-3), 8: _Thresholds(1e-11, 1e-7, 1e-6)}


class Evidence(NamedTuple):
    """What the samples say about a model.

    Attributes:
        determined: No change of parameters moves fresh predictions and spares the data's.
        checked: There are equations to spare, so arbitrary labels would not have fitted too.
        amplification: The RMS change of fresh predictions for a unit RMS change of labels.
    """

    determined: jax.Array
    checked: jax.Array
    amplification: jax.Array


def fresh_inputs(key: jax.Array, x: jax.Array, count: int = _FRESH_POINTS) -> jax.Array:
    """Independent Gaussian columns with the means and scales of those of `x`."""
    mean = x.mean(axis=0)
    spread = rms(x - mean, axis=0)
    # A constant column has no scale of its own, and must still vary.
    varies = spread > 8 * jnp.finfo(x.dtype).eps * jnp.abs(mean)
    spread = jnp.where(varies, spread, nonzero(jnp.maximum(jnp.abs(mean), spread.max())))
    return mean + spread * jax.random.normal(key, (count, x.shape[1]), x.dtype)


def model_jacobian(family: Family, model: Model, x: jax.Array) -> Linearization:
    """The model's predictions on `x` over sqrt(n), so that norms are RMS values."""
    return linearize(lambda it: it(x) / len(x) ** 0.5, model, family_preconditioner(family, x))


def gather_evidence(
    key: jax.Array, family: Family, model: Any, x: jax.Array, needed: jax.Array
) -> Evidence:
    """Test the model's Jacobian on `x`. Where not `needed`, the solves are skipped."""
    fresh_key, change_key, label_key = jax.random.split(key, 3)
    count, dim = x.shape
    limits = _THRESHOLDS[x.dtype.itemsize]
    fresh = fresh_inputs(fresh_key, x)
    on_data, on_fresh = model_jacobian(family, model, x), model_jacobian(family, model, fresh)

    # A random change of parameters, with every direction about equally visible on fresh inputs.
    noise = jax.random.normal(change_key, (len(fresh),), x.dtype)
    change = on_fresh.precondition(on_fresh.backward(noise))
    change = change / nonzero(jnp.linalg.norm(on_fresh.forward(change)))

    parameters = family.dimension(dim)
    per_sample = parameters < _SMALL_MODEL or count < 2 * parameters
    labels = _arbitrary_labels(label_key, x, 3 if per_sample else 1) / count**0.5
    steps = jnp.where(needed, _MAX_SOLVE_STEPS, 0)
    fits = jax.vmap(
        lambda target: solve_linear(on_data, target, tolerance=limits.solve, max_steps=steps)
    )(jnp.vstack([on_data.forward(change), labels]))

    if hasattr(family, "stress_points"):
        fresh = jnp.vstack([fresh, family.stress_points(model, fresh)])
    hidden = linearize(lambda it: it(fresh), model).forward(change - fits.solution[0])
    resistance = rms(fits.remainder[1:], axis=0) * count**0.5
    return Evidence(
        determined=jnp.max(jnp.abs(hidden)) <= limits.hidden,
        checked=(resistance.min() if per_sample else rms(resistance)) > limits.spare,
        amplification=jnp.linalg.norm(on_fresh.forward(fits.solution[1])),
    )


def _arbitrary_labels(key: jax.Array, x: jax.Array, count: int) -> jax.Array:
    """Noise of unit RMS, (count, n), that is a function of x: a repeated input adds nothing."""
    centred = x - x.mean(axis=0)
    directions = jax.random.normal(key, (count, x.shape[1] + 1), x.dtype)
    frequencies = 100 * directions[:, 1:] / nonzero(rms(centred, axis=0))
    return 2**0.5 * jnp.sin(frequencies @ centred.T + directions[:, :1])
