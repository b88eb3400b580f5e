"""The plan of a run: its sizes, and cycles of training, each twice as long as the last."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover.mdp.simulator import Simulator, steps_until
from jaxrl_recover.solving.method import Unsuitable
from jaxrl_recover.solving.pathwise.problem import BLOCK, TrainingProblem, TrainingSpec
from jaxrl_recover.solving.pathwise.settings import Sizing

_BATCH_MULTIPLE = 12  # A batch must divide into the probes' triples and the differences' groups.
_MOST_NUMBERS = 2**28  # The stored steps of one batch hold no more numbers.


class CycleSchedule(NamedTuple):
    """The settings of one cycle, over which the learning rate falls to zero.

    Attributes:
        exploration: The deviation of the exploration noise at the start.
        final_exploration: That deviation once it has decayed.
        scaling_share: The share of the cycle in which the actor's scales follow the episodes.
        scaling_rate: The share of the way that the scales move in each update.
        longest_lookahead: The most blocks that an endless problem may look ahead.
        by_differences: The gradient is estimated by differences, and not through the simulator.
        may_roll_back: Training returns to an earlier actor if the rewards collapse.
        trained: The actor has had an earlier cycle.
    """

    updates: Int[Array, ""]
    rate: Float[Array, ""]
    exploration: Float[Array, ""]
    final_exploration: Float[Array, ""]
    scaling_share: Float[Array, ""]
    scaling_rate: Float[Array, ""]
    longest_lookahead: Int[Array, ""]
    by_differences: Bool[Array, ""]
    may_roll_back: Bool[Array, ""]
    trained: Bool[Array, ""]

    def elapsed(self, updates: Int[Array, ""]) -> Float[Array, ""]:
        """Return the share of the cycle that has passed after so many updates."""
        return (updates / self.updates).astype(self.rate.dtype)

    def rate_share(self, updates: Int[Array, ""], warm_up: int) -> Float[Array, ""]:
        """Return the share of its peak that the learning rate has after so many updates."""
        share = jnp.minimum((updates + 1) / warm_up, 1 - updates / self.updates)
        return jnp.maximum(share, 0).astype(self.rate.dtype)


class TrainingBudget(NamedTuple):
    """How much training a run gets.

    Attributes:
        first_cycle: The updates in the first cycle.
        shortest_cycle: The fewest updates that are worth a first cycle.
        probe_period: The updates in a round, which ends with a probe.
        rounds: The rounds in one step of the method.
        soft_limit: The simulator steps after which more are not worth the wait.
        hard_limit: The simulator steps that are never exceeded.
        rate: The first cycle's learning rate.
        cycles: The most cycles.
    """

    first_cycle: int
    shortest_cycle: int
    probe_period: int
    rounds: int
    soft_limit: Float[Array, ""] | float
    hard_limit: float
    rate: float = 0.0
    cycles: int = 0


def choose_sizes(
    sim: Simulator,
    spec: TrainingSpec,
    sizing: Sizing,
    weights: int,
    batch: int | None,
    budget: int | None,
    patience: float,
) -> tuple[TrainingSpec, TrainingBudget]:
    """Return the spec with its sizes, and the training budget, for an actor of so many weights."""
    numbers = sum(leaf.size for leaf in spec.leaves) + 2 * spec.leaves[-1].size
    window, limit = sim.horizon or 4 * BLOCK, budget or math.inf
    period, shortest = sizing.probe_period, sizing.shortest_cycle
    update_limit = limit / (4 * sizing.first_cycle)
    wanted = batch or np.clip(
        min(sizing.batch_steps, 2**17 / numbers) / window, 3 * _BATCH_MULTIPLE, sizing.largest_batch
    )
    wanted = min(wanted, update_limit / window, _MOST_NUMBERS / (numbers * window))
    count = _BATCH_MULTIPLE * max(int(wanted) // _BATCH_MULTIPLE, 1)
    if count * numbers * window > _MOST_NUMBERS:
        raise Unsuitable(
            "it keeps whole episodes, so the horizon times the numbers in a state and three "
            f"actions must be at most {_MOST_NUMBERS // count:,}; got {window:,} times {numbers:,}"
        )
    least = count * window * (2 * spec.gradient_test.windows + period + 2 * shortest)
    if limit < least:
        raise Unsuitable(
            f"budget must be at least {least:,} steps, got {budget:,}", least_budget=least
        )

    blocks = max(sizing.window_numbers / (count * numbers * 2 * BLOCK), 4)
    blocks = min(blocks, sizing.longest_lookahead, update_limit / (count * 2 * BLOCK))
    if sim.discount < 1:
        blocks = min(blocks, steps_until(sim, 1e-3) / BLOCK + 1)
    usual_steps = sizing.work / (sizing.step_cost + 2 * weights)
    steps = budget or patience * usual_steps
    updates = min(steps, (limit - least / 2) * period / (period + 1)) / (count * window)
    first = period * int(np.clip(updates / 3, shortest, sizing.first_cycle) // period)
    rounds = int(np.clip(usual_steps / 100 / (period * count * window), 1, 16))
    soft_limit = max(steps, 3.5 * first * count * window)
    spec = dataclasses.replace(spec, batch_size=count, blocks=max(int(blocks), 2))
    return spec, TrainingBudget(first, shortest, period, rounds, soft_limit, limit)


def cycle_schedule(
    problem: TrainingProblem,
    budget: TrainingBudget,
    cycle: Int[Array, ""],
    by_differences: Bool[Array, ""],
    steps_taken: Int[Array, ""],
    lookahead: Int[Array, ""],
    stalled: Bool[Array, ""],
) -> CycleSchedule:
    """Return the schedule of a cycle. One with no updates means that the work is over.

    Exploration smooths kinks and dead zones at first, and again if the last cycle `stalled`.
    Differences need it throughout.
    """
    longest, number = jnp.minimum(2 << 2 * cycle, problem.spec.blocks), cycle.astype(float)
    growth, stretch = 2**number, jnp.where(by_differences, 2.0, 1.0)
    period = budget.probe_period

    def updates_within(limit: float | jax.Array, lookahead: jax.Array) -> jax.Array:
        steps_each = jnp.asarray(problem.batch_size * problem.window_steps(lookahead), float)
        windows = (limit - steps_taken.astype(float)) / steps_each
        return (windows - problem.spec.gradient_test.windows) * period / (period + 1)

    left = jnp.minimum(
        updates_within(budget.soft_limit, lookahead), updates_within(budget.hard_limit, longest)
    )
    wanted = budget.first_cycle * growth * stretch
    # A cycle takes what would be too little for the next, and none is run in part.
    too_few = left < jnp.minimum(wanted / 2, budget.shortest_cycle * growth)
    updates = jnp.select([too_few, left < 2 * wanted], [0, left], wanted)
    exploration = jnp.where((cycle == 0) | stalled, 0.5, 0.2 / growth)
    exploration = jnp.where(by_differences, 0.7 * 0.6**number, exploration)
    floats = {
        "rate": budget.rate * 0.7**number / stretch,
        "exploration": exploration,
        "final_exploration": jnp.where(by_differences, 0.5 * exploration, 0),
        "scaling_share": jnp.select([cycle == 0, cycle == 1], [0.7, 0.4], 0.0),
        "scaling_rate": jnp.where(by_differences, 0.01, 0.05),
    }
    return CycleSchedule(
        updates=period * (updates // period).astype(jnp.int32),
        longest_lookahead=longest,
        by_differences=by_differences,
        may_roll_back=jnp.bool_(True),
        trained=cycle > 0,
        **{name: jnp.asarray(value, problem.dtype) for name, value in floats.items()},
    )


def pretraining_schedule(
    problem: TrainingProblem, updates: int, rate: float, exploration: float, scaling_rate: float
) -> CycleSchedule:
    """Return the schedule of updates that come before the first cycle, and do not seek reward."""
    floats = np.array([rate, exploration, exploration, 1, scaling_rate], problem.dtype)
    fields = np.int32(2 * updates), *floats, np.int32(2), *[np.False_] * 3
    return jax.device_put(CycleSchedule._make(fields))
