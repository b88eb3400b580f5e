"""Small array and pytree helpers that the solvers share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Integer

from jaxrl_recover._jax import PyTree, is_eager

Tree = TypeVar("Tree")


def nonzero(value: jax.Array) -> jax.Array:
    """Return the value with 1 in place of 0, as a divisor under which 0/0 is 0."""
    return jnp.where(value == 0, 1, value)


def masked(values: jax.Array, mask: ArrayLike) -> jax.Array:
    """Return the values times a boolean mask. Unlike `jnp.where`, it does not hide a NaN."""
    return values * jnp.asarray(mask, values.dtype)


def rms(values: jax.Array, axis: int | None = None) -> jax.Array:
    """Return the root mean square, safe from overflow and underflow of the squares."""
    peak = nonzero(jnp.max(jnp.abs(values), axis, keepdims=True))
    return jnp.squeeze(peak, axis) * jnp.sqrt(jnp.mean((values / peak) ** 2, axis))


def unit_rows(rows: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """Divide each row by its length. Zero rows stay zero."""
    return rows / nonzero(jnp.linalg.norm(rows, axis=-1, keepdims=True))


def sign(values: jax.Array) -> jax.Array:
    """Return -1 for each negative value, and +1 for each other value."""
    return jnp.where(values < 0, -1, 1).astype(values.dtype)


def fixed_probes(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Return normal draws that are always the same, and for which no code is compiled."""
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def bits(codes: Integer[Array, "*batch"], count: int) -> Bool[Array, "*batch count"]:
    """Return the lowest `count` binary digits of each code, on a new last axis."""
    return (codes[..., None] >> jnp.arange(count, dtype=codes.dtype)) & 1 == 1


def sort_floats(values: Float[Array, " n"]) -> Float[Array, " n"]:
    """Sort finite floats by way of their bits, which a CPU does 4 times faster than `jnp.sort`."""
    codes = jax.lax.sort(_ordered_codes(values), is_stable=False)
    return jax.lax.bitcast_convert_type(_in_order(codes), values.dtype)


def select_float(values: Float[Array, " n"], rank: jax.Array | int) -> Float[Array, ""]:
    """Return the value of this rank in rising order, by bisection on the bits and with no sort."""
    codes = _ordered_codes(values)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        below = jnp.sum(codes <= middle, dtype=jnp.int32) > rank
        return jnp.where(below, low, middle + 1), jnp.where(below, middle, high)

    found = jax.lax.fori_loop(0, 8 * codes.dtype.itemsize, halve, (codes.min(), codes.max()))[1]
    return jax.lax.bitcast_convert_type(_in_order(found), values.dtype)


def _ordered_codes(values: jax.Array) -> jax.Array:
    """Return integers that are in the same order as the floats."""
    kind = jnp.dtype(f"int{8 * values.dtype.itemsize}")
    return _in_order(jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), kind))


def _in_order(codes: jax.Array) -> jax.Array:
    """Map floats' bits to integers in the floats' own order. It is its own inverse."""
    return jnp.where(codes < 0, codes ^ jnp.iinfo(codes.dtype).max, codes)


def draw_evenly(odds: Float[Array, " n"], count: int, phase: jax.Array) -> Int[Array, " count"]:
    """Draw `count` indices in proportion to `odds`, by systematic sampling from `phase` < 1."""
    totals = jnp.cumsum(odds)
    steps = jnp.arange(count, dtype=jnp.result_type(phase))
    places = ((steps + phase) / count).astype(odds.dtype) * totals[-1]
    return jnp.searchsorted(totals, places).clip(max=len(odds) - 1)


def choose(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves of two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(tree: Tree, index: Any) -> Tree:
    """Index every leaf along its first axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(batches: Sequence[PyTree]) -> PyTree:
    """Join pytrees of one structure along the first axis of every leaf, in NumPy."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def group_equal(
    columns: Sequence[np.ndarray],
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " groups"]]:
    """Return an order that brings equal rows together, and where in it each group begins."""
    order = np.lexsort(columns)
    new = np.arange(len(order)) == 0
    for column in columns:
        ordered = column[order]
        new[1:] |= ordered[1:] != ordered[:-1]
    return order, np.flatnonzero(new)


def hash_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return a 64-bit code for each row of the arrays side by side. Equal rows share one."""
    codes = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        for column in array.reshape(len(array), -1).view(f"u{array.itemsize}").T:
            codes = (codes + column + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            codes ^= codes >> np.uint64(29)
    return codes


def host_generator(key: jax.Array) -> np.random.Generator:
    """Return a NumPy generator that is seeded by a JAX key, with nothing compiled."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def zeros_like_result(function: Callable[..., Tree], *arguments: PyTree) -> Tree:
    """Return zeros shaped like `function(*arguments)`, which is traced and not run."""
    shapes = jax.eval_shape(function, *arguments)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


def zero_stacks(shapes: PyTree, *axes: int) -> PyTree:
    """Return zeros of each leaf's shape and type, with `axes` as further leading axes."""

    def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
        # From the host where it can be, since `jnp.zeros` compiles for each shape.
        on_host = is_eager() and isinstance(like.dtype, np.dtype)
        return jax.device_put((np if on_host else jnp).zeros((*axes, *like.shape), like.dtype))

    return jax.tree.map(zeros, shapes)


