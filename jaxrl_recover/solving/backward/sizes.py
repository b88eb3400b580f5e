"""How many episodes, states, draws and units a problem gets, and how they fit a budget."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_recover._device import at_once
from jaxrl_recover.solving.method import Unsuitable

MAX_WIDTH = 128
PILOT_BATCHES = 4
_NUMBERS = 2**27  # The most in one array of states.
_EPISODES = 1024  # In a batch.
_POOL = 4  # States whose transitions are stored, over those that a level is fitted on.
# What a budget gives up, from what matters least: each size in turn shrinks to its floor.
_ECONOMIES = (
    *(("draws", 16), ("passes", 3), ("samples", 2048), ("passes", 2), ("samples", 1024)),
    *(
        ("draws", 4),
        ("samples", 256),
        ("passes", 1),
        ("draws", 2),
        ("action_repeat", 0),
        ("samples", 1),
    ),
)


class ProblemSize(NamedTuple):
    """The size of a problem."""

    horizon: int
    actions: int  # That are tried at each state.
    state_size: int  # The numbers that are kept of a state.

    @property
    def most_samples(self) -> int:
        """The most samples for which all levels' states, and a pool's successors, can be held."""
        return _NUMBERS // (self.state_size * max(self.horizon, 2 * self.actions * _POOL))

    @property
    def least_budget(self) -> int:
        """The steps of the pilot rollouts and their tests, and of a pass with one state a level."""
        return self.horizon * (3 * PILOT_BATCHES + 2 * self.actions)


class Effort(NamedTuple):
    """The sizes that a budget may cut."""

    samples: int
    draws: int  # Of the noise, for each state. It is 1 if there is none.
    passes: int
    action_repeat: bool  # Actions are repeated, and spare transitions are stored.


class Sizes(NamedTuple):
    """The sizes of a run."""

    samples: int  # States that a level is fitted on.
    own: int  # How many of them come from the level itself, and not from the pool.
    pool: int  # States from all levels.
    draws: tuple[int, ...]  # For each pass.
    repeats: int  # 2 if each action is also tried twice in a row, and otherwise 1.
    shared: bool  # The pool's transitions are stored, and serve all usual levels.
    batches: int  # Of exploring episodes, in each pass.

    @property
    def reuses_pilot(self) -> bool:
        """Whether the pilot rollouts are enough for a pass on random episodes."""
        return self.batches <= 2 * PILOT_BATCHES


def batch_size(problem: ProblemSize, samples: int | None, budget: int | None) -> int:
    """Return the episodes that run at once, or refuse a request that cannot be met."""
    horizon, actions, state_size = problem
    if horizon * state_size > (limit := _NUMBERS // (128 * PILOT_BATCHES)):
        raise Unsuitable(
            "solve keeps whole episodes, so the horizon times the numbers in a state must be at "
            f"most {limit:,}; got {horizon:,} times {state_size:,}"
        )
    if (samples or 8) > problem.most_samples:
        raise Unsuitable(
            f"samples must be at most {problem.most_samples:,} to fit in memory, with {horizon:,} "
            f"levels, {actions:,} actions and {state_size:,} numbers in a state; "
            f"got {samples or 8:,}"
        )
    size = min(_EPISODES, _NUMBERS // (PILOT_BATCHES * horizon * state_size))
    if budget is None:
        return size
    if budget < (least := problem.least_budget):
        raise Unsuitable(
            f"budget must be at least {least:,} steps, for one pass over {horizon:,} levels with "
            f"{actions:,} actions tried at each state; got {budget:,}",
            least_budget=least,
        )
    return int(np.clip((budget / horizon - 2 * actions) // (12 * PILOT_BATCHES), 1, size))


def economies(wanted: Effort, fixed_samples: bool) -> Iterator[Effort]:
    """Yield `wanted`, and then ever smaller efforts."""
    yield (effort := wanted)
    for name, floor in _ECONOMIES:
        while getattr(effort, name) > floor and not (name == "samples" and fixed_samples):
            effort = effort._replace(**{name: max(getattr(effort, name) * 7 // 8, floor)})
            yield effort


def sizes_for(effort: Effort, batch: int, own_share: float, shared: bool, repeat: bool) -> Sizes:
    """Return the sizes, if `own_share` of a level's states should be its own."""
    # A multiple of eight can be divided among devices.
    samples = effort.samples if effort.samples < 64 else 8 * math.ceil(effort.samples / 8)
    own = 0 if shared else int(own_share * samples)
    # The first of several passes need only find the states that matter.
    first = max(effort.draws // 4, min(effort.draws, 4)) if effort.passes > 1 else effort.draws
    return Sizes(
        samples=samples,
        own=own,
        pool=samples * (_POOL if shared and effort.action_repeat else 1),
        draws=(first, *[effort.draws] * (effort.passes - 1)),
        repeats=2 if repeat and effort.action_repeat else 1,
        shared=shared,
        batches=max(math.ceil(own / batch), 1 if batch == _EPISODES else 3),
    )


def first_affordable(candidates: list[Sizes], cost: Callable[[Sizes], int], budget: float) -> Sizes:
    """Return the first sizes that the budget pays for, or else the last."""
    return next((sizes for sizes in candidates if cost(sizes) <= budget), candidates[-1])


def pieces_at_once(count: int, size: int = 1) -> int:
    """Return how many of `count` pieces of work the device takes in each call. It divides `count`.

    Each piece is `size` times what a CPU takes at once, so a CPU gets one.
    """
    most = max(at_once(1) // size, 1)
    return max(number for number in range(1, most + 1) if not count % number)
