"""ViOL settles at a local maximum at once, while UCB tries every needle that might be there."""

import dataclasses
from functools import partial

import numpy as np

import jaxrl_recover as rr
from scripts.bench import viol as bench
from scripts.reproduce import scaling
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import Bound

LOCAL = 0.9


@dataclasses.dataclass(frozen=True)
class NeedleSizes(Sizes):
    """Bandits with a broad local maximum, and a needle that pays more.

    Attributes:
        dim: The length of an action, d.
        needles: Each number of possible needles.
        tolerances: UCB is tuned over these, at the second of `needles`.
    """

    seeds: int = 20
    dim: int = 50
    needles: tuple[int, ...] = (16, 64, 256, 1024)
    tolerances: tuple[float, ...] = (1e-4, 1e-2, 0.1, 1.0)


QUICK = NeedleSizes(seeds=2, needles=(16,), tolerances=(0.1,))


def queries(dim: int, needles: int, tolerance: float | None, seeds: range) -> list[np.ndarray]:
    """To the local maximum's reward, and to the needle. A `tolerance` of None is ViOL."""
    build = partial(rr.envs.needle_bandit, dim=dim, needles=needles)
    if tolerance is None:
        runs = bench.play(seeds, build, bench.viol, rounds=20)
    else:
        runs = bench.play(seeds, build, bench.ucb, rounds=needles + 100, tolerance=tolerance)
    return [bench.costs(runs, LOCAL), bench.costs(runs)]


def viol_needle(study: Study, sizes: NeedleSizes) -> None:
    dim, counts, seeds = sizes.dim, sizes.needles, study.seeds()
    # The needle's place in UCB's order is luck, so a median of few seeds would pick at random.
    tuning = partial(study.measure, queries, dim, counts[:2][-1])
    tolerance = min(sizes.tolerances, key=lambda it: tuning(it, range(2 * len(seeds)))[0].mean())
    (axes,) = study.panels(f"Queries to a reward of {LOCAL}", 1)
    axes.set(title=f"The needle bandit, d = {dim}", xlabel="Possible needles", ylabel="Queries")
    for name, setting, bound in (("ViOL", None, Bound(0)), ("UCB", tolerance, Bound(1, False))):
        found = np.array([study.measure(queries, dim, count, setting, seeds) for count in counts])
        law = scaling.show_power_law(
            study, axes, counts, [*map(scaling.quartiles, found[:, 0])], name
        )
        finds = np.isfinite(found[:, 1])
        study.judge_exponent(name, law, bound, {"Finds the needle": f"{finds.sum()}/{finds.size}"})


main = command(viol_needle, QUICK)

if __name__ == "__main__":
    main()
