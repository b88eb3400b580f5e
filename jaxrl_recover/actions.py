"""Action sets. Each can sample a member, project onto itself, and test membership."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real, Shaped

from jaxrl_recover._jax import is_traced, pytree, replace, static
from jaxrl_recover.inputs import (
    as_count,
    as_floats,
    as_numbers,
    check_aligned,
    check_finite,
    check_no_wrapping,
    check_positive,
    common_dtype,
    promoted,
)
from jaxrl_recover.numerics.arrays import Tree, cast_floats, is_float, nonzero, unit_rows


@pytree
class Finite:
    """The rows of `array`. They may be scalars or vectors, and integers stay integers.

    Examples:
        >>> rr.Finite(range(3)).array.tolist()
        [0, 1, 2]
    """

    array: Shaped[Array, " count *action"]

    def __post_init__(self) -> None:
        array = as_numbers("array", self.array)
        if array.ndim == 0 or len(array) == 0:
            raise ValueError(f"array must hold one action a row, got shape {array.shape}")
        check_finite("array", array)
        check_no_wrapping("array", array)
        object.__setattr__(self, "array", jnp.asarray(array))

    def sample(self, key: PRNGKeyArray, dtype: DTypeLike = float) -> Shaped[Array, "*action"]:
        """Return a uniformly chosen row, in the array's own type."""
        return jax.random.choice(key, self.array)

    def project(self, action: jax.Array) -> Shaped[Array, "*action"]:
        """Return the nearest row."""
        return self.array[self.nearest(action)]

    def nearest(
        self, action: jax.Array, among: Bool[Array, "#count"] | Bool[Array, ""] | bool = True
    ) -> Int[Array, ""]:
        """Return the number of the nearest row, of those that the mask `among` holds."""
        return jnp.argmin(jnp.where(among, self._distances(action), jnp.inf))

    def contains(self, action: jax.Array) -> Bool[Array, ""]:
        """Return whether the action is a member, up to round-off."""
        slack = _slack(action) * jnp.max(jnp.abs(self.array.astype(float)))
        # However large whole numbers are, the next one is no round-off.
        slack = jnp.where(
            jnp.all(self.array.astype(float) % 1 == 0), jnp.minimum(slack, 0.25), slack
        )
        return jnp.min(self._distances(action)) <= slack

    def _distances(self, action: jax.Array) -> Float[Array, " count"]:
        action = jnp.asarray(action)
        differences = self.array.astype(float) - action.astype(float)
        if not (is_float(self.array) or is_float(action)):  # Large integers may round to one float.
            unequal = jnp.not_equal(*promoted(self.array, action))
            differences = jnp.maximum(jnp.abs(differences), unequal.astype(float))
        return jnp.linalg.norm(differences.reshape(len(self.array), -1), axis=1)


@pytree
class Ball:
    """The vectors of length `dim` whose Euclidean norm is at most `radius`.

    Examples:
        >>> bool(rr.Ball(2, radius=5).contains(jnp.array([3.0, 3.0])))
        True
    """

    dim: int = static()
    radius: Real[Array, ""] | float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_count("dim", self.dim))
        check_positive("radius", self.radius, finite=True)

    def sample(self, key: PRNGKeyArray, dtype: DTypeLike = float) -> Float[Array, " dim"]:
        """Return a uniform point: a uniform point on a sphere, less two of its coordinates."""
        on_sphere = unit_rows(jax.random.normal(key, (self.dim + 2,), dtype))
        return jnp.multiply(*promoted(self.radius, on_sphere[2:])).astype(on_sphere.dtype)

    def project(self, action: jax.Array) -> jax.Array:
        """Return the nearest member."""
        action, radius, _ = promoted(action, self.radius, 1.0)
        return action * jnp.minimum(1, radius / nonzero(jnp.linalg.norm(action)))

    def contains(self, action: jax.Array) -> Bool[Array, ""]:
        """Return whether the action is a member, up to round-off."""
        point, radius, _ = promoted(action, self.radius, 1.0)
        return jnp.linalg.norm(point) <= radius * (1 + _slack(action))


@pytree
class Box:
    """The vectors between `low` and `high`, entry by entry. One bound may be a scalar.

    Examples:
        >>> rr.Box([-1, 0], 2).high.tolist()
        [2.0, 2.0]
    """

    low: Float[Array, " dim"]
    high: Float[Array, " dim"]

    def __post_init__(self) -> None:
        vars(self).update(_as_bounds(self.low, self.high, as_floats))

    @property
    def dim(self) -> int:
        return self.low.shape[-1]

    def sample(self, key: PRNGKeyArray, dtype: DTypeLike = float) -> Float[Array, " dim"]:
        """Return a uniform point."""
        return jax.random.uniform(key, (self.dim,), dtype, self.low, self.high)

    def project(self, action: jax.Array) -> jax.Array:
        """Return the nearest member."""
        return jnp.clip(*promoted(action, self.low, self.high))

    def contains(self, action: jax.Array) -> Bool[Array, ""]:
        """Return whether the action is a member, up to round-off."""
        point, low, high = promoted(action, self.low, self.high)
        margin = _slack(action) * jnp.maximum(jnp.abs(low), jnp.abs(high))
        return jnp.all(jnp.abs(point - self.project(action)) <= margin)


