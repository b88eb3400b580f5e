"""A batch of episodes that advance together on the device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import Box, Finite, Integers
from jaxrl_recover.mdp.limits import clip, is_empty
from jaxrl_recover.mdp.simulator import (
    Signature,
    Simulator,
    State,
    allowed_rows,
    conform,
    is_terminal,
)
from jaxrl_recover.numerics.arrays import (
    Tree,
    as_plain_array,
    choose,
    is_key,
    sort_floats,
    take,
    zero_stacks,
    zeros_like_result,
)

# An argmax holds many candidates for each state, so states are taken in chunks: at most this
# many, and fewer if the features of all their actions would hold more numbers than this.
CHUNK_STATES, _CHUNK_ENTRIES = 512, 2**25


class Episodes(NamedTuple):
    """A batch of n episodes at one level."""

    states: State
    returns: Float[Array, " n"]
    running: Bool[Array, " n"]  # False from the first terminal state on.
    steps: Int[Array, ""]  # Simulator steps so far, over the whole batch.


class Steps(NamedTuple):
    """The first T steps of k episodes."""

    states: State  # Each leaf is (T + 1, k, ...). An episode that has ended keeps its last.
    actions: Shaped[Array, "T k *action"]
    rewards: Float[Array, "T k"]  # They are not discounted.
    running: Bool[Array, "T k"]  # Where it is false, the action and the reward are 0.

    @classmethod
    def before(cls, start: Episodes, signature: Signature, length: int, count: int) -> "Steps":
        """Return empty buffers for so many steps of the first `count` episodes."""
        states = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf[:count], (length + 1, count, *leaf.shape[1:])),
            start.states,
        )
        likes = (
            signature.action,
            *(jax.ShapeDtypeStruct((), dtype) for dtype in (signature.dtype, bool)),
        )
        return cls(states, *zero_stacks(likes, length, count))

    def record(
        self, h: jax.Array, before: Episodes, actions: jax.Array, rewards: jax.Array, after: State
    ) -> "Steps":
        """Add level h's step, unless the buffers end before it."""

        def put(at: jax.Array, stack: jax.Array, leaf: jax.Array) -> jax.Array:
            leaf = leaf[: stack.shape[1]]
            return stack.at[at].set(leaf if is_key(leaf) else leaf.astype(stack.dtype), mode="drop")

        taken = jax.vmap(choose)(before.running, actions, jnp.zeros_like(actions))
        others = map(partial(put, h), self[1:], (taken, rewards, before.running))
        return Steps(jax.tree.map(partial(put, h + 1), self.states, after), *others)


def begin(
    sim: Simulator, signature: Signature, h: Int[Array, ""], states: State, count: int
) -> Episodes:
    """Return `count` episodes that start from these states on level h."""
    running = ~jax.vmap(partial(is_terminal, sim, h), axis_size=count)(states)
    return Episodes(states, jnp.zeros(count, signature.dtype), running, jnp.int32(0))


def begin_at_reset(key: jax.Array, sim: Simulator, signature: Signature, count: int) -> Episodes:
    """Return `count` episodes that start from the simulator's `reset`."""
    keys = jax.random.split(key, count)
    states = jax.vmap(lambda key: conform("state", sim.reset(key), signature.state))(keys)
    return begin(sim, signature, jnp.int32(0), states, count)


def advance(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: Int[Array, ""],
    episodes: Episodes,
    actions: Shaped[Array, " n *action"],
    since: jax.Array | int | None = None,
) -> Episodes:
    """Take level h's step. An episode that has ended keeps its state and earns nothing.

    The reward is discounted to the level `since`. `key` may hold a key for each episode.
    """
    return advance_with_rewards(key, sim, signature, h, episodes, actions, since)[0]


def advance_with_rewards(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: Int[Array, ""],
    episodes: Episodes,
    actions: Shaped[Array, " n *action"],
    since: jax.Array | int | None = None,
) -> tuple[Episodes, Float[Array, " n"]]:
    """Take a step as `advance` does, and also return each episode's reward before any discount."""

    def one(key: jax.Array, state: State, action: jax.Array, running: jax.Array) -> PyTree:
        reward, following = sim.step(key, h, state, action)
        reward = jnp.asarray(reward, signature.dtype)
        following = conform("state", following, signature.state)
        ended = is_terminal(sim, jnp.minimum(h + 1, sim.horizon - 1), following)
        return choose(running, following, state), jnp.where(running, reward, 0), running & ~ended

    keys = key if key.ndim else jax.random.split(jax.random.fold_in(key, h), len(actions))
    states, rewards, running = jax.vmap(one)(keys, episodes.states, actions, episodes.running)
    weight = 1 if since is None else discount_over(sim, h - since, signature.dtype)
    returns = episodes.returns + weight * rewards
    steps = episodes.steps + episodes.running.sum(dtype=jnp.int32)
    return Episodes(states, returns, running, steps), rewards


def discount_over(sim: Simulator, steps: jax.Array, dtype: DTypeLike) -> jax.Array | int:
    """Return the weight of a reward that comes so many steps later."""
    return 1 if sim.discount == 1 else sim.discount ** steps.astype(dtype)


