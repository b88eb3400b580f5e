"""The bound by gradient penalties, against SciPy's LP, Riccati and closed forms."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.bounds.ascent import AscentSettings, bound_gains
from jaxrl_recover.bounds.concave import ConcaveRelaxer, ConcaveSettings, Variant
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.solving.concavity import check_concave, why_no_concave_bound
from jaxrl_recover.solving.diagnose import diagnose
from scripts.bench.concave_problems import Stocks
from tests.support import KEY

pytestmark = pytest.mark.filterwarnings("ignore:The policy could not")
FLOAT, BUDGET, ROWS = np.dtype(float), 600_000, 64


def order_up_to(levels, gain, h, stock):
    return gain * (levels[h] - stock)


def tree_relaxer(tree, levels, gain, iterations=128, **settings):
    rule = Partial(order_up_to, jnp.asarray(levels, float), jnp.asarray(gain, float))
    problem = Relaxation(tree.simulator, None, rule)  # The rule serves a batch as it is.
    tuning = ConcaveSettings(**settings), iterations, ROWS
    return rule, ConcaveRelaxer(problem, FLOAT, True, 0.0, np.inf, 10**9, *tuning)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.integers(0, 999), st.floats(-1, 2), st.sampled_from([1, 32, 512]), st.sampled_from([1, 64])
)
def test_the_bound_holds_however_poor_the_policy_and_short_the_ascent(seed, gain, steps, draws):
    tree = Stocks.random(seed, outcomes=3)
    rule, relaxer = tree_relaxer(tree, np.random.default_rng(seed).uniform(0, 5, (3, 2)), gain)
    relaxer.iterations = steps
    paths = relaxer.paths(jax.random.key(seed), 4 * ROWS, draws)
    assert paths.best.mean() + 4 * paths.stderr(paths.best) > tree.optimum()
    assert abs(paths.own.mean() - tree.value(rule)) < 4 * paths.stderr(paths.own)


@pytest.mark.parametrize("seed", range(3))
def test_each_paths_bound_is_above_its_lp_and_closes_in_on_it(seed):
    """With one demand on each level, a penalty is a change in the prices of a certain problem."""
    certain, rng = Stocks.random(seed, outcomes=1), np.random.default_rng(seed)
    tree = certain._replace(demands=np.tile(certain.demands, (3, 1)), chances=np.full(3, 1 / 3))
    rule, relaxer = tree_relaxer(tree, rng.uniform(0, 5, (3, 2)), 1)
    own, charges = relaxer.follow(KEY, 0)[0], rng.normal(size=(3, ROWS, 2))
    actions, gains = np.asarray(own.actions), []
    for charge, action in zip(charges.swapaxes(0, 1)[:8], actions.swapaxes(0, 1), strict=False):
        best = certain._replace(prices=certain.prices + charge).optimum()
        gains.append(best + np.sum(charge * action) - certain.value(rule))
    for steps in (1, 24, 2048):
        found = bound_gains(
            KEY, tree.simulator, own, charges, np.int32(steps), AscentSettings(), FLOAT
        )
        assert np.all(found.most[:8] > np.array(gains) - 1e-7) and not found.contradicted.any()
        assert np.all(found.reached[:8] < np.array(gains) + 1e-7)
    np.testing.assert_allclose(found.most[:8], gains, atol=0.05)


@pytest.mark.parametrize(("nudge", "draws"), [(0.0, 32), (0.12, 64), (0.12, 128)])
@pytest.mark.slow
def test_the_penalty_is_fair_to_a_policy_that_cannot_see_ahead(nudge, draws):
    """The futures are few enough that a wrong mean would show."""
    tree = Stocks.random(0, outcomes=3)
    relaxer, other = (tree_relaxer(tree, np.full((3, 2), it), 0.7)[1] for it in (2.0, 4.0))
    relaxer.variant, charges, bold = Variant(nudge), [], []
    for key in jax.random.split(KEY, 40):
        own, prices = relaxer.charged(key, 0, draws)
        charges.append(np.sum(prices * (other.follow(key, 0)[0].actions - own.actions), (0, 2)))
        bold.append(np.sum(prices * np.sign(prices), (0, 2)))
    stderr = np.std(charges) / np.size(charges) ** 0.5
    assert abs(np.mean(charges)) < 3 * stderr < np.mean(bold) / 20


@pytest.mark.slow
def test_an_order_that_aims_at_a_kink_gets_a_tight_bound_from_the_correction():
    """Each order is up to the middle demand, where neither one-sided gradient has a mean of 0."""
    demands, two = np.broadcast_to(np.array([1.0, 2, 3])[:, None], (3, 3, 2)), np.ones(2)
    tree = Stocks(np.eye(2), demands, np.full(3, 1 / 3), np.zeros((3, 2)), two, 1.5 * two, 0 * two)
    levels = np.full((3, 2), 2 - 1e-3)
    rule, relaxer = tree_relaxer(tree, levels, 1, 2048)
    gap, loss = relaxer.paths(KEY, ROWS, 512).gaps.mean(), tree.optimum() - tree.value(rule)
    assert loss == pytest.approx(0.004) and gap < 0.01 * -tree.optimum() and relaxer.variant.nudge
    uncorrected = tree_relaxer(tree, levels, 1, 2048, nudges=(0.0,))[1]
    assert uncorrected.paths(KEY, ROWS, 512).gaps.mean() > 10 * gap


@pytest.mark.slow
def test_a_policy_with_no_forward_derivative_gets_a_bound_with_no_correction():
    tree, opaque = Stocks.random(0, outcomes=3), jax.custom_vjp(lambda it: it)
    opaque.defvjp(lambda it: (it, None), lambda _, slope: (slope,))
    relaxer = tree_relaxer(tree, np.zeros((3, 2)), 1)[1]
    relaxer.problem = relaxer.problem._replace(policy=Partial(lambda h, stock: opaque(3 - stock)))
    paths = relaxer.paths(KEY, 4 * ROWS, 64)
    assert paths.best.mean() + 4 * paths.stderr(paths.best) > tree.optimum()
    assert relaxer.variant.nudge == 0


class Given:
    """A method whose answer is a rule, so that `solve` trains nothing."""

    def __init__(self, rule):
        self.rule = rule

    def init(self, key, sim, start):
        return rr.MethodState(work=())

    def step(self, key, sim, state):
        return state._replace(ready=True, done=True)

    def policies(self, sim, state):
        return [self.rule]


def regulator(share):
    """Return a noisy LQR, a share of its Riccati gains as a rule, and that rule's exact loss."""
    matrices = [[1, 0.5], [0, 1.1]], [0.2, 1], np.eye(2), 0.5
    problem = rr.envs.lqr(*matrices, horizon=4, start=[1, 1], noise=0.4, actions=rr.Box(-8, 8))
    sim = dataclasses.replace(problem.simulator, concave=True)
    rule = Partial(problem.optimal_policy.func, sim.actions, share * problem.gains)
    best = float(problem.optimal_return)
    return sim, rule, best, best - float(problem.value(share * problem.gains))


