"""A solved policy on batches, its table and pictures, and its value's sensitivity."""

import dataclasses
import functools
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.mdp.compare import _are_same
from tests.storage.released_2 import DATA, PROBLEMS
from tests.support import KEY

HORIZON, SHELF = 4, 3


class Shop(NamedTuple):
    stock: int
    busy: bool

    @property
    def room(self):
        return SHELF - self.stock


def shop(price=3.0, chance=0.5):
    """A customer comes by chance, and on busy days, which alternate, another surely does."""

    def step(key, h, state, order):
        demand = jax.random.bernoulli(key, chance).astype(int) + state.busy.astype(int)
        sold = jnp.minimum(state.stock + order, demand)
        stock = state.stock + order - sold
        reward = price * sold.astype(float) - order.astype(float) - 0.3 * stock.astype(float)
        return reward, Shop(stock, ~state.busy)

    return rr.Simulator(
        horizon=HORIZON,
        actions=rr.Finite(range(3)),
        step=step,
        reset=lambda key: Shop(0, False),
        allowed=lambda h, state: jnp.arange(3) <= state.room,
    )


@functools.cache
def true_q(h, stock, busy, order, price=3.0, chance=0.5):
    if h == HORIZON or stock + order > SHELF:
        return 0 if h == HORIZON else -np.inf
    total = -order
    for comes, weight in ((0, 1 - chance), (1, chance)):
        left = max(stock + order - comes - busy, 0)
        later = max(true_q(h + 1, left, not busy, it, price, chance) for it in range(3))
        total += weight * (price * (stock + order - left) - 0.3 * left + later)
    return total


def all_q(h, frame):
    states = zip(frame.stock, frame.busy, strict=True)
    return np.array([[true_q(h, *state, it) for it in range(3)] for state in states])


@pytest.fixture(scope="module")
def result():
    return rr.solve(KEY, shop(), method=rr.Tabular())


STATES = pd.DataFrame({"busy": [True, False, True], "stock": [0, 0, 2]}, index=list("xyz"))


def test_q_refuses_states_and_actions_whose_rows_are_in_different_orders(result):
    actions = pd.Series([0, 1, 0], index=list("zyx"))
    with pytest.raises(ValueError, match="index in different orders"):
        result.q(0, STATES, actions)


@pytest.mark.key
def test_the_table_is_that_of_a_plain_recursion(result):
    for h in range(HORIZON):
        found = result.table(h)
        assert list(found) == ["stock", "busy", "action", "value"] and found.busy.dtype == bool
        assert len(found) == 7  # A busy day never leaves the shelf full.
        np.testing.assert_array_equal(found.action, all_q(h, found).argmax(axis=1))
        np.testing.assert_allclose(found.value, all_q(h, found).max(axis=1), atol=0.01)
    given = result.table(1, STATES)
    assert given.index.tolist() == list("xyz")
    np.testing.assert_array_equal(given.action, all_q(1, STATES).argmax(axis=1))


@pytest.mark.slow
def test_a_batch_gets_each_states_answer_also_after_loading(result, tmp_path):
    q, rows = all_q(1, STATES), STATES[["stock", "busy"]].to_numpy(float)
    rr.save(tmp_path / "file", result)
    for it in (result, rr.load(tmp_path / "file", simulator=shop())):
        for states in (STATES, rows, rows.astype(np.float32), Shop(STATES.stock, STATES.busy)):
            np.testing.assert_array_equal(it.policy(1, states), q.argmax(axis=1))
        np.testing.assert_allclose(it.q(1, STATES, [0, 1, 2]), q.diagonal(), atol=0.01)
        np.testing.assert_allclose(it.q(1, STATES.iloc[0], [0, 1, 2]), q[0], atol=0.01)
    bare = rr.load(tmp_path / "file", allowed=lambda h, state: jnp.arange(3) <= 3 - state.stock)
    assert bare.policy(1, STATES).tolist() == q.argmax(axis=1).tolist()
    assert bare.table(1).equals(result.table(1))


@pytest.mark.slow
def test_a_large_batch_keeps_its_axes_eagerly_and_under_jit(result):
    picks = np.random.default_rng(0).integers(3, size=(2, 300))
    states = Shop(*(STATES[it].to_numpy()[picks] for it in Shop._fields))
    best = all_q(1, STATES).argmax(axis=1)
    for policy in (result.policy, jax.jit(result.policy)):
        np.testing.assert_array_equal(policy(1, states), best[picks])
    assert result.policy(1, STATES[:0]).shape == (0,)


def test_the_row_with_no_answer_is_named(result):
    with pytest.raises(ValueError, match=r"permits no action .*stock=9.*row 1 of the batch"):
        result.policy(0, STATES.assign(stock=[0, 9, 9]))
    with pytest.raises(ValueError, match=r"one of actions, got 5 \(row 2 of the batch\)"):
        result.q(0, STATES, [0, 1, 5])
    with pytest.raises(ValueError, match=r"lacks the columns \['busy'\]"):
        result.policy(0, STATES[["stock"]])


