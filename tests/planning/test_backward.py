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

pytestmark = pytest.mark.slow

SAMPLES = 6 * 3 + 200  # The default for a family that suggests none.
START = {"position": 0, "budget": 1}


class Cornered(Linear):
    """Its own maximiser on a box spares the tests from compiling an ascent."""

    def maximize(self, model, offset, slope, actions):
        best = jnp.where(model.weights @ slope > 0, actions.high, actions.low)
        return rr.Maximum(best, jnp.bool_(True), jnp.bool_(True))


def learned_weights(plan):
    return np.stack([fit.model.weights for fit in plan.fits], axis=-2)


def test_plan_with_ascent_says_so_and_counts_its_work():
    plan = rr.plan(KEY, drift(affine=False), Cornered())
    plan.check()
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)
    assert not plan.exact_argmax.any()
    assert (plan.queries, plan.steps) == (4 * SAMPLES, SAMPLES * (4 + 3 + 2 + 1))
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


def varied_step(scale, square, noise, key, h, state, action):
    """Level 1's reward may gain a multiple of its square, and level 3's may be random."""
    reward, following = scaled_step(scale, key, h, state, action)
    reward += jnp.where(h == 1, square * reward**2, 0)
    return reward + jnp.where(h == 3, noise * jax.random.normal(key), 0), following


def finite_drift(scale=1.0, square=0.0, last=3, largest_budget=9.0, **changes):
    """Its numbers are leaves, so all these simulators share their compiled programs."""

    def terminal(last, largest_budget, h, state):
        return (h > last) | (state["budget"] > largest_budget)

    parts = {
        "probe": Partial(probe_a_row),
        "step": Partial(varied_step, scale, square, 0.0),
        "terminal": Partial(terminal, last, largest_budget),
    }
    return drift(actions=rr.Finite([-1, 0, 1]), **parts | changes)


def test_finite_actions_are_exact_and_come_back_as_rows():
    plan = rr.plan(KEY, finite_drift(), Cornered())
    assert plan.exact_argmax.all() and plan.queries == 4 * SAMPLES
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)
    assert plan.policy(3, START) == -1
    assert jnp.issubdtype(plan.policy(3, START).dtype, jnp.integer)


def test_one_compilation_serves_all_levels_keys_and_instances():
    rr.plan(KEY, finite_drift(), Cornered())
    key, sim = jax.random.key(1), finite_drift(scale=3.0)
    with compilations() as names:
        plan = rr.plan(key, sim, Cornered())
    assert not names
    np.testing.assert_allclose(learned_weights(plan), 3 * np.array(WEIGHTS), atol=1e-12)
    traces = []

    class Counted(Cornered):
        def init(self, key, x, y):
            traces.append(x.shape)
            return super().init(key, x, y)

    with compilations() as names:
        plan = rr.plan(KEY, finite_drift(horizon=12, terminal=None), Counted())
    assert len(traces) <= 5  # Three to see if it has changed, the start, and the loop of restarts.
    assert names.count("_label") == names.count("_store") == 1
    np.testing.assert_allclose(plan.fits[0].model.weights[0], 12)


def test_a_new_simulator_compiles_only_what_calls_it_and_sees_what_its_functions_read_now():
    rr.plan(KEY, finite_drift(), Cornered())
    gain = [None]

    def gained_step(*arguments):
        return scaled_step(gain[0], *arguments)

    for gain[0] in (2, 3):
        sim = finite_drift(step=gained_step)
        with compilations() as names:
            plan = rr.plan(KEY, sim, Cornered())
        assert names == ["_find_violations", "_label", "_play_validation"]
        np.testing.assert_allclose(learned_weights(plan), gain[0] * np.array(WEIGHTS), atol=1e-12)


def test_recover_shares_the_fit_of_a_plan():
    count = rr.plan(KEY, finite_drift(), Cornered()).fits[0].queries
    x = gaussian(0, int(count), 3)
    x, y = jax.device_put((x, x[:, 0]))
    with compilations() as names:
        fit = rr.recover(KEY, Cornered(), x, y)
    assert fit.ok and set(names) <= {"isfinite", "_reduce_all"}  # They check its input.


