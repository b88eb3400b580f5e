"""What `recover` and `plan` need from a family of functions."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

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


Model = Callable[[jax.Array], jax.Array]
"""A pytree that maps inputs (..., d) to predictions (...). Its float leaves are its parameters."""


class Family(Protocol):
    """A small, frozen, hashable description of a set of models.

    Two methods are enough: generic refinement and judging do the rest. These are optional:

    - `fit(key, x, y, *, noisy, method, tolerance) -> Estimate` replaces generic refinement.
      If it has a parameter `search_rounds`, it is given the caller's limit on its restarts.
    - `extract(key, oracle, attempt) -> Estimate` chooses its own queries of an `Oracle`. It is
      called with attempt = 0, 1, 2, 3 until a model that it calls converged passes fresh queries.
    - `preconditioner(x) -> (model -> (gradient -> step))` approximates the inverse of
      J^T J / n, where J is the Jacobian of `model(x)` in the parameters.
    - `stress_points(model, x) -> (m, d)`: inputs like `x` where a change of parameters could
      show though it shows nowhere else, such as beside a kink.
    - `maximize(model, offset, slope, actions) -> Maximum | None` maximises
      `model(offset + slope @ action)`. None leaves it to multi-start ascent.
    - `adopt(model) -> model` reshapes a warm start, such as a narrower network, to the family.
    - `homogeneity`: p if `model(t * x) == t**p * model(x)` for all t > 0, else None.
    - `top_degree`: p if the models are sums of products of at most p affine functions.
    - `linear`: True if the predictions are linear in the parameters.
    - `default_samples(d) -> int`. It is given `method=` too, unless that is "auto".
    - `parameter_error(model, reference)`.
    """

    def dimension(self, d: int) -> int:
        """The number of independent parameters, D, on inputs of length d."""
        ...

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        """A model from which local refinement can start."""
        ...


class Estimate(NamedTuple):
    """A model that is yet to be judged. `converged` is None if it was not refined at all."""

    model: Any
    converged: jax.Array | None


class Maximum(NamedTuple):
    """The best action found, whether it is proved best, and whether a best one exists."""

    action: jax.Array
    exact: jax.Array
    bounded: jax.Array


def check_family(family: Any) -> None:
    if isinstance(family, type):
        raise TypeError(f"family must be an instance, such as {family.__name__}(...), not a class")
    for method in ("dimension", "init"):
        if not callable(getattr(family, method, None)):
            raise TypeError(
                f"family must have a `{method}` method, as TwoLayer has; got {family!r}"
            )
    try:
        hash(family)
    except TypeError:
        raise TypeError(
            f"family must be hashable (a frozen dataclass is); got {family!r}"
        ) from None
