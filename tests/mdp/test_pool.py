"""Pools and the search for rare outcomes, against chances that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.pool import Rarity, draw_pool
from jaxrl_recover.mdp.rare_outcomes import RareSearch, Situations, find_rare
from jaxrl_recover.mdp.simulator import find_signature
from tests.support import KEY

pytestmark = [pytest.mark.optimized, pytest.mark.slow]


def step(key, h, place, action):
    """At place 40 the reward is rarely -1000. Place 7 rarely leads to -1, and any other to 0."""
    luck = jax.random.uniform(key)
    lost = luck < 1e-4 * (place == 40)
    return luck - 1000 * lost, -1 * (1 - luck < 2e-4 * (place == 7))


SIM = rr.Simulator(horizon=1, actions=rr.Finite([0]), step=step, reset=lambda key: 0)


@pytest.fixture(scope="module")
def pool():
    return draw_pool(KEY, SIM, find_signature(SIM, float), 2**14, 2**22)


@pytest.mark.parametrize("most", [10**6, 16_000])
def test_a_small_pool_has_the_tails_of_millions_of_draws(pool, most):
    pool = pool.thinned(most)
    luck, weights = pool.noise[0], pool.weights
    assert len(pool) <= min(most, 50_000) and pool.draws >= 2**20
    for chance in (0.5, 1e-2, 1e-4):
        assert weights @ (luck < chance) == pytest.approx(chance, rel=0.25)
        assert np.sum(luck < chance) > 100


def test_rare_rewards_and_states_are_found_at_one_place_among_many(pool):
    places = np.arange(48)
    at = Situations(np.zeros(48, np.int32), places, 0 * places)
    found = find_rare(np.random.default_rng(0), SIM, find_signature(SIM, float), pool, at, 2**19)
    luck = found.pool.noise[0]
    np.testing.assert_array_equal(found.importance > 0, (luck < 1e-4) | (1 - luck < 2e-4))
    assert found.steps <= 2**19


def test_a_rare_state_in_the_middle_of_a_choice_is_found_with_few_steps():
    def choose(key, h, place, action):
        edges = jnp.array([0.3, 0.3002, 0.7]) + place / 100
        return 0.0, jnp.searchsorted(edges, jax.random.uniform(key))

    sim = rr.Simulator(horizon=1, actions=rr.Finite([0]), step=choose, reset=lambda key: 0)
    signature, places = find_signature(sim, float), np.arange(16)
    at, pool = (
        Situations(np.zeros(16, np.int32), places, 0 * places),
        draw_pool(KEY, sim, signature, 2**18),
    )
    found = find_rare(np.random.default_rng(0), sim, signature, pool, at, 2**17)
    luck, weights = found.pool.noise[0], found.pool.weights
    narrow = np.array([(luck > 0.3 + it / 100) & (luck <= 0.3002 + it / 100) for it in places])
    np.testing.assert_array_equal(found.importance > 0, narrow.any(axis=0))
    np.testing.assert_allclose(narrow @ weights, 2e-4, rtol=0.6)
    assert found.steps <= 2**17
    arguments = np.random.default_rng(0), sim, signature, pool, at, 2**17
    without_bisection = find_rare(*arguments, RareSearch(most_bisected=0))
    assert np.count_nonzero(without_bisection.importance) < np.count_nonzero(found.importance)


def test_a_rare_value_between_common_ones_is_rare():
    rarity = Rarity.of(np.repeat([[0.0, 1.0, 2.0]], [500, 1, 499], axis=1))
    np.testing.assert_allclose(rarity(0, jnp.array([-1, 0, 1, 2, 3])), [0, 0.5, 0.001, 0.499, 0])
