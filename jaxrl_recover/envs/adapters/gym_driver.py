"""A Gymnasium environment on the host: as flat vectors, with a state to restore and to test."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import ActionSet, Box, Finite, Unbounded, round_inwards
from jaxrl_recover.envs.adapters.callbacks import Function, as_array

_EPISODES = 3  # The fewest that are recorded for a replay.
# Loose enough for a state in float32, and for a solver that starts from its last answer.
_TOLERANCE = 1e-5
_DEFAULT_WRAPPERS = (
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
)  # What `gymnasium.make` adds.
_STATEFUL_WRAPPERS = (
    *("NormalizeObservation", "NormalizeReward", "FrameStackObservation", "DelayObservation"),
    *("StickyAction", "TimeAwareObservation", "AtariPreprocessing"),
)


class GymStep(NamedTuple):
    state: np.ndarray
    observation: PyTree
    reward: float
    terminated: bool
    truncated: bool


class Driver:
    """Resets, restores and steps one environment, with states as flat vectors.

    A state is `get_state(env)`, or the observation if there is no such function.
    """

    entries: int | None = None  # Those that describe a state, if the rest only serve a solver.

    def __init__(self, env: object, get_state: Function | None, set_state: Function | None) -> None:
        try:
            import gymnasium
        except ImportError as error:
            raise ImportError(
                "from_gymnasium needs Gymnasium, which is in the extra `gym`: "
                "pip install 'jaxrl_recover[gym]'"
            ) from error
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"env must be one gymnasium.Env, from gymnasium.make; got {env!r}")
        self.env, self.spaces = env, gymnasium.spaces
        self.get_state, self.set_state = get_state, set_state
        self.layers: list[gymnasium.Wrapper] = []
        while isinstance(env, gymnasium.Wrapper):
            self.layers.append(env)
            env = env.env
        if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in self.layers):
            raise ValueError("env must not reset by itself: remove its Autoreset wrapper")
        timer = gymnasium.wrappers.TimeLimit
        self.timers: list[Any] = [layer for layer in self.layers if isinstance(layer, timer)]
        self.time_limit = min((layer._max_episode_steps for layer in self.timers), default=None)
        # The shape of `get_state`'s results, and a type that holds all of them so far.
        self.shape: tuple[int, ...] | None = None
        self.dtype = np.dtype(bool)
        self.appends = False  # The observation follows each state, which hides something from it.
        self.shown = np.zeros(0)  # The numbers in the latest observation.
        self.moves = 0  # Resets and steps so far, which names the live state.
        # Checkpoints know an environment by its starts, so one that takes wide seeds gets them.
        self.seeds = 2**63
        try:
            self.env.reset(seed=self.seeds - 1)
        except Exception:  # It passes them to code that takes 32 bits, or the next reset fails too.
            self.seeds = 2**31

    def added_wrappers(self) -> list[str]:
        """Return the names of the wrappers that may change what a step returns."""
        names = [type(layer).__name__ for layer in self.layers]
        return [name for name in names if name not in _DEFAULT_WRAPPERS]

    def action_set(self) -> ActionSet:
        space = self.env.action_space
        if isinstance(space, self.spaces.Discrete):
            return Finite(int(space.start) + jnp.arange(int(space.n), dtype=jnp.int32))
        if isinstance(space, self.spaces.Box) and np.issubdtype(space.dtype, np.floating):
            if space.is_bounded():
                return Box(
                    *round_inwards(space.low.ravel(), space.high.ravel(), jnp.result_type(float))
                )
            if not (space.bounded_below.any() or space.bounded_above.any()):
                return Unbounded(space.low.size)
        raise ValueError(
            "env's action space must be Discrete, or a Box of floats whose bounds are all "
            f"finite or all infinite; got {space}"
        )

    def reset(self, rng: np.random.Generator) -> np.ndarray:
        self.moves += 1
        observation, _ = self.env.reset(seed=int(rng.integers(self.seeds)))
        return self._state(observation)

    def restore(self, h: int, state: np.ndarray) -> None:
        """Put the environment in `state`, as if h steps into an episode."""
        assert self.set_state is not None and self.shape is not None
        state = state[: math.prod(self.shape)]
        # Floats stay as they are, since a probe may lie between the integers seen so far.
        whole = self.dtype.kind != "f" and np.all(state == np.rint(state))
        state = state.astype(self.dtype if whole else float).reshape(self.shape)
        self.set_state(self.env, state[()])
        # The user's state knows nothing of these counters, which have no public setter.
        for timer in self.timers:
            timer._elapsed_steps = h

    def step(self, rng: np.random.Generator, action: np.ndarray) -> GymStep:
        self.moves += 1
        self.env.unwrapped.np_random = rng
        space = self.env.action_space
        action = np.array(action, space.dtype).reshape(space.shape)[()]
        observation, reward, terminated, truncated, _ = self.env.step(action)
        flags = bool(terminated), bool(truncated)
        return GymStep(self._state(observation), observation, np.asarray(reward).item(), *flags)

    def step_from(
        self,
        h: int,
        rngs: Iterable[np.random.Generator],
        states: Float[np.ndarray, "n size"],
        actions: Shaped[np.ndarray, "n ..."],
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n size"], Bool[np.ndarray, " n"]]:
        """Step once from each row. Return the rewards, the next states and which episodes ended."""
        rewards, following, ended = np.empty(len(states)), np.empty_like(states), []
        for row, rng in zip(range(len(states)), rngs, strict=False):
            self.restore(h, states[row])
            outcome = self.step(rng, actions[row])
            rewards[row], following[row] = outcome.reward, outcome.state
            ended.append(outcome.terminated or outcome.truncated)
        return rewards, following, np.array(ended, bool)

    def observe(self, vector: jax.Array) -> jax.Array:
        """Return what the networks of `solve` see of a state, in JAX."""
        return vector[: self.entries]

    def flat(self, observation: PyTree) -> np.ndarray:
        return np.array(self.spaces.flatten(self.env.observation_space, observation))

    def _state(self, observation: PyTree) -> np.ndarray:
        found = self.flat(observation) if self.get_state is None else self.get_state(self.env)
        state = as_array(found)
        if state.dtype.kind not in "biuf" or not state.size:
            raise TypeError(f"get_state must return one array of numbers, got {found!r:.200}")
        if self.shape not in (None, state.shape):
            raise ValueError(f"get_state must keep to shape {self.shape}, got {state.shape}")
        self.shape, self.dtype = state.shape, np.result_type(self.dtype, state)
        self.shown = self._numbers(observation)
        return np.concatenate([state.ravel(), self.shown if self.appends else ()], dtype=float)

    def _numbers(self, observation: PyTree) -> np.ndarray:
        """Return the observation's numbers as a user would pass them, with no indicators."""
        parts = [np.ravel(leaf) for leaf in jax.tree.leaves(observation)]
        if any(part.dtype.kind not in "biuf" for part in parts):
            return self.flat(observation).astype(float)
        return np.concatenate(parts, dtype=float)


