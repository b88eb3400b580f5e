"""`Tabular`: enumerate the reachable states, solve the table, and test the answer."""

import contextlib
import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, check_positive
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.pool import DRAWS_A_CALL, Pool, draw_pool, holds_key
from jaxrl_recover.mdp.simulator import Policy, Simulator, enumerated
from jaxrl_recover.numerics.arrays import host_generator, take
from jaxrl_recover.numerics.scenarios import merge_equal
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.method import MethodState, Unsuitable
from jaxrl_recover.solving.tabular.classes import REPLICATES, Classes
from jaxrl_recover.solving.tabular.dynamic_programming import finish
from jaxrl_recover.solving.tabular.policy import TablePolicy
from jaxrl_recover.solving.tabular.solution import (
    is_cut_short,
    keeps_within,
    model_of,
    replicate,
    solve_table,
)
from jaxrl_recover.solving.tabular.stepper import Leaves, Pairs, Stepper
from jaxrl_recover.solving.tabular.table import (
    Scenarios,
    Starts,
    Table,
    draw_starts,
    not_discrete,
    too_many,
)

_Result = TypeVar("_Result")

_VALUES, _BACKUPS = 2**27, 2e10  # The most values kept, and entries read, over all levels.
_MOST_INTEGERS = 4096
_LONGEST, _LEVEL_READS = 100_000, 100_000  # Levels, and what each costs however small it is.
# A breadth-first layer costs a call, however few states it has. So an endless table is tried
# at the first of these depths, and given up at the second.
_DEEP, _DEEPEST = 2048, 32_768
_TRUSTED_SAMPLE, _PROBES = 4096, 512
_TEST_DRAWS = 1024
_TABLE_SHARE = 0.8  # Of the steps that are left. More scenarios may find more states.
# The cost of a step that draws after it sees the state, and of one on the host, beside others.
_LATE_DRAW, _HOST_STEP = 32, 128


@dataclasses.dataclass(frozen=True)
class Tabular:
    """Exact dynamic programming, for `Finite` actions and states that can be enumerated.

    It merges a pool of keys into a few weighted scenarios, and steps every reachable state under
    every action and scenario. The table is solved by backward induction, or if it is endless by
    policy iteration. Solving it again with the weights of fresh keys gives the bound.

    If the states pass a limit, it solves those nearest to the starts, and gives no bound. If the
    best policy goes beyond half of those, it raises `Unsuitable`.

    Attributes:
        states: The most states. If the simulator uses the level, each counts once a level.
        entries: The most that states times actions times scenarios may be.
        draws: The keys in the pool. Half of them choose the policy, and half test it.
        sifting: Unusual draws are added to the pool from up to so many times as many.
        classes: The most distinct outcomes of a step that each get a scenario. With more, the pool
            is stratified into at least so many.
        pilot: The scenarios and the start states with which the table is first explored.
        missing: The states are not discrete if fresh draws lead outside the table more often.
        widening: How many times as large a table may grow, to be true on every level.
        reads: The table's entries that its solutions may read. The default takes a few seconds.
        work: About the steps that are spent on each task where more steps only add precision.
        budget: The most simulator steps, or None.
        dtype: The float type, or None for the simulator's.
        effort: Each unit makes the pool and the work four times as large.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, method=rr.Tabular())
        >>> bool(np.isclose(shop.value(result.policy), shop.optimal_return))
        True

    References:
        Puterman, "Markov Decision Processes" (1994).

        Mak, Morton and Wood, "Monte Carlo Bounding Techniques for Determining Solution Quality
        in Stochastic Programs" (1999).
    """

    states: int = 1_250_000
    entries: int = 100_000_000
    draws: int = 2**19
    work: int = 2**24
    budget: int | None = None
    dtype: FloatType = None
    effort: int = 0
    sifting: int = 8
    classes: int = 256
    pilot: int = 32
    missing: float = 0.01
    widening: int = 8
    reads: int = 5_000_000_000

    def __post_init__(self) -> None:
        floors = dict.fromkeys(("states", "entries", "sifting", "pilot", "widening", "reads"), 1)
        floors |= {
            "draws": _TEST_DRAWS,
            "work": _TEST_DRAWS,
            "classes": 2 * as_count("pilot", self.pilot),
        }
        for name, least in floors.items():
            vars(self)[name] = as_count(name, getattr(self, name), least)
        check_positive("missing", self.missing)

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Check that the problem may be a table. `start` is of no use to it."""
        sim = enumerated(sim, _MOST_INTEGERS)
        if not isinstance(sim.actions, Finite):
            raise Unsuitable(
                f"it needs Finite actions, or up to {_MOST_INTEGERS:,} Integers. Give a grid of "
                "them, or use rr.Pathwise"
            )
        if (sim.horizon or 0) > _LONGEST:
            raise Unsuitable(f"it takes a horizon of up to {_LONGEST:,}. Give a discount instead")
        stepper = Stepper(sim, diagnose(sim, as_dtype(self.dtype)), self.budget or math.inf)
        return MethodState(_TabularRun(self, key, stepper))

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Do the next piece of the enumeration, the solution or its test."""
        run = state.work
        share = next(run.shares, None)
        state = state._replace(steps=run.stepper.steps, bounds=run.bounds)
        return (
            state._replace(ready=True, done=True) if share is None else state._replace(share=share)
        )

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the table's policy, or before that is known, one for the states found so far."""
        run = state.work
        if run.policy is None and run.table is not None and not run.table.terminal.all():
            # The states nearest to the starts, as many as can be solved at once.
            size = min(run.table.expanded, max(int(self.reads / 10 / _reads_a_state(run.table)), 1))
            return [finish(solve_table(run.table, model_of(run.table, size), size))[0]]
        return [] if run.policy is None else [run.policy]


