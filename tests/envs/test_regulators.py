import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from tests.support import KEY, gaussian

CART = dict(A=[[1, 1], [0, 1]], B=[0, 1], Q=[[1, 0], [0, 0]], R=2, horizon=4, start=[1, 0])


def random_system(seed):
    root = gaussian(seed + 2, 3, 3)
    return gaussian(seed, 3, 3) / 2, gaussian(seed + 1, 3, 2), root @ root.T, np.diag([1, 0.3])


def least_cost(A, B, Q, R, start, horizon):
    """The best open-loop actions, from one linear solve over the whole episode."""
    m = B.shape[1]
    free, forced = np.asarray(start, float), np.zeros((len(A), horizon * m))
    hessian, slope, constant = np.kron(np.eye(horizon), R), 0, 0
    for h in range(horizon):
        hessian = hessian + forced.T @ Q @ forced
        slope, constant = slope + forced.T @ Q @ free, constant + free @ Q @ free
        free, forced = A @ free, A @ forced
        forced[:, h * m : (h + 1) * m] = B
    return constant - slope @ np.linalg.solve(hessian, slope)


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_answers_match_one_solve_over_the_episode(seed):
    A, B, Q, R = system = random_system(seed)
    start, action = gaussian(seed + 3, 3), gaussian(seed + 4, 2)
    problem = rr.envs.lqr(*system, horizon=5, start=start)
    assert -problem.optimal_return == pytest.approx(least_cost(*system, start, 5), rel=1e-8)
    assert problem.value(problem.gains) == pytest.approx(float(problem.optimal_return), rel=1e-8)
    cost, following = start @ Q @ start + action @ R @ action, A @ start + B @ action
    reward, state = problem.simulator.step(KEY, 1, start, action)
    np.testing.assert_allclose([-reward, *state], [cost, *following], atol=1e-12)
    assert -problem.q(1, start, action) == pytest.approx(cost + least_cost(*system, following, 3))


def test_early_gains_are_the_stationary_ones():
    A, B, Q, R = random_system(0)
    P = scipy.linalg.solve_discrete_are(A, B, Q, R)
    gains = rr.envs.lqr(A, B, Q, R, horizon=100, start=[1, 0, 0]).gains
    np.testing.assert_allclose(gains[0], np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A), atol=1e-10)


# From the DAREX collection (Benner, Laub and Mehrmann, 1995): R is zero, singular, or large.
DAREX = [
    ([[2, -1], [1, 0]], [[1], [0]], [[0, 0], [0, 1]], [[0]]),
    ([[0, 1], [0, -1]], [[1, 0], [2, 1]], np.array([[-4, -4], [-4, 7]]) / 11, [[9, 3], [3, 1]]),
    ([[4, 3], [-4.5, -3.5]], [[1], [-1]], [[9, 6], [6, 4]], [[1]]),
    ([[0, 1], [0, 0]], [[0], [1]], [[1, 2], [2, 4]], [[1]]),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", DAREX)
def test_the_hard_regulators_have_scipys_value_and_are_planned(case):
    problem, start = rr.envs.lqr(*case, horizon=60, start=[1, 1]), np.ones(2)
    best = -start @ scipy.linalg.solve_discrete_are(*map(np.array, case)) @ start
    plan = rr.plan(KEY, problem.simulator, problem.family, labels="backup")
    assert plan.ok and np.isfinite(problem.gains_of(plan.policy)).all()
    found = [problem.optimal_return, problem.value(problem.gains), problem.value(plan.policy)]
    np.testing.assert_allclose([*found, plan.value.mean, plan.predicted], best, rtol=1e-8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize("scale", [1e2, 1e5, 3e5, 1e6, 1e8, 1e100])
def test_a_badly_scaled_regulator_is_right_or_not_ok(scale):
    problem = rr.envs.lqr([[0, scale], [0, 0]], [0, 1], np.eye(2), 1, horizon=60, start=[1, 0])
    for key in jax.random.split(KEY, 4):
        plan = rr.plan(key, problem.simulator, problem.family, labels="backup")
        assert plan.ok or scale > 1e5
        if plan.ok:
            assert problem.value(plan.policy) == pytest.approx(-1, abs=1e-6)
            held = problem.gains_of(plan.policy), plan.fits, plan.value, plan.predicted
            assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(held))


def test_an_action_that_costs_nothing_and_does_nothing_stays_at_zero():
    problem = rr.envs.lqr(2, [[1, 0]], 1, np.diag([1, 0]), horizon=2, start=1)
    np.testing.assert_allclose(problem.gains[..., 0], [[1, 0], [0, 0]], atol=1e-14)
    assert problem.value(lambda h, state: jnp.tile(-(state**3), 2)) == pytest.approx(-4)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "cost"), [(0, 0.192046), (0.1, 0.295039)])
