"""The noise that each state is stepped with: weighted scenarios, or else plain draws."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.pool import DRAWS_A_CALL, Pool, draw_noise, draw_pool, holds_key
from jaxrl_recover.mdp.rare_outcomes import Situations, find_rare, sized_work
from jaxrl_recover.mdp.simulator import Signature, Simulator
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.scenarios import merge_equal, resample, stratify_apart

Draws: TypeAlias = list[np.ndarray]
"""A step's noise, with one draw a row."""

_POOL_NUMBERS, _SIFTED_NUMBERS, _SEARCH_STEPS = 2**20, 2**22, 2**21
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
        plain: Independent draws of equal weight.
    """

    def __init__(
        self, rng: np.random.Generator, sim: Simulator, signature: Signature, weighted: bool = True
    ) -> None:
        self._sim, self._signature, self._weighted = sim, signature, weighted
        shapes = jax.eval_shape(split_step(sim, signature).draw, jax.eval_shape(jax.random.key, 0))
        self.entries: int = sum(it.size for it in shapes)
        self.outcomes: int | None = 1
        self.pooled, self.plain = False, list[np.ndarray]()
        self._importance, self._rare = np.zeros(0), np.zeros(0, int)
        self._strata: dict[int, tuple[np.ndarray, list[np.ndarray]]] = {}
        if not self.entries:
            return
        count = max(_POOL_NUMBERS // self.entries, 1)
        self._rows, key = min(count, DRAWS_A_CALL), jax.random.key(int(rng.integers(2**31)))
        pool = draw_pool(key, sim, signature, count, _SIFTED_NUMBERS)
        self.plain, self.outcomes = take(pool.noise, slice(count)), None
        if merge_equal(take(self.plain, slice(self._rows))).max() < min(
            _FEW_OUTCOMES, self._rows // 8
        ):
            labels = merge_equal(pool.noise)
            self._firsts = np.unique(labels, return_index=True)[1]
            self._chances, self.outcomes = np.bincount(labels, pool.weights), len(self._firsts)
        narrow = self.entries <= _FEW_ENTRIES and not holds_key(pool.noise)
        self.pooled = weighted and (narrow or self.outcomes is not None)
        self._whole = pool.noise
        self._use(pool, np.zeros(len(pool)))

    def seek_rare_outcomes(self, rng: np.random.Generator, at: Situations, most: float) -> int:
        """Give any rare outcomes their own strata. Return the steps taken, at most `most`."""
        if self.outcomes == 1 or not self._weighted:
            return 0
        work = int(min(sized_work(_SEARCH_STEPS, self._signature), most))
        rare = find_rare(rng, self._sim, self._signature, self._pool, at, work)
        if rare.importance.any():
            self.pooled = True
            self._use(rare.pool, rare.importance)
            odds = rare.importance * self._weights
            self._rare = resample(odds, DRAWS_A_CALL)
        return rare.steps

    def draw(self, rng: np.random.Generator, count: int, rare: float = 0.0) -> Draws:
        """Return `count` consecutive plain draws. Any rare ones replace the share `rare`."""
        rows = rng.integers(2**31) + np.arange(count)
        drawn = [it.take(rows % len(it), axis=0) for it in self.plain]
        if rare and len(self._rare):
            places = np.flatnonzero(rng.random(count) < rare)
            for leaf, other in zip(
                drawn, take(self._pool.noise, rng.choice(self._rare, len(places))), strict=True
            ):
                leaf[places] = other
        return drawn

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
                Scenario(0, share, partial(take, self._whole, np.full(count, row)))
                for row, share in zip(self._firsts, self._chances, strict=True)
            ]
        half = draws // 2
        if not self.pooled:
            return [
                Scenario(number // half, 1 / half, partial(self._fresh, child, count))
                for number, child in enumerate(rng.spawn(2 * half))
            ]
        noise, weights = self._pool.noise, self._weights
        if half not in self._strata:
            columns = [it for it in noise if not holds_key([it])] or noise
            labels = stratify_apart(columns, half, weights, self._importance)
            self._strata[half] = np.bincount(labels, weights), _members(labels, weights)
        return [
            Scenario(replicate, share, partial(take, noise, rng.choice(rows, count)))
            for replicate in (0, 1)
            for share, rows in zip(*self._strata[half], strict=True)
        ]

    def _use(self, pool: Pool, importance: np.ndarray) -> None:
        self._pool, self._weights, self._importance = pool, pool.weights, importance

    def _fresh(self, rng: np.random.Generator, count: int) -> Draws:
        keys = map(jax.random.key, rng.integers(2**31, size=-(-count // self._rows)).tolist())
        pieces = [draw_noise(key, self._sim, self._signature.dtype, self._rows) for key in keys]
        return [np.concatenate(parts)[:count] for parts in zip(*pieces, strict=True)]


def _members(labels: Int[np.ndarray, " n"], weights: Float[np.ndarray, " n"]) -> list[np.ndarray]:
    """Return each stratum's rows, repeated in proportion to their weights."""
    strata = [np.flatnonzero(labels == it) for it in range(labels.max() + 1)]
    return [rows[resample(weights[rows], max(len(rows), DRAWS_A_CALL))] for rows in strata]
