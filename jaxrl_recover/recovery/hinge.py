"""Looking for a unit that the model lacks and that few samples switch on.

Binned trends take such a patch for noise of high variance. The difference is that one hinge,
relu(u.x + b), can explain it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.local import least_squares
from jaxrl_recover.numerics.whitening import Whitening


def has_hinge(x: jax.Array, whitening: Whitening, residuals: jax.Array) -> jax.Array:
    """Whether a hinge, up or down, explains more of the residuals than chance could."""
    residuals = residuals / nonzero(rms(residuals))
    both_ways = jnp.stack([residuals, -residuals])
    return jax.lax.map(Partial(_rises_along_hinge, x, whitening), both_ways).any()


def _rises_along_hinge(x: jax.Array, whitening: Whitening, residuals: jax.Array) -> jax.Array:
    size = whitening.size
    # The start points at the largest residuals, and is on for a few times as many samples.
    peaks = min(max(size, 10) / len(x), 0.1)
    excess = jnp.maximum(residuals - jnp.quantile(residuals, 1 - peaks), 0)
    row = whitening.correlate(x, jnp.sqrt(excess)[:, None]).at[0, -1].set(0)
    along = whitening.project(x, row)[:, 0]
    kink = jnp.quantile(along, 1 - 4 * peaks)
    shape = jax.nn.relu(along - kink)
    start = row.at[0, -1].set(-kink) * jnp.abs(shape @ residuals) / nonzero(shape @ shape)

    errors = Partial(_errors, x, whitening, residuals)
    limits: dict[str, Any] = {"stall": 1e-4, "max_steps": 20, "max_linear_steps": 20}
    scaling = Partial(_scaling, 4 * peaks * len(x))
    row = least_squares(errors, start, preconditioner=scaling, **limits).params
    on, left = whitening.project(x, row)[:, 0] > 0, errors(row)
    # Any `size` samples can be matched, so only those beyond that number are evidence.
    spare = on.sum() - size
    scatter = jnp.maximum(jnp.sum(on * left**2) / jnp.maximum(spare, 1), jnp.mean(left**2))
    explained = residuals @ residuals - left @ left
    return (spare >= max(5, size / 2)) & (explained > (6 * size + 40) * scatter)


def _scaling(active: jax.Array, row: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """On whitened inputs, J^T J is about the number of active samples times the identity."""
    return lambda gradient: gradient / active


def _errors(x: jax.Array, whitening: Whitening, residuals: jax.Array, row: jax.Array) -> jax.Array:
    return jax.nn.relu(whitening.project(x, row)[:, 0]) - residuals
