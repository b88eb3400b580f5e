import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, by_precision

pytestmark = pytest.mark.slow


def forbidden(*_):
    raise AssertionError("plan_online may use only reset and step")


@pytest.mark.key
def test_algorithm_5_runs_2dh_whole_episodes_and_counts_its_checks_apart():
    problem, calls = rr.envs.online_mdp(KEY), []

    def note(what, key):
        jax.debug.callback(lambda _: calls.append(what), jax.random.key_data(key))

    def reset(key):
        note("reset", key)
        return problem.simulator.reset(key)

    def step(key, *arguments):
        note("step", key)
        return problem.simulator.step(key, *arguments)

    sim = dataclasses.replace(
        problem.simulator, reset=reset, step=step, locate=forbidden, probe=forbidden
    )
    plan = rr.plan_online(KEY, sim, rr.Polynomial(2))
    jax.effects_barrier()
    assert plan.ok
    assert plan.queries == 2 * 21 * 6 and plan.steps == 6 * plan.queries
    # The policy's episodes, each level's trials, and random shooting from the same starts.
    assert plan.check_steps == 6 * 32 * (1 + 6 + 8)
    assert calls.count("step") == plan.steps + plan.check_steps == 6 * (calls.count("reset") + 256)
    error = by_precision(1e-9, 1e-3)
    assert [plan.value.mean, plan.predicted] == pytest.approx([10.23125] * 2, abs=error)
    value = rr.evaluate(KEY, problem.simulator, plan.policy, episodes=1).mean
    assert float(value) == pytest.approx(10.23125, abs=error)


def test_degree_4_in_32_dimensions():
    problem = rr.envs.online_mdp(KEY, 32, degree=4)
    plan = rr.plan_online(KEY, problem.simulator, rr.LowRank((4, 4, 4)))
    assert plan.ok
    assert plan.queries == 2 * 96 * 6
    value = rr.evaluate(KEY, problem.simulator, plan.policy, episodes=1).mean
    assert abs(value - problem.optimal_return) < 1e-9


def chain():
    """One input steers three states, so the reachable features grow from level to level."""
    a = np.array([[1, 0.5, 0], [0, 1, 0.5], [0, 0, 1]])
    return rr.envs.lqr(a, [0, 0, 1], np.eye(3), 1, horizon=6, start=[1, 1, 1])


def test_lqr_needs_an_exploring_prefix():
    problem = chain()
    with pytest.warns(rr.RecoveryWarning, match="UNDERDETERMINED.*explore_prefix=True"):
        plan = rr.plan_online(KEY, problem.simulator, rr.Polynomial(2))
    assert plan.status.tolist() == [rr.Status.EXACT] + [rr.Status.UNDERDETERMINED] * 5
    assert max(fit.residual for fit in plan.fits) < 1e-10


def test_an_exploring_prefix_works_for_every_key():
    problem = chain()

    def cost_error(key):
        plan = rr.plan_online(key, problem.simulator, rr.Polynomial(2), explore_prefix=True)
        value = rr.evaluate(key, problem.simulator, plan.policy, episodes=1).mean
        return plan.ok, value - problem.optimal_return

    ok, errors = np.transpose([cost_error(key) for key in jax.random.split(KEY, 8)])
    assert ok.all()
    np.testing.assert_allclose(errors, 0, atol=1e-9)


@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
def test_noisy_episodes_give_a_policy_near_the_optimum():
    problem = rr.envs.lqr(1, 1, 1, 1, horizon=3, start=[1], noise=0.1)

    def run(key):
        sim, family = problem.simulator, problem.family
        plan = rr.plan_online(key, sim, family, samples=2000, explore_prefix=True)
        return plan.ok, rr.evaluate(KEY, sim, plan.policy).mean

    ok, values = np.transpose([run(key) for key in jax.random.split(KEY, 10)])
    assert ok.sum() >= 9
    best = rr.evaluate(KEY, problem.simulator, problem.optimal_policy).mean
    np.testing.assert_allclose(values, best, rtol=0.01)


def cliff(**changes):
    """Three levels, with one-hot features. Action 0 pays 1 and ends it; the others pay a tenth."""

    def step(key, h, ended, action):
        return jnp.where(action == 0, 1, action / 10), action == 0

    sim = rr.Simulator(
        horizon=3,
        dim=4,
        actions=rr.Finite([0, 1, 2, 3]),
        features=lambda h, ended, action: jax.nn.one_hot(action, 4),
        step=step,
        reset=lambda key: False,
        terminal=lambda h, ended: ended,
    )
    return dataclasses.replace(sim, **changes)


@pytest.mark.parametrize("sequential", [False, True])
def test_a_level_whose_few_features_were_all_tried_is_exact(sequential):
    sim = cliff(sequential=sequential)
    plan = rr.plan_online(KEY, sim, rr.Polynomial(1), samples=4, explore_prefix=True)
    assert plan.ok
    assert [int(plan.policy(h, False)) for h in range(3)] == [3, 3, 0]
    assert float(rr.evaluate(KEY, sim, plan.policy, episodes=2).mean) == pytest.approx(1.6)
    assert [plan.value.mean, plan.value.stderr, plan.predicted] == pytest.approx([1.6, 0, 1.6])


def test_a_prefix_that_ends_the_episode_is_not_ok():
    def run(key):
        plan = rr.plan_online(key, cliff(), rr.Polynomial(1), samples=4)
        return plan.ok, rr.evaluate(key, cliff(), plan.policy, episodes=1).mean

    ok, values = jax.jit(jax.vmap(run))(jax.random.split(KEY, 32))
    assert 0 < ok.sum() < 32
    np.testing.assert_allclose(values[ok], 1.6)


def test_a_sequential_simulator_cannot_be_probed():
    with pytest.raises(ValueError, match=r"sequential\. Use plan_online"):
        rr.plan(KEY, cliff(sequential=True), rr.Polynomial(1))
