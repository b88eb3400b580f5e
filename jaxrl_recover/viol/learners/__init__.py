"""What ViOL needs of an online learner, and what it asks of any one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import PyTree, as_pytree, compiled, replace
from jaxrl_recover.inputs import as_numbers, check_finite
from jaxrl_recover.mdp.traced import traced
from jaxrl_recover.numerics.arrays import all_finite, take
from jaxrl_recover.viol.feedback import Feedback, Model, reward_of

Theta: TypeAlias = PyTree
"""The parameters of one model."""
Belief: TypeAlias = PyTree
"""A learner's state."""
Eta = Callable[..., PyTree]
"""(theta, action) -> reward for a bandit, and (theta, state, action) -> next state for RL"""


class Learner(Protocol):
    """An online learner over a class of models. Its state is a pytree of fixed shapes.

    A bandit's learner may add `maximize(state, actions) -> action`, the exact maximiser of its
    mean reward over a `Ball` or a `Box`. A learner that is a pytree is compiled only once.

    Examples:
        >>> learner = rr.viol.SparseLinear(dim=20, sparsity=3)
        >>> all(hasattr(learner, name) for name in ("eta", "init", "update", "mixture"))
        True

    References:
        Dong, Yang and Ma (2021).
    """

    @property
    def eta(self) -> Eta:
        """Return the model: (theta, action) -> reward, or (theta, state, action) -> state."""

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> Belief:
        """Return the first state. `example` has random inputs, and outputs that mean nothing."""

    def update(self, key: jax.Array, state: Belief, feedback: Feedback) -> Belief:
        """Return the state after suffering `feedback.loss(model)`."""

    def mixture(self, state: Belief) -> tuple[Float[Array, " models"], Theta]:
        """Return weights that sum to 1, and their thetas stacked on axis 0."""


class _Methods(NamedTuple):
    """A learner that is no pytree, in a form that compiled code can take."""

    eta: Eta
    init: Callable[..., Belief]
    update: Callable[..., Belief]
    mixture: Callable[..., tuple[jax.Array, Theta]]
    maximize: Callable[..., jax.Array] | None


def _caller(name: str) -> Callable[..., PyTree]:
    return lambda learner, *arguments: getattr(learner, name)(*arguments)


_CALLS = {name: _caller(name) for name in _Methods._fields}


def as_learner(learner: object) -> Learner:
    """Check a user's learner, and return it as a pytree."""
    missing = [name for name in _Methods._fields[:4] if not callable(getattr(learner, name, None))]
    if missing or isinstance(learner, type):
        raise TypeError(
            "learner must be an object with eta, init, update and mixture, such as "
            f"rr.viol.ExponentialWeights(eta, thetas); got {learner!r:.200}"
        )
    if jax.tree_util.all_leaves([learner]):
        methods = (getattr(learner, name, None) for name in _Methods._fields)
        learner = _Methods._make(method and as_pytree(method) for method in methods)
    return cast(Learner, learner)


def snapshot_learner(learner: Any, example: Feedback, rounds: int, *inputs: PyTree) -> Learner:
    """Return the learner with its `eta` traced as it is now.

    `example` and `inputs` are shape structs of a round and of a model's inputs.
    """
    built_in = type(learner).__module__.startswith(f"{__name__}.")
    if built_in and "eta" not in vars(learner):  # It holds no code of the user's.
        return learner
    key = jax.eval_shape(jax.random.key, 0)
    if built_in and isinstance(getattr(learner, "theta", None), Partial):
        learner = replace(learner, theta=traced("theta", learner.theta, key))
    if not built_in and not isinstance(learner, _Methods):
        # Its methods call its own eta. Beside the traced one, they compile again when that changes.
        learner = _Methods._make(
            getattr(learner, name, None) and Partial(call, learner) for name, call in _CALLS.items()
        )
    theta = jax.eval_shape(
        lambda key, feedback: _first_theta(learner, key, feedback, rounds), key, example
    )
    eta = traced("eta", learner.eta, theta, *inputs)
    return replace(learner, eta=eta) if built_in else learner._replace(eta=eta)


@compiled("rounds")  # Only so that its shapes are remembered.
def _first_theta(learner: Learner, key: jax.Array, example: Feedback, rounds: int) -> Theta:
    return most_likely(learner, learner.init(key, example, rounds))[1]


def most_likely(learner: Learner, state: Belief) -> tuple[Float[Array, " models"], Theta]:
    """Return the mixture's weights, and the theta that has the most."""
    weights, thetas = learner.mixture(state)
    return weights, take(thetas, jnp.argmax(weights))


def diverged(learner: Learner, state: Belief) -> Bool[Array, ""]:
    """Return whether any weight or parameter of the mixture is NaN or infinite."""
    return ~all_finite(learner.mixture(state))


def mean_gain(learner: Learner, state: Belief, origin: Float[Array, " d"]) -> Model:
    """Return a -> E[eta(theta, a) - eta(theta, origin)] under the learner's mixture.

    Subtracting first keeps a long sum's round-off out of small differences.
    """
    weights, thetas = learner.mixture(state)

    def values(action: jax.Array) -> jax.Array:
        return jax.vmap(lambda theta: reward_of(Partial(learner.eta, theta), action))(thetas)

    # A model may be undefined at the origin, and an ascent should still get away from it.
    offsets = jnp.nan_to_num(values(origin), nan=0, posinf=0, neginf=0)
    return lambda action: jnp.sum(weights * (values(action) - offsets)).astype(action.dtype)


def point_mass(theta: Theta) -> tuple[Float[Array, "1"], Theta]:
    """Return the mixture that holds `theta` alone."""
    stacked = jax.tree.map(lambda leaf: leaf[None], theta)
    return jnp.ones(1, jax.tree.leaves(theta)[0].dtype), stacked


def as_parameters(name: str, tree: object) -> PyTree:
    """Return a pytree of finite JAX arrays. A list of numbers, nested or not, is one array."""

    def is_array(node: object) -> bool:
        if not isinstance(node, list) or not node:
            return False
        shapes = {jnp.shape(leaf) for leaf in jax.tree.leaves(node)}
        flat = all(is_array(item) or jax.tree_util.all_leaves([item]) for item in node)
        return flat and shapes == {()}

    def convert(leaf: object) -> jax.Array:
        array = as_numbers(name, leaf)
        check_finite(name, array)
        return jnp.asarray(array)

    parameters = jax.tree.map(convert, tree, is_leaf=is_array)
    if not jax.tree.leaves(parameters):
        raise ValueError(f"{name} must hold at least one array, got {tree!r}")
    return parameters
