"""Bandits that hide something: a cap, a needle, a way off a saddle, or most of the model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.envs.bandits import Bandit, directions, finite_bandit, itself, unit_vector_bandit
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.numerics import arrays

_RIM, _NEEDLE_SLOPE, _MOST_BITS = 0.9, 20, 24


def flat_bandit(key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: Any = None) -> Bandit:
    """relu(theta.a - 0.9), which is 0 on all but a tiny cap of the ball. The optimum is 0.1."""
    return unit_vector_bandit(key, _flat, dim, models, dtype)


def saddle_bandit(
    key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: Any = None
) -> Bandit:
    """2 (theta.a)^2 - |a|^2, whose optimum is 1, at theta and at -theta.

    Every model has a saddle at 0. With dim > 2 and many models, their mean is highest there.
    """
    return unit_vector_bandit(key, _saddle, dim, models, dtype)


def needle_bandit(
    key: jax.Array, dim: int = 50, slopes: int = 10, needles: int = 1000, *, dtype: Any = None
) -> Bandit:
    """theta.a + 20 relu(beta.a - 0.9), with `slopes` choices of theta and `needles` of beta.

    Unless theta is near beta, it is a local maximum of reward 1, and the optimum is about 2.
    A model's parameters are its two row numbers.
    """
    slope_key, needle_key, truth_key = jax.random.split(as_key(key), 3)
    dim, counts = as_count("dim", dim), (as_count("slopes", slopes), as_count("needles", needles))
    tables = [
        directions(part, count, dim, dtype)
        for part, count in zip((slope_key, needle_key), counts, strict=True)
    ]
    pairs = jnp.indices(counts).reshape(2, -1).T
    eta, argmax = Partial(_needle, *tables), Partial(_needle_argmax, *tables)
    return finite_bandit(truth_key, eta, pairs, argmax, Ball(dim))


def lock_bandit(key: jax.Array, bits: int = 10, *, dtype: Any = None) -> Bandit:
    """A combination lock: theta is one of the 2^bits sign vectors, and a lies in [-1, 1]^bits.

    The reward is sum_j (1 + theta_j a_j) / 2 * prod_{i<j} relu(theta_i a_i), and the optimum is
    `bits`. Nothing shows beyond the first wrong sign, so whatever the query, half of the class
    gives one answer. On average a query reveals at most two signs.
    """
    if (bits := as_count("bits", bits)) > _MOST_BITS:
        raise ValueError(f"bits must be at most {_MOST_BITS}, as all models are held; got {bits}")
    ones = jnp.ones(bits, as_dtype(dtype))
    thetas = jnp.where(arrays.bits(jnp.arange(2**bits), bits), ones, -ones)
    return finite_bandit(as_key(key), Partial(_lock), thetas, Partial(itself), Box(-ones, ones))


def _flat(theta: jax.Array, action: jax.Array) -> jax.Array:
    return jax.nn.relu(theta @ action - _RIM)


def _saddle(theta: jax.Array, action: jax.Array) -> jax.Array:
    return 2 * (theta @ action) ** 2 - action @ action


def _needle(slopes: jax.Array, needles: jax.Array, pair: jax.Array, action: jax.Array) -> jax.Array:
    # Rows are picked after the products, which all models then share.
    return (slopes @ action)[pair[0]] + _NEEDLE_SLOPE * _flat(needles, action)[pair[1]]


def _needle_argmax(slopes: jax.Array, needles: jax.Array, pair: jax.Array) -> jax.Array:
    """The reward is the larger of two linear functions, each highest along its own gradient."""
    theta = slopes[pair[0]]
    steep = theta + _NEEDLE_SLOPE * needles[pair[1]]
    length = jnp.linalg.norm(steep)
    return jnp.where(length - _NEEDLE_SLOPE * _RIM > 1, steep / length, theta)


def _lock(theta: jax.Array, action: jax.Array) -> jax.Array:
    total = jnp.zeros_like(action[0])
    for agreement in (theta * action)[::-1]:
        total = (1 + agreement) / 2 + jax.nn.relu(agreement) * total
    return total
