"""`limits` and `Integers`. The cake's best plan is to eat an equal part on each day."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.mdp.limits import interval, is_empty, stretch, unstretch

KEY = jax.random.key(0)


def eat(key, h, cake, bite):
    return jnp.where(bite[0] > cake, jnp.nan, jnp.sqrt(bite[0])), cake - bite[0]


def cake(actions, size=6.0, limits=lambda h, cake: (0, cake)):
    return rr.Simulator(horizon=3, actions=actions, step=eat, reset=lambda key: size, limits=limits)


def test_evaluate_clips_a_rule_to_the_limits():
    value = rr.evaluate(KEY, cake(rr.Box(0, 10), 5.0), lambda h, cake: jnp.array([4.0]), 2)
    assert value.mean == pytest.approx(2 + 1 + 0)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (lambda h, cake: (1.5, cake - 3), r"limits are empty or NaN at level 1, in the state 4\."),
        (lambda h, cake: (0, jnp.sqrt(cake - 3.5)), r"limits are empty or NaN at level 2"),
        (lambda h, cake: (0, jnp.ones(2)), r"of shape \(1,\).*at level 0, in the state 6\."),
        (lambda h, cake: cake, r"must return \(low, high\)"),
    ],
)
def test_bad_limits_are_named_with_the_level_and_state(limits, message):
    with pytest.raises(ValueError, match=message):
        rr.evaluate(KEY, cake(rr.Box(0, 10), limits=limits), lambda h, cake: jnp.array([2.0]), 2)


def test_limits_need_a_box_or_integers_and_planners_refuse_both():
    with pytest.raises(ValueError, match="For Finite actions, give allowed"):
        cake(rr.Finite([[0.0], [1.0]]))
    sim = dataclasses.replace(cake(rr.Integers(0, 6), 6), features=lambda h, cake, bite: 1.0 * bite)
    with pytest.raises(ValueError, match="takes limits"):
        rr.plan(KEY, sim, rr.Polynomial(2))
    with pytest.raises(ValueError, match="takes no Integers"):
        rr.plan(KEY, dataclasses.replace(sim, limits=None), rr.Polynomial(2))


@given(st.floats(-3, 3), st.floats(0.01, 9), st.floats(-2, 5))
def test_stretch_stays_within_the_limits_and_is_undone(low, width, point):
    box, point = rr.Box(-2, 5), jnp.array([point])
    arguments = box, lambda h, state: (low, max(low, -2) + width), 0, None
    action = stretch(*arguments, point)
    assert max(low, -2) <= action[0] <= min(max(low, -2) + width, 5)
    np.testing.assert_allclose(unstretch(*arguments, action), point, atol=1e-9)


def test_round_off_does_not_empty_the_limits():
    emptied = rr.Box(0, 10), lambda h, stock: (0, stock), 0, -1e-7
    assert not is_empty(*emptied)
    assert is_empty(rr.Box(0, 1e6), lambda h, stock: (5.0, 1.0), 0, None)
    assert np.ravel(interval(*emptied)).tolist() == [0, 0]
    whole = interval(rr.Integers(0, 10), lambda h, stock: (0.5, stock), 0, 3 - 1e-7)
    assert np.ravel(whole).tolist() == [1, 3]


@pytest.mark.slow
def test_small_integers_are_solved_as_a_table_and_saved(tmp_path):
    sim = cake(rr.Integers(0, 6), 6)
    result = rr.solve(KEY, sim)
    assert (result.method, result.value.mean) == ("Tabular", pytest.approx(3 * 2**0.5))
    assert result.q(0, 2, [3]) == -np.inf
    rr.save(path := tmp_path / "cake.safetensors", result)
    with pytest.raises(ValueError, match=r"load\(path, limits=\.\.\.\)"):
        rr.load(path)
    assert rr.load(path, limits=sim.limits).policy(2, 1).tolist() == [1]


@pytest.mark.slow
def test_backward_respects_limits():
    result = rr.solve(KEY, cake(rr.Box(0, 100)), method=rr.Backward(samples=256, passes=2))
    assert result.value.mean == pytest.approx(3 * 2**0.5, rel=2e-3)
    assert result.q(0, 6.0, [1.0]) == pytest.approx(1 + 2 * 2.5**0.5, rel=0.02)
    assert result.q(0, 6.0, [7.0]) == -np.inf


@pytest.mark.parametrize("bounds", [(0, 2.5), (0, np.inf), (np.nan, 1)])
def test_integers_need_whole_bounds(bounds):
    with pytest.raises(ValueError, match="must be whole numbers"):
        rr.Integers(*bounds)


def test_integers_hold_only_whole_numbers():
    members = rr.Integers([0.0, -2.0], [3, 2])
    assert members.size == len(np.unique(members.rows(), axis=0)) == 20
    assert members.project([7.2, -0.6]).tolist() == [3, -1]
    assert members.contains([3.0, -2.0]) and not members.contains([0.5, 0])


def test_large_whole_actions_are_matched_exactly_in_float32():
    with jax.enable_x64(False):
        dates = rr.Finite(range(20240101, 20240106))
        assert [int(dates.nearest(it)) for it in dates.array] == [0, 1, 2, 3, 4]
        assert not dates.contains(20240106) and not dates.contains(20240100)


@pytest.mark.slow
def test_the_adapters_take_limits():
    def eat_one(rng, h, cake, bite):
        assert 0 <= bite[0] <= cake
        return bite[0] ** 0.5, cake - bite[0]

    def eat_many(rng, h, cakes, bites):
        assert np.all(bites[:, 0] <= cakes)
        return bites[:, 0] ** 0.5, cakes - bites[:, 0]

    shared = {"horizon": 3, "limits": lambda h, cake: (0, cake)}
    one = rr.envs.from_python(actions=rr.Integers(0, 9), step=eat_one, reset=lambda _: 6, **shared)
    assert rr.solve(KEY, one, budget=20_000).value.mean == pytest.approx(3 * 2**0.5)
    shared |= {"step": eat_many, "reset": lambda rng, n: np.full(n, 5.0)}
    many = rr.envs.from_numpy(actions=rr.Box(0, 10), **shared)
    assert rr.evaluate(KEY, many, lambda h, cake: jnp.array([4.0]), 2).mean == pytest.approx(2 + 1)
    with pytest.raises(ValueError, match=r"of shape \(7, 2\), got \(\) and \(7,\)"):
        rr.envs.from_numpy(actions=rr.Box([0, 0], 10), **shared)
