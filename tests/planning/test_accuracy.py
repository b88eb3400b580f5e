from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover import inputs
from jaxrl_recover.planning import accuracy
from tests.planning.stopping import assert_same, count_writes
from tests.support import KEY

FAMILY = rr.Polynomial(1, homogeneous=True)


def step(key, h, state, action):
    """The reward is the first feature plus noise. The state is lost, so Q is linear."""
    return action[0] + state + 1.5 * jax.random.normal(key), 0.0


COMPASS = rr.Simulator(
    horizon=1,
    dim=3,
    actions=rr.Ball(2),
    features=lambda h, state, action: jnp.append(state, action),
    step=step,
    reset=lambda key: 0.0,
    locate=lambda h, x: (x[0], x[1:]),
    radius=1.0,
    affine=True,
    stochastic=True,
)


def shortfall(plan):
    return 1 - float(plan.policy(0, 0.0)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
def test_epsilon_is_met_with_labels_near_what_theory_needs():
    plans = [rr.plan(jax.random.key(seed), COMPASS, FAMILY, epsilon=0.1) for seed in range(20)]
    assert all(plan.ok and plan.error_estimate <= 0.1 for plan in plans)
    assert sum(shortfall(plan) <= 0.1 for plan in plans) >= 19
    # The angle has variance about 2.25 * 4 / n, and costs half its square: 95% takes n = 175.
    assert 175 < np.mean([plan.queries for plan in plans]) < 1750
    assert all(plan.queries > plan.fits[0].queries for plan in plans)
    assert all(plan.steps > plan.queries for plan in plans)


@pytest.mark.slow
def test_gap_bounds_the_error_over_all_actions():
    for seed in range(5):
        plan = rr.plan(jax.random.key(seed), COMPASS, FAMILY, gap=2.0)
        assert plan.ok
        error = np.linalg.norm(plan.fits[0].model.coefficients[1:] - np.array([1, 0]))
        assert error <= plan.error_estimate <= 2.0 / 4


@pytest.mark.slow
def test_a_spent_budget_is_reported_with_the_best_plan():
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT.*error estimate stands at"):
        plan = rr.plan(KEY, COMPASS, FAMILY, epsilon=1e-4, budget=128 + 1024)
    assert plan.status.tolist() == [rr.Status.BUDGET_SPENT]
    assert plan.queries == 128 + 1024
    assert plan.fits[0].ok
    assert shortfall(plan) < plan.error_estimate


@pytest.mark.slow
def test_no_round_outgrows_memory(monkeypatch):
    monkeypatch.setattr(accuracy, "memory_limit", lambda: 20_000)
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT"):
        assert rr.plan(KEY, COMPASS, FAMILY, epsilon=1e-4).queries == 128


@pytest.mark.slow
def test_rounds_resume_from_a_checkpoint(tmp_path, monkeypatch):
    def run(**options):
        return rr.plan(KEY, COMPASS, FAMILY, epsilon=0.1, **options)

    count_writes(monkeypatch, stop_after=3)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run")
    count_writes(monkeypatch)
    assert_same(run(checkpoint=tmp_path / "run"), run())


@pytest.mark.slow
def test_a_larger_budget_carries_on_and_loses_no_round(tmp_path, monkeypatch):
    run = partial(rr.plan, KEY, COMPASS, FAMILY, epsilon=0.1)
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT"):
        assert run(budget=128, checkpoint=tmp_path / "run").queries == 128
    levels = count_writes(monkeypatch)
    plan = run(checkpoint=tmp_path / "run")
    assert plan.ok and levels[:2] == [1, 0]  # The first round is found finished.
    assert_same(plan, run())
    with pytest.raises(ValueError, match="budget was 2000000, and is now 128"):
        run(budget=128, checkpoint=tmp_path / "run")


@pytest.mark.slow
def test_algorithms_2_and_3_come_near_the_optimum():
    builders = {"rollout": rr.envs.policy_complete_mdp, "backup": rr.envs.bellman_complete_mdp}
    for labels, build in builders.items():  # With as many samples, they share the fit's programs.
        problem = build(KEY, 6, horizon=3)
        plan = rr.plan(KEY, problem.simulator, problem.family, samples=16_000, labels=labels)
        assert plan.ok
        assert problem.value(plan.policy) >= 0.98 * problem.optimal_return > problem.myopic_return


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 0.1, "samples": 10}, "got samples and epsilon"),
        ({"epsilon": 0.1, "gap": 1}, "got epsilon and gap"),
        ({"epsilon": 0}, "epsilon must be positive"),
        ({"gap": np.inf}, "gap must be finite"),
        ({"budget": 100}, "budget limits a run with epsilon or gap"),
        ({"gap": 1, "budget": 0}, "budget must be at least 1"),
        ({"gap": 1, "method": "moments"}, 'method must be "auto"'),
        ({"samples": 2**31}, "samples must be at most"),
    ],
)
def test_bad_targets_are_named(options, message, monkeypatch):
    monkeypatch.setattr(inputs, "memory_limit", lambda: 2**50)
    with pytest.raises(ValueError, match=message):
        rr.plan(KEY, COMPASS, FAMILY, **options)


def test_a_target_cannot_be_traced():
    with pytest.raises(TypeError, match="epsilon is driven from the host"):
        jax.jit(lambda key: rr.plan(key, COMPASS, FAMILY, epsilon=0.1))(KEY)


@pytest.mark.slow
def test_a_unit_lost_in_the_noise_is_not_taken_for_an_action_that_does_nothing():
    def step(key, h, state, action):
        reward = 3 * jax.nn.relu(state) + 0.2 * jax.nn.relu(action[0])
        return reward + jax.random.normal(key), state

    sim = rr.Simulator(
        horizon=1,
        actions=rr.Box(-1, 1),
        features=lambda h, state, action: jax.numpy.append(state, action),
        step=step,
        reset=lambda key: 1.0,
        probe=lambda key, h: (lambda x: (x[0], x[1:]))(jax.random.uniform(key, (2,), minval=-1)),
        affine=True,
        stochastic=True,
    )
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT"):
        plan = rr.plan(jax.random.key(0), sim, rr.TwoLayer(2), epsilon=0.05, budget=128)
    assert plan.fits[0].ok
    assert np.count_nonzero(plan.fits[0].model.w.any(axis=1)) == 1
    assert plan.error_estimate > 0.05


def gamble(chance):
    """Action 0 loses 5 a step on average, all of it rarely. Action 1 loses 1."""

    def step(chance, key, h, state, safe):
        return jnp.where(safe, -1.0, -5 / chance * (jax.random.uniform(key) < chance)), state

    return rr.Simulator(
        horizon=2,
        dim=1,
        actions=rr.Finite([0, 1]),
        features=lambda h, state, action: jnp.array([1.0 * action]),
        step=Partial(step, chance),
        reset=lambda key: 0,
        probe=lambda key, h: (0, jax.random.randint(key, (), 0, 2)),
        stochastic=True,
    )


@pytest.mark.slow
def test_labels_too_few_to_meet_a_rare_loss_meet_no_target():
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT"):
        plan = rr.plan(KEY, gamble(1e-5), rr.Polynomial(1), epsilon=0.1, budget=256)
    assert not plan.ok and plan.error_estimate == pytest.approx(2 * 5, rel=0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The plan failed")  # Validation may be too short to meet it.
def test_labels_grow_until_they_meet_a_rare_loss():
    plan = rr.plan(KEY, gamble(5e-3), rr.Polynomial(1), epsilon=0.1)
    assert plan.error_estimate < 0.1 and plan.policy(0, 0) == plan.policy(1, 0) == 1
