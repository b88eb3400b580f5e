"""Turning what users pass into arrays and settings, or into an error that names the argument."""

import functools
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxrl_recover._device import memory_limit
from jaxrl_recover._jax import PyTree, as_pytree, is_traced
from jaxrl_recover._warnings import warn

Scalar: TypeAlias = float | jax.Array
"""One number, which may be traced."""
Numbers: TypeAlias = ArrayLike | Sequence["Numbers"]
"""An array, a number, or nested lists of them."""
FloatType: TypeAlias = DTypeLike | None
"""float32 or float64. None leaves the choice to the library."""
Columns: TypeAlias = tuple[str, ...]
"""The names of a table's columns, in order, as text."""

_Function = TypeVar("_Function", bound=Callable[..., object])


def as_count(name: str, value: object, minimum: int = 1) -> int:
    """Return a Python int of at least `minimum`. Whole floats such as 1e5 count."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        if isinstance(value, bool) or not isinstance(value, (int, SupportsIndex)):
            raise TypeError
        count = operator.index(value)  # Every array has the method, and most refuse.
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {count}")
    return count


def as_flag(name: str, value: object) -> bool:
    """Return a Python bool, and refuse any other value."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r:.200}")


def as_function(name: str, function: _Function) -> _Function:
    """Return the user's function, in a form that compiled code can take as an argument."""
    check_function(name, function)
    return as_pytree(function)


