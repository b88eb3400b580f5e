"""Calling NumPy functions of a batch, features among them, from JAX code written for one state."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped, UInt32

from jaxrl_recover._jax import PyTree, callback
from jaxrl_recover.actions import ActionSet, Ball, Box, Finite, sample_many
from jaxrl_recover.inputs import as_key
from jaxrl_recover.mdp.simulator import Features, State
from jaxrl_recover.numerics.arrays import nonzero, take

Function = Callable[..., PyTree]
"""A user's function, written in NumPy."""

TRIAL_BATCH = 7  # The rows on which such a function is first tried.
# XLA may run two callbacks at once, and they may share one environment.
_ONE_AT_A_TIME = threading.RLock()


def call_on_host(
    function: Function,
    result: PyTree,
    h: ArrayLike,
    *arguments: PyTree,
    key: jax.Array | None = None,
    stochastic: bool = False,
    once: bool = False,
    by_row: bool = False,
) -> PyTree:
    """Return this state's row of `function(h, *batches)`, which is shaped like `result`.

    Under any nest of `vmap`s there is one call a level, with an int `h` and one batch axis. The
    function gets copies, with floats in float64. With a `key`, the first batch is of seeds, and
    each problem has calls of its own, unless `by_row` says that each row draws from its own seed.
    With `once`, the function has effects: each row is a call of its own, which the compiler
    neither drops nor repeats.
    """
    result = jax.tree.map(lambda like: shaped(like.shape, like.dtype), result)
    seeds = () if key is None else (jax.random.key_data(as_key(key)),)
    inputs = jax.tree.map(jnp.asarray, (jnp.asarray(h, jnp.int32), *seeds, *arguments))
    dtypes = jax.tree.map(lambda leaf: leaf.dtype, inputs)

    def on_host(*words: PyTree) -> PyTree:
        levels, *given = jax.tree.map(_from_words, words, dtypes)
        outer, count = levels.shape, levels.size
        batches = jax.tree.map(
            lambda leaf: _to_host(leaf).reshape(count, *leaf.shape[len(outer) :]), given
        )
        together = key is None or by_row
        problems = np.zeros(count, int) if together else _problems(given[0], stochastic)
        rows = jax.tree.map(lambda like: np.empty((count, *like.shape), like.dtype), result)
        for members in _call_groups(levels.ravel(), problems):
            with _ONE_AT_A_TIME:
                found = function(int(levels.flat[members[0]]), *take(batches, members))
            put_rows(rows, members, found)
        return jax.tree.map(lambda leaf: _to_words(leaf.reshape((*outer, *leaf.shape[1:]))), rows)

    sent, wanted = jax.tree.map(_send, inputs), jax.eval_shape(partial(jax.tree.map, _send), result)
    answer = callback(on_host, wanted, *sent, vmap_method=None if once else "broadcast_all")
    return jax.tree.map(_receive, answer, result)


# A callback may run on a thread that is outside `jax.enable_x64(True)`, where JAX would narrow
# whatever has 64 bits. So such numbers travel as pairs of words.
def _send(leaf: jax.Array) -> jax.Array:
    """Return the array as it travels: a 64-bit number becomes two 32-bit words."""
    return _split(leaf) if leaf.dtype.itemsize == 8 else leaf


