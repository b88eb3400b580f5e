"""What the structured models share: each is a polynomial in a few linear forms of its input."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.inputs import as_floats, as_numbers
from jaxrl_recover.tracing import replace


def as_rows(name: str, value: Any) -> jax.Array:
    rows = as_floats(name, value)
    if rows.ndim != 2 or 0 in rows.shape:
        raise ValueError(f"{name} must have shape (k, d), one row a direction, got {rows.shape}")
    return rows


def as_shaped(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    array = as_floats(name, value).astype(dtype)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def linear_forms(rows: jax.Array, x: Any) -> jax.Array:
    """rows @ x for a user's inputs (..., d), as (..., k)."""
    x = jnp.asarray(as_numbers("x", x))
    if rows.ndim != 2:
        raise ValueError("this model is a batch of polynomials: call it under jax.vmap")
    if x.shape[-1:] != rows.shape[1:]:
        raise ValueError(f"x must have shape (..., {rows.shape[1]}), got {x.shape}")
    return jnp.matmul(x, rows.T, precision="highest")


def substituted(model: Any, matrix: jax.Array) -> Any:
    """x -> model(matrix @ x)."""
    return replace(model, directions=jnp.matmul(model.directions, matrix, precision="highest"))


def check_comparable(rows: jax.Array, reference_rows: jax.Array) -> None:
    if rows.ndim != 2 or rows.shape[1:] != reference_rows.shape[1:]:
        raise ValueError(
            "model and reference must be single polynomials on inputs of one length, "
            f"got directions of shapes {rows.shape} and {reference_rows.shape}"
        )
