"""Recovery gets harder at most polynomially in the width k and in the condition number kappa."""

import dataclasses
from functools import partial
from typing import Literal, get_args

import numpy as np

from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Sizes, Study, command

Case = Literal["tensor", "auto", "moments", "algorithm_7", "algorithm_8"]


@dataclasses.dataclass(frozen=True)
class ConditioningSizes(Sizes):
    """Squared-ReLU teachers, with exact labels.

    Attributes:
        cases: The ways to recover them.
        dim: The number of inputs, d.
        widths: Each k, at kappa = 2.
        kappas: Each kappa, at k = `width`.
        width: The k at which kappa varies.
        count: The samples that "moments" and the algorithms get, and the most for the others.
        ratio: Of one number of samples to the next, in the search for the fewest.
    """

    seeds: int = 7
    cases: tuple[Case, ...] = get_args(Case)
    dim: int = 16
    widths: tuple[int, ...] = (2, 4, 8)
    kappas: tuple[float, ...] = (1.0, 3.0, 10.0, 30.0)
    width: int = 4
    count: int = 65_536
    ratio: float = 1.5


QUICK = ConditioningSizes(
    seeds=1,
    cases=("tensor", "moments"),
    dim=6,
    widths=(3,),
    kappas=(1.0, 2.0),
    width=3,
    count=512,
    ratio=4,
)


def recovery_conditioning(study: Study, sizes: ConditioningSizes) -> None:
    seeds, many = study.seeds(), sizes.count

    def among(*cases: str) -> list[str]:
        return [it for it in cases if it in sizes.cases]

    def errors(method: str, width: int, kappa: float, count: int) -> np.ndarray:
        arguments = method, sizes.dim, width, count, seeds, "squared_relu", kappa
        return study.measure(teachers.weight_errors, *arguments)

    def samples(method: str, width: int, kappa: float) -> scaling.Estimate:
        at = partial(errors, method, width, kappa)
        # One ladder for every kappa, whose runs then share their compiled programs.
        return scaling.search(
            lambda n: np.median(at(n)), teachers.EXACT, 2 * sizes.dim * width, sizes.ratio, many
        )

    variables = {
        "k": (sizes.widths, [(width, 2.0) for width in sizes.widths], "kappa = 2"),
        "kappa": (sizes.kappas, [(sizes.width, it) for it in sizes.kappas], f"k = {sizes.width}"),
    }
    variables = {name: it for name, it in variables.items() if it[0]}
    title = f"Squared ReLU, d = {sizes.dim}, exact labels"
    panels = iter(study.panels(title, 2, len(variables)))
    for variable, (xs, points, fixed) in variables.items():
        axes = next(panels)
        axes.set(title=f"{fixed}: samples for an exact recovery", xlabel=variable, ylabel="n")
        for method in among("tensor", "auto"):
            found = [samples(method, *it) for it in points]
            law = scaling.show_power_law(study, axes, xs, found, teachers.NAMES[method])
            study.judge(f"{teachers.NAMES[method]}: samples, exponent in {variable}", str(law))
        # Or one step of the ladder would fill the panel.
        axes.set_ylim(10, max(1000, axes.get_ylim()[1]))

        axes = next(panels)
        axes.set(title=f"{fixed}, n = {many:,}", xlabel=variable, ylabel="Weight error")
        for method in among("moments", "algorithm_7"):
            found = [scaling.quartiles(errors(method, *it, many)) for it in points]
            law = scaling.show_power_law(study, axes, xs, found, teachers.NAMES[method])
            study.judge(f"{teachers.NAMES[method]}: error, exponent in {variable}", str(law))
        if "algorithm_8" in sizes.cases:
            exact = [np.sum(errors("algorithm_8", *it, many) < teachers.EXACT) for it in points]
            counts = ", ".join(f"{count}/{len(seeds)}" for count in exact)
            measured = f"{counts} at {variable} = {', '.join(f'{x:g}' for x in xs)}"
            study.judge(f"Algorithm 8: exact at n = {many:,}", measured)


main = command(recovery_conditioning, QUICK)

if __name__ == "__main__":
    main()
