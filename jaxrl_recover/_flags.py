"""How the host learns the flags that steer an eager call, and how it runs ahead of them.

Reading a flag makes the host wait for the device, and then the device for the host. Where steps
are alike, as a plan's levels are, the host guesses that a step's flags are those of the last one.
It checks them while the device works on the next step, and repeats a step that it guessed wrongly.
So a guess changes no result.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool

_Tree = TypeVar("_Tree")
_Pattern = list[list[np.bool_]]  # For each read in a step, the values of its flags.
_BACKOFF = 4  # After a wrong guess, this many times as many steps in a row must be alike.


@dataclasses.dataclass
class _Tape:
    """The flags that one step has read, and the values that it was given for them."""

    guesses: _Pattern
    reads: list[list[Any]] = dataclasses.field(default_factory=list)
    answers: _Pattern = dataclasses.field(default_factory=list)

    def answer(self, flags: list[Bool[Array, ""]]) -> list[np.bool_]:
        """Record a read, and return the guessed values if there are any, or else the true ones."""
        place = len(self.reads)
        guessed = place < len(self.guesses) and len(self.guesses[place]) == len(flags)
        self.reads.append(flags)
        self.answers.append(self.guesses[place] if guessed else _fetch(flags))
        return self.answers[-1]


_TAPE: ContextVar[_Tape | None] = ContextVar("tape", default=None)


def _fetch(flags: list[Bool[Array, ""]]) -> list[np.bool_]:
    return list(map(np.bool_, jax.device_get(flags)))


def _is_flag(leaf: Any) -> bool:
    """Return whether the leaf is a boolean scalar on a device, and not traced."""
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and not leaf.ndim and leaf.dtype == bool


def read_flags(tree: _Tree) -> _Tree:
    """Return the tree with its boolean scalars on the host, unless they are traced."""
    leaves, structure = jax.tree.flatten(tree)
    if not (flags := list(filter(_is_flag, leaves))):
        return tree
    answers = iter(tape.answer(flags) if (tape := _TAPE.get()) else _fetch(flags))
    leaves = [next(answers) if _is_flag(leaf) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


class _PendingStep(NamedTuple):
    """A step that has been dispatched, and whose guesses have not been checked."""

    number: int
    before: Any
    after: Any
    tape: _Tape

    def guessed_right(self) -> bool:
        """Wait for the step, and return whether its guesses were right."""
        if not self.tape.reads:
            jax.block_until_ready(self.after)
        actual = jax.device_get(self.tape.reads)
        return all(map(np.array_equal, actual, self.tape.answers))


def run_ahead(
    step: Callable[[int, _Tree], _Tree], state: _Tree, numbers: range
) -> Iterator[tuple[int, _Tree]]:
    """Yield each number with the state after its step, once the next step has been dispatched.

    A step may be run twice, or on a state that is then dropped, so it must have no effects.
    """
    number, pattern, streak, min_streak = numbers.start, _Pattern(), 0, 1
    unchecked: _PendingStep | None = None
    while unchecked or number < numbers.stop:
        latest = None
        if number < numbers.stop:
            token = _TAPE.set(tape := _Tape(pattern if streak >= min_streak else []))
            try:
                latest = _PendingStep(number, state, step(number, state), tape)
            finally:
                _TAPE.reset(token)
            streak = streak + 1 if tape.answers == pattern else 1
            number, state, pattern = number + 1, latest.after, tape.answers
        if unchecked and not unchecked.guessed_right():
            number, state, latest = unchecked.number, unchecked.before, None
            streak, min_streak = 0, _BACKOFF * min_streak
        elif unchecked:
            yield unchecked.number, unchecked.after
        unchecked = latest
