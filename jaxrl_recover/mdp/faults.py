"""Calls of a policy or its `q` that have no answer. They raise, or if traced give a non-answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from jaxrl_recover._jax import PyTree, is_traced
from jaxrl_recover.actions import ActionSet, Finite
from jaxrl_recover.mdp.simulator import State, nothing_allowed
from jaxrl_recover.numerics.arrays import is_float


class Faults(NamedTuple):
    """What is wrong with one call of a policy or of its `q`. Each field is a scalar bool."""

    level: Any = False  # It is outside the horizon.
    state: Any = False  # It holds NaN, or what the policy sees of it is not finite.
    stuck: Any = False  # The state is live, and no action is allowed.
    action: Any = False  # It is outside the set.

    def mark(
        self, answer: Shaped[Array, "*shape"], actions: ActionSet | None = None
    ) -> Shaped[Array, "*shape"]:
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
        """Raise `ValueError` for a known fault. `as_level` has already checked a known level.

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
    """Return whether a level is outside the horizon, on either side."""
    return horizon is not None and (h < 0) | (h >= horizon)


def is_broken(state: State, seen: PyTree = ()) -> Bool[Array, ""]:
    """Return whether a state holds NaN, or what the policy sees of it is not finite."""
    flags = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(state) if is_float(leaf)]
    return jnp.array(
        [*flags, *(~jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(seen))], bool
    ).any()


def is_outside(actions: ActionSet, action: jax.Array) -> Bool[Array, ""]:
    """Return whether an action is NaN, or outside the set by more than float32's round-off."""
    coarse = action.astype(jnp.float32) if is_float(action) else action
    return ~(actions.contains(action) | actions.contains(coarse))


def _plain(leaf: Any) -> Any:
    return leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf
