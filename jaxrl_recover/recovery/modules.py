"""Models with leaves that are no arrays, such as the activation in an Equinox module.

No compiled program can take those, so they are held as part of the model's structure.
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
class Held:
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


def held(model: PyTree) -> PyTree:
    """Return the model itself, unless some leaf is a function, a string or a flag."""
    leaves, structure = jax.tree.flatten(model)
    if all(isinstance(it, _ARRAYS) or type(it) in (int, float) for it in leaves):
        return model
    if jax.tree_util.all_leaves([model]):  # It is no pytree at all, which the fit will say.
        return model
    arrays = tuple(it if isinstance(it, _ARRAYS) else None for it in leaves)
    return Held(arrays, tuple(None if isinstance(it, _ARRAYS) else it for it in leaves), structure)


def released(model: PyTree) -> PyTree:
    """The inverse of `held`."""
    return model.module if isinstance(model, Held) else model


@dataclasses.dataclass(frozen=True)
class Holding:
    """A family whose models are `held` here, and `released` for its own methods."""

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
            found = member(*map(released, args), **{k: released(v) for k, v in kwargs.items()})
            return found if found is None or name not in _RESULTS else _RESULTS[name](found)

        return call


def _preconditioned(preconditioner: Callable[..., Any], model: Held) -> Callable[[Held], Held]:
    apply = preconditioner(model.module)
    return lambda gradient: replace(gradient, arrays=held(apply(gradient.module)).arrays)


# For each method that returns a model, how to hold it.
_RESULTS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("init", "adopt", "add_constant"), held),
    **dict.fromkeys(("fit", "extract"), lambda found: found._replace(model=held(found.model))),
    "core": lambda found: (found[0], held(found[1])),
    "preconditioner": lambda found: Partial(_preconditioned, as_pytree(found)),
}
