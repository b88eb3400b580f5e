"""Plans whose labels are matched, and which are wrong all the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.planning.policy import ascend
from tests.support import KEY

KEYS = jax.random.split(KEY, 16)


def one_level(reward, **changes):
    """The features are a scalar state and a scalar action. `reward` takes (key, state, action)."""
    sim = rr.Simulator(
        horizon=1,
        dim=2,
        actions=rr.Unbounded(1),
        features=lambda h, state, action: jnp.append(state, action),
        step=lambda key, h, state, action: (reward(key, state, jnp.sum(action)), state),
        reset=lambda key: jnp.float32(0),
        locate=lambda h, x: (x[0], x[1:]),
        affine=True,
    )
    return dataclasses.replace(sim, **changes)


def test_terminal_queries_are_drawn_again_and_too_many_are_reported():
    @jax.jit
    def run(key, width):
        sim = one_level(
            lambda _, s, a: 5 - s**2 - (a - 2) ** 2, terminal=lambda h, s: abs(s) > width
        )
        plan = rr.plan(key, sim, rr.Polynomial(2))
        return plan.status[0], plan.policy(0, 0.0)[0]

    for key in KEYS:
        np.testing.assert_allclose(run(key, 0.1), (rr.Status.EXACT, 2))
    assert run(KEY, 1e-9)[0] == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize(
    ("changes", "options"),
    [({"stochastic": True}, {"samples": 500}), ({"radius": 0.01}, {"dtype": "float32"})],
)
def test_a_curvature_that_is_only_error_bounds_nothing(changes, options):
    noise = 0.1 * ("stochastic" in changes)
    sim = one_level(
        lambda key, s, a: 1 + a + noise * jax.random.normal(key, (), a.dtype), **changes
    )
    run = jax.jit(lambda key: rr.plan(key, sim, rr.Polynomial(2), **options).status[0])
    assert all(run(key) == rr.Status.UNBOUNDED for key in KEYS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ascent_sees_a_ridge_that_rises_for_ever(dtype):
    def ridge(a):
        return 0.1 * (a[0] + a[1]) - (a[0] - a[1]) ** 2

    assert not jax.vmap(lambda key: ascend(key, ridge, rr.Unbounded(2), dtype).bounded)(KEYS).any()


@pytest.mark.parametrize(("sign", "best"), [(1, None), (-1, [0, 1000])])
def test_an_action_that_moves_its_feature_little_still_counts(sign, best):
    model = rr.DensePolynomial(np.float32([0, 0, 1 - sign, -1, 0, sign]), 2, 2)
    offset, slope = np.zeros(2, "float32"), np.diag(np.float32([1, 1e-3]))
    found = rr.Polynomial(2).maximize(model, offset, slope, rr.Unbounded(2))
    assert found.bounded == (best is not None)
    np.testing.assert_allclose(found.action, best or [0, 0], rtol=1e-5)


def test_an_online_level_that_its_own_episodes_refute_is_a_misfit():
    def step(key, h, state, action):  # Level 1 depends on a state that the features leave out.
        return jnp.where(h == 0, action[0], -((action[0] - state) ** 2)), action[0]

    sim = rr.Simulator(2, 1, rr.Box(-1, 1), lambda h, s, a: a, step, lambda key: 0.0, affine=True)
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is MISFIT"):
        plan = rr.plan_online(KEY, sim, rr.Polynomial(2))
    assert plan.fits[1].residual < 1e-12


def test_an_indicator_need_not_differ_from_its_square_but_a_state_must_vary():
    @jax.jit
    def run(spread):
        def probe(key, h):
            state, coin = jax.random.normal(key, (2,))
            return 1 + spread * state, jnp.where(coin > 0, 1, 0)

        sim = one_level(lambda _, s, a: s * a, actions=rr.Finite([0, 1]), locate=None, probe=probe)
        plan = rr.plan(KEY, sim, rr.Polynomial(2), samples=30)
        return plan.status[0], plan.q(0, -3.0, 1)

    np.testing.assert_allclose(run(1.0), (rr.Status.EXACT, -3))
    assert run(0.0)[0] == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (0, {}),
        pytest.param(0, {"labels": "backup", "dtype": "float32"}, marks=pytest.mark.slow),
        pytest.param(0.1, {"samples": 2000}, marks=pytest.mark.slow),
    ],
)
def test_a_plan_that_starts_where_no_query_fell_is_a_misfit(noise, options):
    def reward(key, state, action):  # Quadratic wherever a Gaussian query falls.
        return noise * jax.random.normal(key, (), state.dtype) - (action - state.clip(-10, 10)) ** 2

    def run(key, start):
        sim = one_level(reward, horizon=2, reset=lambda key: start, stochastic=noise > 0)
        return rr.plan(key, sim, rr.Polynomial(2), **options)

    plans = jax.jit(jax.vmap(run))(KEYS[:4], jnp.array([0.0, 1.0, 9.0, 20.0]))
    assert plans.ok.tolist() == [True, True, True, False]
    assert plans.fits[1].ok.all() and plans.status[3, 1] == rr.Status.MISFIT
    with pytest.raises(rr.RecoveryError, match="not the states that the policy reaches"):
        plans.check()


def test_a_regulator_is_trusted_from_far_away_unless_its_actions_saturate():
    @jax.jit
    def run(start, bound):
        options = {"start": start[None], "actions": rr.Box(-bound, bound), "dtype": "float32"}
        sim = rr.envs.lqr(1.0, 1.0, 1.0, 1.0, horizon=20, **options).simulator
        return rr.plan(KEY, sim, rr.Polynomial(2), labels="backup").ok

    assert run(jnp.float32(1000), jnp.float32(1e4)) and run(jnp.float32(0), jnp.float32(10))
    assert not run(jnp.float32(100), jnp.float32(10))
