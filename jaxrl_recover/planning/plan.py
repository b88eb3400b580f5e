"""`plan` and `plan_online`: backward passes with ever more labels, until any target is met."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxrl_recover._jax import PyTree, compiled, is_eager, raises_host_errors, replace
from jaxrl_recover._warnings import warn
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import as_count, as_dtype, as_flag, as_key, check_choice, check_memory
from jaxrl_recover.mdp.backward import induct_backward
from jaxrl_recover.mdp.simulator import (
    Simulator,
    check_features,
    check_simulator,
    find_signature,
)
from jaxrl_recover.mdp.snapshot import calls_host, operations, snapshot
from jaxrl_recover.numerics.arrays import all_finite, as_plain_array
from jaxrl_recover.numerics.implicit import differentiable
from jaxrl_recover.planning.accuracy import (
    AccuracyTarget,
    estimate_error,
    find_rare_outcomes,
    first_samples,
    make_target,
    next_samples,
)
from jaxrl_recover.planning.backward import (
    PlannedLevels,
    blank_levels,
    chosen_stages,
    fit_at,
    random_stages,
)
from jaxrl_recover.planning.checks import check_claims, fixed_answers
from jaxrl_recover.planning.derivatives import follow_plan, has_derivative, with_closures_as_leaves
from jaxrl_recover.planning.heads import check_heads, with_action_numbers
from jaxrl_recover.planning.objections import Objection
from jaxrl_recover.planning.online import judge_online
from jaxrl_recover.planning.policy import GreedyPolicy, schedule_families
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.settings import PlanSettings, PlanTuning
from jaxrl_recover.planning.validation import PlanValidation, validate, validation_bytes
from jaxrl_recover.recovery.family import Family, Hooks, check_family, snapshot_family
from jaxrl_recover.recovery.fit import Fit, published
from jaxrl_recover.recovery.heads import Heads, unheaded
from jaxrl_recover.recovery.recover import METHODS
from jaxrl_recover.status import RecoveryWarning, Status, first_status, is_ok
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity, software


@raises_host_errors
def plan(
    key: Array,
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
    dtype: DTypeLike | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Plan:
    """Recover Q level by level, from the last to the first, and return the greedy policy.

    The policy is then played from `reset`, which gives `plan.value`. It is not `ok` if that return,
    or another action at a state that it visits, contradicts its Q.

    Without `epsilon`, `gap`, `checkpoint` or chosen queries it runs under `jit` and `vmap`,
    where failure shows only in `plan.status`. Called eagerly, it raises `ValueError` if the
    simulator contradicts its description, and gives a `RecoveryWarning` if the plan is not `ok`.

    Without those, its Q, policy and value also have derivatives with respect to whatever the
    simulator holds or closes over. Random draws are held fixed, and the family must still hold Q
    after the change. If the plan is not `ok`, or a random outcome jumps with a parameter, a
    derivative raises `RecoveryError`, or under `jit` and `vmap` is NaN.

    Args:
        key: A JAX random key.
        sim: It needs `locate` or `probe`.
        family: Holds each level's Q-function. A list gives one family a level. One with
            `outputs` has a head for each `Finite` action, and every action is tried at each query.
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
        checkpoint: A file to write after each level. The same call resumes from it, and so
            does one with a larger `budget`, or with chosen queries a larger `samples`.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> plan = rr.plan(key, problem.simulator, rr.Polynomial(2))
        >>> bool(plan.ok), round(float(plan.policy(0, [1.0])[0]), 3)
        (True, -0.5)

    References:
        Huang et al. (2021), Algorithms 1 to 4 and 6.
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
        _check_choosable(sim, method, has_target=any(it is not None for it in (epsilon, gap)))
        sim = replace(sim, probe=None)
    target = make_target(sim, samples, method, epsilon, gap, budget)
    options = {"method": method, "labels": labels, "design": design}
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, **options)
    if target is not None:
        settings = settings.with_samples(first_samples(target, sim, settings))
    return run_plan(key, sim, settings, target, as_flag("progress", progress), checkpoint)


