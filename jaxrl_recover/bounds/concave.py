"""An upper bound on the optimal return of a concave problem (Brown and Smith 2014).

A path of noise is revealed, and the actions are charged a penalty that is linear in them and has
mean zero for any policy that cannot see ahead. What remains of the return is still concave, so its
maximum on each path can be bounded, and the mean of those bounds is above the optimum.

Any multiple of such a penalty is one too, with or without its correction at kinks. The tightest
variant is found by trial, and no path has a say in the variant that it is charged.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from jaxrl_recover._device import at_once, power_of_two
from jaxrl_recover._jax import concurrently
from jaxrl_recover.actions import Box
from jaxrl_recover.bounds.ascent import AscentSettings, Gains, bound_gains
from jaxrl_recover.bounds.estimates import Episodic
from jaxrl_recover.bounds.mixture import Mixture
from jaxrl_recover.bounds.penalties import (
    Futures,
    PolicyPaths,
    action_prices,
    branch_gradients,
    draw_futures,
    follow_policy,
)
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    NoBoundError,
    OutOfStepsError,
    PathSums,
    Relaxation,
)
from jaxrl_recover.bounds.supergradients import corrections, nudges_up
from jaxrl_recover.mdp.rare_outcomes import RareDraws, Situations
from jaxrl_recover.mdp.simulator import State, count_threads
from jaxrl_recover.numerics.arrays import as_plain_array, concatenate
from jaxrl_recover.solving.concavity import NO_GRADIENT, REMEDY
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.doubts import scale_of

# The futures of each path in one call, and those that a correction uses: few, or many if there are
# twice as many. Only powers of two of stratified futures are exchangeable.
_FUTURES, _FEW_NUDGED, _MANY_NUDGED = 16, 64, 256
_NOT_CONCAVE = (
    "the return is not concave near the policy's actions, since other actions earn more than its "
    f"gradient allows. {REMEDY}"
)
_NOT_FINITE = "the return or its gradient is NaN or infinite near the policy's actions"

_Prices = Float[np.ndarray, "horizon paths dim"]


@dataclasses.dataclass(frozen=True)
class ConcaveSettings:
    """Tuning of the bound for concave problems. None of it affects the bound's validity.

    Attributes:
        nudges: The nudges that are tried for the correction at kinks, in shares of an interval.
        scales: The multiples of the penalty that are tried. Less than all of it leaves some of the
            return's own slope, which keeps foresight from following an error across a flat region.
        trials: For each number of futures, so many calls of paths try the variants.
        rare_draws: The draws on a path that are chosen for being rare, if any outcome is.
        first_draws: The futures of each path in the first sample for an epsilon.
        default_paths: The most paths of a sample when no epsilon is given.
        default_draws: The most futures of each path in such a sample.
        default_share: The share of the allowance that it takes, since steps are differentiated.
        negligible: The share of the value that stands for an epsilon that was not given.
        most_rows: The most paths in one call on a CPU.
        call_bytes: The most bytes of their states there, so that the cache holds their futures.
        most_calls: The calls in a batch, unless it takes under `cheap_steps` steps.
        first_iterations: The ascent's iterations at first. They double while it is unsettled.
        cheap_iterations: Beyond them, the ascent may take no more steps than the penalty.
        unsettled: The share of the gap, or of half of epsilon, that the ascent may leave open.
        convergence: The gap that the futures cause is taken to fall at least as this power of them.
    """

    nudges: tuple[float, ...] = (0.0, 0.01, 0.12)
    scales: tuple[float, ...] = (1.0, 0.95, 0.85, 0.7)
    trials: int = 2
    rare_draws: float = 0.25
    first_draws: int = _FUTURES
    default_paths: int = 4096
    default_draws: int = 256
    default_share: float = 1 / 3
    negligible: float = 2e-3
    most_rows: int = 64
    call_bytes: int = 2**15
    most_calls: int = 8
    cheap_steps: int = 2**20
    first_iterations: int = 128
    cheap_iterations: int = 2048
    most_iterations: int = 32_768
    unsettled: float = 0.1
    convergence: float = 0.25
    ascent: AscentSettings = dataclasses.field(default_factory=AscentSettings)


class Variant(NamedTuple):
    """One of the penalties: the nudge of its correction, or 0 for none, and its multiple."""

    nudge: float = 0.0
    scale: float = 1.0


class _Charged(NamedTuple):
    """One call's paths, and the charge for each unit by which an action exceeds the policy's."""

    own: PolicyPaths
    prices: _Prices


@dataclasses.dataclass
class ConcaveRelaxer:
    """Samples paths and bounds their gains. A draw is a whole future, from each level of a path."""

    problem: Relaxation
    dtype: np.dtype
    noisy: bool
    centre: float  # About the policy's value.
    epsilon: float  # The size of a gap that matters.
    allowance: int
    settings: ConcaveSettings
    iterations: int
    rows: int = FEWEST_PATHS  # Paths in one call.
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    round_off: float = 0.0  # A gap below this may have been lost beside the rewards.
    proposal: Mixture | None = None
    variant: Variant = dataclasses.field(default_factory=Variant)
    # For each number of futures, the gains in each trial so far, by variant and path.
    scores: dict[int, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    threads: int = 1  # Until the programs are compiled, which two threads would both do.

    @classmethod
    def of(
        cls,
        problem: Relaxation,
        facts: Facts,
        plain: Episodic,
        epsilon: float | None,
        allowance: int,
        settings: ConcaveSettings,
    ) -> "ConcaveRelaxer":
        """Return a relaxer that is sized for the allowance, and for the policy's episodes."""
        value, signature = float(np.nan_to_num(plain.value.mean)), facts.signature
        epsilon = epsilon or settings.negligible * scale_of(value, plain.deviation)
        known = signature.dtype, facts.noisy, value, epsilon
        relaxer = cls(problem, *known, allowance, settings, settings.first_iterations)
        fitting = settings.call_bytes / signature.bytes / problem.sim.horizon
        rows = at_once(power_of_two(min(fitting, settings.most_rows)))
        affordable = allowance / 8 / relaxer.path_cost(1) if plain.random else 0
        relaxer.rows = power_of_two(max(min(rows, affordable), FEWEST_PATHS))
        return relaxer

    def pilot(self, key: jax.Array) -> None:
        """Do without the policy's derivative if it has none, or a NaN one. The bound holds."""
        if 2 * self.rows * self.path_cost(1) > self.allowance:
            raise OutOfStepsError
        if not self.noisy:
            return
        self.steps += self.rows * self._penalty_cost(1)
        with contextlib.suppress(ValueError, NotImplementedError):
            if np.isfinite(self.charged(key, 0, 1).prices).all():
                return
        self.problem = self.problem._replace(policy=Partial(_without_gradient, self.problem.policy))

    def situations(self, key: jax.Array) -> Situations:
        """Return states and actions that the policy meets."""
        own, horizon = self.follow(key, 0)[0], self.problem.sim.horizon
        self.steps += self.rows * horizon
        visits = jax.device_get(jax.tree.map(as_plain_array, (own.states, own.actions)))
        visits = jax.tree.map(lambda it: it.reshape(horizon * self.rows, *it.shape[2:]), visits)
        return Situations(np.repeat(np.arange(horizon, dtype=np.int32), self.rows), *visits)

    def favour(self, rng: np.random.Generator, rare: RareDraws) -> None:
        """Make the paths and their futures meet these rare outcomes often."""
        share = self.settings.rare_draws / self.problem.sim.horizon
        self.proposal = Mixture.of(rng, rare, share, self.dtype)

    def default_sample(self) -> tuple[int, int]:
        """Return the paths and draws of a sample when no epsilon is given."""
        settings = self.settings
        steps = settings.default_share * (self.allowance - self.steps)
        calls = steps / settings.most_rows / self._penalty_cost(1)
        draws = min(_FUTURES * power_of_two(calls), settings.default_draws)
        return int(
            np.clip(steps / self.path_cost(draws), FEWEST_PATHS, settings.default_paths)
        ), draws

    def batch(self, wanted: int, draws: int) -> int:
        """Return the paths to take at once: whole calls, and more than are wanted if cheap."""
        cost, left = self.rows * self.path_cost(draws), self.allowance - self.steps
        cheap = min(self.settings.cheap_steps, self.allowance / 32) / cost * self.noisy
        calls = max(min(-(-wanted // self.rows), self.settings.most_calls), cheap)
        return self.rows * int(max(min(calls, left / cost), 1))

    def seen(self, count: int, draws: int) -> int:
        """Return the draws of a step behind so many paths. Futures add nothing to their returns."""
        return count

    def paths(self, key: jax.Array, count: int, draws: int, first: int = 0) -> PathSums:
        """Return `count` paths, numbered from `first`. Fewer `draws` only loosen the bound."""
        calls = [(jax.random.fold_in(key, it), it) for it in range(first, first + count, self.rows)]
        ascent_key, charged = jax.random.fold_in(key, first + count), list[_Charged]()
        if self.steps + count * self.path_cost(draws) > self.allowance:
            raise OutOfStepsError
        try:
            while calls and self._should_try_variants(count, draws):
                charged.append(self._try_variants(ascent_key, *calls.pop(0), draws))
            self.steps += len(calls) * self.rows * self._penalty_cost(draws)
            charged += concurrently(
                lambda it: self.charged(it[0], it[1], draws), calls, self.threads
            )
            gains = self._ascend(ascent_key, charged, self.iterations)
        except (ValueError, NotImplementedError) as error:
            raise NoBoundError(f"{NO_GRADIENT}, and a policy with no side effects") from error
        while self._should_ascend_longer(gains, draws):
            self.iterations *= 2
            gains = self._ascend(ascent_key, charged, self.iterations)
        if not np.isfinite(gains.most).all():
            raise NoBoundError(_NOT_FINITE)
        self.round_off = max(self.round_off, float(gains.round_off.mean()))
        self.threads = count_threads(self.problem.sim)
        played = jax.device_get([(own.rewards, own.ratios) for own, _ in charged])
        rewards, ratios = np.concatenate(played, axis=2, dtype=float)
        # The weights have mean 1, and about the centre they add little variance.
        weights = ratios.prod(axis=0)
        own = self.centre + weights * (rewards.sum(axis=0) - self.centre)
        return PathSums(own + weights * gains.most, own)

    def follow(self, key: jax.Array, first: int) -> tuple[PolicyPaths, Futures]:
        """Return one call's paths, and the futures that hold their own noise."""
        futures = self._futures(key, first, 0)
        return follow_policy(jax.random.fold_in(key, 0), self.problem, futures, self.dtype), futures

    def charged(self, key: jax.Array, first: int, draws: int) -> _Charged:
        """Return one call's paths, with the prices of the present variant."""
        nudge = self.variant.nudge if self._nudged(draws) else 0.0
        own, prices = self._prices(key, first, draws, [nudge])
        return _Charged(own, self.variant.scale * prices[nudge])

    def _futures(self, key: jax.Array, first: int, call: int) -> Futures:
        numbers = np.arange(first, first + self.rows, dtype=np.int32)
        wanted = numbers, np.int32(call * _FUTURES), _FUTURES, self.dtype
        return draw_futures(jax.random.fold_in(key, 1), self.problem.sim, self.proposal, *wanted)

    def _prices(
        self, key: jax.Array, first: int, draws: int, nudges: Sequence[float]
    ) -> tuple[PolicyPaths, dict[float, _Prices]]:
        """Return one call's paths, and their penalty's prices with the correction of each nudge."""
        problem, dtype, kept = self.problem, self.dtype, max(self._nudged(draws) // _FUTURES, 1)
        self._check_time(None)
        own, earliest = self.follow(key, first)
        if not self.noisy:  # There is nothing to foresee.
            return own, dict.fromkeys(nudges, np.zeros(own.actions.shape, dtype))
        futures, here = [earliest], [branch_gradients(problem, own, earliest, None, dtype)]
        totals = here[0].totals
        for call in range(1, self._rounded(draws) // _FUTURES):
            self._check_time(totals)
            drawn = self._futures(key, first, call)
            gradients = branch_gradients(problem, own, drawn, None, dtype)
            totals += gradients.totals
            if call < kept:
                futures.append(drawn)
                here.append(gradients)
        sums, weights = np.split(np.asarray(totals), [-1], axis=2)
        mean, charges = sums / np.where(weights > 0, weights, 1), np.array(here[0].each)[:, :, 0]
        charges[..., : mean.shape[2]] -= mean
        charges[..., mean.shape[2] :] = 0

        def prices(nudge: float) -> _Prices:
            added = np.zeros_like(charges)
            if nudge:
                actions, limits = jax.device_get((own.actions, own.limits))
                moves, widths = nudges_up(actions, limits, mean, nudge)
                there = [branch_gradients(problem, own, it, moves, dtype) for it in futures]
                added += np.asarray(corrections(here, there, mean, widths))
            return np.asarray(action_prices(problem, own, charges + added, dtype))

        return own, {nudge: prices(nudge) for nudge in nudges}

    def _variants(self, draws: int) -> list[Variant]:
        """Return the variants that there are with so many futures."""
        nudges = self.settings.nudges if self._nudged(draws) else (0.0,)
        return [Variant(nudge, scale) for nudge in nudges for scale in self.settings.scales]

    def _should_try_variants(self, count: int, draws: int) -> bool:
        """Return whether the variants are due a trial, and the steps allow one beside the paths."""
        due = self.noisy and len(self.scores.get(draws, ())) < self.settings.trials
        steps = count * self.path_cost(draws, nudges=1) + 2 * self.rows * self._trial_cost(draws)
        return due and self.steps + steps <= self.allowance

    def _try_variants(
        self, ascent_key: jax.Array, key: jax.Array, first: int, draws: int
    ) -> _Charged:
        """Move to the best variant on one call's paths. Charge each what was best on the others."""
        variants = self._variants(draws)
        nudges = sorted({it.nudge for it in variants})
        try:
            own, by_nudge = self._prices(key, first, draws, nudges)
        except (TypeError, NotImplementedError):  # A `custom_vjp` has no forward derivative.
            if not any(nudges):
                raise
            self.settings = dataclasses.replace(self.settings, nudges=(0.0,))
            return self._try_variants(ascent_key, key, first, draws)
        self.steps += self.rows * self._penalty_cost(draws, sum(map(bool, nudges)))
        prices = np.stack([it.scale * by_nudge[it.nudge] for it in variants])
        # What the ascent reaches settles long before its bound does.
        gains = self._ascend(ascent_key, [_Charged(own, it) for it in prices], self.iterations // 2)
        weights = np.asarray(own.ratios, float).prod(axis=0)
        self.scores.setdefault(draws, []).append(weights * gains.reached.reshape(len(variants), -1))
        scores = np.hstack(self.scores[draws])
        numbers = np.arange(scores.shape[1])
        self.variant = variants[_lowest(scores, numbers[None] >= 0)[0]]
        chosen = _lowest(scores, numbers[-self.rows :, None] != numbers)
        return _Charged(own, prices[chosen, :, np.arange(self.rows)].swapaxes(0, 1))

    def _ascend(self, key: jax.Array, charged: list[_Charged], iterations: int) -> Gains:
        """Bound the gain of every path, or raise if one shows that the return is not concave."""
        options = np.int32(iterations), self.settings.ascent, self.dtype

        def call(paths: _Charged) -> Gains:
            return bound_gains(key, self.problem.sim, paths.own, paths.prices, *options)

        self.steps += len(charged) * self.rows * self._ascent_cost(iterations)
        gains: Gains = concatenate(concurrently(call, charged, self.threads))
        if gains.contradicted.any():
            raise NoBoundError(_NOT_CONCAVE)
        return gains

    def _check_time(self, pending: jax.Array | None) -> None:
        if math.isfinite(self.deadline):
            jax.block_until_ready(pending)
            if time.monotonic() > self.deadline:
                raise OutOfStepsError

    def _should_ascend_longer(self, gains: Gains, draws: int) -> bool:
        """Return whether the ascent leaves much of the gap open, and a longer one is affordable."""
        settings, longer = self.settings, 2 * self.iterations
        cost, left = self._ascent_cost(longer), self.allowance - self.steps
        dear = longer > settings.cheap_iterations and cost > self._penalty_cost(draws)
        if (dear and self.noisy) or longer > settings.most_iterations:
            return False
        matters = settings.unsettled * max(float(gains.most.mean()), self.epsilon / 2)
        affordable = 2 * len(gains.most) * cost <= left and time.monotonic() < self.deadline
        return bool(affordable and np.mean(gains.most - gains.reached) > matters)

    def _nudged(self, draws: int) -> int:
        """Return how many of the futures a correction uses, or 0 if there can be none."""
        possible = isinstance(self.problem.sim.actions, Box) and any(self.settings.nudges)
        if not (possible and self.noisy and draws >= _FEW_NUDGED):
            return 0
        return _MANY_NUDGED if draws >= 2 * _MANY_NUDGED else _FEW_NUDGED

    def _rounded(self, draws: int) -> int:
        """Return the futures to draw, which are whole sets of those that are exchangeable."""
        unit = self._nudged(draws) or _FUTURES
        return -(-draws // unit) * unit * self.noisy

    def path_cost(self, draws: int, nudges: int | None = None) -> int:
        """Return the steps of one path."""
        return self._penalty_cost(draws, nudges) + self._ascent_cost(self.iterations)

    def _trial_cost(self, draws: int) -> int:
        """Return the steps that a trial of the variants adds to one path."""
        plain, corrected = (self._penalty_cost(draws, it) for it in (1, len(self.settings.nudges)))
        ascents = len(self._variants(draws)) * self._ascent_cost(self.iterations // 2)
        return corrected - plain + ascents

    def _penalty_cost(self, draws: int, nudges: int | None = None) -> int:
        """Return the steps of one path's penalty, with so many nudges or the present variant's."""
        nudges, horizon = (
            bool(self.variant.nudge) if nudges is None else nudges,
            self.problem.sim.horizon,
        )
        futures = self._rounded(draws) + 2 * int(nudges) * self._nudged(draws)
        return (1 + self.noisy) * horizon + futures * horizon * (horizon + 1) // 2

    def _ascent_cost(self, iterations: int) -> int:
        return (iterations + 1) * self.problem.sim.horizon


def _lowest(
    scores: Float[np.ndarray, "variants paths"], counted: np.ndarray
) -> Int[np.ndarray, " choices"]:
    """Return the variant of the lowest mean score, over the paths in each row of `counted`.

    A standard error is added, since a few paths seldom show the whole of a heavy tail.
    """
    scores = np.broadcast_to(scores[:, None], (len(scores), *counted.shape))
    with np.errstate(invalid="ignore"):
        errors = scores.std(axis=2, where=counted) / counted.sum(axis=1) ** 0.5
        return np.nan_to_num(scores.mean(axis=2, where=counted) + errors, nan=np.inf).argmin(axis=0)


def _without_gradient(
    policy: Callable[[jax.Array, State], jax.Array], h: jax.Array, states: State
) -> jax.Array:
    """Return the policy's actions, with no gradient in the states."""
    return policy(h, jax.lax.stop_gradient(states))
