"""The verdict on an estimate. It is reached the same way for every family."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import all_finite
from jaxrl_recover.recovery.family import Estimate, Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.identifiability import gather_evidence
from jaxrl_recover.recovery.refine import relative_residual, round_off
from jaxrl_recover.status import Status, first_status

# By the float type's size: the residual that counts as round-off, and the error on fresh
# inputs that a model may be expected to have. The latter is a tenth of what is promised.
_TOLERANCE = {4: 1e-5, 8: 1e-10}
_FRESH_ERROR = {4: 1e-4, 8: 1e-7}


def default_tolerance(dtype: Any) -> float:
    return _TOLERANCE[jnp.dtype(dtype).itemsize]


def judge(
    key: jax.Array,
    family: Family,
    estimate: Estimate,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
) -> Fit:
    count, dim = x.shape
    model = estimate.model
    residual = jnp.linalg.norm(relative_residual(x, y, model))
    broken = ~all_finite((x, y, model, residual))
    if estimate.converged is None:
        status = first_status((broken, Status.NON_FINITE), otherwise=Status.UNREFINED)
        return Fit(model, status, residual, jnp.int32(count))

    matched = residual <= tolerance
    evidence = gather_evidence(key, family, model, x, matched)
    fresh_error = evidence.amplification * jnp.maximum(residual, round_off(y.dtype))
    stable = fresh_error <= jnp.maximum(_FRESH_ERROR[y.dtype.itemsize], 10 * tolerance)
    status = first_status(
        (broken, Status.NON_FINITE),
        (count <= family.dimension(dim), Status.UNDERDETERMINED),
        (matched & evidence.determined & evidence.checked & stable, Status.EXACT),
        (matched, Status.UNDERDETERMINED),
        (estimate.converged, Status.MISFIT),
        otherwise=Status.NOT_CONVERGED,
    )
    return Fit(model, status, residual, jnp.int32(count))
