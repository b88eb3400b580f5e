"""A user's function as `extract` queries it: counted, batched, and kept within its limits."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Shaped

from jaxrl_recover.inputs import as_numbers
from jaxrl_recover.recovery.verdict import default_tolerance
from jaxrl_recover.status import Status

Rows = Callable[[int, int], np.ndarray]
"""(start, stop) -> a new array of those queries, (stop - start, d)."""

_BATCH_ENTRIES = 2**24


@dataclasses.dataclass(frozen=True)
class ExtractionSettings:
    """How `extract` spends its queries.

    Attributes:
        sample_factors: For each attempt, its samples as a multiple of the first attempt's. Only
            samples between two nearly parallel kinks can tell them apart.
        many_samples: Beyond this many, the samples at most double.
        spare_samples: The fewest samples are this many more than twice the parameters.
        useful_residual: The last attempt extends an unsettled core with a residual below this.
        candidates: The random points from which the probes are chosen, beside 8 for each axis.
        probe_share: The share of a radius that a probe may use. The rest is left for the step.
        trial_moves: The simulated moves on which each length of step is tried.
        step_lengths: How many lengths are tried, each half the last.
        requeries: How often a doubtful difference is taken again.
        shrinkage: The factor by which its step is shortened each time.
        typical_share: Under a radius, Gaussian queries have this share of it as their length.
    """

    sample_factors: tuple[int, ...] = (1, 4, 16, 16)
    many_samples: int = 10_000
    spare_samples: int = 48
    useful_residual: float = 1e-3
    candidates: int = 512
    probe_share: float = 0.9
    trial_moves: int = 128
    step_lengths: int = 16
    requeries: int = 4
    shrinkage: float = 3.0
    typical_share: float = 0.85

    @property
    def attempts(self) -> int:
        return len(self.sample_factors)


class OracleStopped(Exception):
    """No more queries can be made. `Oracle.stopped` says why."""


class KeptQueries(NamedTuple):
    """Queries and their answers, which the final model must match."""

    rows: Rows
    values: Float[np.ndarray, "m ..."]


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
    kept: list[KeptQueries] = dataclasses.field(default_factory=list)
    settings: ExtractionSettings = dataclasses.field(default_factory=ExtractionSettings)

    def __call__(self, x: Shaped[ArrayLike, "m d"] | Any) -> Float[np.ndarray, "m ..."]:
        x = np.asarray(x, float)
        if x.ndim != 2 or x.shape[1] != self.dim:
            raise ValueError(f"queries must have shape (m, {self.dim}), got {x.shape}")
        if np.any(np.linalg.norm(x, axis=1) > self.radius):
            raise ValueError(f"queries must lie within the radius, {self.radius}")
        return self.ask(len(x), rows_of(x))

    def ask(self, count: int, rows: Rows, *, keep: bool = False) -> Float[np.ndarray, "count ..."]:
        """Return the answers to `count` queries, which `rows` builds a batch at a time.

        Those that are kept must be matched by whatever model is returned in the end.
        """
        self.require(count)
        batches = [self._batch(rows(*batch_range)) for batch_range in self.batch_ranges(count)]
        values = np.concatenate(batches) if batches else np.zeros(0)
        if keep:
            self.kept.append(KeptQueries(rows, values))
        return values

    def require(self, count: int) -> None:
        """Stop before a stage that the budget could not finish."""
        if count > self.remaining:
            self.stopped = Status.BUDGET_SPENT
            raise OracleStopped

    def batch_ranges(self, count: int) -> list[tuple[int, int]]:
        """Return the start and the stop of each batch of `count` queries."""
        size = self.batch_size or max(1, _BATCH_ENTRIES // self.dim)
        return [(start, min(start + size, count)) for start in range(0, count, size)]

    @property
    def tolerance(self) -> float:
        """Return the relative error that counts as round-off."""
        return self.asked_tolerance or default_tolerance(self.dtype)

    @property
    def longest(self) -> float:
        """Return the radius, less what rounding a query could add to its length."""
        return self.radius * (1 - 64 * float(np.finfo(np.float32).eps))

    def typical_length(self, width: float = 1.0) -> float:
        """Return the length of inputs of `width` times the scale, kept within the radius."""
        unlimited = width * self.scale * math.sqrt(self.dim)
        return min(unlimited, self.settings.typical_share * self.longest)

    def draw(
        self, rng: np.random.Generator, count: int, size: int, width: float
    ) -> Float[np.ndarray, "count size"]:
        """Return Gaussian points that are as long as inputs of `width` times the scale."""
        self.widest = max(self.widest, width)
        points = rng.normal(size=(count, size)) * (self.typical_length(width) / math.sqrt(size))
        lengths = np.linalg.norm(points, axis=1)
        # Not all to the boundary, where one dimension has only two points.
        inward = self.longest * rng.uniform(size=count) ** (1 / size) / lengths
        return points * np.where(lengths > self.longest, inward, 1)[:, None]

    def _batch(self, x: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "m ..."]:
        """Call the function once, count the queries, and stop at an answer that is not finite."""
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


def rows_of(x: Float[np.ndarray, "m d"]) -> Rows:
    """Return the `Rows` that hands out copies of these queries, which an oracle may overwrite."""
    return lambda start, stop: x[start:stop].copy()


def clip_lengths(points: Float[np.ndarray, "m d"], limit: float) -> Float[np.ndarray, "m d"]:
    """Return the rows, with any that is longer than `limit` scaled down to it."""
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
