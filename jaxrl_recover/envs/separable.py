"""The maximum over a ball of ReLU units with orthogonal slopes, apart from the planner's own."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import bits, nonzero

# Every on/off pattern of the units is tried.
MAX_WIDTH = 16


def best_in_ball(weights: jax.Array, offsets: jax.Array, slopes: jax.Array) -> jax.Array:
    """The b, of norm at most 1, that maximises sum(weights * relu(offsets + slopes * b)).

    All have shape (k,), and slopes >= 0. Once it is settled which positive units are on, the
    problem is concave. Each |b_i| is then one multiple of its unit's pull, |weight| * slope,
    except that a negative unit is pushed no further than off.
    """
    width = len(weights)
    pulls = jnp.abs(weights) * slopes
    negative = (weights < 0) & (pulls > 0)
    caps = jnp.where(negative, jax.nn.relu(offsets) / nonzero(slopes), 0)
    thresholds = caps / nonzero(pulls)
    # Row j: the negative units that are off once the multiple has reached the jth threshold.
    off = jnp.vstack([thresholds <= thresholds[:, None], jnp.zeros(width, bool)])
    room = 1 - jnp.where(off, caps**2, 0).sum(axis=1)
    pulling = jnp.where(negative & ~off, pulls**2, 0).sum(axis=1)

    def candidate(on: jax.Array) -> jax.Array:
        raised = jnp.where(on & (weights > 0), pulls, 0)
        total = pulling + jnp.sum(raised**2)
        # |b|^2 is the least of these rows' lines in the squared multiple, so it is 1 at the
        # largest of their roots. If no unit is left to pull, the last threshold is enough.
        roots = jnp.where(total > 0, room / nonzero(total), thresholds.max() ** 2 * (room >= 0))
        multiple = jnp.sqrt(roots.max())
        return multiple * raised - jnp.minimum(multiple * pulls, caps)

    candidates = jax.vmap(candidate)(bits(jnp.arange(2**width), width))
    return candidates[jnp.argmax(jax.nn.relu(offsets + slopes * candidates) @ weights)]
