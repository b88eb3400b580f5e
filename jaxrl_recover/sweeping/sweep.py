"""`sweep`: one function on any number of problems."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from tqdm import tqdm

from jaxrl_recover._jax import PyTree, raises_host_errors
from jaxrl_recover.inputs import as_count, as_flag
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.sweeping.ledger import Ledger, Stage
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Device, Program, chunk_size, solve_in_chunks, trace

# Few problems are left for the second pass, and those of a chunk wait for its slowest.
_RERUN_DIVISOR = 8


@raises_host_errors
def sweep(
    key: jax.Array,
    function: Callable[..., PyTree],
    *arguments: object,
    chunk: int | None = None,
    first_rounds: int | None = 2,
    devices: Sequence[Device] | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> PyTree:
    """Call `function(key, *arguments)` on each problem, and stack the results as `vmap` would.

    It gives one `RecoveryWarning` if some results are not `ok`.

    Args:
        key: One key a problem, or a single one, which stands for `jax.random.split(key, count)`.
        function: `recover`, `plan`, or any pure JAX function of one problem whose result has
            `ok`, as an attribute or an entry. Give its settings by `functools.partial`. It may
            also call `solve`, with a `width` and `samples`, and problems then run singly.
        arguments: Arrays, pytrees of arrays and lists have one entry a problem, on their first
            axis. Anything else, such as a family or a number, is the same for all.
        chunk: The most problems that a device runs together, under `vmap`. None is 1 on a CPU,
            and elsewhere as many as fit. It is halved if the device runs out of memory.
            Problems run singly if they call the host or use "rbg" keys, since `vmap` would mix
            their random draws.
        first_rounds: A chunk takes as long as its slowest problem. So if `function` has a
            parameter `search_rounds=None`, as `recover` and `plan` have, chunks first run with
            this in its place, and only what is not `ok` runs again in full. None is one pass.
        devices: The default is `jax.local_devices()`. Each takes the next chunk when it is free.
        progress: Show a progress bar.
        checkpoint: A file to keep the results in as they come. The same call resumes from it,
            with any `chunk` and `devices`, and under later releases.

    Examples:
        >>> xs = jax.random.normal(key, (3, 80, 4))
        >>> fits = rr.sweep(key, rr.recover, rr.Polynomial(2), xs, xs[..., 0] * xs[..., 1])
        >>> fits.ok.tolist()
        [True, True, True]
    """
    if not callable(function):
        raise TypeError(f"function must be callable, such as rr.recover; got {function!r}")
    store = Checkpoint(checkpoint, "sweep checkpoint")
    chunk = None if chunk is None else as_count("chunk", chunk)
    first_rounds = None if first_rounds is None else as_count("first_rounds", first_rounds)
    devices, progress = _as_devices(devices), as_flag("progress", progress)
    problems = Problems(key, arguments)
    full = trace(function, problems)
    size = chunk_size(chunk, full, problems, devices)
    ledger = Ledger(full, problems, store, partial(solve_in_chunks, full, problems, size, devices))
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
                solve_in_chunks(program, problems, size, devices, indices, keep)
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


def _as_devices(devices: object) -> list[Device]:
    if devices is None:
        return jax.local_devices()
    listed: list[Device] = [*devices] if isinstance(devices, Sequence | np.ndarray) else [devices]
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must list some of jax.local_devices(), got {devices!r}")
    if any(device.process_index != jax.process_index() for device in listed):
        raise ValueError("devices must belong to this process, as jax.local_devices() do")
    return list(dict.fromkeys(listed))


def _takes_search_rounds(function: Callable[..., PyTree]) -> bool:
    """One that the caller has set already, by `partial`, is left alone."""
    try:
        parameter = inspect.signature(function).parameters.get("search_rounds")
    except ValueError:
        return False
    return parameter is not None and parameter.default is None


def _trace_capped(
    function: Callable[..., PyTree], rounds: int, problems: Problems, full: Program
) -> Program:
    capped = trace(partial(function, search_rounds=rounds), problems)
    if jax.tree.leaves_with_path(capped.result) != jax.tree.leaves_with_path(full.result):
        raise ValueError(
            "function must return the same shapes and types whatever search_rounds is; got "
            f"{capped.result} with {rounds}, and {full.result} with None"
        )
    return capped
