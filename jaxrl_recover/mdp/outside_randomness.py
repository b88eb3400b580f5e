"""Finding draws from NumPy's or Python's generators, which tracing would freeze into constants."""

import os
import pickle
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from jaxrl_recover.mdp.reads import reachable

_Result = TypeVar("_Result")

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_MAKERS = np.random, np.random.default_rng, np.random.RandomState


def outside_randomness(name: str) -> ValueError:
    """Return the error for a function whose randomness does not come from its key."""
    return ValueError(
        f"{name} gives different results for the same arguments, so its randomness does not come "
        "from its key. Draw from the key alone, by jax.random, or in an adapter from its rng. A "
        "function that has no key must draw nothing: have step put the draw in the state."
    )


class Generators:
    """The global generators, and those that a function can reach by name or attribute.

    Two traces show most draws, as different constants. These show one that came out the same twice,
    such as a rare event.
    """

    def __init__(self, function: object) -> None:
        objects = list(reachable(function))
        self._found = [node for node in objects if type(node) in _GENERATORS]
        self.may_be_made = any(node is maker for node in objects for maker in _MAKERS)
        self._before = self._states()

    def are_used_by(self, call: Callable[[], object]) -> bool:
        """Return whether the generators have moved, and move in `call` but not by themselves."""
        if self._states() == self._before:
            return False
        pause = partial(time.sleep, 0.02)  # Another thread may be drawing.
        return self._move(call) and not self._move(pause) and self._move(call)

    def _move(self, call: Callable[[], object]) -> bool:
        before = self._states()
        call()
        return self._states() != before

    def _states(self) -> object:
        return random.getstate(), pickle.dumps([np.random.get_state(legacy=False), self._found])


def without_draws(name: str, function: object, call: Callable[[], _Result]) -> _Result:
    """Return `call()`, unless `function` draws in it. It is repeated only if a generator moved."""
    generators = Generators(function)
    result = call()
    if generators.are_used_by(call):
        raise outside_randomness(name)
    return result


def takes_entropy(call: Callable[[], object]) -> bool:
    """Return whether `call` asks the system for random bytes, as an unseeded generator does."""
    if sys.getprofile() is not None:  # The user's profiler could not be put back.
        return False
    asked: list[bool] = []
    sys.setprofile(
        lambda frame, event, called: asked.append(True) if called is os.urandom else None
    )
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(asked)
