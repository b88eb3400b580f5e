"""Recovery from noisy labels: efficiency, intervals and outliers."""

from collections.abc import Callable

import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import print_header, print_row, share
from scripts.bench.teachers import sample_teacher

Deviation = Callable[[np.ndarray], np.ndarray]
UNEVEN: dict[str, Deviation] = {
    "0.1 exp(x_1)": lambda x: 0.1 * np.exp(x[:, 0]),
    "0.02 + 0.2 abs(u.x)": lambda x: 0.02 + 0.2 * np.abs(x.sum(axis=1)) / x.shape[1] ** 0.5,
    "0.1 (mean of x_i^2)^4": lambda x: 0.1 * np.mean(x**2, axis=1) ** 4,
}


def main(trials: int = 20) -> None:
    """Standard ReLU teachers with d = 50 and k = 5, in float64."""
    seeds = harness.seeds(trials)

    def report(name: str, deviation: Deviation, count: int, **options: bool | float) -> float:
        errors, bounds, covered, ok = np.transpose(
            [trial(seed, count, deviation, **options) for seed in seeds]
        )
        error, ratio = np.median(errors), np.median(errors / bounds)
        cells = f"{error:.4f}", f"{ratio:.2f}", f"{covered.mean():.1%}", share(ok)
        print_row(name, f"{count:,}", *cells)
        return error

    print_header("Noise", "n", "Weight error", "Over Cramer-Rao", "95% cover", "`ok`")
    counts = (5000, 20_000, 80_000)
    errors = [report("0.1", constant(0.1), count) for count in counts]
    report("1", constant(1), 20_000)
    for name, deviation in UNEVEN.items():
        report(name, deviation, 5000)
    report("0.1, `robust=True`", constant(0.1), 5000, robust=True)
    report("0.1 and 5% outliers, `robust=True`", constant(0.1), 5000, robust=True, outliers=0.05)
    report("0.1 and 5% outliers", constant(0.1), 5000, outliers=0.05)
    print(f"\nThe error falls as n^{np.polyfit(np.log(counts), np.log(errors), 1)[0]:.2f}")


def constant(sigma: float) -> Deviation:
    return lambda x: np.full(len(x), sigma)


def cramer_rao(teacher: rr.Network, x: np.ndarray, deviations: np.ndarray) -> float:
    """The least relative weight error, for a ReLU teacher with no biases."""
    w = np.asarray(teacher.w)
    scores = ((x @ w.T > 0)[:, :, None] * x[:, None]).reshape(len(x), -1) / deviations[:, None]
    return np.sqrt(np.trace(np.linalg.inv(scores.T @ scores))) / np.linalg.norm(w)


def trial(
    seed: int,
    count: int,
    deviation: Deviation,
    *,
    robust: bool = False,
    outliers: float = 0.0,
    dim: int = 50,
    width: int = 5,
) -> tuple[float, float, float, bool]:
    """The weight error, its Cramer-Rao value, the intervals' coverage, and whether it was ok."""
    key, teacher, x, clean = sample_teacher(seed, dim, width, count, "float64")
    rng, x = np.random.default_rng(seed), np.asarray(x)
    y = clean + deviation(x) * rng.normal(size=count)
    y += np.where(rng.random(count) < outliers, rng.normal(30, 50, count), 0)
    fit = rr.recover(key, rr.TwoLayer(width), x, y, noisy=True, robust=robust)

    bound = cramer_rao(teacher, x, deviation(x))
    fresh = rng.normal(size=(2000, dim))
    covered = np.abs(fit.model(fresh) - teacher(fresh)) <= 1.96 * fit.stderr(fresh)
    return float(rr.parameter_error(fit.model, teacher)), bound, float(covered.mean()), bool(fit.ok)


if __name__ == "__main__":
    harness.run(main, float64=True)
