"""The best action under one model at one state, by the most exact method that applies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import ActionSet, Box, Finite, Unbounded
from jaxrl_recover.numerics.ascent import climb_from
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.recovery.family import Family, Maximum, Model

_STARTS = 32
# By the float type's size: an action that has climbed this far is taken to climb for ever.
_ESCAPED = {4: 1e4, 8: 1e7}


class AffineFeatures(NamedTuple):
    """features(action) = offset + slope @ action."""

    offset: jax.Array
    slope: jax.Array

    def matches(self, action: jax.Array, features: jax.Array) -> jax.Array:
        """Whether `features`, the true ones of `action`, are as predicted up to round-off."""
        size = jnp.abs(self.offset) + jnp.abs(self.slope) @ jnp.abs(action)
        slack = jnp.finfo(self.slope.dtype).eps * (1000 * size + 32 * jnp.max(size))
        return jnp.all(jnp.abs(self.offset + self.slope @ action - features) <= slack)


def affine_features(sim: Simulator, h: jax.Array, state: State, dtype: Any) -> AffineFeatures:
    """The features' expansion inside a continuous action set."""

    def features(action: jax.Array) -> jax.Array:
        return sim.features(h, state, action).astype(dtype)

    actions = sim.actions
    assert not isinstance(actions, Finite)
    # Off the centre, where a norm in the user's features would have no derivative.
    if isinstance(actions, Box):
        inside = 0.4375 * actions.low + 0.5625 * actions.high
    else:
        inside = jnp.full(actions.dim, getattr(actions, "radius", 1) / (8 * actions.dim))
    inside = inside.astype(dtype)
    slope = jax.jacfwd(features)(inside)
    return AffineFeatures(features(inside) - slope @ inside, slope)


def best_action(
    key: jax.Array,
    sim: Simulator,
    family: Family,
    dtype: Any,
    model: Model,
    h: jax.Array,
    state: State,
) -> Maximum:
    def features(action: jax.Array) -> jax.Array:
        return sim.features(h, state, action).astype(dtype)

    def q(action: jax.Array) -> jax.Array:
        return model(features(action))

    if isinstance(sim.actions, Finite):
        values = jax.vmap(q)(sim.actions.array)
        best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
        return Maximum(sim.actions.array[best], ~jnp.isnan(values).any(), jnp.bool_(True))
    if sim.affine and hasattr(family, "maximize"):
        expansion = affine_features(sim, h, state, dtype)
        actions = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), sim.actions)
        if (found := family.maximize(model, *expansion, actions)) is not None:
            # The claim was tested at random states only, so test it where it is relied on.
            holds = expansion.matches(found.action, sim.features(h, state, found.action))
            return Maximum(found.action, found.exact & holds, jnp.asarray(found.bounded))
    # A slope this far below what the features could carry is round-off in the model.
    first, second = (sim.actions.sample(part, dtype) for part in jax.random.split(key))
    reach = jnp.linalg.norm(features(first) - features(second)) / jnp.linalg.norm(first - second)
    flat = 100 * jnp.finfo(dtype).eps * reach * jnp.linalg.norm(jax.grad(model)(features(first)))
    return ascend(key, q, sim.actions, dtype, flat=jnp.nan_to_num(flat))


def ascend(
    key: jax.Array,
    objective: Callable[[jax.Array], jax.Array],
    actions: ActionSet,
    dtype: Any,
    flat: jax.Array | float = 0.0,
) -> Maximum:
    """The best of several local maxima. It is never called exact. Slopes up to `flat` are 0."""
    starts = jax.vmap(lambda key: actions.sample(key, dtype))(jax.random.split(key, _STARTS))
    limit = jnp.inf
    if isinstance(actions, Unbounded):
        # A peak near the origin must not hide a rise further out. Beyond these starts, round-off
        # in a recovered model's top degree could pass for one.
        scales = jnp.geomspace(2, jnp.finfo(dtype).eps ** -0.25, _STARTS // 4, dtype=dtype)
        far = starts[: len(scales)] * scales[:, None]
        starts, limit = jnp.vstack([starts, far, -far]), _ESCAPED[starts.dtype.itemsize]
    action, escaped = climb_from(
        starts, objective, lambda a: actions.project(a).astype(dtype), flat=flat, limit=limit
    )
    return Maximum(action, jnp.bool_(False), ~escaped)
