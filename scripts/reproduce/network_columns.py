"""Columns 3 to 5 of Table 1: `TwoLayer` and its tuned baselines, on MDPs of width 3."""

import dataclasses
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.reproduce import plans, scaling
from scripts.reproduce.study import Study

TARGET = 0.3
"""A Q error that a quadratic can still reach, which a smaller one is not."""
FIRST_DIM = 6
TUNING_SEEDS = range(3)
_MOST_LIFTED_LABELS = 40_000
_ADAM_GRID = {"rate": (0.001, 0.005, 0.08), "decay": (1e-3, 1e-2, 0.04), "width": (3,)}


class Methods(NamedTuple):
    ours: plans.Method
    quadratic: plans.Method
    quartic: plans.Method | None
    random_features: plans.Method | None
    adam: plans.Method


def methods(study: Study, setting: plans.Setting, labels: float, cheap_argmax: bool) -> Methods:
    """`labels` is about what ours needs for each dimension."""
    dims = study.size((FIRST_DIM, 12, 24, 48, 96), (FIRST_DIM, 12))
    ratio = study.size(1.25, 2) if setting.builder == "tanh_mdp" else 2

    def quadratic(d: int) -> float:
        return labels * d**2 / 3

    affordable = [d for d in dims[:4] if quadratic(d) <= _MOST_LIFTED_LABELS]
    ours = plans.Method("TwoLayer", rr.TwoLayer(3), dims, lambda d: labels * d, "C0", ratio)
    lifted = plans.Method("Lifted(2)", rr.baselines.Lifted(2), affordable, quadratic, "C1")
    quartic = features = None
    if cheap_argmax:  # Otherwise each label would need an ascent on hundreds of terms.
        family = rr.baselines.RandomFeatures(study.size(512, 128))
        features = plans.Method("Random features", family, dims[:3], quadratic, "C2")
        quartic = lifted._replace(name="Lifted(4)", family=rr.baselines.Lifted(4), color="C4")
    adam = plans.Method("Adam", None, dims, lambda d: 2 * labels * d, "C3", labels="backup")
    adam = tuned_adam(study, setting, adam, dims[1], round(adam.guess(dims[1])))
    return Methods(ours, lifted, quartic, features, adam)


def tuned_adam(
    study: Study, setting: plans.Setting, method: plans.Method, dim: int, count: int
) -> plans.Method:
    """By coordinate search for the least Q error, on seeds that are not reported."""

    def error(family: rr.Family) -> float:
        arguments = method.within(setting), family, dim, count, TUNING_SEEDS
        return np.log(study.measure(plans.q_errors, *arguments)).mean()

    best = rr.baselines.AdamNetwork(6)
    for name, values in study.size(_ADAM_GRID, {}).items():
        best = min([best, *(dataclasses.replace(best, **{name: it}) for it in values)], key=error)
    study.numbers[f"Tuned on {setting.builder}, d = {dim}, {count} labels"] = repr(best)
    return method._replace(family=best)


def at_high_precision(
    study: Study, setting: plans.Setting, found: Methods, count: int
) -> list[plans.Method]:
    """Ours first, and with Adam tuned again for `count` labels."""
    if study.quick:
        return [found.ours, found.quadratic]
    adam = tuned_adam(study, setting, found.adam, FIRST_DIM, count)
    return [*filter(None, found._replace(adam=adam))]


def judge_dimension(study: Study, axes: Axes, setting: plans.Setting, found: Methods) -> None:
    name = f"`{setting.builder}`"
    axes.set_title(f"{setting.builder}: Q error {TARGET}")

    def law(method: plans.Method) -> scaling.PowerLaw:
        return plans.against_dimension(study, axes, setting, method, TARGET)

    ours, lifted = law(found.ours), law(found.quadratic)
    study.judge(f"`TwoLayer` on {name}, in d", "1", str(ours), ours.exponent <= plans.LINEAR)
    study.judge("`Lifted(2)` there", "2", str(lifted), lifted.is_near(2))
    for method in filter(None, (found.random_features, found.adam)):
        study.judge(f"`{type(method.family).__name__}` there", "", str(law(method)), None)


def judge_square(study: Study, claim: str, law: scaling.PowerLaw) -> None:
    study.judge(claim, "2", str(law), law.is_near(2))
