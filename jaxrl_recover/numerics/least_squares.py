"""Nonlinear least squares: Levenberg-Marquardt, with the Jacobian as an operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import as_pytree, compiled
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero

_DIAGONAL_PROBES = 16

_LOOSEST_SOLVE, _TIGHTEST_SOLVE = 0.1, 1e-5
_ROUND_OFF_ZONE = 4


VectorMap = Callable[[jax.Array], jax.Array]
Preconditioner = Callable[[Any], Callable[[Any], Any]]
"""Given parameters, a map on pytrees like them that approximates the inverse of J^T J there."""


class Linearization(NamedTuple):
    """A function's value (n,), and J, J^T and roughly (J^T J)^-1 on flattened parameters."""

    value: jax.Array
    forward: VectorMap
    backward: VectorMap
    precondition: VectorMap


class LinearFit(NamedTuple):
    solution: jax.Array
    remainder: jax.Array  # target - J solution


def linearize(
    function: Callable[[Any], jax.Array], params: Any, preconditioner: Preconditioner | None = None
) -> Linearization:
    """Linearize in the float leaves. The default preconditioner equalises J's columns."""
    vector, rebuild = flatten_floats(params)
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


class _Iterate(NamedTuple):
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
    target: jax.Array,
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

    def step(state: _Iterate) -> _Iterate:
        image = jacobian.forward(state.direction)
        curvature = image @ image + damping * (state.direction @ state.metric_direction)
        length = state.gradient_energy / nonzero(curvature)
        remainder = state.remainder - length * image
        metric_solution = state.metric_solution + length * state.metric_direction
        gradient = jacobian.backward(remainder) - damping * metric_solution
        descent = jacobian.precondition(gradient)
        energy = gradient @ descent
        momentum = energy / state.gradient_energy
        return _Iterate(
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
        _Iterate(zero, target, direction, zero, gradient, energy, jnp.int32(0)),
    )
    return LinearFit(final.solution, final.remainder)


Residual = Callable[[Any], jax.Array]
"""Maps a pytree of parameters to the array whose norm is to be made small."""


class Solution(NamedTuple):
    """The best `params` found and their residual's `norm`. `converged`: it stopped by itself."""

    params: Any
    norm: jax.Array
    steps: jax.Array
    converged: jax.Array


class _State(NamedTuple):
    vector: jax.Array
    norm: jax.Array
    damping: jax.Array
    backoff: jax.Array  # Multiplies the damping if the next step fails.
    accuracy: jax.Array  # Asked of the next linear solve.
    steps: jax.Array
    stalled: jax.Array


def least_squares(
    residual: Residual,
    start: Any,
    *,
    preconditioner: Preconditioner | None = None,
    target: jax.Array | float = 0.0,
    stall: jax.Array | float = 1e-6,
    max_steps: jax.Array | int = 100,
    max_linear_steps: jax.Array | int = 200,
) -> Solution:
    """Minimise |residual(params)| near `start`, using only products with J and J^T.

    Args:
        residual: As a `jax.tree_util.Partial`, new data need no recompilation.
        start: Any pytree. Its float leaves are optimised and the rest are kept.
        preconditioner: `params -> (gradient -> step)`, roughly the inverse of J^T J. It is
            also the metric of the damping. The default scales J's columns to equal length.
        target: Stop when the norm is this small, or is near it and has ceased to halve.
        stall: Stop when a step promises less than this fraction of the squared norm.
        max_steps: Stop here at the latest, with `converged` false.
        max_linear_steps: The most conjugate-gradient steps inside each step.
    """
    scaler = None if preconditioner is None else as_pytree(preconditioner)
    return _minimise(as_pytree(residual), start, scaler, target, stall, max_steps, max_linear_steps)


@compiled()
def _minimise(
    residual: Residual,
    start: Any,
    preconditioner: Preconditioner | None,
    target: jax.Array | float,
    stall: jax.Array | float,
    max_steps: jax.Array | int,
    max_linear_steps: jax.Array | int,
) -> Solution:
    vector, rebuild = flatten_floats(start)
    if vector.size == 0:
        raise TypeError("start must hold floats: integer leaves are kept fixed")

    def flat_residual(params: Any) -> jax.Array:
        return residual(params).ravel().astype(vector.dtype)

    def step(state: _State) -> _State:
        jacobian = linearize(flat_residual, rebuild(state.vector), preconditioner)
        # A unit target keeps the solve clear of underflow as the residual vanishes.
        goal = -jacobian.value / state.norm
        linear = solve_linear(
            jacobian,
            goal,
            tolerance=state.accuracy,
            max_steps=max_linear_steps,
            damping=state.damping,
        )
        trial = state.vector + state.norm * linear.solution
        norm = jnp.linalg.norm(flat_residual(rebuild(trial)))
        promised = (goal - linear.remainder) @ (goal + linear.remainder)
        gained = 1 - (norm / state.norm) ** 2
        quality = gained / nonzero(promised)
        better = norm < state.norm
        # A small gain that came just as promised suggests that the linear solve stopped too soon.
        undersolved = (jnp.abs(quality - 1) < 0.05) & (gained < 0.3)
        accuracy = jnp.where(undersolved, state.accuracy / 10, state.accuracy * 3)
        at_round_off = (norm < _ROUND_OFF_ZONE * target) & (gained < 0.75)
        exhausted = (promised <= stall) & ~(undersolved & (state.accuracy > 2 * _TIGHTEST_SOLVE))
        relief = jnp.maximum(0.1, 1 - (2 * jnp.clip(quality, 0, 1) - 1) ** 3)
        return _State(
            vector=jnp.where(better, trial, state.vector),
            norm=jnp.where(better, norm, state.norm),
            damping=jnp.where(
                better, state.damping * relief, jnp.maximum(state.damping, 1e-6) * state.backoff
            ),
            backoff=jnp.where(better, 4, 2 * state.backoff),
            accuracy=jnp.clip(accuracy, _TIGHTEST_SOLVE, _LOOSEST_SOLVE),
            steps=state.steps + 1,
            stalled=exhausted | at_round_off | (state.damping > 1e12),
        )

    def settled(state: _State) -> jax.Array:
        return state.stalled | (state.norm <= target)

    def unfinished(state: _State) -> jax.Array:
        return ~settled(state) & (state.steps < max_steps) & jnp.isfinite(state.norm)

    damping, backoff, accuracy = jnp.array([1e-2, 4, _LOOSEST_SOLVE], vector.dtype)
    norm = jnp.linalg.norm(flat_residual(start))
    first = _State(vector, norm, damping, backoff, accuracy, jnp.int32(0), jnp.bool_(False))
    final = jax.lax.while_loop(unfinished, step, first)
    return Solution(rebuild(final.vector), final.norm, final.steps, settled(final))
