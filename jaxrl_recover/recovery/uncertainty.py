"""Standard errors of predictions, from a matrix-free sketch of the parameters' covariance."""

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled, pytree
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero, rms
from jaxrl_recover.numerics.least_squares import linearize, solve_linear
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.noise import Noise, scaled_residuals
from jaxrl_recover.recovery.refine import Samples, model_jacobian
from jaxrl_recover.storage.files import register

_DRAWS, _DRAWS_AT_ONCE = 64, 8


@pytree
class Uncertainty:
    """How the parameters might have come out under other noise.

    Attributes:
        draws: Changes of the model's flattened float leaves, one a row.
        floor: The error that parameters at rest, such as zeroed units, could hide.
    """

    draws: jax.Array
    floor: jax.Array


def sketch_uncertainty(
    key: jax.Array, family: Family, model: Model, samples: Samples, noise: Noise
) -> Uncertainty:
    """A linearised wild bootstrap: refit the residuals under random signs.

    It stays valid where the estimated variances are wrong, since the residuals carry the truth.
    """
    x, y, preconditioner = samples
    count, parameters = len(y), family.dimension(x.shape[1])
    roots = jnp.sqrt(noise.weights / count)
    jacobian = linearize(lambda it: roots * it(x), model, preconditioner)
    # The fit has absorbed some of the noise, and all of it at a sample that decides a parameter
    # alone. The estimated variance speaks for such samples.
    squares = 0.75 * scaled_residuals(model, x, y) ** 2 + 0.25 * noise.variances
    sizes = roots * jnp.sqrt(squares * count / max(count - parameters, 1)) / noise.stiffness
    length = nonzero(jnp.linalg.norm(sizes))

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        target = jax.random.rademacher(key, (count,), y.dtype) * sizes / length
        fit = solve_linear(jacobian, target, tolerance=1e-3, max_steps=300)
        return fit.solution, jnp.sum((target - fit.remainder) ** 2)

    draws, absorbed = jax.lax.map(draw, jax.random.split(key, _DRAWS), batch_size=_DRAWS_AT_ONCE)
    at_rest = jnp.maximum(0.7 * parameters / count - absorbed.mean(), 0)
    scale = length * nonzero(rms(y))
    return Uncertainty(scale * draws, scale * jnp.sqrt(at_rest))


def draw_effects(model: Model, uncertainty: Uncertainty, x: jax.Array) -> jax.Array:
    """How each draw moves the predictions, (draws, ...)."""
    vector, rebuild = flatten_floats(model)
    _, effect = jax.linearize(lambda values: rebuild(values)(x), vector)
    return jax.lax.map(effect, uncertainty.draws, batch_size=_DRAWS_AT_ONCE)


def label_responses(family: Family, model: Model, x: jax.Array, errors: jax.Array) -> jax.Array:
    """How the flattened parameters would move, for each row of label errors (draws, n)."""
    jacobian = model_jacobian(model, x, Hooks(family).preconditioner(x))

    def response(error: jax.Array) -> jax.Array:
        size = nonzero(rms(error))
        target = error / size / len(x) ** 0.5
        return size * solve_linear(jacobian, target, tolerance=1e-2, max_steps=100).solution

    return jax.lax.map(response, errors, batch_size=_DRAWS_AT_ONCE)


@compiled()
def standard_error(model: Model, uncertainty: Uncertainty, x: jax.Array) -> jax.Array:
    return jnp.hypot(rms(draw_effects(model, uncertainty, x), axis=0), uncertainty.floor)


register(Uncertainty, "rr.Uncertainty")
