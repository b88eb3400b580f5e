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

Driver = Callable[[Callable[[Call], PyTree]], None]
"""Works on one problem, given the function to which it hands its calls."""


class _Abandoned(BaseException):
    pass


class _Coroutine:
    def __init__(self, driver: Driver) -> None:
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=for_thread(self._run), args=(driver,), daemon=True).start()

    def resume(self, answer: PyTree) -> Call | None:
        """Let the driver go on to its next call, or to its end."""
        self._answers.put(answer)
        if isinstance(request := self._requests.get(), BaseException):
            raise request
        return request

    def abandon(self) -> None:
        self._answers.put(_Abandoned())

    def _run(self, driver: Driver) -> None:
        try:
            self._wait()
            driver(self._ask)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def _ask(self, call: Call) -> PyTree:
        self._requests.put(call)
        return self._wait()

    def _wait(self) -> PyTree:
        if isinstance(answer := self._answers.get(), _Abandoned):
            raise answer
        return answer


@dataclasses.dataclass
class Lockstep:
    """Batches are filled up to one `size`, so that they share a program. It halves if it must."""

    size: int

    def run(self, drivers: Sequence[Driver]) -> None:
        if len(drivers) == 1:
            return drivers[0](Call.run)
        coroutines = list(map(_Coroutine, drivers))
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
                coroutine.abandon()

    def _answer(self, calls: list[Call]) -> list[PyTree]:
        answers: list[PyTree] = []
        while some := calls[len(answers) : len(answers) + self.size]:
            if len(some) <= (max(self.size // 2, 1) if is_cpu() else 1):
                answers.append(some[0].run())  # The filling would cost more than the batch saves.
                continue
            filled = [some[it].arguments for it in np.arange(self.size) % len(some)]
            try:
                found = jax.device_get(_vmapped(*some[0][:2], stack_trees(filled)))
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self.size //= 2
            else:
                answers += jax.device_put([take(found, it) for it in range(len(some))])
        return answers


@compiled("function", "settings", level=1)
def _vmapped(function: Callable[..., PyTree], settings: tuple, arguments: PyTree) -> PyTree:
    return jax.vmap(lambda it: function(*settings, *it))(arguments)
