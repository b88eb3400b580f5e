"""The derivative of `evaluate` matches closed forms, or is refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

import jaxrl_recover as rr
from jaxrl_recover.mdp import sensitivity
from jaxrl_recover.mdp.continuity import Dependence, propagate
from jaxrl_recover.mdp.noise import trace_flat
from tests.support import KEY

EPISODES = 20_000
slow = pytest.mark.slow


def value(reward, theta, horizon=1, episodes=EPISODES):
    """Return the value of earning `reward(key, theta)` on each level."""
    sim = rr.Simulator(
        horizon=horizon,
        actions=rr.Finite([0]),
        step=lambda key, h, state, action: (reward(key, theta), state),
        reset=lambda key: 0,
    )
    return rr.evaluate(KEY, sim, lambda h, state: 0, episodes).mean


def smaller(key, theta):
    draw = random.uniform(key)
    return jnp.where(draw < theta, draw, theta)


def by_likelihood_ratio(key, theta):
    held = jax.lax.stop_gradient(theta)
    return random.bernoulli(key, held) * theta / held


# Each reward, and the slope of its mean at 0.4.
SMOOTH_OPERATIONS = [
    (lambda key, theta: theta * random.randint(key, (), 2, 5), 3),
    (lambda key, theta: jnp.minimum(random.uniform(key), theta), 0.6),
    (lambda key, theta: jnp.abs(random.uniform(key) - theta), -0.2),
    (lambda key, theta: jnp.clip(random.uniform(key), theta, 2 * theta), 0.4 + 2 * 0.2),
    (lambda key, theta: jax.nn.relu(theta - random.uniform(key)), 0.4),
    (by_likelihood_ratio, 1),
]
KINKS_BY_COMPARISON = [
    (smaller, 0.6),
    (lambda key, theta: jnp.tanh(50 * (smaller(key, theta) - 0.4)) / 50, 0.6),
]


def bernoulli(key, theta):
    return 1.0 * random.bernoulli(key, theta)


def small_fee(key, theta):
    return 50 * theta**2 + smaller(key, theta) - (random.normal(key) > theta) / 20


@pytest.mark.parametrize(
    "cases", [SMOOTH_OPERATIONS, pytest.param(KINKS_BY_COMPARISON, marks=slow)]
)
def test_a_continuous_return_has_its_slope(cases):
    def total(key, thetas):
        return sum(reward(key, theta) for (reward, _), theta in zip(cases, thetas, strict=True))

    found = jax.grad(value, 1)(total, [0.4] * len(cases))
    np.testing.assert_allclose(found, [slope for _, slope in cases], atol=0.03)


@pytest.mark.parametrize(
    "reward",
    [
        pytest.param(lambda key, theta: bernoulli(key, theta / 200), id="rare"),
        pytest.param(random.poisson, marks=slow),
        pytest.param(small_fee, marks=slow),
    ],
)
def test_a_return_that_jumps_is_refused(reward):
    with pytest.raises(ValueError, match=r"return jumps.*discrete draw.*paired difference"):
        jax.grad(value, 1)(reward, 0.4)


@slow
def test_a_price_is_not_mistaken_for_the_chance_beside_it():
    def sale(key, theta):
        price, chance = theta
        return price * (random.bernoulli(key, chance) + 1.0 * (random.uniform(key) > 0.75))

    slope = jax.jit(jax.grad(lambda price, chance: value(sale, (price, chance))))
    assert slope(3.0, 0.5) == pytest.approx(0.75, abs=0.02)


@slow
def test_the_remedy_gives_the_slope():
    higher, lower = (value(bernoulli, 0.4 + it) for it in (0.05, -0.05))
    assert (higher - lower) / 0.1 == pytest.approx(1, abs=0.07)


@slow
def test_under_jit_and_vmap_only_the_wrong_slopes_are_nan_in_float32():
    def reward(key, theta):
        kink, fee = theta
        return smaller(key, kink) - fee * (random.uniform(key) > kink).astype(float)

    def of_kink(kink, fee):
        return value(reward, (kink, fee), horizon=30, episodes=1000)

    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        slopes = jax.jit(jax.vmap(jax.grad(of_kink), (None, 0)))(0.4, jnp.array([0, 0.01]))
        by_fee = jax.grad(jax.jit(of_kink), 1)(0.4, 0.01)
    np.testing.assert_allclose([*slopes, by_fee], [18, np.nan, -18], rtol=0.02)


@slow
def test_a_parameter_with_no_slope_in_any_episode_is_nan_and_not_zero():
    def of_chance(chance):
        return value(bernoulli, chance, episodes=2)

    assert np.isnan(jax.grad(jax.jit(of_chance))(0.4))


@slow
def test_without_noise_a_nearby_jump_does_not_change_the_slope():
    assert jax.grad(value, 1)(lambda key, theta: theta + (theta > 0.41), 0.4, episodes=2) == 1


def offer(mean=0.2, **changes):
    """An offer is drawn. Taking it earns it, and refusing it earns one more draw of mean 0."""

    def step(key, h, amount, take):
        return jnp.where(take == 1, amount, random.normal(key)), amount

    sim = rr.Simulator(
        horizon=1, actions=rr.Finite([0, 1]), step=step, reset=lambda key: mean + random.normal(key)
    )
    return dataclasses.replace(sim, **changes)


@slow
def test_a_rules_switch_is_refused_and_a_solved_policys_is_not():
    def of_mean(mean, policy):
        return rr.evaluate(KEY, offer(mean), policy, EPISODES).mean

    solved = rr.solve(KEY, offer(), method=rr.Backward(width=8, samples=2048, passes=1)).policy
    assert jax.grad(of_mean)(0.2, solved) == pytest.approx(stats.norm.cdf(0.2), abs=0.04)
    with pytest.raises(ValueError, match="return jumps"):
        jax.grad(of_mean)(0.2, lambda h, amount: 1 * (amount > 1))
    with pytest.raises(ValueError, match=r"(?s)return jumps.*'rule'"):
        jax.grad(
            lambda least: rr.compare(KEY, offer(), {"rule": lambda h, x: 1 * (x > least)}).returns[
                0, 0
            ]
        )(1.0)


@slow
def test_a_solved_policy_does_not_hide_a_jump_that_its_continuous_action_moves(monkeypatch):
    def sim(mean, fee):
        def step(key, h, x, push):
            return -((push[0] - x) ** 2) + x - fee * (random.normal(key) > push[0]), x

        return offer(mean, actions=rr.Box(-5, 5), step=step)

    def of_mean(mean, fee):
        return rr.evaluate(KEY, sim(mean, fee), lambda h, x: x[None]).mean

    monkeypatch.setattr(sensitivity, "is_solved_policy", lambda policy: True)
    slope = jax.jit(jax.grad(of_mean))
    np.testing.assert_allclose([slope(0.2, 0.0), slope(0.2, 1.0)], [1, np.nan], atol=0.05)


@slow
def test_a_late_jump_through_the_state_and_terminal_is_refused_in_an_endless_problem():
    def rewards(speed):
        sim = rr.Simulator(
            discount=0.7,
            actions=rr.Finite([0]),
            step=lambda key, h, x, action: (1.0, x + speed * random.uniform(key)),
            reset=lambda key: 0.0,
            terminal=lambda h, x: x > 3,
        )
        return rr.simulate(KEY, sim, lambda h, x: 0, 10).rewards.sum()

    assert np.isnan(jax.jit(jax.grad(rewards))(1.0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: jnp.floor(y), Dependence.NONE),
        (lambda x, y: jnp.sort(jnp.abs(x)) * (y > 0), Dependence.CONTINUOUS),
        (lambda x, y: jax.lax.fori_loop(0, 3, lambda _, z: z * y, x), Dependence.CONTINUOUS),
        (lambda x, y: x + jax.lax.stop_gradient(jnp.round(x) - x), Dependence.CONTINUOUS),
        (lambda x, y: random.gamma(KEY, x), Dependence.CONTINUOUS),
        (lambda x, y: x * random.poisson(KEY, y), Dependence.CONTINUOUS),
        (lambda x, y: random.binomial(KEY, 5, x), Dependence.MAY_JUMP),
        (lambda x, y: random.categorical(KEY, x), Dependence.MAY_JUMP),
        (lambda x, y: random.choice(KEY, y, p=x), Dependence.MAY_JUMP),
        (lambda x, y: jnp.round(x), Dependence.MAY_JUMP),
        (lambda x, y: x.astype(int), Dependence.MAY_JUMP),
        (lambda x, y: jax.lax.cond(x[0] < 0, jnp.sin, jnp.cos, y), Dependence.MAY_JUMP),
        (lambda x, y: x % 1, Dependence.MAY_JUMP),
        (lambda x, y: y[jnp.argmax(x)], Dependence.MAY_JUMP),
        (lambda x, y: jax.lax.sort_key_val(x, y)[1], Dependence.MAY_JUMP),
        (lambda x, y: jax.lax.while_loop(lambda z: z[0] < x[0], jnp.exp, y), Dependence.MAY_JUMP),
    ],
)
def test_the_operations_show_what_may_jump(function, expected):
    jaxpr = trace_flat(function, np.ones(2), np.ones(2))[0]
    assert propagate(jaxpr, [Dependence.CONTINUOUS, Dependence.NONE]) == [expected]
