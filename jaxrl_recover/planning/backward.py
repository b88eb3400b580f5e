"""The one backward loop of Algorithms 1 to 6, for any family."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.chosen import extract_level
from jaxrl_recover.planning.labels import Record, Trail, act_greedily
from jaxrl_recover.planning.level import Progress, greedy_policy, plan_level
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.reachable import judge_levels, visitors
from jaxrl_recover.planning.rehearsal import rehearse
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.status import Status, first_status, is_ok
from jaxrl_recover.tracing import compiled, is_traced

Levels = TypeVar("Levels")


class Stages(NamedTuple, Generic[Levels]):
    """The three programs of one level. `Levels` is all that the later levels have produced."""

    label: Callable[[Levels, jax.Array], Any]  # (levels, h) -> data
    fit: Callable[[Levels, jax.Array, Any], Any]  # (levels, h, data) -> model
    store: Callable[[Levels, jax.Array, Any, Any], Levels]  # (levels, h, data, model) -> levels


def induct_backward(
    stages: Sequence[Stages[Levels]],
    schedule: Sequence[int],
    levels: Levels,
    *,
    done: int = 0,
    traced: bool = False,
    title: str | None = None,
    after_level: Callable[[Levels, int], None] = lambda levels, done: None,
) -> Levels:
    """Run `stages[schedule[h]]` on each level before the last `done`, from last to first.

    Unless `traced`, the loop is on the host: it shows a bar if there is a `title`, and calls
    `after_level` with the number of levels done.
    """
    horizon = len(schedule)

    def run(chosen: Stages[Levels], levels: Levels, h: jax.Array) -> Levels:
        data = chosen.label(levels, h)
        return chosen.store(levels, h, data, chosen.fit(levels, h, data))

    def next_level(done: jax.Array, levels: Levels) -> Levels:
        h = jnp.asarray(horizon - 1 - done, jnp.int32)
        branches = [partial(run, chosen) for chosen in stages]
        return jax.lax.switch(jnp.asarray(schedule)[h], branches, levels, h)

    if traced:
        return jax.lax.fori_loop(done, horizon, next_level, levels)
    bar = {"total": horizon, "initial": done, "unit": "level", "disable": title is None}
    for h in tqdm(reversed(range(horizon - done)), title, **bar):
        levels = jax.block_until_ready(run(stages[schedule[h]], levels, jnp.int32(h)))
        after_level(levels, horizon - h)
    return levels


def plan_backward(
    key: jax.Array,
    sim: Simulator,
    settings: Settings,
    state: Progress,
    done: int,
    contradicted: jax.Array,
    progress: bool,
    after_level: Callable[[Progress, int], None],
) -> Plan:
    """Plan the levels before the last `done` ones, which `state` holds already."""
    level_key, policy_key, start_key, judge_key = jax.random.split(key, 4)
    chosen = settings.design == "chosen"
    one_level = extract_level if chosen else plan_level

    def next_level(done: Any, state: Progress) -> Progress:
        h = jnp.asarray(sim.horizon - 1 - done, jnp.int32)
        return one_level(level_key, policy_key, sim, h, state, settings)

    if is_traced((level_key, state, contradicted)):
        state = jax.lax.fori_loop(done, sim.horizon, next_level, state)
    else:
        title = "Planning" if chosen else f"Planning, {max(settings.samples):,} labels a level"
        bar = {"total": sim.horizon, "initial": done, "unit": "level", "disable": not progress}
        for count in tqdm(range(done, sim.horizon), title, **bar):
            state = jax.block_until_ready(next_level(count, state))
            after_level(state, count + 1)

    policy = greedy_policy(policy_key, sim, state, settings)
    if state.visited is None:
        record, refuted = rehearse(start_key, policy, state.fits, state.record, settings.labels)
        fits = tuple(take(state.fits[index], h) for h, index in enumerate(settings.schedule))
    else:
        record = _record_first_level(policy, state.record, state.visited)
        refuted = jnp.zeros(sim.horizon, bool)  # The online verdict has made this test.
        fits, contradicted = _judge_online(judge_key, policy, state, state.visited)
    fitted = jnp.stack([fit.status for fit in fits])
    exact_onwards = jax.lax.cummin((fitted == int(Status.EXACT)).astype(int), reverse=True) == 1
    status = first_status(
        (contradicted | exact_onwards & ~record.in_range, Status.BAD_SIMULATOR),
        (~record.finite | (fitted == int(Status.NON_FINITE)), Status.NON_FINITE),
        (~record.sampled & ~record.unused, Status.UNDERDETERMINED),
        (~record.bounded, Status.UNBOUNDED),
        (refuted & is_ok(fitted), Status.MISFIT),
        otherwise=fitted,
    )
    queries = jnp.stack([fit.queries for fit in fits])
    return Plan(
        policy,
        fits,
        status,
        exact_argmax=record.exact,
        finite_rewards=record.finite,
        level_queries=queries,
        level_steps=state.steps,
        witnesses=state.witnesses,
        prefix=settings.prefix,
    )


def _judge_online(
    key: jax.Array, policy: GreedyPolicy, state: Progress, visited: Trail
) -> tuple[tuple[Fit, ...], jax.Array]:
    stacks = [judge_levels(key, policy, it, visited, index) for index, it in enumerate(state.fits)]
    schedule = policy.schedule
    levels = [take(stacks[index], schedule[:h].count(index)) for h, index in enumerate(schedule)]
    bent = jnp.stack([flag for _, flag in levels])
    return tuple(fit for fit, _ in levels), bent


@compiled()
def _record_first_level(policy: GreedyPolicy, record: Record, visited: Trail) -> Record:
    """No label needs level 0's argmax, so it is tried at the start states."""
    return act_greedily(policy, jnp.int32(0), visitors(visited, 0), record)[1]
