"""Decomposition of a symmetric tensor whose factors need not be orthogonal.

The method is that of Kuleshov, Chaganty and Liang, "Tensor Factorization via Matrix
Factorization" (2015): random projections, joint diagonalisation, and a plug-in round. With more
terms than dimensions, it is the subspace power method.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import (
    choose,
    gram_inverse,
    masked,
    nonzero,
    rms,
    take,
    unit_rows,
)
from jaxrl_recover.numerics.rank_ones import find_rank_ones, most_rank_ones, symmetric_matrices

_MAX_UPDATE = 0.9  # Below 1, so that I + update stays invertible.

# Alexander and Hirschowitz: above degree 2, only these (d, degree, terms) fall short, by one.
_DEFECTIVE = {(3, 4, 5), (4, 4, 9), (5, 4, 14), (5, 3, 7)}


def joint_diagonalize(
    matrices: Float[Array, "count k k"], start: Float[Array, "k k"], max_sweeps: int = 100
) -> Float[Array, "k k"]:
    """Return B with unit rows such that B M B^T is nearly diagonal for each of the matrices M.

    Each sweep writes B M B^T = (I + E) D (I + E)^T to first order in E. That leaves a 2 x 2
    least-squares problem for each pair (E_ij, E_ji), and convergence is quadratic when an
    exact answer exists. The matrices may be indefinite.
    """
    identity = jnp.eye(len(start), dtype=start.dtype)
    resolution = jnp.finfo(start.dtype).eps
    matrices = matrices / nonzero(jnp.max(jnp.abs(matrices)))

    def sweep(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        basis, _, count = state
        rotated = basis @ matrices @ basis.T
        diagonals = jnp.diagonal(rotated, axis1=1, axis2=2)
        overlap = diagonals.T @ diagonals
        energy = jnp.diag(overlap) * (1 + 10 * resolution) + resolution * jnp.max(overlap)
        pull = jnp.einsum("lij,lj->ij", rotated, diagonals)
        determinant = jnp.outer(energy, energy) - overlap**2
        update = (energy[:, None] * pull - overlap * pull.T) / nonzero(determinant) * (1 - identity)
        size = jnp.linalg.norm(update)
        # Limit each pair by itself first, so that one degenerate pair cannot freeze the rest.
        update = update / jnp.maximum(1, jnp.hypot(update, update.T) / _MAX_UPDATE)
        square = update.T @ update
        spectral_bound = jnp.linalg.norm(square @ square) ** 0.25
        update = update / jnp.maximum(1, spectral_bound / _MAX_UPDATE)
        return unit_rows(jnp.linalg.solve(identity + update, basis)), size, count + 1

    first: tuple[jax.Array, ...] = (unit_rows(start), jnp.ones((), start.dtype), jnp.int32(0))
    return jax.lax.while_loop(
        lambda state: (state[1] > jnp.sqrt(resolution)) & (state[2] < max_sweeps),
        sweep,
        first,
    )[0]


def power_sum_dimension(d: int, degree: int, terms: int) -> int:
    """Return the dimension of the set of sums of so many powers of linear forms in d variables."""
    if degree == 2:
        rank = min(terms, d)
        return rank * d - math.comb(rank, 2)
    return min(terms * d, math.comb(d + degree - 1, degree)) - ((d, degree, terms) in _DEFECTIVE)


class Components(NamedTuple):
    """The terms of T = sum_i weights[i] factors[i]^(x order), and the residual relative to |T|.

    Examples:
        >>> tensor = jnp.zeros((3, 3, 3)).at[0, 0, 0].set(2).at[1, 1, 1].set(-1)
        >>> [part.shape for part in rr.numerics.decompose_symmetric(key, tensor, 2)]
        [(2,), (2, 3), ()]
    """

    weights: Float[Array, " rank"]
    factors: Float[Array, "rank d"]
    residual: Float[Array, ""]


@compiled("rank")
def decompose_symmetric(key: jax.Array, tensor: Real[Array, "d d d *d4"], rank: int) -> Components:
    """Return the signed weights and the unit factors of a symmetric tensor of order 3 or 4.

    With `rank` at most d, the factors must be linearly independent. At order 4 it may be up to
    d (d - 1) / 2, for generic factors. They come by falling magnitude of their weights.

    Examples:
        >>> tensor = jnp.zeros((3, 3, 3)).at[0, 0, 0].set(2).at[1, 1, 1].set(-1)
        >>> bool(rr.numerics.decompose_symmetric(key, tensor, 2).residual < 1e-5)
        True

    References:
        Kuleshov, Chaganty and Liang, "Tensor Factorization via Matrix Factorization" (2015).
    """
    check_tensor(tensor, rank)
    scale = nonzero(rms(tensor))
    tensor = tensor / scale
    find = _independent_factors if rank <= len(tensor) else _overcomplete_factors
    weights, factors, residual = fit_weights(tensor, find(key, tensor, rank))
    order = jnp.argsort(-jnp.abs(weights))
    return Components(scale * weights[order], factors[order], residual)


def _independent_factors(
    key: jax.Array, tensor: jax.Array, rank: int, starts: int = 4
) -> Float[Array, "rank d"]:
    """Return at most d factors, by joint diagonalisation within the tensor's leading subspace."""
    unfolded = tensor.reshape(len(tensor), -1)
    subspace = jnp.linalg.eigh(unfolded @ unfolded.T)[1][:, -rank:]
    core = tensor
    for _ in range(tensor.ndim):
        core = jnp.tensordot(core, subspace, axes=(0, 0))

    attempts = jax.vmap(_factorize, (0, None))(jax.random.split(key, starts), core)
    best = take(attempts, jnp.argmin(jnp.nan_to_num(attempts.residual, nan=jnp.inf)))
    return best.factors @ subspace.T


