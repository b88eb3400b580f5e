"""The simulator on NumPy batches of any length, through programs of a few fixed shapes."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt32, UInt64

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.rare_outcomes import Situations
from jaxrl_recover.mdp.simulator import (
    Signature,
    Simulator,
    State,
    allowed_rows,
    conform,
    find_signature,
    is_terminal,
    not_finite,
)
from jaxrl_recover.numerics.arrays import as_plain_array, is_key, restore_like, take
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.method import Unsuitable
from jaxrl_recover.solving.policy import observation
from jaxrl_recover.solving.tabular.lookup import mix_bits, salts

Leaves: TypeAlias = list[np.ndarray]
"""A batch of states or of noise, as plain arrays with one row each."""

_SMALL_CALL, _LARGE_CALL = 2**13, 2**19  # Steps of a state of up to 16 bytes.
_UNPADDED, _WIDEST = 256, 2**14  # Scenarios of a call.


class Pairs(NamedTuple):
    """n states, each with a level and the number of an action."""

    levels: Int[np.ndarray, " n"]
    states: Leaves
    actions: Int[np.ndarray, " n"]


class ScenarioOutcomes(NamedTuple):
    """What n pairs give under K scenarios."""

    rewards: Float[np.ndarray, "n K"]
    codes: UInt64[np.ndarray, "n K"]  # Hashes of the next states.
    states: Leaves  # Each leaf starts with the same two axes.


class Inspection(NamedTuple):
    """What the simulator says of n states without stepping them."""

    terminal: Bool[np.ndarray, " n"]
    allowed: Bool[np.ndarray, "n A"]
    observations: Float[np.ndarray, "n m"]


@dataclasses.dataclass
class Stepper:
    """Counts the simulator steps, and raises `Unsuitable` before they pass `budget`."""

    sim: Simulator
    facts: Facts
    budget: float
    steps: int = 0
    # The dear part of a step is a draw that needs the level or the action, and not the state.
    shares_draws: bool = False

    @property
    def actions(self) -> Shaped[np.ndarray, "A ..."]:
        assert isinstance(self.sim.actions, Finite)
        return np.asarray(self.sim.actions.array)

    @property
    def steps_a_call(self) -> int:
        return at_once(_LARGE_CALL) // max(self.facts.signature.bytes // 16, 1)

    def reset(
        self, key: jax.Array, number: int, count: int
    ) -> tuple[UInt64[np.ndarray, " count"], Leaves]:
        """Return the codes and the leaves of `count` starts. Each `number` gives others."""
        found = _reset(key, np.int32(number), self.sim, self.facts.signature.dtype, count)
        codes, states = jax.device_get(found)
        return _as_codes(codes), states

    def inspect(self, levels: Int[np.ndarray, " n"], states: Leaves) -> Inspection:
        """Return which states are terminal, which actions they allow, and their observations."""
        if not any((self.sim.terminal, self.sim.allowed, self.sim.observe)):
            allowed = np.ones((len(levels), len(self.actions)), bool)
            return Inspection(np.zeros(len(levels), bool), allowed, self.entries(states))
        program = partial(_inspect, self.sim, self.facts.signature.dtype)
        return Inspection(*self._in_pieces(program, (self._shown(levels), states), 16))

    def entries(self, states: Leaves) -> Float[np.ndarray, "n m"]:
        """Return all the numbers in each state, but for its random keys."""
        likes, dtype = jax.tree.leaves(self.facts.signature.state), self.facts.signature.dtype
        plain = [leaf for leaf, like in zip(states, likes, strict=True) if not is_key(like)]
        flat = [leaf.reshape(len(leaf), -1) for leaf in plain] or [np.zeros((len(states[0]), 1))]
        return np.concatenate(flat, axis=1, dtype=dtype)

    def step(self, pairs: Pairs, noise: Leaves, alike: bool = False) -> ScenarioOutcomes:
        """Step every pair under every scenario. Pairs that are `alike` differ only in state."""
        count = len(noise[0]) if noise else 1
        cost = (
            count * sum(self._sizes(len(pairs.levels), count))
            if self.facts.on_host
            else count * len(pairs.levels)
        )
        if self.steps + cost > self.budget:
            raise Unsuitable("its table takes more steps than the budget leaves", self.steps)
        self.steps += cost
        program = partial(_step, self.sim, self.facts.signature.dtype, self.facts.on_host, alike)
        rows = self._shown(pairs.levels), pairs.states, self.actions[pairs.actions]
        width = count if self.facts.on_host else _padded_width(count)
        blocks = [
            self._in_pieces(partial(program, _block(noise, start, width)), rows, width, alike)
            for start in range(0, count, width)
        ]
        rewards, codes, states = _joined(blocks, 1, count)
        if not np.isfinite(rewards).all():
            level, state, action = take(pairs, np.argwhere(~np.isfinite(rewards))[0, 0])
            raise not_finite(
                f"at level {level}, for the action {self.actions[action]} in the state "
                f"{self.describe(state)}"
            )
        return ScenarioOutcomes(rewards, _as_codes(codes), states)

    def situations(self, pairs: Pairs) -> Situations:
        """Return the pairs as the simulator is given them."""
        states = jax.tree.unflatten(jax.tree.structure(self.facts.signature.state), pairs.states)
        return Situations(self._shown(pairs.levels), states, self.actions[pairs.actions])

    def describe(self, state: Leaves) -> str:
        structure = jax.tree.structure(self.facts.signature.state)
        return f"{jax.tree.unflatten(structure, map(str, state))!s:.300}"

    def _shown(self, levels: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        """Return the levels, or zeros if the simulator does not read them."""
        return (levels * self.facts.timed).astype(np.int32)

    def _in_pieces(
        self, program: Callable[..., PyTree], rows: PyTree, width: int, whole: bool = False
    ) -> PyTree:
        """Run a program on all rows, each of which takes `width` steps."""
        count, done, pieces = len(rows[0]), 0, []
        for size in self._sizes(count, width, whole):
            pieces.append(program(*take(rows, np.minimum(done + np.arange(size), count - 1))))
            done += size
        return _joined(pieces, 0, count)

    def _sizes(self, count: int, width: int, whole: bool = False) -> Iterator[int]:
        """Yield the rows of each call. A host's steps are too dear to pad with, and others not."""
        large = max(self.steps_a_call // width, 1)
        small = max(large * _SMALL_CALL // _LARGE_CALL, 1)
        while count > 0:
            if self.facts.on_host:
                # Adapters give equal keys equal draws only if a call repeats them.
                size = max(min(4 ** ((count.bit_length() - 1) // 2), large), min(width, 2))
            else:
                size = large if whole or count > 16 * small else small
            yield size
            count -= size


def _padded_width(scenarios: int) -> int:
    """Return the scenarios of a call. Many are rounded up, so that problems share programs."""
    grain = 1 if scenarios <= _UNPADDED else 2 ** (scenarios.bit_length() - 3)
    return min(-(-scenarios // grain) * grain, _WIDEST)


def _block(noise: Leaves, start: int, width: int) -> Leaves:
    return [leaf.take(start + np.arange(width), axis=0, mode="clip") for leaf in noise]


def _joined(pieces: list[PyTree], axis: int, count: int) -> PyTree:
    """Concatenate pieces on the host, and cut off the padding beyond `count`."""

    def join(*parts: np.ndarray) -> np.ndarray:
        whole = np.concatenate(parts, axis) if len(parts) > 1 else np.asarray(parts[0])
        return whole[(slice(None),) * axis + (slice(count),)]

    return jax.tree.map(join, *pieces)


def _as_codes(halves: UInt32[np.ndarray, "*batch 2"]) -> UInt64[np.ndarray, " *batch"]:
    return np.ascontiguousarray(halves).view(np.uint64)[..., 0]


def _as_state(leaves: Leaves, signature: Signature) -> State:
    likes, structure = jax.tree.flatten(signature.state)
    return jax.tree.unflatten(structure, map(restore_like, map(jnp.asarray, leaves), likes))


def _with_code(state: State) -> tuple[jax.Array, list[jax.Array]]:
    """Return the two halves of a state's code, by tabulation hashing, and its plain leaves."""
    leaves = [as_plain_array(leaf) for leaf in jax.tree.leaves(state)]
    words = jnp.concatenate([_as_words(leaf) for leaf in leaves])
    return mix_bits(words ^ salts(2, len(words))).sum(axis=1, dtype=jnp.uint32), leaves


def _as_words(leaf: jax.Array) -> jax.Array:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    if floating:
        leaf = jnp.where(leaf == 0, 0, leaf)  # -0.0 has other bits.
    if leaf.dtype.itemsize < 4:
        leaf = leaf.astype(jnp.float32 if floating else jnp.int32)
    return jax.lax.bitcast_convert_type(leaf, jnp.uint32).ravel()


@compiled("dtype", "count", level=1)
def _reset(key: jax.Array, number: np.int32, sim: Simulator, dtype: np.dtype, count: int) -> PyTree:
    like, keys = (
        find_signature(sim, dtype).state,
        jax.random.split(jax.random.fold_in(key, number), count),
    )
    return jax.vmap(lambda key: _with_code(conform("state", sim.reset(key), like)))(keys)


@compiled("dtype", level=1)
def _inspect(sim: Simulator, dtype: np.dtype, levels: jax.Array, states: Leaves) -> PyTree:
    signature = find_signature(sim, dtype)

    def one(h: jax.Array, leaves: Leaves) -> PyTree:
        state = _as_state(leaves, signature)
        seen = observation(sim.observe, h, state, dtype)
        return is_terminal(sim, h, state), allowed_rows(sim, h, state), seen

    return jax.vmap(one)(levels, states)


@compiled("dtype", "on_host", "alike", level=1)
def _step(
    sim: Simulator, dtype: np.dtype, on_host: bool, alike: bool, noise: Leaves, *pairs: PyTree
) -> PyTree:
    signature = find_signature(sim, dtype)
    transition = split_step(sim, signature).transition
    shape = len(pairs[0]), len(noise[0]) if noise else 1

    def one(drawn: PyTree, h: jax.Array, leaves: Leaves, action: jax.Array) -> PyTree:
        reward, following = transition(drawn, h, _as_state(leaves, signature), action)
        return reward, *_with_code(following)

    if on_host:  # An adapter would take an outer axis for separate problems.
        rows, draws = jnp.divmod(jnp.arange(shape[0] * shape[1]), shape[1])
        flat = jax.vmap(one)(take(noise, draws), *take(pairs, rows))
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), flat)
    under_all = jax.vmap(one, (0, None, None, None), axis_size=shape[1])
    if alike:
        levels, states, actions = pairs
        return jax.vmap(lambda one: under_all(noise, levels[0], one, actions[0]))(states)
    return jax.vmap(under_all, (None, 0, 0, 0))(noise, *pairs)
