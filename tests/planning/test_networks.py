"""Algorithm 1 on the problems with known answers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, by_precision, gaussian

pytestmark = pytest.mark.slow


@jax.jit
def worst_q_error(problem, plan, x):
    """Return the worst level's relative error, at the features `x` drawn in to the radius."""
    sim = problem.simulator
    x /= jnp.maximum(1, jnp.linalg.norm(x, axis=1, keepdims=True) / sim.radius)

    def on_level(h):
        pairs = jax.vmap(sim.locate, (None, 0))(h, x)
        found, truth = (jax.vmap(q, (None, 0, 0))(h, *pairs) for q in (plan.q, problem.q))
        return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)

    return jax.lax.map(on_level, jnp.arange(sim.horizon)).max()


def assert_optimal(problem, plan, error=1e-7):
    assert plan.ok
    assert plan.exact_argmax.all()
    value = rr.evaluate(KEY, problem.simulator, plan.policy, episodes=2)
    assert value.mean == pytest.approx(float(problem.optimal_return), rel=error)
    assert value.stderr == 0
    x = gaussian(0, 1000, problem.simulator.dim).astype(plan.policy.dtype)
    assert worst_q_error(problem, plan, x) < error


@pytest.mark.parametrize(
    ("build", "dim"),
    [
        pytest.param(rr.envs.budget_mdp, 8, marks=pytest.mark.key),
        (rr.envs.tanh_mdp, 8),
        (rr.envs.budget_mdp, 128),
        (rr.envs.tanh_mdp, 128),
    ],
)
def test_return_and_every_q_are_exact(build, dim):
    problem = build(KEY, dim, 3, 10)
    plan = rr.plan(KEY, problem.simulator, problem.family)
    assert_optimal(problem, plan, by_precision(1e-7, 1e-4))


def test_too_few_labels_are_never_ok():
    problem = rr.envs.tanh_mdp(KEY, 8, 3, 10)
    with pytest.warns(rr.RecoveryWarning, match="Level 9 is UNDERDETERMINED"):
        plan = rr.plan(KEY, problem.simulator, problem.family, samples=20)
    assert not plan.ok
    assert np.all(plan.status == rr.Status.UNDERDETERMINED)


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


def test_homogeneous_family_within_a_small_radius():
    problem = rr.envs.budget_mdp(KEY, 8, 3, 10)
    locate = problem.simulator.locate

    def near_origin_only(h, x):
        return locate(h, jnp.where(x @ x <= 0.01, x, np.nan))

    sim = dataclasses.replace(problem.simulator, locate=near_origin_only, radius=0.1)
    assert_optimal(problem, rr.plan(KEY, sim, problem.family))
