"""`solve`: choose a method, search for a policy, and give an account of the best."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
from tqdm import tqdm

from jaxrl_recover._jax import is_eager, one_blas_thread, raises_host_errors
from jaxrl_recover._warnings import warn
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.bounds.sequential_test import Findings, Goal, as_epsilon, warn_if_uncertified
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_key, check_positive
from jaxrl_recover.mdp.simulator import Policy, Simulator, check_simulator
from jaxrl_recover.mdp.snapshot import snapshot, snapshot_rule
from jaxrl_recover.solving.backward.method import Backward
from jaxrl_recover.solving.checkpointing import (
    identify,
    pack_result,
    take_old_policy,
    unpack_result,
)
from jaxrl_recover.solving.choice import Choice, choose
from jaxrl_recover.solving.concavity import check_concave
from jaxrl_recover.solving.diagnose import Facts, diagnose, replay, steps_per_second
from jaxrl_recover.solving.evaluation import evaluate_best
from jaxrl_recover.solving.method import Method, with_settings
from jaxrl_recover.solving.pathwise.method import Pathwise
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.search import Position, Search
from jaxrl_recover.solving.selection import (
    EpisodeCounts,
    PolicyCandidate,
    PolicyEvaluator,
    split_key,
)
from jaxrl_recover.solving.settings import DriverSettings, EvaluatorSettings
from jaxrl_recover.solving.swept import SolveReached, SweptProblem, swept_problem, working_on
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.storage.checkpoint import Checkpoint


@raises_host_errors
def solve(
    key: jax.Array,
    sim: Simulator,
    *,
    epsilon: float | None = None,
    budget: int | None = None,
    seconds: float | None = None,
    start: Policy | SolveResult | None = None,
    method: Method | None = None,
    width: int | None = None,
    samples: int | None = None,
    dtype: FloatType = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> SolveResult:
    """Find a good policy for any simulator, measure it, and bound how much more the best earns.

    If the actions are few and the states can be enumerated, `Tabular` solves the problem exactly,
    and otherwise `Backward` fits small networks. `Pathwise` trains a policy for continuous actions.
    Without `epsilon` the result is `APPROXIMATE`, and `solve` warns if it has `doubts`.
    `solve` is driven from the host, so it does not run under `jit` or `vmap`, though its policy
    does. `sweep` runs it on many problems.

    Args:
        key: A JAX random key.
        sim: The problem. It needs only `horizon`, `actions`, `step` and `reset`.
        epsilon: Spend more until `bound - value` is at most this at 95% confidence, which is
            `CERTIFIED`. If the budget ends first, or there is no bound, it warns.
        budget: The most simulator steps, all told. None is the simulator's `default_budget`,
            or else as many as the problem calls for.
        seconds: Return the best policy so far, measured, within a few seconds of this limit.
        start: A policy (h, state) -> action, or an earlier result. Methods explore around it, and
            it is the answer unless another policy does better on the same episodes.
        method: `rr.Tabular()`, `rr.Backward()`, `rr.Pathwise()` or your own. None chooses.
        width: The hidden units of each network. It is a setting of `Backward`, and chooses that.
        samples: The states that a level is fitted on. It too chooses `Backward`.
        dtype: float32 or float64. With None the simulator runs in its own types, and the
            networks in float32.
        progress: Show a progress bar. None shows one in a terminal or a notebook.
        checkpoint: A file that is written as the run goes. The same call resumes from it, with
            any `seconds`, and one with a larger `budget` goes on from its best policy.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator)
        >>> result.method, bool(np.isclose(shop.value(result.policy), shop.optimal_return))
        ('Tabular', True)

    References:
        Brown, Smith and Sun, "Information Relaxations and Duality in Stochastic Dynamic Programs"
        (2010).
    """
    deadline, key, epsilon = _deadline(seconds), as_key(key), as_epsilon(epsilon)
    swept, settings, evaluator_settings = swept_problem(), DriverSettings(), EvaluatorSettings()
    if progress is None:
        progress = _is_interactive() and not swept
    progress = as_flag("progress", progress)
    check_simulator(sim)
    budget = sim.default_budget if budget is None else as_count("budget", budget)
    if dtype is not None:
        sim = cast_inwards(sim, as_dtype(dtype))
    requested = with_settings(_requested_method(method, width, samples), dtype=dtype)
    check_solvable(sim, "solve")
    if swept and swept.trial:
        raise SolveReached(sim, dtype)

    # Examine the simulator, and choose the methods.
    sim = snapshot(sim, as_dtype(dtype), swept=swept is not None)
    store = Checkpoint(checkpoint, "solving checkpoint", sim)
    probe_key, selection_key, search_key, evaluation_key = split_key(key, 4)
    probe_episodes = 2 if budget and budget < 10_000 else 8
    facts, steps = replay(probe_key, sim, diagnose(sim, as_dtype(dtype)), probe_episodes)
    steps += check_concave(probe_key, sim, facts, budget)
    choice = Choice([requested]) if requested else choose(probe_key, sim, facts, budget, settings)
    methods = [with_settings(chosen, dtype=dtype) for chosen in choice.methods]
    steps += choice.steps

    # Find where the run begins, and how many steps it can afford.
    old_best, old_steps = take_old_policy(store, sim, facts, key, budget)
    saved: Any = store.position(None)
    position, affordable = Position(**saved["position"]) if saved else None, budget
    if facts.on_host and math.isfinite(deadline):
        # Slow steps are planned for, since a large batch of them cannot be cut short.
        rate, timed_steps = steps_per_second(probe_key, sim, facts, (budget or math.inf) / 50)
        done = position.steps + saved["state"]["steps"] if position else old_steps
        in_time = rate * (deadline - time.monotonic())
        limit = done + max(in_time, _min_steps(sim, methods, settings))
        affordable = int(limit) if limit < (budget or math.inf) else budget
        steps += timed_steps
    position = position or _first_position(
        sim, facts, affordable, epsilon, old_steps, steps, evaluator_settings
    )
    counts = EpisodeCounts(*position.episode_counts)
    evaluator = PolicyEvaluator(selection_key, sim, facts.signature, counts, evaluator_settings)
    given = None if start is None else _start_candidate(start, evaluator)
    if store.path is not None:
        store.claim(identify(key, sim, facts, methods, given, budget))
    if swept and swept.solves is not None:
        identity = identify(key, sim, facts, methods, given, None, swept=True)
        identity.settings.update(epsilon=epsilon, budget=budget, concave=sim.concave)
        if recalled := swept.recall(identity, sim):
            return unpack_result(recalled, evaluator, given)
    best = evaluator.best_of([given, old_best]) if given and old_best else given or old_best

    # In a batch, a problem would wait for the others, and a host's steps would mix their draws.
    batching = SweptProblem(batch=swept.batch) if swept and not (seconds or facts.on_host) else None
    threads = contextlib.nullcontext() if facts.on_host else one_blas_thread()
    bar = tqdm(total=1, disable=not progress, bar_format="{l_bar}{bar}| {elapsed}")
    with threads, bar, working_on(batching):
        search = Search(
            key=search_key,
            sim=sim,
            methods=methods,
            always_tried=choice.always_tried,
            evaluator=evaluator,
            store=store,
            position=position,
            start=given,
            deadline=deadline - min(settings.evaluation_seconds, (seconds or 0) / 4),
            bar=bar,
            settings=settings,
            best=best,
            warm_start=best,
        )
        if saved:
            search.resume(saved)
        goal = Goal(epsilon, affordable, True, deadline)
        result, findings = _run_rounds(evaluation_key, search, facts, goal)
        bar.update(1 - bar.n)
    if swept and swept.solves is not None:
        swept.remember(identity, pack_result(result))
    warn_if_uncertified(result, epsilon, findings)
    if result.doubts and (epsilon is None or findings.certified):
        warn(f"The result is in doubt.\n{result}", RecoveryWarning)
    return result


def _min_steps(sim: Simulator, methods: Sequence[Method], settings: DriverSettings) -> int:
    """Return the steps that the methods may take, however short the time limit is."""
    kinds = set(map(type, methods))
    only_pathwise = Pathwise in kinds and Backward not in kinds
    episodes = settings.min_pathwise_episodes if only_pathwise else settings.min_episodes
    return episodes * (sim.horizon or 100)


def _first_position(
    sim: Simulator,
    facts: Facts,
    budget: int | None,
    epsilon: float | None,
    old_steps: int,
    probe_steps: int,
    settings: EvaluatorSettings,
) -> Position:
    """Return the position of a new run, in which the simulator's probes took `probe_steps`.

    The `old_steps` of a checkpoint in format 2 count as a round, so no method need run again.
    """
    left = budget and max(budget - old_steps, 2)
    # With an epsilon, half of the budget is kept for the bound.
    round_budget = left if epsilon is None or left is None else left // 2
    # Episodes take about a tenth of what they are sized for, and more of a small remainder.
    sized_for = round_budget and budget and min(round_budget * (4 if old_steps else 1), budget)
    return Position(
        episode_counts=tuple(EpisodeCounts.of(sim, facts, sized_for, settings)),
        budget=budget,
        round_budget=round_budget,
        round=int(old_steps > 0),
        steps=old_steps + probe_steps,
        steps_before_round=old_steps,
    )


def _run_rounds(
    key: jax.Array, search: Search, facts: Facts, goal: Goal
) -> tuple[SolveResult, Findings]:
    """Search and evaluate, and search again if the budget has grown or the gap is too wide."""
    search.run()
    if search.has_grown(goal.budget) and goal.epsilon is None and search.position.ended:
        search.begin_round(goal.budget, goal.budget and goal.budget - search.steps)
        search.run()
    while True:
        position = search.position
        search.bar.set_description("Measuring")
        goal = goal._replace(improvable=search.may_retry(goal.budget))
        round_key = split_key(key, position.round + 1)[-1]
        result, findings = evaluate_best(round_key, search, facts, goal)
        if not findings.wants_better or time.monotonic() > search.deadline:
            return result, findings
        search.evaluator.steps += findings.steps - search.steps  # It counts the bound's steps too.
        left = goal.allowance(findings.steps, facts.signature)
        search.begin_round(
            goal.budget,
            left if search.has_own_bound else left // 2,  # Half is kept for any other bound.
            effort=min(position.effort + 1, search.settings.retries),
            gap_tests=findings.tests,
            interim_tests=findings.looks,
        )
        search.run()


def check_solvable(sim: Simulator, caller: str) -> None:
    """Raise if the call is traced, or if the simulator cannot be set to a state."""
    if not is_eager():
        raise TypeError(
            f"{caller} is driven from the host, so it cannot run under jit or vmap. "
            "For many problems, rr.sweep takes a function that calls solve."
        )
    if sim.sequential:
        raise ValueError(
            f"{caller} must set the simulator's state, to try every action there, and this one "
            "cannot be reset to a state. Give from_gymnasium restore=True, or get_state and "
            "set_state; or use plan_online."
        )


def _requested_method(method: object, width: int | None, samples: int | None) -> Method | None:
    """Return the method that the arguments ask for, if any."""
    if method is not None and (isinstance(method, type) or not isinstance(method, Method)):
        raise TypeError(f"method must be one such as rr.Tabular() or rr.Backward(), got {method!r}")
    if width is not None or samples is not None:
        if not isinstance(method, Backward | None):
            raise ValueError(f"width and samples are settings of Backward, and not of {method!r}")
        return with_settings(method or Backward(), width=width, samples=samples)
    return method


def _deadline(seconds: float | None) -> float:
    """Return when the time limit ends, on the monotonic clock."""
    if seconds is None:
        return math.inf
    check_positive("seconds", seconds)
    return time.monotonic() + float(seconds)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def _start_candidate(start: Any, evaluator: PolicyEvaluator) -> PolicyCandidate:
    """Return the user's `start` as a candidate, with its returns on the selection episodes."""
    policy = getattr(start, "policy", start)
    if not callable(policy):
        raise TypeError(
            f"start must be a policy (h, state) -> action or a result, got {start!r:.200}"
        )
    policy = evaluator.as_learned(snapshot_rule("start", policy, evaluator.signature, kept=True))
    name = "start" if isinstance(policy, RulePolicy) else getattr(start, "method", "start")
    try:
        return PolicyCandidate(policy, name, evaluator.returns(policy))
    except ValueError as error:
        error.add_note("Raised while solve played `start`.")
        raise
