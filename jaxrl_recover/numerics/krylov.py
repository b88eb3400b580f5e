"""Matrix-free linear solves to nearly full precision, for derivatives. One that fails gives NaN."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.numerics.implicit import VectorMap

_MOST_STEPS = 5000
_MOST_CORRECTIONS, _MEMORY = 200, 24


def _tolerance(like: jax.Array) -> float:
    """Return the relative error that a solve aims for. It fails short of this one's square root."""
    return float(jnp.finfo(like.dtype).eps) ** 0.8


class _ConjugateGradientState(NamedTuple):
    solution: jax.Array
    remainder: jax.Array
    direction: jax.Array
    energy: jax.Array
    best: tuple[jax.Array, jax.Array]  # The solution of least energy so far, and that energy.
    steps: jax.Array


def conjugate_gradients(
    matrix: VectorMap,
    target: Float[Array, "*shape"],
    precondition: VectorMap = lambda vector: vector,
    *,
    scale: jax.Array | float = 0.0,
    flat: jax.Array | float | None = None,
) -> Float[Array, "*shape"]:
    """Solve `matrix(z) = target`, for a positive semidefinite matrix whose range holds the target.

    Args:
        scale: The error is relative to this, if it is larger than the target's norm.
        flat: If it is given, the solution does not move along directions of less curvature.
    """
    descent = precondition(target)
    energy = jnp.vdot(target, descent)
    tolerance, reference = _tolerance(target), jnp.maximum(energy, scale**2)

    def step(state: _ConjugateGradientState) -> _ConjugateGradientState:
        image = matrix(state.direction)
        curvature = jnp.vdot(state.direction, image)
        curved = flat is None or curvature > flat * jnp.vdot(state.direction, state.direction)
        stride = jnp.where(curved, state.energy / nonzero(curvature), 0)
        solution, remainder = state.solution + stride * state.direction, state.remainder
        remainder = jnp.where(curved, remainder - stride * image, 0)
        descent = precondition(remainder)
        energy = jnp.abs(jnp.vdot(remainder, descent))
        best = choose(energy < state.best[1], (solution, energy), state.best)
        direction = descent + energy / state.energy * state.direction
        return _ConjugateGradientState(
            solution, remainder, direction, energy, best, state.steps + 1
        )

    def unfinished(state: _ConjugateGradientState) -> jax.Array:
        # Once only round-off outside the range is left, the iterates run away.
        diverged = (state.best[1] <= tolerance * reference) & (state.energy > 1e6 * state.best[1])
        return (state.energy > tolerance**2 * reference) & ~diverged & (state.steps < _MOST_STEPS)

    zero = jnp.zeros_like(target)
    first = _ConjugateGradientState(zero, target, descent, energy, (zero, energy), jnp.int32(0))
    solution, energy = jax.lax.while_loop(unfinished, step, first).best
    return jnp.where(energy <= tolerance * reference, solution, jnp.nan)


class _NewtonState(NamedTuple):
    solution: Float[Array, " D"]
    error: Float[Array, " D"]  # The Gauss-Newton step that is still to be taken.
    energy: Float[Array, ""]  # Its squared norm under J^T J.
    past: Float[
        Array, "3 memory D"
    ]  # The latest steps, their effects on `error`, and J^T J times those.
    steps: Int[Array, ""]


def solve_newton(
    forward: VectorMap,
    backward: VectorMap,
    precondition: VectorMap,
    hessian: VectorMap,
    target: Float[Array, " D"],
) -> Float[Array, " D"]:
    """Solve `hessian(z) = target` at a least-squares fit, given J, J^T and about (J^T J)^-1.

    The solution has no part that J cannot see, such as a change of a unit's scale, and such a part
    of the target is ignored. Gauss-Newton steps ensure that. They are combined by generalised
    conjugate residuals, so `hessian` need not be definite or symmetric. If it is J^T J, as at a
    residual of zero, one step is enough.
    """
    size = nonzero(rms(target))
    target, tolerance = target / size, _tolerance(target)
    scale = jnp.linalg.norm(forward(precondition(target)))

    def gram(vector: jax.Array) -> jax.Array:
        return backward(forward(vector))

    def gauss_newton(vector: jax.Array) -> jax.Array:
        """Apply the pseudo-inverse of J^T, and then that of J."""
        seen = forward(precondition(vector))
        change = conjugate_gradients(
            lambda cotangent: forward(precondition(backward(cotangent))), seen, scale=scale
        )
        return conjugate_gradients(gram, backward(change), precondition)

    def step(state: _NewtonState) -> _NewtonState:
        # The first pass finds the first error, so that the solves are compiled once.
        begun, move = state.steps > 0, state.error
        found = gauss_newton(jnp.where(begun, hessian(move) - gram(move), target))
        latest = jnp.stack([move, move + found, gram(move + found)])
        latest -= jnp.einsum("i,aij->aj", state.past[2] @ latest[1], state.past)
        latest *= begun.astype(latest.dtype) / nonzero(jnp.sqrt(jnp.abs(latest[1] @ latest[2])))
        stride = state.error @ latest[2]
        error = jnp.where(begun, state.error - stride * latest[1], found)
        return _NewtonState(
            state.solution + stride * latest[0],
            error,
            jnp.sum(forward(error) ** 2),
            state.past.at[:, state.steps % _MEMORY].set(latest),
            state.steps + 1,
        )

    def share_left(state: _NewtonState) -> jax.Array:
        return jnp.sqrt(state.energy) / nonzero(jnp.linalg.norm(forward(state.solution)))

    def unfinished(state: _NewtonState) -> jax.Array:
        rough = (state.steps == 1) & (state.energy > 0) | (share_left(state) > 4 * tolerance)
        return (state.steps == 0) | rough & (state.steps < _MOST_CORRECTIONS)

    zero = jnp.zeros_like(target)
    past = jnp.zeros((3, _MEMORY, len(target)), target.dtype)
    final = jax.lax.while_loop(
        unfinished, step, _NewtonState(zero, zero, zero[0], past, jnp.int32(0))
    )
    return jnp.where(share_left(final) <= tolerance**0.5, size * final.solution, jnp.nan)
