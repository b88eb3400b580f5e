"""How many episodes, states, draws and units a problem gets, and how they fit a budget."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_recover.solving.backward.labels import SHARING
from jaxrl_recover.solving.backward.pilot import REPLAYS, SURVEY_BATCHES, Pilot

MAX_WIDTH = 128
_NUMBERS = 2**27  # The most in one array of states.
_EPISODES = 1024  # A batch.
_BATCHES = 48  # A budget pays for at least this many, and episodes take under half of it.
_NOISY_STEPS = 2**19  # That compare two policies under noise.
_PASSES, _NOISY_PASSES, _FEW_PASSES = 7, 5, 4
_LEVELS = 3000  # In all passes. A longer horizon gets fewer, though each style keeps its turn.
_WIDTH, _WEIGHTS = 32, 1200
_HOLD = 2  # Steps for which an action is held, to make its small advantage stand out.
_POOL = 4  # A steady simulator's stored states, over a level's samples.
_MOST_DRAWS = 120
_SAMPLES_A_ROW = 64  # Of a table.
_DRAW_WORK = 6e8  # About the most steps of a small simulator in one pass.


class Request(NamedTuple):
    """A problem's shape, and what the user fixed."""

    horizon: int
    options: int  # Actions tried at each state.
    state_size: int
    budget: int | None
    width: int | None
    samples: int | None
    endless: bool = False  # The first level will serve all, so it is fitted on the states of all.
    retries: int = 0  # Earlier policies whose gap was too wide.


class Sizes(NamedTuple):
    samples: int  # States that a level is fitted on.
    pool: int  # States from all levels.
    borrowed: int  # How many of a level's samples come from the pool.
    draws: tuple[int, ...]  # For each pass. The early ones need only find the states.
    spans: tuple[int, ...]  # The steps for which an action is held.
    rechecks: bool  # Stored transitions are compared with those of two more levels.
    width: int
    exploring: int  # Batches a pass.
    comparing: int  # Batches for each candidate policy.
    valuing: int  # Batches at the end.

    @property
    def blends(self) -> list[tuple[float, ...]]:
        """The mixes of the spans' scores that are tried after a pass."""
        return [(1.0,)] if len(self.spans) == 1 else [(1.0, 0.0), (0.5, 0.5), (0.0, 1.0)]


class _Effort(NamedTuple):
    samples: int
    draws: int  # In the last pass.
    passes: int
    lavish: bool  # Actions are held, and a steady simulator has spare states.


