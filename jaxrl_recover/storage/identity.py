"""Telling computations apart by their operations.

A function's identity would not do: it may read a variable that has changed since it was compiled,
and it means nothing to another process.
"""

import hashlib
import math
import re
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from jaxrl_recover.numerics.arrays import as_plain_array

_ADDRESS = re.compile(r"0x[0-9a-f]+")
# Their other parameters are rules for derivatives, which are made anew by each trace.
_WITH_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_BLOCK_ENTRIES = 2**22


class Identity(NamedTuple):
    digest: str  # The same in every process.
    opaque: tuple[Any, ...]  # What no digest can cover, such as host callbacks.
    largest: int  # The bytes of the largest intermediate value.


# The body of an inner `jit` is the same object in every trace, and it is most of the work.
_KNOWN: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()


def identify(jaxpr: Any) -> Identity:
    """It covers the shapes of the jaxpr's own constants, and not their values."""
    if jaxpr in _KNOWN:
        return _KNOWN[jaxpr]
    numbers: dict[Any, int] = {}
    opaque: list[Any] = []
    sizes = [0]

    def variables(items: Iterable[Any]) -> list[str]:
        return [variable(item) for item in items]

    def variable(item: Any) -> str:
        if isinstance(item, jax.extend.core.Literal):
            return f"{item.aval}={digest_arrays([item.val])}"
        if item in numbers:
            return str(numbers[item])
        numbers[item] = len(numbers)
        if hasattr(item.aval, "dtype"):
            sizes.append(item.aval.size * item.aval.dtype.itemsize)
        return repr(item.aval)

    def parameter(value: Any) -> str:
        if _is_jaxpr(value):
            inner = identify(getattr(value, "jaxpr", value))
            opaque.extend(inner.opaque)
            sizes.append(inner.largest)
            return inner.digest + digest_arrays(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return str([parameter(item) for item in value])
        text, addresses = _ADDRESS.subn("", repr(value))
        if addresses or callable(value):
            opaque.append(value)
        return text

    lines: list[Any] = [variables(jaxpr.constvars), variables(jaxpr.invars)]
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        settings = {
            label: parameter(value)
            for label, value in sorted(equation.params.items())
            if name not in _WITH_DERIVATIVES or _is_jaxpr(value)
        }
        lines.append((name, settings, variables(equation.invars), variables(equation.outvars)))
    lines.append(variables(jaxpr.outvars))
    digest = hashlib.sha256(str(lines).encode()).hexdigest()
    return _KNOWN.setdefault(jaxpr, Identity(digest, tuple(opaque), max(sizes)))


def digest_arrays(arrays: Iterable[Any]) -> str:
    """A block at a time, since an array may be mapped from a file that memory cannot hold."""
    digest = hashlib.sha256()
    for array in arrays:
        plain = as_plain_array(array) if isinstance(array, jax.Array) else np.asarray(array)
        digest.update(f"{plain.dtype}{plain.shape}".encode())
        rows = plain if plain.ndim else np.atleast_1d(plain)
        step = max(1, _BLOCK_ENTRIES // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), step):
            digest.update(np.asarray(rows[start : start + step]).tobytes())
    return digest.hexdigest()


def _is_jaxpr(value: Any) -> bool:
    return hasattr(getattr(value, "jaxpr", value), "eqns")
