"""The policy that `solve` returns. It holds networks, and never calls the simulator's `step`."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.actions import ActionSet, Box
from jaxrl_recover.mdp.limits import stretch, unstretch
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.choices import Choices, best_of, mix_at
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.schema import policy_arguments, policy_to_fields
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.storage.files import CODECS, Codec

_REACH = 3


@pytree
class NetworkPolicy(LearnedPolicy):
    """(h, state) -> the allowed action of the highest estimated advantage. `h` may be traced."""

    reader: Reader
    view: Features
    choices: Choices
    levels: Level  # Each array's first axis is the level.
    blend: jax.Array  # The share in a score of each span for which an action is held.
    discount: float = static()
    endless: bool = static()  # The first level serves all.

    @property
    def horizon(self) -> int | None:
        return None if self.endless else self.depth

    @property
    def action_set(self) -> ActionSet:
        return self.choices.actions

    @property
    def depth(self) -> int:
        """The levels that it holds."""
        return len(self.levels.knee)

    def inputs(self, h: jax.Array, states: State) -> jax.Array:
        """What the networks see of n states, (inputs, n)."""
        return self.view(self.reader.observations(h, states))

    def scores(self, h: jax.Array, x: jax.Array) -> jax.Array:
        """(K, n)"""
        heads = take(self.levels.scores, h)(x).reshape(len(self.blend), -1, x.shape[1])
        return jnp.sum(self.blend[:, None, None] * heads, axis=0)

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        h = as_level(h, self.horizon)
        scores = self.scores(h, self.inputs(h, states))
        points = best_of(self.choices, scores, self.reader.masks(h, states)).action
        if (limits := self.reader.limits) and isinstance(box := self.choices.actions, Box):
            return jax.vmap(partial(stretch, box, limits, h))(states, points)
        return points

    def values(self, h: jax.Array, states: State) -> jax.Array:
        """For the bound, whose paths go further than any episode that was fitted on."""
        h = as_level(h, self.horizon)
        return take(self.levels, h).worth(self.inputs(h, states), _REACH)

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        choices, level, x = self.choices, take(self.levels, h), self.inputs(h, states)
        advantages, masks = level.advantages(self.scores(h, x)), self.reader.masks(h, states)
        points = action[None]
        if (limits := self.reader.limits) and isinstance(box := choices.actions, Box):
            points = jax.vmap(lambda state: unstretch(box, limits, h, state, action))(states)
        mixes = jax.vmap(partial(mix_at, choices), out_axes=1)(points)
        lead = best_of(choices, advantages, masks).mix - mixes
        return level.worth(x) - jnp.maximum(jnp.sum(lead * advantages, 0), 0).astype(x.dtype)


CODECS["rr.NetworkPolicy"] = Codec(
    NetworkPolicy, policy_to_fields, lambda fields, _: NetworkPolicy(**policy_arguments(fields))
)
