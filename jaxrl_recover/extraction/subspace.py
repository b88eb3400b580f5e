"""Chosen queries for a function of a few linear forms: recover a small core, then extend it.

The core is the function on a random subspace. A function of r linear forms responds to a step along
any further axis just as it does to some move within the core. Its changes at r probes say which, by
r equations in r unknowns. So each further axis costs one query for each linear form.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import compiled
from jaxrl_recover.extraction.oracle import ExtractionSettings, Oracle, OracleStopped, clip_lengths
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model
from jaxrl_recover.recovery.search import Options, fit_outputs

_MAX_ITERATIONS = 100
_MOVES_AT_ONCE = 256
# A move is trusted if one this many times longer would also have been read correctly.
_SAFETY_FACTOR = 1.5


class Rotation:
    """Cyclic shifts of a vector with a flat spectrum, in random order and under random signs.

    Any fixed vector, sparse or not, has coordinates of about equal size in this basis.
    """

    def __init__(self, rng: np.random.Generator, dim: int) -> None:
        spectrum = np.fft.rfft(rng.normal(size=dim))
        self._spectrum = spectrum / np.abs(spectrum)
        self._signs, self._shifts = rng.choice([-1.0, 1.0], dim), rng.permutation(dim)
        self._windows = sliding_window_view(np.tile(np.fft.irfft(self._spectrum, dim), 2), dim)

    def axes(self, indices: Int[np.ndarray, " m"]) -> Float[np.ndarray, "m d"]:
        """Return the basis vectors with these indices, one a row."""
        return self._windows[len(self._signs) - self._shifts[indices]] * self._signs

    def combine(self, coordinates: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m d"]:
        """Return the vectors that have these coordinates in the basis."""
        spectrum = np.fft.rfft(coordinates[:, np.argsort(self._shifts)]) * self._spectrum
        return np.fft.irfft(spectrum, len(self._signs)) * self._signs


class Stencil(NamedTuple):
    """A core model, and where to take its differences. A move is r coordinates in `basis`."""

    model: Model
    probes: Float[Array, "r m"]
    basis: Float[Array, "r m"]  # Orthonormal rows that span the model's gradients.
    inverse: Float[Array, "r r"]  # Of the Jacobian of the changes in the move.
    weights: Float[Array, " r"]  # They turn an error in a move into a relative one of the function.


def make_stencil(
    model: Model,
    candidates: Float[Array, "n m"],
    clearance: Float[np.ndarray, " n"],
    tolerance: float,
) -> Stencil | None:
    """Choose probes far from kinks, whose gradients differ most. Return None for a flat model."""
    values, gradients = (
        np.asarray(part, float) for part in _values_and_gradients(model, candidates)
    )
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
    return Stencil(
        model, candidates[chosen], *(jnp.asarray(part, candidates.dtype) for part in parts)
    )


def choose_step(
    rng: np.random.Generator,
    stencil: Stencil,
    longest: float,
    tolerance: float,
    settings: ExtractionSettings,
) -> tuple[float, float]:
    """Return the longest step at which typical moves are read correctly, and their error."""
    rank, size = stencil.basis.shape
    # The core's own axes are a sample of the new ones, so a move follows Student's t.
    moves = rng.normal(size=(settings.trial_moves, rank))
    moves /= np.sqrt(rng.chisquare(size - rank + 1, (settings.trial_moves, 1)))
    errors: dict[float, float] = {}
    for step in longest / 2 ** np.arange(settings.step_lengths):
        readback = _trial_errors(stencil, jnp.asarray(step * moves, stencil.basis.dtype))
        errors[float(step)] = float(readback.max()) / step
        if errors[step] <= tolerance:
            break
    return min(errors.items(), key=lambda pair: pair[1])


@compiled(level=1)
def read_moves(
    stencil: Stencil, changes: Float[Array, "axes r"]
) -> tuple[Float[Array, "axes r"], Float[Array, " axes"]]:
    """Return the move behind each row of changes at the probes, and how far off it may be."""

    def read(change: jax.Array) -> tuple[jax.Array, jax.Array]:
        move, unsettled = _solve(stencil, change)
        return move, jnp.maximum(unsettled, _readback_error(stencil, move))

    return jax.lax.map(read, changes, batch_size=at_once(_MOVES_AT_ONCE))


@compiled(level=1)
def _trial_errors(stencil: Stencil, moves: Float[Array, "n r"]) -> Float[Array, " n"]:
    return jax.vmap(_readback_error, (None, 0))(stencil, moves)


def _readback_error(stencil: Stencil, move: Float[Array, " r"]) -> Float[Array, ""]:
    """Return the error in reading back a slightly longer move from the model's own changes.

    It is large if a kink or a second root lies just beyond `move`, and otherwise round-off.
    """
    longer = _SAFETY_FACTOR * move
    return _size(stencil, _solve(stencil, _changes(stencil, longer))[0] - longer)


def _solve(
    stencil: Stencil, change: Float[Array, " r"]
) -> tuple[Float[Array, " r"], Float[Array, ""]]:
    """Return the move that causes `change`, and the size of the last step towards it.

    This is Newton's method, with the Jacobian held at the probes.
    """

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


def _changes(stencil: Stencil, move: Float[Array, " r"]) -> Float[Array, " r"]:
    """Return how much the move changes the model at each probe."""
    return stencil.model(stencil.probes + move @ stencil.basis) - stencil.model(stencil.probes)


def _size(stencil: Stencil, move: Float[Array, " r"]) -> Float[Array, ""]:
    """Return the relative change of the function that the move stands for."""
    return jnp.nan_to_num(jnp.max(jnp.abs(stencil.weights * move)), nan=jnp.inf, posinf=jnp.inf)


@compiled(level=1)
def _values_and_gradients(
    model: Model, points: Float[Array, "n m"]
) -> tuple[Float[Array, " n"], Float[Array, "n m"]]:
    return jax.vmap(jax.value_and_grad(lambda point: model(point)))(points)


def _most_independent(rows: Float[np.ndarray, "n r"]) -> Int[np.ndarray, " r"]:
    """Return the indices of r rows that span a large volume, by pivoted Gram-Schmidt."""
    chosen = []
    for _ in range(rows.shape[1]):
        chosen.append(np.argmax(np.linalg.norm(rows, axis=1)))
        pivot = rows[chosen[-1]]
        rows = rows - np.outer(rows @ pivot, pivot) / (pivot @ pivot or 1)
    return np.array(chosen)


Substitute = Callable[[Model, jax.Array], Model]
"""(model, matrix (m, d)) -> the model x -> model(matrix @ x)."""
Place = Callable[[Model, np.ndarray, float], tuple[np.ndarray, np.ndarray]]
"""(model, random points, a length) -> probes within that length, and their distance from kinks."""


class Structure(NamedTuple):
    """What a family knows of its own models."""

    rank: int  # The most linear forms that one depends on.
    substitute: Substitute
    place: Place | None = None
    width: float = 1.0  # Of the core's samples, in units of the oracle's scale.
    # (model, its samples) -> whether it accounts for all that the family could hide from them.
    is_complete: Callable[[Model, np.ndarray], bool] = lambda model, points: True


class _CoreFit(NamedTuple):
    model: Model
    settled: bool
    residual: float


def extract_by_core(
    key: jax.Array, family: Family, oracle: Oracle, attempt: int, structure: Structure
) -> Estimate:
    """Recover the function on a random subspace, and extend it to the other axes.

    Each attempt takes another subspace, and later ones take more samples of it.
    """
    size = 2 * structure.rank + 8
    if size >= oracle.dim:
        return extract_by_sampling(key, family, oracle, attempt, structure)
    fit_key, rng = split_for_host(key)
    rotation = Rotation(rng, oracle.dim)
    axes = rotation.axes(np.arange(size))
    affordable = oracle.remaining - structure.rank * (oracle.dim - size + 2)
    count = _sample_count(family, size, attempt, affordable, oracle.settings)
    points = oracle.draw(rng, count, size, structure.width)
    core = _recover(fit_key, family, oracle, structure, points, lambda rows: rows @ axes)
    last = attempt == oracle.settings.attempts - 1
    wanted = core.settled or (last and core.residual < oracle.settings.useful_residual)

    # Row i holds the weight, on the core's axis i, of each axis of the rotation.
    matrix = np.eye(size, oracle.dim)
    with contextlib.suppress(OracleStopped):
        if wanted and (stencil := _place_probes(rng, core.model, oracle, size, structure)):
            matrix[:, size:] = _extend(rng, stencil, oracle, rotation, structure.width).T
    model = structure.substitute(core.model, jnp.asarray(rotation.combine(matrix), oracle.dtype))
    return Estimate(model, jnp.bool_(core.settled))


def extract_by_sampling(
    key: jax.Array, family: Family, oracle: Oracle, attempt: int, structure: Structure | None = None
) -> Estimate:
    """Run `recover` on random queries, for a family or a size that leaves nothing to choose."""
    fit_key, rng = split_for_host(key)
    count = _sample_count(family, oracle.dim, attempt, oracle.remaining, oracle.settings)
    oracle.require(count)
    points = oracle.draw(rng, count, oracle.dim, structure.width if structure else 1)
    core = _recover(fit_key, family, oracle, structure, points, np.copy)
    return Estimate(core.model, jnp.bool_(core.settled))


def split_for_host(key: jax.Array) -> tuple[jax.Array, np.random.Generator]:
    """Split the key into one for the device and a NumPy generator."""
    device_key, host_key = jax.random.split(key)
    seed = np.asarray(jax.random.bits(host_key, (4,), jnp.uint32))
    return device_key, np.random.default_rng(seed)


def _sample_count(
    family: Family, dim: int, attempt: int, affordable: float, settings: ExtractionSettings
) -> int:
    """Return how many random queries this attempt fits, on inputs of length `dim`."""
    parameters = family.dimension(dim)
    ample = 6 * parameters + 200
    usual = Hooks(family).default_samples(dim)
    fewest = 2 * parameters + settings.spare_samples
    first = max(min(usual, ample), fewest)
    wanted = min(first * settings.sample_factors[attempt], max(2 * first, settings.many_samples))
    return int(max(min(wanted, affordable), fewest))


def _recover(
    key: jax.Array,
    family: Family,
    oracle: Oracle,
    structure: Structure | None,
    points: Float[np.ndarray, "n m"],
    embed: Callable[[np.ndarray], np.ndarray],
) -> _CoreFit:
    """Query the oracle at `embed(points)`, and fit the family to the points and the answers."""
    values = oracle.ask(len(points), lambda start, stop: embed(points[start:stop]), keep=True)
    x, y, tolerance = (
        jnp.asarray(array, oracle.dtype) for array in (points, values, oracle.tolerance)
    )
    fit = fit_outputs(key, family, x, y, tolerance, Options())
    settled = bool(fit.ok) and (structure is None or structure.is_complete(fit.model, points))
    return _CoreFit(fit.model, settled, float(fit.residual))


def _place_probes(
    rng: np.random.Generator, model: Model, oracle: Oracle, size: int, structure: Structure
) -> Stencil | None:
    """Return a stencil whose probes lie within the radius, or None for a flat model."""
    limit = min(
        oracle.typical_length(structure.width), oracle.settings.probe_share * oracle.longest
    )
    points = oracle.draw(rng, oracle.settings.candidates + 8 * size, size, structure.width)
    points, clearance = clip_lengths(points, limit), np.ones(len(points))
    if structure.place is not None:
        points, clearance = structure.place(model, points, limit)
    return make_stencil(model, jnp.asarray(points, oracle.dtype), clearance, oracle.tolerance)


def _extend(
    rng: np.random.Generator, stencil: Stencil, oracle: Oracle, rotation: Rotation, width: float
) -> Float[np.ndarray, "axes m"]:
    """Return the move within the core that stands for each further axis."""
    rank, size = stencil.basis.shape
    probes = np.asarray(stencil.probes, float) @ rotation.axes(np.arange(size))
    free_share = math.sqrt(1 - (np.linalg.norm(probes, axis=1).max() / oracle.longest) ** 2)
    longest = min(2 * oracle.typical_length(width), free_share * oracle.longest)
    step, error = choose_step(rng, stencil, longest, oracle.tolerance, oracle.settings)
    allowed = max(oracle.tolerance, 4 * error)

    steps, changes = np.full(oracle.dim - size, step), np.zeros((oracle.dim - size, rank))
    oracle.require(changes.size + rank)
    at_probes = oracle(probes)
    doubtful = np.arange(len(steps))
    for _ in range(1 + oracle.settings.requeries):
        changes[doubtful] = _step_along(oracle, probes, rotation, size + doubtful, step) - at_probes
        steps[doubtful] = step
        moves, errors = map(np.asarray, read_moves(stencil, jnp.asarray(changes, oracle.dtype)))
        # Against the first step, since a shorter one cannot cure round-off.
        doubtful = np.flatnonzero(~(errors <= allowed * steps.max()))
        if len(doubtful) == 0 or len(doubtful) * rank > oracle.remaining:
            break
        step /= oracle.settings.shrinkage
    return np.nan_to_num(moves / steps[:, None], posinf=0, neginf=0) @ np.asarray(stencil.basis)


def _step_along(
    oracle: Oracle,
    probes: Float[np.ndarray, "r d"],
    rotation: Rotation,
    axes: Int[np.ndarray, " axes"],
    step: float,
) -> Float[np.ndarray, "axes r"]:
    """Return the answers one step from each probe along each axis."""
    rank = len(probes)

    def rows(start: int, stop: int) -> np.ndarray:
        moves = step * rotation.axes(axes[start // rank : -(-stop // rank)])
        return (moves[:, None] + probes).reshape(-1, oracle.dim)[start % rank :][: stop - start]

    return oracle.ask(len(axes) * rank, rows).reshape(-1, rank)
