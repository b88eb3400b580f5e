"""The part of an endless problem's value that lies beyond the levels of a pass."""

import numpy as np

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.regression import Fit, Labels
from jaxrl_recover.solving.backward.values import Level


def add_tail(labels: Labels, later: Fit, stride: int, discount: float) -> Labels:
    """Add to each state's labels what endlessly many further backups would add to its value.

    `later` holds the next levels, from the nearest on. The backups that follow this one repair the
    errors of the extrapolation, except where states never mix, and there it is exact.
    """

    def tail(levels: Level) -> np.ndarray:
        first, second, third = (
            take(levels, it * stride).worth_on_host(labels.x) for it in (2, 1, 0)
        )
        return extrapolate(first, second, third, labels.weights, discount**stride)

    actual = None if labels.actual is None else labels.actual + tail(later.level)
    return labels._replace(returns=labels.returns + tail(later.guide), actual=actual)


def extrapolate(
    first: np.ndarray, second: np.ndarray, third: np.ndarray, weights: np.ndarray, slowest: float
) -> np.ndarray:
    """Return the limit of a geometric sequence of vectors, less its third term, by Aitken's method.

    Successive differences shrink by one ratio, which is estimated and is at most `slowest`.
    """
    old, new = (np.sum(np.abs(it) * weights) for it in (second - first, third - second))
    ratio = min(new / old, slowest) if old else 0.0
    return (third - second) * ratio / (1 - ratio)
