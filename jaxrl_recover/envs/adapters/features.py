"""NumPy features, with the derivatives in the action that planning needs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxrl_recover.actions import ActionSet, Ball, Box, Finite
from jaxrl_recover.envs.adapters.callbacks import as_batch, call_on_host, shaped
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.planning.simulator import Features, State


def try_features(function: Callable[..., Any], states: Any, actions: np.ndarray) -> np.ndarray:
    """The features of a trial batch, which show their length and type."""
    x = as_batch("features", "vectors", function(0, states, actions), len(actions))
    if not isinstance(x, np.ndarray) or x.ndim != 2:
        shapes = jax.tree.map(np.shape, x)
        raise ValueError(f"features must return shape ({len(actions)}, d), got {shapes}")
    return x


def host_features(
    function: Callable[..., Any], dim: int, actions: ActionSet, affine: bool, dtype: Any
) -> Features:
    """`function(h, states, actions) -> (n, d)` as the `features` of a `Simulator`."""
    vector = shaped((dim,), dtype)

    def checked(h: int, states: Any, chosen: np.ndarray) -> np.ndarray:
        return as_batch("features", "vectors", function(h, states, chosen), len(chosen), vector)

    def plain(h: jax.Array, state: State, action: jax.Array) -> jax.Array:
        return call_on_host(checked, vector, h, state, action)

    if isinstance(actions, Finite):
        return plain
    features = jax.custom_jvp(plain)

    def differentiate(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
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
    action: jax.Array,
    affine: bool,
    dtype: Any,
) -> jax.Array:
    """The derivative along each axis, (m, d), from points of the action set alone.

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
