"""Local refinement of any model on its samples, and the Jacobian that it rests on."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrl_recover._jax import as_pytree, compiled
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero, rms
from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.linearization import Linearization, Preconditioner, linearize
from jaxrl_recover.numerics.whitening import Moments, Whitening, column_moments
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.weights import Multiplicities


class Samples(NamedTuple):
    """Inputs and labels, with the family's preconditioner for them, which is built once."""

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    preconditioner: Preconditioner | None
    weights: Multiplicities | None = None

    def column_moments(self) -> Moments:
        """Return each input's mean and deviation, from the preconditioner if it has found them."""
        whitening = getattr(self.preconditioner, "whitening", None)
        known = whitening.moments if isinstance(whitening, Whitening) else None
        return known or column_moments(self.x)

    @property
    def copies(self) -> jax.Array | int:
        """The mean number of rows that share a label, and so its noise."""
        return 1 if self.weights is None else self.weights.copies


def prepare(family: Family, x: Float[Array, "n d"], y: Float[Array, " n"]) -> Samples:
    """Return the samples with the family's preconditioner."""
    preconditioner = Hooks(family).preconditioner(x)
    return Samples(x, y, None if preconditioner is None else as_pytree(preconditioner))


def relative_residual(
    x: Float[Array, "n d"], y: Float[Array, " n *outputs"], model: Model
) -> Float[Array, " n *outputs"]:
    """Return the errors on the labels, scaled so that their norm is the relative RMS error."""
    return (model(x) - y) / nonzero(rms(y)) / y.size**0.5


def round_off(dtype: DTypeLike) -> float:
    """Return the relative residual that further steps cannot be expected to lower."""
    return 4 * float(jnp.finfo(dtype).eps)


@compiled(level=1)
def attainable(
    tolerance: jax.Array | float, x: Float[Array, "n d"], moments: Moments | None = None
) -> Float[Array, ""]:
    """Return the tolerance, or if that is larger, the round-off of inputs far from zero."""
    mean, spread = moments or column_moments(x)
    distances = jnp.where(spread > 0, mean / nonzero(spread), 0)
    return jnp.maximum(tolerance, round_off(x.dtype) * rms(distances))


def has_raw_offsets(family: Family) -> bool:
    """Return whether a family's models may lose digits by cancelling the inputs' mean."""
    return Hooks(family).homogeneity is None and not Hooks(family).linear


def model_jacobian(
    model: Model, x: Float[Array, "n d"], preconditioner: Preconditioner | None
) -> Linearization:
    """Linearise the model's predictions on `x` over sqrt(n), so that norms are RMS values."""
    return linearize(lambda params: params(x) / len(x) ** 0.5, model, preconditioner)


@compiled(level=1)
def refine(
    model: Model,
    samples: Samples,
    weights: Float[Array, " n"] | None = None,
    *,
    stall: float = 1e-6,
    max_steps: int = 100,
) -> Solution:
    """Return the nearest least-squares fit. Its `norm` is the weighted relative residual."""
    x, y, preconditioner, _ = samples
    if preconditioner is not None:
        preconditioner = Partial(_rescaled, preconditioner, nonzero(rms(y)))
    return least_squares(
        Partial(_weighted_residual, x, y, 1.0 if weights is None else jnp.sqrt(weights)),
        model,
        preconditioner=preconditioner,
        target=round_off(y.dtype),
        stall=stall,
        max_steps=max_steps,
    )


def refined(solution: Solution, before: History | None = None) -> Estimate:
    """Return a solver's model, with its steps as the refinement that follows `before`."""
    before = History.blank(solution.norm.dtype) if before is None else before
    return Estimate(
        solution.params, solution.converged, before.with_stage("refinement", solution.curve)
    )


def _weighted_residual(x: jax.Array, y: jax.Array, roots: jax.Array, model: Model) -> jax.Array:
    return roots * relative_residual(x, y, model)


def _rescaled(
    preconditioner: Preconditioner, scale: jax.Array, model: Model
) -> Callable[[Model], Model]:
    """Return the preconditioner of a residual that has been divided by `scale`."""

    def stretch(tree: Model) -> Model:
        vector, rebuild = flatten_floats(tree)
        return rebuild(scale * vector)

    apply = preconditioner(model)
    return lambda gradient: stretch(apply(stretch(gradient)))
