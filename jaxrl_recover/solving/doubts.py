"""Reasons to distrust a result of `solve`, and the evidence for each."""

import enum
import math
from collections.abc import Sequence

from jaxrl_recover.solving.method import Score

_CONTRADICTION = 0.05  # The share of the value by which a prediction may miss it.
_GAIN, _GAP = 0.01, 0.02  # The shares of the value from which these matter.
_SHARE_OF_SPREAD = 0.25  # A value near zero is judged beside this much of the returns' deviation.


class Doubt(enum.IntFlag):
    """The numbers are saved."""

    CONTRADICTED = 1
    IMPROVING = 2
    TRIVIAL = 4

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
}


def scale_of(value: float, deviation: float) -> float:
    """Return the size of which losses are shares."""
    return max(abs(value), _SHARE_OF_SPREAD * deviation)


def is_contradicted(predicted: float, value: float, stderr: float, scale: float) -> bool:
    return abs(predicted - value) > _CONTRADICTION * scale + 4 * stderr


def is_near_optimal(gap: float, stderr: float, scale: float) -> bool:
    return gap + 2 * stderr <= _GAP * scale


def is_improving(scores: Sequence[Score], finished: bool, scale: float) -> bool:
    """Whether the last policy gained clearly, or work was cut off before any failed to."""
    if not scores or math.isinf(scores[-1].gain):
        return not finished
    return scores[-1].gain - 2 * scores[-1].stderr > _GAIN * scale
