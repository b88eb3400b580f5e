"""Recovery gets harder at most polynomially in the width k and in the condition number kappa."""

from functools import partial

import numpy as np

from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Study, run

DIM, WIDTH = 16, 4


def recovery_conditioning(study: Study) -> None:
    seeds, many = study.seeds(7), study.size(65_536, 4096)

    def errors(method: str, width: int, kappa: float, count: int) -> np.ndarray:
        arguments = method, DIM, width, count, seeds, "squared_relu", kappa
        return study.measure(teachers.weight_errors, *arguments)

    def samples(width: int, kappa: float) -> scaling.Estimate:
        at = partial(errors, "auto", width, kappa)
        # One ladder for every kappa, whose runs then share their compiled programs.
        return scaling.search(
            lambda n: np.median(at(n)), teachers.EXACT, 2 * DIM * width, 1.5, many
        )

    widths, kappas = study.size((2, 4, 8), (2, 4)), study.size((1.0, 3.0, 10.0, 30.0), (2.0, 10.0))
    cases = {
        "k": (widths, [(width, 2.0) for width in widths], "kappa = 2"),
        "kappa": (kappas, [(WIDTH, kappa) for kappa in kappas], f"k = {WIDTH}"),
    }
    panels = iter(study.panels(f"Squared ReLU, d = {DIM}, exact labels", 2, 2))
    for variable, (xs, points, fixed) in cases.items():
        axes, name = next(panels), teachers.NAMES["auto"]
        axes.set(title=f"{fixed}: samples for an exact recovery", xlabel=variable, ylabel="n")
        law = scaling.show_power_law(study, axes, xs, [samples(*it) for it in points], name)
        axes.set_ylim(10, 1000)  # Or one step of the ladder would fill the panel.
        study.judge(f"{name}: samples, exponent in {variable}", str(law))

        axes = next(panels)
        axes.set(title=f"{fixed}, n = {many:,}", xlabel=variable, ylabel="Weight error")
        for method in study.size(("moments", "algorithm 7"), ("moments",)):
            found = [scaling.quartiles(errors(method, *it, many)) for it in points]
            law = scaling.show_power_law(study, axes, xs, found, teachers.NAMES[method])
            study.judge(f"{teachers.NAMES[method]}: error, exponent in {variable}", str(law))
        if not study.quick:
            exact = [np.sum(errors("algorithm 8", *it, many) < teachers.EXACT) for it in points]
            counts = ", ".join(f"{count}/{len(seeds)}" for count in exact)
            measured = f"{counts} at {variable} = {', '.join(f'{x:g}' for x in xs)}"
            study.judge(f"Algorithm 8: exact at n = {many:,}", measured)


if __name__ == "__main__":
    run(recovery_conditioning)
