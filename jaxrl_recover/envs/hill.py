"""An RL problem for ViOL: push a cart over a hill, along a hidden direction of the actions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover._jax import compiled, pytree
from jaxrl_recover.actions import Ball, Unbounded
from jaxrl_recover.envs.bandits import directions
from jaxrl_recover.envs.problem import joined, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_key
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.viol.learners import Learner
from jaxrl_recover.viol.learners.exponential import ExponentialWeights
from jaxrl_recover.viol.policy import GaussianPolicy, open_loop
from jaxrl_recover.viol.rl import KnownReward

_GOAL, _NOISE, _EPISODES = 2.0, 0.1, 4096


@pytree
class DynamicsProblem:
    """An RL problem with its answer. Give `rr.viol.rl` the first four fields.

    Attributes:
        simulator: The real problem.
        learner: Its class holds the dynamics, and it does not know which member they are.
        policy: The class of policies, at its first member.
        reward: (h, state, action, next_state) -> scalar.
        true_learner: The class that holds only the true dynamics, to plan with for comparison.
        value: psi -> the expected real return of that member of `policy`, to about 0.002.

    Examples:
        >>> problem = rr.envs.hill_mdp(key, dim=4, models=10)
        >>> problem.policy.psi.shape, problem.simulator.horizon
        ((5, 4), 5)
    """

    simulator: Simulator
    learner: Learner
    policy: GaussianPolicy
    reward: KnownReward
    true_learner: Learner
    value: Callable[[jax.Array], jax.Array]


def hill_mdp(
    key: jax.Array, dim: int = 50, models: int = 1000, horizon: int = 5, *, dtype: FloatType = None
) -> DynamicsProblem:
    """Return a cart (p, v) at 0, with v' = .8 v + tanh(theta.a) - .3 sin p and p' = p + .5 v'.

    The reward is -(p' - 2)^2, and theta is one of `models` random unit vectors. Policies are
    a_h = psi_h + .1 N(0, I), with each psi_h in the unit ball.

    Examples:
        >>> problem = rr.envs.hill_mdp(key, dim=4, models=10)
        >>> bool(problem.value(problem.policy.psi) < -15)  # The first policy stays near 0.
        True
    """
    class_key, truth_key, value_key = jax.random.split(as_key(key), 3)
    dim, models = as_count("dim", dim), as_count("models", models)
    thetas = directions(class_key, models, dim, dtype)
    theta = jax.random.choice(truth_key, thetas)
    simulator = Simulator(
        horizon=horizon,
        dim=2 + dim,
        actions=Unbounded(dim),
        features=Partial(joined),
        step=Partial(_step, theta),
        reset=start_at(jnp.zeros(2, thetas.dtype)),
    )
    draws = jax.random.normal(value_key, (simulator.horizon, _EPISODES // 2), thetas.dtype)
    return DynamicsProblem(
        simulator,
        ExponentialWeights(Partial(_next_state), thetas),
        open_loop(horizon, Ball(dim), noise=_NOISE, dtype=thetas.dtype),
        Partial(_reward),
        ExponentialWeights(Partial(_next_state), theta[None]),
        Partial(_value, theta, jnp.hstack([draws, -draws])),
    )


def _push(state: Real[Array, "2 ..."], force: Float[Array, "*batch"]) -> Float[Array, "2 ..."]:
    position, velocity = state
    velocity = 0.8 * velocity + jnp.tanh(force) - 0.3 * jnp.sin(position)
    return jnp.stack([position + 0.5 * velocity, velocity])


def _next_state(
    theta: Real[Array, " d"], state: Real[Array, "2"], action: Real[Array, " d"]
) -> Float[Array, "2"]:
    return _push(state, jnp.dot(theta, action, precision="highest"))


def _reward(h: object, state: jax.Array, action: object, following: jax.Array) -> jax.Array:
    return -((following[0] - _GOAL) ** 2)


def _step(
    theta: jax.Array, key: jax.Array, h: jax.Array, state: jax.Array, action: jax.Array
) -> tuple[jax.Array, jax.Array]:
    following = _next_state(theta, state, action)
    return _reward(h, state, action, following), following


@compiled()
def _value(
    theta: Float[Array, " d"], draws: Float[Array, "H episodes"], psi: Real[Array, "H d"]
) -> Float[Array, ""]:
    """Return the mean return of the policy `psi`. Only the noise along theta is drawn."""

    def step(states: jax.Array, forces: jax.Array) -> tuple[jax.Array, jax.Array]:
        following = _push(states, forces)
        return following, _reward(None, states, None, following).mean()

    forces = (psi @ theta)[:, None] + _NOISE * draws
    return jax.lax.scan(step, jnp.zeros_like(forces, shape=(2, _EPISODES)), forces)[1].sum()
