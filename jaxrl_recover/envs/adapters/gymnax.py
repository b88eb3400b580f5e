"""`from_gymnax`: a gymnax environment as a simulator."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrl_recover._jax import PyTree, compiled, is_traced
from jaxrl_recover.actions import ActionSet, Box, Finite, Unbounded, check_set, sample_many
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.simulator import Shown, Simulator
from jaxrl_recover.numerics.arrays import choose, take

_TRIAL_EPISODES, _TRIAL_STEPS = 16, 100  # In which to look for randomness.
# They change only the observation's shape, or what `info` reports.
_HARMLESS_WRAPPERS = "FlattenObservationWrapper", "LogWrapper"


class GymnaxState(NamedTuple):
    """A state of `from_gymnax`. To act, call `policy(h, GymnaxState(observation, state))`.

    Attributes:
        observation: What the environment showed on reaching the state.
        env_state: Its own state. The adapter keeps `time` at 0 here, and sets it from the level.
        done: The episode has terminated.

    Examples:
        >>> import gymnax
        >>> sim = rr.envs.from_gymnax(*gymnax.make("CartPole-v1"), stochastic=False)
        >>> sim.reset(key).observation.shape
        (4,)
    """

    observation: PyTree
    env_state: PyTree
    done: ArrayLike = False


def from_gymnax(
    env: Any,
    params: PyTree = None,
    *,
    horizon: int | None = None,
    actions: ActionSet | None = None,
    stochastic: bool | None = None,
) -> Simulator:
    """A `Simulator` that runs `env` in compiled code. Its states are `GymnaxState`s.

    `step` never resets, and `observe` is the environment's observation, flattened.

    Args:
        env: An environment with `Discrete` or `Box` actions, from `gymnax.make`.
        params: Its parameters. None is `env.default_params`.
        horizon: None is `params.max_steps_in_episode`.
        actions: A set within the environment's own to use in its place, such as a few torques.
        stochastic: A step depends on its key. None finds out, by taking each step of some random
            episodes with two keys. Pass True if those might miss the randomness.

    Examples:
        >>> import gymnax
        >>> sim = rr.envs.from_gymnax(*gymnax.make("CartPole-v1"), horizon=5, stochastic=False)
        >>> float(rr.evaluate(key, sim, lambda h, state: h % 2, episodes=2).mean)
        5.0
    """
    if not all(hasattr(env, name) for name in ("step_env", "reset_env", "default_params")):
        raise TypeError(
            "env must be a gymnax environment, as in from_gymnax(*gymnax.make(name)); "
            f"got {env!r:.200}"
        )
    _check_wrappers(env)
    params = env.default_params if params is None else params
    if not hasattr(params, "max_steps_in_episode"):
        raise TypeError(f"params must be the environment's EnvParams, got {params!r:.200}")
    if is_traced(params):
        raise TypeError("params must be known: call from_gymnax outside jit and vmap")
    horizon = as_count("horizon", params.max_steps_in_episode if horizon is None else horizon)
    space = env.action_space(params)
    actions = _action_set(space) if actions is None else _checked_actions(actions, space)
    bound = _Bound(env, params, space)
    sim = Simulator(
        horizon=horizon,
        actions=actions,
        step=Partial(bound.step),
        reset=Partial(bound.reset),
        terminal=Partial(_done),
        observe=Shown(Partial(_observe)),
    )
    return dataclasses.replace(sim, stochastic=_uses_key(sim) if stochastic is None else stochastic)


def _check_wrappers(env: Any) -> None:
    """A wrapper hands `step_env` on to what it wraps, so its own `step` would be passed over."""
    while inspect.getattr_static(env, "step_env", None) is None:
        if (name := type(env).__name__) not in _HARMLESS_WRAPPERS:
            raise ValueError(
                f"from_gymnax calls step_env, which would pass over the wrapper {name}. Remove "
                "it, or put what it does in the step_env of a subclass of the environment."
            )
        env = env._env


class _Bound:
    """An environment with its parameters, which stay constants since some of them set shapes."""

    def __init__(self, env: Any, params: PyTree, space: Any) -> None:
        self.env, self.params, self.shape = env, params, tuple(space.shape)
        self.kind = jnp.int32 if hasattr(space, "n") else float
        # `reset_env` often gives an integer, or a coarser float, where later states hold another.
        key = jax.eval_shape(jax.random.key, 0)
        first = jax.eval_shape(self._reset, key)
        second = jax.eval_shape(self._step, key, 0, first, np.zeros(self.shape))[1]
        self.types = jax.tree.map(jnp.result_type, first, second)

    def reset(self, key: jax.Array) -> GymnaxState:
        return self._typed(self._reset(key))

    def step(self, key: jax.Array, h: jax.Array, state: GymnaxState, action: ArrayLike) -> PyTree:
        state = self._typed(state)
        reward, following = self._step(key, h, state, action)
        # An ended episode earns nothing and keeps its state.
        done = jnp.asarray(state.done)
        return jnp.where(done, 0, reward), choose(done, state, self._typed(following))

    def _typed(self, state: GymnaxState) -> GymnaxState:
        return jax.tree.map(jnp.asarray, state, self.types)

    def _reset(self, key: jax.Array) -> GymnaxState:
        observation, state = self.env.reset_env(key, self.params)
        return GymnaxState(observation, _at(0, state), jnp.bool_(False))

    def _step(self, key: jax.Array, h: ArrayLike, state: GymnaxState, action: ArrayLike) -> PyTree:
        action = jnp.asarray(action, self.kind).reshape(self.shape)
        result = self.env.step_env(key, _at(h, state.env_state), action, self.params)
        observation, following, reward, done, _ = result
        reward, done = jnp.asarray(reward, float).reshape(()), jnp.asarray(done, bool).reshape(())
        return reward, GymnaxState(observation, _at(0, following), done)


def _at(h: ArrayLike, state: PyTree) -> PyTree:
    # Some environments keep their clock as a float, and insist on it.
    return state.replace(time=jnp.asarray(h, jnp.result_type(state.time)))


def _done(h: jax.Array, state: GymnaxState) -> ArrayLike:
    return state.done


def _observe(h: jax.Array, state: GymnaxState) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(state.observation)])


def _action_set(space: Any) -> ActionSet:
    if hasattr(space, "n"):
        return Finite(jnp.arange(int(space.n), dtype=np.int32))
    if hasattr(space, "low"):
        low, high = (np.broadcast_to(it, space.shape).ravel() for it in (space.low, space.high))
        if np.isfinite([low, high]).all():
            return Box(*jnp.asarray([low, high], float))
        if np.isinf([low, high]).all():
            return Unbounded(low.size)
    raise ValueError(
        "env's action space must be Discrete, or a Box whose bounds are all finite or all "
        f"infinite; got {space}"
    )


def _checked_actions(actions: ActionSet, space: Any) -> ActionSet:
    check_set("actions", actions)
    own, size = _action_set(space), int(np.prod(space.shape))
    if isinstance(actions, Finite):
        tried = actions.array
    else:
        tried = sample_many(jax.random.key(0), actions, 1024)
    if tried[0].size != size:
        raise ValueError(f"each of actions must hold {size} number(s), got shape {tried.shape[1:]}")
    if not jax.vmap(own.contains)(tried.reshape(len(tried), size).astype(jnp.float32)).all():
        raise ValueError(f"actions must lie within env's own, {own}")
    return actions


def _uses_key(sim: Simulator) -> bool:
    """Whether two keys give different results at any step of some random episodes."""
    # Keys made by NumPy spare the compiler from splitting any, which is slow.
    shape = (_TRIAL_EPISODES, min(sim.horizon, _TRIAL_STEPS), 4, 2)
    return bool(_differs(sim, np.random.default_rng(0).integers(2**32, size=shape, dtype="u4")))


@compiled()
def _differs(sim: Simulator, seeds: np.ndarray) -> jax.Array:
    def level(state: GymnaxState, inputs: PyTree) -> tuple[GymnaxState, jax.Array]:
        h, keys = inputs
        action = sim.actions.sample(keys[2])
        both = jax.vmap(lambda key: sim.step(key, h, state, action))(keys[:2])
        same = [jnp.array_equal(leaf[0], leaf[1], equal_nan=True) for leaf in jax.tree.leaves(both)]
        return take(both[1], 0), ~jnp.stack(same).all()

    def episode(keys: jax.Array) -> jax.Array:
        levels = jnp.arange(len(keys), dtype=jnp.int32)
        return jax.lax.scan(level, sim.reset(keys[0, 3]), (levels, keys))[1]

    keys = jax.random.wrap_key_data(jnp.asarray(seeds), impl="threefry2x32")
    return jax.vmap(episode)(keys).any()
