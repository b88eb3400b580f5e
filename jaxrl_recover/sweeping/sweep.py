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
from jaxrl_recover.inputs import as_count, as_flag
from jaxrl_recover.solving.swept import Call
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity
from jaxrl_recover.sweeping.journal import Journal, first_solve
from jaxrl_recover.sweeping.ledger import Ledger, Stage
from jaxrl_recover.sweeping.lockstep import Lockstep
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Program, chunk_size, solve_in_chunks, trace
from jaxrl_recover.sweeping.workers import Workers, in_chunks

# Few problems are left for the second pass, and those of a chunk wait for its slowest.
_RERUN_DIVISOR = 8
_SOLVES_AT_ONCE = 32  # On an accelerator. The rest of their work is on the host, in turn.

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
            their random draws. Of `solve`, only the training of `Pathwise` runs together.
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
    book, work = (
        _on_host(function, problems, store, workers, chunk)
        if program is None
        else _on_device(function, program, problems, store, workers, chunk, first_rounds)
    )

    def pool_findings() -> None:
        for findings in workers.exchange(book.findings):
            book.merge(findings)

    try:
        pool_findings()
        own = workers.own_share(np.flatnonzero(book.stages < Stage.SOLVED))
        done = problems.count - len(own)
        with tqdm(
            desc="Sweep", total=problems.count, initial=done, unit="problem", disable=not progress
        ) as bar:
            work(own, bar.update)
        book.write()  # Before the wait for other processes, which may have failed.
        pool_findings()
    finally:
        book.write()
    if len(failed := np.flatnonzero(book.stages == Stage.FAILED)):
        message = f"{len(failed)} of {problems.count} results are not ok, first at {failed[0]}"
        warnings.warn(message, RecoveryWarning, stacklevel=3)
    return book.results()


def _trace_unless_it_solves(function: Callable[..., PyTree], problems: Problems) -> Program | None:
    """A function that calls `solve` cannot be traced, and may need its arguments' values."""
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
) -> tuple[Journal, _Work]:
    journal = Journal(function, problems, store, shared=workers.processes > 1)

    def work(indices: np.ndarray, count: Callable[[int], object]) -> None:
        share = -(-len(indices) // len(workers.devices)) or 1
        size = min(chunk or (1 if is_cpu(workers.devices[0]) else _SOLVES_AT_ONCE), share)
        lockstep = Lockstep(size)

        def solve(index: int, batch: Callable[[Call], PyTree]) -> None:
            journal.solve(index, batch)
            count(1)

        def solve_chunk(some: np.ndarray, device: Device) -> None:
            usual = workers.devices == [default_device()]
            with contextlib.nullcontext() if usual else jax.default_device(device):
                lockstep.run([partial(solve, it) for it in some.tolist()])

        with one_blas_thread(None):  # Solves that overlap would restore each other's limit.
            in_chunks(solve_chunk, indices, size, workers.devices)

    return journal, work


def _on_device(
    function: Callable[..., PyTree],
    full: Program,
    problems: Problems,
    store: Checkpoint,
    workers: Workers,
    chunk: int | None,
    first_rounds: int | None,
) -> tuple[Ledger, _Work]:
    devices = workers.devices
    largest = chunk_size(chunk, full, problems, devices, workers.processes)
    ledger = Ledger(
        full, problems, store, partial(solve_in_chunks, full, problems, largest, devices)
    )

    def work(own: np.ndarray, count: Callable[[int], object]) -> None:
        def run(program: Program, size: int, otherwise: Stage) -> int:
            """Solve the problems that are short of that stage. Return the size that fitted."""

            def keep(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
                ledger.record(indices, outputs, otherwise)
                count(np.count_nonzero(ledger.stages[indices] != Stage.UNFINISHED))

            overlap = True
            while len(indices := own[ledger.stages[own] < min(otherwise, Stage.SOLVED)]):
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

    return ledger, work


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
