"""What `solve` may ask of a `sweep` that called it: a saved result, or a batched call."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from jaxrl_recover._jax import PyTree, is_eager
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.storage.files import Fields, from_bytes, to_bytes
from jaxrl_recover.storage.identity import Identity


class Call(NamedTuple):
    """A call of a pure function. Calls with equal `settings` can be vmapped over `arguments`."""

    function: Callable[..., PyTree]
    settings: tuple[Any, ...]
    arguments: tuple[PyTree, ...]

    def run(self) -> PyTree:
        """Make the call by itself."""
        return self.function(*self.settings, *self.arguments)


class SolveReached(BaseException):
    """A trial call of a sweep's function has come to `solve`. No `except Exception` may hide it."""

    def __init__(self, sim: Simulator, dtype: Any) -> None:
        self.sim, self.dtype = sim, dtype


class SolveChanged(BaseException):
    """A finished problem now asks for another solve. Its argument says what differs."""


@dataclasses.dataclass
class SweptProblem:
    """One problem of a sweep, while its function runs.

    Attributes:
        solves: The `identity` and the `result` of each `solve` that has ended. None keeps none.
        finished: An earlier run finished the problem, so each of its solves must be among those.
        batch: Runs a call together with those of other problems.
        trial: The run only asks if the function calls `solve`, which then raises `SolveReached`.
    """

    solves: list[Fields] | None = None
    finished: bool = False
    batch: Callable[[Call], PyTree] = Call.run
    trial: bool = False

    def recall(self, identity: Identity, sim: Simulator) -> Fields | None:
        """Return the saved result of the solve with this identity, if there is one."""
        difference = None
        for solve in self.solves or ():
            if not (difference := identity.difference(Identity(**solve["identity"]), None)):
                return from_bytes(solve["result"], sim)
        if self.finished:
            raise SolveChanged(difference or "no solve")
        return None

    def remember(self, identity: Identity, result: Fields) -> None:
        """Save the result of a solve under its identity."""
        assert self.solves is not None
        self.solves.append({"identity": identity._asdict(), "result": to_bytes(result)})


_PROBLEM: ContextVar[SweptProblem | None] = ContextVar("problem", default=None)


def swept_problem() -> SweptProblem | None:
    """Return the problem of a sweep that this thread is working on, if any."""
    return _PROBLEM.get()


@contextlib.contextmanager
def working_on(problem: SweptProblem | None) -> Iterator[None]:
    """Make this the problem that `swept_problem` returns, within the block."""
    token = _PROBLEM.set(problem)
    try:
        yield
    finally:
        _PROBLEM.reset(token)


def batched(call: Call) -> PyTree:
    """Run a call. Under `sweep`, like calls of several problems may run as one program."""
    problem = swept_problem()
    return problem.batch(call) if problem and is_eager() else call.run()
