"""Theorem 4.2: from 2D generic samples, a polynomial of a family of dimension D is unique."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import by_trials

FAMILY, DIM = rr.LowRank((3, 3)), 4
OUTCOMES = ("Matched and right", "Matched and wrong", "Not matched", "Wrong and ok")


def outcomes(count: int, seeds: range) -> list[list[bool]]:
    """For each seed, which of `OUTCOMES` came about."""
    rows = []
    for seed in seeds:
        key, teacher_key, input_key, fresh_key = jax.random.split(jax.random.key(seed), 4)
        directions = jax.random.normal(teacher_key, (len(FAMILY.degrees), DIM))
        x, fresh = (
            jax.random.normal(input_key, (count, DIM)),
            jax.random.normal(fresh_key, (500, DIM)),
        )
        y, truth = (jnp.sum((it @ directions.T) ** 3, axis=1) for it in (x, fresh))
        fit = rr.recover(key, FAMILY, x, y)
        matched = fit.residual < 1e-10
        wrong = jnp.linalg.norm(fit.model(fresh) - truth) > 1e-6 * jnp.linalg.norm(truth)
        rows.append([matched & ~wrong, matched & wrong, ~matched, wrong & fit.ok])
    return rows


def threshold(study: Study) -> None:
    size, seeds = FAMILY.dimension(DIM), study.seeds(100)
    counts = np.array(study.size((-1, 0, 1, 2, size // 2, size), (0, size))) + size
    totals = np.array([study.measure(outcomes, int(it), seeds).sum(axis=0) for it in counts])
    (axes,) = study.panels(f"{FAMILY}, d = {DIM}, D = {size}", 1)
    for name, values, marker in zip(OUTCOMES, totals.T, "os^x", strict=True):
        axes.plot(counts, values, marker=marker, label=name)
        study.numbers[name] = {"n": counts, "trials": values}
    axes.set(xlabel="n", ylabel=f"Of {len(seeds)} trials", xticks=counts)
    axes.legend(fontsize=8)
    right, wrong = totals[:, 0], totals[:, 1]
    measured = f"{wrong[-1]:.0f} wrong matches and {right[-1]:.0f} right, of {len(seeds)}"
    held = by_trials(study.measure(outcomes, int(counts[-1]), seeds)[:, 0])
    study.judge("n = 2D", measured, "The match is right", held)
    last = counts[wrong > 0].max(initial=0)
    study.judge("The most samples with a wrong match", f"D {last - size:+d}")


if __name__ == "__main__":
    run(threshold)
