"""`simulate` and `compare`, against plain Python loops and closed forms."""

import dataclasses
import sys
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY, by_precision


def trade(key, h, state, order):
    demand = jax.random.uniform(key, maxval=2)
    following = {"stock": state["stock"] + order[0] - demand, "demand": demand}
    return 3 * demand - order[0] + h.astype(float), following


SHOP = rr.Simulator(
    horizon=5,
    actions=rr.Box(0, 2),
    step=trade,
    reset=lambda key: {"stock": 1, "demand": 0},
    terminal=lambda h, state: state["stock"] < 0,
    limits=lambda h, state: (0, jnp.maximum(1.5 - state["stock"], 0)),
    discount=0.9,
)
# It earns its state, which halves.
DECAY = rr.Simulator(
    discount=0.5,
    actions=rr.Finite([0, 1]),
    step=lambda key, h, x, bonus: (x + bonus, x / 2),
    reset=lambda key: 3.0,
)


def constant(amount, h, state):
    return jnp.full(1, amount)


@pytest.fixture(scope="module")
def paths():
    return rr.simulate(KEY, SHOP, Partial(constant, 0.8), 40)


@pytest.mark.key
def test_the_frame_and_the_returns_are_those_of_a_plain_loop(paths):
    rows, returns, ends = [], np.zeros(40), []
    for episode, demands in enumerate(np.asarray(paths.states["demand"])):
        stock = 1
        for h in range(5):
            order = min(0.8, max(1.5 - stock, 0))
            reward = 3 * demands[h + 1] - order + h
            rows.append([episode, h, demands[h], stock, order, reward])
            returns[episode] += 0.9**h * reward
            if (stock := stock + order - demands[h + 1]) < 0:
                break
        ends.append(stock)
    frame = paths.frame()
    assert list(frame) == ["episode", "h", "demand", "stock", "action", "reward"]
    assert 40 < len(frame) < 200
    np.testing.assert_allclose(frame, rows, atol=by_precision(1e-12, 1e-5))
    np.testing.assert_allclose(paths.returns, returns, by_precision(1e-7, 1e-5))
    np.testing.assert_allclose(paths.states["stock"][:, -1], ends, atol=by_precision(1e-12, 1e-5))
    assert not paths.actions[~paths.running].any() and not paths.rewards[~paths.running].any()


@pytest.mark.slow
def test_it_plays_the_episodes_of_evaluate_also_under_jit_and_vmap(paths):
    value = rr.evaluate(KEY, SHOP, Partial(constant, 0.8), 40)
    both = jax.jit(jax.vmap(lambda it: rr.simulate(KEY, SHOP, Partial(constant, it), 40)))(
        jnp.array([0.8, 0.1])
    )
    np.testing.assert_allclose(*map(jax.tree.leaves, (paths.value, value)))
    assert (
        both.value.mean[0] == pytest.approx(float(value.mean)) and both.value.mean[1] != value.mean
    )
    for batch, alone in zip(*map(jax.tree.leaves, (both, paths)), strict=True):
        np.testing.assert_allclose(batch[0], alone, atol=1e-12)
    with pytest.raises(ValueError, match="a batch from vmap"):
        both.frame()


@pytest.mark.parametrize(("steps", "kept"), [(None, 20), (3, 3), (300, 300)])
def test_an_endless_return_is_whole_however_few_steps_are_kept(steps, kept):
    paths = rr.simulate(KEY, DECAY, lambda h, x: 0, 2, steps=steps)
    np.testing.assert_allclose(paths.states, [3 * 0.5 ** np.arange(kept + 1)] * 2)
    np.testing.assert_allclose(paths.returns, 4)


def test_kept_steps_are_the_episodes_own_where_late_rewards_overflow():
    def step(key, h, count, bonus):
        return jnp.where(count > 25, jnp.inf, 1.0), count + 1

    paths = rr.simulate(KEY, dataclasses.replace(DECAY, step=step), lambda h, x: 0, 1, steps=22)
    assert paths.states.tolist() == [list(range(3, 26))] and paths.running.all()


def test_quantiles_of_whole_returns_lie_between_them():
    assert rr.Comparison(("a",), jnp.array([[0, 1]])).quantiles(0.25)["a"] == 0.25


def test_a_long_run_returns_its_reward_a_step():
    sim = dataclasses.replace(DECAY, discount=1, average=True)
    paths = rr.simulate(KEY, sim, lambda h, x: 1, 2, steps=2)
    assert paths.rewards.tolist() == [[4, 2.5]] * 2 and paths.returns.tolist() == [1, 1]
    with pytest.raises(ValueError, match="steps must be at most 10,000"):
        rr.simulate(KEY, sim, lambda h, x: 1, steps=10_001)


@pytest.mark.slow
def test_a_masked_action_raises_or_gives_nan_and_compare_names_its_policy():
    sim = dataclasses.replace(DECAY, horizon=3, allowed=lambda h, x: jnp.array([True, x > 1]))
    rules = {"careful": lambda h, x: 1 * (x > 1), "rash": lambda h, x: 1}
    with pytest.raises(ValueError, match=r"(?s)allowed masks, at level 2.*'rash'"):
        rr.compare(KEY, sim, rules, 2)
    found = jax.jit(lambda: [rr.simulate(KEY, sim, it, 2) for it in rules.values()])()
    assert found[0].actions.tolist() == [[1, 1, 0]] * 2 and np.isnan(found[1].returns).all()


