"""The matrices u u^T that span a given space: the subspace power method (Kileel and Pereira).

Each u is a global maximum, on the unit sphere, of the length of u u^T's projection on the space.
There can be many more of them than u has entries.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import masked, nonzero, unit_rows

_NEW = 0.1  # The least distance of a new u u^T from the span of those chosen.


@dataclasses.dataclass(frozen=True)
class SubspacePowerSettings:
    """The tuning of `find_rank_ones`.

    Attributes:
        max_rounds: The most rounds of random starts.
        patience: It ends after this many rounds in a row without progress.
        deflated_steps: The power steps of a start in the part of the space that is unexplained.
        power_steps: Its further steps in the whole space.
        shift: The shift of those steps, which keeps them from swinging between two points.
        newton_steps: The Gauss-Newton steps that follow.
    """

    max_rounds: int = 24
    patience: int = 3
    deflated_steps: int = 10
    power_steps: int = 40
    shift: float = 0.1
    newton_steps: int = 4


_DEFAULTS = SubspacePowerSettings()


def most_rank_ones(dim: int) -> int:
    """Return the most generic matrices u u^T whose span holds no other such matrix."""
    return max(dim, math.comb(dim, 2))


def symmetric_matrices(triangles: Float[Array, "n entries"], dim: int) -> Float[Array, "n d d"]:
    """Build symmetric matrices from upper triangles with off-diagonal entries times sqrt(2)."""
    rows, columns = np.triu_indices(dim)
    places = np.zeros((dim, dim), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return triangles[:, places] * np.where(np.eye(dim), 1, 0.5**0.5).astype(triangles.dtype)


class _RankOneState(NamedTuple):
    vectors: Float[Array, "r d"]  # (r, d), with zeros where none is found yet.
    distances: Float[Array, " r"]  # Each one's squared distance from the space.
    idle: Int[Array, ""]
    rounds: Int[Array, ""]


@compiled("settings")
def find_rank_ones(
    key: jax.Array, basis: Float[Array, "r d d"], settings: SubspacePowerSettings = _DEFAULTS
) -> Float[Array, "r d"]:
    """Return the unit vectors u whose u u^T span an orthonormal basis, some of which may be 0."""
    count, dim, _ = basis.shape
    flat, resolution = basis.reshape(count, -1), jnp.finfo(basis.dtype).eps ** 0.5
    rank = jnp.sum(flat.any(axis=1))

    def one_round(state: _RankOneState) -> _RankOneState:
        # Starts first climb in the part of the space that the surest vectors leave unexplained.
        sure = state.distances <= 4 * jnp.sort(state.distances)[rank // 2] + resolution
        known = masked(_coordinates(basis, state.vectors), sure[:, None])
        rest = flat - jnp.linalg.pinv(known, rtol=_NEW / 100) @ known @ flat
        starts = jax.random.normal(jax.random.fold_in(key, state.rounds), (count, dim), flat.dtype)
        starts = _power_steps(
            rest.reshape(basis.shape), unit_rows(starts), settings.deflated_steps, 0.0
        )
        peaks = _power_steps(basis, starts, settings.power_steps, settings.shift)
        pool = jnp.vstack([state.vectors, _newton_steps(basis, peaks, settings.newton_steps)])
        vectors, distances = _independent(basis, pool, rank)
        gained = distances.sum() < 0.98 * state.distances.sum()
        return _RankOneState(
            vectors, distances, jnp.where(gained, 0, state.idle + 1), state.rounds + 1
        )

    def unfinished(state: _RankOneState) -> jax.Array:
        return (
            (state.distances.max() > resolution)
            & (state.idle < settings.patience)
            & (state.rounds < settings.max_rounds)
        )

    zero = jnp.int32(0)
    nothing = _RankOneState(
        jnp.zeros((count, dim), flat.dtype), jnp.ones(count, flat.dtype), zero, zero
    )
    return jax.lax.while_loop(unfinished, one_round, nothing).vectors


def _coordinates(basis: Float[Array, "r d d"], vectors: Float[Array, "n d"]) -> Float[Array, "n r"]:
    """Return the coordinates of each u u^T's projection on the basis."""
    squares = vectors[:, :, None] * vectors[:, None]
    return squares.reshape(len(vectors), -1) @ basis.reshape(len(basis), -1).T


def _projections(
    basis: Float[Array, "r d d"], vectors: Float[Array, "n d"]
) -> Float[Array, "n d d"]:
    return jnp.tensordot(_coordinates(basis, vectors), basis, 1)


def _power_steps(
    basis: Float[Array, "r d d"], vectors: Float[Array, "n d"], steps: int, shift: float
) -> Float[Array, "n d"]:
    """Take shifted power steps, which lengthen each u u^T's projection on the basis."""

    def step(_: jax.Array, vectors: jax.Array) -> jax.Array:
        pulled = jnp.einsum("nab,nb->na", _projections(basis, vectors), vectors)
        return unit_rows(pulled + shift * vectors)

    return jax.lax.fori_loop(0, steps, step, vectors)


def stiffness(basis: Float[Array, "r d d"], vectors: Float[Array, "n d"]) -> Float[Array, "n d d"]:
    """Return for each u the quadratic form of how fast u u^T leaves the space as u turns.

    Its eigenvalues are at most 1, and one is 0 if the space holds a whole curve of them.
    """
    moves = jnp.einsum("rab,nb->nra", basis, vectors)
    along = vectors[:, :, None] * vectors[:, None]
    moves -= moves @ along
    return jnp.eye(vectors.shape[1], dtype=basis.dtype) - 2 * moves.mT @ moves


def _newton_steps(
    basis: Float[Array, "r d d"], vectors: Float[Array, "n d"], steps: int
) -> Float[Array, "n d"]:
    """Take Gauss-Newton steps towards the space, since a crowded one makes power steps slow."""

    def step(_: jax.Array, vectors: jax.Array) -> jax.Array:
        pulled = jnp.einsum("nab,nb->na", _projections(basis, vectors), vectors)
        slope = pulled - jnp.sum(pulled * vectors, axis=1, keepdims=True) * vectors
        curvature = stiffness(basis, vectors) + 1e-4 * jnp.eye(vectors.shape[1], dtype=basis.dtype)
        return unit_rows(vectors + jnp.linalg.solve(curvature, slope[..., None])[..., 0])

    return jax.lax.fori_loop(0, steps, step, vectors)


def _independent(
    basis: Float[Array, "r d d"], pool: Float[Array, "n d"], rank: jax.Array
) -> tuple[Float[Array, "r d"], Float[Array, " r"]]:
    """Return the independent vectors that are nearest the space, and their squared distances."""
    coordinates = _coordinates(basis, pool)
    distances = jnp.nan_to_num(jnp.abs(1 - jnp.sum(coordinates**2, axis=1)), nan=1)

    def choose(rest: jax.Array, slot: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        lengths = jnp.linalg.norm(rest, axis=1)
        # A vector that is nearer the space is also told from its copies more finely.
        new = lengths > jnp.minimum(_NEW, 30 * jnp.sqrt(distances + jnp.finfo(rest.dtype).eps))
        best, any_new = jnp.argmin(jnp.where(new, distances, 2)), new.any() & (slot < rank)
        direction = masked(rest[best], any_new) / nonzero(lengths[best])
        unfilled = (slot < rank).astype(distances.dtype)
        chosen = masked(pool[best], any_new), jnp.where(any_new, distances[best], unfilled)
        return rest - jnp.outer(rest @ direction, direction), chosen

    return jax.lax.scan(choose, jnp.nan_to_num(coordinates), jnp.arange(len(basis)))[1]
