import dataclasses
from typing import NamedTuple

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


def test_a_second_simulator_of_the_same_shape_shares_the_fit():
    compiled = []

    def listen(event, seconds, fun_name="", **_):
        compiled.extend([fun_name] if event.endswith("backend_compile_duration") else [])

    rr.plan(KEY, finite_drift(), Linear())
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        plan = rr.plan(KEY, finite_drift(step=lambda *it: scaled_step(2, *it)), Linear())
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert "jit(_label)" in compiled and "jit(fit_and_judge)" not in compiled
    np.testing.assert_allclose(learned_weights(plan), 2 * np.array(WEIGHTS), atol=1e-12)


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


def test_queries_stay_within_the_radius_for_a_family_that_is_not_homogeneous():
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


def one_step(reward, actions, **changes):
    """The features are a scalar state and the action."""
    return dataclasses.replace(
        rr.Simulator(
            horizon=1,
            dim=1 + actions.dim,
            actions=actions,
            features=lambda h, state, action: jnp.append(state, action),
            step=lambda key, h, state, action: (reward(state, action), state),
            reset=lambda key: 1.0,
            probe=lambda key, h: (jax.random.normal(jax.random.split(key)[0]), actions.sample(key)),
        ),
        **changes,
    )


def test_a_new_simulator_sees_what_its_functions_read_now():
    gain = [1.0]

    def gained_step(key, h, state, action):
        return gain[0] * action[0], state

    base = one_step(None, rr.Box(-1, 1))
    for gain[0] in (1.0, -1.0):
        plan = rr.plan(KEY, dataclasses.replace(base, step=gained_step), Linear())
        assert plan.policy(0, 1.0) == gain[0]


def test_the_family_need_not_hold_the_zeros_of_terminal_states():
    sim = one_step(lambda s, a: s + a[0], rr.Box(-1, 1), terminal=lambda h, state: state < -1)
    plan = rr.plan(jax.random.key(0, impl="rbg"), sim, Linear())
    np.testing.assert_allclose(plan.fits[0].model.weights, [1, 1])
    assert plan.q(0, -2.0, [1]) == 0


def test_a_slope_of_round_off_is_not_unbounded():
    assert rr.plan(KEY, one_step(lambda s, a: 2 * s, rr.Unbounded(1)), Linear()).ok


@pytest.mark.slow
def test_features_that_clip_the_action_to_its_ball_are_affine():
    def clipped(h, state, action):
        return jnp.append(state, action / jnp.maximum(1, jnp.linalg.norm(action)))

    sim = one_step(
        lambda s, a: jax.nn.relu(s + a[0] - a[1]), rr.Ball(2), features=clipped, affine=True
    )
    plan = rr.plan(KEY, sim, rr.TwoLayer(1))
    assert plan.exact_argmax.all()
    np.testing.assert_allclose(plan.policy(0, 1.0), np.array([1, -1]) / 2**0.5)


def test_a_large_feature_does_not_hide_a_bent_one():
    def bent(h, state, action):
        return jnp.append(2e4 + state, action - action**3)

    sim = one_step(lambda s, a: s, rr.Box(-1, 1), features=bent, affine=True)
    with pytest.raises(ValueError, match="affine=True"):
        rr.plan(KEY, sim, Linear(), dtype="float32")


def test_rescaled_labels_cannot_hide_that_q_is_not_homogeneous():
    class Homogeneous(Linear):
        homogeneity = 1

    sim = one_step(
        lambda s, a: s * (s**2 + a @ a),  # On a sphere this is linear.
        rr.Ball(30),
        probe=None,
        locate=lambda h, x: (x[0], x[1:]),
        radius=1.0,
    )
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        assert not rr.plan(KEY, sim, Homogeneous()).ok


def test_named_tuple_families_with_equal_fields_stay_apart():
    def kind(count):
        class Sized(NamedTuple):
            tag: int
            dimension, init = Linear.dimension, Linear.init

            def default_samples(self, d):
                return count

        return Sized(1)

    plan = rr.plan(KEY, finite_drift(horizon=2), [kind(20), kind(30)])
    assert [fit.queries for fit in plan.fits] == [20, 30]
