"""SOAP, which is Adam in the eigenbases of each weight matrix's gradients.

The entries of a state are often nearly collinear, as along a pipeline, and plain Adam crawls there.
See Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree

_LONGEST_SIDE = 2048  # A longer one keeps its own axes, since an eigenbasis would cost too much.
_EPSILON = 1e-12


class _Side(NamedTuple):
    """The covariance of a gradient's rows or of its columns, and that matrix's eigenbasis."""

    covariance: Float[Array, "size size"]
    basis: Float[Array, "size size"]


class _Moments(NamedTuple):
    """Adam's moments for one matrix. The second moment is kept in the eigenbases."""

    rows: _Side | None
    columns: _Side | None
    first: Float[Array, "rows columns"]
    second: Float[Array, "rows columns"]


def scale_by_soap(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    """Return SOAP as an optax transformation of a pytree of matrices."""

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
                side and _update_side(side, matrix, b2, count)
                for side, matrix in ((old.rows, gradient), (old.columns, gradient.T))
            )
            moments.append(_Moments(rows, columns, first, second))
        return structure.unflatten(steps), (count, structure.unflatten(moments))

    return optax.GradientTransformation(init, update)


def _rotate(
    moments: _Moments, matrix: Float[Array, "rows columns"], back: bool = False
) -> Float[Array, "rows columns"]:
    """Return the matrix in the eigenbases, or with `back` in its own axes again."""
    if moments.rows is not None:
        matrix = (moments.rows.basis if back else moments.rows.basis.T) @ matrix
    if moments.columns is not None:
        matrix = matrix @ (moments.columns.basis.T if back else moments.columns.basis)
    return matrix


def _update_side(
    side: _Side, gradient: Float[Array, "size other"], decay: float, count: Int[Array, ""]
) -> _Side:
    """Take in a gradient whose rows are this side, and now and then find the basis again."""
    covariance = decay * side.covariance + (1 - decay) * gradient @ gradient.T
    due = count % max(10, len(covariance) // 16) == 0
    return _refresh_basis(due, _Side(covariance, side.basis))


@custom_vmap
def _refresh_basis(due: Bool[Array, ""], side: _Side) -> _Side:
    """Return the side with the eigenbasis of its covariance, if that is due."""
    basis = jax.lax.cond(due, lambda: jnp.linalg.eigh(side.covariance)[1], lambda: side.basis)
    return side._replace(basis=basis)


@_refresh_basis.def_vmap
def _refresh_bases(count: int, mapped: PyTree, *arguments: PyTree) -> tuple[_Side, PyTree]:
    """Refresh a batch of sides. Plain `vmap` would find every eigenbasis at every update.

    A CPU takes the matrices in turn. There, a batched `eigh` holds one of XLA's threads while it
    waits for the others, so a few at once hold them all, and the program never ends.
    """
    due, sides = jax.tree.map(
        lambda leaf, is_mapped: leaf if is_mapped else jnp.broadcast_to(leaf, (count, *leaf.shape)),
        list(arguments),
        list(mapped),
    )

    def in_turn() -> jax.Array:
        return jax.lax.map(lambda pair: _refresh_basis(*pair).basis, (due, sides))

    def together() -> jax.Array:
        return jnp.where(due[:, None, None], jnp.linalg.eigh(sides.covariance)[1], sides.basis)

    def refreshed() -> jax.Array:
        return jax.lax.platform_dependent(cpu=in_turn, default=together)

    bases = jax.lax.cond(due.any(), refreshed, lambda: sides.basis)
    return sides._replace(basis=bases), jax.tree.map(lambda _: True, sides)
