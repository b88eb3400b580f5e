"""What the benchmarks share: seeded problems, timing and printing."""

import contextlib
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import jaxrl_recover as rr

# The library was tuned on seeds below this, so reported figures start here.
FIRST_SEED = 1000
EXACT_WEIGHT_ERROR = {"float64": 1e-8, "float32": 1e-4}
# A model that is `ok` must have a relative error on fresh inputs within this.
WRONG_ABOVE = {"float64": 1e-6, "float32": 1e-3}


def sample_teacher(
    seed: int, dim: int, width: int, count: int, dtype: str, **options: Any
) -> tuple[jax.Array, rr.Network, jax.Array, jax.Array]:
    """A learner's key, a standard teacher, and its Gaussian samples."""
    key, teacher_key, input_key = jax.random.split(jax.random.key(seed), 3)
    teacher = rr.envs.teacher(teacher_key, dim, width, dtype=dtype, **options)
    x = jax.random.normal(input_key, (count, dim), dtype)
    return key, teacher, x, jax.block_until_ready(teacher(x))


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return result, time.perf_counter() - started


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """List the names of the programs that are compiled within it."""
    names: list[str] = []

    def listen(event: str, seconds: float, fun_name: str = "", **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def print_setting(*packages: str) -> None:
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("jax", *packages)
    )
    hardware = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores of {_processor()}"
    print(f"{hardware}, Python {platform.python_version()}, {versions}")


def _processor() -> str:
    path = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return named[1] if named else platform.machine()


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def share(flags: Sequence[Any]) -> str:
    return f"{sum(map(bool, flags))}/{len(flags)}"
