"""A user's function of one problem: traced, compiled for a chunk of them, and run on devices."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxrl_recover._jax import ON_HOST, PyTree, UserCode, compiled
from jaxrl_recover.mdp.outside_randomness import without_draws
from jaxrl_recover.numerics.arrays import as_plain_array, leaf_shapes
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.solving.result import Certificate
from jaxrl_recover.status import Status
from jaxrl_recover.storage.identity import Fingerprint, fingerprint
from jaxrl_recover.sweeping.problems import Problems, refuse_traced
from jaxrl_recover.viol.results import Run

_MAX_CHUNK = 1024
# A chunk this small is not shrunk to fit a short sweep, which would cost a compilation.
_SMALL_CHUNK = 64
# A problem's working memory, in copies of its largest intermediate value.
_WORKING_COPIES = 8
_SHARE_OF_MEMORY = 0.5

Device: TypeAlias = Any  # `jax.Device` is no type to a checker.
Keep = Callable[[np.ndarray, list[np.ndarray]], None]
"""Takes some problems' numbers, and the program's outputs for them."""


@dataclasses.dataclass(frozen=True)
class Operations(UserCode):
    """A jaxpr that equals any other with the same operations, so that they share a compilation."""

    fingerprint: Fingerprint
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)

    @property
    def hosted(self) -> bool:
        """Whether they include a `solve`, and so are carried out one by one."""
        return any(equation.primitive is ON_HOST for equation in self.jaxpr.eqns)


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
        return [_is_solved(result), *map(as_plain_array, jax.tree.leaves(result))]

    def afresh() -> PyTree:  # JAX would remember the trace of `solve` itself.
        return jax.make_jaxpr(lambda *it: solve(*it), return_shape=True)(*problems.shapes_of_one())

    # Labels that the function makes for itself must be exact on a GPU too.
    with jax.default_matmul_precision("highest"):
        closed, outputs = without_draws("function", (function, problems), afresh)
    refuse_traced(closed.consts)
    operations = Operations(fingerprint(closed.jaxpr), closed.jaxpr)
    return Program(operations, list(closed.consts), outputs, results[0])


def _is_solved(result: PyTree) -> jax.Array:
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


def chunk_size(
    asked: int | None, program: Program, problems: Problems, devices: list[Device]
) -> int:
    """Sizes that are not asked for are powers of two, so that few are ever compiled."""
    if program.operations.fingerprint.coupled or program.operations.hosted:
        return 1
    share = 2 ** math.ceil(math.log2(max(1, problems.count / len(devices))))
    if asked is not None:
        return min(asked, max(share, _SMALL_CHUNK))
    # A CPU gains little from vmap, which compiles for longer and waits for the slowest problem.
    if devices[0].platform == "cpu":
        return 1
    held = sum(it.size * it.dtype.itemsize for it in (*problems.shapes_of_one(), *program.outputs))
    each = held + _WORKING_COPIES * program.operations.fingerprint.largest
    fitting = max(1, min(_MAX_CHUNK, _SHARE_OF_MEMORY * min(map(_free_bytes, devices)) / each))
    return min(share, 2 ** math.floor(math.log2(fitting)))


def solve_in_chunks(
    program: Program,
    problems: Problems,
    size: int,
    devices: list[Device],
    indices: np.ndarray,
    keep: Keep,
) -> None:
    """Call `keep(indices, outputs)` on this thread, for each chunk as it ends."""
    chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
    devices = devices[: len(chunks)]
    constants = {device: jax.device_put(program.constants, device) for device in devices}
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def solve(chunk: np.ndarray, device: Device) -> tuple[np.ndarray, list[np.ndarray]]:
        # A short chunk is filled with repeats, which take no longer than the originals.
        filled = np.resize(chunk, size)
        with jax.enable_x64(x64):  # A new thread does not inherit it.
            arrays = jax.device_put([array[filled] for array in problems.arrays], device)
            run = _solve_on_host if program.operations.hosted else solve_chunk
            outputs = run(program.operations, constants[device], arrays)
        return chunk, [np.asarray(output)[: len(chunk)] for output in outputs]

    if len(devices) == 1:
        for chunk in chunks:
            keep(*solve(chunk, devices[0]))
        return
    # Threads, since a loop on a GPU holds up the thread that started it.
    waiting, free = chunks[::-1], devices[::-1]
    running: dict[Future, Device] = {}
    with ThreadPoolExecutor(max(1, len(devices))) as pool:
        while waiting or running:
            while waiting and free:
                device = free.pop()
                running[pool.submit(solve, waiting.pop(), device)] = device
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                free.append(running.pop(future))
                keep(*future.result())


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


def _solve_on_host(
    operations: Operations, constants: list[jax.Array], arrays: list[jax.Array]
) -> list[jax.Array]:
    with jax.default_device(*arrays[0].devices()):
        outputs = jax.core.eval_jaxpr(operations.jaxpr, constants, *(it[0] for it in arrays))
    return [jnp.expand_dims(output, 0) for output in outputs]


def _free_bytes(device: Device) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
