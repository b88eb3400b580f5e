"""A function's Jacobian as products, and linear least squares with it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero
from jaxrl_recover.numerics.implicit import VectorMap
from jaxrl_recover.numerics.krylov import solve_newton

_DIAGONAL_PROBES = 16

Preconditioner = Callable[[PyTree], Callable[[PyTree], PyTree]]
"""Given parameters, a map on pytrees like them that approximates the inverse of J^T J there."""


class Linearization(NamedTuple):
    """A function's value, and J, J^T and roughly (J^T J)^-1 as maps on flattened parameters."""

    value: Float[Array, " n"]
    forward: VectorMap
    backward: VectorMap
    precondition: VectorMap


class LinearFit(NamedTuple):
    solution: Float[Array, " D"]
    remainder: Float[Array, " n"]  # target - J solution


def linearize(
    function: Callable[[PyTree], jax.Array],
    params: PyTree,
    preconditioner: Preconditioner | None = None,
    reverse: bool = False,
) -> Linearization:
    """Linearize in the float leaves. The default preconditioner equalises J's columns.

    With `reverse`, the function needs only reverse-mode derivatives, as a `custom_vjp` has.
    """
    vector, rebuild = flatten_floats(params)
    if reverse:
        value, transposed = jax.vjp(lambda values: function(rebuild(values)), vector)

        def forward(tangent: jax.Array) -> jax.Array:
            return jax.vjp(transposed, value)[1]((tangent,))[0]
    else:
        value, forward = jax.linearize(lambda values: function(rebuild(values)), vector)
        transposed = jax.linear_transpose(forward, vector)

    def backward(cotangent: jax.Array) -> jax.Array:
        return transposed(cotangent)[0]

    if preconditioner is None:
        # Fixed probes: they change how fast a solve converges, and not its answer.
        probes = jax.random.normal(jax.random.key(0), (_DIAGONAL_PROBES, *value.shape), value.dtype)
        diagonal = nonzero(jnp.mean(jax.lax.map(backward, probes) ** 2, axis=0))
        return Linearization(value, forward, backward, lambda gradient: gradient / diagonal)
    apply = preconditioner(params)
    return Linearization(
        value, forward, backward, lambda gradient: flatten_floats(apply(rebuild(gradient)))[0]
    )


class _NormalEquationsState(NamedTuple):
    solution: jax.Array
    remainder: jax.Array
    direction: jax.Array
    # Their images under the preconditioner's inverse M, which is never applied directly.
    metric_solution: jax.Array
    metric_direction: jax.Array
    gradient_energy: jax.Array
    steps: jax.Array


def solve_linear(
    jacobian: Linearization,
    target: Float[Array, " n"],
    *,
    tolerance: jax.Array | float,
    max_steps: jax.Array | int,
    damping: jax.Array | float = 0.0,
) -> LinearFit:
    """Minimise |J z - target|^2 + damping z^T M z from z = 0, by preconditioned CGLS.

    It stops when the preconditioned gradient has shrunk by the factor `tolerance`.
    """
    gradient = jacobian.backward(target)
    direction = jacobian.precondition(gradient)
    energy = gradient @ direction
    goal = tolerance**2 * energy

    def step(state: _NormalEquationsState) -> _NormalEquationsState:
        image = jacobian.forward(state.direction)
        curvature = image @ image + damping * (state.direction @ state.metric_direction)
        length = state.gradient_energy / nonzero(curvature)
        remainder = state.remainder - length * image
        metric_solution = state.metric_solution + length * state.metric_direction
        gradient = jacobian.backward(remainder) - damping * metric_solution
        descent = jacobian.precondition(gradient)
        energy = gradient @ descent
        momentum = energy / state.gradient_energy
        return _NormalEquationsState(
            solution=state.solution + length * state.direction,
            remainder=remainder,
            direction=descent + momentum * state.direction,
            metric_solution=metric_solution,
            metric_direction=gradient + momentum * state.metric_direction,
            gradient_energy=energy,
            steps=state.steps + 1,
        )

    zero = jnp.zeros_like(gradient)
    final = jax.lax.while_loop(
        lambda state: (state.gradient_energy > goal) & (state.steps < max_steps),
        step,
        _NormalEquationsState(zero, target, direction, zero, gradient, energy, jnp.int32(0)),
    )
    return LinearFit(final.solution, final.remainder)


def solve_at_fit(
    function: Callable[[PyTree], jax.Array],
    params: PyTree,
    preconditioner: Preconditioner | None,
    hessian: VectorMap,
    target: Float[Array, " D"],
) -> Float[Array, " D"]:
    """Solve `hessian(z) = target` in the flattened parameters that `function` depends on."""
    jacobian = linearize(
        lambda point: function(point).ravel().astype(target.dtype), params, preconditioner
    )
    return solve_newton(*jacobian[1:], hessian, target)
