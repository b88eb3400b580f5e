"""How far one model's parameters are from another's."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import flatten_floats, nonzero


def parameter_error(model: Any, reference: Any, *, family: Any = None) -> jax.Array:
    """The distance between two models' parameters, relative to the norm of the reference's.

    The built-in models know their symmetries, such as the order of a network's units. For
    other models, `family.parameter_error` is used if given, and else the leaves are compared.
    """
    if type(model) is not type(reference):
        raise TypeError(
            "model and reference must be models of one type, got "
            f"{type(model).__name__} and {type(reference).__name__}"
        )
    if hasattr(family, "parameter_error"):
        return family.parameter_error(model, reference)
    if hasattr(model, "parameter_error"):
        return model.parameter_error(reference)
    ours, theirs = flatten_floats(model)[0], flatten_floats(reference)[0]
    if ours.shape != theirs.shape:
        raise ValueError(f"model has {ours.size} parameters, but reference has {theirs.size}")
    return jnp.linalg.norm(ours - theirs) / nonzero(jnp.linalg.norm(theirs))
