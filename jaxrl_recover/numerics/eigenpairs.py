"""The leading eigenpairs of a symmetric operator, and how they move with it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import fixed_probes, nonzero, rms, sign
from jaxrl_recover.numerics.implicit import VectorMap, require, root
from jaxrl_recover.numerics.krylov import conjugate_gradients

Operator = Callable[[jax.Array], jax.Array]
"""Multiplies a block (d, r) by a symmetric d x d matrix that need not exist."""


class Eigenpairs(NamedTuple):
    """Eigenvalues in order of falling magnitude, and their orthonormal vectors as columns.

    Examples:
        >>> scales = jnp.array([[1.0], [-3.0], [2.0]])
        >>> pairs = rr.numerics.power_iteration(key, lambda block: scales * block, dim=3, rank=2)
        >>> pairs.vectors.shape, bool(pairs.converged)
        ((3, 2), True)
    """

    values: Float[Array, " rank"]
    vectors: Float[Array, "d rank"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]


@compiled()
def follow_eigenpairs(pairs: Eigenpairs, operator: Operator) -> Eigenpairs:
    """Return the pairs as a function of the operator's leaves.

    Vectors of equal eigenvalues are one basis among many, and do not turn within their span.
    Those eigenvalues have no derivative apart from each other, so one that needs it is NaN.
    """
    known = jnp.vstack([pairs.vectors, pairs.values]).ravel()
    conditions = Partial(_conditions, operator, pairs.values)
    found = root(conditions, known, Partial(_solve, operator, pairs)).reshape(-1, len(pairs.values))
    return pairs._replace(values=found[-1], vectors=found[:-1])


def check_eigenpairs(pairs: Eigenpairs, operator: Operator) -> jax.Array:
    """Return whether the pairs have a derivative, or if they are known not to, raise."""
    converged = require(pairs.converged, lambda: "power_iteration did not converge.")
    cut = "An eigenvalue that was left out equals one that was kept. Give another rank."
    return converged & require(_has_gap(operator, pairs), lambda: cut)


@compiled()
def _has_gap(operator: Operator, pairs: Eigenpairs) -> Bool[Array, ""]:
    """Return whether every eigenvalue that was left out differs from those that were kept."""
    probes = fixed_probes(pairs.vectors.shape, pairs.vectors.dtype)
    response = _solve_outside_span(operator, pairs, probes)
    return rms(response) * _least_gap(pairs.values) < 1


def _least_gap(values: Float[Array, " rank"]) -> Float[Array, ""]:
    """Return the distance within which two eigenvalues count as equal."""
    return jnp.finfo(values.dtype).eps ** 0.6 * jnp.abs(values[0])


def _conditions(
    operator: Operator, like: Float[Array, " rank"], unknowns: Float[Array, " size"]
) -> Float[Array, " size"]:
    """Return the defects of P v = value v and |v| = 1, in a form whose Jacobian is symmetric."""
    table = unknowns.reshape(-1, len(like))
    vectors, values = table[:-1], table[-1]
    defects = operator(vectors).astype(like.dtype) - vectors * values
    return jnp.vstack([defects, (1 - jnp.sum(vectors**2, axis=0)) / 2]).ravel()


def _solve(
    operator: Operator, pairs: Eigenpairs, _: VectorMap, target: Float[Array, " size"]
) -> Float[Array, " size"]:
    """Invert the Jacobian of the eigenvalue conditions, by first-order perturbation theory."""
    (values, vectors), table = pairs[:2], target.reshape(-1, len(pairs.values))
    defects, stretches = table[:-1], table[-1]
    couplings, gaps = vectors.T @ defects, values[:, None] - values
    equal = jnp.abs(gaps) <= _least_gap(values)

    def splits(matrix: jax.Array) -> jax.Array:
        """Return whether the matrix tells each eigenvalue from those that equal it."""
        diagonal = jnp.diag(matrix)
        uneven = jnp.abs(matrix - jnp.diag(diagonal)) + jnp.abs(diagonal[:, None] - diagonal)
        margin = jnp.finfo(values.dtype).eps ** 0.5 * jnp.abs(matrix).max()
        return jnp.any(equal & (uneven > margin), axis=0)

    rotations = jnp.where(equal, 0, couplings / nonzero(gaps)) - jnp.diag(stretches)
    moves = vectors @ rotations + _solve_outside_span(operator, pairs, defects)
    # The solve is its own transpose, and going backwards the eigenvalues' weights are `stretches`.
    moves = jnp.where(splits(jnp.diag(stretches)), jnp.nan, moves)
    return jnp.vstack([moves, jnp.where(splits(couplings), jnp.nan, -jnp.diag(couplings))]).ravel()


def _solve_outside_span(
    operator: Operator, pairs: Eigenpairs, block: Float[Array, "d rank"]
) -> Float[Array, "d rank"]:
    """Solve (P - value) z = column for each pair, outside the span of the pairs' vectors."""
    values, vectors, *_ = pairs
    unit, sizes = nonzero(jnp.abs(values[0])), nonzero(rms(block, axis=0))

    def outside(block: jax.Array) -> jax.Array:
        return block - vectors @ (vectors.T @ block)

    def shifted(block: jax.Array) -> jax.Array:
        image = operator(outside(block)).astype(block.dtype)
        return (block * values - outside(image)) * sign(values) / unit

    solution = conjugate_gradients(shifted, outside(block / sizes), scale=1.0)
    return -outside(solution) * sign(values) * sizes / unit
