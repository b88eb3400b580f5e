"""The progress of a sweep whose function calls `solve`, and so runs on the host.

Such a function has no traced operations to be known by, and its policies hold code. So the file
keeps the result of each `solve`. On resuming, the function runs again, and each `solve` returns its
saved result once its key, settings and simulator are seen to be the same.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jaxrl_recover._jax import PyTree
from jaxrl_recover.numerics.arrays import as_plain_array
from jaxrl_recover.solving.stacked import is_policy, stack_outputs, with_fixed_shapes
from jaxrl_recover.solving.swept import Call, SolveChanged, SolveReached, SweptProblem, working_on
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.files import Fields
from jaxrl_recover.storage.identity import software
from jaxrl_recover.sweeping.device_results import Stage
from jaxrl_recover.sweeping.old_solves import old_outputs
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import is_solved


def first_solve(
    function: Callable[..., PyTree], problems: Problems, index: int
) -> SolveReached | None:
    """Run one problem as far as its first `solve`, if it has one."""
    try:
        with working_on(SweptProblem(trial=True)):
            function(*problems.arguments_of(index))
    except SolveReached as reached:
        return reached
    return None


class HostResults:
    """Holds each problem's stage, solves and output. With `shared`, other processes need them."""

    def __init__(
        self, function: Callable[..., PyTree], problems: Problems, store: Checkpoint, shared: bool
    ) -> None:
        self._function, self._problems, self._store = function, problems, store
        self.stages = store.position(np.full(problems.count, Stage.NEW, np.int32))
        self._solves: dict[str, list[Fields]] = store.extra("solves", {})
        self._keeps_solves, self._lock = shared or store.path is not None, threading.Lock()
        self._outputs: dict[int, PyTree] = {}
        self._leaves = dict(store.work)
        # Which function it is shows below, when the finished problems run again.
        store.claim(problems.identity(["solve"], software()), lambda: True)
        finished = np.flatnonzero(self.stages >= Stage.SOLVED).tolist()
        if old := [index for index in finished if str(index) not in self._solves]:
            self._outputs = old_outputs(
                store,
                old,
                lambda index: self._call(index, SweptProblem()),
                lambda index: first_solve(function, problems, index),
            )
        elif not finished:
            self._leaves = {}
        self._recall()
        self.write()  # A path that cannot be written fails before the work.

    def solve(self, index: int, batch: Callable[[Call], PyTree]) -> None:
        """Run the function on one problem, whose heavy calls go to `batch`, and keep its output."""
        problem = SweptProblem([] if self._keeps_solves else None, batch=batch)
        output = self._call(index, problem)
        with self._lock:
            self._keep(index, output)
            self._solves[str(index)] = problem.solves or []
            # Last, so that an interruption leaves no half-written result marked as done.
            self.stages[index] = Stage.SOLVED if is_solved(output) else Stage.FAILED
            self.write(if_due=True)

    def write(self, if_due: bool = False) -> None:
        """Write the checkpoint, or with `if_due` only now and then."""
        self._store.write_leaves(self.stages, self._leaves, if_due=if_due, solves=self._solves)

    def stacked(self) -> PyTree:
        """Return the function's outputs, with one entry a problem in each leaf."""
        return stack_outputs([self._outputs[index] for index in range(self._problems.count)])

    def export(self) -> Fields:
        """Return what another process needs, to `merge` this one's work."""
        if len(self._outputs) > len(self._solves):
            self._store.refuse("holds results of an earlier solve, which one process must finish")
        return {"stages": self.stages, "solves": self._solves}

    def merge(self, exported: Fields) -> None:
        """Take in the problems that another process has finished."""
        self._solves = exported["solves"] | self._solves
        self.stages = np.where(self.stages == Stage.NEW, exported["stages"], self.stages)
        self._recall()

    def _recall(self) -> None:
        """Run the function again on each problem that has saved solves and no output yet."""
        for index in sorted(set(map(int, self._solves)) - set(self._outputs)):
            try:
                output = self._call(index, SweptProblem(self._solves[str(index)], finished=True))
            except SolveChanged as change:
                self._store.refuse(f"was made with another function, whose solve had {change}")
            self._keep(index, output)
            self.stages[index] = Stage.SOLVED if is_solved(output) else Stage.FAILED

    def _call(self, index: int, problem: SweptProblem) -> PyTree:
        try:
            with working_on(problem):
                return with_fixed_shapes(self._function(*self._problems.arguments_of(index)))
        except Exception as error:
            error.add_note(f"Raised by problem {index} of the sweep.")
            raise

    def _keep(self, index: int, output: PyTree) -> None:
        """Check and keep an output. Its arrays are saved by path, for whoever opens the file."""
        is_solved(output)
        arrays = _arrays(output)
        for first, other in list(self._outputs.items())[:1]:
            if (ours := _types(arrays)) != (theirs := _types(_arrays(other))):
                raise ValueError(
                    "function must return the same shapes and types for every problem; got "
                    f"{theirs} for problem {first}, and {ours} for {index}"
                )
        for name, array in arrays.items():
            stack, shape = self._leaves.get(name), (self._problems.count, *array.shape)
            if stack is None or (stack.shape, stack.dtype) != (shape, array.dtype):
                stack = self._leaves[name] = np.zeros(shape, array.dtype)
            stack[index] = array
        self._outputs[index] = output


def _arrays(output: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(output, is_policy)
    return {keystr(path): as_plain_array(leaf) for path, leaf in leaves if not is_policy(leaf)}


def _types(arrays: dict[str, Any]) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}
