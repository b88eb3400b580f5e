"""Under label noise, the weight error falls at least as n^-1/2."""

import dataclasses
from typing import Literal, get_args

import numpy as np

from scripts.reproduce import scaling, teachers
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import Bound

Case = Literal["algorithm_7", "moments", "tensor", "auto"]


@dataclasses.dataclass(frozen=True)
class NoiseSizes(Sizes):
    """Standard teachers, with Gaussian noise on their labels.

    Attributes:
        cases: The ways to recover them.
        activations: A panel for each.
        dim: The number of inputs, d.
        width: The number of units, k.
        noise: Its deviation.
        counts: The numbers of samples, from the fewest.
        unrefined_counts: The same for Algorithm 7 and "moments", which need more.
    """

    cases: tuple[Case, ...] = get_args(Case)
    activations: tuple[str, ...] = ("squared_relu", "relu")
    dim: int = 10
    width: int = 3
    noise: float = 0.5
    counts: tuple[int, ...] = (1000, 4000, 16_000, 64_000)
    unrefined_counts: tuple[int, ...] = (4000, 16_000, 64_000, 256_000)


QUICK = NoiseSizes(
    seeds=2,
    cases=("algorithm_7", "tensor"),
    activations=("relu",),
    dim=6,
    counts=(256,),
    unrefined_counts=(256,),
)


def recovery_noise(study: Study, sizes: NoiseSizes) -> None:
    title = f"Noise of deviation {sizes.noise}, d = {sizes.dim}, k = {sizes.width}"
    panels = study.panels(title, len(sizes.activations))
    for axes, activation in zip(panels, sizes.activations, strict=True):
        axes.set(title=activation, xlabel="n", ylabel="Weight error")
        for method in sizes.cases:
            counts = sizes.counts if method in ("tensor", "auto") else sizes.unrefined_counts
            options, name = (study.seeds(), activation, 2.0, sizes.noise), teachers.NAMES[method]
            errors = [
                study.measure(teachers.weight_errors, method, sizes.dim, sizes.width, it, *options)
                for it in counts
            ]
            law = scaling.show_power_law(
                study, axes, counts, [*map(scaling.quartiles, errors)], name
            )
            cells = {"Last error": f"{np.median(errors[-1]):.2g}"}
            study.judge_exponent(f"{name}, `{activation}`", law, Bound(-0.5), cells)


main = command(recovery_noise, QUICK)

if __name__ == "__main__":
    main()
