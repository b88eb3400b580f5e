"""Importance sampling that can be stratified, for the futures of the concave bound.

The keys come from a defensive mixture of a pool's own law and one that favours rare outcomes,
so no likelihood ratio is much above 1. They are sorted by their noise, so that a stratified
random word picks a stratified draw.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxrl_recover.mdp.pool import as_columns
from jaxrl_recover.mdp.rare_outcomes import RareDraws
from jaxrl_recover.numerics.scenarios import resample
from jaxrl_recover.solving.importance import REPLICATES

_INDEX_BITS = 16


class Mixture(NamedTuple):
    """Equally likely keys from each independent part of a pool, with their likelihood ratios."""

    keys: UInt32[Array, "replicates n 2"]
    ratios: Float[Array, "replicates n"]

    @classmethod
    def of(
        cls, rng: np.random.Generator, rare: RareDraws, share: float, dtype: np.dtype
    ) -> "Mixture":
        """Return the mixture in which this share of the keys is chosen for its importance."""
        pool, weights, rows, ratios = rare.pool, rare.pool.weights, [], []
        columns = np.vstack([rare.importance, as_columns(pool.noise, len(pool))])
        for part in pool.parts(REPLICATES):
            part = part[np.lexsort(columns[:, part])]
            chances = weights[part] / weights[part].sum()
            favoured = chances * rare.importance[part]
            favoured = favoured / favoured.sum() if favoured.any() else chances
            mixed = (1 - share) * chances + share * favoured
            picks = resample(mixed, 2**_INDEX_BITS, rng.random())
            rows.append(part[picks])
            ratios.append(chances[picks] / mixed[picks])
        return cls(*jax.device_put((pool.keys[np.array(rows)], np.array(ratios, dtype))))

    def pick(
        self, words: UInt32[Array, " n"], paths: Int[Array, " n"]
    ) -> tuple[jax.Array, Float[Array, " n"]]:
        """Return the key and the ratio that each random word picks, from its path's replicate."""
        at = paths % REPLICATES, (words >> (32 - _INDEX_BITS)).astype(jnp.int32)
        return jax.random.wrap_key_data(self.keys[at]), self.ratios[at]
