"""Ridge regression on fixed features, such as all d^p monomials (Table 1 of Huang et al.)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import replace
from jaxrl_recover.inputs import check_choice
from jaxrl_recover.numerics.arrays import nonzero, rms, zeros_like_result
from jaxrl_recover.polynomials.dense import Polynomial
from jaxrl_recover.polynomials.forms import monomials
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.storage.files import register

_PENALTIES = 48
_BLOCK_ENTRIES = 2**22


MAX_FEATURES = 10_000
"""The solver holds a few square matrices of this size, 0.8 GB each in float64."""

Features = Callable[[jax.Array], jax.Array]
"""Inputs (m, d) -> features (m, size), each of about unit RMS."""


def ridge_regression(features: Features, x: jax.Array, y: jax.Array) -> jax.Array:
    """The coefficients under the penalty that generalised cross-validation prefers.

    Penalties run from round-off upwards, so labels that the features span are matched.
    """
    count, size = len(x), jax.eval_shape(features, x[:1]).shape[1]
    scale = nonzero(rms(y))
    labels = y / scale

    def moments(block: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        return block.T @ block, labels @ block

    gram, cross = _sum_over_blocks(moments, features, x, labels, size)
    values, vectors = jnp.linalg.eigh(gram)
    values = jnp.maximum(values, 0)[:, None]
    shares = jnp.geomspace(jnp.finfo(y.dtype).eps, 100, _PENALTIES, dtype=y.dtype)
    inverses = 1 / (values + shares * nonzero(values.max()))
    candidates = vectors @ (inverses * (cross @ vectors)[:, None])

    # From the data again, since the moments lose a small residual to cancellation.
    def squared_errors(block: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum((block @ candidates - labels[:, None]) ** 2, axis=0)

    errors = _sum_over_blocks(squared_errors, features, x, labels, size)
    spare = count - jnp.sum(values * inverses, axis=0)
    # Where any labels can be matched, the score is 0 / 0 at small penalties, and mere chance.
    scores = jnp.where(spare > (0.5 if count > size else 0.2 * count), errors / spare**2, jnp.inf)
    return scale * candidates[:, jnp.argmin(scores)]


def _sum_over_blocks(
    function: Callable, features: Features, x: jax.Array, y: jax.Array, size: int
) -> Any:
    """`function(features(x), y)` for a sum over rows, with no array of n x size."""
    rows = min(len(x), max(_BLOCK_ENTRIES // size, size))

    def on_block(start: jax.Array) -> Any:
        at = start + jnp.arange(rows)
        counted, at = at < len(x), jnp.minimum(at, len(x) - 1)
        return function(jnp.where(counted[:, None], features(x[at]), 0), counted * y[at])

    def add(index: jax.Array, total: Any) -> Any:
        return jax.tree.map(jnp.add, total, on_block(index * rows))

    zeros = zeros_like_result(on_block, jnp.int32(0))
    return jax.lax.fori_loop(0, -(-len(x) // rows), add, zeros)


@dataclasses.dataclass(frozen=True)
class Lifted(Polynomial):
    """`Polynomial`, fitted by ridge regression and not judged: its status is `UNREFINED`.

    It is exact for a polynomial of its degree, from a few more labels than it has coefficients.
    For a network it is the paper's polynomial stand-in, and takes any number of labels.
    """

    def fit(self, key: jax.Array, x: jax.Array, y: jax.Array, *, method: str, **_: Any) -> Estimate:
        check_choice(f"method for {self}", method, ("auto",))
        model, scale = self.init(key, x, y), nonzero(rms(x, axis=0))

        def lift(x: jax.Array) -> jax.Array:
            return monomials(x, self.degree, self.homogeneous)

        coefficients = ridge_regression(lambda rows: lift(rows / scale), x, y) / lift(scale)
        return Estimate(replace(model, coefficients=coefficients), converged=None)


register(Lifted, "rr.baselines.Lifted")
