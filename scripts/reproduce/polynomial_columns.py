"""Columns 1 and 2 of Table 1: an exact plan for a low-rank polynomial, against the lifted class."""

import jaxrl_recover as rr
from scripts.reproduce import plans
from scripts.reproduce.study import Study

EXACT = 1e-4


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
        axes.set_title(f"Degree {degree}, rank {len(ours.degrees)}: Q error {EXACT:g}")
        law, baseline = (
            plans.against_dimension(study, axes, setting, method, EXACT)
            for method in (
                _method("LowRank", ours, dims, study.size(1.6, 1.3), "C0"),
                _method("Lifted", lifted, lifted_dims, 1.15, "C1"),
            )
        )
        study.judge(f"`LowRank`, p = {degree}, in d", "1", str(law), law.exponent <= plans.LINEAR)
        about_p = baseline.is_near(degree)
        study.judge(f"`Lifted`, p = {degree}, in d", str(degree), str(baseline), about_p)


def _method(
    name: str, family: rr.Family, dims: tuple[int, ...], multiple: float, color: str
) -> plans.Method:
    return plans.Method(name, family, dims, lambda d: multiple * family.dimension(d), color, 1.25)
