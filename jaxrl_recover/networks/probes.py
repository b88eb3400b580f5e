"""Where to take a network's finite differences: at points that are far from every kink."""

import numpy as np

from jaxrl_recover.networks.model import Network
from jaxrl_recover.recovery.oracle import shortened

# A kink further than this many deviations from the origin is left on its usual side.
_REACH = 3.0
# Keeps nearly parallel units from sending a point far away.
_RIDGE = 1e-3


def apart_from_kinks(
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
