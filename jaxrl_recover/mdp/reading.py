"""Reading one state or a batch of them from an array, a pytree, a list or a data frame."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, is_traced
from jaxrl_recover.inputs import as_numbers, check_aligned, column_names, match_columns
from jaxrl_recover.mdp.layout import Layout, numbers_in
from jaxrl_recover.numerics.arrays import is_float, is_key, leaf_shapes


class Batch(NamedTuple):
    """A pytree whose leaves all begin with the axes `shape`. For one state, that is ()."""

    tree: PyTree
    shape: tuple[int, ...]


def read(layout: Layout, value: Any) -> Batch:
    """Return the states, or actions, that a user's value holds.

    What has names is read by name, and its other entries are ignored. An array or a list has a row
    for each state. A pytree has the batch's axes in front of its leaves, and a leaf without them
    is shared by all states. Input that could mean two things raises `ValueError`.
    """
    if is_series(value):
        return _from_series(layout, value)
    if column_names(value) is not None:
        return _gathered(layout, _from_table(layout, value))
    if layout.is_array and not isinstance(value, Mapping):
        return _gathered(layout, [value])
    if (leaves := _leaves_in_place(layout, value)) is not None:
        _check_not_rows(layout, value)
        return _gathered(layout, leaves)
    if (own := _with_own_classes(layout, value)) is not None:
        return own
    if type(value) in (list, tuple) and value and _is_container(value[0]):
        return _stacked(layout, [read(layout, item) for item in value])
    if not _is_container(value):
        return _gathered(layout, _from_rows(layout, as_array(layout.root, value)))
    named = {layout.name_of(path): entry for path, entry in _entries(layout, value)[0]}
    return _gathered(layout, _picked(layout, named, tuple(named), flat=False))


def read_numbers(name: str, value: Any, count: int) -> Batch:
    """Return the observations in a user's value, given only how many numbers one holds."""
    if column_names(value) is not None:
        return read(Layout.of(jax.ShapeDtypeStruct((count,), float), name), value)
    tree = as_arrays(name, value)
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if len(shapes) == 1 and shapes[0][-1:] == (count,):
        return Batch(tree, shapes[0][:-1])
    for axes in range(min(map(len, shapes), default=0) + 1):
        sizes = (math.prod(leaf.shape[axes:]) for leaf in numbers_in(tree))
        if len({shape[:axes] for shape in shapes}) == 1 and sum(sizes) == count:
            return Batch(tree, shapes[0][:axes])
    raise ValueError(
        f"{name} must have {count} number(s), or a row of them for each of a batch, got shape "
        f"{leaf_shapes(tree)}"
    )


def as_array(name: str, value: Any) -> Any:
    """Return an array. Python's floats keep the digits that tell large whole numbers apart."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple | float) and not is_traced(value):
        try:
            value = np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    is_complex = isinstance(value, np.ndarray | complex) and np.iscomplexobj(value)
    return np.asarray(value) if is_complex else as_numbers(name, value)


def as_arrays(name: str, value: Any) -> PyTree:
    """Return a pytree of arrays, in which each list has become one."""
    return jax.tree.map(
        lambda node: as_array(name, node), value, is_leaf=lambda node: type(node) is list
    )


def is_series(value: Any) -> bool:
    """Return whether the value is a column or a row of a data frame."""
    return hasattr(value, "to_numpy") and not hasattr(value, "columns")


def labels_of(value: Any) -> list[str]:
    """Return the names of the value's entries, or of its first item's if it is a list."""
    if type(value) is list and value:
        return labels_of(value[0])
    labels = value.keys() if hasattr(value, "keys") else getattr(value, "_fields", None)
    return [
        label
        for label in column_names(value) or (() if labels is None else labels)
        if isinstance(label, str)
    ]


def _is_container(value: Any) -> bool:
    """Return whether the value is a pytree that does not stand for an array, as a list does."""
    return type(value) is not list and not jax.tree_util.all_leaves([value])


def _from_series(layout: Layout, series: Any) -> Batch:
    """Read a series as one row, or as a column if a row holds only one number."""
    labels = getattr(series, "index", ())
    if any(label in labels for label in layout.labels):
        return read(layout, series.to_dict())
    if layout.size == 1 and (series.name in layout.labels or not layout.is_named):
        return _gathered(layout, layout.split(as_array(layout.root, series)[:, None]))
    has_others = layout.is_named and any(isinstance(label, str) for label in labels)
    return read(layout, series.to_dict() if has_others else series.to_numpy())


def _from_table(layout: Layout, table: Any) -> list[Any]:
    """Return a table's leaves, by position only if no name matches and one side has none."""
    given = column_names(table) or ()
    unnamed = not layout.is_named or given == tuple(map(str, range(len(given))))
    if unnamed and len(given) == layout.size and layout.labels.isdisjoint(given):
        return _from_rows(layout, as_array(layout.root, match_columns(layout.root, table, given)))
    labels = getattr(table, "columns", given)
    named = {str(label): table[label] for label in labels if str(label) in layout.labels}
    if repeated := [name for name in named if given.count(name) > 1]:
        raise ValueError(f"{layout.root} has more than one column named {repeated[0]!r}")
    for name, column in named.items():
        if np.asarray(column).dtype == object and np.ndim(column) == 1:  # A cell may hold a vector.
            named[name] = list(column)
    return _picked(layout, named, given, flat=True)