@raises_host_errors
def plan_online(
    key: Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    explore_prefix: bool = False,
    search_rounds: int | None = None,
    dtype: DTypeLike | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Plan:
    """Plan from whole episodes, with only `reset` and `step`.

    Each label is one episode: some actions that reach the level, a random action there, and
    the planned policy after it. A level is judged on the features that can be reached there.
    Further episodes check the finished plan, and count in `plan.check_steps`.

    Args:
        samples: Episodes a level. None asks the family: 2D for a polynomial one.
        explore_prefix: Reach the level by fresh random actions in each episode, and not by
            one fixed sequence. It is needed when the features at one state do not determine Q.

    The other arguments are those of `plan`.

    Examples:
        >>> problem = rr.envs.online_mdp(key, dim=3, horizon=2)
        >>> plan = rr.plan_online(key, problem.simulator, rr.Polynomial(2))
        >>> bool(plan.ok), bool(abs(plan.value.mean - problem.optimal_return) < 1e-3)
        (True, True)

    References:
        Huang et al. (2021), Algorithm 5.
    """
    key = as_key(key)
    check_simulator(sim)
    check_features(sim, "plan_online")
    prefix = "random" if as_flag("explore_prefix", explore_prefix) else "fixed"
    sim = replace(sim, locate=None, probe=None)
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, prefix=prefix)
    return run_plan(key, sim, settings, None, as_flag("progress", progress), checkpoint)


def _check_choosable(sim: Simulator, method: str, has_target: bool) -> None:
    """Raise `ValueError` unless the queries can be chosen."""
    for broken, cause in (
        (
            sim.stochastic,
            "exact labels, but the simulator is stochastic: differences magnify noise",
        ),
        (sim.locate is None, "the simulator's locate, to reach the features that it chooses"),
        (method != "auto", f'method="auto", got {method!r}'),
        (has_target, "no epsilon or gap, since its labels are exact"),
    ):
        if broken:
            raise ValueError(f'design="chosen" needs {cause}. Use design="random".')


def make_settings(
    sim: Simulator,
    family: Family | Sequence[Family],
    samples: int | None,
    dtype: DTypeLike | None,
    search_rounds: int | None,
    **options: Any,
) -> tuple[Simulator, PlanSettings]:
    """Check the arguments, and return the simulator in the working float type and the settings.

    `options` are further fields of `PlanSettings`.
    """
    if dtype is not None:
        dtype = as_dtype(dtype)
        sim = cast_inwards(sim, dtype)
    signature = find_signature(sim, dtype or as_dtype(None))
    dtype, remedy = signature.dtype, "Shorten the horizon, or make the state smaller."
    needed = validation_bytes(sim, signature, options.get("tuning", PlanTuning()).validation)
    check_memory(f"a plan of {sim.horizon:,} levels", needed, remedy)
    sim = with_closures_as_leaves(snapshot(sim, dtype, kept=True), dtype)
    listed = isinstance(family, list | tuple) and not hasattr(family, "dimension")
    by_level = cast(Sequence[Family], family if listed else [family] * sim.horizon)
    if len(by_level) != sim.horizon:
        raise ValueError(f"family must list one entry a level, {sim.horizon}, got {len(by_level)}")
    for entry in by_level:
        check_family(entry)
    distinct, schedule = schedule_families(by_level)
    shapes = [(entry.dimension(sim.dim) + 1, sim.dim) for entry in distinct]
    current = [snapshot_family(*pair, dtype) for pair in zip(distinct, shapes, strict=True)]
    by_level = [current[index] for index in schedule]
    if any(Hooks(entry).outputs for entry in by_level):
        check_heads(sim, by_level, probed=options.get("design") == "random")
        if samples is not None:
            as_count("samples", samples, minimum=Heads(by_level[0]).count)
        sim, by_level = with_action_numbers(sim, dtype), list(map(Heads, by_level))
    rounds = None if search_rounds is None else as_count("search_rounds", search_rounds)
    settings = PlanSettings(
        *schedule_families(by_level), (), dtype, search_rounds=rounds, **options
    )
    if samples is None and settings.design == "chosen":
        settings = settings.with_samples(settings.max_samples)
    elif samples is None:
        counts = tuple(_default_samples(it, sim, settings.method) for it in settings.families)
        settings = settings._replace(samples=counts)
    else:
        settings = settings.with_samples(as_count("samples", samples))
    if settings.design == "random":
        count, each = max(settings.samples), settings.label_bytes(sim, signature)
        remedy = f"Give fewer samples, at {each:,} bytes each, or use float32 or a smaller family."
        check_memory(f"a level of {count:,} samples", count * each, remedy)
    if max(settings.samples) > settings.max_samples:
        raise ValueError(
            f"samples must be at most {settings.max_samples:,}, which makes 2^30 steps a level; "
            f"got {max(settings.samples):,}"
        )
    return sim, settings


