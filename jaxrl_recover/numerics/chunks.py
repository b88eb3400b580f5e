"""Inputs that are too many to hold, and the few ways in which a solver may read them."""

import itertools
import mmap
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._jax import PyTree, as_pytree, pytree, replace, static
from jaxrl_recover.inputs import (
    Columns,
    FloatType,
    as_count,
    as_dtype,
    as_key,
    as_numbers,
    column_names,
    working_dtype,
)
from jaxrl_recover.numerics.arrays import zeros_like_result

_RETIRED_KEPT = 4

_CHUNK_ENTRIES = 2**22
# An array larger than this is not copied whole, but in so many bands of columns.
_COPIED_ENTRIES, _BANDS = 2**25, 16


# Compiled code knows an array by its number, so that another array needs no recompilation.
_ARRAYS: dict[int, Any] = {}
_NUMBERS = itertools.count()
# Work that was dispatched may outlive its `Chunks`, so the last few arrays are kept a while.
_RETIRED: list[int] = []


def row_reader(array: Any, dtype: np.dtype) -> Partial:
    """Return a function from consecutive row numbers to those rows, which keeps the array alive."""
    number = next(_NUMBERS)
    read = Partial(_read_array, np.int32(number), np.zeros((0, array.shape[1]), dtype))
    _ARRAYS[number] = array
    weakref.finalize(read, _retire, number)
    return read


def _read_array(number: jax.Array, like: jax.Array, numbers: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(numbers), like.shape[1]), like.dtype)

    def on_host(number: Any, start: Any) -> np.ndarray:
        if (array := _ARRAYS.get(int(number))) is None:
            raise ValueError("keep the result of Chunks.from_array for as long as it is in use")
        _release_pages(array)
        chunk = np.asarray(array[int(start) : int(start) + result.shape[0]], result.dtype)
        missing = result.shape[0] - len(chunk)
        return np.pad(chunk, ((0, missing), (0, 0)), "edge") if missing else chunk

    return jax.pure_callback(on_host, result, number, numbers[0], vmap_method="sequential")


def _retire(number: int) -> None:
    """Mark an array as no longer in use, and drop the oldest such array."""
    _RETIRED.append(number)
    if len(_RETIRED) > _RETIRED_KEPT:
        del _ARRAYS[_RETIRED.pop(0)]


def _release_pages(array: Any) -> None:
    """Give back the pages of a mapped file, which otherwise count as the process's memory."""
    # In mode "c" they may hold changes that are nowhere else.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)


@pytree
class Chunks:
    """Inputs (n, d) that are read or made again, a few rows at a time, whenever they are needed.

    Build one with `from_array` or `from_key`, and give it to `recover` in place of `x`.

    Examples:
        >>> x = rr.Chunks.from_key(key, 1000, 20, rows=250)
        >>> x.shape, x.map(lambda rows: rows.sum(axis=1)).shape
        ((1000, 20), (1000,))
    """

    read: Callable[[jax.Array], jax.Array]  # The row numbers of one chunk -> those rows.
    shape: tuple[int, int] = static()
    rows: int = static()
    dtype: np.dtype = static()
    columns: Columns | None = static(default=None)

    @classmethod
    def from_array(cls, array: Any, *, rows: int | None = None) -> "Chunks":
        """Read from `np.load(path, mmap_mode="r")`, or anything with `shape`, `dtype` and slices.

        The array must not change while it is in use. `rows` is the size of a chunk.
        """
        columns = column_names(array)
        if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
            array = as_numbers("array", array)
        if len(array.shape) != 2 or 0 in array.shape:
            raise ValueError(f"array must have shape (n, d), one sample a row, got {array.shape}")
        dtype = working_dtype(as_numbers("array", array[:1]).dtype)
        count, dim = map(int, array.shape)
        read = row_reader(array, dtype)
        return cls(read, (count, dim), _rows_per_chunk(rows, count, dim), dtype, columns)

    @classmethod
    def from_key(
        cls,
        key: jax.Array,
        count: int,
        dim: int,
        *,
        draw: Callable[[jax.Array], jax.Array] | None = None,
        rows: int | None = None,
        dtype: FloatType = None,
    ) -> "Chunks":
        """Make row i as `draw(jax.random.fold_in(key, i))`, by default standard Gaussian."""
        key, count, dim = as_key(key), as_count("count", count), as_count("dim", dim)
        dtype = as_dtype(dtype)
        if draw is None:
            draw = Partial(_gaussian_like, np.zeros((0, dim), dtype))
        elif not callable(draw) or getattr(jax.eval_shape(draw, key), "shape", None) != (dim,):
            raise ValueError(f"draw must be a function from a key to one row, of shape ({dim},)")
        read = Partial(_draw_rows, as_pytree(draw), key)
        return cls(read, (count, dim), _rows_per_chunk(rows, count, dim), dtype)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Shaped[Array, "n ..."]:
        """Apply a JAX function that treats each row alone to all the rows, as to label them."""

        # Derivatives then read a chunk again, and do not keep it.
        @jax.checkpoint
        def on_chunk(start: jax.Array) -> jax.Array:
            return function(self._chunk(start))

        values = jax.lax.map(on_chunk, self._starts())
        return values.reshape(-1, *values.shape[2:])[: len(self)]

    def __len__(self) -> int:
        return self.shape[0]

    def _starts(self) -> jax.Array:
        return jnp.arange(0, len(self), self.rows, dtype=jnp.int32)

    def _chunk(self, start: jax.Array) -> Float[Array, "rows d"]:
        """Return the rows from `start` on. The last chunk is filled with copies of the last row."""
        numbers = jnp.minimum(start + jnp.arange(self.rows, dtype=jnp.int32), len(self) - 1)
        return self.read(numbers).astype(self.dtype)


