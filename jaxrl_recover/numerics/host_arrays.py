"""Reading rows of an array on the host, such as a mapped file, from compiled code."""

import itertools
import mmap
import weakref
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

# Compiled code knows an array by its number, so that another array needs no recompilation.
_ARRAYS: dict[int, Any] = {}
_NUMBERS = itertools.count()
# Work that was dispatched may outlive its `Chunks`, so the last few arrays are kept a while.
_RETIRED: list[int] = []
_RETIRED_KEPT = 4


def row_reader(array: Any, dtype: Any) -> Partial:
    """Consecutive row numbers -> those rows. The array is kept for as long as the reader is."""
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
    _RETIRED.append(number)
    if len(_RETIRED) > _RETIRED_KEPT:
        del _ARRAYS[_RETIRED.pop(0)]


def _release_pages(array: Any) -> None:
    """Pages of a mapped file count as the process's memory until they are given back."""
    # In mode "c" they may hold changes that are nowhere else.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            array.madvise(mmap.MADV_DONTNEED)
