"""Backward induction and policy iteration on a table, in float64.

A table's size depends on the data, so these run in NumPy and SciPy and compile nothing.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int, Integer
from scipy import sparse
from scipy.sparse import linalg

from jaxrl_recover._jax import one_blas_thread

_Result = TypeVar("_Result")

_BLOCK = 2**18  # Entries. Blocks of one size share their weights, which then stay in the cache.
_WORTH_MERGING = 64  # Scenarios, from which many lead to the same state.
_DIRECT, _LARGEST_LU, _NARROW = 2000, 100_000, 100  # States, and the width of a band of them.
_KRYLOV_STEPS, _RESTARTS, _ACCURACY = 500, 4, 1e-9
_ROUND_OFF = 64 * np.finfo(float).eps
_FIRST_SWEEPS, _MOST_ITERATIONS = 32, 200


@dataclasses.dataclass(frozen=True)
class TableModel:
    """A Markov decision process of S states, A actions and K scenarios.

    Attributes:
        successors: The number of the next state.
        weights: The chance of each scenario.
        rewards: The expected reward, or -inf for an action that is not allowed.
        discount: Below 1 if there are no `levels`.
        levels: For a finite horizon, the states that are solved on each level. An endless
            problem has none.
    """

    successors: Int[np.ndarray, "S A K"]
    weights: Float[np.ndarray, " K"]
    rewards: Float[np.ndarray, "S A"]
    discount: float
    levels: tuple[range, ...] = ()

    def transitions(self, successors: Int[np.ndarray, "n K"]) -> sparse.csr_array:
        """Return the matrix (n, S) of the chances, for n rows of successors."""
        if len(self._used) < len(self.weights):
            successors = successors.take(self._used, axis=1)
        count, size = len(successors), len(self.rewards)
        data, ends = self._pattern(count)
        matrix = sparse.csr_array((data, successors.ravel(), ends), shape=(count, size))
        merge = successors.shape[1] > _WORTH_MERGING
        return matrix @ sparse.eye_array(size, format="csr") if merge else matrix

    @functools.cached_property
    def _used(self) -> np.ndarray:
        """The scenarios that have weight, or all of them if they are too few to repay a copy."""
        return np.flatnonzero((self.weights > 0) | (len(self.weights) <= _WORTH_MERGING))

    @functools.cached_property
    def _pattern(self) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
        used = self.weights[self._used]
        return functools.lru_cache(2)(
            lambda count: (np.tile(used, count), len(used) * np.arange(count + 1, dtype=np.int32))
        )

    def backup(self, states: range) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from all next values, (S,), to Q at these states, (n, A)."""
        actions, count = self.successors.shape[1:]
        size = max(_BLOCK // (actions * count), 1)
        blocks = [slice(it, min(it + size, states.stop)) for it in states[::size]]
        rows = (self.successors[it].reshape(-1, count) for it in blocks)
        matrices = _in_threads(self.transitions, rows, len(states) * actions * count)
        entries = sum(it.nnz for it in matrices)

        def q_of(values: np.ndarray) -> np.ndarray:
            q, later = np.empty((actions, len(states))), self.discount * values

            def fill(number: int) -> None:
                block, first = blocks[number], states.start
                found = self.rewards[block] + (matrices[number] @ later).reshape(-1, actions)
                q[:, block.start - first : block.stop - first] = found.T

            _in_threads(fill, range(len(blocks)), entries)
            return q.T  # NumPy reduces over actions many times faster if they are the slow axis.

        return q_of

    def under(
        self, states: range, actions: Integer[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, " n"], sparse.csr_array]:
        """Return the rewards and the transition matrix of one action for each state."""
        _, choices, count = self.successors.shape
        rows = np.arange(states.start, states.stop) * choices + actions
        successors = self.successors.reshape(-1, count).take(rows, axis=0)
        return self.rewards.take(rows).astype(float), self.transitions(successors)


def _in_threads(function: Callable[[Any], Any], pieces: Iterable[Any], entries: int) -> list[Any]:
    """Map on as many threads as so many entries repay. SciPy's products release the GIL."""
    if (threads := min(os.cpu_count() or 1, entries // (4 * _BLOCK) + 1)) == 1:
        return list(map(function, pieces))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, pieces))


class OptimalValues(NamedTuple):
    """The values from the first level, and the best action's number on each level."""

    values: Float[np.ndarray, " S"]
    actions: list[np.ndarray]
    shortfall: float = 0.0  # The optimal values are at most this much higher.


Visit = Callable[[int, range, np.ndarray], None]
"""Takes a level, its states and their optimal Q."""


def optimise(
    model: TableModel, visit: Visit = lambda *_: None, start: OptimalValues | None = None
) -> Generator[None, None, OptimalValues]:
    """Solve the model, and yield after each piece of work. `start` may speed an endless one."""
    if model.levels:
        return (yield from _induct_backward(model, visit))
    return (yield from _iterate_policies(model, visit, start))


def finish(work: Generator[None, None, _Result]) -> _Result:
    """Do all the pieces of some work, and return its result."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


def evaluate(model: TableModel, solution: OptimalValues) -> Float[np.ndarray, " S"]:
    """Return the values of a solution's actions, which may come from another model."""
    if not model.levels:
        return _solve_linear(model, solution.actions[0], solution.values)
    values = np.zeros(len(model.rewards))
    for states, actions in zip(model.levels[::-1], solution.actions[::-1], strict=True):
        rewards, transitions = model.under(states, actions)
        values[states.start : states.stop] = rewards + model.discount * (transitions @ values)
    return values


def _greedy(
    q: Float[np.ndarray, "n A"],
) -> tuple[Float[np.ndarray, " n"], Integer[np.ndarray, " n"]]:
    """Return the highest Q, and the first action that has it."""
    best, actions = q.max(axis=1), np.zeros(len(q), np.min_scalar_type(q.shape[1]))
    for action in reversed(range(q.shape[1])):
        np.putmask(actions, q[:, action] == best, action)
    return best, actions


def _induct_backward(model: TableModel, visit: Visit) -> Generator[None, None, OptimalValues]:
    values, chosen, backup = np.zeros(len(model.rewards)), [], functools.lru_cache(1)(model.backup)
    for h, states in reversed(list(enumerate(model.levels))):
        q = backup(states)(values)
        values[states.start : states.stop], actions = _greedy(q)
        chosen.append(actions)
        visit(h, states, q)
        yield
    return OptimalValues(values, chosen[::-1])


def _iterate_policies(
    model: TableModel, visit: Visit, start: OptimalValues | None
) -> Generator[None, None, OptimalValues]:
    """Run policy iteration. Sweeps of value iteration between its steps carry news further."""
    states = range(len(model.rewards))
    q_of, values = model.backup(states), np.zeros(len(states)) if start is None else start.values
    # Beside the values' own round-off, a gain this small adds a ten-millionth to a return.
    tolerance = 1e-7 * (1 - model.discount) + _ROUND_OFF

    def sweep(values: np.ndarray, count: int) -> Iterator[None]:
        for _ in range(count):
            values[:] = q_of(values).max(axis=1)
            yield

    values, earlier = values.copy(), np.full(len(values), -np.inf)
    for iteration in range(_MOST_ITERATIONS):
        yield from sweep(values, _FIRST_SWEEPS * (iteration + (start is None)))
        actions = _greedy(q_of(values))[1]
        values = _solve_linear(model, actions, values)
        q = q_of(values)
        own = q[np.arange(len(q)), actions]
        noise = tolerance * np.abs(values) + 4 * _beyond_round_off(own - values, values).max()
        if np.all(q.max(axis=1) - own <= noise) or np.all(values - earlier <= noise):
            break
        earlier = values.copy()
        yield
    visit(0, states, q)
    best, actions = _greedy(q)
    residual = _beyond_round_off(np.maximum(best - values, 0), values).max()
    return OptimalValues(values, [actions], residual / (1 - model.discount))


def _beyond_round_off(errors: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(errors) > _ROUND_OFF * np.abs(values), np.abs(errors), 0)


def _solve_linear(
    model: TableModel, actions: Integer[np.ndarray, " S"], guess: Float[np.ndarray, " S"]
) -> Float[np.ndarray, " S"]:
    """Return a stationary policy's values.

    Chains that mix quickly suit BiCGSTAB. Those that do not have few dimensions or little
    noise, and so little fill in a sparse LU.
    """
    size, discount = len(actions), model.discount
    rewards, transitions = model.under(range(size), actions)
    reach = np.maximum.reduceat(transitions.indices, transitions.indptr[:-1]) - np.arange(size)
    if size > _DIRECT and reach.max() > _NARROW and transitions.nnz > size:
        values, converged = _solve_iteratively(transitions, rewards, discount, guess)
        if converged or size > _LARGEST_LU:
            return values
    system = sparse.eye_array(size, format="csc") - discount * transitions.tocsc()
    return linalg.spsolve(system, rewards)


def _solve_iteratively(
    transitions: sparse.csr_array, rewards: np.ndarray, discount: float, guess: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the best values that BiCGSTAB reached, and whether they are accurate."""

    # The constant part of the values grows as 1 / (1 - discount), so it is solved for apart.
    def times(x: np.ndarray) -> np.ndarray:
        return x - discount * (transitions @ x - x[0])

    def residual_of(x: np.ndarray) -> np.ndarray:
        errors = rewards - times(x)
        return np.sign(errors) * _beyond_round_off(errors, x)

    def is_accurate(x: np.ndarray) -> bool:
        # By the median, since a few ruinous states must not cost the others their digits.
        return bool(
            np.abs(residual_of(x)).max() <= _ACCURACY * (np.median(np.abs(x)) or np.abs(x).max())
        )

    x, operator = (
        guess - discount * guess[0],
        linalg.LinearOperator(transitions.shape, times, dtype=float),
    )
    with np.errstate(all="ignore"), one_blas_thread():
        for _ in range(_RESTARTS):
            if is_accurate(x):
                break
            residual = residual_of(x)
            size = np.linalg.norm(residual)
            trial = (
                x
                + size
                * linalg.bicgstab(operator, residual / size, rtol=1e-7, maxiter=_KRYLOV_STEPS)[0]
            )
            if not np.linalg.norm(residual_of(trial)) < size:
                break
            x = trial
    return x + discount * x[0] / (1 - discount), is_accurate(x)
