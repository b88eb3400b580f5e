"""Reasons to distrust a result of `solve`, and the evidence for each."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from jaxrl_recover.solving.method import Score

_CONTRADICTION = 0.05  # The share of the value by which a prediction may miss it.
_GAIN, _GAP = 0.01, 0.02  # The shares of the value from which these matter.
_OUTDONE = 0.03  # Of the value.
_FITTED_RETURNS = 10_000  # A prediction is no surer than the mean of about so many.
_SHARE_OF_SPREAD = 0.25  # A value near zero is judged beside this much of the returns' deviation.


class Doubt(enum.IntFlag):
    """The numbers are saved."""

    CONTRADICTED = 1
    IMPROVING = 2
    TRIVIAL = 4
    JUMPS = 8
    SHORT_SIGHTED = 16
    OUTDONE = 32

    @property
    def message(self) -> str:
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
    """Return the size of which losses are shares."""
    return max(abs(value), _SHARE_OF_SPREAD * deviation)


def is_contradicted(predicted: float, value: float, stderr: float, returns: np.ndarray) -> bool:
    """A rare outcome adds to the returns' deviation, and is no excuse for a Q that left it out."""
    deviation = float(np.ptp(np.quantile(returns, [0.02, 0.98]))) / 4 if len(returns) else 0.0
    chance = 4 * math.hypot(stderr, deviation / _FITTED_RETURNS**0.5)
    return abs(predicted - value) > _CONTRADICTION * scale_of(value, deviation) + chance


def is_outdone(lead: Score, scale: float) -> bool:
    return lead.gain - 2 * lead.stderr > _OUTDONE * scale


def is_near_optimal(gap: float, stderr: float, scale: float) -> bool:
    return gap + 2 * stderr <= _GAP * scale


def is_improving(scores: Sequence[Score], finished: bool, scale: float) -> bool:
    """Whether the last policy gained clearly, or work was cut off before any failed to."""
    if not scores or math.isinf(scores[-1].gain):
        return not finished
    return scores[-1].gain - 2 * scores[-1].stderr > _GAIN * scale
