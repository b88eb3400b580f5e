"""Looks at the gap between a policy and the bound: how large each is, and when one certifies."""

import dataclasses
import math
import time
import warnings
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import Finite
from jaxrl_recover.bounds.concave import ConcaveRelaxer
from jaxrl_recover.bounds.estimates import Episodic, estimates, smallest_chance
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    NoBoundError,
    OutOfStepsError,
    PathSums,
    Relaxation,
    Relaxer,
)
from jaxrl_recover.inputs import check_positive
from jaxrl_recover.mdp.rare_outcomes import search_rare
from jaxrl_recover.mdp.simulator import Signature
from jaxrl_recover.numerics.arrays import concatenate, host_generator
from jaxrl_recover.solving.concavity import why_no_concave_bound
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.importance import REPLICATES, Proposal
from jaxrl_recover.status import RecoveryWarning, Status

_RISK = 0.05  # Of a wrong certificate. Each test takes half of what is left.
_MOST_PATHS, _MOST_DRAWS = 2**22, 2**16
_PROMISING = 0.75  # A gap above this share of epsilon is cheaper to shrink than to pin down.
_AIM, _SHRINKING = 0.55, 0.6  # The share to shrink it to, and the power of the draws that does.
# About the steps of a small simulator that a bound may take: unasked, and for an epsilon.
_LEAST_WORK, _USUAL_WORK, _CERTIFYING_WORK = 2e7, 1.2e8, 8e9
# A small sample may look certain. So a test takes this many draws, or paths, or else steps.
_TEST_DRAWS, _TEST_PATHS, _TEST_STEPS = 2**20, 2**16, 2**24
_SEARCH_STEPS = 2**20  # For rare outcomes. With an epsilon they are four times as many.
_TOO_DEAR = "would take more steps than it was allowed"
_TOO_LATE = "the time ran out. Give more seconds"
_EXCEEDED = "the policy's episodes earn more than its paths allow, so those miss a late reward"
_SLACK = 1e-2  # Of the value, for the episodes' round-off.

InterimTest = tuple[float, float, float]
"""The steps so far, the value and the bound."""


@dataclasses.dataclass
class Findings:
    """All that is known of a policy. It carries over to a better one, but for the last four."""

    steps: int
    tests: int = 0
    looks: tuple[InterimTest, ...] = ()
    paths: PathSums | None = None
    no_bound: str | None = None
    certified: bool = False
    wants_better: bool = False  # The policy or its values are at fault, and not the draws.


def as_epsilon(epsilon: float | None) -> float | None:
    if epsilon is None:
        return None
    check_positive("epsilon", epsilon, finite=True)
    return float(epsilon)


class Goal(NamedTuple):
    epsilon: float | None
    budget: int | None
    improvable: bool  # A better policy can be learned.
    deadline: float = math.inf  # On the monotonic clock.

    def allowance(self, steps: int, signature: Signature) -> int:
        """For looks, after `steps`. With no epsilon, it is at most about as many again."""
        weight = 1 + sum(leaf.size for leaf in jax.tree.leaves(signature.state)) / 8
        left = math.inf if self.budget is None else self.budget - steps
        if self.epsilon is None:
            return int(min(left, max(steps, _LEAST_WORK / weight), _USUAL_WORK / weight))
        return int(max(_CERTIFYING_WORK / weight - steps, 0) if self.budget is None else left)


def measure_gap(
    key: jax.Array,
    problem: Relaxation,
    facts: Facts,
    plain: Episodic,
    goal: Goal,
    before: Findings,
) -> Findings:
    """One look, or with `epsilon` as many as it takes. Each has fresh paths."""
    found, epsilon = Findings(before.steps, before.tests, before.looks), goal.epsilon
    finite = isinstance(problem.sim.actions, Finite)
    if not finite and (cause := why_no_concave_bound(problem.sim, facts)):
        found.no_bound = cause
        return found
    if problem.sim.average:
        found.no_bound = "a long-run average gets one only from solve, and a whole table"
        return found
    if time.monotonic() > goal.deadline:
        found.no_bound = _TOO_LATE
        return found
    allowance = goal.allowance(found.steps, facts.signature)
    relaxer: Relaxer | ConcaveRelaxer
    if finite:
        relaxer = Relaxer.of(problem, facts, plain.deviation, allowance)
    else:
        relaxer = ConcaveRelaxer.of(problem, facts, plain, epsilon, allowance)
    looker, relaxer.deadline = _Looker(key, relaxer, facts, plain, found), goal.deadline
    try:
        looker.prepare(_SEARCH_STEPS * (1 if epsilon is None else 4))
        if epsilon is not None:
            _certify(looker, epsilon, goal.improvable)
        elif facts.noisy or facts.random_start:
            looker.look(*relaxer.usual_look())
        else:
            looker.look(FEWEST_PATHS, 1)
    except OutOfStepsError:
        remedy = "Give epsilon, or a larger budget" if epsilon is None else "Give a larger budget"
        dear = f"{'trying every action' if finite else 'its paths'} {_TOO_DEAR}. {remedy}"
        cause = _TOO_LATE if time.monotonic() > goal.deadline else dear
        found.no_bound = cause if found.paths is None else None
    except NoBoundError as error:
        found.paths, found.no_bound = None, str(error)
    if found.paths is not None and _is_exceeded(found.paths, plain, epsilon or 0):
        found.paths, found.no_bound, found.certified = None, _EXCEEDED, False
    found.steps += relaxer.steps
    return found


