"""What chosen queries need to know of a network: where its kinks are."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network
from jaxrl_recover.recovery.core import Structure
from jaxrl_recover.recovery.oracle import Oracle, shortened
from jaxrl_recover.tracing import replace

# For each attempt. A kink that inputs of the oracle's scale rarely cross shows from further out.
_QUERY_WIDTHS = (4, 16, 1, 8)
# If a radius allows less than this width, such a kink can matter and still go unseen.
_SAFE_WIDTH = 3
# A kink further than this many deviations from the origin is left on its usual side.
_REACH = 3.0
# Keeps nearly parallel units from sending a point far away.
_RIDGE = 1e-3


def network_structure(
    width: int, activation: Activation, bias: bool, oracle: Oracle, attempt: int
) -> Structure:
    structure = Structure(width, _substitute, _apart_from_kinks if activation.kinked_part else None)
    if not (bias and activation.kinked_part):
        return structure
    if oracle.typical_length(np.inf) < _SAFE_WIDTH * oracle.typical_length():
        structure = structure._replace(is_complete=_every_kink_is_crossed)
    return structure._replace(width=_QUERY_WIDTHS[attempt])


def _substitute(network: Network, matrix: jax.Array) -> Network:
    return replace(network, w=jnp.matmul(network.w, matrix, precision="highest"))


def _every_kink_is_crossed(network: Network, points: np.ndarray) -> bool:
    z = np.asarray(network.preactivations(points.astype(network.w.dtype)))
    return bool(np.all((z.min(axis=0) < 0) & (z.max(axis=0) > 0)))


def _apart_from_kinks(
    network: Network, points: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Candidates no longer than `limit`, and each one's distance from the nearest kink.

    They are the random `points`, the centres of their cells, and the points at which just one
    unit is on. Distances are in deviations of `points`, and count up to 1.
    """
    lengths = np.linalg.norm(np.asarray(network.w, float), axis=1)
    live, deviation = lengths > 0, np.sqrt(np.mean(points**2))
    normals = np.asarray(network.w, float)[live] / lengths[live, None]
    biases = np.zeros_like(lengths) if network.b is None else np.asarray(network.b, float)
    offsets = biases[live] / lengths[live]

    near = np.abs(offsets) < _REACH * deviation
    rows, identity = normals[near], np.eye(near.sum())
    sides = np.vstack([2 * identity - 1, np.sign(points @ rows.T + offsets[near])])
    inverse = np.linalg.solve(rows @ rows.T + _RIDGE * identity, rows)
    centres = shortened((deviation * sides - offsets[near]) @ inverse, limit)
    candidates = np.vstack([centres, points])
    return candidates, np.min(np.abs(candidates @ normals.T + offsets) / deviation, 1, initial=1)
