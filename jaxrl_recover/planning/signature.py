"""The shapes and types that a simulator works in, found and checked without running it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.inputs import as_pair, working_dtype
from jaxrl_recover.numerics.arrays import is_float, leaf_shapes, same_shapes
from jaxrl_recover.planning.simulator import Simulator, State, check_simulator
from jaxrl_recover.tracing import is_traced

LEVEL = jax.ShapeDtypeStruct((), jnp.int32)


class Signature(NamedTuple):
    """Shape structs of a state and an action, and the float type that labels are good to."""

    state: Any
    action: jax.ShapeDtypeStruct
    dtype: Any


def find_signature(sim: Simulator, dtype: Any) -> Signature:
    """Raises an error that names the function, if one returns the wrong thing."""
    check_simulator(sim)
    key = jax.eval_shape(jax.random.key, 0)
    action = jax.eval_shape(lambda key: sim.actions.sample(key, dtype), key)
    state = result_of("reset", sim.reset, key)
    point = jax.ShapeDtypeStruct((sim.dim or 0,), dtype)
    for name, arguments in (("locate", (LEVEL, point)), ("probe", (key, LEVEL))):
        if (function := getattr(sim, name)) is not None:
            found, chosen = as_pair(name, "(state, action)", result_of(name, function, *arguments))
            state = _common_state(name, state, found)
            expect_shape(name, "an action", chosen, action.shape)
    for _ in range(2):  # A step may turn an integer state into floats, which the next one sees.
        result = result_of("step", sim.step, key, LEVEL, state, action)
        reward, following = as_pair("step", "(reward, next_state)", result)
        expect_shape("step", "a reward", reward, ())
        state = _common_state("step", state, following)
    dtypes = [dtype, reward.dtype]
    if sim.features is not None:
        features = result_of("features", sim.features, LEVEL, state, action)
        expect_shape("features", "a vector", features, (sim.dim,))
        dtypes.append(features.dtype)
    if sim.terminal is not None:
        expect_shape("terminal", "a bool", result_of("terminal", sim.terminal, LEVEL, state), ())
    return Signature(state, action, working_dtype(*dtypes))


def as_level(h: Any, horizon: int) -> jax.Array:
    if not isinstance(h, int | np.integer | np.ndarray | jax.Array) or (
        np.ndim(h) != 0 or not jnp.issubdtype(jnp.result_type(h), jnp.integer)
    ):
        raise TypeError(f"h must be one integer level, got {h!r}")
    if not is_traced(h) and not 0 <= int(h) < horizon:
        raise ValueError(f"h must be a level from 0 to {horizon - 1}, got {h}")
    return jnp.asarray(h, jnp.int32)


def conform(name: str, value: Any, like: Any) -> Any:
    """`value` as arrays of the shapes in `like`. Its types too, unless that would lose digits."""
    structs = jax.tree.leaves(like)
    structure: Any = jax.tree.structure(like)
    try:
        leaves = [jnp.asarray(leaf) for leaf in structure.flatten_up_to(value)]
    except (TypeError, ValueError):
        leaves = []
    if [leaf.shape for leaf in leaves] != [struct.shape for struct in structs]:
        raise ValueError(f"{name} must have shape {leaf_shapes(like)}, got {leaf_shapes(value)}")
    return structure.unflatten(map(_cast, leaves, structs))


def _cast(leaf: jax.Array, like: Any) -> jax.Array:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return leaf if is_key or (is_float(leaf) and not is_float(like)) else leaf.astype(like.dtype)


def result_of(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return jax.eval_shape(lambda *values: function(*values), *arguments)
    except Exception as error:
        error.add_note(
            f"Raised while tracing `{name}`. It must be a JAX function of one state, "
            "and every argument, the level h included, is a traced array."
        )
        raise


def expect_shape(name: str, what: str, value: Any, shape: tuple[int, ...]) -> None:
    if getattr(value, "shape", None) != shape:
        raise ValueError(f"{name} must return {what} of shape {shape}, got {leaf_shapes(value)}")


def _common_state(name: str, known: State, found: State) -> State:
    if not same_shapes(known, found):
        raise ValueError(
            f"{name} must return a state shaped like reset's, {leaf_shapes(known)}, "
            f"got {leaf_shapes(found)}"
        )
    return jax.tree.map(
        lambda a, b: jax.ShapeDtypeStruct(a.shape, jnp.result_type(a, b)), known, found
    )
