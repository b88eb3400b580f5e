"""The labels' origin, which no search or verdict may depend on beyond its round-off.

Labels far from zero are centred if the family has a constant to take up their mean. In every
family, errors are measured against the labels' deviation and not their size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import masked, nonzero, rms
from jaxrl_recover.numerics.whitening import column_moments
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.heads import Heads

_FAR = 4  # In deviations. A nearer mean costs no digits, and is left in the labels.
# The round-off of labels, in units of their mean times the float type's resolution. Where the mean
# stays in them, the solvers' own round-off adds as much again.
_ROUND_OFF = 2


class Origin(NamedTuple):
    """What was subtracted from the labels, and their scales in units of the RMS of what is left.

    Attributes:
        offsets: The value subtracted from each output's labels, or 0.
        deviation: The labels' standard deviation, or 1 if they are constant.
        round_off: The error that their distance from zero makes unavoidable.
        size: The RMS of the labels as they were given.
    """

    offsets: Float[Array, " outputs"]
    deviation: Float[Array, ""]
    round_off: Float[Array, ""]
    size: Float[Array, ""]

    def allowance(self, share: jax.Array) -> jax.Array:
        """Return the relative residual that is this share of the deviation, plus round-off."""
        return share * self.deviation + self.round_off


def far_mean(values: Float[Array, "n m"]) -> Float[Array, " m"]:
    """Return each column's mean where that is far from zero, and 0 elsewhere."""
    mean, spread = column_moments(values)
    return jnp.where(jnp.abs(mean) > _FAR * spread, mean, 0)


def centre_labels(
    family: Family, y: Float[Array, " n"], summed: ArrayLike
) -> tuple[Float[Array, " n"], Origin]:
    """Return the labels to fit, and their origin. Each label is a sum of `summed` rewards, or 0."""
    outputs = family.count if isinstance(family, Heads) else 1
    return _centre(y, summed, min(outputs, len(y)), Hooks(family).add_constant is not None)


@compiled("outputs", "movable", level=1)
def _centre(
    y: jax.Array, summed: ArrayLike, outputs: int, movable: bool
) -> tuple[jax.Array, Origin]:
    table = y[: len(y) // outputs * outputs].reshape(-1, outputs)
    (mean, spread), offsets = column_moments(table), masked(far_mean(table), movable)
    centred = y - jnp.resize(offsets, y.shape)
    unit = nonzero(rms(centred))
    roundings = _ROUND_OFF * (1 if movable else 2) + jnp.sqrt(jnp.asarray(summed, y.dtype))
    round_off = roundings * jnp.finfo(y.dtype).eps * rms(mean) / unit
    return centred, Origin(offsets, nonzero(rms(spread) / unit), round_off, nonzero(rms(y)) / unit)


def shift_model(family: Family, model: Model, origin: Origin, sign: int) -> Model:
    """Return the model plus `sign` times the offsets: 1 leads back to the labels as given."""
    if Hooks(family).add_constant is None:
        return model
    return _shifted(family, model, origin.offsets, sign)


@compiled("family", level=0)
def _shifted(family: Family, model: Model, offsets: jax.Array, sign: int) -> Model:
    add_constant = Hooks(family).add_constant
    assert add_constant is not None
    return add_constant(model, sign * (offsets if isinstance(family, Heads) else offsets[0]))
