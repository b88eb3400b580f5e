"""Lost-sales inventory control, with its answer by dynamic programming."""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.exact import check_table
from jaxrl_recover.envs.problem import (
    as_constant,
    chosen_rows,
    poisson_chances,
    poisson_sales,
    start_at,
)
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_dtype
from jaxrl_recover.mdp.evaluate import episode_length
from jaxrl_recover.mdp.simulator import Policy, Simulator, Step, as_policy
from jaxrl_recover.numerics.arrays import group_equal

# A state that is less likely than this is left out of an expectation.
_NEGLIGIBLE = 1e-14


@pytree
class LostSales:
    """An inventory problem. Returns are negative: a return is minus the total cost.

    The state is `lead` integers: the stock on hand, then the orders on their way, the oldest
    first. A period's order is placed, its demand is met from stock or lost, and the oldest order
    arrives. The costs are those of `lost_sales`.
    """

    simulator: Simulator
    start: Int[Array, " lead"]
    demand: Float[Array, ""]
    holding: Float[Array, ""]
    penalty: Float[Array, ""]
    capacity: int | None = static(default=None)

    @functools.cached_property
    def optimal_return(self) -> float:
        """Return the best expected return, found by dynamic programming when it is first read.

        A level's table holds (most stock) x (largest order + 1) ** lead numbers. Past 50
        million, as at lead 6 with the default orders, this raises `ValueError`.
        """
        mean = float(self.demand) * (len(self.start) + 1)
        most = max(int(self.start.sum()), math.ceil(mean + 3 * math.sqrt(mean)))
        while True:
            value, orders = self._optimize(min(most, self.capacity or most))
            # Stock beyond the table was thrown away, which is harmless if it never comes to that.
            if math.isclose(self._expect(orders), value, rel_tol=1e-9, abs_tol=1e-9):
                return value
            most *= 2

    def value(self, policy: Policy) -> float:
        """Return the expected return of `policy(h, state)`, summed over the states it can reach."""
        policy, choices = as_policy(policy), np.arange(self._choices())
        return self._expect(lambda h, states: chosen_rows(policy, h, states, choices))

    def _period(
        self, most: int
    ) -> tuple[Float[np.ndarray, " stock"], Float[np.ndarray, "stock stock"]]:
        """Return the expected reward, and the law of what is left, for each stock up to `most`."""
        _check_table((most + 1) ** 2)
        mean, stock = float(self.demand), np.arange(most + 1)
        left = poisson_sales(mean, most + 1)
        kept = left @ stock
        return -float(self.holding) * kept - float(self.penalty) * (mean - stock + kept), left

    def _optimize(self, most: int) -> tuple[float, Callable[[int, np.ndarray], np.ndarray]]:
        """Return the optimal value and `orders(h, states)`, if stock above `most` is discarded."""
        start, choices = np.asarray(self.start), self._choices()
        sizes = max(choices, start[1:].max(initial=0) + 1)
        shape = (most + 1, *[int(sizes)] * (len(start) - 1))
        _check_table(math.prod(shape) * int(sizes))
        rewards, left = self._period(most)
        arrived = np.minimum(np.arange(most + 1)[:, None] + np.arange(sizes), most)
        values, tables = np.zeros(shape), []
        for _ in range(episode_length(self.simulator)):
            # The axes are the stock, each order on its way, and the new order.
            q = self.simulator.discount * np.tensordot(left, values[arrived], 1)[..., :choices]
            tables.append(q.argmax(axis=-1).astype(np.min_scalar_type(choices)))
            values = q.max(axis=-1) + rewards.reshape(-1, *[1] * (len(start) - 1))

        def orders(h: int, states: np.ndarray) -> np.ndarray:
            return tables[-1 - h][np.minimum(states[:, 0], most), *states[:, 1:].T]

        return float(values[tuple(start)]), orders

    def _expect(self, orders: Callable[[int, np.ndarray], np.ndarray]) -> float:
        """Return the expected return of `orders(h, states)`, from the law of each level's state."""
        states, total = np.asarray(self.start)[None], 0.0
        chances: np.ndarray = np.ones(1)
        for h in range(episode_length(self.simulator)):
            stock = states[:, 0]
            rewards, left = self._period(int(stock.max()))
            total += self.simulator.discount**h * chances @ rewards[stock]
            queues, queue = _distinct(np.column_stack([states[:, 1:], orders(h, states)]))
            _check_table(len(queues) * len(left))
            law = np.zeros((len(queues), len(left)))
            law[queue, stock] = chances
            law = law @ left
            queue, kept = np.nonzero(law > _NEGLIGIBLE)
            following = queues[queue].astype(np.int32)
            following[:, 0] = np.clip(following[:, 0] + kept, 0, self.capacity)
            states, state = _distinct(following)
            chances = np.bincount(state, law[queue, kept])
        return float(total)

    def _choices(self) -> int:
        assert isinstance(self.simulator.actions, Finite)
        return len(self.simulator.actions.array)


