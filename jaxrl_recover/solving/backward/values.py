"""One level's two networks: the value, and the advantage of each tried action.

A single network of Q would lose the small differences that decide the policy.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.numerics.projection import (
    Layers,
    Penalty,
    features_of,
    fit_by_projection,
    predict,
    random_hidden,
)

_ROWS_PER_WEIGHT = 4
LEAST_SCALE = 0.01  # Of compressed labels. Round-off must not be blown up and fitted.


def _squash(z: jax.Array) -> jax.Array:
    """Return tanh to within 0.03, twice differentiably, at a third of the cost on a CPU."""
    z = jnp.clip(z, -3, 3)
    return z * (27 + z**2) / (27 + 9 * z**2)


class Regressor(NamedTuple):
    """A small network, whose outputs are `offset + scale * layers(x)`."""

    layers: Layers
    offset: Float[Array, " outputs"]
    scale: Float[Array, ""]
    damping: Float[Array, ""]  # Where its solver stopped. The layers have its float type.

    def __call__(self, x: Float[Array, "inputs n"]) -> Float[Array, "outputs n"]:
        found = predict(self.layers, x.astype(self.damping.dtype), _squash)
        return self.offset[:, None] + self.scale * found.astype(self.scale.dtype)

    def features(self, x: Float[Array, "inputs n"]) -> Float[Array, "features n"]:
        """Return the features in which the outputs are linear."""
        return features_of(self.layers.hidden, x.astype(self.damping.dtype), _squash)


def blank_regressor(
    key: jax.Array,
    inputs: int,
    widths: tuple[int, ...],
    outputs: int,
    dtype: jnp.dtype,
    precision: jnp.dtype,
) -> Regressor:
    """Return a network of random hidden weights in `precision`, with zero outputs in `dtype`."""
    output = jnp.zeros((inputs + sum(widths) + 1, outputs), precision)
    layers = Layers(random_hidden(key, inputs, widths, precision), output)
    damping = jnp.asarray(1e-2, precision)
    return Regressor(layers, jnp.zeros(outputs, dtype), jnp.zeros((), dtype), damping)


def fit_regressor(
    start: Regressor,
    blank: Regressor,
    x: Float[Array, "inputs n"],
    y: Float[Array, "outputs n"],
    weights: Float[Array, " n"],
    penalty: float,
    steps: int,
) -> Regressor:
    """Fit from `start`, with decay towards `blank`. Towards zero, constant labels kill units."""
    offset, precision = y @ weights, start.damping.dtype
    scale = jnp.maximum(jnp.sqrt(jnp.sum((y - offset[:, None]) ** 2 @ weights)), LEAST_SCALE)
    decay = jnp.asarray(penalty, precision)
    found = fit_by_projection(
        start.layers.hidden,
        x.astype(precision),
        ((y - offset[:, None]) / scale).astype(precision),
        weights.astype(precision),
        Penalty(decay, decay, blank.layers.hidden),
        activation=_squash,
        steps=steps,
        damping=start.damping,
        rows_per_weight=_ROWS_PER_WEIGHT,
    )
    return Regressor(found.layers, offset, scale, found.damping)


class Level(NamedTuple):
    """The two networks of a level, and the scales of their outputs."""

    value: Regressor
    scores: Regressor  # Compressed advantages, K for each action repeat.
    bounds: Float[Array, " 2"]  # The lowest and highest of the value's labels.
    middle: Float[Array, ""]  # Their median.
    spread: Float[Array, ""]  # Values further than this from the median are compressed.
    knee: Float[Array, ""]  # Likewise for advantages.

    def state_value(self, x: Float[Array, "inputs n"], margin: float = 0) -> Float[Array, " n"]:
        """Return the value, clipped to the labels' range and `margin` times its length beyond.

        Backups allow no margin, so that extrapolation cannot feed on itself.
        """
        low, high = self.bounds
        value = self.middle + self.spread * _sinh(self.value(x)[0])
        return jnp.clip(value, low - margin * (high - low), high + margin * (high - low))

    def state_value_on_host(self, x: Any) -> Float[np.ndarray, " n"]:
        """Return `state_value(x)` as a NumPy array of float64."""
        return np.asarray(_state_value(self, x), float)

    def advantages(self, scores: Float[Array, "K n"]) -> Float[Array, "K n"]:
        """Return the scores in units of return. Each state's are only rescaled."""
        size = jnp.sqrt(jnp.mean(scores**2, axis=0))
        return self.knee * scores * _sinh(size) / nonzero(size)


def _sinh(z: jax.Array) -> jax.Array:
    return jnp.sinh(jnp.clip(z, -30, 30))


_state_value = compiled(level=1)(Level.state_value)


def blank_level(
    rng: np.random.Generator,
    inputs: int,
    heads: int,
    width: int,
    dtype: np.dtype,
    precision: np.dtype,
) -> Level:
    """Return a level of NumPy arrays whose value is zero, with random hidden weights."""

    def network(widths: tuple[int, ...], outputs: int) -> Any:
        hidden, gain = [], 2.0
        for before, units in itertools.pairwise((inputs, *widths)):
            scales, gain = np.append(np.full(before, gain / before**0.5), 1), 1.0
            hidden.append((rng.normal(size=(units, before + 1)) * scales).astype(precision))
        output = np.zeros((inputs + sum(widths) + 1, outputs), precision)
        numbers = np.zeros(outputs, dtype), np.zeros((), dtype), np.array(1e-2, precision)
        return Regressor(Layers(tuple(hidden), output), *numbers)  # type: ignore[arg-type]

    ranges: Any = [np.zeros(shape, dtype) for shape in (2, (), (), ())]
    # Two layers follow a value's curved cliffs much better than one of as many weights.
    return Level(network((-(-width // 2),) * 2, 1), network((width,), heads), *ranges)
