"""Investing for a goal over three periods, solved as a linear program on its tree."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover.actions import Box
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.envs.problem import start_at
from jaxrl_recover.inputs import FloatType, as_dtype
from jaxrl_recover.mdp.simulator import Policy, Simulator

_PERIODS, _WEALTH, _GOAL, _SHORTFALL = 3, 55.0, 80.0, 4.0
_RETURNS = np.array([[1.25, 1.14], [1.06, 1.12]])  # Of the stock and the bond, in each scenario.


def savings_goal(dtype: FloatType = None) -> PairedProblem:
    """Return a wealth of 55 to split three times between a stock and a bond. `value` is exact.

    The state is the wealth, and the action is the stock's share. The two return (1.25, 1.14) or
    (1.06, 1.12), equally likely. Each final unit under 80 costs 4, and each above it earns 1.

    Examples:
        >>> round(rr.envs.savings_goal().optimal_return, 3)
        -1.514

    References:
        Birge and Louveaux, "Introduction to Stochastic Programming" (2011), section 1.2.
    """
    start = jnp.asarray(_WEALTH, as_dtype(dtype))
    simulator = Simulator(
        horizon=_PERIODS,
        actions=Box(jnp.zeros(1, start.dtype), jnp.ones(1, start.dtype)),
        step=Partial(_step),
        reset=start_at(start),
        stochastic=True,
    )
    value, *nodes = _linear_program()
    policy = Partial(_share, *(jnp.asarray(table, start.dtype) for table in nodes))
    return PairedProblem(simulator, value, policy, exact_value=partial(_value, start))


def _invest(
    h: jax.Array | int, wealth: Real[Array, ""], share: Real[Array, "1"], scenario: Int[Array, ""]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the reward and the next wealth, in one scenario."""
    stock, bond = jnp.asarray(_RETURNS, wealth.dtype)[scenario]
    wealth *= bond + share[0] * (stock - bond)
    utility = jnp.minimum(wealth - _GOAL, _SHORTFALL * (wealth - _GOAL))
    return jnp.where(h == _PERIODS - 1, utility, 0), wealth


def _step(
    key: jax.Array, h: jax.Array, wealth: jax.Array, share: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _invest(h, wealth, share, jax.random.bernoulli(key).astype(int))


def _value(start: Float[Array, ""], policy: Policy) -> Float[Array, ""]:
    """Return the policy's mean utility over all sequences of scenarios."""

    def final(scenarios: jax.Array) -> jax.Array:
        wealth = start
        for h, scenario in enumerate(scenarios):
            share = jnp.ravel(jnp.asarray(policy(jnp.int32(h), wealth)))
            utility, wealth = _invest(h, wealth, share, scenario)
        return utility

    return jax.vmap(final)(jnp.array(list(itertools.product((0, 1), repeat=_PERIODS)))).mean()


def _share(
    wealths: Float[Array, " nodes"], shares: Float[Array, " nodes"], h: jax.Array, wealth: jax.Array
) -> Float[Array, "1"]:
    """Return the optimal share at the level's node of the nearest wealth."""
    levels = np.log2(np.arange(len(wealths)) + 1).astype(np.int32)
    return shares[jnp.where(levels == h, jnp.abs(wealths - wealth), jnp.inf).argmin()][None]


def _linear_program() -> tuple[float, Float[np.ndarray, " nodes"], Float[np.ndarray, " nodes"]]:
    """Return the optimal value, and the wealth and the share at each node, in heap order."""
    from scipy.optimize import linprog  # It takes half a second to import.

    # An inner node has what it puts in the stock and the bond. A leaf has its surplus and lack.
    inner, nodes = 2**_PERIODS - 1, 2 ** (_PERIODS + 1) - 1
    balance, gains = np.zeros((nodes, nodes, 2)), np.zeros((nodes, 2))
    for node in range(nodes):
        balance[node, node] = (1, 1) if node < inner else (1, -1)
        if node:
            balance[node, (node - 1) // 2] = -_RETURNS[(node - 1) % 2]
    gains[inner:] = np.array([1, -_SHORTFALL]) / 2**_PERIODS
    funds = np.r_[_WEALTH, np.zeros(inner - 1), np.full(nodes - inner, -_GOAL)]
    found = linprog(-gains.ravel(), A_eq=balance.reshape(nodes, -1), b_eq=funds)
    invested = found.x.reshape(nodes, 2)[:inner]
    return -found.fun, invested.sum(axis=1), invested[:, 0] / invested.sum(axis=1)