def lost_sales(
    lead: int = 2,
    penalty: float = 4.0,
    *,
    demand: float = 5.0,
    holding: float = 1.0,
    horizon: int | None = 40,
    discount: float = 1.0,
    largest_order: int = 13,
    start: Numbers = 5,
    capacity: int | None = None,
    dtype: FloatType = None,
) -> LostSales:
    """Return Zipkin's test bed: one product with Poisson demand, where unmet demand is lost.

    Args:
        lead: An order can be sold from this many periods after it is placed.
        penalty: The cost of each unit of demand that is lost.
        demand: The mean demand of a period.
        holding: The cost of each unit that is left at the end of a period.
        horizon: The number of periods. None, with a discount, is for ever.
        discount: The weight of each period's cost beside the one before it.
        largest_order: The actions are the orders from 0 to this.
        start: The first state: one integer for all of its `lead` entries, or one for each.
        capacity: Stock above this, once an order has arrived, is thrown away. None is no limit.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> bool(shop.value(lambda h, state: 0) < shop.optimal_return)
        True

    References:
        Zipkin, "Old and New Methods for Lost-Sales Inventory Systems" (2008).
    """
    lead, dtype = as_count("lead", lead), as_dtype(dtype)
    first = as_constant("start", start, lead)
    if np.any(first < 0) or np.any(first % 1):
        raise ValueError(f"start must hold whole numbers of at least 0, got {start!r}")
    given = dict(demand=demand, holding=holding, penalty=penalty)
    mean, *costs = (
        jnp.asarray(as_constant(name, value, positive=True).astype(dtype))
        for name, value in given.items()
    )
    # The tail beyond this table is under 1e-11. Nearby means get tables of one length.
    length = 16 * math.ceil((float(mean) + 7 * math.sqrt(float(mean)) + 10) / 16)
    cumulative = jnp.asarray(np.cumsum(poisson_chances(float(mean), length)).astype(dtype))
    state = jnp.asarray(first.astype(np.int32))
    step = Partial(_step, cumulative, *costs)
    if capacity is not None:
        capacity = as_count("capacity", capacity)
        if first[0] > capacity:
            raise ValueError(f"start's stock must be at most the capacity, got {first[0]:.0f}")
        step = Partial(_capped_step, jnp.int32(capacity), step)
    simulator = Simulator(
        horizon=cast(int, horizon),
        discount=discount,
        actions=Finite(jnp.arange(as_count("largest_order", largest_order) + 1, dtype=np.int32)),
        step=step,
        reset=start_at(state),
        stochastic=True,
    )
    return LostSales(simulator, state, mean, costs[0], costs[1], capacity)


def _step(
    cumulative: Float[Array, " demands"],
    holding: Float[Array, ""],
    penalty: Float[Array, ""],
    key: jax.Array,
    h: jax.Array,
    state: Real[Array, " lead"],
    order: jax.Array,
) -> tuple[Float[Array, ""], Real[Array, " lead"]]:
    # Inverting the distribution is much quicker than the loop in `jax.random.poisson`.
    demand = jnp.sum(jax.random.uniform(key, (), cumulative.dtype) > cumulative, dtype=state.dtype)
    kept, lost = jnp.maximum(state[0] - demand, 0), jnp.maximum(demand - state[0], 0)
    queue = jnp.append(state[1:], jnp.asarray(order, state.dtype))
    cost = holding * kept.astype(holding.dtype) + penalty * lost.astype(penalty.dtype)
    return -cost, jnp.where(jnp.arange(len(queue)) == 0, queue + kept, queue)


def _capped_step(
    capacity: jax.Array, step: Step, *arguments: jax.Array
) -> tuple[jax.Array, jax.Array]:
    reward, state = step(*arguments)
    return reward, jnp.append(jnp.minimum(state[0], capacity), state[1:])


def _distinct(
    rows: Int[np.ndarray, "n k"],
) -> tuple[Int[np.ndarray, "distinct k"], Int[np.ndarray, " n"]]:
    """Return what `np.unique(rows, axis=0, return_inverse=True)` does, many times faster."""
    order, firsts = group_equal(list(rows.T))
    inverse = np.empty(len(rows), int)
    inverse[order] = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(rows)))
    return rows[order[firsts]], inverse


def _check_table(size: int) -> None:
    check_table(size, "a shorter lead or smaller orders")
