"""The policy that `solve` returns. It holds networks, and never calls the simulator's `step`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxrl_recover._jax import compiled, pytree, raises_host_errors, static
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.simulator import Observe, State, Terminal, as_level, conform
from jaxrl_recover.solving.choices import Choices, best_of, mix_at
from jaxrl_recover.solving.values import Level
from jaxrl_recover.solving.view import View, observation


@pytree
class NetworkPolicy:
    """(h, state) -> the action of the highest estimated advantage. `h` may be traced."""

    observe: Observe | None
    terminal: Terminal | None
    view: View
    choices: Choices
    levels: Level  # Each array's first axis is the level.
    blend: jax.Array  # The share in a score of each span for which an action is held.
    state_layout: tuple[tuple[jax.ShapeDtypeStruct, ...], PyTreeDef] = static()

    @raises_host_errors
    def __call__(self, h: int | jax.Array, state: State) -> jax.Array:
        return _act(self, as_level(h, self.horizon), state)

    @raises_host_errors
    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        """The estimated Q at one level, state and action."""
        return _q(self, as_level(h, self.horizon), state, action)

    @property
    def horizon(self) -> int:
        return len(self.levels.knee)

    def inputs(self, h: jax.Array, states: State) -> jax.Array:
        """What the networks see of n states, (inputs, n)."""
        see = partial(observation, self.observe, h, dtype=self.view.centre.dtype)
        return self.view(jax.vmap(see)(states))

    def scores(self, h: jax.Array, x: jax.Array) -> jax.Array:
        """(K, n)"""
        heads = take(self.levels.scores, h)(x).reshape(len(self.blend), -1, x.shape[1])
        return jnp.sum(self.blend[:, None, None] * heads, axis=0)

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        return best_of(self.choices, self.scores(h, self.inputs(h, states))).action

    def batch_of_one(self, state: State) -> State:
        leaves, structure = self.state_layout
        state = conform("state", state, jax.tree.unflatten(structure, leaves))
        return jax.tree.map(lambda leaf: leaf[None], state)


@compiled()
def _act(policy: NetworkPolicy, h: jax.Array, state: State) -> jax.Array:
    return policy.actions(h, policy.batch_of_one(state))[0]


@compiled()
def _q(policy: NetworkPolicy, h: jax.Array, state: State, action: Numbers) -> jax.Array:
    states, action = policy.batch_of_one(state), conform("action", action, policy.choices.tried[0])
    level, x = take(policy.levels, h), policy.inputs(h, states)
    advantages = level.advantages(policy.scores(h, x))
    lead = best_of(policy.choices, advantages).mix[:, 0] - mix_at(policy.choices, action)
    value = level.worth(x)[0] - jnp.maximum(lead @ advantages[:, 0], 0).astype(x.dtype)
    ended = False if policy.terminal is None else policy.terminal(h, take(states, 0))
    return jnp.where(ended, 0, value)
