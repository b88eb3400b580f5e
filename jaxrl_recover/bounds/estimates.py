"""A policy's value and its gap, from its plain episodes and from the paths of a bound.

A sample that missed a rare outcome looks more precise than one that met it. So the two are weighed
by their precisions only if neither shows something that the other lacks.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxrl_recover.bounds.relaxation import PathSums
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.rare_outcomes import fences
from jaxrl_recover.solving.diagnose import Facts

_FEWEST_TO_WEIGH = 8  # Paths. Fewer cannot show their own precision.
_FAR = 5  # Two estimates disagree by so many standard errors, and two deviations by this factor.
_SURE_TO_MEET = 3  # An outcome that is expected this often in a sample is in 95% of samples.


class Episodic(NamedTuple):
    """What a policy's plain episodes showed."""

    value: Value
    episodes: int
    random: bool  # The step or the start is.
    outliers: Float[np.ndarray, " outliers"]  # The distances of far returns from the median.

    @classmethod
    def of(cls, returns: Float[np.ndarray, " episodes"], facts: Facts) -> "Episodic":
        """Summarise the episodes' returns. With none, the value is NaN."""
        random = facts.noisy or facts.random_start
        if not len(returns):
            return cls(Value(*np.full(2, np.nan, returns.dtype)), 0, random, returns)
        offsets = returns.astype(float) - returns[0]  # Equal returns get an error of exactly 0.
        moments = returns[0] + offsets.mean(), offsets.std(ddof=1) / len(returns) ** 0.5
        low, high = fences(offsets)
        outliers = np.abs(offsets - np.median(offsets))[(offsets < low) | (offsets > high)]
        return cls(Value(*np.array(moments, returns.dtype)), len(returns), random, outliers)

    @property
    def deviation(self) -> float:
        return float(np.nan_to_num(self.value.stderr)) * self.episodes**0.5

    def missed_by(self, paths: PathSums) -> float:
        """Return about the most that rare returns add to the value, if the paths met none."""
        size = float(np.linalg.norm(self.outliers))
        if not size > _FAR * paths.deviation * self.episodes**0.5:
            return 0.0
        return float(self.outliers.sum() + 2 * size) / self.episodes

    def allowing_for(self, samples: PathSums, length: int) -> "Episodic":
        """Widen the error if a model's samples vary far more than episodes of this length did."""
        deviation = samples.deviation / length**0.5
        if not (self.episodes and _FAR * self.deviation < deviation < math.inf):
            return self
        moments = self.value.mean, deviation / self.episodes**0.5
        return self._replace(value=Value(*np.array(moments, self.value.mean.dtype)))


def estimates(plain: Episodic, paths: PathSums) -> tuple[Value, Value, Value]:
    """Return the policy's value, the bound and their gap.

    The paths' own sums are returns less their martingale penalties, a control variate.
    """
    mean, other = float(plain.value.mean), float(plain.value.stderr)
    gaps, own, missed = paths.gaps, paths.stderr(paths.own), plain.missed_by(paths)
    if not plain.episodes or (plain.random and other == 0 < own):
        weight = 1.0
    elif missed or other == 0 or len(gaps) < _FEWEST_TO_WEIGH:
        weight = 0.0
    elif abs(paths.own.mean() - mean) > _FAR * math.hypot(own, other):
        weight = float(own > other)  # The steadier one missed something.
    else:
        weight = other**2 / (other**2 + own**2)

    def with_error(samples: np.ndarray, share: float, unknown: float) -> Value:
        level, error = (share * mean, share * other) if share else (0, 0)
        return Value(
            samples.mean() + level, np.hypot.reduce([paths.stderr(samples), error, unknown])
        )

    value = with_error(weight * paths.own, 1 - weight, 0)
    bound = with_error(weight * paths.own + gaps, 1 - weight, missed)
    return value, bound, with_error(gaps, 0, missed)


def smallest_chance(plain: Episodic, paths: PathSums | None) -> float:
    """Return the chance below which an outcome of a step or a start may well have been missed."""
    if not plain.random:
        return 0.0
    draws = math.nan if paths is None else min(float(np.sum(paths.draws)), paths.starts)
    return _SURE_TO_MEET / max(plain.episodes if math.isnan(draws) else draws, _SURE_TO_MEET)