def _default_samples(family: Family, sim: Simulator, method: str) -> int:
    """Return the labels a level that suffice for the family."""
    parameters = family.dimension(sim.dim)
    count = 6 * parameters + 200
    if hasattr(family, "default_samples"):
        count = family.default_samples(sim.dim, **({} if method == "auto" else {"method": method}))
    return max(count, 100 * parameters + 20_000) if sim.stochastic else count


class _PlanPosition(NamedTuple):
    """How far a plan has come. Checkpoints hold these names."""

    rounds: int  # The finished rounds.
    samples: tuple[int, ...]  # The present round's labels a level, for each family.
    done: int  # The present round's planned levels.
    queries: Int[Array, " horizon"]  # The labels of the finished rounds.
    steps: Int[Array, " horizon"]  # Their simulator steps.


class _RoundKeys(NamedTuple):
    claims: Array
    accuracy: Array
    levels: Array
    policy: Array
    validation: Array
    verdicts: Array


@compiled(level=0)
def _round_keys(key: Array, number: int) -> _RoundKeys:
    claims, rounds = jax.random.split(key)
    planning, accuracy = jax.random.split(jax.random.fold_in(rounds, number))
    keys = _RoundKeys(claims, accuracy, *jax.random.split(planning, 4))
    return keys._replace(policy=jax.random.bits(keys.policy, (2,), jnp.uint32))


def run_plan(
    key: Array,
    sim: Simulator,
    settings: PlanSettings,
    target: AccuracyTarget | None = None,
    progress: bool = False,
    path: str | os.PathLike[str] | None = None,
) -> Plan:
    """Plan on checked settings. An eager call warns of failure. A traced one has derivatives."""
    if is_eager():
        result = _plan_in_rounds(key, sim, settings, target, progress, path)
        quiet = Status.EXACT, Status.NOISY, Status.UNREFINED
        if not np.isin(np.asarray(result.status), quiet).all():
            warn(describe_failure(result), RecoveryWarning)
        return result
    if target is not None or path is not None or settings.design == "chosen":
        name = target.name if target else 'design="chosen"' if path is None else "checkpoint"
        raise TypeError(
            f"{name} is driven from the host, so it cannot run under jit or vmap, "
            "and has no derivative"
        )
    settings = settings._replace(traced=sim.stochastic)

    def solve(key: Array, sim: Simulator) -> Plan:
        found = _plan_in_rounds(key, sim, settings, None, progress, None)
        return replace(found, policy=replace(found.policy, sim=None))

    def follow(found: Plan, key: Array, sim: Simulator) -> Plan:
        keys = _round_keys(key, 0)
        return follow_plan(found, sim, keys.levels, keys.validation, settings)

    def vet(found: Plan, given: PyTree, moving: PyTree) -> Array:
        return has_derivative(found, given[1], moving[1])

    result = differentiable(solve, follow, key, sim, vet=vet)
    fits = tuple(map(published, result.fits))
    return replace(result, policy=replace(result.policy, sim=sim), fits=fits)


