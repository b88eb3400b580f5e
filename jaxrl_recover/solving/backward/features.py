"""What the networks see of a state: its observation, and features derived from it.

Small networks are poor at three common things: angles, the largest of many entries, and states
whose numbers are mere names. Where pilot rollouts show one, a feature supplies it.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.numerics.arrays import group_equal
from jaxrl_recover.solving.method import Unsuitable

MAX_INPUTS = 512
_RANKS = 8  # Order statistics kept.
_FEW_ENTRIES = 12  # Among more, no angles are looked for.
_IDLE_ENTRIES, _FEW_ACTIONS = 32, 8
_KNOTS, _SPARE_ROWS = 6, 30
_TABLE, _VISITS = 64, 16  # A table has at most so many rows, each seen so often on average.
_TAIL = 4  # Inputs are compressed beyond about this many deviations.

_Ranking: TypeAlias = tuple[list[jax.Array], list[jax.Array]]


@pytree
class Features:
    """Inputs are plain entries, angles' cosines and sines, leading entries, and indicators."""

    plain: tuple[int, ...] = static()
    angles: tuple[int, ...] = static()
    ranked: tuple[int, ...] = static()
    ranks: int = static()  # Negative for the smallest.
    labelled: bool = static()  # Each rank also gives its entry's tag, to say which entry it is.
    tags: jax.Array
    centre: jax.Array
    scale: jax.Array
    listed: tuple[int, ...] = static(default=())  # The entries that tell the table's rows apart.
    table: jax.Array | None = None  # All the observations, if they are few.
    # Of a policy that was swept in format 2, (2, m): each entry's sign in the ranking or 0, and 1
    # if the table lists it.
    roles: jax.Array | None = None

    def __call__(self, observations: jax.Array | np.ndarray) -> jax.Array:
        """(n, m) -> (inputs, n), of about unit size."""
        x = (self.unscaled(observations) - self.centre[:, None]) / self.scale[:, None]
        return _TAIL * _compress(x / _TAIL)

    def unscaled(self, observations: jax.Array | np.ndarray) -> jax.Array:
        def entries(indices: tuple[int, ...]) -> jax.Array:
            return jnp.asarray(observations)[:, np.array(indices, int)].T

        parts = [entries(self.plain), jnp.cos(entries(self.angles)), jnp.sin(entries(self.angles))]
        if self.ranks:
            signs = np.sign(self.ranks) if self.roles is None else self.roles[0, :, None]
            signed = jnp.where(signs == 0, -jnp.inf, signs * entries(self.ranked))
            found = _leaders(signed, self.tags, abs(self.ranks))[: 1 + self.labelled]
            parts += found if self.roles is None else [jnp.nan_to_num(it, neginf=0) for it in found]
        if self.table is not None:
            matches = self.table[..., None] == entries(self.listed)
            matches |= self.roles is not None and self.roles[1, :, None] == 0
            parts.append(matches.all(axis=1).astype(observations.dtype))
        return jnp.concatenate(parts)

    def unscaled_on_host(self, observations: np.ndarray) -> np.ndarray:
        """Return `unscaled` of any number of rows, by a program for one number."""
        count, size = len(observations), 2**12
        pieces = np.resize(observations, (-(-count // size), size, observations.shape[1]))
        return np.concatenate([_unscaled(self, it) for it in pieces], axis=1)[:, :count]

    @staticmethod
    def scaling(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's centre and scale: by quantiles, since episodes may run far away."""
        low, centre, high = np.quantile(x, [0.1, 0.5, 0.9], axis=1)
        spread = np.where(high > low, (high - low) / 2.5, np.ptp(x, axis=1))
        return centre.astype(x.dtype), np.where(spread > 0, spread, 1).astype(x.dtype)

    def scaled_as(self, x: np.ndarray) -> "Features":
        """Return the features that bring these unscaled ones, (inputs, n), to unit size."""
        centre, scale = jax.device_put(self.scaling(x))
        return replace(self, centre=centre, scale=scale)

    def scaled_for(self, observations: np.ndarray) -> "Features":
        """Return the features that are of unit size on these observations."""
        return self.scaled_as(self.unscaled_on_host(observations))


_unscaled = compiled(level=1)(Features.unscaled)


def _compress(x: jax.Array) -> jax.Array:
    """x up to 1, and from there on growing as a square root."""
    size = jnp.abs(x)
    return jnp.where(size > 1, jnp.sign(x) * (2 * jnp.sqrt(jnp.maximum(size, 1)) - 1), x)


def _leaders(entries: jax.Array, tags: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` largest of each column, and their tags. Insertion is quicker than XLA's sort."""

    def insert(top: _Ranking, new: tuple[jax.Array, jax.Array]) -> tuple[_Ranking, None]:
        (value, tag), values, marks = new, [], []
        for held, mark in zip(*top, strict=True):
            higher = value > held
            values.append(jnp.maximum(value, held))
            marks.append(jnp.where(higher, tag, mark))
            value, tag = jnp.minimum(value, held), jnp.where(higher, mark, tag)
        return (values, marks), None

    lowest = [jnp.full_like(entries[0], -jnp.inf)] * count
    values, marks = jax.lax.scan(insert, (lowest, lowest), (entries, tags))[0]
    return jnp.stack(values), jnp.stack(marks)


@dataclasses.dataclass(frozen=True)
class FeatureSearch:
    """Chooses the networks' inputs. It takes the steps of at most one test of an invariance.

    A derived feature is added to the raw entries. It replaces them only if the simulator is shown
    to be invariant: to whole turns of the angles, or to the order of the ranked entries.

    Attributes:
        angles: Give the cosine and sine of an entry that fills one turn, or on which the rewards
            depend as on an angle.
        ranks: Give up to eight of the largest or smallest entries, if they explain the rewards.
        indicators: Give an indicator of each observation, if there are at most 64.
    """

    angles: bool = True
    ranks: bool = True
    indicators: bool = True

    def choose(
        self,
        visited: np.ndarray,
        varying: np.ndarray,
        final: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        is_periodic: Callable[[tuple[int, ...]], bool],
        is_symmetric: Callable[[tuple[int, ...]], bool],
    ) -> Features:
        """Return the features, not yet scaled.

        Args:
            visited: (n, m), observations from all levels.
            varying: (m,). False for entries that are constants or clocks.
            final: Observations on the last level, where any final payoff falls.
            actions: Those taken there.
            rewards: Those earned there.
            is_periodic: Tests whether whole turns of some entries change nothing.
            is_symmetric: Tests whether the order of some entries changes nothing.
        """
        entries, idle = (tuple(np.flatnonzero(it).tolist()) for it in (varying, ~varying))
        # An entry that random episodes never changed may change under a better policy.
        idle = idle[:_IDLE_ENTRIES]
        if self.indicators and (table := list_few(visited[:, entries])) is not None:
            return unscaled_view(entries + idle, visited, listed=entries, table=table)
        final, turns = final.astype(float), np.ptp(visited, axis=0) / (2 * np.pi)
        # A few actions are each explained on their own. Many must differ little from one another.
        kinds, kind = np.unique(actions, axis=0, return_inverse=True)
        groups = kind.ravel() * (len(kinds) <= _FEW_ACTIONS)

        def unexplained(*columns: np.ndarray) -> float:
            return _unexplained(np.column_stack(columns), rewards.astype(float), groups)

        def is_angle(entry: int) -> bool:
            if turns[entry] < 1.001:
                return bool(turns[entry] > 0.995)
            others = final[:, [it for it in entries if it != entry]]
            return unexplained(others, np.cos(final[:, entry]), np.sin(final[:, entry])) < enough

        enough = unexplained(final[:, entries]) / 4
        few = len(entries) <= _FEW_ENTRIES
        angles = tuple(filter(is_angle, entries)) if self.angles and few else ()
        plain, ranks = entries, 0
        if angles and is_periodic(angles):
            plain = tuple(it for it in entries if it not in angles)
        if self.ranks and len(entries) > 1 and not angles:
            ordered = np.sort(final[:, entries], axis=1)
            errors = {1: unexplained(ordered[:, -2:]), -1: unexplained(ordered[:, :2])}
            if min(errors.values()) < enough:
                ranks = min(errors, key=errors.__getitem__) * min(_RANKS, len(entries))
                plain = () if is_symmetric(entries) else entries
        if len(plain) > MAX_INPUTS:
            raise Unsuitable(
                f"solve takes states with up to {MAX_INPUTS} entries that vary, got "
                f"{len(plain):,}. Give the simulator an observe function that summarises them."
            )
        ranked = entries if ranks else ()
        return unscaled_view(plain + idle, visited, angles, ranked, ranks, bool(ranks and plain))


def unscaled_view(
    plain: tuple[int, ...],
    visited: np.ndarray,
    angles: tuple[int, ...] = (),
    ranked: tuple[int, ...] = (),
    ranks: int = 0,
    labelled: bool = False,
    listed: tuple[int, ...] = (),
    table: jax.Array | None = None,
) -> Features:
    count = len(plain) + 2 * len(angles) + abs(ranks) * (1 + labelled)
    count += 0 if table is None else len(table)
    arrays = visited[:, ranked].std(axis=0), np.zeros(count), np.ones(count)
    tags, centre, scale = jax.device_put([it.astype(visited.dtype) for it in arrays])
    return Features(plain, angles, ranked, ranks, labelled, tags, centre, scale, listed, table)


def list_few(visited: np.ndarray) -> jax.Array | None:
    """The distinct rows, if they are few. Huge ones fill up, so that tables share programs."""
    if not visited.size or len(group_equal(list(visited[: 64 * _TABLE].T))[1]) > _TABLE:
        return None
    order, firsts = group_equal(list(visited.T))
    if not 2 < len(firsts) <= min(_TABLE, len(visited) / _VISITS):
        return None
    spare, huge = ((0, -len(firsts) % 8), (0, 0)), np.finfo(np.float32).max
    return jnp.asarray(np.pad(visited[order[firsts]], spare, constant_values=huge))


def _unexplained(columns: np.ndarray, rewards: np.ndarray, groups: np.ndarray) -> float:
    """The share of variance left, in each group, by piecewise-linear functions of each column."""
    left = total = 0.0
    for group in np.unique(groups):
        x, y = columns[groups == group], rewards[groups == group]
        x = (x - x.mean(axis=0)) / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
        count = min(len(x) // (8 * x.shape[1] + 1), _KNOTS)
        knots = np.quantile(x, np.linspace(0, 1, count + 2)[1:-1], axis=0)
        basis = np.column_stack([np.ones(len(x)), x, *(np.maximum(x - it, 0) for it in knots)])
        if (spare := len(x) - basis.shape[1]) >= _SPARE_ROWS:
            weights = np.linalg.lstsq(basis.T @ basis, basis.T @ y, rcond=1e-12)[0]
            left += np.sum((y - basis @ weights) ** 2) * len(x) / spare
        else:
            left += len(x) * y.var()
        total += len(x) * y.var()
    # The constant keeps small things from deciding between two good explanations.
    return float(left / (total or 1)) + 0.005
