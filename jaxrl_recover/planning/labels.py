"""A query's label: its reward, plus the return (rollout) or the estimate (backup) that follows."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree, counted_loop, is_reversible
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    discount_over,
    map_states,
    returns_to_go,
)
from jaxrl_recover.mdp.simulator import Signature, Simulator, State
from jaxrl_recover.numerics.arrays import rms, take
from jaxrl_recover.planning.policy import GreedyPolicy

TRAIL_EPISODES = 96


class Record(NamedTuple):
    """What has held so far on each level, (H,)."""

    exact: jax.Array  # Every argmax.
    bounded: jax.Array
    finite: jax.Array  # Every reward.
    in_range: jax.Array  # No estimated value needed clipping.
    unused: jax.Array  # No episode has needed its policy.
    sampled: jax.Array  # Its samples were not all terminal.


class Trail(NamedTuple):
    """Where some episodes were on each level, and their return from there, (H, episodes, ...)."""

    states: State
    running: jax.Array
    returns: jax.Array


class Successors(NamedTuple):
    """Each backup label is a reward plus `weights` times the next level's model at `x`."""

    x: jax.Array
    weights: jax.Array


class Labels(NamedTuple):
    values: jax.Array
    steps: jax.Array
    record: Record
    trail: Trail | None = None
    successors: Successors | None = None


class Witness(NamedTuple):
    """One state and action, and their features. It tells whether a simulator fits a saved plan."""

    state: list[jax.Array]
    action: jax.Array
    x: jax.Array


class LevelSamples(NamedTuple):
    x: jax.Array
    labels: Labels
    witness: Witness


def label_by_rollout(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    start: Episodes,
    actions: jax.Array,
    record: Record,
) -> Labels:
    """Algorithms 1, 2, 5 and 6: take the actions, then follow the policy to the end."""

    def follow(level: jax.Array, carry: tuple[Episodes, Record, Trail]) -> PyTree:
        episodes, record, trail = carry

        def greedy() -> tuple[jax.Array, Record]:
            best, noted = act_greedily(policy, level, episodes, record)
            return best.astype(actions.dtype), noted

        # The first step is in the loop too, so that the simulator's is compiled once.
        taken, noted = jax.lax.cond(level == h, lambda: (actions, record), greedy)
        unpaid = episodes._replace(returns=0 * episodes.returns)  # The product keeps a NaN.
        after, noted = take_step(key, policy, signature, level, unpaid, taken, noted)
        here = _whereabouts(episodes._replace(returns=after.returns))
        trail = jax.tree.map(lambda stack, leaf: stack.at[level].set(leaf), trail, here)
        earned = discount_over(policy.sim, level - h, signature.dtype) * after.returns
        return after._replace(returns=episodes.returns + earned), noted, trail

    horizon = policy.sim.horizon
    trail = jax.tree.map(lambda it: jnp.broadcast_to(it, (horizon, *it.shape)), _whereabouts(start))
    episodes, record, trail = counted_loop(
        h, jnp.int32(horizon), follow, (start, record, trail), horizon
    )
    trail = trail._replace(returns=returns_to_go(policy.sim.discount, trail.returns))
    return Labels(episodes.returns, episodes.steps, record, trail)


def label_by_backup(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    start: Episodes,
    actions: jax.Array,
    record: Record,
) -> Labels:
    """Algorithms 3 and 4: take the actions, then add the next level's estimated value."""
    sim = policy.sim
    episodes, record = take_step(key, policy, signature, h, start, actions, record)

    def add_value(level: jax.Array, labels: Labels) -> Labels:
        actions, record = act_greedily(policy, level, episodes, labels.record)
        x = features_of(policy, level, episodes.states, actions)
        estimates = policy.for_level(level, lambda index: policy.model(index, level)(x))
        values = estimates
        if sim.value_range is not None:
            values = jnp.clip(estimates, *cast_range(sim, estimates.dtype))
        slack = jnp.finfo(x.dtype).eps ** 0.5 * rms(jnp.where(episodes.running, estimates, 0))
        clipped = episodes.running & (jnp.abs(values - estimates) > slack)
        record = record._replace(in_range=record.in_range.at[level].min(~clipped.any()))
        counted = episodes.running & (values == estimates)
        total = labels.values + sim.discount * jnp.where(episodes.running, values, 0).astype(
            x.dtype
        )
        successors = Successors(
            jnp.where(counted[:, None], x, 0), sim.discount * counted.astype(x.dtype)
        )
        return Labels(total, labels.steps, record, None, successors)

    zeros = jnp.zeros_like(episodes.returns)
    nothing = Successors(jnp.zeros((len(zeros), sim.dim), zeros.dtype), zeros)
    rewards = Labels(episodes.returns, episodes.steps, record, None, nothing)
    # A loop of one turn, or of none on the last level.
    return counted_loop(h + 1, jnp.minimum(h + 2, sim.horizon), add_value, rewards, 1)


def cast_range(sim: Simulator, dtype: DTypeLike) -> tuple[jax.Array, ...]:
    """Return the ends of the simulator's `value_range` as floats."""
    return tuple(jnp.asarray(end, dtype) for end in sim.value_range or ())


def act_greedily(
    policy: GreedyPolicy, h: jax.Array, episodes: Episodes, record: Record
) -> tuple[jax.Array, Record]:
    """The greedy action of each episode, and the record with these maxima added."""
    # Equal states need not have equal derivatives.
    found = map_states(policy.sim, partial(policy.maximize, h), episodes, share=not is_reversible())
    ended = ~episodes.running
    exact = record.exact.at[h].min(jnp.all(found.exact | ended) & found.exact.any())
    bounded = record.bounded.at[h].min(jnp.all(found.bounded | ended))
    unused = record.unused.at[h].min(ended.all())
    return found.action, record._replace(exact=exact, bounded=bounded, unused=unused)


def take_step(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    episodes: Episodes,
    actions: jax.Array,
    record: Record,
) -> tuple[Episodes, Record]:
    """Advance, and note a reward that is the first thing in its episode not to be finite."""
    after = advance(key, policy.sim, signature, h, episodes, actions)
    sound = jnp.isfinite(episodes.returns) & jnp.isfinite(actions).reshape(len(actions), -1).all(1)
    finite = record.finite.at[h].min(jnp.all(jnp.isfinite(after.returns) | ~sound))
    return after, record._replace(finite=finite)


def features_of(policy: GreedyPolicy, h: jax.Array, states: State, actions: jax.Array) -> jax.Array:
    return jax.vmap(partial(policy.sim.features, h))(states, actions).astype(policy.dtype)


def first_witness(states: State, actions: jax.Array, x: jax.Array) -> Witness:
    return Witness([leaf[0] for leaf in jax.tree.leaves(states)], actions[0], x[0])


def add_visits(visited: Trail, trail: Trail, h: jax.Array) -> Trail:
    """With the trail of level h's labels. Each level keeps equal shares from all earlier ones."""
    horizon, count = trail.running.shape
    levels, slots = jnp.arange(horizon)[:, None], jnp.arange(TRAIL_EPISODES)
    trail = jax.tree.map(lambda leaf: leaf[:, slots % count], trail)
    owned = (slots * levels // TRAIL_EPISODES == h) | ~visited.running
    taken = owned & trail.running & ((levels > h) | (h == 0))

    def merge(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(taken, range(2, old.ndim)), new, old)

    return jax.tree.map(merge, visited, trail)


def _whereabouts(episodes: Episodes) -> Trail:
    return take(Trail(episodes.states, episodes.running, episodes.returns), slice(TRAIL_EPISODES))