def _plan_in_rounds(
    key: Array,
    sim: Simulator,
    settings: PlanSettings,
    target: AccuracyTarget | None,
    progress: bool,
    path: str | os.PathLike[str] | None,
) -> Plan:
    """Run backward passes until any target is met, and keep their progress in the file `path`."""
    chosen, tuning = settings.design == "chosen", settings.tuning
    blank = blank_levels(sim, settings)
    if target is not None and sim.stochastic:
        for family, fits in zip(settings.families, blank.fits, strict=True):
            if fits.uncertainty is None:
                raise ValueError(f"{target.name} needs standard errors, and {family} gives none")
    claim_key = _round_keys(key, 0).claims
    contradicted = rare = None
    if not settings.prefix:
        contradicted = check_claims(claim_key, sim, settings.dtype, tuning.checks)

    store = Checkpoint(path, "planning checkpoint")
    if path is not None:
        store.claim(_identify(key, sim, settings, target))
    position = store.position(_PlanPosition(0, settings.samples, 0, blank.steps, blank.steps))
    state = store.restore(blank)
    if chosen and position.samples != settings.samples:
        position, state = _reopen_spent_levels(position, state, settings)
    if target is not None:
        rare = find_rare_outcomes(claim_key, sim, settings.dtype, tuning.accuracy)

    while True:
        keys, sized = _round_keys(key, position.rounds), settings._replace(samples=position.samples)
        families, schedule = settings.families, settings.schedule
        policy = GreedyPolicy(sim, blank.models, keys.policy, families, schedule, settings.dtype)
        stages = chosen_stages if chosen else random_stages
        title = "Planning" if chosen else f"Planning, {max(sized.samples):,} labels a level"

        def write(state: PlannedLevels, done: int, position: _PlanPosition = position) -> None:
            store.write(position._replace(done=done), state)

        write(state, position.done)  # A path that cannot be written fails before the work.
        state = induct_backward(
            [stages(keys.levels, policy, sized, index) for index in range(len(families))],
            schedule,
            state,
            done=position.done,
            title=title if progress else None,
            after_level=write,
            pure=not chosen and is_eager() and not calls_host(sim),
        )
        policy = replace(policy, models=state.models)
        result = _judge_plan(keys, policy, state, settings, contradicted)
        if target is None or rare is None:
            break
        queries, steps = result.level_queries + position.queries, state.steps + position.steps
        result = replace(result, level_queries=queries, level_steps=steps)
        rounds = position.rounds + 1
        result = estimate_error(keys.accuracy, target, result, tuning.accuracy)
        result = rare.allow_for(result, min(sized.samples), tuning.accuracy)
        result, more = next_samples(target, result, sized, rounds)
        if more is None:
            break
        samples = settings.with_samples(more).samples
        state = blank._replace(fits=state.fits)  # They are warm starts until they are replaced.
        position = _PlanPosition(rounds, samples, 0, queries, result.level_steps)
    return result


def _identify(
    key: Array, sim: Simulator, settings: PlanSettings, target: AccuracyTarget | None
) -> Identity:
    """Return what a checkpoint must share with this call to be resumed by it."""
    names, chosen = [_name(family) for family in settings.families], settings.design == "chosen"
    plain = "design", "method", "labels", "prefix", "search_rounds"
    described = {
        "key": as_plain_array(key).tolist(),
        **{name: getattr(sim, name) for name in ("horizon", "dim", "affine", "stochastic")},
        "family": names[0] if len(names) == 1 else [names[index] for index in settings.schedule],
        "target": None if target is None else {"name": target.name, "value": target.value},
        "dtype": np.dtype(settings.dtype).name,
        "discount": None if sim.discount == 1 else sim.discount,  # Format 1 has none.
        **{name: getattr(settings, name) for name in plain},
    }
    # Under a target the samples follow from the budget, and with chosen queries they are it.
    budget = target.budget if target else max(settings.samples) if chosen else None
    described |= {} if budget else {"samples": settings.samples}
    answers = jax.tree.leaves(fixed_answers(sim, settings.dtype))
    return Identity(described, answers, budget, operations(sim, settings.dtype), software())


def _name(family: Family) -> str:
    """Return a name that is the same in every process, which the default `repr` is not."""
    if type(family).__repr__ is object.__repr__:
        return f"{type(family).__qualname__}({getattr(family, '__dict__', '')})"
    return repr(family)


