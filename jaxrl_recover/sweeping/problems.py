"""A sweep's keys and arguments, as arrays with one entry a problem."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, is_traced
from jaxrl_recover.inputs import as_key, as_numbers, check_no_wrapping, working_dtype
from jaxrl_recover.numerics.arrays import (
    as_plain_array,
    is_key,
    leaf_shapes,
    restore_like,
    same_shapes,
    stack_trees,
)
from jaxrl_recover.polynomials.dense import DensePolynomial
from jaxrl_recover.storage.identity import Identity, digest_arrays

_SHARING = "Give what all problems share by functools.partial or a closure."

_AnyArray = jax.Array | np.ndarray


class Problems:
    """Holds a sweep's keys and arguments, and gives those of one problem.

    Attributes:
        count: The number of problems.
        arrays: The keys' bits, and then each array among the arguments.
    """

    def __init__(self, key: object, arguments: Sequence[object]) -> None:
        refuse_traced((key, arguments))
        stacked = [_stacked(f"argument {at}", argument) for at, argument in enumerate(arguments)]
        named = {
            f"argument {path[0].idx}{jax.tree_util.keystr(path[1:])}": leaf
            for path, leaf in jax.tree.leaves_with_path(stacked)
            if _is_array(leaf)
        }
        keys = _keys(key, named)
        refuse_traced(keys)
        self.count = len(keys)
        self._leaves, self._structure = jax.tree.flatten((keys, stacked))
        self.arrays = [_sliceable(name, leaf) for name, leaf in {"key": keys, **named}.items()]
        repeated = set(map(id, _repeated(stacked)))
        pairs = zip(self.arrays, [keys, *named.values()], strict=True)
        self._defining = [array for array, leaf in pairs if id(leaf) not in repeated]
        if any(array.dtype == np.float64 for array in self.arrays):
            working_dtype(np.float64)  # It warns if they will lose digits.

    def shapes_of_one(self) -> list[jax.ShapeDtypeStruct]:
        """Return the shape and type of one problem's entry in each of `arrays`."""
        return [
            jax.ShapeDtypeStruct(array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype))
            for array in self.arrays
        ]

    def arguments_of(self, index: int) -> list[PyTree]:
        """Return one problem's key and arguments, on the default device."""
        key, arguments = self.assemble([jnp.asarray(array[index]) for array in self.arrays])
        return [key, *arguments]

    def identity(
        self, operations: list[str] | None = None, software: str | None = None
    ) -> Identity:
        """Return what a checkpoint knows these problems by."""
        keys, *arguments = self._defining
        settings = {"keys": digest_arrays([keys]), "arguments": digest_arrays(arguments)}
        return Identity({"count": self.count, **settings}, (), None, operations, software)

    def assemble(self, entries: Sequence[jax.Array]) -> tuple[jax.Array, list[PyTree]]:
        """Return one problem's key and arguments, from its entry in each of `arrays`."""
        rest = iter(entries)
        leaves = [
            restore_like(next(rest), leaf) if _is_array(leaf) else leaf for leaf in self._leaves
        ]
        return jax.tree.unflatten(self._structure, leaves)


def refuse_traced(tree: PyTree) -> None:
    """Raise if any leaf belongs to an enclosing `jit`, `vmap` or `grad`."""
    if is_traced(tree):
        raise TypeError(
            "sweep is driven from the host, so it cannot run under jit or vmap, and has no "
            "derivative. Take derivatives inside its function."
        )


def _repeated(tree: PyTree) -> list[object]:
    """Return the leaves that only say again what others do: each polynomial's centred form."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, DensePolynomial))
    models = [node for node in nodes if isinstance(node, DensePolynomial)]
    return [leaf for model in models for leaf in (model.origin, model.centred)]


def _is_array(leaf: object) -> TypeGuard[_AnyArray]:
    return isinstance(leaf, jax.Array | np.ndarray)


def _stacked(name: str, argument: object) -> PyTree:
    """Return a list of problems as one pytree of arrays, and a data frame as an array."""
    if isinstance(argument, range):
        argument = list(argument)
    if not isinstance(argument, list):
        return jax.tree.map(_unwrapped, argument)
    if argument and all(map(_is_family, argument)):
        return argument
    entries = jax.tree.map(_unwrapped, argument)
    leaves = jax.tree.leaves(entries)
    if entries and not any(_is_array(it) or isinstance(it, numbers.Number) for it in leaves):
        return argument
    if not entries or isinstance(entries[0], list | numbers.Number):
        return as_numbers(name, entries)
    for index, entry in enumerate(entries):
        if _differ_in_code(entry, entries[0]):
            raise ValueError(
                f"{name} must list problems that differ only in their arrays, but entries 0 and "
                f"{index} hold different functions or settings. Build each problem inside "
                "`function`, or give its functions as jax.tree_util.Partial of shared ones."
            )
        if not same_shapes(entry, entries[0]):
            raise ValueError(
                f"{name} must list problems of one structure and shape, but entry 0 is "
                f"{leaf_shapes(entries[0])} and entry {index} is {leaf_shapes(entry)}"
            )

    def stack(*parts: Any) -> Any:
        return stack_trees(parts) if _is_array(parts[0]) else as_numbers(name, list(parts))

    return jax.tree.map(stack, *entries)


def _is_family(entry: object) -> bool:
    return hasattr(entry, "dimension") and hasattr(entry, "init")


def _differ_in_code(first: PyTree, second: PyTree) -> bool:
    """Return whether two pytrees have their leaves at the same paths, and differ in structure."""
    paths = [[path for path, _ in jax.tree.leaves_with_path(tree)] for tree in (first, second)]
    return paths[0] == paths[1] and len({*map(jax.tree.structure, (first, second))}) > 1


def _unwrapped(leaf: object) -> object:
    wraps_array = hasattr(leaf, "__array__") and not isinstance(leaf, np.generic | type)
    return np.asarray(leaf) if wraps_array and not _is_array(leaf) else leaf


def _keys(key: Any, named: dict[str, _AnyArray]) -> jax.Array:
    """Return one key a problem, once every array agrees on how many problems there are."""
    if isinstance(key, list | tuple) and key:
        key = jnp.stack([as_key(one) for one in key])
    if _is_array(key) and key.dtype == jnp.uint32 and key.shape[1:] == (2,):
        key = jax.random.wrap_key_data(jnp.asarray(key))
    several = _is_array(key) and is_key(key) and key.ndim == 1
    if several:
        named = {"key": key, **named}
    else:
        key = as_key(key)
    if not named:
        raise ValueError(
            "nothing says how many problems there are: give an argument with one entry a "
            "problem, or the keys jax.random.split(key, count)"
        )
    first = next(iter(named))
    for name, array in named.items():
        if array.ndim == 0:
            raise ValueError(f"{name} must have one entry a problem, but has no axis. {_SHARING}")
        if len(array) != len(named[first]):
            raise ValueError(
                f"{name} must have one entry a problem, {len(named[first])} as {first} has, "
                f"but has shape {array.shape}. {_SHARING}"
            )
    return key if several else jax.random.split(key, len(named[first]))


def _sliceable(name: str, leaf: _AnyArray) -> _AnyArray:
    """Return the leaf in NumPy, which slices much faster, unless it is on an accelerator."""
    if isinstance(leaf, np.ndarray):
        check_no_wrapping(name, leaf)
        return as_numbers(name, leaf)
    on_host = all(device.platform == "cpu" for device in leaf.devices())
    return np.asarray(as_plain_array(leaf)) if on_host else as_plain_array(leaf)
