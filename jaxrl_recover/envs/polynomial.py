"""Deterministic MDPs whose Q-function is a polynomial: one is easy online, and one is hard."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Real

from jaxrl_recover._jax import compiled, pytree, static
from jaxrl_recover.actions import Ball, Finite
from jaxrl_recover.envs.problem import Problem, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_key
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.polynomials.low_rank import LowRank
from jaxrl_recover.polynomials.ridge import Ridge
from jaxrl_recover.viol.policy import row_of_level

# Of `online_mdp`: the first direction pays most now, and the second leaves most for later.
_REWARD, _GROWTH = (1.0, 0.2, 0.5), (0.2, 1.5, 0.6)
_MAX_ENTRIES = 2**25  # In `hard_mdp`'s table of actions.


@pytree
class _OnlineModel:
    directions: Float[Array, "k d"]  # The u_i
    reward: Float[Array, " k"]  # theta
    growth: Float[Array, " k"]  # beta
    degree: int = static()

    def powers(self, x: Real[Array, " d"]) -> Float[Array, " k"]:
        return (self.directions @ x) ** self.degree


def online_mdp(
    key: jax.Array, dim: int = 5, *, degree: int = 2, horizon: int = 6, dtype: FloatType = None
) -> Problem:
    """Return an MDP for Algorithm 5, with a state s > 0, actions in a ball and features s a.

    With y_i = <u_i, x>^p for orthonormal u_i and an even degree p, the reward is theta.y and
    the next state is (beta.y)^(1/p). Then Q*_h = c_h.y, and the best action is the u_i of the
    largest c_hi. There are two directions at degree 2, and three at higher degrees.

    Examples:
        >>> rr.envs.online_mdp(key, dim=3, horizon=2).simulator.actions.dim
        3

    References:
        Huang et al. (2021), Algorithm 5.
    """
    dim, degree = as_count("dim", dim), as_count("degree", degree, 2)
    if degree % 2:
        raise ValueError(f"degree must be even, got {degree}")
    rank = 2 if degree == 2 else 3
    if dim < rank:
        raise ValueError(f"dim must be at least {rank} at degree {degree}, got {dim}")
    return _build_online(
        as_key(key), dim, rank, degree, as_count("horizon", horizon), as_dtype(dtype)
    )


@compiled("dim", "rank", "degree", "horizon", "dtype")
def _build_online(
    key: jax.Array, dim: int, rank: int, degree: int, horizon: int, dtype: DTypeLike
) -> Problem:
    rates = jnp.array(_REWARD[:rank], dtype), jnp.array(_GROWTH[:rank], dtype)
    model = _OnlineModel(jax.random.orthogonal(key, rank, dtype=dtype, m=dim), *rates, degree)

    def back(value: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        c = model.reward + value * model.growth
        return c.max(), c

    optimal, coefficients = jax.lax.scan(back, jnp.zeros((), dtype), length=horizon, reverse=True)
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Ball(dim, jnp.ones((), dtype)),
        features=Partial(_online_features),
        step=Partial(_online_step, model),
        reset=start_at(jnp.ones((), dtype)),
        locate=Partial(_online_locate),
        affine=True,
    )
    return Problem(
        simulator,
        LowRank((degree,) * rank),
        q=Partial(_online_q, model, coefficients),
        optimal_policy=Partial(_online_act, model, coefficients),
        myopic_policy=Partial(
            _online_act, model, jnp.broadcast_to(model.reward, coefficients.shape)
        ),
        optimal_return=optimal,
        myopic_return=jnp.sum(
            model.reward[0] * model.growth[0] ** jnp.arange(horizon, dtype=dtype)
        ),
    )


def _online_features(h: ArrayLike, state: jax.Array, action: jax.Array) -> jax.Array:
    return state * action


@compiled()
def _online_step(
    model: _OnlineModel,
    key: jax.Array,
    h: ArrayLike,
    state: Real[Array, ""],
    action: Real[Array, " d"],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    y = model.powers(state * action)
    return model.reward @ y, (model.growth @ y) ** (1 / model.degree)


def _online_locate(h: ArrayLike, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = jnp.linalg.norm(x)
    return state, x / nonzero(state)


@compiled()
def _online_q(
    model: _OnlineModel,
    coefficients: Float[Array, "H k"],
    h: ArrayLike,
    state: Real[Array, ""],
    action: Real[Array, " d"],
) -> Float[Array, ""]:
    return coefficients[h] @ model.powers(state * action)


def _online_act(
    model: _OnlineModel, coefficients: Float[Array, "H k"], h: ArrayLike, state: jax.Array
) -> Float[Array, " d"]:
    return model.directions[jnp.argmax(coefficients[h])]


class HardState(NamedTuple):
    good: Bool[Array, ""]  # Only `probe` gives a good state.
    point: Float[Array, " d"]  # A good state's features.


def hard_mdp(
    key: jax.Array, dim: int, degree: int, horizon: int = 3, *, dtype: FloatType = None
) -> Problem:
    """Return an MDP of Theorem 4.9, which is easy with a generative model and hard online.

    The actions are the C(d, p) vectors of p ones and d - p zeros. One a level earns 1.
    Each level hides p indices, and its reward is the product of those features. So Q*_h is
    that product plus the number of later levels, which lies in `Ridge(p, p)`. Episodes start
    and stay in the bad state, where the features are the action, and all but one earn 0. A
    good state's features are a point in the convex hull of the actions and 0.

    Examples:
        >>> rr.envs.hard_mdp(key, dim=4, degree=2).simulator.actions.array.shape
        (6, 4)

    References:
        Huang et al. (2021), Theorem 4.9.
    """
    dim, degree = as_count("dim", dim), as_count("degree", degree)
    key, horizon, dtype = as_key(key), as_count("horizon", horizon), as_dtype(dtype)
    if dim <= degree:
        raise ValueError(f"dim must exceed degree = {degree}, got {dim}")
    return _build_hard(key, jnp.asarray(_vertices(dim, degree, dtype)), degree, horizon)


def _vertices(dim: int, degree: int, dtype: DTypeLike) -> Float[np.ndarray, "actions dim"]:
    """Return every vector of `degree` ones and otherwise zeros."""
    # C(d, p) >= d, and testing that first spares computing a binomial of millions of digits.
    if dim**2 > _MAX_ENTRIES or math.comb(dim, degree) * dim > _MAX_ENTRIES:
        digits = math.lgamma(dim + 1) - math.lgamma(degree + 1) - math.lgamma(dim - degree + 1)
        raise ValueError(
            f"C({dim}, {degree}), about 10^{digits / math.log(10):.1f}, actions of length {dim} "
            f"are too many to hold: the limit is {_MAX_ENTRIES:,} numbers. Lower dim or degree."
        )
    subsets = np.array(list(itertools.combinations(range(dim), degree)))
    vertices = np.zeros((len(subsets), dim), dtype)
    np.put_along_axis(vertices, subsets, 1, axis=1)
    return vertices


@compiled("degree", "horizon")
def _build_hard(
    key: jax.Array, vertices: Float[Array, "actions d"], degree: int, horizon: int
) -> Problem:
    best = jax.random.choice(key, vertices, (horizon,))
    hidden = jax.lax.top_k(best, degree)[1]
    simulator = Simulator(
        horizon=horizon,
        dim=vertices.shape[1],
        actions=Finite(vertices),
        features=Partial(_hard_features),
        step=Partial(_hard_step, hidden),
        reset=start_at(_bad_state(vertices[0])),
        probe=Partial(_hard_probe, vertices[0]),
    )
    total = jnp.asarray(horizon, vertices.dtype)
    return Problem(
        simulator,
        Ridge(degree, degree),
        q=Partial(_hard_q, hidden),
        optimal_policy=Partial(row_of_level, best),
        myopic_policy=Partial(row_of_level, best),
        optimal_return=total,
        myopic_return=total,
    )


def _hard_features(h: ArrayLike, state: HardState, action: jax.Array) -> jax.Array:
    return jnp.where(state.good, state.point, action)


def _hard_step(
    hidden: jax.Array, key: jax.Array | None, h: ArrayLike, state: HardState, action: jax.Array
) -> tuple[jax.Array, HardState]:
    return jnp.prod(_hard_features(h, state, action)[hidden[h]]), _bad_state(state.point)


def _bad_state(like: jax.Array) -> HardState:
    return HardState(jnp.bool_(False), jnp.zeros_like(like))


def _hard_probe(
    vertex: Float[Array, " d"], key: jax.Array, h: ArrayLike
) -> tuple[HardState, Float[Array, " d"]]:
    """Draw a good state inside the hull, which is the x >= 0 with p max(x) <= sum(x) <= p.

    The hull of the actions alone lies in the plane sum(x) = p, which would not determine Q.
    """
    dim, degree = len(vertex), vertex.sum()
    cube = jax.random.uniform(key, (dim,), vertex.dtype)
    # Twice the least shift that meets the first bound, so that no points pile up on a face.
    shift = 2 * jnp.maximum(degree * cube.max() - cube.sum(), 0) / (dim - degree)
    return HardState(jnp.bool_(True), degree / dim * (cube + shift) / (1 + shift)), vertex


def _hard_q(hidden: jax.Array, h: ArrayLike, state: HardState, action: jax.Array) -> jax.Array:
    reward = _hard_step(hidden, None, h, state, action)[0]
    return reward + jnp.asarray(len(hidden) - 1 - h, reward.dtype)
