"""`from_gymnasium`: a Gymnasium environment as a simulator."""

import itertools
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Shaped

from jaxrl_recover._jax import PyTree, as_pytree
from jaxrl_recover.actions import ActionSet, Box, Finite, cast_inwards, check_set
from jaxrl_recover.envs.adapters import callbacks
from jaxrl_recover.envs.adapters.callbacks import Function, as_batch, call_on_host, shaped
from jaxrl_recover.envs.adapters.gym_driver import Driver, Transition, check_replay, record
from jaxrl_recover.envs.adapters.gym_hidden import hides_state
from jaxrl_recover.envs.adapters.gym_restore import (
    is_stock,
    is_toy_text,
    restoring_driver,
    state_of,
)
from jaxrl_recover.envs.adapters.gym_toy_text import TransitionTable
from jaxrl_recover.inputs import (
    FloatType,
    Numbers,
    as_count,
    as_dtype,
    as_flag,
    as_floats,
    check_function,
)
from jaxrl_recover.mdp.noise import HOST_DRAWS
from jaxrl_recover.mdp.simulator import Features, Probe, Reset, Shown, Simulator, Step, conform
from jaxrl_recover.numerics.arrays import choose

if TYPE_CHECKING:
    from gymnasium import Env

_REPLAYED_STEPS, _VISITED_STATES = 100, 2000  # The more, if `probe` is to draw from them.
_SAMPLED_ACTIONS = 1024
_SHORT_EPISODE = 4  # Many of these show what is drawn once an episode.
_DEFAULT_BUDGET = 1_000_000  # Steps, for `solve`.


class GymState(NamedTuple):
    """A state of `from_gymnasium`. To act, call `plan.policy(h, GymState(vector))`.

    Attributes:
        vector: `get_state(env)`, or the observation if there is no `get_state`, flattened.
        done: The episode has terminated or been truncated.
        ticket: Without `set_state`, it tells the live state from those gone by.
        observation: The numbers that the environment showed, if the state is `hidden`.

    Examples:
        >>> import gymnasium
        >>> env = gymnasium.make("CartPole-v1")
        >>> observation, _ = env.reset(seed=0)
        >>> rr.envs.GymState.of(env).vector.shape
        (4,)
    """

    vector: Any
    done: Any = False
    ticket: Any = 0
    observation: Any = None

    @classmethod
    def of(cls, env: "Env") -> "GymState":
        """Return the present state of `env`, as `restore=True` sees it."""
        return cls(state_of(env.unwrapped))


