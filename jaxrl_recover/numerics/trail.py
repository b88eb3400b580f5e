"""A solver's residual at each step, in an array of fixed length.

The first steps have a slot each. Later ones share slots, which lie evenly on a logarithmic scale.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_SINGLE, _SLOTS, _PER_DOUBLING = 64, 128, 8

STEPS = np.ceil(_SINGLE * 2 ** (np.arange(-_SINGLE, _SLOTS - _SINGLE) / _PER_DOUBLING)).astype(int)
"""The first step of each slot."""
STEPS[:_SINGLE] = range(_SINGLE)


def blank_trail(dtype: DTypeLike) -> Any:
    """Return a trail of no steps: NaN in every slot. It is NumPy's, which compiles nothing."""
    return np.full(_SLOTS, jnp.nan, dtype)


def extend_trail(trail: jax.Array, step: ArrayLike, residual: ArrayLike) -> jax.Array:
    """Return the trail with the residual after `step` steps."""
    slot = jnp.sum(STEPS.astype(np.int32) <= step, dtype=jnp.int32) - 1
    return jnp.where(jnp.arange(_SLOTS) == slot, jnp.asarray(residual, trail.dtype), trail)


def join_trails(first: jax.Array, steps: ArrayLike, second: jax.Array) -> jax.Array:
    """Return the trail of a solver that went on from where another ended, after `steps`."""
    later = STEPS.astype(np.int32) - steps
    slots = jnp.sum(STEPS.astype(np.int32) <= later[:, None], axis=1) - 1
    return jnp.where(later > 0, second[slots], first)
