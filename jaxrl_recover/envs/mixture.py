"""MDPs in which each unit of a ReLU layer leads to a few next states of its own.

The policy-complete and Bellman-complete MDPs share this: a state (z, b), actions in a ball,
features (z, b a), the reward theta.y, and a Q-function c_h.y with c_h = theta + E_mu[V] / C.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Ball
from jaxrl_recover.envs.budget import BudgetState, budget_features
from jaxrl_recover.envs.problem import StochasticProblem, checked_action
from jaxrl_recover.inputs import as_count
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.numerics.arrays import bits, nonzero
from jaxrl_recover.planning.simulator import Locate, Policy, Simulator

# Every on/off pattern of the units is tried.
MAX_WIDTH = 16

POINTS_A_UNIT = 4


def best_in_ball(weights: jax.Array, offsets: jax.Array, slopes: jax.Array) -> jax.Array:
    """The b, of norm at most 1, that maximises sum(weights * relu(offsets + slopes * b)).

    All have shape (k,), and slopes >= 0. Once it is settled which positive units are on, the
    problem is concave. Each |b_i| is then one multiple of its unit's pull, |weight| * slope,
    except that a negative unit is pushed no further than off.
    """
    width = len(weights)
    pulls = jnp.abs(weights) * slopes
    negative = (weights < 0) & (pulls > 0)
    caps = jnp.where(negative, jax.nn.relu(offsets) / nonzero(slopes), 0)
    thresholds = caps / nonzero(pulls)
    # Row j: the negative units that are off once the multiple has reached the jth threshold.
    off = jnp.vstack([thresholds <= thresholds[:, None], jnp.zeros(width, bool)])
    room = 1 - jnp.where(off, caps**2, 0).sum(axis=1)
    pulling = jnp.where(negative & ~off, pulls**2, 0).sum(axis=1)

    def candidate(on: jax.Array) -> jax.Array:
        raised = jnp.where(on & (weights > 0), pulls, 0)
        total = pulling + jnp.sum(raised**2)
        # |b|^2 is the least of these rows' lines in the squared multiple, so it is 1 at the
        # largest of their roots. If no unit is left to pull, the last threshold is enough.
        roots = jnp.where(total > 0, room / nonzero(total), thresholds.max() ** 2 * (room >= 0))
        multiple = jnp.sqrt(roots.max())
        return multiple * raised - jnp.minimum(multiple * pulls, caps)

    candidates = jax.vmap(candidate)(bits(jnp.arange(2**width), width))
    return candidates[jnp.argmax(jax.nn.relu(offsets + slopes * candidates) @ weights)]


class Mixture(NamedTuple):
    """The units are y = relu(sensing z + b * slopes * (steering a))."""

    sensing: jax.Array  # (k, d - m)
    steering: jax.Array  # (k, m), with orthonormal rows
    slopes: jax.Array  # (k,)
    reward: jax.Array  # theta, (k,)
    points: BudgetState  # A stack of 4k. Unit i's mu_i is uniform on the ith four.
    normalizer: jax.Array  # C
    start: BudgetState


def checked_sizes(dim: Any, width: Any, horizon: Any) -> tuple[int, int, int]:
    dim, width = as_count("dim", dim), as_count("width", width)
    if dim < 2 * width:
        raise ValueError(f"dim must be at least 2 * width = {2 * width}, got {dim}")
    if width > MAX_WIDTH:
        raise ValueError(
            f"width must be at most {MAX_WIDTH}, since the answer tries 2^width cases; got {width}"
        )
    return dim, width, as_count("horizon", horizon)


def mixture_problem(
    world: Mixture,
    horizon: int,
    *,
    step: Callable[..., Any],
    locate: Locate,
    radius: float,
    policy_return: Callable[..., jax.Array],
) -> StochasticProblem:
    """`step` takes the world first, and `policy_return` takes (world, levels, policy)."""
    levels = jnp.arange(horizon, dtype=jnp.int32)
    optimal, coefficients = _back_up(world, levels, lambda h, c, state: _greedy(world, c, state))
    myopic = Partial(_act, world, jnp.broadcast_to(world.reward, coefficients.shape))
    simulator = Simulator(
        horizon=horizon,
        dim=world.sensing.shape[1] + world.steering.shape[1],
        actions=Ball(world.steering.shape[1]),
        features=Partial(budget_features),
        step=Partial(step, world),
        reset=Partial(_reset, world.start),
        locate=locate,
        radius=radius,
        affine=True,
        stochastic=True,
    )
    return StochasticProblem(
        simulator,
        TwoLayer(len(world.reward)),
        q=Partial(_q, world, coefficients),
        optimal_policy=Partial(_act, world, coefficients),
        myopic_policy=myopic,
        optimal_return=optimal,
        myopic_return=return_over_points(world, levels, myopic),
        policy_return=Partial(policy_return, world, levels),
    )


@compiled()
def units(world: Mixture, state: BudgetState, action: jax.Array) -> jax.Array:
    steered = state.budget * world.slopes * (world.steering @ action)
    return jax.nn.relu(world.sensing @ state.position + steered)


def draw_point(key: jax.Array, world: Mixture, chances: jax.Array) -> BudgetState:
    """A point of mu_i with probability `chances[i]`, and the zero state with the rest."""
    bounds = jnp.cumsum(jnp.repeat(chances / POINTS_A_UNIT, POINTS_A_UNIT))
    index = jnp.sum(jax.random.uniform(key, (), chances.dtype) >= bounds)
    return jax.tree.map(lambda leaf: leaf.at[index].get(mode="fill", fill_value=0), world.points)


def action_of(world: Mixture, policy: Policy, h: jax.Array, state: BudgetState) -> jax.Array:
    return checked_action(policy, h, state, world.steering[0])


def return_over_points(world: Mixture, levels: jax.Array, policy: Policy) -> jax.Array:
    """The return of a policy that is asked at the start and the 4k points alone."""
    return _back_up(world, levels, lambda h, c, state: action_of(world, policy, h, state))[0]


def _back_up(
    world: Mixture, levels: jax.Array, act: Callable[..., jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The return and the c_h, (H, k), of the policy `act(h, c_h, state)`."""
    states = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), world.start, world.points)

    def back(later: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        c = world.reward + later[1:].reshape(-1, POINTS_A_UNIT).mean(axis=1) / world.normalizer
        return jax.vmap(lambda state: c @ units(world, state, act(h, c, state)))(states), c

    values, coefficients = jax.lax.scan(back, jnp.zeros_like(states.budget), levels, reverse=True)
    return values[0], coefficients


@compiled()
def _greedy(world: Mixture, c: jax.Array, state: BudgetState) -> jax.Array:
    offsets = world.sensing @ state.position
    return best_in_ball(c, offsets, state.budget * world.slopes) @ world.steering


def _reset(start: BudgetState, key: jax.Array) -> BudgetState:
    return start


def _q(
    world: Mixture, coefficients: jax.Array, h: Any, state: BudgetState, action: jax.Array
) -> jax.Array:
    return jnp.sum(coefficients[h] * units(world, state, action))


def _act(world: Mixture, coefficients: jax.Array, h: Any, state: BudgetState) -> jax.Array:
    return _greedy(world, coefficients[h], state)
