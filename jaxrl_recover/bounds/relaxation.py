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
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, concurrently
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.evaluate import not_allowed, not_an_action
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import (
    Simulator,
    State,
    allowed_rows,
    find_signature,
    nothing_allowed,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import (
    as_plain_array,
    concatenate,
    group_equal,
    restore_like,
    take,
)
from jaxrl_recover.solving.diagnose import count_threads

MAX_STATES = 2**14  # On one level of one path.
_MOST_BYTES = 2**30  # Of one level's successors, over a batch of paths.
_NEAR = 0.5  # A state that trails by more surprises than this gets fewer draws,
_LEAST_SHARE = 1 / 128  # down to this share of them.
_NO_END = 2**30


class NoBoundError(Exception):
    """The inner maximum cannot be exact. The message says why."""


class OutOfStepsError(NoBoundError):
    pass


class Relaxation(NamedTuple):
    """A problem, and two functions of (h, a batch of states)."""

    sim: Simulator
    values: Callable[[jax.Array, State], jax.Array]
    policy: Callable[[jax.Array, State], jax.Array]


class Paths(NamedTuple):
    """Each path's sum of residuals. Their means bound the optimum, and are the policy's value."""

    best: np.ndarray
    own: np.ndarray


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
    gains: np.ndarray
    allowed: np.ndarray
    running: np.ndarray
    states: State


@dataclasses.dataclass
class Relaxer:
    """It counts its steps, and refuses to begin a level that would pass `allowance`."""

    problem: Relaxation
    dtype: np.dtype
    rows: int  # States that are expanded in one call.
    surprise: float  # The size of a typical one.
    allowance: int
    deadline: float = math.inf  # On the monotonic clock.
    steps: int = 0
    widest: int = 1  # The most states that a path has had on one level.
    round_off: float = 0.0  # A gap below this may have been lost beside the values.

    def paths(self, key: jax.Array, count: int, draws: int) -> Paths:
        """`draws` fresh keys estimate each expectation. Fewer only loosen the bound."""
        sim, (start_key, end_key, step_key) = self.problem.sim, jax.random.split(key, 3)
        problem, lengths, discount = self.problem, np.full(count, sim.horizon), sim.discount
        if sim.horizon is None:  # Discounting is a chance of ending.
            rng = np.random.default_rng(np.asarray(jax.random.bits(end_key, (2,), jnp.uint32)))
            lengths, discount = rng.geometric(1 - sim.discount, count), 1.0
            problem = problem._replace(sim=with_horizon(sim, _NO_END))
        pieces = range(0, count, self.rows)
        starts = [_starts(start_key, problem.sim, it, self.rows, self.dtype) for it in pieces]
        states, running = take(concatenate(starts), slice(count))
        nodes = take(_Nodes(np.arange(count), states, np.zeros(count), running), running)
        best, own, sizes = np.where(running, -np.inf, 0), np.zeros(count), np.zeros(count)
        for h in range(lengths.max()):
            if not len(nodes.path):
                break
            wanted = self._draws_for(nodes, best, discount**h, draws)
            nodes, wanted = take((nodes, wanted), np.argsort(-wanted, kind="stable"))
            found = self._expand(step_key, problem, h, nodes, wanted)
            _check(h, nodes, found)
            gains = discount**h * found.gains.astype(float) + (h == 0) * found.value[:, None]
            path = np.broadcast_to(nodes.path[:, None], gains.shape)
            taken = nodes.own[:, None] & (np.arange(gains.shape[1]) == found.chosen[:, None])
            own[path[taken]] += gains[taken]
            sizes[path[taken]] += np.abs(found.value[nodes.own]) + np.abs(gains[taken])
            children = _Nodes(path, found.states, nodes.standing[:, None] + gains, taken)
            live = found.running & (h + 1 < lengths[path])
            np.maximum.at(best, *take((path, children.standing), found.allowed & ~live))
            nodes = _merged(take(children, found.allowed & live))
            self._check_size(h + 1, nodes, gains.shape[1])
        self.round_off = max(self.round_off, float(np.finfo(self.dtype).eps * sizes.mean()))
        return Paths(best, own)

    def _draws_for(self, nodes: _Nodes, best: np.ndarray, weight: float, draws: int) -> np.ndarray:
        """They depend on the past alone, so each expectation stays unbiased."""
        leader = best.copy()
        np.maximum.at(leader, nodes.path, nodes.standing)
        behind, near = leader[nodes.path] - nodes.standing, _NEAR * self.surprise * weight
        far = (behind > near) & ~nodes.own
        share = np.divide(near, behind, out=np.ones(len(behind)), where=far) ** 2
        return np.ceil(draws * np.maximum(share, _LEAST_SHARE)).astype(np.int32)

    def _expand(
        self, key: jax.Array, problem: Relaxation, h: int, nodes: _Nodes, wanted: np.ndarray
    ) -> _Branches:
        assert isinstance(problem.sim.actions, Finite)
        count, draws = len(nodes.path), wanted[:: self.rows]
        cost = self.rows * len(problem.sim.actions.array) * int(np.sum(draws + 1, dtype=np.int64))
        if self.steps + cost > self.allowance or time.monotonic() > self.deadline:
            raise OutOfStepsError
        self.steps, level = self.steps + cost, jax.device_put(np.int32(h))

        def piece(number: int) -> _Branches:
            rows = np.minimum(number * self.rows + np.arange(self.rows), count - 1)
            path, states = take((nodes.path, nodes.states), rows)
            return _branch(key, problem, level, path, states, draws[number], self.dtype)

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


def _check(h: int, nodes: _Nodes, found: _Branches) -> None:
    if not found.allowed.any(axis=1).all():
        raise NoBoundError(nothing_allowed(f"in a state on level {h}").args[0].rstrip("."))
    if np.any(found.chosen[nodes.own] < 0):
        raise not_an_action(h)
    if not found.allowed[nodes.own, found.chosen[nodes.own]].all():
        raise not_allowed(h)
    if not np.isfinite(found.gains[found.allowed]).all():
        raise NoBoundError(f"some actions lead to a NaN or infinite reward or value at level {h}")


def _merged(nodes: _Nodes) -> _Nodes:
    """Equal states on one path have one future, so only the best standing matters."""
    if not len(nodes.path):
        return nodes
    leaves = [leaf.reshape(len(nodes.path), -1) for leaf in jax.tree.leaves(nodes.states)]
    order, firsts = group_equal([*itertools.chain(*(leaf.T for leaf in leaves)), nodes.path])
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
    h: jax.Array,
    path: jax.Array | np.ndarray,
    states: State,
    draws: jax.Array,
    dtype: np.dtype,
) -> _Branches:
    """A path's states and actions share their keys, so most of the draws' error cancels."""
    sim, values, policy = problem
    assert isinstance(sim.actions, Finite)
    signature, count, tried = find_signature(sim, dtype), len(path), sim.actions.array
    states = jax.tree.map(restore_like, states, signature.state)
    start = Episodes(states, jnp.zeros(count, dtype), jnp.ones(count, bool), jnp.int32(0))
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key, h)))(path)
    actions = jnp.broadcast_to(tried[:, None], (len(tried), count, *tried.shape[1:]))
    actions = jax.vmap(partial(permitted, sim, h, states))(actions)
    value = values(h, states).astype(dtype)

    def step(draw: jax.Array | int) -> Episodes:
        drawn = jax.vmap(jax.random.fold_in, (0, None))(keys, draw)
        return jax.vmap(partial(advance, drawn, sim, signature, h, start))(actions)

    def following(states: State) -> jax.Array:
        return values(jnp.minimum(h + 1, sim.horizon - 1), states).astype(dtype)

    def add_draw(draw: jax.Array, total: jax.Array) -> jax.Array:
        after = step(draw + 1)
        live = after.running & (h + 1 < sim.horizon)
        if sim.terminal is None:
            later = following(jax.tree.map(lambda it: jax.lax.collapse(it, 0, 2), after.states))
        else:  # An action that always stops needs no values.
            later = jax.lax.map(
                lambda it: jax.lax.cond(it[0].any(), following, lambda _: 0 * value, it[1]),
                (live, after.states),
            )
        later = jnp.where(live, later.reshape(total.shape), 0)
        return total + (after.returns + sim.discount * later - value)

    total = jax.lax.fori_loop(jnp.int32(0), draws, add_draw, jnp.zeros((len(tried), count), dtype))
    after, own = step(0), policy(h, states)
    inside = jax.vmap(sim.actions.contains)(own.astype(jnp.float32))
    by_action = total / jnp.maximum(draws, 1), after.running, after.states
    gains, running, states = jax.tree.map(lambda it: as_plain_array(it).swapaxes(0, 1), by_action)
    chosen = jnp.where(inside, jax.vmap(sim.actions.nearest)(own), -1)
    allowed = jax.vmap(partial(allowed_rows, sim, h))(start.states)
    return _Branches(value, chosen, gains, allowed, running, states)  # type: ignore[arg-type]
