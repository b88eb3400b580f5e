"""SOAP, which is Adam in the eigenbases of each weight matrix's gradients.

The entries of a state are often nearly collinear, as along a pipeline, and plain Adam crawls there.
See Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import PyTree

_LONGEST_SIDE = 2048  # A longer one keeps its own axes, since an eigenbasis would cost too much.
_EPSILON = 1e-12


class _Side(NamedTuple):
    """The rows or the columns of a matrix."""

    covariance: jax.Array
    basis: jax.Array


class _Moments(NamedTuple):
    rows: _Side | None
    columns: _Side | None
    first: jax.Array
    second: jax.Array  # In the eigenbases.


def scale_by_soap(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    """Return the transformation, for a pytree of matrices."""

    def init(weights: PyTree) -> PyTree:
        def side(size: int, dtype: jnp.dtype) -> _Side | None:
            if not 1 < size <= _LONGEST_SIDE:
                return None
            return _Side(jnp.zeros((size, size), dtype), jnp.eye(size, dtype=dtype))

        def moments(matrix: jax.Array) -> _Moments:
            rows, columns = (side(size, matrix.dtype) for size in matrix.shape)
            return _Moments(rows, columns, jnp.zeros_like(matrix), jnp.zeros_like(matrix))

        return jnp.zeros((), jnp.int32), jax.tree.map(moments, weights)

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        structure: PyTree = jax.tree.structure(gradients)
        count, leaves = state[0] + 1, jax.tree.leaves(gradients)
        steps, moments = [], []
        for gradient, old in zip(leaves, structure.flatten_up_to(state[1]), strict=True):
            first = optax.tree.update_moment(gradient, old.first, b1, 1)
            second = optax.tree.update_moment(_rotate(old, gradient), old.second, b2, 2)
            age = count.astype(gradient.dtype)
            size = jnp.sqrt(optax.tree.bias_correction(second, b2, age)) + _EPSILON
            step = _rotate(old, optax.tree.bias_correction(first, b1, age)) / size
            # Just after the bases have turned, the second moments may be far too small.
            steps.append(_rotate(old, jnp.clip(step, -1, 1), back=True))
            rows, columns = (
                side and _followed(side, matrix, b2, count)
                for side, matrix in ((old.rows, gradient), (old.columns, gradient.T))
            )
            moments.append(_Moments(rows, columns, first, second))
        return structure.unflatten(steps), (count, structure.unflatten(moments))

    return optax.GradientTransformation(init, update)


def _rotate(moments: _Moments, matrix: jax.Array, back: bool = False) -> jax.Array:
    if moments.rows is not None:
        matrix = (moments.rows.basis if back else moments.rows.basis.T) @ matrix
    if moments.columns is not None:
        matrix = matrix @ (moments.columns.basis.T if back else moments.columns.basis)
    return matrix


def _followed(side: _Side, gradient: jax.Array, decay: float, count: jax.Array) -> _Side:
    """Take in a gradient whose rows are this side, and now and then find the basis again."""
    covariance = decay * side.covariance + (1 - decay) * gradient @ gradient.T
    due = count % max(10, len(covariance) // 16) == 0
    basis = jax.lax.cond(due, lambda: jnp.linalg.eigh(covariance)[1], lambda: side.basis)
    return _Side(covariance, basis)
