import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import jaxrl_recover as rr
from tests.support import KEY

PUT = dict(strike=50, rate=0.03, dividend=0.02, volatility=0.35, maturity=2)


def black_scholes_put(spot, strike, rate, dividend, volatility, maturity):
    spread = volatility * maturity**0.5
    high = (np.log(spot / strike) + (rate - dividend) * maturity) / spread + spread / 2
    cash, asset = strike * np.exp(-rate * maturity), spot * np.exp(-dividend * maturity)
    return cash * norm.cdf(spread - high) - asset * norm.cdf(-high)


def binomial_put(spot, strike, rate, dividend, volatility, maturity, dates, steps=2000):
    dt = maturity / steps
    up = np.exp(volatility * dt**0.5)
    chance, values = (np.exp((rate - dividend) * dt) - 1 / up) / (up - 1 / up), np.zeros(steps + 2)
    for step in range(steps, -1, -1):
        values = np.exp(-rate * dt) * (chance * values[1:] + (1 - chance) * values[:-1])
        if step % (steps // dates) == 0:
            values = np.maximum(values, strike - spot * up ** np.arange(-step, step + 1, 2.0))
    return values[0]


@pytest.mark.parametrize(("spot", "published"), [(36, 4.478), (40, 2.314), (44, 1.110)])
def test_the_put_is_worth_what_was_published(spot, published):
    put = rr.envs.bermudan_put(spot)
    assert put.lower == published and put.optimal_return == pytest.approx(published, abs=5e-4)


def test_another_put_agrees_with_a_tree_and_with_black_scholes():
    put = rr.envs.bermudan_put(47, dates=8, **PUT)
    assert put.lower is None
    assert put.optimal_return == pytest.approx(binomial_put(47, dates=8, **PUT), abs=2e-3)
    european = put.value(lambda h, state: jnp.int32(h == 8))
    assert european == pytest.approx(black_scholes_put(47, **PUT), rel=1e-4)


@pytest.mark.slow
def test_the_puts_episodes_earn_a_policys_value():
    put = rr.envs.bermudan_put(47, dates=8, **PUT)

    def policy(h, state):
        return jnp.int32(state.prices[0] < 30 + 2 * h)

    value = rr.evaluate(KEY, put.simulator, policy, 40_000)
    assert abs(value.mean - put.value(policy)) < 4 * value.stderr < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_max_call_held_to_the_end_earns_the_european_value(dtype):
    spot, volatility, dividend = np.array([[90, 100, 120], [0.4, 0.2, 0.1], [0, 0.1, 0.05]])
    option = rr.envs.max_call(
        3, spot=spot, volatility=volatility, dividend=dividend, dates=4, dtype=dtype
    )
    centre, spread = np.log(spot) + 3 * (0.05 - dividend - volatility**2 / 2), volatility * 3**0.5
    above = quad(lambda x: 1 - norm.cdf(np.log(x), centre, spread).prod(), 100, np.inf)[0]
    value = rr.evaluate(KEY, option.simulator, lambda h, state: jnp.int32(h == 4), 40_000)
    assert abs(value.mean - np.exp(-0.15) * above) < 4 * value.stderr < 1.5
    assert value.mean.dtype == dtype and option.lower is option.upper is None


def test_an_option_pays_once():
    sim = rr.envs.max_call(2, spot=[90, 130]).simulator
    paid, state = sim.step(KEY, 3, sim.reset(KEY), 1)
    assert paid == pytest.approx(30 * np.exp(-0.05)) and sim.terminal(4, state)
    assert sim.step(KEY, 4, state, 1)[0] == 0


def test_bounds_belong_to_the_published_constants_alone():
    published = rr.envs.max_call(5, volatility=[0.2] * 5, dtype="float32")
    assert (published.lower, published.upper) == (26.156, 26.162)
    other = rr.envs.max_call(5, strike=90, dtype="float32")
    assert other.lower is rr.envs.max_call(4).lower is None
    assert rr.envs.max_call(5, dates=18, maturity=6).lower is None
    assert jax.tree.structure(other.simulator) == jax.tree.structure(published.simulator)


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        (dict(dim=0), "dim must be at least 1"),
        (dict(volatility=[0.1, 0.2]), "volatility must be one number or 3 of them"),
        (dict(spot=-1), "spot must be positive"),
        (dict(rate=np.nan), "rate must be finite"),
        (dict(strike="high"), "strike must hold real numbers"),
    ],
)
def test_bad_constants_are_named(constants, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rr.envs.max_call(**dict(dim=3) | constants)
