"""What the five columns of Table 1 share: a plan's Q error, and the labels that bring it down."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.bench.planning import worst_q_error
from scripts.reproduce import scaling
from scripts.reproduce.study import Study

HORIZON = 3
MAX_LABELS = 2**18
LINEAR = 1.2
"""The largest exponent in d that counts as linear growth."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """A builder in `rr.envs` with its options, and a planner with its own."""

    builder: str
    labels: str | None = "rollout"  # None plans online.
    options: tuple[tuple[str, Any], ...] = ()

    def solve(self, seed: int, dim: int, family: rr.Family, count: int) -> tuple[Any, rr.Plan]:
        problem_key, key = jax.random.split(jax.random.key(seed))
        build = getattr(rr.envs, self.builder)
        problem = build(problem_key, dim, horizon=HORIZON, **dict(self.options))
        planner = partial(rr.plan, labels=self.labels) if self.labels else rr.plan_online
        return problem, planner(key, problem.simulator, family, samples=count)


class Method(NamedTuple):
    """A family, and where the search for its number of labels starts and how it steps.

    Attributes:
        guess: d -> labels. It saves compilations, and only its shape matters after the first d.
        labels: In place of the setting's own kind of labels.
    """

    name: str
    family: rr.Family
    dims: Sequence[int]
    guess: Callable[[int], float]
    color: str
    ratio: float = 2
    labels: str | None = None

    def within(self, setting: Setting) -> Setting:
        return dataclasses.replace(setting, labels=self.labels or setting.labels)


def q_errors(setting: Setting, family: rr.Family, dim: int, count: int, seeds: range) -> list:
    solved = (setting.solve(seed, dim, family, count) for seed in seeds)
    return [worst_q_error(jax.random.key(0), problem, plan) for problem, plan in solved]


def median_error(study: Study, setting: Setting, method: Method, dim: int, count: int) -> float:
    arguments = method.within(setting), method.family, dim, count, study.seeds(5)
    return np.median(study.measure(q_errors, *arguments))


def against_dimension(
    study: Study, axes: Axes, setting: Setting, method: Method, target: float
) -> scaling.PowerLaw:
    correction = 1.0

    def labels_needed(dim: int) -> scaling.Estimate:
        nonlocal correction
        error_at = partial(median_error, study, setting, method, dim)
        guess = correction * method.guess(dim)
        found = scaling.search(error_at, target, guess, method.ratio, min(MAX_LABELS, 9 * guess))
        correction = found.high / method.guess(dim)
        return found

    estimates = scaling.while_in_reach(labels_needed, method.dims)
    axes.set(xlabel="d", ylabel="Labels a level")
    return scaling.show_power_law(
        study, axes, method.dims, estimates, method.name, color=method.color
    )


def against_precision(
    study: Study,
    axes: Axes,
    setting: Setting,
    method: Method,
    counts: Sequence[int],
    targets: Sequence[float],
) -> scaling.PowerLaw:
    """At the method's first d."""
    errors = {it: median_error(study, setting, method, method.dims[0], it) for it in counts}
    estimates = [scaling.crossing(errors, target) for target in targets]
    axes.set(xlabel="1 / Q error", ylabel="Labels a level")
    name = f"{method.name}, best error {min(errors.values()):.2g}"
    inverses = [1 / target for target in targets]
    return scaling.show_power_law(study, axes, inverses, estimates, name, color=method.color)
