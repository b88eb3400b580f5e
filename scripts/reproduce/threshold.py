"""Theorem 4.2: from 2D generic samples, a polynomial of a family of dimension D is unique."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import by_trials

FAMILY = rr.LowRank((3, 3))
OUTCOMES = ("Matched and right", "Matched and wrong", "Not matched", "Wrong and ok")


@dataclasses.dataclass(frozen=True)
class ThresholdSizes(Sizes):
    """Sums of two cubes, whose dimension D is 2d.

    Attributes:
        dim: The number of inputs, d.
        surpluses: Each n - D that is tried beside n = 2D, where the claim is judged.
    """

    seeds: int = 100
    dim: int = 4
    surpluses: tuple[int, ...] = (-1, 0, 1, 2, 4)


QUICK = ThresholdSizes(seeds=2, surpluses=())


def outcomes(dim: int, count: int, seeds: range) -> list[list[bool]]:
    """For each seed, which of `OUTCOMES` came about."""
    rows = []
    for seed in seeds:
        key, teacher_key, input_key, fresh_key = jax.random.split(jax.random.key(seed), 4)
        directions = jax.random.normal(teacher_key, (len(FAMILY.degrees), dim))
        x, fresh = (
            jax.random.normal(input_key, (count, dim)),
            jax.random.normal(fresh_key, (500, dim)),
        )
        y, truth = (jnp.sum((it @ directions.T) ** 3, axis=1) for it in (x, fresh))
        fit = rr.recover(key, FAMILY, x, y)
        matched = fit.residual < 1e-10
        wrong = jnp.linalg.norm(fit.model(fresh) - truth) > 1e-6 * jnp.linalg.norm(truth)
        rows.append([matched & ~wrong, matched & wrong, ~matched, wrong & fit.ok])
    return rows


def threshold(study: Study, sizes: ThresholdSizes) -> None:
    size, seeds = FAMILY.dimension(sizes.dim), study.seeds()
    counts = np.array(sorted({*sizes.surpluses, size})) + size
    found = {it: study.measure(outcomes, sizes.dim, it, seeds) for it in counts.tolist()}
    totals = np.array([it.sum(axis=0) for it in found.values()])
    (axes,) = study.panels(f"{FAMILY}, d = {sizes.dim}, D = {size}", 1)
    for name, values, marker in zip(OUTCOMES, totals.T, "os^x", strict=True):
        axes.plot(counts, values, marker=marker, label=name)
        study.numbers[name] = {"n": counts, "trials": values}
    axes.set(xlabel="n", ylabel=f"Of {len(seeds)} trials", xticks=counts)
    axes.legend(fontsize=8)
    right, wrong = found[2 * size].T[:2]
    measured = f"{wrong.sum():.0f} wrong matches and {right.sum():.0f} right, of {len(seeds)}"
    study.judge("n = 2D", measured, "The match is right", by_trials(right))
    misled = counts[totals[:, 1] > 0]
    last = f"D {misled[-1] - size:+d}" if misled.size else "None"
    study.judge("The most samples with a wrong match", last)


main = command(threshold, QUICK)

if __name__ == "__main__":
    main()