def as_pair(name: str, what: str, value: object) -> tuple[PyTree, PyTree]:
    """Return the two results of the user's function `name`."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must return a pair {what}, got {value!r:.200}")
    return value[0], value[1]


def check_positive(name: str, value: object, *, finite: bool = False) -> None:
    """Refuse all but one number above zero. A traced value is checked for its shape alone."""
    if (
        not isinstance(value, numbers.Real | np.ndarray | jax.Array)
        or getattr(value, "shape", ()) != ()
    ):
        raise TypeError(f"{name} must be a single number, got {value!r}")
    if not is_traced(value) and not np.asarray(value) > 0:
        raise ValueError(f"{name} must be positive, got {value}")
    if finite:
        check_finite(name, value)


def check_share(name: str, value: object, limit: float = 1) -> None:
    """Refuse all but one finite number above zero and at most `limit`."""
    check_positive(name, value, finite=True)
    if not is_traced(value) and np.asarray(value) > limit:
        raise ValueError(f"{name} is relative, and must be at most {limit}; got {value}")


def check_memory(what: str, needed: int, remedy: str, *, devices: int = 1) -> None:
    """Refuse work that needs more bytes than there are, before any of them is allocated."""
    if needed > (limit := devices * memory_limit()):
        raise ValueError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )


def as_key(key: object) -> jax.Array:
    """Return one typed random key, given one from `jax.random.key` or `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == jnp.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return cast(jax.Array, key)
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}")


def as_path(name: str, value: object) -> Path:
    """Return the path of a file, which need not exist."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r:.200}")
    path = Path(value).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{name} must be a file, but {value} is a folder")
    return path


def as_numbers(name: str, value: Any) -> np.ndarray | jax.Array:
    """Return a real NumPy or JAX array, in the type that the value came in."""
    if not isinstance(value, jax.Array):
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries; drop or fill them first")
        try:
            literal = isinstance(value, list | tuple | int | float)
            value = jnp.asarray(value) if is_traced(value) else np.asarray(value)
            if value.dtype == object:
                value = value.astype(float)
            if literal and value.dtype == np.float64:
                value = value.astype(jnp.result_type(float))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def check_aligned(**pair: Any) -> None:
    """Refuse two pandas objects that would pair up otherwise by index than by position."""
    first, second = (getattr(value, "index", None) for value in pair.values())
    if first is None or second is None or callable(first) or callable(second):  # A list's method.
        return
    # A MultiIndex compares only with tuples of its own length, unless it is flattened.
    first, second = first.to_flat_index(), second.to_flat_index()
    shared = first[first.isin(second)], second[second.isin(first)]
    # Beside other labels, 0, 1, 2... only count the rows.
    counts = any(np.array_equal(index, np.arange(len(index))) for index in (first, second))
    if shared[0].equals(shared[1]) or (counts and len(shared[0]) < len(first)):
        return
    one, other = pair
    raise ValueError(
        f"{one} and {other} have their index in different orders, {first[:4].tolist()}... and "
        f"{second[:4].tolist()}... Pass {other}.loc[{one}.index] to pair them by index, or "
        f"{other}.to_numpy() to pair them by position."
    )


def column_names(table: object) -> Columns | None:
    """Return the names of a data frame's or a record array's columns, and None for other values."""
    labels = getattr(table, "columns", None)
    if isinstance(table, np.ndarray | np.void):
        labels = table.dtype.names
    return None if labels is None else tuple(map(str, labels))


def match_columns(name: str, value: Any, columns: Columns | None) -> Any:
    """Return the entries of `value` that `columns` names, in that order along a last axis.

    Frames, series, dicts, record arrays and named tuples are read by name. Their other entries are
    ignored, and a missing one is an error. Anything without names is returned as it is, to be read
    by position. So is a table where the labels 0, 1, 2... on one side only count the columns.
    """
    if columns is None or (labels := _labels(value)) is None:
        return value
    names = tuple(map(str, labels))
    if names == columns and hasattr(value, "to_numpy"):
        return value
    label_of = dict(zip(names, labels, strict=True))
    if missing := [column for column in columns if column not in label_of]:
        counts = tuple(map(str, range(len(columns)))) in (names, columns)
        unrelated = len(missing) == len(columns) and not isinstance(value, Mapping)
        if unrelated and (counts or isinstance(value, tuple)):
            return value
        raise ValueError(f"{name} lacks the columns {missing!s:.200}; it has {list(names)!s:.200}")
    wanted = set(columns)
    if len(wanted) < len(columns) or sum(label in wanted for label in names) > len(columns):
        raise ValueError(f"{name} must have exactly the columns {columns!s:.200}, as some repeat")
    source = value._asdict() if hasattr(value, "_asdict") else value
    entries = [source[label_of[column]] for column in columns]
    if isinstance(value, Mapping):
        for column, entry in zip(columns[1:], entries[1:], strict=True):
            check_aligned(**{f"{name}[{columns[0]!r}]": entries[0], f"{name}[{column!r}]": entry})
    arrays = [
        as_numbers(f"{name}[{column!r}]", entry)
        for column, entry in zip(columns, entries, strict=True)
    ]
    xp: Any = jnp if is_traced(arrays) else np
    return xp.stack(xp.broadcast_arrays(*arrays), axis=-1)


def _labels(value: Any) -> list[Any] | None:
    """Return the keys by which the entries of a table or of one row are found."""
    if hasattr(value, "columns"):
        return list(value.columns)
    if hasattr(value, "keys"):  # A dict or a series.
        return list(value.keys())
    labels = getattr(value, "_fields", None) or column_names(value)
    return None if labels is None else list(labels)


def would_wrap(array: object) -> bool:
    """Return whether JAX's type cannot hold these integers, as without `jax_enable_x64`."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.size == 0:
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return (
        limits.bits < 8 * array.itemsize
        and not limits.min <= array.min() <= array.max() <= limits.max
    )


def check_no_wrapping(name: str, array: object) -> None:
    if would_wrap(array):
        raise ValueError(
            f"{name} holds integers beyond 32 bits. Give floats, or call "
            'jax.config.update("jax_enable_x64", True) first.'
        )


def as_real(name: str, value: object, dtype: DTypeLike = float) -> jax.Array:
    """Return a JAX array of floats. Integers, whose products would wrap, become `dtype`."""
    array = as_numbers(name, value)
    return jnp.asarray(array, None if jnp.issubdtype(array.dtype, jnp.floating) else dtype)


def as_floats(name: str, value: object) -> jax.Array:
    """Return a finite JAX array of floats. Integers take JAX's default float type."""
    array = as_numbers(name, value)
    check_finite(name, array)
    return as_real(name, array)


def check_finite(name: str, array: Any) -> None:
    """Refuse NaN and infinity where the values can be seen."""
    check_all_finite(**{name: array})


def check_all_finite(**arrays: Any) -> None:
    """Refuse NaN and infinity in any of several arrays, with one wait for the device."""

    def stays(array: Any) -> bool:
        """Return whether to check it on its device. NumPy reads one CPU's array in place."""
        return isinstance(array, jax.Array) and [device.platform for device in array.devices()] != [
            "cpu"
        ]

    seen = {name: array for name, array in arrays.items() if not is_traced(array)}
    with jax.ensure_compile_time_eval():
        # A sum needs no mask as large as the array.
        sums = [_sum_of_zeros(array) if stays(array) else array for array in seen.values()]
    for name, values in zip(seen, sums if is_traced(sums) else jax.device_get(sums), strict=True):
        if is_traced(values) or np.isfinite(values).all():
            continue
        if not getattr(seen[name], "is_fully_addressable", True):  # Other processes hold some.
            raise ValueError(f"{name} must be finite, but holds NaN or infinity")
        where = np.argwhere(~np.atleast_1d(np.isfinite(np.asarray(seen[name]))))
        raise ValueError(
            f"{name} must be finite, but holds NaN or infinity in {len(where)} place(s), "
            f"first at index {tuple(where[0].tolist())}"
        )


@jax.jit
def _sum_of_zeros(array: jax.Array) -> jax.Array:
    return jnp.sum(jnp.where(jnp.isfinite(array), 0, jnp.nan))


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """Return the float type to compute in: the coarsest given, since it limits every digit."""
    floats = [np.dtype(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    default = jnp.result_type(float)
    if not floats:
        return default
    if min(dtype.itemsize for dtype in floats) < 8:
        return np.dtype(np.float32)
    if default != np.float64:
        warn(
            "float64 was asked for, but the work is in float32. For float64, call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return default


def as_dtype(dtype: FloatType, *seen: np.dtype) -> np.dtype:
    """Return the float type that `dtype` names. None is JAX's default, or a coarser `seen`."""
    if dtype is None:
        return working_dtype(*(kind for kind in seen if kind != np.float64))
    if not any(dtype == allowed for allowed in (np.dtype("float32"), np.dtype("float64"))):
        raise ValueError(f"dtype must be float32, float64 or None, got {dtype!r}")
    return working_dtype(np.dtype(dtype))


def common_dtype(*values: Any) -> np.dtype:
    """Return the type that holds all these arrays, numbers or shape structs.

    It is the one that JAX promotes them to, but is also found under strict promotion. Users choose
    the types of their states, actions and limits, and may mix integers with floats.
    """
    types = [
        value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value) for value in values
    ]
    for kind in (jnp.complexfloating, jnp.floating, jnp.integer):
        if matching := [like for like in types if jnp.issubdtype(like.dtype, kind)]:
            deciding = [like for like in matching if not like.weak_type] or matching
            widest = functools.reduce(np.promote_types, (like.dtype for like in deciding))
            return jax.dtypes.canonicalize_dtype(widest)
    return types[0].dtype


def promoted(*values: Any) -> list[jax.Array]:
    """Return the values as arrays of their `common_dtype`."""
    arrays = [jnp.asarray(value) for value in values]
    dtype = common_dtype(*arrays)
    return [array if array.dtype == dtype else array.astype(dtype) for array in arrays]


def dtypes_in(*trees: PyTree) -> list[np.dtype]:
    """The types of the JAX arrays in `trees`, less those that came from Python's numbers."""
    arrays = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array)]
    return [array.dtype for array in arrays if not array.weak_type]
