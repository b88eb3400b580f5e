"""Weights on the rows of the samples.

Shapes are fixed under `vmap`, so a row of weight 0 cannot be dropped. A copy of another row takes
its place. Any family's search can then run as it is, and the statistics count each row once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from jaxrl_recover._jax import compiled, is_traced
from jaxrl_recover.inputs import as_numbers, check_finite
from jaxrl_recover.numerics.arrays import masked, nonzero


class Multiplicities(NamedTuple):
    """The weights of rows among which some are copies of others.

    Attributes:
        precisions: Each row's weight, which is positive, and of mean 1.
        original: False for a copy.
        copies: How many rows share a row's label, on average over the rows.
    """

    precisions: Float[Array, " n"]
    original: Bool[Array, " n"]
    copies: Float[Array, ""]

    @property
    def of_originals(self) -> Float[Array, " n"]:
        """The weights with 0 for each copy, of mean 1."""
        weights = masked(self.precisions, self.original)
        return weights / nonzero(weights.mean())

    def repeated(self, times: int) -> "Multiplicities":
        """Return the weights of samples in which each row has this many labels in turn."""
        precisions, original = (jnp.repeat(part, times) for part in self[:2])
        return Multiplicities(precisions, original, self.copies)


def as_weights(weights: Any, count: int) -> np.ndarray | jax.Array:
    """Return a weight for each of `count` rows. Those that are traced are checked by `refill`."""
    weights = as_numbers("weights", weights)
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(f"weights must have shape ({count},), one a row of x, got {weights.shape}")
    weights = weights.reshape(count)
    if is_traced(weights):
        return weights
    check_finite("weights", weights := np.asarray(weights, float))
    if (weights < 0).any():
        row = int(np.argmax(weights < 0))
        raise ValueError(f"weights must not be negative, got {weights[row]:g} for row {row}")
    if not weights.any():
        raise ValueError("weights are all zero, which leaves no row to fit")
    return weights / weights.max()  # In range for either float type.


def kept_first(weights: Real[Array, " n"]) -> tuple[Int[Array, " n"], Int[Array, ""]]:
    """Return the row numbers with those of positive weight first, and how many those are."""
    return jnp.argsort(weights <= 0, stable=True), jnp.maximum(jnp.sum(weights > 0), 1)


@compiled(level=1)
def refill(
    x: Float[Array, "n d"], y: Float[Array, " n *outputs"], weights: Real[Array, " n"]
) -> tuple[Float[Array, "n d"], Float[Array, " n *outputs"], Multiplicities]:
    """Return the rows of positive weight, over and over. Unusable weights give NaN labels."""
    weights = weights.astype(y.dtype)
    places, (order, kept) = jnp.arange(len(weights)), kept_first(weights)
    rows = order[places % kept]
    usable = jnp.all((weights >= 0) & jnp.isfinite(weights)) & weights.any()
    precisions = weights[rows] / nonzero(weights.max())
    copies = jnp.mean((len(weights) - 1 - places % kept) // kept + 1, dtype=y.dtype)
    counted = Multiplicities(precisions / nonzero(precisions.mean()), places < kept, copies)
    return x[rows], y[rows] + jnp.where(usable, 0, jnp.nan), counted
