"""A whole run: backward passes with ever more labels, until any target is met."""

import os
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.planning.backward import induct_backward
from jaxrl_recover.planning.checkpoint import Position, plan_checkpoint
from jaxrl_recover.planning.chosen import chosen_stages
from jaxrl_recover.planning.claims import find_violations, raise_violation
from jaxrl_recover.planning.level import (
    Progress,
    greedy_policy,
    nothing_planned,
    policy_so_far,
    random_stages,
)
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.planning.targets import Target, assess, next_samples
from jaxrl_recover.planning.verdict import judge_plan
from jaxrl_recover.status import RecoveryWarning, Status, is_ok
from jaxrl_recover.tracing import is_traced, replace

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
