"""From a table to its optimal policy, and to samples of a bound on the true optimum."""

import dataclasses
import math
from collections.abc import Generator

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.noise import reads_first
from jaxrl_recover.mdp.simulator import LEVEL, Shown
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.method import Unsuitable, nothing_to_solve
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.tabular.classes import REPLICATES
from jaxrl_recover.solving.tabular.dynamic_programming import (
    OptimalValues,
    TableModel,
    evaluate,
    optimise,
)
from jaxrl_recover.solving.tabular.lookup import Lookup
from jaxrl_recover.solving.tabular.policy import TablePolicy
from jaxrl_recover.solving.tabular.table import Table

# The long-run average is the limit of (1 - discount) times the value, for any chain structure.
_NEAR_ONE = 1 - 1e-8
_SMALL = 2**22  # Numbers in a policy's table, up to which its memory does not matter.
_LEAST_FILLED = 256
_NEGLIGIBLE = 1e-6  # Visits, in a whole episode or in each step of a long run.


def model_of(table: Table, size: int) -> TableModel:
    """Return the model of the first `size` states, with the weights that choose the policy.

    A step to any other state leads nowhere: the state stays as it is.
    """
    sim, successors = table.stepper.sim, table.successors[:size]
    if size < table.found:
        own = np.arange(size, dtype=np.int32)[:, None, None]
        successors = np.where(successors < size, successors, own)
    levels = (range(size),) * (sim.horizon or 0)
    if table.stepper.facts.timed:
        ends = np.searchsorted(table.levels[:size], np.arange(table.levels[size - 1] + 2))
        levels = tuple(map(range, ends[:-1], ends[1:]))
    discount = _NEAR_ONE if sim.average else sim.discount
    return TableModel(
        successors,
        table.scenarios.weights[0],
        np.ascontiguousarray(table.rewards[:size, :, 0]),
        discount,
        levels,
    )


def start_value(table: Table, values: Float[np.ndarray, " S"], sample: int | None = None) -> float:
    """Return the mean over all the starts that were drawn, or over one replicate's."""
    draws = table.start_draws
    if sample is not None and len(draws) > 1:
        draws = np.array_split(draws, REPLICATES)[sample]
    if not table.stepper.sim.average:
        return float(values[draws].mean())
    return float(values[draws].mean()) * (1 - _NEAR_ONE)


def keeps_within(table: Table, model: TableModel, solution: OptimalValues, count: int) -> bool:
    """Return whether the solution's policy all but never goes beyond the first `count` states."""
    beyond = np.arange(len(model.rewards))[:, None] >= np.full(model.rewards.shape[1], count)
    blank = solution._replace(values=0 * solution.values)
    visits = evaluate(dataclasses.replace(model, rewards=beyond.astype(np.float32)), blank)
    return start_value(table, visits) <= _NEGLIGIBLE


def is_cut_short(table: Table, solution: OptimalValues) -> bool:
    """Return whether the deepest states, beyond which there were more, still have much value."""
    if not table.cut or table.stepper.sim.horizon:
        return False
    discounted = table.stepper.sim.discount ** table.levels.astype(float) * solution.values
    scale = max(discounted.max(), abs(start_value(table, solution.values)))
    return bool(discounted[table.levels == table.levels[-1]].max() > _NEGLIGIBLE * scale)