class Transition(NamedTuple):
    h: int
    state: np.ndarray
    action: np.ndarray
    seed: int
    outcome: GymStep
    shown: np.ndarray  # The numbers in the observation of `state`.


def record(
    driver: Driver, actions: np.ndarray, horizon: int, steps: int, stream: int = 0
) -> list[Transition]:
    """Play whole episodes of random rows of `actions`, for at least `steps` steps in all."""
    rng = np.random.default_rng(stream)
    transitions: list[Transition] = []
    episodes = 0
    while episodes < _EPISODES or len(transitions) < steps:
        state, episodes = driver.reset(rng), episodes + 1
        for h in range(horizon):
            action, seed, shown = rng.choice(actions), len(transitions), driver.shown
            outcome = driver.step(np.random.default_rng(seed), action)
            transitions.append(Transition(h, state, action, seed, outcome, shown))
            if any(timer._elapsed_steps != h + 1 for timer in driver.timers):
                raise ValueError(
                    "env's TimeLimit must count one step a level: apply it after any wrapper "
                    "that repeats actions, and give gymnasium.make max_episode_steps=-1"
                )
            state = outcome.state
            if outcome.terminated or outcome.truncated:
                break
    return transitions


def check_replay(driver: Driver, transitions: list[Transition]) -> None:
    """Replay backwards, so that whatever `set_state` leaves out has the wrong value."""
    for h, state, action, seed, recorded, _ in reversed(transitions):
        driver.restore(h, state)
        replayed = driver.step(np.random.default_rng(seed), action)
        for name, *pair in zip(GymStep._fields, recorded, replayed, strict=True):
            first, second = map(driver.flat, pair) if name == "observation" else pair
            if not _are_close(np.asarray(first, float), np.asarray(second, float)):
                found = f"step {h} gave the {name} {first}, and then {second} from the same state"
                raise ValueError(_replay_message(driver.added_wrappers(), found))


def _replay_message(wrappers: list[str], found: str) -> str:
    if stateful := [name for name in wrappers if name in _STATEFUL_WRAPPERS]:
        return (
            f"the wrapper {' and the wrapper '.join(stateful)} must be removed, or restored by "
            f"get_state and set_state, since it keeps state and steps do not replay: {found}."
        )
    also = f", including any state of the wrappers {', '.join(wrappers)}" if wrappers else ""
    return (
        f"get_state and set_state do not replay: {found}. They must cover all that a step "
        f"depends on{also}, and set_state must clear any mark that an episode has ended "
        "(CartPole's steps_beyond_terminated). Randomness must come from env.np_random."
    )


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.tobytes() == second.tobytes():  # As most are, and this is far quicker to see.
        return True
    scale = np.max(np.abs(first), initial=1e-3, where=np.isfinite(first))
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
