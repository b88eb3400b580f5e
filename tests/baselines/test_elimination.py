import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.baselines import arm_elimination
from tests.support import KEY


def bandit(step):
    return rr.Simulator(
        horizon=2,
        dim=1,
        actions=rr.Finite(range(20)),
        features=lambda *_: jnp.ones(1),
        step=step,
        reset=lambda key: 0,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "degree"), [(8, 2), (10, 3)])
def test_episodes_grow_as_the_number_of_arms(dim, degree):
    def run(key):
        problem_key, run_key = jax.random.split(key)
        problem = rr.envs.hard_mdp(problem_key, dim, degree)
        found = arm_elimination(run_key, problem.simulator)
        return found.episodes, found.ok, rr.evaluate(key, problem.simulator, found.policy, 1).mean

    episodes, ok, returns = jax.jit(jax.vmap(run))(jax.random.split(KEY, 400))
    assert np.all(ok) and np.all(returns == 3)
    arms = math.comb(dim, degree)
    # The last of three uniform positions.
    expected = np.sum(1 - (np.arange(arms) / arms) ** 3)
    assert abs(episodes.mean() - expected) < 4 * episodes.std() / 20


def test_the_count_is_of_episodes_really_run():
    played = []

    def step(key, h, state, action):
        jax.debug.callback(lambda h, action: played.append((int(h), int(action))), h, action)
        return jnp.where(action == 7 + h, 1.0, 0.0), state

    found = arm_elimination(KEY, bandit(step))
    jax.effects_barrier()
    assert [found.policy(h, 0) for h in range(2)] == [7, 8]
    assert len(played) == 2 * found.episodes
    assert all(played.count(pull) == 1 for pull in set(played) - {(0, 7), (1, 8)})


def test_the_policy_has_no_answer_past_the_horizon_or_in_a_nan_state():
    policy = arm_elimination(KEY, bandit(lambda key, h, state, action: (1.0, state))).policy
    for h, state, message in ((99, 0.0, "level"), (0, np.nan, "NaN")):
        with pytest.raises(ValueError, match=message):
            policy(h, state)
        assert int(jax.jit(policy)(h, state)) not in range(20)


def test_without_the_best_reward_it_keeps_the_best_seen():
    sim = bandit(lambda key, h, state, action: (-jnp.abs(action - 7.0), state))
    found = arm_elimination(KEY, sim)
    assert (found.episodes, found.ok, found.policy(1, 0)) == (20, False, 7)
    assert arm_elimination(KEY, sim, max_episodes=3).episodes == 3
    assert arm_elimination(KEY, sim, best_reward=0).ok


def test_bad_arguments_are_refused():
    sim = bandit(lambda key, h, state, action: (0.0, state))
    for change in (dict(stochastic=True), dict(actions=rr.Ball(1))):
        with pytest.raises(ValueError, match="deterministic and have Finite actions"):
            arm_elimination(KEY, dataclasses.replace(sim, **change))
    with pytest.raises(ValueError, match="best_reward must be finite"):
        arm_elimination(KEY, sim, best_reward=np.nan)
    with pytest.raises(ValueError, match="max_episodes must be at least 1"):
        arm_elimination(KEY, sim, max_episodes=0)
    with pytest.raises(TypeError, match="sim must be a Simulator"):
        arm_elimination(KEY, None)


@pytest.mark.slow
def test_ok_needs_one_episode_that_earns_the_best_throughout():
    sim = bandit(lambda key, h, state, action: (1.0 * (action == state), action))
    sim = dataclasses.replace(sim, actions=rr.Finite(range(4)))

    def run(key):
        found = arm_elimination(key, sim)
        return found.ok, rr.evaluate(key, sim, found.policy, 1).mean

    ok, returns = jax.vmap(run)(jax.random.split(KEY, 50))
    assert ok.any() and np.all(returns[ok] == 2)
