"""Episodes that compare policies in pairs, and that measure the one chosen."""

import dataclasses
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled, concurrently, pytree, replace
from jaxrl_recover.actions import Finite, sample_many
from jaxrl_recover.mdp.evaluate import WEIGHT_LEFT, Played, deep_length, episode_length, play
from jaxrl_recover.mdp.limits import Within
from jaxrl_recover.mdp.rollouts import permitted
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    BatchPolicy,
    Policy,
    Signature,
    Simulator,
    State,
    as_policy,
    count_threads,
    not_finite,
    steps_until,
    with_horizon,
)
from jaxrl_recover.mdp.traced import traced
from jaxrl_recover.numerics.arrays import choose, host_generator
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.listing import Visited
from jaxrl_recover.solving.method import Score
from jaxrl_recover.solving.policy import LearnedPolicy, Reader, RulePolicy, observation

_BATCH, _BATCH_STEPS, _BATCH_BYTES = 1024, 2**20, 2**26
_COMPARING_STEPS, _MOST_EPISODES, _CHEAP_BYTES = 2**19, 2**15, 2**8
_BATCHES_A_BUDGET, _SUMMARISED = 100, 4
_CONSTANTS, _FEW_EPISODES = 15, 32
LONGEST_EPISODE = 2**18  # That is played if a method has measured its own policy.


def steps_an_episode(sim: Simulator) -> int:
    """Return the length of an episode, even one that is too long to play."""
    return episode_length(sim) if sim.horizon or sim.average else steps_until(sim, WEIGHT_LEFT)


