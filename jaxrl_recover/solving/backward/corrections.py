"""Two corrections to fitted values: an endless problem's tail, and the drift over many levels."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.regression import FittedLevel
from jaxrl_recover.solving.backward.states import Trajectories
from jaxrl_recover.solving.backward.targets import LevelLabels
from jaxrl_recover.solving.backward.values import Level


def add_tail(labels: LevelLabels, later: FittedLevel, stride: int, discount: float) -> LevelLabels:
    """Add to each state's labels what endlessly many further backups would add to its value.

    `later` holds the next levels, from the nearest on. The backups that follow this one repair the
    errors of the extrapolation, except where states never mix, and there it is exact.
    """

    def with_tail(returns: Any, levels: Level) -> Any:
        first, second, third = (
            take(levels, term * stride).state_value_on_host(labels.x) for term in (2, 1, 0)
        )
        tail = extrapolate(
            first, second, third, np.asarray(labels.running, float), discount**stride
        )
        return (returns + tail).astype(returns.dtype)

    actual = None if labels.actual is None else with_tail(labels.actual, later.level)
    return labels._replace(returns=with_tail(labels.returns, later.planning), actual=actual)


def extrapolate(
    first: Float[np.ndarray, " n"],
    second: Float[np.ndarray, " n"],
    third: Float[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
    slowest: float,
) -> Float[np.ndarray, " n"]:
    """Return the limit of a geometric sequence of vectors, less its third term, by Aitken's method.

    Successive differences shrink by one ratio, which is estimated and is at most `slowest`.
    """
    old, new = (np.sum(np.abs(change) * weights) for change in (second - first, third - second))
    ratio = min(new / old, slowest) if old else 0.0
    return (third - second) * ratio / (1 - ratio)


def remove_drift(
    levels: Level,
    features: Features,
    played: Trajectories,
    discount: float,
    endless: bool,
    terminates: bool,
    lower: bool = True,
) -> Level:
    """Correct each level's value by its median error on the episodes of its own policy.

    A small error where episodes dwell is added again at every backup. If episodes last, that
    shifts all values alike, and if they may terminate, it grows with the value. The median leaves
    a policy that fails in some episodes at odds with its value, which is how `solve` notices.
    Unless `lower`, values are only raised.
    """
    horizon, count = played.running.shape
    scales, shifts = np.ones_like(levels.middle), np.zeros_like(levels.middle)

    def values(level: int, h: int) -> np.ndarray:
        found = _values(take(levels, level), features, played.observations[h])
        return np.where(played.running[h], found, 0)

    # An endless policy's own value stands in for the last step and all that follow.
    steps, earned = (horizon - 1, values(0, -1)) if endless else (horizon, np.zeros(count))
    for h in reversed(range(steps)):
        earned, live = played.rewards[h] + discount * earned, played.running[h]
        if (endless and h) or live.mean() < 0.1:
            continue
        expected = values(h, h)[live]
        errors = (earned[live] - expected) / (1 - endless * discount**steps)
        errors = errors if lower else np.maximum(errors, 0)
        if terminates:
            relative = errors / np.where(expected == 0, np.inf, expected)
            scales[h] = np.clip(1 + np.median(relative), 0.5, 2)
        else:
            shifts[h] = np.median(errors)
    return levels._replace(
        middle=levels.middle * scales + shifts,
        spread=levels.spread * scales,
        bounds=levels.bounds * scales[:, None] + shifts[:, None],
    )


@compiled(level=1)
def _values(level: Level, features: Features, observations: Any) -> Float[Array, " n"]:
    return level.state_value(features(observations))
