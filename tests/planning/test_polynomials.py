import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY

pytestmark = pytest.mark.slow

A = 1.01 * np.eye(3) + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))


def laplacian_gains(horizon):
    to_go, gains = np.zeros((3, 3)), []
    for _ in range(horizon):
        gains.insert(0, np.linalg.solve(np.eye(3) + to_go, to_go @ A))
        to_go = 0.001 * np.eye(3) + A.T @ to_go @ (A - gains[0])
    return np.array(gains)


def test_algorithm_4_finds_the_riccati_gains():
    problem = rr.envs.laplacian(100)
    plan = rr.plan(KEY, problem.simulator, rr.Polynomial(2, homogeneous=True), labels="backup")
    assert plan.ok
    assert plan.exact_argmax.all()
    assert plan.queries == plan.steps == 2 * 21 * 100
    np.testing.assert_allclose(problem.gains_of(plan.policy), laplacian_gains(100), atol=1e-12)


def test_algorithm_4_where_only_a_small_ball_can_be_reached():
    state = np.array([3e-4, -1e-4, 2e-4])
    problem = rr.envs.laplacian(10, start=state, actions=rr.Box(-1e-3, [1e-3] * 3))
    plan = rr.plan(KEY, problem.simulator, rr.Polynomial(2), labels="backup")
    assert plan.ok
    np.testing.assert_allclose(plan.policy(0, state), -laplacian_gains(10)[0] @ state, rtol=1e-9)


def test_backup_errors_are_carried_into_the_standard_errors():
    problem, state, action = rr.envs.laplacian(10, noise=0.1), np.ones(3), np.zeros(3)

    def error_and_stderr(key):
        plan = rr.plan(key, problem.simulator, problem.family, samples=1000, labels="backup")
        error = plan.q(0, state, action) - problem.q(0, state, action)
        return plan.ok, error, plan.fits[0].stderr(np.r_[state, action]), problem.value(plan.policy)

    ok, errors, stderrs, values = jax.jit(lambda keys: jax.lax.map(error_and_stderr, keys))(
        jax.random.split(KEY, 16)
    )
    assert ok.mean() >= 0.8
    assert np.all(values >= 1.01 * problem.optimal_return)
    assert 0.55 < np.sqrt(np.mean((errors / stderrs) ** 2)) < 1.6


def scalar(coefficients, value_range):
    """The features are a scalar action, which may be anything. The reward is a quartic in it."""
    return rr.Simulator(
        horizon=2,
        dim=1,
        actions=rr.Unbounded(1),
        features=lambda h, state, action: action,
        step=Partial(
            lambda c, key, h, s, a: (jnp.polyval(c, a[0]), s), jnp.array(coefficients, float)
        ),
        reset=lambda key: 0.0,
        locate=lambda h, x: (0.0, x),
        affine=True,
        value_range=value_range,
    )


def test_a_peak_near_the_origin_does_not_hide_a_rise_further_out():
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED.*no maximum"):
        plan = rr.plan(
            KEY, scalar([0, 1e-3, -1, 0, 0], (-np.inf, np.inf)), rr.Polynomial(4), labels="backup"
        )
    assert plan.fits[1].ok and plan.status[1] == rr.Status.UNBOUNDED


def test_ascent_finishes_to_round_off_and_values_are_clipped():
    sim = scalar([-1, 0, 0, 4, 1000], (0.0, 5.0))
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is BAD_SIMULATOR.*value_range"):
        plan = rr.plan(KEY, sim, rr.Polynomial(4), labels="backup")
    assert all(fit.ok for fit in plan.fits)
    assert not plan.exact_argmax.any()
    np.testing.assert_allclose(plan.policy(0, 0.0), [1], atol=1e-11)
    assert float(plan.q(0, 0.0, [1])) == pytest.approx(1003 + 5)


def test_a_dense_family_too_large_is_refused_before_any_query():
    def never(*_):
        jax.debug.callback(lambda: pytest.fail("queried"))
        return 0.0, jnp.ones(())

    sim = dataclasses.replace(rr.envs.online_mdp(KEY, 32, degree=4).simulator, step=never)
    for planner in (rr.plan, rr.plan_online):
        with pytest.raises(ValueError, match=r"58,905 .* LowRank"):
            planner(KEY, sim, rr.Polynomial(4), samples=10)


def test_the_hard_family_is_easy_with_probes_and_not_ok_online():
    problem, family = rr.envs.hard_mdp(KEY, 16, 2), rr.Ridge(2, 2)
    plan = rr.plan(KEY, problem.simulator, family, labels="backup")
    assert plan.ok
    assert plan.queries == 2 * family.dimension(16) * 3
    assert rr.evaluate(KEY, problem.simulator, plan.policy, episodes=1).mean == 3
    with pytest.warns(rr.RecoveryWarning):
        online = rr.plan_online(KEY, problem.simulator, family)
    assert not any(fit.ok for fit in online.fits)


def test_features_on_a_circle_determine_a_quadratic_there():
    def reward(angle, action):
        return jnp.cos(2 * angle) - (action[0] - jnp.sin(angle)) ** 2

    sim = rr.Simulator(
        horizon=2,
        actions=rr.Box(-1, 1),
        features=lambda h, angle, action: jnp.array([jnp.cos(angle), jnp.sin(angle), action[0]]),
        step=lambda key, h, angle, action: (reward(angle, action), angle + 1),
        reset=lambda key: 0.5,
        probe=lambda key, h: (
            9 * jax.random.normal(jax.random.fold_in(key, 1)),
            rr.Box(-1, 1).sample(key),
        ),
        affine=True,
    )
    plan = rr.plan(KEY, sim, rr.Polynomial(2))
    assert plan.ok
    assert plan.value.mean == pytest.approx(np.cos(1) + np.cos(3))
