"""Hedging a short call when trades cost money, solved by dynamic programming on a grid."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover.actions import Box
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.envs.problem import start_at
from jaxrl_recover.inputs import FloatType, as_dtype
from jaxrl_recover.mdp.simulator import Simulator

_DATES, _STRIKE, _FEE, _AVERSION = 20, 100.0, 0.005, 0.5
_DEVIATION = 0.2 * math.sqrt(0.25 / _DATES)  # Of the log price, from one date to the next.
_NODES, _REACH = 8, 6  # Of the grid, to a deviation; and the deviations that a move may span.


def hedging(dtype: FloatType = None) -> PairedProblem:
    """Return the hedging of a call at a strike and spot of 100, on 20 dates in three months.

    The state is (price, holding, wealth), and the action is the new holding, from 0 to 1. The
    volatility is 20%, and a trade costs 0.5% of its value. The only reward is -exp(-wealth / 2),
    once the call is paid. The indifference price of a return R is 2 log(-R).

    Examples:
        >>> round(2 * float(np.log(-rr.envs.hedging().optimal_return)), 2)
        4.82

    References:
        Hodges and Neuberger, "Optimal Replication of Contingent Claims under Transaction Costs"
        (1989).
    """
    start = jnp.array([_STRIKE, 0, 0], as_dtype(dtype))
    simulator = Simulator(
        horizon=_DATES,
        actions=Box(jnp.zeros(1, start.dtype), jnp.ones(1, start.dtype)),
        step=Partial(_step),
        reset=start_at(start),
        stochastic=True,
        concave=True,
    )
    value, *tables = _no_trade_bands()
    policy = Partial(_trade, *(jnp.asarray(table, start.dtype) for table in tables))
    return PairedProblem(simulator, value, policy)


def _step(
    key: jax.Array, h: jax.Array, state: Real[Array, "3"], action: Real[Array, "1"]
) -> tuple[Float[Array, ""], Float[Array, "3"]]:
    (price, held, wealth), holding = state, action[0]
    move = _DEVIATION * jax.random.normal(key, dtype=state.dtype) - _DEVIATION**2 / 2
    later = price * jnp.exp(move)
    wealth += holding * (later - price) - _FEE * price * jnp.abs(holding - held)
    utility = -jnp.exp(-_AVERSION * (wealth - jnp.maximum(later - _STRIKE, 0)))
    return jnp.where(h == _DATES - 1, utility, 0), jnp.stack([later, holding, wealth])


def _trade(
    prices: Float[Array, " prices"],
    bands: Float[Array, "H 2 prices"],
    h: jax.Array,
    state: Real[Array, "3"],
) -> Float[Array, "1"]:
    """Return the nearest holding within the no-trade band."""
    return jnp.clip(state[1:2], *(jnp.interp(state[0], prices, edge) for edge in bands[h]))


def _no_trade_bands() -> tuple[
    float, Float[np.ndarray, " prices"], Float[np.ndarray, "H 2 prices"]
]:
    """Return the optimal value, a grid of prices, and the band of holdings at each date and price.

    Exponential utility factors, so the value is -exp(-aversion * wealth) times `loss`.
    """
    side, moves = 30 * _NODES, np.arange(-_REACH * _NODES, _REACH * _NODES + 1)
    prices = _STRIKE * np.exp(_DEVIATION * np.arange(-side, side + 1) / _NODES)
    chances = np.exp(-((moves / _NODES + _DEVIATION / 2) ** 2) / 2)
    rows = np.clip(np.arange(len(prices))[:, None] + moves, 0, 2 * side)
    holdings = np.linspace(0, 1, 201)
    bands: list[np.ndarray] = []
    gains = (prices[rows] - prices[:, None])[..., None] * holdings
    weights = (chances / chances.sum())[:, None] * np.exp(-_AVERSION * gains)
    loss = np.exp(_AVERSION * np.maximum(prices - _STRIKE, 0))[:, None] + 0 * holdings
    fees = np.exp(_AVERSION * _FEE * prices[:, None] * holdings)
    for _ in range(_DATES):
        kept = np.einsum("pmh,pmh->ph", weights, loss[rows])
        bought, sold = kept * fees, kept / fees
        bands.insert(0, holdings[[bought.argmin(axis=1), sold.argmin(axis=1)]])
        buying = np.minimum.accumulate(bought[:, ::-1], axis=1)[:, ::-1] / fees
        loss = np.minimum(buying, np.minimum.accumulate(sold, axis=1) * fees)
    return -float(loss[side, 0]), prices, np.stack(bands)
