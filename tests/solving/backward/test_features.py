import numpy as np
import pytest

from jaxrl_recover.solving.backward.features import Moves, choose_view
from tests.support import gaussian


def view_for(x, rewards, changes=None):
    actions = np.arange(len(x)) % 2
    changes = np.roll(x, 1, axis=0) - x if changes is None else changes
    moves = Moves(x, actions, rewards, changes)
    return choose_view(x, np.ptp(x, axis=0) > 0, moves, moves)


def test_alike_entries_keep_their_places_if_an_action_picks_one():
    x, served = gaussian(0, 3000, 2), np.eye(2)[np.arange(3000) % 2]
    view = view_for(x, -x.max(axis=1), gaussian(1, 3000, 2) - served)
    assert view.ranks and view.plain == (0, 1)


def test_an_entry_that_is_clipped_to_one_turn_is_no_angle():
    x = np.clip(3 * gaussian(0, 3000, 1), -np.pi, np.pi)
    assert view_for(x, x[:, 0], 0.1 * gaussian(1, 3000, 1)).angles == ()


@pytest.mark.parametrize("side", [1, -1])
def test_a_payoff_on_the_extreme_of_alike_entries_gets_their_order_statistics(side):
    x = 0.3 * gaussian(0, 3000, 20)
    view = view_for(x, np.maximum((side * x).max(axis=1) - 0.5, 0))
    np.testing.assert_array_equal(view.unscaled(x).T, -np.sort(-side * x, axis=1)[:, :8])


def test_unlike_entries_keep_their_identity():
    x = gaussian(0, 3000, 3) * [0.1, 0.3, 0.5]
    inputs = np.asarray(view_for(x, x.max(axis=1)).unscaled(x)).T
    np.testing.assert_array_equal(inputs[:, :3], x)
    np.testing.assert_allclose(inputs[:, 6], x.std(axis=0)[x.argmax(axis=1)])


@pytest.mark.parametrize("turns", [1, 7])
def test_an_angle_is_found_wrapped_or_not(turns):
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2)) * [turns * np.pi, 8]
    view = view_for(x, np.cos(x[:, 0]) - 0.01 * x[:, 1] ** 2)
    assert (view.angles, view.plain) == ((0,), (1,))


@pytest.mark.parametrize(
    "reward",
    [lambda x: np.maximum(x.mean(axis=1), 0), lambda x: x[:, 0] ** 2, lambda x: 0 * x[:, 0]],
)
def test_other_rewards_leave_the_entries_as_they_are(reward):
    x = 3 * gaussian(0, 3000, 5)
    np.testing.assert_array_equal(view_for(x, reward(x)).unscaled(x).T, x)
