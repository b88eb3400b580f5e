"""Answering a user's call of a policy or of its `q`, on one state or on a batch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree, compiled, is_eager
from jaxrl_recover.mdp.faults import Faults
from jaxrl_recover.mdp.reading import Batch, common_shape, repeat_over
from jaxrl_recover.mdp.rollouts import CHUNK_STATES
from jaxrl_recover.numerics.arrays import concatenate, is_key, take

Answer = Callable[..., tuple[jax.Array, Faults]]
"""(policy, h, one state, and for `q` one action) -> the answer, and what is wrong with the call"""

_FEW = 32


def answer(
    function: Answer,
    policy: PyTree,
    h: Any,
    *given: Batch,
    holder: object = None,
    chunk: int | None = None,
) -> jax.Array:
    """Return the answers with the batch's axes in front, or raise for the first row that has none.

    `given` is the states, and for `q` the actions. `holder` is as for `Faults.check`.
    """
    shape = common_shape(
        dict(zip(("state", "action"), (batch.shape for batch in given), strict=False))
    )
    if not shape:
        arguments = [batch.tree for batch in given]
        found, faults = function(policy, h, *arguments)
        partial(faults.check, holder=holder)(h, *arguments)
        return found
    count, chunk = math.prod(shape), chunk or at_once(CHUNK_STATES)
    rows = [_as_rows(batch, shape) for batch in given]
    if not (is_eager() and count):
        found = _map(function, policy, h, rows, chunk)[0]
        return found.reshape(*shape, *found.shape[1:])
    # Chunks come in two sizes, so that a frame of another length compiles nothing.
    size = min(chunk, _FEW) if count <= _FEW else chunk
    starts = range(0, count, size)
    chunks = (take(rows, np.minimum(start + np.arange(size), count - 1)) for start in starts)
    found, faults = concatenate([_map(function, policy, h, part, chunk) for part in chunks])
    if (faulty := np.any(faults, axis=0)).any():
        row = int(faulty.argmax())
        take(faults, row).check(h, *take(rows, row), holder=holder, row=row)
    return jax.device_put(found[:count].reshape(*shape, *found.shape[1:]))


def _as_rows(batch: Batch, shape: tuple[int, ...]) -> PyTree:
    def flatten(leaf: Any) -> Any:
        leaf = leaf if batch.shape else repeat_over(leaf, shape)
        leaf = np.asarray(leaf) if is_eager() and not is_key(leaf) else leaf
        return leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :])

    return jax.tree.map(flatten, batch.tree)


@compiled("function", "chunk", level=1)
def _map(
    function: Answer, policy: PyTree, h: Any, rows: list[PyTree], chunk: int
) -> tuple[jax.Array, Faults]:
    def one(row: list[PyTree]) -> tuple[jax.Array, Faults]:
        return function(policy, h, *row)

    if len(jax.tree.leaves(rows)[0]) <= chunk:
        return jax.vmap(one)(rows)
    return jax.lax.map(one, rows, batch_size=chunk)
