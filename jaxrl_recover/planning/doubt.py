"""Whether a maximum over unbounded actions exists only by the grace of the fit's error."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import flatten_floats, is_float, rms
from jaxrl_recover.planning.argmax import best_action
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.uncertainty import label_responses

# The largest of these draws, so stretched, is about five standard errors.
_DRAWS, _STRETCH = 8, 3

Doubts = Callable[[jax.Array], jax.Array]
"""key -> changes of the flattened parameters, one a row, after which a model fits as well."""


def stays_bounded(
    key: jax.Array,
    sim: Simulator,
    family: Family,
    model: Any,
    doubts: Doubts,
    h: jax.Array,
    state: State,
) -> jax.Array:
    """False if the model has a maximum at `state`, and one that fits as well has none."""
    doubt_key, start_key = jax.random.split(key)
    changes = doubts(doubt_key)
    vector, rebuild = flatten_floats(model)

    def bounded(change: jax.Array) -> jax.Array:
        changed = rebuild(vector + change)
        return best_action(start_key, sim, family, vector.dtype, changed, h, state).bounded

    found = jax.vmap(bounded)(jnp.vstack([0 * vector, changes, -changes]))
    return found.all() | ~found[0]


def refitted_residuals(
    key: jax.Array, family: Family, model: Any, x: jax.Array, y: jax.Array
) -> jax.Array:
    """`Doubts` from samples: the response to their residuals, under random signs."""
    sizes = jnp.maximum(jnp.abs(y - model(x)), jnp.finfo(y.dtype).eps * rms(y))
    signs = jax.random.rademacher(key, (_DRAWS, len(y)), y.dtype)
    return label_responses(family, model, x, _STRETCH * sizes * signs)


def jittered_parameters(key: jax.Array, fit: Fit) -> jax.Array:
    """`Doubts` with no samples at hand: each array of parameters is off by the residual."""
    error = jnp.fmax(fit.residual, jnp.finfo(fit.residual.dtype).eps)
    sizes, _ = flatten_floats(
        jax.tree.map(lambda it: jnp.full_like(it, rms(it)) if is_float(it) else it, fit.model)
    )
    return _STRETCH * error * sizes * jax.random.normal(key, (_DRAWS, len(sizes)), sizes.dtype)
