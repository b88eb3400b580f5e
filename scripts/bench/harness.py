"""What every benchmark shares: its command line, seeds, timing, resumable results and tables.

    def speed(trials: int = 20) -> None:
        print_header("Exact", "Seconds")
        runs = [kept(f"speed/{seed}", cold, measure, seed) for seed in seeds(trials)]
        print_row(share([run["exact"] for run in runs]), runs[0]["seconds"])

    if __name__ == "__main__":
        run(speed)

Kept results outlive a change to the library. Delete `results/.progress` to measure them again.
"""

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import tyro

import jaxrl_recover as rr

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results"
PROGRESS = Path(os.environ.get("BENCH_PROGRESS", RESULTS / ".progress")).absolute()
FIRST_SEED = 1000  # The library was tuned on seeds below this, so reported figures start here.

Result = TypeVar("Result")


def run(*parts: Callable[..., None], packages: Sequence[str] = (), float64: bool = False) -> None:
    """Run a script from its command line, in which each argument of a part is a flag.

    Each of several parts is a subcommand, and with no subcommand they all run at their defaults.
    The first line printed states the machine, and the versions of JAX and of `packages`.
    """
    _configure(float64)
    print(machine(*packages), flush=True)
    if len(parts) == 1:
        tyro.cli(parts[0])
    elif sys.argv[1:]:
        named = {part.__name__.replace("_", "-"): part for part in parts}
        tyro.extras.subcommand_cli_from_dict(named)
    else:
        for part in parts:
            part()


def _configure(float64: bool, cache: bool = True) -> None:
    jax.config.update("jax_enable_x64", float64)
    warnings.simplefilter("ignore", rr.RecoveryWarning)  # The tables count the statuses.
    if not cache:
        jax.config.update("jax_enable_compilation_cache", False)


def machine(*packages: str) -> str:
    """Return one line with the device, the processor, and the versions of JAX and `packages`."""
    named = re.search(r"model name\s*: (.*)", _text_or_nothing("/proc/cpuinfo"))
    processor = f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", *packages))
    python = f"Python {platform.python_version()}"
    return ", ".join([jax.devices()[0].device_kind, processor, python, *versions])


def seeds(count: int, first: int = FIRST_SEED) -> range:
    """Return `count` seeds on which nothing was tuned."""
    return range(first, first + count)


class Cost(NamedTuple):
    """What one call took: time by the clock, time of all threads, and the programs compiled."""

    seconds: float
    core_seconds: float
    programs: list[str]


def measured(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> tuple[Result, Cost]:
    """Call the function, wait for the device, and return the result with its `Cost`."""
    with compilations() as programs:
        clock, core = time.perf_counter(), time.process_time()
        result = jax.block_until_ready(function(*args, **kwargs))
        return result, Cost(time.perf_counter() - clock, time.process_time() - core, programs)


def timed(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> tuple[Result, float]:
    """Call the function, wait for the device, and return the result with its seconds."""
    result, cost = measured(function, *args, **kwargs)
    return result, cost.seconds


def warm(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> tuple[Result, float]:
    """Return the result and the seconds of a second call, which has nothing to compile."""
    timed(function, *args, **kwargs)
    return timed(function, *args, **kwargs)


def cold(function: Callable[..., Result], /, *args: Any) -> Result:
    """Return `function(*args)` from a fresh process that has no compilation cache.

    The function must be defined at the top of a module, and times what it wants to.
    """
    settings = jax.config.jax_enable_x64, False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure, settings) as pool:
        return pool.submit(function, *args).result()


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """List the names of the programs that are compiled within the block."""
    names: list[str] = []

    def listen(event: str, seconds: float, fun_name: str = "", **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def peak_bytes() -> int:
    """Return the most memory that this process has held."""
    # On Linux, `getrusage` would start from the peak of the parent process.
    own = re.search(r"VmHWM:\s*(\d+) kB", _text_or_nothing("/proc/self/status"))
    return 1024 * int(own[1]) if own else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def kept(name: str | Path, function: Callable[..., Any], /, *args: Any) -> Any:
    """Return `function(*args)` as JSON's types, and call it only if no earlier run has.

    `name` must differ wherever the result may. It is a path within `PROGRESS`, or an absolute one.
    """
    path = PROGRESS / f"{name}.json"
    if not path.exists():
        write(path, json.dumps(function(*args), default=lambda array: np.asarray(array).tolist()))
    return json.loads(path.read_text())


def write(path: Path, text: str) -> None:
    """Replace a file in one step, so that a run that is stopped leaves no half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text)
    draft.replace(path)


def run_commands(
    commands: Mapping[Path, Sequence[str]], limit: float | None = None, **environment: str
) -> list[Path]:
    """Run `python -m` with each command whose file does not exist, and keep its output there.

    A command that fails, or takes over `limit` seconds, leaves a `.failed` file instead. Return
    those files.
    """
    options = {"cwd": ROOT, "env": os.environ | environment, "capture_output": True, "text": True}
    failed = []
    for path, command in commands.items():
        if path.exists():
            continue
        print(f"python -m {' '.join(command)}", flush=True)
        path.with_suffix(".failed").unlink(missing_ok=True)
        try:
            done = subprocess.run([sys.executable, "-m", *command], timeout=limit, **options)
            passed, output = not done.returncode, done.stdout + done.stderr * bool(done.returncode)
        except subprocess.TimeoutExpired:
            passed, output = False, f"It was stopped after {limit:g} s.\n"
        if not passed:
            failed.append(path := path.with_suffix(".failed"))
        write(path, output)
        print(output, flush=True)
    return failed


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells: Any) -> None:
    """Print one row of a Markdown table, as soon as it is known."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def share(flags: Sequence[Any]) -> str:
    """Return how many of the flags are true, as in "19/20"."""
    return f"{sum(map(bool, flags))}/{len(flags)}"


def _text_or_nothing(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""
