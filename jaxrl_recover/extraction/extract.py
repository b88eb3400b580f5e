"""`extract`: a model from queries of the library's own choosing, checked on fresh ones."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled, is_eager, is_traced
from jaxrl_recover._warnings import warn
from jaxrl_recover.extraction.oracle import Oracle, OracleStopped, clip_lengths, rows_of
from jaxrl_recover.extraction.subspace import extract_by_sampling, split_for_host
from jaxrl_recover.inputs import (
    FloatType,
    as_count,
    as_dtype,
    as_key,
    check_finite,
    check_memory,
    check_positive,
)
from jaxrl_recover.numerics.arrays import cast_floats, zeros_like_result
from jaxrl_recover.recovery.family import (
    Estimate,
    Family,
    Hooks,
    Model,
    check_family,
    snapshot_family,
)
from jaxrl_recover.recovery.fit import Fit, describe_failure
from jaxrl_recover.recovery.verdict import check_tolerance, promised_error
from jaxrl_recover.status import RecoveryWarning, Status

# There are two sets of fresh queries. One is at the oracle's scale. The other is at least this many
# times wider, so that it meets what is rare at that scale, such as a clipped output.
_LEAST_WIDTH = 3
_FRESH_QUERIES, _MORE_A_PARAMETER, _MOST_FRESH_QUERIES = 24, 0.005, 256
_REPEATS = 8
# A few values can all be zero, so they count as at least this share of the largest ones seen.
_LEAST_SHARE = 1e-4

# Differences magnify round-off, so the checks allow this many tolerances. `ok` promises 100.
_MAGNIFICATION = 10
_ROUNDINGS = 8  # What they allow of the answers' mean, in units in its last place.


def count_checks(family: Family, model: Model, dim: int, dtype: np.dtype) -> int:
    """Return how many fresh queries check a model of this shape."""
    count = _fresh_count(family, dim)
    x = jax.ShapeDtypeStruct((count, dim), dtype)
    stressed = jax.eval_shape(lambda *arguments: _stress_points(family, *arguments), model, x)
    return 2 * count + len(stressed)


def ask_fresh(rng: np.random.Generator, family: Family, model: Model, oracle: Oracle) -> None:
    """Make and keep fresh queries: random ones, and those where the model could hide a fault."""
    count, widths = _fresh_count(family, oracle.dim), (1, max(oracle.widest, _LEAST_WIDTH))
    usual, wide = (oracle.draw(rng, count, oracle.dim, width) for width in widths)
    stressed = np.asarray(_stress_points(family, model, jnp.asarray(wide, oracle.dtype)), float)
    stressed = clip_lengths(np.nan_to_num(stressed, posinf=0, neginf=0), oracle.longest)
    for x in (usual, np.vstack([wide, stressed])):
        oracle.ask(len(x), rows_of(x), keep=True)


def error_on_kept(model: Model, oracle: Oracle) -> tuple[float, bool]:
    """Return the worst relative RMS error over the sets of kept queries, and whether all match.

    Answers far from zero are held to a share of their deviation, or to their round-off.
    """
    answers = [values for _, values in oracle.kept]
    sizes = list(map(_rms, answers))
    spreads = [_rms(values - values.mean(axis=0)) for values in answers]
    promised = max(promised_error(oracle.dtype), 100 * oracle.tolerance)
    worst, matched = 0.0, True
    for (rows, values), size, spread in zip(oracle.kept, sizes, spreads, strict=True):
        batches = (
            jnp.asarray(rows(*batch_range), oracle.dtype)
            for batch_range in oracle.batch_ranges(len(values))
        )
        error = _rms(np.concatenate([_predict(model, x) for x in batches]) - values)
        worst = max(worst, error / (max(size, _LEAST_SHARE * max(sizes)) or 1))
        spread = max(spread, _LEAST_SHARE * max(spreads)) or size or 1
        matched &= error <= promised / 2 * spread + _ROUNDINGS * np.finfo(oracle.dtype).eps * size
    return worst, bool(matched and worst <= _MAGNIFICATION * oracle.tolerance)


def is_noisy(oracle: Oracle) -> bool:
    """Repeat some earlier queries, and return whether their answers change."""
    if not oracle.kept or oracle.remaining < _REPEATS:
        return False
    rows, values = oracle.kept[0]
    again = oracle.ask(min(_REPEATS, len(values)), rows)
    return _rms(again - values[: len(again)]) > oracle.tolerance * _rms(values)


def _fresh_count(family: Family, dim: int) -> int:
    more = int(_MORE_A_PARAMETER * family.dimension(dim))
    return min(_FRESH_QUERIES + more, _MOST_FRESH_QUERIES)


@compiled("family", level=1)
def _stress_points(family: Family, model: Model, x: Float[Array, "n d"]) -> Float[Array, "m d"]:
    return Hooks(family).stress_points(model, x)


@compiled(level=1)
def _predict(model: Model, x: Float[Array, "n d"]) -> Float[Array, "n ..."]:
    return model(x)


def _rms(values: np.ndarray) -> float:
    """Return the root mean square, or infinity if any is NaN, so that no comparison passes."""
    peak = np.max(np.abs(values))
    if not np.isfinite(peak):
        return np.inf
    return float(peak * np.sqrt(np.mean((values / (peak or 1)) ** 2)))


def extract(
    key: jax.Array,
    family: Family,
    oracle: Callable[[Float[np.ndarray, "m d"]], Any],
    dim: int,
    *,
    radius: float = math.inf,
    budget: int | None = None,
    scale: float = 1.0,
    batch_size: int | None = None,
    tolerance: float | None = None,
    dtype: FloatType = None,
) -> Fit:
    """Find the member of `family` that `oracle` computes, from about one query a parameter.

    It is driven from the host, and gives a `RecoveryWarning` when the fit is not `ok`.
    `fit.queries` counts every query, and `fit.residual` is the error on those that check it.

    Args:
        key: A JAX random key.
        family: `TwoLayer`, `LowRank` or `Ridge`. Any other is recovered from random queries.
        oracle: Any callable from a NumPy array (m, dim) to m exact values, or to m rows of them
            for a family with `outputs`.
        dim: d, the length of an input.
        radius: No query is longer than this.
        budget: The most queries to make. If that is too few, the status is `BUDGET_SPENT`.
        scale: The deviation, in each coordinate, of the inputs on which the model must be right.
        batch_size: The most queries in one call. The default makes 2^24 numbers.
        tolerance: As in `recover`.
        dtype: float32 or float64. None is JAX's default. An oracle that answers in float32
            lowers it to that.

    Examples:
        >>> teacher = rr.envs.teacher(key, 300, 2)
        >>> fit = rr.extract(key, rr.TwoLayer(2), teacher, dim=300)
        >>> bool(fit.ok), bool(fit.queries < 2 * teacher.w.size)
        (True, True)
    """
    key, dim = as_key(key), as_count("dim", dim)
    check_family(family)
    if not callable(oracle):
        raise TypeError(f"oracle must be a function of queries (m, dim), got {oracle!r}")
    _untraced((jax.random.key_data(key), radius, scale, tolerance, oracle))
    check_positive("radius", radius)
    check_positive("scale", scale)
    check_finite("scale", scale)
    if tolerance is not None:
        check_tolerance(tolerance)
    needed = 8 * dim * 2 * _FRESH_QUERIES  # Those that check the model are kept.
    check_memory(f"an extraction with dim={dim:,}", needed, "Use a smaller dim.")
    counted = Oracle(
        lambda x: _untraced(oracle(x)),
        dim,
        as_dtype(dtype),
        float(scale),
        float(radius),
        remaining=math.inf if budget is None else as_count("budget", budget),
        batch_size=None if batch_size is None else as_count("batch_size", batch_size),
        asked_tolerance=None if tolerance is None else float(tolerance),
        outputs=Hooks(family).outputs,
    )
    family = snapshot_family(family, (family.dimension(dim) + 1, dim), counted.dtype)
    fit = extract_and_check(key, family, counted)
    if not fit.ok:
        warn(_failure_message(fit, counted), RecoveryWarning)
    return fit


def _untraced(values: Any) -> Any:
    """Return `values`, or raise `TypeError` if they belong to an enclosing `jit` or `vmap`."""
    if not is_eager() and is_traced(values):
        raise TypeError(
            "extract is driven from the host, so it cannot run under jit or vmap, and has no "
            "derivative. Differentiate recover on the oracle's answers, with start=fit.model."
        )
    return values


def extract_and_check(key: jax.Array, family: Family, oracle: Oracle) -> Fit:
    """Try each attempt until its model passes fresh queries. The arguments have been checked."""
    blank = blank_model(family, oracle.dim, oracle.dtype)
    checks = count_checks(family, blank, oracle.dim, oracle.dtype)
    models, checked = [], False

    def verdict(model: Model, status: Status, error: float) -> Fit:
        residual, queries = jnp.asarray(error, oracle.dtype), jnp.int32(oracle.queries)
        return Fit(cast_floats(model, oracle.dtype), jnp.int32(status), residual, queries)

    with contextlib.suppress(OracleStopped):
        for attempt in range(oracle.settings.attempts):
            search_key, rng = split_for_host(jax.random.fold_in(key, attempt))
            model, settled, _ = _search(search_key, family, oracle, attempt, checks)
            models.append(model)
            if oracle.stopped is not None:
                break
            if settled:
                ask_fresh(rng, family, model, oracle)
                checked, (error, matched) = True, error_on_kept(model, oracle)
                if matched:
                    return verdict(model, Status.EXACT, error)
            if attempt == 0 and is_noisy(oracle):
                break

    if not models:
        return verdict(blank, oracle.stopped or Status.MISFIT, math.nan)
    # Otherwise the residual would speak only of the model's own core.
    if not checked and oracle.stopped != Status.NON_FINITE and oracle.remaining >= checks:
        with contextlib.suppress(OracleStopped):
            ask_fresh(rng, family, models[-1], oracle)
    errors, matches = zip(*(error_on_kept(model, oracle) for model in models), strict=True)
    status = oracle.stopped or (Status.UNDERDETERMINED if any(matches) else Status.MISFIT)
    return verdict(models[np.argmin(errors)], status, min(errors))


def blank_model(family: Family, dim: int, dtype: np.dtype) -> Model:
    """Return zeros in a model's shape. A family refuses too large a size here, before any query."""
    x = jax.ShapeDtypeStruct((family.dimension(dim) + 1, dim), dtype)
    like = zeros_like_result(lambda x: family.init(jax.random.key(0), x, x[:, 0]), x)
    return cast_floats(like, dtype)