def test_a_traced_plan_is_the_eager_one_and_shows_a_false_claim_as_a_status():
    def run(scale, noise):  # The simulator may close over traced values.
        sim = finite_drift(step=lambda *arguments: varied_step(scale, 0.0, noise, *arguments))
        plan = rr.plan(KEY, sim, Cornered())
        return dataclasses.replace(plan, policy=rr.evaluate(KEY, sim, plan.policy, episodes=2).mean)

    plans = jax.jit(jax.vmap(run))(jnp.array([1.0, 2, 1]), jnp.array([0, 0, 1e-9]))
    assert plans.ok.tolist() == [True, True, False]
    assert plans.status[2, 3] == rr.Status.BAD_SIMULATOR
    np.testing.assert_allclose(plans.policy[:2], [OPTIMUM, 2 * OPTIMUM])
    eager = dataclasses.replace(rr.plan(KEY, finite_drift(), Cornered()), policy=OPTIMUM)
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

    plan = rr.plan(KEY, finite_drift(terminal=None), [kind(20), kind(30)] * 2)
    assert [fit.queries for fit in plan.fits] == [20, 30, 20, 30]
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)


def test_terminal_states_earn_nothing():
    sim = finite_drift(last=1)
    plan = rr.plan(KEY, sim, Cornered())
    assert plan.ok
    assert plan.steps == SAMPLES * (2 + 1)
    np.testing.assert_allclose(learned_weights(plan)[:2], [[2, -0.5, 1.5], WEIGHTS[3]], atol=1e-12)
    assert plan.q(2, START, 1) == 0
    assert rr.evaluate(KEY, sim, plan.policy).mean == pytest.approx(2)


def test_the_family_need_not_hold_the_zeros_of_terminal_states():
    plan = rr.plan(KEY, finite_drift(largest_budget=2.0), Cornered())
    assert plan.ok and plan.q(0, {"position": 1, "budget": 3}, 1) == 0
    np.testing.assert_allclose(learned_weights(plan), WEIGHTS, atol=1e-12)


def test_a_nan_reward_is_reported_where_it_was_paid():
    def spoilt(key, h, state, action):  # Only a rollout takes level 2 to the edge of the box.
        reward, following = step(key, h, state, action)
        return jnp.where((h == 2) & (jnp.abs(action[0]) == 1), jnp.nan, reward), following

    with pytest.warns(rr.RecoveryWarning, match="Level 2 is NON_FINITE: step returned a reward"):
        plan = rr.plan(KEY, drift(step=spoilt), Cornered())
    assert plan.finite_rewards.tolist() == [True, True, False, True]
    assert plan.fits[2].ok


@pytest.mark.parametrize(
    ("factor", "status"), [(1.0, rr.Status.MISFIT), (np.nan, rr.Status.NON_FINITE)]
)
def test_a_plan_that_holds_a_failed_fit_is_not_ok(factor, status):
    with pytest.warns(rr.RecoveryWarning, match=f"Level 1 is {status.name}"):
        plan = rr.plan(KEY, finite_drift(square=factor), Cornered())
    assert not plan.ok
    assert plan.status[1:].tolist() == [status, rr.Status.EXACT, rr.Status.EXACT]
    with pytest.raises(rr.RecoveryError, match="Level 1"):
        plan.check()


def within_a_ball(reward, dim, radius, **options):
    return rr.Simulator(
        horizon=1,
        dim=dim,
        actions=rr.Finite([0]),
        features=lambda h, state, action: state,
        step=lambda key, h, state, action: (reward(state), state),
        reset=lambda key: jnp.zeros(dim),
        locate=lambda h, x: (jnp.where(x @ x <= radius**2, x, jnp.nan), 0),
        radius=radius,
        **options,
    )


def test_queries_stay_within_the_radius_for_a_family_that_is_not_homogeneous():
    sim = within_a_ball(lambda x: x[0] - x[1], 2, 0.1, terminal=lambda h, x: x[0] < -0.05)
    plan = rr.plan(jax.random.key(0, impl="rbg"), sim, Cornered(), dtype="float32")
    assert plan.ok
    assert plan.fits[0].model.weights.dtype == np.float32
    np.testing.assert_allclose(plan.fits[0].model.weights, [1, -1], rtol=1e-5)


def sloped_step(slope, key, h, state, action):
    return 2 * state["position"] + slope * action[0] * state["budget"], state


def test_an_unbounded_maximum_is_a_status_and_a_slope_of_round_off_is_not_one():
    def run(slope):
        parts = {"actions": rr.Unbounded(1), "step": Partial(sloped_step, slope)}
        return rr.plan(KEY, drift(horizon=1, affine=False, **parts), Cornered())

    assert run(0.0).ok
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED"):
        plan = run(-1.5)
    assert plan.fits[0].ok
    assert not plan.ok


def test_rescaled_labels_cannot_hide_that_q_is_not_homogeneous():
    class Homogeneous(Linear):
        homogeneity = 1

    sim = within_a_ball(lambda x: x[0] * (x @ x), 31, 1.0)  # On a sphere this is linear.
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        assert not rr.plan(KEY, sim, Homogeneous()).ok
