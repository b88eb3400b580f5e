"""Finding the draws that give some state and action a rare reward, or a rare next state.

The noise alone does not show them if a chance depends on the state or the action. So a few usual
and extreme draws are tried at many pairs, and then the whole pool at the most telling pairs.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Real, Shaped

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.narrow_outcomes import narrow_ranges
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.pool import DRAWS_A_CALL, Pool, Rarity, as_columns, draw_pool
from jaxrl_recover.mdp.rollouts import permitted
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like, take
from jaxrl_recover.numerics.scenarios import merge_equal

_RARE = 0.03  # Outcomes of a larger chance show in any sample.
_SPANS = 2  # An outlier is this many times their own range away from the usual values.


@dataclasses.dataclass(frozen=True)
class RareSearch:
    """The settings of the search for rare outcomes.

    Attributes:
        probes: The pairs of a state and an action that one call steps.
        draws: The draws that one call tries at each. In the screening, half are extreme.
        most_pairs: The most pairs that are screened.
        most_entries: The first so many entries of the next state are examined.
        most_bisected: Noise with more random numbers than this is not bisected. 0 is never.
        paired_draws: The steps of one call of the bisection.
        most_changes: An outcome that changes more often along a draw is not decided by it alone.
    """

    probes: int = 8
    draws: int = 1024
    most_pairs: int = 512
    most_entries: int = 64
    most_bisected: int = 4
    paired_draws: int = 256
    most_changes: int = 64


_DEFAULTS = RareSearch()


class Situations(NamedTuple):
    """n states as plain arrays, each with a level and an action that is allowed there."""

    levels: Int[np.ndarray, " n"]
    states: State
    actions: Shaped[np.ndarray, " n *action"]


class RareDraws(NamedTuple):
    """A pool, and for each draw a number that grows with how far out it is. Most have 0.

    Each of `kinds` is a rare outcome's chance, and about what it adds to a step's mean reward.
    For a rare state that is not known, and so infinite.
    """

    pool: Pool
    importance: Float[np.ndarray, " draws"]
    steps: int
    kinds: tuple[tuple[float, float], ...] = ()


def fences(
    sample: Real[np.ndarray, "*batch n"],
) -> tuple[Real[np.ndarray, "*batch 1"], Real[np.ndarray, "*batch 1"]]:
    """Return the limits of all but the far outliers, along the last axis. A normal's are 9 sd."""
    low, high = np.quantile(sample, [_RARE, 1 - _RARE], axis=-1, keepdims=True, method="nearest")
    return low - _SPANS * (high - low), high + _SPANS * (high - low)


def sized_work(steps: int, signature: Signature) -> int:
    """Return the steps of this simulator that take about as long as so many of a small one."""
    return int(steps / (1 + sum(leaf.size for leaf in jax.tree.leaves(signature.state)) / 8))


def search_rare(
    rng: np.random.Generator,
    sim: Simulator,
    signature: Signature,
    situations: Situations,
    work: int,
    most: float,
    settings: RareSearch = _DEFAULTS,
) -> RareDraws:
    """Draw a pool and search it for rare outcomes.

    `work` counts the steps of a simulator with a small state, and `most` counts any steps.
    """
    work, key = sized_work(work, signature), jax.random.key(int(rng.integers(2**31)))
    shapes = jax.eval_shape(split_step(sim, signature).draw, key)
    count = min(work, most) / max(settings.probes, sum(like.size for like in shapes))
    pool = draw_pool(key, sim, signature, max(int(count), DRAWS_A_CALL), 2 * work)
    return find_rare(rng, sim, signature, pool, situations, int(min(work, most)), settings)


