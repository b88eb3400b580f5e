"""Concave problems for the bound by gradient penalties: a few by name, and scenario trees."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import optimize, sparse

import jaxrl_recover as rr

_CAPACITY, _LARGEST_ORDER = 5.0, 4.0


def box_lqr(horizon: int = 30) -> rr.Simulator:
    """Agrawal, Barratt, Boyd and Stellato's regulator: 8 states, and 2 inputs within 0.1 of 0."""
    rng = np.random.RandomState(1)
    A, B = rng.randn(8, 8), rng.randn(8, 2)
    A /= np.abs(np.linalg.eigvals(A)).max()

    def noise(key: jax.Array) -> jax.Array:
        return 0.5 * jax.random.normal(key, (8,))

    def step(key: jax.Array, h: jax.Array, x: jax.Array, u: jax.Array) -> tuple:
        return -jnp.sum(x**2) - jnp.sum(u**2), x @ A.T + u @ B.T + noise(key)

    actions = rr.Box([-0.1, -0.1], 0.1)
    return rr.Simulator(horizon=horizon, actions=actions, step=step, reset=noise, concave=True)


def reservoirs() -> rr.Simulator:
    """Two dams on one river sell power for 12 months, and pay for water above their capacity of 10.

    Rain is seasonal and skewed, and the price falls with what is sold.
    """

    def step(key: jax.Array, h: jax.Array, water: jax.Array, release: jax.Array) -> tuple:
        season = jnp.cos(2 * jnp.pi * h.astype(water.dtype) / 12)
        rain = (1.5 + season) * jnp.array([1, 0.4]) * jax.random.exponential(key, (2,))
        water += rain - release + jnp.array([0, 1]) * release[0]
        power = release @ jnp.array([1, 0.6])
        return (5 - season - 0.3 * power) * power - 4 * jnp.maximum(water - 10, 0).sum(), water

    return rr.Simulator(
        horizon=12,
        actions=rr.Box([0, 0], [4, 5]),
        step=step,
        reset=lambda key: jnp.array([5.0, 5.0]),
        limits=lambda h, water: (0, water),
        concave=True,
    )


def liquidation() -> rr.Simulator:
    """Sell 10 lots in 15 periods, with a price impact, a spread and a signal that reverts to 0."""

    def step(key: jax.Array, h: jax.Array, state: dict, trade: jax.Array) -> tuple:
        sold, signal = trade[0], state["signal"]
        held = state["held"] - sold
        cost = 0.5 * sold**2 + 0.1 * jnp.abs(sold) + jnp.where(h == 14, 2, 0.02) * held**2
        later = 0.7 * signal + 0.1 * jax.random.normal(key)
        return held * signal - cost, {"held": held, "signal": later}

    def reset(key: jax.Array) -> dict:
        return {"held": 10.0, "signal": 0.0}

    return rr.Simulator(horizon=15, actions=rr.Box(-3, 3), step=step, reset=reset, concave=True)


