"""Plans whose every fit is ok, judged by playing them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl_recover as rr
from jaxrl_recover.planning.objections import Objection
from tests.support import KEY

pytestmark = pytest.mark.slow

KEYS, BOX = jax.random.split(KEY, 20), rr.Box(0, 1)


@jax.jit
def dial(key, prize, level, bound):
    """Q is quadratic where it is probed, but for a twentieth of [-1, 1] at the start of one level.

    Return the plan, and whether it wins the prize there. Actions beyond 2 are very bad.
    """
    place_key, plan_key = jax.random.split(key)
    place = jax.random.uniform(place_key, minval=0.2, maxval=0.95)

    def wins(h, state, action):
        return (h == level) & (state == 0) & (jnp.abs(action[0] - place) < 0.05)

    def step(key, h, state, action):
        reward = prize * wins(h, state, action) - 100 * (jnp.abs(action[0]) > 2)
        return reward - (action[0] - state / 10) ** 2, state

    def probe(key, h):
        state = jax.random.randint(jax.random.fold_in(key, 1), (), 0, 10)
        return state, rr.Box(-1, 1).sample(key)

    sim = rr.Simulator(
        horizon=3,
        actions=rr.Box(-bound, bound),
        features=lambda h, state, action: jnp.append(state / 10, action),
        step=step,
        reset=lambda key: 0,
        probe=probe,
        affine=True,
    )
    plan = rr.plan(plan_key, sim, rr.Polynomial(2))
    return plan, wins(level, 0, plan.policy(level, 0))


def test_a_missed_prize_in_a_box_is_not_ok_and_a_plan_without_one_is():
    assert all(dial(key, 0.0, 0, 1.0)[0].ok for key in KEYS)
    for level in (0, 2):
        results = [dial(key, 100.0, level, 1.0) for key in KEYS]
        missed = [plan for plan, won in results if not won and all(it.ok for it in plan.fits)]
        assert missed and not any(plan.ok for plan in missed)
        with pytest.raises(rr.RecoveryError, match=rf"Level {level} .* another action.* rr.solve"):
            missed[0].check()


def test_a_continuous_action_beyond_the_queries_may_do_worse_than_its_q_says():
    assert dial(KEY, 0.0, 0, 5.0)[0].ok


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

    beaten = [Objection.BETTER_SEQUENCE, 0, 0]
    for wage in (0.0, 1e9):
        assert all(run(key, 0.0, wage).ok for key in KEYS)
        assert all(run(key, 10.0, wage).objections.tolist() == beaten for key in KEYS)


def test_a_live_simulator_has_every_action_tried_where_its_policy_goes():
    sim = rr.Simulator(
        horizon=2,
        actions=rr.Finite(jnp.arange(40)),
        features=lambda h, state, action: state[None],
        step=lambda key, h, state, action: (1 + 100.0 * (h == 1) * (action == 7), state),
        reset=jax.random.normal,
        sequential=True,
    )
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is MISFIT.*another action.*earns 2 "):
        plan = rr.plan_online(KEY, sim, rr.Polynomial(1), explore_prefix=True)
    assert plan.fits[1].ok and (plan.queries, plan.steps) == (8, 16)


def lost_sales():
    """An inventory whose orders take two steps to come. Its optimal return is -87.69."""
    below = scipy.stats.poisson.cdf(np.arange(40), 5)

    def step(key, h, state, order):
        demand = (below < jax.random.uniform(key)).sum()
        left = jnp.maximum(state[0] - demand, 0)
        cost = left + 4 * jnp.maximum(demand - state[0], 0)
        return -cost, jnp.array([left + state[1], order[0]])

    def probe(key, h):
        point = jax.random.randint(key, (3,), 0, jnp.array([17, 11, 11])).astype(float)
        return point[:2], point[2:]

    return rr.Simulator(
        horizon=20,
        actions=rr.Finite(np.arange(11.0)[:, None]),
        features=lambda h, state, order: (jnp.append(state, order) - jnp.array([8, 5, 5])) / 3,
        step=step,
        reset=lambda key: jnp.array([5.0, 4.0]),
        probe=probe,
        stochastic=True,
    )


def test_a_plan_that_has_diverged_is_not_excused_by_its_standard_errors():
    with pytest.warns(rr.RecoveryWarning, match="MISFIT: Q fits the queries.*rr.solve"):
        plan = rr.plan(KEY, lost_sales(), rr.Polynomial(3), labels="backup", samples=300)
    assert plan.value.mean < -110 and plan.predicted > 0
    assert plan.objections[0] != Objection.NONE
