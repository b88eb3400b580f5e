"""Columns 1 and 2 of Table 1: an exact plan for a low-rank polynomial, against the lifted class."""

import jaxrl_recover as rr
from scripts.reproduce import plans
from scripts.reproduce.study import Study
from scripts.reproduce.verdicts import Bound

EXACT = plans.Target("q", 1e-4, seeds=5)


def compare(study: Study, title: str, labels: str | None) -> None:
    sizes = study.size(
        {2: ((4, 8, 16, 32, 64), (4, 8, 16, 32)), 4: ((4, 8, 16, 32, 64), (4, 6, 8, 10))},
        {2: ((4, 8), (4, 8))},
    )
    panels = study.panels(title, len(sizes))
    for axes, (degree, (dims, lifted_dims)) in zip(panels, sizes.items(), strict=True):
        setting = plans.Setting("online_mdp", labels, (("degree", degree),))
        ours = rr.LowRank((degree,) * (2 if degree == 2 else 3))
        lifted = rr.baselines.Lifted(degree, homogeneous=True)
        methods = (
            _method("`LowRank`", ours, dims, study.size(1.6, 1.3), "C0", Bound(1)),
            _method("`Lifted`", lifted, lifted_dims, 1.15, "C1", Bound(degree, upper=False)),
        )
        on = f"at degree {degree} and rank {len(ours.degrees)}"
        plans.against_dimension(study, axes, setting, methods, EXACT, on)


def _method(
    name: str, family: rr.Family, dims: tuple[int, ...], multiple: float, color: str, bound: Bound
) -> plans.Method:
    def guess(dim: int) -> float:
        return multiple * family.dimension(dim)

    return plans.Method(name, family, dims, guess, color, bound, ratio=1.25)
