"""A user's function of one problem: traced, compiled for a chunk of them, and run on devices."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from threading import Lock
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxrl_recover._device import Device, free_bytes, host_threads, is_cpu, power_of_two
from jaxrl_recover._jax import PyTree, UserCode, compiled, one_blas_thread
from jaxrl_recover.mdp.outside_randomness import without_draws
from jaxrl_recover.numerics.arrays import as_plain_array, leaf_shapes
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.solving.result import Certificate
from jaxrl_recover.status import Status
from jaxrl_recover.storage.identity import Fingerprint, fingerprint
from jaxrl_recover.sweeping.problems import Problems, refuse_traced
from jaxrl_recover.sweeping.workers import in_chunks
from jaxrl_recover.viol.results import Run

_MAX_CHUNK = 1024
# A chunk this small is not shrunk to fit a short sweep, which would cost a compilation.
_SMALL_CHUNK = 64
# A problem's working memory, in copies of its largest intermediate value.
_WORKING_COPIES = 8
_SHARE_OF_MEMORY = 0.5

Keep = Callable[[np.ndarray, list[np.ndarray]], None]
"""Takes some problems' numbers, and the program's outputs for them."""


@dataclasses.dataclass(frozen=True)
class Operations(UserCode):
    """A jaxpr that equals any other with the same operations, so that they share a compilation."""

    fingerprint: Fingerprint
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)


class Program(NamedTuple):
    """It maps one problem's arrays to whether it is solved, and then its result's leaves."""

    operations: Operations
    constants: list[jax.Array]  # The arrays that the function closes over.
    outputs: list[jax.ShapeDtypeStruct]  # Shapes and types, with random keys as their bits.
    result: PyTree  # The function's own result, with a shape and a type for each leaf.


def trace(function: Callable[..., PyTree], problems: Problems) -> Program:
    results = []

    def solve(*entries: jax.Array) -> list[jax.Array]:
        key, arguments = problems.assemble(entries)
        try:
            result = jax.tree.map(jnp.asarray, function(key, *arguments))
        except Exception as error:
            error.add_note(
                "Raised while sweep traced `function`. It must be a JAX function of one problem "
                "that returns arrays, and here its arguments had shapes "
                f"{leaf_shapes(tuple(arguments))}."
            )
            raise
        results.append(jax.tree.map(lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype), result))
        return [is_solved(result), *map(as_plain_array, jax.tree.leaves(result))]

    def afresh() -> PyTree:  # JAX would remember the trace of `solve` itself.
        return jax.make_jaxpr(lambda *it: solve(*it), return_shape=True)(*problems.shapes_of_one())

    # Labels that the function makes for itself must be exact on a GPU too.
    with jax.default_matmul_precision("highest"):
        closed, outputs = without_draws("function", (function, problems), afresh)
    refuse_traced(closed.consts)
    operations = Operations(fingerprint(closed.jaxpr), closed.jaxpr)
    return Program(operations, list(closed.consts), outputs, results[0])


def is_solved(result: PyTree) -> jax.Array:
    ok = result.get("ok") if isinstance(result, Mapping) else getattr(result, "ok", None)
    if not isinstance(ok, jax.Array) or ok.shape != () or ok.dtype != bool:
        found = f"a {type(result).__name__} with none" if ok is None else f"ok = {ok!r}"
        raise TypeError(
            "function must return a result whose `ok` is one bool, such as a Fit, a Plan or "
            f'{{"ok": fit.ok, ...}}; got {found}'
        )
    # A moment estimate or a baseline is never ok, and is what was asked for.
    if isinstance(result, Fit | Plan | Run):
        return ok | jnp.all(result.status == int(Status.UNREFINED))
    return ok | isinstance(result, Certificate)  # It warns by itself if it misses an epsilon.


def _bytes_each(program: Program, problems: Problems) -> int:
    held = sum(it.size * it.dtype.itemsize for it in (*problems.shapes_of_one(), *program.outputs))
    return held + _WORKING_COPIES * program.operations.fingerprint.largest


def _fitting(program: Program, problems: Problems, devices: list[Device]) -> float:
    """Return how many problems a device has room for."""
    return _SHARE_OF_MEMORY * min(map(free_bytes, devices)) / _bytes_each(program, problems)


def chunk_size(
    asked: int | None,
    program: Program,
    problems: Problems,
    devices: list[Device],
    processes: int = 1,
) -> int:
    """Sizes that are not asked for are powers of two, so that few are ever compiled."""
    if program.operations.fingerprint.coupled:
        return 1
    share = 2 ** math.ceil(math.log2(max(1, problems.count / len(devices) / processes)))
    if asked is not None:
        return min(asked, max(share, _SMALL_CHUNK))
    # A CPU gains little from vmap, which compiles for longer and waits for the slowest problem.
    if is_cpu(devices[0]):
        return 1
    return min(share, _MAX_CHUNK, power_of_two(_fitting(program, problems, devices)))


def solve_in_chunks(
    program: Program,
    problems: Problems,
    size: int,
    devices: list[Device],
    indices: np.ndarray,
    keep: Keep,
    overlap: bool = True,
) -> None:
    """Call `keep(indices, outputs)` for each chunk as it ends, one call at a time.

    With `overlap`, a device has several chunks under way if there is room, so it waits for no host.
    """
    devices = devices[: -(-len(indices) // size) or 1]
    constants, lock = {it: jax.device_put(program.constants, it) for it in devices}, Lock()

    def solve(chunk: np.ndarray, device: Device) -> None:
        # A short chunk is filled with repeats, which take no longer than the originals.
        arrays = jax.device_put([it[np.resize(chunk, size)] for it in problems.arrays], device)
        outputs = jax.device_get(solve_chunk(program.operations, constants[device], arrays))
        with lock:
            keep(chunk, [output[: len(chunk)] for output in outputs])

    threads = host_threads(devices[0]) // (len(devices) if is_cpu(devices[0]) else 1)
    threads = min(threads, int(_fitting(program, problems, devices) / size))
    alone = program.operations.fingerprint.calls_host or not overlap
    lanes = devices * (1 if alone else max(threads, 1))
    with one_blas_thread(1 if len(lanes) > 1 else None):  # JAX's factorisations use that BLAS too.
        in_chunks(solve, indices, size, lanes)


@compiled("operations")
def solve_chunk(
    operations: Operations, constants: list[jax.Array], arrays: list[jax.Array]
) -> list[jax.Array]:
    def solve(*entries: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(operations.jaxpr, constants, *entries)

    if len(arrays[0]) > 1:
        return jax.vmap(solve)(*arrays)
    # Under vmap every branch would be taken, even for one problem.
    return [jnp.expand_dims(output, 0) for output in solve(*(array[0] for array in arrays))]