@jax.custom_jvp
def _split(leaf: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(leaf, np.uint32)


@_split.defjvp
def _refuse_derivative(primals: PyTree, tangents: PyTree) -> NoReturn:
    raise ValueError("a function that runs on the host cannot be differentiated")  # And is not 0.


def _receive(words: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, like.dtype) if like.dtype.itemsize == 8 else words


def _from_words(words: ArrayLike, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(words)
    return np.ascontiguousarray(array).view(dtype)[..., 0] if dtype.itemsize == 8 else array


def _to_words(array: np.ndarray) -> np.ndarray:
    return array[..., None].view(np.uint32) if array.itemsize == 8 else array


def _problems(
    seeds: UInt32[np.ndarray, "*batch words"], stochastic: bool
) -> Int[np.ndarray, " rows"]:
    """Return the number of each row's problem, given the seeds of a nest of `vmap`s.

    The innermost axis on which keys differ holds one problem's episodes, and those outside it
    hold problems. Where such an axis repeats one key, only a `stochastic` step needs it split.
    """
    outer = seeds.shape[:-1]
    varied = [size <= 1 or (seeds != seeds.take([0], at)).any() for at, size in enumerate(outer)]
    episodes = max(np.flatnonzero(varied), default=0)
    split = [(stochastic or varied[at]) and at < episodes for at in range(len(outer))]
    shape = np.where(np.array(split, bool), outer, 1).astype(int)
    return np.broadcast_to(np.arange(shape.prod()).reshape(shape), outer).ravel()


def _call_groups(
    levels: Int[np.ndarray, " rows"], problems: Int[np.ndarray, " rows"]
) -> list[np.ndarray]:
    """Return the rows of each level of each problem, in order."""
    order = np.lexsort((levels, problems))
    changes = np.diff(levels[order]) | np.diff(problems[order])
    return np.split(order, np.flatnonzero(changes) + 1) if len(order) else []


def _to_host(leaf: ArrayLike) -> np.ndarray:
    array = np.asarray(leaf)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def put_rows(tree: PyTree, rows: np.ndarray, values: PyTree) -> None:
    """Write `values` into these rows of every leaf of `tree`."""
    for leaf, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
        leaf[rows] = value


def generator(seeds: np.ndarray) -> np.random.Generator:
    """Return one generator for all the seeds of one problem."""
    return np.random.default_rng(seeds[0])


def row_generators(seeds: np.ndarray) -> Iterator[np.random.Generator]:
    """Yield for each row a generator whose draws depend on that row's seed alone.

    It is one object, whose state is set again for each row: making a generator takes ten times
    as long. Philox only counts, so a seed can be its key as it stands.
    """
    words = np.zeros((len(seeds), 4), np.uint32)
    words[:, : seeds.shape[1]] = seeds
    bits, zeros = np.random.Philox(key=0), [0] * 4
    rng, position = np.random.Generator(bits), {"counter": zeros}
    state: Any = bits.state | {"state": position, "buffer": zeros}
    for key in words.view(np.uint64).tolist():
        position["key"] = key
        bits.state = state
        yield rng


def distinct_seeds(
    seeds: UInt32[np.ndarray, "n words"],
) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " n"]]:
    """Return the first row of each distinct seed, in order, and each row's place among those."""
    words = np.ascontiguousarray(seeds)
    size = words.itemsize * words.shape[1]
    # One number a row sorts many times faster than rows do.
    names = words.view(np.uint64 if size == 8 else f"V{size}").ravel()
    _, first, inverse = np.unique(names, return_index=True, return_inverse=True)
    order = np.argsort(first)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return first[order], places[inverse]


def seeded_batches(
    seeds: UInt32[np.ndarray, "n words"], rows: Int[np.ndarray, " rows"]
) -> Iterator[tuple[np.random.Generator, np.ndarray]]:
    """Yield `rows` in batches, each with a generator, such that equal seeds meet equal draws.

    Seeds that occur m times make m batches, with each seed in the same place and the same
    generator in all of them. Seeds that are all distinct make one, with `generator(seeds)`.
    """
    first, places = distinct_seeds(seeds[rows])
    if len(first) == len(rows):
        yield generator(seeds), rows
        return
    repeats = np.bincount(places)[places]
    for count in np.unique(repeats):
        alike = repeats == count
        batches = rows[alike][np.argsort(places[alike], kind="stable")].reshape(-1, count).T
        for batch in batches:
            yield generator(seeds[batch[:1]]), batch


