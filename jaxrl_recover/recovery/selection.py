"""`select`: the smallest family that explains the data."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax

from jaxrl_recover.inputs import as_key
from jaxrl_recover.recovery.family import Family, check_family
from jaxrl_recover.recovery.fit import Fit, describe_failure
from jaxrl_recover.recovery.samples import as_samples, recover
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.tracing import is_traced


def select(
    key: jax.Array,
    families: Iterable[Family],
    x: Any,
    y: Any,
    *,
    noisy: bool = False,
    robust: bool = False,
    tolerance: float | None = None,
) -> tuple[Family, Fit]:
    """The family of lowest dimension whose fit is `ok`, and that fit.

    Families are tried from the smallest up, and each compiles once. If none is `ok`, the one
    with the lowest residual is returned, with a `RecoveryWarning`. The rest is as in `recover`.

    Example:
        >>> family, fit = select(key, [TwoLayer(k) for k in range(1, 9)], x, y)
    """
    if not isinstance(families, Iterable):
        raise TypeError(f"families must be a list of families, got {families!r}")
    candidates = list(families)
    if not candidates:
        raise ValueError("families must hold at least one family")
    for family in candidates:
        check_family(family)
    key, (x, y) = as_key(key), as_samples(x, y)
    failures = []
    for family in sorted(candidates, key=lambda family: family.dimension(x.shape[1])):
        with warnings.catch_warnings(action="ignore", category=RecoveryWarning):
            fit = recover(key, family, x, y, noisy=noisy, robust=robust, tolerance=tolerance)
        if is_traced(fit):
            raise TypeError("select is driven from the host, so it cannot run under jit or vmap")
        if fit.ok:
            return family, fit
        failures.append((family, fit))
    family, fit = min(failures, key=lambda pair: float(pair[1].residual))
    message = f"No family explains the data. The closest is {family}: {describe_failure(fit)}"
    warnings.warn(message, RecoveryWarning, stacklevel=2)
    return family, fit