def _reopen_spent_levels(
    position: _PlanPosition, state: PlannedLevels, settings: PlanSettings
) -> tuple[_PlanPosition, PlannedLevels]:
    """Go back to the last level whose chosen queries ran out, and keep the levels after it."""
    statuses = [np.asarray(stack.status) for stack in state.fits]
    spent = [statuses[it][h] == Status.BUDGET_SPENT for h, it in enumerate(settings.schedule)]
    done = min(position.done, [*spent[::-1], True].index(True))
    record = jax.tree.map(lambda flags: flags.at[: len(spent) - done].set(True), state.record)
    return position._replace(samples=settings.samples, done=done), state._replace(record=record)


def _judge_plan(
    keys: _RoundKeys,
    policy: GreedyPolicy,
    state: PlannedLevels,
    settings: PlanSettings,
    contradicted: Bool[Array, " horizon"] | None,
) -> Plan:
    """Validate the planned levels, and return the plan with its verdicts.

    `contradicted` marks the levels on which the simulator was seen to break its claims.
    """
    stacks, online_labels = state.fits, None
    if contradicted is None:  # Online, only the episodes can show that.
        stacks, contradicted = judge_online(keys.verdicts, policy, state, settings.tuning.checks)
        online_labels = tuple(stack.y for stack in state.fits)
    validation = validate(keys.validation, policy, stacks, state.record, settings, online_labels)
    status, objections, queries = _summarise(
        policy.without_functions(), stacks, validation, contradicted
    )
    return Plan(
        policy=policy,
        fits=tuple(
            unheaded(fit_at(stacks[index], np.int32(h)))
            for h, index in enumerate(settings.schedule)
        ),
        status=status,
        exact_argmax=validation.record.exact,
        finite_rewards=validation.record.finite,
        level_queries=queries,
        level_steps=state.steps,
        witnesses=state.witnesses,
        prefix=settings.prefix,
        value=validation.value,
        predicted=validation.predicted,
        objections=objections,
        level_check_steps=validation.steps,
    )


@compiled(level=0)
def _summarise(
    policy: GreedyPolicy,
    stacks: tuple[Fit, ...],
    validation: PlanValidation,
    contradicted: Bool[Array, " horizon"],
) -> tuple[Int[Array, " horizon"], Int[Array, " horizon"], Int[Array, " horizon"]]:
    """Return each level's status, any objection that decides that status, and its label count."""
    record, fitted = validation.record, policy.by_level([stack.status for stack in stacks])
    broken = ~record.finite | (fitted == int(Status.NON_FINITE))
    # One level's NaN spreads through the validation rollouts, and says nothing of other levels.
    objected = (validation.objections != 0) & is_ok(fitted) & ~broken.any()
    # Other actions and the whole return are judged by the later levels' fits, so those must hold.
    objected &= (validation.objections == int(Objection.POLICY_ACTION)) | _onwards(is_ok(fitted))
    exact_onwards = _onwards(fitted == int(Status.EXACT))
    status = first_status(
        (contradicted | exact_onwards & ~record.in_range, Status.BAD_SIMULATOR),
        (broken, Status.NON_FINITE),
        (~record.sampled & ~record.unused, Status.UNDERDETERMINED),
        (~record.bounded, Status.UNBOUNDED),
        (objected, Status.MISFIT),
        otherwise=fitted,
    )
    # Whatever else has passed, a plan is not ok if it holds a number that is not finite.
    not_finite = ~policy.by_level([jax.vmap(all_finite)(stack) for stack in stacks])
    not_finite = not_finite.at[0].max(~all_finite((validation.value, validation.predicted)))
    status = jnp.where(is_ok(status).all() & not_finite, jnp.int32(Status.NON_FINITE), status)
    objections = jnp.where(objected & (status == int(Status.MISFIT)), validation.objections, 0)
    return status, objections, policy.by_level([stack.queries for stack in stacks])


def _onwards(flags: Bool[Array, " horizon"]) -> Bool[Array, " horizon"]:
    """Return whether the flag holds on each level and on all after it."""
    return jax.lax.cummin(flags.astype(int), reverse=True) == 1
