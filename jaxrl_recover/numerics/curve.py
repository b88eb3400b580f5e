"""Convergence curves: a solver's residual at each step, in an array of fixed length.

The first steps have a slot each. Later ones share slots, which lie evenly on a logarithmic scale.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

_SINGLE, _SLOTS, _PER_DOUBLING = 64, 128, 8

STEPS = np.ceil(_SINGLE * 2 ** (np.arange(-_SINGLE, _SLOTS - _SINGLE) / _PER_DOUBLING)).astype(int)
"""The first step of each slot."""
STEPS[:_SINGLE] = range(_SINGLE)


def blank_curve(dtype: DTypeLike) -> Any:
    """Return a curve of no steps: NaN in every slot. It is NumPy's, which compiles nothing."""
    return np.full(_SLOTS, jnp.nan, dtype)


def extend_curve(
    curve: Float[Array, "*stages slots"], step: ArrayLike, residual: ArrayLike
) -> Float[Array, "*stages slots"]:
    """Return the curve with the residual after `step` steps."""
    slot = jnp.sum(STEPS.astype(np.int32) <= step, dtype=jnp.int32) - 1
    current = jnp.arange(_SLOTS, dtype=jnp.int32) == slot
    return jnp.where(current, jnp.asarray(residual, curve.dtype), curve)


def join_curves(
    first: Float[Array, " slots"], steps: ArrayLike, second: Float[Array, " slots"]
) -> Float[Array, " slots"]:
    """Return the curve of a solver that went on from where another ended, after `steps`."""
    later = STEPS.astype(np.int32) - steps
    slots = jnp.sum(STEPS.astype(np.int32) <= later[:, None], axis=1) - 1
    return jnp.where(later > 0, second[slots], first)
