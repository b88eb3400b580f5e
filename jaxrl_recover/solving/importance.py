"""Importance sampling of a step's keys, so that bounds and gradients meet rare outcomes often."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.mdp.rare_outcomes import RareDraws
from jaxrl_recover.numerics.scenarios import resample

REPLICATES = 16  # Independent parts of the pool. Their differences show its sampling error.
PERIOD = 4  # One in so many draws of an expectation is a rare one.


class Proposal(NamedTuple):
    """For each replicate, keys of two kinds: the usual, and the rare.

    The mean of `shares` times any function of `keys` is that kind's part of the function's mean.
    """

    keys: jax.Array  # (replicates, 2, n, 2)
    shares: jax.Array  # (replicates, 2, n)

    @classmethod
    def of(
        cls, rng: np.random.Generator, rare: RareDraws, dtype: np.dtype, count: int = 2**15
    ) -> "Proposal":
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
        self, keys: jax.Array, paths: jax.Array, rare: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For each path and its own key, return a key of the wanted kind and its share."""
        picks = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys)
        picks %= self.shares.shape[-1]
        at = paths % REPLICATES, rare.astype(jnp.int32), picks.astype(jnp.int32)
        return jax.random.wrap_key_data(self.keys[at]), self.shares[at]

    def draw_mixed(
        self, keys: jax.Array, paths: jax.Array, chance: jax.Array | float
    ) -> tuple[jax.Array, jax.Array]:
        """Return a key for each path, which is rare with this chance, and its importance weight."""
        coins, picks = jax.vmap(jax.random.split, out_axes=1)(keys)
        rare = jax.vmap(lambda key: jax.random.bernoulli(key, chance))(coins)
        drawn, shares = self.draw(picks, paths, rare)
        return drawn, shares / jnp.where(rare, chance, 1 - chance)
