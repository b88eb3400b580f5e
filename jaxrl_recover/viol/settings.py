"""ViOL's arguments, as arrays and pytrees or as an error that names them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import as_pytree, is_traced
from jaxrl_recover.actions import Unbounded
from jaxrl_recover.inputs import (
    as_dtype,
    as_numbers,
    check_finite,
    check_function,
    check_positive,
    working_dtype,
)
from jaxrl_recover.numerics.arrays import same_shapes


def as_function(name: str, function: Any) -> Any:
    check_function(name, function)
    return as_pytree(function)


def as_parameters(name: str, tree: Any) -> Any:
    """A pytree of finite JAX arrays. A list of numbers, nested or not, is one array."""

    def is_array(node: Any) -> bool:
        if not isinstance(node, list) or not node:
            return False
        shapes = {jnp.shape(leaf) for leaf in jax.tree.leaves(node)}
        flat = all(is_array(item) or jax.tree_util.all_leaves([item]) for item in node)
        return flat and shapes == {()}

    def convert(leaf: Any) -> jax.Array:
        array = as_numbers(name, leaf)
        check_finite(name, array)
        return jnp.asarray(array)

    parameters = jax.tree.map(convert, tree, is_leaf=is_array)
    if not jax.tree.leaves(parameters):
        raise ValueError(f"{name} must hold at least one array, got {tree!r}")
    return parameters


def float_type(dtype: Any, *given: Any) -> Any:
    """The type asked for, or else the coarsest among the arrays in `given`."""
    if dtype is not None:
        return as_dtype(dtype)
    arrays = [leaf for leaf in jax.tree.leaves(given) if isinstance(leaf, jax.Array)]
    return working_dtype(*(array.dtype for array in arrays if not array.weak_type))


def as_class(thetas: Any) -> Any:
    """Arrays with one length on axis 0. A list holds one model an entry."""
    if isinstance(thetas, list) and thetas:
        models = [as_parameters("thetas", theta) for theta in thetas]
        if not all(same_shapes(model, models[0]) for model in models):
            raise ValueError("the entries of thetas must all have the same shapes")
        thetas = jax.tree.map(lambda *leaves: jnp.array(leaves), *models)
    thetas = as_parameters("thetas", thetas)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(thetas)}
    if len(lengths) > 1 or lengths & {(), (0,)}:
        shapes = jax.tree.map(jnp.shape, thetas)
        raise ValueError(f"thetas must stack one or more models on axis 0, got shapes {shapes}")
    return thetas


def check_share(name: str, value: Any, limit: float = 1) -> None:
    check_positive(name, value)
    check_finite(name, value)
    if not is_traced(value) and np.asarray(value) > limit:
        raise ValueError(f"{name} is relative, and must be at most {limit}; got {value}")


def check_step(step: Any, actions: Any) -> None:
    check_share("step", step, limit=np.inf if isinstance(actions, Unbounded) else 1)


def as_clip(clip: Any) -> tuple[Any, Any] | None:
    if clip is None:
        return None
    several = isinstance(clip, list | tuple) or np.ndim(clip) == 1
    pair = tuple(clip) if several else (clip, clip)
    if len(pair) != 2:
        raise ValueError(f"clip must be a number or a pair (slope, curvature), got {clip!r}")
    for limit in pair:
        check_positive("clip", limit)
    return pair[0], pair[1]
