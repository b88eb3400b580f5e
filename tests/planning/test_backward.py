import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning.drift import OPTIMUM, WEIGHTS, drift, probe, step
from tests.support import KEY, Linear

START = {"position": 0, "budget": 1}


def learned_weights(plan):
    return np.stack([fit.model.weights for fit in plan.fits], axis=-2)


def test_plan_with_ascent_says_so_and_counts_its_work():
    plan = rr.plan(KEY, drift(), Linear(), samples=10)
    plan.check()
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)
    assert not plan.exact_argmax.any()
    assert (plan.queries, plan.steps) == (40, 10 * (4 + 3 + 2 + 1))
    assert [plan.policy(h, START).item() for h in range(4)] == [1, 1, -1, -1]
    assert plan.q(0, START, [1]) == pytest.approx(OPTIMUM)
    assert rr.evaluate(KEY, drift(), plan.policy).mean == pytest.approx(OPTIMUM)
    with pytest.raises(ValueError, match="h must be a level from 0 to 3"):
        plan.policy(4, START)
    with pytest.raises(ValueError, match="state must have shape"):
        plan.policy(0, [0, 1])
    with pytest.raises(ValueError, match="action must have shape"):
        plan.q(0, START, [1, 1])


def finite_drift(**changes):
    def probe_a_row(key, h):
        state, action = probe(key, h)
        return state, jnp.where(action[0] > 0, 1, -1)

    return drift(actions=rr.Finite([-1, 0, 1]), probe=probe_a_row, **changes)


def test_finite_actions_are_exact_and_come_back_as_rows():
    plan = rr.plan(KEY, finite_drift(), Linear())
    assert plan.exact_argmax.all()
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)
    assert plan.policy(3, START) == -1
    assert jnp.issubdtype(plan.policy(3, START).dtype, jnp.integer)


def scaled_step(scale, *arguments):
    reward, following = step(*arguments)
    return scale * reward, following


def test_one_compilation_serves_all_levels_keys_and_instances():
    class Counted(Linear):
        @staticmethod
        @chex.assert_max_traces(n=2)  # Once for the start, and once in the loop of restarts.
        def init(key, x, y):
            return Linear().init(key, x, y)

    sim = finite_drift(horizon=12)
    compilations = []

    def listen(event, seconds, **_):
        compilations.extend([event] if event.endswith("backend_compile_duration") else [])

    rr.plan(KEY, dataclasses.replace(sim, step=Partial(scaled_step, 1.0)), Counted())
    other_key, other = jax.random.key(1), dataclasses.replace(sim, step=Partial(scaled_step, 3.0))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        plan = rr.plan(other_key, other, Counted())
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compilations
    np.testing.assert_allclose(plan.fits[0].model.weights[0], 3 * 12)


def test_closure_over_a_traced_value():
    def best_return(scale):
        sim = finite_drift(step=lambda *arguments: scaled_step(scale, *arguments))
        plan = rr.plan(KEY, sim, Linear(), samples=10)
        return plan.ok, rr.evaluate(KEY, sim, plan.policy, episodes=2).mean

    ok, returns = jax.vmap(best_return)(jnp.array([1.0, 2.0]))
    assert ok.all()
    np.testing.assert_allclose(returns, [OPTIMUM, 2 * OPTIMUM])


def test_one_family_a_level():
    class Frugal(Linear):
        def default_samples(self, d):
            return 17

    plan = rr.plan(KEY, finite_drift(), [Linear(), Frugal(), Linear(), Frugal()])
    assert [fit.queries for fit in plan.fits] == [218, 17, 218, 17]
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)


def test_terminal_states_earn_nothing():
    sim = finite_drift(terminal=lambda h, state: h >= 2)
    plan = rr.plan(KEY, sim, Linear(), samples=10)
    assert plan.ok
    assert plan.steps == 10 * (2 + 1)
    np.testing.assert_allclose(learned_weights(plan)[:2], [[2, -0.5, 1.5], WEIGHTS[3]], atol=1e-12)
    assert plan.q(2, START, 1) == 0
    assert rr.evaluate(KEY, sim, plan.policy).mean == pytest.approx(2)


@pytest.mark.parametrize(
    ("spoil", "status"),
    [(lambda reward: reward**2, rr.Status.MISFIT), (lambda _: jnp.nan, rr.Status.NON_FINITE)],
)
def test_a_plan_that_holds_a_failed_fit_is_not_ok(spoil, status):
    def spoilt(key, h, state, action):
        reward, following = step(key, h, state, action)
        return jnp.where(h == 1, spoil(reward), reward), following

    with pytest.warns(rr.RecoveryWarning, match=f"Level 1 is {status.name}"):
        plan = rr.plan(KEY, finite_drift(step=spoilt), Linear())
    assert not plan.ok
    assert plan.status[1:].tolist() == [status, rr.Status.EXACT, rr.Status.EXACT]
    with pytest.raises(rr.RecoveryError, match="Level 1"):
        plan.check()


def test_an_unbounded_maximum_is_a_status():
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED"):
        plan = rr.plan(KEY, drift(actions=rr.Unbounded(1), horizon=1), Linear())
    assert plan.fits[0].ok
    assert not plan.ok


def test_design_shrinks_to_the_radius_for_a_family_that_is_not_homogeneous():
    sim = rr.Simulator(
        horizon=1,
        dim=2,
        actions=rr.Finite([0]),
        features=lambda h, state, action: state,
        step=lambda key, h, state, action: (state[0] - state[1], state),
        reset=lambda key: jnp.zeros(2),
        locate=lambda h, x: (jnp.where(x @ x <= 0.01, x, jnp.nan), 0),
        radius=0.1,
    )
    plan = rr.plan(KEY, sim, Linear(), dtype="float32")
    assert plan.ok
    assert plan.fits[0].model.weights.dtype == np.float32
    np.testing.assert_allclose(plan.fits[0].model.weights, [1, -1], rtol=1e-5)
