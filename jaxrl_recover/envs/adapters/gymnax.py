"""`from_gymnax`: a gymnax environment as a simulator."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jaxrl_recover._jax import PyTree, compiled, is_traced
from jaxrl_recover.actions import ActionSet, Box, Finite, Unbounded, check_set, sample_many
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.noise import reads_first
from jaxrl_recover.mdp.simulator import LEVEL, Shown, Simulator, settled_state
from jaxrl_recover.numerics.arrays import choose

# They change only the observation's shape, or what `info` reports.
_HARMLESS_WRAPPERS = "FlattenObservationWrapper", "LogWrapper"
_BUILT_IN = "gymnax.environments."


class GymnaxState(NamedTuple):
    """A state of `from_gymnax`. A policy of `solve` also takes the bare observation.

    Attributes:
        observation: What the environment showed on reaching the state.
        env_state: Its own state. If its `time` counts the steps, the adapter keeps that at 0 here,
            and sets it from the level.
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
    """Return a `Simulator` that runs `env` in compiled code. Its states are `GymnaxState`s.

    `step` never resets, and `observe` is the environment's observation, flattened.

    Args:
        env: An environment with `Discrete` or `Box` actions, from `gymnax.make`.
        params: Its parameters. None is `env.default_params`.
        horizon: At most `params.max_steps_in_episode`, which is the default.
        actions: A set within the environment's own to use in its place, such as a few torques.
        stochastic: A step depends on its key. None reads that from its traced operations.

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
    if horizon > params.max_steps_in_episode:
        raise ValueError(
            f"horizon must be at most params.max_steps_in_episode, {params.max_steps_in_episode}, "
            f"where env truncates its episodes; got {horizon}. For longer ones, pass "
            f"params.replace(max_steps_in_episode={horizon})."
        )
    space = env.action_space(params)
    actions = _action_set(space) if actions is None else _checked_actions(actions, space)
    bound = _BoundEnv(env, params, space)
    return Simulator(
        horizon=horizon,
        actions=actions,
        step=Partial(bound.step),
        reset=Partial(bound.reset),
        terminal=Partial(_done),
        observe=Shown(Partial(_observe)),
        stochastic=bound.uses_key() if stochastic is None else stochastic,
    )


def _check_wrappers(env: Any) -> None:
    """Refuse any layer whose own `step` or `reset` would be passed over."""
    inner = [member for name, member in vars(env).items() if name in ("_env", "env")]
    if (name := type(env).__name__) not in _HARMLESS_WRAPPERS:
        wraps = inspect.getattr_static(env, "step_env", None) is None
        changed = [method for method in ("step", "reset") if _overrides(env, method)]
        if wraps or changed:
            what = f"the wrapper {name}" if wraps else f"{name}.{changed[0]}"
            raise ValueError(
                f"from_gymnax calls step_env and reset_env, which would pass over {what}. Remove "
                "it, or put what it does in those methods of a subclass of the environment."
            )
    for layer in inner:
        if hasattr(layer, "step_env"):
            _check_wrappers(layer)


def _overrides(env: Any, method: str) -> bool:
    """Return whether `env` has such a method of its own, in place of one of gymnax's."""
    found = inspect.getattr_static(env, method, None)
    return found is not None and not getattr(found, "__module__", "").startswith(_BUILT_IN)


class _BoundEnv:
    """An environment with its parameters, which stay constants since some of them set shapes."""

    def __init__(self, env: Any, params: PyTree, space: Any) -> None:
        self.env, self.params, self.shape = env, params, tuple(space.shape)
        self.kind = jnp.int32 if hasattr(space, "n") else float
        self.on_time = bool(_counts_steps(Partial(self._clocks)))
        # `reset_env` often gives an integer, or a coarser float, where later states hold another.
        key = jax.eval_shape(jax.random.key, 0)
        state = settled_state(
            jax.eval_shape(self._reset, key),
            lambda state: jax.eval_shape(self._step, key, 0, state, np.zeros(self.shape))[1],
        )
        self.types = jax.tree.map(lambda leaf: leaf.dtype, state)

    def reset(self, key: jax.Array) -> GymnaxState:
        return self._typed(self._reset(key))

    def step(self, key: jax.Array, h: jax.Array, state: GymnaxState, action: ArrayLike) -> PyTree:
        state = self._typed(state)
        reward, following = self._step(key, h, state, action)
        # An ended episode earns nothing and keeps its state.
        done = jnp.asarray(state.done)
        return jnp.where(done, 0, reward), choose(done, state, self._typed(following))

    def uses_key(self) -> bool:
        """Return whether any operation of a step reads its key."""
        key = jax.eval_shape(jax.random.key, 0)
        state, action = jax.eval_shape(self.reset, key), np.zeros(self.shape)
        return reads_first(self.step, key, LEVEL, state, action)

    def _clocks(self, key: jax.Array) -> list[jax.Array]:
        """Return the environment's own `time` at a start, and one step later."""
        first = self.env.reset_env(key, self.params)[1]
        action = jnp.zeros(self.shape, self.kind)
        return [first.time, self.env.step_env(key, first, action, self.params)[1].time]

    def _at(self, h: ArrayLike, state: PyTree) -> PyTree:
        """Return the environment's state with its clock at h, if that counts the steps."""
        # Some environments keep their clock as a float, and insist on it.
        clock = jnp.asarray(h, jnp.result_type(state.time))
        return state.replace(time=clock) if self.on_time else state

    def _typed(self, state: GymnaxState) -> GymnaxState:
        return jax.tree.map(jnp.asarray, state, self.types)

    def _reset(self, key: jax.Array) -> GymnaxState:
        observation, state = self.env.reset_env(key, self.params)
        return GymnaxState(observation, self._at(0, state), jnp.bool_(False))

    def _step(self, key: jax.Array, h: ArrayLike, state: GymnaxState, action: ArrayLike) -> PyTree:
        action = jnp.asarray(action, self.kind).reshape(self.shape)
        result = self.env.step_env(key, self._at(h, state.env_state), action, self.params)
        observation, following, reward, done, _ = result
        # Otherwise the horizon is the time limit, and no step need read the level for it.
        if not self.on_time or not self.env.is_truncated.__module__.startswith(_BUILT_IN):
            done = jnp.logical_or(done, self.env.is_truncated(following, self.params))
        reward, done = jnp.asarray(reward, float).reshape(()), jnp.asarray(done, bool).reshape(())
        return reward, GymnaxState(observation, self._at(0, following), done)


@compiled(level=0)
def _counts_steps(clocks: Callable[[jax.Array], list[jax.Array]]) -> Bool[Array, ""]:
    """Return whether the clock is 0 at each of many starts, and 1 a step later."""
    first, second = jax.vmap(clocks)(jax.random.split(jax.random.key(0), 64))
    return jnp.all((first == 0) & (second == 1))


def _done(h: jax.Array, state: GymnaxState) -> ArrayLike:
    return state.done


def _observe(h: jax.Array, state: GymnaxState) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(state.observation)])


def _action_set(space: Any) -> ActionSet:
    if hasattr(space, "n"):
        return Finite(jnp.arange(int(space.n), dtype=np.int32))
    if hasattr(space, "low"):
        low, high = (np.broadcast_to(end, space.shape).ravel() for end in (space.low, space.high))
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
