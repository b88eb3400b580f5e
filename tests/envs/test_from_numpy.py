import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.solving.diagnose import diagnose, replay
from tests.support import KEY, by_precision, gaussian

KEYS = jax.random.split(KEY, 6)


def doubling(**changes):
    """s' = 2 s + a at the cost s^2 + a^2. From 1, over two levels, the best return is -3."""
    parts = dict(
        horizon=2,
        actions=rr.Unbounded(1),
        features=lambda h, states, actions: np.hstack([states, actions]),
        step=lambda rng, h, s, a: (-(s**2 + a**2)[:, 0], 2 * s + a),
        reset=lambda rng, n: np.ones((n, 1), int),
        locate=lambda h, x: (x[:, :1], x[:, 1:]),
        affine=True,
    )
    return rr.envs.from_numpy(**parts | changes)


def curved(xp, states, actions):
    first, second = actions[..., 0], actions[..., 1]
    return xp.stack([xp.sin(first * second + states), xp.exp(first) * second**2], axis=-1)


def guarded(actions, features, **options):
    """A simulator whose features are NaN outside the action set."""

    def inside(chosen):
        if isinstance(actions, rr.Box):
            return np.all((chosen >= [0, -1]) & (chosen <= [1, 2]), axis=1)
        return np.linalg.norm(chosen, axis=1) <= getattr(actions, "radius", np.inf) + 1e-15

    return rr.envs.from_numpy(
        horizon=1,
        actions=actions,
        features=lambda h, s, a: np.where(inside(a)[:, None], features(s, a), np.nan),
        step=lambda rng, h, s, a: (s, s),
        reset=lambda rng, n: np.zeros(n),
        **options,
    )


def derivatives(function):
    return jax.jit(lambda action: (jax.jacrev(function)(action), jax.hessian(function)(action)))


SETS = [rr.Box([0, -1], [1, 2]), rr.Ball(2, 1.5), rr.Unbounded(2)]


