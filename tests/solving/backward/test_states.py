import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.mdp.simulator import as_policy
from jaxrl_recover.solving.backward.states import StateSampler, thin
from tests.solving.backward.support import model_of, rng, simulator


def walk(key, h, x, move):
    return x, x + move


@pytest.fixture(scope="module")
def model():
    return model_of(simulator(walk, horizon=64), 256)


@pytest.mark.parametrize("at_once", [1, 64], ids=["on a CPU", "on an accelerator"])
def test_rollouts_follow_the_simulator_at_their_stated_cost(model, at_once, monkeypatch):
    monkeypatch.setattr("jaxrl_recover.solving.backward.sizes.at_once", lambda size: at_once)
    before, sampler = model.steps, StateSampler()
    states, _, _, actions, rewards, _ = sampler.explore(rng(), model, 2)
    np.testing.assert_array_equal(np.diff(states, axis=0), actions[:-1])
    np.testing.assert_array_equal(rewards, states)
    assert model.steps - before == sampler.steps(model, 2) == states.size


def test_persistent_random_actions_go_further(model):
    far, near = (StateSampler(persistence=it).explore(rng(), model, 1) for it in (True, False))
    assert far.states[-1].std() > 2 * near.states[-1].std()


def test_guided_rollouts_explore_by_the_exploration_rate(model):
    policy = as_policy(lambda h, x: 1.0)
    for rate in (0.0, 0.75):
        actions = StateSampler(exploration=rate).explore(rng(), model, 1, policy).actions
        # The rates rise as a square, and a third of the random actions are the policy's.
        assert np.mean(actions != 1) == pytest.approx(rate / 3 * 2 / 3, abs=0.02)


def test_ended_episodes_are_refilled_and_keys_in_a_state_survive():
    def step(key, h, state, move):
        return move, (state[0] + move, jax.random.fold_in(state[1], 1))

    sim = simulator(step, lambda key: (0.0, key), terminal=lambda h, state: state[0] > 1)
    model = model_of(sim)
    assert StateSampler().explore(rng(), model, 1).running.all()
    assert not StateSampler().explore(rng(), model, 1, refill=False).running.all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda k, h, x, a: (jnp.where(h == 2, -jnp.inf, a), x)}, "level 2.*allowed"),
        ({"allowed": lambda h, x: jnp.full(3, h < 3)}, "permits no action at level 3"),
    ],
)
def test_a_fault_names_its_level(changes, message):
    with pytest.raises(ValueError, match=message):
        StateSampler().explore(rng(), model_of(simulator(**{"step": walk} | changes)), 1)


def test_thinning_keeps_rare_states_and_no_state_twice():
    x = np.append(rng().normal(size=20_000), rng().uniform(10, 20, 100))[None]
    even, plain = (thin(rng(), x, 500, power) for power in (1.0, 0.0))
    assert len(set(even)) == 500 and np.sum(even >= 20_000) > 80 > 10 > np.sum(plain >= 20_000)
