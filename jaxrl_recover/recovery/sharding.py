"""Samples whose rows are spread over devices. The compiler divides the work among them."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl_recover.recovery.attempts import Options, fit_and_judge
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.tracing import compiled


def fit_on_any_mesh(
    key: jax.Array,
    family: Family,
    x: Any,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Any,
) -> Fit:
    """`fit_and_judge`, whether or not the samples lie on a mesh with explicit axes."""
    fit = fit_and_judge if _explicit_mesh((x, y, start)) is None else _fit_on_explicit_mesh
    return fit(key, family, x, y, tolerance, options, start)


def with_auto_axes(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` in traced code, with every device holding the whole result.

    On explicit axes, each sum over rows would have to say where its result goes, even in a user's
    family.
    """
    if (mesh := _explicit_mesh(arguments)) is None:
        return function(*arguments)
    whole = jax.NamedSharding(mesh, jax.P())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(*arguments)


@compiled("family", "options")
def _fit_on_explicit_mesh(
    key: jax.Array,
    family: Family,
    x: Any,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Any,
) -> Fit:
    def fit(key: jax.Array, x: Any, y: jax.Array, tolerance: jax.Array, start: Any) -> Fit:
        return fit_and_judge(key, family, x, y, tolerance, options, start)

    return with_auto_axes(fit, key, x, y, tolerance, start)


def _explicit_mesh(tree: Any) -> Any:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    # The mesh that `jax.set_mesh` chose comes first, since arrays in it may still bear another.
    if not (chosen := jax.sharding.get_abstract_mesh()).empty:
        return chosen if chosen.explicit_axes else None
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
