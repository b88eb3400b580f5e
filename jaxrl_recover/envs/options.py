"""Bermudan options: when to stop, with prices that follow geometric Brownian motions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Real

from jaxrl_recover._jax import pytree
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import as_constant, chosen_rows, start_at
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy

HOLD, EXERCISE = 0, 1
_Gain = Callable[[jax.Array, jax.Array], jax.Array]
"""(strike, prices) -> what exercise would pay, which may be negative"""

# Becker, Cheridito and Jentzen, "Deep Optimal Stopping", Table 1: assets -> (lower, upper).
_MAX_CALLS = {
    2: (13.895, 13.903),
    3: (18.690, 18.691),
    5: (26.156, 26.162),
    10: (38.321, 38.353),
    20: (51.571, 51.765),
    50: (69.582, 69.889),
    100: (83.380, 83.787),
    500: (116.235, 116.616),
}
# Longstaff and Schwartz, "Valuing American Options by Simulation", Table 1: spot -> value.
_PUTS = {36.0: 4.478, 40.0: 2.314, 44.0: 1.110}
# The put's grid has this many points to a deviation of one step, and spans so many deviations.
_POINTS, _DEVIATIONS = 16, 7


class OptionState(NamedTuple):
    """The price of each asset, and whether the option has been exercised.

    Examples:
        >>> sim = rr.envs.max_call(2).simulator
        >>> state = rr.envs.OptionState(jnp.array([90.0, 120.0]))
        >>> float(sim.step(key, 0, state, 1)[0])  # Exercise now.
        20.0
    """

    prices: Float[Array, " assets"]
    exercised: ArrayLike = False


class Market(NamedTuple):
    """An option's constants."""

    spot: Float[Array, " assets"] | Any
    volatility: Float[Array, " assets"] | Any
    dividend: Float[Array, " assets"] | Any
    strike: Float[Array, ""] | Any
    rate: Float[Array, ""] | Any
    interval: Float[Array, ""] | Any  # Years from one date to the next.


@pytree
class Option:
    """An option that pays once. Level h is date h, action 0 holds, and action 1 exercises.

    Attributes:
        simulator: The problem. Its rewards are discounted to date 0.
        market: Its constants.
        lower: The published lower bound on its value. None for other constants.
        upper: The published upper bound, if there is one.
    """

    simulator: Simulator
    market: Market
    lower: float | None
    upper: float | None


@pytree
class Put(Option):
    """An `Option` on one asset, whose values come from a fine grid of prices."""

    @property
    def optimal_return(self) -> float:
        """Return the option's value, to about five digits."""
        return self._roll_back(lambda h, prices, paid, held: paid > held)

    def value(self, policy: Policy) -> float:
        """Return the expected return of `policy(h, state)`, with no sampling."""
        policy = as_policy(policy)

        def exercises(h: int, prices: np.ndarray, paid: np.ndarray, held: np.ndarray) -> np.ndarray:
            column = prices[:, None].astype(self.market.spot.dtype)
            states = OptionState._make([column, np.zeros(len(prices), bool)])
            return chosen_rows(policy, h, states, np.arange(2)) == EXERCISE

        return self._roll_back(exercises)

    def _roll_back(self, exercises: Callable[..., np.ndarray]) -> float:
        """Return the value of the rule `exercises(h, prices, paid, held)`, by recursion."""
        spot, volatility, dividend, strike, rate, interval = (
            constant.item() for constant in self.market
        )
        dates, reach = self.simulator.horizon - 1, _POINTS * _DEVIATIONS
        kernel = np.exp(-((np.arange(-reach, reach + 1) / _POINTS) ** 2) / 2)
        kernel /= kernel.sum()
        # The grid of log prices moves with their drift, so that one step is a convolution.
        centre = math.ceil(reach * math.sqrt(dates))
        offsets = np.arange(-centre, centre + 1) * volatility * math.sqrt(interval) / _POINTS
        values = np.zeros(len(offsets))
        for h in range(dates, -1, -1):
            prices = spot * np.exp(offsets + (rate - dividend - volatility**2 / 2) * interval * h)
            paid = math.exp(-rate * interval * h) * np.maximum(strike - prices, 0)
            held = np.convolve(np.pad(values, reach, "edge"), kernel, "valid")
            values = np.where(exercises(h, prices, paid, held), paid, held)
        return float(values[centre])


