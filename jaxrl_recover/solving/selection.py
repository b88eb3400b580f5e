"""Policy selection and evaluation: paired episodes compare candidates, and fresh ones value one."""

import dataclasses
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled, concurrently, pytree, replace
from jaxrl_recover.actions import Finite, sample_many
from jaxrl_recover.inputs import promoted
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
from jaxrl_recover.solving.settings import EvaluatorSettings

Returns: TypeAlias = Float[np.ndarray, " episodes"]

_MAX_BATCH_BYTES = 2**26
_RANDOM = -1  # Among the numbers of the constant baselines, it stands for the random policy.


def steps_per_episode(sim: Simulator) -> int:
    """Return the length of an episode, even one that is too long to play."""
    return episode_length(sim) if sim.horizon or sim.average else steps_until(sim, WEIGHT_LEFT)


class EpisodeCounts(NamedTuple):
    """How many episodes are played. All run in batches of one size, which share one program.

    Attributes:
        selection_batches: The batches on which each candidate is compared.
        evaluation_batches: The batches that measure the selected policy's value.
        min_length: The fewest steps of an endless episode.
    """

    batch_size: int
    selection_batches: int
    evaluation_batches: int
    min_length: int = 0

    @classmethod
    def of(
        cls, sim: Simulator, facts: Facts, budget: int | None, settings: EvaluatorSettings
    ) -> "EpisodeCounts":
        """Return the counts that suit the problem's randomness, its size and the budget."""
        if not (facts.noisy or facts.random_start):
            longest = (budget or 2**30) // settings.batches_per_budget // 2
            return cls(2, 1, 1, min(deep_length(sim), longest))
        length, state_bytes = steps_per_episode(sim), facts.signature.bytes
        affordable = math.inf if budget is None else budget / settings.batches_per_budget / length
        speed = min(1, settings.cheap_state_bytes / state_bytes)
        by_time = speed * settings.batch_steps / (1 + sim.average) / length
        limit = min(max(by_time, settings.long_batch_size), _MAX_BATCH_BYTES / state_bytes)
        size = int(max(min(settings.batch_size, affordable, limit), 2))
        wanted = min(speed * settings.selection_steps / length, settings.selection_episodes)
        batches = max(int(min(wanted, affordable) / size), 1) if facts.noisy else 1
        merged = min(at_once(1), batches)  # An accelerator plays several of a CPU's batches as one.
        size, batches = size * merged, batches // merged
        return cls(size, batches, batches * (8 if affordable < settings.batch_size else 4))


class PolicyCandidate(NamedTuple):
    """A policy that takes part in the selection.

    Attributes:
        method: The name of the method that found the policy, or "start".
        returns: Its returns on the selection episodes, or None until it is compared with another.
        bounds: The `MethodState.bounds` that its method gave with it.
        doubt_flags: Its method's doubts.
    """

    policy: LearnedPolicy
    method: str
    returns: Returns | None = None
    bounds: Float[np.ndarray, "samples columns"] | str | None = None
    doubt_flags: int = 0


class Measurement(NamedTuple):
    """What fresh episodes show of the selected policy.

    Attributes:
        predicted: The policy's own estimate of the value of the start states.
        region: A low, the median and a high quantile of each entry of the observations.
        action: One action that the policy took.
        cut_short: Whether the episodes ended before their discounted rewards died out.
    """

    returns: Returns
    predicted: float
    region: Float[np.ndarray, "3 entries"]
    action: Shaped[np.ndarray, "*action"]
    cut_short: bool
    visited: Visited | None