class EpisodeCounts(NamedTuple):
    """Episodes run in batches of one size, so that they share one program."""

    batch: int
    comparing: int  # Batches for each policy that is compared.
    measuring: int  # Batches for the value.
    least: int = 0  # Steps of an endless episode.

    @classmethod
    def of(cls, sim: Simulator, facts: Facts, budget: int | None) -> "EpisodeCounts":
        if not (facts.noisy or facts.random_start):
            return cls(2, 1, 1, min(deep_length(sim), (budget or 2**30) // _BATCHES_A_BUDGET // 2))
        length = steps_an_episode(sim)
        affordable = math.inf if budget is None else budget / _BATCHES_A_BUDGET / length
        cheap = min(1, _CHEAP_BYTES / facts.signature.bytes)  # Large states take long to step.
        room = max(cheap * _BATCH_STEPS / (1 + sim.average) / length, _FEW_EPISODES)
        room = min(room, _BATCH_BYTES / facts.signature.bytes)
        batch = int(max(min(_BATCH, affordable, room), 2))
        wanted = min(cheap * _COMPARING_STEPS / length, _MOST_EPISODES) if facts.noisy else 0
        comparing = max(int(min(wanted, affordable) / batch), 1)
        joined = min(at_once(1), comparing)
        batch, comparing = batch * joined, comparing // joined
        return cls(batch, comparing, comparing * (8 if affordable < _BATCH else 4))


class Best(NamedTuple):
    """The best policy so far."""

    policy: LearnedPolicy
    method: str
    returns: np.ndarray | None = None  # On the episodes that compare. None until it has a rival.
    bounds: np.ndarray | str | None = None  # Those that its method gave with it.
    doubt_flags: int = 0  # Its method's.


class Measurement(NamedTuple):
    returns: np.ndarray
    predicted: float  # The policy's own value of the starts.
    region: np.ndarray  # (3, m). Quantiles of the observations that it met.
    action: np.ndarray  # One that it took.
    cut_short: bool  # The discounted rewards never died out.
    visited: Visited | None


@dataclasses.dataclass
class Referee:
    """It counts its steps. Every policy is compared on the same starts and noise."""

    key: jax.Array
    sim: Simulator
    signature: Signature
    sizes: EpisodeCounts
    steps: int = 0

    def cost(self, batches: int) -> int:
        """Return the most steps that so many batches take."""
        return batches * self.sizes.batch * max(steps_an_episode(self.sim), self.sizes.least)

    def returns(self, policy: Policy, strict: bool = True) -> np.ndarray:
        """Return those of the episodes that compare policies."""
        played = self._play(self.key, self.sim, policy, self.sizes.comparing, strict=strict)
        return np.concatenate([it.returns for it in played])

    def played(self, best: Best) -> Best:
        """Return it with its returns on the episodes that compare."""
        return best._replace(returns=self.returns(best.policy)) if best.returns is None else best

    def best_of(self, rivals: Sequence[Best]) -> Best:
        return max(map(self.played, rivals), key=lambda it: np.asarray(it.returns, float).mean())

    def as_learned(self, policy: Policy) -> LearnedPolicy:
        """Give a plain function, or another problem's policy, what a result's policy has."""
        critic = policy if isinstance(policy, LearnedPolicy) else None
        if (
            critic is not None
            and critic.horizon in (None, self.sim.horizon)
            and self._keeps_to_limits(critic.reader)
        ):
            return critic
        reader = Reader.of(self.sim, self.signature)
        return RulePolicy(reader, as_policy(policy), self.sim.actions, critic, self.sim.horizon)

    def _keeps_to_limits(self, reader: Reader) -> bool:
        own = reader.allowed.limits if isinstance(reader.allowed, Within) else reader.limits
        if self.sim.limits is None or own is None:
            return self.sim.limits is None
        own = traced("limits", own, LEVEL, self.signature.state)
        both: Any = jax.tree.flatten(self.sim.limits), jax.tree.flatten(own)
        (ours, code), (theirs, other) = both
        return code == other and all(map(np.array_equal, ours, theirs))

    def measure(
        self, key: jax.Array, policy: LearnedPolicy, batches: int, deadline: float
    ) -> Measurement:
        """Play fresh episodes. With no batches, only the beginnings of a few are played."""
        sim = self.sim if batches else with_horizon(replace(self.sim, average=False), 16)
        played = self._play(key, sim, policy, max(batches, 1), deadline)
        summaries = [_summary(policy, *it.visits or ()) for it in played[:_SUMMARISED]]
        values, seen = (np.concatenate(it) for it in zip(*summaries, strict=True))
        action = jax.device_get(played[0].suspects)[1][0]
        returns = np.concatenate([it.returns for it in played])[: None if batches else 0]
        region = np.nanquantile(seen, [0.002, 0.5, 0.998], axis=0, method="nearest")
        cut_short = any(it.cut_short for it in played)
        visited = played[0].recorded and Visited.of(played[0].recorded)
        predicted = float(values.mean(dtype=float))
        return Measurement(returns, predicted, region, action, cut_short, visited)

    def best_baseline(self, key: jax.Array, returns: np.ndarray, own: np.ndarray) -> Policy | None:
        """Return the constant or random policy that most surely does well against `returns`.

        They share the first batch of the episodes that compare. `own` is one of the constants.
        The result is None if they lose every episode.
        """
        actions = self.sim.actions
        if isinstance(actions, Finite):
            rows = np.linspace(0, len(actions.array) - 1, min(len(actions.array), _CONSTANTS))
            constants = np.asarray(actions.array)[rows.round().astype(int)]
        else:
            constants = np.asarray(_constants(key, self.sim, self.signature.dtype))
        constants = np.concatenate([own[None], constants], dtype=constants.dtype)
        kinds = np.arange(self.sizes.batch) % (len(constants) + 1) - 1

        def baseline(kinds: np.ndarray) -> Policy:
            return _Baselines(key, self.sim, *jax.device_put((constants[kinds], kinds < 0)))

        # A constant action may well overflow, or reach a utility of -inf.
        (played,) = self._play(self.key, self.sim, baseline(kinds), 1, strict=False)
        gains = np.nan_to_num(played.returns, nan=-1e30, neginf=-1e30) - returns[
            : len(kinds)
        ].astype(float)
        if np.all(gains < 0):
            return None
        by_kind = [gains[kinds == it] for it in np.unique(kinds)]
        least = [it.mean() - 2 * it.std() / len(it) ** 0.5 for it in by_kind]
        return baseline(np.full_like(kinds, np.argmax(least) - 1))

    def _play(
        self,
        key: jax.Array,
        sim: Simulator,
        policy: Policy,
        batches: int,
        deadline: float = math.inf,
        strict: bool = True,
    ) -> list[Played]:
        def batch(key: jax.Array) -> Played | None:
            if played and time.monotonic() > deadline:
                return None
            found = play(
                key,
                sim,
                policy,
                self.sizes.batch,
                keep_visits=True,
                least=self.sizes.least,
                extend=strict,
                record=Visited.size(self.sim, self.signature, self.sizes.batch),
            )
            return found._replace(returns=np.asarray(found.returns))  # type: ignore[arg-type]

        first, *others = split_key(key, batches)
        played: list[Played] = []
        played += filter(None, [batch(first)])  # It compiles, which two threads would both do.
        played += filter(None, concurrently(batch, others, count_threads(sim)))
        self.steps += sum(int(np.asarray(it.steps).sum(dtype=np.int64)) for it in played)
        for broken, actions in jax.device_get([it.suspects for it in played]):
            if strict and broken.any():
                raise not_finite(
                    f"at level {broken.argmax()}, for the action {actions[broken.argmax()]}"
                )
        return played


def split_key(key: jax.Array, count: int) -> list[jax.Array]:
    """Return keys of the default kind. NumPy draws them, since `split` compiles for each count."""
    shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    bits = host_generator(key).integers(2**32, size=(count, *shape), dtype=np.uint32)
    return list(map(jax.random.wrap_key_data, bits))


def score(returns: np.ndarray, others: np.ndarray | None) -> Score:
    """Compare a policy's returns with another's on the same episodes."""
    mean, deviation = float(returns.mean(dtype=float)), float(returns.std(dtype=float))
    if others is None:
        return Score(mean, deviation, math.inf, 0.0)
    gains = returns.astype(float) - others
    return Score(mean, deviation, float(gains.mean()), float(gains.std(ddof=1)) / len(gains) ** 0.5)


@compiled(level=0)
def _summary(
    policy: LearnedPolicy, starts: State, levels: jax.Array, visited: State
) -> tuple[jax.Array, ...]:
    """Return the policy's value of each start, and the observation of each visited state."""
    reader, first = policy.reader, jnp.int32(0)
    values = jnp.where(reader.ended(first, starts), 0, policy.values(first, starts))
    see = jax.vmap(partial(observation, reader.observe, dtype=reader.dtype))
    return values, see(jnp.zeros_like(levels) if policy.horizon is None else levels, visited)


@compiled("dtype", level=0)
def _constants(key: jax.Array, sim: Simulator, dtype: np.dtype) -> jax.Array:
    """Return the action nearest to zero, the two extreme ones, and random ones."""
    drawn = sample_many(key, sim.actions, _CONSTANTS - 3, dtype)
    far = jnp.ones(drawn.shape[1:], dtype) * 1e6 * jnp.abs(drawn).max()
    return jnp.vstack([jax.vmap(sim.actions.project)(jnp.stack([0 * far, far, -far])), drawn])


@pytree
class _Baselines(BatchPolicy):
    """Each episode of a batch keeps to its own constant action, or acts at random."""

    key: jax.Array
    sim: Simulator
    constants: jax.Array
    random: jax.Array

    def __call__(self, h: int | jax.Array, state: State) -> jax.Array:
        return self.constants[0]

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        key, dtype = jax.random.fold_in(self.key, h), self.constants.dtype
        drawn = sample_many(key, self.sim.actions, len(self.random), dtype)
        actions = jax.vmap(choose)(self.random, drawn, self.constants)
        level = jnp.zeros_like(h) if self.sim.horizon is None else h
        return permitted(self.sim, level, states, actions)
