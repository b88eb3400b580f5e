"""A problem as it is trained on: relaxed from integers to fractions, and with fixed sizes."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial, PyTreeDef
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import pytree, replace
from jaxrl_recover.actions import Box, Integers
from jaxrl_recover.mdp.simulator import (
    Reset,
    Signature,
    Simulator,
    State,
    conform,
    find_signature,
    is_terminal,
)
from jaxrl_recover.numerics.arrays import as_plain_array, is_float, restore_like
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.settings import (
    ActorUpdate,
    CriticUpdate,
    EpisodeSampling,
    GradientTest,
)
from jaxrl_recover.solving.policy import count_entries, observation

BLOCK = 16  # An endless problem's lookahead is counted in blocks of so many steps.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TrainingSpec:
    """The shapes and settings that are fixed in a run's programs. Equal ones share programs.

    Attributes:
        relaxation: The index among `_relaxations` of the simulator that is trained on.
        leaves: The shapes and types of that simulator's state and action, under `structure`.
        relaxed: For each leaf of the state, whether it was relaxed from integers.
        batch_size: The episodes in one estimate of the gradient.
        blocks: The longest lookahead of an endless problem.
    """

    relaxation: int
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: PyTreeDef
    dtype: np.dtype
    relaxed: tuple[bool, ...]
    batch_size: int = 0
    blocks: int = 0
    episodes: EpisodeSampling = dataclasses.field(default_factory=EpisodeSampling)
    actor: ActorUpdate = dataclasses.field(default_factory=ActorUpdate)
    critic: CriticUpdate = dataclasses.field(default_factory=CriticUpdate)
    gradient_test: GradientTest = dataclasses.field(default_factory=GradientTest)

    @classmethod
    def of(cls, sim: Simulator, dtype: np.dtype) -> "TrainingSpec":
        """Return the spec of the first relaxation that can be traced, with no sizes yet."""
        *candidates, _ = _relaxations(sim, dtype)
        relaxation, signature = len(candidates), (original := find_signature(sim, dtype))
        for index in reversed(range(len(candidates))):
            # An index or a bit operation refuses a fraction, each in its own way.
            with contextlib.suppress(TypeError, IndexError, ValueError):
                found = find_signature(candidates[index], dtype)
                count_entries(candidates[index], found)
                relaxation, signature = index, found
        leaves, structure = jax.tree.flatten((signature.state, signature.action))
        pairs = zip(jax.tree.leaves(original.state), leaves, strict=False)
        relaxed = tuple(is_float(now) and not is_float(was) for was, now in pairs)
        return cls(relaxation, tuple(leaves), structure, signature.dtype, relaxed)


@pytree
class TrainingProblem:
    """A simulator that is ready for training.

    Attributes:
        sim: The simulator, which takes fractions in place of `Integers` if it can.
        integers: The problem's own actions, if they are `Integers`.
        proposal: If a step has rare outcomes, its keys come from here, with importance weights.
    """

    sim: Simulator
    integers: Integers | None
    spec: TrainingSpec
    proposal: Proposal | None

    @classmethod
    def of(
        cls, sim: Simulator, spec: TrainingSpec, proposal: Proposal | None = None
    ) -> "TrainingProblem":
        """Return the problem with the relaxation of `sim` that the spec names."""
        integers = sim.actions if isinstance(sim.actions, Integers) else None
        return cls(_relaxations(sim, spec.dtype)[spec.relaxation], integers, spec, proposal)

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def batch_size(self) -> int:
        return self.spec.batch_size

    @property
    def signature(self) -> Signature:
        state, action = jax.tree.unflatten(self.spec.structure, self.spec.leaves)
        return Signature(state, action, self.dtype)

    @property
    def length(self) -> int:
        """The number of steps in the longest window."""
        return self.sim.horizon or 2 * self.spec.blocks * BLOCK

    @property
    def times(self) -> Int[Array, " T"]:
        """The index of each step in the longest window."""
        return jnp.arange(self.length, dtype=jnp.int32)

    def window_steps(self, lookahead: Int[Array, ""]) -> Int[Array, ""] | int:
        """Return the number of steps in a window with this lookahead."""
        return self.sim.horizon or 2 * BLOCK * lookahead

    def learned_steps(self, lookahead: Int[Array, ""]) -> Int[Array, ""] | int:
        """Return the number of steps at the start of a window whose actions are learned from."""
        return self.sim.horizon or BLOCK * lookahead

    def discounts(self, t: Int[Array, "*T"]) -> Float[Array, "*T"]:
        """Return the discount to the power of t."""
        return self.sim.discount ** t.astype(self.dtype)

    def step_weights(self, lookahead: Int[Array, ""], t: Int[Array, "*T"]) -> Float[Array, "*T"]:
        """Return how much the action of step t counts in learning.

        One policy is best in all states at once, so late steps may count for more than their
        discount, and are then not simulated in vain.
        """
        weights = self.sim.discount ** (self.spec.episodes.discount_power * t.astype(self.dtype))
        return jnp.where(t < self.learned_steps(lookahead), weights, 0)

    def reset(self, key: jax.Array) -> State:
        """Return a batch of start states, with any random keys in them as bits."""
        like, keys = self.signature.state, jax.random.split(key, self.batch_size)
        starts = jax.vmap(lambda key: conform("state", self.sim.reset(key), like))(keys)
        return jax.tree.map(as_plain_array, starts)

    def restore_keys(self, states: State) -> State:
        """Return stored states with their random keys, which are stored as bits, restored."""
        return jax.tree.map(restore_like, states, self.signature.state)

    def round_states(self, states: State, dtype: DTypeLike) -> State:
        """Return the states with each relaxed leaf a whole number of this type."""
        leaves, structure = jax.tree.flatten(states)
        pairs = zip(leaves, self.spec.relaxed, strict=True)
        leaves = [jnp.round(leaf).astype(dtype) if relaxed else leaf for leaf, relaxed in pairs]
        return jax.tree.unflatten(structure, leaves)

    def level(self, t: Int[Array, ""] | int) -> Int[Array, ""]:
        """Return the level that the simulator is given at step t, which is 0 if it is endless."""
        return jnp.int32(t if self.sim.horizon else 0)

    def observe(self, states: State, t: Int[Array, ""] | int = 0) -> Float[Array, "n entries"]:
        """Return what the networks see of a batch of states at step t."""
        observe_one = partial(observation, self.sim.observe, self.level(t), dtype=self.dtype)
        return jax.vmap(observe_one)(states)

    def is_terminal(self, states: State, t: Int[Array, ""] | int = 0) -> Bool[Array, " n"]:
        """Return whether each of a batch of states ends its episode at step t."""
        return jax.vmap(partial(is_terminal, self.sim, self.level(t)))(states)


def _relaxations(sim: Simulator, dtype: np.dtype) -> list[Simulator]:
    """Return the ways to step with fractions, the most complete first. The last is `sim`."""
    if not isinstance(actions := sim.actions, Integers):
        return [sim]
    box = Box(actions.low.astype(dtype), actions.high.astype(dtype))
    relaxed = replace(sim, actions=box)
    return [replace(relaxed, reset=Partial(_reset_to_floats, box.low[0], sim.reset)), relaxed, sim]


def _reset_to_floats(like: jax.Array, reset: Reset, key: jax.Array) -> State:
    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(like.dtype) if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(lambda leaf: cast(jnp.asarray(leaf)), reset(key))
