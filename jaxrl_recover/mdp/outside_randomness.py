"""Finding draws from NumPy's or Python's generators, which tracing would freeze into constants."""

import gc
import itertools
import pickle
import random
import time
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import jax
import numpy as np

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_PASSED_OVER = type, types.ModuleType, np.ndarray, jax.Array, random.SystemRandom
_LIBRARIES = "jax", "numpy", "scipy"
_DEPTH, _WIDTH = 8, 256  # Of the search for generators: references, and entries of each object.


def outside_randomness(name: str) -> ValueError:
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
        self._found = [it for it in _reachable(function) if isinstance(it, _GENERATORS)]
        self._before = self._states()

    def are_used_by(self, call: Callable[[], object]) -> bool:
        """Whether they have moved so far, and move again in `call`, but not by themselves."""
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


def _reachable(root: object) -> Iterable[object]:
    seen, layer = {id(root): root}, [root]
    for _ in range(_DEPTH):
        parts = (it for node in layer for it in itertools.islice(_parts(node), _WIDTH))
        new = {id(it): it for it in parts if id(it) not in seen and not _is_passed_over(it)}
        seen |= new
        layer = list(new.values())[: 4 * _WIDTH]
    return seen.values()


def _is_passed_over(node: object) -> bool:
    return issubclass(type(node), _PASSED_OVER) or not (
        gc.is_tracked(node) or issubclass(type(node), _GENERATORS)
    )


def _parts(node: object) -> Iterator[object]:
    if not isinstance(node, types.FunctionType):
        yield from gc.get_referents(node)
    elif str(node.__module__).partition(".")[0] not in _LIBRARIES:
        names = set(_names(node.__code__))
        named = [node.__globals__[it] for it in names & node.__globals__.keys()]
        yield from (*named, *(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__)
        for module in filter(lambda it: isinstance(it, types.ModuleType), named):
            yield from (vars(module)[it] for it in names & vars(module).keys())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
