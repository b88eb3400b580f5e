"""A query's label: its reward, plus the return (rollout) or the estimate (backup) that follows."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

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

KEPT_TRAJECTORIES = 96
"""How many of each level's episodes an online plan keeps. Checkpoints hold arrays of this size."""


class LevelFlags(NamedTuple):
    """The conditions that have held so far on each level. Checkpoints hold these names."""

    exact: Bool[Array, " horizon"]  # Every argmax was exact.
    bounded: Bool[Array, " horizon"]  # Every maximum was finite.
    finite: Bool[Array, " horizon"]  # Every reward was finite.
    in_range: Bool[Array, " horizon"]  # No estimated value needed clipping.
    unused: Bool[Array, " horizon"]  # No episode has needed the level's policy.
    sampled: Bool[Array, " horizon"]  # The level's samples were not all terminal.


class LabelTrajectories(NamedTuple):
    """Where some episodes were on each level, and their return from there on."""

    states: State
    running: Bool[Array, "horizon episodes"]
    returns: Float[Array, "horizon episodes"]


class Successors(NamedTuple):
    """Each backup label is a reward plus `weights` times the next level's model at `x`."""

    x: Float[Array, "n d"]
    weights: Float[Array, " n"]


class Labels(NamedTuple):
    """A level's labels, the simulator steps that they took, and what was seen on the way."""

    values: Float[Array, " n"]
    steps: Int[Array, ""]
    record: LevelFlags
    trajectories: LabelTrajectories | None = None
    successors: Successors | None = None


class Witness(NamedTuple):
    """One state and action, and their features. It tells whether a simulator fits a saved plan."""

    state: list[Array]
    action: Shaped[Array, "..."]
    x: Float[Array, "*levels d"]


class LevelSamples(NamedTuple):
    """The inputs and labels of one level's regression."""

    x: Float[Array, "n d"]
    labels: Labels
    witness: Witness


def label_by_rollout(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    start: Episodes,
    actions: Shaped[Array, " n *action"],
    record: LevelFlags,
    rows: Int[Array, " n"] | None = None,
) -> Labels:
    """Take the actions, and then follow the policy to the end (Algorithms 1, 2, 5 and 6).

    If the episodes are a block of a larger batch, `rows` are their numbers in it. Each episode
    then gets the random key that it would have had in the whole batch.
    """

    def keys_at(level: Array) -> Array:
        if rows is None:
            return key
        return jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key, level)))(rows)

    def follow(level: Array, carry: tuple[Episodes, LevelFlags, LabelTrajectories]) -> PyTree:
        episodes, record, paths = carry

        def greedy() -> tuple[Array, LevelFlags]:
            best, updated = act_greedily(policy, level, episodes, record)
            return best.astype(actions.dtype), updated

        # The first step is in the loop too, so that the simulator's is compiled once.
        taken, updated = jax.lax.cond(level == h, lambda: (actions, record), greedy)
        zeroed = episodes._replace(returns=0 * episodes.returns)  # The product keeps a NaN.
        after, updated = take_step(keys_at(level), policy, signature, level, zeroed, taken, updated)
        here = _first_episodes(episodes._replace(returns=after.returns))
        paths = jax.tree.map(lambda stack, leaf: stack.at[level].set(leaf), paths, here)
        earned = discount_over(policy.sim, level - h, signature.dtype) * after.returns
        return after._replace(returns=episodes.returns + earned), updated, paths

    horizon = policy.sim.horizon
    paths = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (horizon, *leaf.shape)), _first_episodes(start)
    )
    episodes, record, paths = counted_loop(
        h, jnp.int32(horizon), follow, (start, record, paths), horizon
    )
    paths = paths._replace(returns=returns_to_go(policy.sim.discount, paths.returns))
    return Labels(episodes.returns, episodes.steps, record, paths)


