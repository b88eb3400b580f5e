import itertools
import math

import jax
import numpy as np
import pytest
import scipy.optimize

import jaxrl_recover as rr
from tests.support import KEY, gaussian


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "degree"), [(5, 2), (32, 4)])
def test_online_mdp_earns_the_reference_returns(dim, degree):
    problem = rr.envs.online_mdp(KEY, dim, degree=degree)
    for policy, stated, reference in (
        (problem.optimal_policy, problem.optimal_return, 10.231),
        (problem.myopic_policy, problem.myopic_return, 1.250),
    ):
        assert stated == pytest.approx(reference, abs=5e-4)
        assert rr.evaluate(KEY, problem.simulator, policy, 1).mean == pytest.approx(float(stated))


@pytest.mark.slow
@pytest.mark.parametrize("degree", [2, 4])
def test_online_q_solves_the_bellman_equation(degree):
    problem = rr.envs.online_mdp(KEY, 3, degree=degree, horizon=3)
    sim, others = problem.simulator, gaussian(0, 20_000, 3)
    others /= np.linalg.norm(others, axis=1, keepdims=True)
    for h in range(3):
        x = gaussian(h, 3)
        pair = sim.locate(h, x)
        np.testing.assert_allclose(sim.features(h, *pair), x)
        total, state = sim.step(KEY, h, *pair)
        if h < 2:
            best = problem.q(h + 1, state, problem.optimal_policy(h + 1, state))
            searched = jax.vmap(problem.q, (None, None, 0))(h + 1, state, others).max()
            assert 0.995 * best < searched <= best
            total += best
        assert problem.q(h, *pair) == pytest.approx(float(total))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "degree"), [(6, 2), (4, 3)])
def test_hard_mdp_hides_one_product_a_level(dim, degree):
    problem = rr.envs.hard_mdp(KEY, dim, degree)
    sim, arms = problem.simulator, np.asarray(problem.simulator.actions.array)
    vertices = {row for row in itertools.product([0, 1], repeat=dim) if sum(row) == degree}
    assert set(map(tuple, arms)) == vertices and len(arms) == math.comb(dim, degree)
    assert problem.optimal_return == rr.evaluate(KEY, sim, problem.optimal_policy, 1).mean == 3
    states, actions = jax.vmap(sim.probe, (0, None))(jax.random.split(KEY, 30), 0)
    points = np.asarray(jax.vmap(sim.features, (None, 0, 0))(0, states, actions))
    for h in range(3):
        rewards, _ = jax.vmap(sim.step, (None, None, None, 0))(KEY, h, sim.reset(KEY), arms)
        assert sorted(rewards) == [0] * (len(arms) - 1) + [1]
        product = points[:, arms[np.argmax(rewards)] == 1].prod(axis=1)
        rewards, following = jax.vmap(sim.step, (None, None, 0, 0))(KEY, h, states, actions)
        np.testing.assert_allclose(rewards, product)
        assert not following.good.any()
        q = jax.vmap(problem.q, (None, 0, 0))(h, states, actions)
        np.testing.assert_allclose(q, product + 2 - h)

    assert np.linalg.matrix_rank(points - points[0]) == dim
    for point in points:  # Each is a mixture of the arms whose weights sum to at most 1.
        mixture = scipy.optimize.linprog(np.ones(len(arms)), A_eq=arms.T, b_eq=point)
        assert mixture.success and mixture.fun <= 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rr.envs.online_mdp(KEY, degree=3), "degree must be even"),
        (lambda: rr.envs.online_mdp(KEY, 2, degree=4), "dim must be at least 3"),
        (lambda: rr.envs.hard_mdp(KEY, 3, 3), "dim must exceed degree"),
        (lambda: rr.envs.hard_mdp(KEY, 100, 5), r"C\(100, 5\), about 10\^7.9, actions"),
        (lambda: rr.envs.hard_mdp(KEY, 10**9, 10**8), "too many to hold"),
    ],
)
def test_bad_sizes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
