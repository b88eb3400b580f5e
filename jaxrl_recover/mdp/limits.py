"""Bounds on an action that depend on the state. Every function here is for one state."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from jaxrl_recover._jax import PyTree, pytree
from jaxrl_recover.actions import Box, Integers
from jaxrl_recover.inputs import promoted
from jaxrl_recover.numerics.arrays import is_float, nonzero

Limits = Callable[[Int[Array, ""], PyTree], tuple[Any, Any]]
"""(h, state) -> (low, high), each a number or (dim,)"""

_ROUND_OFF = 1e-5  # A stock that was emptied in float32 may be just below zero.


def interval(
    actions: Box | Integers, limits: Limits | None, h: Int[Array, ""], state: PyTree
) -> tuple[Real[Array, " dim"], Real[Array, " dim"]]:
    """Return the lowest and the highest action. If there is none, both are the lower limit."""
    low, high = ends(actions, limits, h, state)
    return low, jnp.maximum(low, high)


def is_empty(
    actions: Box | Integers, limits: Limits, h: Int[Array, ""], state: PyTree
) -> Bool[Array, ""]:
    """Return whether the limits are NaN, or leave no action by more than round-off."""
    low, high = ends(actions, limits, h, state)
    if isinstance(actions, Integers):
        return ~jnp.all(low <= high)
    size = jnp.maximum(jnp.abs(actions.low), jnp.abs(actions.high)).astype(low.dtype)
    # A loose Box says little of the sizes that occur.
    size = jnp.minimum(size, jnp.maximum(jnp.abs(low), 100 + size / 10))
    return ~jnp.all(low <= high + _ROUND_OFF * size)


def clip(
    actions: Box | Integers,
    limits: Limits | None,
    h: Int[Array, ""],
    state: PyTree,
    action: Real[Array, " dim"],
) -> Real[Array, " dim"]:
    """Return the nearest action within the limits, in the type of `action`."""
    return jnp.clip(*promoted(action, *interval(actions, limits, h, state))).astype(action.dtype)


def stretch(
    box: Box, limits: Limits, h: Int[Array, ""], state: PyTree, point: Float[Array, " dim"]
) -> Float[Array, " dim"]:
    """Return the action that lies within the limits as `point` lies within the box."""
    given, floor, ceiling, low, high = promoted(
        point, box.low, box.high, *interval(box, limits, h, state)
    )
    share = (given - floor) / nonzero(ceiling - floor)
    return jnp.clip(low + share * (high - low), low, high).astype(point.dtype)


def unstretch(
    box: Box, limits: Limits, h: Int[Array, ""], state: PyTree, action: Float[Array, " dim"]
) -> Float[Array, " dim"]:
    """Return the point that lies within the box as `action` lies within the limits."""
    given, floor, ceiling, low, high = promoted(
        action, box.low, box.high, *interval(box, limits, h, state)
    )
    share = (given - low) / nonzero(high - low)
    return box.project(floor + share * (ceiling - floor)).astype(action.dtype)


@pytree
class Within:
    """An `allowed` function that masks the rows of enumerated `Integers` outside the limits."""

    actions: Integers
    limits: Limits

    def __call__(self, h: Int[Array, ""], state: PyTree) -> Bool[Array, " size"]:
        rows, low, high = promoted(self.actions.rows(), *ends(self.actions, self.limits, h, state))
        return jnp.all((low <= rows) & (rows <= high), axis=1)


def ends(
    actions: Box | Integers, limits: Limits | None, h: Int[Array, ""], state: PyTree
) -> tuple[Real[Array, " dim"], Real[Array, " dim"]]:
    """Return the limits within the set's own bounds. They may cross."""
    if limits is None:
        return actions.low, actions.high
    low, high = map(jnp.asarray, limits(h, state))
    if isinstance(actions, Integers):
        low, high = (
            whole(end + slack) if is_float(end) else end
            for end, whole, slack in ((low, jnp.ceil, -_ROUND_OFF), (high, jnp.floor, _ROUND_OFF))
        )
    low, high, floor, ceiling = promoted(low, high, actions.low, actions.high)
    return jnp.maximum(low, floor), jnp.minimum(high, ceiling)
