"""Decomposition of a symmetric tensor whose factors need not be orthogonal.

The method is that of Kuleshov, Chaganty and Liang, "Tensor Factorization via Matrix
Factorization" (2015): random projections, joint diagonalisation, and a plug-in round.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, gram_inverse, nonzero, rms, take, unit_rows
from jaxrl_recover.numerics.joint_diagonal import joint_diagonalize
from jaxrl_recover.tracing import compiled

_STARTS = 4


class Components(NamedTuple):
    """T is about sum_i weights[i] factors[i]^(x order). `residual` is relative to |T|."""

    weights: jax.Array
    factors: jax.Array
    residual: jax.Array


@compiled("rank")
def decompose_symmetric(key: jax.Array, tensor: jax.Array, rank: int) -> Components:
    """Signed `weights` (rank,) and unit `factors` (rank, d) of a tensor of order 3 or 4.

    The factors must be linearly independent, so `rank` is at most d. They come by falling
    magnitude of their weights.
    """
    check_tensor(tensor, rank)
    scale = nonzero(rms(tensor))
    tensor = tensor / scale
    unfolded = tensor.reshape(len(tensor), -1)
    subspace = jnp.linalg.eigh(unfolded @ unfolded.T)[1][:, -rank:]
    core = tensor
    for _ in range(tensor.ndim):
        core = jnp.tensordot(core, subspace, axes=(0, 0))

    attempts = jax.vmap(_factorize, (0, None))(jax.random.split(key, _STARTS), core)
    best = take(attempts, jnp.argmin(jnp.nan_to_num(attempts.residual, nan=jnp.inf)))
    weights, factors, residual = fit_weights(tensor, best.factors @ subspace.T)
    order = jnp.argsort(-jnp.abs(weights))
    return Components(scale * weights[order], factors[order], residual)


def check_tensor(tensor: jax.Array, rank: int) -> None:
    if tensor.ndim not in (3, 4) or len(set(tensor.shape)) != 1:
        raise ValueError(f"tensor must be (d, d, d) or (d, d, d, d), got shape {tensor.shape}")
    if not 1 <= rank <= len(tensor):
        raise ValueError(f"rank must be from 1 to d = {len(tensor)}, got {rank}")


def row_powers(rows: jax.Array, power: int) -> jax.Array:
    """Each row's outer power, flattened: (m, d) -> (m, d**power)."""
    result = rows
    for _ in range(power - 1):
        result = (result[:, :, None] * rows[:, None, :]).reshape(len(rows), -1)
    return result


def compose(weights: jax.Array, factors: jax.Array, order: int) -> jax.Array:
    """The tensor sum_i weights[i] factors[i]^(x order)."""
    flat = (weights[:, None] * row_powers(factors, order - 2)).T @ row_powers(factors, 2)
    return flat.reshape(factors.shape[1:] * order)


def project(tensor: jax.Array, directions: jax.Array) -> jax.Array:
    """The matrices T(I, I, u, ..., u), one for each row u of `directions`."""
    dim = len(tensor)
    flat = row_powers(directions, tensor.ndim - 2) @ tensor.reshape(-1, dim * dim)
    return flat.reshape(-1, dim, dim)


def fit_weights(tensor: jax.Array, factors: jax.Array) -> Components:
    """The least-squares weights of given unit factors."""
    inverse = gram_inverse((factors @ factors.T) ** tensor.ndim)
    weights, remainder = jnp.zeros(len(factors), tensor.dtype), tensor
    for _ in range(2):  # The second pass removes the ridge's bias.
        overlaps = jnp.einsum("iab,ia,ib->i", project(remainder, factors), factors, factors)
        weights = weights + inverse @ overlaps
        remainder = tensor - compose(weights, factors, tensor.ndim)
    return Components(weights, factors, rms(remainder) / nonzero(rms(tensor)))


def _factorize(key: jax.Array, core: jax.Array) -> Components:
    rank = len(core)
    projections = project(core, unit_rows(jax.random.normal(key, (4 * rank + 8, rank), core.dtype)))
    duals = joint_diagonalize(projections, jnp.linalg.eigh(projections[0])[1].T)
    first = fit_weights(core, unit_rows(jnp.linalg.inv(duals).T))
    # Plug-in round: projecting on a dual vector isolates one factor, which widens every gap.
    duals = joint_diagonalize(project(core, duals), duals)
    second = fit_weights(core, unit_rows(jnp.linalg.inv(duals).T))
    return choose(second.residual <= first.residual, second, first)
