"""The concave bound's importance sampling, on a pool made by hand."""

import jax
import numpy as np
import pytest

from jaxrl_recover.bounds.mixture import Mixture
from jaxrl_recover.mdp.pool import Pool
from jaxrl_recover.mdp.rare_outcomes import RareDraws


def test_a_mixture_meets_rare_draws_often_and_in_order_and_keeps_the_mean():
    rng, count = np.random.default_rng(0), 2**14
    rows, rare = np.arange(count), np.arange(count) < 16  # Each replicate has one rare draw.
    noise, keys = np.where(rare, 1000, rng.random(count)), np.c_[rows, rows].astype(np.uint32)
    pool = Pool(keys, [noise], rows, np.zeros(count), count, count)
    mixture = Mixture.of(rng, RareDraws(pool, 1.0 * rare, 0), 0.1, np.dtype(float))
    words = np.arange(0, 2**32, 2**16, dtype=np.uint32)
    picked, ratios = jax.jit(Mixture.pick)(mixture, words, np.full(len(words), 19))
    drawn, ratios = noise[np.asarray(jax.random.key_data(picked))[:, 0]], np.asarray(ratios)
    assert np.all(np.diff(drawn) >= 0) and ratios.max() == pytest.approx(1 / 0.9)
    assert np.mean(drawn == 1000) == pytest.approx(0.1, abs=0.002)
    assert np.mean(ratios * drawn) == pytest.approx(noise[3::16].mean(), rel=1e-3)
