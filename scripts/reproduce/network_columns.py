"""Columns 3 to 5 of Table 1: the paper's fit, ours and tuned baselines, on MDPs of width 3."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, get_args

import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.reproduce import plans
from scripts.reproduce.peers import Trained
from scripts.reproduce.study import Sizes, Study
from scripts.reproduce.verdicts import Bound

Case = Literal["paper", "tensor", "auto", "backups", "adam", "lbfgs", "lifted"]
SUBOPTIMALITY = 0.02
PAPER = '`"paper"`'
_BACKUP = (("labels", "backup"),)
_CLEAR_GAIN = 0.9  # Less may be luck, which favours a narrow network that now and then fails.


@dataclasses.dataclass(frozen=True)
class NetworkSizes(Sizes):
    """What the three columns share.

    Attributes:
        cases: The fits to plan with. "backups" is "auto" on backup labels, as the peers have.
        dims: Each d at which the labels for a suboptimality of 0.02 are sought, from the least.
        dim: The d of the other measurements.
        most: The most labels a level that a search tries.
        tuning_seeds: The number on which Adam and L-BFGS are tuned. With 0 they are not.
    """

    seeds: int = 16
    cases: tuple[Case, ...] = get_args(Case)
    dims: tuple[int, ...] = (6, 12, 24, 48)
    dim: int = 6
    most: int = plans.MAX_LABELS
    tuning_seeds: int = 8


@dataclasses.dataclass(frozen=True)
class CountSizes(NetworkSizes):
    """For a column that also plans from given numbers of labels.

    Attributes:
        counts: The labels a level at `dim`, from the fewest.
        paper_counts: The same for "paper", which needs far more.
    """

    counts: tuple[int, ...] = (512, 2048, 8192, 32_768)
    paper_counts: tuple[int, ...] = (2048, 8192, 32_768, 131_072)


def target_for(study: Study, sizes: NetworkSizes, setting: plans.Setting) -> plans.Target:
    """The policy-complete plans take the most labels, so there are half as many."""
    count = (sizes.seeds + 1) // 2 if setting.builder == "policy_complete_mdp" else sizes.seeds
    return plans.Target("suboptimality", SUBOPTIMALITY, study.seeds(count), sizes.most)


def methods(
    study: Study, sizes: NetworkSizes, setting: plans.Setting, labels: float
) -> list[plans.Method]:
    """Return the cases that were asked for. Ours needs about `labels` for each dimension."""
    exact = setting.builder == "tanh_mdp"
    # With exact labels success comes all at once, so only a fine ladder can place it.
    ours = plans.Method(
        '`"auto"`',
        rr.TwoLayer(3),
        sizes.dims,
        lambda d: labels * d,
        "C0",
        Bound(1),
        2**0.25 if exact else 2,
    )
    peer = ours._replace(bound=None, changes=_BACKUP)
    # The search for these starts at its limit, and so shows if more labels undo a success.
    paper = ours._replace(guess=lambda d: sizes.most, ratio=2, changes=(("method", "paper"),))
    lifted = peer._replace(guess=paper.guess, family=rr.baselines.Lifted(2))
    cases = {
        "paper": paper._replace(name=PAPER, color="C5"),
        "tensor": ours._replace(name='`"tensor"`', color="C4", changes=(("method", "tensor"),)),
        "auto": ours,
        "backups": ours._replace(name='`"auto"`, backups', color="C9", changes=_BACKUP),
        "adam": peer._replace(name="Adam", family=Trained(6, prior=0.1), color="C3"),
        "lbfgs": peer._replace(
            name="L-BFGS", family=Trained(6, optimizer="L-BFGS", prior=0.1), color="C2"
        ),
        "lifted": lifted._replace(name="`Lifted(2)`", color="C1"),
    }
    if exact or setting.labels == "backup":
        del cases["backups"]
    dim, count = (sizes.dims or (sizes.dim,))[:2][-1], min(labels * 12, 4096)
    return [
        tuned(study, sizes, setting, method, dim, count, _grid(setting, method.name))
        for case, method in cases.items()
        if case in sizes.cases
    ]


def _priors(setting: plans.Setting) -> dict[str, tuple]:
    """Exact labels want little weight decay, and noisy ones much."""
    return {"prior": (0.0, 0.003, 0.03) if setting.builder == "tanh_mdp" else (0.3, 1.0, 3.0, 10.0)}


def _grid(setting: plans.Setting, optimizer: str) -> dict[str, tuple]:
    # Over a ball, 9 units do no better, and their exact argmax takes many times as long.
    widths = (3, 6, 12, 24) if setting.builder in ("tanh_mdp", "gap_mdp") else (3, 6)
    rates = {"rate": (0.005, 0.08)} if optimizer == "Adam" else {}
    return _priors(setting) | {"width": widths} | rates


def tuned(
    study: Study,
    sizes: NetworkSizes,
    setting: plans.Setting,
    method: plans.Method,
    dim: int,
    count: float,
    grid: dict[str, tuple],
) -> plans.Method:
    """A `Trained` family by coordinate search, on seeds that are not reported."""
    if not sizes.tuning_seeds or not isinstance(method.family, Trained):
        return method
    count = 2 ** round(np.log2(count))

    def badness(family: Any) -> float:
        found = plans.measure(
            study, setting, method._replace(family=family), dim, count, range(sizes.tuning_seeds)
        )
        return (found.suboptimality + SUBOPTIMALITY / 4) * found.q**0.25  # The Q error breaks ties.

    best = method.family
    for name, values in grid.items():
        rival = min((dataclasses.replace(best, **{name: it}) for it in values), key=badness)
        best = rival if badness(rival) < _CLEAR_GAIN * badness(best) else best
    where = f"{method.name} tuned on {setting.builder}, d = {dim}, {count} labels"
    study.numbers[where] = repr(best)
    return method._replace(family=best)


def against_dimension(
    study: Study, sizes: NetworkSizes, axes: Axes, setting: plans.Setting, found: list[plans.Method]
) -> None:
    target = target_for(study, sizes, setting)
    plans.against_dimension(study, axes, setting, found, target, f"on `{setting.builder}`")


def at_counts(
    study: Study, sizes: CountSizes, setting: plans.Setting, found: list[plans.Method]
) -> Iterator[tuple[plans.Method, tuple[int, ...], list[plans.Errors]]]:
    """Yield each method, its numbers of labels at `sizes.dim`, and the errors from those."""
    seeds = target_for(study, sizes, setting).seeds
    for method in found:
        if counts := sizes.paper_counts if method.name == PAPER else sizes.counts:
            best = tuned(study, sizes, setting, method, sizes.dim, counts[-2:][0], _priors(setting))
            errors = [plans.measure(study, setting, best, sizes.dim, it, seeds) for it in counts]
            yield method, counts, errors
