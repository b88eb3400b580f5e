import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning.drift import OPTIMUM, WEIGHTS, drift, probe, scaled_step, step
from tests.support import KEY, Linear, compilations, gaussian

START = {"position": 0, "budget": 1}


class Cornered(Linear):
    """Its own maximiser on a box spares the tests from compiling an ascent."""

    def maximize(self, model, offset, slope, actions):
        best = jnp.where(model.weights @ slope > 0, actions.high, actions.low)
        return rr.Maximum(best, jnp.bool_(True), jnp.bool_(True))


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
    states = pd.DataFrame({"position": [0, 1, 2], "budget": [1, 2, 0.5]})
    assert plan.policy(2, states).tolist() == [[-1]] * 3
    np.testing.assert_allclose(plan.q(0, states, [[1], [0], [-1]]), [4, 9, 8.5])
    assert rr.evaluate(KEY, drift(), plan.policy).mean == pytest.approx(OPTIMUM)
    with pytest.raises(ValueError, match="h must be a level from 0 to 3"):
        plan.policy(4, START)
    with pytest.raises(ValueError, match="state must have shape"):
        plan.policy(0, [0, 1])
    with pytest.raises(ValueError, match="action must have shape"):
        plan.q(0, START, [1, 1])


def probe_a_row(key, h):
    state, action = probe(key, h)
    return state, jnp.where(action[0] > 0, 1, -1)


def finite_drift(**changes):
    parts = {"probe": Partial(probe_a_row), "step": Partial(scaled_step, 1.0)}
    return drift(actions=rr.Finite([-1, 0, 1]), **parts | changes)


def test_finite_actions_are_exact_and_come_back_as_rows():
    plan = rr.plan(KEY, finite_drift(), Linear())
    assert plan.exact_argmax.all() and plan.queries == 4 * (6 * 3 + 200)
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)
    assert plan.policy(3, START) == -1
    assert jnp.issubdtype(plan.policy(3, START).dtype, jnp.integer)


def test_one_compilation_serves_all_levels_keys_and_instances():
    rr.plan(KEY, finite_drift(), Linear())
    key, sim = jax.random.key(1), finite_drift(step=Partial(scaled_step, 3.0))
    with compilations() as names:
        plan = rr.plan(key, sim, Linear())
    assert not names
    np.testing.assert_allclose(learned_weights(plan), 3 * np.array(WEIGHTS), atol=1e-12)
    traces = []

    class Counted(Linear):
        def init(self, key, x, y):
            traces.append(x.shape)
            return super().init(key, x, y)

    with compilations() as names:
        plan = rr.plan(KEY, finite_drift(horizon=12), Counted())
    assert len(traces) <= 5  # Three to see if it has changed, the start, and the loop of restarts.
    assert names.count("_label") == names.count("_store") == 1
    np.testing.assert_allclose(plan.fits[0].model.weights[0], 12)


def test_a_second_simulator_of_the_same_shape_compiles_only_what_calls_it():
    rr.plan(KEY, finite_drift(), Linear())
    sim = finite_drift(step=lambda *arguments: scaled_step(2, *arguments))
    with compilations() as names:
        plan = rr.plan(KEY, sim, Linear())
    assert names == ["_find_violations", "_label", "_simulate"]  # Claims, labels and rehearsal.
    np.testing.assert_allclose(learned_weights(plan), 2 * np.array(WEIGHTS), atol=1e-12)


def test_recover_shares_the_fit_of_a_plan():
    count = rr.plan(KEY, finite_drift(), Linear()).fits[0].queries
    x = gaussian(0, int(count), 3)
    x, y = jax.device_put((x, x[:, 0]))
    with compilations() as names:
        fit = rr.recover(KEY, Linear(), x, y)
    assert fit.ok and set(names) <= {"isfinite", "_reduce_all"}  # They check its input.


def test_a_traced_plan_is_the_eager_one_and_may_close_over_a_traced_value():
    def run(scale):
        sim = finite_drift(step=lambda *arguments: scaled_step(scale, *arguments))
        plan = rr.plan(KEY, sim, Linear())
        return dataclasses.replace(plan, policy=rr.evaluate(KEY, sim, plan.policy, episodes=2).mean)

    plans = jax.jit(jax.vmap(run))(jnp.array([1.0, 2.0]))
    assert plans.ok.all()
    np.testing.assert_allclose(plans.policy, [OPTIMUM, 2 * OPTIMUM])
    eager = dataclasses.replace(rr.plan(KEY, finite_drift(), Linear()), policy=OPTIMUM)
    for traced, leaf in zip(*map(jax.tree.leaves, (plans, eager)), strict=True):
        np.testing.assert_allclose(np.asarray(traced)[0], leaf, atol=1e-12)


