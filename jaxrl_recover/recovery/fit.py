"""The result of a recovery."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import pytree, replace
from jaxrl_recover.inputs import as_real, match_columns
from jaxrl_recover.numerics.implicit import refuse_derivative
from jaxrl_recover.recovery.columns import columns_of
from jaxrl_recover.recovery.family import Model
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.modules import partitioned
from jaxrl_recover.recovery.noise import Uncertainty, standard_error, without_strata
from jaxrl_recover.status import RecoveryError, Status, can_be_shown, is_ok, summarize
from jaxrl_recover.storage.files import register

_MISFIT_UNDER_NOISE = (
    "MISFIT: the residual depends on x by more than noise explains. Try a larger family "
    "(more width, bias=True, another activation), or robust=True if some labels are outliers."
)
_SKETCHED = (
    "stderr is a random estimate, and has no derivative with respect to the samples or the "
    "simulator. For its value alone, call jax.lax.stop_gradient(fit).stderr(x)."
)


@pytree
class Fit:
    """A recovered model and the verdict on it. Under `vmap`, every field has the batch axis.

    Attributes:
        model: The best model found, even when it is not `ok`.
        status: An int32 array of `Status` values.
        residual: The RMS error on the labels, relative to the labels' own RMS.
        queries: How many labels were used.
        uncertainty: What `stderr` is computed from, if the fit was refined with `noisy=True`.
        history: The residual by stage and step. Only `recover` and `select` keep one.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.Polynomial(2), x, x[:, 0] * x[:, 1])
        >>> rr.Status(int(fit.status)).name, int(fit.queries)
        ('EXACT', 80)
    """

    model: Model
    status: Int[Array, "*batch"]
    residual: Float[Array, "*batch"]
    queries: Int[Array, "*batch"]
    uncertainty: Uncertainty | None = None
    history: History | None = None

    @property
    def ok(self) -> jax.Array:
        """Whether the model can be trusted: the status is `EXACT` or `NOISY`."""
        return is_ok(self.status)

    def stderr(self, x: Any) -> Float[Array, "..."]:
        """Return the standard error of `model(x)` as an estimate of the noise-free function.

        Without `noisy=True` it is 0 for an `EXACT` fit, and NaN for any other. It has a derivative
        with respect to `x`, and none with respect to the samples.
        """
        if self.status.ndim:
            raise ValueError("this is a batch of fits: call stderr under jax.vmap")
        x = as_real("x", match_columns("x", x, columns_of(self.model)), self.residual.dtype)
        if self.uncertainty is None:
            return jnp.zeros_like(self.model(x)) + jnp.where(self.ok, 0, jnp.nan)
        uncertainty = refuse_derivative(self.uncertainty, _SKETCHED)
        return standard_error(partitioned(self.model), uncertainty, x)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause and the remedy, unless every fit is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(describe_failure(self))

    def __repr__(self) -> str:
        line = summarize(self, "residual", "queries", model=type(self.model).__name__)
        failed = can_be_shown(self.status) and not np.all(self.ok)
        return f"{line}\n{describe_failure(self)}" if failed else line


def with_cause(fit: Fit, cause: str | None) -> Fit:
    """Return the fit with a message of its own. It is no field, so failed and sound fits stack."""
    return replace(fit, _cause=cause)


def published(fit: Fit) -> Fit:
    """Return the fit without what only its derivative needs."""
    return replace(fit, uncertainty=without_strata(fit.uncertainty))


def explain(status: Status, *, noisy: bool) -> str:
    """Return the cause of a status and its remedy."""
    return _MISFIT_UNDER_NOISE if noisy and status == Status.MISFIT else status.message


def describe_failure(fit: Fit) -> str:
    """Return why a fit, or the first failed fit of a batch, is not `ok`."""
    failed = np.argwhere(~np.asarray(fit.ok))
    index = tuple(failed[0].tolist())
    prefix = f"{len(failed)} of {fit.status.size} fits failed, first at {index}. " if index else ""
    status = Status(int(fit.status[index]))
    cause = vars(fit).get("_cause") or explain(status, noisy=fit.uncertainty is not None)
    return (
        f"{prefix}{cause} "
        f"(relative residual {float(fit.residual[index]):.2g}, {int(fit.queries[index])} samples)"
    )


register(Fit, "rr.Fit")
