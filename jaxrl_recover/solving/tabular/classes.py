"""Dividing a pool of draws into classes whose members have the same outcome from every state."""

from collections.abc import Iterator

import jax
import numpy as np
from scipy.linalg import block_diag

from jaxrl_recover.numerics.arrays import hash_rows, take
from jaxrl_recover.solving.scenarios import merge_equal, pick_members, stratify
from jaxrl_recover.solving.tabular.stepper import Leaves, Pairs, Stepper
from jaxrl_recover.solving.tabular.table import Scenarios

REPLICATES = 8  # Samples that test the policy. They share half of the pool.
FEW_CLASSES = 256
_MOST_PROBES, _PROBES_A_ROUND, _CHUNKS = 48, 2, 8
_ORDERED_COLUMNS, _VARIANTS = 4, 32


class Classes:
    """Equal draws form a class. If few are equal, draws are classed by their outcomes at probes.

    Attributes:
        labels: (pool,). The class of each draw.
        equal: The members of each class are equal, so no test is needed.
        pure: No class is known to hold members whose outcomes differ.
    """

    def __init__(self, rng: np.random.Generator, stepper: Stepper, pool: Leaves, most: int) -> None:
        """Only `most` draws are kept if they must be classed by stepping."""
        self.rng, self.stepper, self.pool = rng, stepper, pool
        self.labels = merge_equal(pool) if pool else np.zeros(1, int)
        self.equal, self.pure = self.count <= max(len(self.labels) // 16, 1), True
        self._probes: set[int] = set()
        if not self.equal:
            self.pool, self.labels = take((pool, np.zeros_like(self.labels)), slice(most))

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    def refine(self, pairs: Pairs, work: int) -> Iterator[None]:
        """Split classes until their members agree at `pairs`, by tests of about `work` steps."""
        most = min(max(2 * work // len(self.labels), 2 * _PROBES_A_ROUND), _MOST_PROBES)
        for effort in (work // 16, work):  # A small test finds what is common.
            while self.pure and not self.equal and len(pairs.levels):
                probes = take(pairs, self._disputed(pairs, effort))
                if not len(probes.levels):
                    break
                names = set(hash_rows(jax.tree.leaves(probes)).tolist())
                # If a probe is disputed again, a draw's outcome depends on the rest of its batch.
                self.pure = self._probes.isdisjoint(names) and len(self._probes) < most
                if self.pure:
                    self._probes |= names
                    rewards, codes, _ = self.stepper.step(probes, self.pool)
                    self.labels = merge_equal([self.labels, codes.T, rewards.T])
                    self.pure = self.count <= FEW_CLASSES
                yield

    def as_scenarios(self) -> Scenarios:
        """One member of each class, with the class's share of each sample."""
        samples = self._samples() if self.count > 1 else [np.zeros(1, int)]
        weights = [np.bincount(self.labels[it], minlength=self.count) / len(it) for it in samples]
        return Scenarios(take(self.pool, pick_members(self.rng, self.labels)), np.array(weights))

    def sampled(self, count: int, probes: Pairs | None = None) -> Scenarios:
        """About `count` scenarios: for each sample, one draw from each of its own strata.

        The rewards at `probes` shape the strata too, so a rare loss there gets one of its own.
        """
        size, columns = len(self.labels), self.pool
        if holds_key(self.pool):  # A key's bits say nothing, but its outcomes at the probes do.
            columns = [np.argsort(np.argsort(self.labels, kind="stable"))]
        if probes is not None and len(probes.levels):
            columns = [*columns, self.stepper.step(probes, self.pool).rewards.T]
        members, weights = [], []
        for sample in self._samples():
            strata = stratify(take(columns, sample), max(count * len(sample) // size, 1))
            members.append(sample[pick_members(self.rng, strata, _VARIANTS)])
            weights.append(np.bincount(strata) / len(sample))
        return Scenarios(take(self.pool, np.hstack(members)), block_diag(*weights), True)

    def _samples(self) -> list[np.ndarray]:
        first, rest = np.array_split(np.arange(len(self.labels)), 2)
        return [first, *np.array_split(rest, REPLICATES)]

    def _disputed(self, pairs: Pairs, work: int) -> np.ndarray:
        """Return the few pairs at which most members differ from the first of their class."""
        fixed = np.concatenate([pick_members(self.rng, self.labels)[0], *self._extremes()])
        wanted = max(min(work // len(pairs.levels), len(self.labels)), len(fixed) + self.count)
        width = 2 ** max(wanted.bit_length() - 1, (len(fixed) + self.count - 1).bit_length())
        tested, disputes = np.arange(min(len(pairs.levels), max(work // width, 1))), []
        chunks = max(_CHUNKS, len(tested) * width // self.stepper.steps_a_call)
        # Rare classes are tested as often as common ones, and each chunk has other members.
        picks = pick_members(self.rng, self.labels, min(chunks, _CHUNKS) * -(-width // self.count))
        for number, rows in enumerate(np.array_split(tested, min(chunks, len(tested)))):
            members = np.concatenate([fixed, picks[number % _CHUNKS :: _CHUNKS].ravel()])[:width]
            rewards, codes, _ = self.stepper.step(take(pairs, rows), take(self.pool, members))
            firsts = self.labels[members]
            disputes.append(((codes != codes[:, firsts]) | (rewards != rewards[:, firsts])).sum(1))
        counts = np.concatenate(disputes)
        worst = np.argsort(-counts, kind="stable")[:_PROBES_A_ROUND]
        return worst[counts[worst] > 0]

    def _extremes(self) -> list[np.ndarray]:
        """Each class's least and greatest draws. They show any threshold that cuts through it."""
        floats = [it.reshape(len(it), -1).T for it in self.pool if it.dtype.kind == "f"]
        found = []
        for column in [column for it in floats for column in it][:_ORDERED_COLUMNS]:
            for reduce, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
                ends, members = np.full(self.count, start, column.dtype), np.zeros(self.count, int)
                reduce.at(ends, self.labels, column)
                rows = np.flatnonzero(column == ends[self.labels])
                members[self.labels[rows]] = rows
                found.append(members)
        return found


def holds_key(pool: Leaves) -> bool:
    """Whether some draws are made from raw bits, after the state is known."""
    return any(it.dtype in (np.uint32, np.uint64) for it in pool)
