import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.planning.policy import ascend
from tests.support import KEY

PEAK = np.array([3.0, -4.0])


@pytest.mark.parametrize(
    ("actions", "best"),
    [(rr.Unbounded(2), PEAK), (rr.Ball(2), PEAK / 5), (rr.Box(-1, [5, 5]), [3, -1])],
)
def test_finds_the_nearest_point_to_a_peak(actions, best):
    found = ascend(KEY, lambda action: -jnp.sum((action - PEAK) ** 2), actions, float)
    np.testing.assert_allclose(found.action, best, atol=1e-6)
    assert found.bounded
    assert not found.exact


def test_finds_the_highest_of_several_peaks():
    found = ascend(KEY, lambda action: jnp.sinc(3 * action[0] - 1.5), rr.Box(-2, 2), float)
    np.testing.assert_allclose(found.action, [0.5], atol=1e-6)
