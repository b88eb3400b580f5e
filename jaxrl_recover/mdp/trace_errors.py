"""What to tell a user whose function cannot be traced: the cause, the line, and the remedy."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax import errors

_LIBRARIES = tuple(
    str(Path(file).parent) for file in (jax.__file__, np.__file__, Path(__file__).parent)
)
_IN_A_SIMULATOR = (
    "step", "reset", "terminal", "allowed", "limits", "observe", "features", "locate", "probe",
)  # fmt: skip

_NO_DICT_KEYS = " It cannot be a key of a dict: put the entries in an array, and index that."

# Each class of error that JAX raises, with the cause and the remedy. The first that fits applies.
_CAUSES: tuple[tuple[type[Exception], str, str], ...] = (
    (
        errors.TracerBoolConversionError,
        "has a Python `if`, `while`, `and`, `or`, `not`, `min` or `max` on a traced value",
        "Use jnp.where(condition, a, b), &, |, ~, jnp.minimum and jnp.maximum",
    ),
    (
        errors.TracerArrayConversionError,
        "indexes a NumPy table with a traced value, or gives one to a NumPy or SciPy function",
        "Write jnp.asarray(table)[index], and use jax.numpy and jax.random in place of NumPy",
    ),
    (
        errors.TracerIntegerConversionError,
        "indexes a list or tuple with a traced value, or takes a `range` of one",
        "Write jnp.asarray(table)[index], and loop with jax.lax.fori_loop",
    ),
    (
        errors.NonConcreteBooleanIndexError,
        "selects entries with a traced mask, which would give a result of unknown length",
        "Use jnp.where(mask, values, 0)",
    ),
    (
        errors.ConcretizationTypeError,
        "needs a traced value as a Python number, as `int`, `float`, `math` and shapes do",
        "Use .astype and jax.numpy, and keep every shape fixed",
    ),
)


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Raise `TypeError` if the user's function `name`, traced in the block, is not fit for JAX."""
    try:
        yield
    except Exception as error:
        if (found := _cause(error)) is None:
            error.add_note(
                f"Raised while tracing `{name}`. It must be a JAX function of one state, "
                "and every argument, the level h included, is a traced array."
                + _NO_DICT_KEYS
                * isinstance(error, TypeError)
            )
            raise
        adapters = ", or keep the code as it is and use rr.envs.from_python or from_numpy"
        raise TypeError(
            f"`{name}` {found[0]}{_place(error)}. JAX traces it, so no argument has a value yet, "
            f"the level h included. {found[1]}{adapters * (name in _IN_A_SIMULATOR)}."
        ) from error


def _cause(error: BaseException | None) -> tuple[str, str] | None:
    """Return the cause and the remedy. NumPy may raise an error of its own from that of JAX."""
    while error is not None:
        for kind, cause, remedy in _CAUSES:
            if isinstance(error, kind):
                return cause, remedy
        error = error.__cause__
    return None


def _place(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame for frame in frames[1:] if frame.line and not frame.filename.startswith(_LIBRARIES)
    ]
    return f", in `{own[-1].line}` ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""
