"""The result of a recovery."""

from typing import Any

import jax
import numpy as np

from jaxrl_recover.status import RecoveryError, Status, is_ok
from jaxrl_recover.tracing import pytree


@pytree
class Fit:
    """A recovered model and the verdict on it. Under `vmap`, every field has the batch axis.

    Attributes:
        model: The best model found, even when it is not `ok`.
        status: An int32 array of `Status` values.
        residual: The RMS error on the labels, relative to the labels' own RMS.
        queries: How many labels were used.
    """

    model: Any
    status: jax.Array
    residual: jax.Array
    queries: jax.Array

    @property
    def ok(self) -> jax.Array:
        """Whether the model can be trusted: the status is `EXACT` or `NOISY`."""
        return is_ok(self.status)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause and the remedy, unless every fit is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(describe_failure(self))


def describe_failure(fit: Fit) -> str:
    """Why a fit, or the first failed fit of a batch, is not `ok`."""
    failed = np.argwhere(~np.asarray(fit.ok))
    index = tuple(failed[0].tolist())
    prefix = f"{len(failed)} of {fit.status.size} fits failed, first at {index}. " if index else ""
    return (
        f"{prefix}{Status(int(fit.status[index])).message} "
        f"(relative residual {float(fit.residual[index]):.2g}, {int(fit.queries[index])} samples)"
    )
