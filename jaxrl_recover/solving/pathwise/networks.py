"""The actor, which gives an action, and the small network that it and the critic are made of."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import nonzero

HARD = -8.0  # A softness that makes the clip exact.
_WAVES = 8  # Cosines of the level, for problems with seasons.


class Weights(NamedTuple):
    """Two hidden layers beside a linear path. Each matrix has a column for each input."""

    first: jax.Array  # (width, inputs)
    second: jax.Array  # (width, width + 1)
    output: jax.Array  # (outputs, width + 1)
    linear: jax.Array  # (outputs, inputs)
    gains: jax.Array  # (outputs, clock). They scale the linear path by level.

    @classmethod
    def initial(
        cls, key: jax.Array, entries: int, clock: int, width: int, outputs: int, dtype: np.dtype
    ) -> "Weights":
        """Return weights whose outputs are all zero."""
        inputs = entries + clock
        drawn = jax.random.normal(key, (width, inputs + width + 1), dtype)
        zeros = (jnp.zeros((outputs, it), dtype) for it in (width + 1, inputs, clock))
        return cls(drawn[:, :inputs], drawn[:, inputs:], *zeros)

    def __call__(self, x: jax.Array, clock: jax.Array) -> jax.Array:
        """(n, entries), and (clock,) or (n, clock) -> (n, outputs)"""
        inputs = jnp.hstack([x, jnp.broadcast_to(clock, (len(x), clock.shape[-1]))])
        # Products are divided by the root of their length, so one rate suits every size.
        both = inputs @ (jnp.vstack([self.first, self.linear]).T / inputs.shape[1] ** 0.5)
        width = len(self.first)
        hidden, linear = _squareplus(both[:, :width]), both[:, width:]
        hidden = _squareplus(_affine(self.second, hidden))
        if clock.shape[-1] > 1:
            linear *= 1 + clock[..., 1:] @ self.gains[:, 1:].T / clock.shape[-1]
        return linear + _affine(self.output, hidden)

    def rescaled(self, old: "Scaling", new: "Scaling") -> "Weights":
        """Return the weights whose outputs under `new` are those that these give under `old`."""
        ratio, shift = (old.scale / new.scale)[:, None], (old.centre - new.centre) / new.scale
        output = (ratio * self.output).at[:, 0].add(shift)
        return self._replace(output=output, linear=ratio * self.linear)


def _affine(matrix: jax.Array, hidden: jax.Array) -> jax.Array:
    return matrix[:, 0] + hidden @ (matrix[:, 1:].T / hidden.shape[1] ** 0.5)


def _squareplus(z: jax.Array) -> jax.Array:
    """A smooth ramp through zero, with no exponential, which would be most of a CPU's work."""
    return z + jnp.sqrt(z**2 + 0.25) - 0.5


def clock_of(h: jax.Array, horizon: int | None, dtype: np.dtype) -> jax.Array:
    """Return what the networks see of the level, (..., clock). The first entry is 1."""
    if horizon is None:
        return jnp.ones((*h.shape, 1), dtype)
    levels, waves = np.arange(horizon)[:, None], np.arange(1, min(horizon, _WAVES + 1))
    left = horizon - levels
    cosines = np.cos(np.pi * waves * (levels + 0.5) / horizon)
    table = np.hstack([np.ones_like(left), 2 / left, 2 * (left == 1), levels == 0, cosines])
    return jnp.asarray(table, dtype)[h]


class Scaling(NamedTuple):
    """`centre + scale * standard`, entry by entry."""

    centre: jax.Array
    scale: jax.Array

    def following(self, mean: jax.Array, square: jax.Array, pace: jax.Array | float) -> "Scaling":
        """Move a share `pace` of the way to a mean and a mean square, given in standard units.

        The square is about the old centre, so the scale stays large while the values travel.
        """
        scale = self.scale * jnp.maximum(square, 0.01) ** (pace / 2)
        return Scaling(self.centre + pace * self.scale * mean, scale)


class Actor(NamedTuple):
    """A network proposes an action in its own units, which is then softly clipped to its limits.

    A hard clip passes no gradient beyond its bounds, and touches them, where a utility may be -inf.
    A share of the interval makes a linear rule curved. The softness is learned, and gives either
    at its extremes.
    """

    weights: Weights
    softness: jax.Array  # (dim, 1). Logarithms, in units of `outputs.scale`.
    inputs: Scaling
    outputs: Scaling

    def standardise(self, seen: jax.Array) -> jax.Array:
        return (seen - self.inputs.centre) * (1 / self.inputs.scale)

    def between(self, proposals: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """Return the actions, (n, dim), for proposals in standard units."""
        z, width = self.outputs.centre + self.outputs.scale * proposals, self._widths()
        return _soft_clip(z, low, high, width)

    def within(self, proposals: jax.Array, radius: jax.Array) -> jax.Array:
        """Return the actions in a ball."""
        z = self.outputs.centre + self.outputs.scale * proposals
        length = jnp.sqrt(jnp.sum(z**2, axis=1, keepdims=True) + (1e-3 * radius) ** 2)
        return (
            z
            * _soft_clip(length, -radius, radius, self._widths().mean(axis=1, keepdims=True))
            / nonzero(length)
        )

    def _widths(self) -> jax.Array:
        return self.outputs.scale * jnp.where(self.softness.T > HARD, jnp.exp(self.softness.T), 0)


def _soft_clip(z: jax.Array, low: jax.Array, high: jax.Array, width: jax.Array) -> jax.Array:
    """`low + ramp(z - low) - ramp(z - high)` for a squareplus ramp, without the cancellation."""

    def tail(distance: jax.Array) -> jax.Array:
        return width**2 / 2 / nonzero(distance + jnp.sqrt(distance**2 + width**2))

    below, above = z < low, z > high
    tails = tail(jnp.where(below, low - z, z - low)) - tail(jnp.where(above, z - high, high - z))
    soft = jnp.where(below, low, jnp.where(above, high, z)) + tails
    return jnp.where(soft < low, low, jnp.where(soft > high, high, soft))
