"""The plan of a run: its sizes, and cycles of training, each twice as long as the last."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.mdp.simulator import Simulator, steps_until
from jaxrl_recover.solving.method import Unsuitable
from jaxrl_recover.solving.pathwise.continuity import WINDOWS
from jaxrl_recover.solving.pathwise.episodes import BLOCK, Shapes, TrainingProblem
from jaxrl_recover.solving.pathwise.training import Schedule

ROUND = 8  # Updates for each probe.
_EPISODES = 12  # A batch is a multiple of this, so that it divides into trios and groups.
_BATCH_STEPS, _LARGEST_BATCH = 1728, 384
_LONGEST, _WINDOW_NUMBERS = 16, 2**21
_FIRST_CYCLE, _SHORTEST_CYCLE = 256, 32
_MOST_NUMBERS = 2**28  # In the stored steps of one batch.
_WORK = 5e11  # Steps times their cost. It is a few minutes on one core, if no budget is given.
_STEP_COST = 25_000  # What any step costs on a CPU, where a weight of the network costs 2.


class Allowance(NamedTuple):
    """How much training a run gets."""

    first: int  # Updates in the first cycle.
    rounds: int  # In a step of the method.
    steps: float | jax.Array  # After these, more are not worth the wait.
    budget: float  # These are never passed.
    rate: float = 0.0  # Of the first cycle.
    cycles: int = 0  # The most.


def sized(
    sim: Simulator,
    shapes: Shapes,
    weights: int,
    batch: int | None,
    budget: int | None,
    patience: float,
) -> tuple[Shapes, Allowance]:
    """Return the shapes with their sizes, and the allowance, for a network of so many weights."""
    numbers = sum(it.size for it in shapes.leaves) + 2 * shapes.leaves[-1].size
    window, limit = sim.horizon or 4 * BLOCK, budget or math.inf
    wanted = batch or np.clip(
        min(_BATCH_STEPS, 2**17 / numbers) / window, 3 * _EPISODES, _LARGEST_BATCH
    )
    wanted = min(wanted, limit / (4 * _FIRST_CYCLE * window), _MOST_NUMBERS / (numbers * window))
    count = _EPISODES * max(int(wanted) // _EPISODES, 1)
    if count * numbers * window > _MOST_NUMBERS:
        raise Unsuitable(
            "it keeps whole episodes, so the horizon times the numbers in a state and three "
            f"actions must be at most {_MOST_NUMBERS // count:,}; got {window:,} times {numbers:,}"
        )
    least = count * window * (2 * WINDOWS + ROUND + 2 * _SHORTEST_CYCLE)
    if limit < least:
        raise Unsuitable(
            f"budget must be at least {least:,} steps, got {budget:,}", least_budget=least
        )

    blocks = min(_LONGEST, _WINDOW_NUMBERS / (count * numbers * 2 * BLOCK))
    blocks = min(max(blocks, 4), limit / (4 * _FIRST_CYCLE * count * 2 * BLOCK))
    if sim.discount < 1:
        blocks = min(blocks, steps_until(sim, 1e-3) / BLOCK + 1)
    usual = _WORK / (_STEP_COST + 2 * weights)
    steps = budget or patience * usual
    updates = min(steps, (limit - least / 2) * ROUND / (ROUND + 1)) / (count * window)
    first = ROUND * int(np.clip(updates / 3, _SHORTEST_CYCLE, _FIRST_CYCLE) // ROUND)
    rounds = int(np.clip(usual / 100 / (ROUND * count * window), 1, 16))
    shapes = dataclasses.replace(shapes, batch=count, blocks=max(int(blocks), 2))
    return shapes, Allowance(first, rounds, max(steps, 3.5 * first * count * window), limit)


def schedule_of(
    task: TrainingProblem,
    allowance: Allowance,
    cycle: jax.Array,
    by_differences: jax.Array,
    taken: jax.Array,
    lookahead: jax.Array,
    stalled: jax.Array,
) -> Schedule:
    """Return the schedule of a cycle, after `taken` steps. With no updates, the work is over.

    The jitter smooths kinks and dead zones at first, and again if the last cycle `stalled`.
    Differences need it throughout.
    """
    longest, number = jnp.minimum(2 << 2 * cycle, task.blocks), cycle.astype(float)
    growth, stretch = 2**number, jnp.where(by_differences, 2.0, 1.0)

    def updates_within(steps: float | jax.Array, lookahead: jax.Array) -> jax.Array:
        windows = (steps - taken.astype(float)) / jnp.asarray(
            task.batch * task.window(lookahead), float
        ) - WINDOWS
        return windows * ROUND / (ROUND + 1)

    left = jnp.minimum(
        updates_within(allowance.steps, lookahead), updates_within(allowance.budget, longest)
    )
    wanted = allowance.first * growth * stretch
    # A cycle takes what would be too little for the next, and none is run in part.
    too_few = left < jnp.minimum(wanted / 2, _SHORTEST_CYCLE * growth)
    updates = jnp.select([too_few, left < 2 * wanted], [0, left], wanted)
    jitter = jnp.where((cycle == 0) | stalled, 0.5, 0.2 / growth)
    jitter = jnp.where(by_differences, 0.7 * 0.6**number, jitter)
    numbers = (
        allowance.rate * 0.7**number / stretch,
        jitter,
        jnp.where(by_differences, 0.5 * jitter, 0),
        jnp.select([cycle == 0, cycle == 1], [0.7, 0.4], 0.0),
        jnp.where(by_differences, 0.01, 0.05),
    )
    updates = ROUND * (updates // ROUND).astype(jnp.int32)
    floats = (jnp.asarray(it, task.dtype) for it in numbers)
    return Schedule._make((updates, *floats, longest, by_differences, jnp.bool_(True), cycle > 0))


def preparation(
    task: TrainingProblem, updates: int, rate: float, jitter: float, pace: float
) -> Schedule:
    """Return the schedule of updates that come before the first cycle, and do not seek reward."""
    numbers = np.array([rate, jitter, jitter, 1, pace], task.dtype)
    fields = np.int32(2 * updates), *numbers, np.int32(2), *[np.False_] * 3
    return jax.device_put(Schedule._make(fields))
