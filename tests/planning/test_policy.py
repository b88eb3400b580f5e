import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.planning.policy import ascend, best_action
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


@pytest.mark.parametrize("form", ["plain", "looped", "bent"])
def test_the_argmax_on_many_features_is_the_best_corner_if_they_are_affine(form):
    rng = np.random.default_rng(0)
    state, network = rng.normal(size=38), rr.Network([1, 1, 1], rng.normal(size=(3, 40)))

    def features(h, state, action):
        if form == "looped":
            action = jax.lax.fori_loop(0, h, lambda _, it: 2 * it, action)
        return jnp.concatenate([state, 5 * action ** (3 if form == "bent" else 1)])

    sim = rr.Simulator(
        horizon=2,
        actions=rr.Box([-1, -1], [1, 1]),
        features=features,
        step=lambda key, h, state, action: (0.0, state),
        reset=lambda key: state,
        affine=True,
    )
    arguments = jax.random.key(0), sim, rr.TwoLayer(3), jnp.float64, network
    found = jax.jit(lambda h: best_action(*arguments, h, state))(1)
    corners = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
    best = corners[np.argmax([network(features(1, state, it)) for it in corners])]
    assert found.exact == (form != "bent")
    assert form == "bent" or np.array_equal(found.action, best)
