"""A chain of warehouses that supplies one store, solved by Clark and Scarf's recursion."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover.actions import Box, Integers
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.envs.problem import as_constant, poisson_chances, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, check_choice
from jaxrl_recover.mdp.simulator import Simulator

Pipelines = tuple[jax.Array, ...]

_MEAN, _DEVIATION = 5, 2.0
_LARGEST_SUPPLY, _LARGEST_SHIPMENT = 20, 100
_GRID = 0.01


def serial_chain(
    leads: Sequence[int] = (4, 3, 4, 2),
    *,
    backlog: float = 9.0,
    holding: Sequence[float] = (1.0, 0.5, 0.2, 0.1),
    demand: Literal["normal", "poisson"] = "normal",
    dtype: FloatType = None,
) -> PairedProblem:
    """Return stages in series, from the store upwards. A return is minus the long-run cost.

    The state holds a vector for each stage: its stock, and then what is on its way. Every entry
    starts at 5. Each stage orders up to its supplier's stock, which is its `limits`, and the top
    one up to 20. Shipments and demand leave, what remains is charged, and the pipelines advance.

    Args:
        leads: For each stage, the periods after which an order can be used.
        backlog: The cost of each unit that the store owes.
        holding: For each stage, the cost of a unit in stock. It must fall along the chain.
        demand: "normal" has mean 5 and deviation 2, and is cut at 0. "poisson" has mean 5, and
            makes the actions `Integers`.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.serial_chain().optimal_return, 2)
        -10.73

    References:
        Clark and Scarf, "Optimal Policies for a Multi-Echelon Inventory Problem" (1960).

        Alvo, Russo and Kanoria, "Neural Inventory Control in Networks via Hindsight
        Differentiable Policy Optimization" (2023).
    """
    leads, dtype = [as_count("leads", lead) for lead in leads], as_dtype(dtype)
    penalty = float(as_constant("backlog", backlog, positive=True))
    costs = as_constant("holding", holding, len(leads), positive=True)
    if np.any(np.diff(costs) >= 0):
        raise ValueError(f"holding must fall from the store upwards, got {holding}")
    check_choice("demand", demand, ("normal", "poisson"))
    whole = demand == "poisson"
    kind, high = int if whole else dtype, [_LARGEST_SHIPMENT] * (len(leads) - 1) + [_LARGEST_SUPPLY]
    simulator = Simulator(
        average=True,
        actions=(Integers if whole else Box)(jnp.zeros(1, kind), jnp.array(high, kind)),
        step=Partial(
            _step, Partial(_poisson if whole else _normal), jnp.array([penalty, *costs], dtype)
        ),
        reset=start_at(tuple(jnp.full(lead, _MEAN, kind) for lead in leads)),
        limits=Partial(_limits),
        stochastic=True,
        concave=not whole,
    )
    cost, levels = _clark_scarf(leads, penalty, costs, whole)
    return PairedProblem(simulator, -cost, Partial(_base_stock, jnp.asarray(levels, kind)))


def _normal(key: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.maximum(_MEAN + _DEVIATION * jax.random.normal(key, dtype=dtype), 0)


def _poisson(key: jax.Array, dtype: np.dtype) -> jax.Array:
    cumulative = np.cumsum(poisson_chances(_MEAN, 32)).astype(dtype)
    return jnp.sum(jax.random.uniform(key, dtype=dtype) > cumulative)


def _step(
    draw: Partial,
    costs: Float[Array, " costs"],
    key: jax.Array,
    h: jax.Array,
    state: Pipelines,
    orders: Real[Array, " stages"],
) -> tuple[Float[Array, ""], Pipelines]:
    leaving = jnp.append(draw(key, costs.dtype), orders[:-1])
    left = jnp.stack([pipe[0] for pipe in state]) - leaving
    stocks = left.astype(costs.dtype)
    cost = costs[1:] @ stocks + (costs[0] + costs[1]) * jnp.maximum(-stocks[0], 0)
    queues = (jnp.append(pipe[1:], order) for pipe, order in zip(state, orders, strict=True))
    return -cost, tuple(pipe.at[0].add(rest) for pipe, rest in zip(queues, left, strict=True))


def _limits(h: jax.Array, state: Pipelines) -> tuple[int, jax.Array]:
    return 0, jnp.stack([*(pipe[0] for pipe in state[1:]), _LARGEST_SUPPLY])


def _base_stock(
    levels: Real[Array, " stages"], h: jax.Array, state: Pipelines
) -> Real[Array, " stages"]:
    """Order up to each stage's echelon base-stock level, within the limits."""
    positions = jnp.cumsum(jnp.stack([pipe.sum() for pipe in state]))
    return jnp.clip(levels - positions, *_limits(h, state))


def _clark_scarf(
    leads: Sequence[int], penalty: float, holding: Float[np.ndarray, " stages"], whole: bool
) -> tuple[float, list[float]]:
    """Return the least long-run cost, and each stage's echelon base-stock level."""
    from scipy import signal, special  # They take half a second to import.

    spacing = 1.0 if whole else _GRID
    demands = np.arange(0, 32, spacing)
    below = special.ndtr((demands + spacing / 2 - _MEAN) / _DEVIATION)
    chances = poisson_chances(_MEAN, len(demands)) if whole else np.diff(below, prepend=0)
    reach, mean = round(32 * (sum(leads) + 1) / spacing), demands @ chances
    stock = spacing * np.arange(-reach, reach)

    def after(periods: int, cost: np.ndarray) -> np.ndarray:
        for _ in range(periods):
            padded = np.pad(cost, (len(chances) - 1, 0), "reflect", reflect_type="odd")
            cost = signal.fftconvolve(padded, chances, "valid")
        return cost

    cost, levels = after(1, (penalty + holding[0]) * np.maximum(-stock, 0)), []
    for lead, added in zip(leads, -np.diff(holding, append=0), strict=True):
        cost = added * (stock - (lead + 1) * mean) + after(lead, cost)
        levels.append(stock[best := cost.argmin()])
        cost[best:] = cost[best]
    in_transit = mean * holding[1:] @ leads[:-1]  # Echelon costs charge for it, and it is free.
    return float(cost[-1] - in_transit), levels
