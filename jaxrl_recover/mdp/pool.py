"""A weighted pool of a step's noise, which holds the unusual draws of millions of keys.

A usual draw is kept only if it is among the first few. The rarer a draw, the longer its like are
looked for, and the less each weighs (Horvitz and Thompson 1952). This takes no simulator steps.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real, Shaped

from jaxrl_recover._jax import compiled, concurrently
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, count_threads, find_signature
from jaxrl_recover.mdp.traced import has_loop
from jaxrl_recover.numerics.arrays import concatenate, take

DRAWS_A_CALL = 2**13
_BINS, _FEW_VALUES = 4096, 256


@dataclasses.dataclass(frozen=True)
class PoolSettings:
    """How a pool looks for unusual draws.

    Attributes:
        each_kind: About how many draws are kept of each rare value, or of each octave of a tail.
        usual_numbers: Out of more random numbers than these, more are kept in proportion.
        most_columns: Noise with more entries is not searched, since most draws are unusual in one.
        nearly_always: A value with a larger share than this is a sign of a rare event.
    """

    each_kind: int = 2048
    usual_numbers: int = 2**22
    most_columns: int = 16
    nearly_always: float = 0.98


_DEFAULTS = PoolSettings()


class Rarity(NamedTuple):
    """How rare a number is in each column of a sample.

    That is the share of the sample beyond it, or in a column of few values, the share equal to it.
    """

    low: Float[np.ndarray, " columns"]
    scale: Float[np.ndarray, " columns"]
    shares: Float[np.ndarray, "columns bins"]  # The first and the last bin are outside the sample.
    discrete: Bool[np.ndarray, " columns"]

    @classmethod
    def of(cls, columns: Float[np.ndarray, "columns n"]) -> "Rarity":
        """Return the rarities that a sample shows, given a row for each of its columns."""
        low, span = columns.min(axis=1), np.ptp(columns, axis=1)
        span = np.where(span > 0, span, np.maximum(1e-6 * np.abs(low), 1e-30))
        discrete = np.array(
            [len(np.unique(column)) <= min(_FEW_VALUES, len(column) / 8) for column in columns]
        )
        blank = cls(low, (_BINS - 3) / span, low, discrete)
        bins = (blank._bins(number, column) for number, column in enumerate(columns))
        counts = np.array([np.bincount(places, minlength=_BINS) for places in bins])
        tails = np.minimum(counts.cumsum(axis=1), counts[:, ::-1].cumsum(axis=1)[:, ::-1])
        return blank._replace(shares=np.where(discrete[:, None], counts, tails) / columns.shape[1])

    def __call__(
        self, number: int, values: Real[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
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
        keys: The bits of each draw's key.
        noise: What `step` computes from those alone.
        numbers: Each one's place among all the draws.
        reach: A draw as rare as this one is kept if its place is below this.
        whole: Every draw is kept up to this place.
        draws: How many were made.
    """

    keys: Shaped[np.ndarray, "n 2"]
    noise: list[np.ndarray]
    numbers: Int[np.ndarray, " n"]
    reach: Float[np.ndarray, " n"]
    whole: int
    draws: int

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def weights(self) -> Float[np.ndarray, " n"]:
        """Return the draws' weights, which add up to 1 and give an unbiased mean."""
        weights = 1 / np.clip(self.reach, self.whole, self.draws)
        return weights / weights.sum()

    def parts(self, count: int) -> list[np.ndarray]:
        """Return the rows of `count` independent samples."""
        return [np.flatnonzero(self.numbers % count == part) for part in range(count)]

    def thinned(self, most: int, spared: Sequence[np.ndarray] = ()) -> "Pool":
        """Return a pool of at most `most` draws. Up to an eighth of them are unusual.

        Half of those places are shared among the `spared` sets of rows.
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
    pieces = [_piece(key, number, sim, dtype, size)[1] for number in range(-(-count // size))]
    return [array[:count] for array in concatenate(pieces)]


def draw_pool(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    count: int,
    numbers: int = 0,
    settings: PoolSettings = _DEFAULTS,
) -> Pool:
    """Keep `count` draws, and the unusual among as many as hold `numbers` random numbers."""
    size, dtype = min(count, DRAWS_A_CALL), signature.dtype
    first = _piece(key, 0, sim, dtype, size)  # It compiles, which two threads would both do.
    sample, draws = as_columns(first[1], size), count
    rarity = Rarity.of(sample) if 0 < len(sample) <= settings.most_columns else None
    # A draw by rejection is too dear to make millions of, unless it shows signs of a rare event.
    has_rare_event = rarity and rarity.shares.max() > settings.nearly_always
    if rarity and (has_rare_event or not _step_has_loop(sim, signature)):
        draws = max(numbers // len(sample) // size * size, count)
    each_kind = settings.each_kind * max(numbers / settings.usual_numbers, 1)

    def sifted(number: int) -> tuple[np.ndarray, list[np.ndarray], np.ndarray, np.ndarray]:
        keys, noise = _piece(key, number, sim, dtype, size) if number else first
        places, reach = number * size + np.arange(size), np.zeros(size)
        if rarity:
            shares = [rarity(*pair) for pair in enumerate(as_columns(noise, size))]
            reach = each_kind / len(shares) / np.maximum(np.min(shares, axis=0), 0.1 / size)
        kept = np.flatnonzero(places < np.clip(reach, count, draws))
        return take((keys, noise, places, reach), kept)

    pieces = concurrently(sifted, range(-(-draws // size)), count_threads(sim))
    keys, noise, places, reach = concatenate(pieces)
    return Pool(keys, noise, places, reach, count, draws)


def as_columns(arrays: list[np.ndarray], rows: int) -> Float[np.ndarray, "columns rows"]:
    """Return the arrays' entries as finite floats, a row for each column. Raw bits are left out."""
    parts = [array.reshape(rows, -1).T for array in arrays if not holds_key([array])]
    columns = np.concatenate([np.zeros((0, rows)), *parts], dtype=float)
    return (
        columns if np.isfinite(columns.sum()) else np.nan_to_num(columns, False, 0, 1e100, -1e100)
    )


def holds_key(noise: list[np.ndarray]) -> bool:
    """Return whether the noise holds raw bits, which become draws once the state is known."""
    return any(array.dtype in (np.uint32, np.uint64) for array in noise)


def _step_has_loop(sim: Simulator, signature: Signature) -> bool:
    arguments = jax.eval_shape(jax.random.key, 0), LEVEL, signature.state, signature.action
    jaxpr = jax.make_jaxpr(lambda *given: sim.step(*given))(*arguments).jaxpr
    return any(map(has_loop, jaxpr.eqns))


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
