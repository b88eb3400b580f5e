"""Importance sampling of a step's keys, so that bounds and gradients meet rare outcomes often."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from jaxrl_recover.mdp.rare_outcomes import RareDraws
from jaxrl_recover.numerics.scenarios import resample

REPLICATES = 16  # The pool has so many independent parts, whose differences show its error.
PERIOD = 4  # One in so many draws of an expectation is a rare one.


class Proposal(NamedTuple):
    """A proposal distribution that holds, for each replicate, usual keys and rare keys.

    The mean of `shares` times any function of `keys` is that kind's part of the function's mean.
    """

    keys: UInt32[Array, "replicates 2 count bits"]
    shares: Float[Array, "replicates 2 count"]

    @classmethod
    def of(
        cls, rng: np.random.Generator, rare: RareDraws, dtype: np.dtype, count: int = 2**15
    ) -> "Proposal":
        """Resample `count` keys of each kind for each replicate, the rare by their importance."""
        pool, weights = rare.pool, rare.pool.weights
        rows, shares = np.zeros((REPLICATES, 2, count), int), np.zeros((REPLICATES, 2, count))
        for number, part in enumerate(pool.parts(REPLICATES)):
            for kind, favour in enumerate((rare.importance[part] == 0, rare.importance[part])):
                if (odds := weights[part] * favour).any():
                    picks = resample(odds, count, rng.random())
                    rows[number, kind] = part[picks]
                    shares[number, kind] = odds.sum() / favour[picks] / weights[part].sum()
        return cls(*jax.device_put((pool.keys[rows], shares.astype(dtype))))

    def draw(
        self, keys: Key[Array, " n"], paths: Int[Array, "..."], rare: Bool[Array, "..."]
    ) -> tuple[Key[Array, " n"], Float[Array, " n"]]:
        """Return a key of the wanted kind for each path, from its replicate, and its share."""
        picks = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys)
        picks %= self.shares.shape[-1]
        at = paths % REPLICATES, rare.astype(jnp.int32), picks.astype(jnp.int32)
        return jax.random.wrap_key_data(self.keys[at]), self.shares[at]

    def draw_mixed(
        self, keys: Key[Array, " n"], paths: Int[Array, " n"], chance: Float[Array, ""] | float
    ) -> tuple[Key[Array, " n"], Float[Array, " n"]]:
        """Return a key for each path, which is rare with this chance, and its importance weight."""
        coins, picks = jax.vmap(jax.random.split, out_axes=1)(keys)
        rare = jax.vmap(lambda key: jax.random.bernoulli(key, chance))(coins)
        drawn, shares = self.draw(picks, paths, rare)
        return drawn, shares / jnp.where(rare, chance, 1 - chance)