def _overcomplete_factors(key: jax.Array, tensor: jax.Array, rank: int) -> Float[Array, "rank d"]:
    """Return more than d factors, whose outer squares span the range of the tensor as a matrix."""
    dim = len(tensor)
    rows, columns = np.triu_indices(dim)
    sizes = jnp.asarray(np.where(rows == columns, 1, 2**0.5), tensor.dtype)
    values, vectors = jnp.linalg.eigh(
        tensor[rows, columns][:, rows, columns] * jnp.outer(sizes, sizes)
    )
    kept = jnp.argsort(-jnp.abs(values))[:rank]
    real = jnp.abs(values[kept]) > 8 * dim * jnp.finfo(tensor.dtype).eps * jnp.abs(values).max()
    return find_rank_ones(key, symmetric_matrices(masked(vectors.T[kept], real[:, None]), dim))


def check_tensor(tensor: jax.Array | np.ndarray, rank: int) -> None:
    if tensor.ndim not in (3, 4) or len(set(tensor.shape)) != 1:
        raise ValueError(f"tensor must be (d, d, d) or (d, d, d, d), got shape {tensor.shape}")
    if not 1 <= rank <= most_terms(tensor):
        limit = "d" if most_terms(tensor) == len(tensor) else "d (d - 1) / 2"
        remedy = ". More terms than that need a tensor of order 4" * (rank > 1 and tensor.ndim == 3)
        raise ValueError(
            f"rank must be from 1 to {limit} = {most_terms(tensor)}, got {rank}{remedy}"
        )


def most_terms(tensor: jax.Array | np.ndarray) -> int:
    """Return the highest rank at which a tensor of this shape can be decomposed."""
    return len(tensor) if tensor.ndim == 3 else most_rank_ones(len(tensor))


def row_powers(rows: Float[Array, "m d"], power: int) -> Float[Array, "m entries"]:
    """Return each row's outer power, flattened to d**power entries."""
    result = rows
    for _ in range(power - 1):
        result = (result[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)
    return result


def compose(
    weights: Float[Array, " rank"], factors: Float[Array, "rank d"], order: int
) -> Float[Array, "d d ..."]:
    """Return the tensor sum_i weights[i] factors[i]^(x order)."""
    flat = (weights[:, None] * row_powers(factors, order - 2)).T @ row_powers(factors, 2)
    return flat.reshape(factors.shape[1:] * order)


def project(tensor: jax.Array, directions: Float[Array, "m d"]) -> Float[Array, "m d d"]:
    """Return the matrices T(I, I, u, ..., u), one for each row u of `directions`."""
    dim = len(tensor)
    flat = row_powers(directions, tensor.ndim - 2) @ tensor.reshape(-1, dim * dim)
    return flat.reshape(-1, dim, dim)


def fit_weights(tensor: jax.Array, factors: Float[Array, "rank d"]) -> Components:
    """Return the terms with these unit factors and with least-squares weights."""
    inverse = gram_inverse((factors @ factors.T) ** tensor.ndim)
    weights, remainder = jnp.zeros(len(factors), tensor.dtype), tensor
    for _ in range(2):  # The second pass removes the ridge's bias.
        overlaps = jnp.einsum("iab,ia,ib->i", project(remainder, factors), factors, factors)
        weights = weights + inverse @ overlaps
        remainder = tensor - compose(weights, factors, tensor.ndim)
    return Components(weights, factors, rms(remainder) / nonzero(rms(tensor)))


def _factorize(key: jax.Array, core: jax.Array) -> Components:
    """Decompose a tensor of full rank from one set of random projections."""
    rank = len(core)
    projections = project(core, unit_rows(jax.random.normal(key, (4 * rank + 8, rank), core.dtype)))
    duals = joint_diagonalize(projections, jnp.linalg.eigh(projections[0])[1].T)
    first = fit_weights(core, unit_rows(jnp.linalg.inv(duals).T))
    # Plug-in round: projecting on a dual vector isolates one factor, which widens every gap.
    duals = joint_diagonalize(project(core, duals), duals)
    second = fit_weights(core, unit_rows(jnp.linalg.inv(duals).T))
    return choose(second.residual <= first.residual, second, first)
