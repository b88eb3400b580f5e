"""Gradient descent on a residual with Polyak's step size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import PyTree, as_pytree, branch, compiled
from jaxrl_recover.numerics.arrays import choose, flatten_floats, nonzero, rms
from jaxrl_recover.numerics.curve import blank_curve, extend_curve, join_curves
from jaxrl_recover.numerics.least_squares import Residual, Solution, at_minimum, minimise

_FINISHING_STEPS = 200


class _PolyakState(NamedTuple):
    params: PyTree
    best: Solution
    idle: jax.Array  # Steps since the best.
    steps: jax.Array
    curve: jax.Array


def gradient_descent(
    residual: Residual,
    start: PyTree,
    *,
    target: jax.Array | float = 0.0,
    max_steps: int = 10_000,
    patience: int = 200,
) -> Solution:
    """Descend |residual(params)|^2 with Polyak's step size, which needs no tuning.

    That step aims at a residual of zero, and circles any other minimum. So if `patience` steps in
    a row find nothing better, `least_squares` takes the remaining steps from the best point seen.
    It has converged when the norm reaches `target`, or at a stationary point. Its derivatives are
    those of `least_squares`.

    Examples:
        >>> solution = rr.numerics.gradient_descent(lambda p: p**2 - 4, jnp.ones(1))
        >>> round(float(solution.params[0]), 3)
        2.0

    References:
        Polyak, "Minimization of Unsmooth Functionals" (1969).
    """
    return at_minimum(_descend_and_finish, residual, start, None, target, max_steps, patience)


def _descend_and_finish(
    residual: Residual,
    start: PyTree,
    _: None,
    target: jax.Array | float,
    max_steps: int,
    patience: int,
) -> Solution:
    """Take Polyak's steps, and if they stall above the target, go on by Levenberg-Marquardt."""
    found = polyak_descent(residual, start, target=target, max_steps=max_steps, patience=patience)
    stalled = found.converged & (found.norm > target)

    def finish() -> Solution:
        steps = jnp.where(stalled, jnp.minimum(max_steps - found.steps, _FINISHING_STEPS), 0)
        stall = float(jnp.finfo(found.norm.dtype).eps)
        last = minimise(residual, found.params, None, target, stall, steps, 200, reverse=True)
        assert found.curve is not None and last.curve is not None
        norm, curve = (part.astype(found.norm.dtype) for part in (last.norm, last.curve))
        curve = join_curves(found.curve, found.steps - 1, curve)
        return last._replace(norm=norm, steps=found.steps + last.steps, curve=curve)

    return branch(stalled, finish, lambda: found)


def polyak_descent(
    residual: Residual,
    start: PyTree,
    *,
    target: jax.Array | float,
    max_steps: int = 10_000,
    patience: int = 200,
) -> Solution:
    """Take Polyak's steps alone. `converged` means only that they reached `target` or stalled."""
    return _descend(as_pytree(residual), start, target, max_steps, patience)


def _polyak_step(residual: Residual, params: PyTree) -> tuple[jax.Array, PyTree]:
    """Return the residual's norm, and the step -f g / |g|^2 for f = norm^2 / 2.

    Nothing is squared, so it holds at any scale. optax's rule takes no step on a small gradient.
    """
    value, pull_back = jax.vjp(residual, params)
    norm = rms(value) * value.size**0.5
    slope, rebuild = flatten_floats(pull_back(value / nonzero(norm))[0])
    length = nonzero(rms(slope) * slope.size**0.5)
    return norm, rebuild((-norm / length / 2 * (slope / length)).astype(slope.dtype))


@compiled()
def _descend(
    residual: Residual,
    start: PyTree,
    target: jax.Array | float,
    max_steps: int,
    patience: int,
) -> Solution:
    unknown = jnp.full(
        (), jnp.inf, jax.eval_shape(lambda params: residual(params) / 2, start).dtype
    )

    def step(state: _PolyakState) -> _PolyakState:
        norm, updates = _polyak_step(residual, state.params)
        here = state.best._replace(params=state.params, norm=norm)
        gained = norm < state.best.norm
        return _PolyakState(
            params=optax.apply_updates(state.params, updates),
            best=choose(gained, here, state.best),
            idle=jnp.where(gained, 0, state.idle + 1),
            steps=state.steps + 1,
            curve=extend_curve(state.curve, state.steps, norm),
        )

    def settled(state: _PolyakState) -> jax.Array:
        return (state.best.norm <= target) | (state.idle >= patience)

    zero = jnp.int32(0)
    nothing = Solution(start, unknown, zero, jnp.bool_(False))
    final = jax.lax.while_loop(
        lambda state: ~settled(state) & (state.steps < max_steps),
        step,
        _PolyakState(start, nothing, zero, zero, blank_curve(unknown.dtype)),
    )
    converged = settled(final) & jnp.isfinite(final.best.norm)
    return final.best._replace(steps=final.steps, converged=converged, curve=final.curve)