def from_gymnasium(
    env: "Env",
    *,
    horizon: int | None = None,
    restore: bool = False,
    get_state: Function | None = None,
    set_state: Function | None = None,
    features: Function | None = None,
    affine: bool = False,
    reward: Function | None = None,
    probe_states: ActionSet | None = None,
    probe_actions: ActionSet | None = None,
    start: Numbers | None = None,
    value_range: tuple[float, float] | None = None,
    stochastic: bool = False,
    dtype: FloatType = None,
    hidden: bool | None = None,
) -> Simulator:
    """Return a `Simulator` that runs `env`. Its states are `GymState`s, and its actions are flat.

    An episode ends when `env` terminates or truncates it, and `step` never resets. The adapter
    takes `env` over, and tries it here: make another for anything else.

    Args:
        env: A `gymnasium.Env` with `Box` or `Discrete` actions.
        horizon: At most the time limit of `env`, which is the default.
        restore: Supply `get_state` and `set_state`, for classic control, MuJoCo, Taxi,
            FrozenLake and CliffWalking. `GymState.of(env)` gives such a state. The last three
            are stepped in compiled code, from their own table `P`.
        get_state: env -> an array of all that a step depends on. It is checked by replay.
        set_state: (env, array) -> None. Without the two, the state is the observation, and
            only `plan_online` and `evaluate` apply.
        features: (h, states, actions) -> (n, d), in NumPy, where states are (n, size). None
            joins the state to the action, or to an indicator of each discrete one but the first.
        affine: The `features` given are affine in the action.
        reward: (h, states, actions, next_states) -> (n,), in NumPy, to replace that of `env`.
        probe_states: The set, such as a `Box`, from which `plan` draws states. None is the
            states that random episodes visit.
        probe_actions: Likewise for actions. None is all of them.
        start: A state that replaces those of `env.reset`.
        value_range: (low, high), to which backup labels clip the next state's value.
        stochastic: A step draws from `env.np_random`. Restored toy text needs no telling.
        dtype: None is JAX's default, or float32 if the states or actions of `env` are.
        hidden: The state holds more than the observation shows, such as a dealer's card. `solve`
            and the default `features` then see the observation alone. None finds out, from
            random episodes.

    Examples:
        >>> import gymnasium
        >>> sim = rr.envs.from_gymnasium(gymnasium.make("CartPole-v1"), horizon=5, restore=True)
        >>> float(rr.evaluate(key, sim, lambda h, state: h % 2, episodes=2).mean)
        5.0
    """
    functions = dict(get_state=get_state, set_state=set_state, features=features, reward=reward)
    for name, function in functions.items():
        if function is not None:
            check_function(name, function)
    if (get_state is None) != (set_state is None):
        raise ValueError("get_state and set_state must be given together")
    if as_flag("restore", restore) and set_state is not None:
        raise ValueError("restore=True supplies get_state and set_state, so give one or the other")
    live = set_state is None and not restore
    if live and not (probe_states is probe_actions is start is None):
        raise ValueError(
            "probe_states, probe_actions and start need get_state and set_state, or restore=True"
        )
    driver = restoring_driver(env) if restore else Driver(env, get_state, set_state)
    horizon, actions = _checked_horizon(horizon, driver.time_limit), driver.action_set()
    sampled = callbacks.trial_rows(actions, _SAMPLED_ACTIONS)
    hidden, toy_text = hidden if hidden is None else as_flag("hidden", hidden), False
    if live:
        visited, hidden = driver.reset(np.random.default_rng(0))[None], False
    else:
        steps = _VISITED_STATES if probe_states is None else _REPLAYED_STEPS
        transitions = record(driver, sampled, horizon, steps)
        check_replay(driver, transitions)
        visited = np.stack([transition.state for transition in transitions])
        if toy_text := restore and is_toy_text(env.unwrapped):
            hidden = False
        elif hidden is None:
            hidden = not is_stock(driver) and _is_hidden(driver, sampled, horizon, transitions)
    size, driver.appends = visited.shape[1], hidden
    if hidden and not (probe_states is start is None):
        raise ValueError(
            "env's state holds more than its observation shows, so a policy acts on the "
            "observation, and probe_states and start give none. Leave them out, or pass "
            "hidden=False for a policy that reads the whole state."
        )
    dtype = as_dtype(dtype, driver.dtype, np.dtype(env.action_space.dtype))
    if isinstance(actions, Box):
        actions = cast_inwards(actions, dtype)
    stochastic, table = as_flag("stochastic", stochastic), None
    if toy_text:
        table = TransitionTable.of(env.unwrapped, transitions, dtype)
        stochastic |= table.random
    episodes = _HostEpisodes(driver, size, reward, stochastic, dtype)
    step: Step = episodes.step
    reset: Reset = episodes.reset
    if on_device := table is not None and reward is None:
        step, reset = Partial(_step_by_table, table), Partial(_reset_by_table, table)

    if features is None:
        seen = len(driver.shown) if hidden else size
        dim = seen + (len(actions.array) - 1 if isinstance(actions, Finite) else actions.dim)
        of_vector, affine = _joined(actions, dtype), True
    else:
        count = callbacks.TRIAL_BATCH
        found = features(0, np.resize(visited, (count, size)), sampled[:count].copy())
        dim = callbacks.trial_vectors("features", "d", found, count).shape[1]
        of_vector = callbacks.host_features(features, dim, actions, affine, dtype)
    read = attrgetter("observation" if hidden and features is None else "vector")
    probe = None
    if not live:
        if hidden:
            visited = np.hstack([visited, [transition.shown for transition in transitions]])
        states = Finite(jnp.asarray(visited, dtype)) if probe_states is None else probe_states
        chosen = actions if probe_actions is None else probe_actions
        probe = _probe(episodes, states, chosen, actions)
    first = None if start is None else as_floats("start", start).ravel()
    if first is not None and len(first) != size:
        raise ValueError(f"start must hold {size} numbers, as get_state gives; got {len(first)}")
    return Simulator(
        horizon=horizon,
        dim=dim,
        actions=actions,
        features=lambda h, state, action: of_vector(h, read(state), action),
        step=step,
        reset=reset if first is None else lambda key: episodes.at(first),
        probe=probe,
        terminal=lambda h, state: state.done,
        affine=affine,
        stochastic=stochastic,
        value_range=value_range,
        sequential=live,
        observe=Shown(as_pytree(episodes.observe)),
        default_budget=None if on_device else _DEFAULT_BUDGET,
    )


