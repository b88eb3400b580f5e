"""A ReLU network is recovered exactly, here in 80% of trials, from samples that grow as d."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, get_args

import jax
import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import Bound

Case = Literal["algorithm_8", "tensor", "auto", "chosen", "random_start"]
RELIABLE = 0.8


@dataclasses.dataclass(frozen=True)
class SuccessSizes(Sizes):
    """ReLU teachers, with exact labels.

    Attributes:
        cases: The ways to recover them.
        dims: Each number of inputs, d.
        width: The number of units, k.
        multiples: Each n / dk, from the least.
    """

    cases: tuple[Case, ...] = get_args(Case)
    dims: tuple[int, ...] = (8, 32, 128)
    width: int = 3
    multiples: tuple[float, ...] = (1.25, 2, 3, 10, 100)


# 512 samples, as in the quick plans, whose programs it can then reuse.
QUICK = SuccessSizes(seeds=2, dims=(6,), multiples=(28.44,))


def queries_when_exact(dim: int, width: int, seeds: range) -> list[float]:
    """What `extract` asked for, or infinity where it was wrong."""
    counts = []
    for seed in seeds:
        teacher_key, key = jax.random.split(jax.random.key(seed))
        teacher = rr.envs.teacher(teacher_key, dim, width)
        fit = rr.extract(key, rr.TwoLayer(width), teacher, dim)
        exact = rr.parameter_error(fit.model, teacher) < teachers.EXACT
        counts.append(fit.queries if exact else np.inf)
    return counts


def recovery_success(study: Study, sizes: SuccessSizes) -> None:
    dims, width, multiples, seeds = sizes.dims, sizes.width, sizes.multiples, study.seeds()

    def success(method: str, dim: int, multiple: float) -> float:
        count = round(multiple * dim * width)
        if method == "chosen":
            return np.mean(study.measure(queries_when_exact, dim, width, seeds) <= count)
        errors = study.measure(teachers.weight_errors, method, dim, width, count, seeds)
        return np.mean(errors < teachers.EXACT)

    title, cases = f"Share of {len(seeds)} ReLU teachers recovered, k = {width}", len(sizes.cases)
    panels = study.panels(title, min(cases, 3), (cases + 2) // 3)
    for spare in panels[cases:]:
        spare.remove()
    for axes, method in zip(panels[:cases], sizes.cases, strict=True):
        name = teachers.NAMES.get(method, "Chosen queries")
        shares = np.array([[success(method, dim, it) for it in multiples] for dim in dims])
        study.numbers[name] = {"d": dims, "n / dk": multiples, "share": shares}
        _draw(axes, name, shares, dims, multiples)
        needs = [_least_reliable(row, multiples) for row in shares]
        samples = [scaling.Estimate(it * dim * width) for it, dim in zip(needs, dims, strict=True)]
        shown = ", ".join(f"{it:g}" if it < np.inf else f"over {multiples[-1]:g}" for it in needs)
        cells = {f"n / dk at d = {', '.join(map(str, dims))}": shown}
        bound = Bound(1) if method in ("algorithm_8", "tensor", "auto") else None
        study.judge_exponent(name, scaling.fit_power_law(dims, samples), bound, cells)


def _least_reliable(shares: np.ndarray, multiples: Sequence[float]) -> float:
    at = scaling.first_lasting(shares >= RELIABLE)
    return np.inf if at is None else multiples[at]


def _draw(
    axes: Axes, name: str, shares: np.ndarray, dims: Sequence[int], multiples: Sequence[float]
) -> None:
    axes.imshow(shares, vmin=0, vmax=1, cmap="Blues", origin="lower", aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        color = "white" if share > 0.5 else "black"
        axes.text(column, row, f"{share:.0%}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(multiples)), map(str, multiples))
    axes.set_yticks(range(len(dims)), map(str, dims))
    axes.set(title=name.replace("`", ""), xlabel="n / dk", ylabel="d")


main = command(recovery_success, QUICK)

if __name__ == "__main__":
    main()
