"""Whether a maximum over unbounded actions exists only by the grace of the fit's error."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import flatten_floats, rms
from jaxrl_recover.planning.argmax import best_action
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.uncertainty import label_responses

# The largest of these draws, so stretched, is about five standard errors.
_DRAWS, _STRETCH = 8, 3


def stays_bounded(
    key: jax.Array,
    sim: Simulator,
    family: Family,
    model: Any,
    x: jax.Array,
    y: jax.Array,
    h: jax.Array,
    state: State,
) -> jax.Array:
    """False if the model has a maximum at `state`, and one that fits as well has none."""
    sign_key, start_key = jax.random.split(key)
    sizes = jnp.maximum(jnp.abs(y - model(x)), jnp.finfo(y.dtype).eps * rms(y))
    signs = jax.random.rademacher(sign_key, (_DRAWS, len(y)), y.dtype)
    changes = label_responses(family, model, x, _STRETCH * sizes * signs)
    vector, rebuild = flatten_floats(model)

    def bounded(change: jax.Array) -> jax.Array:
        changed = rebuild(vector + change)
        return best_action(start_key, sim, family, y.dtype, changed, h, state).bounded

    found = jax.vmap(bounded)(jnp.vstack([0 * vector, changes, -changes]))
    return found.all() | ~found[0]
