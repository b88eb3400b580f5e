import random
from typing import NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_recover as rr
from tests.support import KEY

KEYS = jax.random.split(KEY, 5)


def walk(**changes):
    parts = dict(
        horizon=3,
        actions=rr.Finite([-1, 1]),
        step=lambda rng, h, place, push: (-abs(place + push), place + push),
        reset=lambda rng: 3,
    )
    return rr.envs.from_python(**parts | changes)


def left(h, state):
    return -1


class Cart(NamedTuple):
    place: int
    loaded: bool


def test_states_and_actions_arrive_as_plain_values():
    prices = {((1, 0), 0.1): 2.0, ((0, 1), 0.1): 5.0}

    def reset(rng):
        return dict(rate=0.1, cart=Cart(0, False), bins=np.zeros(2, int), log=[0, (1,)], no=None)

    def step(rng, h, state, move):
        rate, cart, bins, log, no = state.values()
        assert (type(h), type(cart.place), type(cart.loaded), no) == (int, int, bool, None)
        assert type(bins) is np.ndarray and log == [h, (1,)]
        bins += move
        log[0] += 1
        state["cart"] = Cart(cart.place + 1, True)
        return prices[move, rate] * bins.sum() + cart.loaded, state

    sim = walk(actions=rr.Finite([(1, 0), (0, 1)]), step=step, reset=reset, dtype="float32")
    value = rr.evaluate(KEY, sim, lambda h, state: [h % 2, 1 - h % 2], 3)
    assert value.mean == 5 * 1 + (2 * 2 + 1) + (5 * 3 + 1) and value.mean.dtype == "float32"


@pytest.mark.slow
def test_fractional_and_continuous_actions():
    with jax.enable_x64(False):
        sim = walk(
            actions=rr.Finite([0.1, 0.7]), step=lambda rng, h, s, a: ({0.1: 1, 0.7: 2}[a], s)
        )
        assert rr.evaluate(KEY, sim, lambda h, state: 0.7, 2).mean == 6
    sim = walk(actions=rr.Box([0, 0], 1), step=lambda rng, h, s, a: (a @ a, s))
    assert rr.evaluate(KEY, sim, lambda h, state: np.array([0.5, 1]), 2).mean == 3 * 1.25


@pytest.mark.slow
@pytest.mark.parametrize("stochastic", [True, False])
def test_a_row_depends_on_its_own_key_alone(stochastic):
    def step(rng, h, count, action):  # It leaves half a word and part of a block unused.
        return rng.integers(100, size=count, dtype=np.int32).sum() + rng.normal() + action, count

    sim = walk(step=step, reset=lambda rng: int(rng.integers(5)), stochastic=stochastic)
    batch = jax.jit(jax.vmap(lambda key, count: sim.step(key, 0, count, 1)[0]))

    @settings(max_examples=10)
    @given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=6, max_size=6))
    def check(rows):
        keys, counts = np.array(rows).T
        for key, count, found in zip(KEYS[keys], counts, batch(KEYS[keys], counts), strict=True):
            bits = np.random.Philox(key=int(np.asarray(jax.random.key_data(key)).view("u8")[0]))
            assert found == step(np.random.Generator(bits), 0, count, 1)[0]

    check()
    np.testing.assert_array_equal(jax.vmap(sim.reset)(KEYS), [sim.reset(key) for key in KEYS])


def test_step_gets_no_terminal_state_or_masked_action():
    def step(rng, h, place, push):
        return {(3, -1): 1, (2, -1): 10, (2, 1): 0}[place, push], place + push

    sim = walk(
        horizon=9,
        step=step,
        terminal=lambda h, place: place == 1,
        allowed=lambda h, place: {3: [True, False], 2: (True, True)}[place],
        observe=lambda h, place: (place, h),
    )
    assert rr.evaluate(KEY, sim, left, 2).mean == 11
    assert sim.observe(4, 2).tolist() == [2, 4]
    with pytest.raises(ValueError, match="that allowed masks"):
        rr.evaluate(KEY, sim, lambda h, place: 1, 2)


@pytest.mark.slow
def test_an_integer_start_is_never_truncated():
    def halving(since):
        return walk(horizon=40, step=lambda rng, h, s, a: (s, s / 2 if h == since else s))

    assert rr.evaluate(KEY, halving(9), left, 2).mean == 10 * 3 + 30 * 1.5
    with pytest.raises(TypeError, match=r"step returned 1\.5 .* Have reset return a float"):
        rr.evaluate(KEY, halving(30), left, 2)
    with jax.enable_x64(False), pytest.raises(TypeError, match="kept as int32"):
        rr.evaluate(KEY, walk(horizon=40, step=lambda rng, h, s, a: (0, 2 * s)), left, 2)


def test_both_host_adapters_take_the_long_run():
    assert walk(horizon=None, average=True).average
    functions = dict(step=lambda rng, h, s, a: (s, s), reset=lambda rng, n: np.zeros(n))
    assert rr.envs.from_numpy(actions=rr.Finite([0]), average=True, **functions).average


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(step=3), "step must be a function"),
        (dict(horizon=None), "horizon must be given"),
        (dict(reset=lambda rng: "start"), "reset must return a state made of numbers"),
        (dict(reset=lambda rng: None), "reset must return a state made of numbers"),
        (dict(reset=lambda rng: [0] * rng.integers(1, 9)), "reset must return a state of the same"),
        (dict(step=lambda *_: (0, 1, False)), r"step must return a pair \(reward, next_state\)"),
        (dict(step=lambda *_: (None, 1)), "step must return a reward of the same form .* got None"),
        (dict(step=lambda *_: (0, (1, 2))), r"step must return a next state .* as 3, got \(1, 2\)"),
        (dict(terminal=lambda h, s: None), "terminal must return a bool, got None"),
        (dict(allowed=lambda h, s: [-1, 1]), "allowed must return a bool for each of the 2"),
        (dict(allowed=lambda h, s: [False] * 2), "allowed permits no action at level 0"),
        (dict(observe=lambda h, s: "far"), "observe must return"),
    ],
)
def test_a_wrong_function_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        walk(**changes)


def test_draws_from_a_global_generator_are_refused_unless_rng_seeds_it():
    for draw in (np.random.normal, random.random):
        with pytest.raises(ValueError, match="randomness does not come from its key"):
            walk(step=lambda rng, h, place, push, draw=draw: (draw(), place))
    walk(reset=lambda rng: random.seed(rng.random()) or random.random())
