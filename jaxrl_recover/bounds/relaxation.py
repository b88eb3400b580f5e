"""An upper bound on the optimal return, by information relaxation (Brown, Smith and Sun 2010).

Fixing each level's key reveals the future, and the best actions for one such path are found by
trying them all. Each step is charged its surprise under a value function V. What remains of a
return is V at the start plus the steps' Bellman residuals, whose mean is the return's own for
any policy that cannot see ahead. So the best sum bounds the optimum in the mean, whatever V is.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._device import power_of_two
from jaxrl_recover._jax import compiled, concurrently
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.evaluate import (
    DIED_OUT,
    WEIGHT_LEFT,
    deep_length,
    late_share,
    longest_length,
    not_allowed,
    not_an_action,
)
from jaxrl_recover.mdp.rare_outcomes import Situations
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import (
    Simulator,
    State,
    allowed_rows,
    count_threads,
    find_signature,
    nothing_allowed,
    steps_until,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import (
    as_plain_array,
    concatenate,
    group_equal,
    host_generator,
    restore_like,
    take,
)
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.importance import PERIOD, REPLICATES, Proposal
from jaxrl_recover.solving.tabular import dynamic_programming as tables

MAX_STATES = 2**14  # On one level of one path.
_MOST_BYTES = 2**30  # Of one level's successors, over a batch of paths.
_NEAR = 0.5  # A state that trails by more surprises than this gets fewer draws,
_LEAST_SHARE = 1 / 128  # down to this share of them.
_NO_END = 2**30
_NARROW = 4  # States on a level, up to which it is cheap to go on in case of a late prize.
STILL_GROWING = (
    "the discounted rewards have not died out where the endless problem must be cut off. Give a "
    "lower discount, or a horizon"
)
FEWEST_PATHS, USUAL_PATHS, USUAL_DRAWS = 16, 4096, 256
_FIRST_DRAWS = 64
_BATCH_BYTES = 2**27
_LONGEST_PATH = 8  # Of a batch's endless paths, over their mean length.
_NOTED = 32  # Of a level's states, to look for rare outcomes at.


class NoBoundError(Exception):
    """The inner maximum cannot be exact. The message says why."""


class OutOfStepsError(NoBoundError):
    pass


class Relaxation(NamedTuple):
    """A problem, and two functions of (h, a batch of states)."""

    sim: Simulator
    values: Callable[[jax.Array, State], jax.Array]
    policy: Callable[[jax.Array, State], jax.Array]


class PathSums(NamedTuple):
    """Each path's sum of residuals. Their means bound the optimum, and are the policy's value.

    Attributes:
        draws: The independent draws of a step that stand behind them, for each or in all.
        starts: Likewise for the start, if it is random.
        pooled: Paths whose numbers differ by a multiple of `REPLICATES` share a pool of keys.
    """

    best: np.ndarray
    own: np.ndarray
    draws: np.ndarray | float = math.nan
    starts: float = math.inf
    pooled: bool = False

    def variances(self, samples: np.ndarray) -> tuple[float, float]:
        """Return that of one path's number, and what the pools add to that of their mean."""
        variance = float(samples.var(ddof=1))
        if not self.pooled:
            return variance, 0.0
        means = [samples[it::REPLICATES].mean() for it in range(REPLICATES)]
        return variance, max(float(np.var(means, ddof=1)) / REPLICATES - variance / len(samples), 0)

    def stderr(self, samples: np.ndarray) -> float:
        """Return the standard error of the mean of one number for each path."""
        each, shared = self.variances(samples)
        return math.sqrt(each / len(samples) + shared)

    @property
    def deviation(self) -> float:
        """The most by which returns can vary, if these paths met every outcome."""
        return self.stderr(self.own) * math.sqrt(np.sum(self.draws))


class _Nodes(NamedTuple):
    """The live states of one level, over all paths."""

    path: np.ndarray
    states: State
    standing: np.ndarray  # The best sum with which the state is reached.
    own: np.ndarray  # The policy is here.


