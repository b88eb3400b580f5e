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
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.inputs import as_count
from jaxrl_recover.numerics.arrays import group_equal
from jaxrl_recover.solving.method import Unsuitable

MAX_INPUTS = 512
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
    tags: Float[Array, " ranked"]
    centre: Float[Array, " inputs"]
    scale: Float[Array, " inputs"]
    listed: tuple[int, ...] = static(default=())  # The entries that tell the table's rows apart.
    table: Float[Array, "rows listed"] | None = None  # All the observations, if they are few.
    # Of a policy that was swept in format 2: each entry's sign in the ranking or 0, and 1
    # if the table lists it.
    roles: Shaped[Array, "2 m"] | None = None

    def __call__(self, observations: Float[Array | np.ndarray, "n m"]) -> Float[Array, "inputs n"]:
        """Return the networks' inputs, which are of about unit size."""
        x = (self.unscaled(observations) - self.centre[:, None]) / self.scale[:, None]
        return _TAIL * _compress(x / _TAIL)

    def unscaled(self, observations: Float[Array | np.ndarray, "n m"]) -> Float[Array, "inputs n"]:
        """Return the inputs before they are centred and scaled."""

        def entries(indices: tuple[int, ...]) -> jax.Array:
            return jnp.asarray(observations)[:, np.array(indices, int)].T

        parts = [entries(self.plain), jnp.cos(entries(self.angles)), jnp.sin(entries(self.angles))]
        if self.ranks:
            signs = np.sign(self.ranks) if self.roles is None else self.roles[0, :, None]
            signs = jnp.asarray(signs, observations.dtype)
            signed = jnp.where(signs == 0, -jnp.inf, signs * entries(self.ranked))
            found = _top_k(signed, self.tags, abs(self.ranks))[: 1 + self.labelled]
            parts += found if self.roles is None else [jnp.nan_to_num(it, neginf=0) for it in found]
        if self.table is not None:
            matches = self.table[..., None] == entries(self.listed)
            matches |= self.roles is not None and self.roles[1, :, None] == 0
            parts.append(matches.all(axis=1).astype(observations.dtype))
        return jnp.concatenate(parts)

    def unscaled_on_host(
        self, observations: Float[np.ndarray, "n m"]
    ) -> Float[np.ndarray, "inputs n"]:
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

    def scaled_as(self, x: Float[np.ndarray, "inputs n"]) -> "Features":
        """Return the features that bring these unscaled ones to unit size."""
        centre, scale = jax.device_put(self.scaling(x))
        return replace(self, centre=centre, scale=scale)

    def scaled_for(self, observations: Float[np.ndarray, "n m"]) -> "Features":
        """Return the features that are of unit size on these observations."""
        return self.scaled_as(self.unscaled_on_host(observations))


_unscaled = compiled(level=1)(Features.unscaled)


def _compress(x: jax.Array) -> jax.Array:
    """Return x up to a size of 1, and beyond that let it grow as a square root."""
    size = jnp.abs(x)
    return jnp.where(size > 1, jnp.sign(x) * (2 * jnp.sqrt(jnp.maximum(size, 1)) - 1), x)


def _top_k(
    entries: Float[Array, "m n"], tags: Float[Array, " m"], count: int
) -> tuple[Float[Array, "count n"], Float[Array, "count n"]]:
    """Return the largest of each column, and their tags. Insertion is quicker than XLA's sort."""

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
        angle_entries: Among more entries than this, no angles are looked for.
        ranks: Give up to so many of the largest or smallest entries, if they explain the rewards.
        indicators: Give an indicator of each observation, if there are at most 64.
    """

    angles: bool = True
    angle_entries: int = 12
    ranks: int = 8
    indicators: bool = True

    def __post_init__(self) -> None:
        for name in ("angle_entries", "ranks"):
            vars(self)[name] = as_count(name, getattr(self, name), 0)

    def choose(
        self,
        visited: Float[np.ndarray, "n m"],
        varying: Bool[np.ndarray, " m"],
        final: Float[np.ndarray, "last m"],
        actions: Shaped[np.ndarray, "last ..."],
        rewards: Float[np.ndarray, " last"],
        is_periodic: Callable[[tuple[int, ...]], bool],
        is_symmetric: Callable[[tuple[int, ...]], bool],
    ) -> Features:
        """Return the features, not yet scaled.

        Args:
            visited: Observations from all levels.
            varying: False for entries that are constants or clocks.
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
            return unscaled_features(entries + idle, visited, listed=entries, table=table)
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
        few = len(entries) <= self.angle_entries
        angles = tuple(filter(is_angle, entries)) if self.angles and few else ()
        plain, ranks = entries, 0
        if angles and is_periodic(angles):
            plain = tuple(it for it in entries if it not in angles)
        if self.ranks and len(entries) > 1 and not angles:
            ordered = np.sort(final[:, entries], axis=1)
            errors = {1: unexplained(ordered[:, -2:]), -1: unexplained(ordered[:, :2])}
            if min(errors.values()) < enough:
                ranks = min(errors, key=errors.__getitem__) * min(self.ranks, len(entries))
                plain = () if is_symmetric(entries) else entries
        if len(plain) > MAX_INPUTS:
            raise Unsuitable(
                f"solve takes states with up to {MAX_INPUTS} entries that vary, got "
                f"{len(plain):,}. Give the simulator an observe function that summarises them."
            )
        ranked = entries if ranks else ()
        return unscaled_features(
            plain + idle, visited, angles, ranked, ranks, bool(ranks and plain)
        )


def unscaled_features(
    plain: tuple[int, ...],
    visited: np.ndarray,
    angles: tuple[int, ...] = (),
    ranked: tuple[int, ...] = (),
    ranks: int = 0,
    labelled: bool = False,
    listed: tuple[int, ...] = (),
    table: jax.Array | None = None,
) -> Features:
    """Return the features of this layout, with a centre of 0 and a scale of 1."""
    count = len(plain) + 2 * len(angles) + abs(ranks) * (1 + labelled)
    count += 0 if table is None else len(table)
    arrays = visited[:, ranked].std(axis=0), np.zeros(count), np.ones(count)
    tags, centre, scale = jax.device_put([it.astype(visited.dtype) for it in arrays])
    return Features(plain, angles, ranked, ranks, labelled, tags, centre, scale, listed, table)


def list_few(visited: np.ndarray) -> jax.Array | None:
    """Return the distinct rows if they are few, padded so that tables share programs."""
    if not visited.size or len(group_equal(list(visited[: 64 * _TABLE].T))[1]) > _TABLE:
        return None
    order, firsts = group_equal(list(visited.T))
    if not 2 < len(firsts) <= min(_TABLE, len(visited) / _VISITS):
        return None
    spare, huge = ((0, -len(firsts) % 8), (0, 0)), np.finfo(np.float32).max
    return jnp.asarray(np.pad(visited[order[firsts]], spare, constant_values=huge))


def _unexplained(
    columns: Float[np.ndarray, "n m"],
    rewards: Float[np.ndarray, " n"],
    groups: Shaped[np.ndarray, " n"],
) -> float:
    """Return the share of variance left in the groups by an additive piecewise-linear model."""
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