def shaped(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Return a shape struct, with the type that JAX would give to `dtype`."""
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def common_row(dtype: DTypeLike, *batches: np.ndarray) -> jax.ShapeDtypeStruct:
    """Return the shape of a row, in a type that holds all the batches. Floats take `dtype`."""
    kind = np.result_type(*batches)
    return shaped(batches[0].shape[1:], dtype if kind.kind == "f" else kind)


def as_batch(name: str, what: str, value: object, count: int, like: PyTree = None) -> PyTree:
    """Check what the function `name` returned, and return it as arrays of `count` rows.

    Each row must be shaped like `like`, if that is given.
    """
    batch = jax.tree.map(as_array, value, is_leaf=lambda node: isinstance(node, list))
    leaves = jax.tree.leaves(batch)
    if not leaves or any(leaf.dtype.kind not in "biuf" for leaf in leaves):
        raise TypeError(f"{name} must return {what} as arrays of real numbers, got {value!r:.200}")
    found = jax.tree.map(np.shape, batch)
    if like is None:
        wanted = jax.tree.map(lambda leaf: (count, *leaf.shape[1:]), batch)
    else:
        wanted = jax.tree.map(lambda leaf: (count, *leaf.shape), like)
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
        raise ValueError(
            f"{name} must return {what} of shape {wanted} for a batch of {count}, got {found}"
        )
    for leaf, known in zip(leaves, jax.tree.leaves(like), strict=False):
        if not np.can_cast(leaf.dtype, known.dtype, "same_kind"):
            raise TypeError(f"{name} must return {what} of type {known.dtype}, got {leaf.dtype}")
    return batch


def as_array(value: object) -> np.ndarray:
    """Return `value` as an array, whose type is `object` if it is a ragged list."""
    try:
        return np.asarray(value)
    except ValueError:
        return np.asarray(None)


def trial_vectors(
    name: str, length: str, value: object, count: int
) -> Shaped[np.ndarray, "count length"]:
    """Check that the function `name` gave one vector for each trial row, and return them."""
    vectors = as_batch(name, "vectors", value, count)
    if not isinstance(vectors, np.ndarray) or vectors.ndim != 2:
        shapes = jax.tree.map(np.shape, vectors)
        raise ValueError(f"{name} must return shape ({count}, {length}), got {shapes}")
    return vectors


def trial_rows(members: ActionSet, count: int) -> Shaped[np.ndarray, "count ..."]:
    """Return members of a set, the same each time, to try the user's functions on."""
    return _to_host(sample_many(jax.random.key(0), members, count))


def host_features(
    function: Function, dim: int, actions: ActionSet, affine: bool, dtype: DTypeLike
) -> Features:
    """Return `function(h, states, actions) -> (n, d)` as the `features` of a `Simulator`."""
    vector = shaped((dim,), dtype)

    def checked(h: int, states: PyTree, chosen: np.ndarray) -> np.ndarray:
        return as_batch("features", "vectors", function(h, states, chosen), len(chosen), vector)

    def plain(h: jax.Array, state: State, action: jax.Array) -> jax.Array:
        return call_on_host(checked, vector, h, state, action)

    if isinstance(actions, Finite):
        return plain
    features = jax.custom_jvp(plain)

    def differentiate(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
        h, state, action = primals
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[:2])):
            raise TypeError("NumPy features can be differentiated in the action alone")
        # This calls `features` again, so a second derivative is a difference of differences.
        slopes = _slopes(lambda at: features(h, state, at), actions, action, affine, dtype)
        along = jnp.sum(slopes * tangents[2][:, None], axis=0).astype(dtype)
        return features(h, state, action), along

    features.defjvp(differentiate, symbolic_zeros=True)
    return lambda h, state, action: features(h, state, action)


def _slopes(
    function: Callable[[jax.Array], jax.Array],
    actions: ActionSet,
    action: Float[Array, " m"],
    affine: bool,
    dtype: DTypeLike,
) -> Float[Array, "m d"]:
    """Return the derivative along each axis, from points of the action set alone.

    Each axis has two anchors well inside the set. The set is convex, so it also holds the
    points part of the way from `action` to them, even if `action` is on its boundary.
    """
    if isinstance(actions, Box):
        centre, reach = (actions.low + actions.high) / 2, (actions.high - actions.low) / 4
    elif isinstance(actions, Ball):
        centre, reach = jnp.zeros(actions.dim), jnp.full(actions.dim, actions.radius / 2)
    else:
        centre = jax.lax.stop_gradient(action)
        reach = jnp.maximum(1, jnp.abs(centre))
    anchors = jnp.stack([centre + jnp.diag(reach), centre - jnp.diag(reach)]).astype(action.dtype)

    def secants(points: jax.Array) -> jax.Array:
        values = jnp.vectorize(function, signature="(m)->(d)")(points)
        return (values[..., 0, :, :] - values[..., 1, :, :]) / nonzero(2 * reach)[:, None]

    if affine:
        return secants(anchors)
    # This share of the way balances round-off and truncation in a second derivative.
    share = float(max(jnp.finfo(dtype).eps, jnp.finfo(action.dtype).eps)) ** 0.25
    near, far = secants(jnp.stack([action + t * (anchors - action) for t in (share, 2 * share)]))
    return (4 * near - far) / (2 * share)
