"""An upper bound on the optimal return with finite actions (Brown, Smith and Sun 2010).

Fixing each level's key reveals the future, and the best actions for one such path are found by
trying them all. Each step is charged a martingale penalty: its reward and next value, less their
mean. What remains of a return is the value at the start plus the steps' Bellman residuals, whose
mean is the return's own for any policy that cannot see ahead. So the best sum bounds the optimum
in the mean, whatever the value function is.
"""

import dataclasses
import itertools
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_recover._device import power_of_two
from jaxrl_recover._jax import concurrently
from jaxrl_recover.actions import Finite
from jaxrl_recover.bounds.expansion import Expansion, draw_starts, expand
from jaxrl_recover.bounds.relaxation import (
    FEWEST_PATHS,
    STILL_GROWING,
    NoBoundError,
    OutOfStepsError,
    PathSums,
    Relaxation,
)
from jaxrl_recover.mdp.evaluate import (
    DIED_OUT,
    WEIGHT_LEFT,
    deep_length,
    late_share,
    longest_length,
    not_allowed,
    not_an_action,
)
from jaxrl_recover.mdp.rare_outcomes import RareDraws, Situations
from jaxrl_recover.mdp.simulator import (
    Simulator,
    State,
    count_threads,
    nothing_allowed,
    steps_until,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import (
    concatenate,
    group_equal,
    host_generator,
    take,
)
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.importance import PERIOD, Proposal
from jaxrl_recover.solving.tabular import dynamic_programming as tables

MAX_STATES = 2**14  # On one level of one path.
_MOST_BYTES = 2**30  # Of one level's successors, over a batch of paths.
_NO_END = 2**30


@dataclasses.dataclass(frozen=True)
class FiniteSettings:
    """Tuning of the bound for finite actions. None of it affects the bound's validity.

    Attributes:
        first_draws: The draws of each expectation in the first sample for an epsilon.
        default_paths: The paths of a sample when no epsilon is given.
        default_draws: The draws of each expectation in such a sample.
        near: A state that trails by more than so many typical penalties gets fewer draws.
        least_share: The least share of the draws that a trailing state gets.
        narrow: Up to so many states on a level, an endless path goes on in case of a late reward.
        longest_path: The longest of a batch's endless paths, over their mean length.
        batch_bytes: The memory for a batch of paths.
        visits: The states of each level at which rare outcomes are looked for.
        convergence: The gap that the draws cause is taken to fall at least as this power of them.
    """

    first_draws: int = 64
    default_paths: int = 4096
    default_draws: int = 256
    near: float = 0.5
    least_share: float = 1 / 128
    narrow: int = 4
    longest_path: float = 8
    batch_bytes: int = 2**27
    visits: int = 32
    convergence: float = 0.5


class _Frontier(NamedTuple):
    """The live states of one level, over all paths."""

    path: Int[np.ndarray, " n"]
    states: State
    prefix: Float[np.ndarray, " n"]  # The best sum with which the state is reached.
    on_policy: Bool[np.ndarray, " n"]


@dataclasses.dataclass
class FiniteRelaxer:
    """Samples paths and their best sums. It begins no level that would pass `allowance`."""

    problem: Relaxation
    dtype: np.dtype
    noisy: bool
    random: bool  # The step or the start is.
    state_bytes: int  # Of all that one state's actions lead to.
    rows: int  # States that are expanded in one call.
    penalty_size: float  # Of a typical step.
    allowance: int
    settings: FiniteSettings
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    widest: int = 1  # The most states that a path has had on one level.
    round_off: float = 0.0  # A gap below this may have been lost beside the values.
    lasting: float = 0.0  # The share of endless paths that go on until their weight is negligible.
    proposal: Proposal | None = None
    visited: list[Situations] = dataclasses.field(default_factory=list)  # By paths with no draws.

    @classmethod
    def of(
        cls,
        problem: Relaxation,
        facts: Facts,
        deviation: float,
        allowance: int,
        settings: FiniteSettings,
    ) -> "FiniteRelaxer":
        """Return a relaxer that is sized for the allowance, and for returns of this deviation."""
        sim, signature = problem.sim, facts.signature
        assert isinstance(sim.actions, Finite)
        options = len(sim.actions.array)
        levels = sim.horizon or settings.longest_path / (1 - sim.discount)
        rows = min(allowance / (4 * settings.default_draws * levels), 8192) / options
        rows = power_of_two(min(max(rows, FEWEST_PATHS), 1024))
        # A return's variance is the sum of its penalties'.
        counted = levels if sim.discount == 1 else min(levels, 1 / (1 - sim.discount**2))
        kind = signature.dtype, facts.noisy, facts.noisy or facts.random_start
        size = options * (signature.bytes + 24)
        return cls(problem, *kind, size, rows, deviation / counted**0.5, allowance, settings)

    def pilot(self, key: jax.Array) -> None:
        """Count the states of one path with no draws, before much is spent."""
        allowance = self.allowance
        self.allowance //= FEWEST_PATHS
        self.paths(key, 1, 0)
        self.allowance, wide = allowance, self.widest > self.rows
        if wide and self.steps * FEWEST_PATHS * (8 if self.noisy else 2) > allowance:
            raise OutOfStepsError
        # Where each path is like the next, none need end early to pay for more of them.
        self.lasting = 1 / FEWEST_PATHS if self.random else 1

    def situations(self, key: jax.Array) -> Situations | None:
        """Return states and actions that paths meet, if there are any."""
        self.paths(key, min(self.batch(0, 0), self.rows), 0)
        return concatenate(self.visited) if self.visited else None

    def favour(self, rng: np.random.Generator, rare: RareDraws) -> None:
        """Make the paths and their inner draws meet these rare outcomes often."""
        self.proposal = Proposal.of(rng, rare, self.dtype)

    def default_sample(self) -> tuple[int, int]:
        """Return the paths and draws of a sample when no epsilon is given."""
        return self.settings.default_paths, self.settings.default_draws if self.noisy else 1

    def batch(self, wanted: int, draws: int) -> int:
        """Return enough paths to fill the calls, if memory allows."""
        room = self.settings.batch_bytes // (self.widest * self.state_bytes)
        return max(min(max(2 * self.rows // self.widest, FEWEST_PATHS), room), 1)

    def seen(self, count: int, draws: int) -> int:
        """Return the independent draws of a step that stand behind so many paths."""
        return count * draws // 2  # They may come in antithetic pairs.

    def paths(self, key: jax.Array, count: int, draws: int, first: int = 0) -> PathSums:
        """Return the sums of `count` paths, which are numbered from `first` on.

        Each expectation is estimated from `draws` draws. Fewer only loosen the bound.
        """
        sim, (start_key, host_key, step_key) = self.problem.sim, jax.random.split(key, 3)
        problem, rng = self.problem, host_generator(host_key)
        if sim.horizon is None:
            problem = problem._replace(sim=with_horizon(sim, _NO_END))
        depth, magnitudes = sim.horizon or steps_until(sim, WEIGHT_LEFT), list[float]()
        lengths = _lengths(rng, sim, count, self.lasting, depth)
        pieces = range(0, count, self.rows)
        starts = [draw_starts(start_key, problem.sim, it, self.rows, self.dtype) for it in pieces]
        states, running = take(concatenate(starts), slice(count))
        nodes = take(_Frontier(np.arange(count), states, np.zeros(count), running), running)
        best, own, sizes = np.where(running, -np.inf, 0), np.zeros(count), np.zeros(count)
        # Up to half of the paths take a rare key, and count for that much less from then on.
        ratios, variance = np.ones(count), 0.0
        rate = 0.0 if self.proposal is None else min(0.5 / (sim.horizon or lengths.mean()), 0.1)
        for h in itertools.count():
            if not len(nodes.path):
                break
            weight = sim.discount ** min(h, depth)
            if sim.horizon is None and self.lasting:  # Over the chance of getting this far.
                weight = min(weight / self.lasting, 1)
            elif sim.horizon is None:
                weight = 1
            weights, rare = weight * ratios, rng.random(count) < rate
            wanted = self._draws_for(nodes, best, weights, draws * (1 if sim.horizon else weight))
            nodes, wanted = take((nodes, wanted), np.argsort(-wanted, kind="stable"))
            numbered = nodes._replace(path=first + nodes.path)
            found = self._expand(step_key, problem, h, numbered, wanted, rare[nodes.path])
            _check(h, nodes, found)
            if not draws:
                self._record_visits(rng, h, nodes, found.allowed)
            # Without noise, the states may lead only to one another. It is tested ever less often.
            closing = sim.horizon is None and not self.noisy and h.bit_count() == 1
            if closing and (tails := _tails(nodes, found, sim.discount)) is not None:
                most, earned, size = weights[nodes.path] * tails
                np.maximum.at(best, nodes.path, nodes.prefix + most)
                own[nodes.path[nodes.on_policy]] += earned[nodes.on_policy]
                sizes[nodes.path[nodes.on_policy]] += size[nodes.on_policy]
                break
            terms = weights[nodes.path, None] * found.residuals + (h == 0) * found.value[:, None]
            ratios[nodes.path] *= found.share / np.where(rare[nodes.path], rate, 1 - rate)
            path = np.broadcast_to(nodes.path[:, None], terms.shape)
            taken = nodes.on_policy[:, None] & (np.arange(terms.shape[1]) == found.chosen[:, None])
            own[path[taken]] += terms[taken]
            variance += float(weights[path[taken]] ** 2 @ found.variances[taken]) / count
            sizes[path[taken]] += weights[path[taken]] * np.abs(found.value[nodes.on_policy])
            sizes[path[taken]] += np.abs(terms[taken])
            if sim.horizon is None and self.lasting and h < depth:
                # A loss on a branch that the policy does not take cannot raise the gap.
                counted = np.where(taken, np.abs(found.residuals), found.residuals)
                magnitude = max(float(counted[found.allowed].max()), 0)
                magnitude += (h == 0) * float(np.abs(found.value).max())
                magnitudes.append(sim.discount**h * magnitude)
                if h + 1 == depth and (found.allowed & found.running).any():
                    more = self._extra_depth(np.array(magnitudes))
                    lengths[lengths > depth] += more
                    depth += more
            children = _Frontier(path, found.states, nodes.prefix[:, None] + terms, taken)
            live = found.running & (h + 1 < lengths[path])
            np.maximum.at(best, *take((path, children.prefix), found.allowed & ~live))
            nodes = _merged(take(children, found.allowed & live))
            self._check_size(h + 1, nodes, terms.shape[1])
        self.round_off = max(self.round_off, float(np.finfo(self.dtype).eps * sizes.mean()))
        return PathSums(best, own, penalty_variance=variance)

    def _extra_depth(self, magnitudes: Float[np.ndarray, " levels"]) -> int:
        """Return the levels that lasting paths add, from the discounted residuals so far."""
        sim, depth = self.problem.sim, len(magnitudes)
        if late_share(magnitudes) > DIED_OUT:
            if (room := longest_length(sim, self.dtype) - depth) <= 0:
                raise NoBoundError(STILL_GROWING)
            return min(depth // 4 + 1, room)
        narrow = self.widest <= self.settings.narrow
        cheap = self.lasting == 1 and narrow and self.steps < self.allowance / 4
        return int(cheap and depth < deep_length(sim))

    def _record_visits(
        self,
        rng: np.random.Generator,
        h: int,
        nodes: _Frontier,
        allowed: Bool[np.ndarray, "n actions"],
    ) -> None:
        """Keep a few of the level's states, each with an action that is allowed there."""
        sim = self.problem.sim
        assert isinstance(sim.actions, Finite)
        rows, actions = rng.permutation(np.argwhere(allowed))[: self.settings.visits].T
        levels = np.full(len(rows), h if sim.horizon else 0, np.int32)
        tried = np.asarray(sim.actions.array)[actions]
        self.visited.append(Situations(levels, take(nodes.states, rows), tried))

    def _draws_for(
        self,
        nodes: _Frontier,
        best: Float[np.ndarray, " paths"],
        weights: Float[np.ndarray, " paths"],
        draws: float,
    ) -> Int[np.ndarray, " n"]:
        """Return each state's draws. They depend on the past alone, so means stay unbiased."""
        leader = best.copy()
        np.maximum.at(leader, nodes.path, nodes.prefix)
        behind = leader[nodes.path] - nodes.prefix
        near = self.settings.near * self.penalty_size * weights[nodes.path]
        far = (behind > near) & ~nodes.on_policy
        share = np.divide(near, behind, out=np.ones(len(behind)), where=far) ** 2
        unit = 1 if self.proposal is None else PERIOD
        share = np.maximum(share, self.settings.least_share)
        return unit * np.ceil(draws * share / unit).astype(np.int32)

    def _expand(
        self,
        key: jax.Array,
        problem: Relaxation,
        h: int,
        nodes: _Frontier,
        wanted: Int[np.ndarray, " n"],
        rare: Bool[np.ndarray, " n"],
    ) -> Expansion:
        """Expand the states in calls of one size. Each call takes its first state's draws."""
        assert isinstance(problem.sim.actions, Finite)
        count, draws = len(nodes.path), wanted[:: self.rows]
        cost = self.rows * len(problem.sim.actions.array) * int(np.sum(draws + 1, dtype=np.int64))
        if self.steps + cost > self.allowance or time.monotonic() > self.deadline:
            raise OutOfStepsError
        self.steps, level = self.steps + cost, jax.device_put(np.int32(h))

        def piece(number: int) -> Expansion:
            rows = np.minimum(number * self.rows + np.arange(self.rows), count - 1)
            some: tuple[Any, Any, State] = take((nodes.path, rare, nodes.states), rows)
            return expand(key, problem, self.proposal, level, *some, draws[number], self.dtype)

        pieces = concurrently(piece, range(len(draws)), count_threads(problem.sim))
        return take(concatenate(pieces), slice(count))

    def _check_size(self, h: int, nodes: _Frontier, options: int) -> None:
        """Raise if the level's states are too many to expand."""
        self.widest = max(self.widest, int(np.bincount(nodes.path, minlength=1).max()))
        held = options * sum(leaf.nbytes for leaf in jax.tree.leaves(nodes))
        if self.widest > MAX_STATES or held > _MOST_BYTES:
            raise NoBoundError(
                f"the actions lead to {self.widest:,} different states by level {h}, too many to "
                f"try them all (at most {MAX_STATES:,}, or fewer if states are large)"
            )


def _lengths(
    rng: np.random.Generator, sim: Simulator, count: int, lasting: float, depth: int
) -> Int[np.ndarray, " paths"]:
    """Return each path's length.

    In an endless problem, discounting is a chance of ending. Then no path might meet a late
    reward, so the share `lasting` are spared for `depth` levels, at a falling weight.
    """
    if sim.horizon is not None:
        return np.full(count, sim.horizon)
    uniforms = (rng.permutation(count) + rng.random()) / count
    lengths = 1 + (np.log(uniforms) / math.log(sim.discount)).astype(int)
    lengths[uniforms < lasting] = depth + rng.geometric(1 - sim.discount)
    return lengths


def _check(h: int, nodes: _Frontier, found: Expansion) -> None:
    """Raise if a state has no action, the policy's is not allowed, or a residual is not finite."""
    if not found.allowed.any(axis=1).all():
        raise NoBoundError(nothing_allowed(f"in a state on level {h}").args[0].rstrip("."))
    if np.any(found.chosen[nodes.on_policy] < 0):
        raise not_an_action(h)
    if not found.allowed[nodes.on_policy, found.chosen[nodes.on_policy]].all():
        raise not_allowed(h)
    if not np.isfinite(found.residuals[found.allowed]).all():
        raise NoBoundError(f"some actions lead to a NaN or infinite reward or value at level {h}")


def _tails(nodes: _Frontier, found: Expansion, discount: float) -> Float[np.ndarray, "3 n"] | None:
    """If no action leads to a new state, solve the endless rest as a table.

    Return the best sum of residuals, the policy's, and the size of the terms in that.
    """
    count, live = len(nodes.path), found.allowed & found.running
    if (found.chosen < 0).any() or not found.allowed[np.arange(count), found.chosen].all():
        return None
    children = np.broadcast_to(nodes.path[:, None], live.shape), found.states
    both = concatenate([(nodes.path, nodes.states), take(children, live)])
    order, firsts = group_equal(_as_columns(*both))
    if len(firsts) > count:
        return None
    # The sort is stable, so each group begins with its node. One more state stands for the end.
    numbers, successors = np.zeros_like(order), np.full((count + 1, live.shape[1]), count, np.int32)
    numbers[order] = np.repeat(order[firsts], np.diff(firsts, append=len(order)))
    successors[:-1][live] = numbers[count:]

    def model(rewards: np.ndarray) -> tables.TableModel:
        rewards = np.pad(np.where(found.allowed, rewards, -np.inf), ((0, 1), (0, 0)))
        return tables.TableModel(successors[..., None], np.ones(1), rewards, discount)

    optimum = tables.finish(tables.optimise(model(found.residuals)))
    policy = optimum._replace(actions=[np.append(found.chosen, 0)])
    terms = np.abs(found.residuals) + np.abs(found.value)[:, None]
    own, size = (tables.evaluate(model(it), policy) for it in (found.residuals, terms))
    return np.stack([np.maximum(optimum.values + optimum.shortfall, own), own, size])[:, :-1]


def _as_columns(path: np.ndarray, states: State) -> list[np.ndarray]:
    leaves = [leaf.reshape(len(path), -1) for leaf in jax.tree.leaves(states)]
    return [*itertools.chain(*(leaf.T for leaf in leaves)), path]


def _merged(nodes: _Frontier) -> _Frontier:
    """Merge equal states on each path. They have one future, so the best prefix is kept."""
    if not len(nodes.path):
        return nodes
    order, firsts = group_equal(_as_columns(nodes.path, nodes.states))
    prefix, own = (np.maximum.reduceat(it[order], firsts) for it in nodes[2:])
    return _Frontier(*take(nodes[:2], order[firsts]), prefix, own)
