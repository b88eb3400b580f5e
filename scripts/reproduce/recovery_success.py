"""A ReLU network is recovered exactly, here in 80% of trials, from samples that grow as d."""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.axes import Axes

import jaxrl_recover as rr
from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound

WIDTH, RELIABLE = 3, 0.8


def queries_when_exact(dim: int, seeds: range) -> list[float]:
    """What `extract` asked for, or infinity where it was wrong."""
    counts = []
    for seed in seeds:
        teacher_key, key = jax.random.split(jax.random.key(seed))
        teacher = rr.envs.teacher(teacher_key, dim, WIDTH)
        fit = rr.extract(key, rr.TwoLayer(WIDTH), teacher, dim)
        exact = rr.parameter_error(fit.model, teacher) < teachers.EXACT
        counts.append(fit.queries if exact else np.inf)
    return counts


def recovery_success(study: Study) -> None:
    dims, seeds = study.size((8, 32, 128), (8,)), study.seeds(10)
    multiples = study.size((1.25, 2, 3, 10, 100), (2, 10))

    def success(method: str, dim: int, multiple: float) -> float:
        count = round(multiple * dim * WIDTH)
        if method == "chosen":
            return np.mean(study.measure(queries_when_exact, dim, seeds) <= count)
        errors = study.measure(teachers.weight_errors, method, dim, WIDTH, count, seeds)
        return np.mean(errors < teachers.EXACT)

    panels = study.panels(f"Share of {len(seeds)} ReLU teachers recovered, k = {WIDTH}", 2, 2)
    for axes, method in zip(panels, ("algorithm 8", "auto", "chosen", "random start"), strict=True):
        name = teachers.NAMES.get(method, "Chosen queries")
        shares = np.array([[success(method, dim, it) for it in multiples] for dim in dims])
        study.numbers[name] = {"d": dims, "n / dk": multiples, "share": shares}
        _draw(axes, name, shares, dims, multiples)
        needs = [_least_reliable(row, multiples) for row in shares]
        samples = [scaling.Estimate(it * dim * WIDTH) for it, dim in zip(needs, dims, strict=True)]
        shown = ", ".join(f"{it:g}" if it < np.inf else f"over {multiples[-1]:g}" for it in needs)
        cells = {f"n / dk at d = {', '.join(map(str, dims))}": shown}
        bound = Bound(1) if method in ("algorithm 8", "auto") else None
        study.judge_exponent(name, scaling.fit_power_law(dims, samples), bound, cells)


def _least_reliable(shares: np.ndarray, multiples: Sequence[float]) -> float:
    return np.where(shares >= RELIABLE, multiples, np.inf).min()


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


if __name__ == "__main__":
    run(recovery_success)
