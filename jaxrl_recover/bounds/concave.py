"""An upper bound on the optimal return of a concave problem (Brown and Smith 2014).

A path of noise is revealed, and the actions are charged a penalty that is linear in them and has
mean zero for any policy that cannot see ahead. What remains of the return is still concave, so its
maximum on each path can be bounded, and the mean of those bounds is above the optimum.
"""

import dataclasses
import math
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import concurrently
from jaxrl_recover.actions import Box
from jaxrl_recover.bounds.ascent import STAGES, Gains, bound_gains
from jaxrl_recover.bounds.estimates import Episodic
from jaxrl_recover.bounds.penalties import (
    Futures,
    Gradients,
    Trajectories,
    branch_gradients,
    draw_futures,
    follow_policy,
    nudged,
    prices,
)
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    USUAL_DRAWS,
    NoBoundError,
    OutOfStepsError,
    Paths,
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
_FIRST_ITERATIONS, _CHEAP_ITERATIONS, _MOST_ITERATIONS = 16, 256, 4096  # Of the ascent's stages.
_LOOSE = 0.1  # The share of the gap, or half that of epsilon, that the ascent may leave unsettled.
_NEGLIGIBLE = 2e-3  # Of the value. It stands for an epsilon that was not given.
_CALL_BYTES = 2**14  # Of a call's paths on a CPU, whose caches hold their futures.
_DEVICE_CALLS = 64  # An accelerator's call holds as much as so many of those.
_BATCH_STEPS = 2**20
NUDGE = 0.03
_NOT_CONCAVE = (
    "the return is not concave near the policy's actions, since other actions earn more than its "
    f"gradient allows. {REMEDY}"
)
_NOT_FINITE = "the return or its gradient is NaN or infinite near the policy's actions"


