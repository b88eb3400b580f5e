"""Exact recovery across activations and kinds of input, and the choice of width."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common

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


def main(trials: int = 20) -> None:
    """Standard teachers with d = 20, in float64."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)

    def report(name: str, multiple: int, **options: Any) -> None:
        exact, enough = np.transpose([trial(seed, multiple, **options) for seed in seeds])
        common.print_row(name, f"{multiple}dk", common.share(exact), common.share(enough))

    common.print_header("Case, k = 5", "n", "Exact and `ok`", "Every kink has d samples a side")
    for activation in ACTIVATIONS:
        report(f"`{activation}`", 6, activation=activation)
    report("ReLU, kappa = 30", 10, kappa=30)
    for name, reshape in INPUTS.items():
        report(name, 6, reshape=reshape)

    common.print_header("`select` finds the width", *(f"k = {k}" for k in range(1, 9)))
    for name, count, sigma in (("1,000 exact", 1000, 0), ("10,000, sigma = 0.1", 10_000, 0.1)):
        found = [[selects_width(seed, k, count, sigma) for seed in seeds] for k in range(1, 9)]
        common.print_row(name, *map(common.share, found))


def trial(
    seed: int,
    multiple: int,
    reshape: Reshape | None = None,
    dim: int = 20,
    width: int = 5,
    **options: Any,
) -> tuple[bool, bool]:
    key, teacher, x, _ = common.sample_teacher(
        seed, dim, width, multiple * dim * width, "float64", **options
    )
    x = x if reshape is None else reshape(np.asarray(x), np.random.default_rng(seed))
    fit = rr.recover(key, rr.TwoLayer(width, teacher.activation), x, teacher(x))
    exact = rr.parameter_error(fit.model, teacher) < common.EXACT_WEIGHT_ERROR["float64"]
    on = np.sum(teacher.preactivations(x) > 0, axis=0)
    return bool(exact & fit.ok), bool(np.all((on >= dim) & (len(x) - on >= dim)))


def selects_width(seed: int, width: int, count: int, sigma: float) -> bool:
    key, _, x, y = common.sample_teacher(seed, 20, width, count, "float64")
    y = y + sigma * np.random.default_rng(seed).normal(size=count)
    family, fit = rr.select(key, map(rr.TwoLayer, range(1, 11)), x, y, noisy=sigma > 0)
    return bool(fit.ok) and family == rr.TwoLayer(width)


if __name__ == "__main__":
    tyro.cli(main)
