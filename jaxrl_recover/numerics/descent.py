"""Plain gradient descent on a least-squares problem whose minimum is zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover.numerics.arrays import choose, nonzero
from jaxrl_recover.numerics.local import Residual, Solution
from jaxrl_recover.tracing import as_pytree, compiled


class _State(NamedTuple):
    params: Any
    optimizer: Any
    best: Solution  # Its `steps` is when it was found.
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
    return _descend(as_pytree(residual), start, target, max_steps, patience)


@compiled()
def _descend(
    residual: Residual, start: Any, target: jax.Array, max_steps: jax.Array, patience: jax.Array
) -> Solution:
    def loss(params: Any) -> jax.Array:
        return jnp.sum(residual(params) ** 2)

    norm = jnp.sqrt(loss(start))
    optimizer = optax.polyak_sgd(max_learning_rate=float(jnp.finfo(norm.dtype).max))

    def step(state: _State) -> _State:
        value, gradient = jax.value_and_grad(loss)(state.params)
        here = Solution(state.params, jnp.sqrt(value), state.steps, state.best.converged)
        # optax takes no step on a gradient below 1e-8, so it sees the problem at unit scale.
        unit_gradient = optax.tree.scale(1 / nonzero(here.norm), gradient)
        updates, inner = optimizer.update(unit_gradient, state.optimizer, value=1.0)
        updates = optax.tree.scale(here.norm, updates)
        best = choose(here.norm < state.best.norm, here, state.best)
        return _State(optax.apply_updates(state.params, updates), inner, best, state.steps + 1)

    def settled(state: _State) -> jax.Array:
        return (state.best.norm <= target) | (state.steps - state.best.steps > patience)

    first = Solution(start, norm, jnp.int32(0), jnp.bool_(False))
    final = jax.lax.while_loop(
        lambda state: ~settled(state) & (state.steps < max_steps),
        step,
        _State(start, optimizer.init(start), first, jnp.int32(0)),
    )
    return final.best._replace(steps=final.steps, converged=settled(final) & jnp.isfinite(norm))
