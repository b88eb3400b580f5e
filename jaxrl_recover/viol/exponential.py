"""Exponential weights over a finite class."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.inputs import check_positive
from jaxrl_recover.numerics.arrays import same_shapes
from jaxrl_recover.tracing import pytree
from jaxrl_recover.viol.feedback import Feedback
from jaxrl_recover.viol.learner import Theta, as_function, as_parameters


class _Weights(NamedTuple):
    weights: jax.Array
    losses: jax.Array  # Each model's total, above the lowest.
    signatures: jax.Array  # Each model's terms on random inputs, (m, terms).


@pytree
class ExponentialWeights:
    """Weights in proportion to exp(-rate * total loss / spread), whose regret is log |Theta|.

    The spread is the variance of the models' predictions on random inputs, under the current
    weights. So the reward's scale and offset do not matter.

    Attributes:
        eta: (theta, action) -> scalar, or for RL, (theta, state, action) -> next state.
        thetas: The class: an array or a pytree of arrays, stacked on axis 0.
        rate: Lower is more patient with a class that is only nearly right.
    """

    eta: Callable[..., Any]
    thetas: Theta
    rate: Any = 10.0

    def __post_init__(self) -> None:
        check_positive("rate", self.rate)
        vars(self).update(eta=as_function("eta", self.eta), thetas=as_class(self.thetas))

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _Weights:
        signatures = self._residuals(example)
        signatures = jnp.where(jnp.isfinite(signatures), signatures, 0)
        losses = jnp.zeros(len(signatures), signatures.dtype)
        return _Weights(losses + 1 / len(losses), losses, signatures)

    def update(self, key: jax.Array, state: _Weights, feedback: Feedback) -> _Weights:
        losses = state.losses + jnp.sum(self._residuals(feedback) ** 2, axis=1)
        losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
        losses -= losses.min()
        deviations = state.signatures - state.weights @ state.signatures
        spread = state.weights @ jnp.sum(deviations**2, axis=1)
        # Without a floor, round-off would choose among models that the data cannot separate.
        spread += jnp.finfo(losses.dtype).eps * state.signatures.var(axis=0).sum()
        logits = jnp.where(losses == 0, 0, -self.rate * (losses / spread))
        return _Weights(jax.nn.softmax(logits).astype(losses.dtype), losses, state.signatures)

    def mixture(self, state: _Weights) -> tuple[jax.Array, Theta]:
        # A model that gave a NaN would spoil the mean even at weight 0, so the leader stands in.
        spoiled = jnp.isinf(state.losses)
        rows = jnp.where(spoiled, jnp.argmax(state.weights), jnp.arange(len(spoiled)))
        return state.weights, jax.tree.map(lambda leaf: leaf[rows], self.thetas)

    def _residuals(self, feedback: Feedback) -> jax.Array:
        return jax.vmap(lambda theta: feedback.residuals(Partial(self.eta, theta)))(self.thetas)


def as_class(thetas: Any) -> Theta:
    """Arrays with one length on axis 0. A list holds one model an entry."""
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