def returns_to_go(
    discount: float, rewards: Float[Array, " levels *batch"]
) -> Float[Array, " levels *batch"]:
    """Return the sum of the rewards from each level on, discounted to that level."""

    def add(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (reward + discount * later,) * 2

    return jax.lax.scan(add, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def permitted(
    sim: Simulator, h: Int[Array, ""], states: State, actions: Shaped[Array, " n *action"]
) -> Shaped[Array, " n *action"]:
    """Return, for each episode, the allowed action that is nearest to the given one."""
    if sim.limits is not None and isinstance(sim.actions, Box | Integers):
        return jax.vmap(partial(clip, sim.actions, sim.limits, h))(states, actions)
    if sim.allowed is None or not isinstance(sim.actions, Finite):
        return actions
    masks = jax.vmap(partial(allowed_rows, sim, h))(states)
    return sim.actions.array[jax.vmap(sim.actions.nearest)(actions, masks)]


def stuck(sim: Simulator, h: Int[Array, ""], episodes: Episodes) -> Bool[Array, " n"]:
    """Return which episodes are running with no action allowed."""
    if sim.limits is not None and isinstance(sim.actions, Box | Integers):
        empty = jax.vmap(partial(is_empty, sim.actions, sim.limits, h))(episodes.states)
        return episodes.running & empty
    if sim.allowed is None:
        return jnp.zeros_like(episodes.running)
    return episodes.running & ~jax.vmap(partial(allowed_rows, sim, h))(episodes.states).any(axis=1)


def in_batches(
    key: jax.Array, sim: Simulator, count: int, run: Callable[[jax.Array, jax.Array], Tree]
) -> Tree:
    """Call `run(key, episode numbers)` on all episodes at once or, if sequential, one by one.

    The result has a new first axis over those batches.
    """
    if not sim.sequential:
        return jax.tree.map(lambda leaf: leaf[None], run(key, jnp.arange(count)))
    return jax.lax.map(lambda at: run(jax.random.fold_in(key, at), at[None]), jnp.arange(count))


def live_rows(live: Bool[Array, " n"]) -> Int[Array, " n"]:
    """Return row numbers that repeat live rows in place of the others, if any is live."""
    rows = jnp.arange(len(live))
    substitutes = jnp.argsort(~live)[rows % jnp.maximum(live.sum(), 1)]
    return jnp.where(live | ~live.any(), rows, substitutes)


def random_actions(
    key: jax.Array, sim: Simulator, signature: Signature, count: int
) -> Shaped[Array, " n *action"]:
    """Return `count` independent samples of the action set."""
    keys = jax.random.split(key, count)
    return jax.vmap(lambda key: sim.actions.sample(key, signature.dtype))(keys)


def spread_actions(
    key: jax.Array, sim: Simulator, signature: Signature, count: int
) -> Shaped[Array, " n *action"]:
    """Return random actions. From a finite set, none is drawn again until all have been."""
    if not isinstance(sim.actions, Finite):
        return random_actions(key, sim, signature, count)
    order = jax.random.permutation(key, len(sim.actions.array))
    return sim.actions.array[order[jnp.arange(count) % len(order)]]


def largest_chunk(sim: Simulator) -> int:
    """Return the most states that a policy should act on at once."""
    options = len(sim.actions.array) if isinstance(sim.actions, Finite) else sim.actions.dim
    fitting = at_once(_CHUNK_ENTRIES) // (options * (sim.dim or 1))
    return min(max(fitting, 1), at_once(CHUNK_STATES))


def map_states(
    sim: Simulator, function: Callable[[State], Tree], episodes: Episodes, share: bool = True
) -> Tree:
    """Map a function over the episodes' states, in equal chunks of bounded memory.

    With `share`, equal states get one result, so a simulator with few states costs few calls.
    """
    count = len(episodes.returns)
    chunks = -(-count // largest_chunk(sim))
    size = -(-count // chunks)
    mapped = jax.vmap(function, axis_size=size)
    if chunks == 1:
        return mapped(episodes.states)
    groups = _group_equal(episodes.states, count) if share else jnp.arange(count)
    members = jnp.zeros(chunks * size, jnp.int32).at[groups].max(jnp.arange(count, dtype=jnp.int32))

    def chunk(index: jax.Array) -> Tree:
        return mapped(take(episodes.states, members.reshape(chunks, size)[index]))

    def fill(index: jax.Array, results: Tree) -> Tree:
        return jax.tree.map(lambda stack, leaf: stack.at[index].set(leaf), results, chunk(index))

    blank = zeros_like_result(lambda: jax.lax.map(chunk, jnp.arange(chunks)))
    results = jax.lax.fori_loop(0, groups.max() // size + 1 if share else chunks, fill, blank)
    return take(results, divmod(groups, size))


def _group_equal(states: State, count: int) -> Int[Array, " n"]:
    """Return group numbers from 0 up, which two states share only if they are equal."""
    leaves = [jax.vmap(jnp.ravel)(as_plain_array(leaf)) for leaf in jax.tree.leaves(states)]
    # Sorting by any mix of the entries brings equal states together.
    mix = jnp.zeros(count, jnp.float32)
    for number, leaf in enumerate(leaves):
        weights = jnp.sin(jnp.arange(leaf.shape[1], dtype=jnp.float32) + 0.7 * (number + 1))
        mix += jnp.real(leaf).astype(jnp.float32) @ weights

    def number_groups() -> jax.Array:
        order, new = jnp.argsort(mix), jnp.zeros(count - 1, bool)
        for leaf in leaves:
            new |= jnp.any(leaf[order[1:]] != leaf[order[:-1]], axis=1)
        numbers = jnp.cumulative_sum(new, dtype=jnp.int32, include_initial=True)
        return jnp.zeros_like(numbers).at[order].set(numbers)

    mostly_apart = jnp.mean(jnp.diff(sort_floats(mix)) > 0) > 0.9
    return jax.lax.cond(mostly_apart, lambda: jnp.arange(count, dtype=jnp.int32), number_groups)