@pytest.mark.slow
@pytest.mark.parametrize("affine", [pytest.param(True, marks=pytest.mark.key), False])
def test_plans_the_known_optimum_in_batches(affine):
    sizes = []

    def step(rng, h, states, actions):
        assert type(h) is int and type(states) is np.ndarray
        sizes.append(len(states))
        return -(states**2 + actions**2)[:, 0], 2 * states + actions

    sim = doubling(step=step, affine=affine)
    plan = rr.plan(KEY, sim, rr.Polynomial(2), labels="backup", samples=30)
    assert plan.ok and np.all(plan.exact_argmax == affine)
    assert sizes.count(30) == 2 and min(sizes) > 1
    assert plan.policy(0, [1.0]) == pytest.approx(-1, abs=by_precision(1e-7, 1e-3))
    assert rr.evaluate(KEY, sim, plan.policy, 2).mean == pytest.approx(
        -3, abs=by_precision(1e-10, 1e-5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("actions", SETS, ids=lambda actions: type(actions).__name__)
def test_derivatives_come_from_inside_the_set(actions):
    sim = guarded(actions, lambda s, a: curved(np, s, a))
    found = derivatives(lambda action: sim.features(0, 0.3, action))
    exact = derivatives(lambda action: curved(jnp, 0.3, action))

    @given(st.integers(0, 10**6))
    def check(seed):
        action = actions.project(gaussian(seed, 2))  # Often on the boundary.
        for value, truth, share in zip(found(action), exact(action), (1e-6, 1e-5), strict=True):
            np.testing.assert_allclose(value, truth, atol=share * (1 + np.abs(truth).max()))

    check()


@pytest.mark.slow
@pytest.mark.parametrize("actions", SETS, ids=lambda actions: type(actions).__name__)
def test_affine_derivatives_are_exact(actions):
    matrix = gaussian(0, 3, 2)
    sim = guarded(actions, lambda s, a: s[:, None] + a @ matrix.T, affine=True)
    slope, curvature = derivatives(lambda a: sim.features(0, 0.3, a))(actions.project([3.0, 3.0]))
    np.testing.assert_allclose(slope, matrix, rtol=0, atol=1e-14)
    assert not curvature.any()
    with pytest.raises(TypeError, match="in the action alone"):
        jax.jacfwd(sim.features, 1)(0, 0.3, jnp.zeros(2))


def test_nested_batches_levels_and_terminal_states():
    def step(rng, h, states, actions):
        assert np.all(states["count"] < 2)
        states["count"] += 1  # The arrays are the function's own.
        return 10 * h + actions, states

    sim = rr.envs.from_numpy(
        horizon=3,
        actions=rr.Finite([1, 2]),
        features=lambda h, states, actions: states["place"],
        step=step,
        reset=lambda rng, n: dict(count=np.zeros(n, int), place=np.ones((n, 2))),
        terminal=lambda h, states: states["count"] >= 2,
    )

    def at(h, count):
        reward, state = sim.step(KEY, h, dict(count=count, place=jnp.ones(2)), 2)
        return reward, state["count"]

    rewards, counts = jax.vmap(jax.vmap(at, (0, None)), (None, 0))(jnp.arange(3), jnp.arange(3))
    np.testing.assert_array_equal(rewards, [[2, 12, 22], [2, 12, 22], [0, 0, 0]])
    np.testing.assert_array_equal(counts, [[1] * 3, [2] * 3, [2] * 3])
    assert counts.dtype == int
    assert rr.evaluate(KEY, sim, lambda h, state: 1, 2).mean == 12


@pytest.mark.slow
def test_randomness_follows_the_key():
    sim = doubling(step=lambda rng, h, s, a: (rng.normal(size=len(s)), s))
    rewards = jax.vmap(lambda key: sim.step(key, 0, jnp.ones(1), jnp.ones(1))[0])
    np.testing.assert_array_equal(rewards(KEYS[:3]), rewards(KEYS[:3]))
    assert len({*rewards(KEYS[:3]).tolist(), *rewards(KEYS[3:]).tolist()}) == 6
    with pytest.raises(ValueError, match="stochastic=False, but"):
        rr.plan(KEY, sim, rr.Polynomial(2))


def test_a_coarse_simulator_sets_the_float_type():
    def features(h, states, actions):
        return np.hstack([states, actions], dtype="float32")

    assert doubling(features=features).reset(KEY).dtype == "float32"
    assert doubling(features=features, dtype="float64").reset(KEY).dtype == "float64"


@pytest.mark.slow
def test_an_exception_arrives_as_it_was_raised():
    error = KeyError("the user's own")

    def step(rng, h, states, actions):
        if h == 1:
            raise error
        return states[:, 0], states

    sim = doubling(step=step)
    with pytest.raises(KeyError) as caught:
        rr.plan(KEY, sim, rr.Polynomial(2))
    assert caught.value is error
    sim = doubling(step=lambda rng, h, s, a: (s if h else s[:, 0], s))
    with pytest.raises(ValueError, match=r"step must return rewards of shape \(5,\)"):
        rr.evaluate(KEY, sim, lambda h, state: state, 5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(reset=lambda rng, n: np.ones(1)), r"reset must return states of shape \(7,\)"),
        (dict(reset=lambda rng, n: None), "reset must return states as arrays of real numbers"),
        (dict(features=lambda h, s, a: s[:, 0]), r"features must return shape \(7, d\)"),
        (dict(dim=3), "features must return vectors of length 3"),
        (dict(step=lambda rng, h, s, a: s), "step must return a pair"),
        (dict(step=lambda rng, h, s, a: (s, s)), r"step must return rewards of shape \(7,\)"),
        (dict(step=lambda rng, h, s, a: (s[:, 0],) * 2), "step must return next states of shape"),
        (dict(locate=lambda h, x: (x[:, :1], x)), "locate must return actions of shape"),
        (dict(probe=lambda rng, h, n: (1, 1)), "probe must return states of shape"),
        (dict(terminal=3), "terminal must be a function"),
        (dict(actions=[0, 1]), "actions must be Finite, Ball, Box, Integers or Unbounded"),
    ],
)
def test_mistakes_name_the_function(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        doubling(**change)


@pytest.mark.slow
def test_float32_rewards_leave_float64_actions_members_of_their_set():
    rows = np.random.default_rng(1).normal(size=(5, 3))
    sim = rr.envs.from_numpy(
        horizon=1,
        actions=rr.Finite(rows),
        features=lambda h, states, actions: states + actions,
        step=lambda rng, h, states, actions: ((states + actions).sum(1).astype("f4"), states),
        reset=lambda rng, count: np.ones((count, 3)),
        locate=lambda h, x: (x - rows[0], np.tile(rows[0], (len(x), 1))),
    )
    plan = rr.plan(KEY, sim, rr.Polynomial(1), design="chosen")
    assert plan.ok
    np.testing.assert_allclose(plan.policy(0, np.ones(3)), rows[rows.sum(1).argmax()], rtol=1e-6)


def noisy(sizes, **changes):
    """The reward and the next state are two draws, and a negative state is terminal."""

    def step(rng, h, states, actions):
        sizes.append(len(states))
        return rng.normal(size=len(states)), rng.random(len(states))

    parts = dict(
        horizon=2,
        actions=rr.Finite([0, 1, 2]),
        step=step,
        reset=lambda rng, n: rng.random(n),
        terminal=lambda h, states: states < 0,
        stochastic=True,
    )
    return rr.envs.from_numpy(**parts | changes)


def test_the_trial_steps_no_terminal_state_and_no_action_that_is_not_allowed():
    def step(rng, h, stock, sold):
        assert np.all((stock > 0) & (sold <= stock))
        return 1.0 * sold, stock - sold

    sim = rr.envs.from_numpy(
        horizon=1,
        actions=rr.Finite(range(9)),
        step=step,
        reset=lambda rng, n: np.arange(n) % 2,
        terminal=lambda h, stock: stock == 0,
        allowed=lambda h, stock: np.arange(9) <= stock[:, None],
    )
    assert sim.step(KEY, 0, 1, 1) == (1, 0)


@pytest.mark.parametrize(("stochastic", "calls"), [(True, [5, 5, 5]), (False, [15])])
def test_trying_each_action_under_one_key_takes_one_call_an_action(stochastic, calls):
    sizes = []
    sim = noisy(sizes, stochastic=stochastic)
    each = jax.vmap(lambda key, state: jax.vmap(lambda a: sim.step(key, 0, state, a))(np.arange(3)))
    rewards, _ = each(KEYS, np.array([-1.0, 0, 1, 2, 3, 4]))
    assert (np.ptp(rewards, axis=1).max() == 0) == stochastic and sizes[1:] == calls


def test_draws_are_equal_exactly_where_keys_are():
    sim, picks = noisy([]), np.array([3, 0, 1, 3, 2, 1, 4, 3, 1, 5, 5])
    states = np.where(np.arange(11) == 2, -1.0, 1.0)
    stepped = jax.vmap(sim.step, (0, None, 0, None))(KEYS[picks], 0, states, 0)
    for draws in (*stepped, jax.vmap(sim.reset)(KEYS[picks])):
        live, keys = np.asarray(draws)[states > 0], picks[states > 0]
        np.testing.assert_array_equal(live[:, None] == live, keys[:, None] == keys)


def test_distinct_keys_draw_from_the_first_as_checkpoints_expect():
    states = np.array([-1.0, 0, 1, 2, 3, 4])
    rewards, _ = jax.vmap(noisy([]).step, (0, None, 0, None))(KEYS, 0, states, 0)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(KEYS[0])))
    np.testing.assert_array_equal(rewards, [0, *rng.normal(size=5)])


