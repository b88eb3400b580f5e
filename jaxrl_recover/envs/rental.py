"""Jack's car rental."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, Real
from scipy import sparse

from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.exact import ExactModel, TableProblem, check_table, grid
from jaxrl_recover.envs.problem import as_constant, poisson_sales
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Simulator


def car_rental(
    *,
    capacity: int = 20,
    largest_move: int = 5,
    requests: Numbers = (3, 4),
    returns: Numbers = (3, 2),
    price: float = 10.0,
    move_cost: float = 2.0,
    discount: float = 0.9,
    dtype: FloatType = None,
) -> TableProblem:
    """Return two lots that rent out cars, some of which may be moved between them overnight.

    The state is the cars in each lot, and starts uniform. The action is the number moved from the
    first lot to the second, which is not allowed if the giving lot has too few. Requests are then
    served, and returns arrive.

    Args:
        capacity: Cars beyond this many in a lot are lost.
        largest_move: The actions run from minus this to this.
        requests: The Poisson mean of a day's requests at each lot.
        returns: Likewise for returns.
        price: What each rental earns.
        move_cost: The cost of moving a car.
        discount: The weight of each day's reward beside the one before it.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.car_rental().optimal_return, 2)
        563.69

    References:
        Sutton and Barto, "Reinforcement Learning: An Introduction", Example 4.2.
    """
    capacity, largest = as_count("capacity", capacity), as_count("largest_move", largest_move)
    given = dict(requests=requests, returns=returns)
    means = np.stack([as_constant(name, mean, 2, positive=True) for name, mean in given.items()])
    prices = np.stack([as_constant("price", price), as_constant("move_cost", move_cost)])
    moves, dtype = np.arange(-largest, largest + 1, dtype=np.int32), as_dtype(dtype)
    most = jnp.int32(capacity)
    simulator = Simulator(
        discount=discount,
        actions=Finite(jnp.asarray(moves)),
        step=Partial(_step, most, jnp.asarray(means, dtype), jnp.asarray(prices, dtype)),
        reset=Partial(_reset, most),
        allowed=Partial(_allowed, jnp.asarray(moves)),
        stochastic=True,
    )
    return TableProblem(simulator, partial(_tabulate, capacity, moves, means, *prices))


def _reset(capacity: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.randint(key, (2,), 0, capacity + 1, jnp.int32)


def _allowed(moves: Int[Array, " A"], h: jax.Array, cars: Real[Array, "2"]) -> Bool[Array, " A"]:
    return (moves <= cars[0]) & (-moves <= cars[1])


def _step(
    capacity: Int[Array, ""],
    means: Float[Array, "2 2"],
    prices: Float[Array, "2"],
    key: jax.Array,
    h: jax.Array,
    cars: Real[Array, "2"],
    move: jax.Array,
) -> tuple[Float[Array, ""], Real[Array, "2"]]:
    requested, returned = jax.random.poisson(key, means, dtype=jnp.int32)
    cars = jnp.minimum(cars + jnp.array([-move, move], jnp.int32), capacity)
    rented = jnp.minimum(cars, requested)
    reward = jnp.sum(prices * jnp.array([rented.sum(), -jnp.abs(move)], prices.dtype))
    return reward, jnp.minimum(cars - rented + returned, capacity)


def _tabulate(
    capacity: int,
    moves: Int[np.ndarray, " A"],
    means: Float[np.ndarray, "2 2"],
    price: float,
    move_cost: float,
) -> ExactModel:
    size = capacity + 1
    check_table(size**4 * len(moves), "a smaller capacity")
    states = grid(size, size)
    moved = states[:, None] + np.stack([-moves, moves], axis=1)
    first, second = np.clip(moved, 0, capacity).transpose(2, 0, 1)
    (rented_1, law_1), (rented_2, law_2) = (_day(size, *lot) for lot in means.T)
    rewards = price * (rented_1[first] + rented_2[second]) - move_cost * np.abs(moves)
    rewards[(moved < 0).any(axis=2)] = -np.inf
    law = sparse.csr_array(np.kron(law_1, law_2))[(first * size + second).ravel()]
    return ExactModel(states, np.full(len(states), 1 / len(states)), rewards, law)


def _day(
    size: int, requests: float, returns: float
) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, "size size"]]:
    """Return the expected rentals and the evening's law, for each morning's count at one lot."""
    cars, left = np.arange(size), poisson_sales(requests, size)
    # Returns use up the free spaces just as requests use up the cars.
    return cars - left @ cars, left @ poisson_sales(returns, size)[::-1, ::-1]