def max_call(
    dim: int,
    *,
    spot: Numbers = 100.0,
    strike: float = 100.0,
    rate: float = 0.05,
    dividend: Numbers = 0.1,
    volatility: Numbers = 0.2,
    maturity: float = 3.0,
    dates: int = 9,
    dtype: FloatType = None,
) -> Option:
    """Return a call on the dearest of `dim` independent assets, which pays (max S - strike)+.

    The defaults are those of Becker, Cheridito and Jentzen, "Deep Optimal Stopping".

    Args:
        dim: The number of assets.
        spot: The price at date 0, for all assets or for each.
        strike: What the holder pays for the asset.
        rate: The yearly interest, compounded continuously.
        dividend: The yearly yield, for all assets or for each.
        volatility: The yearly deviation of the log price, for all assets or for each.
        maturity: The years until the last date.
        dates: The evenly spaced dates after date 0. The horizon is `dates + 1`.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> option = rr.envs.max_call(5)
        >>> option.lower, option.upper
        (26.156, 26.162)

    References:
        Becker, Cheridito and Jentzen, "Deep Optimal Stopping" (2019).
    """
    dim, dates = as_count("dim", dim), as_count("dates", dates)
    market = _as_market(dim, dates, spot, volatility, dividend, strike, rate, maturity)
    published = dates == 9 and _same(market, Market(100, 0.2, 0.1, 100, 0.05, 1 / 3))
    lower, upper = _MAX_CALLS[dim] if published and dim in _MAX_CALLS else (None, None)
    return Option(*_build(market, _call_gain, dates, dtype), lower, upper)


def bermudan_put(
    spot: float = 36.0,
    *,
    strike: float = 40.0,
    rate: float = 0.06,
    dividend: float = 0.0,
    volatility: float = 0.2,
    maturity: float = 1.0,
    dates: int = 50,
    dtype: FloatType = None,
) -> Put:
    """Return a put on one asset, which pays (strike - S)+. The arguments are as for `max_call`.

    The defaults are those of Longstaff and Schwartz, whose value is `lower`.

    Examples:
        >>> round(rr.envs.bermudan_put(spot=36).lower, 3)
        4.478

    References:
        Longstaff and Schwartz, "Valuing American Options by Simulation" (2001).
    """
    dates = as_count("dates", dates)
    market = _as_market(1, dates, spot, volatility, dividend, strike, rate, maturity)
    published = dates == 50 and _same(market, Market(market.spot, 0.2, 0, 40, 0.06, 1 / 50))
    lower = _PUTS.get(market.spot.item()) if published else None
    return Put(*_build(market, _put_gain, dates, dtype), lower, None)


def _as_market(dim: int, dates: int, *given: Numbers) -> Market:
    """Check an option's arguments, given in the order of `Market`'s with the maturity last."""
    spot, volatility, dividend, strike, rate, maturity = given
    return Market(
        as_constant("spot", spot, dim, positive=True),
        as_constant("volatility", volatility, dim, positive=True),
        as_constant("dividend", dividend, dim),
        as_constant("strike", strike, positive=True),
        as_constant("rate", rate),
        as_constant("maturity", maturity, positive=True) / dates,
    )


def _same(first: Market, second: Market) -> bool:
    return all(np.allclose(*pair, rtol=1e-6, atol=0) for pair in zip(first, second, strict=True))


def _build(market: Market, gain: _Gain, dates: int, dtype: FloatType) -> tuple[Simulator, Market]:
    dtype = as_dtype(dtype)
    market = Market(*(jnp.asarray(np.asarray(constant, dtype)) for constant in market))
    simulator = Simulator(
        horizon=dates + 1,
        actions=Finite(jnp.array([HOLD, EXERCISE], np.int32)),
        step=Partial(_step, Partial(gain), market),
        reset=start_at(OptionState(market.spot, jnp.bool_(False))),
        terminal=Partial(_exercised),
        stochastic=True,
    )
    return simulator, market


def _exercised(h: jax.Array, state: OptionState) -> ArrayLike:
    return state.exercised


def _call_gain(strike: Float[Array, ""], prices: Real[Array, " assets"]) -> Float[Array, ""]:
    return jnp.max(prices) - strike


def _put_gain(strike: Float[Array, ""], prices: Real[Array, "1"]) -> Float[Array, ""]:
    return strike - prices[0]


def _step(
    gain: _Gain, market: Market, key: jax.Array, h: jax.Array, state: OptionState, action: jax.Array
) -> tuple[jax.Array, OptionState]:
    spot, volatility, dividend, strike, rate, interval = market
    exercise = action == EXERCISE
    discount = jnp.exp(-rate * interval * jnp.asarray(h, spot.dtype))
    paid = discount * jnp.maximum(gain(strike, state.prices), 0)
    noise = volatility * jnp.sqrt(interval) * jax.random.normal(key, spot.shape, spot.dtype)
    prices = state.prices * jnp.exp((rate - dividend - volatility**2 / 2) * interval + noise)
    reward = jnp.where(exercise & jnp.logical_not(state.exercised), paid, 0)
    return reward, OptionState(prices, state.exercised | exercise)
