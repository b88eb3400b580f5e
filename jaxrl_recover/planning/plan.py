"""`plan` and `plan_online`: backward passes with ever more labels, until any target is met."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, is_traced, raises_host_errors, replace
from jaxrl_recover.inputs import as_flag, as_key, check_choice
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.accuracy import Target, assess, first_samples, make_target, next_samples
from jaxrl_recover.planning.backward import induct_backward
from jaxrl_recover.planning.checkpoint import Position, plan_checkpoint
from jaxrl_recover.planning.checks import (
    claim_steps,
    find_violations,
    judge_levels,
    raise_violation,
)
from jaxrl_recover.planning.level import (
    Progress,
    check_choosable,
    chosen_stages,
    greedy_policy,
    nothing_planned,
    policy_so_far,
    random_stages,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.rehearsal import Objection, Rehearsal, rehearse
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.settings import Settings, make_settings
from jaxrl_recover.planning.simulator import Simulator, check_features, check_simulator
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.recover import METHODS
from jaxrl_recover.status import RecoveryWarning, Status, first_status, is_ok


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


Path = str | os.PathLike[str]


def plan_in_rounds(
    key: jax.Array,
    sim: Simulator,
    settings: Settings,
    target: Target | None,
    progress: bool,
    path: Path | None,
) -> Plan:
    claim_key, round_key = jax.random.split(key)
    # This traces each family's fit, so one that refuses its size does so before any work.
    empty = nothing_planned(sim, settings)
    eager = not is_traced((empty, round_key, sim))
    if not eager and (target is not None or path is not None or settings.design == "chosen"):
        name = target.name if target else 'design="chosen"' if path is None else "checkpoint"
        raise TypeError(f"{name} is driven from the host, so it cannot run under jit or vmap")
    if target is not None and sim.stochastic:
        for family, fits in zip(settings.families, empty.fits, strict=True):
            if fits.uncertainty is None:
                raise ValueError(f"{target.name} needs standard errors, and {family} gives none")
    contradicted = jnp.zeros(sim.horizon, bool)
    if settings.prefix is None:
        violations = find_violations(claim_key, sim, settings.dtype)
        contradicted = violations.by_level
        if not is_traced(violations):
            raise_violation(violations, sim)

    store = None if path is None else plan_checkpoint(path, key, sim, settings, target)
    position = Position(0, settings.samples, 0, empty.steps, empty.steps)

    def one_round(position: Position) -> tuple[Plan, int | None]:
        def write(state: Progress, done: int) -> None:
            if store is not None:
                store.write(position._replace(done=done), state)

        plan_key, assess_key = jax.random.split(jax.random.fold_in(round_key, position.rounds))
        sized = settings._replace(samples=position.samples)
        state = empty if store is None else store.restore(empty)
        write(state, position.done)  # A path that cannot be written fails before the work.
        found = _plan_once(
            plan_key, sim, sized, state, position.done, contradicted, progress, write
        )
        if target is None:
            return found, None
        spent = found.level_queries + position.queries, found.level_steps + position.steps
        found = assess(
            assess_key, target, replace(found, level_queries=spent[0], level_steps=spent[1])
        )
        return next_samples(target, found, sized, position.rounds + 1)

    position = position if store is None else store.position(otherwise=position)
    result, more = one_round(position)
    while more is not None:
        samples = settings.with_samples(more).samples
        position = Position(
            position.rounds + 1, samples, 0, result.level_queries, result.level_steps
        )
        result, more = one_round(position)

    if not is_traced(result.status) and not np.all(
        is_ok(result.status) | (result.status == int(Status.UNREFINED))
    ):
        warnings.warn(describe_failure(result), RecoveryWarning, stacklevel=4)
    return result


def _plan_once(
    key: jax.Array,
    sim: Simulator,
    settings: Settings,
    state: Progress,
    done: int,
    contradicted: jax.Array,
    progress: bool,
    after_level: Callable[[Progress, int], None],
) -> Plan:
    """Plan the levels before the last `done` ones, which `state` holds already, and judge all."""
    level_key, policy_key, start_key, judge_key = jax.random.split(key, 4)
    policy, chosen = greedy_policy(policy_key, sim, state, settings), settings.design == "chosen"
    stages = chosen_stages if chosen else random_stages
    title = "Planning" if chosen else f"Planning, {max(settings.samples):,} labels a level"
    state = induct_backward(
        [stages(level_key, policy, settings, index) for index in range(len(settings.families))],
        settings.schedule,
        state,
        done=done,
        traced=is_traced((level_key, state, contradicted)),
        title=title if progress else None,
        after_level=after_level,
    )
    policy = policy_so_far(policy, state)
    return judge_plan(start_key, judge_key, policy, state, settings, contradicted)


@raises_host_errors
def plan(
    key: jax.Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    labels: str = "rollout",
    design: str = "random",
    method: str = "auto",
    epsilon: float | None = None,
    gap: float | None = None,
    budget: int | None = None,
    search_rounds: int | None = None,
    dtype: Any = None,
    progress: bool = False,
    checkpoint: Path | None = None,
) -> Plan:
    """Recover Q level by level, from the last to the first, and return the greedy policy.

    The policy is then played from `reset`, which gives `plan.value`. It is not `ok` if that return,
    or another action at a state that it visits, contradicts its Q.

    Without `epsilon`, `gap`, `checkpoint` or chosen queries it runs under `jit` and `vmap`,
    where failure shows only in `plan.status`. Called eagerly, it raises `ValueError` if the
    simulator contradicts its description, and gives a `RecoveryWarning` if the plan is not `ok`.

    Args:
        key: A JAX random key.
        sim: It needs `locate` or `probe`.
        family: Holds each level's Q-function. A list gives one family a level.
        samples: Labels a level. None asks the family for a number that works.
        labels: What is added to a query's reward: with "rollout", the return of the levels
            already planned, and with "backup", the next level's estimated value.
        design: "random" queries Gaussian features, or the simulator's `probe`. "chosen" has
            `extract` choose them, for about one label a parameter. It needs `locate` and a
            deterministic simulator, and `samples` is then a limit.
        method: Passed on to `recover`.
        epsilon: In place of `samples`, plan again with more labels until the policy's
            suboptimality is estimated to be at most this, at 95% confidence.
        gap: Likewise, until the Q error is at most a quarter of this, over all actions at
            states reached from `reset`.
        budget: The most labels that `epsilon` or `gap` may use, over all levels and rounds.
            The default is 2 million times the horizon.
        search_rounds: Passed on to `recover`, with the random design.
        dtype: float32 or float64. None is JAX's default.
        progress: Show a progress bar over the levels, when called eagerly.
        checkpoint: A file to write after each level. The same call resumes from it.
    """
    key = as_key(key)
    check_simulator(sim)
    check_features(sim, "plan")
    check_choice("labels", labels, ("rollout", "backup"))
    check_choice("design", design, ("random", "chosen"))
    check_choice("method", method, METHODS)
    if sim.sequential:
        raise ValueError(
            "plan must set the simulator's state, and this one is sequential. Use plan_online, "
            "or give the adapter get_state and set_state."
        )
    if design == "chosen":
        check_choosable(sim, method, has_target=any(it is not None for it in (epsilon, gap)))
        sim = replace(sim, probe=None)
    target = make_target(sim, samples, method, epsilon, gap, budget)
    options = {"method": method, "labels": labels, "design": design}
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, **options)
    if target is not None:
        settings = settings.with_samples(first_samples(target, sim, settings))
    return plan_in_rounds(key, sim, settings, target, as_flag("progress", progress), checkpoint)


@raises_host_errors
def plan_online(
    key: jax.Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    explore_prefix: bool = False,
    search_rounds: int | None = None,
    dtype: Any = None,
    progress: bool = False,
    checkpoint: Path | None = None,
) -> Plan:
    """Algorithm 5: plan from whole episodes, with only `reset` and `step`.

    Each label is one episode: some actions that reach the level, a random action there, and
    the planned policy after it. A level is judged on the features that can be reached there.
    Further episodes check the finished plan, and count in `plan.check_steps`.

    Args:
        samples: Episodes a level. None asks the family: 2D for a polynomial one.
        explore_prefix: Reach the level by fresh random actions in each episode, and not by
            one fixed sequence. It is needed when the features at one state do not determine Q.

    The rest is as in `plan`.
    """
    key = as_key(key)
    check_simulator(sim)
    check_features(sim, "plan_online")
    prefix = "random" if as_flag("explore_prefix", explore_prefix) else "fixed"
    sim = replace(sim, locate=None, probe=None)
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, prefix=prefix)
    return plan_in_rounds(key, sim, settings, None, as_flag("progress", progress), checkpoint)
