"""A function that is kept between calls is read again in each, and compiled only if it changed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY, compilations

BOX = rr.Box([-1.0], 1.0)
STILL = rr.Simulator(
    horizon=1, actions=BOX, step=lambda key, h, state, a: (a[0], state), reset=lambda key: 0.0
)


def test_a_compiled_reward_is_read_again():
    now = {"level": 1.0}
    reward = Partial(lambda action: now["level"])
    for now["level"] in (1.0, 2.0):
        assert rr.baselines.zero_order_ascent(KEY, reward, BOX, rounds=1).reward == now["level"]
    with pytest.raises(ValueError, match=r"^reward gives different results"):
        rr.baselines.zero_order_ascent(KEY, Partial(lambda a: np.random.normal()), BOX, rounds=1)


@pytest.mark.slow
@pytest.mark.parametrize("own", [False, True])
def test_a_kept_learner_is_read_again(own):
    now = {}

    def eta(theta, action):
        return -jnp.sum((action - theta * now["peak"]) ** 2)

    class Own(NamedTuple):
        thetas: jax.Array

        def eta(self, theta, action):
            return eta(theta, action)

        def init(self, key, example, rounds):
            return jnp.ones(1)

        def update(self, key, state, feedback):
            return state

        def mixture(self, state):
            return state, self.thetas

        def maximize(self, state, actions):
            return jax.grad(eta, 1)(1.0, jnp.zeros(1)) / 2

    learner = Own(jnp.ones(1)) if own else rr.viol.ExponentialWeights(eta, jnp.ones(1))

    def second_action():
        search = rr.viol.AskTell(KEY, learner, BOX, rounds=2)
        search.tell(0 * search.ask())
        return search.ask()[0, 0]

    for now["peak"] in (0.5, -0.5):
        assert second_action() == pytest.approx(now["peak"], abs=1e-4)
    with compilations() as names:
        second_action()
    assert not names


def test_a_policys_mean_is_read_again():
    now = {}
    policy = rr.viol.GaussianPolicy(lambda psi, h, state: psi * now["gain"], [1.0])
    for now["gain"] in (0.5, -0.5):
        assert rr.evaluate(KEY, STILL, policy, episodes=1).mean == now["gain"]


@pytest.mark.parametrize("name", ["eta", "theta", "mean", "project", "reward"])
def test_rl_refuses_randomness_from_outside_the_key(name):
    def noise(where):
        return np.random.normal() if where == name else 0.0

    learner = rr.viol.OnlineGradient(
        lambda theta, state, action: state + noise("eta"),
        lambda key: jnp.zeros(1) + noise("theta"),
        rr.viol.neural_dynamics(STILL).optimizer,
    )
    policy = rr.viol.GaussianPolicy(
        lambda psi, h, state: psi + noise("mean"), [0.0], project=lambda psi: psi + noise("project")
    )
    with pytest.raises(ValueError, match=f"^{name} gives different results"):
        rr.viol.rl(KEY, STILL, learner, policy, reward=lambda *_: noise("reward"), episodes=1)
