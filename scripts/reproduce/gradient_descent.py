"""From the tensor start, plain gradient descent converges linearly (Zhong et al., 2017)."""

import dataclasses
from typing import Literal, get_args

import jax
import numpy as np
from scipy import stats

import jaxrl_recover as rr
from scripts.bench.harness import share
from scripts.bench.teachers import sample_teacher
from scripts.reproduce import teachers
from scripts.reproduce.hessian import ACTIVATION, curvatures, loss
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import by_trials

Case = Literal["algorithm_7", "moments", "random_start"]
RECORDS, STRIDE = 30, 50
ROUND_OFF = 1e-12


@dataclasses.dataclass(frozen=True)
class DescentSizes(Sizes):
    """Squared-ReLU teachers, with exact labels.

    Attributes:
        cases: The starts.
        dim: The number of inputs, d.
        width: The number of units, k.
        count: The number of samples, n.
    """

    cases: tuple[Case, ...] = get_args(Case)
    dim: int = 10
    width: int = 5
    count: int = 10_000


QUICK = DescentSizes(seeds=2, cases=("moments", "random_start"), dim=6, width=3, count=512)


@jax.jit
def descend(start: rr.Network, teacher: rr.Network, x: jax.Array, y: jax.Array) -> jax.Array:
    """The weight error every `STRIDE` steps. The step size is from the curvature at the start."""
    rate = 1 / curvatures(start.w, start.v, x, y)[-1]

    def step(_: jax.Array, w: jax.Array) -> jax.Array:
        return w - rate * jax.grad(loss)(w, start.v, x, y)

    def stride(w: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        error = rr.parameter_error(rr.Network(start.v, w, activation=ACTIVATION), teacher)
        return jax.lax.fori_loop(0, STRIDE, step, w), error

    return jax.lax.scan(stride, start.w, length=RECORDS)[1]


def histories(method: str, dim: int, width: int, count: int, seeds: range) -> list[jax.Array]:
    family, found = rr.TwoLayer(width, ACTIVATION), []
    for seed in seeds:
        key, teacher, x, y = sample_teacher(
            seed, dim, width, count, "float64", activation=ACTIVATION
        )
        if method == "random_start":
            start = family.init(key, x, y)
        else:
            start = teachers.estimate(method, key, family, x, y, noisy=False)
        found.append(descend(start, teacher, x, y))
    return found


def gradient_descent(study: Study, sizes: DescentSizes) -> None:
    shape = dim, width, count = sizes.dim, sizes.width, sizes.count
    title = f"Gradient descent on w: squared ReLU, d = {dim}, k = {width}, n = {count:,}"
    methods, steps = sizes.cases, STRIDE * np.arange(RECORDS)
    for axes, method in zip(study.panels(title, len(methods)), methods, strict=True):
        errors = study.measure(histories, method, *shape, study.seeds())
        name = teachers.NAMES[method]
        axes.semilogy(steps, errors.T, color="C0", linewidth=0.8)
        axes.set(
            title=f"Start: {name}".replace("`", ""),
            xlabel="Step",
            ylabel="Weight error",
            ylim=(1e-16, 10),
        )
        converged = errors[:, -1] < 1e-4
        lines = [
            stats.linregress(steps[row > ROUND_OFF], np.log10(row[row > ROUND_OFF]))
            for row in errors[converged]
        ]
        measured = f"{share(converged)} converge"
        if lines:
            digits, straight = (
                -np.median([it.slope for it in lines]),
                min(it.rvalue**2 for it in lines),
            )
            measured += f", a digit in {1 / digits:.0f} steps; least R² {straight:.3f}"
        if method == "random_start":
            study.judge("From a random start", measured)
        else:
            linear = [it.rvalue**2 > 0.95 for it in lines] + [False] * np.sum(~converged)
            study.judge(f"From {name}", measured, "Linear", by_trials(linear))


main = command(gradient_descent, QUICK)

if __name__ == "__main__":
    main()
