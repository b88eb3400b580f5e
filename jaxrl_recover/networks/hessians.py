"""Chosen queries for a wide, smooth network, after Fornasier, Klock, Mondelli and Rauchensteiner.

Every Hessian of the network is a sum of its rows' outer squares, so enough of them span those
squares and give the rows' directions. A Hessian then splits into each unit's own curvature, from
which that unit is fitted alone.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.extraction.oracle import Oracle, clip_lengths
from jaxrl_recover.extraction.subspace import split_for_host
from jaxrl_recover.networks.dense import polish_rows
from jaxrl_recover.networks.elementwise import slopes
from jaxrl_recover.networks.student import Architecture
from jaxrl_recover.numerics.arrays import masked, nonzero, rms
from jaxrl_recover.numerics.projection import Activation, Exactness, Penalty, fit_by_projection
from jaxrl_recover.numerics.rank_ones import find_rank_ones, symmetric_matrices
from jaxrl_recover.recovery.family import Estimate

_POLISHING_ROWS = 3  # For each hidden weight.
# A unit's fit starts from the best of these, for inputs of unit deviation along its direction.
_LENGTHS, _BIASES = np.geomspace(0.1, 8, 12), np.linspace(-3, 3, 12)


def extract_by_hessians(
    key: jax.Array, architecture: Architecture, oracle: Oracle, attempt: int
) -> Estimate:
    """Extract a network with an odd activation. Each attempt takes more Hessians."""
    (width,), dim, (fit_key, rng) = architecture.widths, oracle.dim, split_for_host(key)
    count, rows = (5 + 2 * attempt) * width // 4 + 8, _POLISHING_ROWS * width * (dim + 1)
    oracle.require(count * (dim * (dim + 1) + 1) + rows)
    x = oracle.draw(rng, rows, dim, 1)
    # These come first, since the answers show which float type the step must suit.
    y = oracle.ask(rows, lambda start, stop: x[start:stop].copy(), keep=True)
    step = 3 * float(np.finfo(oracle.dtype).eps) ** 0.25 * oracle.typical_length()
    points = clip_lengths(oracle.draw(rng, count, dim, 1), oracle.longest - 2 * step)
    hessians = np.array([_differences(oracle, point, step) for point in points])
    arrays = (
        jnp.asarray(array, oracle.dtype) for array in (points, hessians / (abs(y).max() or 1))
    )
    w, b = _read_units(fit_key, architecture, *arrays)
    labelled = (jnp.asarray(array, oracle.dtype) for array in (x, y, oracle.tolerance))
    return polish_rows(architecture, w, b, *labelled)


def _differences(
    oracle: Oracle, point: Float[np.ndarray, " d"], step: float
) -> Float[np.ndarray, " entries"]:
    """Return the upper triangle of the Hessian times step^2, scaled to the norm of the whole."""
    rows, columns = np.triu_indices(oracle.dim)
    apart, axes = rows != columns, step * np.eye(oracle.dim)

    def queries(start: int, stop: int) -> np.ndarray:
        side, pair = np.divmod(np.arange(start, stop), len(rows))
        moves = axes[rows[pair]] + apart[pair, None] * axes[columns[pair]]
        return point + np.array([1, -1, 0])[side, None] * moves

    values = oracle.ask(2 * len(rows) + 1, queries)
    bends = (values[:-1] - values[-1]).reshape(2, -1).sum(axis=0)
    own = bends[~apart]
    return np.where(apart, (bends - own[rows] - own[columns]) / 2**0.5, bends)


@compiled("architecture")
def _read_units(
    key: jax.Array,
    architecture: Architecture,
    points: Float[Array, "count d"],
    hessians: Float[Array, "count entries"],
) -> tuple[Float[Array, "k d"], Float[Array, " k"]]:
    """Return the weights and biases that the Hessians show. Any other units are zero."""
    (width,), dim = architecture.widths, points.shape[1]
    _, sizes, span = jnp.linalg.svd(hessians, full_matrices=False)
    real = sizes[:width] > 0.3 * jnp.finfo(sizes.dtype).eps ** (1 / 3) * sizes[0]
    directions = find_rank_ones(key, symmetric_matrices(masked(span[:width], real[:, None]), dim))
    seen = jnp.einsum("nab,ka,kb->kn", symmetric_matrices(hessians, dim), directions, directions)
    curvatures = jnp.linalg.pinv((directions @ directions.T) ** 2, hermitian=True) @ seen
    bend = partial(slopes, partial(slopes, architecture.act))
    fits = jax.vmap(partial(_fit_unit, bend, architecture.bias))(directions @ points.T, curvatures)
    return fits[:, :1] * directions, masked(fits[:, 1], directions.any(axis=1))


def _fit_unit(
    bend: Activation, bias: bool, along: Float[Array, " count"], curvature: Float[Array, " count"]
) -> Float[Array, "2"]:
    """Return the length and the bias with which `bend` is nearest a multiple of the curvature."""
    spread, curvature = nonzero(rms(along)), curvature / nonzero(rms(curvature))
    grid = np.stack(np.meshgrid(_LENGTHS, _BIASES * bias), axis=-1).reshape(-1, 2)
    starts = jnp.asarray(grid, along.dtype)
    shapes = bend(starts[:, :1] * along / spread + starts[:, 1:])
    start = starts[jnp.argmax(jnp.abs(shapes @ curvature) / nonzero(rms(shapes, axis=1)))][None]
    held = jnp.array([[0, 0 if bias else 1e12]], along.dtype)
    found = fit_by_projection(
        (start,),
        along[None] / spread,
        curvature[None],
        jnp.ones_like(along),
        Penalty(jnp.array([0, 1e12], along.dtype), (held,), (0 * start,)),
        activation=bend,
        steps=30,
        features=2,
        exactness=Exactness(1e-3, 0.0),
    )
    return found.layers.hidden[0][0] / jnp.array([spread, 1])
