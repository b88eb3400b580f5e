"""A stochastic MDP in which every policy's Q-function is a ReLU network."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.envs.budget import BudgetState
from jaxrl_recover.envs.mixture import (
    POINTS_A_UNIT,
    Mixture,
    checked_sizes,
    draw_point,
    mixture_problem,
    return_over_points,
    units,
)
from jaxrl_recover.envs.problem import StochasticProblem
from jaxrl_recover.inputs import as_dtype, as_key
from jaxrl_recover.numerics.arrays import unit_rows
from jaxrl_recover.tracing import compiled

_WEAK, _SCATTER = 0.2, 0.2


def policy_complete_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: Any = None
) -> StochasticProblem:
    """Features x = (z, a), both in unit balls, so `locate` has radius 1. It needs d >= 2k.

    With y = relu(W x), the reward is theta.y. With probability y_i / C the next state is one
    of unit i's four points, and otherwise the episode is absorbed where x = 0. The last unit
    follows the state and pays well. The others follow the action: alternately they pay a
    little and turn the last one off, or cost a little and turn it on. Algorithm 2 applies.
    """
    return _build(as_key(key), *checked_sizes(dim, width, horizon), as_dtype(dtype))


@compiled("dim", "width", "horizon", "dtype")
def _build(key: jax.Array, dim: int, width: int, horizon: int, dtype: Any) -> StochasticProblem:
    state_key, action_key, point_key = jax.random.split(key, 3)
    basis = jax.random.orthogonal(state_key, width, dtype=dtype, m=dim - dim // 2)
    steering = jax.random.orthogonal(action_key, width, dtype=dtype, m=dim // 2)

    def by_role(tempting: float, costly: float, paying: float) -> jax.Array:
        return jnp.resize(jnp.array([tempting, costly], dtype), (width,)).at[-1].set(paying)

    senses, slopes = by_role(_WEAK, _WEAK, 1), by_role(1, 1, _WEAK)
    centres = jnp.repeat(by_role(-1, 1, 1), POINTS_A_UNIT)[:, None] * basis[-1]
    points = unit_rows(centres + _SCATTER * jax.random.normal(point_key, centres.shape, dtype))
    world = Mixture(
        sensing=senses[:, None] * basis,
        steering=steering,
        slopes=slopes,
        reward=by_role(0.1, -0.05, 1),
        points=BudgetState(points, jnp.ones(len(points), dtype)),
        # The most that sum(y) can be.
        normalizer=jnp.linalg.norm(senses) + jnp.linalg.norm(slopes),
        start=BudgetState(-basis[-1], jnp.ones((), dtype)),
    )
    locate = Partial(_locate, world.start)
    return mixture_problem(
        world, horizon, step=_step, locate=locate, radius=1.0, policy_return=return_over_points
    )


@compiled()
def _step(
    world: Mixture, key: jax.Array, h: Any, state: BudgetState, action: jax.Array
) -> tuple[jax.Array, BudgetState]:
    y = units(world, state, action)
    return world.reward @ y, draw_point(key, world, y / world.normalizer)


def _locate(start: BudgetState, h: Any, x: jax.Array) -> tuple[BudgetState, jax.Array]:
    position, action = jnp.split(x, [len(start.position)])
    return BudgetState(position, start.budget), action
