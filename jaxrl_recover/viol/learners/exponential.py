"""Exponential weights over a finite class."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import pytree
from jaxrl_recover.inputs import check_finite, check_positive
from jaxrl_recover.viol.feedback import Feedback
from jaxrl_recover.viol.learners.protocol import Theta
from jaxrl_recover.viol.settings import as_class, as_function


class _Weights(NamedTuple):
    weights: jax.Array
    losses: jax.Array  # Each model's total, above the lowest.
    signatures: jax.Array  # Each model's terms on random inputs, (m, terms).
    floor: jax.Array  # Of the spread, or round-off would choose among models that fit alike.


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
        check_finite("rate", self.rate)
        vars(self).update(eta=as_function("eta", self.eta), thetas=as_class(self.thetas))

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _Weights:
        signatures = jnp.nan_to_num(self._residuals(example))
        # Medians and a cap, so that one wild model cannot set the scale for good.
        precision = jnp.finfo(signatures.dtype)
        cap = float(precision.max) ** 0.45
        signatures = jnp.clip(signatures - jnp.median(signatures, axis=0), -cap, cap)
        floor = precision.eps * jnp.median(jnp.sum(signatures**2, axis=1))
        losses = jnp.zeros(len(signatures), signatures.dtype)
        return _Weights(losses + 1 / len(losses), losses, signatures, floor)

    def update(self, key: jax.Array, state: _Weights, feedback: Feedback) -> _Weights:
        losses = state.losses + jnp.sum(self._residuals(feedback) ** 2, axis=1)
        losses = jnp.where(jnp.isnan(losses), jnp.inf, losses)
        losses -= losses.min()
        deviations = state.signatures - state.weights @ state.signatures
        spread = state.weights @ jnp.sum(deviations**2, axis=1) + state.floor
        logits = jnp.where(losses == 0, 0, -self.rate * (losses / spread))
        return state._replace(weights=jax.nn.softmax(logits).astype(losses.dtype), losses=losses)

    def mixture(self, state: _Weights) -> tuple[jax.Array, Theta]:
        # A model that gives NaN would spoil the mean even at weight 0, so the leader stands in.
        rows = jnp.arange(len(state.weights))
        rows = jnp.where(state.weights == 0, jnp.argmax(state.weights), rows)
        return state.weights, jax.tree.map(lambda leaf: leaf[rows], self.thetas)

    def _residuals(self, feedback: Feedback) -> jax.Array:
        return jax.vmap(lambda theta: feedback.residuals(Partial(self.eta, theta)))(self.thetas)
