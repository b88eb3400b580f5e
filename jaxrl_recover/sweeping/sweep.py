"""`sweep`: one function on any number of problems."""

import inspect
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxrl_recover._jax import raises_host_errors
from jaxrl_recover.inputs import as_count, as_flag, as_path
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.sweeping.ledger import Ledger, Stage
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Program, solve_chunk, trace

_MAX_CHUNK = 1024
# A chunk this small is not shrunk to fit a short sweep, which would cost a compilation.
_SMALL_CHUNK = 64
# A problem's working memory, in copies of its largest intermediate value.
_WORKING_COPIES = 8
_SHARE_OF_MEMORY = 0.5

# Few problems are left for the second pass, and those of a chunk wait for its slowest.
_RERUN_DIVISOR = 8


Keep = Callable[[np.ndarray, list[np.ndarray]], None]


def as_devices(devices: Any) -> list[Any]:
    if devices is None:
        return jax.local_devices()
    listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must list some of jax.local_devices(), got {devices!r}")
    if any(device.process_index != jax.process_index() for device in listed):
        raise ValueError("devices must belong to this process, as jax.local_devices() do")
    return list(dict.fromkeys(listed))


def chunk_size(asked: int | None, program: Program, problems: Problems, devices: list[Any]) -> int:
    """Sizes that are not asked for are powers of two, so that few are ever compiled."""
    share = 2 ** math.ceil(math.log2(max(1, problems.count / len(devices))))
    if asked is not None:
        return min(asked, max(share, _SMALL_CHUNK))
    # A CPU gains little from vmap, which compiles for longer and waits for the slowest problem.
    if devices[0].platform == "cpu":
        return 1
    held = sum(it.size * it.dtype.itemsize for it in (*problems.shapes_of_one(), *program.outputs))
    each = held + _WORKING_COPIES * program.operations.identity.largest
    fitting = max(1, min(_MAX_CHUNK, _SHARE_OF_MEMORY * min(map(_free_bytes, devices)) / each))
    return min(share, 2 ** math.floor(math.log2(fitting)))


