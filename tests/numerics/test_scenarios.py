import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.numerics.scenarios import merge_equal, pick_members, stratify, stratify_apart

SEEDS = st.integers(0, 10**6)


@given(SEEDS)
def test_rows_share_a_class_exactly_if_they_are_equal(seed):
    rng = np.random.default_rng(seed)
    numbers, flags = rng.integers(-2, 2, (200, 2)), rng.random(200) < 0.5
    labels, rows = merge_equal([numbers, flags, numbers / 4]), np.column_stack([numbers, flags])
    np.testing.assert_array_equal(labels[:, None] == labels, (rows[:, None] == rows).all(axis=2))


@given(SEEDS)
def test_a_rare_outlier_gets_a_stratum_of_its_own(seed):
    draws = np.random.default_rng(seed).poisson(2, 5000)
    draws[17] = 10**4
    labels = stratify([draws], 4)
    assert labels.max() == 3 and np.flatnonzero(labels == labels[17]).tolist() == [17]


def test_a_stratified_mean_is_unbiased_and_far_steadier_than_a_plain_one():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=20_000)
    payoffs, labels = np.maximum(draws - 0.5, 0), stratify([draws], 32)
    means = payoffs[pick_members(rng, labels, 4000)] @ np.bincount(labels) / len(labels)
    assert abs(means.mean() - payoffs.mean()) < 4 * means.std() / 4000**0.5
    assert means.var() < payoffs.var() / 32 / 50


def test_weighted_strata_keep_important_rows_apart_and_the_mean_unbiased():
    rng = np.random.default_rng(0)
    draws, weights = rng.random(2000), rng.dirichlet(np.ones(2000))
    rare = np.abs(draws - 0.3) < 0.01
    labels, payoffs = stratify_apart([draws], 8, weights, 1.0 * rare), draws - 1000 * rare
    assert labels.max() == 7 and set(labels[rare]).isdisjoint(labels[~rare])
    means = payoffs[pick_members(rng, labels, 4000, weights)] @ np.bincount(labels, weights)
    assert abs(means.mean() - payoffs @ weights) < 4 * means.std() / 4000**0.5 < 0.002
