"""The end of `solve`: measure the best policy, bound the optimum, and say what is in doubt."""

import math
import time

import jax
import numpy as np
from jax.tree_util import Partial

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
    LONGEST_EPISODE,
    Best,
    score,
    split_key,
    steps_an_episode,
)

# The share of the value by which a method's model may miss the episodes: for their round-off,
# and in a long run for their start.
_MODEL_ERROR, _LONG_RUN_ERROR = 1e-3, 1e-2
_ENOUGH_SAMPLES = 8  # Of a method's own bound, for them to measure its value too.
_GRACE = 1.0  # Seconds past the deadline in which episodes still begin.


def judge(key: jax.Array, search: Search, facts: Facts, goal: Goal) -> tuple[SolveResult, Findings]:
    """Return the result for the search's best policy, and what its gap calls for."""
    best, referee, position = search.best, search.referee, search.position
    assert best is not None
    (value_key, bound_key, baseline_key), dtype = split_key(key, 3), facts.signature.dtype
    batches = _batches(search, best, goal.budget)
    measured = referee.measure(value_key, best.policy, batches, goal.deadline + _GRACE)
    plain = Episodic.of(measured.returns, facts)
    samples = PathSums(*best.bounds.T) if isinstance(best.bounds, np.ndarray) else None
    plain = plain.allowing_for(samples, steps_an_episode(search.sim)) if samples else plain
    predicted = math.nan if isinstance(best.policy, RulePolicy) else measured.predicted
    value, stderr = float(plain.value.mean), float(plain.value.stderr)
    scale = doubts.scale_of(value if plain.episodes else predicted, plain.deviation)

    # The baselines may be needed after the bound, so their steps are kept from it.
    baselines = referee.cost(1 + referee.sizes.comparing * (1 + (best.returns is None)))
    found, flags = Findings(search.steps, position.tests, position.looks), Doubt(best.doubt_flags)
    slack = scale * (_LONG_RUN_ERROR if search.sim.average else _MODEL_ERROR)
    if measured.cut_short:
        found.no_bound, flags = STILL_GROWING, flags | Doubt.CONTRADICTED
    elif isinstance(best.bounds, str):
        found.no_bound = best.bounds
    elif samples is not None and _model_fits(samples, value, stderr, slack):
        found = judge_samples(samples, plain, goal, found)
    else:
        flags |= Doubt.CONTRADICTED * (samples is not None)
        kind, share = (
            type(best.policy),
            goal._replace(budget=goal.budget and goal.budget - baselines),
        )
        functions = Partial(kind.values, best.policy), Partial(kind.actions, best.policy)
        problem = Relaxation(search.sim, *functions)
        found = measure_gap(bound_key, problem, facts, plain, share, found)
    fields = certificate_fields(plain, found, dtype)

    gap = jax.device_get(fields["gap"])
    if not (found.certified or (gap and doubts.is_near_optimal(gap.mean, gap.stderr, scale))):
        flags |= Doubt.CONTRADICTED * doubts.is_contradicted(
            predicted, value, stderr, measured.returns
        )
        flags |= Doubt.OUTDONE * _is_outdone(baseline_key, search, best, facts, scale)
        scores = search.state.scores if search.state else ()
        if best.bounds is None:  # A method that speaks of a bound has finished its policy.
            flags |= Doubt.IMPROVING * doubts.is_improving(scores, position.ended, scale)
        affordable = goal.budget is None or found.steps + baselines <= goal.budget
        spared = time.monotonic() > goal.deadline and (flags or best.bounds is not None)
        if plain.episodes and affordable and not spared:
            steps = referee.steps
            flags |= Doubt.TRIVIAL * _is_trivial(baseline_key, search, best, measured.action)
            fields["steps"] = found.steps = found.steps + referee.steps - steps

    numbers = {"predicted": predicted, "region": measured.region}
    numbers["pass_values"] = position.values or [fields["value"].mean]
    fields |= {name: jax.device_put(np.asarray(it, dtype)) for name, it in numbers.items()}
    fields["visited"] = measured.visited
    flagged = jax.device_put(np.int32(flags))
    return SolveResult(**fields, policy=best.policy, method=best.method, doubt_flags=flagged), found


def _batches(search: Search, best: Best, budget: int | None) -> int:
    """Return how many batches of episodes measure the value. A method's own samples spare some."""
    sizes, left = search.referee.sizes, math.inf if budget is None else budget - search.steps
    batches = int(min(sizes.measuring, left / search.referee.cost(1)))
    if not isinstance(best.bounds, np.ndarray):
        return max(batches, 1)
    if steps_an_episode(search.sim) > LONGEST_EPISODE:
        return 0
    return (
        min(batches, max(sizes.comparing // 2, 1))
        if len(best.bounds) >= _ENOUGH_SAMPLES
        else batches
    )


def _model_fits(samples: PathSums, value: float, stderr: float, slack: float) -> bool:
    """Whether the model that gave the samples values the policy as its episodes do, if any ran."""
    chance = 5 * math.hypot(stderr, samples.own.std(ddof=1))
    return not abs(samples.own.mean() - value) > chance + slack


def _is_outdone(key: jax.Array, search: Search, best: Best, facts: Facts, scale: float) -> bool:
    """Whether choosing among the run's policies by the start would gain clearly.

    That is itself a policy only without noise. A step may read its key, and scale the draw by 0.
    """
    if search.ceiling is None or best.returns is None:
        return False
    if not doubts.is_outdone(score(search.ceiling, best.returns), scale):
        return False
    draws = draw_noise(key, search.sim, facts.signature.dtype, DRAWS_A_CALL) if facts.noisy else []
    return all(np.all(it == it[0]) for it in draws)


def _is_trivial(key: jax.Array, search: Search, best: Best, action: np.ndarray) -> bool:
    """Whether the policy fails to beat the best constant or random one, on paired episodes."""
    returns, referee = search.referee.played(best).returns, search.referee
    assert returns is not None
    baseline = referee.best_baseline(key, returns, action)
    if baseline is None or not np.isfinite(others := referee.returns(baseline, False)).all():
        return False
    lead = score(returns, others)
    return lead.gain <= lead.stderr
