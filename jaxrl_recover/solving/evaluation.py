"""The end of `solve`: evaluate the best policy, bound the optimum, and say what is in doubt."""

import math
import time

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Shaped

from jaxrl_recover.bounds.estimates import Episodic
from jaxrl_recover.bounds.relaxation import STILL_GROWING, PathSums, Relaxation
from jaxrl_recover.bounds.sequential_test import (
    Findings,
    Goal,
    certificate_fields,
    judge_samples,
    measure_gap,
)
from jaxrl_recover.mdp.pool import DRAWS_A_CALL, draw_noise
from jaxrl_recover.solving import doubts
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.search import Search
from jaxrl_recover.solving.selection import (
    PolicyCandidate,
    PolicyEvaluator,
    score,
    split_key,
    steps_per_episode,
)

_MAX_EPISODE_LENGTH = 2**18  # Longer episodes are not played if a method has valued its own policy.


def evaluate_best(
    key: jax.Array, search: Search, facts: Facts, goal: Goal
) -> tuple[SolveResult, Findings]:
    """Return the result for the search's best policy, and what was found of its gap."""
    best, evaluator, position, sim = search.best, search.evaluator, search.position, search.sim
    assert best is not None
    (value_key, bound_key, baseline_key), settings = split_key(key, 3), evaluator.settings

    # Measure the value.
    batches = _evaluation_batches(search, best, goal.budget)
    deadline = goal.deadline + settings.grace_seconds
    measured = evaluator.measure(value_key, best.policy, batches, deadline)
    estimate = Episodic.of(measured.returns, facts)
    samples = PathSums(*best.bounds.T[:3]) if isinstance(best.bounds, np.ndarray) else None
    estimate = estimate.allowing_for(samples, steps_per_episode(sim)) if samples else estimate
    predicted = math.nan if isinstance(best.policy, RulePolicy) else measured.predicted
    value, stderr = float(estimate.value.mean), float(estimate.value.stderr)
    scale = doubts.scale_of(value if estimate.episodes else predicted, estimate.deviation)

    # Bound the optimum. The baselines may be needed afterwards, so their steps are held back.
    unplayed = 1 + (best.returns is None)
    baseline_steps = evaluator.cost(1 + unplayed * evaluator.counts.selection_batches)
    findings = Findings(search.steps, position.gap_tests, position.interim_tests)
    flags = Doubt(best.doubt_flags)
    tolerance = scale * (settings.long_run_model_error if sim.average else settings.model_error)
    if measured.cut_short:
        findings.no_bound, flags = STILL_GROWING, flags | Doubt.CONTRADICTED
    elif isinstance(best.bounds, str):
        findings.no_bound = best.bounds
    elif samples is not None and _model_fits(samples, value, stderr, tolerance):
        findings = judge_samples(samples, estimate, goal, findings)
    else:
        flags |= Doubt.CONTRADICTED * (samples is not None)
        kind = type(best.policy)
        functions = Partial(kind.values, best.policy), Partial(kind.actions, best.policy)
        problem = Relaxation(sim, *functions)
        bound_goal = goal._replace(budget=goal.budget and goal.budget - baseline_steps)
        findings = measure_gap(bound_key, problem, facts, estimate, bound_goal, findings)
    dtype = facts.signature.dtype
    fields = certificate_fields(estimate, findings, dtype)

    # Look for reasons to doubt the policy, unless the bound shows that it is good.
    gap = jax.device_get(fields["gap"])
    if not (findings.certified or (gap and doubts.is_near_optimal(gap.mean, gap.stderr, scale))):
        is_contradicted = doubts.is_contradicted(predicted, value, stderr, measured.returns)
        flags |= Doubt.CONTRADICTED * is_contradicted
        flags |= Doubt.OUTDONE * _is_outdone(baseline_key, search, best, facts, scale)
        if best.bounds is None:  # A method that speaks of a bound has finished its policy.
            scores = search.state.scores if search.state else ()
            flags |= Doubt.IMPROVING * doubts.is_improving(scores, position.ended, scale)
        affordable = goal.budget is None or findings.steps + baseline_steps <= goal.budget
        skipped = time.monotonic() > goal.deadline and (flags or best.bounds is not None)
        if estimate.episodes and affordable and not skipped:
            steps_before = evaluator.steps
            flags |= Doubt.TRIVIAL * _is_trivial(baseline_key, evaluator, best, measured.action)
            fields["steps"] = findings.steps = findings.steps + evaluator.steps - steps_before

    numbers = {"predicted": predicted, "region": measured.region}
    numbers["pass_values"] = position.policy_values or [fields["value"].mean]
    fields |= {name: jax.device_put(np.asarray(number, dtype)) for name, number in numbers.items()}
    fields |= {"visited": measured.visited, "doubt_flags": jax.device_put(np.int32(flags))}
    return SolveResult(**fields, policy=best.policy, method=best.method), findings


def _evaluation_batches(search: Search, best: PolicyCandidate, budget: int | None) -> int:
    """Return how many batches of episodes measure the value. A method's own samples spare some."""
    evaluator, left = search.evaluator, math.inf if budget is None else budget - search.steps
    batches = int(min(evaluator.counts.evaluation_batches, left / evaluator.cost(1)))
    if not isinstance(best.bounds, np.ndarray):
        return max(batches, 1)
    if steps_per_episode(search.sim) > _MAX_EPISODE_LENGTH:
        return 0
    if len(best.bounds) < evaluator.settings.min_bound_samples:
        return batches
    return min(batches, max(evaluator.counts.selection_batches // 2, 1))


def _model_fits(samples: PathSums, value: float, stderr: float, tolerance: float) -> bool:
    """Return whether the model behind the samples values the policy as its episodes do.

    If no episode was played, `value` is NaN and the model is trusted.
    """
    sampling_error = 5 * math.hypot(stderr, samples.own.std(ddof=1))
    return not abs(samples.own.mean() - value) > sampling_error + tolerance


def _is_outdone(
    key: jax.Array, search: Search, best: PolicyCandidate, facts: Facts, scale: float
) -> bool:
    """Return whether choosing among the run's candidates by the start state would gain clearly.

    That choice is itself a policy only without noise. A step that reads its key may still have
    none, since it may scale the draw by 0.
    """
    if search.max_returns is None or best.returns is None:
        return False
    if not doubts.is_outdone(score(search.max_returns, best.returns), scale):
        return False
    draws = draw_noise(key, search.sim, facts.signature.dtype, DRAWS_A_CALL) if facts.noisy else []
    return all(np.all(draw == draw[0]) for draw in draws)


def _is_trivial(
    key: jax.Array,
    evaluator: PolicyEvaluator,
    best: PolicyCandidate,
    action: Shaped[np.ndarray, "*action"],
) -> bool:
    """Return whether paired episodes fail to show the policy beating a constant or random one."""
    returns = evaluator.with_returns(best).returns
    assert returns is not None
    baseline = evaluator.best_baseline(key, returns, action)
    if baseline is None:
        return False
    baseline_returns = evaluator.returns(baseline, strict=False)
    if not np.isfinite(baseline_returns).all():
        return False
    paired = score(returns, baseline_returns)
    return paired.gain <= paired.stderr
