"""Episodes under an actor, kept whole so that they can be differentiated.

An endless problem is played in windows. Actions in a window's first half are learned from, and
its second half shows their consequences. That half's length, the lookahead, may change from call
to call with no new compilation, since blocks of steps beyond it are skipped.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree, compiled, pytree, replace
from jaxrl_recover.actions import Box, Integers
from jaxrl_recover.mdp.limits import clip
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.simulator import (
    Reset,
    Signature,
    Simulator,
    State,
    conform,
    find_signature,
    is_terminal,
)
from jaxrl_recover.numerics.arrays import (
    as_plain_array,
    choose,
    is_float,
    restore_like,
    zeros_like_result,
)
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.networks import Actor, clock_of
from jaxrl_recover.solving.pathwise.policy import to_actions
from jaxrl_recover.solving.policy import count_entries, observation

BLOCK = 16
_PATIENCE = 0.5
_RARE_DRAWS = 0.5  # In an episode of a window, under importance sampling.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shapes:
    """What is fixed in a run's programs.

    Attributes:
        relaxation: The place among `relaxations` of the simulator that is trained on.
        leaves: Of its state and action, with `structure`.
        whole: For each leaf of the state, whether it was relaxed from integers.
        batch: The episodes in one estimate of the gradient.
        blocks: The longest lookahead of an endless problem.
    """

    relaxation: int
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: PyTreeDef
    dtype: np.dtype
    whole: tuple[bool, ...]
    batch: int = 0
    blocks: int = 0

    @classmethod
    def of(cls, sim: Simulator, dtype: np.dtype) -> "Shapes":
        """Return those of the first relaxation that can be traced, with no sizes yet."""
        *relaxed, _ = relaxations(sim, dtype)
        place, signature = len(relaxed), (own := find_signature(sim, dtype))
        for number in reversed(range(len(relaxed))):
            # An index or a bit operation refuses a fraction, each in its own way.
            with contextlib.suppress(TypeError, IndexError, ValueError):
                found = find_signature(relaxed[number], dtype)
                count_entries(relaxed[number], found)
                place, signature = number, found
        leaves, structure = jax.tree.flatten((signature.state, signature.action))
        pairs = zip(jax.tree.leaves(own.state), leaves, strict=False)
        whole = tuple(is_float(now) and not is_float(was) for was, now in pairs)
        return cls(place, tuple(leaves), structure, signature.dtype, whole)


@pytree
class TrainingProblem:
    """A problem as it is trained on.

    Attributes:
        sim: In place of `Integers`, it takes fractions if it can.
        integers: The problem's own actions, if they are `Integers`.
        proposal: If a step has rare outcomes, its keys come from here, with weights.
    """

    sim: Simulator
    integers: Integers | None
    shapes: Shapes
    proposal: Proposal | None

    @classmethod
    def of(
        cls, sim: Simulator, shapes: Shapes, proposal: Proposal | None = None
    ) -> "TrainingProblem":
        integers = sim.actions if isinstance(sim.actions, Integers) else None
        return cls(relaxations(sim, shapes.dtype)[shapes.relaxation], integers, shapes, proposal)

    @property
    def dtype(self) -> np.dtype:
        return self.shapes.dtype

    @property
    def batch(self) -> int:
        return self.shapes.batch

    @property
    def blocks(self) -> int:
        return self.shapes.blocks

    @property
    def signature(self) -> Signature:
        state, action = jax.tree.unflatten(self.shapes.structure, self.shapes.leaves)
        return Signature(state, action, self.dtype)

    @property
    def length(self) -> int:
        """The steps in the longest window."""
        return self.sim.horizon or 2 * self.blocks * BLOCK

    @property
    def times(self) -> jax.Array:
        return jnp.arange(self.length, dtype=jnp.int32)

    def window(self, lookahead: jax.Array) -> jax.Array | int:
        return self.sim.horizon or 2 * BLOCK * lookahead

    def learned(self, lookahead: jax.Array) -> jax.Array | int:
        """Return the steps of a window whose actions are learned from."""
        return self.sim.horizon or BLOCK * lookahead

    def weights(self, lookahead: jax.Array, t: jax.Array) -> jax.Array:
        """Return how much the action of step t counts in learning.

        One policy is best in all states at once, so late steps may count for more than their
        discount, and are then not simulated in vain.
        """
        discounts = self.sim.discount ** (_PATIENCE * t.astype(self.dtype))
        return jnp.where(t < self.learned(lookahead), discounts, 0)

    def reset(self, key: jax.Array) -> State:
        """Return a batch of starts."""
        like, keys = self.signature.state, jax.random.split(key, self.batch)
        starts = jax.vmap(lambda key: conform("state", self.sim.reset(key), like))(keys)
        return jax.tree.map(as_plain_array, starts)

    def restored(self, states: State) -> State:
        """Random keys within stored states are held as their bits."""
        return jax.tree.map(restore_like, states, self.signature.state)

    def rounded(self, states: State, dtype: DTypeLike) -> State:
        """Return the states with each relaxed leaf a whole number of this type."""
        leaves, structure = jax.tree.flatten(states)
        pairs = zip(leaves, self.shapes.whole, strict=True)
        leaves = [jnp.round(it).astype(dtype) if whole else it for it, whole in pairs]
        return jax.tree.unflatten(structure, leaves)

    def level(self, t: jax.Array | int) -> jax.Array:
        return jnp.int32(t if self.sim.horizon else 0)

    def observe(self, states: State, t: jax.Array | int = 0) -> jax.Array:
        """(n, entries)"""
        see = partial(observation, self.sim.observe, self.level(t), dtype=self.dtype)
        return jax.vmap(see)(states)

    def ended(self, states: State, t: jax.Array | int = 0) -> jax.Array:
        """(n,)"""
        return jax.vmap(partial(is_terminal, self.sim, self.level(t)))(states)


def relaxations(sim: Simulator, dtype: np.dtype) -> list[Simulator]:
    """Return the ways to step with fractions, the most complete first. The last is `sim`."""
    if not isinstance(actions := sim.actions, Integers):
        return [sim]
    box = Box(actions.low.astype(dtype), actions.high.astype(dtype))
    relaxed = replace(sim, actions=box)
    return [replace(relaxed, reset=Partial(_with_floats, box.low[0], sim.reset)), relaxed, sim]


def _with_floats(like: jax.Array, reset: Reset, key: jax.Array) -> State:
    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(like.dtype) if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(lambda leaf: cast(jnp.asarray(leaf)), reset(key))


class EpisodeDraws(NamedTuple):
    """All that decides n episodes, but for the actor. Proposals are moved in standard units."""

    starts: State
    key: jax.Array  # Its bits.
    twins: jax.Array  # (n,). Episodes with equal numbers meet the same noise in the simulator.
    lookahead: jax.Array  # In blocks.
    reach: jax.Array  # Episodes end after so many steps.
    jitter: jax.Array  # The deviation of independent noise on every proposal.
    shifts: jax.Array  # (n, dim). They are added to the proposals from `first` to `last`.
    first: jax.Array  # (n,)
    last: jax.Array  # (n,)
    rounded: jax.Array  # Integers are rounded, as they are when the policy acts.


class Window(NamedTuple):
    """A window of episodes, (T, n, ...). Steps beyond the window hold zeros."""

    states: State
    running: jax.Array
    noise: Noise
    jitters: jax.Array  # Standard normal.
    actions: jax.Array
    rewards: jax.Array  # Times the weights.
    weights: jax.Array  # Of importance sampling, for the episode up to and with this step.


def stepper(task: TrainingProblem, batch: EpisodeDraws) -> Callable[..., PyTree]:
    """Return the function (actor, t, states, noise, jitters) -> (rewards, next states), actions."""
    sim, signature = task.sim, task.signature
    transition = jax.vmap(split_step(sim, signature).transition, (0, None, 0, 0))

    def step(actor: Actor, t: jax.Array, states: State, noise: Noise, moves: jax.Array) -> PyTree:
        h = task.level(t)
        x = actor.standardise(task.observe(states, t))
        proposals = actor.weights(x, clock_of(h, sim.horizon, task.dtype)) + moves
        # A clip that is sharper than the jitter would let proposals hide from it beyond a limit.
        softness = jnp.logaddexp(actor.softness, jnp.log(jnp.where(batch.rounded, 0, batch.jitter)))
        actor = actor._replace(softness=softness)
        actions = to_actions(actor, sim.actions, sim.limits, h, states, proposals)
        if task.integers is not None:
            whole = jax.vmap(partial(clip, task.integers, sim.limits, h))(
                states, jnp.round(actions)
            )
            rounded = batch.rounded | (not is_float(signature.action))
            actions = jnp.where(rounded, whole.astype(actions.dtype), actions)
        return transition(noise, h, states, actions.astype(signature.action.dtype)), actions

    return step


def moves_at(batch: EpisodeDraws, t: jax.Array, jitters: jax.Array) -> jax.Array:
    """Return what is added to the proposals of step t."""
    return batch.jitter * jitters + jnp.where(is_shifted(batch, t)[:, None], batch.shifts, 0)


def is_shifted(batch: EpisodeDraws, t: jax.Array) -> jax.Array:
    return (batch.first <= t) & (t <= batch.last)


def _proposed(
    task: TrainingProblem, batch: EpisodeDraws, keys: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the keys to step with, (T, n), and the episodes' weights after each."""
    if task.proposal is None:
        return keys, jnp.ones(keys.shape, task.dtype)
    chance = _RARE_DRAWS / jnp.asarray(task.window(batch.lookahead), task.dtype)
    drawn, ratios = task.proposal.draw_mixed(keys.ravel(), jnp.tile(batch.twins, len(keys)), chance)
    return drawn.reshape(keys.shape), weights * jnp.cumprod(ratios.reshape(keys.shape), axis=0)


