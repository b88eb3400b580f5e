from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.planning.checks import is_falsely_affine
from jaxrl_recover.planning.policy import ascend, best_action
from tests.support import KEY

PEAK = np.array([3.0, -4.0])


def climb(objective, actions):
    return jax.jit(lambda key: ascend(key, objective, actions, float))(KEY)


@pytest.mark.parametrize(
    ("actions", "best"),
    [(rr.Unbounded(2), PEAK), (rr.Ball(2), PEAK / 5), (rr.Box(-1, [5, 5]), [3, -1])],
)
def test_finds_the_nearest_point_to_a_peak(actions, best):
    found = climb(lambda action: -jnp.sum((action - PEAK) ** 2), actions)
    np.testing.assert_allclose(found.action, best, atol=1e-6)
    assert found.bounded
    assert not found.exact


def test_finds_the_highest_of_several_peaks():
    found = climb(lambda action: jnp.sinc(3 * action[0] - 1.5), rr.Box(-2, 2))
    np.testing.assert_allclose(found.action, [0.5], atol=1e-6)


@pytest.mark.slow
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


@pytest.mark.slow
def test_features_that_clip_the_action_to_its_ball_are_affine():
    def clipped(h, state, action):
        return jnp.append(state, action / jnp.maximum(1, jnp.linalg.norm(action)))

    sim = rr.Simulator(
        horizon=1,
        dim=3,
        actions=rr.Ball(2),
        features=clipped,
        step=lambda *_: (0.0, 1.0),
        reset=lambda _: 1.0,
        affine=True,
    )

    @jax.jit
    def run(key):
        actions = jax.vmap(sim.actions.sample)(jax.random.split(key, 1000))
        refuted = jax.vmap(partial(is_falsely_affine, sim, 0, 1.0))(actions).any()
        network = rr.Network([1], [[1, 1, -1]])
        return refuted, best_action(key, sim, rr.TwoLayer(1), float, network, 0, 1.0)

    refuted, found = run(KEY)
    assert found.exact and not refuted
    np.testing.assert_allclose(found.action, np.array([1, -1]) / 2**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ascent_sees_a_ridge_that_rises_for_ever(dtype):
    def ridge(a):
        return 0.1 * (a[0] + a[1]) - (a[0] - a[1]) ** 2

    run = jax.jit(jax.vmap(lambda key: ascend(key, ridge, rr.Unbounded(2), dtype)))
    assert not run(jax.random.split(KEY, 16)).bounded.any()


@pytest.mark.parametrize(("sign", "best"), [(1, None), (-1, [0, 1000])])
def test_an_action_that_moves_its_feature_little_still_counts(sign, best):
    model = rr.DensePolynomial(np.float32([0, 0, 1 - sign, -1, 0, sign]), 2, 2)
    offset, slope = np.zeros(2, "float32"), np.diag(np.float32([1, 1e-3]))
    found = jax.jit(rr.Polynomial(2).maximize)(model, offset, slope, rr.Unbounded(2))
    assert found.bounded == (best is not None)
    np.testing.assert_allclose(found.action, best or [0, 0], rtol=1e-5)
