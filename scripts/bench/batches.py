"""Many small recoveries: `sweep` beside a Python loop, and beside vmapped optimisers."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, speed


def main(
    count: int = 256,
    dim: int = 32,
    width: int = 4,
    chunks: tuple[int, ...] = (16,),
    trials: int = 5,
    optimisers: tuple[str, ...] = ("optax L-BFGS",),
    peer_chunks: tuple[int, ...] = (4, 16, 64),
    loop: bool = True,
) -> None:
    """Time warm float32 recovery of standard ReLU teachers from 4dk samples.

    The methods take turns within each trial. A peer is tuned on other problems, one at a time,
    and then gets a row for each of `peer_chunks`.
    """
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    sizes = {"dim": dim, "width": width, "count": 4 * dim * width, "dtype": "float32"}
    seeds = common.FIRST_SEED + jnp.arange(count)
    keys, teachers, xs, ys = jax.jit(jax.vmap(partial(common.sample_teacher, **sizes)))(seeds)
    family = rr.TwoLayer(width)
    # The loop is timed neither for slicing its problems nor for stacking its fits.
    singles = list(zip(keys, xs, ys, strict=True)) if loop else []
    sweep = partial(rr.sweep, keys, rr.recover, family, xs, ys)
    methods: dict[str, Callable] = {
        "Python loop over `rr.recover`": lambda: [rr.recover(k, family, *xy) for k, *xy in singles],
        "`rr.sweep`": sweep,
    }
    methods = dict(list(methods.items())[not loop :])
    methods |= {f"`rr.sweep`, `chunk={it}`": partial(sweep, chunk=it) for it in chunks}
    for optimiser in optimisers:
        print(peer := speed.tuned(optimiser, dim, width, 24), flush=True)
        for chunk in peer_chunks:
            name = f"{optimiser}, vmapped by {chunk}"
            methods[name] = partial(peer.batched, keys, width, xs, ys, chunk)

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
        errors = jax.vmap(rr.parameter_error)(getattr(fits, "model", fits), teachers)
        common.print_row(
            name,
            common.share(np.asarray(errors) < common.EXACT_WEIGHT_ERROR["float32"]),
            common.share(np.asarray(fits.ok)) if isinstance(fits, rr.Fit) else "",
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
