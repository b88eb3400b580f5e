"""Exact answers for a problem whose transition law is written out as a table."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import chosen_rows
from jaxrl_recover.mdp.evaluate import not_allowed
from jaxrl_recover.mdp.simulator import Policy, Simulator, State, as_policy
from jaxrl_recover.numerics.arrays import take

_LARGEST_TABLE = 50_000_000  # Numbers, which is 400 MB.
_TOLERANCE = 1e-11  # Of a Bellman residual, relative to the largest reward.


class ExactModel(NamedTuple):
    """A problem with S states and A actions, the same at every level.

    Attributes:
        states: The simulator's states, as a NumPy batch of S.
        start: The law of the first state.
        rewards: The expected reward. It is -inf where an action is not allowed.
        law: (S A, S), the law of the next state, whose row is `state * A + action`. With a
            horizon, what a row lacks of 1 is the chance that the episode ends.
    """

    states: State
    start: Float[np.ndarray, " S"]
    rewards: Float[np.ndarray, "S A"]
    law: sparse.csr_array


@dataclasses.dataclass(frozen=True, eq=False)
class TableProblem:
    """A simulator, with answers from its own transition law and none of the library's solvers.

    With `average=True`, a return is the long-run reward a step.
    """

    simulator: Simulator
    tabulate: Callable[[], ExactModel]

    @functools.cached_property
    def table(self) -> ExactModel:
        """Return the transition law. Past 50 million numbers, this raises `ValueError`."""
        return self.tabulate()

    @functools.cached_property
    def optimal_return(self) -> float:
        """Return the best expected return, found by dynamic programming when it is first read."""
        sim, table = self.simulator, self.table
        if sim.horizon is None:
            return _endless_optimum(table, sim.discount)
        values = np.zeros(len(table.start))
        for _ in range(sim.horizon):
            values = _backup(table, sim.discount, values)
        return float(table.start @ values)

    def value(self, policy: Policy) -> float:
        """Return the expected return of `policy(h, state)`, with no sampling."""
        sim, table, policy = self.simulator, self.table, as_policy(policy)
        assert isinstance(sim.actions, Finite)
        actions = np.asarray(sim.actions.array)

        def follow(h: int, rows: np.ndarray) -> tuple[np.ndarray, sparse.csr_array]:
            chosen = chosen_rows(policy, h, take(table.states, rows), actions)
            return table.rewards[rows, chosen], table.law[rows * len(actions) + chosen]

        if sim.horizon is None:
            rewards, law = follow(0, np.arange(len(table.start)))
            return _endless_value(table.start, rewards, law, sim.discount)
        chances, total = table.start, 0.0
        for h in range(sim.horizon):
            if not len(rows := np.flatnonzero(chances)):
                break
            rewards, law = follow(h, rows)
            if np.isneginf(rewards).any():
                raise not_allowed(h)
            total += sim.discount**h * chances[rows] @ rewards
            chances = chances[rows] @ law
        return float(total)


def grid(*sizes: int) -> Int[np.ndarray, "count entries"]:
    """Return all vectors of whole numbers below `sizes`, in the order of `np.ravel_multi_index`."""
    return np.indices(sizes, np.int32).reshape(len(sizes), -1).T


def point_mass_law(row: int | np.integer, count: int) -> Float[np.ndarray, " count"]:
    """Return the law that is sure of one state."""
    return (np.arange(count) == row).astype(float)


def sparse_law(
    following: Int[np.ndarray, "S A K"], chances: Float[np.ndarray, "#K"]
) -> sparse.csr_array:
    """Return an `ExactModel.law`, given the next state's number on each of K outcomes."""
    count, _, outcomes = following.shape
    weights = np.broadcast_to(chances, following.shape).flatten()
    firsts = np.arange(0, following.size + 1, outcomes)
    law = sparse.csr_array((weights, following.flatten(), firsts), (len(firsts) - 1, count))
    law.sum_duplicates()
    law.eliminate_zeros()
    return law


