"""Dividing a pool of draws into classes whose members have the same outcome from every state."""

import copy
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Int
from scipy.linalg import block_diag

from jaxrl_recover.mdp.pool import Pool, holds_key
from jaxrl_recover.mdp.rare_outcomes import find_rare
from jaxrl_recover.numerics.arrays import hash_rows, take
from jaxrl_recover.numerics.scenarios import merge_equal, pick_members, stratify_apart
from jaxrl_recover.solving.tabular.stepper import Pairs, Stepper
from jaxrl_recover.solving.tabular.table import Scenarios

REPLICATES = 8  # Samples that test the policy. They share half of the pool.
_PILOT_SHARE, _PILOT_DRAWS = 16, 2**14  # A pilot takes one draw in so many, and at least so many.
_MOST_PROBES, _PROBES_A_ROUND, _CHUNKS = 48, 2, 8
_ORDERED_COLUMNS, _VARIANTS, _REWARD_PROBES = 4, 32, 4


class Classes:
    """Equal draws form a class. If few are equal, draws are classed by their outcomes at probes.

    Attributes:
        labels: The class of each draw of the pool.
        equal: The members of each class are equal, so no test is needed.
        pure: No class is known to hold members whose outcomes differ, and the classes are few.
    """

    labels: Int[np.ndarray, " draws"]

    def __init__(
        self, rng: np.random.Generator, stepper: Stepper, pool: Pool, most: int, few: int
    ) -> None:
        """Keep only `most` draws if they must be stepped to form at most `few` classes."""
        self.rng, self.stepper, self.pool, self.few = rng, stepper, pool, few
        self.labels = merge_equal(pool.noise) if pool.noise else np.zeros(1, int)
        self.equal, self.pure = self.count <= max(len(self.labels) // 16, 1), True
        self._probes: frozenset[int] = frozenset()
        if not self.equal:
            self.pool = pool.thinned(most)
            self.labels = np.zeros(len(self.pool), int)

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    def refine(self, pairs: Pairs, work: int) -> Iterator[None]:
        """Split classes until their members agree at `pairs`, by tests of about `work` steps."""
        # Too many classes show in a part of the pool. Keys need theirs, to be stratified by.
        large = len(self.labels) >= 4 * _PILOT_DRAWS and not holds_key(self.pool.noise)
        if large and self.count == 1 and not self.equal:
            pilot = self.pilot()
            yield from pilot._split(pairs, work // _PILOT_SHARE)
            self.pure = self.pure and pilot.count <= self.few
        yield from self._split(pairs, work)

    def pilot(self) -> "Classes":
        """Return the classes of a small part of the pool, which keeps some of its unusual draws."""
        part = copy.copy(self)
        part.pool = self.pool.thinned(max(len(self.pool) // _PILOT_SHARE, _PILOT_DRAWS))
        part.labels = self.labels[np.searchsorted(self.pool.numbers, part.pool.numbers)]
        return part

    def _split(self, pairs: Pairs, work: int) -> Iterator[None]:
        most = min(max(2 * work // len(self.labels), 2 * _PROBES_A_ROUND), _MOST_PROBES)
        for effort in (work // 16, work):  # A small test finds what is common.
            while self.pure and not self.equal and len(pairs.levels):
                probes = take(pairs, self._disputed(pairs, effort))
                if not len(probes.levels):
                    break
                names = frozenset(hash_rows(jax.tree.leaves(probes)).tolist())
                # If a probe is disputed again, a draw's outcome depends on the rest of its batch.
                self.pure = self._probes.isdisjoint(names) and len(self._probes) < most
                if self.pure:
                    self._probes |= names
                    rewards, codes, _ = self.stepper.step(probes, self.pool.noise)
                    self.labels = merge_equal([self.labels, codes.T, rewards.T])
                    self.pure = self.count <= self.few
                yield

    def as_scenarios(self) -> Scenarios:
        """Return one member of each class, with the class's share of each sample."""
        samples, mass = self._samples() if self.count > 1 else [np.zeros(1, int)], self.pool.weights
        weights = [np.bincount(self.labels[rows], mass[rows], self.count) for rows in samples]
        noise = take(self.pool.noise, pick_members(self.rng, self.labels))
        draws = self.pool.draws if self.equal else self.pool.whole
        return Scenarios(noise, np.array([row / row.sum() for row in weights]), draws)

    def sampled(self, count: int, pairs: Pairs | None = None, work: int = 0) -> Scenarios:
        """Return about `count` scenarios: for each sample, one draw from each of its own strata.

        Up to twice `work` steps at `pairs` shape the strata too, so rare outcomes get their own.
        """
        pool, stepper = self.pool, self.stepper
        columns, importance = pool.noise, np.zeros(len(pool))
        if holds_key(pool.noise):  # A key's bits say nothing, but its outcomes at the probes do.
            columns = [np.argsort(np.argsort(self.labels, kind="stable"))]
        if pairs is not None and len(pairs.levels):
            probes = take(pairs, slice(min(work // len(pool), _REWARD_PROBES)))
            if len(probes.levels):
                columns = [*columns, stepper.step(probes, pool.noise).rewards.T]
            arguments = stepper.sim, stepper.facts.signature, pool, stepper.situations(pairs)
            pool, importance, steps, _ = find_rare(self.rng, *arguments, work)
            stepper.steps += steps
            columns = take(columns, np.searchsorted(self.pool.numbers, pool.numbers))
        members, weights, mass = [], [], pool.weights
        for sample in self._samples(pool):
            share = max(count * len(sample) // len(pool), 1)
            strata = stratify_apart(take(columns, sample), share, mass[sample], importance[sample])
            members.append(sample[pick_members(self.rng, strata, _VARIANTS, mass[sample])])
            weights.append(np.bincount(strata, mass[sample]) / mass[sample].sum())
        noise = take(pool.noise, np.hstack(members))
        return Scenarios(noise, block_diag(*weights), pool.whole, sampled=True)

    def _samples(self, pool: Pool | None = None) -> list[np.ndarray]:
        """Return the rows of the sample that chooses the policy, and of each that tests it."""
        parts = (pool or self.pool).parts(2 * REPLICATES)
        return [np.concatenate(parts[REPLICATES:]), *parts[:REPLICATES]]

    def _disputed(self, pairs: Pairs, work: int) -> Int[np.ndarray, " probes"]:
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
            rewards, codes, _ = self.stepper.step(take(pairs, rows), take(self.pool.noise, members))
            firsts = self.labels[members]
            disputes.append(((codes != codes[:, firsts]) | (rewards != rewards[:, firsts])).sum(1))
        counts = np.concatenate(disputes)
        worst = np.argsort(-counts, kind="stable")[:_PROBES_A_ROUND]
        return worst[counts[worst] > 0]

    def _extremes(self) -> list[np.ndarray]:
        """Return each class's least and greatest draws, which show any threshold within it."""
        floats = [
            leaf.reshape(len(leaf), -1).T for leaf in self.pool.noise if leaf.dtype.kind == "f"
        ]
        found = []
        for column in [column for leaf in floats for column in leaf][:_ORDERED_COLUMNS]:
            for reduce, start in ((np.minimum, np.inf), (np.maximum, -np.inf)):
                ends, members = np.full(self.count, start, column.dtype), np.zeros(self.count, int)
                reduce.at(ends, self.labels, column)
                rows = np.flatnonzero(column == ends[self.labels])
                members[self.labels[rows]] = rows
                found.append(members)
        return found
