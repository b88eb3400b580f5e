"""A Gymnasium environment's `reset` and `step` as JAX functions of one state."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.envs.adapters.callbacks import (
    as_batch,
    call_on_host,
    distinct_seeds,
    generator,
    seed_of,
    shaped,
)
from jaxrl_recover.envs.adapters.gym_driver import Driver
from jaxrl_recover.planning.signature import conform


class GymState(NamedTuple):
    """A state of `from_gymnasium`. To act, call `plan.policy(h, GymState(vector))`.

    Attributes:
        vector: `get_state(env)`, or the observation if there is no `get_state`, flattened.
        done: The episode has terminated or been truncated.
        ticket: Without `set_state`, it tells the live state from those gone by.
    """

    vector: Any
    done: Any = False
    ticket: Any = 0


class GymEpisodes:
    """With `set_state` each step is a pure function. Without, it moves the one live episode."""

    def __init__(
        self,
        driver: Driver,
        size: int,
        reward: Callable[..., Any] | None,
        stochastic: bool,
        dtype: Any,
    ) -> None:
        self.stochastic = stochastic
        self.driver, self.reward, self.live = driver, reward, driver.set_state is None
        self.state = GymState(shaped((size,), dtype), shaped((), bool), shaped((), np.int32))
        self.number = shaped((), dtype)

    def at(self, vector: jax.Array) -> GymState:
        return GymState(vector.astype(self.number.dtype), jnp.bool_(False), jnp.int32(0))

    def reset(self, key: jax.Array) -> GymState:
        return call_on_host(self._reset, self.state, 0, seed_of(key), once=self.live)

    def step(self, key: jax.Array, h: jax.Array, state: GymState, action: jax.Array) -> Any:
        arguments = seed_of(key), conform("state", state, self.state), action
        return call_on_host(self._step, (self.number, self.state), h, *arguments, once=self.live)

    def observe(self, h: jax.Array, state: GymState) -> jax.Array:
        return self.driver.observe(jnp.asarray(state.vector, self.number.dtype))

    def _generators(self, seeds: np.ndarray, rows: np.ndarray) -> Iterable[np.random.Generator]:
        """One for each row. Making one takes as long as a step, so distinct seeds share one."""
        if self.stochastic and len(distinct_seeds(seeds[rows])[0]) < len(rows):
            return map(np.random.default_rng, seeds[rows])
        return itertools.repeat(generator(seeds))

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
            outcome = self.driver.step(generator(seeds), actions[row])
            stepped: Any = outcome.reward, outcome.state, outcome.terminated or outcome.truncated
        else:
            rngs = self._generators(seeds, rows)
            stepped = self.driver.step_from(h, rngs, before[rows], actions[rows])
        rewards[rows], states.vector[rows], states.done[rows] = stepped
        states.ticket[rows] = self._ticket()
        if self.reward is not None:
            own = self.reward(h, before[rows], actions[rows], states.vector[rows])
            rewards[rows] = as_batch("reward", "rewards", own, len(rows), self.number)
        return rewards, states
