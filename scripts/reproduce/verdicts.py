"""The rule by which every claim is said to hold. docs/claims.md gives it in words."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

ALLOWANCE, STANDARD_ERRORS = 0.25, 2
FEWEST_SIZES, LEAST_SPAN = 3, 8
USUALLY, SELDOM = 0.9, 0.5


class Held(enum.StrEnum):
    YES = "Yes"
    NO = "**No**"
    NOT_SETTLED = "Not settled"
    NOT_REACHED = "**Not reached**"


class PowerLaw(NamedTuple):
    """A fit through the `sizes` at which a target was reached, and how many others were tried.

    `erratic` is a size at which some number of labels met the target, and the most tried did not.
    """

    exponent: float
    stderr: float
    sizes: tuple[float, ...]
    missed: int = 0
    erratic: float | None = None

    def __str__(self) -> str:
        if not self.sizes and self.erratic is not None:
            return f"Erratic at {short(self.erratic)}"
        if len(self.sizes) < 2:
            return f"Reached at {short(self.sizes[0])} only" if self.sizes else "Out of reach"
        spread = f" ± {self.stderr:.2f}" if len(self.sizes) > 2 else ""
        return f"{self.exponent:.2f}{spread} ({short(self.sizes[0])} to {short(self.sizes[-1])})"


class Bound(NamedTuple):
    """What a theorem says of an exponent."""

    exponent: float
    upper: bool = True

    def __str__(self) -> str:
        return f"{'≤' if self.upper else '≥'} {self.exponent:g}"

    def judge(self, law: PowerLaw) -> Held:
        if not law.sizes and law.erratic is None:
            return Held.NOT_REACHED
        if len(law.sizes) < FEWEST_SIZES or max(law.sizes) < LEAST_SPAN * min(law.sizes):
            return Held.NOT_SETTLED
        excess = (law.exponent - self.exponent) * (1 if self.upper else -1)
        room = ALLOWANCE * (abs(self.exponent) or 1) - excess
        if room < -STANDARD_ERRORS * law.stderr:
            return Held.NO
        # The sizes that were missed are the dearest, so a fit without them flatters.
        flattered = self.upper and law.missed > 0
        sure = room >= STANDARD_ERRORS * law.stderr and not flattered
        return Held.YES if sure else Held.NOT_SETTLED


def by_trials(successes: Sequence[Any]) -> Held:
    """For a claim that something happens."""
    share = np.mean(successes)
    return Held.YES if share >= USUALLY else Held.NO if share <= SELDOM else Held.NOT_SETTLED


def short(x: float) -> str:
    return f"{x:,.0f}" if math.isfinite(x) and x >= 100 else f"{x:.3g}"