def check_table(size: int, remedy: str) -> None:
    """Refuse a table of more numbers than the limit, with the remedy."""
    if size > _LARGEST_TABLE:
        raise ValueError(
            f"the exact answer needs a table of {size:,} numbers, and the limit is "
            f"{_LARGEST_TABLE:,}. Take {remedy}, or measure a policy with rr.evaluate."
        )


def _backup(
    table: ExactModel, discount: float, values: Float[np.ndarray, " S"]
) -> Float[np.ndarray, " S"]:
    """Return the values after one Bellman backup."""
    q = table.rewards + discount * (table.law @ values).reshape(table.rewards.shape)
    return functools.reduce(np.maximum, q.T)  # NumPy is slow to reduce a short last axis.


def _endless_optimum(table: ExactModel, discount: float) -> float:
    """Return the optimum by relative value iteration, run until the residuals all agree.

    With no discount, the best long-run reward must be the same from every state.
    """
    values = np.zeros(len(table.start))
    tolerance = _TOLERANCE * np.abs(table.rewards[np.isfinite(table.rewards)]).max()
    while True:
        residuals = _backup(table, discount, values) - values
        if np.ptp(residuals) <= tolerance:
            break
        values += 0.9 * (residuals - residuals[0])  # Whole steps never settle on a periodic chain.
    gain = table.start @ residuals
    return float(gain if discount == 1 else table.start @ values + gain / (1 - discount))


def _endless_value(
    start: Float[np.ndarray, " S"],
    rewards: Float[np.ndarray, " S"],
    law: sparse.csr_array,
    discount: float,
) -> float:
    """Return the discounted value of a Markov chain, or with no discount its long-run reward."""
    steps = csgraph.dijkstra(law, indices=np.flatnonzero(start), unweighted=True, min_only=True)
    reached = np.flatnonzero(np.isfinite(steps))
    start, rewards, law = start[reached], rewards[reached], law[reached][:, reached]
    if np.isneginf(rewards).any():
        raise not_allowed(0)
    return float(
        start @ (_gains(rewards, law) if discount == 1 else _solve_linear(discount * law, rewards))
    )


def _gains(rewards: Float[np.ndarray, " S"], law: sparse.csr_array) -> Float[np.ndarray, " S"]:
    """Return the long-run reward a step from each state. The chain may have many closed classes."""
    count, labels = csgraph.connected_components(law, connection="strong")
    sources, targets = (labels[ends] for ends in law.nonzero())
    closed = np.setdiff1d(np.arange(count), sources[sources != targets])
    gains = np.zeros(len(rewards))
    for label in closed:
        members = np.flatnonzero(labels == label)
        # In Poisson's equation, the gain takes the place of the first state's relative value.
        first = sparse_law(np.zeros((len(members), 1, 1), int), np.ones(1))
        gains[members] = _solve_linear(law[members][:, members] - first, rewards[members])[0]
    passing = np.flatnonzero(~np.isin(labels, closed))
    if len(closed) == 1:
        gains[passing] = gains[labels == closed[0]][0]
    elif len(passing):
        gains[passing] = _solve_linear(law[passing][:, passing], law[passing] @ gains)
    return gains


def _solve_linear(
    law: sparse.csr_array, rewards: Float[np.ndarray, " S"]
) -> Float[np.ndarray, " S"]:
    """Solve x = rewards + law x. Factors take far longer than iteration, so they come second."""
    system = sparse.eye_array(len(rewards), format="csr") - law
    tolerance = _TOLERANCE * np.abs(rewards).max()
    found = np.zeros(len(rewards))
    for _ in range(4):  # A restart mends a breakdown, or the drift of its own residual.
        with np.errstate(all="ignore"):
            found = linalg.bicgstab(system, rewards, found, rtol=0, atol=tolerance, maxiter=1000)[0]
            if np.abs(system @ found - rewards).max() <= 10 * tolerance:
                return found
    return linalg.spsolve(system.tocsc(), rewards)
