"""What ViOL needs of an online learner."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import as_pytree
from jaxrl_recover.numerics.arrays import all_finite, take
from jaxrl_recover.viol.feedback import Feedback

Theta = Any
"""The parameters of one model: any pytree of arrays."""


class Learner(Protocol):
    """An online learner over a class of models. Its state is a pytree of fixed shapes.

    A bandit's learner may add `maximize(state, actions) -> action`, the exact maximiser of its
    mean reward over a `Ball` or a `Box`. A learner that is a pytree is compiled only once.
    """

    @property
    def eta(self) -> Callable[..., Any]:
        """(theta, action) -> reward for a bandit, and (theta, state, action) -> state for RL."""

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> Any:
        """The first state. `example` has random inputs, and outputs that mean nothing."""

    def update(self, key: jax.Array, state: Any, feedback: Feedback) -> Any:
        """The state after suffering `feedback.loss(model)`."""

    def mixture(self, state: Any) -> tuple[jax.Array, Theta]:
        """Weights (m,) that sum to 1, and their m thetas, stacked on axis 0."""


class _Methods(NamedTuple):
    """A learner that is no pytree, in a form that compiled code can take."""

    eta: Any
    init: Any
    update: Any
    mixture: Any
    maximize: Any = None


def as_learner(learner: Any) -> Learner:
    missing = [name for name in _Methods._fields[:4] if not callable(getattr(learner, name, None))]
    if missing or isinstance(learner, type):
        raise TypeError(
            "learner must be an object with eta, init, update and mixture, such as "
            f"rr.viol.ExponentialWeights(eta, thetas); got {learner!r:.200}"
        )
    if not jax.tree_util.all_leaves([learner]):
        return learner
    methods = (getattr(learner, name, None) for name in _Methods._fields)
    return _Methods(*(method and as_pytree(method) for method in methods))


def leader(learner: Learner, state: Any) -> tuple[jax.Array, Theta]:
    """The mixture's weights, and the theta that has the most."""
    weights, thetas = learner.mixture(state)
    return weights, take(thetas, jnp.argmax(weights))


def diverged(learner: Learner, state: Any) -> jax.Array:
    return ~all_finite(learner.mixture(state))


def certain(theta: Theta) -> tuple[jax.Array, Theta]:
    """The mixture that holds `theta` alone."""
    stacked = jax.tree.map(lambda leaf: leaf[None], theta)
    return jnp.ones(1, jax.tree.leaves(theta)[0].dtype), stacked
