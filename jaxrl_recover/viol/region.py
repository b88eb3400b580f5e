"""Continuous action sets as ViOL needs them, and virtual ascent within one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import is_traced, replace
from jaxrl_recover.actions import Ball, Box, Finite, Unbounded
from jaxrl_recover.inputs import as_floats
from jaxrl_recover.numerics.arrays import all_finite
from jaxrl_recover.numerics.maximize import climb_from
from jaxrl_recover.viol.feedback import reward_of
from jaxrl_recover.viol.learners.protocol import Learner

# By the float type's size: an action that has climbed this far is taken to climb for ever.
_ESCAPED = {4: 1e5, 8: 1e9}


Region = Ball | Box | Unbounded


def check_region(name: str, actions: Any) -> None:
    if isinstance(actions, Finite):
        raise TypeError(
            f"{name} must be Ball, Box or Unbounded: ascent needs slopes, and Finite has none"
        )
    if not isinstance(actions, Region):
        raise TypeError(f"{name} must be Ball, Box or Unbounded, got {actions!r:.200}")


def as_start(start: Any, actions: Region) -> jax.Array | None:
    if start is None:
        return None
    start = jnp.atleast_1d(as_floats("start", start))
    if start.shape != (actions.dim,):
        raise ValueError(f"start must have shape ({actions.dim},), got {start.shape}")
    if not is_traced(member := actions.contains(start)) and not member:
        raise ValueError("start must lie in the action set; actions.project(start) does")
    return start


def tighten(actions: Region, dtype: Any) -> Region:
    """The set in `dtype`, such that what is projected on it lies in the original exactly."""
    if isinstance(actions, Ball):
        margin = float(jnp.finfo(dtype).eps) * (8 + actions.dim**0.5)
        return replace(actions, radius=jnp.asarray(actions.radius * (1 - margin), dtype))
    if isinstance(actions, Box):
        low, high = actions.low.astype(dtype), actions.high.astype(dtype)
        low = jnp.where(low < actions.low, jnp.nextafter(low, high), low)
        high = jnp.where(high > actions.high, jnp.nextafter(high, low), high)
        return replace(actions, low=low, high=high)
    return actions


def centre(actions: Region, dtype: Any) -> jax.Array:
    if isinstance(actions, Box):
        return actions.project(actions.low / 2 + actions.high / 2).astype(dtype)
    return jnp.zeros(actions.dim, dtype)


def first_action(actions: Region, start: jax.Array | None, dtype: Any) -> jax.Array:
    middle = centre(actions, dtype)
    if start is None:
        return middle
    return actions.project(jnp.where(all_finite(start), start.astype(dtype), middle))


def extent(actions: Region) -> jax.Array | float:
    """The unit of length: the radius, half of each side of a box, or 1."""
    if isinstance(actions, Box):
        return actions.high / 2 - actions.low / 2
    return actions.radius if isinstance(actions, Ball) else 1.0


def within_reach(actions: Region, action: jax.Array) -> Ball | Box:
    """Where the next action may be. With no bounds, the norm may at most double."""
    if isinstance(actions, Unbounded):
        return replace(Ball(actions.dim), radius=2 * jnp.maximum(jnp.linalg.norm(action), 1))
    return actions


def escaped(actions: Region, action: jax.Array) -> jax.Array:
    return isinstance(actions, Unbounded) & (jnp.linalg.norm(action) > _ESCAPED[action.itemsize])


def scatter(key: jax.Array, actions: Region, count: int, dtype: Any) -> jax.Array:
    """Uniform points, (count, d). With no bounds, they are from the unit ball."""
    source = Ball(actions.dim) if isinstance(actions, Unbounded) else actions
    return jax.vmap(lambda key: source.sample(key, dtype))(jax.random.split(key, count))


def probe(key: jax.Array, actions: Region, anchor: jax.Array, step: jax.Array) -> jax.Array:
    """anchor + step u for a Gaussian u, turned inward where that would leave the set."""
    move = step * extent(actions) * jax.random.normal(key, anchor.shape, anchor.dtype)
    leaves = actions.project(anchor + move) != anchor + move
    if isinstance(actions, Ball):
        leaves = (jnp.linalg.norm(anchor + move) > actions.radius) & (move @ anchor > 0)
    return actions.project(anchor + jnp.where(leaves, -move, move))


def ring(
    key: jax.Array, actions: Region, anchor: jax.Array, step: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """`count` probes anchor + s_i, and the corners anchor + s_i + s_{i-1} between them."""
    keys = jax.random.split(key, count)
    # All are midpoints between members, so convexity keeps each parallelogram in the set.
    far = jax.vmap(lambda key: probe(key, actions, anchor, 2 * step))(keys)
    inside = jax.vmap(actions.project)
    return inside(far / 2 + anchor / 2), inside(far / 2 + jnp.roll(far, 1, axis=0) / 2)


Reward = Callable[[jax.Array], Any]
"""action (d,) -> scalar"""


def mean_gain(learner: Learner, state: Any, origin: jax.Array) -> Reward:
    """a -> E[eta(theta, a) - eta(theta, origin)] under the learner's mixture.

    Subtracting first keeps a long sum's round-off out of small differences.
    """
    weights, thetas = learner.mixture(state)

    def values(action: jax.Array) -> jax.Array:
        return jax.vmap(lambda theta: reward_of(Partial(learner.eta, theta), action))(thetas)

    # A model may be undefined at the origin, and an ascent should still get away from it.
    offsets = jnp.nan_to_num(values(origin), nan=0, posinf=0, neginf=0)
    return lambda action: jnp.sum(weights * (values(action) - offsets)).astype(action.dtype)


def best_action(
    key: jax.Array, learner: Learner, state: Any, actions: Region, current: jax.Array, starts: int
) -> jax.Array:
    """The learner's own maximiser, or else the best of `starts` climbs."""
    if (maximize := getattr(learner, "maximize", None)) is None:
        return ascend(key, mean_gain(learner, state, current), actions, current, starts)
    found = maximize(state, within_reach(actions, current))
    return actions.project(jnp.asarray(found, current.dtype))


def ascend(
    key: jax.Array, objective: Reward, actions: Region, current: jax.Array, starts: int
) -> jax.Array:
    """The highest of the climbs from `current`, the centre, and random points."""
    others = scatter(key, actions, starts - 2, current.dtype)
    points = jnp.vstack([current, centre(actions, current.dtype), others])
    found, _ = climb_from(points, objective, within_reach(actions, current).project)
    return actions.project(found)
