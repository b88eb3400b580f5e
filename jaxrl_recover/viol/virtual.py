"""Virtual ascent: the action that maximises the learner's mean reward. It costs no queries."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.numerics.ascent import climb_from
from jaxrl_recover.viol.feedback import reward_of
from jaxrl_recover.viol.learner import Learner
from jaxrl_recover.viol.region import Region, centre, scatter, within_reach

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