def _is_exceeded(paths: PathSums, plain: Episodic, epsilon: float) -> bool:
    """Whether the episodes beat the bound. Random ones may, by missing a rare loss."""
    value = float(plain.value.mean)
    slack = epsilon + 5 * paths.stderr(paths.best) + _SLACK * max(abs(value), 1)
    return not plain.random and value > paths.best.mean() + slack


def judge_samples(paths: PathSums, plain: Episodic, goal: Goal, before: Findings) -> Findings:
    """One look, at the few independent samples of a bound that a method made itself."""
    value, bound, gap = estimates(plain, paths)
    look = float(before.steps), float(value.mean), float(bound.mean)
    found = Findings(before.steps, before.tests, (*before.looks, look), paths)
    if goal.epsilon is not None:
        found.tests += 1
        deviations = stdtrit(len(paths.best) - 1, 1 - _RISK / 2**found.tests)
        round_off = np.finfo(plain.value.mean.dtype).eps * np.abs(paths.best).max()
        found.certified = bool(gap.mean + deviations * gap.stderr + round_off <= goal.epsilon)
        found.wants_better = goal.improvable and not found.certified and bool(gap.mean > 0)
    return found


class _Looker:
    def __init__(
        self,
        key: jax.Array,
        relaxer: Relaxer | ConcaveRelaxer,
        facts: Facts,
        plain: Episodic,
        found: Findings,
    ) -> None:
        self.key, self.facts, self.plain, self.found = key, facts, plain, found
        self.relaxer = relaxer
        self.pooled = 0  # The keys from which a proposal comes.

    def prepare(self, work: int) -> None:
        """Scout. If about `work` steps find rare outcomes, make the paths meet them often."""
        relaxer, signature = self.relaxer, self.facts.signature
        relaxer.scout(self._key(0))
        if not self.facts.noisy or self.facts.on_host:  # An adapter's key may not fix its outcome.
            return
        if (situations := relaxer.situations(self._key(-1))) is None:
            return
        rng, left = host_generator(self._key(-2)), relaxer.allowance - relaxer.steps
        rare = search_rare(rng, relaxer.problem.sim, signature, situations, work, left // 8)
        relaxer.steps += rare.steps
        if rare.importance.any():
            relaxer.proposal, self.pooled = Proposal.of(rng, rare, signature.dtype), rare.pool.whole

    def look(self, count: int, draws: int) -> PathSums:
        """Return at least `count` paths, or those that the allowance pays for."""
        relaxer, parts, done, last = self.relaxer, list[PathSums](), 0, 0
        try:
            while done < count and relaxer.steps + last <= relaxer.allowance:
                before, batch = relaxer.steps, relaxer.batch(count - done, draws)
                parts.append(relaxer.paths(self._key(1 + len(parts)), batch, draws, done))
                done, last = done + batch, relaxer.steps - before
        except OutOfStepsError:
            pass
        if done < FEWEST_PATHS:
            raise OutOfStepsError
        starts = done if self.facts.random_start else math.inf
        seen = (self.pooled or relaxer.seen(done, draws)) if self.facts.noisy else starts
        best, own = concatenate([it[:2] for it in parts])
        paths = self.found.paths = PathSums(best, own, seen, starts, relaxer.proposal is not None)
        value, bound, _ = estimates(self.plain, paths)
        steps = self.found.steps + relaxer.steps
        self.found.looks += ((float(steps), float(value.mean), float(bound.mean)),)
        return paths

    def _key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self.key, len(self.found.looks)), number + 2)


