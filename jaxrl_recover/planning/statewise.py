"""Applying a costly function, such as an argmax, to the state of every episode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import as_plain_array, take, zeros_like_result
from jaxrl_recover.planning.episodes import Episodes
from jaxrl_recover.planning.simulator import Simulator, State

# An argmax holds many candidates for each state, so states are taken in chunks: at most this
# many, and fewer if the features of all their actions would hold more numbers than this.
_CHUNK_STATES, _CHUNK_ENTRIES = 512, 2**25


def map_states(
    sim: Simulator, function: Callable[[State], Any], episodes: Episodes, share: bool = True
) -> Any:
    """`vmap` over the episodes' states, in equal chunks of bounded memory.

    With `share`, equal states get one result, so a simulator with few states costs few calls.
    """
    count = len(episodes.returns)
    options = len(sim.actions.array) if isinstance(sim.actions, Finite) else sim.actions.dim
    largest = min(max(_CHUNK_ENTRIES // (options * (sim.dim or 1)), 1), _CHUNK_STATES)
    chunks = -(-count // largest)
    size = -(-count // chunks)
    mapped = jax.vmap(function, axis_size=size)
    if chunks == 1:
        return mapped(episodes.states)
    groups = _group_equal(episodes.states, count) if share else jnp.arange(count)
    members = jnp.zeros(chunks * size, jnp.int32).at[groups].max(jnp.arange(count, dtype=jnp.int32))

    def chunk(index: jax.Array) -> Any:
        return mapped(take(episodes.states, members.reshape(chunks, size)[index]))

    def fill(index: jax.Array, results: Any) -> Any:
        return jax.tree.map(lambda stack, leaf: stack.at[index].set(leaf), results, chunk(index))

    blank = zeros_like_result(lambda: jax.lax.map(chunk, jnp.arange(chunks)))
    results = jax.lax.fori_loop(0, groups.max() // size + 1, fill, blank)
    return take(results, divmod(groups, size))


def _group_equal(states: State, count: int) -> jax.Array:
    """Numbers from 0 up, which two states share only if they are equal."""
    leaves = [jax.vmap(jnp.ravel)(as_plain_array(leaf)) for leaf in jax.tree.leaves(states)]
    # Sorting by any mix of the entries brings equal states together.
    mix = jnp.zeros(count, jnp.float32)
    for number, leaf in enumerate(leaves):
        weights = jnp.sin(jnp.arange(leaf.shape[1], dtype=jnp.float32) + 0.7 * (number + 1))
        mix += jnp.sum(jnp.real(leaf).astype(jnp.float32) * weights, axis=1)
    order, new = jnp.argsort(mix), jnp.zeros(count - 1, bool)
    for leaf in leaves:
        new |= jnp.any(leaf[order[1:]] != leaf[order[:-1]], axis=1)
    numbers = jnp.cumulative_sum(new, dtype=jnp.int32, include_initial=True)
    return jnp.zeros_like(numbers).at[order].set(numbers)
