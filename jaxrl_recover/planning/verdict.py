"""From planned levels to a `Plan`: each level's status, by its fit and by the rehearsal."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.labels import Record, Trail, act_greedily
from jaxrl_recover.planning.level import Progress
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.reachable import judge_levels, visitors
from jaxrl_recover.planning.rehearsal import rehearse
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.status import Status, first_status, is_ok
from jaxrl_recover.tracing import compiled


def judge_plan(
    start_key: jax.Array,
    judge_key: jax.Array,
    policy: GreedyPolicy,
    state: Progress,
    settings: Settings,
    contradicted: jax.Array,
) -> Plan:
    """`contradicted` marks the levels on which the simulator was seen to break its claims."""
    sim = policy.sim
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
