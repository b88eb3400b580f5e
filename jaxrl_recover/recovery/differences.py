"""Reading a few finite differences as a move within the core.

A function of r linear forms responds to a step along any new axis just as it does to some step
within the core. Its changes at r probes say which, by r equations in r unknowns.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.tracing import compiled

_MAX_ITERATIONS = 100
_MOVES_AT_ONCE = 256
# A move is trusted if one this many times longer would also have been read correctly.
_HEADROOM = 1.5
_REHEARSALS = 128
_STEP_SIZES = 16  # Each is half the last.


class Stencil(NamedTuple):
    """A core model, and where to take its differences. A move is r coordinates in `basis`."""

    model: Any
    probes: jax.Array  # (r, m)
    basis: jax.Array  # (r, m), orthonormal rows that span the model's gradients.
    inverse: jax.Array  # Of the changes' Jacobian in the move, (r, r).
    weights: jax.Array  # Turn an error in a move into a relative error of the function, (r,).


def make_stencil(
    model: Any, candidates: jax.Array, clearance: np.ndarray, tolerance: float
) -> Stencil | None:
    """Choose probes far from kinks, whose gradients differ most. None if the model is flat."""
    values, gradients = (np.asarray(it, float) for it in _values_and_gradients(model, candidates))
    left, strengths, basis = np.linalg.svd(gradients, full_matrices=False)
    rank = int(np.sum(strengths > tolerance * strengths[0]))
    if rank == 0:
        return None
    strengths, basis = strengths[:rank] / strengths[0], basis[:rank]
    # Round-off in a difference grows with the values that it is taken between.
    sizes = np.abs(values) + np.mean(np.abs(values))
    chosen = _most_independent(left[:, :rank] * (clearance * sizes.min() / sizes)[:, None])
    weights = strengths * basis.shape[1] ** 0.5 / np.linalg.norm(strengths)
    parts = basis, np.linalg.pinv(gradients[chosen] @ basis.T, rcond=0), weights
    return Stencil(model, candidates[chosen], *(jnp.asarray(it, candidates.dtype) for it in parts))


def choose_step(
    rng: np.random.Generator, stencil: Stencil, longest: float, tolerance: float
) -> tuple[float, float]:
    """The longest step at which moves of the expected sizes are read correctly, and their error."""
    rank, size = stencil.basis.shape
    # The core's own axes are a sample of the new ones, so a move follows Student's t.
    moves = rng.normal(size=(_REHEARSALS, rank))
    moves /= np.sqrt(rng.chisquare(size - rank + 1, (_REHEARSALS, 1)))
    errors: dict[float, float] = {}
    for step in longest / 2 ** np.arange(_STEP_SIZES):
        misread = _rehearse(stencil, jnp.asarray(step * moves, stencil.basis.dtype))
        errors[float(step)] = float(misread.max()) / step
        if errors[step] <= tolerance:
            break
    return min(errors.items(), key=lambda pair: pair[1])


@compiled()
def read_moves(stencil: Stencil, changes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row of changes at the probes, the move behind it, and how far off that may be."""

    def read(change: jax.Array) -> tuple[jax.Array, jax.Array]:
        move, unsettled = _solve(stencil, change)
        return move, jnp.maximum(unsettled, _misreading(stencil, move))

    return jax.lax.map(read, changes, batch_size=_MOVES_AT_ONCE)


@compiled()
def _rehearse(stencil: Stencil, moves: jax.Array) -> jax.Array:
    return jax.vmap(_misreading, (None, 0))(stencil, moves)


def _misreading(stencil: Stencil, move: jax.Array) -> jax.Array:
    """Large if a kink or a second root lies just beyond `move`, and otherwise round-off."""
    longer = _HEADROOM * move
    return _size(stencil, _solve(stencil, _changes(stencil, longer))[0] - longer)


def _solve(stencil: Stencil, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Newton's method with the Jacobian held at the probes, and the size of its last step."""

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        move, size, _, count = state
        update = stencil.inverse @ (change - _changes(stencil, move))
        return move + update, _size(stencil, update), size, count + 1

    def shrinking(state: tuple[jax.Array, ...]) -> jax.Array:
        _, size, previous, count = state
        return (count < 3) | (size < previous) & (count < _MAX_ITERATIONS)

    zero = jnp.zeros_like(change)
    first: tuple[jax.Array, ...] = zero, zero[0], zero[0], jnp.int32(0)
    move, size, *_ = jax.lax.while_loop(shrinking, step, first)
    return move, size


def _changes(stencil: Stencil, move: jax.Array) -> jax.Array:
    return stencil.model(stencil.probes + move @ stencil.basis) - stencil.model(stencil.probes)


def _size(stencil: Stencil, move: jax.Array) -> jax.Array:
    return jnp.nan_to_num(jnp.max(jnp.abs(stencil.weights * move)), nan=jnp.inf, posinf=jnp.inf)


@compiled()
def _values_and_gradients(model: Any, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.vmap(jax.value_and_grad(lambda point: model(point)))(points)


def _most_independent(rows: np.ndarray) -> np.ndarray:
    """Pivoted Gram-Schmidt: as many rows as there are columns, of a large volume."""
    chosen = []
    for _ in range(rows.shape[1]):
        chosen.append(np.argmax(np.linalg.norm(rows, axis=1)))
        pivot = rows[chosen[-1]]
        rows = rows - np.outer(rows @ pivot, pivot) / (pivot @ pivot or 1)
    return np.array(chosen)
