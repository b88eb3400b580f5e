"""An upper bound on the optimal return of a concave problem (Brown and Smith 2014).

A path of noise is revealed, and the actions are charged a penalty that is linear in them and has
mean zero for any policy that cannot see ahead. What remains of the return is still concave, so its
maximum on each path can be bounded, and the mean of those bounds is above the optimum.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import concurrently
from jaxrl_recover.actions import Box
from jaxrl_recover.bounds.ascent import STAGES, Gains, bound_gains
from jaxrl_recover.bounds.estimates import Episodic
from jaxrl_recover.bounds.penalties import (
    Futures,
    Gradients,
    PolicyPaths,
    branch_gradients,
    draw_futures,
    follow_policy,
    nudged,
    prices,
)
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    USUAL_DRAWS,
    USUAL_PATHS,
    NoBoundError,
    OutOfStepsError,
    PathSums,
    Relaxation,
)
from jaxrl_recover.mdp.rare_outcomes import Situations
from jaxrl_recover.mdp.simulator import State, count_threads
from jaxrl_recover.numerics.arrays import as_plain_array, concatenate
from jaxrl_recover.solving.concavity import NO_GRADIENT, REMEDY
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.doubts import scale_of
from jaxrl_recover.solving.importance import Proposal

_FUTURES = 16  # For each path, in one call.
_MOST_ROWS, _CALL_BYTES = 64, 2**15  # Of a call's paths on a CPU, whose caches hold their futures.
_DEVICE_CALLS = 64  # An accelerator's call holds as much as so many of those.
_MOST_CALLS, _CHEAP_STEPS = 8, 2**20  # Of a batch. One that is cheap may have more calls.
_USUAL_SHARE = 1 / 3  # Of the allowance, with no epsilon, since each step is also differentiated.
_FIRST_ITERATIONS, _CHEAP_ITERATIONS, _MOST_ITERATIONS = 16, 256, 4096  # Of the ascent's stages.
_UNSETTLED = 0.1  # The share of the gap, or of half of epsilon, that the ascent may leave open.
_NEGLIGIBLE = 2e-3  # Of the value. It stands for an epsilon that was not given.
_NOT_CONCAVE = (
    "the return is not concave near the policy's actions, since other actions earn more than its "
    f"gradient allows. {REMEDY}"
)
_NOT_FINITE = "the return or its gradient is NaN or infinite near the policy's actions"

_Priced = tuple[PolicyPaths, jax.Array]


@dataclasses.dataclass
class ConcaveRelaxer:
    """It has the methods of a `Relaxer`. A draw is a whole future, from each level of a path."""

    problem: Relaxation
    dtype: np.dtype
    noisy: bool
    centre: float  # About the policy's value.
    epsilon: float  # The size of a gap that matters.
    allowance: int
    rows: int = FEWEST_PATHS  # Paths in one call.
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    round_off: float = 0.0  # A gap below this may have been lost beside the rewards.
    proposal: Proposal | None = None
    iterations: int = _FIRST_ITERATIONS
    threads: int = 1  # Until the programs are compiled, which two threads would both do.

    first_draws = _FUTURES

    @classmethod
    def of(
        cls,
        problem: Relaxation,
        facts: Facts,
        plain: Episodic,
        epsilon: float | None,
        allowance: int,
    ) -> "ConcaveRelaxer":
        """Size it for the allowance, and for what the policy's plain episodes showed."""
        value, signature = float(np.nan_to_num(plain.value.mean)), facts.signature
        epsilon = epsilon or _NEGLIGIBLE * scale_of(value, plain.deviation)
        relaxer = cls(problem, signature.dtype, facts.noisy, value, epsilon, allowance)
        rows = min(_CALL_BYTES / signature.bytes / problem.sim.horizon, _MOST_ROWS)
        rows *= 1 if jax.default_backend() == "cpu" else _DEVICE_CALLS
        rows = min(rows, allowance / 8 / relaxer._cost(1)) * plain.random
        relaxer.rows = 2 ** int(math.log2(max(rows, FEWEST_PATHS)))
        return relaxer

    def scout(self, key: jax.Array) -> None:
        """Do without the policy's derivative if it has none, or a NaN one. The bound holds."""
        if 2 * self.rows * self._cost(1) > self.allowance:
            raise OutOfStepsError
        if not self.noisy:
            return
        self.steps += self.rows * self._penalty_cost(1)
        with contextlib.suppress(ValueError, NotImplementedError):
            if np.isfinite(self._priced(key, 0, 1)[1]).all():
                return
        self.problem = self.problem._replace(policy=Partial(_blind, self.problem.policy))

    def situations(self, key: jax.Array) -> Situations:
        """Return states and actions that the policy meets."""
        own, horizon = self._follow(key, 0)[0], self.problem.sim.horizon
        self.steps += self.rows * horizon
        visits = jax.device_get(jax.tree.map(as_plain_array, (own.states, own.actions)))
        visits = jax.tree.map(lambda it: it.reshape(horizon * self.rows, *it.shape[2:]), visits)
        return Situations(np.repeat(np.arange(horizon, dtype=np.int32), self.rows), *visits)

    def usual_look(self) -> tuple[int, int]:
        """Return the paths and draws of a look that no epsilon asks more of."""
        steps = _USUAL_SHARE * (self.allowance - self.steps)
        calls = np.clip(steps / _MOST_ROWS / self._penalty_cost(1), 1, USUAL_DRAWS / _FUTURES)
        draws = _FUTURES * int(calls)
        return int(np.clip(steps / self._cost(draws), FEWEST_PATHS, USUAL_PATHS)), draws

    def batch(self, wanted: int, draws: int) -> int:
        """Return the paths to take at once: whole calls, and more than are wanted if cheap."""
        cost, left = self.rows * self._cost(draws), self.allowance - self.steps
        cheap = min(_CHEAP_STEPS, self.allowance / 32) / cost * self.noisy
        calls = max(min(-(-wanted // self.rows), _MOST_CALLS), cheap)
        return self.rows * int(max(min(calls, left / cost), 1))

    def seen(self, count: int, draws: int) -> int:
        """Return the draws of a step behind so many paths. Futures add nothing to their returns."""
        return count

    def paths(self, key: jax.Array, count: int, draws: int, first: int = 0) -> PathSums:
        """Return `count` paths, numbered from `first`. Fewer `draws` only loosen the bound."""
        if self.steps + count * self._cost(draws) > self.allowance:
            raise OutOfStepsError
        self.steps += count * self._penalty_cost(draws)
        calls = [(jax.random.fold_in(key, it), it) for it in range(first, first + count, self.rows)]
        try:
            priced = concurrently(lambda it: self._priced(it[0], it[1], draws), calls, self.threads)
            gains = self._climb(jax.random.fold_in(key, first + count), priced)
        except (ValueError, NotImplementedError) as error:
            raise NoBoundError(f"{NO_GRADIENT}, and a policy with no side effects") from error
        while self._should_climb_longer(gains, draws):
            self.iterations *= 2
            gains = self._climb(jax.random.fold_in(key, first + count), priced)
        if gains.contradicted.any():
            raise NoBoundError(_NOT_CONCAVE)
        if not np.isfinite(gains.most).all():
            raise NoBoundError(_NOT_FINITE)
        self.round_off = max(self.round_off, float(gains.round_off.mean()))
        self.threads = count_threads(self.problem.sim)
        played = jax.device_get([(own.rewards, own.ratios) for own, _ in priced])
        rewards, ratios = np.concatenate(played, axis=2, dtype=float)
        # The weights have mean 1, and about the centre they add little variance.
        weights = ratios.prod(axis=0)
        own = self.centre + weights * (rewards.sum(axis=0) - self.centre)
        return PathSums(own + weights * gains.most, own)

    def _futures(self, key: jax.Array, first: int, call: int) -> Futures:
        key = jax.random.fold_in(key, call + 1)
        numbers = np.arange(first, first + self.rows, dtype=np.int32)
        return draw_futures(key, self.problem.sim, self.proposal, numbers, _FUTURES, self.dtype)

    def _follow(self, key: jax.Array, first: int) -> tuple[PolicyPaths, Futures]:
        """Return one call's paths, and the futures that hold their own noise."""
        futures = self._futures(key, first, 0)
        return follow_policy(jax.random.fold_in(key, 0), self.problem, futures, self.dtype), futures

    def _priced(self, key: jax.Array, first: int, draws: int) -> _Priced:
        """Return one call's paths, and their penalties' prices."""
        problem, dtype = self.problem, self.dtype

        def gradients(at: PolicyPaths) -> Gradients:
            found = branch_gradients(problem, at, earliest, dtype)
            for call in range(1, -(-draws // _FUTURES)):
                self._check_time(found)
                futures = self._futures(key, first, call)
                found = found.joined(branch_gradients(problem, at, futures, dtype))
            return found

        self._check_time(None)
        own, earliest = self._follow(key, first)
        if not self.noisy:  # There is nothing to foresee.
            return own, jnp.zeros_like(own.actions)
        here = there = gradients(own)
        if isinstance(problem.sim.actions, Box):
            there = gradients(nudged(problem.sim, own, here))
        return own, prices(problem, own, here, there, dtype)

    def _climb(self, key: jax.Array, priced: list[_Priced]) -> Gains:
        def call(paths: _Priced) -> Gains:
            return bound_gains(key, self.problem.sim, *paths, np.int32(self.iterations), self.dtype)

        self.steps += len(priced) * self.rows * self._ascent_cost(self.iterations)
        return concatenate(concurrently(call, priced, self.threads))

    def _check_time(self, pending: Gradients | None) -> None:
        if math.isfinite(self.deadline):
            jax.block_until_ready(pending)
            if time.monotonic() > self.deadline:
                raise OutOfStepsError

    def _should_climb_longer(self, gains: Gains, draws: int) -> bool:
        """Whether the ascent leaves much of the gap open, and twice as long a one is affordable."""
        longer = 2 * self.iterations
        cost, left = self._ascent_cost(longer), self.allowance - self.steps
        dear = self.noisy and longer > _CHEAP_ITERATIONS and cost > self._penalty_cost(draws)
        if dear or longer > _MOST_ITERATIONS or 2 * len(gains.most) * cost > left:
            return False
        unsettled = np.mean(gains.most - gains.reached)
        loose = unsettled > _UNSETTLED * max(float(gains.most.mean()), self.epsilon / 2)
        return bool(loose and not gains.contradicted.any() and time.monotonic() < self.deadline)

    def _cost(self, draws: int) -> int:
        """Return the steps of one path."""
        return self._penalty_cost(draws) + self._ascent_cost(self.iterations)

    def _penalty_cost(self, draws: int) -> int:
        sim, futures = self.problem.sim, -(-draws // _FUTURES) * _FUTURES * self.noisy
        futures *= 1 + isinstance(sim.actions, Box)
        return (1 + self.noisy) * sim.horizon + futures * sim.horizon * (sim.horizon + 1) // 2

    def _ascent_cost(self, iterations: int) -> int:
        return (STAGES * (iterations + 1) + 2) * self.problem.sim.horizon


def _blind(
    policy: Callable[[jax.Array, State], jax.Array], h: jax.Array, states: State
) -> jax.Array:
    """Return the policy's actions, with no gradient in the states."""
    return policy(h, jax.lax.stop_gradient(states))
