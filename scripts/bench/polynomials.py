"""Exact recovery of `LowRank` and `Ridge`: from 2D samples, in high dimension, under stress.

Exact means `ok`, and a relative RMS error on fresh inputs below 1e-10 in float64.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.polynomials.forms import exponents
from scripts.bench import harness
from scripts.bench.accuracy import INPUTS
from scripts.bench.harness import print_header, print_row, share
from scripts.bench.teachers import WRONG_ABOVE

Function = Callable[[np.ndarray], np.ndarray]
Teacher = Callable[[np.random.Generator, int], Function]
"""Draws a function of inputs of a given length."""
Inputs = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Makes inputs of another kind from standard Gaussian ones."""

EXACT = {"float64": 1e-10, "float32": 1e-4}


class Outcome(NamedTuple):
    exact: bool  # Both `ok` and within EXACT.
    ok: bool
    wrong: bool  # Both `ok` and beyond WRONG_ABOVE.


def orthonormal(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    return np.linalg.qr(rng.normal(size=(dim, count)))[0].T


def powers(degrees: Sequence[int], ratio: float = 4, orthogonal: bool = False) -> Teacher:
    """Random unit directions, and weights of random sign whose sizes span `ratio`."""

    def draw(rng: np.random.Generator, dim: int) -> Function:
        count = len(degrees)
        rows = orthonormal(rng, count, dim) if orthogonal else rng.normal(size=(count, dim))
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        weights = rng.choice([-1, 1], count) * rng.permutation(np.geomspace(1, 1 / ratio, count))
        return lambda x: (x @ rows.T) ** np.array(degrees) @ weights

    return draw


def ridge(rank: int, degree: int) -> Teacher:
    """Orthonormal directions, and standard Gaussian coefficients."""

    def draw(rng: np.random.Generator, dim: int) -> Function:
        rows, table = orthonormal(rng, rank, dim), exponents(rank, degree)
        coefficients = rng.normal(size=len(table))
        return lambda x: np.prod((x @ rows.T)[:, None] ** table, axis=-1) @ coefficients

    return draw


def close_pair(gap: float, cancelling: bool) -> Teacher:
    def draw(rng: np.random.Generator, dim: int) -> Function:
        u, v, w = orthonormal(rng, 3, dim)
        weights = [1 / gap, -1 / gap, 1] if cancelling else [1, 1, 1]
        return lambda x: (x @ np.transpose([u, u + gap * v, w])) ** 4 @ weights

    return draw


def product(degree: int) -> Teacher:
    """The hard family's Q."""

    def draw(rng: np.random.Generator, dim: int) -> Function:
        hidden = rng.choice(dim, degree, replace=False)
        return lambda x: 4 + x[:, hidden].prod(axis=1)

    return draw


def teacher_of(family: Any) -> Teacher:
    if isinstance(family, rr.LowRank):
        return powers(family.degrees)
    return ridge(family.rank, family.degree)


@dataclasses.dataclass(frozen=True)
class Case:
    family: Any
    dim: int
    multiple: float = 2
    teacher: Teacher | None = None
    inputs: Inputs = lambda x, _: x
    label_scale: float = 1
    dtype: str = "float64"

    def trial(self, seed: int) -> Outcome:
        rng = np.random.default_rng(seed)
        teacher = (self.teacher or teacher_of(self.family))(rng, self.dim)
        count = round(self.multiple * self.family.dimension(self.dim))
        x = self.inputs(rng.normal(size=(count, self.dim)), rng).astype(self.dtype)
        y = (self.label_scale * teacher(x.astype(float))).astype(self.dtype)
        fit = rr.recover(jax.random.key(seed), self.family, x, y)
        fresh = x.mean(axis=0) + x.std(axis=0) * rng.normal(size=(5000, self.dim))
        truth = self.label_scale * teacher(fresh)
        error = np.linalg.norm(fit.model(fresh) - truth) / (np.linalg.norm(truth) or 1)
        ok = bool(fit.ok)
        return Outcome(
            ok and error < EXACT[self.dtype], ok, ok and not error < WRONG_ABOVE[self.dtype]
        )

    def run(self, trials: int) -> list[Outcome]:
        return [self.trial(seed) for seed in harness.seeds(trials)]

    def exact(self, trials: int) -> str:
        outcomes = self.run(trials)
        wrong = sum(outcome.wrong for outcome in outcomes)
        return share([it.exact for it in outcomes]) + (f", {wrong} wrong" if wrong else "")


def name(family: Any) -> str:
    if isinstance(family, rr.LowRank):
        return f"`LowRank({family.degrees})`"
    return f"`Ridge({family.rank}, {family.degree})`"


def few_samples(trials: int = 100) -> None:
    """Recover each family from twice as many samples as it has parameters."""
    print_header("Family", "d", "2D", "Exact and `ok`")
    degrees = (2, 2, 2, 2), (3, 3, 3, 3), (4, 4, 4, 4), (2, 3, 4, 4)
    cases = [Case(rr.LowRank(it), 32) for it in degrees]
    cases += [Case(rr.LowRank((3, 3)), 32), Case(rr.LowRank((4,)), 32)]
    cases += [Case(rr.LowRank((4, 4, 4, 4)), 8)]
    cases += [Case(rr.Ridge(rank, degree), 20) for rank in (2, 3) for degree in (2, 3)]
    for case in cases:
        count = case.family.default_samples(case.dim)
        print_row(name(case.family), case.dim, count, case.exact(trials))


def planners(trials: int = 200) -> None:
    """Recover the Q-functions that the planners' problems have, on their inputs."""

    def ball(radius: float) -> Inputs:
        def reshape(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            depth = rng.uniform(size=(len(x), 1)) ** (1 / x.shape[1])
            return radius * depth * x / np.linalg.norm(x, axis=1, keepdims=True)

        return reshape

    print_header("Family", "Teacher and inputs", "d", "n", "Exact and `ok`")
    for radius, ratio in ((1e-6, 10), (1e3, 1e4)):
        case = Case(rr.LowRank((4, 4, 4)), 32, 2, powers((4, 4, 4), ratio, True), ball(radius))
        what = f"Orthonormal, weights over a range of {ratio:g}; ball of radius {radius:g}"
        print_row(name(case.family), what, 32, "2D", case.exact(trials))
    for p in (2, 3):

        def cube(x: np.ndarray, rng: np.random.Generator, p: int = p) -> np.ndarray:
            return rng.uniform(0, p / x.shape[1], x.shape)

        case = Case(rr.Ridge(p, p), 24, p, product(p), cube)
        what = f"4 + a product of {p} coordinates; uniform on [0, {p}/d]"
        print_row(name(case.family), what, 24, f"{p}D", case.exact(trials))


def scale(trials: int = 3, dims: tuple[int, ...] = (64, 128, 256)) -> None:
    """Find the samples that are needed in high dimension."""
    three_terms = *(rr.LowRank((degree,) * 3) for degree in (2, 3, 4)), rr.Ridge(2, 3)
    samples_needed(three_terms, dims, trials)
    samples_needed([rr.LowRank((3,)), rr.LowRank((4,))], dims[-1:], max(trials, 10))


def samples_needed(families: Sequence[Any], dims: Sequence[int], trials: int) -> None:
    """The samples double until every trial is exact."""
    print_header("Family", *(f"d = {dim}" for dim in dims))
    for family in families:
        cells = []
        for dim in dims:
            results: list[str] = []
            for multiple in (2, 4, 8, 16):
                results.append(f"{multiple}D: {Case(family, dim, multiple).exact(trials)}")
                if results[-1].endswith(f" {trials}/{trials}"):
                    break
            cells.append("; ".join(results))
        print_row(name(family), *cells)


def stress(trials: int = 5) -> None:
    """Count the fits that are `ok`, and those wrongly so, on awkward teachers and inputs."""

    def near_d(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
        return x[np.arange(len(x)) % (len(x) // 2 + 2)]

    def dependent(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
        return np.column_stack([x[:, 1:], x[:, 1] - x[:, 2]])

    def either(**options: Any) -> tuple[dict[str, Any], ...]:
        return options, options

    def each(*teachers: Teacher) -> tuple[dict[str, Any], ...]:
        return tuple({"teacher": teacher} for teacher in teachers)

    rows = {
        "Gaussian inputs": either(),
        "Labels times 1e9": either(label_scale=1e9),
        "Labels times 1e-9": either(label_scale=1e-9),
        "Zero labels": either(label_scale=0),
        "Teacher of rank 2": each(powers((4, 4)), ridge(2, 3)),
        "Teacher of rank 4": each(powers((4,) * 4), ridge(4, 3)),
        "Teacher of the other degree": each(powers((3,) * 3), ridge(3, 4)),
        "Two terms 0.1 apart": each(close_pair(0.1, False)),
        "Two terms 0.001 apart": each(close_pair(1e-3, False)),
        "Two terms 0.1 apart, cancelling": each(close_pair(0.1, True)),
        "Two terms 0.001 apart, cancelling": each(close_pair(1e-3, True)),
        "D + 2 distinct inputs": either(inputs=near_d),
        "A dependent column": either(inputs=dependent),
        **{what: either(inputs=inputs) for what, inputs in INPUTS.items()},
    }
    families = rr.LowRank((4, 4, 4)), rr.Ridge(3, 3)
    print_header("`ok`", *(f"{name(it)}, {dtype}" for it in families for dtype in WRONG_ABOVE))
    everything = []
    for what, settings in rows.items():
        cases = zip(families, settings, strict=False)
        runs = [
            Case(it, 10, dtype=t, **more).run(trials) for it, more in cases for t in WRONG_ABOVE
        ]
        cells = [share([outcome.ok for outcome in run]) for run in runs]
        print_row(what, *cells, *[""] * (4 - len(cells)))
        everything += [outcome.wrong for run in runs for outcome in run]
    print(f"\nWrong and `ok`: {share(everything)}")


if __name__ == "__main__":
    harness.run(few_samples, planners, scale, stress, float64=True)
