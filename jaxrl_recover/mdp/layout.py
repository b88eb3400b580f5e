"""The structure of one state or action, and the names that it gives to its numbers."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, PyTreeDef
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import ActionSet, Finite, Integers
from jaxrl_recover.inputs import Columns
from jaxrl_recover.numerics.arrays import is_key

Outline: TypeAlias = tuple[Any, ...] | None
"""A layout as plain data: ("array", shape, dtype), or a kind of container, labels and outlines."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes and names of the leaves of one state or action.

    Dicts and named tuples name their entries, and an array's are numbered, as in `pipeline[2]`.

    Random keys have no column. `root` names what has no name of its own.
    """

    leaves: tuple[jax.ShapeDtypeStruct, ...]
    structure: PyTreeDef
    root: str = "state"

    @classmethod
    def of(cls, tree: PyTree, root: str = "state", batch_axes: int = 0) -> "Layout":
        """Return the layout of arrays or shape structs, less their first `batch_axes`."""
        leaves, structure = jax.tree.flatten(tree)
        structs = (jax.ShapeDtypeStruct(leaf.shape[batch_axes:], leaf.dtype) for leaf in leaves)
        return cls(tuple(structs), structure, root)

    @property
    def like(self) -> PyTree:
        """Return the pytree of shape structs."""
        return jax.tree.unflatten(self.structure, self.leaves)

    @functools.cached_property
    def paths(self) -> list[KeyPath]:
        return [path for path, _ in jax.tree.leaves_with_path(self.like)]

    @functools.cached_property
    def names(self) -> Columns:
        """Return the name of each leaf."""
        return tuple(map(self.name_of, self.paths))

    @functools.cached_property
    def leaf_columns(self) -> tuple[Columns, ...]:
        """Return, for each leaf, the names of its numbers."""
        return tuple(map(_entry_names, self.names, self.leaves))

    @property
    def columns(self) -> Columns:
        return tuple(itertools.chain.from_iterable(self.leaf_columns))

    @functools.cached_property
    def labels(self) -> frozenset[str]:
        """Return the names of the leaves and of the columns."""
        return frozenset((*self.names, *self.columns))

    @property
    def size(self) -> int:
        """Return the number of columns."""
        return sum(leaf.size for leaf in self.leaves if not is_key(leaf))

    @property
    def is_array(self) -> bool:
        """Return whether the whole is one array."""
        return self.paths == [()]

    @property
    def is_named(self) -> bool:
        """Return whether any entry has a name, and not only a number."""
        return any(isinstance(_label(entry), str) for path in self.paths for entry in path)

    @property
    def is_ordered(self) -> bool:
        """Return whether the user wrote the columns' order. JAX sorts a dict's keys."""
        return not any(isinstance(entry, DictKey) for path in self.paths for entry in path)

    def name_of(self, path: KeyPath) -> str:
        """Return the name of the node at this path, such as `depot.pipeline[2]`."""
        labels = map(_label, path)
        name = "".join(f".{label}" if isinstance(label, str) else f"[{label}]" for label in labels)
        return name[1:] if name.startswith(".") else self.root + name

    def with_keys(self, numbers: Sequence[Any]) -> list[Any]:
        """Return all leaves, given those that hold numbers. Each random key is a fixed one."""
        given = iter(numbers)
        return [_fixed_key(like) if is_key(like) else next(given) for like in self.leaves]

    def split(self, rows: Any) -> list[Any]:
        """Return the leaves of rows (..., size), still in the rows' type."""
        likes, batch = [like for like in self.leaves if not is_key(like)], rows.shape[:-1]
        ends = itertools.accumulate(like.size for like in likes)
        return self.with_keys(
            [
                rows[..., end - like.size : end].reshape(batch + like.shape)
                for like, end in zip(likes, ends, strict=True)
            ]
        )

    def by_column(self, tree: PyTree) -> dict[str, np.ndarray]:
        """Return each column of a batch, in the batch's shape."""
        found: dict[str, np.ndarray] = {}
        leaves = jax.tree.leaves(tree)
        for names, like, leaf in zip(self.leaf_columns, self.leaves, leaves, strict=True):
            if names:
                flat = np.reshape(leaf, (*leaf.shape[: leaf.ndim - like.ndim], like.size))
                found |= zip(names, np.moveaxis(np.asarray(flat), -1, 0), strict=True)
        return found

    def outline(self) -> Outline:
        """Return the layout as plain data for a file, or None if its labels cannot be saved."""
        try:
            outline = _outline(self.like)
            return outline if Layout.from_outline(outline).names == self.names else None
        except (TypeError, ValueError):
            return None

    @classmethod
    def from_outline(cls, outline: Outline) -> "Layout":
        """Return the layout that was saved. Named tuples stand in for the user's classes."""
        return cls.of(_rebuilt(outline))


def action_layout(actions: ActionSet, dtype: DTypeLike) -> Layout:
    """Return the layout of one member of the set, without tracing anything."""
    if isinstance(actions, Finite):
        return Layout.of(actions.array, "action", batch_axes=1)
    kind = actions.low.dtype if isinstance(actions, Integers) else dtype
    return Layout.of(jax.ShapeDtypeStruct((actions.dim,), kind), "action")


def numbers_in(tree: PyTree) -> list[Any]:
    """Return the leaves that are not random keys."""
    return [leaf for leaf in jax.tree.leaves(tree) if not is_key(leaf)]


def _fixed_key(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype)


def _label(key: Any) -> Any:
    return next(
        (getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key
    )


def _entry_names(name: str, like: jax.ShapeDtypeStruct) -> Columns:
    if is_key(like):
        return ()
    if like.size == 1:
        return (name,)
    return tuple(
        name + "".join(f"[{place}]" for place in index) for index in np.ndindex(like.shape)
    )


def _outline(node: PyTree) -> Outline:
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return "array", node.shape, "key" if is_key(node) else node.dtype.name
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    labels = tuple(_label(path[0]) for path, _ in children)
    if not {type(label) for label in labels} <= {str, int}:
        raise TypeError("a label is neither a string nor an integer")
    kind = "list" if isinstance(node, list) else "dict" if isinstance(node, Mapping) else "tuple"
    if children and all(isinstance(path[0], GetAttrKey) for path, _ in children):
        kind = "record"
    return kind, labels, tuple(_outline(child) for _, child in children)


def _rebuilt(outline: Outline) -> PyTree:
    match outline:
        case ("array", shape, "key"):
            return jax.ShapeDtypeStruct(shape, jax.eval_shape(jax.random.key, 0).dtype)
        case ("array", shape, dtype):
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
        case ("dict", labels, children):
            kind = dict if list(labels) == sorted(labels) else collections.OrderedDict
            return kind(zip(labels, map(_rebuilt, children), strict=True))
        case ("record", labels, children):
            return _record(labels)(*map(_rebuilt, children))
        case (container, _, children):
            return (list if container == "list" else tuple)(map(_rebuilt, children))
    return None


@functools.cache  # Policies that were loaded apart then stack, and share their programs.
def _record(fields: tuple[str, ...]) -> type:
    return collections.namedtuple("State", fields)
