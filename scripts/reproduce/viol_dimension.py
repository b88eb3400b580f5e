"""On a sparse reward, ViOL's queries hardly grow with d, and zero-order ascent's grow as d."""

import dataclasses
import itertools
import math
from functools import partial

import numpy as np

import jaxrl_recover as rr
from scripts.bench import viol as bench
from scripts.reproduce import scaling
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import Bound


@dataclasses.dataclass(frozen=True)
class DimensionSizes(Sizes):
    """Bandits with a 3-sparse linear reward.

    Attributes:
        dims: Each d.
        rates: Zero-order ascent is tuned over these, at each d.
        patiences: And over these.
    """

    seeds: int = 20
    dims: tuple[int, ...] = (16, 64, 256, 1024)
    rates: tuple[float, ...] = (0.25, 0.5, 1, 2, 4)
    patiences: tuple[float, ...] = (0.5, 2, math.inf)


QUICK = DimensionSizes(seeds=2, dims=(16,), rates=(1,), patiences=(2,))


def viol_queries(dim: int, seeds: range) -> np.ndarray:
    build = partial(rr.envs.sparse_bandit, dim=dim)
    return bench.costs(bench.play(seeds, build, bench.viol, rounds=60))


def zero_order_queries(dim: int, rate: float, patience: float, seeds: range) -> np.ndarray:
    options = {"rounds": 10 * dim, "step": 0.002, "rate": rate, "patience": patience}
    build = partial(rr.envs.sparse_bandit, dim=dim)
    return bench.costs(bench.play(seeds, build, bench.zero_order, **options))


def viol_dimension(study: Study, sizes: DimensionSizes) -> None:
    dims, seeds = sizes.dims, study.seeds()
    grid = list(itertools.product(sizes.rates, sizes.patiences))

    def tuned(dim: int) -> np.ndarray:
        def cost(choice: tuple[float, float]) -> float:
            return np.median(study.measure(zero_order_queries, dim, *choice, range(3)))

        return study.measure(zero_order_queries, dim, *min(grid, key=cost), seeds)

    (axes,) = study.panels(f"Queries to come within {bench.CLOSE} of the optimum", 1)
    axes.set(title="3-sparse linear reward", xlabel="d", ylabel="Queries")
    ours, theirs = (
        scaling.show_power_law(study, axes, dims, [scaling.quartiles(at(it)) for it in dims], name)
        for name, at in (
            ("ViOL", lambda dim: study.measure(viol_queries, dim, seeds)),
            ("Zero-order ascent", tuned),
        )
    )
    study.judge_exponent("ViOL", ours, Bound(0))
    study.judge_exponent("Zero-order ascent", theirs, Bound(1, upper=False))


main = command(viol_dimension, QUICK)

if __name__ == "__main__":
    main()