@compiled(level=1)
def play(task: TrainingProblem, actor: Actor, batch: EpisodeDraws) -> Window:
    """Play one window."""
    sim, count, step = task.sim, task.batch, stepper(task, batch)
    draw, key = split_step(sim, task.signature).draw, jax.random.wrap_key_data(batch.key)

    def advance(carry: PyTree, given: PyTree) -> PyTree:
        (states, running), (t, noise, jitters) = carry, given
        (rewards, following), actions = step(actor, t, states, noise, moves_at(batch, t, jitters))
        found = jax.tree.map(as_plain_array, states), running, actions, rewards
        if sim.terminal is not None:
            following = jax.vmap(choose)(running, following, states)
            running &= ~task.ended(following, jnp.minimum(t + 1, task.length - 1))
        return (following, running & (t + 1 < batch.reach)), found

    def run(carry: PyTree, times: jax.Array) -> tuple[PyTree, Window]:
        # Drawing for all steps at once is several times faster than drawing at each.
        noise_key, jitter_key = jax.random.split(jax.random.fold_in(key, times[0]))
        keys = jax.random.split(noise_key, (len(times), count))[:, batch.twins]
        keys, weights = _proposed(task, batch, keys, carry[1])
        noise, shape = jax.vmap(jax.vmap(draw))(keys), (len(times), *batch.shifts.shape)
        jitters = jax.lax.cond(
            batch.jitter > 0,
            lambda: jax.random.normal(jitter_key, shape, task.dtype),
            lambda: jnp.zeros(shape, task.dtype),
        )
        end, (states, running, actions, rewards) = jax.lax.scan(
            advance, carry[0], (times, noise, jitters)
        )
        rewards = jnp.where(running, weights * rewards, 0)
        return (end, weights[-1]), Window(
            states, running, noise, jitters, actions, rewards, weights
        )

    def block(number: jax.Array, carry: PyTree) -> PyTree:
        times = number * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        present, steps = run(carry[0], times)
        store = partial(jax.lax.dynamic_update_slice_in_dim, start_index=times[0], axis=0)
        return present, jax.tree.map(store, carry[1], steps)

    start = task.restored(batch.starts)
    start = (start, ~task.ended(start)), jnp.ones(count, task.dtype)
    if sim.horizon is not None:
        return run(start, task.times)[1]
    blank = zeros_like_result(lambda: run(start, task.times)[1])
    return jax.lax.fori_loop(jnp.int32(0), 2 * batch.lookahead, block, (start, blank))[1]
