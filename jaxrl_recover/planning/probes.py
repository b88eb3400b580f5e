"""Where a level is queried: Gaussian features through `locate`, or the user's own `probe`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.planning.signature import Signature, conform
from jaxrl_recover.planning.simulator import Simulator, State

# A standard Gaussian's norm exceeds sqrt(d) by this much about once in 3,000 draws at most.
_NORM_MARGIN = 4.0


class Query(NamedTuple):
    """A state and action to label. Its features times `stretch` are the sample's input."""

    state: State
    action: jax.Array
    stretch: jax.Array
    wanted: jax.Array | None  # The features that `locate` was asked for.


def draw_query(
    key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array, homogeneous: bool
) -> Query:
    """One query. Dropping or zeroing those beyond `sim.radius` would bias the moments.

    For a homogeneous family, a point too far out is queried nearer in, and its label scaled
    back up. For any other, the whole design is shrunk to fit.
    """
    stretch, wanted = jnp.ones((), signature.dtype), None
    if sim.probe is not None:
        state, action = sim.probe(key, h)
    elif sim.locate is not None:
        radius = jnp.asarray(sim.radius, signature.dtype) * (1 - 8 * jnp.finfo(signature.dtype).eps)
        point_key, depth_key = jax.random.split(key)
        x = jax.random.normal(point_key, (sim.dim,), signature.dtype)
        if homogeneous:
            # Queries all on one sphere could not show that Q is not homogeneous after all.
            radius = radius * jax.random.uniform(depth_key, (), signature.dtype, 0.3, 1)
        else:
            x = x * jnp.minimum(1, radius / (sim.dim**0.5 + _NORM_MARGIN))
        excess = jnp.maximum(1, jnp.linalg.norm(x) / radius)
        stretch, wanted = excess if homogeneous else stretch, x / excess
        state, action = sim.locate(h, wanted)
    else:
        raise ValueError("sim needs locate or probe, so that plan can choose where to query it")
    state = conform("state", state, signature.state)
    return Query(state, conform("action", action, signature.action), stretch, wanted)
