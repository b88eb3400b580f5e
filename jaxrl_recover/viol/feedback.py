"""What a learner is shown after a round or an episode, and a memory of it."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree, pytree
from jaxrl_recover.mdp.simulator import State, conform
from jaxrl_recover.numerics.arrays import flatten_floats

Model = Callable[..., PyTree]
"""action -> reward for a bandit, and (state, action) -> next state for RL"""


class Feedback(abc.ABC):
    """One round's loss, as a function of the model.

    Examples:
        >>> class Offset(rr.viol.Feedback):
        ...     def residuals(self, model):
        ...         return jnp.array([model(0.0) - 3])
        >>> float(Offset().loss(lambda action: action + 1))
        4.0
    """

    @abc.abstractmethod
    def residuals(self, model: Model) -> Float[Array, " terms"]:
        """Return a vector whose squares are the terms of the loss."""

    def loss(self, model: Model) -> Float[Array, ""]:
        """Return the sum of the model's squared residuals."""
        return jnp.sum(self.residuals(model) ** 2)


@pytree
class Probes(Feedback):
    """A bandit's round. With a = a_{t-1}, the points are a, a_t and a + step u.

    With curvature, a + step v and a + step (u + v) follow.

    Attributes:
        points: The three or five actions.
        rewards: Their real rewards.
        step: The probes' multiple of a standard Gaussian, which the paper calls alpha.
        limits: The size at which each term's residual is clipped, or None.
    """

    points: Float[Array, "points d"]
    rewards: Float[Array, " points"]
    step: Float[Array, ""]
    limits: Float[Array, " points"] | None = None

    def terms(self, values: Float[Array, "points ..."]) -> Float[Array, "points ..."]:
        """Turn values at the points into two values, the slopes and the curvature."""
        rises = values[2:] - values[0]
        terms = [values[:2], rises[:2] / self.step]
        if len(rises) > 1:
            terms.append((rises[2:] - rises[1] - rises[0]) / self.step**2)
        return jnp.concatenate(terms)

    def residuals(self, model: Model) -> Float[Array, " points"]:
        # The model takes the same finite differences, so that the true one has no loss at all.
        predicted = jax.vmap(Partial(reward_of, model))(self.points)
        errors = self.terms(predicted - self.rewards)
        return errors if self.limits is None else jnp.clip(errors, -self.limits, self.limits)


@pytree
class Episode(Feedback):
    """An episode, with one row a level. `live` is False after a terminal state."""

    states: State
    actions: Float[Array, "H m"]
    next_states: State
    live: Bool[Array, " H"]

    def residuals(self, model: Model) -> Float[Array, " terms"]:
        def error(state: State, action: jax.Array, next_state: State) -> jax.Array:
            return flatten_floats(predict(model, state, action))[0] - flatten_floats(next_state)[0]

        errors = jax.vmap(error)(self.states, self.actions, self.next_states)
        return jnp.where(self.live[:, None], errors, 0).ravel()


def reward_of(model: Model, action: Float[Array, " d"]) -> Float[Array, ""]:
    """Return `model(action)`, or raise an error that says what `eta` must be."""
    try:
        value = model(action)
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(
            "eta(theta, action) must be written in JAX, for one theta and one action of shape "
            f"{action.shape}. It raised {type(error).__name__}: {error}"
        ) from error
    return conform("the result of eta(theta, action)", value, action[0])


def predict(model: Model, state: State, action: Float[Array, " m"]) -> State:
    """Return the model's next state, checked to have the form of `state`."""
    return conform("the result of eta(theta, state, action)", model(state, action), state)


class ReplayBuffer(NamedTuple):
    """The latest rounds, stacked on axis 0, and how many have been added in all."""

    stack: PyTree
    added: Int[Array, ""]

    @classmethod
    def empty(cls, example: PyTree, capacity: int) -> "ReplayBuffer":
        stack = jax.tree.map(lambda leaf: jnp.repeat(leaf[None], capacity, axis=0), example)
        return cls(stack, jnp.int32(0))

    @property
    def filled(self) -> Bool[Array, " slots"]:
        return jnp.arange(len(jax.tree.leaves(self.stack)[0]), dtype=jnp.int32) < self.added

    def add(self, entry: PyTree) -> "ReplayBuffer":
        """Return the buffer with `entry` in place of its oldest round."""

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            # Spare slots repeat the first entry: a NaN there would survive a weight of 0.
            return jnp.where(self.added == 0, new, old.at[self.added % len(old)].set(new))

        return ReplayBuffer(jax.tree.map(put, self.stack, entry), self.added + 1)

    def residuals(self, model: Model) -> Float[Array, "slots terms"]:
        """Return each remembered round's residuals, and zeros for slots that are spare."""
        rows = jax.vmap(lambda feedback: feedback.residuals(model))(self.stack)
        return jnp.where(self.filled[:, None], rows, 0)


def as_probes(feedback: Feedback, learner: object, dim: int) -> Probes:
    """Return `feedback`, checked to be a bandit's round on actions of length `dim`."""
    name = type(learner).__name__
    if not isinstance(feedback, Probes):
        raise TypeError(f"{name} models a bandit's reward, and cannot learn dynamics")
    if (found := feedback.points.shape[1]) != dim:
        raise ValueError(f"{name} has dim {dim}, but actions have dim {found}")
    return feedback
