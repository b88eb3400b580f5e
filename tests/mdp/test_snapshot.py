import dataclasses
import math
import random
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover import _jax
from jaxrl_recover.mdp.snapshot import snapshot
from tests.support import KEY, Linear, compilations

ALWAYS = Partial(lambda h, state: 1)
RNG = np.random.default_rng(0)
TABLE = np.arange(4.0)


def shop(reward=lambda state, action: 1.0 * action, **changes):
    parts = dict(step=lambda key, h, state, action: (reward(state, action), state + 1))
    parts |= dict(horizon=3, actions=rr.Finite([0, 1]), reset=lambda key: 0)
    return rr.Simulator(**parts | changes)


def earned(sim, policy=ALWAYS):
    return rr.evaluate(KEY, sim, policy, 2).mean


@pytest.mark.parametrize("wrap", [lambda it: it, jax.jit, lambda it: Partial(it)])
def test_each_call_sees_the_present_constants(wrap):
    price, bonus = 1.0, np.zeros(3)
    sim = shop(
        step=wrap(lambda key, h, state, a: (price * a + jnp.asarray(bonus)[state], state + 1))
    )
    assert earned(sim) == 3
    price, bonus[2] = 2.0, 10
    assert earned(sim) == 16


def test_constants_in_a_policy_a_loop_and_terminal_count_too():
    price, last, choice = 1.0, 5, 1
    policy = Partial(lambda scale, h, state: scale * choice, 1)
    sim = shop(
        lambda state, action: jax.lax.fori_loop(0, action, lambda _, it: it + price, 0.0),
        terminal=lambda h, state: state >= last,
    )
    assert earned(sim, policy) == 3
    price, last = 4.0, 2
    assert earned(sim, policy) == 8
    choice = 0
    assert earned(sim, policy) == 0


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        lambda sell: lambda action: jax.lax.cond(action > 0, sell, sell, action),
        lambda sell: lambda action: jax.lax.map(sell, jnp.array([action]))[0],
    ],
    ids=["jit", "cond", "map"],
)
def test_a_helper_whose_trace_jax_remembers_is_traced_again(around):
    prices = {"unit": 1.0, "noisy": False}
    helper = around(lambda action: action * (RNG.random() if prices["noisy"] else prices["unit"]))
    sim = shop(lambda state, action: helper(action))
    for prices["unit"] in (1.0, 2.0):
        assert snapshot(sim, float).step(KEY, 0, 0, 1)[0] == prices["unit"]
    prices["noisy"] = True
    for _ in range(2):
        with pytest.raises(ValueError, match=r"^step gives different results"):
            snapshot(sim, float)


def test_fresh_closures_share_their_programs():
    def value(price, weights):
        return earned(shop(lambda state, a: price * a), lambda h, state: jnp.asarray(weights)[h])

    assert value(1.0, np.array([1, 1, 1])) == 3
    with compilations() as names:
        found = value(2.5, np.array([1, 0, 1]))
    assert not names and found == 5


def test_a_snapshot_keeps_its_constants_at_arguments_of_any_type():
    capacity = 3
    sim = snapshot(shop(terminal=lambda h, state: state > capacity + 0.25), float)
    assert sim.terminal(0, 3.5) and not sim.terminal(0, 3)
    capacity = 5
    assert sim.terminal(0, 4) and sim.terminal(0, 4.0)


def test_lifted_constants_hold_at_arguments_of_another_type():
    @jax.jit
    def reward(sim):
        return sim.step(KEY, 0, 0, 0.5)[0]

    sims = [snapshot(shop(lambda state, a, it=it: it * a), float) for it in (2.0, 6.0)]
    assert list(map(reward, sims)) == [1, 3]


def test_the_users_own_derivative_is_kept():
    def sloped(slope):
        @jax.custom_jvp
        def rounded(x):
            return jnp.round(x)

        rounded.defjvp(lambda primals, tangents: (rounded(*primals), slope * tangents[0]))
        return snapshot(shop(lambda state, a: 3 * rounded(a[0]), actions=rr.Box(0, 1)), float)

    slope = jax.jit(jax.grad(lambda action, sim: sim.step(KEY, 0, 0, action)[0]))
    assert [slope(np.ones(1), sloped(it))[0] for it in (1.0, 2.0)] == [3, 6]


def test_programs_of_ever_new_code_are_dropped_but_not_those_of_a_cycle(monkeypatch):
    monkeypatch.setattr(_jax, "_PROGRAMS", _jax._Programs(most=2))
    stage, traces = _jax.compiled(level=0)(lambda function: function()), []

    def make():
        return _jax.as_pytree(lambda: traces.append(1))

    def traces_for(functions):
        traces.clear()
        for function in functions:
            stage(function)
        return len(traces)

    cycle = [make() for _ in range(3)]
    assert [traces_for(cycle) for _ in range(3)] == [
        3,
        3,
        0,
    ]  # The third was new, and one too many.


