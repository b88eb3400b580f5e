"""A user's function of one problem, traced, and then compiled for a chunk of them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import as_plain_array, leaf_shapes
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.status import Status
from jaxrl_recover.storage.identity import Identity, identify
from jaxrl_recover.sweeping.problems import Problems, refuse_traced
from jaxrl_recover.viol.results import Run


@dataclasses.dataclass(frozen=True)
class Operations:
    """A jaxpr that equals any other with the same operations, so that they share a compilation."""

    identity: Identity
    jaxpr: Any = dataclasses.field(compare=False, repr=False)


class Program(NamedTuple):
    """It maps one problem's arrays to whether it is solved, and then its result's leaves."""

    operations: Operations
    constants: list[Any]  # The arrays that the function closes over.
    outputs: list[Any]  # Shapes and types, with random keys as their bits.
    result: Any  # The function's own result, with a shape and a type for each leaf.


def trace(function: Callable[..., Any], problems: Problems) -> Program:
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

    # Labels that the function makes for itself must be exact on a GPU too.
    with jax.default_matmul_precision("highest"):
        closed, outputs = jax.make_jaxpr(solve, return_shape=True)(*problems.shapes_of_one())
    refuse_traced(closed.consts)
    operations = Operations(identify(closed.jaxpr), closed.jaxpr)
    return Program(operations, list(closed.consts), outputs, results[0])


@compiled("operations")
def solve_chunk(
    operations: Operations, constants: list[Any], arrays: list[jax.Array]
) -> list[jax.Array]:
    def solve(*entries: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(operations.jaxpr, constants, *entries)

    if len(arrays[0]) > 1:
        return jax.vmap(solve)(*arrays)
    # Under vmap every branch would be taken, even for one problem.
    return [jnp.expand_dims(output, 0) for output in solve(*(array[0] for array in arrays))]


def _is_solved(result: Any) -> jax.Array:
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
    return ok
