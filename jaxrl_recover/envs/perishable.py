"""Ordering a product that expires."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Real
from scipy import special

from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.exact import (
    ExactModel,
    TableProblem,
    check_table,
    grid,
    point_mass_law,
    sparse_law,
)
from jaxrl_recover.envs.problem import as_constant, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Simulator


def perishable_stock(
    life: int = 3,
    lead: int = 2,
    *,
    demand: float = 4.0,
    variation: float = 0.5,
    largest_order: int = 10,
    order_cost: float = 3.0,
    penalty: float = 5.0,
    waste: float = 7.0,
    holding: float = 1.0,
    discount: float = 0.99,
    dtype: FloatType = None,
) -> TableProblem:
    """Return one perishable product with a rounded Gamma demand. A return is minus the cost.

    The state is `life + lead - 1` integers, from zeros: the stock of each age and then the orders
    on their way, the oldest first. A day's order is placed, demand is met from the oldest stock or
    lost, the oldest class is discarded, and the oldest order arrives.

    Args:
        life: The days on which a unit can be sold.
        lead: An order can be sold from this many days after it is placed.
        demand: The mean demand of a day, before rounding.
        variation: Its standard deviation over its mean.
        largest_order: The actions are the orders from 0 to this.
        order_cost: The cost of each unit that is ordered.
        penalty: The cost of each unit of demand that is lost.
        waste: The cost of each unit that expires.
        holding: The cost of each unit that is kept overnight.
        discount: The weight of each day's cost beside the one before it.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> shelf = rr.envs.perishable_stock(life=2, lead=1)
        >>> shelf.value(lambda h, state: 4) < shelf.optimal_return
        True

    References:
        De Moor, Gijsbrechts and Boute, "Reward Shaping to Improve the Performance of Deep
        Reinforcement Learning in Perishable Inventory Management" (2022).
    """
    life, lead, dtype = as_count("life", life), as_count("lead", lead), as_dtype(dtype)
    choices = as_count("largest_order", largest_order) + 1
    shape = as_constant("variation", variation, positive=True) ** -2
    gamma = np.stack([shape, as_constant("demand", demand, positive=True) / shape])
    given = dict(order_cost=order_cost, penalty=penalty, waste=waste, holding=holding)
    costs = np.stack([as_constant(name, value) for name, value in given.items()])
    on_shelf = jnp.arange(life + lead - 1) < life
    simulator = Simulator(
        discount=discount,
        actions=Finite(jnp.arange(choices, dtype=np.int32)),
        step=Partial(_step, on_shelf, jnp.asarray(gamma, dtype), jnp.asarray(costs, dtype)),
        reset=start_at(jnp.zeros(len(on_shelf), jnp.int32)),
        stochastic=True,
    )
    return TableProblem(simulator, partial(_tabulate, life, lead, choices, gamma, costs))


def _step(
    on_shelf: Bool[Array, " size"],
    gamma: Float[Array, "2"],
    costs: Float[Array, "4"],
    key: jax.Array,
    h: jax.Array,
    state: Real[Array, " size"],
    order: jax.Array,
) -> tuple[Float[Array, ""], Real[Array, " size"]]:
    demand = jnp.round(gamma[1] * jax.random.gamma(key, gamma[0], dtype=gamma.dtype))
    unmet, left = demand.astype(state.dtype), []
    for stock in jnp.where(on_shelf, state, 0):
        left.append(jnp.maximum(stock - unmet, 0))
        unmet = jnp.maximum(unmet - stock, 0)
    order = jnp.asarray(order, state.dtype)
    cost = jnp.sum(costs * jnp.array([order, unmet, left[0], sum(left[1:])], costs.dtype))
    kept = jnp.where(on_shelf, jnp.stack(left), state)
    return -cost, jnp.append(kept[1:], order)


def _tabulate(
    life: int, lead: int, choices: int, gamma: Float[np.ndarray, "2"], costs: Float[np.ndarray, "4"]
) -> ExactModel:
    (shape, scale), size, most = gamma, life + lead - 1, life * (choices - 1)
    check_table(choices ** (size + 1) * (most + 1), "a shorter life or lead, or smaller orders")
    # The chance that demand exceeds 0, 1, 2 and so on, until that is negligible.
    length = most + math.ceil(scale * special.gammainccinv(shape, 1e-17)) + 1
    exceeds = special.gammaincc(shape, (np.arange(length) + 0.5) / scale)
    chances = -np.diff(exceeds[:most], prepend=1, append=0)  # The last empties every shelf.
    states = grid(*[choices] * size)
    totals = np.cumsum(states[:, :life], axis=1)
    left = np.clip(totals[:, None] - np.arange(most + 1)[:, None], 0, states[:, None, :life])
    unmet = np.cumsum(exceeds[::-1])[::-1][totals[:, -1]]
    expired, held = left[..., 0] @ chances, left[..., 1:].sum(axis=2) @ chances
    cost = costs[1] * unmet + costs[2] * expired + costs[3] * held
    places = choices ** np.arange(size - 1, 0, -1)
    shifted = left[..., 1:] @ places[: life - 1] + (states[:, life:] @ places[life - 1 :])[:, None]
    orders = np.arange(choices)
    law = sparse_law(shifted[:, None] + orders[:, None], chances)
    return ExactModel(
        states, point_mass_law(0, len(states)), -cost[:, None] - costs[0] * orders, law
    )
