"""A user's function as `extract` queries it: counted, batched, and kept within its limits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl_recover.inputs import as_numbers
from jaxrl_recover.recovery.verdict import default_tolerance
from jaxrl_recover.status import Status

Rows = Callable[[int, int], np.ndarray]
"""(start, stop) -> a new array of those queries, (stop - start, d)."""

_BATCH_ENTRIES = 2**24
# Under a radius, Gaussian queries have this share of it as their typical length.
_TYPICAL_LENGTH = 0.85


class OracleStopped(Exception):
    """No more queries can be made. `Oracle.stopped` says why."""


class Answered(NamedTuple):
    rows: Rows
    values: np.ndarray


@dataclasses.dataclass
class Oracle:
    """What a family's `extract` is given. Call it on queries (m, dim) to get answers (m,).

    Attributes:
        dim: d.
        dtype: The float type to work in. It falls to float32 if the function answers in that.
        scale: The deviation, in each coordinate, of the inputs on which a model must be right.
        radius: No query may be longer.
        remaining: How many more queries may be made.
        outputs: If it is given, each answer is a row of so many numbers.
    """

    function: Callable[[np.ndarray], Any]
    dim: int
    dtype: np.dtype
    scale: float
    radius: float
    remaining: float
    batch_size: int | None = None
    asked_tolerance: float | None = None
    outputs: int | None = None
    queries: int = 0
    stopped: Status | None = None
    widest: float = 1.0
    evidence: list[Answered] = dataclasses.field(default_factory=list)

    def __call__(self, x: Any) -> np.ndarray:
        x = np.asarray(x, float)
        if x.ndim != 2 or x.shape[1] != self.dim:
            raise ValueError(f"queries must have shape (m, {self.dim}), got {x.shape}")
        if np.any(np.linalg.norm(x, axis=1) > self.radius):
            raise ValueError(f"queries must lie within the radius, {self.radius}")
        return self.ask(len(x), lambda start, stop: x[start:stop].copy())

    def ask(self, count: int, rows: Rows, *, keep: bool = False) -> np.ndarray:
        """Answers to queries that are built a batch at a time.

        Those that are kept must be matched by whatever model is returned in the end.
        """
        self.require(count)
        batches = [self._batch(rows(*span)) for span in self.spans(count)]
        values = np.concatenate(batches) if batches else np.zeros(0)
        if keep:
            self.evidence.append(Answered(rows, values))
        return values

    def require(self, count: int) -> None:
        """Stop before a stage that the budget could not finish."""
        if count > self.remaining:
            self.stopped = Status.BUDGET_SPENT
            raise OracleStopped

    def spans(self, count: int) -> list[tuple[int, int]]:
        size = self.batch_size or max(1, _BATCH_ENTRIES // self.dim)
        return [(start, min(start + size, count)) for start in range(0, count, size)]

    @property
    def tolerance(self) -> float:
        """The relative error that counts as round-off."""
        return self.asked_tolerance or default_tolerance(self.dtype)

    @property
    def longest(self) -> float:
        """The radius, less what rounding a query could add to its length."""
        return self.radius * (1 - 64 * float(np.finfo(np.float32).eps))

    def typical_length(self, width: float = 1.0) -> float:
        return min(width * self.scale * math.sqrt(self.dim), _TYPICAL_LENGTH * self.longest)

    def draw(self, rng: np.random.Generator, count: int, size: int, width: float) -> np.ndarray:
        """Gaussian points (count, size), as long as inputs of `width` times the scale are."""
        self.widest = max(self.widest, width)
        points = rng.normal(size=(count, size)) * (self.typical_length(width) / math.sqrt(size))
        lengths = np.linalg.norm(points, axis=1)
        # Not all to the boundary, where one dimension has only two points.
        inward = self.longest * rng.uniform(size=count) ** (1 / size) / lengths
        return points * np.where(lengths > self.longest, inward, 1)[:, None]

    def _batch(self, x: np.ndarray) -> np.ndarray:
        count = len(x)
        self.queries, self.remaining = self.queries + count, self.remaining - count
        values = _as_answers(self.function(x.astype(self.dtype, copy=False)), count, self.outputs)
        if values.dtype.kind not in "biu" and values.dtype.itemsize < 8:
            self.dtype = np.dtype(np.float32)
        values = values.astype(float)
        if not np.all(np.abs(values) <= np.finfo(self.dtype).max):
            self.stopped = Status.NON_FINITE
            raise OracleStopped
        return values


def shortened(points: np.ndarray, limit: float) -> np.ndarray:
    """Each row, scaled down to `limit` if it is longer."""
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    return points * np.divide(limit, lengths, out=np.ones_like(lengths), where=lengths > limit)


def _as_answers(answer: Any, count: int, outputs: int | None) -> np.ndarray:
    if answer is None:
        raise TypeError("oracle must return one number for each query, but returned None")
    values = np.asarray(as_numbers("oracle's answer", answer))
    shape = (count,) if outputs is None else (count, outputs)
    single = values.shape in ((count,), (count, 1)) or (values.shape, count) == ((), 1)
    if values.shape != shape and not (single and (outputs or 1) == 1):
        raise ValueError(
            f"oracle must map {count} queries, one a row, to shape {shape}; got {values.shape}"
        )
    return values.reshape(shape)
