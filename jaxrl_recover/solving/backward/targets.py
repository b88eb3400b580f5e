"""From a level's labels to the targets of its two networks. All of it stays on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.solving.backward.choices import Choices, greedy_choice, value_at
from jaxrl_recover.solving.backward.values import LEAST_SCALE


class LevelLabels(NamedTuple):
    """The returns of K actions at a level's n states.

    Attributes:
        x: The features of the states.
        returns: One replicate if they are exact, and two independent ones if they are sampled.
        running: False for a terminal state, which gets no weight.
        actual: The returns by the next level's own value, if the pass plans by another.
    """

    x: Float[Array, "inputs n"]
    returns: Float[Array, "replicates repeats K n"]
    running: Bool[Array, " n"]
    actual: Float[Array, "K n"] | None = None


class AdvantageTargets(NamedTuple):
    """The targets of the scores, and the labels from which the value's targets follow."""

    y: Float[Array, "heads n"]
    weights: Float[Array, " n"]
    knee: Float[Array, ""]
    round_off: Float[Array, ""]
    returns: Float[Array, "replicates K n"]
    actual: Float[Array, "1 K n"] | None
    finite: Bool[Array, " K"]  # Each action's labels are.


class ValueTargets(NamedTuple):
    """The targets of the value, and the `Level` fields that undo their compression."""

    y: Float[Array, "1 n"]
    bounds: Float[Array, " 2"]
    middle: Float[Array, ""]
    spread: Float[Array, ""]
    knee: Float[Array, ""]


@compiled("compression", "ruin", level=1)
def advantage_targets(
    labels: LevelLabels, compression: bool, ruin: float | None
) -> AdvantageTargets:
    """Return the compressed advantages, after losses beyond `ruin` are capped."""
    dtype = labels.x.dtype
    weights = labels.running.astype(dtype)
    weights /= nonzero(weights.sum())
    returns = cap_ruin(labels.returns, ruin)
    round_off = 64 * jnp.finfo(dtype).eps * (jnp.abs(returns[0, 0].max(axis=0)) @ weights)
    targets, knee = compress(returns, weights, round_off, compression)
    actual = None if labels.actual is None else cap_ruin(labels.actual[None, None], ruin)[0]
    finite = jnp.isfinite(labels.returns).all(axis=(0, 1, 3))
    y = targets.reshape(-1, len(weights))
    return AdvantageTargets(y, weights, knee, round_off, returns[:, 0], actual, finite)


@compiled("compression", level=1)
def value_targets(
    choices: Choices,
    advantages: AdvantageTargets,
    scores: Float[Array, "heads n"],
    greedy: bool,
    slip: float,
    noisy: bool,
    compression: bool,
) -> ValueTargets:
    """Return the compressed label of each state's best action by the fitted `scores`.

    With `greedy` the labels choose the action. With the chance `slip` it is a random one.
    """
    returns, weights, knee = advantages.returns, advantages.weights, advantages.knee
    scores, means = scores[: returns.shape[1]], returns.mean(axis=0)
    if len(returns) > 1:
        knee = _calibrated_knee(scores, means, weights)
    y = _labels_of_best(choices, jnp.where(greedy, means, scores), returns)
    y += slip * (returns.mean(axis=1) - y)

    noise, y = jnp.ptp(y, axis=0).max(), y.mean(axis=0)
    middle = jnp.median(y)
    spread = (jnp.abs(y - middle) @ weights) * jnp.where(noisy, 20, 1)
    # Compressing the noise of a label would bias it.
    spread = nonzero(jnp.stack([spread, 5 * noise, advantages.round_off / LEAST_SCALE]).max())
    spread = spread if compression else jnp.maximum(spread, 5 * jnp.ptp(y))
    bounds = jnp.stack([y.min(), y.max()])
    return ValueTargets(jnp.arcsinh((y - middle) / spread)[None], bounds, middle, spread, knee)


def compress(
    returns: Float[Array, "replicates repeats K n"],
    weights: Float[Array, " n"],
    least: Float[Array, ""] | float = 0.0,
    enabled: bool = True,
) -> tuple[Float[Array, "repeats K n"], Float[Array, ""]]:
    """Return the targets of the scores, and the size at which they begin to bend.

    Each state's advantages are rescaled by one positive factor. With two replicates, each takes
    the factor of the other, so a rare outcome never shrinks itself, and the targets' means are
    in the same order as the labels' means.
    """
    gaps = returns - returns.max(axis=2, keepdims=True)  # Equal labels then cancel exactly.
    advantages = gaps - gaps.mean(axis=2, keepdims=True)
    sizes = rms(advantages, axis=2)[::-1, :, None]
    knees = 0.3 * sizes.mean(axis=0) @ weights if enabled else 5 * sizes.max(axis=(0, 3))
    knees = nonzero(jnp.maximum(knees, least))[..., None]
    ratios = jnp.maximum(sizes / knees, 1e-6)
    targets = jnp.mean(advantages / knees * (jnp.arcsinh(ratios) / ratios), axis=0)
    return targets, knees[0, 0, 0]


def cap_ruin(
    returns: Float[Array, "replicates repeats K n"], ruin: float | None
) -> Float[Array, "replicates repeats K n"]:
    """Cap losses of over `ruin` times the values' range, which would drown all other differences.

    A loss that only one of two replicates met is a rare outcome. Its cap is higher by its rarity,
    so that it still rules the action out on average.
    """
    if ruin is None:
        return returns
    top = returns.max(axis=2, keepdims=True)
    gaps, spread = top - returns, jnp.ptp(top[:, 0])

    def capped() -> jax.Array:
        nearest = jnp.min(gaps, axis=2, where=gaps > 0, initial=jnp.inf).ravel()
        lower_quartile = jnp.sort(nearest)[(jnp.isfinite(nearest).sum() - 1) // 4]
        ruinous = gaps > ruin * (spread + ruin * lower_quartile)
        widest = jnp.max(gaps, axis=2, where=~ruinous, initial=0, keepdims=True)
        cap, certain = ruin * jnp.maximum(widest, widest.mean()), ruinous.all(axis=0)
        rate = jnp.mean(ruinous & ~certain, axis=(0, 3), keepdims=True, dtype=cap.dtype)
        cap = jnp.where(certain, cap, cap / jnp.maximum(rate, 1e-30))
        return jnp.where(ruinous & (gaps > cap), top - cap, returns)

    return jax.lax.cond(gaps.max() > ruin * spread, capped, lambda: returns)


def _calibrated_knee(
    scores: Float[Array, "K n"], returns: Float[Array, "K n"], weights: Float[Array, " n"]
) -> Float[Array, ""]:
    """Return the unit in which the scores' advantages are as large as sampled ones, on average."""
    sizes = jnp.clip(rms(scores, axis=0), 1e-6, 30)
    along = jnp.mean(scores / sizes * (returns - returns.mean(axis=0)), axis=0)
    return jnp.maximum(jnp.abs(along @ weights) / nonzero(jnp.sinh(sizes) @ weights), 1e-30)


def _labels_of_best(
    choices: Choices, scores: Float[Array, "K n"], labels: Float[Array, "replicates K n"]
) -> Float[Array, "replicates n"]:
    """Return the labels of each state's best action by `scores`."""
    if choices.points is None:
        return jnp.take_along_axis(labels, scores.argmax(axis=0)[None, None], axis=1)[:, 0]
    mix = greedy_choice(choices, scores, precise=False).mix
    return jnp.stack([jnp.minimum(value_at(choices, mix, one), one.max()) for one in labels])
