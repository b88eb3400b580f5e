"""The inputs on which a level's Q must be determined, where features fill only part of the space.

One-hot features, say, leave a linear fit open at inputs that the simulator can never produce.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    live_rows,
    random_actions,
    spread_actions,
)
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.numerics.arrays import nonzero, rms, take
from jaxrl_recover.planning.labels import features_of
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.samplers import join_batches, live_queries
from jaxrl_recover.planning.settings import SamplerTuning
from jaxrl_recover.recovery.evidence import fresh_inputs
from jaxrl_recover.recovery.verdict import Domain


def broad_domain(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    x: Float[Array, "n d"],
    tuning: SamplerTuning,
) -> Domain:
    """Return Gaussian inputs like `x`, with true values in any columns that finite actions set."""
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    gaussian_key, query_key, spread_key, other_key = jax.random.split(key, 4)
    inputs = fresh_inputs(gaussian_key, x)
    if isinstance(sim.actions, Finite):
        count = len(inputs)
        states = live_queries(query_key, sim, signature, h, count, tuning).state
        first = features_of(policy, h, states, spread_actions(spread_key, sim, signature, count))
        second = features_of(policy, h, states, random_actions(other_key, sim, signature, count))
        inputs = jnp.where(jnp.any(first != second, axis=0), first, inputs)
    return Domain(inputs, sampled=jnp.bool_(False), generic=jnp.bool_(True))


@compiled("size", "tuning", level=1)
def producible_domain(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    x: Float[Array, "n d"],
    size: int,
    tuning: SamplerTuning,
) -> tuple[Domain, Int[Array, ""]]:
    """Return `size` features that the simulator can produce on level h, and the steps taken.

    They are of random actions, at probed states and at those that the level before leads to. So
    a probe that leaves out a state does not hide it.
    """
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    count = max(tuning.support_probes, tuning.support_probes_per_feature * sim.dim, size)
    query_key, reset_key, move_key, step_key, action_key, match_key = jax.random.split(key, 6)

    def probed(level: Array) -> Episodes:
        states = live_queries(query_key, sim, signature, level, count, tuning).state
        return begin(sim, signature, level, states, count)

    earlier = jnp.maximum(h - 1, 0)
    both = jax.lax.map(probed, jnp.stack([earlier, h]))  # A loop compiles the probe once.
    moves = spread_actions(move_key, sim, signature, count)
    arrived = jax.lax.cond(
        h == 0,
        lambda: begin_at_reset(reset_key, sim, signature, count),
        lambda: advance(step_key, sim, signature, earlier, take(both, 0), moves),
    )
    states, live = jax.tree.map(
        lambda *pair: join_batches(jnp.stack(pair, axis=1)),
        (arrived.states, arrived.running),
        take((both.states, both.running), 1),
    )
    actions = random_actions(action_key, sim, signature, 2 * count)
    points = features_of(policy, h, take(states, live_rows(live)), actions)
    # Those least like the samples come first: a rare indicator must not be crowded out.
    new = ~are_among(match_key, points, x)
    moves_a_constant = jnp.any((points != x[0]) & jnp.all(x == x[0], axis=0), axis=1)
    order = jnp.argsort(-(new.astype(jnp.int32) + moves_a_constant.astype(jnp.int32)))
    options = len(sim.actions.array) if isinstance(sim.actions, Finite) else 1
    sampled = ~new.any() & (tuning.support_probes_per_feature * options <= count)
    return Domain(points[order[:size]], sampled, jnp.bool_(True)), arrived.steps


def are_among(key: Array, points: Float[Array, "m d"], x: Float[Array, "n d"]) -> Bool[Array, " m"]:
    """Return whether each point is a row of `x`, up to round-off."""
    scale = nonzero(rms(x, axis=0))
    direction = jax.random.normal(key, scale.shape, x.dtype) / scale
    order = jnp.argsort(x @ direction)
    after = jnp.searchsorted((x @ direction)[order], points @ direction)
    neighbours = x[order[jnp.clip(jnp.stack([after - 1, after]), 0, len(x) - 1)]]
    close = jnp.abs(neighbours - points) <= 16 * jnp.finfo(x.dtype).eps * jnp.abs(points)
    return close.all(axis=-1).any(axis=0)
