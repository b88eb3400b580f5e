"""Many small recoveries: `sweep` beside a Python loop, and chunks with one pass and with two."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common


def main(count: int = 256, dim: int = 32, width: int = 4, chunk: int = 64, trials: int = 5) -> None:
    """Time warm float32 recovery of standard ReLU teachers from 4dk samples.

    The methods take turns within each trial. `chunk` 0 skips the rows that set it.
    """
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    sizes = {"dim": dim, "width": width, "count": 4 * dim * width, "dtype": "float32"}
    seeds = common.FIRST_SEED + jnp.arange(count)
    keys, teachers, xs, ys = jax.jit(jax.vmap(partial(common.sample_teacher, **sizes)))(seeds)
    family = rr.TwoLayer(width)
    # The loop is timed neither for slicing its problems nor for stacking its fits.
    singles = list(zip(keys, xs, ys, strict=True))
    sweep = partial(rr.sweep, keys, rr.recover, family, xs, ys)
    methods: dict[str, Callable] = {
        "Python loop over `rr.recover`": lambda: [rr.recover(k, family, *xy) for k, *xy in singles],
        "`rr.sweep`": sweep,
    }
    if chunk:
        methods[f"`chunk={chunk}`"] = partial(sweep, chunk=chunk)
        methods[f"`chunk={chunk}, first_rounds=None`"] = partial(
            sweep, chunk=chunk, first_rounds=None
        )

    first = {name: common.timed(method) for name, method in methods.items()}
    times = np.array([[_seconds(method) for method in methods.values()] for _ in range(trials)])
    common.print_header(
        "Method",
        "Exact",
        "Marked `ok`",
        "Median ms a problem",
        "Range",
        "CPU ms a problem",
        "First call, seconds",
    )
    for (name, (fits, cold)), (wall, cpu) in zip(
        first.items(), 1000 * times.transpose(1, 2, 0) / count, strict=True
    ):
        if isinstance(fits, list):
            fits = jax.tree.map(lambda *leaves: np.stack(leaves), *fits)
        errors = jax.vmap(rr.parameter_error)(fits.model, teachers)
        common.print_row(
            name,
            common.share(np.asarray(errors) < common.EXACT_WEIGHT_ERROR["float32"]),
            common.share(np.asarray(fits.ok)),
            f"{np.median(wall):.2f}",
            f"{wall.min():.2f} to {wall.max():.2f}",
            f"{np.median(cpu):.2f}",
            f"{cold:.1f}",
        )


def _seconds(method: Callable) -> tuple[float, float]:
    """By the clock, and of this process's CPU time."""
    started = time.process_time()
    return common.timed(method)[1], time.process_time() - started


if __name__ == "__main__":
    tyro.cli(main)
