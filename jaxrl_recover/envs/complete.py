"""Stochastic MDPs in which every Bellman backup, or every policy's Q, is a ReLU network.

In both, each unit y_i of a ReLU layer leads to a few next states of its own, with the law mu_i.
The reward is theta.y, and so a Q-function is c_h.y, with c_h = theta + E_mu[V] / C.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import PyTree, compiled, pytree, static
from jaxrl_recover.actions import Ball
from jaxrl_recover.envs.budget import BudgetState, as_sizes, budget_features
from jaxrl_recover.envs.problem import StochasticProblem, checked_action, start_at
from jaxrl_recover.inputs import FloatType, as_dtype, as_key
from jaxrl_recover.mdp.simulator import Policy, Simulator
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.numerics.arrays import bits, choose, nonzero, take, unit_rows

_MAX_WIDTH = 16  # Every on/off pattern of the units is tried.
_POINTS_PER_UNIT, _SCATTER = 4, 0.2  # A unit's next states, and their spread.
_REWARD, _BUDGET = (1, -0.1, -0.5), (0.1, 1.5, 0.3)  # Of every three Bellman-complete units.
_WEAK = 0.2  # How far a policy-complete unit follows the input that is not its own.
_MAX_PATHS, _CHUNK = 2**20, 144  # How many paths `value` follows, in all and at a time.
# Powers of two change no digit, so a policy that ignores scale breaks its ties alike at each.
_TEST_SCALES = (1, 2**-10, 2**6)


def bellman_complete_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: FloatType = None
) -> StochasticProblem:
    """Return an MDP in which the Bellman backup of any network is a network.

    It has a state (z, b), actions in the unit ball and features x = (z, b a), and needs d >= 2k.

    With y = relu(W x) and S = sum(y), the reward is theta.y, and with probability y_i / S the
    next state is S times one of unit i's four points. Of every three units, the first pays and
    leaves little budget, and the second costs and leaves much. Algorithm 3 applies.

    `value` follows all (4k)^(H-1) paths. Beyond 2^20 of them, it needs a policy that acts alike
    at all positive multiples of a state, as a greedy one for a network without biases does. It
    tests that at three scales, and is NaN otherwise.

    Examples:
        >>> problem = rr.envs.bellman_complete_mdp(key, dim=6, horizon=3)
        >>> problem.family.width, problem.simulator.dim, problem.optimal_return.shape
        (3, 6, ())

    References:
        Huang et al. (2021), Algorithm 3.
    """
    return _build(as_key(key), _bellman_complete, *_as_sizes(dim, width, horizon), as_dtype(dtype))


def policy_complete_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: FloatType = None
) -> StochasticProblem:
    """Return an MDP in which every policy's Q-function is a network.

    The features are x = (z, a), both in unit balls, so `locate` has radius 1. It needs d >= 2k.

    With y = relu(W x), the reward is theta.y. With probability y_i / C the next state is one
    of unit i's four points, and otherwise the episode is absorbed where x = 0. The last unit
    follows the state and pays well. The others follow the action: alternately they pay a
    little and turn the last one off, or cost a little and turn it on. Algorithm 2 applies.

    Examples:
        >>> problem = rr.envs.policy_complete_mdp(key, dim=6, horizon=3)
        >>> problem.family.width, problem.simulator.dim, problem.optimal_return.shape
        (3, 6, ())

    References:
        Huang et al. (2021), Algorithm 2.
    """
    return _build(as_key(key), _policy_complete, *_as_sizes(dim, width, horizon), as_dtype(dtype))


def _as_sizes(dim: int, width: int, horizon: int) -> tuple[int, int, int]:
    dim, width, horizon = as_sizes(dim, width, horizon)
    if width > _MAX_WIDTH:
        raise ValueError(
            f"width must be at most {_MAX_WIDTH}, since the answer tries 2^width cases; got {width}"
        )
    return dim, width, horizon


@pytree
class _UnitLayer:
    """The units y = relu(sensing z + b * slopes * (steering a)), and where each one leads."""

    sensing: Float[Array, "k d-m"]
    steering: Float[Array, "k m"]  # Its rows are orthonormal.
    slopes: Float[Array, " k"]
    reward: Float[Array, " k"]  # theta
    points: BudgetState  # A stack of 4k. Unit i's mu_i is uniform on the ith four.
    normalizer: Float[Array, ""]  # C
    start: BudgetState
    scaled: bool = static()  # The next state is sum(y) times a point, and is never absorbed.


_Draw = Callable[[jax.Array, jax.Array, jax.Array], _UnitLayer]
"""(key, orthonormal rows for the position, and for the action) -> a random instance"""


def _bellman_complete(
    key: jax.Array, basis: Float[Array, "k size"], steering: Float[Array, "k m"]
) -> _UnitLayer:
    (width, size), dtype = basis.shape, basis.dtype
    budgets = jnp.repeat(jnp.resize(jnp.array(_BUDGET, dtype), (width,)), _POINTS_PER_UNIT)
    directions = unit_rows(jax.random.normal(key, (len(budgets), size), dtype))
    return _UnitLayer(
        sensing=basis,
        steering=steering,
        slopes=jnp.ones(width, dtype),
        reward=jnp.resize(jnp.array(_REWARD, dtype), (width,)),
        points=BudgetState(_SCATTER * budgets[:, None] * directions, budgets),
        normalizer=jnp.ones((), dtype),
        start=BudgetState(jnp.zeros(size, dtype), jnp.ones((), dtype)),
        scaled=True,
    )


def _policy_complete(
    key: jax.Array, basis: Float[Array, "k size"], steering: Float[Array, "k m"]
) -> _UnitLayer:
    width, dtype = len(basis), basis.dtype

    def by_role(tempting: float, costly: float, paying: float) -> jax.Array:
        return jnp.resize(jnp.array([tempting, costly], dtype), (width,)).at[-1].set(paying)

    senses, slopes = by_role(_WEAK, _WEAK, 1), by_role(1, 1, _WEAK)
    centres = jnp.repeat(by_role(-1, 1, 1), _POINTS_PER_UNIT)[:, None] * basis[-1]
    points = unit_rows(centres + _SCATTER * jax.random.normal(key, centres.shape, dtype))
    return _UnitLayer(
        sensing=senses[:, None] * basis,
        steering=steering,
        slopes=slopes,
        reward=by_role(0.1, -0.05, 1),
        points=BudgetState(points, jnp.ones(len(points), dtype)),
        # The most that sum(y) can be.
        normalizer=jnp.linalg.norm(senses) + jnp.linalg.norm(slopes),
        start=BudgetState(-basis[-1], jnp.ones((), dtype)),
        scaled=False,
    )


@compiled("draw", "dim", "width", "horizon", "dtype")
def _build(
    key: jax.Array, draw: _Draw, dim: int, width: int, horizon: int, dtype: DTypeLike
) -> StochasticProblem:
    state_key, action_key, point_key = jax.random.split(key, 3)
    basis = jax.random.orthogonal(state_key, width, dtype=dtype, m=dim - dim // 2)
    steering = jax.random.orthogonal(action_key, width, dtype=dtype, m=dim // 2)
    layer = draw(point_key, basis, steering)
    levels = jnp.arange(horizon, dtype=jnp.int32)
    optimal, coefficients = _back_up(layer, levels, lambda h, c, state: _greedy(layer, c, state))
    myopic = Partial(_act, layer, jnp.broadcast_to(layer.reward, coefficients.shape))
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Ball(dim // 2),
        features=Partial(budget_features),
        step=Partial(_step, layer),
        reset=start_at(layer.start),
        locate=Partial(_locate, layer),
        radius=math.inf if layer.scaled else 1.0,
        affine=True,
        stochastic=True,
    )
    policy_return = _return_over_points
    if layer.scaled:
        few = len(layer.points.budget) ** (horizon - 1) <= _MAX_PATHS
        policy_return = _return_over_paths if few else _return_at_any_scale
    return StochasticProblem(
        simulator,
        TwoLayer(width),
        q=Partial(_q, layer, coefficients),
        optimal_policy=Partial(_act, layer, coefficients),
        myopic_policy=myopic,
        optimal_return=optimal,
        myopic_return=_return_over_points(layer, levels, myopic),
        policy_return=Partial(policy_return, layer, levels),
    )


@compiled()
def _units(layer: _UnitLayer, state: BudgetState, action: Real[Array, " m"]) -> Float[Array, " k"]:
    steered = state.budget * layer.slopes * (layer.steering @ action)
    return jax.nn.relu(layer.sensing @ state.position + steered)


@compiled()
def _step(
    layer: _UnitLayer, key: jax.Array, h: ArrayLike, state: BudgetState, action: Real[Array, " m"]
) -> tuple[Float[Array, ""], BudgetState]:
    y = _units(layer, state, action)
    chances = y / (nonzero(y.sum()) if layer.scaled else layer.normalizer)
    # A point of mu_i with probability `chances[i]`, and the zero state with the rest.
    bounds = jnp.cumsum(jnp.repeat(chances / _POINTS_PER_UNIT, _POINTS_PER_UNIT))
    index = jnp.sum(jax.random.uniform(key, (), chances.dtype) >= bounds)
    point = jax.tree.map(lambda leaf: leaf.at[index].get(mode="fill", fill_value=0), layer.points)
    return layer.reward @ y, _scaled(point, y.sum()) if layer.scaled else point


def _scaled(state: BudgetState, scale: jax.Array) -> BudgetState:
    return BudgetState(scale * state.position, scale * state.budget)


def _locate(layer: _UnitLayer, h: ArrayLike, x: jax.Array) -> tuple[BudgetState, jax.Array]:
    position, spent = jnp.split(x, [len(layer.start.position)])
    if not layer.scaled:
        return BudgetState(position, layer.start.budget), spent
    budget = jnp.linalg.norm(spent)
    return BudgetState(position, budget), spent / nonzero(budget)


def _q(
    layer: _UnitLayer,
    coefficients: Float[Array, "H k"],
    h: ArrayLike,
    state: BudgetState,
    action: Real[Array, " m"],
) -> Float[Array, ""]:
    return jnp.sum(coefficients[h] * _units(layer, state, action))


def _act(
    layer: _UnitLayer, coefficients: Float[Array, "H k"], h: ArrayLike, state: BudgetState
) -> Float[Array, " m"]:
    return _greedy(layer, coefficients[h], state)


@compiled()
def _greedy(layer: _UnitLayer, c: Float[Array, " k"], state: BudgetState) -> Float[Array, " m"]:
    """Return the action that maximises c.y in this state."""
    offsets = layer.sensing @ state.position
    return best_in_ball(c, offsets, state.budget * layer.slopes) @ layer.steering


def best_in_ball(
    weights: Float[Array, " k"], offsets: Float[Array, " k"], slopes: Float[Array, " k"]
) -> Float[Array, " k"]:
    """Return the b, of norm at most 1, that maximises sum(weights * relu(offsets + slopes * b)).

    No slope may be negative. Once it is settled which positive units are on, the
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
    norm_left = 1 - jnp.where(off, caps**2, 0).sum(axis=1)
    pulling = jnp.where(negative & ~off, pulls**2, 0).sum(axis=1)

    def candidate(on: jax.Array) -> jax.Array:
        raised = jnp.where(on & (weights > 0), pulls, 0)
        total = pulling + jnp.sum(raised**2)
        # |b|^2 is the least of these rows' lines in the squared multiple, so it is 1 at the
        # largest of their roots. If no unit is left to pull, the last threshold is enough.
        last = jnp.where(norm_left >= 0, thresholds.max() ** 2, 0)
        roots = jnp.where(total > 0, norm_left / nonzero(total), last)
        multiple = jnp.sqrt(roots.max())
        return multiple * raised - jnp.minimum(multiple * pulls, caps)

    candidates = jax.vmap(candidate)(bits(jnp.arange(2**width), width))
    return candidates[jnp.argmax(jax.nn.relu(offsets + slopes * candidates) @ weights)]


