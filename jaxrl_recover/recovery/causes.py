"""Naming what left a fit `UNDERDETERMINED`, where the samples themselves show it."""

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover.inputs import Columns
from jaxrl_recover.numerics.arrays import hash_rows
from jaxrl_recover.recovery.family import Family, Hooks
from jaxrl_recover.recovery.verdict import least_samples

_MOST_ENTRIES = 2**24  # Larger inputs are not copied to the host for a message.


def too_few_samples(
    family: Family, dim: int, count: int, *, noisy: bool, distinct: int | None = None
) -> str | None:
    """Return a message if so many samples of length `dim` can never give an `ok` fit."""
    hooks, parameters = Hooks(family), family.dimension(dim)
    outputs, distinct = hooks.outputs or 1, count if distinct is None else distinct
    least = -(-least_samples(parameters, noisy=noisy) // outputs)
    if count >= least and distinct * outputs >= (2 * parameters if noisy else parameters + 1):
        return None
    samples = f"{count:,} samples" + (f" at {distinct:,} distinct inputs" * (distinct < count))
    return (
        f"UNDERDETERMINED: {samples} are too few for the {parameters:,} parameters of {family}. "
        f"Give more samples, at least {least:,} distinct ones and better "
        f"{max(2 * least, hooks.default_samples(dim)):,}, or use a smaller family."
    )


def why_underdetermined(
    family: Family, x: Float[Array, "n d"], columns: Columns | None, *, noisy: bool
) -> str | None:
    """Return a message if the inputs are too few, or have columns that are constant or equal."""
    count, dim = x.shape
    if not isinstance(x, jax.Array) or x.size > _MOST_ENTRIES or not x.is_fully_addressable:
        return too_few_samples(family, dim, count, noisy=noisy)
    rows = np.asarray(x)
    distinct = len(np.unique(hash_rows([rows])))
    if cause := too_few_samples(family, dim, count, noisy=noisy, distinct=distinct):
        return cause
    # A family with no constant of its own can use one constant column.
    idle = np.all(rows == (0 if Hooks(family).add_constant is None else rows[0]), axis=0)
    repeated = np.ones(dim, bool)
    repeated[np.unique(rows, axis=1, return_index=True)[1]] = False
    if not (at_fault := np.flatnonzero(idle | repeated).tolist()):
        return None
    names = [columns[column] for column in at_fault] if columns else at_fault
    return (
        f"UNDERDETERMINED: the columns {names!s:.200} are constant or repeat others, so the "
        "samples cannot show their effect. Drop them, or give samples in which they vary."
    )
