"""Which actions a log has tried near a state."""

import dataclasses
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover.numerics.arrays import hash_rows

_Array = TypeVar("_Array", np.ndarray, jax.Array)
_ENOUGH = 3  # Transitions that support an action.
_BLOCK = 2**14  # Rows whose distances are held at once.


@dataclasses.dataclass(frozen=True)
class CoverageSettings:
    """How finely the log's coverage is measured."""

    anchors: int = 512  # The most that are kept.
    neighbours: int = 24  # The nearest transitions that an anchor counts, for each action.


class LogCoverage(NamedTuple):
    """The actions that a log took near each of some of its states, the anchors."""

    anchors: Float[Array, "cells inputs"]
    reach: Float[Array, " cells"]  # The squared distance within which the log has states.
    counts: Int[Array, "cells K"]  # The actions taken in an anchor's nearest transitions.

    def cells(self, x: Float[Array, "inputs n"]) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
        """Return each state's nearest anchor, and whether the state is far from the log."""
        distances = _distances(self.anchors, x)
        cells = distances.argmin(axis=0)
        return cells, distances.min(axis=0) > self.reach[cells]

    def nearby(self, x: Float[Array, "inputs n"]) -> Int[Array, "K n"]:
        """Return how often each action was taken near each state, or 0 far from the log."""
        cells, far = self.cells(x)
        return jnp.where(far, 0, self.counts[cells].T)


def supports(counts: Int[Array, "K n"]) -> Bool[Array, "K n"]:
    """Return which actions have enough transitions. In each state, at least one does."""
    return counts >= counts.max(axis=0).clip(max=_ENOUGH)


def is_thin(counts: Int[np.ndarray, "K n"]) -> Bool[np.ndarray, " n"]:
    """Return whether some action, which may be the best, has too few transitions."""
    return counts.min(axis=0) < _ENOUGH


def measure_coverage(
    rng: np.random.Generator,
    x: Float[np.ndarray, "inputs n"],
    action_index: Int[np.ndarray, " n"],
    fitted: Int[np.ndarray, " fitted"],
    action_count: int,
    settings: CoverageSettings,
) -> LogCoverage:
    """Choose anchors among the logged states, and count the actions taken near each.

    Only the rows in `fitted` are counted. They are the ones that Q is fitted on, in random order.
    """
    known, action_index = x[:, fitted], action_index[fitted]
    anchors = x[:, np.unique(hash_rows([x.T]), return_index=True)[1]].T
    if len(anchors) > settings.anchors:
        anchors = np.unique(
            known[:, rng.integers(len(action_index), size=settings.anchors)].T, axis=0
        )
    count, counts, radii = min(settings.neighbours * action_count, len(action_index)), [], []
    for anchor in anchors:
        distances = _distances(anchor[None], known)[0]
        nearest = np.argpartition(distances, count - 1)[:count]
        counts.append(np.bincount(action_index[nearest], minlength=action_count))
        radii.append(np.sort(distances[nearest])[settings.neighbours - 1])
    reach, (cells, distances) = np.array(radii), _nearest(anchors, x)
    np.maximum.at(reach, cells, 2 * distances + 1e-3)
    return LogCoverage(*map(jnp.asarray, (anchors, reach, np.array(counts, np.int32))))


def locate(
    coverage: LogCoverage, x: Float[np.ndarray, "inputs n"]
) -> tuple[Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Return `coverage.cells(x)` for any number of states, with nothing to compile."""
    cells, distances = _nearest(np.asarray(coverage.anchors), x)
    return cells, distances > np.asarray(coverage.reach)[cells]


def _nearest(
    anchors: Float[np.ndarray, "cells inputs"], x: Float[np.ndarray, "inputs n"]
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the nearest anchor to each state, and its squared distance."""
    blocks = (_distances(anchors, x[:, at : at + _BLOCK]) for at in range(0, x.shape[1], _BLOCK))
    cells, distances = zip(
        *((block.argmin(axis=0), block.min(axis=0)) for block in blocks), strict=True
    )
    return np.concatenate(cells), np.concatenate(distances)


def _distances(anchors: _Array, x: _Array) -> _Array:
    """Return the squared distance from each anchor, a row, to each column of x."""
    return (anchors**2).sum(axis=1)[:, None] - 2 * anchors @ x + (x**2).sum(axis=0)