class Stocks(NamedTuple):
    """Two stocks that spoil and mix, with a few outcomes of demand on each level.

    Orders are limited by the room that is left, and holding and backlog costs meet in a kink. So
    the whole scenario tree is one linear program. Problems of one size share their programs.
    """

    mixing: np.ndarray  # (2, 2). Each row adds up to less than 1.
    demands: np.ndarray  # (H, outcomes, 2)
    chances: np.ndarray  # (outcomes,)
    prices: np.ndarray  # (H, 2)
    holding: np.ndarray  # (2,)
    backlog: np.ndarray  # (2,)
    start: np.ndarray  # (2,)

    @classmethod
    def random(cls, seed: int, horizon: int = 3, outcomes: int = 8) -> "Stocks":
        rng = np.random.default_rng(seed)
        return cls(
            np.where(np.eye(2), rng.uniform(0.6, 0.85, (2, 2)), rng.uniform(0, 0.15, (2, 2))),
            rng.uniform(0, 3, (horizon, outcomes, 2)),
            rng.dirichlet(np.full(outcomes, 2.0)),
            rng.uniform(0.2, 1.5, (horizon, 2)),
            *(rng.uniform(*it, 2) for it in ((0.1, 1), (2, 6), (0, 3))),
        )

    @property
    def simulator(self) -> rr.Simulator:
        arrays = jax.tree.map(jnp.asarray, self)
        return rr.Simulator(
            horizon=len(self.demands),
            actions=rr.Box([0, 0], _LARGEST_ORDER),
            step=Partial(_step, arrays),
            reset=Partial(_reset, arrays.start),
            limits=Partial(_limits),
            concave=True,
        )

    def optimum(self) -> float:
        """Return the best expected return, from SciPy's LP on the scenario tree."""
        horizon, outcomes, _ = self.demands.shape
        nodes = [
            it for h in range(horizon + 1) for it in itertools.product(range(outcomes), repeat=h)
        ]
        # Each node has its order, and what is in stock and owed when it is reached.
        columns = dict(zip(nodes, np.arange(6 * len(nodes)).reshape(-1, 3, 2), strict=True))
        costs, highest = np.zeros(6 * len(nodes)), np.full(6 * len(nodes), np.inf)
        flow, room = (sparse.lil_array((2 * len(nodes), len(costs))) for _ in range(2))
        arrivals = np.zeros((len(nodes), 2))
        for number, node in enumerate(nodes):
            (order, held, owed), h, rows = columns[node], len(node), [2 * number, 2 * number + 1]
            chance = self.chances[list(node)].prod()
            flow[rows, held], flow[rows, owed], highest[order] = (
                1,
                -1,
                _LARGEST_ORDER * (h < horizon),
            )
            if h < horizon:
                costs[order] = chance * self.prices[h]
                room[rows, order], room[rows, held], room[rows, owed] = 1, 1, -1
            arrivals[number] = -self.demands[h - 1, node[-1]] if node else self.start
            if node:
                costs[held], costs[owed] = chance * self.holding, chance * self.backlog
                flow[np.ix_(rows, columns[node[:-1]].ravel())] = np.kron([-1, -1, 1], self.mixing)
        capacities, bounds = np.full(2 * len(nodes), _CAPACITY), np.c_[0 * costs, highest]
        return -optimize.linprog(costs, room, capacities, flow, arrivals.ravel(), bounds).fun

    def value(self, policy: Callable[[jax.Array, jax.Array], jax.Array]) -> float:
        """Return a policy's exact expected return, by playing the whole tree."""
        stocks, chances, cost = self.start[None], np.ones(1), 0.0
        for h, demands in enumerate(self.demands):
            orders = np.asarray(jax.vmap(policy, (None, 0))(jnp.int32(h), jnp.asarray(stocks)))
            orders = np.clip(orders, 0, np.minimum(_CAPACITY - stocks, _LARGEST_ORDER))
            cost += chances @ orders @ self.prices[h]
            stocks = (((stocks + orders) @ self.mixing.T)[:, None] - demands).reshape(-1, 2)
            chances = np.outer(chances, self.chances).ravel()
            cost += chances @ np.maximum(self.holding * stocks, -self.backlog * stocks).sum(axis=1)
        return -cost


def _step(
    problem: Stocks, key: jax.Array, h: jax.Array, stock: jax.Array, order: jax.Array
) -> tuple:
    outcome = jnp.sum(jax.random.uniform(key) > jnp.cumsum(problem.chances)[:-1])
    left = problem.mixing @ (stock + order) - problem.demands[h][outcome]
    kept = jnp.maximum(problem.holding * left, -problem.backlog * left)
    return -problem.prices[h] @ order - kept.sum(), left


def _reset(start: jax.Array, key: jax.Array) -> jax.Array:
    return start


def _limits(h: jax.Array, stock: jax.Array) -> tuple[float, jax.Array]:
    return 0.0, _CAPACITY - stock
