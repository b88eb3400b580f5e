"""The policy of `Pathwise`: an actor that acts, and a critic that estimates its Q."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.actions import ActionSet, Ball, Box, Integers, Unbounded
from jaxrl_recover.mdp.limits import Limits, interval
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.solving.pathwise.networks import Actor, Scaling, Weights, level_features
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.storage.files import CODECS, Codec, Fields, plain_fields, register

# The critic squares its inputs up to so many deviations. Beyond, a square extrapolates wildly.
_SQUARED_UP_TO = 5.0


def to_actions(
    actor: Actor,
    actions: ActionSet,
    limits: Limits | None,
    h: Int[Array, ""],
    states: State,
    raw: Float[Array, "n dim"],
) -> Float[Array, "n dim"]:
    """Return the actions that the raw actions stand for. Integers are not yet rounded."""
    if isinstance(actions, Ball):
        return actor.clip_to_ball(raw, jnp.asarray(actions.radius, raw.dtype))
    if not isinstance(actions, Box | Integers):
        return actor.outputs.centre + actor.outputs.scale * raw
    bounds = jax.vmap(partial(interval, actions, limits, h))(states)
    return actor.clip_to_box(raw, *(bound.astype(raw.dtype) for bound in bounds))


class Critic(NamedTuple):
    """An estimate of Q: the value, less a convex cost of the distance d from the actor's action.

    That cost is `size(state) * (curvature . d^2 + |coupling d|^2 + slope . |d|)`. The slope grows
    with how far the actor's raw action is beyond its limits.

    Attributes:
        weights: A network whose outputs are the value and the logarithm of `size`.
        terms: The logarithms of the curvature, the slope and the slope's growth.
        values: The units of the value.
        unit: The unit of the cost.
    """

    weights: Weights
    terms: Float[Array, "3 dim"]
    coupling: Float[Array, "rank dim"]
    values: Scaling
    unit: Float[Array, ""]

    def outputs(
        self, x: Float[Array, "n entries"], features: Float[Array, "*levels features"]
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        """Return each state's value in standard units, and the size of its cost."""
        squares = jnp.minimum(x**2, _SQUARED_UP_TO**2) / 2
        value, size = self.weights(jnp.hstack([x, squares]), features).T
        return value, jnp.exp(jnp.clip(size, -10, 10))

    def cost(
        self, distances: Float[Array, "*shifts n dim"], clipped: Float[Array, "n dim"]
    ) -> Float[Array, "*shifts n"]:
        """Return the cost of distances in the actor's units, for a size of 1."""
        curvature, slope, growth = jnp.exp(self.terms)
        separable = curvature * distances**2 + (slope + growth * clipped) * jnp.abs(distances)
        return separable.sum(axis=-1) + jnp.sum((distances @ self.coupling.T) ** 2, axis=-1)


def clipped_distance(
    actor: Actor, raw: Float[Array, "n dim"], actions: Float[Array, "n dim"]
) -> Float[Array, "n dim"]:
    """Return how far each raw action is from its action, in the actor's units."""
    return jnp.abs(raw - (actions - actor.outputs.centre) / actor.outputs.scale)


@pytree
class ActorPolicy(LearnedPolicy):
    """Maps (h, state) to the actor's action, which is within the limits. `h` may be traced."""

    reader: Reader
    choices: ActionSet
    levels: int | None = static()
    actor: Actor
    critic: Critic

    @property
    def horizon(self) -> int | None:
        return self.levels

    @property
    def action_set(self) -> ActionSet:
        return self.choices

    def actions(self, h: Int[Array, ""], states: State) -> Real[Array, "n dim"]:
        return self._act(h, states)[1]

    def values(self, h: Int[Array, ""], states: State) -> Float[Array, " n"]:
        centre, scale = self.critic.values
        return centre + scale * self.critic.outputs(*self._inputs(h, states))[0]

    def q_values(self, h: Int[Array, ""], states: State, action: jax.Array) -> Float[Array, " n"]:
        (raw, own), critic = self._act(h, states), self.critic
        own, action = own.astype(raw.dtype), action.astype(raw.dtype)
        distances = (action - own) / self.actor.outputs.scale
        cost = critic.cost(distances, clipped_distance(self.actor, raw, own))
        size = critic.outputs(*self._inputs(h, states))[1]
        return self.values(h, states) - critic.unit * size * cost

    def _inputs(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the networks' inputs: the standardised observations and the level's features."""
        h = as_level(h, self.horizon)
        x = self.actor.standardise(self.reader.observations(h, states))
        return x, level_features(h, self.horizon, x.dtype)

    def _act(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the raw actions and the actions."""
        h, raw = as_level(h, self.horizon), self.actor.weights(*self._inputs(h, states))
        actions = to_actions(self.actor, self.choices, self.reader.limits, h, states, raw)
        if isinstance(self.choices, Integers):
            actions = jnp.round(actions).astype(self.choices.low.dtype)
        return raw, actions


def _to_fields(policy: ActorPolicy) -> Fields:
    def as_dicts(node: object) -> object:
        if not isinstance(node, Actor | Critic | Weights | Scaling):
            return node
        return {name: as_dicts(part) for name, part in node._asdict().items()}

    fields = {name: as_dicts(value) for name, value in plain_fields(policy).items()}
    return {"actions": fields.pop("choices"), "horizon": fields.pop("levels"), **fields}


def _from_fields(fields: Fields, given: object) -> ActorPolicy:
    actor, critic = fields["actor"], fields["critic"]
    for holder, scalings in ((actor, ("inputs", "outputs")), (critic, ("values",))):
        holder |= {name: Scaling(**holder[name]) for name in scalings}
        holder["weights"] = Weights(**holder["weights"])
    return ActorPolicy(
        fields["reader"], fields["actions"], fields["horizon"], Actor(**actor), Critic(**critic)
    )


CODECS["rr.ActorPolicy"] = Codec(ActorPolicy, _to_fields, _from_fields)
register(Unbounded, "rr.Unbounded")