def batch_size(request: Request) -> int:
    """The episodes that run at once. A request that cannot be met is refused before any does."""
    horizon, options, state_size, budget, width, samples, *_ = request
    if horizon * state_size > (limit := _NUMBERS // (16 * SURVEY_BATCHES * SHARING)):
        raise ValueError(
            "solve keeps whole episodes, so the horizon times the numbers in a state must be at "
            f"most {limit:,}; got {horizon:,} times {state_size:,}"
        )
    if width is not None and width > MAX_WIDTH:
        raise ValueError(f"width must be at most {MAX_WIDTH}, got {width:,}")
    if (samples or SHARING) > (room := _room(request)):
        raise ValueError(
            f"samples must be at most {room:,} to fit in memory, with {horizon:,} levels, "
            f"{options:,} actions and {state_size:,} numbers in a state; got {samples or SHARING:,}"
        )
    size = min(_EPISODES, _NUMBERS // (SURVEY_BATCHES * horizon * state_size))
    if budget is None:
        return size
    if budget < (least := least_budget(request)):
        raise ValueError(
            f"budget must be at least {least:,} steps, for one pass over {horizon:,} levels with "
            f"{options:,} actions tried at each state; got {budget:,}"
        )
    return min(size, int(_affordable_batch(request)))


def least_budget(request: Request) -> int:
    return request.horizon * (_BATCHES + SHARING * request.options)


def _affordable_batch(request: Request) -> float:
    if request.budget is None:
        return math.inf
    return (request.budget / request.horizon - SHARING * request.options) / _BATCHES


def plan_sizes(request: Request, batch: int, found: Pilot) -> Sizes:
    """The sizes that the problem calls for, cut down until they fit the budget."""
    for effort in _efforts(request, found):
        sizes = _sizes_for(effort, request, batch, found)
        needed = _steps_at_most(sizes, request, batch, found)
        if request.budget is None or needed <= request.budget:
            return sizes
    raise ValueError(
        f"budget must be at least {needed:,} steps for one pass with samples={sizes.samples:,}, "
        f"got {request.budget:,}. Raise it, or leave samples out."
    )


def _room(request: Request) -> int:
    """The most samples for which all levels' states, and one level's successors, can be held."""
    copies = max(request.horizon, request.options * _HOLD * _POOL)
    return _NUMBERS // (request.state_size * copies)


def _efforts(request: Request, found: Pilot) -> Iterator[_Effort]:
    """From the most that is worth spending down to the least, giving up what matters least."""
    horizon = request.horizon
    wanted = int(np.clip(2 ** round(math.log2(2e5 / horizon)), 4096, 8192))
    if found.view.table is not None:
        wanted = min(wanted, _SAMPLES_A_ROW * len(found.view.table))
    samples = request.samples or min(wanted, _room(request))
    draws = _DRAW_WORK / (horizon * samples * request.options * (1 + request.state_size / 8))
    # The more actions there are, and the more levels share the return, the closer are the best two.
    enough = min(32 * math.sqrt(request.options * max(horizon / 10, 1)), _MOST_DRAWS)
    draws = int(np.clip(draws, 4, enough)) if found.noisy else 1
    passes = min(_NOISY_PASSES if found.noisy else _PASSES, max(_LEVELS // horizon, _FEW_PASSES))
    if request.retries:  # Each takes about four times the labels of the one before.
        samples = request.samples or min(4 * samples, _room(request))
        draws *= 4 ** (request.retries - 1 + bool(request.samples)) if found.noisy else 1
        passes = 1 if found.noisy else _FEW_PASSES
    effort = _Effort(samples, draws, passes, not found.noisy)
    yield effort
    for name, floor in (
        *(
            ("draws", 16),
            ("passes", 3),
            ("samples", 2048),
            ("passes", 2),
            ("samples", 1024),
            ("draws", 4),
        ),
        *(("samples", 256), ("passes", 1), ("draws", 1), ("lavish", 0), ("samples", SHARING)),
    ):
        while getattr(effort, name) > floor and not (name == "samples" and request.samples):
            effort = effort._replace(**{name: max(getattr(effort, name) * 7 // 8, floor)})
            yield effort


def _sizes_for(effort: _Effort, request: Request, batch: int, found: Pilot) -> Sizes:
    samples, horizon = SHARING * -(-effort.samples // SHARING), request.horizon
    borrowed = 0 if found.clocked else samples // (2 + 2 * found.noisy)
    borrowed = samples if found.steady or request.endless else borrowed
    # A table's indicators say all there is, so hidden units add nothing but work.
    weights = min(_WEIGHTS, samples // 4) * (found.view.table is None)
    # A batch tells deterministic policies apart. Noise takes more, where the budget has them.
    episodes = min(_NOISY_STEPS / horizon, _affordable_batch(request)) if found.noisy else 0
    comparing = max(int(episodes / batch), 1)
    ramp = [max(min(effort.passes, 3) - 1 - number, 0) for number in range(effort.passes)]
    return Sizes(
        samples=samples,
        pool=samples * (_POOL if found.steady and effort.lavish else 1),
        borrowed=borrowed,
        draws=tuple(math.ceil(effort.draws / 4**later) for later in ramp),
        spans=(1, _HOLD) if effort.lavish and horizon >= 4 * _HOLD else (1,),
        rechecks=request.budget is None,
        width=request.width or int(np.clip(weights / (len(found.view.centre) + 1), 4, _WIDTH)),
        exploring=max(-(-(samples - borrowed) // batch), 1 if batch == _EPISODES else 3),
        comparing=comparing,
        valuing=4 * comparing,
    )


def _steps_at_most(sizes: Sizes, request: Request, batch: int, found: Pilot) -> int:
    passes, hold = len(sizes.draws), max(sizes.spans)
    batches = SURVEY_BATCHES + REPLAYS
    batches += (passes - (sizes.exploring <= SURVEY_BATCHES)) * sizes.exploring
    if found.steady:  # The stored transitions, and the last level's own.
        labels = passes * sizes.pool * (hold + 1)
    else:
        labels = sum(sizes.draws) * sizes.samples * hold * request.horizon
    return batches * batch * request.horizon + labels * request.options
