"""Scenarios in place of draws: a large pool of a step's noise, divided into weighted classes.

One member of each class, weighted by the class's share of the pool, gives an unbiased mean. It
is exact for the pool if each class holds equal draws, and otherwise it is a stratified sample.
"""

import heapq
from collections.abc import Sequence

import jax
import numpy as np

from jaxrl_recover._jax import compiled, concurrently
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.simulator import Simulator, find_signature
from jaxrl_recover.numerics.arrays import concatenate, hash_rows
from jaxrl_recover.solving.diagnose import count_threads

DRAWS_A_CALL = 2**14


def draw_pool(key: jax.Array, sim: Simulator, dtype: np.dtype, count: int) -> list[np.ndarray]:
    """Return `count` independent draws of a step's noise, on the first axis of each array."""
    size = min(count, DRAWS_A_CALL)

    def piece(number: int) -> Noise:
        return _draw(key, np.int32(number), sim, dtype, size)

    first = piece(0)  # It compiles, which two threads would both do.
    pieces = [first, *concurrently(piece, range(1, -(-count // size)), count_threads(sim))]
    return [it[:count] for it in concatenate(pieces)]


@compiled("dtype", "count", level=1)
def _draw(key: jax.Array, number: np.int32, sim: Simulator, dtype: np.dtype, count: int) -> Noise:
    draw = split_step(sim, find_signature(sim, dtype)).draw
    return jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, number), count))


def merge_equal(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Number the rows from 0 up, so that two share a number if they are equal in every array."""
    return np.unique(hash_rows(arrays), return_inverse=True)[1]


def stratify(arrays: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Number the rows by at most `count` strata of similar rows.

    The stratum that adds most to the variance of a stratified mean is split first, at the mean of
    its widest column. So rare outliers get strata of their own, and equal rows stay together.
    """
    columns = np.concatenate([it.reshape(len(it), -1).T for it in arrays], dtype=np.float64)
    columns = np.nan_to_num(columns, posinf=1e100, neginf=-1e100)
    spreads = columns.std(axis=1, keepdims=True)
    columns /= np.where(spreads > 0, spreads, 1)
    labels, queue = np.zeros(columns.shape[1], int), list[tuple[float, int, int, np.ndarray]]()

    def add(label: int, rows: np.ndarray) -> None:
        part = columns[:, rows]
        variances = (part - part[:, :1]).var(axis=1)
        labels[rows] = label
        if variances.any():
            share = len(rows) ** 2 * float(variances.sum())
            heapq.heappush(queue, (-share, label, int(variances.argmax()), rows))

    add(0, np.arange(len(labels)))
    for new in range(1, count):
        if not queue:
            break
        _, label, widest, rows = heapq.heappop(queue)
        values = columns[widest, rows]
        # Round-off may put the mean at either end.
        upper = (values > values.mean()) & (values > values.min()) | (values == values.max())
        add(label, rows[~upper])
        add(new, rows[upper])
    return labels


def pick_members(rng: np.random.Generator, labels: np.ndarray, count: int = 1) -> np.ndarray:
    """Return (count, classes) rows: independent, uniformly random members of each class."""
    sizes = np.bincount(labels)
    places = np.cumsum(sizes) - sizes + rng.integers(sizes, size=(count, len(sizes)))
    return np.argsort(labels, kind="stable")[places]
