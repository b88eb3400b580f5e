"""Sizes that call for a GPU: one large recovery, and many small ones under `vmap`."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common

Problem = tuple[jax.Array, rr.Network, jax.Array, jax.Array]


def main(
    dim: int = 4096,
    width: int = 16,
    trials: int = 5,
    batch: int = 1024,
    batch_dim: int = 128,
    batch_width: int = 4,
    batch_trials: int = 3,
    on_cpu: bool = False,
) -> None:
    """Time float32 recovery of standard ReLU teachers from 4dk samples. 0 trials skips a row."""
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    if jax.default_backend() == "cpu" and not on_cpu:
        print("These sizes are for a GPU, and there is none. Pass --on-cpu to run them anyway.")
        return
    common.print_header(
        "Problems a call",
        "d",
        "k",
        "n",
        "Exact",
        "Marked `ok`",
        "Median seconds a call",
        "Range",
        "Compile seconds",
    )
    if trials:
        report(dim, width, trials)
    if batch_trials:
        report(batch_dim, batch_width, batch_trials, batch)


def report(dim: int, width: int, trials: int, batch: int | None = None) -> None:
    """Print one row. Every timed call gets new problems, which are on the device already."""
    count = 4 * dim * width

    def batched(function: Callable) -> Callable:
        return function if batch is None else jax.jit(jax.vmap(function))

    @batched
    def sample(seed: jax.Array) -> Problem:
        return common.sample_teacher(seed, dim, width, count, "float32")

    @batched
    def recover(key: jax.Array, x: jax.Array, y: jax.Array) -> rr.Fit:
        return rr.recover(key, rr.TwoLayer(width), x, y)

    parameter_error = batched(rr.parameter_error)

    def run(trial: int) -> tuple[float, jax.Array, jax.Array]:
        index = trial if batch is None else trial * batch + jnp.arange(batch)
        key, teacher, x, y = jax.block_until_ready(sample(common.FIRST_SEED + index))
        fit, seconds = common.timed(recover, key, x, y)
        exact = parameter_error(fit.model, teacher) < common.EXACT_WEIGHT_ERROR["float32"]
        return seconds, exact, fit.ok

    cold = run(0)[0]
    seconds, exact, ok = zip(*map(run, range(trials)), strict=True)
    shares = common.share(np.ravel(exact)), common.share(np.ravel(ok))
    times = f"{np.median(seconds):.3f}", f"{min(seconds):.3f} to {max(seconds):.3f}"
    compiling = f"{cold - seconds[0]:.1f}"
    common.print_row(f"{batch or 1:,}", dim, width, f"{count:,}", *shares, *times, compiling)


if __name__ == "__main__":
    tyro.cli(main)
