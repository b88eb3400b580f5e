"""Problems that are driven from the host take turns, so that their heavy calls can be vmapped.

Each has a thread, only to keep its place: one runs at a time, until it asks for a batched call.
"""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import jax
import numpy as np

from jaxrl_recover._device import is_cpu, is_out_of_memory
from jaxrl_recover._jax import PyTree, compiled, for_thread
from jaxrl_recover.numerics.arrays import stack_trees, take, tree_type
from jaxrl_recover.solving.swept import Call

HostTask = Callable[[Callable[[Call], PyTree]], None]
"""Works on one problem, given the function to which it hands its calls."""


class _Cancelled(BaseException):
    """Ends a waiting task after another has failed. No `except Exception` may hide it."""


class _Coroutine:
    """A task on its own thread, which runs only while `resume` waits for it."""

    def __init__(self, task: HostTask) -> None:
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=for_thread(self._run), args=(task,), daemon=True)
        self._thread.start()

    def resume(self, answer: PyTree) -> Call | None:
        """Give the task its last call's answer. Return its next call, or None at its end."""
        self._answers.put(answer)
        if isinstance(request := self._requests.get(), BaseException):
            raise request
        return request

    def cancel(self) -> None:
        """End the task at its next call, and wait, so that it does nothing after the sweep."""
        self._answers.put(_Cancelled())
        self._thread.join()

    def _run(self, task: HostTask) -> None:
        try:
            self._wait()
            task(self._ask)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def _ask(self, call: Call) -> PyTree:
        self._requests.put(call)
        return self._wait()

    def _wait(self) -> PyTree:
        if isinstance(answer := self._answers.get(), _Cancelled):
            raise answer
        return answer


@dataclasses.dataclass
class Lockstep:
    """Runs tasks in turn, and their like calls under `vmap`.

    Attributes:
        size: Batches are filled up to this, so they share a program. It halves if memory runs out.
        has_had_calls: A task that ran by itself made a call that could have been batched.
    """

    size: int
    has_had_calls: bool = False

    def run(self, tasks: Sequence[HostTask]) -> None:
        """Run the tasks to their ends. If one raises, the others are cancelled."""
        if len(tasks) == 1:
            return tasks[0](self._answer_alone)
        coroutines = list(map(_Coroutine, tasks))
        answers: dict[_Coroutine, PyTree] = dict.fromkeys(coroutines)
        try:
            while answers:
                groups: dict[object, dict[_Coroutine, Call]] = defaultdict(dict)
                for coroutine, answer in answers.items():
                    if call := coroutine.resume(answer):
                        groups[*call[:2], tree_type(call.arguments)][coroutine] = call
                answers = {}
                for group in groups.values():
                    answers |= zip(group, self._answer(list(group.values())), strict=True)
        finally:
            for coroutine in coroutines:
                coroutine.cancel()

    def _answer_alone(self, call: Call) -> PyTree:
        self.has_had_calls = True
        return call.run()

    def _answer(self, calls: list[Call]) -> list[PyTree]:
        """Return the results of calls that have one function, settings and shapes."""
        answers: list[PyTree] = []
        while batch := calls[len(answers) : len(answers) + self.size]:
            if len(batch) <= (max(self.size // 2, 1) if is_cpu() else 1):
                answers.append(batch[0].run())  # The filling would cost more than the batch saves.
                continue
            filled = [batch[index].arguments for index in np.arange(self.size) % len(batch)]
            try:
                found = jax.device_get(_vmapped(*batch[0][:2], stack_trees(filled)))
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self.size //= 2
            else:
                answers += jax.device_put([take(found, index) for index in range(len(batch))])
        return answers


@compiled("function", "settings", level=1)
def _vmapped(function: Callable[..., PyTree], settings: tuple, arguments: PyTree) -> PyTree:
    return jax.vmap(lambda entries: function(*settings, *entries))(arguments)
