"""The result of `solve`."""

import jax
import numpy as np

from jaxrl_recover._jax import is_traced, pytree
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.planning.evaluate import Value
from jaxrl_recover.planning.simulator import State
from jaxrl_recover.solving.policy import NetworkPolicy
from jaxrl_recover.status import RecoveryError, Status, is_ok


@pytree
class SolveResult:
    """A policy, and a measurement of how good it is.

    Attributes:
        policy: (h, state) -> action. It is pure, runs under `jit` and `vmap`, and never steps.
        value: Its return, on episodes that nothing was fitted or chosen on.
        predicted: What its own Q expected of those episodes. Far from `value`, it shows that `q`
            is poor, though the policy may be good.
        steps: Simulator steps, all told.
        status: `APPROXIMATE`.
        pass_values: (passes,). The return after each pass, on the episodes that chose the best.
        bound: An upper bound on the optimal return, or None where none was computed.
    """

    policy: NetworkPolicy
    value: Value
    predicted: jax.Array
    steps: int
    status: jax.Array
    pass_values: jax.Array
    bound: Value | None = None

    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        """The estimated Q at one level, state and action. The policy's action maximises it."""
        return self.policy.q(h, state, action)

    @property
    def ok(self) -> jax.Array:
        """Whether the policy can be trusted to be near optimal. A measured value is no proof."""
        return is_ok(self.status)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause, unless the result is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(f"{Status(int(self.status)).message} {self._account()}.")

    def __repr__(self) -> str:
        if not isinstance(self.status, jax.Array) or is_traced(self.status) or self.status.ndim:
            return "SolveResult"
        return f"{Status(int(self.status)).name} policy. {self._account()}"

    def _account(self) -> str:
        return (
            f"Value {float(self.value.mean):.6g} ± {float(self.value.stderr):.2g}, "
            f"predicted {float(self.predicted):.6g}, from {int(self.steps):,} simulator steps"
        )