@pytree
class Integers:
    """The vectors of whole numbers from `low` to `high`, both included. One may be a scalar.

    `solve` enumerates a small set. On a large one it trains with fractions, and rounds to act.

    Examples:
        >>> rr.Integers([0, -1], 1).rows().tolist()
        [[0, -1], [0, 0], [0, 1], [1, -1], [1, 0], [1, 1]]
    """

    low: Int[Array, " dim"]
    high: Int[Array, " dim"]
    counts: tuple[int, ...] = static(init=False)  # Of each entry's values.

    def __post_init__(self) -> None:
        with jax.ensure_compile_time_eval():  # The set may be made inside `jit`.
            bounds = _as_bounds(self.low, self.high, _as_whole_numbers)
        low, high = (np.asarray(bound, np.int64) for bound in bounds.values())
        vars(self).update(bounds, counts=tuple((high - low + 1).tolist()))

    @property
    def dim(self) -> int:
        return len(self.counts)

    @property
    def size(self) -> int:
        """Return the number of members."""
        return math.prod(self.counts)

    def rows(self) -> Int[Array, "size dim"]:
        """Return all members, one a row."""
        return self.low + np.indices(self.counts, self.low.dtype).reshape(self.dim, -1).T

    def sample(self, key: PRNGKeyArray, dtype: DTypeLike = float) -> Int[Array, " dim"]:
        """Return a uniformly chosen member, as integers."""
        return jax.random.randint(key, (self.dim,), self.low, self.high + 1, self.low.dtype)

    def project(self, action: jax.Array) -> jax.Array:
        """Return the nearest member."""
        nearest = jnp.clip(*promoted(jnp.round(jnp.asarray(action)), self.low, self.high))
        return nearest.astype(self.low.dtype)

    def contains(self, action: jax.Array) -> Bool[Array, ""]:
        """Return whether the action is a member."""
        return jnp.all(jnp.equal(*promoted(action, self.project(action))))


@pytree
class Unbounded:
    """All vectors of length `dim`.

    Examples:
        >>> rr.Unbounded(3).sample(key).shape
        (3,)
    """

    dim: int = static()

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", as_count("dim", self.dim))

    def sample(self, key: PRNGKeyArray, dtype: DTypeLike = float) -> Float[Array, " dim"]:
        """Return a standard Gaussian point."""
        return jax.random.normal(key, (self.dim,), dtype)

    def project(self, action: jax.Array) -> jax.Array:
        """Return the nearest member."""
        return jnp.asarray(action)

    def contains(self, action: jax.Array) -> Bool[Array, ""]:
        """Return whether the action is a member."""
        return jnp.isfinite(jnp.asarray(action)).all()


ActionSet = Finite | Ball | Box | Integers | Unbounded


def _as_bounds(low: Any, high: Any, convert: Callable[[str, Any], jax.Array]) -> dict[str, Any]:
    check_aligned(low=low, high=high)
    low, high = jnp.atleast_1d(convert("low", low)), jnp.atleast_1d(convert("high", high))
    sizes = {low.size, high.size}
    if low.ndim > 1 or high.ndim > 1 or 0 in sizes or len(sizes - {1}) > 1:
        raise ValueError(
            f"low and high must be vectors of one length, got {low.shape} and {high.shape}"
        )
    if not is_traced((low, high)) and np.any(np.asarray(low) > np.asarray(high)):
        raise ValueError(f"low must not exceed high, got low={low} and high={high}")
    return dict(zip(("low", "high"), jnp.broadcast_arrays(low, high), strict=True))


def _as_whole_numbers(name: str, value: object) -> jax.Array:
    if is_traced(value):
        raise TypeError(f"{name} must be known: it cannot be traced by jit or vmap. Use limits.")
    numbers = np.asarray(as_numbers(name, value), float)
    if not np.all((np.abs(numbers) < 2**31 - 1) & (numbers == np.round(numbers))):
        raise ValueError(f"{name} must be whole numbers that fit in 32 bits, got {value}")
    return jnp.asarray(numbers.astype(np.int64), int)


def check_set(name: str, value: object) -> None:
    if not isinstance(value, ActionSet):
        raise TypeError(f"{name} must be Finite, Ball, Box, Integers or Unbounded, got {value!r}")


def sample_many(
    key: PRNGKeyArray, actions: ActionSet, count: int, dtype: DTypeLike = float
) -> Shaped[Array, "count ..."]:
    """Return `count` independent samples, one a row."""
    return jax.vmap(lambda key: actions.sample(key, dtype))(jax.random.split(key, count))


def cast_inwards(tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast a tree's floats, and round each `Box` inwards: 0.4 in float32 would be 0.40000001."""

    def cast(node: Tree) -> Tree:
        if not isinstance(node, Box) or node.low.dtype.itemsize <= np.dtype(dtype).itemsize:
            return cast_floats(node, dtype)
        low, high = round_inwards(node.low, node.high, dtype)
        return replace(node, low=low, high=high)

    return jax.tree.map(cast, tree, is_leaf=lambda node: isinstance(node, Box))


def round_inwards(
    low: np.ndarray | jax.Array, high: np.ndarray | jax.Array, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Return the widest bounds in `dtype` within these, or the nearest if there are none."""
    xp = low.__array_namespace__()  # NumPy can compare in float64 where JAX cannot.
    near_low, near_high = low.astype(dtype), high.astype(dtype)
    return (
        jnp.asarray(xp.where(near_low < low, xp.nextafter(near_low, near_high), near_low)),
        jnp.asarray(xp.where(near_high > high, xp.nextafter(near_high, near_low), near_high)),
    )


def _slack(action: jax.Array) -> float:
    """Return the relative round-off up to which membership is tested."""
    return 16 * float(jnp.finfo(common_dtype(jnp.asarray(action), 1.0)).eps)
