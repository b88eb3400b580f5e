"""Weight errors on standard teachers, by each way of recovering them."""

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.bench.teachers import EXACT_WEIGHT_ERROR, sample_teacher

EXACT = EXACT_WEIGHT_ERROR["float64"]
NAMES = {
    "algorithm_7": "Algorithm 7",
    "algorithm_8": "Algorithm 8",
    "moments": '`"moments"`',
    "tensor": '`"tensor"`',
    "auto": '`"auto"`',
    "random_start": "One random start",
}


def weight_errors(
    method: str,
    dim: int,
    width: int,
    count: int,
    seeds: range,
    activation: str = "relu",
    kappa: float = 2.0,
    noise: float = 0.0,
) -> list[jax.Array]:
    family, errors = rr.TwoLayer(width, activation), []
    for seed in seeds:
        key, teacher, x, y = sample_teacher(
            seed, dim, width, count, "float64", activation=activation, kappa=kappa
        )
        y += noise * np.random.default_rng(seed).normal(size=count)
        errors.append(rr.parameter_error(estimate(method, key, family, x, y, noise > 0), teacher))
    return errors


def estimate(
    method: str, key: jax.Array, family: rr.TwoLayer, x: jax.Array, y: jax.Array, noisy: bool
) -> rr.Network:
    if method == "random_start":
        return _refine_both_layers(family.init(key, x, y), x, y)
    if method.startswith("algorithm"):
        method, noisy = "paper", method == "algorithm_7"
    return rr.recover(key, family, x, y, method=method, noisy=noisy).model


@jax.jit
def _refine_both_layers(start: rr.Network, x: jax.Array, y: jax.Array) -> rr.Network:
    return rr.numerics.least_squares(
        lambda network: (network(x) - y) / len(y) ** 0.5, start, target=1e-14, max_linear_steps=30
    ).params