class _Branches(NamedTuple):
    """For each of n states, and from `gains` on for each action."""

    value: np.ndarray
    chosen: np.ndarray  # The row of the policy's action, or -1 if it is none.
    share: np.ndarray  # Of the key that leads on, under a proposal.
    gains: np.ndarray
    allowed: np.ndarray
    running: np.ndarray
    states: State


@dataclasses.dataclass
class Relaxer:
    """It counts its steps, and refuses to begin a level that would pass `allowance`."""

    problem: Relaxation
    dtype: np.dtype
    noisy: bool
    random: bool  # The step or the start is.
    state_bytes: int  # Of all that one state's actions lead to.
    rows: int  # States that are expanded in one call.
    surprise: float  # The size of a typical one.
    allowance: int
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    widest: int = 1  # The most states that a path has had on one level.
    round_off: float = 0.0  # A gap below this may have been lost beside the values.
    lasting: float = 0.0  # The share of endless paths that go on until their weight is negligible.
    proposal: Proposal | None = None
    noted: list[Situations] = dataclasses.field(default_factory=list)  # By paths with no draws.

    first_draws = _FIRST_DRAWS

    @classmethod
    def of(cls, problem: Relaxation, facts: Facts, deviation: float, allowance: int) -> "Relaxer":
        """Size it for the allowance, and for returns of this deviation."""
        sim, signature = problem.sim, facts.signature
        assert isinstance(sim.actions, Finite)
        options, levels = len(sim.actions.array), sim.horizon or _LONGEST_PATH / (1 - sim.discount)
        rows = min(allowance / (4 * USUAL_DRAWS * levels), 8192) / options
        rows = power_of_two(min(max(rows, FEWEST_PATHS), 1024))
        # A return's variance is the sum of its surprises'.
        counted = levels if sim.discount == 1 else min(levels, 1 / (1 - sim.discount**2))
        kind = signature.dtype, facts.noisy, facts.noisy or facts.random_start
        size = options * (signature.bytes + 24)
        return cls(problem, *kind, size, rows, deviation / counted**0.5, allowance)

    def scout(self, key: jax.Array) -> None:
        """One path with no draws shows how many states there are, before much is spent."""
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
        return concatenate(self.noted) if self.noted else None

    def usual_look(self) -> tuple[int, int]:
        """Return the paths and draws of a look that no epsilon asks more of."""
        return USUAL_PATHS, USUAL_DRAWS if self.noisy else 1

    def batch(self, wanted: int, draws: int) -> int:
        """Return enough paths to fill the calls, if memory allows."""
        room = _BATCH_BYTES // (self.widest * self.state_bytes)
        return max(min(max(2 * self.rows // self.widest, FEWEST_PATHS), room), 1)

    def seen(self, count: int, draws: int) -> int:
        """Return the independent draws of a step that stand behind so many paths."""
        return count * draws

    def paths(self, key: jax.Array, count: int, draws: int, first: int = 0) -> PathSums:
        """`draws` keys estimate each expectation. Fewer only loosen the bound.

        The paths are numbered from `first` on.
        """
        sim, (start_key, host_key, step_key) = self.problem.sim, jax.random.split(key, 3)
        problem, rng = self.problem, host_generator(host_key)
        if sim.horizon is None:
            problem = problem._replace(sim=with_horizon(sim, _NO_END))
        depth, stakes = sim.horizon or steps_until(sim, WEIGHT_LEFT), list[float]()
        lengths = _lengths(rng, sim, count, self.lasting, depth)
        pieces = range(0, count, self.rows)
        starts = [_starts(start_key, problem.sim, it, self.rows, self.dtype) for it in pieces]
        states, running = take(concatenate(starts), slice(count))
        nodes = take(_Nodes(np.arange(count), states, np.zeros(count), running), running)
        best, own, sizes = np.where(running, -np.inf, 0), np.zeros(count), np.zeros(count)
        # Up to half of the paths take a rare key, and count for that much less from then on.
        ratios = np.ones(count)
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
                self._note(rng, h, nodes, found.allowed)
            # Without noise, the states may lead only to one another. It is tested ever less often.
            closing = sim.horizon is None and not self.noisy and h.bit_count() == 1
            if closing and (tails := _tails(nodes, found, sim.discount)) is not None:
                most, earned, size = weights[nodes.path] * tails
                np.maximum.at(best, nodes.path, nodes.standing + most)
                own[nodes.path[nodes.own]] += earned[nodes.own]
                sizes[nodes.path[nodes.own]] += size[nodes.own]
                break
            gains = weights[nodes.path, None] * found.gains + (h == 0) * found.value[:, None]
            ratios[nodes.path] *= found.share / np.where(rare[nodes.path], rate, 1 - rate)
            path = np.broadcast_to(nodes.path[:, None], gains.shape)
            taken = nodes.own[:, None] & (np.arange(gains.shape[1]) == found.chosen[:, None])
            own[path[taken]] += gains[taken]
            sizes[path[taken]] += weights[path[taken]] * np.abs(found.value[nodes.own])
            sizes[path[taken]] += np.abs(gains[taken])
            if sim.horizon is None and self.lasting and h < depth:
                # A loss on a branch that the policy does not take cannot raise the gap.
                stake = np.where(taken, np.abs(found.gains), found.gains)[found.allowed].max()
                stake = max(float(stake), 0) + (h == 0) * float(np.abs(found.value).max())
                stakes.append(sim.discount**h * stake)
                if h + 1 == depth and (found.allowed & found.running).any():
                    more = self._further(np.array(stakes))
                    lengths[lengths > depth] += more
                    depth += more
            children = _Nodes(path, found.states, nodes.standing[:, None] + gains, taken)
            live = found.running & (h + 1 < lengths[path])
            np.maximum.at(best, *take((path, children.standing), found.allowed & ~live))
            nodes = _merged(take(children, found.allowed & live))
            self._check_size(h + 1, nodes, gains.shape[1])
        self.round_off = max(self.round_off, float(np.finfo(self.dtype).eps * sizes.mean()))
        return PathSums(best, own)

    def _further(self, stakes: np.ndarray) -> int:
        """Return the levels that lasting paths add, from the discounted residuals so far."""
        sim, depth = self.problem.sim, len(stakes)
        if late_share(stakes) > DIED_OUT:
            if (room := longest_length(sim, self.dtype) - depth) <= 0:
                raise NoBoundError(STILL_GROWING)
            return min(depth // 4 + 1, room)
        cheap = self.lasting == 1 and self.widest <= _NARROW and self.steps < self.allowance / 4
        return int(cheap and depth < deep_length(sim))

    def _note(self, rng: np.random.Generator, h: int, nodes: _Nodes, allowed: np.ndarray) -> None:
        sim = self.problem.sim
        assert isinstance(sim.actions, Finite)
        rows, actions = rng.permutation(np.argwhere(allowed))[:_NOTED].T
        levels = np.full(len(rows), h if sim.horizon else 0, np.int32)
        tried = np.asarray(sim.actions.array)[actions]
        self.noted.append(Situations(levels, take(nodes.states, rows), tried))

    def _draws_for(
        self, nodes: _Nodes, best: np.ndarray, weights: np.ndarray, draws: float
    ) -> np.ndarray:
        """They depend on the past alone, so each expectation stays unbiased."""
        leader = best.copy()
        np.maximum.at(leader, nodes.path, nodes.standing)
        behind = leader[nodes.path] - nodes.standing
        near = _NEAR * self.surprise * weights[nodes.path]
        far = (behind > near) & ~nodes.own
        share = np.divide(near, behind, out=np.ones(len(behind)), where=far) ** 2
        unit = 1 if self.proposal is None else PERIOD
        return unit * np.ceil(draws * np.maximum(share, _LEAST_SHARE) / unit).astype(np.int32)

    def _expand(
        self,
        key: jax.Array,
        problem: Relaxation,
        h: int,
        nodes: _Nodes,
        wanted: np.ndarray,
        rare: np.ndarray,
    ) -> _Branches:
        assert isinstance(problem.sim.actions, Finite)
        count, draws = len(nodes.path), wanted[:: self.rows]
        cost = self.rows * len(problem.sim.actions.array) * int(np.sum(draws + 1, dtype=np.int64))
        if self.steps + cost > self.allowance or time.monotonic() > self.deadline:
            raise OutOfStepsError
        self.steps, level = self.steps + cost, jax.device_put(np.int32(h))

        def piece(number: int) -> _Branches:
            rows = np.minimum(number * self.rows + np.arange(self.rows), count - 1)
            some: tuple[Any, Any, State] = take((nodes.path, rare, nodes.states), rows)
            return _branch(key, problem, self.proposal, level, *some, draws[number], self.dtype)

        pieces = concurrently(piece, range(len(draws)), count_threads(problem.sim))
        return take(concatenate(pieces), slice(count))

    def _check_size(self, h: int, nodes: _Nodes, options: int) -> None:
        self.widest = max(self.widest, int(np.bincount(nodes.path, minlength=1).max()))
        held = options * sum(leaf.nbytes for leaf in jax.tree.leaves(nodes))
        if self.widest > MAX_STATES or held > _MOST_BYTES:
            raise NoBoundError(
                f"the actions lead to {self.widest:,} different states by level {h}, too many to "
                f"try them all (at most {MAX_STATES:,}, or fewer if states are large)"
            )


def _lengths(
    rng: np.random.Generator, sim: Simulator, count: int, lasting: float, depth: int
) -> np.ndarray:
    """Return each path's length.

    In an endless problem, discounting is a chance of ending. Then no path might meet a late
    reward, so the share `lasting` are spared for `depth` levels, at a falling weight.
    """
    if sim.horizon is not None:
        return np.full(count, sim.horizon)
    luck = (rng.permutation(count) + rng.random()) / count
    lengths = 1 + (np.log(luck) / math.log(sim.discount)).astype(int)
    lengths[luck < lasting] = depth + rng.geometric(1 - sim.discount)
    return lengths


def _check(h: int, nodes: _Nodes, found: _Branches) -> None:
    if not found.allowed.any(axis=1).all():
        raise NoBoundError(nothing_allowed(f"in a state on level {h}").args[0].rstrip("."))
    if np.any(found.chosen[nodes.own] < 0):
        raise not_an_action(h)
    if not found.allowed[nodes.own, found.chosen[nodes.own]].all():
        raise not_allowed(h)
    if not np.isfinite(found.gains[found.allowed]).all():
        raise NoBoundError(f"some actions lead to a NaN or infinite reward or value at level {h}")


def _tails(nodes: _Nodes, found: _Branches, discount: float) -> np.ndarray | None:
    """If no action leads to a new state, solve the endless rest as a table.

    Return (3, n): the best sum of residuals, the policy's, and the size of the terms in that.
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

    optimum = tables.finish(tables.optimise(model(found.gains)))
    policy = optimum._replace(actions=[np.append(found.chosen, 0)])
    terms = np.abs(found.gains) + np.abs(found.value)[:, None]
    own, size = (tables.evaluate(model(it), policy) for it in (found.gains, terms))
    return np.stack([np.maximum(optimum.values + optimum.shortfall, own), own, size])[:, :-1]


def _as_columns(path: np.ndarray, states: State) -> list[np.ndarray]:
    leaves = [leaf.reshape(len(path), -1) for leaf in jax.tree.leaves(states)]
    return [*itertools.chain(*(leaf.T for leaf in leaves)), path]


def _merged(nodes: _Nodes) -> _Nodes:
    """Equal states on one path have one future, so only the best standing matters."""
    if not len(nodes.path):
        return nodes
    order, firsts = group_equal(_as_columns(nodes.path, nodes.states))
    standing, own = (np.maximum.reduceat(it[order], firsts) for it in nodes[2:])
    return _Nodes(*take(nodes[:2], order[firsts]), standing, own)


@compiled("count", "dtype", level=0)
def _starts(
    key: jax.Array, sim: Simulator, first: int, count: int, dtype: np.dtype
) -> tuple[State, jax.Array]:
    start = begin_at_reset(jax.random.fold_in(key, first), sim, find_signature(sim, dtype), count)
    return jax.tree.map(as_plain_array, start.states), start.running


@compiled("dtype", level=1)
def _branch(
    key: jax.Array,
    problem: Relaxation,
    proposal: Proposal | None,
    h: jax.Array,
    path: jax.Array,
    rare: jax.Array,
    states: State,
    draws: jax.Array,
    dtype: np.dtype,
) -> _Branches:
    """A path's states and actions share their keys, so most of the draws' error cancels.

    Under a proposal, the paths that are `rare` go on by a rare key.
    """
    sim, values, policy = problem
    assert isinstance(sim.actions, Finite)
    signature, count, tried = find_signature(sim, dtype), len(path), sim.actions.array
    states = jax.tree.map(restore_like, states, signature.state)
    start = Episodes(states, jnp.zeros(count, dtype), jnp.ones(count, bool), jnp.int32(0))
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key, h)))(path)
    actions = jnp.broadcast_to(tried[:, None], (len(tried), count, *tried.shape[1:]))
    actions = jax.vmap(partial(permitted, sim, h, states))(actions)
    value = values(h, states).astype(dtype)

    def step(draw: jax.Array | int, rare: jax.Array) -> tuple[Episodes, jax.Array]:
        drawn, share = jax.vmap(jax.random.fold_in, (0, None))(keys, draw), jnp.ones(count, dtype)
        if proposal is not None:
            drawn, share = proposal.draw(drawn, path, rare)
        return jax.vmap(partial(advance, drawn, sim, signature, h, start))(actions), share

    def following(states: State) -> jax.Array:
        return values(jnp.minimum(h + 1, sim.horizon - 1), states).astype(dtype)

    def add_draw(draw: jax.Array, total: jax.Array) -> jax.Array:
        after, share = step(draw + 1, is_rare := draw % PERIOD == 0)
        if proposal is not None:
            share *= jnp.where(is_rare, float(PERIOD), PERIOD / (PERIOD - 1))
        live = after.running & (h + 1 < sim.horizon)
        if sim.terminal is None:
            later = following(jax.tree.map(lambda it: jax.lax.collapse(it, 0, 2), after.states))
        else:  # An action that always stops needs no values.
            later = jax.lax.map(
                lambda it: jax.lax.cond(it[0].any(), following, lambda _: 0 * value, it[1]),
                (live, after.states),
            )
        later = jnp.where(live, later.reshape(total.shape), 0)
        return total + share * (after.returns + sim.discount * later - value)

    total = jax.lax.fori_loop(jnp.int32(0), draws, add_draw, jnp.zeros((len(tried), count), dtype))
    (after, share), own = step(0, rare), policy(h, states)
    inside = jax.vmap(sim.actions.contains)(own.astype(jnp.float32))
    by_action = total / jnp.maximum(draws, 1).astype(dtype), after.running, after.states
    gains, running, states = jax.tree.map(lambda it: as_plain_array(it).swapaxes(0, 1), by_action)
    chosen = jnp.where(inside, jax.vmap(sim.actions.nearest)(own), -1)
    allowed = jax.vmap(partial(allowed_rows, sim, h))(start.states)
    return _Branches(value, chosen, share, gains, allowed, running, states)  # type: ignore[arg-type]
