"""Columns 3 to 5 of Table 1: the paper's fit, ours and tuned baselines, on MDPs of width 3."""

import dataclasses
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.reproduce import plans
from scripts.reproduce.peers import Trained
from scripts.reproduce.study import Study
from scripts.reproduce.verdicts import Bound

TARGET = plans.Target("suboptimality", 0.02, seeds=16)
FIRST_DIM = 6
TUNING_SEEDS = range(8)
PAPER, OURS = '`"paper"`', '`"auto"`'
_BACKUP = (("labels", "backup"),)
_CLEAR_GAIN = 0.9  # Less may be luck, which favours a narrow network that now and then fails.
_PRIORS = {"prior": (0.0, 0.003, 0.03, 0.3, 1.0, 3.0, 10.0)}


def target_for(setting: plans.Setting) -> plans.Target:
    """The policy-complete plans take the most labels, so there are half as many."""
    return TARGET._replace(seeds=8) if setting.builder == "policy_complete_mdp" else TARGET


def methods(study: Study, setting: plans.Setting, labels: float) -> list[plans.Method]:
    """`labels` is about what ours needs for each dimension."""
    dims, family = study.size((FIRST_DIM, 12, 24, 48), (FIRST_DIM,)), rr.TwoLayer(3)
    ours = plans.Method(OURS, family, dims, lambda d: labels * d, "C0", Bound(1))
    most = study.size(plans.MAX_LABELS, 2048)
    paper = ours._replace(
        name=PAPER, guess=lambda d: most / 6 * d, color="C5", changes=(("method", "paper"),)
    )
    exact = setting.builder == "tanh_mdp"
    if exact:  # Success comes all at once, so only a fine ladder can place it.
        ours = ours._replace(ratio=2**0.25)
    found = [paper, ours]
    if setting.labels == "rollout" and not exact:
        found.append(ours._replace(name=f"{OURS}, backups", color="C9", changes=_BACKUP))
    peer = ours._replace(bound=None, changes=_BACKUP)
    for name, color in (("Adam", "C3"), ("L-BFGS", "C2")):
        trained = peer._replace(
            name=name, family=Trained(6, optimizer=name, prior=0.1), color=color
        )
        found.append(
            tuned(
                study, setting, trained, dims[:2][-1], min(labels * 12, 4096), _grid(setting, name)
            )
        )
    lifted = {"name": "`Lifted(2)`", "family": rr.baselines.Lifted(2), "color": "C1"}
    return [*found, peer._replace(guess=paper.guess, **lifted)]


def _grid(setting: plans.Setting, optimizer: str) -> dict[str, tuple]:
    # Over a ball, 9 units do no better, and their exact argmax takes many times as long.
    widths = (3, 6, 12, 24) if setting.builder in ("tanh_mdp", "gap_mdp") else (3, 6)
    return _PRIORS | {"width": widths} | ({"rate": (0.005, 0.08)} if optimizer == "Adam" else {})


def tuned(
    study: Study,
    setting: plans.Setting,
    method: plans.Method,
    dim: int,
    count: float,
    grid: dict[str, tuple] = _PRIORS,
) -> plans.Method:
    """A `Trained` family by coordinate search, on seeds that are not reported."""
    if study.quick or not isinstance(method.family, Trained):
        return method
    count = 2 ** round(np.log2(count))

    def badness(family: Any) -> float:
        found = plans.measure(
            study, setting, method._replace(family=family), dim, count, TUNING_SEEDS
        )
        return (found.suboptimality + TARGET.size / 4) * found.q**0.25  # The Q error breaks ties.

    best = method.family
    for name, values in grid.items():
        rival = min((dataclasses.replace(best, **{name: it}) for it in values), key=badness)
        best = rival if badness(rival) < _CLEAR_GAIN * badness(best) else best
    where = f"{method.name} tuned on {setting.builder}, d = {dim}, {count} labels"
    study.numbers[where] = repr(best)
    return method._replace(family=best)


def against_dimension(
    study: Study, axes: Axes, setting: plans.Setting, found: list[plans.Method]
) -> None:
    if not study.quick:
        plans.against_dimension(
            study, axes, setting, found, target_for(setting), f"on `{setting.builder}`"
        )


def at_sizes(
    study: Study, setting: plans.Setting, method: plans.Method, counts: tuple[int, ...]
) -> tuple[tuple[int, ...], list[plans.Errors]]:
    """The sizes that were run at the first d, and their errors. The paper's fit gets far more."""
    if method.name == PAPER:
        counts = study.size(tuple(plans.MAX_LABELS // it for it in (64, 16, 4, 1)), (2048,))
    method, seeds = (
        tuned(study, setting, method, FIRST_DIM, counts[-2:][0]),
        study.seeds(target_for(setting).seeds),
    )
    return counts, [plans.measure(study, setting, method, FIRST_DIM, it, seeds) for it in counts]
