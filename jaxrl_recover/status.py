"""What became of a computation, and the error and warning that explain it."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxrl_recover._jax import is_traced


class Status(enum.IntEnum):
    """The verdict on a fit, or on one level of a plan. The numbers never change.

    Examples:
        >>> int(rr.Status.EXACT), rr.Status(3).name
        (0, 'MISFIT')
    """

    EXACT = 0
    NOISY = 1
    UNREFINED = 2
    MISFIT = 3
    UNDERDETERMINED = 4
    NOT_CONVERGED = 5
    NON_FINITE = 6
    UNBOUNDED = 7
    BUDGET_SPENT = 8
    BAD_SIMULATOR = 9
    APPROXIMATE = 10
    CERTIFIED = 11
    OUTLIERS = 12

    @property
    def message(self) -> str:
        """Return the cause and the remedy, in words."""
        return f"{self.name}: {_MESSAGES[self]}"


class RecoveryError(RuntimeError):
    """Raised by `check()` on a result that is not `ok`.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.baselines.Lifted(1), x, x[:, 0] ** 2)
        >>> fit.check()
        Traceback (most recent call last):
        jaxrl_recover.status.RecoveryError: ...
    """


class RecoveryWarning(UserWarning):
    """Given by an eager call whose result is not `ok`.

    Examples:
        >>> import warnings
        >>> x = jax.random.normal(key, (80, 4))
        >>> with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
        ...     fit = rr.recover(key, rr.Polynomial(2), x, x[:, 0] ** 3)
        >>> bool(fit.ok)
        False
    """


_MESSAGES = {
    Status.EXACT: "the labels are matched to round-off, and they determine the function.",
    Status.NOISY: "the model explains the labels up to noise.",
    Status.UNREFINED: (
        "this is a moment estimate or a baseline's, which nothing has verified. "
        'For a refined and judged model, use method="auto" and a family such as TwoLayer.'
    ),
    Status.MISFIT: (
        "the best model found does not explain the labels. If they are noisy, call recover with "
        "noisy=True (for a simulator, set stochastic=True). Otherwise try a larger family (more "
        "width, bias=True, another activation), or more samples if the search was unlucky."
    ),
    Status.UNDERDETERMINED: (
        "the samples are too few or too alike: other models fit them as well and predict "
        "differently. Give more distinct samples than twice family.dimension(d), spread over every "
        "input direction and with no wide gaps, drop constant or dependent columns, or use a "
        "smaller family. If a column varies little beside its mean, centre it or use float64."
    ),
    Status.NOT_CONVERGED: (
        "the solver ran out of steps before it settled. "
        'Try more samples, another key, float64, or method="auto".'
    ),
    Status.NON_FINITE: (
        "a NaN or an infinity turned up in the data or the model. "
        "Remove such samples, or rescale data that overflow their float type."
    ),
    Status.UNBOUNDED: (
        "the estimated Q has no maximum over the actions, or none that its own error could not "
        "undo. Bound them with Ball or Box."
    ),
    Status.BUDGET_SPENT: (
        "the query budget ran out before the target was met. "
        'Raise the budget, which in a plan with design="chosen" is samples.'
    ),
    Status.BAD_SIMULATOR: (
        "the simulator contradicts its description (locate, probe, affine or stochastic). "
        "Call plan outside jit and vmap to be told which."
    ),
    Status.APPROXIMATE: (
        "this is a policy with a measured value, and no claim that it is optimal. "
        "Give epsilon, or a larger budget, to have it certified."
    ),
    Status.CERTIFIED: "at 95% confidence, no policy earns more than epsilon above this one.",
    Status.OUTLIERS: (
        "some labels are gross outliers, and they pull the fit. Pass robust=True to ignore them, "
        "or heavy_tails=True if they are part of the noise and you want the mean."
    ),
}


def is_ok(status: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Return whether each status is one whose result can be trusted."""
    fitted = (status == int(Status.EXACT)) | (status == int(Status.NOISY))
    return fitted | (status == int(Status.CERTIFIED))


def status_names(status: jax.Array) -> str:
    """Return a status's name, or for an array of them each name with its count."""
    codes, counts = np.unique(np.asarray(status), return_counts=True)
    names = [Status(code).name for code in codes.tolist()]
    return ", ".join(map("{} {}".format, counts, names)) if status.ndim else names[0]


def can_be_shown(status: object) -> bool:
    """Return whether these are real statuses, and not tracers, shapes or what `tree.map` gave."""
    known = isinstance(status, jax.Array | np.ndarray | np.generic) and not is_traced(status)
    codes = np.asarray(status) if known else np.array(np.nan)
    return codes.dtype.kind == "i" and bool(np.isin(codes, list(Status)).all())


def summarize(result: Any, *fields: str, **texts: str) -> str:
    """Return one line with a result's status by name, a few values of each field, and `texts`."""
    title = type(result).__name__
    if not can_be_shown(result.status) or is_traced([getattr(result, field) for field in fields]):
        return f"{title}(status={result.status!r})"
    cells = [status_names(result.status)]
    for name in fields:
        values = np.asarray(getattr(result, name))
        edge = 3 if values.ndim < 2 else 1
        text = np.array2string(values, precision=6, threshold=6, edgeitems=edge, separator=", ")
        cells.append(f"{name}={' '.join(text.split())}")
    return f"{title}({', '.join([*cells, *map('='.join, texts.items())])})"


def first_status(
    *cases: tuple[jax.Array | bool, Status], otherwise: jax.Array | int
) -> Int[Array, "..."]:
    """Return the status of the first case whose condition holds, as an int32 array."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, candidate in reversed(cases):
        status = jnp.where(condition, jnp.int32(candidate), status)
    return status
