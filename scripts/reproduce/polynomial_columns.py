"""Columns 1 and 2 of Table 1: an exact plan for a low-rank polynomial, against the lifted class."""

import dataclasses
from typing import Literal

import jaxrl_recover as rr
from scripts.reproduce import plans
from scripts.reproduce.study import Sizes, Study
from scripts.reproduce.verdicts import Bound

EXACT = 1e-4  # A relative error in Q.


@dataclasses.dataclass(frozen=True)
class PolynomialSizes(Sizes):
    """What the two columns share.

    Attributes:
        degrees: The rank is 2 at degree 2, and 3 at degree 4.
        dims: Each d for `LowRank`, from the least.
        lifted_dims_2: The same for `Lifted`, at degree 2.
        lifted_dims_4: And at degree 4.
        ratio: Of one number of labels to the next, in the search for the fewest.
    """

    seeds: int = 5
    degrees: tuple[Literal[2, 4], ...] = (2, 4)
    dims: tuple[int, ...] = (4, 8, 16, 32, 64)
    lifted_dims_2: tuple[int, ...] = (4, 8, 16, 32)
    lifted_dims_4: tuple[int, ...] = (4, 6, 8, 10)
    ratio: float = 1.25


QUICK = PolynomialSizes(seeds=1, degrees=(2,), dims=(4,), lifted_dims_2=(4,), ratio=4)


def compare(study: Study, sizes: PolynomialSizes, title: str, labels: str | None) -> None:
    def method(
        name: str,
        family: rr.Family,
        dims: tuple[int, ...],
        multiple: float,
        color: str,
        bound: Bound,
    ) -> plans.Method:
        def guess(dim: int) -> float:
            return multiple * family.dimension(dim)

        return plans.Method(name, family, dims, guess, color, bound, sizes.ratio)

    target = plans.Target("q", EXACT, study.seeds())
    for axes, degree in zip(study.panels(title, len(sizes.degrees)), sizes.degrees, strict=True):
        setting = plans.Setting("online_mdp", labels, (("degree", degree),))
        rank, lifted_dims = (2, sizes.lifted_dims_2) if degree == 2 else (3, sizes.lifted_dims_4)
        lifted = rr.baselines.Lifted(degree, homogeneous=True)
        methods = (
            method("`LowRank`", rr.LowRank((degree,) * rank), sizes.dims, 1.6, "C0", Bound(1)),
            method("`Lifted`", lifted, lifted_dims, 1.15, "C1", Bound(degree, upper=False)),
        )
        on = f"at degree {degree} and rank {rank}"
        plans.against_dimension(study, axes, setting, methods, target, on)