def find_rare(
    rng: np.random.Generator,
    sim: Simulator,
    signature: Signature,
    pool: Pool,
    situations: Situations,
    work: int,
    settings: RareSearch = _DEFAULTS,
) -> RareDraws:
    """Search a pool for rare outcomes in at most `work` steps, and thin it if they are too few."""
    width, draws = settings.probes, settings.draws
    calls, count = work // (width * draws), len(situations.levels)
    if calls < 4 or not count or len(pool) < draws:
        return RareDraws(pool, np.zeros(len(pool)), 0)
    screenings = min(calls // 4, settings.most_pairs // width, -(-count // width))
    situations = take(situations, np.resize(rng.permutation(count), screenings * width))
    sampler = _OutcomeSampler(sim, signature, settings)
    extreme = np.lexsort((rng.random(len(pool)), -pool.reach))[: draws // 2]
    tried = take(pool.noise, rows := np.r_[: draws // 2, extreme])
    groups = np.arange(len(situations.levels)).reshape(-1, width)
    screened = np.concatenate([sampler(take(situations, group), tried) for group in groups])
    usual = _TypicalOutcomes.of(screened[..., : draws // 2])
    # A rare reward comes before a rare state, which comes before neither.
    found = usual.distances(screened)
    ranks = np.lexsort((-found[1].max(axis=1), -found[0].max(axis=1)))
    chosen = np.r_[ranks[: width // 2], rng.choice(ranks[width // 2 :], width // 2, False)]
    probes, usual = take(situations, chosen), usual.at(chosen)

    ranges = _narrow_ranges(sampler, pool, situations, rows, screened, usual.rarity, work // 4)
    narrow = [pool.numbers[members] for members in ranges]

    affordable = max((work - sampler.steps) // (width * draws), 1) * draws
    few = merge_equal(tried).max() < draws // 4
    labels = merge_equal(pool.noise) if few else np.arange(len(pool))
    if labels.max() >= affordable:
        pool = pool.thinned(affordable, ranges)
        labels = np.arange(len(pool))
    members = np.zeros(labels.max() + 1, int)
    members[labels] = np.arange(len(pool))
    pieces = np.resize(members, (-(-len(members) // draws), draws))
    distances = [usual.distances(sampler(probes, take(pool.noise, piece))) for piece in pieces]
    importance, weights, kinds = np.zeros(len(pool)), pool.weights, []
    for number, kind in enumerate(np.concatenate(distances, axis=2).reshape(2 * width, -1)):
        if kind.any() and weights @ ((kind := kind[labels]) > 0) < 2 * _RARE:
            importance += kind / (weights @ kind)  # Each kind gets the same attention in all.
            stake = float(weights @ kind)  # By size, the largest outliers set the chance.
            kinds.append((stake**2 / (weights @ kind**2), stake if number < width else np.inf))
    for numbers in narrow:
        if (chance := weights @ (members := np.isin(pool.numbers, numbers))) > 0:
            importance += members / chance
    return RareDraws(pool, importance, sampler.steps, tuple(kinds))


def _narrow_ranges(
    sampler: "_OutcomeSampler",
    pool: Pool,
    situations: Situations,
    tried: np.ndarray,
    screened: np.ndarray,
    rarity: Rarity,
    work: int,
) -> list[np.ndarray]:
    """Search along each of a few random numbers, in the outcomes that take few values."""

    def step(pairs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return sampler.paired(take(situations, pairs), take(pool.noise, draws))[:, rarity.discrete]

    floats = [array.reshape(len(array), -1).T for array in pool.noise if array.dtype.kind == "f"]
    if (
        not 0 < (count := sum(map(len, floats))) <= sampler.settings.most_bisected
        or not rarity.discrete.any()
    ):
        return []
    search = tried, screened[:, rarity.discrete], step, work // count, sampler.settings.most_changes
    return [
        found
        for columns in floats
        for values in columns
        for found in narrow_ranges(values, *search)
    ]


class _TypicalOutcomes(NamedTuple):
    """What the usual draws gave at each pair: a reward, and then the next state's entries."""

    low: Float[np.ndarray, "pairs columns 1"]
    high: Float[np.ndarray, "pairs columns 1"]
    rarity: Rarity  # Over all pairs.

    @classmethod
    def of(cls, outcomes: Float[np.ndarray, "pairs columns draws"]) -> "_TypicalOutcomes":
        by_column = outcomes.swapaxes(0, 1).reshape(outcomes.shape[1], -1)
        return cls(*fences(outcomes), Rarity.of(by_column[:, :: len(outcomes) // 32 + 1]))

    def at(self, pairs: np.ndarray) -> "_TypicalOutcomes":
        return self._replace(low=self.low[pairs], high=self.high[pairs])

    def distances(
        self, outcomes: Float[np.ndarray, "pairs columns draws"]
    ) -> Float[np.ndarray, "2 pairs draws"]:
        """Return an outlying reward's distance from the usual, and whether the state is rare."""
        outside = (outcomes < self.low) | (outcomes > self.high)
        rewards = np.abs(outcomes[:, 0] - (self.low + self.high)[:, 0] / 2) * outside[:, 0]
        states = np.zeros(rewards.shape, bool)
        for column in range(1, outcomes.shape[1]):
            # A number may be a mere name. Then a rare state need not be far from the others.
            if (named := self.rarity.discrete[column]) or outside[:, column].any():
                shares = self.rarity(column, outcomes[:, column])
                states |= outside[:, column] & (shares < _RARE) | named & (shares < _RARE / 32)
        return np.stack([rewards, states])


@dataclasses.dataclass
class _OutcomeSampler:
    sim: Simulator
    signature: Signature
    settings: RareSearch
    steps: int = 0

    def __call__(
        self, probes: Situations, noise: list[np.ndarray]
    ) -> Float[np.ndarray, "probes columns draws"]:
        """Return the reward and the next state's first entries, for each probe and each draw."""
        shape = self.settings.probes, self.settings.draws
        self.steps += (count := math.prod(shape))
        leaves = _outcomes(self.sim, probes, noise, self.signature.dtype)
        return self._columns(leaves, count).reshape(-1, *shape).swapaxes(0, 1)

    def paired(
        self, probes: Situations, noise: list[np.ndarray]
    ) -> Float[np.ndarray, "probes columns"]:
        """Return the reward and the next state's first entries, with one draw for each probe."""
        count, size, found = len(probes.levels), self.settings.paired_draws, []
        for rows in np.resize(np.arange(count), (-(-count // size), size)):
            self.steps += size
            leaves = _outcomes(self.sim, *take((probes, noise), rows), self.signature.dtype, True)
            found.append(self._columns(leaves, size).T)
        return np.concatenate(found)[:count]

    def _columns(self, leaves: list[jax.Array], count: int) -> np.ndarray:
        most = self.settings.most_entries
        rows = [leaf.reshape(count, -1)[:, :most] for leaf in jax.device_get(leaves)]
        return as_columns(rows, count)[: 1 + most]


@compiled("dtype", "paired", level=0)
def _outcomes(
    sim: Simulator, probes: PyTree, noise: PyTree, dtype: np.dtype, paired: bool = False
) -> PyTree:
    signature = find_signature(sim, dtype)
    transition = split_step(sim, signature).transition

    def one(drawn: PyTree, h: jax.Array, state: State, action: jax.Array) -> list[jax.Array]:
        return list(map(as_plain_array, jax.tree.leaves(transition(drawn, h, state, action))))

    levels, states, actions = probes
    states = jax.tree.map(restore_like, states, signature.state)
    if paired:
        return jax.vmap(one)(noise, levels, states, actions)
    if sim.limits is not None:
        actions = jax.vmap(lambda h, *at: permitted(sim, h, *take(at, None))[0])(
            levels, states, actions
        )
    return jax.vmap(jax.vmap(one, (0, None, None, None)), (None, 0, 0, 0))(
        noise, levels, states, actions
    )