def test_one_family_a_level_even_if_their_fields_are_equal():
    def kind(count):
        class Sized(NamedTuple):
            tag: int
            dimension, init = Linear.dimension, Linear.init

            def default_samples(self, d):
                return count

        return Sized(1)

    plan = rr.plan(KEY, finite_drift(), [kind(20), kind(30)] * 2)
    assert [fit.queries for fit in plan.fits] == [20, 30, 20, 30]
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)


def test_terminal_states_earn_nothing():
    sim = finite_drift(terminal=lambda h, state: h >= 2)
    plan = rr.plan(KEY, sim, Linear(), samples=10)
    assert plan.ok
    assert plan.steps == 10 * (2 + 1)
    np.testing.assert_allclose(learned_weights(plan)[:2], [[2, -0.5, 1.5], WEIGHTS[3]], atol=1e-12)
    assert plan.q(2, START, 1) == 0
    assert rr.evaluate(KEY, sim, plan.policy).mean == pytest.approx(2)


def spoilt_step(factor, key, h, state, action):
    reward, following = step(key, h, state, action)
    return jnp.where(h == 1, factor * reward**2, reward), following


@pytest.mark.parametrize(
    ("factor", "status"), [(1.0, rr.Status.MISFIT), (np.nan, rr.Status.NON_FINITE)]
)
def test_a_plan_that_holds_a_failed_fit_is_not_ok(factor, status):
    with pytest.warns(rr.RecoveryWarning, match=f"Level 1 is {status.name}"):
        plan = rr.plan(KEY, finite_drift(step=Partial(spoilt_step, factor)), Linear())
    assert not plan.ok
    assert plan.status[1:].tolist() == [status, rr.Status.EXACT, rr.Status.EXACT]
    with pytest.raises(rr.RecoveryError, match="Level 1"):
        plan.check()


def within_a_ball(reward, dim, radius):
    return rr.Simulator(
        horizon=1,
        dim=dim,
        actions=rr.Finite([0]),
        features=lambda h, state, action: state,
        step=lambda key, h, state, action: (reward(state), state),
        reset=lambda key: jnp.zeros(dim),
        locate=lambda h, x: (jnp.where(x @ x <= radius**2, x, jnp.nan), 0),
        radius=radius,
    )


def test_queries_stay_within_the_radius_for_a_family_that_is_not_homogeneous():
    sim = within_a_ball(lambda x: x[0] - x[1], 2, 0.1)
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
            affine=True,
        ),
        **changes,
    )


def test_a_new_simulator_sees_what_its_functions_read_now():
    gain = [1.0]

    def gained_step(key, h, state, action):
        return gain[0] * action[0], state

    base = one_step(None, rr.Box(-1, 1))
    for gain[0] in (1.0, -1.0):
        plan = rr.plan(KEY, dataclasses.replace(base, step=gained_step), Cornered())
        assert plan.policy(0, 1.0) == gain[0]


def test_the_family_need_not_hold_the_zeros_of_terminal_states():
    sim = one_step(lambda s, a: s + a[0], rr.Box(-1, 1), terminal=lambda h, state: state < -1)
    plan = rr.plan(jax.random.key(0, impl="rbg"), sim, Cornered())
    np.testing.assert_allclose(plan.fits[0].model.weights, [1, 1])
    assert plan.q(0, -2.0, [1]) == 0


def sloped_step(slope, key, h, state, action):
    return 2 * state + slope * action[0], state


def test_an_unbounded_maximum_is_a_status_and_a_slope_of_round_off_is_not_one():
    base = one_step(None, rr.Unbounded(1), affine=False)
    level, sloped = (dataclasses.replace(base, step=Partial(sloped_step, it)) for it in (0.0, -1.5))
    assert rr.plan(KEY, level, Cornered()).ok
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED"):
        plan = rr.plan(KEY, sloped, Cornered())
    assert plan.fits[0].ok
    assert not plan.ok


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

    sim = within_a_ball(lambda x: x[0] * (x @ x), 31, 1.0)  # On a sphere this is linear.
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        assert not rr.plan(KEY, sim, Homogeneous()).ok
