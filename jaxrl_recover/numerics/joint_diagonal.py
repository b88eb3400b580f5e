"""Non-orthogonal joint diagonalisation of symmetric matrices."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, unit_rows

_MAX_SWEEPS = 100
_MAX_UPDATE = 0.9  # Below 1, so that I + update stays invertible.


def joint_diagonalize(matrices: jax.Array, start: jax.Array) -> jax.Array:
    """B with unit rows such that every B M B^T is nearly diagonal, for `matrices` (L, k, k).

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
        lambda state: (state[1] > jnp.sqrt(resolution)) & (state[2] < _MAX_SWEEPS),
        sweep,
        first,
    )[0]
