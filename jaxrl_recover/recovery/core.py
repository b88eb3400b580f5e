"""Chosen queries for a function of a few linear forms: recover a small core, then extend it.

The core is the function on a random subspace. Each further axis then costs one query for each
linear form, since a step along it acts as some step within the core does.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.rotation import Rotation
from jaxrl_recover.recovery.attempts import Options, fit_and_judge
from jaxrl_recover.recovery.differences import Stencil, choose_step, make_stencil, read_moves
from jaxrl_recover.recovery.family import Estimate, Family
from jaxrl_recover.recovery.oracle import Oracle, OracleStopped, shortened

Substitute = Callable[[Any, jax.Array], Any]
"""(model, matrix (m, d)) -> the model x -> model(matrix @ x)."""
Place = Callable[[Any, np.ndarray, float], tuple[np.ndarray, np.ndarray]]
"""(model, random points, a length) -> probes within that length, and their distance from kinks."""

# For each attempt. Only samples between two nearly parallel kinks can tell them apart.
_SAMPLE_FACTORS = (1, 4, 16, 16)
_MANY_SAMPLES = 10_000  # Beyond this, they at most double.
ATTEMPTS = len(_SAMPLE_FACTORS)
# The last attempt extends a core that is not settled but has a residual below this.
_USEFUL = 1e-3
_SPARE_SAMPLES = 48
_CANDIDATES = 512
# Under a radius, a probe may use this share of it. The rest is left for the step.
_PROBE_SHARE = 0.9
_REQUERIES, _SHRINKAGE = 4, 3.0


class Structure(NamedTuple):
    """What a family knows of its own models."""

    rank: int  # The most linear forms that one depends on.
    substitute: Substitute
    place: Place | None = None
    width: float = 1.0  # Of the core's samples, in units of the oracle's scale.
    # (model, its samples) -> whether it accounts for all that the family could hide from them.
    is_complete: Callable[[Any, np.ndarray], bool] = lambda model, points: True


class _Core(NamedTuple):
    model: Any
    settled: bool
    residual: float


def extract_by_core(
    key: jax.Array, family: Family, oracle: Oracle, attempt: int, structure: Structure
) -> Estimate:
    """Each attempt takes another subspace, and later ones more samples of it."""
    size = 2 * structure.rank + 8
    if size >= oracle.dim:
        return extract_by_sampling(key, family, oracle, attempt, structure)
    fit_key, rng = split_for_host(key)
    rotation = Rotation(rng, oracle.dim)
    axes = rotation.axes(np.arange(size))
    affordable = oracle.remaining - structure.rank * (oracle.dim - size + 2)
    count = _sample_count(family, size, attempt, affordable)
    points = oracle.draw(rng, count, size, structure.width)
    core = _recover(fit_key, family, oracle, structure, points, lambda it: it @ axes)
    wanted = core.settled or (attempt == ATTEMPTS - 1 and core.residual < _USEFUL)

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
    """`recover` on random queries, for a family or a size that leaves nothing to choose."""
    fit_key, rng = split_for_host(key)
    count = _sample_count(family, oracle.dim, attempt, oracle.remaining)
    oracle.require(count)
    points = oracle.draw(rng, count, oracle.dim, structure.width if structure else 1)
    core = _recover(fit_key, family, oracle, structure, points, np.copy)
    return Estimate(core.model, jnp.bool_(core.settled))


def split_for_host(key: jax.Array) -> tuple[jax.Array, np.random.Generator]:
    device_key, host_key = jax.random.split(key)
    seed = np.asarray(jax.random.bits(host_key, (4,), jnp.uint32))
    return device_key, np.random.default_rng(seed)


def _sample_count(family: Family, dim: int, attempt: int, affordable: float) -> int:
    parameters = family.dimension(dim)
    ample = 6 * parameters + 200
    usual = family.default_samples(dim) if hasattr(family, "default_samples") else ample
    fewest = 2 * parameters + _SPARE_SAMPLES
    first = max(min(usual, ample), fewest)
    wanted = min(first * _SAMPLE_FACTORS[attempt], max(2 * first, _MANY_SAMPLES))
    return int(max(min(wanted, affordable), fewest))


def _recover(
    key: jax.Array,
    family: Family,
    oracle: Oracle,
    structure: Structure | None,
    points: np.ndarray,
    embed: Callable[[np.ndarray], np.ndarray],
) -> _Core:
    values = oracle.ask(len(points), lambda start, stop: embed(points[start:stop]), keep=True)
    x, y, tolerance = (jnp.asarray(it, oracle.dtype) for it in (points, values, oracle.tolerance))
    fit = fit_and_judge(key, family, x, y, tolerance, Options())
    settled = bool(fit.ok) and (structure is None or structure.is_complete(fit.model, points))
    return _Core(fit.model, settled, float(fit.residual))


def _place_probes(
    rng: np.random.Generator, model: Any, oracle: Oracle, size: int, structure: Structure
) -> Stencil | None:
    limit = min(oracle.typical_length(structure.width), _PROBE_SHARE * oracle.longest)
    points = oracle.draw(rng, _CANDIDATES + 8 * size, size, structure.width)
    points, clearance = shortened(points, limit), np.ones(len(points))
    if structure.place is not None:
        points, clearance = structure.place(model, points, limit)
    return make_stencil(model, jnp.asarray(points, oracle.dtype), clearance, oracle.tolerance)


def _extend(
    rng: np.random.Generator, stencil: Stencil, oracle: Oracle, rotation: Rotation, width: float
) -> np.ndarray:
    """The move within the core that stands for each further axis, (d - m, m)."""
    rank, size = stencil.basis.shape
    probes = np.asarray(stencil.probes, float) @ rotation.axes(np.arange(size))
    room = math.sqrt(1 - (np.linalg.norm(probes, axis=1).max() / oracle.longest) ** 2)
    longest = min(2 * oracle.typical_length(width), room * oracle.longest)
    step, error = choose_step(rng, stencil, longest, oracle.tolerance)
    allowed = max(oracle.tolerance, 4 * error)

    steps, changes = np.full(oracle.dim - size, step), np.zeros((oracle.dim - size, rank))
    oracle.require(changes.size + rank)
    at_probes = oracle(probes)
    doubtful = np.arange(len(steps))
    for _ in range(1 + _REQUERIES):
        changes[doubtful] = _step_along(oracle, probes, rotation, size + doubtful, step) - at_probes
        steps[doubtful] = step
        moves, errors = map(np.asarray, read_moves(stencil, jnp.asarray(changes, oracle.dtype)))
        # Against the first step, since a shorter one cannot cure round-off.
        doubtful = np.flatnonzero(~(errors <= allowed * steps.max()))
        if len(doubtful) == 0 or len(doubtful) * rank > oracle.remaining:
            break
        step /= _SHRINKAGE
    return np.nan_to_num(moves / steps[:, None], posinf=0, neginf=0) @ np.asarray(stencil.basis)


def _step_along(
    oracle: Oracle, probes: np.ndarray, rotation: Rotation, axes: np.ndarray, step: float
) -> np.ndarray:
    """The answers one step from each probe along each axis, (axes, probes)."""
    rank = len(probes)

    def rows(start: int, stop: int) -> np.ndarray:
        moves = step * rotation.axes(axes[start // rank : -(-stop // rank)])
        return (moves[:, None] + probes).reshape(-1, oracle.dim)[start % rank :][: stop - start]

    return oracle.ask(len(axes) * rank, rows).reshape(-1, rank)
