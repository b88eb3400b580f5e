"""One large recovery: its peak memory, whole and from chunks, and how its time grows."""

import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, speed

Part = Literal["whole", "chunks", "growth"]
ROWS_AT_ONCE = 256


def main(parts: tuple[Part, ...] = ("whole", "chunks", "growth"), trials: int = 5) -> None:
    """Standard ReLU teachers in float32. `chunks` writes a temporary file of 5.4 GB."""
    common.print_setting()
    titles = "Exact and `ok`", "Data, GB", "Peak memory, GB", "Seconds, compilation included"
    common.print_header("Inputs", "d", "k", "n", *titles)
    for part, arguments in (("whole", (2048, 8, 4)), ("chunks", (8192, 4, 5))):
        if part in parts:  # In a process of its own, whose peak is then this run's.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(memory, (part, *arguments))
    if "growth" in parts:
        growth(trials)


def memory(part: Part, dim: int, width: int, multiple: int) -> None:
    key, teacher_key, input_key = jax.random.split(jax.random.key(common.FIRST_SEED), 3)
    teacher, count = rr.envs.teacher(teacher_key, dim, width), multiple * dim * width
    with tempfile.TemporaryDirectory() as folder:
        if part == "whole":
            x = rr.Chunks.from_key(input_key, count, dim).map(lambda rows: rows)
        else:
            x = rr.Chunks.from_array(gaussian_file(Path(folder) / "x", count, dim))
        fit, seconds = common.timed(rr.recover, key, rr.TwoLayer(width), x, teacher(x))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    sizes = (f"{it / 1e9:.2f}" for it in (4 * count * dim, peak))
    title = "An array" if part == "whole" else "Chunks of a file"
    exact = common.share([is_exact(fit, teacher)])
    common.print_row(title, f"{dim:,}", width, f"{count:,}", exact, *sizes, f"{seconds:.0f}")


def gaussian_file(path: Path, count: int, dim: int) -> np.memmap:
    rng = np.random.default_rng(common.FIRST_SEED)
    with path.open("wb") as file:
        for start in range(0, count, ROWS_AT_ONCE):
            rng.standard_normal((min(ROWS_AT_ONCE, count - start), dim), "float32").tofile(file)
    return np.memmap(path, "float32", "r", shape=(count, dim))


def growth(trials: int, dim: int = 200, width: int = 8) -> None:
    common.print_header(
        "d", "n", "Exact and `ok`", "Median seconds, warm", "Over the first row", "In gradients"
    )
    sizes = (dim, 4), (dim, 40), (10 * dim, 4)
    shapes = [(size, multiple * size * width) for size, multiple in sizes]

    def run(seed: int, size: int, count: int) -> tuple[bool, float, float]:
        key, teacher, x, y = common.sample_teacher(seed, size, width, count, "float32")
        fit, seconds = common.timed(rr.recover, key, rr.TwoLayer(width), x, y)
        return is_exact(fit, teacher), seconds, seconds / speed.gradient_seconds(x, y, width)

    # Seed 0 compiles. The sizes take turns, so that a slow spell of the machine hits all.
    seeds = [0, *range(common.FIRST_SEED, common.FIRST_SEED + trials)]
    exact, seconds, work = np.transpose(
        [[run(seed, *shape) for shape in shapes] for seed in seeds][1:]
    )
    medians = np.median(seconds, axis=1)
    for (size, count), flags, median, spent in zip(shapes, exact, medians, work, strict=True):
        times = f"{median:.3f}", f"{median / medians[0]:.1f}", f"{np.median(spent):.0f}"
        common.print_row(f"{size:,}", f"{count:,}", common.share(flags), *times)


def is_exact(fit: rr.Fit, teacher: rr.Network) -> bool:
    error = rr.parameter_error(fit.model, teacher)
    return bool(fit.ok & (error < common.EXACT_WEIGHT_ERROR["float32"]))


if __name__ == "__main__":
    tyro.cli(main)