HELD = types.SimpleNamespace(source=[np.random.RandomState(0)])
DRAWS = {
    "global": lambda: np.random.normal(),
    "rare_unseeded": lambda: float(np.random.default_rng().random() < 1e-9),
    "rare": lambda: float(RNG.random() < 1e-9),
    "rare_global": lambda: float(np.random.rand() < 1e-9),
    "rare_python": lambda: float(random.random() < 1e-9),
    "rare_attribute": lambda: float(HELD.source[0].rand() < 1e-9),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_randomness_from_outside_the_key_is_refused_in_every_function(draw):
    functions = dict(
        step=jax.jit(lambda key, h, state, action: (draw() * action, state)),
        reset=lambda key: draw(),
        terminal=lambda h, state: state > draw(),
        observe=lambda h, state: jnp.ones(1) * draw(),
        allowed=lambda h, state: jnp.arange(2) > draw(),
        features=lambda h, state, action: jnp.ones(1) * draw(),
        probe=lambda key, h: (draw(), jnp.asarray(1)),
    )
    for name, function in functions.items():
        with pytest.raises(ValueError, match=f"^{name} gives different results"):
            earned(shop(**{name: function}))
    with pytest.raises(ValueError, match=r"^policy gives different results"):
        earned(shop(), lambda h, state: int(draw() > 0))


def test_every_entry_point_refuses_it():
    parts = dict(reset=lambda key: RNG.normal(), features=lambda h, s, a: jnp.array([s, a]))
    sim = shop(**parts, probe=lambda key, h: (0.0, jnp.asarray(1)))
    for run in (
        rr.solve,
        rr.baselines.arm_elimination,
        partial(rr.certify, policy=ALWAYS),
        partial(rr.plan, family=Linear()),
        partial(rr.plan_online, family=Linear()),
        lambda key, sim: jax.jit(earned)(sim),
        lambda key, sim: rr.sweep(key[None], partial(rr.solve, sim=sim, width=4, samples=64)),
    ):
        with pytest.raises(ValueError, match=r"^reset gives different results"):
            run(KEY, sim)


def test_a_generator_that_is_seeded_within_the_function_makes_a_constant():
    sim = shop(lambda state, action: np.random.default_rng(0).random() * action)
    assert earned(sim) == pytest.approx(3 * np.random.default_rng(0).random())


def assigning(state, action):
    stock = jnp.zeros(2)
    stock[action] = 1


@pytest.mark.parametrize(
    ("reward", "cause", "remedy"),
    [
        (lambda s, a: 1.0 if a > 0 else 0.0, "Python `if`", "jnp.where"),
        (lambda s, a: min(s, a), "`min`", "jnp.minimum"),
        (lambda s, a: TABLE[s], "NumPy table", "jnp.asarray(table)[index]"),
        (lambda s, a: np.exp(s), "NumPy or SciPy function", "jax.numpy"),
        (lambda s, a: [1.0, 2.0][a], "list or tuple", "jnp.asarray(table)[index]"),
        (lambda s, a: math.exp(s), "`math`", "jax.numpy"),
        (lambda s, a: jnp.ones(2)[jnp.arange(2) > a].sum(), "mask", "jnp.where"),
    ],
)
def test_code_that_cannot_be_traced_gets_the_cause_and_a_remedy(reward, cause, remedy):
    with pytest.raises(TypeError, match=r"^`step` ") as caught:
        earned(shop(reward))
    assert all(it in str(caught.value) for it in (cause, remedy, "from_python", "test_snapshot.py"))


@pytest.mark.parametrize(
    ("reward", "remedy"),
    [(lambda s, a: {0: 1.0}[a], "a key of a dict: put the entries"), (assigning, r"\.at\[")],
)
def test_any_other_error_keeps_its_type_and_names_the_function(reward, remedy):
    with pytest.raises(TypeError, match=remedy) as caught:
        earned(shop(reward))
    assert "Raised while tracing `step`" in caught.value.__notes__[-1]


def test_so_does_every_other_function():
    def branching(h, state, *_):
        return 1 if state > 0 else 0

    for name in ("terminal", "observe", "allowed", "features"):
        with pytest.raises(TypeError, match=f"^`{name}` has a Python `if`.* `return 1 if state"):
            earned(dataclasses.replace(shop(), **{name: branching}))
    with pytest.raises(TypeError, match=r"^`policy` has a Python `if`"):
        earned(shop(), branching)
