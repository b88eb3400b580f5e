"""`sweep`: one function on any number of problems."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from tqdm import tqdm

from jaxrl_recover._device import Device, default_device, is_cpu, is_out_of_memory
from jaxrl_recover._jax import PyTree, one_blas_thread, raises_host_errors
from jaxrl_recover._warnings import warn
from jaxrl_recover.inputs import as_count, as_flag
from jaxrl_recover.solving.swept import Call
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity
from jaxrl_recover.sweeping.device_results import DeviceResults, Stage
from jaxrl_recover.sweeping.host_results import HostResults, first_solve
from jaxrl_recover.sweeping.lockstep import Lockstep
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Program, chunk_size, solve_in_chunks, trace
from jaxrl_recover.sweeping.workers import Workers, in_chunks

# Few problems are left for the second pass, and those of a chunk wait for its slowest.
_RERUN_DIVISOR = 8
# The default chunks of `solve`. On a CPU, a larger one is no faster, and waits for more stragglers.
_SOLVES_ON_CPU, _SOLVES_ON_ACCELERATOR = 8, 32

_Work = Callable[[np.ndarray, Callable[[int], object]], None]
"""Solves the problems with these numbers, and counts them as they end."""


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
            also call `solve`, and then runs on the host with each problem's values.
        arguments: Arrays, pytrees of arrays and lists have one entry a problem, on their first
            axis. Anything else, such as a family or a number, is the same for all.
        chunk: The most problems that a device runs together, under `vmap`. None is 1 on a CPU,
            and elsewhere as many as fit. It is halved if the device runs out of memory.
            Problems run singly if they call the host or use "rbg" keys, since `vmap` would mix
            their random draws. Of `solve`, only the training of `Pathwise` runs together, and
            None is 32 on an accelerator, and 8 on a CPU that has more than 8 such problems.
        first_rounds: A chunk takes as long as its slowest problem. So if `function` has a
            parameter `search_rounds=None`, as `recover` and `plan` have, chunks first run with
            this in its place, and only what is not `ok` runs again in full. None is one pass.
        devices: The default is `jax.local_devices()`. Each takes the next chunk when it is free.
            With `jax.devices()`, the processes of `jax.distributed` share the problems. Each must
            make the same call, and gets all the results.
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
    chunk = None if chunk is None else as_count("chunk", chunk)
    first_rounds = None if first_rounds is None else as_count("first_rounds", first_rounds)
    workers, progress = Workers.of(devices), as_flag("progress", progress)
    store = Checkpoint(workers.own_file(checkpoint), "sweep checkpoint")
    problems = Problems(key, arguments)
    for theirs in workers.exchange(lambda: problems.identity().settings):
        if difference := problems.identity().difference(Identity(theirs), None):
            raise ValueError(
                f"every process must sweep the same problems, but one has {difference}"
            )
    program = _trace_unless_it_solves(function, problems)
    results, work = (
        _on_host(function, problems, store, workers, chunk)
        if program is None
        else _on_device(function, program, problems, store, workers, chunk, first_rounds)
    )

    def share_results() -> None:
        for exported in workers.exchange(results.export):
            results.merge(exported)

    try:
        share_results()
        own = workers.own_share(np.flatnonzero(results.stages < Stage.SOLVED))
        done = problems.count - len(own)
        with tqdm(
            desc="Sweep", total=problems.count, initial=done, unit="problem", disable=not progress
        ) as bar:
            work(own, bar.update)
        results.write()  # Before the wait for other processes, which may have failed.
        share_results()
    finally:
        results.write()
    if len(failed := np.flatnonzero(results.stages == Stage.FAILED)):
        message = f"{len(failed)} of {problems.count} results are not ok, first at {failed[0]}"
        warn(message, RecoveryWarning)
    return results.stacked()


def _trace_unless_it_solves(function: Callable[..., PyTree], problems: Problems) -> Program | None:
    """Return the traced function, or None if it calls `solve` and so must run on the host."""
    try:
        return trace(function, problems)
    except Exception:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if problems.count and first_solve(function, problems, 0):
                return None
        raise


def _on_host(
    function: Callable[..., PyTree],
    problems: Problems,
    store: Checkpoint,
    workers: Workers,
    chunk: int | None,
) -> tuple[HostResults, _Work]:
    """Prepare a sweep of a function that calls `solve`."""
    results = HostResults(function, problems, store, shared=workers.processes > 1)

    def work(indices: np.ndarray, count: Callable[[int], object]) -> None:
        devices = workers.devices

        def solve(index: int, batch: Callable[[Call], PyTree]) -> None:
            results.solve(index, batch)
            count(1)

        def run(indices: np.ndarray, lockstep: Lockstep) -> None:
            def solve_chunk(members: np.ndarray, device: Device) -> None:
                usual = devices == [default_device()]
                with contextlib.nullcontext() if usual else jax.default_device(device):
                    lockstep.run([partial(solve, index) for index in members.tolist()])

            with one_blas_thread(None):  # Solves that overlap would restore each other's limit.
                in_chunks(solve_chunk, indices, lockstep.size, devices)

        share = -(-len(indices) // len(devices)) or 1
        if chunk is not None or not is_cpu(devices[0]):
            size = min(chunk or _SOLVES_ON_ACCELERATOR, share)
        elif share <= _SOLVES_ON_CPU:  # A batch would not repay its compilation.
            size = 1
        else:  # The first problem shows whether there is any training to batch.
            run(indices[:1], trial := Lockstep(1))
            indices, size = indices[1:], _SOLVES_ON_CPU if trial.has_had_calls else 1
        run(indices, Lockstep(size))

    return results, work


def _on_device(
    function: Callable[..., PyTree],
    full: Program,
    problems: Problems,
    store: Checkpoint,
    workers: Workers,
    chunk: int | None,
    first_rounds: int | None,
) -> tuple[DeviceResults, _Work]:
    """Prepare a sweep of a traced function, in two passes if its search can be capped."""
    devices = workers.devices
    largest = chunk_size(chunk, full, problems, devices, workers.processes)
    results = DeviceResults(
        full, problems, store, partial(solve_in_chunks, full, problems, largest, devices)
    )

    def work(own: np.ndarray, count: Callable[[int], object]) -> None:
        def run(program: Program, size: int, otherwise: Stage) -> int:
            """Solve the problems that are short of that stage. Return the size that fitted."""

            def keep(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
                results.record(indices, outputs, otherwise)
                count(int(np.sum(results.stages[indices] != Stage.UNFINISHED)))

            overlap = True
            while len(indices := own[results.stages[own] < min(otherwise, Stage.SOLVED)]):
                try:
                    solve_in_chunks(program, problems, size, devices, indices, keep, overlap)
                except jax.errors.JaxRuntimeError as error:
                    if not is_out_of_memory(error) or (size == 1 and not overlap):
                        raise
                    size, overlap = max(size // 2, 1), overlap and size > 1
            return size

        size = largest
        if size > 1 and first_rounds is not None and _takes_search_rounds(function):
            capped = _trace_capped(function, first_rounds, problems, full)
            size = max(1, run(capped, size, Stage.UNFINISHED) // _RERUN_DIVISOR)
        run(full, size, Stage.FAILED)

    return results, work


def _takes_search_rounds(function: Callable[..., PyTree]) -> bool:
    """Return whether the function has a parameter `search_rounds` that is still None."""
    try:
        parameter = inspect.signature(function).parameters.get("search_rounds")
    except ValueError:
        return False
    return parameter is not None and parameter.default is None


def _trace_capped(
    function: Callable[..., PyTree], rounds: int, problems: Problems, full: Program
) -> Program:
    """Trace the function with so many rounds of search, and check it against the `full` one."""
    capped = trace(partial(function, search_rounds=rounds), problems)
    if jax.tree.leaves_with_path(capped.result) != jax.tree.leaves_with_path(full.result):
        raise ValueError(
            "function must return the same shapes and types whatever search_rounds is; got "
            f"{capped.result} with {rounds}, and {full.result} with None"
        )
    return capped
