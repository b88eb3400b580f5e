"""The package's conventions for JAX: pytree classes, compiled functions, callbacks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast, dataclass_transform

import jax
from jax.tree_util import GetAttrKey, Partial

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def static(**options: Any) -> Any:
    """A field of a `pytree` class that is part of its structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass and a pytree.

    `jax.tree_util.register_dataclass` would rerun `__post_init__` on batches, tangents and
    placeholders. Here it runs only when a user calls the class, so it can check their input.
    """
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in fixed]

    def flatten(node: Any) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Any, ...]]:
        children = [(GetAttrKey(name), getattr(node, name)) for name in dynamic]
        return children, tuple(getattr(node, name) for name in fixed)

    def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip(fixed + dynamic, (*settings, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def replace(node: Any, **changes: Any) -> Any:
    """A copy of a `pytree` instance with some fields changed, and no checks rerun."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **changes)
    return copy


def compiled(*static_names: str) -> Callable[[_Function], _Function]:
    """`jax.jit` with full-precision products: a GPU's default, TF32, cannot be exact."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        return cast(_Function, jax.jit(precise, static_argnames=static_names))

    return decorate


def as_pytree(function: _Function) -> _Function:
    """A callable that can be an argument of a jitted function.

    A plain function gets a new identity, since what it reads may have changed since it was last
    compiled. Callables that are pytrees already, such as a `Partial`, share compilations.
    """
    if jax.tree_util.all_leaves([function]):
        return cast(_Function, Partial(lambda *args, **kwargs: function(*args, **kwargs)))
    return function


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to an enclosing `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
