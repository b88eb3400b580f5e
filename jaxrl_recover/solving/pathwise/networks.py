"""The actor, which gives an action, and the small network that it and the critic are made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover.numerics.arrays import nonzero

# Saved policies depend on both of these.
HARD = -8.0  # At this softness and below, the clip is exact.
_COSINES = 8  # The level's features include so many cosines, for problems with seasons.


class Weights(NamedTuple):
    """A network of two hidden layers beside a linear path, whose `gains` vary with the level.

    Its inputs are an observation and the level's features. A column of biases comes first in
    `second` and `output`.
    """

    first: Float[Array, "width inputs"]
    second: Float[Array, "width width+1"]
    output: Float[Array, "outputs width+1"]
    linear: Float[Array, "outputs inputs"]
    gains: Float[Array, "outputs features"]

    @classmethod
    def initial(
        cls, key: jax.Array, entries: int, features: int, width: int, outputs: int, dtype: np.dtype
    ) -> "Weights":
        """Return random weights whose outputs are all zero."""
        inputs = entries + features
        drawn = jax.random.normal(key, (width, inputs + width + 1), dtype)
        zeros = (jnp.zeros((outputs, size), dtype) for size in (width + 1, inputs, features))
        return cls(drawn[:, :inputs], drawn[:, inputs:], *zeros)

    def __call__(
        self, x: Float[Array, "n entries"], features: Float[Array, "*levels features"]
    ) -> Float[Array, "n outputs"]:
        """Return the outputs, given the features of one level or of a level for each row."""
        count = features.shape[-1]
        inputs = jnp.hstack([x, jnp.broadcast_to(features, (len(x), count))])
        # Products are divided by the root of their length, so one rate suits every size.
        both = inputs @ (jnp.vstack([self.first, self.linear]).T / inputs.shape[1] ** 0.5)
        width = len(self.first)
        hidden, linear = _squareplus(both[:, :width]), both[:, width:]
        hidden = _squareplus(_affine(self.second, hidden))
        if count > 1:
            linear *= 1 + features[..., 1:] @ self.gains[:, 1:].T / count
        return linear + _affine(self.output, hidden)

    def rescaled(self, old: "Scaling", new: "Scaling") -> "Weights":
        """Return the weights whose outputs under `new` are those that these give under `old`."""
        ratio, shift = (old.scale / new.scale)[:, None], (old.centre - new.centre) / new.scale
        output = (ratio * self.output).at[:, 0].add(shift)
        return self._replace(output=output, linear=ratio * self.linear)


def _affine(
    matrix: Float[Array, "outputs _"], hidden: Float[Array, "n width"]
) -> Float[Array, "n outputs"]:
    return matrix[:, 0] + hidden @ (matrix[:, 1:].T / hidden.shape[1] ** 0.5)


def _squareplus(z: jax.Array) -> jax.Array:
    """Apply a smooth ramp through zero. An exponential would be most of a CPU's work."""
    return z + jnp.sqrt(z**2 + 0.25) - 0.5


def level_features(
    h: Int[Array, "*levels"], horizon: int | None, dtype: np.dtype
) -> Float[Array, "*levels features"]:
    """Return what the networks see of the level. The first feature is always 1."""
    if horizon is None:
        return jnp.ones((*h.shape, 1), dtype)
    levels, frequencies = np.arange(horizon)[:, None], np.arange(1, min(horizon, _COSINES + 1))
    left = horizon - levels
    cosines = np.cos(np.pi * frequencies * (levels + 0.5) / horizon)
    table = np.hstack([np.ones_like(left), 2 / left, 2 * (left == 1), levels == 0, cosines])
    return jnp.asarray(table, dtype)[h]


class Scaling(NamedTuple):
    """The map `centre + scale * standard` from standard units, entry by entry."""

    centre: Float[Array, "*entries"]
    scale: Float[Array, "*entries"]

    def moved_towards(
        self,
        mean: Float[Array, " entries"],
        square: Float[Array, " entries"],
        rate: Float[Array, ""] | float,
    ) -> "Scaling":
        """Move a share `rate` of the way to a mean and a mean square, given in standard units.

        The square is about the old centre, so the scale stays large while the values travel.
        """
        scale = self.scale * jnp.maximum(square, 0.01) ** (rate / 2)
        return Scaling(self.centre + rate * self.scale * mean, scale)


class Actor(NamedTuple):
    """A network that gives a raw action in standard units, which is softly clipped to its limits.

    A hard clip passes no gradient beyond its bounds, and touches them, where a utility may be -inf.
    A squashing function would make a linear rule curved. The `softness` is learned, and gives
    either at its extremes. It is the logarithm of the clip's width, in units of `outputs.scale`.
    """

    weights: Weights
    softness: Float[Array, "dim 1"]
    inputs: Scaling
    outputs: Scaling

    def standardise(self, observations: Float[Array, "*n entries"]) -> Float[Array, "*n entries"]:
        """Return the observations in the network's standard units."""
        return (observations - self.inputs.centre) * (1 / self.inputs.scale)

    def clip_to_box(
        self, raw: Float[Array, "n dim"], low: Float[Array, "..."], high: Float[Array, "..."]
    ) -> Float[Array, "n dim"]:
        """Return the actions between `low` and `high` that the raw actions stand for."""
        z, width = self.outputs.centre + self.outputs.scale * raw, self._clip_widths()
        return _soft_clip(z, low, high, width)

    def clip_to_ball(
        self, raw: Float[Array, "n dim"], radius: Float[Array, ""]
    ) -> Float[Array, "n dim"]:
        """Return the actions within `radius` of the origin that the raw actions stand for."""
        z = self.outputs.centre + self.outputs.scale * raw
        length = jnp.sqrt(jnp.sum(z**2, axis=1, keepdims=True) + (1e-3 * radius) ** 2)
        width = self._clip_widths().mean(axis=1, keepdims=True)
        return z * _soft_clip(length, -radius, radius, width) / nonzero(length)

    def _clip_widths(self) -> jax.Array:
        return self.outputs.scale * jnp.where(self.softness.T > HARD, jnp.exp(self.softness.T), 0)


def _soft_clip(z: jax.Array, low: jax.Array, high: jax.Array, width: jax.Array) -> jax.Array:
    """Return `low + ramp(z - low) - ramp(z - high)` for a squareplus ramp, without cancellation."""

    def tail(distance: jax.Array) -> jax.Array:
        return width**2 / 2 / nonzero(distance + jnp.sqrt(distance**2 + width**2))

    below, above = z < low, z > high
    tails = tail(jnp.where(below, low - z, z - low)) - tail(jnp.where(above, z - high, high - z))
    soft = jnp.where(below, low, jnp.where(above, high, z)) + tails
    return jnp.where(soft < low, low, jnp.where(soft > high, high, soft))