def _certify(looker: _Looker, epsilon: float, improvable: bool) -> None:
    """A look is a test, and uses up some of the risk, only if the one before it gave hope."""
    found, relaxer, noisy = looker.found, looker.relaxer, looker.facts.noisy
    draws = relaxer.first_draws if noisy else 1

    def margin(paths: PathSums, gaps: np.ndarray, count: int) -> float:
        risk, (each, shared) = _RISK / 2 ** (found.tests + 1), paths.variances(gaps)
        # Gaps are skewed: a rare path that was not drawn may lose as much as returns vary.
        spread = max(float(np.ptp(gaps)), looker.plain.deviation * (not paths.pooled))
        chance = NormalDist().inv_cdf(1 - risk) * (each / count) ** 0.5
        chance = math.hypot(chance, stdtrit(REPLICATES - 1, 1 - risk) * shared**0.5)
        return chance - math.log(risk) * spread / count + relaxer.round_off

    def paths_needed(paths: PathSums, gaps: np.ndarray, share: float) -> int | None:
        if gaps.mean() > share * epsilon:
            return None
        counts = np.geomspace(2 * FEWEST_PATHS, _MOST_PATHS, 70).astype(int).tolist()
        room = 0.75 * (epsilon - gaps.mean())
        return next((it for it in counts if margin(paths, gaps, it) <= room), None)

    count, coarser, cost = None, None, 0.0
    while True:
        before, wanted = relaxer.steps, count or FEWEST_PATHS
        if count and (noisy or looker.facts.random_start):
            steps = min(
                _TEST_STEPS / (16 if looker.pooled else 1), (relaxer.allowance - before) / 2
            )
            wanted = max(count, int(min(_TEST_DRAWS / draws, _TEST_PATHS, steps / cost / draws)))
        paths = looker.look(wanted, draws)
        gaps, missed = paths.best - paths.own, looker.plain.missed_by(paths)
        gap, cost = float(gaps.mean()), max(relaxer.steps - before, 1) / len(gaps) / draws
        if count:
            found.certified = gap + margin(paths, gaps, len(gaps)) + missed <= epsilon
            found.tests += 1
            if found.certified or len(gaps) < count or count > _MOST_PATHS:
                return
        final = not noisy or draws >= _MOST_DRAWS
        final |= coarser is not None and _limit(coarser, (draws, gap)) > _PROMISING * epsilon
        if count := paths_needed(paths, gaps, 0.95 if final and not improvable else _PROMISING):
            # Paths that miss what the episodes saw cannot pass, so there must be more of them.
            count = max(count, 4 * len(gaps) * (missed > epsilon / 4))
            continue
        if final:
            # A new policy is no use unless its gap can be measured as well as this one's.
            found.wants_better = improvable and 3 * relaxer.steps <= relaxer.allowance
            return
        growth = float(np.clip((gap / (_AIM * epsilon)) ** (1 / _SHRINKING), 2, 4))
        count = paths_needed(paths, gaps / growth**_SHRINKING, _PROMISING)
        coarser, draws = (draws, gap), int(growth * draws)


def _limit(coarser: tuple[int, float], finer: tuple[int, float]) -> float:
    """The gap that endless draws would leave, from two pairs of draws and gap."""
    return finer[1] - (coarser[1] - finer[1]) / ((finer[0] / coarser[0]) ** 0.5 - 1)


def certificate_fields(plain: Episodic, found: Findings, dtype: np.dtype) -> PyTree:
    value, bound, gap = (plain.value, None, None)
    if found.paths is not None:
        value, bound, gap = estimates(plain, found.paths)
    numbers: PyTree = dict(
        value=value, bound=bound, gap=gap, looks=np.reshape(found.looks, (-1, 3))
    )
    status = Status.CERTIFIED if found.certified else Status.APPROXIMATE
    numbers["smallest_chance"] = smallest_chance(plain, found.paths)
    fields = jax.tree.map(lambda it: jax.device_put(np.asarray(it, dtype)), numbers)
    status_code = jax.device_put(np.int32(status))
    return fields | {"steps": found.steps, "status": status_code, "no_bound": found.no_bound}


def warn_if_uncertified(
    result: object, epsilon: float | None, found: Findings, stacklevel: int
) -> None:
    if epsilon is not None and not found.certified:
        message = f"The policy could not be certified to within {epsilon:g}.\n{result}"
        warnings.warn(message, RecoveryWarning, stacklevel=stacklevel)
