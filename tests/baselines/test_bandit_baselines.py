import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY
from tests.viol.watching import Watched


def test_zero_order_ascent_follows_its_formula_to_the_maximum():
    peak = np.array([0.3, -0.2, 2.0])
    reward = Watched(lambda a: -np.sum((a - peak) ** 2))
    options = {"rounds": 600, "rate": 0.2, "patience": 2}
    run = rr.baselines.zero_order_ascent(KEY, reward, rr.Box(-np.ones(3), 1), **options)
    points, values, alpha = np.array(reward.points), np.array(reward.values), 0.01 / 3**0.5
    slopes, directions = np.diff(values)[::2] / alpha, np.diff(points, axis=0)[::2] / alpha
    moves = (0.2 / (1 + np.arange(600) / 6) / 3 * slopes)[:, None] * directions
    np.testing.assert_allclose(points[2::2], np.clip(points[::2] + moves, -1, 1)[:-1], atol=1e-9)
    np.testing.assert_allclose(run.action, [0.3, -0.2, 1], atol=0.1)
    assert (run.queries, run.status) == (len(points), rr.Status.UNREFINED)
    assert np.abs(points).max() <= 1

    with pytest.warns(rr.RecoveryWarning, match="NON_FINITE"):
        failing = Watched(np.sum, fails_at=5)
        run = rr.baselines.zero_order_ascent(KEY, failing, rr.Box(-np.ones(3), 1), **options)
    assert (run.rounds, run.queries) == (2, 6)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-4])
def test_ucb_plays_the_most_promising_model_that_is_left(unit):
    reward = Watched(lambda a: unit * a[2])
    run = rr.baselines.model_ucb(
        KEY, reward, jnp.dot, unit * np.diag([2, 3, 1, 0.5]), rr.Ball(4), rounds=4
    )
    np.testing.assert_allclose(reward.points, np.eye(4)[[1, 0, 2, 2]], atol=1e-6)
    assert run.queries == run.rounds == 4
    assert run.queries_to_reach(0.9 * unit) == 3


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Ball or Box"):
        rr.baselines.model_ucb(KEY, np.sum, jnp.dot, np.eye(2), rr.Unbounded(2), rounds=1)
    with pytest.raises(ValueError, match="rate must be positive"):
        rr.baselines.zero_order_ascent(KEY, np.sum, rr.Ball(2), rounds=1, rate=0)