@pytest.mark.parametrize(
    "share",
    [
        pytest.param(0.8, marks=pytest.mark.key),
        *(pytest.param(it, marks=pytest.mark.slow) for it in (1.0, 0.0)),
    ],
)
@pytest.mark.usefixtures("no_rare_search")
def test_solve_certifies_above_the_loss_by_riccati_and_not_below(share):
    sim, rule, best, loss = regulator(share)
    options = {"method": Given(rule), "budget": BUDGET}
    found = rr.solve(KEY, sim, epsilon=1.5 * loss + 0.05 * -best, **options)
    assert found.status == rr.Status.CERTIFIED and found.steps <= BUDGET
    assert found.bound.mean + 3 * found.bound.stderr > best
    assert found.gap.mean + 3 * found.gap.stderr > loss
    if loss > 1e-9:
        assert not rr.solve(KEY, sim, epsilon=0.98 * loss, **options).ok
    else:  # Antithetic futures make a linear system's mean gradient exact.
        assert found.gap.mean < 1e-5


def simple(reward, **changes):
    """Return a problem whose state is the sum of the actions so far."""

    def step(key, h, total, action):
        return reward(key, total + action, action), total + action

    fields = {
        "horizon": 2,
        "actions": rr.Box(0, 1),
        "step": step,
        "reset": lambda key: jnp.zeros(1),
    }
    return rr.Simulator(**fields | {"concave": True} | changes)


def idle(h, total):
    return 0 * total


@pytest.mark.slow
def test_a_clip_that_only_guards_the_box_does_not_halve_the_gradient():
    sim = simple(lambda key, total, action: jnp.clip(action[0], 0, 1), discount=0.5)
    found = rr.certify(KEY, sim, idle, epsilon=1.49, budget=BUDGET)
    assert found.bound.mean == pytest.approx(1.5) and not found.ok
    assert rr.certify(KEY, sim, idle, epsilon=1.7, budget=BUDGET).ok
    assert "larger budget" in rr.certify(KEY, sim, idle, budget=2000).no_bound


