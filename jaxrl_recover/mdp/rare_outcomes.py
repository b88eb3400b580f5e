"""Finding the draws that give some state and action a rare reward, or a rare next state.

The noise alone does not show them if a chance depends on the state or the action. So a few usual
and extreme draws are tried at many pairs, and then the whole pool at the most telling pairs.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.narrow_outcomes import narrow_ranges
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.pool import DRAWS_A_CALL, Pool, Rarity, as_columns, draw_pool
from jaxrl_recover.mdp.rollouts import permitted
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like, take
from jaxrl_recover.numerics.scenarios import merge_equal

_PROBES, _DRAWS = 8, 1024  # Of one call. The screening's draws are half usual and half extreme.
_MOST_PAIRS, _MOST_ENTRIES = 512, 64
_BISECTED, _PAIRED = 4, 256  # The most random numbers to bisect along, and the steps of a call.
_RARE = 0.03  # Outcomes of a larger chance show in any sample.
_SPANS = 2  # An outlier is this many times their own range away from the usual values.


class Situations(NamedTuple):
    """n states as plain arrays, each with a level and an action that is allowed there."""

    levels: np.ndarray
    states: State
    actions: np.ndarray


class RareDraws(NamedTuple):
    """A pool, and for each draw a number that grows with how far out it is. Most have 0.

    Each of `kinds` is a rare outcome's chance, and about what it adds to a step's mean reward.
    For a rare state that is not known, and so infinite.
    """

    pool: Pool
    importance: np.ndarray
    steps: int
    kinds: tuple[tuple[float, float], ...] = ()


def fences(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
) -> RareDraws:
    """`find_rare` in a fresh pool. `work` counts steps of a small state, and `most` any steps."""
    work, key = sized_work(work, signature), jax.random.key(int(rng.integers(2**31)))
    shapes = jax.eval_shape(split_step(sim, signature).draw, key)
    count = min(work, most) / max(_PROBES, sum(it.size for it in shapes))
    pool = draw_pool(key, sim, signature, max(int(count), DRAWS_A_CALL), 2 * work)
    return find_rare(rng, sim, signature, pool, situations, int(min(work, most)))


def find_rare(
    rng: np.random.Generator,
    sim: Simulator,
    signature: Signature,
    pool: Pool,
    situations: Situations,
    work: int,
) -> RareDraws:
    """Take at most `work` steps. If they do not pay for the whole pool, it is thinned."""
    calls, count = work // (_PROBES * _DRAWS), len(situations.levels)
    if calls < 4 or not count or len(pool) < _DRAWS:
        return RareDraws(pool, np.zeros(len(pool)), 0)
    screenings = min(calls // 4, _MOST_PAIRS // _PROBES, -(-count // _PROBES))
    situations = take(situations, np.resize(rng.permutation(count), screenings * _PROBES))
    prober = _Prober(sim, signature)
    extreme = np.lexsort((rng.random(len(pool)), -pool.reach))[: _DRAWS // 2]
    tried = take(pool.noise, rows := np.r_[: _DRAWS // 2, extreme])
    groups = np.arange(len(situations.levels)).reshape(-1, _PROBES)
    screened = np.concatenate([prober(take(situations, it), tried) for it in groups])
    usual = _Usual.of(screened[..., : _DRAWS // 2])
    # A rare reward comes before a rare state, which comes before neither.
    found = usual.distances(screened)
    ranks = np.lexsort((-found[1].max(axis=1), -found[0].max(axis=1)))
    chosen = np.r_[ranks[: _PROBES // 2], rng.choice(ranks[_PROBES // 2 :], _PROBES // 2, False)]
    probes, usual = take(situations, chosen), usual.at(chosen)

    ranges = _narrow_ranges(prober, pool, situations, rows, screened, usual.rarity, work // 4)
    narrow = [pool.numbers[it] for it in ranges]

    room = max((work - prober.steps) // (_PROBES * _DRAWS), 1) * _DRAWS
    few = merge_equal(tried).max() < _DRAWS // 4
    labels = merge_equal(pool.noise) if few else np.arange(len(pool))
    if labels.max() >= room:
        pool = pool.thinned(room, ranges)
        labels = np.arange(len(pool))
    members = np.zeros(labels.max() + 1, int)
    members[labels] = np.arange(len(pool))
    pieces = np.resize(members, (-(-len(members) // _DRAWS), _DRAWS))
    distances = [usual.distances(prober(probes, take(pool.noise, it))) for it in pieces]
    importance, weights, kinds = np.zeros(len(pool)), pool.weights, []
    for number, kind in enumerate(np.concatenate(distances, axis=2).reshape(2 * _PROBES, -1)):
        if kind.any() and weights @ ((kind := kind[labels]) > 0) < 2 * _RARE:
            importance += kind / (weights @ kind)  # Each kind gets the same attention in all.
            stake = float(weights @ kind)  # By size, the largest outliers set the chance.
            kinds.append((stake**2 / (weights @ kind**2), stake if number < _PROBES else np.inf))
    for numbers in narrow:
        if (chance := weights @ (members := np.isin(pool.numbers, numbers))) > 0:
            importance += members / chance
    return RareDraws(pool, importance, prober.steps, tuple(kinds))


def _narrow_ranges(
    prober: "_Prober",
    pool: Pool,
    situations: Situations,
    tried: np.ndarray,
    screened: np.ndarray,
    rarity: Rarity,
    work: int,
) -> list[np.ndarray]:
    """Search along each of a few random numbers, in the outcomes that take few values."""

    def step(pairs: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return prober.paired(take(situations, pairs), take(pool.noise, draws))[:, rarity.discrete]

    floats = [it.reshape(len(it), -1).T for it in pool.noise if it.dtype.kind == "f"]
    if not 0 < (count := sum(map(len, floats))) <= _BISECTED or not rarity.discrete.any():
        return []
    search = tried, screened[:, rarity.discrete], step, work // count
    return [found for it in floats for values in it for found in narrow_ranges(values, *search)]


class _Usual(NamedTuple):
    """What the usual draws gave at each pair: a reward, and then the next state's entries."""

    low: np.ndarray  # (pairs, columns, 1)
    high: np.ndarray
    rarity: Rarity  # Over all pairs.

    @classmethod
    def of(cls, outcomes: np.ndarray) -> "_Usual":
        by_column = outcomes.swapaxes(0, 1).reshape(outcomes.shape[1], -1)
        return cls(*fences(outcomes), Rarity.of(by_column[:, :: len(outcomes) // 32 + 1]))

    def at(self, pairs: np.ndarray) -> "_Usual":
        return self._replace(low=self.low[pairs], high=self.high[pairs])

    def distances(self, outcomes: np.ndarray) -> np.ndarray:
        """(2, pairs, draws): an outlying reward's distance, and whether the state is rare."""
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
class _Prober:
    sim: Simulator
    signature: Signature
    steps: int = 0

    def __call__(self, probes: Situations, noise: list[np.ndarray]) -> np.ndarray:
        """Return (probes, columns, draws): the reward, and the next state's first entries."""
        self.steps += _PROBES * _DRAWS
        leaves = jax.device_get(_outcomes(self.sim, probes, noise, self.signature.dtype))
        return _columns(leaves, _PROBES * _DRAWS).reshape(-1, _PROBES, _DRAWS).swapaxes(0, 1)

    def paired(self, probes: Situations, noise: list[np.ndarray]) -> np.ndarray:
        """Likewise (probes, columns), with one draw for each probe."""
        count, found = len(probes.levels), []
        for rows in np.resize(np.arange(count), (-(-count // _PAIRED), _PAIRED)):
            self.steps += _PAIRED
            leaves = _outcomes(self.sim, *take((probes, noise), rows), self.signature.dtype, True)
            found.append(_columns(jax.device_get(leaves), _PAIRED).T)
        return np.concatenate(found)[:count]


def _columns(leaves: list[np.ndarray], count: int) -> np.ndarray:
    rows = [it.reshape(count, -1)[:, :_MOST_ENTRIES] for it in leaves]
    return as_columns(rows, count)[: 1 + _MOST_ENTRIES]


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