def test_compare_refuses_a_policy_for_other_actions_or_fewer_levels(result):
    other = dataclasses.replace(shop(), actions=rr.Finite(range(4)), allowed=None)
    with pytest.raises(ValueError, match=r"Finite\(\[0, 1, 2, 3\]\), but 'ours' was made for"):
        rr.compare(KEY, other, {"rule": lambda h, state: 3, "ours": result})
    with pytest.raises(ValueError, match="policy has 4 levels, but the simulator's horizon is 5"):
        rr.compare(KEY, dataclasses.replace(shop(), horizon=5), {"ours": result})


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (rr.Finite([[1], [0]]), rr.Integers(0, 1), True),
        (rr.Finite([[0], [2]]), rr.Integers(0, 1), False),
        (rr.Box(0, 0.4), cast_inwards(rr.Box(0, 0.4), np.float32), True),
        (rr.Box(0, 1), rr.Box(0, 2), False),
        (rr.Box(0, 1), rr.Integers(0, 1), False),
        (rr.Ball(2), rr.Ball(3), False),
    ],
)
def test_action_sets_are_the_same_if_their_members_are(first, second, same):
    assert _are_same(first, second) == _are_same(second, first) == same


@pytest.mark.slow
def test_pictures_take_the_states_names(result):
    ax = rr.plot.action(result, x="stock", h=[0, 2], at={"busy": True})
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("stock", "Action")
    for h, line in zip((0, 2), ax.lines, strict=True):
        states = pd.DataFrame({"stock": line.get_xdata().astype(int), "busy": True})
        np.testing.assert_array_equal(line.get_ydata(), all_q(h, states).argmax(axis=1))
    (line,) = rr.plot.action(result, h=2, xlim=(3, 4)).lines
    np.testing.assert_array_equal(line.get_ydata(), [0, np.nan])  # Nothing fits a shelf with 4.
    with pytest.raises(ValueError, match=r"must be one of \['stock', 'busy'\]"):
        rr.plot.policy(result, x="stok")


@pytest.mark.slow
def test_the_gradient_of_evaluate_is_the_slope_of_the_optimum_and_refuses_a_chance(result):
    def value(price, chance):
        return rr.evaluate(KEY, shop(price, chance), result.policy, 20_000).mean

    def optimum(*settings):
        return max(true_q(0, 0, False, it, *settings) for it in range(3))

    by_price = jax.grad(lambda price: value(price, 0.5))(3.0)
    higher = rr.solve(KEY, shop(3.05), method=rr.Tabular())
    assert by_price == pytest.approx(float(higher.predicted - result.predicted) / 0.05, rel=0.01)
    assert by_price == pytest.approx((optimum(3.01, 0.5) - optimum(3.0, 0.5)) / 0.01, rel=0.01)
    assert optimum(3.0, 0.51) - optimum(3.0, 0.5) > 0.05  # Fixed draws would give a slope of 0.
    with pytest.raises(ValueError, match="the derivative would be wrong"):
        jax.grad(lambda chance: value(3.0, chance))(0.5)


@pytest.mark.slow
def test_the_gradient_follows_the_dynamics_as_riccatis_optimum_does():
    def optimum(decay):
        curvature = 0
        for _ in range(3):
            curvature = 1 + decay**2 * curvature / (1 + curvature)
        return -curvature

    def value(decay):
        def step(key, h, x, push):
            return -(x @ x + push @ push), decay * x + push

        sim = rr.Simulator(
            horizon=3, actions=rr.Unbounded(1), step=step, reset=lambda _: jnp.ones(1)
        )
        return rr.evaluate(KEY, sim, best, 2).mean

    best = rr.envs.lqr(0.9, 1, 1, 1, horizon=3, start=[1]).optimal_policy
    slope = (optimum(0.9 + 1e-6) - optimum(0.9 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(value))(0.9) == pytest.approx(slope, rel=1e-6)


@pytest.mark.slow
def test_an_older_file_learns_its_names_from_the_simulator():
    make, states, _ = PROBLEMS["table"]
    sim, frame = make(), pd.DataFrame(states)
    saved = rr.load(DATA / "solve_table.safetensors", simulator=sim)
    found = saved["result"].table(1, frame)
    assert found.action[1::4].tolist() == saved["behaviour"]["action"][1::4].tolist()
    with pytest.raises(ValueError, match="Give table the states"):
        saved["result"].table(1)
    nameless = rr.load(DATA / "solve_table.safetensors", observe=sim.observe, allowed=sim.allowed)
    with pytest.raises(ValueError, match="no names to match"):
        nameless["result"].policy(1, frame)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.slow
def test_an_adapters_policy_takes_observations_and_states(tmp_path):
    env = gymnasium.make("FrozenLake", desc=["SFG"], is_slippery=False)
    sim = rr.envs.from_gymnasium(env, horizon=2, restore=True)
    result, right = rr.solve(KEY, sim), 2
    rr.save(tmp_path / "file", result)
    assert result.table(0).value.tolist() == [1, 1]
    # With no room for the goal, which lies at the horizon, the middle's value is not known yet.
    cramped = rr.solve(KEY, sim, method=rr.Tabular(states=2))
    assert cramped.table(0).to_numpy().tolist() == [[0, right, 1]]
    found, paths = result.table(1), rr.simulate(KEY, sim, result, 2)
    assert found.observation.tolist() == [0, 1] and found.value.tolist() == [0, 1]
    for policy in (result.policy, rr.load(tmp_path / "file").policy):
        assert policy(0, 0) == right and policy(1, [1, 1, 1]).tolist() == [right] * 3
        assert policy(1, found).tolist() == found.action.tolist()
    for policy in (result.policy, rr.load(tmp_path / "file", simulator=sim).policy):
        assert policy(1, paths.frame().query("h == 1")).tolist() == [right] * 2
        assert policy(1, rr.envs.GymState([1.0])) == right
