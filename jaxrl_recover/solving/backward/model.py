"""The simulator as the host sees it: batches of NumPy states go in, and every step is counted.

Random keys within a state are held as their bits. The loops over levels are on the host, so that
pilot rollouts, guided rollouts and tests of the simulator share one small compiled program.

Under `limits`, an action here is a point of the whole box, which stands for the action that lies
likewise within the limits. Every point that is tried is then a different action.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.actions import Box
from jaxrl_recover.mdp.limits import stretch, unstretch
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin, permitted, stuck
from jaxrl_recover.mdp.simulator import (
    BatchPolicy,
    Policy,
    Signature,
    Simulator,
    State,
    allowed_rows,
    conform,
    find_signature,
)
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like, take
from jaxrl_recover.solving.backward.choices import Choices
from jaxrl_recover.solving.backward.noise import Draws, NoiseSource
from jaxrl_recover.solving.policy import observation

HostArray: TypeAlias = Any
"""An array that is JAX's within a compiled stage, and NumPy's on the host."""


class Step(NamedTuple):
    """One step of a batch of episodes, as NumPy arrays."""

    observations: Float[HostArray, "n m"]  # Before the step.
    running: Bool[HostArray, " n"]  # Before the step.
    masks: Bool[HostArray, "n K"] | None  # None if every action is allowed.
    stuck: Bool[HostArray, " n"]  # No action was allowed.
    actions: Shaped[HostArray, "n ..."]  # The allowed ones that are nearest to those asked for.
    rewards: Float[HostArray, " n"]
    following: State
    continuing: Bool[HostArray, " n"]  # The next state is not terminal.


@dataclasses.dataclass
class BatchedSimulator:
    """A simulator with a finite horizon, stepped in batches of one size.

    Attributes:
        endless: `sim` is the first steps of an endless problem.
        steps: The simulator steps so far.
    """

    sim: Simulator
    signature: Signature
    choices: Choices
    noise: NoiseSource
    batch: int
    endless: bool = False
    steps: int = 0

    def reset(self, rng: np.random.Generator, count: int) -> State:
        """Return `count` start states."""
        return self._draw(rng, None, count)

    def probe(self, rng: np.random.Generator, h: int, count: int) -> State:
        """Return `count` states from the simulator's `probe`."""
        return self._draw(rng, np.int32(h), count)

    def act(self, policy: Policy, h: int, states: State) -> Shaped[np.ndarray, "n ..."]:
        """Return the policy's action at each state."""
        level = np.int32(0 if self.endless else h)
        return np.asarray(_act(self.sim, policy, level, states, self.signature.dtype))

    def step(
        self,
        noise: Draws,
        h: int,
        states: State,
        actions: Shaped[np.ndarray, "n ..."],
        running: Bool[np.ndarray, " n"],
    ) -> Step:
        """Step the episodes that are running and not in a terminal state."""
        arguments = noise, np.int32(h), states, actions, running
        found: Step = to_host(_step(self.sim, *arguments, self.signature.dtype))
        self.steps += int(found.running.sum())
        return found

    def _draw(self, rng: np.random.Generator, h: np.int32 | None, count: int) -> State:
        seed = rng.integers(2**31, dtype=np.int32)
        return to_host(_draw(seed, self.sim, h, count, self.signature.dtype))


def to_host(tree: PyTree) -> PyTree:
    """Return the leaves as NumPy arrays, after one wait for them all."""
    return jax.tree.map(np.asarray, jax.device_get(tree))


def join(trees: list[PyTree], how: Callable[..., np.ndarray] = np.stack, axis: int = 0) -> PyTree:
    """Stack or concatenate the leaves of pytrees on the host."""
    return jax.tree.map(lambda *leaves: how(leaves, axis), *trees)


def begin_at(sim: Simulator, signature: Signature, h: Int[Array, ""], states: State) -> Episodes:
    """Return episodes that start at the host's states."""
    states = jax.tree.map(restore_like, states, signature.state)
    return begin(sim, signature, h, states, len(jax.tree.leaves(states)[0]))


def advance_with(
    noise: Draws,
    sim: Simulator,
    signature: Signature,
    h: Int[Array, ""],
    episodes: Episodes,
    actions: Shaped[Array, "n ..."],
    since: Int[Array, ""] | None = None,
) -> Episodes:
    """Step the episodes as `advance` does, with a row of `noise` each in place of a key."""
    if sim.limits is not None and isinstance(sim.actions, Box):
        actions = jax.vmap(partial(stretch, sim.actions, sim.limits, h))(episodes.states, actions)
    transition = split_step(sim, signature).transition
    by_row = replace(sim, step=lambda row, *rest: transition(take(noise, row), *rest))  # type: ignore[arg-type]
    return advance(jnp.arange(len(actions)), by_row, signature, h, episodes, actions, since)


@compiled("count", "dtype", level=0)
def _draw(seed: np.int32, sim: Simulator, h: np.int32 | None, count: int, dtype: np.dtype) -> State:
    like = find_signature(sim, dtype).state

    def one(key: jax.Array) -> State:
        state = sim.reset(key) if h is None or sim.probe is None else sim.probe(key, h)[0]  # type: ignore[arg-type]
        return conform("state", state, like)

    states = jax.vmap(one)(jax.random.split(jax.random.key(seed), count))
    return jax.tree.map(as_plain_array, states)


@compiled("dtype", level=1)
def _act(sim: Simulator, policy: Policy, h: Any, states: State, dtype: np.dtype) -> jax.Array:
    signature = find_signature(sim, dtype)
    states = jax.tree.map(restore_like, states, signature.state)
    if isinstance(policy, BatchPolicy):
        actions = policy.actions(h, states)
    else:
        like = signature.action
        actions = jax.vmap(lambda one: conform("policy's action", policy(h, one), like))(states)
    if sim.limits is not None and isinstance(sim.actions, Box):
        return jax.vmap(partial(unstretch, sim.actions, sim.limits, h))(states, actions)
    return actions


@compiled("dtype", level=1)
def _step(
    sim: Simulator, noise: Draws, h: Any, states: State, actions: Any, running: Any, dtype: np.dtype
) -> Step:
    signature = find_signature(sim, dtype)
    start = begin_at(sim, signature, h, states)
    start = start._replace(running=start.running & running)
    actions = permitted(sim, h, start.states, actions) if sim.allowed else actions
    after = advance_with(noise, sim, signature, h, start, actions)
    return Step(
        observations=jax.vmap(partial(observation, sim.observe, h, dtype=dtype))(start.states),
        running=start.running,
        masks=sim.allowed and jax.vmap(partial(allowed_rows, sim, h))(start.states),
        stuck=stuck(sim, h, start),
        actions=actions,
        rewards=after.returns,
        following=jax.tree.map(as_plain_array, after.states),
        continuing=after.running,
    )