def test_laplacian_has_the_reference_cost(noise, cost):
    problem = rr.envs.laplacian(noise=noise)
    sim, start = problem.simulator, np.ones(3)
    assert -problem.optimal_return == pytest.approx(cost, abs=5e-7)
    assert -problem.q(0, start, problem.optimal_policy(0, start)) == pytest.approx(cost, abs=5e-7)
    assert problem.gains.shape == (100, 3, 3)
    assert sim.stochastic == (noise > 0)
    x = gaussian(0, 6)
    np.testing.assert_array_equal(sim.features(0, *sim.locate(0, x)), x)


@pytest.mark.slow
def test_value_of_an_affine_policy_matches_its_episodes():
    problem = rr.envs.lqr(**CART, noise=0.5)
    gains = jnp.asarray(gaussian(0, 4, 1, 2)) / 2

    def policy(h, state):
        return 0.3 * h - gains[h] @ state

    sampled = rr.evaluate(KEY, problem.simulator, policy, episodes=50_000)
    assert abs(problem.value(policy) - sampled.mean) < 4 * sampled.stderr < -sampled.mean / 50
    np.testing.assert_allclose(problem.gains_of(policy), gains, atol=1e-14)
    assert np.isnan(problem.value(lambda h, state: jnp.tanh(policy(h, state))))


@pytest.mark.slow
def test_integers_and_numbers_are_matrices():
    problem = rr.envs.lqr(2, 1, 1, 1, horizon=2, start=1, dtype="float32")
    np.testing.assert_allclose(problem.gains, [[[1]], [[0]]], rtol=1e-6)
    returns = [problem.optimal_return, problem.myopic_return, problem.value([[2]])]
    np.testing.assert_allclose(returns, [-3, -5, -5], rtol=1e-6)
    assert all(leaf.dtype == "float32" for leaf in (problem.gains, *returns))


def test_bounded_actions_limit_locate():
    problem = rr.envs.lqr(**CART, actions=rr.Box(-0.1, 0.5))
    assert problem.simulator.radius == 0.1
    assert problem.optimal_policy(0, np.array([9.0, 9.0])) == -0.1


def test_builds_under_vmap():
    costs = jax.vmap(lambda a: rr.envs.lqr(a, 1, 1, 1, horizon=2, start=1).optimal_return)
    np.testing.assert_allclose(costs(jnp.array([2.0, 4.0])), [-3, -9])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(A=[[1, 2, 3], [4, 5, 6]]), r"A must have shape \(2, 2\)"),
        (dict(B=[[0, 1]]), r"B must have shape \(2, 2\)"),
        (dict(Q=1), r"Q must have shape \(2, 2\)"),
        (dict(Q=[[1, 0], [0, np.nan]]), "Q must be finite"),
        (dict(R=-1), "R must be positive semidefinite"),
        (dict(R=0, Q=[[0, 1], [1, 0]]), "no finite minimum"),
        (dict(Q=[[-9, 0], [0, -9]]), "no finite minimum"),
        (dict(start=[1, 2, 3]), r"start must have shape \(2,\)"),
        (dict(noise=-1), "noise must not be negative"),
        (dict(horizon=0), "horizon must be at least 1"),
        (dict(actions=rr.Ball(2)), "actions must have length 1"),
        (dict(actions=rr.Box(0, 1)), "must surround it"),
        (dict(actions=rr.Finite([0, 1])), "actions must be Unbounded, Ball, Box"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rr.envs.lqr(**CART | change)


def test_bad_gains_are_refused():
    with pytest.raises(ValueError, match=r"gains must have shape \(4, 1, 2\) or \(1, 2\)"):
        rr.envs.lqr(**CART).value(np.ones((2, 1)))