@dataclasses.dataclass
class ConcaveRelaxer:
    """It has the methods of a `Relaxer`. A draw is a whole future, from each level of a path."""

    problem: Relaxation
    dtype: np.dtype
    noisy: bool
    rows: int  # Paths in one call.
    centre: float  # About the policy's value.
    epsilon: float  # The size of gap that matters.
    allowance: int
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    round_off: float = 0.0  # A gap below this may have been lost beside the rewards.
    proposal: Proposal | None = None
    iterations: int = _FIRST_ITERATIONS
    nudging: bool = False  # Gradients are also taken beside the policy's actions.
    scouted: Trajectories | None = None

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
        relaxer = cls(problem, signature.dtype, facts.noisy, 0, value, epsilon, allowance)
        room = _CALL_BYTES * (1 if jax.default_backend() == "cpu" else _DEVICE_CALLS)
        rows = min(room / signature.bytes / problem.sim.horizon, allowance / 64 / relaxer._cost(1))
        relaxer.rows = 2 ** int(math.log2(max(rows * plain.random, FEWEST_PATHS)))
        return relaxer

    @property
    def usual_draws(self) -> int:
        """As many as leave steps for a few calls' paths."""
        each = self._futures_cost(_FUTURES) / _FUTURES
        return int(np.clip((self.allowance - self.steps) / (4 * self.rows * each), 1, USUAL_DRAWS))

    def scout(self, key: jax.Array) -> None:
        """On paths that no look uses, choose the penalty."""
        if self.rows * self._cost(1) > self.allowance / 2:
            raise OutOfStepsError
        try:
            plain = self._gaps(key, self.rows, _FUTURES, 0)[1]
        except OutOfStepsError:
            raise
        except (ValueError, NotImplementedError, NoBoundError):
            # The policy may have no derivative, or a NaN one. The bound holds without it.
            self.problem = self.problem._replace(policy=Partial(_blind, self.problem.policy))
            try:
                plain = self._gaps(key, self.rows, _FUTURES, 0)[1]
            except (ValueError, NotImplementedError) as error:
                raise NoBoundError(NO_GRADIENT) from error
        if self.noisy and isinstance(self.problem.sim.actions, Box) and NUDGE:
            self.nudging = True

    def situations(self, key: jax.Array) -> Situations:
        """Return the states and actions of the scout's paths."""
        assert self.scouted is not None
        visits = jax.tree.map(as_plain_array, (self.scouted.states, self.scouted.actions))
        visits = jax.tree.map(lambda it: np.reshape(it, (-1, *it.shape[2:])), jax.device_get(visits))
        levels = np.arange(self.problem.sim.horizon, dtype=np.int32)
        return Situations(np.repeat(levels, self.rows), *visits)

    def batch(self, wanted: int, draws: int) -> int:
        """Return the paths to take at once: whole calls, and more than are wanted if cheap."""
        cost, left = self.rows * self._cost(draws), self.allowance - self.steps
        cheap = min(_BATCH_STEPS, self.allowance / 32) / cost * self.noisy
        calls = max(min(-(-wanted // self.rows), 8), cheap)
        return self.rows * int(max(min(calls, left / cost), 1))

    def seen(self, count: int, draws: int) -> int:
        """Return the draws of a step that stand behind the paths. Futures average no reward."""
        return count

    def paths(self, key: jax.Array, count: int, draws: int, first: int = 0) -> Paths:
        """Return `count` paths, numbered from `first`. Fewer `draws` only loosen the bound."""
        own, gaps = self._gaps(key, count, draws, first)
        return Paths(own + gaps, own)

    def _gaps(
        self, key: jax.Array, count: int, draws: int, first: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each path's return under the policy, and a bound on what other actions gain."""
        if self.steps + count * self._cost(draws) > self.allowance:
            raise OutOfStepsError
        sim, threads = self.problem.sim, count_threads(self.problem.sim) if self.scouted else 1
        self.steps += count * (self._futures_cost(draws) + 2 * sim.horizon)
        keys = {it: jax.random.fold_in(key, it) for it in range(first, first + count, self.rows)}
        priced = concurrently(lambda it: self._priced(*it, draws), keys.items(), threads)

        def climb() -> Gains:
            self.steps += count * self._ascent_cost(self.iterations)
            settings = np.int32(self.iterations), self.dtype
            calls = zip(keys.values(), priced, strict=True)
            found = concurrently(lambda it: bound_gains(it[0], sim, *it[1], *settings), calls, threads)
            return concatenate(found)

        gains = climb()
        while self._should_climb_longer(gains, draws):
            self.iterations *= 2
            gains = climb()
        if gains.contradicted.any():
            raise NoBoundError(_NOT_CONCAVE)
        if not np.isfinite(gains.most).all():
            raise NoBoundError(_NOT_FINITE)
        self.scouted = self.scouted or priced[0][0]
        self.round_off = max(self.round_off, float(gains.round_off.mean()))
        played = [(np.transpose(own.rewards), np.transpose(own.ratios)) for own, _ in priced]
        rewards, ratios = concatenate(played)
        returns, weights = rewards.sum(axis=1, dtype=float), ratios.prod(axis=1, dtype=float)
        if DEBUG: print('gaps',count,draws,self.iterations,self.proposal is not None,gains.most.mean()/abs(self.centre)*100,gains.reached.mean()/abs(self.centre)*100,self.steps,time.process_time(),flush=True)
        # The weights have mean 1, and about the centre they add little variance.
        return self.centre + weights * (returns - self.centre), weights * gains.most

    def _priced(self, first: int, key: jax.Array, draws: int) -> tuple[Trajectories, jax.Array]:
        """Return one call's paths, and their penalties' prices."""
        problem, dtype = self.problem, self.dtype
        numbers = np.arange(first, first + self.rows, dtype=np.int32)

        def futures(call: int) -> Futures:
            drawn = jax.random.fold_in(key, call + 1)
            return draw_futures(drawn, problem.sim, self.proposal, numbers, _FUTURES, dtype)

        def gradients(at: Trajectories) -> Gradients:
            found = branch_gradients(problem, at, earliest, dtype)
            for call in range(1, -(-draws // _FUTURES)):
                self._check_time(found)
                found = found.joined(branch_gradients(problem, at, futures(call), dtype))
            return found

        self._check_time(None)
        earliest = futures(0)
        own = follow_policy(jax.random.fold_in(key, 0), problem, earliest, dtype)
        here = gradients(own)
        there = gradients(nudged(problem.sim, own, here, NUDGE)) if self.nudging else here
        return own, prices(problem, own, here, there, dtype)

    def _check_time(self, pending: Gradients | None) -> None:
        if math.isfinite(self.deadline):
            jax.block_until_ready(pending)
            if time.monotonic() > self.deadline:
                raise OutOfStepsError

    def _should_climb_longer(self, gains: Gains, draws: int) -> bool:
        """Whether the ascent leaves much of the gap unsettled, and twice as much is affordable."""
        longer = 2 * self.iterations
        cost = self._ascent_cost(longer)
        dear = self.noisy and longer > _CHEAP_ITERATIONS and cost > 2 * self._futures_cost(draws)
        left = (self.allowance - self.steps) / 8
        if dear or longer > _MOST_ITERATIONS or len(gains.most) * cost > left:
            return False
        unsettled = np.mean(gains.most - gains.reached)
        loose = unsettled > _LOOSE * max(gains.most.mean(), self.epsilon / 2)
        return bool(loose and not gains.contradicted.any() and time.monotonic() < self.deadline)

    def _cost(self, draws: int) -> int:
        """Return the steps of one path."""
        horizon = self.problem.sim.horizon
        return 2 * horizon + self._futures_cost(draws) + self._ascent_cost(self.iterations)

    def _futures_cost(self, draws: int) -> int:
        horizon, futures = self.problem.sim.horizon, -(-draws // _FUTURES) * _FUTURES
        return (1 + self.nudging) * futures * horizon * (horizon + 1) // 2

    def _ascent_cost(self, iterations: int) -> int:
        return STAGES * (iterations + 1) * self.problem.sim.horizon

DEBUG=False
def _blind(
    policy: Callable[[jax.Array, State], jax.Array], h: jax.Array, states: State
) -> jax.Array:
    """The policy's actions, with no gradient in the states."""
    return policy(h, jax.lax.stop_gradient(states))
