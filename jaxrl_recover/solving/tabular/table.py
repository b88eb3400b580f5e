"""Enumerating the reachable states, breadth first, with where each action and scenario leads."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from jaxrl_recover.mdp.simulator import not_finite, nothing_allowed, steps_until
from jaxrl_recover.numerics.arrays import concatenate, take
from jaxrl_recover.solving.method import Unsuitable
from jaxrl_recover.solving.tabular.index import StateIndex
from jaxrl_recover.solving.tabular.stepper import Leaves, Pairs, Stepper

_WEIGHT_LEFT = 1e-9  # Of a discounted return, beyond the deepest states that are expanded.
_RARE = 1e-3  # Starts are drawn until only this share of them are new.
_MOST_BATCHES = 512


class Scenarios(NamedTuple):
    """K draws of a step's noise.

    Attributes:
        noise: Arrays of shape (variants, K, ...). If each level has its own table, the levels take
            the variants in turn, so that their sampling errors average out.
        weights: Each row comes from its own independent keys. The first chooses
            the policy, and the others test it.
        draws: The keys from which they come.
        sampled: They stand for draws with other outcomes, so they may leave out a rare one.
    """

    noise: Leaves
    weights: Float[np.ndarray, "samples K"]
    draws: int
    sampled: bool = False


class Starts(NamedTuple):
    """The distinct start states, and the number of the one that each draw gave."""

    codes: UInt64[np.ndarray, " n"]
    states: Leaves
    draws: Int[np.ndarray, " draws"]


def too_many(count: int, limit: int, stepper: Stepper) -> Unsuitable:
    timed = ", with each counted once for each of its levels" * stepper.facts.timed
    return Unsuitable(
        f"it found {count:,} states{timed}, and has room for {limit:,} with these actions, "
        "scenarios and budget. Clip the state to the range that matters, raise the limits of "
        "rr.Tabular or the budget, or use rr.Backward",
        stepper.steps,
    )


def not_discrete(what: str, count: int, stepper: Stepper) -> Unsuitable:
    return Unsuitable(
        f"it found {count:,} states, and {what} keeps giving new ones. Round the state to a grid, "
        "or use rr.Backward",
        stepper.steps,
    )


def draw_starts(key: jax.Array, stepper: Stepper, limit: int, effort: int) -> Starts:
    """Draw until nearly every start has been seen, or their repeats show that they are too many."""
    size = 1 if not stepper.facts.random_start else 2**10 if stepper.facts.on_host else 2**15
    index, codes, states, draws = StateIndex(), [], [], []
    least = min(4 ** (1 + effort), _MOST_BATCHES // 8)
    for number in range(_MOST_BATCHES):
        drawn, leaves = stepper.reset(key, number, size)
        numbers, new = index.add(drawn)
        codes.append(drawn[new])
        states.append(take(leaves, new))
        draws.append(numbers)
        if size == 1 or (number + 1 >= least and len(new) <= _RARE * size):
            return Starts(np.concatenate(codes), concatenate(states), np.concatenate(draws))
        repeats = (total := size * (number + 1)) - index.count
        if index.count > limit or (2 * repeats < total and total**2 > 4 * (repeats + 1) * limit):
            break
    raise not_discrete("reset", index.count, stepper)


def _extend(array: np.ndarray, rows: np.ndarray) -> None:
    """Append rows in place, since a large table must not be held twice."""
    array.resize((len(array) + len(rows), *array.shape[1:]), refcheck=False)
    array[len(array) - len(rows) :] = rows


class Table:
    """The states found so far, in order of their distance from a start.

    If the simulator uses the level, a state is listed once for each level on which it occurs.
    A terminal state, and an action that is not allowed, lead back to the same state.

    Attributes:
        levels: The first level on which each state occurs.
        successors: The number of the next state.
        rewards: The mean under each row of the scenarios' weights, or -inf
            if the action is not allowed.
        largest_reward: The largest size of any one step's reward.
        cut: There are states beyond the deepest that are listed.
    """

    levels: Int[np.ndarray, " found"]
    terminal: Bool[np.ndarray, " expanded"]
    successors: Int[np.ndarray, "expanded A K"]
    rewards: Float[np.ndarray, "expanded A samples"]

    def __init__(
        self,
        stepper: Stepper,
        starts: Starts,
        scenarios: Scenarios,
        limit: int,
        seeds: Starts | None = None,
    ) -> None:
        """At most `limit` states are expanded. `seeds` are listed on every level."""
        self.limit, self._seeds = limit, seeds
        self.stepper, self.scenarios, self.start_draws = stepper, scenarios, starts.draws
        (samples, count), actions = scenarios.weights.shape, len(stepper.actions)
        self._index, self.levels = StateIndex(), np.zeros(len(starts.codes), np.int32)
        numbers, rows = self._index.add(starts.codes)
        self.states, self.start_draws = take(starts.states, rows), numbers[starts.draws]
        self.successors = np.zeros((0, actions, count), np.int32)
        self.rewards = np.zeros((0, actions, samples), stepper.facts.signature.dtype)
        self.terminal, self.cut, self.largest_reward = np.zeros(0, bool), False, 0.0
        self.observations: list[np.ndarray] = []

    @property
    def expanded(self) -> int:
        return len(self.terminal)

    @property
    def found(self) -> int:
        return len(self.levels)

    @property
    def complete(self) -> bool:
        return self.expanded == self.found

    def expand(self, deepest: float = np.inf) -> Iterator[None]:
        """Expand states until none is left, or the limit or `deepest` is reached. Yield often.

        It raises `Unsuitable` as soon as so many wait that the rest cannot be left out.
        """
        stepper, limit = self.stepper, self.limit
        (_, actions, scenarios), before = self.successors.shape, stepper.steps
        size = max(stepper.steps_a_call // scenarios // (1 if stepper.shares_draws else actions), 1)
        size = max(size // 16, 1) if stepper.facts.on_host else size
        seeded = -1
        while not self.complete and self.expanded < limit:
            level = self.levels[self.expanded]
            if level >= deepest:
                break
            if self._seeds is not None and self.levels[-1] == level > seeded:
                self._add(self._seeds.codes, self._seeds.states, seeded := int(level))
            layer_end = int(np.searchsorted(self.levels, level, "right"))
            self._expand(self.expanded, min(self.expanded + size, layer_end, limit), int(level))
            # Where states never meet again, a budget would be gone before the limit is reached.
            taken = stepper.steps - before
            tree = taken > stepper.budget / 20 and self.found > 0.75 * taken
            if self.found > 1.5 * limit or tree or (self.found > limit and stepper.facts.timed):
                raise too_many(self.found, limit, stepper)
            yield

    def pairs(self, rng: np.random.Generator, count: int) -> Pairs:
        """Return up to `count` of the expanded states with an allowed action, in random order."""
        allowed = np.isfinite(self.rewards[..., 0]) & ~self.terminal[:, None]
        listed = np.flatnonzero(allowed)
        chosen = rng.choice(listed, min(count, len(listed)), replace=False)
        return self._pairs(*np.divmod(chosen, allowed.shape[1]))

    def live_states(self) -> Starts:
        """Return each state that is not terminal once, whatever its levels."""
        codes = self._index.codes - self._on_level(np.zeros(1, np.uint64), self.levels)
        live = np.flatnonzero(~self.terminal)
        rows = live[np.unique(codes[live], return_index=True)[1]]
        return Starts(codes[rows], take(self.states, rows), rows[:0])

    def share_missing(self, pairs: Pairs, codes: UInt64[np.ndarray, "n K"]) -> float:
        """Return the share of these next states that should be listed and are not."""
        numbers = self._index.find(self._on_level(codes, pairs.levels[:, None] + 1).ravel())
        needed = pairs.levels[:, None] + 1 < self._depth()
        return float(np.mean((numbers.reshape(codes.shape) < 0) & needed))

    def _pairs(self, rows: np.ndarray, actions: np.ndarray) -> Pairs:
        return Pairs(self.levels[rows], take(self.states, rows), actions)

    def _depth(self) -> float:
        """Return the level from which newly found states no longer matter."""
        sim = self.stepper.sim
        return sim.horizon or (np.inf if sim.average else steps_until(sim, _WEIGHT_LEFT))

    def _on_level(self, codes: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return the codes of states on these levels, if the simulator tells levels apart."""
        if not self.stepper.facts.timed:
            return codes
        return codes + levels.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)

    def _expand(self, first: int, end: int, level: int) -> None:
        terminal, allowed = self._inspect(first, end, level)
        successors = np.empty((*allowed.shape, self.successors.shape[2]), np.int32)
        successors[:] = np.arange(first, end)[:, None, None]
        rewards = np.full((*allowed.shape, self.rewards.shape[2]), -np.inf)
        rewards[terminal] = 0
        rows, actions = np.nonzero(allowed)
        groups = (
            [actions == it for it in np.unique(actions)]
            if self.stepper.shares_draws
            else [slice(None)]
        )
        for at in [(rows[it], actions[it]) for it in groups if len(rows)]:
            successors[at], rewards[at] = self._step(first + at[0], at[1], level)
        _extend(self.successors, successors)
        _extend(self.rewards, rewards)
        _extend(self.terminal, terminal)

    def _step(self, rows: np.ndarray, actions: np.ndarray, level: int) -> tuple[np.ndarray, ...]:
        """List the next states of these pairs. Return their numbers, and the mean rewards."""
        stepper, turn = self.stepper, level * self.stepper.facts.timed
        noise = [variants[turn % len(variants)] for variants in self.scenarios.noise]
        rewards, codes, states = stepper.step(
            self._pairs(rows, actions), noise, stepper.shares_draws
        )
        shape = codes.shape
        self.largest_reward = max(self.largest_reward, float(rewards.max()), -float(rewards.min()))
        if level + 1 < self._depth():
            numbers = self._add(codes, states, level + 1)
        else:
            numbers = self._index.find(self._on_level(codes, np.array([level + 1])).ravel())
            self.cut |= bool((numbers < 0).any())
            numbers = np.where(numbers < 0, np.repeat(rows, shape[1]), numbers)
        return numbers.reshape(shape), rewards.astype(float) @ self.scenarios.weights.T

    def _add(self, codes: np.ndarray, states: Leaves, level: int) -> np.ndarray:
        """List those of the states that are new, and return the numbers of all."""
        numbers, new = self._index.add(self._on_level(codes, np.array([level])).ravel())
        for listed, leaf in zip(self.states, states, strict=True):
            _extend(listed, leaf[np.unravel_index(new, codes.shape)])
        _extend(self.levels, np.full(len(new), level))
        return numbers

    def _inspect(self, first: int, end: int, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Return which states are terminal, and which actions are to be stepped."""
        states = take(self.states, np.arange(first, end))
        terminal, allowed, seen = self.stepper.inspect(self.levels[first:end], states)

        def where(faulty: np.ndarray) -> str:
            state = self.stepper.describe(take(states, faulty.argmax()))
            return f"at level {level}, in the state {state}"

        if (stuck := ~terminal & ~allowed.any(axis=1)).any():
            raise nothing_allowed(where(stuck), self.stepper.sim)
        if (broken := ~terminal & ~np.isfinite(seen).all(axis=1)).any():
            raise not_finite(where(broken))
        self.observations.append(seen)
        return terminal, allowed & ~terminal[:, None]
