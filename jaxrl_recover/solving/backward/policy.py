"""The policy that `solve` returns. It holds networks, and never calls the simulator's `step`."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.actions import ActionSet, Box
from jaxrl_recover.mdp.limits import stretch, unstretch
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.choices import Choices, greedy_choice, mix_at
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.schema import policy_arguments, policy_to_fields
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.storage.files import CODECS, Codec

_MARGIN = 3  # How far a value may extrapolate, in times the range of its labels.


@pytree
class NetworkPolicy(LearnedPolicy):
    """It takes the allowed action of the highest estimated advantage. `h` may be traced."""

    reader: Reader
    features: Features
    choices: Choices
    levels: Level  # Each array's first axis is the level.
    blend: Float[Array, " repeats"]  # The share of each action repeat in a score.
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
        """The number of levels that it holds."""
        return len(self.levels.knee)

    def inputs(self, h: jax.Array, states: State) -> Float[Array, "inputs n"]:
        """Return what the networks see of the states."""
        return self.features(self.reader.observations(h, states))

    def scores(self, h: jax.Array, x: Float[Array, "inputs n"]) -> Float[Array, "K n"]:
        """Return the compressed advantages, blended over the action repeats."""
        heads = take(self.levels.scores, h)(x).reshape(len(self.blend), -1, x.shape[1])
        return jnp.sum(self.blend[:, None, None] * heads, axis=0)

    def actions(self, h: jax.Array, states: State) -> Shaped[Array, "n ..."]:
        h = as_level(h, self.horizon)
        scores = self.scores(h, self.inputs(h, states))
        points = greedy_choice(self.choices, scores, self.reader.masks(h, states)).action
        if (limits := self.reader.limits) and isinstance(box := self.choices.actions, Box):
            return jax.vmap(partial(stretch, box, limits, h))(states, points)
        return points

    def values(self, h: jax.Array, states: State) -> Float[Array, " n"]:
        """Return values that extrapolate, since the bound's paths go beyond the fitted states."""
        h = as_level(h, self.horizon)
        return take(self.levels, h).state_value(self.inputs(h, states), _MARGIN)

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> Float[Array, " n"]:
        choices, level, x = self.choices, take(self.levels, h), self.inputs(h, states)
        advantages, masks = level.advantages(self.scores(h, x)), self.reader.masks(h, states)
        points = action[None]
        if (limits := self.reader.limits) and isinstance(box := choices.actions, Box):
            points = jax.vmap(lambda state: unstretch(box, limits, h, state, action))(states)
        mixes = jax.vmap(partial(mix_at, choices), out_axes=1)(points)
        difference = greedy_choice(choices, advantages, masks).mix - mixes.astype(advantages.dtype)
        return level.state_value(x) - jnp.maximum(jnp.sum(difference * advantages, 0), 0).astype(
            x.dtype
        )


CODECS["rr.NetworkPolicy"] = Codec(
    NetworkPolicy, policy_to_fields, lambda fields, _: NetworkPolicy(**policy_arguments(fields))
)
