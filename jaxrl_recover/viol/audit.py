"""The final check: fresh real probes around the action, against a model that never saw them.

The model has no higher point to offer. If it also has the real slope and curvature, then the
action is a local maximum of the real reward. Gaussian directions measure the errors' norms in a
number of queries that does not depend on the dimension.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import Box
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
    """The errors allowed, as shares of the reward's scale."""

    gain: jax.Array
    slope: jax.Array
    curvature: jax.Array
    longest_step: jax.Array

    @classmethod
    def build(cls, tolerance: jax.Array, actions: Region) -> "Auditor":
        # A box's corners are sqrt(d) half-sides away, where many small slopes add up.
        reach = actions.dim**0.5 if isinstance(actions, Box) else 1
        longest = jnp.full_like(tolerance, _LONGEST_PROBE * reach / actions.dim**0.5)
        return cls(tolerance, tolerance / reach, tolerance**0.5, longest)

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
        # The probes may have to be longer than the rounds', to rise above round-off.
        noise = 64 * _round_off(run) / nonzero(progress)
        needed = jnp.maximum(noise / self.slope, jnp.sqrt(noise / self.curvature))
        step = jnp.fmax(step, jnp.minimum(needed, self.longest_step))
        points = jnp.vstack(ring(key, actions, run.action, step, QUERIES // 2))
        rises = jax.vmap(gain)(jnp.vstack([run.action, rival, points]))
        rises = rises[1:] - rises[0]
        # The check adds at most one query a round, and a shorter one would pass too easily.
        asking = is_sound(run) & (run.rounds >= QUERIES)
        return Audit(points, asking, run, rises[1:], rises[0], progress, step)

    def hear(self, state: Audit, rewards: jax.Array) -> Audit:
        run, step = state.run, state.step
        rises = rewards - run.reward
        # The first rewards may be far worse than any nearby, which must not loosen the check.
        scale = jnp.clip(state.progress, jnp.abs(rises).max(), rms(rises) / step**2)
        near, corners = jnp.split(state.rises - rises, 2)
        slope_limit, curvature_limit = self.slope * scale * step, self.curvature * scale * step**2
        bends = corners - near - jnp.roll(near, 1)
        status = first_status(
            (~jnp.isfinite(rewards).all(), Status.NON_FINITE),
            (_round_off(run) >= jnp.minimum(slope_limit, curvature_limit), Status.UNDERDETERMINED),
            (~((rms(near) <= slope_limit) & (rms(bends) <= curvature_limit)), Status.MISFIT),
            (~(jnp.maximum(state.promise, rises.max()) <= self.gain * scale), Status.BUDGET_SPENT),
            otherwise=Status.EXACT,
        )
        run = replace(run, status=status, queries=run.queries + len(rewards))
        return state._replace(run=run, asking=jnp.bool_(False))


def _round_off(run: Run) -> jax.Array:
    return jnp.finfo(run.reward.dtype).eps * jnp.abs(run.reward)
