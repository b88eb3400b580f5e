"""Plans on finite tables: where Q must be determined, and what the validation rollouts find.

Every test uses one simulator, whose arrays say what it does, so the tests share their programs.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.objections import Objection
from tests.support import KEY

pytestmark = pytest.mark.slow

HORIZON, STATES, DIM, FAMILY = 3, 64, 6, rr.Polynomial(1)
KEYS = jax.random.split(KEY, 20)


class Table(NamedTuple):
    """Its arrays may list fewer states and actions than the simulator has. They are repeated."""

    features: np.ndarray  # (states, actions, at most DIM)
    rewards: np.ndarray  # (states, actions), or one such table for each level.
    moves: np.ndarray  # (states, actions)
    probed: np.ndarray | float = 1.0  # The odds that a probe falls on each state and action.
    starts: int = 1  # An episode begins in one of the first so many states.
    noise: float = 0.0
    lottery: float = 0.0  # It is paid with chance 0.05.


def step(table, key, h, state, action):
    noise_key, lottery_key = jax.random.split(key)
    noise = table.noise * jax.random.normal(noise_key)
    lottery = jnp.where(jax.random.uniform(lottery_key) < 0.05, table.lottery, 0)
    return table.rewards[h, state, action] + noise + lottery, table.moves[state, action]


def probe(table, key, h):
    entry = jax.random.choice(key, table.probed.size, p=table.probed.ravel() / table.probed.sum())
    return divmod(entry, table.probed.shape[1])


def in_full(table, options):
    """Return the table with all of its states, actions, levels and features."""
    shape = table.moves.shape
    at = np.ix_(np.arange(STATES) % shape[0], np.arange(options) % shape[1])
    return table._replace(
        features=np.pad(1.0 * table.features, [(0, 0), (0, 0), (0, DIM - table.features.shape[2])])[
            at
        ],
        rewards=np.broadcast_to(1.0 * table.rewards, (HORIZON, *shape))[:, *at],
        moves=table.moves[at],
        probed=np.broadcast_to(1.0 * table.probed, shape)[at],
    )


def simulator(table, **options):
    return rr.Simulator(
        horizon=HORIZON,
        dim=DIM,
        actions=rr.Finite(np.arange(table.moves.shape[1])),
        features=Partial(lambda table, h, state, action: table.features[state, action], table),
        step=Partial(step, table),
        reset=Partial(lambda table, key: jax.random.randint(key, (), 0, table.starts), table),
        probe=Partial(probe, table),
        **options,
    )


def learned_q(plan, table):
    return jnp.stack([jax.vmap(fit.model)(table.features) for fit in plan.fits])


def planner(function, options, stochastic, **settings):
    """Return a function from a table to a batch of plans, one for each key, and their Q."""

    @jax.jit
    def run(key, table):
        plan = function(key, simulator(table, stochastic=stochastic), FAMILY, **settings)
        return plan, learned_q(plan, table)

    def run_all(table):
        results = [run(key, in_full(table, options)) for key in KEYS]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    return run_all


@jax.jit
def _exact(table):
    def run(key):
        plan = rr.plan(key, simulator(table), FAMILY, samples=100)
        return plan, learned_q(plan, table)

    return jax.vmap(run)(KEYS)


def exact(table):
    return jax.device_get(_exact(in_full(table, 4)))


noisy = planner(rr.plan, 40, True, samples=1000)
online = planner(rr.plan_online, 4, False, samples=100)
noisy_online = planner(rr.plan_online, 4, True, samples=40, explore_prefix=True)


def true_q(table, discount=1):
    values, levels = np.zeros(len(table.moves)), []
    for _ in range(HORIZON):
        levels.insert(0, table.rewards + discount * values[table.moves])
        values = levels[0].max(axis=1)
    return np.array(levels)


ONE_HOT = Table(
    np.eye(6).reshape(3, 2, 6),
    np.array([[1, 0], [3, 0.5], [0, 9]]),
    np.array([[0, 1], [2, 0], [1, 2]]),
)


def largest_errors(q, table, states=3):
    return np.abs(q[..., :states, :2] - true_q(table)[:, :states]).max(axis=(1, 2, 3))


@pytest.mark.parametrize(
    ("run", "noise", "error"), [(exact, 0.0, 1e-10), (noisy, 0.1, 0.1)], ids=["exact", "noisy"]
)
def test_a_table_whose_every_entry_was_tried_is_ok(run, noise, error):
    plans, q = run(ONE_HOT._replace(noise=noise))
    assert plans.ok.sum() >= (19 if noise else 20) and largest_errors(q, ONE_HOT).max() < error
    count = plans.level_queries[0, 0]
    assert plans.level_steps[0].tolist() == [3 * count, 2 * count + 2048, count + 2048]


def test_a_state_that_the_probe_leaves_out_matters_only_if_a_step_leads_there():
    table = ONE_HOT._replace(probed=np.array([[1], [1], [0]]))
    assert np.all(exact(table)[0].status[:, 1:] == rr.Status.UNDERDETERMINED)
    table = table._replace(moves=table.moves % 2)
    plans, q = exact(table)
    assert plans.ok.all() and largest_errors(q, table, states=2).max() < 1e-10


def test_a_table_with_an_untried_entry_is_never_ok():
    plans, q = exact(ONE_HOT._replace(probed=np.array([[1, 1], [1, 1], [1, 0.08]])))
    right = largest_errors(q, ONE_HOT) < 1e-9
    assert 2 < plans.ok.sum() < 18 and right[np.asarray(plans.ok)].all()


@pytest.mark.parametrize(
    "run",
    [rr.plan, partial(rr.plan, labels="backup"), partial(rr.plan_online, explore_prefix=True)],
    ids=["rollout", "backup", "online"],
)
def test_a_plan_recovers_the_discounted_q(run):
    # Two steps of patience lead to a rich state, which is worth them only with no discount.
    rewards, moves = np.array([[1, 0], [1, 0], [3.5, 0]]), np.array([[0, 1], [0, 2], [2, 0]])
    table = ONE_HOT._replace(rewards=rewards, moves=moves)
    sim = simulator(jax.device_put(in_full(table, 2)), discount=0.5)
    plan, expected = run(KEY, sim, FAMILY, samples=200), true_q(table, 0.5)[0, 0]
    assert plan.ok and plan.policy(0, 0) == 0 != true_q(table)[0, 0].argmax()
    np.testing.assert_allclose([plan.q(0, 0, action) for action in (0, 1)], expected)
    np.testing.assert_allclose([plan.value.mean, plan.predicted], expected.max())


def hidden_prize(seed, prize, level, states=STATES):
    """Q is linear in random features, but for the worst action at one state on the best path.

    Return the table, and that state and action.
    """
    rng, state = np.random.default_rng(seed), 0
    features, moves = rng.normal(size=(states, 4, DIM)), rng.integers(states, size=(states, 4))
    q = np.einsum("saf,hf->hsa", features, rng.normal(size=(HORIZON, DIM)))
    rewards = q - np.vstack([q.max(axis=2)[1:], np.zeros(states)])[:, moves]
    for h in range(level):
        state = moves[state, q[h, state].argmax()]
    action = q[level, state].argmin()
    rewards[level, state, action] += prize
    return Table(features, rewards, moves), state, action


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level", [0, 2])
def test_a_missed_prize_is_not_ok_and_a_plan_without_one_is(level, seed):
    assert exact(hidden_prize(seed, 0, level)[0])[0].ok.all()
    table, state, action = hidden_prize(seed, 100, level)
    plans, q = exact(table)
    missed = (q[:, level, state].argmax(axis=1) != action) & np.all([it.ok for it in plans.fits], 0)
    assert missed.any() and not plans.ok[missed].any()
    with pytest.raises(rr.RecoveryError, match=rf"Level {level} .* another action.* rr.solve"):
        take(plans, missed.argmax()).check()


def test_noisy_online_trials_find_a_prize_that_few_episodes_can_reach():
    def run(prize):
        table, state, action = hidden_prize(0, prize, 0, states=16)
        plans, q = noisy_online(table._replace(starts=4, noise=1.0))
        return plans.ok, q[:, 0, state].argmax(axis=1) == action

    assert run(0)[0].sum() >= 18
    ok, won = run(100)
    assert not won.all() and not np.any(ok & ~won)


@pytest.mark.parametrize(
    ("run", "noise"), [(exact, 0.0), (noisy, 0.1), (online, 0.0)], ids=["exact", "noisy", "online"]
)
def test_a_prize_three_departures_from_the_policy_is_found_by_chance(run, noise):
    def table(prize):  # The state counts how often action 3 was taken, and the features omit it.
        state, action = np.indices((4, 4))
        rewards = prize * (state == 2) * (action == 3) - action
        return Table(action[..., None], rewards, state + (action == 3), state == 0, noise=noise)

    assert run(table(0))[0].ok.all()
    plans, q = run(table(100))
    missed = q[:, 0, 0, :4].argmax(axis=1) != 3
    assert missed.sum() >= 10 and plans.ok[missed].sum() <= (run is online)
    beaten = plans.objections[:, 0] == Objection.BETTER_SEQUENCE
    assert np.any(missed & beaten)
    assert "random sequence of actions earns more" in str(take(plans, beaten.argmax()))


def test_under_noise_a_prize_is_told_from_a_rare_reward():
    def run(prize):  # The lottery is worth 1, whatever the action. Only action 0 is probed.
        state, action = np.indices((STATES, 40))
        features = np.random.default_rng(0).normal(size=(STATES, 1))[state]
        rewards = np.multiply.outer([0, 0, prize], action == 7)
        return noisy(Table(features, rewards, state, action == 0, STATES, lottery=20.0))[0]

    sound = run(0)
    assert sound.ok.sum() >= 19
    # A return is three draws of variance 19, and there are 1,000 episodes.
    assert sound.value.stderr.mean() == pytest.approx((3 * 19 / 1000) ** 0.5, rel=0.1)
    assert sound.value.mean.mean() == pytest.approx(3, abs=0.15)
    plans = run(100)
    assert plans.objections.tolist().count([0, 0, Objection.OTHER_ACTION]) >= 19
    assert not plans.ok.any()
