"""Ordering from a slow supplier and a quick one, for the long run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Real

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


def dual_sourcing(
    lead: int = 4,
    *,
    largest_demand: int = 4,
    express_cost: float = 20.0,
    holding: float = 5.0,
    backlog: float = 95.0,
    dtype: FloatType = None,
) -> TableProblem:
    """Return one product with two suppliers. A return is minus the long-run cost a period.

    The state is `lead` integers, from zeros: the stock less the backlog, then the regular orders
    on their way, the oldest first. An action is (regular order, express order). The express order
    arrives at once, demand is met or backlogged, and the oldest regular order arrives. The stock
    is then clipped to between -2 and `lead + 1` times the largest demand, which a good policy
    does not pass at the default costs.

    Args:
        lead: A regular order is free, and can be sold this many periods after it is placed.
        largest_demand: Demand is uniform from 0 to this, which is also the largest order.
        express_cost: The cost of each unit of an express order.
        holding: The cost of each unit that is left at the end of a period.
        backlog: The cost of each unit that is owed then.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.dual_sourcing(lead=2).optimal_return, 3)
        -22.824

    References:
        Böttcher, Asikis and Fragkos, "Control of Dual-Sourcing Inventory Systems Using Recurrent
        Neural Networks" (2023).
    """
    lead, largest = as_count("lead", lead), as_count("largest_demand", largest_demand)
    given = dict(express_cost=express_cost, holding=holding, backlog=backlog)
    costs = np.stack([as_constant(name, cost, positive=True) for name, cost in given.items()])
    limits = -2 * largest, (lead + 1) * largest
    constants = jnp.int32(largest), jnp.array(limits, jnp.int32)
    simulator = Simulator(
        average=True,
        actions=Finite(jnp.asarray(grid(largest + 1, largest + 1))),
        step=Partial(_step, *constants, jnp.asarray(costs, as_dtype(dtype))),
        reset=start_at(jnp.zeros(lead, jnp.int32)),
        stochastic=True,
    )
    return TableProblem(simulator, partial(_tabulate, lead, largest + 1, *limits, costs))


def _step(
    largest: Int[Array, ""],
    limits: Int[Array, "2"],
    costs: Float[Array, "3"],
    key: jax.Array,
    h: jax.Array,
    state: Real[Array, " lead"],
    orders: Real[Array, "2"],
) -> tuple[Float[Array, ""], Real[Array, " lead"]]:
    regular, express = jnp.asarray(orders, state.dtype)
    stock = state[0] + express - jax.random.randint(key, (), 0, largest + 1, state.dtype)
    bought, held, owed = costs * jnp.array([express, stock, -stock], costs.dtype)
    cost = bought + jnp.maximum(held, owed)
    queue = jnp.append(state[1:], regular)
    return -cost, jnp.append(jnp.clip(stock + queue[0], limits[0], limits[1]), queue[1:])


def _tabulate(
    lead: int, choices: int, low: int, high: int, costs: Float[np.ndarray, "3"]
) -> ExactModel:
    check_table((high - low + 1) * choices ** (lead + 2), "a shorter lead or a smaller demand")
    states = grid(high - low + 1, *[choices] * (lead - 1))
    states[:, 0] += low
    (regular, express), queues = grid(choices, choices).T, choices ** (lead - 1)
    stock = (states[:, :1] + express)[..., None] - np.arange(choices)
    cost = costs[0] * express + np.where(stock > 0, costs[1] * stock, -costs[2] * stock).mean(2)
    # The orders on their way are the digits of one number, to which the new order is appended.
    due, later = np.divmod((np.arange(len(states)) % queues)[:, None] * choices + regular, queues)
    following = (np.clip(stock + due[..., None], low, high) - low) * queues + later[..., None]
    law = sparse_law(following, np.full(choices, 1 / choices))
    return ExactModel(states, point_mass_law(-low * queues, len(states)), -cost, law)
