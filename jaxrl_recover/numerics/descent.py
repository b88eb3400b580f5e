"""First-order methods, through optax, for least-squares problems whose minimum is near zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import as_pytree, compiled
from jaxrl_recover.numerics.arrays import choose, nonzero
from jaxrl_recover.numerics.least_squares import Residual, Solution


class _State(NamedTuple):
    params: Any
    optimizer: Any
    best: Solution
    mark: jax.Array  # The norm when progress was last made.
    idle: jax.Array  # Steps since then.
    steps: jax.Array


def gradient_descent(
    residual: Residual,
    start: Any,
    *,
    target: jax.Array | float = 0.0,
    max_steps: int = 10_000,
    patience: int = 200,
) -> Solution:
    """Descend |residual(params)|^2 with Polyak's step size, which needs no tuning.

    It has converged when the norm reaches `target`, or when `patience` steps in a row find
    nothing better. The steps are not monotone, so the best point seen is returned.
    """
    return _descend(as_pytree(residual), start, target, max_steps, patience, 1.0, "polyak")


def quasi_newton(residual: Residual, start: Any, *, target: jax.Array | float) -> Solution:
    """L-BFGS with no line search, for parameters in which J^T J is near the identity.

    It gives up as soon as it is slow, and returns the best point seen.
    """
    return _descend(as_pytree(residual), start, target, 200, 8, 0.9, "lbfgs")


@compiled("rule")
def _descend(
    residual: Residual,
    start: Any,
    target: jax.Array | float,
    max_steps: int,
    patience: int,
    progress: float,
    rule: str,
) -> Solution:
    def loss(params: Any) -> jax.Array:
        return jnp.sum(residual(params) ** 2) / 2

    unknown = jnp.full((), jnp.inf, jax.eval_shape(loss, start).dtype)
    if rule == "polyak":
        optimizer = optax.polyak_sgd(max_learning_rate=float(jnp.finfo(unknown.dtype).max))
    else:
        optimizer = optax.lbfgs(1.0, scale_init_precond=False, linesearch=None)

    def step(state: _State) -> _State:
        value, gradient = jax.value_and_grad(loss)(state.params)
        norm = jnp.sqrt(2 * value)
        # optax's Polyak rule takes no step on a gradient below 1e-8, so it works at unit scale.
        scale = nonzero(norm) if rule == "polyak" else 1.0
        updates, inner = optimizer.update(
            optax.tree.scale(1 / scale, gradient), state.optimizer, state.params, value=0.5
        )
        here = state.best._replace(params=state.params, norm=norm)
        gained = norm < progress * state.mark
        return _State(
            params=optax.tree.add_scale(state.params, scale, updates),
            optimizer=inner,
            best=choose(norm < state.best.norm, here, state.best),
            mark=jnp.where(gained, norm, state.mark),
            idle=jnp.where(gained, 0, state.idle + 1),
            steps=state.steps + 1,
        )

    def settled(state: _State) -> jax.Array:
        return (state.best.norm <= target) | (state.idle >= patience)

    zero = jnp.int32(0)
    nothing = Solution(start, unknown, zero, jnp.bool_(False))
    final = jax.lax.while_loop(
        lambda state: ~settled(state) & (state.steps < max_steps),
        step,
        _State(start, optimizer.init(start), nothing, unknown, zero, zero),
    )
    converged = settled(final) & jnp.isfinite(final.best.norm)
    return final.best._replace(steps=final.steps, converged=converged)
