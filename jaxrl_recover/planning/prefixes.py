"""Online samples: whole episodes from `reset`, with a random action at the level to be learned."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, take
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin_at_reset,
    in_batches,
    live_rows,
    random_actions,
    spread_actions,
)
from jaxrl_recover.planning.labels import (
    TRAIL_EPISODES,
    Labels,
    Record,
    Samples,
    features_of,
    first_witness,
    label_by_rollout,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.signature import Signature
from jaxrl_recover.planning.simulator import Simulator

_MAX_TRIES = 10


def sample_by_episodes(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    count: int,
    explore: bool,
    record: Record,
) -> Samples:
    """Level h's samples in Algorithm 5."""
    sim = policy.sim
    prefix_key, action_key, episode_key = jax.random.split(key, 3)
    fixed = None if explore else random_actions(prefix_key, sim, signature, sim.horizon)
    actions = spread_actions(action_key, sim, signature, count)

    def run(key: jax.Array, numbers: jax.Array) -> tuple[Episodes, Labels]:
        reach_key, label_key = jax.random.split(key)
        start = _reach(reach_key, sim, signature, h, len(numbers), fixed)
        labels = label_by_rollout(label_key, policy, signature, h, start, actions[numbers], record)
        return start, labels

    starts, batches = in_batches(episode_key, sim, count, run)
    states, live, values = jax.tree.map(_merge, (starts.states, starts.running, batches.values))
    states, actions, values = take((states, actions, values), live_rows(live))
    trail = jax.tree.map(
        lambda leaf: _merge(leaf.swapaxes(1, 2))[:TRAIL_EPISODES].swapaxes(0, 1), batches.trail
    )
    record = jax.tree.map(lambda flags: flags.all(axis=0), batches.record)
    record = record._replace(sampled=record.sampled.at[h].set(live.any()))
    labels = Labels(values, batches.steps.sum(dtype=jnp.int32), record, trail)
    x = features_of(policy, h, states, actions)
    return Samples(x, labels, first_witness(states, actions, x))


def _merge(batches: jax.Array) -> jax.Array:
    return batches.reshape(batches.shape[0] * batches.shape[1], *batches.shape[2:])


def _reach(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: jax.Array,
    count: int,
    fixed: jax.Array | None,
) -> Episodes:
    """Episodes at level h. One that ends before it is begun again, a few times at most."""

    def attempt(tries: Any, wanted: jax.Array) -> Episodes:
        reset_key, action_key, step_key = jax.random.split(jax.random.fold_in(key, tries), 3)

        def step(level: jax.Array, episodes: Episodes) -> Episodes:
            if fixed is None:
                actions = random_actions(
                    jax.random.fold_in(action_key, level), sim, signature, count
                )
            else:
                actions = jnp.broadcast_to(fixed[level], (count, *fixed.shape[1:]))
            return advance(step_key, sim, signature, level, episodes, actions)

        start = begin_at_reset(reset_key, sim, signature, count)
        start = start._replace(running=start.running & wanted)
        reached = jax.lax.fori_loop(jnp.int32(0), h, step, start)
        return reached._replace(returns=start.returns)

    def retry(state: tuple[Episodes, jax.Array]) -> tuple[Episodes, jax.Array]:
        old, tries = state
        new = attempt(tries, ~old.running)
        states = jax.vmap(choose)(old.running, old.states, new.states)
        steps = old.steps + new.steps
        return Episodes(states, old.returns, old.running | new.running, steps), tries + 1

    def worth_retrying(state: tuple[Episodes, jax.Array]) -> jax.Array:
        running, tries = state[0].running, state[1]
        return ~running.all() & (running.any() | (count == 1)) & (tries < _MAX_TRIES)

    first = attempt(0, jnp.bool_(True))
    if sim.terminal is None:
        return first
    return jax.lax.while_loop(worth_retrying, retry, (first, jnp.int32(1)))[0]
