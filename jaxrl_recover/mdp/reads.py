"""The objects that a Python function can read, for what tracing it does not show."""

import gc
import itertools
import types
import weakref
from collections.abc import Collection, Iterator

import jax
import numpy as np

from jaxrl_recover._jax import is_traced
from jaxrl_recover.storage.identity import digest_arrays

_NUMBERS = int, float, np.number, np.ndarray, jax.Array
_LIBRARIES = "jax", "numpy", "scipy"
_DEPTH, _WIDTH = 8, 256  # Of the search: references followed, and entries of each object.
_LAST_READ: weakref.WeakKeyDictionary[types.FunctionType, str] = weakref.WeakKeyDictionary()


def reachable(root: object) -> Iterator[object]:
    """Yield the objects that `root` holds or names, and theirs in turn. One may come twice."""
    seen, layer = {id(root): root}, [root]
    yield root
    for _ in range(_DEPTH):
        parts = [part for node in layer for part in itertools.islice(_parts(node), _WIDTH)]
        yield from parts
        new = {id(part): part for part in parts if id(part) not in seen and not _is_end(part)}
        seen |= new
        layer = list(new.values())[: 4 * _WIDTH]


def reads_have_changed(root: object, places: Collection[tuple[object, object]]) -> bool:
    """Return whether a function within reach reads other numbers than when last asked.

    Only those count that are defined at one of `places`, each a file's name and a line.
    """
    changed = False
    for function in {node for node in reachable(root) if type(node) is types.FunctionType}:
        if (function.__code__.co_filename, function.__code__.co_firstlineno) in places:
            numbers: list = [
                node for node in reachable(function) if issubclass(type(node), _NUMBERS)
            ]
            digest = digest_arrays(number for number in numbers if not is_traced(number))
            changed |= _LAST_READ.get(function, digest) != digest
            _LAST_READ[function] = digest
    return changed


def _is_end(node: object) -> bool:
    return issubclass(type(node), (*_NUMBERS, str, type, types.ModuleType))


def _parts(node: object) -> Iterator[object]:
    if not isinstance(node, types.FunctionType):
        yield from gc.get_referents(node)
    elif str(node.__module__).partition(".")[0] not in _LIBRARIES:
        names = sorted(set(_names(node.__code__)))
        named = [node.__globals__[name] for name in names if name in node.__globals__]
        yield from (*named, *(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__)
        for module in filter(lambda value: isinstance(value, types.ModuleType), named):
            yield from (vars(module)[name] for name in names if name in vars(module))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
