"""The final check: fresh real probes around the action, against a model that never saw them.

The model has no higher point to offer. If it also has the real slope and curvature, then the
action is a local maximum of the real reward. Gaussian directions measure the errors' norms in a
number of queries that does not depend on the dimension.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.tracing import replace
from jaxrl_recover.viol.region import Region, ring
from jaxrl_recover.viol.run import Run, is_sound
from jaxrl_recover.viol.virtual import Reward

QUERIES = 8
_LONGEST_PROBE = 0.25


class Audit(NamedTuple):
    points: jax.Array
    asking: jax.Array
    run: Run
    rises: jax.Array  # What the model expects at the points, above its value at the action.
    promise: jax.Array  # Likewise at its best action.
    progress: jax.Array  # How far the real reward has risen since the first round.
    step: jax.Array


class Auditor(NamedTuple):
    tolerance: jax.Array

    def prepare(
        self,
        key: jax.Array,
        run: Run,
        gain: Reward,
        rival: jax.Array,
        actions: Region,
        step: jax.Array,
        progress: jax.Array,
    ) -> Audit:
        """Probes around `run.action`. The model's `gain` over that is highest at `rival`."""
        # A second difference needs longer probes than the rounds do, to rise above round-off.
        needed = jnp.sqrt(64 * _round_off(run) / nonzero(self.tolerance**0.5 * progress))
        step = jnp.fmax(step, jnp.minimum(needed, _LONGEST_PROBE / actions.dim**0.5))
        points = jnp.vstack(ring(key, actions, run.action, step, QUERIES // 2))
        rises = jax.vmap(gain)(jnp.vstack([run.action, rival, points]))
        rises = rises[1:] - rises[0]
        # The check adds at most one query a round, and a shorter one would pass too easily.
        asking = is_sound(run) & (run.rounds >= QUERIES)
        return Audit(points, asking, run, rises[1:], rises[0], progress, step)

    def hear(self, state: Audit, rewards: jax.Array) -> Audit:
        run, step = state.run, state.step
        rises = rewards - run.reward
        scale = jnp.maximum(state.progress, jnp.abs(rises).max())
        near, corners = jnp.split(state.rises - rises, 2)
        slope_error = rms(near) / step
        curvature_error = rms(corners - near - jnp.roll(near, 1)) / step**2
        allowed, allowed_curvature = self.tolerance * scale, self.tolerance**0.5 * scale
        visible = _round_off(run) < step * jnp.minimum(allowed, step * allowed_curvature)
        status = first_status(
            (~jnp.isfinite(rewards).all(), Status.NON_FINITE),
            (~visible, Status.UNDERDETERMINED),
            (~((slope_error <= allowed) & (curvature_error <= allowed_curvature)), Status.MISFIT),
            (~(jnp.maximum(state.promise, rises.max()) <= allowed), Status.BUDGET_SPENT),
            otherwise=Status.EXACT,
        )
        run = replace(run, status=status, queries=run.queries + len(rewards))
        return state._replace(run=run, asking=jnp.bool_(False))


def _round_off(run: Run) -> jax.Array:
    return jnp.finfo(run.reward.dtype).eps * jnp.abs(run.reward)
