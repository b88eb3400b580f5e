"""Calls of a policy or its `q` that have no answer. They raise, or if traced give a non-answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, is_traced
from jaxrl_recover.actions import ActionSet, Finite
from jaxrl_recover.mdp.simulator import State, nothing_allowed
from jaxrl_recover.numerics.arrays import is_float


class Faults(NamedTuple):
    """What is wrong with one call. Each is a scalar bool."""

    level: Any = False  # It is outside the horizon.
    state: Any = False  # It holds NaN, or what the policy sees of it is not finite.
    stuck: Any = False  # The state is live, and no action is allowed.
    action: Any = False  # It is outside the set.

    def mark(self, answer: jax.Array, actions: ActionSet | None = None) -> jax.Array:
        """Return the answer, or after a fault NaN, or an integer that is not one of `actions`."""
        blank: Any = np.nan
        if answer.dtype == bool:  # It has no value to spare.
            return answer
        if not is_float(answer):
            limits = np.iinfo(answer.dtype)
            spare = jnp.array([limits.min or limits.max, limits.max // 2, 0], answer.dtype)
            listed = isinstance(actions, Finite) and (spare == actions.array.reshape(-1, 1)).any(0)
            blank = spare[jnp.argmin(jnp.asarray(listed))]
        return jnp.where(self.level | self.state | self.stuck | self.action, blank, answer)

    def check(
        self,
        h: object,
        state: State,
        action: object = None,
        holder: object = None,
        row: int | None = None,
    ) -> None:
        """Raise, unless traced. A known level was checked by `as_level` before the call.

        `holder` has the `allowed` or `limits` that left no action. `row` is the place in a batch.
        """
        if is_traced(self) or not any(self):
            return
        state, action = jax.tree.map(_plain, (state, action))
        place = "" if row is None else f" (row {row} of the batch)"
        where = f"at level {h}, in the state {state!s:.300}{place}"
        if self.state:
            raise ValueError(f"the state or its observation is NaN or infinite {where}")
        if self.stuck:
            raise nothing_allowed(where, holder)
        raise ValueError(
            f"action must be one of actions, got {action!s:.300}{place}. For Finite, give the row "
            "and not its index. actions.project gives the nearest."
        )


def is_past(h: jax.Array, horizon: int | None) -> jax.Array | bool:
    """Whether a level is outside the horizon, on either side."""
    return horizon is not None and (h < 0) | (h >= horizon)


def is_broken(state: State, seen: PyTree = ()) -> jax.Array:
    """Whether a state holds NaN, or what is seen of it is not finite."""
    flags = [jnp.isnan(it).any() for it in jax.tree.leaves(state) if is_float(it)]
    return jnp.array(
        [*flags, *(~jnp.isfinite(it).all() for it in jax.tree.leaves(seen))], bool
    ).any()


def is_outside(actions: ActionSet, action: jax.Array) -> jax.Array:
    """Whether an action is not in the set, beyond the round-off of float32. NaN is not in it."""
    coarse = action.astype(jnp.float32) if is_float(action) else action
    return ~(actions.contains(action) | actions.contains(coarse))


def _plain(leaf: Any) -> Any:
    return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