def solve_table(
    table: Table, model: TableModel, listed: int
) -> Generator[None, None, tuple[TablePolicy, OptimalValues]]:
    """Return the model's optimal policy, which lists its first `listed` states."""
    sim, facts, size = table.stepper.sim, table.stepper.facts, len(model.rewards)
    assert isinstance(sim.actions, Finite)
    reader, keys, rows = _list_states(table, listed)
    _, actions, scenarios = model.successors.shape
    levels = 1 if facts.timed else sim.horizon or 1
    small = levels * size * actions <= _SMALL
    dtype, holds_q = facts.signature.dtype if small else np.float32, small or levels <= scenarios
    values = _shareable((levels, size), dtype)
    scores = (
        _shareable((levels, size, actions), dtype) if holds_q else model.rewards[None].astype(dtype)
    )

    def keep(h: int, states: range, q: np.ndarray) -> None:
        at, best = (h % levels, slice(states.start, states.stop)), q.max(axis=1)
        # Relative values, such that those of the starts average to the reward a step.
        offset = _NEAR_ONE * best[table.start_draws].mean() if sim.average else 0
        values[at] = best - offset
        if holds_q:  # Advantages keep their digits beside large values.
            scores[at] = q - best[:, None]

    solution = yield from optimise(model, keep)
    greedy = _shareable((levels, size), solution.actions[0].dtype)
    np.concatenate(solution.actions, out=greedy.ravel())
    solution = solution if facts.timed else solution._replace(actions=list(greedy))
    used = slice(0 if holds_q else None)
    weights = (model.discount * model.weights[used]).astype(dtype)
    tables: tuple[np.ndarray, ...]
    tables = greedy[:, :listed], values, scores[:, :listed], model.successors[:listed, :, used]
    # Small tables are filled up to a few sizes, so that their policies share compiled programs.
    filled = max(_LEAST_FILLED, 4 ** math.ceil(math.log(size, 4)))
    if holds_q and levels * filled * actions <= _SMALL // 16:
        keys, rows = _repeat_last(keys, 1, filled), _repeat_last(rows, 0, filled)
        tables = tuple(map(_repeat_last, tables, (1, 1, 1, 0), [filled] * 4))
    depths = np.arange(levels) if table.cut and levels > 1 else np.full(levels, np.inf)
    reached = np.searchsorted(table.levels, depths, "right").astype(np.int32)
    arrays = jax.device_put((rows, *tables, weights, reached), may_alias=True)
    return TablePolicy(reader, sim.actions, sim.horizon, Lookup.of(keys), *arrays), solution


def _repeat_last(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    return array.take(np.arange(length), axis, mode="clip")


def _shareable(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros aligned to 64 bytes, which JAX takes over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def replicate(
    table: Table, first: TableModel, solution: OptimalValues, count: int
) -> Generator[None, None, np.ndarray]:
    """Return a row for each fresh model: its optimum, the policy's value, and its coverage.

    A model's optimum gains from its own sampling error, so its mean bounds the true optimum (Mak,
    Morton and Wood 1999). The policy shares that error, so their gap varies little.
    """
    found = []
    for sample in range(count):
        own, best = solution.values, solution.values + solution.shortfall
        if len(table.scenarios.weights) > 1:
            weights, rewards = table.scenarios.weights[1 + sample], table.rewards[..., 1 + sample]
            model = dataclasses.replace(
                first, weights=weights, rewards=np.ascontiguousarray(rewards)
            )
            own = evaluate(model, solution)
            optimum = yield from optimise(model, start=solution._replace(values=own))
            best = np.maximum(optimum.values + optimum.shortfall, own)
        found.append([start_value(table, it, sample) for it in (best, own)])
    # Rewards on the way to a cycle leave a trace in its average, which shows if that is zero.
    rewards = np.abs(first.rewards[np.isfinite(first.rewards) & (first.rewards != 0)])
    trace = _NEGLIGIBLE * np.median(rewards) if table.stepper.sim.average and len(rewards) else 0
    facts = table.stepper.facts
    draws = table.scenarios.draws / 2 if facts.noisy else np.inf
    draws = min(draws, len(table.start_draws) if facts.random_start else np.inf) / REPLICATES
    coverage = np.tile([draws, table.largest_reward], (count, 1))
    return np.hstack([np.where(np.abs(found) < trace, 0, found), coverage])


def _list_states(table: Table, size: int) -> tuple[Reader, np.ndarray, np.ndarray]:
    """Return what the policy reads of a state, and the sorted keys with their states' numbers.

    It reads the observation, unless two states share one.
    """
    sim, facts = table.stepper.sim, table.stepper.facts
    live = np.flatnonzero(~table.terminal[:size]).astype(np.int32)
    if not len(live):
        raise nothing_to_solve()
    options = []
    clocked = sim.horizon and sim.observe and reads_first(sim.observe, LEVEL, facts.signature.state)
    if facts.timed or not clocked:
        options.append((sim, np.concatenate(table.observations)[live]))
    if sim.observe is not None and not isinstance(sim.observe, Shown):
        options.append(
            (replace(sim, observe=None), table.stepper.entries(take(table.states, live)))
        )
    for reading, seen in options:
        keys = np.vstack([seen.T, table.levels[live].astype(seen.dtype)]) if facts.timed else seen.T
        order = np.lexsort(keys[::-1])
        keys = np.ascontiguousarray(keys[:, order])
        if (keys[:, 1:] != keys[:, :-1]).any(axis=0).all():
            return Reader.of(reading, facts.signature), keys, live[order]
    raise Unsuitable(
        "a policy cannot tell its states apart: the environment hides a part of them, or they "
        f"differ only in a random key or in digits that {facts.signature.dtype} lacks. "
        "Use rr.Backward",
        table.stepper.steps,
    )
