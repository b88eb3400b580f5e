"""Between batches of arrays and the plain Python values of one state each."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_recover._jax import PyTree
from jaxrl_recover.envs.adapters.callbacks import as_array


def unstack(batch: PyTree, example: PyTree, dtype: np.dtype) -> Iterable[Any]:
    """Return the rows of `batch` in the containers of `example`. Floats were kept in `dtype`."""
    if jax.tree_util.all_leaves([example]):
        if np.ndim(example):
            return list(batch)
        return (shortest_decimals(batch, dtype) if batch.dtype.kind == "f" else batch).tolist()
    if not jax.tree.leaves(example):
        return itertools.repeat(example)
    if type(example) is dict:  # JAX would sort its keys.
        columns = [unstack(batch[name], part, dtype) for name, part in example.items()]
        return [dict(zip(example, row, strict=True)) for row in zip(*columns, strict=False)]
    node: Any
    parts, node = jax.tree.flatten(example, is_leaf=lambda child: child is not example)
    pairs = zip(node.flatten_up_to(batch), parts, strict=True)
    rows = zip(*(unstack(*pair, dtype) for pair in pairs), strict=False)
    return rows if type(example) is tuple else map(node.unflatten, rows)


def shortest_decimals(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the shortest decimals that round to these numbers in `dtype`.

    A 0.1 that was kept in float32 comes back as 0.1, so it still finds its entry in a dict.
    """
    if dtype != np.float32:
        return numbers
    bits, places = np.unique(numbers.astype(dtype).view(np.uint32), return_inverse=True)
    return bits.view(dtype).astype(str).astype(float)[places].reshape(numbers.shape)


def stack(name: str, what: str, values: Sequence[Any], example: PyTree) -> PyTree:
    """Return the results of the function `name` as a batch. Each must be shaped like `example`."""
    structure: Any
    leaves, structure = jax.tree.flatten(example)
    shapes = [as_array(leaf).shape for leaf in leaves]

    def columns_of(values: Sequence[Any]) -> list[np.ndarray] | None:
        try:
            bare = jax.tree_util.treedef_is_leaf(structure)
            found = [values] if bare else zip(*map(structure.flatten_up_to, values), strict=True)
            columns = list(map(as_array, found))
        except (TypeError, ValueError):
            return None
        fitting = [entry.shape[1:] for entry in columns if entry.dtype.kind in "biuf"] == shapes
        return columns if fitting else None

    if not leaves or columns_of([example]) is None:
        raise TypeError(
            f"{name} must return {what} made of numbers and arrays, alone or in tuples, lists "
            f"and dicts; got {example!r:.200}"
        )
    if (columns := columns_of(values)) is None:
        wrong = next((entry for entry in values if columns_of([entry]) is None), values)
        raise ValueError(
            f"{name} must return {what} of the same form as {example!r:.200}, got {wrong!r:.200}"
        )
    return jax.tree.unflatten(structure, columns)


def cast_exactly(name: str, states: PyTree, like: PyTree) -> PyTree:
    """Return `states` in the integer types of `like`, which must hold every value as it is."""

    def cast(leaf: np.ndarray, known: jax.ShapeDtypeStruct) -> np.ndarray:
        if known.dtype.kind == "f":
            return leaf
        with np.errstate(invalid="ignore"):
            whole = leaf.astype(known.dtype)
        if len(changed := leaf[whole != leaf]):
            raise TypeError(
                f"{name} returned {changed[0]} in a part of the state that is kept as "
                f"{known.dtype}, since it began so. Have reset return a float there, such as 0.0."
            )
        return whole

    return jax.tree.map(cast, states, like)
