"""Checking an extracted model on queries that had no part in finding it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.recovery.family import Family, Model
from jaxrl_recover.recovery.oracle import Oracle, shortened
from jaxrl_recover.tracing import compiled

# There are two sets of fresh queries. One is at the oracle's scale. The other is at least this many
# times wider, so that it meets what is rare at that scale, such as a clipped output.
_LEAST_WIDTH = 3
_FRESH_QUERIES, _MORE_A_PARAMETER, _MOST_FRESH_QUERIES = 24, 0.005, 256
_REPEATS = 8
# A few values can all be zero, so they count as at least this share of the largest ones seen.
_LEAST_SHARE = 1e-4


def count_checks(family: Family, model: Any, dim: int, dtype: Any) -> int:
    """How many queries `ask_fresh` makes for a model of this shape."""
    count = _fresh_count(family, dim)
    x = jax.ShapeDtypeStruct((count, dim), dtype)
    stressed = jax.eval_shape(lambda *it: _stress_points(family, *it), model, x)
    return 2 * count + len(stressed)


def ask_fresh(rng: np.random.Generator, family: Family, model: Model, oracle: Oracle) -> None:
    """Add to the oracle's evidence: random inputs, and those where the model could hide a fault."""
    count, widths = _fresh_count(family, oracle.dim), (1, max(oracle.widest, _LEAST_WIDTH))
    usual, wide = (oracle.draw(rng, count, oracle.dim, width) for width in widths)
    stressed = np.asarray(_stress_points(family, model, jnp.asarray(wide, oracle.dtype)), float)
    stressed = shortened(np.nan_to_num(stressed, posinf=0, neginf=0), oracle.longest)
    for x in (usual, np.vstack([wide, stressed])):
        oracle.ask(len(x), lambda start, stop, x=x: x[start:stop].copy(), keep=True)  # type: ignore[misc]


def error_on_evidence(model: Model, oracle: Oracle) -> float:
    """The worst relative RMS error over the sets of kept queries."""
    sizes = [_rms(values) for _, values in oracle.evidence]
    worst = 0.0
    for (rows, values), size in zip(oracle.evidence, sizes, strict=True):
        batches = (jnp.asarray(rows(*span), oracle.dtype) for span in oracle.spans(len(values)))
        error = _rms(np.concatenate([_predict(model, x) for x in batches]) - values)
        worst = max(worst, error / (max(size, _LEAST_SHARE * max(sizes)) or 1))
    return worst


def is_noisy(oracle: Oracle) -> bool:
    """Whether some earlier queries get other answers when they are repeated."""
    if not oracle.evidence or oracle.remaining < _REPEATS:
        return False
    rows, values = oracle.evidence[0]
    again = oracle.ask(min(_REPEATS, len(values)), rows)
    return _rms(again - values[: len(again)]) > oracle.tolerance * _rms(values)


def _fresh_count(family: Family, dim: int) -> int:
    more = int(_MORE_A_PARAMETER * family.dimension(dim))
    return min(_FRESH_QUERIES + more, _MOST_FRESH_QUERIES)


@compiled("family")
def _stress_points(family: Family, model: Model, x: jax.Array) -> jax.Array:
    return family.stress_points(model, x) if hasattr(family, "stress_points") else x[:0]


@compiled()
def _predict(model: Model, x: jax.Array) -> jax.Array:
    return model(x)


def _rms(values: np.ndarray) -> float:
    """Infinite if any value is NaN, so that no comparison passes it."""
    peak = np.max(np.abs(values))
    if not np.isfinite(peak):
        return np.inf
    return float(peak * np.sqrt(np.mean((values / (peak or 1)) ** 2)))
