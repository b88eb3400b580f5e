"""Fitting one level's two networks to its labels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.inputs import as_count, check_positive
from jaxrl_recover.solving.backward.choices import Choices
from jaxrl_recover.solving.backward.targets import (
    AdvantageTargets,
    LevelLabels,
    advantage_targets,
    value_targets,
)
from jaxrl_recover.solving.backward.values import Level, Regressor, fit_regressor


class FittedLevel(NamedTuple):
    """One fitted level, twice. The two differ only in the last layer of their values.

    Attributes:
        level: Its value estimates what the fitted policy earns. The policy keeps this one.
        planning: Its value follows the `PassSettings`. Earlier levels choose their actions by it.
    """

    level: Level
    planning: Level


class PassSettings(NamedTuple):
    """Which value a pass plans by."""

    slip: float = 0.0  # The chance, which it allows for, that a random action is taken.
    greedy: bool = False  # The value is the highest label, and not that of the fitted action.
    noisy: bool = False  # The step is noisy, which smooths the value.
    memory: float = 0.0  # The next level's share in the advantages' targets.


@dataclasses.dataclass(frozen=True)
class Regression:
    """Fits the value and the advantages by Levenberg-Marquardt. It takes no simulator steps.

    Attributes:
        solver_steps: For each network in a pass, spread over its levels.
        first_steps: Further steps for the last level, which alone starts from random weights.
        penalty: The weight decay. With noisy steps it is a tenth of this.
        compression: Advantages and values grow only as a logarithm far from their usual size, so
            that the rare state beside a cliff does not outweigh all others.
        ruin: A loss of this many times the range of the values forbids an action, and is capped.
            None caps nothing.
    """

    solver_steps: int = 200
    first_steps: int = 12
    penalty: float = 1e-4
    compression: bool = True
    ruin: float | None = 10.0

    def __post_init__(self) -> None:
        vars(self)["solver_steps"] = as_count("solver_steps", self.solver_steps)
        vars(self)["first_steps"] = as_count("first_steps", self.first_steps, 0)
        check_positive("penalty", self.penalty, finite=True)
        if self.ruin is not None:
            check_positive("ruin", self.ruin, finite=True)

    def steps_at(self, h: int, horizon: int, effective_horizon: int, share: float = 1.0) -> int:
        """Return level h's solver steps, in a pass that takes `share` of the usual number."""
        levels = min(effective_horizon, horizon)
        pace = share * self.solver_steps / levels if h < levels else 0
        pace = max(min(pace, self.solver_steps / 40 * share**0.5), 0.3)
        first = self.first_steps * (h == horizon - 1)
        return math.ceil((h + 1) * pace) - math.ceil(h * pace) + first

    def fit(
        self,
        start: FittedLevel,
        blank: Level,
        choices: Choices,
        labels: LevelLabels,
        steps: int,
        settings: PassSettings,
    ) -> tuple[FittedLevel, Bool[Array, " K"]]:
        """Fit a level from `start`, the next one. Also return which actions' labels were finite."""
        penalty = float(self.penalty) / (10 if settings.noisy else 1)
        advantages = advantage_targets(labels, self.compression, self.ruin)
        data = labels.x, advantages.y, advantages.weights
        scores, outputs = _fit(
            start.planning.scores, blank.scores, *data, penalty, steps, settings.memory
        )

        def with_value(
            network: Regressor, targets: AdvantageTargets, greedy: bool, slip: float, steps: int
        ) -> Level:
            options = greedy, float(slip), bool(settings.noisy), self.compression
            y, *ranges = value_targets(choices, targets._replace(actual=None), outputs, *options)
            value = _fit(network, blank.value, labels.x, y, targets.weights, penalty, steps, None)
            return Level(value[0], scores, *ranges)

        level = planning = with_value(
            start.planning.value, advantages, settings.greedy, settings.slip, steps
        )
        if advantages.actual is not None:
            actual = advantages._replace(returns=advantages.actual)
            level = with_value(planning.value, actual, False, 0.0, 0)
        return FittedLevel(level, planning), advantages.finite

    def compilers(self, blank: Level, samples: int) -> list[Callable[[], object]]:
        """Return calls that compile the solver's two programs for so many states."""
        inputs = blank.value.layers.hidden[0].shape[1] - 1
        x: Any = np.zeros((inputs, samples), blank.knee.dtype)

        def call(network: Regressor, memory: float | None) -> Callable[[], object]:
            y: Any = np.ones((len(network.offset), samples), x.dtype)
            return lambda: _fit(network, network, x, y, y[0], 1.0, 0, memory)

        return [call(blank.scores, 0.0), call(blank.value, None)]


@compiled(level=1)
def _fit(
    start: Regressor,
    blank: Regressor,
    x: Float[Array, "inputs n"],
    y: Float[Array, "outputs n"],
    weights: Float[Array, " n"],
    penalty: float,
    steps: int,
    memory: float | None,
) -> tuple[Regressor, Any]:
    """Return the fitted network, and with a `memory` of `start`, its outputs at x."""
    y = y if memory is None else y + memory * (start(x) - y)
    fitted = fit_regressor(start, blank, x, y, weights, penalty, steps)
    return fitted, None if memory is None else fitted(x)
