"""A batch of episodes that advance together on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import choose
from jaxrl_recover.planning.signature import Signature, conform
from jaxrl_recover.planning.simulator import Simulator, State, is_terminal


class Episodes(NamedTuple):
    states: State
    returns: jax.Array
    running: jax.Array  # False from the first terminal state on.
    steps: jax.Array  # Simulator steps so far, over the whole batch.


def begin(
    sim: Simulator, signature: Signature, h: jax.Array, states: State, count: int
) -> Episodes:
    running = ~jax.vmap(partial(is_terminal, sim, h), axis_size=count)(states)
    return Episodes(states, jnp.zeros(count, signature.dtype), running, jnp.int32(0))


def begin_at_reset(key: jax.Array, sim: Simulator, signature: Signature, count: int) -> Episodes:
    keys = jax.random.split(key, count)
    states = jax.vmap(lambda key: conform("state", sim.reset(key), signature.state))(keys)
    return begin(sim, signature, jnp.int32(0), states, count)


def advance(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: jax.Array,
    episodes: Episodes,
    actions: jax.Array,
) -> Episodes:
    """Take level h's step. An episode that has ended keeps its state and earns nothing."""

    def one(key: jax.Array, state: State, action: jax.Array, running: jax.Array) -> Any:
        reward, following = sim.step(key, h, state, action)
        following = conform("state", following, signature.state)
        ended = is_terminal(sim, jnp.minimum(h + 1, sim.horizon - 1), following)
        return choose(running, following, state), jnp.where(running, reward, 0), running & ~ended

    keys = jax.random.split(jax.random.fold_in(key, h), len(actions))
    states, rewards, running = jax.vmap(one)(keys, episodes.states, actions, episodes.running)
    returns = episodes.returns + rewards.astype(signature.dtype)
    return Episodes(
        states, returns, running, episodes.steps + episodes.running.sum(dtype=jnp.int32)
    )


def in_batches(
    key: jax.Array, sim: Simulator, count: int, run: Callable[[jax.Array, jax.Array], Any]
) -> Any:
    """`run(key, episode numbers)`, on all episodes at once or, if sequential, on each in turn.

    The result has a new first axis over those batches.
    """
    if not sim.sequential:
        return jax.tree.map(lambda leaf: leaf[None], run(key, jnp.arange(count)))
    return jax.lax.map(lambda at: run(jax.random.fold_in(key, at), at[None]), jnp.arange(count))


def live_rows(live: jax.Array) -> jax.Array:
    """Row numbers that repeat live rows in place of the others, if there are any."""
    rows = jnp.arange(len(live))
    substitutes = jnp.argsort(~live)[rows % jnp.maximum(live.sum(), 1)]
    return jnp.where(live | ~live.any(), rows, substitutes)


def random_actions(key: jax.Array, sim: Simulator, signature: Signature, count: int) -> jax.Array:
    keys = jax.random.split(key, count)
    return jax.vmap(lambda key: sim.actions.sample(key, signature.dtype))(keys)


def spread_actions(key: jax.Array, sim: Simulator, signature: Signature, count: int) -> jax.Array:
    """Random actions. From a finite set, none is drawn again until all have been."""
    if not isinstance(sim.actions, Finite):
        return random_actions(key, sim, signature, count)
    order = jax.random.permutation(key, len(sim.actions.array))
    return sim.actions.array[order[jnp.arange(count) % len(order)]]
