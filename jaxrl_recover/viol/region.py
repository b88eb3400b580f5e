"""Continuous action sets as ViOL needs them, and virtual ascent within one."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import is_traced, replace
from jaxrl_recover.actions import Ball, Box, Finite, Unbounded, sample_many
from jaxrl_recover.inputs import as_floats, check_share
from jaxrl_recover.numerics.arrays import all_finite
from jaxrl_recover.numerics.maximize import climb_from
from jaxrl_recover.viol.feedback import Model

Region = Ball | Box | Unbounded

# By the float type's size: an action that has climbed this far is taken to climb for ever.
_DIVERGED = {4: 1e5, 8: 1e9}


def as_region(name: str, actions: object) -> Region:
    if isinstance(actions, Finite):
        raise TypeError(
            f"{name} must be Ball, Box or Unbounded: ascent needs slopes, and Finite has none"
        )
    if not isinstance(actions, Region):
        raise TypeError(f"{name} must be Ball, Box or Unbounded, got {actions!r:.200}")
    return actions


def check_step(step: object, actions: Region) -> None:
    check_share("step", step, limit=math.inf if isinstance(actions, Unbounded) else 1)


def as_start(start: object, actions: Region) -> Float[Array, " d"] | None:
    if start is None:
        return None
    start = jnp.atleast_1d(as_floats("start", start))
    if start.shape != (actions.dim,):
        raise ValueError(f"start must have shape ({actions.dim},), got {start.shape}")
    if not is_traced(member := actions.contains(start)) and not member:
        raise ValueError("start must lie in the action set; actions.project(start) does")
    return start


def tighten(actions: Region, dtype: DTypeLike) -> Region:
    """Return the set in `dtype`, such that what is projected on it lies in the original."""
    if isinstance(actions, Ball):
        margin = float(jnp.finfo(dtype).eps) * (8 + actions.dim**0.5)
        return replace(actions, radius=jnp.asarray(actions.radius * (1 - margin), dtype))
    if isinstance(actions, Box):
        low, high = actions.low.astype(dtype), actions.high.astype(dtype)
        finer = np.promote_types(dtype, actions.low.dtype)
        below = low.astype(finer) < actions.low.astype(finer)
        above = high.astype(finer) > actions.high.astype(finer)
        low = jnp.where(below, jnp.nextafter(low, high), low)
        high = jnp.where(above, jnp.nextafter(high, low), high)
        return replace(actions, low=low, high=high)
    return actions


def centre(actions: Region, dtype: DTypeLike) -> Float[Array, " d"]:
    if isinstance(actions, Box):
        return actions.project(actions.low / 2 + actions.high / 2).astype(dtype)
    return jnp.zeros(actions.dim, dtype)


def nearest_member(
    actions: Region, action: Float[Array, " d"] | None, dtype: DTypeLike
) -> Float[Array, " d"]:
    """Project the action on the set. The centre replaces one that is missing or not finite."""
    middle = centre(actions, dtype)
    if action is None:
        return middle
    return actions.project(jnp.where(all_finite(action), action.astype(dtype), middle))


def within_reach(actions: Region, action: Float[Array, " d"]) -> Ball | Box:
    """Return the set in which the next action may be. With no bounds, the norm may double."""
    if isinstance(actions, Unbounded):
        return replace(Ball(actions.dim), radius=2 * jnp.maximum(jnp.linalg.norm(action), 1))
    return actions


def has_diverged(actions: Region, action: Float[Array, " d"]) -> Bool[Array, ""]:
    """Return whether an action with no bounds is so long that it will climb for ever."""
    return isinstance(actions, Unbounded) & (jnp.linalg.norm(action) > _DIVERGED[action.itemsize])


def sample_points(
    key: jax.Array, actions: Region, count: int, dtype: DTypeLike
) -> Float[Array, "count d"]:
    """Return uniform points of the set, or of the unit ball if it has no bounds."""
    source = Ball(actions.dim) if isinstance(actions, Unbounded) else actions
    return sample_many(key, source, count, dtype)


def probe(
    key: jax.Array, actions: Region, anchor: Float[Array, " d"], step: Float[Array, ""]
) -> Float[Array, " d"]:
    """Return anchor + step u for a Gaussian u, turned inward where that would leave the set."""
    move = step * _extent(actions) * jax.random.normal(key, anchor.shape, anchor.dtype)
    leaves = actions.project(anchor + move) != anchor + move
    if isinstance(actions, Ball):
        leaves = (jnp.linalg.norm(anchor + move) > actions.radius) & (move @ anchor > 0)
    return actions.project(anchor + jnp.where(leaves, -move, move))


def probes_and_corners(
    key: jax.Array, actions: Region, anchor: Float[Array, " d"], step: Float[Array, ""], count: int
) -> tuple[Float[Array, "count d"], Float[Array, "count d"]]:
    """Return `count` probes anchor + s_i, and the corners anchor + s_i + s_{i-1} between them."""
    keys = jax.random.split(key, count)
    # All are midpoints between members, so convexity keeps each parallelogram in the set.
    far = jax.vmap(lambda key: probe(key, actions, anchor, 2 * step))(keys)
    inside = jax.vmap(actions.project)
    return inside(far / 2 + anchor / 2), inside(far / 2 + jnp.roll(far, 1, axis=0) / 2)


def ascend(
    key: jax.Array, objective: Model, actions: Region, current: Float[Array, " d"], starts: int
) -> Float[Array, " d"]:
    """Return the best end of gradient ascents from `current`, the centre and random points."""
    others = sample_points(key, actions, starts - 2, current.dtype)
    points = jnp.vstack([current, centre(actions, current.dtype), others])
    found, _ = climb_from(points, objective, within_reach(actions, current).project)
    return actions.project(found)


def _extent(actions: Region) -> jax.Array | float:
    """Return the unit of length: the radius, half of each side of a box, or 1."""
    if isinstance(actions, Box):
        return actions.high / 2 - actions.low / 2
    return actions.radius if isinstance(actions, Ball) else 1.0
