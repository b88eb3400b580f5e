"""Reasons to distrust a result of `solve`, and the evidence for each."""

import enum
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxrl_recover.solving.method import Score

# The shares of the value from which a difference is reported.
_PREDICTION_TOLERANCE, _GAIN_TOLERANCE, _GAP_TOLERANCE, _OUTDONE_TOLERANCE = 0.05, 0.01, 0.02, 0.03
_FITTED_RETURNS = 10_000  # A prediction is no surer than the mean of about this many returns.
_SHARE_OF_SPREAD = 0.25  # A value near zero is measured against this much of the returns' spread.


class Doubt(enum.IntFlag):
    """The reasons to distrust a result. Files hold these numbers, so they never change."""

    CONTRADICTED = 1
    IMPROVING = 2
    TRIVIAL = 4
    JUMPS = 8
    SHORT_SIGHTED = 16
    OUTDONE = 32

    @property
    def message(self) -> str:
        """Return what this doubt means, and its remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Doubt.CONTRADICTED: (
        "The measured value contradicts the policy's own Q, so `q` is wrong and a better policy "
        "may exist. Give more seconds or budget, or an observe that keeps only what matters."
    ),
    Doubt.IMPROVING: (
        "The policy was still improving when the work ended. Give more seconds or budget, and "
        "pass this result as start."
    ),
    Doubt.TRIVIAL: (
        "The policy is no better than a constant or random one, and no bound shows that it is "
        "near optimal. Exploration may have missed the rewards: give a probe, or a rule as start."
    ),
    Doubt.JUMPS: (
        "The return jumps as the actions vary, as at a threshold, a rounding or a drawn event, so "
        "the search was only local and a far better policy may exist. Smooth the jump, give Finite "
        "actions, or give a rule as start."
    ),
    Doubt.SHORT_SIGHTED: (
        "An action's effects outlast the steps that training looked ahead, so the policy may be "
        "short-sighted. Let each step cover more time, or give a lower discount or a horizon."
    ),
    Doubt.OUTDONE: (
        "Other policies of this run earn clearly more from some starts, so a better policy exists. "
        "Pass this result as start, or give an observe that keeps only what matters."
    ),
}


def scale_of(value: float, deviation: float) -> float:
    """Return the size that losses are measured against: the value, or part of its spread."""
    return max(abs(value), _SHARE_OF_SPREAD * deviation)


def is_contradicted(
    predicted: float, value: float, stderr: float, returns: Float[np.ndarray, " episodes"]
) -> bool:
    """Return whether the measured value is far from what the policy's own Q predicted.

    The spread comes from quantiles, so that a rare outcome does not excuse a Q that left it out.
    """
    deviation = float(np.ptp(np.quantile(returns, [0.02, 0.98]))) / 4 if len(returns) else 0.0
    sampling_error = 4 * math.hypot(stderr, deviation / _FITTED_RETURNS**0.5)
    tolerance = _PREDICTION_TOLERANCE * scale_of(value, deviation)
    return abs(predicted - value) > tolerance + sampling_error


def is_outdone(paired: Score, scale: float) -> bool:
    """Return whether the score of other policies against the best shows a clear gain."""
    return paired.gain - 2 * paired.stderr > _OUTDONE_TOLERANCE * scale


def is_near_optimal(gap: float, stderr: float, scale: float) -> bool:
    """Return whether the gap to the bound is surely a small share of the value."""
    return gap + 2 * stderr <= _GAP_TOLERANCE * scale


def is_improving(scores: Sequence[Score], finished: bool, scale: float) -> bool:
    """Return whether the last policy gained clearly, or work was cut off before any comparison."""
    if not scores or math.isinf(scores[-1].gain):
        return not finished
    return scores[-1].gain - 2 * scores[-1].stderr > _GAIN_TOLERANCE * scale