@pytest.mark.slow
def test_a_ball_and_a_policy_on_the_host_with_a_rare_prize():
    """An action earns -1 a unit along (0.6, 0.8), but 3,000 with a chance of a thousandth."""

    def reward(key, total, action):
        return (3000 * jax.random.bernoulli(key, 1e-3) - 1) * (action @ jnp.array([0.6, 0.8]))

    def shun(h, total):
        zero = jax.pure_callback(np.zeros_like, total, total, vmap_method="expand_dims")
        return zero - jnp.array([0.6, 0.8])

    sim = simple(reward, actions=rr.Ball(2), reset=lambda key: jnp.zeros(2))
    found = rr.certify(KEY, sim, shun, budget=4_000_000)
    assert abs(found.bound.mean - 4) < 4 * found.bound.stderr < 3 and found.smallest_chance < 1e-4
    assert abs(found.gap.mean - 8) < 4 * found.gap.stderr < 3


@pytest.mark.slow
def test_a_dip_that_random_segments_miss_is_met_by_the_ascent():
    def reward(key, total, action):  # Only near the policy, in a Box a million times as wide.
        return -jnp.abs(action - 0.3).sum() + jnp.exp(-jnp.sum(action**2) / 1e-4)

    sim = simple(reward, actions=rr.Box(-1e3 * jnp.ones(2), 1e3), reset=lambda key: jnp.zeros(2))
    found = rr.certify(KEY, sim, lambda h, total: 0 * total + 0.05, epsilon=1e3, budget=BUDGET)
    assert not found.ok and found.bound is None and "not concave near" in found.no_bound


def test_a_clip_in_step_is_refused_with_a_true_counterexample():
    sim = simple(lambda key, total, action: -jnp.sum((jnp.minimum(total, 1) - 0.5) ** 2))
    with pytest.raises(ValueError, match="give limits in place of the clip") as refusal:
        rr.solve(KEY, sim, method=rr.Pathwise())
    rows = re.findall(r"\[(.*)\]", str(refusal.value))
    ends = np.array([it.split(",") for it in rows], float)
    totals = np.vstack([ends, ends.mean(axis=0)]).cumsum(axis=1)
    first, second, middle = -np.sum((np.minimum(totals, 1) - 0.5) ** 2, axis=1)
    assert middle < (first + second) / 2 - 0.01
    shown = re.search(r"return (\S+) and (\S+),.* returns (\S+),", str(refusal.value)).groups()
    np.testing.assert_allclose(np.array(shown, float), [first, second, middle], atol=1e-4)


@pytest.mark.parametrize(
    ("sim", "cause"),
    [
        (simple(lambda k, t, a: jax.lax.stop_gradient(t[0])), "stop_gradient"),
        (simple(lambda k, t, a: a[0], limits=lambda h, t: (0, 0.2 + t**2 / 2)), "high limit"),
    ],
)
def test_a_wrong_gradient_and_a_curved_limit_are_refused(sim, cause):
    with pytest.raises(ValueError, match=cause):
        rr.certify(KEY, sim, idle, budget=BUDGET)


def looping(key, total, action):
    return jax.lax.while_loop(lambda it: it > 1, lambda it: it / 2, total[0])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"concave": False}, "Give concave=True"),
        ({"actions": rr.Integers(0, 3)}, "Integers"),
        ({"actions": rr.Unbounded(1)}, "unbounded"),
        ({"horizon": None, "discount": 0.5}, "horizon"),
        ({"horizon": None, "average": True}, "horizon"),
        ({"terminal": lambda h, total: total[0] > 1}, "terminal"),
        ({"reward": looping}, "differentiate"),
        ({"reward": lambda k, t, a: jax.pure_callback(np.sum, t[0], t)}, "differentiate"),
    ],
)
def test_where_the_claim_gives_no_bound_the_reason_is_named(changes, cause):
    sim = simple(**{"reward": lambda key, total, action: total[0] ** 2} | changes)
    facts = diagnose(sim, FLOAT)
    assert cause in why_no_concave_bound(sim, facts) and check_concave(KEY, sim, facts, None) == 0


def test_concave_must_be_a_flag():
    with pytest.raises(TypeError, match="concave"):
        simple(looping, concave="yes")


@pytest.mark.slow
def test_the_built_in_problems_that_claim_it_pass_the_test_in_float32():
    with jax.enable_x64(False):
        chain = rr.envs.serial_chain((2, 1), holding=(1, 0.5)).simulator
        chain = dataclasses.replace(chain, average=False, horizon=10)
        for sim in (chain, rr.envs.battery().simulator):
            assert check_concave(KEY, sim, diagnose(sim, np.dtype("float32")), BUDGET) > 0
        assert not rr.envs.battery(limits=False).simulator.concave
