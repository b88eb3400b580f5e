"""Near the truth the squared loss is strongly convex, in the setting of Zhong et al. (2017)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench.teachers import sample_teacher
from scripts.reproduce import scaling
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import by_trials

ACTIVATION = "squared_relu"
DISTANCES = (0.0, 0.01, 0.03, 0.1, 0.3)


@dataclasses.dataclass(frozen=True)
class HessianSizes(Sizes):
    """Squared-ReLU teachers, with exact labels.

    Attributes:
        dim: The number of inputs, d.
        width: The number of units, k.
        counts: The numbers of samples. The claim is judged at the last.
    """

    seeds: int = 20
    dim: int = 10
    width: int = 5
    counts: tuple[int, ...] = (50, 100, 300, 1000, 3000, 10_000)


QUICK = HessianSizes(seeds=2, dim=6, width=3, counts=(512,))


def loss(w: jax.Array, v: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((rr.Network(v, w, activation=ACTIVATION)(x) - y) ** 2) / 2


@jax.jit
def curvatures(w: jax.Array, v: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The eigenvalues of the loss's Hessian in w, from the smallest up."""
    return jnp.linalg.eigvalsh(jax.hessian(loss)(w, v, x, y).reshape(w.size, w.size))


def least_curvatures(dim: int, width: int, count: int, seeds: range) -> np.ndarray:
    """At each relative distance from the truth, in a random direction, (distances, seeds)."""
    columns = []
    for seed in seeds:
        key, teacher, x, y = sample_teacher(
            seed, dim, width, count, "float64", activation=ACTIVATION
        )
        move = jax.random.normal(key, teacher.w.shape)
        move *= jnp.linalg.norm(teacher.w) / jnp.linalg.norm(move)
        columns.append([curvatures(teacher.w + it * move, teacher.v, x, y)[0] for it in DISTANCES])
    return np.transpose(columns)


def hessian(study: Study, sizes: HessianSizes) -> None:
    dim, width, counts = sizes.dim, sizes.width, sizes.counts
    found = np.array(
        [study.measure(least_curvatures, dim, width, it, study.seeds()) for it in counts]
    )
    (axes,) = study.panels(f"Squared ReLU, d = {dim}, k = {width}, kappa = 2", 1)
    for distance, values in zip(DISTANCES, found.transpose(1, 0, 2), strict=True):
        estimates = [*map(scaling.quartiles, values)]
        scaling.draw(axes, counts, estimates, f"Relative distance {distance:g}")
        study.numbers[f"Distance {distance:g}"] = {"n": counts, "median, quartiles": estimates}
    axes.set(yscale="linear", xlabel="n", ylabel="The Hessian's smallest eigenvalue")
    axes.axhline(0, color="black", linewidth=0.5)
    for index in (0, 2):
        values, where = found[-1, index], f"distance {DISTANCES[index]:g}, n = {counts[-1]:,}"
        measured = f"Median {np.median(values):.2f}, least {values.min():.2f}"
        study.judge(f"Smallest eigenvalue at {where}", measured, "Positive", by_trials(values > 0))


main = command(hessian, QUICK, small_data=True)

if __name__ == "__main__":
    main()