@dataclasses.dataclass
class PolicyEvaluator:
    """Plays policies, and counts the steps that this takes.

    Attributes:
        key: Draws the selection episodes, so every candidate meets the same starts and noise.
    """

    key: jax.Array
    sim: Simulator
    signature: Signature
    counts: EpisodeCounts
    settings: EvaluatorSettings
    steps: int = 0

    def cost(self, batches: int) -> int:
        """Return the most steps that this many batches take."""
        length = max(steps_per_episode(self.sim), self.counts.min_length)
        return batches * self.counts.batch_size * length

    def returns(self, policy: Policy, strict: bool = True) -> Returns:
        """Return the policy's returns on the selection episodes. If `strict`, a NaN raises."""
        batches = self._play(
            self.key, self.sim, policy, self.counts.selection_batches, strict=strict
        )
        return np.concatenate([batch.returns for batch in batches])

    def with_returns(self, candidate: PolicyCandidate) -> PolicyCandidate:
        """Return the candidate with its returns, playing it only if it has none yet."""
        if candidate.returns is not None:
            return candidate
        return candidate._replace(returns=self.returns(candidate.policy))

    def best_of(self, candidates: Sequence[PolicyCandidate]) -> PolicyCandidate:
        """Return the candidate with the highest mean return on the selection episodes."""
        return max(
            map(self.with_returns, candidates),
            key=lambda candidate: np.asarray(candidate.returns, float).mean(),
        )

    def as_learned(self, policy: Policy) -> LearnedPolicy:
        """Wrap a plain function, or another problem's policy, so that a result can hold it."""
        critic = policy if isinstance(policy, LearnedPolicy) else None
        if (
            critic is not None
            and critic.horizon in (None, self.sim.horizon)
            and self._has_same_limits(critic.reader)
        ):
            return critic
        reader = Reader.of(self.sim, self.signature)
        return RulePolicy(reader, as_policy(policy), self.sim.actions, critic, self.sim.horizon)

    def _has_same_limits(self, reader: Reader) -> bool:
        """Return whether a policy's reader holds the very `limits` that the simulator has."""
        limits = reader.allowed.limits if isinstance(reader.allowed, Within) else reader.limits
        if self.sim.limits is None or limits is None:
            return self.sim.limits is None
        limits = traced("limits", limits, LEVEL, self.signature.state)
        both: Any = jax.tree.flatten(self.sim.limits), jax.tree.flatten(limits)
        (arrays, code), (other_arrays, other_code) = both
        return code == other_code and all(map(np.array_equal, arrays, other_arrays))

    def measure(
        self, key: jax.Array, policy: LearnedPolicy, batches: int, deadline: float
    ) -> Measurement:
        """Play fresh episodes. With no batches, play only the beginnings of a few."""
        sim = self.sim if batches else with_horizon(replace(self.sim, average=False), 16)
        played = self._play(key, sim, policy, max(batches, 1), deadline)
        summarised = played[: self.settings.summarised_batches]
        summaries = [_summary(policy, *batch.visits or ()) for batch in summarised]
        values, observations = (np.concatenate(parts) for parts in zip(*summaries, strict=True))
        return Measurement(
            returns=np.concatenate([batch.returns for batch in played])[: None if batches else 0],
            predicted=float(values.mean(dtype=float)),
            region=np.nanquantile(observations, [0.002, 0.5, 0.998], axis=0, method="nearest"),
            action=jax.device_get(played[0].suspects)[1][0],
            cut_short=any(batch.cut_short for batch in played),
            visited=played[0].recorded and Visited.of(played[0].recorded),
        )

    def best_baseline(
        self, key: jax.Array, returns: Returns, action: Shaped[np.ndarray, "*action"]
    ) -> Policy | None:
        """Return the constant or random policy that most surely does well against `returns`.

        The baselines share the first batch of the selection episodes, and `action` is one of the
        constants. The result is None if they lose every episode.
        """
        actions, count = self.sim.actions, self.settings.constant_baselines
        if isinstance(actions, Finite):
            rows = np.linspace(0, len(actions.array) - 1, min(len(actions.array), count))
            constants = np.asarray(actions.array)[rows.round().astype(int)]
        else:
            constants = np.asarray(_constants(key, self.sim, count, self.signature.dtype))
        constants = np.concatenate([action[None], constants], dtype=constants.dtype)
        numbers = _RANDOM + np.arange(self.counts.batch_size) % (len(constants) + 1)

        def baselines(numbers: Int[np.ndarray, " n"]) -> Policy:
            arrays = jax.device_put((constants[numbers], numbers == _RANDOM))
            return _Baselines(key, self.sim, *arrays)

        # A constant action may well overflow, or reach a utility of -inf.
        (played,) = self._play(self.key, self.sim, baselines(numbers), 1, strict=False)
        earned = np.nan_to_num(played.returns, nan=-1e30, neginf=-1e30)
        gains = earned - returns[: len(numbers)].astype(float)
        if np.all(gains < 0):
            return None
        groups = [gains[numbers == number] for number in np.unique(numbers)]
        lower_bounds = [group.mean() - 2 * group.std() / len(group) ** 0.5 for group in groups]
        return baselines(np.full_like(numbers, _RANDOM + np.argmax(lower_bounds)))

    def _play(
        self,
        key: jax.Array,
        sim: Simulator,
        policy: Policy,
        batches: int,
        deadline: float = math.inf,
        strict: bool = True,
    ) -> list[Played]:
        """Play the first batch, and as many of the others as can begin before the deadline."""

        def play_batch(key: jax.Array) -> Played | None:
            if played and time.monotonic() > deadline:
                return None
            batch = play(
                key,
                sim,
                policy,
                self.counts.batch_size,
                keep_visits=True,
                least=self.counts.min_length,
                extend=strict,
                record=Visited.size(self.sim, self.signature, self.counts.batch_size),
            )
            return batch._replace(returns=np.asarray(batch.returns))  # type: ignore[arg-type]

        first, *others = split_key(key, batches)
        played: list[Played] = []
        played += filter(None, [play_batch(first)])  # It compiles, which two threads would both do.
        played += filter(None, concurrently(play_batch, others, count_threads(sim)))
        self.steps += sum(int(np.asarray(batch.steps).sum(dtype=np.int64)) for batch in played)
        for broken, actions in jax.device_get([batch.suspects for batch in played]):
            if strict and broken.any():
                level = broken.argmax()
                raise not_finite(f"at level {level}, for the action {actions[level]}")
        return played


