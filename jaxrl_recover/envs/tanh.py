"""A deterministic MDP built backwards from any networks. Its best action needs the state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import Problem, teacher
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.networks.model import Activation, Network
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.simulator import Simulator

_STARTS = 16


class _World(NamedTuple):
    networks: Network  # A stack of H: the optimal Q-functions.
    mixing: jax.Array  # F, (d, d)
    actions: jax.Array  # (m, d)


def tanh_mdp(
    key: jax.Array,
    dim: int = 8,
    width: int = 3,
    horizon: int = 5,
    *,
    num_actions: int = 8,
    activation: str | Activation = "relu",
    bias: bool = False,
    dtype: Any = None,
) -> Problem:
    """Finitely many Gaussian actions, features x = s + a, and the next state tanh(F x).

    Each level has a standard teacher f_h, and the reward f_h(x) - max_a f_{h+1}(s' + a) makes
    it the optimal Q-function. The first unit of each is positive and the start is the best of
    several, so that the optimal return is not simply the 0 of all units being off.
    """
    family = TwoLayer(width, activation, bias)
    sizes = as_count("dim", dim), as_count("horizon", horizon), as_count("num_actions", num_actions)
    return _build(as_key(key), family, *sizes, as_dtype(dtype))


@compiled("family", "dim", "horizon", "num_actions", "dtype")
def _build(
    key: jax.Array, family: TwoLayer, dim: int, horizon: int, num_actions: int, dtype: Any
) -> Problem:
    network_key, mixing_key, action_key, start_key = jax.random.split(key, 4)

    def network(key: jax.Array) -> Network:
        drawn = teacher(
            key, dim, family.width, activation=family.activation, bias=family.bias, dtype=dtype
        )
        return replace(drawn, v=drawn.v.at[0].set(1))

    world = _World(
        jax.vmap(network)(jax.random.split(network_key, horizon)),
        jax.random.normal(mixing_key, (dim, dim), dtype) / dim**0.5,
        jax.random.normal(action_key, (num_actions, dim), dtype),
    )
    starts = jnp.tanh(jax.random.normal(start_key, (_STARTS, dim), dtype))
    values = _q(world, 0, starts[:, None], world.actions).max(axis=1)
    start = starts[jnp.argmax(values)]

    def myopic_step(state: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _step(world, key, h, state, _act_myopically(world, h, state))[::-1]

    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Finite(world.actions),
        features=Partial(_features),
        step=Partial(_step, world),
        reset=Partial(_reset, start),
        locate=Partial(_locate, world.actions[0]),
        affine=True,
    )
    return Problem(
        simulator,
        family,
        q=Partial(_q, world),
        optimal_policy=Partial(_act_optimally, world),
        myopic_policy=Partial(_act_myopically, world),
        optimal_return=values.max(),
        myopic_return=jax.lax.scan(myopic_step, start, jnp.arange(horizon))[1].sum(),
    )


def _features(h: Any, state: jax.Array, action: jax.Array) -> jax.Array:
    return state + action


def _q(world: _World, h: Any, state: jax.Array, action: jax.Array) -> jax.Array:
    return take(world.networks, h)(state + action)


@compiled()
def _step(
    world: _World, key: Any, h: jax.Array, state: jax.Array, action: jax.Array
) -> tuple[jax.Array, jax.Array]:
    last = len(world.networks.v) - 1
    following = jnp.tanh(world.mixing @ (state + action))
    future = _q(world, jnp.minimum(h + 1, last), following, world.actions).max()
    return _q(world, h, state, action) - jnp.where(h < last, future, 0), following


def _reset(start: jax.Array, key: jax.Array) -> jax.Array:
    return start


def _locate(action: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x - action, action


def _act_optimally(world: _World, h: jax.Array, state: jax.Array) -> jax.Array:
    return world.actions[jnp.argmax(_q(world, h, state, world.actions))]


def _act_myopically(world: _World, h: jax.Array, state: jax.Array) -> jax.Array:
    rewards, _ = jax.vmap(lambda action: _step(world, None, h, state, action))(world.actions)
    return world.actions[jnp.argmax(rewards)]
