"""Fitting one level's two networks to its labels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled
from jaxrl_recover.inputs import as_count
from jaxrl_recover.solving.backward.choices import Choices, best_of, value_at
from jaxrl_recover.solving.backward.values import LEAST_SCALE, Level, Regressor, fit_regressor

_RUIN = 10  # An action that loses this many times the range of the values is ruinous.
_FIRST_STEPS = 12  # The last level starts from random weights, and the others from their successor.


class Targets(NamedTuple):
    """What a level is fitted to.

    Attributes:
        x: (inputs, n), the features of its states.
        returns: (replicates, spans, K, n). There is one replicate if they are exact, and there are
            two independent ones if they are sampled.
        weights: (n,)
        actual: (K, n), the returns by the next level's own value, if that is not its guide.
    """

    x: np.ndarray
    returns: np.ndarray
    weights: np.ndarray
    actual: np.ndarray | None = None


class FittedLevel(NamedTuple):
    """One fitted level, twice. The two differ only in the last layer of their values.

    Attributes:
        level: Its value estimates what the fitted policy earns. The policy keeps this one.
        guide: Its value is in the pass's `Style`. Earlier levels choose their actions by it.
    """

    level: Level
    guide: Level


class Style(NamedTuple):
    """Which value a pass plans by."""

    slip: float = 0.0  # The chance, which it allows for, that a random action is taken.
    greedy: bool = False  # It is the highest label, and not that of the fitted policy's action.
    noisy: bool = False  # The step is, which smooths the value.
    memory: float = 0.0  # The next level's share in the advantages' targets.


@dataclasses.dataclass(frozen=True)
class Regression:
    """Fits the value and the advantages by Levenberg-Marquardt. It takes no simulator steps.

    Attributes:
        solver_steps: For each network in a pass, spread over its levels.
        compression: Advantages and values grow only as a logarithm far from their usual size, so
            that the rare state beside a cliff does not outweigh all others.
        soften_ruin: Cap a huge penalty that forbids an action.
    """

    solver_steps: int = 200
    compression: bool = True
    soften_ruin: bool = True

    def __post_init__(self) -> None:
        vars(self)["solver_steps"] = as_count("solver_steps", self.solver_steps)

    def steps_at(self, h: int, horizon: int, reach: int, share: float = 1.0) -> int:
        """Return level h's solver steps, in a pass that takes `share` of the usual number.

        Few episodes outlive the level `reach`.
        """
        pace = share * self.solver_steps / min(reach, horizon) if h < reach else 0
        pace = max(min(pace, self.solver_steps / 40 * share**0.5), 0.3)
        return math.ceil((h + 1) * pace) - math.ceil(h * pace) + _FIRST_STEPS * (h == horizon - 1)

    def fit(
        self,
        start: FittedLevel,
        blank: Level,
        choices: Choices,
        labels: Targets,
        steps: int,
        style: Style,
    ) -> FittedLevel:
        """Fit a level from `start`, the next one."""
        x, dtype = labels.x, labels.x.dtype
        weights = labels.weights / (labels.weights.sum() or 1)
        returns = soften_ruin(labels.returns) if self.soften_ruin else labels.returns
        round_off = 64 * np.finfo(dtype).eps * _dot(np.abs(returns[0, 0].max(axis=0)), weights)
        penalty = 1e-5 if style.noisy else 1e-4

        targets, knee = compress(returns, weights, round_off, self.compression)
        data = x, targets.reshape(-1, len(weights)).astype(dtype), weights.astype(dtype)
        scores, outputs = _fit(
            start.guide.scores, blank.scores, *data, penalty, steps, style.memory
        )
        first, fitted = returns[:, 0], np.asarray(outputs)[: returns.shape[2]]
        if len(returns) > 1:
            knee = _calibrated_knee(fitted, first.mean(axis=0), weights)

        def with_value(network: Regressor, y: np.ndarray, steps: int) -> Level:
            """`y` is (replicates, n)."""
            noise, y = np.ptp(y, axis=0).max(), y.mean(axis=0)
            middle = np.median(y)
            spread = _dot(np.abs(y - middle), weights) * (20 if style.noisy else 1)
            # Compressing the noise of a label would bias it.
            spread = max(spread, 5 * noise, round_off / LEAST_SCALE) or 1.0
            spread = spread if self.compression else max(spread, 5 * np.ptp(y))
            data = x, np.arcsinh((y - middle) / spread)[None].astype(dtype), weights.astype(dtype)
            value = _fit(network, blank.value, *data, penalty, steps, None)[0]
            numbers: Any = [y.min(), y.max()], middle, spread, knee
            return Level(value, scores, *(np.asarray(it, dtype) for it in numbers))  # type: ignore[arg-type]

        y = _follow(choices, first.mean(axis=0).astype(dtype) if style.greedy else fitted, first)
        y += style.slip * (first.mean(axis=1) - y)
        guide = with_value(start.guide.value, y, steps)
        if labels.actual is None:
            return FittedLevel(guide, guide)
        actual = labels.actual[None, None]
        actual = soften_ruin(actual) if self.soften_ruin else actual
        return FittedLevel(with_value(guide.value, _follow(choices, fitted, actual[0]), 0), guide)

    def compilers(self, blank: Level, samples: int) -> list[Callable[[], object]]:
        """Return calls that compile the programs of `fit` for so many states."""
        inputs = blank.value.layers.hidden[0].shape[1] - 1
        x = np.zeros((inputs, samples), blank.knee.dtype)

        def call(network: Regressor, memory: float | None) -> Callable[[], object]:
            y = np.ones((len(network.offset), samples), x.dtype)
            return lambda: _fit(network, network, x, y, y[0], 1.0, 0, memory)

        return [call(blank.scores, 0.0), call(blank.value, None)]


def compress(
    returns: np.ndarray, weights: np.ndarray, least: float = 0.0, enabled: bool = True
) -> tuple[np.ndarray, float]:
    """Return the targets of the scores, (spans, K, n), and the size at which they begin to bend.

    Each state's advantages are rescaled by one positive factor. With two replicates, each takes
    the factor of the other, so a rare outcome never shrinks itself, and the targets' means are
    in the same order as the labels' means.
    """
    advantages = returns - returns.mean(axis=2, keepdims=True)
    sizes = np.sqrt(np.mean(advantages**2, axis=2, keepdims=True))[::-1]
    knees = 0.3 * np.sum(sizes.mean(axis=0) * weights, axis=-1, keepdims=True)
    knees = np.maximum(knees if enabled else 5 * sizes.max(axis=(0, 3))[..., None], least)
    knees = np.where(knees > 0, knees, 1)
    ratios = np.maximum(sizes / knees, 1e-6)
    targets = np.mean(advantages * (np.arcsinh(ratios) / (ratios * knees)), axis=0)
    return targets, float(knees[0, 0, 0])


def soften_ruin(returns: np.ndarray) -> np.ndarray:
    """Cap losses so huge that they would drown the differences between the other actions.

    A loss that only one of two replicates met is a rare outcome. Its cap is higher by its rarity,
    so that it still rules the action out on average.
    """
    top = returns.max(axis=2, keepdims=True)
    gaps, spread = top - returns, np.ptp(top[:, 0])
    if gaps.max() <= _RUIN * spread:
        return returns
    nearest = np.min(gaps, axis=2, where=gaps > 0, initial=np.inf)
    usual = np.quantile(nearest[np.isfinite(nearest)], 0.25, method="lower")
    ruinous = gaps > _RUIN * (spread + _RUIN * usual)
    widest = np.max(gaps, axis=2, where=~ruinous, initial=0, keepdims=True)
    cap = _RUIN * np.maximum(widest, widest.mean())
    certain = ruinous.all(axis=0)
    rate = np.mean(ruinous & ~certain, axis=(0, 3), keepdims=True)
    cap = np.where(certain, cap, cap / np.maximum(rate, 1e-30))
    return np.where(ruinous & (gaps > cap), top - cap, returns)


def _dot(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.sum(values * weights))


def _calibrated_knee(scores: np.ndarray, returns: np.ndarray, weights: np.ndarray) -> float:
    """Return the unit in which the scores' advantages are as large as sampled ones, on average."""
    sizes = np.clip(np.sqrt(np.mean(scores.astype(float) ** 2, axis=0)), 1e-6, 30)
    along = np.mean(scores / sizes * (returns - returns.mean(axis=0)), axis=0)
    return abs(_dot(along, weights)) / (_dot(np.sinh(sizes), weights) or 1) or 1e-30


def _follow(choices: Choices, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the labels (replicates, K, n) of each state's best action by `scores` (K, n)."""
    if choices.points is None:
        return labels[:, scores.argmax(axis=0), np.arange(scores.shape[1])]
    return np.array(_interpolated(choices, scores, labels.astype(scores.dtype)), float)


@compiled(level=1)
def _interpolated(choices: Choices, scores: Any, labels: Any) -> jax.Array:
    mix = best_of(choices, scores, precise=False).mix
    return jnp.stack([jnp.minimum(value_at(choices, mix, it), it.max()) for it in labels])


@compiled(level=1)
def _fit(
    start: Regressor,
    blank: Regressor,
    x: Any,
    y: Any,
    weights: Any,
    penalty: float,
    steps: int,
    memory: float | None,
) -> tuple[Regressor, jax.Array | None]:
    """Return the fitted network, and with a `memory` of `start`, its outputs at x."""
    y = y if memory is None else y + memory * (start(x) - y)
    fitted = fit_regressor(start, blank, x, y, weights, penalty, steps)
    return fitted, None if memory is None else fitted(x)