def label_by_backup(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    start: Episodes,
    actions: Shaped[Array, " n *action"],
    record: LevelFlags,
) -> Labels:
    """Take the actions, and then add the next level's estimated value (Algorithms 3 and 4)."""
    sim = policy.sim
    episodes, record = take_step(key, policy, signature, h, start, actions, record)

    def add_value(level: Array, labels: Labels) -> Labels:
        actions, record = act_greedily(policy, level, episodes, labels.record)
        x = features_of(policy, level, episodes.states, actions)
        values = estimates = policy.for_level(level, lambda index: policy.model(index, level)(x))
        if sim.value_range is not None:
            values = jnp.clip(estimates, *cast_range(sim, estimates.dtype))
        round_off = jnp.finfo(x.dtype).eps ** 0.5 * rms(jnp.where(episodes.running, estimates, 0))
        clipped = episodes.running & (jnp.abs(values - estimates) > round_off)
        record = record._replace(in_range=record.in_range.at[level].min(~clipped.any()))
        counted = episodes.running & (values == estimates)
        following = jnp.where(episodes.running, values, 0).astype(x.dtype)
        successors = Successors(
            jnp.where(counted[:, None], x, 0), sim.discount * counted.astype(x.dtype)
        )
        total = labels.values + sim.discount * following
        return Labels(total, labels.steps, record, None, successors)

    zeros = jnp.zeros_like(episodes.returns)
    no_successors = Successors(jnp.zeros((len(zeros), sim.dim), zeros.dtype), zeros)
    rewards = Labels(episodes.returns, episodes.steps, record, None, no_successors)
    # This loop has one turn, or none on the last level.
    return counted_loop(h + 1, jnp.minimum(h + 2, sim.horizon), add_value, rewards, 1)


def cast_range(sim: Simulator, dtype: DTypeLike) -> tuple[Float[Array, ""], ...]:
    """Return the ends of the simulator's `value_range` as floats."""
    return tuple(jnp.asarray(end, dtype) for end in sim.value_range or ())


def act_greedily(
    policy: GreedyPolicy, h: Int[Array, ""], episodes: Episodes, record: LevelFlags
) -> tuple[Shaped[Array, " n *action"], LevelFlags]:
    """Return each episode's greedy action, and the record of whether these maxima were sound."""
    # Equal states need not have equal derivatives.
    found = map_states(policy.sim, partial(policy.maximize, h), episodes, share=not is_reversible())
    ended = ~episodes.running
    exact = record.exact.at[h].min(jnp.all(found.exact | ended) & found.exact.any())
    bounded = record.bounded.at[h].min(jnp.all(found.bounded | ended))
    unused = record.unused.at[h].min(ended.all())
    return found.action, record._replace(exact=exact, bounded=bounded, unused=unused)


def take_step(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    episodes: Episodes,
    actions: Shaped[Array, " n *action"],
    record: LevelFlags,
) -> tuple[Episodes, LevelFlags]:
    """Advance the episodes, and record any reward that is its episode's first non-finite number."""
    after = advance(key, policy.sim, signature, h, episodes, actions)
    sound = jnp.isfinite(episodes.returns) & jnp.isfinite(actions).reshape(len(actions), -1).all(1)
    finite = record.finite.at[h].min(jnp.all(jnp.isfinite(after.returns) | ~sound))
    return after, record._replace(finite=finite)


def features_of(
    policy: GreedyPolicy, h: Int[Array, ""], states: State, actions: Shaped[Array, " n *action"]
) -> Float[Array, "n d"]:
    """Return the features of a batch of states and actions, in the plan's float type."""
    return jax.vmap(partial(policy.sim.features, h))(states, actions).astype(policy.dtype)


def first_witness(
    states: State, actions: Shaped[Array, " n *action"], x: Float[Array, "n d"]
) -> Witness:
    """Return the first query of a batch."""
    return Witness([leaf[0] for leaf in jax.tree.leaves(states)], actions[0], x[0])


def merge_records(records: LevelFlags) -> LevelFlags:
    """Return the conditions that hold in every one of a stack of records."""
    return jax.tree.map(lambda flags: flags.all(axis=0), records)


def add_visits(
    visited: LabelTrajectories, new: LabelTrajectories, h: Int[Array, ""]
) -> LabelTrajectories:
    """Add the trajectories of level h's labels. A level keeps equal shares of all earlier ones."""
    horizon, count = new.running.shape
    levels, slots = jnp.arange(horizon, dtype=jnp.int32)[:, None], jnp.arange(KEPT_TRAJECTORIES)
    new = jax.tree.map(lambda leaf: leaf[:, slots % count], new)
    owned = (slots.astype(jnp.int32) * levels // KEPT_TRAJECTORIES == h) | ~visited.running
    taken = owned & new.running & ((levels > h) | (h == 0))

    def merge(old: Array, fresh: Array) -> Array:
        return jnp.where(jnp.expand_dims(taken, range(2, old.ndim)), fresh, old)

    return jax.tree.map(merge, visited, new)


def _first_episodes(episodes: Episodes) -> LabelTrajectories:
    """Return one level of the trajectories that are kept."""
    level = LabelTrajectories(episodes.states, episodes.running, episodes.returns)
    return take(level, slice(KEPT_TRAJECTORIES))
