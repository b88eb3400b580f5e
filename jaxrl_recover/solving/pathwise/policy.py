"""The policy of `Pathwise`: an actor that acts, and a critic that estimates its Q."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.actions import ActionSet, Ball, Box, Integers, Unbounded
from jaxrl_recover.mdp.limits import Limits, interval
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.solving.pathwise.networks import Actor, Scaling, Weights, clock_of
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.storage.files import CODECS, Codec, Fields, plain_fields, register

_SQUARED_UP_TO = 5.0  # Deviations. Beyond them a square would extrapolate wildly.


def to_actions(
    actor: Actor,
    actions: ActionSet,
    limits: Limits | None,
    h: jax.Array,
    states: State,
    proposals: jax.Array,
) -> jax.Array:
    """Return the actions that the proposals stand for, (n, dim). Integers are not yet rounded."""
    if isinstance(actions, Ball):
        return actor.within(proposals, jnp.asarray(actions.radius, proposals.dtype))
    if not isinstance(actions, Box | Integers):
        return actor.outputs.centre + actor.outputs.scale * proposals
    ends = jax.vmap(partial(interval, actions, limits, h))(states)
    return actor.between(proposals, *(it.astype(proposals.dtype) for it in ends))


class Critic(NamedTuple):
    """Q is the value, less a convex cost of the distance d from the actor's action.

    That cost is `size(state) * (curvature . d^2 + |coupling d|^2 + slope . |d|)`. The slope grows
    with how far the actor's proposal is beyond its limits.
    """

    weights: Weights  # The outputs are the value and the logarithm of `size`.
    terms: jax.Array  # (3, dim). Logarithms of the curvature, the slope and the slope's growth.
    coupling: jax.Array  # (rank, dim)
    values: Scaling
    unit: jax.Array  # Of the cost.

    def outputs(self, x: jax.Array, clock: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the value in standard units, and the size. Both are (n,)."""
        squares = jnp.minimum(x**2, _SQUARED_UP_TO**2) / 2
        value, size = self.weights(jnp.hstack([x, squares]), clock).T
        return value, jnp.exp(jnp.clip(size, -10, 10))

    def cost(self, distances: jax.Array, excess: jax.Array) -> jax.Array:
        """Return it for a size of 1. Both arguments are (n, dim), in the actor's units."""
        curvature, slope, growth = jnp.exp(self.terms)
        apart = curvature * distances**2 + (slope + growth * excess) * jnp.abs(distances)
        return apart.sum(axis=-1) + jnp.sum((distances @ self.coupling.T) ** 2, axis=-1)


def excess_of(actor: Actor, proposals: jax.Array, actions: jax.Array) -> jax.Array:
    """Return how far each proposal is from its action, in the actor's units."""
    return jnp.abs(proposals - (actions - actor.outputs.centre) / actor.outputs.scale)


@pytree
class ActorPolicy(LearnedPolicy):
    """(h, state) -> the actor's action, which is within the limits. `h` may be traced."""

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

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        return self._propose(h, states)[1]

    def values(self, h: jax.Array, states: State) -> jax.Array:
        centre, scale = self.critic.values
        return centre + scale * self.critic.outputs(*self._inputs(h, states))[0]

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        (proposals, own), critic = self._propose(h, states), self.critic
        own, action = own.astype(proposals.dtype), action.astype(proposals.dtype)
        distances = (action - own) / self.actor.outputs.scale
        cost = critic.cost(distances, excess_of(self.actor, proposals, own))
        size = critic.outputs(*self._inputs(h, states))[1]
        return self.values(h, states) - critic.unit * size * cost

    def _inputs(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        h = as_level(h, self.horizon)
        x = self.actor.standardise(self.reader.observations(h, states))
        return x, clock_of(h, self.horizon, x.dtype)

    def _propose(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the proposals and the actions."""
        h, proposals = as_level(h, self.horizon), self.actor.weights(*self._inputs(h, states))
        actions = to_actions(self.actor, self.choices, self.reader.limits, h, states, proposals)
        if isinstance(self.choices, Integers):
            actions = jnp.round(actions).astype(self.choices.low.dtype)
        return proposals, actions


def _to_fields(policy: ActorPolicy) -> Fields:
    def named(node: object) -> object:
        return {k: named(v) for k, v in node._asdict().items()} if isinstance(node, tuple) else node  # type: ignore[attr-defined]

    fields = {name: named(it) for name, it in plain_fields(policy).items()}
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
