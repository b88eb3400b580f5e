"""Exact recovery of standard teachers: from few samples, and across activations and inputs."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import print_header, print_row, share
from scripts.bench.teachers import EXACT_WEIGHT_ERROR, is_exact, sample_teacher

ACTIVATIONS = ("relu", "squared_relu", "abs", rr.leaky_relu(0.2), *map(rr.monomial, (2, 3, 4)))
Reshape = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Makes inputs of another kind from standard Gaussian ones."""


def correlated(x: np.ndarray, _: np.random.Generator) -> np.ndarray:
    lags = np.abs(np.subtract.outer(*[np.arange(x.shape[1])] * 2))
    return x @ np.linalg.cholesky(0.9**lags).T


INPUTS: dict[str, Reshape] = {
    "Shifted by 0.5 in each column": lambda x, _: x + 0.5,
    "Shifted by 1 in each column": lambda x, _: x + 1,
    "Correlated, 0.9 between neighbours": correlated,
    "Column scales from 0.03 to 30": lambda x, _: x * np.logspace(-1.5, 1.5, x.shape[1]),
    "Uniform on [-1, 1]": lambda x, rng: rng.uniform(-1, 1, x.shape),
    "Student t, 3 degrees of freedom": lambda x, rng: (
        x / np.sqrt(rng.chisquare(3, (len(x), 1)) / 3)
    ),
}


def samples(
    trials: int = 20, sizes: tuple[tuple[int, int], ...] = ((20, 5), (100, 5), (50, 10))
) -> None:
    """Recover ReLU teachers of each (d, k) from 3dk and 2dk samples, in both float types."""
    print_header("d", "k", "n", "Float type", "Exact", "Marked `ok`", "Median weight error")
    for (dim, width), dtype, multiple in itertools.product(sizes, EXACT_WEIGHT_ERROR, (3, 2)):
        rows = []
        for seed in harness.seeds(trials):
            key, teacher, x, y = sample_teacher(seed, dim, width, multiple * dim * width, dtype)
            fit = rr.recover(key, rr.TwoLayer(width), x, y)
            rows.append((rr.parameter_error(fit.model, teacher), fit.ok))
        errors, ok = np.transpose(rows)
        shares = share(errors < EXACT_WEIGHT_ERROR[dtype]), share(ok)
        print_row(dim, width, f"{multiple}dk", dtype, *shares, f"{np.median(errors):.2g}")


def coverage(trials: int = 20) -> None:
    """Recover teachers with d = 20 and k = 5, for each activation and each kind of inputs."""
    seeds = harness.seeds(trials)

    def report(name: str, multiple: int, **options: Any) -> None:
        exact, enough = np.transpose([trial(seed, multiple, **options) for seed in seeds])
        print_row(name, f"{multiple}dk", share(exact), share(enough))

    print_header("Case, k = 5", "n", "Exact and `ok`", "Every kink has d samples a side")
    for activation in ACTIVATIONS:
        report(f"`{activation}`", 6, activation=activation)
    report("ReLU, kappa = 30", 10, kappa=30)
    for name, reshape in INPUTS.items():
        report(name, 6, reshape=reshape)


def widths(trials: int = 20, widest: int = 8) -> None:
    """Count how often `select` finds a teacher's width, at d = 20."""
    seeds, tried = harness.seeds(trials), range(1, widest + 1)
    print_header("`select` finds the width", *(f"k = {k}" for k in tried))
    for name, count, sigma in (("1,000 exact", 1000, 0), ("10,000, sigma = 0.1", 10_000, 0.1)):
        found = [[selects_width(seed, k, count, sigma) for seed in seeds] for k in tried]
        print_row(name, *map(share, found))


def digits(trials: int = 20) -> None:
    """Recover a network that scikit-learn trained on its digits."""
    gaps, ok = np.transpose([digits_gap(seed) for seed in harness.seeds(trials)])
    print_header("Agrees to 1e-8", "Marked `ok`", "Largest gap on the 1,797 images")
    print_row(share(gaps < 1e-8), share(ok), f"{gaps.max():.1e}")


def trial(
    seed: int,
    multiple: int,
    reshape: Reshape | None = None,
    dim: int = 20,
    width: int = 5,
    **options: Any,
) -> tuple[bool, bool]:
    """Return whether the fit is exact and `ok`, and whether each kink has d samples a side."""
    key, teacher, x, _ = sample_teacher(
        seed, dim, width, multiple * dim * width, "float64", **options
    )
    x = x if reshape is None else reshape(np.asarray(x), np.random.default_rng(seed))
    fit = rr.recover(key, rr.TwoLayer(width, teacher.activation), x, teacher(x))
    exact = bool(fit.ok) and is_exact(fit.model, teacher)
    on = np.sum(teacher.preactivations(x) > 0, axis=0)
    return exact, bool(np.all((on >= dim) & (len(x) - on >= dim)))


def selects_width(seed: int, width: int, count: int, sigma: float) -> bool:
    key, _, x, y = sample_teacher(seed, 20, width, count, "float64")
    y = y + sigma * np.random.default_rng(seed).normal(size=count)
    family, fit = rr.select(key, map(rr.TwoLayer, range(1, 11)), x, y, noisy=sigma > 0)
    return bool(fit.ok) and family == rr.TwoLayer(width)


def train_on_digits(seed: int, width: int) -> tuple[np.ndarray, MLPRegressor]:
    images, digits = load_digits(return_X_y=True)
    images = images / 16
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        trained = MLPRegressor(hidden_layer_sizes=(width,), max_iter=500, random_state=seed)
        trained.fit(images, digits)
    return images, trained


def digits_gap(seed: int, width: int = 8) -> tuple[float, bool]:
    """Recover from 10dk Gaussian queries, and compare on the images."""
    images, trained = train_on_digits(seed, width)
    dim = images.shape[1]
    x = np.random.default_rng(seed).normal(size=(10 * dim * width, dim))
    fit = rr.recover(jax.random.key(seed), rr.TwoLayer(width, bias=True), x, trained.predict(x))
    return np.max(np.abs(fit.model(images) - trained.predict(images))), bool(fit.ok)


if __name__ == "__main__":
    harness.run(samples, coverage, widths, digits, packages=("scikit-learn",), float64=True)