@jax.tree_util.register_static
class _TabularRun:
    """One run. It has no leaves: a checkpoint holds none of it, and it is quick to repeat."""

    starts: Starts
    cost: int  # Of a step, beside one whose draws are shared by all states.

    def __init__(self, method: Tabular, key: jax.Array, stepper: Stepper) -> None:
        self.method, self.stepper, self.rng = method, stepper, host_generator(key)
        self.table: Table | None = None
        self.policy: TablePolicy | None = None
        self.bounds: np.ndarray | str | None = None
        self.shares = self._run(key)

    def _run(self, key: jax.Array) -> Iterator[float]:
        """Yield the share that is done, after each piece of work."""
        table = yield from _at(0.1, self._enumerate(key))
        if table.stepper.facts.timed or (table.cut and table.complete and self.stepper.sim.horizon):
            table = yield from _at(0.3, self._on_all_levels(table))
        if table.complete or not (yield from _at(0.4, self._solve_nearest(table))):
            model = model_of(table, table.expanded)
            self.policy, solution = yield from _at(0.5, solve_table(table, model, table.expanded))
            if is_cut_short(table, solution):
                self.bounds = (
                    "the discounted values have not died out where the endless table is cut off. "
                    "Give a horizon, or call certify, which goes deeper"
                )
            # A small sample's replicates are too coarse. `solve` then looks for a bound by itself.
            elif not table.scenarios.sampled or table.successors.shape[2] >= _TRUSTED_SAMPLE:
                self.bounds = "the time ran out after the table was solved. Give more seconds"
                self.bounds = yield from _at(
                    0.7, replicate(table, model, solution, self._replicates(table))
                )
        self.table = None

    def _replicates(self, table: Table) -> int:
        """Return how many times the table can be solved again, to test its policy."""
        reads = self.method.reads * 4**self.method.effort / (table.expanded * _reads_a_state(table))
        return int(np.clip(reads, 2, REPLICATES)) if table.rewards.shape[2] > 1 else REPLICATES

    def _on_all_levels(self, table: Table) -> Generator[None, None, Table]:
        """If that is cheap, list each state on every level, since users ask about those too."""
        seeds, (_, actions, scenarios) = table.live_states(), table.successors.shape
        size, live = len(seeds.codes) * self.stepper.sim.horizon, np.sum(~table.terminal)
        limit = min(self._limit(scenarios), self._work(self.cost) // (actions * scenarios))
        if self.stepper.facts.timed:
            affordable = len(seeds.codes) < live < size <= limit  # Or a state may tell its level.
        else:  # The horizon cut it off, and from an early level its last states lead further.
            affordable, limit = (
                2 * live <= limit,
                min(limit, self.method.widening * (live + self.method.pilot)),
            )
        if affordable:
            wider = Table(self.stepper, self.starts, table.scenarios, limit, seeds)
            # The simulator need not accept a state on a level where it cannot occur.
            with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):
                yield from wider.expand()
                return wider if wider.complete else table
        return table

    def _solve_nearest(self, table: Table) -> Generator[None, None, bool]:
        """Solve the states nearest to the starts, until the policy keeps to half of them.

        Return False if the table has become complete instead.
        """
        size = max(int(self.method.reads / _reads_a_state(table)), 2 * len(self.starts.codes))
        while True:
            model = model_of(table, size := min(size, table.expanded))
            policy, solution = yield from solve_table(table, model, inner := -(-size // 2))
            if keeps_within(table, model, solution, inner):
                break
            if size == table.expanded:
                yield from table.expand(min(4 * int(table.levels[-1]), _DEEPEST))
                if table.complete:
                    return False
                if size == table.expanded:
                    raise too_many(table.found, size, self.stepper)
            size *= 4
        self.policy = policy
        self.bounds = (
            f"the policy keeps to {inner:,} states, but over {table.found:,} can be reached, too "
            "many to try them all. Clip the state to the range that matters"
        )
        return True

    def _enumerate(self, key: jax.Array) -> Generator[None, None, Table]:
        """Return the table. Scenarios are tested at the states that they reach, until they hold."""
        stepper, (start_key, pool_key) = self.stepper, jax.random.split(key)
        if (limit := self._limit(1)) < 1:
            raise too_many(1, limit, stepper)
        starts = self.starts = draw_starts(start_key, stepper, limit, self.method.effort)
        pairs, draws = self._first_pairs(starts), self.method.draws * 4**self.method.effort
        first = self._pool(pool_key, min(draws, DRAWS_A_CALL))
        self._refuse_continuous_noise(pairs, first.noise, starts)
        draws = int(min(draws, max(self.method.draws, stepper.budget / self.method.sifting)))
        pool = self._pool(pool_key, draws, self.method.sifting * draws)
        yield
        cost = self.cost = (
            _HOST_STEP if stepper.facts.on_host else _LATE_DRAW if holds_key(pool.noise) else 1
        )
        work = int(min(self._work(cost), stepper.budget / 6))
        late = cost == _LATE_DRAW
        stepper.shares_draws = (
            late and not split_step(stepper.sim, stepper.facts.signature).draws_by_state
        )
        kept = max(work // (8 if late else 2), self.method.pilot)
        classes = Classes(self.rng, stepper, pool, kept, self.method.classes)
        yield from classes.refine(pairs, work)
        table = None
        while classes.pure and classes.count <= self.method.classes:
            table, count = (yield from self._expand(classes.as_scenarios())), classes.count
            if not classes.equal:
                yield from classes.refine(table.pairs(self.rng, work // 2), work)
            if classes.pure and classes.count == count:
                return table
        table = table or (yield from self._expand(classes.pilot().sampled(self.method.pilot)))
        if classes.equal and table.found <= self._limit(classes.count):
            return (yield from self._expand(classes.as_scenarios()))
        size = table.expanded * len(stepper.actions)
        if stepper.shares_draws:  # Among the states of each level, or of each breadth-first layer.
            cost = 1 + cost * (int(table.levels[-1]) + 1) // table.expanded
        probes = None if stepper.facts.on_host else table.pairs(self.rng, _PROBES)
        left = stepper.budget - stepper.steps - (probes is not None) * work // 2
        wanted = np.clip(
            2 * self._work(cost) / size, self.method.classes, min(len(classes.labels) / 8, 2**14)
        )
        count = int(min(max(wanted, self.method.classes), _TABLE_SHARE * left / size))
        if count < 2 * self.method.pilot:
            raise Unsuitable("the budget leaves too few draws for each state", stepper.steps)
        # What a small table leaves of the budget goes to the search for rare outcomes.
        spare = min(self._work(self.cost) // 4, (left - count * size / _TABLE_SHARE) / 3)
        scenarios = classes.sampled(count, probes, int(max(work // 4, spare)))
        table = yield from self._expand(scenarios)
        tested = table.pairs(self.rng, int(np.clip(work / 16 / _TEST_DRAWS, 1, 64)))
        codes = stepper.step(tested, take(pool.noise, slice(_TEST_DRAWS))).codes
        if table.share_missing(tested, codes) > self.method.missing:
            raise not_discrete("step", table.found, stepper)
        return table

    def _expand(self, scenarios: Scenarios) -> Generator[None, None, Table]:
        limit = self._limit(scenarios.weights.shape[1])
        table = self.table = Table(self.stepper, self.starts, scenarios, limit)
        yield from table.expand(self.stepper.sim.horizon or _DEEP)
        if table.expanded < len(self.starts.codes) or (
            self.stepper.facts.timed and not table.complete
        ):
            raise too_many(table.found, limit, self.stepper)
        return table

    def _first_pairs(self, starts: Starts) -> Pairs:
        """Return a few start states, each with an allowed action."""
        rows = self.rng.permutation(len(starts.codes))[: self.method.pilot]
        levels, states = np.zeros(len(rows), np.int32), take(starts.states, rows)
        terminal, allowed, _ = self.stepper.inspect(levels, states)
        rows, actions = np.nonzero(allowed & ~terminal[:, None])
        chosen = self.rng.permutation(len(rows))[: self.method.pilot]
        return Pairs(*take((levels, states), rows[chosen]), actions[chosen])

    def _pool(self, key: jax.Array, count: int, numbers: int = 0) -> Pool:
        sim, facts = self.stepper.sim, self.stepper.facts
        return draw_pool(key, sim, facts.signature, count if facts.noisy else 1, numbers)

    def _refuse_continuous_noise(self, pairs: Pairs, pool: Leaves, starts: Starts) -> None:
        """Refuse at once if nearly every draw leads to a state of its own."""
        stepper, noise = self.stepper, take(pool, slice(_TEST_DRAWS))
        if not pool or stepper.sim.horizon == 1 or merge_equal(noise).max() < 0.95 * _TEST_DRAWS:
            return
        tested = take(pairs, slice(int(min(stepper.budget / 20 / _TEST_DRAWS, 4))))
        if len(tested.levels):
            count = max(len(np.unique(it)) for it in stepper.step(tested, noise).codes)
            if count > 0.95 * _TEST_DRAWS:
                raise not_discrete("step", len(starts.codes) + count, stepper)

    def _work(self, cost: int) -> int:
        return self.method.work * 4**self.method.effort // cost

    def _limit(self, scenarios: int) -> int:
        """Return the most states that can be expanded."""
        stepper, actions = self.stepper, len(self.stepper.actions)
        levels = 1 if stepper.facts.timed else stepper.sim.horizon or 1
        entries = min(self.method.entries, _BACKUPS / levels, stepper.budget - stepper.steps)
        # With few scenarios, the rewards of all samples take most of the memory.
        held = self.method.entries / (actions * (1 + REPLICATES))
        return int(min(self.method.states, entries / (actions * scenarios), held, _VALUES / levels))


def _reads_a_state(table: Table) -> float:
    """Return about how many entries one solution reads for each state."""
    sim, (_, actions, scenarios) = table.stepper.sim, table.successors.shape
    # An endless table takes more sweeps the further its states lie apart.
    sweeps = 1 if table.stepper.facts.timed else sim.horizon or 100 + 4 * table.expanded**0.5
    reads = sweeps * actions * (min(scenarios, table.expanded) + 4) + actions * scenarios
    return reads + (sim.horizon or 0) * _LEVEL_READS / table.expanded


def _at(share: float, work: Generator[None, None, _Result]) -> Generator[float, None, _Result]:
    """Do some work, and yield the same share of the run after each piece."""
    try:
        while True:
            next(work)
            yield share
    except StopIteration as stop:
        return stop.value
