"""ViOL settles at a local maximum at once, while UCB tries every needle that might be there."""

from functools import partial

import numpy as np

import jaxrl_recover as rr
from scripts.bench import viol as bench
from scripts.reproduce import scaling
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound

DIM, LOCAL = 50, 0.9


def queries(needles: int, tolerance: float | None, seeds: range) -> list[np.ndarray]:
    """To the local maximum's reward, and to the needle. A `tolerance` of None is ViOL."""
    build = partial(rr.envs.needle_bandit, dim=DIM, needles=needles)
    if tolerance is None:
        runs = bench.play(seeds, build, bench.viol, rounds=20)
    else:
        runs = bench.play(seeds, build, bench.ucb, rounds=needles + 100, tolerance=tolerance)
    return [bench.costs(runs, LOCAL), bench.costs(runs)]


def viol_needle(study: Study) -> None:
    counts, seeds = study.size((16, 64, 256, 1024), (16, 64)), study.seeds(20)
    # The needle's place in UCB's order is luck, so a median of few seeds would pick at random.
    tolerance = min(
        (1e-4, 1e-2, 0.1, 1.0),
        key=lambda it: study.measure(queries, counts[1], it, range(study.size(40, 5)))[0].mean(),
    )
    (axes,) = study.panels(f"Queries to a reward of {LOCAL}", 1)
    axes.set(title=f"The needle bandit, d = {DIM}", xlabel="Possible needles", ylabel="Queries")
    for name, setting, bound in (("ViOL", None, Bound(0)), ("UCB", tolerance, Bound(1, False))):
        found = np.array([study.measure(queries, count, setting, seeds) for count in counts])
        law = scaling.show_power_law(
            study, axes, counts, [*map(scaling.quartiles, found[:, 0])], name
        )
        finds = np.isfinite(found[:, 1])
        study.judge_exponent(name, law, bound, {"Finds the needle": f"{finds.sum()}/{finds.size}"})


if __name__ == "__main__":
    run(viol_needle)
