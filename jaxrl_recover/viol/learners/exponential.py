"""Exponential weights over a finite class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrl_recover._jax import pytree
from jaxrl_recover.inputs import Scalar, as_function, check_positive
from jaxrl_recover.numerics.arrays import same_shapes, take
from jaxrl_recover.viol.feedback import Feedback
from jaxrl_recover.viol.learners import Eta, Theta, as_parameters


class _Posterior(NamedTuple):
    weights: Float[Array, " models"]
    losses: Float[Array, " models"]  # Each model's total, above the lowest.
    predictions: Float[Array, "models terms"]  # Each model's terms on random inputs.
    floor: Float[Array, ""]  # Of the spread, or round-off would choose among equal fits.


@pytree
class ExponentialWeights:
    """Weights in proportion to exp(-rate * total loss / spread), whose regret is log |Theta|.

    The spread is the variance of the models' predictions on random inputs, under the current
    weights. So the reward's scale and offset do not matter.

    Attributes:
        eta: (theta, action) -> scalar, or for RL, (theta, state, action) -> next state.
        thetas: The class: an array or a pytree of arrays, stacked on axis 0.
        rate: Lower is more patient with a class that is only nearly right.

    Examples:
        >>> learner = rr.viol.ExponentialWeights(jnp.dot, jnp.eye(4))
        >>> run = rr.viol.bandit(key, lambda a: a[2], learner, rr.Ball(4), rounds=10)
        >>> int(run.weights.argmax())
        2

    References:
        Dong, Yang and Ma (2021).
    """

    eta: Eta
    thetas: Theta
    rate: Scalar = 10.0

    def __post_init__(self) -> None:
        check_positive("rate", self.rate, finite=True)
        vars(self).update(eta=as_function("eta", self.eta), thetas=as_class(self.thetas))

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _Posterior:
        predictions = jnp.nan_to_num(self._residuals(example))
        # Medians and a cap, so that one wild model cannot set the scale for good.
        precision = jnp.finfo(predictions.dtype)
        cap = float(precision.max) ** 0.45
        predictions = jnp.clip(predictions - jnp.median(predictions, axis=0), -cap, cap)
        floor = precision.eps * jnp.median(jnp.sum(predictions**2, axis=1))
        losses = jnp.zeros(len(predictions), predictions.dtype)
        return _Posterior(losses + 1 / len(losses), losses, predictions, floor)

    def update(self, key: jax.Array, state: _Posterior, feedback: Feedback) -> _Posterior:
        losses = state.losses + jnp.sum(self._residuals(feedback) ** 2, axis=1)
        losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
        losses -= losses.min()
        deviations = state.predictions - state.weights @ state.predictions
        spread = state.weights @ jnp.sum(deviations**2, axis=1) + state.floor
        logits = jnp.where(losses == 0, 0, -self.rate * (losses / spread))
        return state._replace(weights=jax.nn.softmax(logits).astype(losses.dtype), losses=losses)

    def mixture(self, state: _Posterior) -> tuple[Float[Array, " models"], Theta]:
        # A model that gives NaN would spoil the mean even at weight 0, so the likeliest stands in.
        rows = jnp.arange(len(state.weights))
        rows = jnp.where(state.weights == 0, jnp.argmax(state.weights), rows)
        return state.weights, take(self.thetas, rows)

    def _residuals(self, feedback: Feedback) -> Float[Array, "models terms"]:
        return jax.vmap(lambda theta: feedback.residuals(Partial(self.eta, theta)))(self.thetas)


def as_class(thetas: object) -> Theta:
    """Return the models as arrays stacked on axis 0. A list holds one model an entry."""
    if isinstance(thetas, list) and thetas:
        models = [as_parameters("thetas", theta) for theta in thetas]
        if not all(same_shapes(model, models[0]) for model in models):
            raise ValueError("the entries of thetas must all have the same shapes")
        thetas = jax.tree.map(lambda *leaves: jnp.array(leaves), *models)
    thetas = as_parameters("thetas", thetas)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(thetas)}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        shapes = jax.tree.map(jnp.shape, thetas)
        raise ValueError(f"thetas must stack one or more models on axis 0, got shapes {shapes}")
    return thetas
