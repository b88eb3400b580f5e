import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.planning.samplers import draw_query
from tests.support import KEY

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


@pytest.mark.slow
@pytest.mark.optimized
def test_backup_errors_are_carried_into_the_standard_errors():
    problem, state, action = rr.envs.laplacian(30, noise=0.1), np.ones(3), np.zeros(3)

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


def one_level(reward, horizon=1, **changes):
    """The features are a scalar action, which may be anything."""
    return rr.Simulator(
        horizon=horizon,
        dim=1,
        actions=rr.Unbounded(1),
        features=lambda h, state, action: action,
        step=lambda key, h, state, action: (reward(action[0]), state),
        reset=lambda key: 0.0,
        locate=lambda h, x: (0.0, x),
        affine=True,
        **changes,
    )


@pytest.mark.parametrize(
    ("degree", "reward"),
    [(2, lambda a: a**2), pytest.param(3, lambda a: 1e-3 * a**3 - a**2, marks=pytest.mark.slow)],
)
def test_an_unbounded_maximum_is_reported(degree, reward):
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED.*no maximum"):
        plan = rr.plan(KEY, one_level(reward), rr.Polynomial(degree))
    assert plan.fits[0].ok
    assert not plan.ok


@pytest.mark.slow
def test_ascent_finishes_to_round_off_and_values_are_clipped():
    sim = one_level(lambda a: 1000 + 4 * a - a**4, horizon=2, value_range=(0, 5))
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


@pytest.mark.parametrize("dim", [1, 40])
def test_queries_follow_the_gaussian_restricted_to_the_reachable_ball(dim):
    @jax.jit
    def lengths(radius):
        sim = dataclasses.replace(
            one_level(lambda a: a),
            dim=dim,
            actions=rr.Unbounded(dim),
            radius=radius,
        )
        signature = find_signature(sim, float)
        keys = jax.random.split(KEY, 4000)
        queries = jax.vmap(lambda key: draw_query(key, sim, signature, 0, False))(keys)
        return jnp.linalg.norm(queries.action, axis=1)

    for radius in (1e-4, dim**0.5, np.inf):
        shares = stats.chi.cdf(lengths(radius), dim) / stats.chi.cdf(radius, dim)
        assert shares.max() <= 1
        assert stats.kstest(shares, "uniform").pvalue > 1e-3


@pytest.mark.slow
def test_the_hard_family_is_easy_with_probes_and_not_ok_online():
    problem, family = rr.envs.hard_mdp(KEY, 16, 2), rr.Ridge(2, 2)
    plan = rr.plan(KEY, problem.simulator, family, labels="backup")
    assert plan.ok
    assert plan.queries == 2 * family.dimension(16) * 3
    assert rr.evaluate(KEY, problem.simulator, plan.policy, episodes=1).mean == 3
    with pytest.warns(rr.RecoveryWarning):
        online = rr.plan_online(KEY, problem.simulator, family)
    assert not any(fit.ok for fit in online.fits)
