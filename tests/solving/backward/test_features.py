import numpy as np
import pytest

from jaxrl_recover.solving.backward.features import FeatureSearch
from tests.support import gaussian


def choose(x, rewards, invariant=True, **settings):
    actions, tests = np.arange(len(x)) % 2, [lambda entries: invariant] * 2
    return FeatureSearch(**settings).choose(x, np.ptp(x, axis=0) > 0, x, actions, rewards, *tests)


@pytest.mark.parametrize("side", [1, -1])
def test_a_payoff_on_the_extreme_of_symmetric_entries_gets_their_order_statistics(side):
    x = 0.3 * gaussian(0, 3000, 20)
    features = choose(x, np.maximum((side * x).max(axis=1) - 0.5, 0))
    np.testing.assert_array_equal(features.unscaled(x).T, -np.sort(-side * x, axis=1)[:, :8])


def test_without_symmetry_the_order_statistics_only_add_to_the_entries():
    x = gaussian(0, 3000, 3) * [0.1, 0.3, 0.5]
    inputs = choose(x, x.max(axis=1), invariant=False).unscaled_on_host(x).T
    np.testing.assert_array_equal(inputs[:, :4], np.c_[x, x.max(axis=1)])
    np.testing.assert_allclose(inputs[:, 6], x.std(axis=0)[x.argmax(axis=1)])


@pytest.mark.parametrize("turns", [1, 7])
@pytest.mark.parametrize(("invariant", "plain"), [(True, (1,)), (False, (0, 1))])
def test_an_angle_replaces_its_entry_only_if_turns_change_nothing(turns, invariant, plain):
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2)) * [turns * np.pi, 8]
    features = choose(x, np.cos(x[:, 0]) - 0.01 * x[:, 1] ** 2, invariant)
    assert (features.angles, features.plain) == ((0,), plain)


@pytest.mark.parametrize(
    "reward",
    [lambda x: np.maximum(x.mean(axis=1), 0), lambda x: x[:, 0] ** 2, lambda x: 0 * x[:, 0]],
)
def test_other_rewards_leave_the_entries_as_they_are(reward):
    x = 3 * gaussian(0, 3000, 5)
    np.testing.assert_array_equal(choose(x, reward(x)).unscaled(x).T, x)


def test_few_observations_get_an_indicator_each():
    x = (np.arange(800) % 8.0)[:, None]
    np.testing.assert_array_equal(choose(x, x[:, 0]).unscaled(x[:8])[1:], np.eye(8))
    assert choose(x, x[:, 0], indicators=False).table is None
