"""Stochastic MDPs in which every Bellman backup, or every policy's Q, is a ReLU network."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled
from jaxrl_recover.envs.budget import BudgetState
from jaxrl_recover.envs.mixture import (
    POINTS_A_UNIT,
    Mixture,
    action_of,
    checked_sizes,
    draw_point,
    mixture_problem,
    return_over_points,
    units,
)
from jaxrl_recover.envs.problem import StochasticProblem
from jaxrl_recover.inputs import as_dtype, as_key
from jaxrl_recover.numerics.arrays import nonzero, take, unit_rows
from jaxrl_recover.planning.simulator import Policy

_REWARD, _BUDGET, _SCATTER = (1, -0.1, -0.5), (0.1, 1.5, 0.3), 0.2
_MAX_PATHS, _CHUNK = 2**20, 144
# Powers of two change no digit, so a policy that ignores scale breaks its ties alike at each.
_TEST_SCALES = (1, 2**-10, 2**6)

_WEAK, _POLICY_SCATTER = 0.2, 0.2


def bellman_complete_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: Any = None
) -> StochasticProblem:
    """A state (z, b), actions in the unit ball, and features x = (z, b a). It needs d >= 2k.

    With y = relu(W x) and S = sum(y), the reward is theta.y, and with probability y_i / S the
    next state is S times one of unit i's four points. Of every three units, the first pays and
    leaves little budget, and the second costs and leaves much. Algorithm 3 applies.

    `value` follows all (4k)^(H-1) paths. Beyond 2^20 of them, it needs a policy that acts alike
    at all positive multiples of a state, as a greedy one for a network without biases does. It
    tests that at three scales, and is NaN otherwise.
    """
    return _build_bellman_complete(
        as_key(key), *checked_sizes(dim, width, horizon), as_dtype(dtype)
    )


@compiled("dim", "width", "horizon", "dtype")
def _build_bellman_complete(
    key: jax.Array, dim: int, width: int, horizon: int, dtype: Any
) -> StochasticProblem:
    state_key, action_key, point_key = jax.random.split(key, 3)
    size = dim - dim // 2
    budgets = jnp.repeat(jnp.resize(jnp.array(_BUDGET, dtype), (width,)), POINTS_A_UNIT)
    directions = unit_rows(jax.random.normal(point_key, (len(budgets), size), dtype))
    one = jnp.ones((), dtype)
    world = Mixture(
        sensing=jax.random.orthogonal(state_key, width, dtype=dtype, m=size),
        steering=jax.random.orthogonal(action_key, width, dtype=dtype, m=dim // 2),
        slopes=jnp.ones(width, dtype),
        reward=jnp.resize(jnp.array(_REWARD, dtype), (width,)),
        points=BudgetState(_SCATTER * budgets[:, None] * directions, budgets),
        normalizer=one,
        start=BudgetState(jnp.zeros(size, dtype), one),
    )
    few = len(budgets) ** (horizon - 1) <= _MAX_PATHS
    return mixture_problem(
        world,
        horizon,
        step=_step,
        locate=Partial(_locate, world.start),
        radius=math.inf,
        policy_return=_return_over_paths if few else _return_at_any_scale,
    )


def _scaled(state: BudgetState, scale: jax.Array) -> BudgetState:
    return BudgetState(scale * state.position, scale * state.budget)


@compiled()
def _step(
    world: Mixture, key: jax.Array, h: Any, state: BudgetState, action: jax.Array
) -> tuple[jax.Array, BudgetState]:
    y = units(world, state, action)
    return world.reward @ y, _scaled(draw_point(key, world, y / nonzero(y.sum())), y.sum())


def _locate(start: BudgetState, h: Any, x: jax.Array) -> tuple[BudgetState, jax.Array]:
    position, spent = jnp.split(x, [len(start.position)])
    budget = jnp.linalg.norm(spent)
    return BudgetState(position, budget), spent / nonzero(budget)


def _return_over_paths(world: Mixture, levels: jax.Array, policy: Policy) -> jax.Array:
    """Path j of a level ends at a multiple of point j % 4k, and extends path j // 4k."""
    branches, dtype = len(world.points.budget), world.reward.dtype
    chunk = min(_CHUNK, branches ** (len(levels) - 1))
    size = -(-(branches ** (len(levels) - 1)) // chunk) * chunk
    paths = jnp.arange(size)

    def forward(reached: tuple[jax.Array, jax.Array], h: jax.Array) -> Any:
        scales, chances = reached
        # Few paths are possible, so those go first, and the policy is asked about them alone.
        order = jnp.nonzero(chances, size=size, fill_value=size)[0].reshape(-1, chunk)

        def units_at(path: jax.Array) -> jax.Array:
            point = _scaled(take(world.points, path % branches), scales[path])
            state = jax.tree.map(lambda a, b: jnp.where(h == 0, a, b), world.start, point)
            return units(world, state, action_of(world, policy, h, state)).astype(dtype)

        def fill(row: jax.Array, y: jax.Array) -> jax.Array:
            return y.at[order[row]].set(jax.vmap(units_at)(order[row]), mode="drop")

        rows = -(-jnp.count_nonzero(chances) // chunk)
        y = jax.lax.fori_loop(0, rows, fill, jnp.zeros((size, len(world.reward)), dtype))
        parents, totals = paths // branches, y.sum(axis=1)
        shares = y[parents, paths % branches // POINTS_A_UNIT] / nonzero(totals[parents])
        following = totals[parents], chances[parents] * shares / POINTS_A_UNIT
        return following, chances @ y @ world.reward

    root = (paths == 0).astype(dtype)
    return jax.lax.scan(forward, (root, root), levels)[1].sum()


def _return_at_any_scale(world: Mixture, levels: jax.Array, policy: Policy) -> jax.Array:
    def at(scale: jax.Array) -> jax.Array:
        return return_over_points(world, levels, lambda h, state: policy(h, _scaled(state, scale)))

    returns = jax.vmap(at)(jnp.array(_TEST_SCALES, world.reward.dtype))
    alike = jnp.ptp(returns) <= jnp.finfo(returns.dtype).eps ** 0.5 * (1 + jnp.abs(returns[0]))
    return jnp.where(alike, returns[0], jnp.nan)


def policy_complete_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: Any = None
) -> StochasticProblem:
    """Features x = (z, a), both in unit balls, so `locate` has radius 1. It needs d >= 2k.

    With y = relu(W x), the reward is theta.y. With probability y_i / C the next state is one
    of unit i's four points, and otherwise the episode is absorbed where x = 0. The last unit
    follows the state and pays well. The others follow the action: alternately they pay a
    little and turn the last one off, or cost a little and turn it on. Algorithm 2 applies.
    """
    return _build_policy_complete(as_key(key), *checked_sizes(dim, width, horizon), as_dtype(dtype))


@compiled("dim", "width", "horizon", "dtype")
def _build_policy_complete(
    key: jax.Array, dim: int, width: int, horizon: int, dtype: Any
) -> StochasticProblem:
    state_key, action_key, point_key = jax.random.split(key, 3)
    basis = jax.random.orthogonal(state_key, width, dtype=dtype, m=dim - dim // 2)
    steering = jax.random.orthogonal(action_key, width, dtype=dtype, m=dim // 2)

    def by_role(tempting: float, costly: float, paying: float) -> jax.Array:
        return jnp.resize(jnp.array([tempting, costly], dtype), (width,)).at[-1].set(paying)

    senses, slopes = by_role(_WEAK, _WEAK, 1), by_role(1, 1, _WEAK)
    centres = jnp.repeat(by_role(-1, 1, 1), POINTS_A_UNIT)[:, None] * basis[-1]
    points = unit_rows(
        centres + _POLICY_SCATTER * jax.random.normal(point_key, centres.shape, dtype)
    )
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
    locate = Partial(_locate_unscaled, world.start)
    return mixture_problem(
        world,
        horizon,
        step=_step_unscaled,
        locate=locate,
        radius=1.0,
        policy_return=return_over_points,
    )


@compiled()
def _step_unscaled(
    world: Mixture, key: jax.Array, h: Any, state: BudgetState, action: jax.Array
) -> tuple[jax.Array, BudgetState]:
    y = units(world, state, action)
    return world.reward @ y, draw_point(key, world, y / world.normalizer)


def _locate_unscaled(start: BudgetState, h: Any, x: jax.Array) -> tuple[BudgetState, jax.Array]:
    position, action = jnp.split(x, [len(start.position)])
    return BudgetState(position, start.budget), action