def _failure_message(fit: Fit, oracle: Oracle) -> str:
    """Return why the extraction is not `ok`, and what to try."""
    status, remark = Status(int(fit.status)), ""
    if status == Status.NON_FINITE:
        remark = "The oracle answered NaN or infinity. A radius may keep clear of that. "
    if status == Status.UNDERDETERMINED and math.isfinite(oracle.radius):
        remark = (
            "Under a radius, a network with biases must show a kink for each unit: "
            "widen the radius, or lower the width. "
        )
    if status == Status.MISFIT:
        remark = (
            "The oracle is noisy or outside the family, or has parts too alike or too rarely seen "
            "to tell apart. extract needs exact answers, and rr.recover does not. "
        )
    if status == Status.MISFIT and oracle.dtype == np.float64 and fit.residual < 1e-4:
        remark += 'If it computes in float32, pass dtype="float32". '
    return remark + describe_failure(fit)


def _search(key: jax.Array, family: Family, oracle: Oracle, attempt: int, checks: int) -> Estimate:
    """Make one attempt, with the queries for its check held back from the budget."""
    oracle.remaining -= checks
    try:
        if (own := Hooks(family).extract) is not None:
            return own(key, oracle, attempt)
        return extract_by_sampling(key, family, oracle, attempt)
    finally:
        oracle.remaining += checks
