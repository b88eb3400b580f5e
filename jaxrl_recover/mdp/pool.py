"""A weighted pool of a step's noise, which holds the unusual draws of millions of keys.

A usual draw is kept only if it is among the first few. The rarer a draw, the longer its like are
looked for, and the less each weighs (Horvitz and Thompson 1952). This takes no simulator steps.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import compiled, concurrently
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, count_threads, find_signature
from jaxrl_recover.numerics.arrays import concatenate, take

DRAWS_A_CALL = 2**13
_BINS, _FEW_VALUES = 4096, 256
_EACH_KIND = 2048  # About the draws that are kept of each rare value, or each octave of a tail,
_USUAL_NUMBERS = 2**22  # out of so many random numbers. Out of more, more are kept in proportion.
_SIFTED_COLUMNS = 16  # With more, most draws are unusual in one of them.
_NEARLY_ALWAYS = 0.98


class Rarity(NamedTuple):
    """How rare a number is in each column of a sample.

    That is the share of the sample beyond it, or in a column of few values, the share equal to it.
    """

    low: np.ndarray
    scale: np.ndarray
    shares: np.ndarray  # (columns, bins). The first and the last bin are outside the sample.
    discrete: np.ndarray

    @classmethod
    def of(cls, columns: np.ndarray) -> "Rarity":
        """From a sample, (columns, n)."""
        low, span = columns.min(axis=1), np.ptp(columns, axis=1)
        span = np.where(span > 0, span, np.maximum(1e-6 * np.abs(low), 1e-30))
        discrete = np.array([len(np.unique(it)) <= min(_FEW_VALUES, len(it) / 8) for it in columns])
        blank = cls(low, (_BINS - 3) / span, low, discrete)
        bins = (blank._bins(number, it) for number, it in enumerate(columns))
        counts = np.array([np.bincount(it, minlength=_BINS) for it in bins])
        tails = np.minimum(counts.cumsum(axis=1), counts[:, ::-1].cumsum(axis=1)[:, ::-1])
        return blank._replace(shares=np.where(discrete[:, None], counts, tails) / columns.shape[1])

    def __call__(self, number: int, values: np.ndarray) -> np.ndarray:
        """Return the shares of some values in the column of this number."""
        return self.shares[number].take(self._bins(number, values))

    def _bins(self, number: int, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            places = (values - self.low[number]) * self.scale[number] + 1.5
        return np.clip(places, 0, _BINS - 1).astype(np.intp)


@dataclasses.dataclass(frozen=True)
class Pool:
    """n draws, in the order in which they were made.

    Attributes:
        keys: (n, 2). The bits of each draw's key.
        noise: What `step` computes from those alone.
        numbers: (n,). Each one's place among all the draws.
        reach: (n,). A draw as rare as this one is kept if its place is below this.
        whole: Every draw is kept up to this place.
        draws: How many were made.
    """

    keys: np.ndarray
    noise: list[np.ndarray]
    numbers: np.ndarray
    reach: np.ndarray
    whole: int
    draws: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def weights(self) -> np.ndarray:
        """(n,). They add up to 1, and give an unbiased mean."""
        weights = 1 / np.clip(self.reach, self.whole, self.draws)
        return weights / weights.sum()

    def parts(self, count: int) -> list[np.ndarray]:
        """Return the rows of `count` independent samples."""
        return [np.flatnonzero(self.numbers % count == it) for it in range(count)]

    def thinned(self, most: int, spared: Sequence[np.ndarray] = ()) -> "Pool":
        """Return a pool of at most `most` draws. Up to an eighth of them are unusual.

        Half of that room is shared among the `spared` sets of rows.
        """
        least = np.zeros(len(self))
        for rows in spared:
            least[rows] = self.whole * min(most / 16 / len(spared) / len(rows), 1)
        whole, reach = self.whole, np.maximum(self.reach, least)
        while (kept := self.numbers < np.maximum(reach, whole)).sum() > most:
            if whole > most * 7 // 8:
                whole = max(min(int(0.97 * whole), most), most * 7 // 8)
            else:
                reach = np.maximum(reach / 2, least := 0.95 * least)
        draws = int(min(self.draws, max(reach.max(), whole)))
        return Pool(*take((self.keys, self.noise, self.numbers, reach), kept), whole, draws)


def draw_noise(key: jax.Array, sim: Simulator, dtype: np.dtype, count: int) -> list[np.ndarray]:
    """Return `count` independent draws of a step's noise, on the first axis of each array."""
    size = min(count, DRAWS_A_CALL)
    pieces = [_piece(key, it, sim, dtype, size)[1] for it in range(-(-count // size))]
    return [it[:count] for it in concatenate(pieces)]


def draw_pool(
    key: jax.Array, sim: Simulator, signature: Signature, count: int, numbers: int = 0
) -> Pool:
    """Keep `count` draws, and the unusual among as many as hold `numbers` random numbers."""
    size, dtype = min(count, DRAWS_A_CALL), signature.dtype
    first = _piece(key, 0, sim, dtype, size)  # It compiles, which two threads would both do.
    sample, draws = as_columns(first[1], size), count
    rarity = Rarity.of(sample) if 0 < len(sample) <= _SIFTED_COLUMNS else None
    # A draw by rejection is too dear to make millions of, unless it shows signs of a rare event.
    if rarity and (rarity.shares.max() > _NEARLY_ALWAYS or not _has_loop(sim, signature)):
        draws = max(numbers // len(sample) // size * size, count)
    each_kind = _EACH_KIND * max(numbers / _USUAL_NUMBERS, 1)

    def sifted(number: int) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, np.ndarray]:
        keys, noise = _piece(key, number, sim, dtype, size) if number else first
        places, reach = number * size + np.arange(size), np.zeros(size)
        if rarity:
            shares = [rarity(*it) for it in enumerate(as_columns(noise, size))]
            reach = each_kind / len(shares) / np.maximum(np.min(shares, axis=0), 0.1 / size)
        kept = np.flatnonzero(places < np.clip(reach, count, draws))
        return take((keys, noise, places, reach), kept)

    pieces = concurrently(sifted, range(-(-draws // size)), count_threads(sim))
    keys, noise, places, reach = concatenate(pieces)
    return Pool(keys, noise, places, reach, count, draws)


def as_columns(arrays: list[np.ndarray], rows: int) -> np.ndarray:
    """Return (columns, rows) of finite floats. Raw random bits say nothing, and are left out."""
    parts = [it.reshape(rows, -1).T for it in arrays if not holds_key([it])]
    columns = np.concatenate([np.zeros((0, rows)), *parts], dtype=float)
    return (
        columns if np.isfinite(columns.sum()) else np.nan_to_num(columns, False, 0, 1e100, -1e100)
    )


def holds_key(noise: list[np.ndarray]) -> bool:
    """Whether some draws are made from raw bits, after the state is known."""
    return any(it.dtype in (np.uint32, np.uint64) for it in noise)


def _has_loop(sim: Simulator, signature: Signature) -> bool:
    arguments = jax.eval_shape(jax.random.key, 0), LEVEL, signature.state, signature.action
    return "while[" in str(jax.make_jaxpr(lambda *it: sim.step(*it))(*arguments))


def _piece(
    key: jax.Array, number: int, sim: Simulator, dtype: np.dtype, count: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    keys, noise = _draw(key, np.int32(number), sim, dtype, count)
    return np.asarray(keys), list(map(np.asarray, noise))


@compiled("dtype", "count", level=1)
def _draw(
    key: jax.Array, number: np.int32, sim: Simulator, dtype: np.dtype, count: int
) -> tuple[jax.Array, Noise]:
    draw = split_step(sim, find_signature(sim, dtype)).draw
    keys = jax.random.split(jax.random.fold_in(key, number), count)
    return jax.random.key_data(keys), jax.vmap(draw)(keys)