def _from_rows(layout: Layout, rows: Any) -> list[Any]:
    if not layout.is_ordered:
        raise _misshapen(
            layout,
            rows,
            "An array does not say which number is which, since a dict's entries have no order. "
            f"Give a dict or a data frame, with {list(layout.columns)!s:.200}.",
        )
    if rows.shape[-1:] != (layout.size,):
        raise _misshapen(layout, rows, f"As an array, it has {layout.size} number(s) in each row.")
    return layout.split(rows)


def _with_own_classes(layout: Layout, value: PyTree) -> Batch | None:
    """Read a value that has the layout's paths, and keep its classes, which a file lacks."""
    if type(value) is list and not isinstance(layout.like, list):
        return None
    pairs, structure = _entries(layout, value)
    same = [path for path, _ in pairs] == layout.paths
    return _gathered(layout, [leaf for _, leaf in pairs], structure) if same else None


def _entries(layout: Layout, value: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
    """Flatten the value with its paths, as far as the names that the layout knows."""

    def is_known(path: Any, node: Any) -> bool:
        return node is not None and bool(path) and layout.name_of(path) in layout.labels

    return jax.tree.flatten_with_path(value, is_known, is_leaf_takes_path=True)


def _picked(layout: Layout, named: dict[str, Any], given: tuple[str, ...], flat: bool) -> list[Any]:
    """Return each leaf, from the entry with its name or from those with its columns' names."""
    leaves, missing = [], []
    for name, columns, like in zip(layout.names, layout.leaf_columns, layout.leaves, strict=True):
        if is_key(like):
            continue
        whole = as_array(name, named[name]) if name in named else None
        if whole is not None and like.size == 1 and (flat or not whole.ndim):
            leaves.append(whole.reshape(whole.shape[:1] + like.shape))
        elif whole is not None:
            leaves.append(whole)
        elif lacking := [column for column in columns if column not in named]:
            missing += lacking
        else:
            entries = match_columns(
                layout.root, {column: named[column] for column in columns}, columns
            )
            leaves.append(entries.reshape(entries.shape[:-1] + like.shape))
    if missing:
        raise ValueError(
            f"{layout.root} lacks the columns {missing!s:.200}; it has {list(given)!s:.200}"
        )
    _check_aligned(named)
    found = zip(layout.names, layout.with_keys(leaves), strict=True)
    return [named.get(name, leaf) if is_key(leaf) else leaf for name, leaf in found]


def _leaves_in_place(layout: Layout, value: Any) -> list[Any] | None:
    """Return the leaves if the value has the layout's structure. Any tuple does for a plain one."""
    structure, like = layout.structure, layout.like
    both_tuples = isinstance(like, tuple) and isinstance(value, tuple)
    if both_tuples and tuple in (type(like), type(value)):
        structure, value = jax.tree.structure(tuple(like)), tuple(value)
    with contextlib.suppress(TypeError, ValueError):
        return None if layout.is_array else structure.flatten_up_to(value)
    return None


def _check_not_rows(layout: Layout, value: Any) -> None:
    """Refuse a value such as ((1, 2), (3, 4)), which could be two rows or two columns."""
    if type(value) not in (tuple, list) or not all(isinstance(item, type(value)) for item in value):
        return
    try:
        each_is_one = bool(value) and all(read(layout, item).shape == () for item in value)
    except ValueError:
        return
    if each_is_one:
        raise ValueError(
            f"{layout.root} is ambiguous: each of its {len(value)} items could be one "
            f"{layout.root}, or one entry of all of them. Give an array with a row for each, or "
            "make each entry an array."
        )


def _stacked(layout: Layout, items: list[Batch]) -> Batch:
    if any(item.shape for item in items):
        raise ValueError(f"each item of a list must be one {layout.root}, and not a batch")

    def stack(*leaves: Any) -> Any:
        return (jnp if is_traced(leaves) or is_key(leaves[0]) else np).stack(leaves)

    return Batch(jax.tree.map(stack, *(item.tree for item in items)), (len(items),))


def _gathered(layout: Layout, leaves: list[Any], structure: Any = None) -> Batch:
    """Check the leaves' shapes, and give those that all states share the batch's axes."""
    _check_aligned(dict(zip(layout.names, leaves, strict=True)))
    arrays = list(map(as_array, layout.names, leaves))
    structure = layout.structure if structure is None else structure
    shapes = []
    for array, like in zip(arrays, layout.leaves, strict=True):
        axes = array.ndim - like.ndim
        if axes < 0 or array.shape[axes:] != like.shape or is_key(array) != is_key(like):
            raise _misshapen(layout, structure.unflatten(arrays), "A batch has its axes in front.")
        shapes.append(array.shape[:axes])
    shape = common_shape(dict(zip(layout.names, shapes, strict=True)))
    arrays = [
        as_whole(array, like) if own == shape else repeat_over(as_whole(array, like), shape)
        for array, like, own in zip(arrays, layout.leaves, shapes, strict=True)
    ]
    return Batch(structure.unflatten(arrays), shape)


def common_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """Return the batches' one shape. Broadcasting would turn (n, 1) and (n,) into (n, n)."""
    batches = {name: shape for name, shape in shapes.items() if shape}
    if len(set(batches.values())) > 1:
        raise ValueError(
            f"the batches must have one shape, got {batches!s:.300}. What all states share is "
            "given once, with no axis for the batch."
        )
    return next(iter(batches.values()), ())


def repeat_over(leaf: Any, shape: tuple[int, ...]) -> Any:
    """Return the leaf of one state, repeated over a batch."""
    xp = jnp if is_traced(leaf) or is_key(leaf) else np
    return xp.broadcast_to(leaf, (*shape, *leaf.shape))


def as_whole(array: Any, like: jax.ShapeDtypeStruct) -> Any:
    """Return whole floats in the type of `like`, since floats cannot index and may round."""
    if is_traced(array) or is_key(like) or is_float(like) or not is_float(array):
        return array
    with np.errstate(invalid="ignore"):
        whole = np.asarray(array).astype(like.dtype)
    return whole if np.array_equal(whole, array) else array


def _check_aligned(named: dict[str, Any]) -> None:
    series = [name for name in named if is_series(named[name])]
    for other in series[1:]:
        if getattr(named[other], "index", None) is not getattr(named[series[0]], "index", None):
            check_aligned(**{name: named[name] for name in (series[0], other)})


def _misshapen(layout: Layout, value: PyTree, remedy: str) -> ValueError:
    return ValueError(
        f"{layout.root} must have shape {leaf_shapes(layout.like)}, got {leaf_shapes(value)}. "
        f"{remedy}"
    )