def _is_hidden(
    driver: Driver, actions: Shaped[np.ndarray, "n ..."], horizon: int, seen: list[Transition]
) -> bool:
    """Return whether the state holds more than the observation shows, in random episodes."""
    if len(seen) < _VISITED_STATES:
        seen = record(driver, actions, horizon, _VISITED_STATES)
    seen = seen + record(driver, actions, min(horizon, _SHORT_EPISODE), _VISITED_STATES // 2, 1)
    levels, states, shown = (
        np.array([getattr(step, name) for step in seen]) for name in ("h", "state", "shown")
    )
    return hides_state(states[:, : driver.entries], shown, levels)


def _reset_by_table(table: TransitionTable, key: jax.Array) -> GymState:
    return _numbered(table, table.first(key), jnp.bool_(False))


def _step_by_table(
    table: TransitionTable, key: jax.Array, h: jax.Array, state: GymState, action: jax.Array
) -> tuple[jax.Array, GymState]:
    """Draw a step from the table. The time limit is left to the horizon, so levels are alike."""
    number, done = jnp.asarray(state.vector).reshape(()), jnp.asarray(state.done)
    reward, *following = table.step(key, number, action)
    kept = _numbered(table, number, done)
    return jnp.where(done, 0, reward), choose(done, kept, _numbered(table, *following))


def _numbered(table: TransitionTable, number: jax.Array, done: jax.Array) -> GymState:
    """Return the `GymState` of a toy text's state number."""
    return GymState(number.astype(table.rewards.dtype)[None], done, jnp.int32(0))


class _HostEpisodes:
    """The `reset` and `step` of an environment that runs on the host.

    With `set_state` each step is a pure function. Without, it moves the one live episode.

    On the host, a hidden state's vector has its observation appended.
    """

    def __init__(
        self, driver: Driver, size: int, reward: Function | None, stochastic: bool, dtype: DTypeLike
    ) -> None:
        self.stochastic = stochastic
        self.driver, self.reward, self.live = driver, reward, driver.set_state is None
        self.size, self.number = size, shaped((), dtype)
        vector = shaped((size + driver.appends * len(driver.shown),), dtype)
        self.state = GymState(vector, shaped((), bool), shaped((), np.int32))

    def at(self, vector: jax.Array) -> GymState:
        """Return the state with this vector, in an episode that has not ended."""
        vector = vector.astype(self.number.dtype)
        return self._from_host(GymState(vector, jnp.bool_(False), jnp.int32(0)))

    def reset(self, key: jax.Array) -> GymState:
        state = call_on_host(self._reset, self.state, 0, key=key, once=self.live, by_row=True)
        return self._from_host(state)

    def step(self, key: jax.Array, h: jax.Array, state: GymState, action: jax.Array) -> PyTree:
        call = partial(call_on_host, key=key, stochastic=self.stochastic, once=self.live)
        if self.driver.appends:
            state = conform("state", state, jax.eval_shape(self._from_host, self.state))
            state = GymState(jnp.append(state.vector, state.observation), state.done, state.ticket)
        state = conform("state", state, self.state)
        reward, following = call(self._step, (self.number, self.state), h, state, action)
        return reward, self._from_host(following)

    def observe(self, h: jax.Array, state: GymState) -> jax.Array:
        if self.driver.appends:
            return jnp.asarray(state.observation, self.number.dtype)
        return self.driver.observe(jnp.asarray(state.vector, self.number.dtype))

    def _from_host(self, state: GymState) -> GymState:
        if not self.driver.appends:
            return state
        vector, observation = jnp.split(state.vector, [self.size])
        return state._replace(vector=vector, observation=observation)

    def _generators(
        self, first: np.random.Generator, seeds: np.ndarray
    ) -> Iterable[np.random.Generator]:
        """Return a generator for each row. Distinct seeds draw in turn from the first.

        Checkpoints rely on that order.
        """
        if self.stochastic and len(callbacks.distinct_seeds(seeds)[0]) < len(seeds):
            return callbacks.row_generators(seeds)
        return itertools.repeat(first)

    def _ticket(self) -> int:
        return self.driver.moves % 2**31 if self.live else 0

    def _reset(self, h: int, seeds: np.ndarray) -> GymState:
        vectors = np.stack([self.driver.reset(np.random.default_rng(seed)) for seed in seeds])
        return GymState(vectors, False, self._ticket())

    def _step(
        self, h: int, seeds: np.ndarray, states: GymState, actions: np.ndarray
    ) -> tuple[np.ndarray, GymState]:
        before = states.vector.copy()
        # A failed plan's NaN ends the episode, and never reaches the environment.
        finite = np.isfinite(np.column_stack([before, actions])).all(axis=1)
        rewards = np.where(states.done | finite, 0, np.nan)
        rows = np.flatnonzero(finite & ~states.done)
        states.done[~finite] = True
        if not len(rows):
            return rewards, states
        if self.live:
            (row,) = rows  # A live episode's callback has effects, so it is never batched.
            if states.ticket[row] != self._ticket():
                raise RuntimeError(
                    "without get_state and set_state, only the latest state of the latest "
                    "episode can be stepped: run episodes one after another"
                )
            outcome = self.driver.step(callbacks.generator(seeds), actions[row])
            stepped: PyTree = outcome.reward, outcome.state, outcome.terminated or outcome.truncated
        else:
            with HOST_DRAWS.watch(callbacks.generator(seeds)) as rng:
                rngs = self._generators(rng, seeds[rows])
                stepped = self.driver.step_from(h, rngs, before[rows], actions[rows])
        rewards[rows], states.vector[rows], states.done[rows] = stepped
        states.ticket[rows] = self._ticket()
        if self.reward is not None:
            at = rows, slice(self.size)
            own = self.reward(h, before[at], actions[rows], states.vector[at])
            rewards[rows] = as_batch("reward", "rewards", own, len(rows), self.number)
        return rewards, states


def _checked_horizon(horizon: int | None, limit: int | None) -> int:
    if horizon is None and limit is None:
        raise ValueError("horizon must be given, since env has no TimeLimit")
    horizon = as_count("horizon", limit if horizon is None else horizon)
    if limit is not None and horizon > limit:
        raise ValueError(
            f"horizon must be at most {limit}, where env truncates its episodes; got {horizon}. "
            "For longer ones, give gymnasium.make a larger max_episode_steps."
        )
    return horizon


def _joined(actions: ActionSet, dtype: DTypeLike) -> Features:
    """Return the default features: the state, and then the action or its indicators."""

    def features(h: ArrayLike, vector: jax.Array, action: jax.Array) -> jax.Array:
        tail = action == actions.array[1:] if isinstance(actions, Finite) else action
        return jnp.concatenate([vector, tail], dtype=dtype)

    return features


def _probe(
    episodes: _HostEpisodes, states: ActionSet, chosen: ActionSet, actions: ActionSet
) -> Probe:
    """Check the sets to draw from, and return the simulator's `probe`."""
    check_set("probe_states", states)
    check_set("probe_actions", chosen)
    (size,), dtype = episodes.state.vector.shape, episodes.number.dtype
    if (found := callbacks.trial_rows(states, _SAMPLED_ACTIONS)[0].size) != size:
        raise ValueError(f"probe_states must have length {size}, as get_state gives; got {found}")
    tried, shape = (
        callbacks.trial_rows(chosen, _SAMPLED_ACTIONS),
        jax.eval_shape(actions.sample, jax.random.key(0)).shape,
    )
    if tried.shape[1:] != shape or not jax.vmap(actions.contains)(jnp.asarray(tried)).all():
        raise ValueError(f"probe_actions must lie within env's actions, which have shape {shape}")

    def probe(key: jax.Array, h: ArrayLike) -> tuple[GymState, jax.Array]:
        state_key, action_key = jax.random.split(key)
        state = episodes.at(states.sample(state_key, dtype).ravel())
        return state, chosen.sample(action_key, dtype)

    return probe