Inputs: TypeAlias = jax.Array | Chunks


def by_rows(function: Callable[[jax.Array], jax.Array], x: Inputs) -> jax.Array:
    """Return `function(x)` on an array or on chunks, for a function that treats each row alone."""
    return x.map(function) if isinstance(x, Chunks) else function(x)


def over_rows(
    function: Callable[[jax.Array, jax.Array], PyTree], x: Inputs, values: jax.Array
) -> PyTree:
    """Return `function(x, values)` on an array or on chunks, for a function that sums over rows.

    A row whose `values` are zero must add nothing to the sum.
    """
    if not isinstance(x, Chunks):
        return function(x, values)
    padding = [(0, -len(x) % x.rows)] + [(0, 0)] * (values.ndim - 1)
    pieces = x._starts(), jnp.pad(values, padding).reshape(-1, x.rows, *values.shape[1:])

    @jax.checkpoint
    def on_chunk(start: jax.Array, part: jax.Array) -> PyTree:
        return function(x._chunk(start), part)

    def add(total: PyTree, piece: tuple[jax.Array, jax.Array]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, on_chunk(*piece)), None

    return jax.lax.scan(add, zeros_like_result(on_chunk, pieces[0][0], pieces[1][0]), pieces)[0]


def by_bands(function: Callable[[jax.Array, jax.Array], PyTree], x: Float[Array, "n d"]) -> PyTree:
    """Stack the results of `function(x[:, columns], columns)` over bands of columns.

    Numbers from d up fill the last band, and repeat the last column. Unlike blocks of rows, bands
    leave sharded rows where they are.
    """
    dim = x.shape[1]
    if x.size <= _COPIED_ENTRIES:
        return jax.tree.map(lambda leaf: leaf[None], function(x, jnp.arange(dim)))
    width = -(-dim // _BANDS)
    bands = jnp.arange(-(-dim // width) * width).reshape(-1, width)
    return jax.lax.map(lambda at: function(jnp.take(x, at, axis=1, mode="clip"), at), bands)


def column_peaks(function: Callable[[jax.Array], jax.Array], x: Chunks) -> Float[Array, " columns"]:
    """Return the largest magnitude in each column of `function(x)`."""
    peaks = jax.lax.map(lambda start: jnp.abs(function(x._chunk(start))).max(axis=0), x._starts())
    return peaks.max(axis=0)


def first_row(x: Chunks) -> Float[Array, " d"]:
    return x._chunk(jnp.int32(0))[0]


def scale_rows(x: Inputs, factors: Float[Array, " n"]) -> Any:
    """Multiply each row of an array or of chunks by its factor."""
    if isinstance(x, Chunks):
        return replace(x, read=Partial(_scaled_rows, x.read, factors))
    return x * factors[:, None]


def _rows_per_chunk(rows: int | None, count: int, dim: int) -> int:
    if count >= 2**30:
        raise ValueError(f"there may be at most 2^30 - 1 rows, got {count:,}")
    return min(max(1, _CHUNK_ENTRIES // dim) if rows is None else as_count("rows", rows), count)


def _scaled_rows(read: Callable, factors: jax.Array, numbers: jax.Array) -> jax.Array:
    return read(numbers) * factors[numbers, None]


def _gaussian_like(like: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.normal(key, like.shape[1:], like.dtype)


def _draw_rows(draw: Callable, key: jax.Array, numbers: jax.Array) -> jax.Array:
    return jax.vmap(lambda number: draw(jax.random.fold_in(key, number)))(numbers)