def leaf_shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: getattr(leaf, "shape", ()), tree)


def same_shapes(first: PyTree, second: PyTree) -> bool:
    """Return whether two pytrees have one structure, and leaves of the same shapes."""
    layouts = [jax.tree.flatten(leaf_shapes(tree)) for tree in (first, second)]
    return layouts[0] == layouts[1]


def is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(leaf), jnp.floating))


def is_key(leaf: Any) -> bool:
    """Return whether an array or a shape struct holds typed random keys."""
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def as_plain_array(leaf: jax.Array) -> jax.Array:
    """Return random keys as their bits, and any other array as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def restore_like(leaf: jax.Array, like: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> jax.Array:
    """Undo `as_plain_array`, given the shape and the type of the original array."""
    if is_key(like):
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return leaf


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Return whether every float leaf is free of NaN and infinity."""
    flags = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    return jnp.array(flags, bool).all()


def cast_floats(tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast the float leaves to `dtype`, and leave the other leaves alone."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


class Reparametrised(abc.ABC):
    """A pytree that solvers move by other parameters than its leaves."""

    @abc.abstractmethod
    def free_parameters(self) -> jax.Array: ...

    @abc.abstractmethod
    def with_free_parameters(self, values: jax.Array) -> Self: ...


class Gauged(abc.ABC):
    """A pytree with a convention for the parameters that its function leaves open."""

    @abc.abstractmethod
    def in_gauge_of(self, reference: Self) -> Self: ...


def flatten_floats(tree: Tree) -> tuple[Float[Array, " size"], Callable[[jax.Array], Tree]]:
    """Return the float leaves as one vector, and a function that rebuilds the tree from one."""
    parts, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Reparametrised))

    def free(part: PyTree) -> jax.Array | None:
        if isinstance(part, Reparametrised):
            return part.free_parameters()
        # On one core, XLA cannot compile a solver that splits an empty leaf off its vector.
        return part if is_float(part) and jnp.size(part) else None

    def moved(part: PyTree, new: jax.Array | None) -> PyTree:
        if new is None:
            return part
        return part.with_free_parameters(new) if isinstance(part, Reparametrised) else new

    vector, unravel = ravel_pytree([free(part) for part in parts])
    return vector, lambda values: jax.tree.unflatten(structure, map(moved, parts, unravel(values)))


def tree_type(tree: PyTree) -> tuple[object, ...]:
    """Return a tree's structure, shapes and types. Trees that agree in them can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)


def stack_trees(trees: Sequence[Tree]) -> Tree:
    """Stack concrete trees on a new first axis. NumPy does it, with nothing to compile."""

    def stack(*leaves: Any) -> Any:
        keys = isinstance(leaves[0], jax.Array) and not isinstance(leaves[0].dtype, np.dtype)
        return jnp.stack(leaves) if keys else np.stack(leaves)

    return jax.tree.map(stack, *trees)


def gram_inverse(gram: Float[Array, "m m"], ridge: jax.Array | float = 0.0) -> Float[Array, "m m"]:
    """Invert a semidefinite matrix, with a ridge of at least round-off on its unit diagonal."""
    scaled, scale = _unit_diagonal(gram, ridge)
    factor, identity = jnp.linalg.cholesky(scaled), jnp.eye(len(gram), dtype=gram.dtype)
    return jax.scipy.linalg.cho_solve((factor, True), identity) / scale / scale[:, None]


def gram_solver(gram: Float[Array, "m m"], ridge: float) -> Callable[[jax.Array], jax.Array]:
    """Return the function that multiplies a vector by `gram_inverse`, which is not formed."""
    scaled, scale = _unit_diagonal(gram, ridge)
    # LAPACK reads columns, so the transpose of this symmetric matrix needs no copy.
    factor = jax.lax.linalg.cholesky(scaled.T, symmetrize_input=False)
    return lambda vector: jax.scipy.linalg.cho_solve((factor, True), vector / scale) / scale


def _unit_diagonal(
    gram: Float[Array, "m m"], ridge: jax.Array | float
) -> tuple[Float[Array, "m m"], Float[Array, " m"]]:
    """Return the matrix scaled to a unit diagonal plus a ridge, and the scale of each row."""
    scale, identity = nonzero(jnp.sqrt(jnp.diag(gram))), jnp.eye(len(gram), dtype=gram.dtype)
    ridge = ridge + 8 * len(gram) * jnp.finfo(gram.dtype).eps
    return gram / scale / scale[:, None] + ridge * identity, scale


def regress(features: Float[Array, "n m"], target: Float[Array, " n"]) -> Float[Array, " m"]:
    """Return the least-squares coefficients of the target on a few features."""
    inverse = gram_inverse(features.T @ features)
    first = inverse @ (target @ features)
    # One correction removes the ridge's bias and the normal equations' round-off.
    return first + inverse @ ((target - features @ first) @ features)
