"""Bandits on the unit ball: those whose every local maximum is global, and those that hide one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import compiled, pytree
from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_dtype, as_key
from jaxrl_recover.numerics import arrays
from jaxrl_recover.numerics.arrays import take, unit_rows
from jaxrl_recover.viol.learners import Eta, Learner, Theta
from jaxrl_recover.viol.learners.exponential import ExponentialWeights
from jaxrl_recover.viol.learners.network import L1Network, logcosh
from jaxrl_recover.viol.learners.sparse import SparseLinear

_CAP_EDGE, _NEEDLE_SLOPE = 0.9, 20  # Where a hidden cap of the ball begins, and how steep it is.
_MOST_BITS = 24


@pytree
class Bandit:
    """A bandit with its answer. Give an algorithm `reward`, `learner` and `actions`.

    Attributes:
        reward: action -> scalar.
        learner: Its class holds the reward, and it does not know which member that is.
        actions: The action set.
        best_action: A global maximiser, in closed form.
        optimum: Its reward.
        argmax: For a finite class, theta -> that model's best action, which UCB needs.

    Examples:
        >>> problem = rr.envs.sparse_bandit(key, dim=20)
        >>> problem.best_action.shape, round(float(problem.optimum), 3)
        ((20,), 1.0)
    """

    reward: Callable[[jax.Array], jax.Array]
    learner: Learner
    actions: Ball | Box
    best_action: Float[Array, " d"]
    optimum: Float[Array, ""]
    argmax: Callable[[Theta], jax.Array] | None = None


def linear_bandit(
    key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit theta.a, for one of `models` random unit vectors. The optimum is 1.

    Examples:
        >>> problem = rr.envs.linear_bandit(key, dim=4, models=10)
        >>> round(float(problem.reward(problem.best_action)), 3)
        1.0

    References:
        Dong, Yang and Ma (2021).
    """
    return _unit_vector_bandit(key, _dot, dim, models, dtype)


