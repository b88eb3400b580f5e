"""`plan` and `plan_online`: check the arguments, and run the backward loop until it is done."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.inputs import as_count, as_flag, as_key, check_choice
from jaxrl_recover.planning.backward import plan_backward
from jaxrl_recover.planning.checkpoint import Checkpoint, Position
from jaxrl_recover.planning.chosen import check_choosable
from jaxrl_recover.planning.claims import find_violations, raise_violation
from jaxrl_recover.planning.host import raises_host_errors
from jaxrl_recover.planning.level import Progress, nothing_planned
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.settings import Settings, make_settings
from jaxrl_recover.planning.simulator import Simulator, check_simulator
from jaxrl_recover.planning.targets import (
    Target,
    assess,
    first_samples,
    make_target,
    next_samples,
)
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.samples import METHODS
from jaxrl_recover.status import RecoveryWarning, Status, is_ok
from jaxrl_recover.tracing import is_traced, replace

Path = str | os.PathLike[str]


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
    rounds = None if search_rounds is None else as_count("search_rounds", search_rounds)
    options = {"method": method, "labels": labels, "design": design, "search_rounds": rounds}
    sim, settings = make_settings(sim, family, samples, dtype, **options)
    if target is not None:
        settings = settings.with_samples(first_samples(target, sim, settings))
    return _run(key, sim, settings, target, as_flag("progress", progress), checkpoint)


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

    Args:
        samples: Episodes a level. None asks the family: 2D for a polynomial one.
        explore_prefix: Reach the level by fresh random actions in each episode, and not by
            one fixed sequence. It is needed when the features at one state do not determine Q.

    The rest is as in `plan`.
    """
    key = as_key(key)
    check_simulator(sim)
    prefix = "random" if as_flag("explore_prefix", explore_prefix) else "fixed"
    sim = replace(sim, locate=None, probe=None)
    rounds = None if search_rounds is None else as_count("search_rounds", search_rounds)
    sim, settings = make_settings(sim, family, samples, dtype, prefix=prefix, search_rounds=rounds)
    return _run(key, sim, settings, None, as_flag("progress", progress), checkpoint)


def _run(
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

    store = None if path is None else Checkpoint(path, key, sim, settings, target)
    position = Position(0, settings.samples, 0, empty.steps, empty.steps)

    def one_round(position: Position) -> tuple[Plan, int | None]:
        def write(state: Progress, done: int) -> None:
            if store is not None:
                store.write(position._replace(done=done), state)

        plan_key, assess_key = jax.random.split(jax.random.fold_in(round_key, position.rounds))
        sized = settings._replace(samples=position.samples)
        state = empty if store is None else store.restore(empty)
        write(state, position.done)  # A path that cannot be written fails before the work.
        found = plan_backward(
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
