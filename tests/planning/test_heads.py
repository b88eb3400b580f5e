"""A Q-function with one head for each action."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, gaussian, predict, random_network

Q, MOVES = random_network(0, 2, 3, "tanh", outputs=3), jnp.array([-1.0, 0.0, 2.0])
FAMILY, START = rr.TwoLayer(3, "tanh", bias=True, outputs=3), np.array([0.3, -0.2])


def step(key, h, state, move):
    """Its rewards make Q the optimal one on both levels."""
    after = jnp.tanh(state[::-1] + move)
    return Q(state)[jnp.argmax(move == MOVES)] - (h == 0) * Q(after).max(), after


SIM = rr.Simulator(
    horizon=2,
    actions=rr.Finite(MOVES),
    step=step,
    reset=lambda key: START,
    features=lambda h, state, move: state,
    locate=lambda h, x: (x, MOVES[0]),
)


@pytest.mark.slow
def test_the_plan_is_optimal_and_loads(tmp_path):
    plan = rr.plan(KEY, SIM, FAMILY)
    assert plan.ok
    assert plan.value.mean == pytest.approx(predict(Q, START).max(), abs=1e-9)
    assert rr.parameter_error(plan.fits[0].model, Q) < 1e-7
    rr.save(tmp_path / "plan", plan)
    policy, states = rr.load(tmp_path / "plan", simulator=SIM).policy, 2 * gaussian(0, 50, 2)
    best = predict(Q, states).argmax(axis=1)
    assert len(set(best)) > 1
    np.testing.assert_array_equal(jax.vmap(lambda it: policy(0, it))(states), MOVES[best])
    assert policy.q(1, START, 2.0) == pytest.approx(predict(Q, START)[2])


@pytest.mark.slow
def test_noisy_backups_reach_epsilon(tmp_path):
    def noisy(key, h, state, move):
        reward, after = step(key, h, state, move)
        return reward + 0.1 * jax.random.normal(key), after

    sim = dataclasses.replace(SIM, step=noisy, stochastic=True)
    plan = rr.plan(KEY, sim, FAMILY, labels="backup", epsilon=0.1, checkpoint=tmp_path / "plan")
    assert plan.ok
    assert rr.evaluate(KEY, SIM, plan.policy, 1).mean > predict(Q, START).max() - 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.plan(KEY, SIM, rr.TwoLayer(3, outputs=2)), "outputs=3, one for each action"),
        (lambda: rr.plan(KEY, SIM, [FAMILY, rr.TwoLayer(3)]), "or none may have any"),
        (lambda: rr.plan(KEY, SIM, FAMILY, samples=2), "samples must be at least 3"),
        (lambda: rr.plan(KEY, SIM, FAMILY, design="chosen"), 'design="random"'),
        (lambda: rr.plan_online(KEY, SIM, FAMILY), "needs plan"),
    ],
)
def test_what_heads_cannot_do_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
