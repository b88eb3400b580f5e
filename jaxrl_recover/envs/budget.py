"""A deterministic MDP in which present reward is traded for a budget of future reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Real

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Box
from jaxrl_recover.envs.problem import Problem, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_key
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.numerics.arrays import nonzero, sign, take

_DRAWS = 64  # Of the rates, among which one is chosen that punishes myopia.


class BudgetState(NamedTuple):
    position: Float[Array, " d-k"]  # z
    budget: Float[Array, ""]  # b >= 0


class _Rates(NamedTuple):
    reward: Float[Array, " k"]  # theta
    budget: Float[Array, " k"]  # beta
    carry: Float[Array, "k k"]  # M, with 0 <= M_ij <= beta_j


def budget_mdp(
    key: jax.Array, dim: int = 8, width: int = 3, horizon: int = 5, *, dtype: FloatType = None
) -> Problem:
    """Return an MDP with actions in [-1, 1]^k, a state (z, b) and features (z, b a).

    With y = relu(U z + b a), the reward is theta.y, and the next state is (U^T M y, beta.y).
    Then Q*_h = c_h.y, and the best action is sign(c_h). Width 3 has fixed theta, beta and M.
    Other widths draw them until the myopic return is at most half the optimal one, where some
    draw allows that: none does at width 1 or horizon 1. It needs d >= 2k.

    Examples:
        >>> problem = rr.envs.budget_mdp(key, dim=6, horizon=3)
        >>> problem.family.width, problem.simulator.dim, problem.optimal_return.shape
        (3, 6, ())

    References:
        Huang et al. (2021), Algorithm 1.
    """
    return _build(as_key(key), *as_sizes(dim, width, horizon), as_dtype(dtype))


def as_sizes(dim: int, width: int, horizon: int) -> tuple[int, int, int]:
    """Check the sizes of a problem whose position and action each need `width` features."""
    dim, width = as_count("dim", dim), as_count("width", width)
    if dim < 2 * width:
        raise ValueError(f"dim must be at least 2 * width = {2 * width}, got {dim}")
    return dim, width, as_count("horizon", horizon)


@compiled("dim", "width", "horizon", "dtype")
def _build(key: jax.Array, dim: int, width: int, horizon: int, dtype: DTypeLike) -> Problem:
    basis_key, rate_key = jax.random.split(key)
    basis = jax.random.orthogonal(basis_key, width, dtype=dtype, m=dim - width)
    rates = _fixed_rates(dtype) if width == 3 else _random_rates(rate_key, width, horizon, dtype)
    coefficients, optimal, myopic = _solve(rates, horizon)
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Box(-jnp.ones(width, dtype), jnp.ones(width, dtype)),
        features=Partial(budget_features),
        step=Partial(_step, basis, rates),
        reset=start_at(BudgetState(jnp.zeros(dim - width, dtype), jnp.ones((), dtype))),
        locate=Partial(_locate, basis),
        affine=True,
    )
    return Problem(
        simulator,
        TwoLayer(width),
        q=Partial(_q, basis, coefficients),
        optimal_policy=Partial(_act, coefficients),
        myopic_policy=Partial(_act, jnp.broadcast_to(rates.reward, coefficients.shape)),
        optimal_return=optimal,
        myopic_return=myopic,
    )


def _fixed_rates(dtype: DTypeLike) -> _Rates:
    budget = jnp.array([0.1, 0.9, 0.2], dtype)
    shares = jnp.array([[0.5, 0.9, 0.1], [0.2, 0.5, 0.3], [0.4, 0.1, 0.6]], dtype)
    return _Rates(jnp.array([1, -0.3, -1], dtype), budget, shares * budget)


def _random_rates(key: jax.Array, width: int, horizon: int, dtype: DTypeLike) -> _Rates:
    """Return the first of many random rates under which the myopic policy loses half."""

    def draw(key: jax.Array) -> _Rates:
        size_key, sign_key, budget_key, share_key = jax.random.split(key, 4)
        signs = jax.random.permutation(sign_key, jnp.resize(jnp.array([1, -1], dtype), (width,)))
        reward = signs * jax.random.uniform(size_key, (width,), dtype, 0.3, 1)
        # Dividing by the width keeps the growth from level to level like that of width 3.
        budget = jax.random.uniform(budget_key, (width,), dtype, 0.3, 2.7) / width
        return _Rates(reward, budget, jax.random.uniform(share_key, (width, width), dtype) * budget)

    draws = jax.vmap(draw)(jax.random.split(key, _DRAWS))
    _, optimal, myopic = jax.vmap(lambda rates: _solve(rates, horizon))(draws)
    return take(draws, jnp.argmin(jnp.maximum(myopic / optimal, 0.5)))


def _solve(
    rates: _Rates, horizon: int
) -> tuple[Float[Array, "H k"], Float[Array, ""], Float[Array, ""]]:
    """Return the coefficients c_h of Q, and the optimal and myopic returns from the start."""

    def back(kept: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        # Row 0 keeps the units that the optimal policy turns on, and row 1 the myopic one's.
        c = rates.reward + kept @ rates.carry + kept.sum(axis=1, keepdims=True) * rates.budget
        return jnp.where(jnp.stack([c[0], rates.reward]) > 0, c, 0), c[0]

    last = jnp.zeros((2, len(rates.reward)), rates.reward.dtype)
    kept, coefficients = jax.lax.scan(back, last, length=horizon, reverse=True)
    return coefficients, kept[0].sum(), kept[1].sum()


def budget_features(
    h: jax.Array, state: BudgetState, action: Real[Array, " m"]
) -> Float[Array, " d"]:
    return jnp.concatenate([state.position, state.budget * action])


@compiled()
def _units(
    basis: Float[Array, "k size"], state: BudgetState, action: Real[Array, " k"]
) -> Float[Array, " k"]:
    return jax.nn.relu(basis @ state.position + state.budget * action)


@compiled()
def _step(
    basis: Float[Array, "k size"],
    rates: _Rates,
    key: jax.Array,
    h: jax.Array,
    state: BudgetState,
    action: Real[Array, " k"],
) -> tuple[Float[Array, ""], BudgetState]:
    y = _units(basis, state, action)
    return rates.reward @ y, BudgetState(rates.carry @ y @ basis, rates.budget @ y)


def _locate(
    basis: Float[Array, "k size"], h: jax.Array, x: Real[Array, " size+k"]
) -> tuple[BudgetState, Float[Array, " k"]]:
    position, spent = jnp.split(x, [basis.shape[1]])
    budget = jnp.max(jnp.abs(spent))
    return BudgetState(position, budget), spent / nonzero(budget)


def _q(
    basis: Float[Array, "k size"],
    coefficients: Float[Array, "H k"],
    h: jax.Array,
    state: BudgetState,
    action: Real[Array, " k"],
) -> Float[Array, ""]:
    return jnp.sum(coefficients[h] * _units(basis, state, action))


def _act(coefficients: Float[Array, "H k"], h: jax.Array, state: BudgetState) -> Float[Array, " k"]:
    return sign(coefficients[h])