def wander(key, sim, action=0):
    value = rr.evaluate(key, sim, lambda h, state: action, episodes=3)
    return {"ok": jnp.bool_(True), "mean": value.mean, "lone": sim.step(key, 0, 1.0, action)[0]}


@pytest.mark.slow
def test_a_problems_draws_do_not_depend_on_its_neighbours():
    def step(rng, h, states, actions):  # Some actions end some episodes.
        sizes.append(len(states))
        return rng.normal(size=len(states)), rng.random(len(states)) - actions / 3

    sizes, actions = [], np.array([0, 1, 2, 0, 1, 2])
    sim = noisy([], step=step)
    alone = jax.jit(lambda key, action: wander(key, sim, action)["mean"])
    for keys in (KEYS, KEYS[np.zeros(6, int)], KEYS[np.array([0, 1, 1, 2, 0, 3])]):
        expected = [alone(*pair) for pair in zip(keys, actions, strict=True)]
        sizes.clear()
        np.testing.assert_allclose(jax.vmap(alone)(keys, actions), expected, rtol=1e-12)
        assert sizes[:6] == [3] * 6
    two, three = (rr.sweep(KEYS, partial(wander, sim=sim), chunk=size) for size in (2, 3))
    assert jax.tree.all(jax.tree.map(np.array_equal, two, three))


