"""Bandits on the unit ball whose every local maximum is global."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.numerics.arrays import take, unit_rows
from jaxrl_recover.tracing import compiled, pytree
from jaxrl_recover.viol.exponential import ExponentialWeights
from jaxrl_recover.viol.learner import Learner
from jaxrl_recover.viol.network import L1Network, logcosh
from jaxrl_recover.viol.sparse import SparseLinear


@pytree
class Bandit:
    """Give an algorithm `reward`, `learner` and `actions`. The rest is the answer.

    Attributes:
        reward: action -> scalar.
        learner: Its class holds the reward, and it does not know which member that is.
        actions: The action set.
        best_action: A global maximiser, in closed form.
        optimum: Its reward.
        argmax: For a finite class, theta -> that model's best action, which UCB needs.
    """

    reward: Callable[[jax.Array], jax.Array]
    learner: Learner
    actions: Ball | Box
    best_action: jax.Array
    optimum: jax.Array
    argmax: Callable[[Any], jax.Array] | None = None


def finite_bandit(
    key: jax.Array, eta: Any, thetas: Any, argmax: Any, actions: Ball | Box
) -> Bandit:
    """The bandit whose reward is a uniformly drawn member of a finite class."""
    truth = take(thetas, jax.random.randint(key, (), 0, len(jax.tree.leaves(thetas)[0])))
    reward, best = Partial(_call, eta, truth), argmax(truth)
    return Bandit(reward, ExponentialWeights(eta, thetas), actions, best, reward(best), argmax)


def unit_vector_bandit(key: Any, eta: Any, dim: Any, models: Any, dtype: Any) -> Bandit:
    """A class of random unit vectors, each of which is its own best action."""
    class_key, truth_key = jax.random.split(as_key(key))
    thetas = directions(class_key, as_count("models", models), as_count("dim", dim), dtype)
    return finite_bandit(truth_key, Partial(eta), thetas, Partial(itself), Ball(dim))


def directions(key: jax.Array, count: int, dim: int, dtype: Any) -> jax.Array:
    return unit_rows(jax.random.normal(key, (count, dim), as_dtype(dtype)))


def itself(theta: jax.Array) -> jax.Array:
    return theta


def linear_bandit(
    key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: Any = None
) -> Bandit:
    """theta.a, where theta is one of `models` random unit vectors. The optimum is 1."""
    return unit_vector_bandit(key, _dot, dim, models, dtype)


def sparse_bandit(
    key: jax.Array, dim: int = 1000, sparsity: int = 3, *, dtype: Any = None
) -> Bandit:
    """theta.a for a unit vector with `sparsity` entries, of sizes within a factor 2."""
    learner = SparseLinear(dim, sparsity)
    theta = _sparse_rows(as_key(key), 1, learner.sparsity, learner.dim, as_dtype(dtype))[0]
    return Bandit(Partial(_dot, theta), learner, Ball(dim), theta, jnp.ones((), theta.dtype))


def concave_bandit(
    key: jax.Array, dim: int = 1000, width: int = 3, sparsity: int = 2, *, dtype: Any = None
) -> Bandit:
    """-sum_i logcosh(2 (w_i.a - b_i)), whose optimum is 0.

    The rows w_i are sparse unit vectors on separate inputs, and 0.55 < |b| < 0.95.
    """
    learner, dtype = L1Network(dim, width, "logcosh", concave=True), as_dtype(dtype)
    width, sparsity = learner.width, as_count("sparsity", sparsity)
    if width * sparsity > learner.dim:
        raise ValueError(f"dim must be at least width * sparsity = {width * sparsity}, got {dim}")
    row_key, bias_key = jax.random.split(as_key(key))
    w = _sparse_rows(row_key, width, sparsity, learner.dim, dtype)
    b = jax.random.uniform(bias_key, (width,), dtype, 0.55, 0.95) / width**0.5
    best = jnp.sum(b[:, None] * w, axis=0)
    return Bandit(Partial(_concave, w, b), learner, Ball(dim), best, jnp.zeros((), dtype))


def _sparse_rows(key: jax.Array, count: int, sparsity: int, dim: int, dtype: Any) -> jax.Array:
    place_key, size_key, sign_key = jax.random.split(key, 3)
    places = jax.random.choice(place_key, dim, (count, sparsity), replace=False)
    sizes = jax.random.uniform(size_key, places.shape, dtype, 0.5, 1)
    entries = unit_rows(sizes * jax.random.rademacher(sign_key, places.shape, dtype))
    return jnp.zeros((count, dim), dtype).at[jnp.arange(count)[:, None], places].set(entries)


def _call(eta: Any, theta: Any, action: Any) -> jax.Array:
    return _evaluate(eta, theta, jnp.asarray(action))


@compiled()
def _evaluate(eta: Any, theta: Any, action: jax.Array) -> jax.Array:
    return eta(theta, action)


def _dot(theta: jax.Array, action: Any) -> jax.Array:
    return jnp.dot(theta, jnp.asarray(action), precision="highest")


def _concave(w: jax.Array, b: jax.Array, action: Any) -> jax.Array:
    return -jnp.sum(logcosh(2 * (_dot(w, action) - b)))
