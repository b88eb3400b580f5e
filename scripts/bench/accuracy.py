"""How many samples each method needs, and how close it gets."""

import warnings
from typing import Any

import jax
import numpy as np
import tyro
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

import jaxrl_recover as rr
from scripts.bench import common


def main(trials: int = 20) -> None:
    """Recover standard teachers, and a network that scikit-learn trained."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting("scikit-learn")
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)

    common.print_header("d", "k", "n", "Float type", "Exact", "Marked `ok`", "Median weight error")
    for dim, width in ((20, 5), (100, 5), (50, 10)):
        for dtype, exact in common.EXACT_WEIGHT_ERROR.items():
            for multiple in (3, 2):
                errors, ok = weight_errors(seeds, dim, width, multiple * dim * width, dtype)
                shares = common.share(errors < exact), common.share(ok)
                common.print_row(dim, width, f"{multiple}dk", dtype, *shares, median(errors))

    common.print_header("Activation", "d", "k", "n", "Method", "Exact", "Median weight error")
    for activation, dim, width, count, name, options in (
        ("squared_relu", 10, 3, 500_000, "Algorithm 7", {"method": "paper", "noisy": True}),
        ("squared_relu", 10, 3, 500_000, "Algorithm 8", {"method": "paper"}),
        ("squared_relu", 10, 3, 500_000, '`"moments"`', {"method": "moments"}),
        ("relu", 20, 5, 100_000, "Algorithm 7", {"method": "paper", "noisy": True}),
        ("relu", 20, 5, 100_000, '`"moments"`', {"method": "moments"}),
    ):
        errors, _ = weight_errors(seeds, dim, width, count, "float64", activation, **options)
        exact_share = common.share(errors < common.EXACT_WEIGHT_ERROR["float64"])
        common.print_row(activation, dim, width, f"{count:,}", name, exact_share, median(errors))

    gaps, ok = np.transpose([digits_gap(seed) for seed in seeds])
    common.print_header("Agrees to 1e-8", "Marked `ok`", "Largest gap on the 1,797 images")
    common.print_row(common.share(gaps < 1e-8), common.share(ok), f"{gaps.max():.1e}")


def weight_errors(
    seeds: range,
    dim: int,
    width: int,
    count: int,
    dtype: str,
    activation: Any = "relu",
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    results = []
    for seed in seeds:
        key, teacher, x, y = common.sample_teacher(
            seed, dim, width, count, dtype, activation=activation
        )
        fit = rr.recover(key, rr.TwoLayer(width, activation), x, y, **options)
        results.append((rr.parameter_error(fit.model, teacher), fit.ok))
    return tuple(np.transpose(results))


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


def median(errors: np.ndarray) -> str:
    return f"{np.median(errors):.2g}"


if __name__ == "__main__":
    tyro.cli(main)
