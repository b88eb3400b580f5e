"""What makes two runs the same: equal settings, and code that gives the same answers.

Code cannot be saved, and a function's `id` would not do even within one process: it may read a
variable that has changed. So it is known by its traced operations and constants. Where other
software has traced those, or they call the host, a simulator is known by its answers to fixed
probes, and a sweep's function by its finished results.
"""

import hashlib
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jax.typing import ArrayLike

from jaxrl_recover.numerics.arrays import as_plain_array

# Settings whose values are digests or would tell the reader little.
_DIFFERENCES = {
    "count": "another number of problems",
    "keys": "other keys",
    "arguments": "other arguments",
}
# The package's source is hashed on import, since it may be upgraded while a process runs.
_SOURCE = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
).hexdigest()

_ADDRESS = re.compile(r"0x[0-9a-f]+")
# Beside a jaxpr, these primitives hold rules for derivatives, which each trace makes anew.
_WITH_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_BLOCK_ENTRIES = 2**22
# Under `vmap` these keys draw a whole batch from the first of them.
_COUPLED_KEYS = ("key<rbg>", "key<urbg>")


class Identity(NamedTuple):
    """What identifies a run of `plan`, `solve` or `sweep`. The fields are saved under these names.

    Attributes:
        answers: What the simulator answers to fixed probes.
        budget: The run's budget, which may grow when it resumes. None is no limit.
        operations: The digests of the simulator's functions, or of a sweep's function.
        software: The versions of what traced those operations.
    """

    settings: dict[str, object]
    answers: Sequence[ArrayLike] = ()
    budget: int | None = None
    operations: list[str] | None = None
    software: str | None = None

    def difference(self, saved: "Identity", same_results: Callable[[], bool] | None) -> str | None:
        """Say how the saved run differs from this one, or return None if this one may resume it.

        A sweep has no `answers`. It gives `same_results`, which repeats some of the saved results.
        """
        for name, ours in self.settings.items():
            if (theirs := saved.settings.get(name)) != ours:
                return _DIFFERENCES.get(
                    name, f"other settings: {name} was {theirs}, and is now {ours}"
                )
        if (self.budget or math.inf) < (saved.budget or math.inf):
            return (
                f"other settings: budget was {saved.budget}, and is now {self.budget}. "
                "It may grow, but not shrink"
            )
        if not same_answers(saved.answers, self.answers):
            return "another simulator: this one answers fixed probes differently"
        # The same software traces one function alike, so there a few equal results prove nothing.
        changed = sorted(set(saved.operations or ()) ^ set(self.operations or ()))
        same_software = saved.software == self.software
        if same_results is None:
            if not (changed and same_software):
                return None
            name = changed[0].split()[0]
            return f"another simulator: the operations or constants of its {name} differ"
        if saved.operations != self.operations and (same_software or not same_results()):
            return "another function or float type"
        return None


def software() -> str:
    """Describe all that decides how a function is traced, except the user's code and packages."""
    python = ".".join(map(str, sys.version_info[:2]))
    return (
        f"jaxrl_recover {_SOURCE}, JAX {jax.__version__} on {jax.default_backend()}, "
        f"NumPy {np.__version__}, Python {python}"
    )


def same_answers(first: Sequence[ArrayLike], second: Sequence[ArrayLike]) -> bool:
    """Return whether two lists of arrays agree up to the round-off of another machine."""

    def agree(one: np.ndarray, other: np.ndarray) -> bool:
        if one.shape != other.shape or one.dtype.kind != "f" or other.dtype.kind != "f":
            return np.array_equal(one, other)
        precision = max(np.finfo(array.dtype).eps for array in (one, other)) ** 0.75
        sizes = np.where(np.isfinite(one), np.abs(one), 0).astype(float)
        # Round-off would change large entries too, so a penalty that is equal excuses nothing.
        changed, largest = sizes[np.isfinite(one) & (one != other)], sizes.max(initial=0)
        usual = np.clip(16 * np.median(changed) if changed.size else 0, min(largest, 1), largest)
        tolerance = precision * np.maximum(sizes, usual)
        return bool(np.isclose(one, other, rtol=0, atol=tolerance, equal_nan=True).all())

    pairs = zip(map(np.asarray, first), map(np.asarray, second), strict=False)
    return len(first) == len(second) and all(agree(*pair) for pair in pairs)


