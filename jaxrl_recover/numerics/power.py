"""Block power iteration for the eigenpairs of largest magnitude of a symmetric operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.inputs import as_count
from jaxrl_recover.tracing import as_pytree, compiled

Operator = Callable[[jax.Array], jax.Array]
"""Multiplies a block (d, r) by a symmetric d x d matrix that need not exist."""


class Eigenpairs(NamedTuple):
    """`values` (rank,) by falling magnitude, and orthonormal `vectors` (d, rank)."""

    values: jax.Array
    vectors: jax.Array
    steps: jax.Array
    converged: jax.Array


def power_iteration(
    key: jax.Array,
    operator: Operator,
    dim: int,
    rank: int,
    *,
    shifted: bool = False,
    tolerance: float | None = None,
    max_steps: int | jax.Array = 1000,
    dtype: Any = float,
) -> Eigenpairs:
    """The `rank` eigenpairs of largest magnitude, from products with thin blocks.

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
    """
    dim, rank = as_count("dim", dim), as_count("rank", rank)
    if rank > dim:
        raise ValueError(f"rank must be at most dim = {dim}, got {rank}")
    start = jax.random.normal(key, (2 if shifted else 1, dim, rank), dtype)
    if tolerance is None:
        tolerance = 100 * float(jnp.finfo(start.dtype).eps)
    return _iterate(as_pytree(operator), start, tolerance, max_steps)


@compiled()
def _iterate(
    operator: Operator, start: jax.Array, tolerance: float, max_steps: int | jax.Array
) -> Eigenpairs:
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
