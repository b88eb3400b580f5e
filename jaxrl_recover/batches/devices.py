"""Sizing chunks, and handing them to whichever device is free."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np

from jaxrl_recover.batches.problems import Problems
from jaxrl_recover.batches.program import Program, solve_chunk

_MAX_CHUNK = 1024
# A chunk this small is not shrunk to fit a short sweep, which would cost a compilation.
_SMALL_CHUNK = 64
# A problem's working memory, in copies of its largest intermediate value.
_WORKING_COPIES = 8
_SHARE_OF_MEMORY = 0.5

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
