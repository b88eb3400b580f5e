"""A deterministic MDP in which the actions alone reach features in every direction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, pytree, static
from jaxrl_recover.actions import Ball
from jaxrl_recover.envs.problem import Problem
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.polynomials.low_rank import LowRank

# The first direction pays most now, and the second leaves most for later.
_REWARD, _GROWTH = (1.0, 0.2, 0.5), (0.2, 1.5, 0.6)


@pytree
class _Powers:
    """x -> <u_i, x>^p, for orthonormal u_i."""

    directions: jax.Array
    degree: int = static()

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.directions @ x) ** self.degree


class _Rates(NamedTuple):
    reward: jax.Array  # theta, (k,)
    growth: jax.Array  # beta, (k,)


def online_mdp(
    key: jax.Array, dim: int = 5, *, degree: int = 2, horizon: int = 6, dtype: Any = None
) -> Problem:
    """A state s > 0, actions in the unit ball, and features x = s a. Algorithm 5 applies.

    With y_i = <u_i, x>^p for orthonormal u_i and an even degree p, the reward is theta.y and
    the next state is (beta.y)^(1/p). Then Q*_h = c_h.y, and the best action is the u_i of the
    largest c_hi. There are two directions at degree 2, and three at higher degrees.
    """
    dim, degree = as_count("dim", dim), as_count("degree", degree, 2)
    if degree % 2:
        raise ValueError(f"degree must be even, got {degree}")
    rank = 2 if degree == 2 else 3
    if dim < rank:
        raise ValueError(f"dim must be at least {rank} at degree {degree}, got {dim}")
    return _build(as_key(key), dim, rank, degree, as_count("horizon", horizon), as_dtype(dtype))


@compiled("dim", "rank", "degree", "horizon", "dtype")
def _build(key: jax.Array, dim: int, rank: int, degree: int, horizon: int, dtype: Any) -> Problem:
    powers = _Powers(jax.random.orthogonal(key, rank, dtype=dtype, m=dim), degree)
    rates = _Rates(jnp.array(_REWARD[:rank], dtype), jnp.array(_GROWTH[:rank], dtype))

    def back(value: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        c = rates.reward + value * rates.growth
        return c.max(), c

    optimal, coefficients = jax.lax.scan(back, jnp.zeros((), dtype), length=horizon, reverse=True)
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Ball(dim, jnp.ones((), dtype)),
        features=Partial(_features),
        step=Partial(_step, powers, rates),
        reset=Partial(_reset, jnp.ones((), dtype)),
        locate=Partial(_locate),
        affine=True,
    )
    return Problem(
        simulator,
        LowRank((degree,) * rank),
        q=Partial(_q, powers, coefficients),
        optimal_policy=Partial(_act, powers, coefficients),
        myopic_policy=Partial(_act, powers, jnp.broadcast_to(rates.reward, coefficients.shape)),
        optimal_return=optimal,
        myopic_return=jnp.sum(rates.reward[0] * rates.growth[0] ** jnp.arange(horizon)),
    )


def _features(h: Any, state: jax.Array, action: jax.Array) -> jax.Array:
    return state * action


@compiled()
def _step(
    powers: _Powers, rates: _Rates, key: Any, h: Any, state: jax.Array, action: jax.Array
) -> tuple[jax.Array, jax.Array]:
    y = powers(state * action)
    return rates.reward @ y, (rates.growth @ y) ** (1 / powers.degree)


def _reset(start: jax.Array, key: jax.Array) -> jax.Array:
    return start


def _locate(h: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = jnp.linalg.norm(x)
    return state, x / nonzero(state)


@compiled()
def _q(
    powers: _Powers, coefficients: jax.Array, h: Any, state: jax.Array, action: jax.Array
) -> jax.Array:
    return coefficients[h] @ powers(state * action)


def _act(powers: _Powers, coefficients: jax.Array, h: Any, state: jax.Array) -> jax.Array:
    return powers.directions[jnp.argmax(coefficients[h])]
