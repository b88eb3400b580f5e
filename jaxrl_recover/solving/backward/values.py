"""One level's two networks: the value, and the advantage of each tried action.

A single network of Q would lose the small differences that decide the policy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.projection import (
    Layers,
    Penalty,
    features_of,
    fit_by_projection,
    predict,
    random_hidden,
)
from jaxrl_recover.solving.backward.choices import Choices, best_of, value_at

_ROWS_PER_WEIGHT = 4
_KNEE = 0.3  # Advantages are compressed beyond this share of their mean size.
_RUIN = 10  # An action that loses this many times the range of the values is ruinous.
_LEAST_SCALE = 0.01  # Of compressed labels. Round-off must not be blown up and fitted.


def _squash(z: jax.Array) -> jax.Array:
    """Within 0.03 of tanh, with two continuous derivatives, at a third of the cost on a CPU."""
    z = jnp.clip(z, -3, 3)
    return z * (27 + z**2) / (27 + 9 * z**2)


class Regressor(NamedTuple):
    """`offset + scale * layers(x)`"""

    layers: Layers
    offset: jax.Array
    scale: jax.Array
    damping: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        """(inputs, n) -> (outputs, n)"""
        found = predict(self.layers, x.astype(self.damping.dtype), _squash)
        return self.offset[:, None] + self.scale * found

    def features(self, x: jax.Array) -> jax.Array:
        """All that its outputs are linear in, (features, n)."""
        return features_of(self.layers.hidden, x.astype(self.damping.dtype), _squash)


def blank_regressor(
    key: jax.Array,
    inputs: int,
    widths: tuple[int, ...],
    outputs: int,
    dtype: jnp.dtype,
    precision: jnp.dtype,
) -> Regressor:
    """Random hidden weights in `precision`, and outputs of zero in `dtype`."""
    output = jnp.zeros((inputs + sum(widths) + 1, outputs), precision)
    layers = Layers(random_hidden(key, inputs, widths, precision), output)
    damping = jnp.asarray(1e-2, precision)
    return Regressor(layers, jnp.zeros(outputs, dtype), jnp.zeros((), dtype), damping)


def fit_regressor(
    start: Regressor,
    blank: Regressor,
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    penalty: float,
    steps: int,
) -> Regressor:
    """From `start`, decaying towards `blank`: towards zero, constant labels would kill units."""
    offset, precision = y @ weights, start.damping.dtype
    scale = jnp.maximum(jnp.sqrt(jnp.sum((y - offset[:, None]) ** 2 @ weights)), _LEAST_SCALE)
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
    value: Regressor
    scores: Regressor  # Compressed advantages, K for each span for which an action is held.
    bounds: jax.Array  # The lowest and highest of the value's labels.
    middle: jax.Array  # Their median.
    spread: jax.Array  # Values further than this from the median are compressed.
    knee: jax.Array  # Likewise for advantages.

    def worth(self, x: jax.Array, reach: float = 0) -> jax.Array:
        """The value, (n,), within `reach` times the labels' range of them.

        Backups give it none, so that extrapolation cannot feed on itself.
        """
        low, high = self.bounds
        value = self.middle + self.spread * _sinh(self.value(x)[0])
        return jnp.clip(value, low - reach * (high - low), high + reach * (high - low))

    def advantages(self, scores: jax.Array) -> jax.Array:
        """Scores (K, n) in units of return. Each state's are only rescaled."""
        size = jnp.sqrt(jnp.mean(scores**2, axis=0))
        return self.knee * scores * _sinh(size) / nonzero(size)


def _sinh(z: jax.Array) -> jax.Array:
    return jnp.sinh(jnp.clip(z, -30, 30))


class Labels(NamedTuple):
    x: jax.Array  # (inputs, n)
    returns: jax.Array  # (spans, K, n)
    weights: jax.Array  # (n,)


class Style(NamedTuple):
    """How a level is fitted to its labels."""

    follows: bool  # The value is that of the fitted policy's action, and not the highest label.
    caution: float  # The chance, which the value allows for, that a random action is taken.
    memory: float  # The next level's share in the scores, by which their errors average out.
    penalty: float  # On the weights.
    spread: float  # Values are compressed beyond this many mean deviations.
    far: float  # A state whose inputs are this large counts for a quarter.


@compiled("inputs", "heads", "width", "dtype", "precision", level=0)
def blank_level(
    key: jax.Array, inputs: int, heads: int, width: int, dtype: jnp.dtype, precision: jnp.dtype
) -> Level:
    value_key, score_key = jax.random.split(key)
    # Two layers follow a value's curved cliffs much better than one of as many weights.
    value = blank_regressor(value_key, inputs, (-(-width // 2),) * 2, 1, dtype, precision)
    scores = blank_regressor(score_key, inputs, (width,), heads, dtype, precision)
    return Level(value, scores, jnp.zeros(2, dtype), *jnp.zeros(3, dtype))


def _soften_ruin(returns: jax.Array) -> jax.Array:
    """A huge penalty that forbids an action would drown the differences between the others."""
    top = returns.max(axis=0)
    gaps = top - returns
    nearest = jnp.min(jnp.where(gaps > 0, gaps, jnp.inf), axis=0)
    usual = jnp.sort(nearest)[jnp.isfinite(nearest).sum() // 4]
    ruinous = gaps > _RUIN * (jnp.ptp(top) + _RUIN * usual)
    widest = jnp.max(jnp.where(ruinous, 0, gaps), axis=0)
    return jnp.where(ruinous, top - _RUIN * jnp.maximum(widest, widest.mean()), returns)


@compiled()
def fit_level(
    start: Level, blank: Level, choices: Choices, labels: Labels, steps: int, style: Style
) -> Level:
    x, returns, weights = labels.x, jax.vmap(_soften_ruin)(labels.returns), labels.weights
    weights = weights / (1 + jnp.mean(x**2, axis=0) / style.far**2) ** 2
    weights = weights / nonzero(weights.sum())
    round_off = 64 * jnp.finfo(returns.dtype).eps * (jnp.abs(returns[0, 0]) @ weights)

    def fit(start: Regressor, blank: Regressor, y: jax.Array) -> Regressor:
        return fit_regressor(start, blank, x, y, weights, style.penalty, steps)

    advantages = returns - returns.mean(axis=1, keepdims=True)
    sizes = rms(advantages, axis=1)[:, None]
    knees = nonzero(jnp.maximum(_KNEE * (sizes @ weights), round_off))
    # The rare state beside a cliff must not outweigh all the others.
    targets = advantages * jnp.arcsinh(sizes / knees[..., None]) / nonzero(sizes)
    targets = targets.reshape(-1, len(weights))
    targets += style.memory * (start.scores(x) - targets)
    scores = fit(start.scores, blank.scores, targets)

    first = returns[0]
    best = best_of(choices, jnp.where(style.follows, scores(x)[: len(first)], first))
    y = jnp.minimum(value_at(choices, best.mix, first), first.max())
    y += style.caution * (first.mean(axis=0) - y)
    # Nor may the few ruinous states cost all the others their precision.
    middle = jnp.median(y)
    spread = nonzero(
        jnp.maximum(style.spread * jnp.abs(y - middle) @ weights, round_off / _LEAST_SCALE)
    )
    value = fit(start.value, blank.value, jnp.arcsinh((y - middle) / spread)[None])
    return Level(value, scores, jnp.stack([y.min(), y.max()]), middle, spread, knees[0, 0])
