"""The MDPs of Theorem 4.9: easy with a generative model, and a search for a needle online."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import Problem
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.polynomials.ridge import Ridge

_MAX_ENTRIES = 2**25


class HardState(NamedTuple):
    good: jax.Array  # Only `probe` gives a good state.
    point: jax.Array  # A good state's features, (d,).


def hard_mdp(
    key: jax.Array, dim: int, degree: int, horizon: int = 3, *, dtype: Any = None
) -> Problem:
    """The actions are the C(d, p) vectors of p ones and d - p zeros. One a level earns 1.

    Each level hides p indices, and its reward is the product of those features. So Q*_h is
    that product plus the number of later levels, which lies in `Ridge(p, p)`. Episodes start
    and stay in the bad state, where the features are the action, and all but one earn 0. A
    good state's features are a point in the convex hull of the actions and 0.
    """
    dim, degree = as_count("dim", dim), as_count("degree", degree)
    key, horizon, dtype = as_key(key), as_count("horizon", horizon), as_dtype(dtype)
    if dim <= degree:
        raise ValueError(f"dim must exceed degree = {degree}, got {dim}")
    return _build(key, jnp.asarray(_vertices(dim, degree, dtype)), degree, horizon)


def _vertices(dim: int, degree: int, dtype: Any) -> np.ndarray:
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
def _build(key: jax.Array, vertices: jax.Array, degree: int, horizon: int) -> Problem:
    best = jax.random.choice(key, vertices, (horizon,))
    hidden = jax.lax.top_k(best, degree)[1]
    simulator = Simulator(
        horizon=horizon,
        dim=vertices.shape[1],
        actions=Finite(vertices),
        features=Partial(_features),
        step=Partial(_step, hidden),
        reset=Partial(_reset, vertices[0]),
        probe=Partial(_probe, vertices[0]),
    )
    total = jnp.asarray(horizon, vertices.dtype)
    return Problem(
        simulator,
        Ridge(degree, degree),
        q=Partial(_q, hidden),
        optimal_policy=Partial(_act, best),
        myopic_policy=Partial(_act, best),
        optimal_return=total,
        myopic_return=total,
    )


def _features(h: Any, state: HardState, action: jax.Array) -> jax.Array:
    return jnp.where(state.good, state.point, action)


def _step(
    hidden: jax.Array, key: Any, h: Any, state: HardState, action: jax.Array
) -> tuple[jax.Array, HardState]:
    return jnp.prod(_features(h, state, action)[hidden[h]]), _reset(state.point, key)


def _reset(like: jax.Array, key: Any) -> HardState:
    return HardState(jnp.bool_(False), jnp.zeros_like(like))


def _probe(vertex: jax.Array, key: jax.Array, h: Any) -> tuple[HardState, jax.Array]:
    """A point inside the hull, which is the x >= 0 with p max(x) <= sum(x) <= p.

    The hull of the actions alone lies in the plane sum(x) = p, which would not determine Q.
    """
    dim, degree = len(vertex), vertex.sum()
    cube = jax.random.uniform(key, (dim,), vertex.dtype)
    # Twice the least shift that meets the first bound, so that no points pile up on a face.
    shift = 2 * jnp.maximum(degree * cube.max() - cube.sum(), 0) / (dim - degree)
    return HardState(jnp.bool_(True), degree / dim * (cube + shift) / (1 + shift)), vertex


def _q(hidden: jax.Array, h: Any, state: HardState, action: jax.Array) -> jax.Array:
    return _step(hidden, None, h, state, action)[0] + (len(hidden) - 1 - h)


def _act(best: jax.Array, h: Any, state: HardState) -> jax.Array:
    return best[h]
