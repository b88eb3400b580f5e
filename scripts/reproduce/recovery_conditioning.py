"""The samples for an exact recovery grow at most polynomially in the width k and in kappa."""

import numpy as np

from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Study, run

DIM, WIDTH = 16, 4


def recovery_conditioning(study: Study) -> None:
    seeds = study.seeds(7)

    def samples(method: str, width: int, kappa: float) -> scaling.Estimate:
        def error_at(count: int) -> float:
            arguments = method, DIM, width, count, seeds, "squared_relu", kappa
            return np.median(study.measure(teachers.weight_errors, *arguments))

        # One ladder for every kappa, whose runs then share their compiled programs.
        multiple, ratio = (2, 1.5) if method == "auto" else (16, 4)
        guess = multiple * DIM * width
        return scaling.search(error_at, teachers.EXACT, guess, ratio, study.size(70_000, 5000))

    widths, kappas = study.size((2, 4, 8), (2, 4)), study.size((1.0, 3.0, 10.0, 30.0), (2.0, 10.0))
    cases = {
        "k": (widths, [(width, 2.0) for width in widths], "kappa = 2"),
        "kappa": (kappas, [(WIDTH, kappa) for kappa in kappas], f"k = {WIDTH}"),
    }
    panels = study.panels(f"Samples for an exact recovery: squared ReLU, d = {DIM}", 2)
    for axes, (variable, (xs, points, fixed)) in zip(panels, cases.items(), strict=True):
        axes.set(title=fixed, xlabel=variable, ylabel="n")
        for method in study.size(("auto", "algorithm 8"), ("auto",)):
            found, name = [samples(method, *point) for point in points], teachers.NAMES[method]
            law = scaling.show_power_law(study, axes, xs, found, name)
            study.judge(f"{name}: samples in {variable}", "Polynomial", str(law), None)


if __name__ == "__main__":
    run(recovery_conditioning)