class Fingerprint(NamedTuple):
    """What a traced function's operations show about it.

    Attributes:
        digest: A hash of the operations, which is the same in every process.
        opaque: The parameters that no digest can cover, such as host callbacks.
        largest: The bytes of the largest intermediate value.
        calls_host: Whether the function calls out of JAX.
        coupled: Whether, under `vmap`, one problem's random draws may depend on another's key.
        has_rules: Whether it has its own rules for derivatives, which the digest leaves out.
    """

    digest: str
    opaque: tuple[object, ...]
    largest: int
    calls_host: bool
    coupled: bool
    has_rules: bool


# The body of an inner `jit` is the same object in every trace, and it is most of the work.
_FINGERPRINTS: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Return the jaxpr's fingerprint, which covers its constants' shapes but not their values."""
    if jaxpr in _FINGERPRINTS:
        return _FINGERPRINTS[jaxpr]
    numbers: dict[Var, int] = {}
    opaque: list[object] = []
    sizes, calls, coupled, rules = [0], [False], [False], [False]

    def variables(items: Iterable[Var | Literal]) -> list[str]:
        return [variable(item) for item in items]

    def variable(item: Var | Literal) -> str:
        if isinstance(item, Literal):
            return f"{item.aval}={digest_arrays([item.val])}"
        if item in numbers:
            return str(numbers[item])
        numbers[item] = len(numbers)
        if isinstance(item.aval, jax.core.ShapedArray):
            sizes.append(item.aval.size * item.aval.dtype.itemsize)
            coupled.append(str(item.aval.dtype) in _COUPLED_KEYS)
        return repr(item.aval)

    def parameter(value: object) -> str:
        if _is_jaxpr(value):
            inner = fingerprint(cast(Jaxpr, getattr(value, "jaxpr", value)))
            opaque.extend(inner.opaque)
            sizes.append(inner.largest)
            calls.append(inner.calls_host)
            coupled.append(inner.coupled)
            rules.append(inner.has_rules)
            return inner.digest + digest_arrays(getattr(value, "consts", ()))
        if isinstance(value, tuple | list):
            return str([parameter(item) for item in value])
        text, addresses = _ADDRESS.subn("", repr(value))
        if addresses or callable(value):
            opaque.append(value)
        return text

    lines: list[object] = [variables(jaxpr.constvars), variables(jaxpr.invars)]
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        calls.append(name in ("pure_callback", "io_callback", "buffer_callback"))
        rules.append(name in _WITH_DERIVATIVES)
        settings = {
            label: parameter(value)
            for label, value in sorted(equation.params.items())
            if name not in _WITH_DERIVATIVES or _is_jaxpr(value)
        }
        lines.append((name, settings, variables(equation.invars), variables(equation.outvars)))
    lines.append(variables(jaxpr.outvars))
    digest = hashlib.sha256(str(lines).encode()).hexdigest()
    flags = any(calls), any(calls + coupled), any(rules)
    return _FINGERPRINTS.setdefault(jaxpr, Fingerprint(digest, tuple(opaque), max(sizes), *flags))


def digest_arrays(arrays: Iterable[ArrayLike]) -> str:
    """Return a hash of the arrays. They are read in blocks, since one may be a huge mapped file."""
    digest = hashlib.sha256()
    for array in arrays:
        plain = as_plain_array(array) if isinstance(array, jax.Array) else np.asarray(array)
        digest.update(f"{plain.dtype}{plain.shape}".encode())
        rows = plain if plain.ndim else np.atleast_1d(plain)
        step = max(1, _BLOCK_ENTRIES // max(1, math.prod(rows.shape[1:])))
        for start in range(0, len(rows), step):
            digest.update(np.asarray(rows[start : start + step]).tobytes())
    return digest.hexdigest()


def _is_jaxpr(value: object) -> bool:
    return hasattr(getattr(value, "jaxpr", value), "eqns")
