"""Checks the package's jaxtyping annotations on every call that the tests make.

jaxtyping's import hook checks arguments first, which would hide the package's own messages for bad
input. Here a call is checked once it has returned, and only its arrays are: public functions also
take lists and data frames.
"""

import contextlib
import functools
import inspect
import re
import sys
import types
import typing

import jax
import numpy as np
from jaxtyping import AbstractArray, jaxtyped

_SHAPED = re.compile(r"\b(Float|Int|Integer|UInt32|Bool|Key|Real|Num|Shaped)\[")
_REPLACED = []


def install(package):
    """Wrap each function and method of the imported modules that has a shape in its signature."""
    modules = [it for name, it in sys.modules.items() if name.partition(".")[0] == package]
    members = (it for module in modules for it in vars(module).values())
    classes = {it for it in members if inspect.isclass(it) and it.__module__.startswith(package)}
    for owner in [*modules, *classes]:
        for name, it in list(vars(owner).items()):
            ours = inspect.isfunction(it) and (it.__module__ or "").startswith(package)
            if ours and name not in ("__init__", "__new__") and checked(it) is not it:
                _REPLACED.append((owner, name, it))
                setattr(owner, name, checked(it))


@contextlib.contextmanager
def unchecked():
    """Remove the wrappers, whose frames would be blamed for the package's warnings."""
    for owner, name, function in _REPLACED:
        setattr(owner, name, function)
    yield
    for owner, name, function in _REPLACED:
        setattr(owner, name, checked(function))


@functools.cache
def checked(function):
    scope = inspect.unwrap(function).__globals__
    hints = {
        name: eval(hint, scope) if isinstance(hint, str) else hint
        for name, hint in function.__annotations__.items()
        if (_SHAPED.search(hint) if isinstance(hint, str) else _has_shape(hint))
    }
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with jaxtyped("context"):
            for name, hint in hints.items():
                assert _matches(values.get(name), hint), (
                    f"{function.__qualname__}: {name} is not {hint}, among "
                    f"{ {it: _describe(values.get(it)) for it in hints} }"
                )
        return result

    return call


def _has_shape(hint):
    is_array = inspect.isclass(hint) and issubclass(hint, AbstractArray)
    return is_array or any(map(_has_shape, typing.get_args(hint)))


def _matches(value, hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        fixed = isinstance(value, tuple) and ... not in parts
        return not fixed or (len(value) == len(parts) and all(map(_matches, value, parts)))
    if not isinstance(value, jax.Array | np.ndarray) or not _has_shape(hint):
        return True
    if origin in (typing.Union, types.UnionType):
        return any(
            _matches(value, it) for it in parts if _has_shape(it) and not typing.get_args(it)
        )
    # The host passes NumPy's arrays to compiled stages, so the kind of array is not checked.
    return origin is not None or isinstance(value, hint.dtype[typing.Any, hint.dim_str])


def _describe(value):
    return jax.tree.map(
        lambda it: (getattr(it, "dtype", type(it)), getattr(it, "shape", ())), value
    )
