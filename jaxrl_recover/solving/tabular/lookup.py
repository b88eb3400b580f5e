"""Finding a state among a table's, in compiled code: by its hash, or else by a search."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

_Array = TypeVar("_Array", np.ndarray, jax.Array)
_WINDOW = 6  # Codes that are read from the start of a bucket. Few buckets hold more.


class Lookup(NamedTuple):
    """n keys of m numbers each.

    Attributes:
        keys: They are the columns, in lexicographic order.
        codes: Their hashes, in increasing order.
        columns: The column that has each of `codes`.
        buckets: For each value of the leading bits, where the codes that have it begin.
    """

    keys: Float[Array, "m n"]
    codes: UInt32[Array, " n"]
    columns: Int[Array, " n"]
    buckets: Int[Array, " buckets"]

    @classmethod
    def of(cls, keys: np.ndarray) -> "Lookup":
        if keys.ndim > 2:  # Of a stack of policies.
            return jax.tree.map(lambda *parts: jnp.stack(parts), *map(cls.of, keys))
        codes, bits = _hash(keys), keys.shape[1].bit_length() + 1
        order = np.argsort(codes).astype(np.int32)
        sizes = np.bincount(codes >> (32 - bits), minlength=2**bits)
        buckets = (np.cumsum(sizes) - sizes).astype(np.int32)
        return cls(*jax.device_put((keys, codes[order], order, buckets)))

    def find(
        self, targets: Float[Array, "m count"], ignored: jax.Array | bool
    ) -> Int[Array, " count"]:
        """Return the column of each target, or a near one. Any will do if `ignored`."""
        codes, last = _hash(targets), len(self.codes) - 1
        first = self.buckets[codes >> (33 - len(self.buckets).bit_length())]
        window = self.codes[jnp.minimum(first + np.arange(_WINDOW, dtype=np.int32)[:, None], last)]
        columns = self.columns[
            jnp.minimum(first + (window < codes).sum(axis=0, dtype=first.dtype), last)
        ]
        found = (self.keys[:, columns] == targets).all(axis=0) | ignored

        searched = jax.vmap(nearest_column, (None, 1, 0))(self.keys, targets, ~found)
        return jnp.where(found, columns, searched)


def _hash(keys: _Array) -> _Array:
    """Hash each column by its float32 bits, so that the float type makes no difference."""
    words: Any = keys.astype(np.float32).view(np.uint32)
    return mix_bits(words ^ salts(len(keys))[:, None]).sum(axis=0, dtype=np.uint32)


def salts(*shape: int) -> np.ndarray:
    """Return fixed random words. A sum of mixed, salted words is a tabulation hash."""
    return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)


def mix_bits(words: Any) -> Any:
    """Apply MurmurHash3's finaliser to NumPy or JAX arrays of uint32."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> shift)) * np.uint32(factor)
    return words


def nearest_column(
    keys: Float[Array, "m n"], target: Float[Array, " m"], wanted: jax.Array
) -> Int[Array, ""]:
    """Return the number of the column of `keys` that equals `target`, if there is one.

    Entry by entry, it keeps the columns that come nearest, so it finds a near one otherwise.
    Under `vmap` it takes no time unless it is `wanted` somewhere in the batch.
    """

    def narrow(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        entry, low, high = carry

        def first_from(value: jax.Array, strictly: jax.Array | bool) -> jax.Array:
            def halve(ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                middle = (ends[0] + ends[1]) // 2
                key = keys[entry, middle]
                below = (key < value) | (strictly & (key == value))
                return jnp.where(below, middle + 1, ends[0]), jnp.where(below, ends[1], middle)

            return jax.lax.while_loop(lambda ends: ends[0] < ends[1], halve, (low, high))[0]

        at = first_from(target[entry], False)
        before, after = (
            keys[entry, jnp.maximum(at - 1, low)],
            keys[entry, jnp.minimum(at, high - 1)],
        )
        upper = (at == low) | ((at < high) & (after - target[entry] <= target[entry] - before))
        other = first_from(jnp.where(upper, after, before), upper)
        return entry + 1, jnp.minimum(at, other), jnp.maximum(at, other)

    first: tuple[jax.Array, ...] = jnp.int32(0), jnp.int32(0), jnp.int32(keys.shape[1])
    return jax.lax.while_loop(lambda carry: wanted & (carry[0] < len(keys)), narrow, first)[1]
