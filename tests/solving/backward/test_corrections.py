import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.solving.backward.corrections import extrapolate, remove_drift
from jaxrl_recover.solving.backward.features import unscaled_features
from jaxrl_recover.solving.backward.model import join
from jaxrl_recover.solving.backward.states import Trajectories
from jaxrl_recover.solving.backward.values import blank_level
from tests.solving.backward.support import FLOAT, rng


@given(st.floats(0.01, 0.999))
def test_a_geometric_tail_is_summed(ratio):
    terms = [np.array([3.0, -1.0]) * (1 - ratio**power) for power in (1, 2, 3)]
    np.testing.assert_allclose(terms[2] + extrapolate(*terms, np.ones(2), 0.9999), [3, -1])


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("endless", [False, True])
def test_drift_is_removed_and_a_few_failed_episodes_do_not_count(endless, terminates):
    """Each step earns 1 at a discount of a half, and the values are a tenth too high."""
    true = np.full(8, 2.0) if endless else 2 - 0.5 ** np.arange(8)[::-1]
    levels = join([blank_level(rng(), 1, 2, 2, FLOAT, FLOAT)] * 8)
    levels = levels._replace(middle=1.1 * true, bounds=1.1 * np.c_[true, true])
    seen, running, rewards = np.zeros((8, 10, 1)), np.ones((8, 10), bool), np.ones((8, 10))
    rewards[-2, :3] = -1000
    played = Trajectories(None, seen, running, None, rewards, running)
    found = remove_drift(levels, unscaled_features((0,), seen[0]), played, 0.5, endless, terminates)
    kept = slice(1 if endless else None)
    np.testing.assert_allclose(np.c_[found.middle, found.bounds][kept].T, [true[kept]] * 3)
