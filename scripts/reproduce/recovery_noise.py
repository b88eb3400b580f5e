"""Under label noise, the weight error falls at least as n^-1/2."""

import numpy as np

from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound

DIM, WIDTH, NOISE = 10, 3, 0.5


def recovery_noise(study: Study) -> None:
    activations = study.size(("squared_relu", "relu"), ("squared_relu",))
    panels = study.panels(f"Noise of deviation {NOISE}, d = {DIM}, k = {WIDTH}", len(activations))
    for axes, activation in zip(panels, activations, strict=True):
        axes.set(title=activation, xlabel="n", ylabel="Weight error")
        for method, fewest in (("algorithm 7", 4000), ("moments", 4000), ("auto", 1000)):
            counts = study.size([fewest * 4**power for power in range(4)], [500, 2000])
            options, name = (study.seeds(10), activation, 2.0, NOISE), teachers.NAMES[method]
            errors = [
                study.measure(teachers.weight_errors, method, DIM, WIDTH, count, *options)
                for count in counts
            ]
            law = scaling.show_power_law(
                study, axes, counts, [*map(scaling.quartiles, errors)], name
            )
            cells = {"Last error": f"{np.median(errors[-1]):.2g}"}
            study.judge_exponent(f"{name}, `{activation}`", law, Bound(-0.5), cells)


if __name__ == "__main__":
    run(recovery_noise)
