"""Hermite moments M_j = mean(y He_j(x)) and their leading eigenvectors, with no d^j array."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled
from jaxrl_recover.inputs import Numbers, as_count, as_real, check_aligned
from jaxrl_recover.numerics.eigenpairs import (
    Eigenpairs,
    Operator,
    check_eigenpairs,
    follow_eigenpairs,
)
from jaxrl_recover.numerics.implicit import closure_converted, differentiable

_AXES = "abcd"
# Samples are summed in blocks whose intermediate products hold about this many numbers.
_BLOCK_ENTRIES = 2**22


def hermite_moment(
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    *factors: Numbers | None,
) -> Float[Array, "..."]:
    """Return the sample moment M_j(A_1, ..., A_j) of order j = len(factors), from 1 to 4.

    He_j(x) is a sum over the ways to pair up some of its j slots: each pair gives -I, and
    each slot left over gives x (Definition A.11, with three pairings in the last term of M_4).

    Args:
        x: Inputs, (n, d).
        y: Labels, (n,).
        factors: What each slot is contracted with: a vector (d,), which removes the slot;
            a matrix (d, r), which leaves an axis of size r; or None, which leaves it open.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> rr.numerics.hermite_moment(x, x[:, 0], None, jnp.eye(4, 2)).shape  # M_2 @ block
        (4, 2)

    References:
        Huang et al. (2021), Definition A.11.
    """
    check_aligned(x=x, y=y)
    arrays = [None if factor is None else as_real("factors", factor) for factor in factors]
    x = as_real("x", x)
    return _moment(x, as_real("y", y, x.dtype), arrays)


@compiled()
def _moment(
    x: Float[Array, "n d"], y: Float[Array, " n"], factors: list[jax.Array | None]
) -> jax.Array:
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
    """Yield every split of `slots` into disjoint pairs and singles."""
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
    """Return left^T right, where None stands for the identity."""
    if left is None:
        return jnp.eye(x.shape[1], dtype=x.dtype) if right is None else right
    return left.T if right is None else left.T @ right


def _weighted_outer_sum(weights: Float[Array, " n"], columns: list[jax.Array]) -> jax.Array:
    """Return the sum over samples of the weight times the outer product of that sample's rows."""
    output = _AXES[: len(columns)]
    formula = ",".join(["n", *(f"n{axis}" for axis in output)]) + f"->{output}"
    operands = [weights, *columns]
    widths = sorted(column.shape[1] for column in columns)
    size = max(1, at_once(_BLOCK_ENTRIES) // math.prod(widths[:-1]))
    blocks = len(weights) // size
    total = jnp.einsum(formula, *(operand[blocks * size :] for operand in operands))
    if blocks == 0:
        return total

    def add_block(index: jax.Array, partial: jax.Array) -> jax.Array:
        rows = [jax.lax.dynamic_slice_in_dim(operand, index * size, size) for operand in operands]
        return partial + jnp.einsum(formula, *rows)

    return jax.lax.fori_loop(0, blocks, add_block, total)


def power_iteration(
    key: jax.Array,
    operator: Operator,
    dim: int,
    rank: int,
    *,
    shifted: bool = False,
    tolerance: float | None = None,
    max_steps: int | jax.Array = 1000,
    dtype: DTypeLike = float,
) -> Eigenpairs:
    """Return the `rank` eigenpairs of largest magnitude, from products with thin blocks.

    `jax.grad` and `jax.jvp` work with respect to whatever `operator` holds or closes over. Where
    eigenvalues are equal, the span of their vectors has a derivative, and one that would tell them
    apart is NaN. Unless it converged, a derivative raises `RecoveryError`, or under `jit` is NaN.

    Args:
        key: Draws the starting block.
        operator: P. As a `jax.tree_util.Partial`, new data need no recompilation.
        dim: d.
        rank: How many pairs, at most d.
        shifted: Iterate C + P and C - P side by side, with C = 3 |P|, as lines 4 to 19 of
            Algorithm 7 do. Plain iteration finds the same pairs in fewer steps.
        tolerance: Stop once |P V - V diag(values)| is this fraction of the largest value.
            The default is 100 times the float type's resolution.
        max_steps: Stop here at the latest, with `converged` false.
        dtype: The float type of the blocks.

    Examples:
        >>> scales = jnp.array([[1.0], [-3.0], [2.0]])
        >>> pairs = rr.numerics.power_iteration(key, lambda block: scales * block, dim=3, rank=2)
        >>> [round(it, 3) for it in pairs.values.tolist()]
        [-3.0, 2.0]

    References:
        Huang et al. (2021), Algorithm 7.
    """
    dim, rank = as_count("dim", dim), as_count("rank", rank)
    if rank > dim:
        raise ValueError(f"rank must be at most dim = {dim}, got {rank}")
    start = jax.random.normal(key, (2 if shifted else 1, dim, rank), dtype)
    if tolerance is None:
        tolerance = 100 * float(jnp.finfo(start.dtype).eps)
    widest = jax.ShapeDtypeStruct((dim, min(len(start) * rank, dim)), start.dtype)

    def narrowed(operator: Operator) -> Operator:
        return Partial(_on_padded, operator, jnp.zeros((dim, widest.shape[1] - rank), widest.dtype))

    return differentiable(
        iterate_from,
        lambda pairs, operator, *_: follow_eigenpairs(pairs, narrowed(operator)),
        *(closure_converted(operator, widest), start, tolerance, max_steps),
        vet=lambda pairs, arguments, _: check_eigenpairs(pairs, narrowed(arguments[0])),
    )


def _on_padded(
    operator: Operator, padding: Float[Array, "d spare"], block: Float[Array, "d rank"]
) -> Float[Array, "d rank"]:
    """Apply a traced operator, which takes blocks of one width only, to a narrower block."""
    return operator(jnp.hstack([block, padding]))[:, : block.shape[1]]


@compiled()
def iterate_from(
    operator: Operator,
    start: Float[Array, "runs d rank"],
    tolerance: float,
    max_steps: int | jax.Array,
) -> Eigenpairs:
    """Run block power iteration from one given block, or its shifted form from two."""
    runs, _, rank = start.shape

    def step(state: tuple[jax.Array, Eigenpairs]) -> tuple[jax.Array, Eigenpairs]:
        blocks, previous = state
        # One basis for both runs, so that an eigenvector they share is counted once.
        basis = blocks[0] if runs == 1 else _orthonormal(jnp.hstack(list(blocks)))
        image = operator(basis).astype(basis.dtype)
        values, rotation = jnp.linalg.eigh(basis.T @ image)
        leading = jnp.argsort(-jnp.abs(values))[:rank]
        values, rotation = values[leading], rotation[:, leading]
        vectors, largest = basis @ rotation, jnp.abs(values[0])
        defect = jnp.linalg.norm(image @ rotation - vectors * values)
        pairs = Eigenpairs(values, vectors, previous.steps + 1, defect <= tolerance * largest)
        if runs == 1:
            return _orthonormal(image)[None], pairs
        directions = jnp.array([1, -1], basis.dtype)[:, None, None]
        return _orthonormal(3 * largest * blocks + directions * (image @ (basis.T @ blocks))), pairs

    def unfinished(state: tuple[jax.Array, Eigenpairs]) -> jax.Array:
        pairs = state[1]
        return ~pairs.converged & (pairs.steps < max_steps) & jnp.isfinite(pairs.values).all()

    nothing = Eigenpairs(
        jnp.zeros(rank, start.dtype), jnp.zeros_like(start[0]), jnp.int32(0), jnp.bool_(False)
    )
    return jax.lax.while_loop(unfinished, step, (_orthonormal(start), nothing))[1]


def _orthonormal(block: jax.Array) -> jax.Array:
    return jnp.linalg.qr(block)[0]
