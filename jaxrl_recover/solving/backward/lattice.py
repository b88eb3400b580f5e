"""Values at all whole-number observations in a box, for draws that meet each of them many times."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.policy import NetworkPolicy

_POINTS, _AT_ONCE = 2**20, 2**12


class Extent(NamedTuple):
    """Of some observations, (m,) each."""

    low: jax.Array
    high: jax.Array
    total: jax.Array

    @classmethod
    def of(cls, seen: jax.Array, live: jax.Array) -> "Extent":
        """From (..., m), with `live` (...)."""
        rows, counted = seen.reshape(-1, seen.shape[-1]), live.reshape(-1, 1)
        low = rows.min(axis=0, where=counted, initial=jnp.inf)
        return cls(low, rows.max(axis=0, where=counted, initial=-jnp.inf), rows.sum(axis=0))


class Lattice(NamedTuple):
    low: jax.Array  # (m,)
    counts: jax.Array
    strides: jax.Array
    values: jax.Array

    def look_up(self, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The values of (..., m), and which of them are on the lattice."""
        index, inside = jnp.int32(0), jnp.bool_(True)
        for entry, (low, count, stride) in enumerate(zip(*self[:3], strict=True)):
            offset = seen[..., entry] - low
            inside &= (offset >= 0) & (offset < count) & (offset == jnp.floor(offset))
            index += offset.astype(jnp.int32) * stride
        return self.values.at[index].get(mode="clip"), inside


def empty_lattice(entries: int, dtype: np.dtype) -> Lattice:
    nothing = np.zeros(entries, np.int32)
    parts = nothing.astype(dtype), nothing, nothing, np.zeros(_POINTS, dtype)
    return Lattice(*jax.device_put(parts))


def fill_lattice(
    empty: Lattice, policy: NetworkPolicy, h: jax.Array, draws: Sequence[Extent], uses: int
) -> Lattice:
    """Level h's values around two draws, if that costs under half of their `uses`."""
    low, high, totals = (np.array(it, float) for it in zip(*jax.device_get(draws), strict=True))
    low, high = low.min(axis=0), high.max(axis=0)
    if not np.isfinite([low, high]).all():
        return empty
    margin = (np.ptp(totals, axis=0) > 0) * ((high - low) // 8 + 3)  # For the random entries.
    counts = (high - low + 1 + 2 * margin).tolist()
    if (size := math.prod(counts)) > min(_POINTS, uses // 2):
        return empty
    sides, strides = np.array([counts, np.cumprod([1, *counts[:-1]])], np.int32)
    corner = (low - margin).astype(empty.low.dtype)
    return _fill(empty, policy, h, corner, sides, strides, np.int32(math.ceil(size / _AT_ONCE)))


@compiled()
def _fill(
    empty: Lattice,
    policy: NetworkPolicy,
    h: jax.Array,
    low: np.ndarray,
    counts: np.ndarray,
    strides: np.ndarray,
    blocks: np.int32,
) -> Lattice:
    level = take(policy.levels, jnp.minimum(h, policy.depth - 1))

    def fill_block(block: jax.Array, values: jax.Array) -> jax.Array:
        numbers = block * _AT_ONCE + jnp.arange(_AT_ONCE, dtype=jnp.int32)
        seen = low + (numbers[:, None] // strides % counts).astype(low.dtype)
        found = jnp.where(h < policy.depth, level.worth(policy.view(seen)), 0)
        return jax.lax.dynamic_update_slice(values, found.astype(values.dtype), [numbers[0]])

    values = jax.lax.fori_loop(jnp.int32(0), blocks, fill_block, empty.values)
    return Lattice(jnp.asarray(low), jnp.asarray(counts), jnp.asarray(strides), values)