def _action_of(layer: _UnitLayer, policy: Policy, h: jax.Array, state: BudgetState) -> jax.Array:
    return checked_action(policy, h, state, layer.steering[0])


def _return_over_points(
    layer: _UnitLayer, levels: Int[Array, " H"], policy: Policy
) -> Float[Array, ""]:
    """Return the value of a policy that is asked at the start and the 4k points alone."""
    return _back_up(layer, levels, lambda h, c, state: _action_of(layer, policy, h, state))[0]


def _back_up(
    layer: _UnitLayer, levels: Int[Array, " H"], act: Callable[..., jax.Array]
) -> tuple[Float[Array, ""], Float[Array, "H k"]]:
    """Return the value of the policy `act(h, c_h, state)`, and the coefficients c_h of its Q."""
    states = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), layer.start, layer.points)

    def back(later: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        c = layer.reward + later[1:].reshape(-1, _POINTS_PER_UNIT).mean(axis=1) / layer.normalizer
        return jax.vmap(lambda state: c @ _units(layer, state, act(h, c, state)))(states), c

    values, coefficients = jax.lax.scan(back, jnp.zeros_like(states.budget), levels, reverse=True)
    return values[0], coefficients


def _return_over_paths(
    layer: _UnitLayer, levels: Int[Array, " H"], policy: Policy
) -> Float[Array, ""]:
    """Return a policy's value, by following every path.

    Path j of a level ends at a multiple of point j % 4k, and extends path j // 4k.
    """
    branches, dtype = len(layer.points.budget), layer.reward.dtype
    chunk = min(_CHUNK, branches ** (len(levels) - 1))
    size = -(-(branches ** (len(levels) - 1)) // chunk) * chunk
    paths = jnp.arange(size)

    def forward(reached: tuple[jax.Array, jax.Array], h: jax.Array) -> PyTree:
        scales, chances = reached
        # Few paths are possible, so those go first, and the policy is asked about them alone.
        order = jnp.nonzero(chances, size=size, fill_value=size)[0].reshape(-1, chunk)

        def units_at(path: jax.Array) -> jax.Array:
            point = _scaled(take(layer.points, path % branches), scales[path])
            state = choose(h == 0, layer.start, point)
            return _units(layer, state, _action_of(layer, policy, h, state)).astype(dtype)

        def fill(row: jax.Array, y: jax.Array) -> jax.Array:
            return y.at[order[row]].set(jax.vmap(units_at)(order[row]), mode="drop")

        rows = -(-jnp.count_nonzero(chances) // chunk)
        y = jax.lax.fori_loop(0, rows, fill, jnp.zeros((size, len(layer.reward)), dtype))
        parents, totals = paths // branches, y.sum(axis=1)
        shares = y[parents, paths % branches // _POINTS_PER_UNIT] / nonzero(totals[parents])
        following = totals[parents], chances[parents] * shares / _POINTS_PER_UNIT
        return following, chances @ y @ layer.reward

    root = (paths == 0).astype(dtype)
    return jax.lax.scan(forward, (root, root), levels)[1].sum()


def _return_at_any_scale(
    layer: _UnitLayer, levels: Int[Array, " H"], policy: Policy
) -> Float[Array, ""]:
    """Return the value of a policy that ignores the state's scale, and NaN for any other."""

    def at(scale: jax.Array) -> jax.Array:
        return _return_over_points(layer, levels, lambda h, state: policy(h, _scaled(state, scale)))

    returns = jax.vmap(at)(jnp.array(_TEST_SCALES, layer.reward.dtype))
    alike = jnp.ptp(returns) <= jnp.finfo(returns.dtype).eps ** 0.5 * (1 + jnp.abs(returns[0]))
    return jnp.where(alike, returns[0], jnp.nan)
