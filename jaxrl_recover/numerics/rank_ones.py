"""The matrices u u^T that span a given space: the subspace power method (Kileel and Pereira).

Each u is a global maximum, on the unit sphere, of the length of u u^T's projection on the space.
There can be many more of them than u has entries.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import masked, nonzero, unit_rows

_MAX_ROUNDS, _AIMING_STEPS, _STEPS = 24, 10, 40
_SHIFT = 0.1  # It keeps the iteration from swinging between two points.
_NEW = 0.1  # The least distance of a new u u^T from the span of those chosen.
_NEWTON_STEPS = 4


def most_rank_ones(dim: int) -> int:
    """Up to this many generic ones, their span holds no others."""
    return max(dim, math.comb(dim, 2))


def symmetric_matrices(triangles: jax.Array, dim: int) -> jax.Array:
    """(n, d, d), from upper triangles whose entries off the diagonal are times sqrt(2)."""
    rows, columns = np.triu_indices(dim)
    places = np.zeros((dim, dim), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return triangles[:, places] * np.where(np.eye(dim), 1, 0.5**0.5).astype(triangles.dtype)


class _Found(NamedTuple):
    vectors: jax.Array  # (r, d), with zeros where none is found yet.
    misses: jax.Array  # Each one's squared distance from the space.
    idle: jax.Array
    rounds: jax.Array


@compiled()
def find_rank_ones(key: jax.Array, basis: jax.Array) -> jax.Array:
    """Unit vectors (r, d), for orthonormal symmetric matrices (r, d, d), of which some may be 0."""
    count, dim, _ = basis.shape
    flat, resolution = basis.reshape(count, -1), jnp.finfo(basis.dtype).eps ** 0.5
    rank = jnp.sum(flat.any(axis=1))

    def one_round(state: _Found) -> _Found:
        # Starts first climb in the part of the space that the surest vectors leave unexplained.
        sure = state.misses <= 4 * jnp.sort(state.misses)[rank // 2] + resolution
        known = masked(_coordinates(basis, state.vectors), sure[:, None])
        rest = flat - jnp.linalg.pinv(known, rtol=_NEW / 100) @ known @ flat
        starts = jax.random.normal(jax.random.fold_in(key, state.rounds), (count, dim), flat.dtype)
        starts = _climb(rest.reshape(basis.shape), unit_rows(starts), _AIMING_STEPS, 0.0)
        pool = jnp.vstack([state.vectors, _settle(basis, _climb(basis, starts, _STEPS, _SHIFT))])
        vectors, misses = _independent(basis, pool, rank)
        gained = misses.sum() < 0.98 * state.misses.sum()
        return _Found(vectors, misses, jnp.where(gained, 0, state.idle + 1), state.rounds + 1)

    def unfinished(state: _Found) -> jax.Array:
        return (state.misses.max() > resolution) & (state.idle < 3) & (state.rounds < _MAX_ROUNDS)

    zero = jnp.int32(0)
    nothing = _Found(jnp.zeros((count, dim), flat.dtype), jnp.ones(count, flat.dtype), zero, zero)
    return jax.lax.while_loop(unfinished, one_round, nothing).vectors


def _coordinates(basis: jax.Array, vectors: jax.Array) -> jax.Array:
    """Of each u u^T's projection, (n, r)."""
    squares = vectors[:, :, None] * vectors[:, None]
    return squares.reshape(len(vectors), -1) @ basis.reshape(len(basis), -1).T


def _projections(basis: jax.Array, vectors: jax.Array) -> jax.Array:
    return jnp.tensordot(_coordinates(basis, vectors), basis, 1)


def _climb(basis: jax.Array, vectors: jax.Array, steps: int, shift: float) -> jax.Array:
    def step(_: jax.Array, vectors: jax.Array) -> jax.Array:
        pulled = jnp.einsum("nab,nb->na", _projections(basis, vectors), vectors)
        return unit_rows(pulled + shift * vectors)

    return jax.lax.fori_loop(0, steps, step, vectors)


def stiffness(basis: jax.Array, vectors: jax.Array) -> jax.Array:
    """For each u in the space, how fast u u^T leaves it as u turns, as a form (n, d, d).

    Its eigenvalues are at most 1, and one is 0 if the space holds a whole curve of them.
    """
    moves = jnp.einsum("rab,nb->nra", basis, vectors)
    along = vectors[:, :, None] * vectors[:, None]
    moves -= moves @ along
    return jnp.eye(vectors.shape[1], dtype=basis.dtype) - 2 * moves.mT @ moves


def _settle(basis: jax.Array, vectors: jax.Array) -> jax.Array:
    """Gauss-Newton steps, since a crowded space makes the power steps slow."""

    def step(_: jax.Array, vectors: jax.Array) -> jax.Array:
        pulled = jnp.einsum("nab,nb->na", _projections(basis, vectors), vectors)
        slope = pulled - jnp.sum(pulled * vectors, axis=1, keepdims=True) * vectors
        curvature = stiffness(basis, vectors) + 1e-4 * jnp.eye(vectors.shape[1], dtype=basis.dtype)
        return unit_rows(vectors + jnp.linalg.solve(curvature, slope[..., None])[..., 0])

    return jax.lax.fori_loop(0, _NEWTON_STEPS, step, vectors)


def _independent(basis: jax.Array, pool: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The vectors nearest the space that each add a direction to it, and their misses."""
    coordinates = _coordinates(basis, pool)
    misses = jnp.nan_to_num(jnp.abs(1 - jnp.sum(coordinates**2, axis=1)), nan=1)

    def choose(rest: jax.Array, slot: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        lengths = jnp.linalg.norm(rest, axis=1)
        # A vector that is nearer the space is also told from its copies more finely.
        new = lengths > jnp.minimum(_NEW, 30 * jnp.sqrt(misses + jnp.finfo(rest.dtype).eps))
        best, any_new = jnp.argmin(jnp.where(new, misses, 2)), new.any() & (slot < rank)
        direction = masked(rest[best], any_new) / nonzero(lengths[best])
        unfilled = (slot < rank).astype(misses.dtype)
        chosen = masked(pool[best], any_new), jnp.where(any_new, misses[best], unfilled)
        return rest - jnp.outer(rest @ direction, direction), chosen

    return jax.lax.scan(choose, jnp.nan_to_num(coordinates), jnp.arange(len(basis)))[1]
