"""Any differentiable model, such as neural dynamics, trained by optax on the latest rounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.inputs import as_count, as_dtype, as_function
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.adam import adam
from jaxrl_recover.numerics.arrays import is_float
from jaxrl_recover.viol.feedback import Feedback, ReplayBuffer
from jaxrl_recover.viol.learners import Eta, Theta, as_parameters
from jaxrl_recover.viol.region import as_region

_ADAM = adam(0.01)


class _EnsembleState(NamedTuple):
    thetas: Theta  # One for each member.
    optimizer: optax.OptState
    replay: ReplayBuffer


@pytree
class OnlineGradient:
    """After each round, `steps` steps on the mean loss of the last `memory` rounds.

    With `steps=1, memory=1` and `optax.sgd`, this is online gradient descent. It is Euclidean,
    so the rounds that it needs grow with the number of parameters.

    Attributes:
        eta: (theta, action) -> scalar, or for RL, (theta, state, action) -> next state.
        theta: The first parameters, or a function that draws them from a key.
        optimizer: Any optax optimiser, those with a line search included.
        steps: Optimiser steps a round.
        memory: How many rounds are replayed.
        members: How many models to train from separate draws. They have equal weights.

    Examples:
        >>> import optax
        >>> learner = rr.viol.OnlineGradient(jnp.dot, jnp.zeros(4), optax.sgd(0.05))
        >>> run = rr.viol.bandit(key, lambda a: a[2], learner, rr.Ball(4), rounds=20)
        >>> round(float(run.reward), 1)
        1.0
    """

    eta: Eta
    theta: Theta
    optimizer: optax.GradientTransformation = static()
    steps: int = static(default=50)
    memory: int = static(default=128)
    members: int = static(default=1)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update({n: as_count(n, fields[n]) for n in ("steps", "memory", "members")})
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an optax optimiser, such as optax.adam(0.01); "
                f"got {self.optimizer!r:.200}"
            )
        if self.members > 1 and not _is_draw(self.theta):
            raise ValueError("with members > 1, theta must be a function of a key, so they differ")
        convert = as_function if _is_draw(self.theta) else as_parameters
        fields.update(eta=as_function("eta", self.eta), theta=convert("theta", self.theta))

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _EnsembleState:
        dtype = jnp.result_type(*filter(is_float, jax.tree.leaves(example)))

        def draw(key: jax.Array) -> Theta:
            theta = as_parameters("theta", self.theta(key)) if _is_draw(self.theta) else self.theta
            return optax.tree.cast(theta, dtype)

        thetas = jax.vmap(draw)(jax.random.split(key, self.members))
        replay = ReplayBuffer.empty(example, min(rounds, self.memory))
        return _EnsembleState(thetas, jax.vmap(self.optimizer.init)(thetas), replay)

    def update(self, key: jax.Array, state: _EnsembleState, feedback: Feedback) -> _EnsembleState:
        replay = state.replay.add(feedback)
        optimizer = optax.with_extra_args_support(self.optimizer)

        def loss(theta: Theta) -> jax.Array:
            squares = replay.residuals(Partial(self.eta, theta)) ** 2
            return squares.sum() / replay.filled.sum(dtype=squares.dtype)

        def step(_: int, carried: tuple[Theta, optax.OptState]) -> tuple[Theta, optax.OptState]:
            theta, inner = carried
            value, grad = jax.value_and_grad(loss)(theta)
            extras = {"value": value, "grad": grad, "value_fn": loss}
            updates, inner = optimizer.update(grad, inner, theta, **extras)
            return optax.tree.cast_like((optax.apply_updates(theta, updates), inner), carried)

        def train(theta: Theta, inner: optax.OptState) -> tuple[Theta, optax.OptState]:
            return jax.lax.fori_loop(0, self.steps, step, (theta, inner))

        thetas, inner = jax.vmap(train)(state.thetas, state.optimizer)
        return _EnsembleState(thetas, inner, replay)

    def mixture(self, state: _EnsembleState) -> tuple[Float[Array, " members"], Theta]:
        dtype = jax.tree.leaves(state.thetas)[0].dtype
        return jnp.full(self.members, 1 / self.members, dtype), state.thetas


def _is_draw(theta: object) -> bool:
    """Return whether `theta` is a function that draws parameters from a key.

    A callable pytree other than a `Partial` is a model, whose leaves are parameters.
    """
    return callable(theta) and (isinstance(theta, Partial) or jax.tree_util.all_leaves([theta]))


def neural_dynamics(
    sim: Simulator,
    *,
    width: int = 32,
    members: int = 4,
    optimizer: optax.GradientTransformation = _ADAM,
    steps: int = 200,
    memory: int = 128,
) -> OnlineGradient:
    """Return an ensemble of models `s' = s + A x + V tanh(W x + b) + c`, with x = (s, a).

    Only the shapes of `sim` are used. States and actions should be of order 1.

    Examples:
        >>> problem = rr.envs.hill_mdp(key, dim=4, models=10)
        >>> rr.viol.neural_dynamics(problem.simulator, width=8, members=2).members
        2
    """
    signature = find_signature(sim, as_dtype(None))
    as_region("sim.actions", sim.actions)
    outputs = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
    # The shapes travel as a leaf, so that equal ones share a compilation.
    like = jnp.zeros((as_count("width", width), outputs + signature.action.size), bool)
    draw = Partial(_draw, like, jnp.zeros(outputs, bool))
    return OnlineGradient(Partial(_next_state), draw, optimizer, steps, memory, members)


def _draw(
    first: Bool[Array, "width inputs"], output: Bool[Array, " outputs"], key: jax.Array
) -> dict[str, jax.Array]:
    """Draw one model's parameters. Only the shapes of `first` and `output` are used."""
    (width, inputs), (w_key, b_key, v_key) = first.shape, jax.random.split(key, 3)
    return {
        "w": jax.random.normal(w_key, first.shape) / inputs**0.5,
        "b": jax.random.normal(b_key, (width,)) / 2,
        "v": jax.random.normal(v_key, (len(output), width)) / width,
        "a": jnp.zeros((len(output), inputs)),
        "c": jnp.zeros(len(output)),
    }


def _next_state(theta: dict[str, jax.Array], state: State, action: Float[Array, " m"]) -> State:
    flat, unravel = ravel_pytree(state)
    x = jnp.concatenate([flat, action])
    hidden = jnp.tanh(theta["w"] @ x + theta["b"])
    return unravel(flat + theta["a"] @ x + theta["v"] @ hidden + theta["c"])