def solve_in_chunks(
    program: Program,
    problems: Problems,
    indices: np.ndarray,
    size: int,
    devices: list[Any],
    keep: Keep,
) -> None:
    """Call `keep(indices, outputs)` on this thread, for each chunk as it ends."""
    chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
    devices = devices[: len(chunks)]
    constants = {device: jax.device_put(program.constants, device) for device in devices}
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def solve(chunk: np.ndarray, device: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        # A short chunk is filled with repeats, which take no longer than the originals.
        filled = np.resize(chunk, size)
        with jax.enable_x64(x64):  # A new thread does not inherit it.
            arrays = jax.device_put([array[filled] for array in problems.arrays], device)
            outputs = solve_chunk(program.operations, constants[device], arrays)
        return chunk, [np.asarray(output)[: len(chunk)] for output in outputs]

    if len(devices) == 1:
        for chunk in chunks:
            keep(*solve(chunk, devices[0]))
        return
    # Threads, since a loop on a GPU holds up the thread that started it.
    waiting, free = chunks[::-1], devices[::-1]
    running: dict[Future, Any] = {}
    with ThreadPoolExecutor(max(1, len(devices))) as pool:
        while waiting or running:
            while waiting and free:
                device = free.pop()
                running[pool.submit(solve, waiting.pop(), device)] = device
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                free.append(running.pop(future))
                keep(*future.result())


def _free_bytes(device: Any) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


@raises_host_errors
def sweep(
    key: jax.Array,
    function: Callable[..., Any],
    *arguments: Any,
    chunk: int | None = None,
    first_rounds: int | None = 2,
    devices: Sequence[Any] | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Call `function(key, *arguments)` on each problem, and stack the results as `vmap` would.

    It gives one `RecoveryWarning` if some results are not `ok`.

    Args:
        key: One key a problem, or a single one, which stands for `jax.random.split(key, count)`.
        function: `recover`, `plan`, or any pure JAX function of one problem whose result has
            `ok`, as an attribute or an entry. Give its settings by `functools.partial`.
        arguments: Arrays, pytrees of arrays and lists have one entry a problem, on their first
            axis. Anything else, such as a family or a number, is the same for all.
        chunk: The most problems that a device runs together, under `vmap`. None is 1 on a CPU,
            and elsewhere as many as fit. It is halved if the device runs out of memory.
        first_rounds: A chunk takes as long as its slowest problem. So if `function` has a
            parameter `search_rounds=None`, as `recover` and `plan` have, chunks first run with
            this in its place, and only what is not `ok` runs again in full. None is one pass.
        devices: The default is `jax.local_devices()`. Each takes the next chunk when it is free.
        progress: Show a progress bar.
        checkpoint: A file to keep the results in as they come. The same call resumes from it,
            with any `chunk` and `devices`.

    Example:
        >>> fits = sweep(jax.random.key(0), recover, TwoLayer(3), xs, ys)  # xs: (count, n, d)
        >>> fits.ok.mean()
    """
    if not callable(function):
        raise TypeError(f"function must be callable, such as rr.recover; got {function!r}")
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)
    chunk = None if chunk is None else as_count("chunk", chunk)
    first_rounds = None if first_rounds is None else as_count("first_rounds", first_rounds)
    devices, progress = as_devices(devices), as_flag("progress", progress)
    problems = Problems(key, arguments)
    full = trace(function, problems)
    size = chunk_size(chunk, full, problems, devices)
    ledger = Ledger(full, problems, path, partial(_solve_one, full, problems, size, devices))
    done = len(ledger.at(Stage.SOLVED, Stage.FAILED))
    bar = tqdm(
        desc="Sweep", total=problems.count, initial=done, unit="problem", disable=not progress
    )

    def run(program: Program, size: int, stages: tuple[Stage, ...], otherwise: Stage) -> int:
        """Solve the problems at `stages`, and return the chunk size that fitted."""

        def keep(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
            ledger.record(indices, outputs, otherwise)
            bar.update(np.count_nonzero(ledger.stages[indices] != Stage.UNFINISHED))

        while len(indices := ledger.at(*stages)):
            try:
                solve_in_chunks(program, problems, indices, size, devices, keep)
            except jax.errors.JaxRuntimeError as error:
                if size == 1 or "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                size //= 2
        return size

    try:
        if size > 1 and first_rounds is not None and _takes_search_rounds(function):
            capped = _trace_capped(function, first_rounds, problems, full)
            size = max(1, run(capped, size, (Stage.NEW,), Stage.UNFINISHED) // _RERUN_DIVISOR)
        run(full, size, (Stage.NEW, Stage.UNFINISHED), Stage.FAILED)
    finally:
        bar.close()
        ledger.write()
    if len(failed := ledger.at(Stage.FAILED)):
        message = f"{len(failed)} of {problems.count} results are not ok, first at {failed[0]}"
        warnings.warn(message, RecoveryWarning, stacklevel=3)
    return ledger.results()


def _solve_one(
    program: Program, problems: Problems, size: int, devices: list[Any], index: int
) -> list[np.ndarray]:
    found: list[np.ndarray] = []
    solve_in_chunks(
        program, problems, np.array([index]), size, devices, lambda _, leaves: found.extend(leaves)
    )
    return [np.asarray(leaf[0]) for leaf in found]


def _takes_search_rounds(function: Callable[..., Any]) -> bool:
    """One that the caller has set already, by `partial`, is left alone."""
    try:
        parameter = inspect.signature(function).parameters.get("search_rounds")
    except ValueError:
        return False
    return parameter is not None and parameter.default is None


def _trace_capped(
    function: Callable[..., Any], rounds: int, problems: Problems, full: Program
) -> Program:
    capped = trace(partial(function, search_rounds=rounds), problems)
    if jax.tree.leaves_with_path(capped.result) != jax.tree.leaves_with_path(full.result):
        raise ValueError(
            "function must return the same shapes and types whatever search_rounds is; got "
            f"{capped.result} with {rounds}, and {full.result} with None"
        )
    return capped