def split_key(key: jax.Array, count: int) -> list[jax.Array]:
    """Return keys of the default kind. NumPy draws them, since `split` compiles for each count."""
    shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    bits = host_generator(key).integers(2**32, size=(count, *shape), dtype=np.uint32)
    return list(map(jax.random.wrap_key_data, bits))


def score(returns: Returns, others: Returns | None) -> Score:
    """Compare a policy's returns with another policy's on the same episodes."""
    mean, deviation = float(returns.mean(dtype=float)), float(returns.std(dtype=float))
    if others is None:
        return Score(mean, deviation, math.inf, 0.0)
    gains = returns.astype(float) - others
    return Score(mean, deviation, float(gains.mean()), float(gains.std(ddof=1)) / len(gains) ** 0.5)


@compiled(level=0)
def _summary(
    policy: LearnedPolicy, starts: State, levels: Int[Array, " n"], visited: State
) -> tuple[Float[Array, " n"], Float[Array, "n entries"]]:
    """Return the policy's value of each start, and the observation of each visited state."""
    reader, first = policy.reader, jnp.int32(0)
    values = jnp.where(reader.ended(first, starts), 0, policy.values(first, starts))
    observe = jax.vmap(partial(observation, reader.observe, dtype=reader.dtype))
    return values, observe(jnp.zeros_like(levels) if policy.horizon is None else levels, visited)


@compiled("count", "dtype", level=0)
def _constants(
    key: jax.Array, sim: Simulator, count: int, dtype: np.dtype
) -> Shaped[Array, "count dim"]:
    """Return the action nearest to zero, the two extreme actions, and random actions."""
    drawn = sample_many(key, sim.actions, count - 3, dtype)
    far = jnp.ones(drawn.shape[1:], dtype) * 1e6 * jnp.abs(drawn).max().astype(dtype)
    special = jax.vmap(sim.actions.project)(jnp.stack([0 * far, far, -far]))
    return jnp.vstack(promoted(special, drawn))


@pytree
class _Baselines(BatchPolicy):
    """A policy under which each episode of a batch repeats its own action, or acts at random."""

    key: jax.Array
    sim: Simulator
    constants: Shaped[Array, "n ..."]
    is_random: Bool[Array, " n"]

    def __call__(self, h: int | Int[Array, ""], state: State) -> Shaped[Array, "*action"]:
        return self.constants[0]

    def actions(self, h: Int[Array, ""], states: State) -> Shaped[Array, "n ..."]:
        key, dtype = jax.random.fold_in(self.key, h), self.constants.dtype
        drawn = sample_many(key, self.sim.actions, len(self.is_random), dtype)
        actions = jax.vmap(choose)(self.is_random, drawn, self.constants)
        level = jnp.zeros_like(h) if self.sim.horizon is None else h
        return permitted(self.sim, level, states, actions)