def sparse_bandit(
    key: jax.Array, dim: int = 1000, sparsity: int = 3, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit theta.a, for a unit vector with `sparsity` entries of similar sizes.

    Examples:
        >>> problem = rr.envs.sparse_bandit(key, dim=20)
        >>> round(float(problem.reward(problem.best_action)), 3)
        1.0

    References:
        Dong, Yang and Ma (2021).
    """
    learner = SparseLinear(dim, sparsity)
    theta = _sparse_rows(as_key(key), 1, learner.sparsity, learner.dim, as_dtype(dtype))[0]
    return Bandit(Partial(_dot, theta), learner, Ball(dim), theta, jnp.ones((), theta.dtype))


def concave_bandit(
    key: jax.Array, dim: int = 1000, width: int = 3, sparsity: int = 2, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit -sum_i logcosh(2 (w_i.a - b_i)), whose optimum is 0.

    The rows w_i are sparse unit vectors on separate inputs, and 0.55 < |b| < 0.95.

    Examples:
        >>> problem = rr.envs.concave_bandit(key, dim=20)
        >>> bool(abs(problem.reward(problem.best_action)) < 1e-5)
        True

    References:
        Dong, Yang and Ma (2021).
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


def flat_bandit(
    key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit relu(theta.a - 0.9), which is 0 but on a tiny cap. The optimum is 0.1.

    Examples:
        >>> problem = rr.envs.flat_bandit(key, dim=4, models=10)
        >>> round(float(problem.reward(problem.best_action)), 3)
        0.1

    References:
        Dong, Yang and Ma (2021).
    """
    return _unit_vector_bandit(key, _flat, dim, models, dtype)


def saddle_bandit(
    key: jax.Array, dim: int = 50, models: int = 1000, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit 2 (theta.a)^2 - |a|^2, whose optimum is 1, at theta and at -theta.

    Every model has a saddle at 0. With dim > 2 and many models, their mean is highest there.

    Examples:
        >>> problem = rr.envs.saddle_bandit(key, dim=4, models=10)
        >>> round(float(problem.reward(problem.best_action)), 3)
        1.0
    """
    return _unit_vector_bandit(key, _saddle, dim, models, dtype)


def needle_bandit(
    key: jax.Array, dim: int = 50, slopes: int = 10, needles: int = 1000, *, dtype: FloatType = None
) -> Bandit:
    """Return the bandit theta.a + 20 relu(beta.a - 0.9), which hides a needle along beta.

    There are `slopes` choices of theta and `needles` of beta. Unless theta is near beta, it is a
    local maximum of reward 1, and the optimum is about 2. Two row numbers name each model.

    Examples:
        >>> problem = rr.envs.needle_bandit(key, needles=10)
        >>> bool(problem.reward(problem.best_action) > 1.5)
        True

    References:
        Dong, Yang and Ma (2021).
    """
    *keys, truth_key = jax.random.split(as_key(key), 3)
    dim, counts = as_count("dim", dim), (as_count("slopes", slopes), as_count("needles", needles))
    tables = [directions(key, count, dim, dtype) for key, count in zip(keys, counts, strict=True)]
    pairs = jnp.indices(counts).reshape(2, -1).T
    eta, argmax = Partial(_needle, *tables), Partial(_needle_argmax, *tables)
    return _finite_bandit(truth_key, eta, pairs, argmax, Ball(dim))


def lock_bandit(key: jax.Array, bits: int = 10, *, dtype: FloatType = None) -> Bandit:
    """Return a combination lock, with one of 2^bits sign vectors theta, on [-1, 1]^bits.

    The reward is sum_j (1 + theta_j a_j) / 2 * prod_{i<j} relu(theta_i a_i), and the optimum is
    `bits`. Nothing shows beyond the first wrong sign, so whatever the query, half of the class
    gives one answer. On average a query reveals at most two signs.

    Examples:
        >>> problem = rr.envs.lock_bandit(key, bits=4)
        >>> round(float(problem.reward(problem.best_action)), 3)
        4.0
    """
    if (bits := as_count("bits", bits)) > _MOST_BITS:
        raise ValueError(f"bits must be at most {_MOST_BITS}, as all models are held; got {bits}")
    ones = jnp.ones(bits, as_dtype(dtype))
    thetas = jnp.where(arrays.bits(jnp.arange(2**bits), bits), ones, -ones)
    return _finite_bandit(as_key(key), Partial(_lock), thetas, Partial(_identity), Box(-ones, ones))


def _finite_bandit(
    key: jax.Array,
    eta: Eta,
    thetas: Theta,
    argmax: Callable[[Theta], jax.Array],
    actions: Ball | Box,
) -> Bandit:
    """Return the bandit whose reward is a uniformly drawn member of a finite class."""
    truth = take(thetas, jax.random.randint(key, (), 0, len(jax.tree.leaves(thetas)[0])))
    reward, best = Partial(_call, eta, truth), argmax(truth)
    return Bandit(reward, ExponentialWeights(eta, thetas), actions, best, reward(best), argmax)


def _unit_vector_bandit(
    key: jax.Array, eta: Eta, dim: int, models: int, dtype: FloatType
) -> Bandit:
    """Return a bandit whose models are random unit vectors, each its own best action."""
    class_key, truth_key = jax.random.split(as_key(key))
    thetas = directions(class_key, as_count("models", models), as_count("dim", dim), dtype)
    return _finite_bandit(truth_key, Partial(eta), thetas, Partial(_identity), Ball(dim))


def directions(key: jax.Array, count: int, dim: int, dtype: FloatType) -> Float[Array, "count dim"]:
    """Return `count` random unit vectors."""
    return unit_rows(jax.random.normal(key, (count, dim), as_dtype(dtype)))


def _identity(theta: jax.Array) -> jax.Array:
    return theta


def _sparse_rows(
    key: jax.Array, count: int, sparsity: int, dim: int, dtype: DTypeLike
) -> Float[Array, "count dim"]:
    """Return unit rows with `sparsity` entries each, no two of them in the same column."""
    place_key, size_key, sign_key = jax.random.split(key, 3)
    places = jax.random.choice(place_key, dim, (count, sparsity), replace=False)
    sizes = jax.random.uniform(size_key, places.shape, dtype, 0.5, 1)
    entries = unit_rows(sizes * jax.random.rademacher(sign_key, places.shape, dtype))
    return jnp.zeros((count, dim), dtype).at[jnp.arange(count)[:, None], places].set(entries)


def _call(eta: Eta, theta: Theta, action: Numbers) -> jax.Array:
    return _evaluate(eta, theta, jnp.asarray(action))


@compiled()
def _evaluate(eta: Eta, theta: Theta, action: jax.Array) -> jax.Array:
    return eta(theta, action)


def _dot(theta: jax.Array, action: Numbers) -> jax.Array:
    return jnp.dot(theta, jnp.asarray(action), precision="highest")


def _concave(w: jax.Array, b: jax.Array, action: Numbers) -> jax.Array:
    return -jnp.sum(logcosh(2 * (_dot(w, action) - b)))


def _flat(theta: jax.Array, action: jax.Array) -> jax.Array:
    return jax.nn.relu(theta @ action - _CAP_EDGE)


def _saddle(theta: Real[Array, " d"], action: Real[Array, " d"]) -> Float[Array, ""]:
    return 2 * (theta @ action) ** 2 - action @ action


def _needle(
    slopes: Float[Array, "slopes d"],
    needles: Float[Array, "needles d"],
    pair: Int[Array, "2"],
    action: Real[Array, " d"],
) -> Float[Array, ""]:
    # Rows are picked after the products, which all models then share.
    return (slopes @ action)[pair[0]] + _NEEDLE_SLOPE * _flat(needles, action)[pair[1]]


def _needle_argmax(
    slopes: Float[Array, "slopes d"], needles: Float[Array, "needles d"], pair: Int[Array, "2"]
) -> Float[Array, " d"]:
    """Return the best action. The reward is the larger of two linear functions."""
    theta = slopes[pair[0]]
    steep = theta + _NEEDLE_SLOPE * needles[pair[1]]
    length = jnp.linalg.norm(steep)
    return jnp.where(length - _NEEDLE_SLOPE * _CAP_EDGE > 1, steep / length, theta)


def _lock(theta: Float[Array, " bits"], action: Real[Array, " bits"]) -> Float[Array, ""]:
    total = jnp.zeros_like(action[0])
    for agreement in (theta * action)[::-1]:
        total = (1 + agreement) / 2 + jax.nn.relu(agreement) * total
    return total
