"""Features that fill only part of the space, on which alone Q has to be determined."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY

REWARDS, MOVES = np.array([[1.0, 0], [3, 0.5], [0, 9]]), np.array([[0, 1], [2, 0], [1, 2]])


def true_q(moves):
    values, levels = np.zeros(3), []
    for _ in range(3):
        levels.insert(0, REWARDS + values[moves])
        values = levels[0].max(axis=1)
    return np.array(levels)


def step(moves, noise, key, h, state, action):
    reward, following = (jnp.asarray(it)[state, action] for it in (REWARDS, moves))
    return reward + noise * jax.random.normal(key), following


def probe(probed, key, h):
    return tuple(jax.random.randint(key, (2,), 0, jnp.array([probed, 2])))


TABLE = rr.Simulator(
    horizon=3,
    actions=rr.Finite([0, 1]),
    features=lambda h, state, action: jax.nn.one_hot(2 * state + action, 6),
    step=Partial(step, MOVES, 0.0),
    reset=lambda key: 0,
    probe=Partial(probe, 3),
)
FAMILY = rr.Polynomial(1)


def table(moves=MOVES, probed=3, noise=0.0):
    parts = {"step": Partial(step, moves, noise), "probe": Partial(probe, probed)}
    return dataclasses.replace(TABLE, stochastic=noise > 0, **parts)


def learned_q(plan):
    return np.array([fit.model(np.eye(6)).reshape(3, 2) for fit in plan.fits])


@pytest.mark.parametrize(("noise", "error"), [(0, 1e-10), (0.1, 0.1)])
def test_a_table_whose_every_entry_was_tried_is_ok(noise, error):
    plan = rr.plan(KEY, table(noise=noise), FAMILY, samples=300)
    assert plan.ok
    np.testing.assert_allclose(learned_q(plan), true_q(MOVES), atol=error)
    assert plan.level_steps.tolist() == [900, 600 + 2048, 300 + 2048]


def test_a_state_that_the_probe_leaves_out_matters_only_if_a_step_leads_there():
    with pytest.warns(rr.RecoveryWarning, match="UNDERDETERMINED"):
        plan = rr.plan(KEY, table(probed=2), FAMILY, samples=300)
    assert plan.status[1:].tolist() == [rr.Status.UNDERDETERMINED] * 2
    plan = rr.plan(KEY, table(MOVES % 2, probed=2), FAMILY, samples=300)
    assert plan.ok
    np.testing.assert_allclose(learned_q(plan)[:, :2], true_q(MOVES % 2)[:, :2], atol=1e-10)


def test_a_table_with_an_untried_entry_is_never_ok():
    def run(key):
        plan = rr.plan(key, TABLE, FAMILY, samples=16, labels="backup")
        return plan.ok, jnp.stack([fit.model(np.eye(6)) for fit in plan.fits])

    ok, found = jax.jit(jax.vmap(run))(jax.random.split(KEY, 64))
    right = np.abs(found - true_q(MOVES).reshape(3, 6)).max(axis=(1, 2)) < 1e-9
    assert 8 < ok.sum() < 56 and right[np.asarray(ok)].all()


def test_features_on_a_circle_determine_a_quadratic_there():
    def reward(angle, action):
        return jnp.cos(2 * angle) - (action[0] - jnp.sin(angle)) ** 2

    sim = rr.Simulator(
        horizon=2,
        actions=rr.Box(-1, 1),
        features=lambda h, angle, action: jnp.array([jnp.cos(angle), jnp.sin(angle), action[0]]),
        step=lambda key, h, angle, action: (reward(angle, action), angle + 1),
        reset=lambda key: 0.5,
        probe=lambda key, h: (
            9 * jax.random.normal(jax.random.fold_in(key, 1)),
            rr.Box(-1, 1).sample(key),
        ),
        affine=True,
    )
    plan = rr.plan(KEY, sim, rr.Polynomial(2))
    assert plan.ok
    assert plan.value.mean == pytest.approx(np.cos(1) + np.cos(3))
