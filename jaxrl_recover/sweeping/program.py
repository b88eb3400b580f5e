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
from jaxtyping import Array, Bool, Int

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

_MAX_CHUNK = 1024  # The default chunk is never larger.
# A chunk this small is not shrunk to fit a short sweep, which would cost a compilation.
_SMALL_CHUNK = 64
# A problem's working memory is taken to be so many copies of its largest intermediate value.
_WORKING_COPIES = 8
_SHARE_OF_MEMORY = 0.5  # Chunks may fill this much of a device's free memory.

ChunkHandler = Callable[[np.ndarray, list[np.ndarray]], None]
"""Takes some problems' numbers, and the program's outputs for them."""


@dataclasses.dataclass(frozen=True)
class Operations(UserCode):
    """A jaxpr that equals any other with the same operations, so that they share a compilation."""

    fingerprint: Fingerprint
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)


class Program(NamedTuple):
    """A traced function from one problem's arrays to whether it is solved and its result's leaves.

    Attributes:
        constants: The arrays that the function closes over.
        outputs: The shapes and types of the outputs, with random keys as their bits.
        result: The function's own result, with a shape and a type for each leaf.
    """

    operations: Operations
    constants: list[jax.Array]
    outputs: list[jax.ShapeDtypeStruct]
    result: PyTree


def trace(function: Callable[..., PyTree], problems: Problems) -> Program:
    """Trace the function on the shapes of one problem."""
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
        return jax.make_jaxpr(lambda *args: solve(*args), return_shape=True)(
            *problems.shapes_of_one()
        )

    # Labels that the function makes for itself must be exact on a GPU too.
    with jax.default_matmul_precision("highest"):
        closed, outputs = without_draws("function", (function, problems), afresh)
    refuse_traced(closed.consts)
    operations = Operations(fingerprint(closed.jaxpr), closed.jaxpr)
    return Program(operations, list(closed.consts), outputs, results[0])


def is_solved(result: PyTree) -> Bool[Array, ""]:
    """Return whether a result needs no rerun and no warning. Raise if it has no `ok`."""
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
    """Return an estimate of the device memory that one problem needs."""
    arrays = *problems.shapes_of_one(), *program.outputs
    held = sum(array.size * array.dtype.itemsize for array in arrays)
    return held + _WORKING_COPIES * program.operations.fingerprint.largest


def _capacity(program: Program, problems: Problems, devices: list[Device]) -> float:
    """Return how many problems a device has room for."""
    return _SHARE_OF_MEMORY * min(map(free_bytes, devices)) / _bytes_each(program, problems)


def chunk_size(
    asked: int | None,
    program: Program,
    problems: Problems,
    devices: list[Device],
    processes: int = 1,
) -> int:
    """Return the problems in a chunk. A default is a power of two, so few sizes are compiled."""
    if program.operations.fingerprint.coupled:
        return 1
    share = 2 ** math.ceil(math.log2(max(1, problems.count / len(devices) / processes)))
    if asked is not None:
        return min(asked, max(share, _SMALL_CHUNK))
    # A CPU gains little from vmap, which compiles for longer and waits for the slowest problem.
    if is_cpu(devices[0]):
        return 1
    return min(share, _MAX_CHUNK, power_of_two(_capacity(program, problems, devices)))


def solve_in_chunks(
    program: Program,
    problems: Problems,
    size: int,
    devices: list[Device],
    indices: Int[np.ndarray, " n"],
    keep: ChunkHandler,
    overlap: bool = True,
) -> None:
    """Call `keep(indices, outputs)` for each chunk as it ends, one call at a time.

    With `overlap`, a device has several chunks under way if there is room, so it waits for no host.
    """
    devices = devices[: -(-len(indices) // size) or 1]
    constants = {device: jax.device_put(program.constants, device) for device in devices}
    lock = Lock()

    def solve(chunk: np.ndarray, device: Device) -> None:
        # A short chunk is filled with repeats, which take no longer than the originals.
        rows = np.resize(chunk, size)
        arrays = jax.device_put([array[rows] for array in problems.arrays], device)
        outputs = jax.device_get(solve_chunk(program.operations, constants[device], arrays))
        with lock:
            keep(chunk, [output[: len(chunk)] for output in outputs])

    threads = host_threads(devices[0]) // (len(devices) if is_cpu(devices[0]) else 1)
    threads = min(threads, int(_capacity(program, problems, devices) / size))
    alone = program.operations.fingerprint.calls_host or not overlap
    # A CPU's batched factorisation holds one of XLA's threads while it waits for the others. With
    # a chunk on every core, they could all be held for ever.
    alone |= size > 1 and is_cpu(devices[0])
    devices = devices * (1 if alone else max(threads, 1))
    # JAX's factorisations use NumPy's BLAS too.
    with one_blas_thread(1 if len(devices) > 1 else None):
        in_chunks(solve, indices, size, devices)


@compiled("operations")
def solve_chunk(
    operations: Operations, constants: list[jax.Array], arrays: list[jax.Array]
) -> list[jax.Array]:
    """Run the operations on each problem of a chunk, and return their stacked outputs."""

    def solve(*entries: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(operations.jaxpr, constants, *entries)

    if len(arrays[0]) > 1:
        return jax.vmap(solve)(*arrays)
    # Under vmap every branch would be taken, even for one problem.
    return [jnp.expand_dims(output, 0) for output in solve(*(array[0] for array in arrays))]
