"""A sequential test of the gap between a policy and the bound, and the sizes of its samples."""

import contextlib
import dataclasses
import math
import time
from statistics import NormalDist
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from jaxrl_recover._jax import PyTree
from jaxrl_recover._warnings import warn
from jaxrl_recover.actions import Finite
from jaxrl_recover.bounds.concave import ConcaveRelaxer, ConcaveSettings
from jaxrl_recover.bounds.estimates import Episodic, estimates, smallest_chance
from jaxrl_recover.bounds.finite import FiniteRelaxer, FiniteSettings
from jaxrl_recover.bounds.quasi_random import MOST_DRAWS
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    NoBoundError,
    OutOfStepsError,
    PathSums,
    Relaxation,
)
from jaxrl_recover.inputs import check_positive
from jaxrl_recover.mdp.rare_outcomes import search_rare
from jaxrl_recover.mdp.simulator import Signature
from jaxrl_recover.numerics.arrays import concatenate, host_generator
from jaxrl_recover.solving.concavity import why_no_concave_bound
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.importance import REPLICATES
from jaxrl_recover.status import RecoveryWarning, Status

_RISK = 0.05  # Of a wrong certificate. Each interim test takes half of what is left.
_MOST_PATHS = 2**22
# About the steps of a small simulator that a bound may take: unasked, and for an epsilon.
_LEAST_WORK, _USUAL_WORK, _CERTIFYING_WORK = 2e7, 1.2e8, 8e9
_TOO_DEAR = "would take more steps than it was allowed"
_TOO_LATE = "the time ran out. Give more seconds"
_EXCEEDED = "the policy's episodes earn more than its paths allow, so those miss a late reward"
_SLACK = 1e-2  # Of the value, for the episodes' round-off.

InterimTest = tuple[float, float, float]
"""The steps so far, the value and the bound."""


@dataclasses.dataclass(frozen=True)
class SequentialSettings:
    """Tuning of the sequential test, and of the two bounds that it samples.

    Attributes:
        promising: A gap above this share of epsilon is cheaper to shrink than to test.
        testable: A gap that cannot be shrunk is tested if it is within this share of epsilon.
        aim: More draws are meant to shrink a gap to this share of epsilon.
        decay: A gap is expected to fall as this power of the draws.
        test_draws: A test takes at least so many draws of a step, or `test_paths` paths, or
            `test_steps` steps.
        search_steps: The steps of the search for rare outcomes. An epsilon makes them fourfold.
    """

    promising: float = 0.75
    testable: float = 0.95
    aim: float = 0.55
    decay: float = 0.6
    test_draws: int = 2**20
    test_paths: int = 2**16
    test_steps: int = 2**24
    search_steps: int = 2**20
    finite: FiniteSettings = dataclasses.field(default_factory=FiniteSettings)
    concave: ConcaveSettings = dataclasses.field(default_factory=ConcaveSettings)


@dataclasses.dataclass
class Findings:
    """What is known of a policy's gap. Only the first three fields carry over to a better one."""

    steps: int
    tests: int = 0
    looks: tuple[InterimTest, ...] = ()
    paths: PathSums | None = None
    no_bound: str | None = None
    certified: bool = False
    wants_better: bool = False  # The policy or its values are at fault, and not the draws.


def as_epsilon(epsilon: float | None) -> float | None:
    """Check that a given epsilon is positive and finite, and return it as a float."""
    if epsilon is None:
        return None
    check_positive("epsilon", epsilon, finite=True)
    return float(epsilon)


class Goal(NamedTuple):
    """The gap to certify, if any, and the steps and the time that it may take."""

    epsilon: float | None
    budget: int | None
    improvable: bool  # A better policy can be learned.
    deadline: float = math.inf  # On the monotonic clock.

    def allowance(self, steps: int, signature: Signature) -> int:
        """Return the steps for a bound, after `steps`. With no epsilon, about as many again."""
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
    settings: SequentialSettings | None = None,
) -> Findings:
    """Bound the gap from one sample of paths, or with an epsilon from as many as it takes."""
    settings = settings or SequentialSettings()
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
    relaxer: FiniteRelaxer | ConcaveRelaxer
    if finite:
        relaxer = FiniteRelaxer.of(problem, facts, plain.deviation, allowance, settings.finite)
    else:
        relaxer = ConcaveRelaxer.of(problem, facts, plain, epsilon, allowance, settings.concave)
    relaxer.deadline = goal.deadline
    test = _SequentialTest(key, relaxer, facts, plain, found, settings)
    try:
        test.prepare(settings.search_steps * (1 if epsilon is None else 4))
        if epsilon is not None:
            test.certify(epsilon, goal.improvable)
        elif facts.noisy or facts.random_start:
            test.sample(*relaxer.default_sample())
        else:
            test.sample(FEWEST_PATHS, 1)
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
    """Return whether the episodes beat the bound. Random ones may, by missing a rare loss."""
    value = float(plain.value.mean)
    slack = epsilon + 5 * paths.stderr(paths.best) + _SLACK * max(abs(value), 1)
    return not plain.random and value > paths.best.mean() + slack


