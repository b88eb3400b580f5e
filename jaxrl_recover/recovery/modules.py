"""Models with leaves that are no arrays, such as the activation in an Equinox module.

No compiled program can take those leaves, so they are made part of the model's structure.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial, PyTreeDef

from jaxrl_recover._jax import PyTree, as_pytree, pytree, replace, static

_ARRAYS = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


@pytree
class PartitionedModel:
    """A model whose only leaves are its arrays. It has the attributes of its `module`."""

    arrays: tuple[Any, ...]  # None in the place of each of the others.
    others: tuple[Hashable, ...] = static()
    structure: PyTreeDef = static()

    @property
    def module(self) -> PyTree:
        pairs = zip(self.arrays, self.others, strict=True)
        return jax.tree.unflatten(self.structure, [b if a is None else a for a, b in pairs])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.module(x)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.module, name)


def partitioned(model: PyTree) -> PyTree:
    """Return the model with only arrays as leaves. Any other leaves become structure."""
    leaves, structure = jax.tree.flatten(model)
    if all(isinstance(leaf, _ARRAYS) or type(leaf) in (int, float) for leaf in leaves):
        return model
    if jax.tree_util.all_leaves([model]):  # It is no pytree at all, which the fit will say.
        return model
    arrays = tuple(leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves)
    return PartitionedModel(
        arrays, tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves), structure
    )


def combined(model: PyTree) -> PyTree:
    """Return the user's own model, if `partitioned` has wrapped it."""
    return model.module if isinstance(model, PartitionedModel) else model


@dataclasses.dataclass(frozen=True)
class PartitionedFamily:
    """A family whose models are `partitioned` for the library, and `combined` for itself."""

    family: Any

    def __repr__(self) -> str:
        return repr(self.family)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "family":
            raise AttributeError(name)
        if not callable(member := getattr(self.family, name)):
            return member

        @functools.wraps(member)
        def call(*args: Any, **kwargs: Any) -> Any:
            found = member(*map(combined, args), **{k: combined(v) for k, v in kwargs.items()})
            return found if found is None or name not in _RESULTS else _RESULTS[name](found)

        return call


def _preconditioned(
    preconditioner: Callable[..., Any], model: PartitionedModel
) -> Callable[[PartitionedModel], PartitionedModel]:
    apply = preconditioner(model.module)
    return lambda gradient: replace(gradient, arrays=partitioned(apply(gradient.module)).arrays)


# For each method that returns a model, how to hold it.
_RESULTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("init", "adopt", "add_constant"), partitioned),
    **dict.fromkeys(
        ("fit", "extract"), lambda found: found._replace(model=partitioned(found.model))
    ),
    "core": lambda found: (found[0], partitioned(found[1])),
    "preconditioner": lambda found: Partial(_preconditioned, as_pytree(found)),
}
