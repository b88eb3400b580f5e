"""Algorithm 1 on the problems with known answers."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from scripts.bench.planning import worst_q_error
from tests.support import KEY


def assert_optimal(problem, plan, error=1e-7):
    assert plan.ok
    assert plan.exact_argmax.all()
    value = rr.evaluate(KEY, problem.simulator, plan.policy, episodes=2)
    assert value.mean == pytest.approx(float(problem.optimal_return), rel=error)
    assert value.stderr == 0
    assert worst_q_error(KEY, problem, plan) < error


@pytest.mark.parametrize("build", [rr.envs.budget_mdp, rr.envs.tanh_mdp])
@pytest.mark.parametrize("dim", [8, pytest.param(128, marks=pytest.mark.slow)])
def test_return_and_every_q_are_exact(build, dim):
    problem = build(KEY, dim, 3, 10)
    assert_optimal(problem, rr.plan(KEY, problem.simulator, problem.family))


@pytest.mark.slow
def test_too_few_labels_are_never_ok():
    problem = rr.envs.tanh_mdp(KEY, 8, 3, 2)
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is UNDERDETERMINED"):
        plan = rr.plan(KEY, problem.simulator, problem.family, samples=20)
    assert not plan.ok
    assert np.all(plan.status == rr.Status.UNDERDETERMINED)


@pytest.mark.slow
@pytest.mark.key
def test_a_batch_of_problems_in_float32():
    def solve(key):
        problem = rr.envs.tanh_mdp(
            key, 6, 2, 3, activation="squared_relu", bias=True, dtype="float32"
        )
        return problem, rr.plan(
            key, problem.simulator, problem.family, samples=300, dtype="float32"
        )

    problems, plans = jax.jit(jax.vmap(solve))(jax.random.split(KEY, 3))
    assert plans.status.shape == (3, 3)
    assert plans.queries.tolist() == [900] * 3
    assert plans.fits[0].model.w.dtype == np.float32
    for index in range(3):
        problem, plan = jax.tree.map(lambda leaf, index=index: leaf[index], (problems, plans))
        assert_optimal(problem, plan, error=1e-4)


@pytest.mark.slow
def test_homogeneous_family_within_a_small_radius():
    problem = rr.envs.budget_mdp(KEY, 6, 3, 3)
    locate = problem.simulator.locate

    def near_origin_only(h, x):
        return locate(h, jax.numpy.where(x @ x <= 0.01, x, np.nan))

    sim = dataclasses.replace(problem.simulator, locate=near_origin_only, radius=0.1)
    assert_optimal(problem, rr.plan(KEY, sim, problem.family))
