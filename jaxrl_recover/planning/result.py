"""The result of planning."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.simulator import State
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.status import RecoveryError, Status, is_ok
from jaxrl_recover.tracing import is_traced, pytree


@pytree
class Plan:
    """A policy, and the verdict on each level. Under `vmap`, every array has the batch axis.

    Attributes:
        policy: (h, state) -> action.
        fits: One `Fit` a level.
        status: (H,). The fit's status, unless the level's argmax or the simulator failed.
        exact_argmax: (H,). False where actions come from ascent and may not be the best.
        level_steps: (H,). Simulator steps spent on each level's labels.
    """

    policy: GreedyPolicy
    fits: tuple[Fit, ...]
    status: jax.Array
    exact_argmax: jax.Array
    level_steps: jax.Array

    def q(self, h: Any, state: State, action: Any) -> jax.Array:
        """The estimated Q at one level, state and action."""
        return self.policy.q(h, state, action)

    @property
    def ok(self) -> jax.Array:
        """Whether every level is `EXACT` or `NOISY`."""
        return is_ok(self.status).all(axis=-1)

    @property
    def queries(self) -> Any:
        """Labels, over all levels."""
        return _total(jnp.stack([fit.queries for fit in self.fits], axis=-1))

    @property
    def steps(self) -> Any:
        """Simulator steps behind those labels."""
        return _total(self.level_steps)

    def check(self) -> None:
        """Raise `RecoveryError`, with the level, cause and remedy, unless the plan is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(describe_failure(self))


def describe_failure(plan: Plan) -> str:
    """The last level that failed: it was planned first, and the earlier ones build on it."""
    index = tuple(np.argwhere(~np.asarray(plan.ok))[0].tolist())
    status = plan.status[index]
    levels = np.flatnonzero(~np.asarray(is_ok(status))).tolist()
    h = levels[-1]
    return (
        f"{f'Plan {index} of the batch' if index else 'The plan'} failed at level(s) {levels}. "
        f"Level {h} is {Status(int(status[h])).message} "
        f"(relative residual {float(plan.fits[h].residual[index]):.2g})"
    )


def _total(counts: jax.Array) -> Any:
    # A long run's total can overflow int32, which is all that JAX has by default.
    return counts.sum(axis=-1) if is_traced(counts) else np.sum(np.asarray(counts, np.int64), -1)
