"""Which actions a log has tried near a state."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import hash_rows

_Array = TypeVar("_Array", np.ndarray, jax.Array)
_ANCHORS = 512
_NEIGHBOURS = 24  # Of an anchor, for each action.
_ENOUGH = 3  # Transitions that support an action.
_BLOCK = 2**14  # Rows whose distances are held at once.


class LogCoverage(NamedTuple):
    """A state is judged by the nearest of some logged ones, the anchors."""

    anchors: jax.Array  # (cells, inputs)
    reach: jax.Array  # (cells,). The squared distance within which the log has states.
    counts: jax.Array  # (cells, K). The actions taken in an anchor's nearest transitions.

    def cells(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(inputs, n) -> each state's nearest anchor, and whether it is far from the log."""
        distances = _distances(self.anchors, x)
        cells = distances.argmin(axis=0)
        return cells, distances.min(axis=0) > self.reach[cells]

    def nearby(self, x: jax.Array) -> jax.Array:
        """(inputs, n) -> (K, n). The counts, or 0 where the log has no state."""
        cells, far = self.cells(x)
        return jnp.where(far, 0, self.counts[cells].T)


def supports(counts: jax.Array) -> jax.Array:
    """(K, n) -> (K, n). At least one action always is supported."""
    return counts >= counts.max(axis=0).clip(max=_ENOUGH)


def is_thin(counts: np.ndarray) -> np.ndarray:
    """(K, n) -> (n,). Whether some action, which may be the best, has too few transitions."""
    return counts.min(axis=0) < _ENOUGH


def measure_coverage(
    rng: np.random.Generator, x: np.ndarray, rows: np.ndarray, fitted: np.ndarray, options: int
) -> LogCoverage:
    """From inputs (inputs, n), the number of the action at each, and the ones that Q is fitted on.

    Those are in random order, and only they are counted.
    """
    known, rows = x[:, fitted], rows[fitted]
    anchors = x[:, np.unique(hash_rows([x.T]), return_index=True)[1]].T
    if len(anchors) > _ANCHORS:
        anchors = np.unique(known[:, rng.integers(len(rows), size=_ANCHORS)].T, axis=0)
    count, counts, radii = min(_NEIGHBOURS * options, len(rows)), [], []
    for anchor in anchors:
        distances = _distances(anchor[None], known)[0]
        nearest = np.argpartition(distances, count - 1)[:count]
        counts.append(np.bincount(rows[nearest], minlength=options))
        radii.append(np.sort(distances[nearest])[_NEIGHBOURS - 1])
    reach, (cells, distances) = np.array(radii), _nearest(anchors, x)
    np.maximum.at(reach, cells, 2 * distances + 1e-3)
    return LogCoverage(*map(jnp.asarray, (anchors, reach, np.array(counts, np.int32))))


def locate(coverage: LogCoverage, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `coverage.cells(x)` for any number of states, with nothing to compile."""
    cells, distances = _nearest(np.asarray(coverage.anchors), x)
    return cells, distances > np.asarray(coverage.reach)[cells]


def _nearest(anchors: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest anchor to each column of x, and its squared distance."""
    blocks = (_distances(anchors, x[:, at : at + _BLOCK]) for at in range(0, x.shape[1], _BLOCK))
    cells, distances = zip(*((it.argmin(axis=0), it.min(axis=0)) for it in blocks), strict=True)
    return np.concatenate(cells), np.concatenate(distances)


def _distances(anchors: _Array, x: _Array) -> _Array:
    return (anchors**2).sum(axis=1)[:, None] - 2 * anchors @ x + (x**2).sum(axis=0)
