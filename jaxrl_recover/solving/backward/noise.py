"""The noise that each state is stepped with: weighted scenarios, or else plain draws."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.simulator import Signature, Simulator
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.scenarios import draw_pool, merge_equal, stratify

Draws: TypeAlias = list[np.ndarray]
"""A step's noise, with one draw a row."""

_POOL_NUMBERS, _ROWS_A_CALL = 2**20, 2**13
_FEW_OUTCOMES = 128
_FEW_ENTRIES = 16  # With more, strata are no better than plain draws.


class Scenario(NamedTuple):
    """Within each replicate, the weighted sum over scenarios is an unbiased mean."""

    replicate: int
    weight: float
    noise: Callable[[], Draws]  # A row for each state. It is made when needed, to save memory.


class NoiseSource:
    """A pool of draws of a step's noise, and what it shows.

    Attributes:
        entries: The numbers in one draw.
        outcomes: How many distinct draws there are, or None if they are many.
        pooled: Scenarios come from the pool. Otherwise each is drawn afresh.
    """

    def __init__(
        self, rng: np.random.Generator, sim: Simulator, signature: Signature, weighted: bool = True
    ) -> None:
        self._sim, self._dtype = sim, signature.dtype
        shapes = jax.eval_shape(split_step(sim, signature).draw, jax.eval_shape(jax.random.key, 0))
        self.entries: int = sum(it.size for it in shapes)
        self.outcomes: int | None = 1
        self.pooled, self.pool = False, list[np.ndarray]()
        self._strata: dict[int, list[np.ndarray]] = {}
        if not self.entries:
            return
        self._rows = int(np.clip(_POOL_NUMBERS // self.entries, 1, _ROWS_A_CALL))
        self.pool, self.outcomes = self._fresh(rng, self._rows), None
        few = merge_equal(self.pool).max() < min(_FEW_OUTCOMES, self._rows // 8)
        has_keys = any(it.dtype == np.uint32 for it in shapes)
        if few or (self.entries <= _FEW_ENTRIES and not has_keys):
            self.pool, self.pooled = self._fresh(rng, _POOL_NUMBERS // self.entries), weighted
        if few:
            _, self._firsts, self._counts = np.unique(
                merge_equal(self.pool), return_index=True, return_counts=True
            )
            self.outcomes = len(self._firsts)

    def draw(self, rng: np.random.Generator, count: int) -> Draws:
        """Return `count` consecutive rows of the pool, from a random place in it."""
        rows = rng.integers(2**31) + np.arange(count)
        return [it.take(rows % len(it), axis=0) for it in self.pool]

    def is_exact(self, draws: int) -> bool:
        """Return whether so many scenarios can cover every distinct draw."""
        return self.pooled and self.outcomes is not None and self.outcomes <= draws

    def scenarios(self, rng: np.random.Generator, count: int, draws: int) -> list[Scenario]:
        """Return at most `draws` scenarios for `count` states.

        If they cannot cover every distinct draw, they form two independent replicates, in each of
        which every state has its own random member of each stratum.
        """
        if self.is_exact(draws):
            return [
                Scenario(0, share, partial(take, self.pool, np.full(count, row)))
                for row, share in zip(self._firsts, self._counts / self._counts.sum(), strict=True)
            ]
        half = draws // 2
        if not self.pooled:
            return [
                Scenario(number // half, 1 / half, partial(self._fresh, child, count))
                for number, child in enumerate(rng.spawn(2 * half))
            ]
        if half not in self._strata:
            labels = stratify(self.pool, half)
            self._strata[half] = [np.flatnonzero(labels == it) for it in range(labels.max() + 1)]
        size = len(self.pool[0])
        return [
            Scenario(replicate, len(rows) / size, partial(take, self.pool, rng.choice(rows, count)))
            for replicate in (0, 1)
            for rows in self._strata[half]
        ]

    def _fresh(self, rng: np.random.Generator, count: int) -> Draws:
        keys = map(jax.random.key, rng.integers(2**31, size=-(-count // self._rows)).tolist())
        pieces = [draw_pool(key, self._sim, self._dtype, self._rows) for key in keys]
        return [np.concatenate(parts)[:count] for parts in zip(*pieces, strict=True)]