@pytest.mark.slow
def test_a_python_simulator_keeps_its_names_where_ours_would_clash():
    def step(rng, day, state, move):
        gain = int(rng.integers(9))
        return gain, {"reward": gain, "h": state["h"] + move}

    sim = rr.envs.from_python(
        horizon=3, actions=rr.Finite([1, 2]), step=step, reset=lambda rng: {"reward": 0, "h": 5}
    )
    paths = rr.simulate(KEY, sim, lambda h, state: 2, 4)
    frame = paths.frame()
    assert frame.h.tolist() == [5, 7, 9] * 4 and frame.h_.tolist() == [0, 1, 2] * 4
    np.testing.assert_array_equal(paths.states["reward"][:, 1:].ravel(), frame.reward_)
    assert paths.value.mean == rr.evaluate(KEY, sim, lambda h, state: 2, 4).mean


@pytest.mark.slow
def test_a_live_environment_gives_the_episodes_that_it_would_alone():
    sim = rr.envs.from_gymnasium(gymnasium.make("CartPole-v1"), horizon=12)
    assert sim.sequential
    paths, env = rr.simulate(KEY, sim, lambda h, state: 1, 3), gymnasium.make("CartPole-v1")
    for seen, total in zip(np.asarray(paths.states.vector), paths.returns, strict=True):
        env.reset(seed=0)
        env.unwrapped.state, steps, fell = seen[0], 0, False
        while not fell:
            following, _, fell, *_ = env.step(1)
            np.testing.assert_allclose(seen[steps := steps + 1], following, atol=1e-5)
        assert total == steps
    assert paths.value.mean == rr.evaluate(KEY, sim, lambda h, state: 1, 3).mean


def test_more_paths_than_fit_in_memory_are_refused_at_once():
    began = time.monotonic()
    with pytest.raises(ValueError, match=r"1,000,000 paths of 1,000,000 steps needs .* GB"):
        rr.simulate(KEY, dataclasses.replace(SHOP, horizon=10**6), Partial(constant, 0.8), 10**6)
    assert time.monotonic() - began < 5


def test_only_a_frame_needs_pandas(paths, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "40 episodes" in repr(rr.simulate(KEY, SHOP, Partial(constant, 0.8), 40))
    with pytest.raises(ImportError, match="pip install pandas"):
        paths.frame()


@pytest.mark.key
def test_luck_cancels_in_a_paired_difference(tmp_path):
    """With no limit and no end, each unit ordered costs 1 whatever the demand."""
    sim = dataclasses.replace(SHOP, terminal=None, limits=None, discount=1)
    policies = {"much": Partial(constant, 1.0), "little": Partial(constant, 0.25)}
    found = rr.compare(KEY, sim, policies)
    lead, value = found.difference("little", "much"), found.values["much"]
    assert lead.mean == pytest.approx(3.75) and lead.stderr < by_precision(1e-12, 1e-6)
    assert value.stderr == pytest.approx((15 / 1000) ** 0.5, rel=0.1)
    assert value.mean == rr.evaluate(KEY, sim, policies["much"]).mean
    assert abs(value.mean - 20) < 4 * value.stderr
    assert "little - much  3.75 ± " in repr(found) and list(found.frame()) == ["much", "little"]
    traced = jax.jit(lambda key: rr.compare(key, sim, policies))(KEY)
    rr.save(tmp_path / "file", traced)
    np.testing.assert_allclose(rr.load(tmp_path / "file").returns, found.returns)


@given(st.lists(st.integers(-99, 99), min_size=12, max_size=12), st.floats(0, 1))
def test_the_summary_is_numpys(numbers, share):
    first, second = returns = np.reshape(numbers, (2, 6)).astype(float)
    found = rr.Comparison(("a", "b"), jnp.asarray(returns))
    lead, gains = found.difference("a", "b"), first - second
    assert (lead.mean, lead.stderr) == pytest.approx((gains.mean(), gains.std(ddof=1) / 6**0.5))
    assert found.quantiles(share)["b"] == pytest.approx(np.quantile(second, share), abs=1e-9)


@pytest.mark.parametrize(
    ("policies", "message"),
    [([min, max], "must be a dict by name"), ({"a": 3}, "(?s)must be a function.*'a'")],
)
def test_compare_names_a_bad_argument(policies, message):
    with pytest.raises(TypeError, match=message):
        rr.compare(KEY, SHOP, policies)


@pytest.mark.slow
def test_a_fan_has_the_quantiles_of_each_level(paths):
    ax = rr.plot.fan(paths, y="stock")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(paths.states["stock"], axis=0))
    band = ax.collections[1].get_paths()[0].vertices
    last = np.unique(band[band[:, 0] == 5, 1])
    np.testing.assert_allclose(last, np.quantile(paths.states["stock"][:, 5], [0.05, 0.95]))
    (line,) = rr.plot.fan(paths, y="reward", examples=0).lines
    np.testing.assert_allclose(line.get_ydata(), paths.frame().groupby("h").reward.median())
    with pytest.raises(ValueError, match=r"y must be one of \['demand', 'stock', 'action'"):
        rr.plot.fan(paths, y="stok")
