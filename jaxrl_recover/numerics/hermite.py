"""Hermite moments M_j = mean(y He_j(x)), contracted without forming a d^j array."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxrl_recover.tracing import compiled

_AXES = "abcd"
# Samples are summed in blocks whose intermediate products hold about this many numbers.
_BLOCK_ENTRIES = 2**22


@compiled()
def hermite_moment(x: jax.Array, y: jax.Array, *factors: jax.Array | None) -> jax.Array:
    """The sample moment M_j(A_1, ..., A_j) of order j = len(factors), from 1 to 4.

    He_j(x) is a sum over the ways to pair up some of its j slots: each pair gives -I, and
    each slot left over gives x (Definition A.11, with three pairings in the last term of M_4).

    Args:
        x: Inputs, (n, d).
        y: Labels, (n,).
        factors: What each slot is contracted with: a vector (d,), which removes the slot;
            a matrix (d, r), which leaves an axis of size r; or None, which leaves it open.

    Example:
        `hermite_moment(x, y, None, block)` is M_2 @ block, in O(n d r).
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    if not 1 <= len(factors) <= len(_AXES):
        raise ValueError(f"factors must be 1 to 4 in number, one a slot; got {len(factors)}")
    if x.ndim != 2 or y.shape != x.shape[:1]:
        raise ValueError(f"x must be (n, d) and y (n,), got {x.shape} and {y.shape}")
    count, dim = x.shape
    for factor in factors:
        if factor is not None and (factor.ndim not in (1, 2) or len(factor) != dim):
            raise ValueError(f"factors must be ({dim},), ({dim}, r) or None, got {factor.shape}")

    matrices = [None if factor is None else factor.reshape(dim, -1) for factor in factors]
    projections = [x if matrix is None else x @ matrix for matrix in matrices]
    slots = list(range(len(factors)))
    terms = []
    for pairs, singles in _partial_pairings(slots):
        operands = [_weighted_outer_sum(y, [projections[slot] for slot in singles]) / count]
        operands += [-_overlap(matrices[a], matrices[b], x) for a, b in pairs]
        formula = ",".join(_axes(group) for group in (singles, *pairs))
        terms.append(jnp.einsum(f"{formula}->{_axes(slots)}", *operands))
    vectors = [slot for slot, factor in enumerate(factors) if getattr(factor, "ndim", 2) == 1]
    return jnp.squeeze(sum(terms[1:], terms[0]), vectors)


def _axes(slots: list[int]) -> str:
    return "".join(_AXES[slot] for slot in slots)


def _partial_pairings(slots: list[int]) -> Iterator[tuple[list[list[int]], list[int]]]:
    """Every split of `slots` into disjoint pairs and singles."""
    if not slots:
        yield [], []
        return
    first, *rest = slots
    for pairs, singles in _partial_pairings(rest):
        yield pairs, [first, *singles]
    for partner in rest:
        for pairs, singles in _partial_pairings([slot for slot in rest if slot != partner]):
            yield [[first, partner], *pairs], singles


def _overlap(left: jax.Array | None, right: jax.Array | None, x: jax.Array) -> jax.Array:
    """left^T right, where None is the identity."""
    if left is None:
        return jnp.eye(x.shape[1], dtype=x.dtype) if right is None else right
    return left.T if right is None else left.T @ right


def _weighted_outer_sum(weights: jax.Array, columns: list[jax.Array]) -> jax.Array:
    """The sum over samples of weight times the outer product of that sample's rows."""
    output = _AXES[: len(columns)]
    formula = ",".join(["n", *(f"n{axis}" for axis in output)]) + f"->{output}"
    operands = [weights, *columns]
    widths = sorted(column.shape[1] for column in columns)
    size = max(1, _BLOCK_ENTRIES // math.prod(widths[:-1]))
    blocks = len(weights) // size
    total = jnp.einsum(formula, *(operand[blocks * size :] for operand in operands))
    if blocks == 0:
        return total

    def add_block(index: jax.Array, partial: jax.Array) -> jax.Array:
        rows = [jax.lax.dynamic_slice_in_dim(operand, index * size, size) for operand in operands]
        return partial + jnp.einsum(formula, *rows)

    return jax.lax.fori_loop(0, blocks, add_block, total)