@pytest.mark.slow
def test_float64_by_context_reaches_the_host_and_comes_back():
    start = 1 + 1e-12
    jax.config.update("jax_enable_x64", False)
    try:
        coarse = doubling()
        with jax.enable_x64(True):
            sim = doubling(reset=lambda rng, n: np.full((n, 1), start))
            value = rr.evaluate(KEY, sim, lambda h, state: -state, 5000)
            assert float(value.mean) == pytest.approx(-4 * start**2, rel=1e-15, abs=0)
            assert rr.evaluate(KEY, coarse, lambda h, state: -state, 5000).mean == -4
        with pytest.warns(UserWarning, match="jax_enable_x64"):
            assert rr.evaluate(KEY, sim, lambda h, state: -state, 5000).mean == -4
    finally:
        jax.config.update("jax_enable_x64", True)


def test_a_step_on_the_host_has_no_derivative():
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda action: doubling().step(KEY, 0, jnp.ones(1), action)[0])(jnp.ones(1))


def test_observe_in_place_of_features():
    sim = noisy([], observe=lambda h, states: np.column_stack([states + h, states**2]))
    assert sim.features is None and sim.default_budget == 40_000_000
    seen = jax.vmap(sim.observe, (None, 0))(1, np.array([2.0, 3.0]))
    np.testing.assert_array_equal(seen, [[3, 4], [4, 9]])
    with pytest.raises(ValueError, match=r"observe must return shape \(7, m\)"):
        noisy([], observe=lambda h, states: states)
    with pytest.raises(ValueError, match="features must be given too"):
        noisy([], locate=lambda h, x: (x, x))


@pytest.mark.slow
def test_a_draw_that_rarely_matters_counts_as_noise():
    def noise_found(step):
        sim = noisy([], step=step, stochastic=False)
        return replay(KEY, sim, diagnose(sim, np.dtype(float)), 2)[0].noisy

    assert noise_found(lambda rng, h, s, a: (1.0 * (rng.random(len(s)) < 1e-9), s))
    assert not noise_found(lambda rng, h, s, a: (s, s))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it pins a process to one core")
def test_a_large_batch_on_one_core_does_not_hang():
    program = """
import os
import jax, numpy as np, jaxrl_recover as rr
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Before JAX sizes its pool of threads.
sim = rr.envs.from_numpy(horizon=2, actions=rr.Finite([0]), reset=lambda rng, n: np.ones((n, 64)),
                         step=lambda rng, h, s, a: (s[:, 0], s + rng.random(s.shape) // 1))
assert rr.evaluate(jax.random.key(0), sim, lambda h, s: 0, 20_000).mean == 2
"""
    environment = {name: it for name, it in os.environ.items() if name != "PJRT_NPROC"}
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120, env=environment)


def test_draws_from_a_global_generator_are_refused():
    with pytest.raises(ValueError, match="randomness does not come from its key"):
        doubling(reset=lambda rng, n: np.random.normal(size=(n, 1)))