def judge_samples(paths: PathSums, plain: Episodic, goal: Goal, before: Findings) -> Findings:
    """Make one interim test, of the few independent samples of a bound that a method made."""
    value, bound, gap = estimates(plain, paths)
    interim = float(before.steps), float(value.mean), float(bound.mean)
    found = Findings(before.steps, before.tests, (*before.looks, interim), paths)
    if goal.epsilon is not None:
        found.tests += 1
        deviations = stdtrit(len(paths.best) - 1, 1 - _RISK / 2**found.tests)
        round_off = np.finfo(plain.value.mean.dtype).eps * np.abs(paths.best).max()
        found.certified = bool(gap.mean + deviations * gap.stderr + round_off <= goal.epsilon)
        found.wants_better = goal.improvable and not found.certified and bool(gap.mean > 0)
    return found


@dataclasses.dataclass
class _SequentialTest:
    """Takes samples of fresh paths, and records each in `found`.

    A sample is an interim test, and uses up some of the risk, only if that was decided before it
    was drawn. The others are pilots, which size the next.
    """

    key: jax.Array
    relaxer: FiniteRelaxer | ConcaveRelaxer
    facts: Facts
    plain: Episodic
    found: Findings
    settings: SequentialSettings
    pooled: int = 0  # The keys from which a proposal comes.

    @property
    def left(self) -> int:
        return self.relaxer.allowance - self.relaxer.steps

    def prepare(self, work: int) -> None:
        """Run a pilot. If about `work` steps find rare outcomes, make the paths meet them often."""
        relaxer, signature = self.relaxer, self.facts.signature
        relaxer.pilot(self._key(0))
        if not self.facts.noisy or self.facts.on_host:  # An adapter's key may not fix its outcome.
            return
        if (situations := relaxer.situations(self._key(-1))) is None:
            return
        rng = host_generator(self._key(-2))
        rare = search_rare(rng, relaxer.problem.sim, signature, situations, work, self.left // 8)
        relaxer.steps += rare.steps
        if rare.importance.any():
            relaxer.favour(rng, rare)
            self.pooled = rare.pool.whole

    def sample(self, count: int, draws: int) -> PathSums:
        """Return at least `count` paths, or those that the allowance pays for."""
        relaxer, parts, done, last = self.relaxer, list[PathSums](), 0, 0
        with contextlib.suppress(OutOfStepsError):
            while done < count and last <= self.left:
                before, batch = relaxer.steps, relaxer.batch(count - done, draws)
                parts.append(relaxer.paths(self._key(1 + len(parts)), batch, draws, done))
                done, last = done + batch, relaxer.steps - before
        if done < FEWEST_PATHS:
            raise OutOfStepsError
        starts = done if self.facts.random_start else math.inf
        seen = (self.pooled or relaxer.seen(done, draws)) if self.facts.noisy else starts
        best, own = concatenate([it[:2] for it in parts])
        variance = sum(it.penalty_variance * len(it.own) for it in parts) / done
        paths = PathSums(best, own, seen, starts, relaxer.proposal is not None, variance)
        value, bound, _ = estimates(self.plain, paths)
        steps, self.found.paths = self.found.steps + relaxer.steps, paths
        self.found.looks += ((float(steps), float(value.mean), float(bound.mean)),)
        return paths

    def certify(self, epsilon: float, improvable: bool) -> None:
        """Sample until a test passes, the steps run out, or more draws would not close the gap."""
        found, relaxer, settings = self.found, self.relaxer, self.settings
        draws = relaxer.settings.first_draws if self.facts.noisy else 1
        count, coarser, cost = None, None, 0.0  # The cost is the steps of a path.
        while True:
            before = relaxer.steps
            paths = self.sample(
                self._test_size(count, draws, cost) if count else FEWEST_PATHS, draws
            )
            gaps, missed = paths.gaps, self.plain.missed_by(paths)
            gap, cost = float(gaps.mean()), (relaxer.steps - before) / len(gaps)
            if isinstance(relaxer, ConcaveRelaxer):  # Its sample's steps include trials.
                cost = relaxer.path_cost(draws)
            if count:
                found.certified = gap + self._margin(paths, gaps, len(gaps)) + missed <= epsilon
                found.tests += 1
                if found.certified or len(gaps) < count or count > _MOST_PATHS:
                    return
            # Paths that miss what the episodes saw cannot pass, so there must be more of them.
            least = 4 * len(gaps) * (missed > epsilon / 4)
            if count := self._paths_needed(paths, gaps, epsilon, settings.promising):
                count = max(count, least)
                continue
            finer = _Refinement(draws, gap, paths.stderr(gaps))
            limit = _limit(coarser, finer, relaxer.settings.convergence) if coarser else 0
            final = not self.facts.noisy or draws >= MOST_DRAWS
            final |= limit > settings.promising * epsilon
            growth = float(np.clip((gap / (settings.aim * epsilon)) ** (1 / settings.decay), 2, 4))
            refined = self._paths_needed(
                paths, gaps / growth**settings.decay, epsilon, settings.promising
            )
            # A new policy is no use unless its gap can be measured as well as this one's.
            retrain = final and improvable and 3 * relaxer.steps <= relaxer.allowance
            last = final or growth * cost * (refined or FEWEST_PATHS) > self.left
            count = self._paths_needed(paths, gaps, epsilon, settings.testable) if last else None
            if count and not (retrain and count * cost > relaxer.steps):
                count = max(count, least)
            elif final:
                found.wants_better = retrain
                return
            else:
                count, coarser, cost = refined, finer, growth * cost
                draws = min(int(growth * draws), MOST_DRAWS)

    def _test_size(self, count: int, draws: int, cost: float) -> int:
        """Return the paths of a test that needs `count`. A small sample may look certain."""
        if not (self.facts.noisy or self.facts.random_start):
            return count
        settings = self.settings
        steps = min(settings.test_steps / (16 if self.pooled else 1), self.left / 2)
        enough = min(settings.test_draws / draws, settings.test_paths, steps / max(cost, 1))
        return max(count, int(enough))

    def _margin(self, paths: PathSums, gaps: Float[np.ndarray, " paths"], count: int) -> float:
        """Return what the next test adds to the mean of `count` gaps like these."""
        risk, (each, shared) = _RISK / 2 ** (self.found.tests + 1), paths.variances(gaps)
        # Gaps are skewed: a rare path that was not drawn may lose as much as returns vary.
        spread = max(float(np.ptp(gaps)), self.plain.deviation * (not paths.pooled))
        chance = NormalDist().inv_cdf(1 - risk) * (each / count) ** 0.5
        chance = math.hypot(chance, stdtrit(REPLICATES - 1, 1 - risk) * shared**0.5)
        return chance - math.log(risk) * spread / count + self.relaxer.round_off

    def _paths_needed(
        self, paths: PathSums, gaps: Float[np.ndarray, " paths"], epsilon: float, share: float
    ) -> int | None:
        """Return the paths that a test needs, if the gap is within a share of epsilon."""
        if gaps.mean() > share * epsilon:
            return None
        counts = np.geomspace(2 * FEWEST_PATHS, _MOST_PATHS, 70).astype(int).tolist()
        room = 0.75 * (epsilon - gaps.mean())
        return next((it for it in counts if self._margin(paths, gaps, it) <= room), None)

    def _key(self, number: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(self.key, len(self.found.looks)), number + 2)


class _Refinement(NamedTuple):
    """The gap that a sample showed with so many draws of each expectation."""

    draws: int
    gap: float
    stderr: float


def _limit(coarser: _Refinement, finer: _Refinement, convergence: float) -> float:
    """Return a low estimate of the gap that endless draws would leave."""
    fall = coarser.gap - finer.gap + math.hypot(coarser.stderr, finer.stderr)
    return finer.gap - fall / ((finer.draws / coarser.draws) ** convergence - 1)


def certificate_fields(plain: Episodic, found: Findings, dtype: np.dtype) -> PyTree:
    """Return the fields that a `Certificate` and a `SolveResult` share."""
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


def warn_if_uncertified(result: object, epsilon: float | None, found: Findings) -> None:
    """Warn, with the result, if an epsilon was given and no test passed."""
    if epsilon is not None and not found.certified:
        message = f"The policy could not be certified to within {epsilon:g}.\n{result}"
        warn(message, RecoveryWarning)
