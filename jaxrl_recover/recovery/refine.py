"""Local refinement of any model, and the fit of a family that brings none of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import as_pytree
from jaxrl_recover.numerics.arrays import cast_floats, choose, is_float, nonzero, rms
from jaxrl_recover.numerics.least_squares import Preconditioner, Solution, least_squares
from jaxrl_recover.recovery.family import Estimate, Family, Model

_MAX_STARTS = 20


def relative_residual(x: jax.Array, y: jax.Array, model: Model) -> jax.Array:
    """The errors on the labels, scaled so that their norm is the relative RMS error."""
    return (model(x) - y) / nonzero(rms(y)) / len(y) ** 0.5


def round_off(dtype: Any) -> float:
    """A relative residual that further steps cannot be expected to lower."""
    return 4 * float(jnp.finfo(dtype).eps)


def family_preconditioner(family: Family, x: jax.Array) -> Preconditioner | None:
    return family.preconditioner(x) if hasattr(family, "preconditioner") else None


def refine(
    model: Model,
    x: jax.Array,
    y: jax.Array,
    preconditioner: Preconditioner | None,
    weights: jax.Array | None = None,
    **options: Any,
) -> Solution:
    """The nearest least-squares fit. Its `norm` is the relative residual, under any `weights`."""
    if preconditioner is not None:
        preconditioner = Partial(_rescaled, as_pytree(preconditioner), nonzero(rms(y)))
    residual = Partial(_weighted_residual, x, y, 1.0 if weights is None else jnp.sqrt(weights))
    options = {"target": round_off(y.dtype), **options}
    return least_squares(residual, model, preconditioner=preconditioner, **options)


def _weighted_residual(x: jax.Array, y: jax.Array, roots: jax.Array, model: Model) -> jax.Array:
    return roots * relative_residual(x, y, model)


def _rescaled(preconditioner: Preconditioner, scale: jax.Array, model: Any) -> Callable[[Any], Any]:
    def stretch(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: scale * leaf if is_float(leaf) else leaf, tree)

    apply = preconditioner(model)
    return lambda gradient: stretch(apply(stretch(gradient)))


def fit_from_starts(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Estimate:
    """Refine `family.init` from new keys until the labels are matched, and keep the best."""
    preconditioner = family_preconditioner(family, x)

    def start(index: jax.Array) -> Model:
        # In the first model's structure, since `init` may wrap a new function each time.
        leaves = jax.tree.leaves(family.init(jax.random.fold_in(key, index), x, y))
        return cast_floats(jax.tree.unflatten(jax.tree.structure(first), leaves), y.dtype)

    def attempt(state: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        best, count = state
        solution = refine(start(count), x, y, preconditioner)
        return choose(solution.norm < best.norm, solution, best), count + 1

    first = family.init(key, x, y)
    if not callable(first) or jax.tree_util.all_leaves([first]):
        raise TypeError(f"family.init must return a callable pytree, got {type(first).__name__}")
    if (shape := jnp.shape(first(x))) != y.shape:
        raise ValueError(f"family.init's model must map inputs {x.shape} to {y.shape}, got {shape}")
    nothing = Solution(
        cast_floats(first, y.dtype), jnp.array(jnp.inf, y.dtype), jnp.int32(0), jnp.bool_(False)
    )
    starts = min(_MAX_STARTS, search_rounds or _MAX_STARTS)
    best, _ = jax.lax.while_loop(
        lambda state: (state[0].norm > tolerance) & (state[1] < starts),
        attempt,
        (nothing, jnp.int32(0)),
    )
    return Estimate(best.params, best.converged)
