"""Plans whose every fit is ok, judged by playing them."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.planning.rivals import rival_actions
from scripts.bench.rehearsal import dial_trial, inventory, table_trial
from tests.support import KEY

KEYS, BOX = jax.random.split(KEY, 20), rr.Box(0, 1)


@pytest.mark.parametrize(
    "trial",
    [
        partial(table_trial, options=4, noise=0.0, online=False),
        pytest.param(partial(dial_trial, noise=0.0, online=False), marks=pytest.mark.slow),
    ],
    ids=["table", "box"],
)
def test_a_missed_prize_is_not_ok_and_a_plan_without_one_is(trial):
    run = jax.jit(trial)
    assert all(run(key, 0.0, 0, 1)[0].ok for key in KEYS)
    for level in (0, 2):
        results = [run(key, 100.0, level, 1) for key in KEYS]
        missed = [plan for plan, won in results if not won and all(it.ok for it in plan.fits)]
        assert missed and not any(plan.ok for plan in missed)
        with pytest.raises(rr.RecoveryError, match=rf"Level {level} .* another action.* rr.solve"):
            missed[0].check()


@pytest.mark.parametrize(
    ("planner", "noise"), [(rr.plan, 0.0), (rr.plan, 0.1), (rr.plan_online, 0.0)]
)
def test_a_prize_three_departures_from_the_policy_is_found_by_chance(planner, noise):
    @jax.jit
    def run(key, prize):
        def step(key, h, strayed, action):  # Each 3 is a step towards the prize.
            reward = prize * (strayed == 2) * (action == 3) - action
            return reward + noise * jax.random.normal(key), strayed + (action == 3)

        sim = rr.Simulator(
            horizon=3,
            actions=rr.Finite(jnp.arange(4)),
            features=lambda h, strayed, action: 1.0 * action[None],
            step=step,
            reset=lambda key: 0,
            probe=lambda key, h: (0, jax.random.randint(key, (), 0, 4)),
            stochastic=noise > 0,
        )
        return planner(key, sim, rr.Polynomial(1), samples=100)

    assert all(run(key, 0.0).ok for key in KEYS)
    missed = [plan for key in KEYS if (plan := run(key, 100.0)).policy(0, 0) != 3]
    assert len(missed) >= 10 and sum(plan.ok for plan in missed) <= (planner is rr.plan_online)
    assert any("random sequence of actions earns more" in str(plan) for plan in missed)


@pytest.mark.parametrize(
    "actions", [rr.Finite(jnp.arange(5)), rr.Box([0, 1, 2], 4), rr.Ball(3, 2), rr.Unbounded(3)]
)
def test_rivals_keep_to_one_action_switch_once_and_reach_every_corner(actions):
    sim = rr.Simulator(horizon=20, actions=actions, step=lambda *_: (0.0, 0.0), reset=lambda _: 0.0)
    found = rival_actions(KEY, sim, find_signature(sim, np.dtype(float)), 128)
    assert jax.vmap(jax.vmap(actions.contains))(found).all()
    sequences = np.array(found).reshape(20, 256, -1)
    switches = np.diff(sequences, axis=0).any(axis=2).sum(axis=0)
    assert (switches == 1).sum() >= 16 and (switches > 10).sum() >= 128
    held = set(map(tuple, sequences[0, switches == 0]))
    if isinstance(actions, rr.Box):
        assert held >= set(itertools.product([0, 4], [1, 4], [2, 4]))
    if isinstance(actions, rr.Ball):
        assert held >= {(2, 0, 0), (0, -2, 0), (0, 0, 0)}
    assert len(held) >= 5


def test_a_prize_for_always_saving_is_noticed_whatever_is_added_to_the_rewards():
    @jax.jit
    def run(key, prize, wage):
        def step(key, h, stock, share):
            kept = stock * share[0]
            return wage + (stock - kept) / 3**h + prize * (kept > 3.99), 2 * kept

        sim = rr.Simulator(
            horizon=3,
            actions=rr.Box(0, 1),
            features=lambda h, stock, share: stock * jnp.append(share, 1 - share),
            step=step,
            reset=lambda key: 1.0,
            probe=lambda key, h: (jax.random.uniform(jax.random.fold_in(key, 1)), BOX.sample(key)),
            affine=True,
        )
        return rr.plan(key, sim, rr.Polynomial(1), samples=30)

    for wage in (0.0, 1e9):
        assert all(run(key, 0.0, wage).ok for key in KEYS)
        assert all(run(key, 10.0, wage).objections.tolist() == [4, 0, 0] for key in KEYS)


def lever(reward, **changes):
    """Two levels. The features are a state that never changes. `reward` takes (key, h, action)."""
    sim = rr.Simulator(
        horizon=2,
        actions=rr.Finite(jnp.arange(40)),
        features=lambda h, state, action: state[None],
        step=lambda key, h, state, action: (reward(key, h, action), state),
        reset=jax.random.normal,
        probe=lambda key, h: (jax.random.normal(key), 0),
    )
    return dataclasses.replace(sim, **changes)


def test_under_noise_a_prize_is_told_from_a_rare_reward():
    @jax.jit
    def run(key, prize):
        def reward(key, h, action):  # The lottery is worth 1, whatever the action.
            return 20.0 * (jax.random.uniform(key) < 0.05) + prize * (h == 1) * (action == 7)

        return rr.plan(key, lever(reward, stochastic=True), rr.Polynomial(1), samples=1000)

    sound = [run(key, 0.0) for key in KEYS]
    assert sum(plan.ok for plan in sound) >= 19
    # Two draws of variance 19, in 1,000 episodes.
    assert np.mean([plan.value.stderr for plan in sound]) == pytest.approx(0.195, rel=0.1)
    assert np.mean([plan.value.mean for plan in sound]) == pytest.approx(2, abs=0.15)
    assert sum(run(key, 100.0).objections.tolist() == [0, 2] for key in KEYS) >= 19
    assert not any(run(key, 100.0).ok for key in KEYS)


@pytest.mark.slow
def test_noisy_online_trials_find_a_prize_that_few_episodes_can_reach():
    run = jax.jit(partial(table_trial, options=4, noise=1.0, online=True, samples=40))
    assert sum(run(key, 0.0, 0, 4)[0].ok for key in KEYS) >= 18
    assert not any(plan.ok & ~won for plan, won in (run(key, 100.0, 0, 4) for key in KEYS))


def test_a_live_simulator_has_every_action_tried_where_its_policy_goes():
    sim = lever(lambda key, h, a: 1 + 100.0 * (h == 1) * (a == 7), sequential=True, probe=None)
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is MISFIT.*another action.*earns 2 "):
        plan = rr.plan_online(KEY, sim, rr.Polynomial(1), explore_prefix=True)
    assert plan.fits[1].ok and (plan.queries, plan.steps) == (8, 16)


def test_a_continuous_action_beyond_the_queries_may_do_worse_than_its_q_says():
    sim = lever(
        lambda key, h, a: -(a[0] ** 2) - 100 * (jnp.abs(a[0]) > 2),
        actions=rr.Box(-5, 5),
        features=lambda h, state, action: action,
        probe=lambda key, h: (0.0, rr.Box(-1, 1).sample(key)),
        affine=True,
    )
    assert rr.plan(KEY, sim, rr.Polynomial(2)).ok


@pytest.mark.slow
def test_a_plan_that_has_diverged_is_not_excused_by_its_standard_errors():
    with pytest.warns(rr.RecoveryWarning, match="MISFIT: Q fits the queries.*rr.solve"):
        plan = rr.plan(KEY, inventory(), rr.Polynomial(3), labels="backup", samples=300)
    # No policy earns more than -87.69.
    assert plan.value.mean < -110 and plan.predicted > 0
    assert plan.objections[0] != 0
