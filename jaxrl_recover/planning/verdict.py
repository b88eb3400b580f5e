"""From planned levels to a `Plan`: each level's status, by its fit and by the rehearsal."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.claims import claim_steps
from jaxrl_recover.planning.level import Progress
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.reachable import judge_levels
from jaxrl_recover.planning.rehearsal import Objection, Rehearsal, rehearse
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.settings import Settings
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
    stacks, returns = state.fits, None
    if state.visited is not None:
        judged = [
            judge_levels(judge_key, policy, stack, state.visited, index)
            for index, stack in enumerate(stacks)
        ]
        stacks, returns = tuple(fit for fit, _ in judged), tuple(stack.y for stack in stacks)
        contradicted = jnp.stack([bent for _, bent in judged]).any(axis=0)
    seen = rehearse(start_key, policy, stacks, state.record, settings.labels, returns)
    fits = tuple(take(stacks[index], h) for h, index in enumerate(settings.schedule))
    status, objections = _statuses(jnp.stack([fit.status for fit in fits]), seen, contradicted)
    return Plan(
        policy,
        fits,
        status,
        exact_argmax=seen.record.exact,
        finite_rewards=seen.record.finite,
        level_queries=jnp.stack([fit.queries for fit in fits]),
        level_steps=state.steps,
        witnesses=state.witnesses,
        prefix=settings.prefix,
        value=seen.value,
        predicted=seen.predicted,
        objections=objections,
        level_check_steps=seen.steps + (0 if settings.prefix else claim_steps(policy.sim)),
    )


@compiled()
def _statuses(
    fitted: jax.Array, seen: Rehearsal, contradicted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each level's status, and the objection to it if that is what decides the status."""
    record = seen.record
    broken = ~record.finite | (fitted == int(Status.NON_FINITE))
    # One level's NaN spreads through the rehearsal, and says nothing of the other levels.
    objected = (seen.objections != 0) & is_ok(fitted) & ~broken.any()
    # Other actions and the whole return are judged by the later levels' fits, so those must hold.
    objected &= (seen.objections == int(Objection.OWN_ACTION)) | _onwards(is_ok(fitted))
    exact_onwards = _onwards(fitted == int(Status.EXACT))
    status = first_status(
        (contradicted | exact_onwards & ~record.in_range, Status.BAD_SIMULATOR),
        (broken, Status.NON_FINITE),
        (~record.sampled & ~record.unused, Status.UNDERDETERMINED),
        (~record.bounded, Status.UNBOUNDED),
        (objected, Status.MISFIT),
        otherwise=fitted,
    )
    return status, jnp.where(objected & (status == int(Status.MISFIT)), seen.objections, 0)


def _onwards(flags: jax.Array) -> jax.Array:
    """Whether the flag holds on each level and on all after it."""
    return jax.lax.cummin(flags.astype(int), reverse=True) == 1
