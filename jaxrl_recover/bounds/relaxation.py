"""What the two bounds by information relaxation share: their problem, samples and errors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxrl_recover.mdp.simulator import Simulator, State
from jaxrl_recover.solving.importance import REPLICATES

FEWEST_PATHS = 16
STILL_GROWING = (
    "the discounted rewards have not died out where the endless problem must be cut off. Give a "
    "lower discount, or a horizon"
)


class NoBoundError(Exception):
    """A path's inner maximum cannot be bounded. The message says why."""


class OutOfStepsError(NoBoundError):
    """The next paths would take more steps or time than are left."""


class Relaxation(NamedTuple):
    """A problem, a value function and a policy. Both take a level and a batch of states."""

    sim: Simulator
    values: Callable[[jax.Array, State], jax.Array]
    policy: Callable[[jax.Array, State], jax.Array]


class PathSums(NamedTuple):
    """Each path's return less its martingale penalty.

    Attributes:
        best: The sums of the best actions with foresight. Their mean bounds the optimum.
        own: The sums of the policy's actions. Their mean is its value.
        draws: The independent draws of a step that stand behind the sums, for each or in all.
        starts: The independent draws of the start, if it is random.
        pooled: Paths whose numbers differ by a multiple of `REPLICATES` share a pool of keys.
        penalty_variance: The variance of the policy's penalty, if stratified draws measured it.
    """

    best: Float[np.ndarray, " paths"]
    own: Float[np.ndarray, " paths"]
    draws: np.ndarray | float = math.nan
    starts: float = math.inf
    pooled: bool = False
    penalty_variance: float = 0.0

    @property
    def gaps(self) -> np.ndarray:
        return self.best - self.own

    def variances(self, samples: Float[np.ndarray, " paths"]) -> tuple[float, float]:
        """Return the variance of one path's sample, and what the pools add to their mean's."""
        variance = float(samples.var(ddof=1))
        if not self.pooled:
            return variance, 0.0
        means = [samples[it::REPLICATES].mean() for it in range(REPLICATES)]
        return variance, max(float(np.var(means, ddof=1)) / REPLICATES - variance / len(samples), 0)

    def stderr(self, samples: Float[np.ndarray, " paths"]) -> float:
        """Return the standard error of the mean of one number for each path."""
        each, shared = self.variances(samples)
        return math.sqrt(each / len(samples) + shared)

    @property
    def deviation(self) -> float:
        """The most by which returns can vary, if these paths met every outcome."""
        implied = self.stderr(self.own) * math.sqrt(np.sum(self.draws))
        return math.hypot(implied, math.sqrt(self.penalty_variance))
