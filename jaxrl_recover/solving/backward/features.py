"""What the networks see of a state: its observation, in the form that best explains the rewards.

Small networks are poor at three common things: angles, the largest of many entries, and states
whose numbers are mere names. Where the episodes show one, the view supplies it.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.numerics.arrays import group_equal

MAX_INPUTS = 512
_RANKS = 8  # Order statistics kept.
_FEW_ENTRIES = 12  # Up to this many stay beside their order statistics, unless they are alike.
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
    # In a `full_view`, (2, m): each entry's sign in the ranking or 0, and 1 if the table lists it.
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

    def scaled_for(self, observations: jax.Array | np.ndarray) -> "Features":
        """Scaled by quantiles, since exploring episodes may run far away."""
        x = np.asarray(_unscaled(self, observations))
        low, centre, high = np.quantile(x, [0.1, 0.5, 0.9], axis=1)
        spread = np.where(high > low, (high - low) / 2.5, np.ptp(x, axis=1))
        scale = np.where(spread > 0, spread, 1)
        return replace(self, centre=jnp.asarray(centre, x.dtype), scale=jnp.asarray(scale, x.dtype))


_unscaled = jax.jit(Features.unscaled)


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


class Moves(NamedTuple):
    """Some steps, one a row."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    changes: np.ndarray | None = None  # Of the observations.


def choose_view(visited: np.ndarray, varying: np.ndarray, final: Moves, moves: Moves) -> Features:
    """The view for a problem, not yet scaled.

    Args:
        visited: (n, m), observations from all levels.
        varying: (m,). False for entries that are constants or clocks.
        final: Steps on the last level, where any final payoff falls.
        moves: Steps on all levels, with their changes.
    """
    last, actions, rewards, _ = final
    assert moves.changes is not None
    jumps = np.abs(moves.changes).max(axis=0, initial=0) / (2 * np.pi)
    entries, idle = (tuple(np.flatnonzero(it).tolist()) for it in (varying, ~varying))
    if (table := list_few(visited[:, entries])) is not None:
        return unscaled_view(entries + idle[:_IDLE_ENTRIES], visited, listed=entries, table=table)
    last, turns = last.astype(float), np.ptp(visited, axis=0) / (2 * np.pi)
    # A few actions are each explained on their own. Many must differ little from one another.
    kinds, kind = np.unique(actions, axis=0, return_inverse=True)
    groups = kind.ravel() * (len(kinds) <= _FEW_ACTIONS)

    def unexplained(*columns: np.ndarray) -> float:
        return _unexplained(np.column_stack(columns), rewards.astype(float), groups)

    def is_angle(entry: int) -> bool:
        if turns[entry] < 1.001:  # Wrapped, it fills one turn exactly, and jumps across it.
            return bool(turns[entry] > 0.995 and jumps[entry] > 0.75)
        turned = np.cos(last[:, entry]), np.sin(last[:, entry])
        return unexplained(last[:, [it for it in entries if it != entry]], *turned) < plainly / 4

    plainly = unexplained(last[:, entries])
    angles = tuple(filter(is_angle, entries)) if len(entries) <= _FEW_ENTRIES else ()
    plain = tuple(it for it in entries if it not in angles)
    ordered, ranks, alike = np.sort(last[:, plain], axis=1), 0, True
    if len(plain) > 1 and not angles:
        errors = {1: unexplained(ordered[:, -2:]), -1: unexplained(ordered[:, :2])}
        side = min(errors, key=errors.__getitem__)
        if errors[side] < plainly / 4:
            ranks, alike = side * min(_RANKS, len(plain)), _are_alike(visited[:, plain])
    ranked = plain if ranks else ()
    spare = bool(ranks) and (alike or len(plain) > _FEW_ENTRIES)
    if spare and not _are_singled_out(moves.changes[:, plain], moves.actions):
        plain = ()
    if len(plain) > MAX_INPUTS:
        raise ValueError(
            f"solve takes states with up to {MAX_INPUTS} entries that vary, got {len(plain):,}. "
            "Give the simulator an observe function that summarises them."
        )
    # An entry that random episodes never changed may change under a better policy.
    return unscaled_view(plain + idle[:_IDLE_ENTRIES], visited, angles, ranked, ranks, not alike)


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
    tags, centre, scale = (jnp.asarray(it.astype(visited.dtype)) for it in arrays)
    return Features(plain, angles, ranked, ranks, labelled, tags, centre, scale, listed, table)


def blank_full_view(entries: int, dtype: np.dtype) -> Features:
    """It has every input that some view of so many entries may have."""
    every, seen = tuple(range(entries)), np.zeros((_TABLE, entries), dtype)
    view = unscaled_view(every, seen, every, every, _RANKS, True, every, jnp.asarray(seen))
    return replace(view, roles=jnp.zeros((2, entries), dtype))


def full_view(view: Features, entries: int) -> tuple[Features, np.ndarray]:
    """One of the same shape for all problems, and the places of `view`'s inputs among its own."""
    full = jax.tree.map(np.array, blank_full_view(entries, view.centre.dtype))
    rows, ranks = 0 if view.table is None else len(view.table), np.arange(abs(view.ranks))
    places = [view.plain, *(np.add(view.angles, it * entries) for it in (1, 2))]
    places += [3 * entries + ranks + it * _RANKS for it in range(1 + view.labelled)]
    at = np.concatenate([*places, 3 * entries + 2 * _RANKS + np.arange(rows)]).astype(int)
    ranked, listed = list(view.ranked), list(view.listed)
    full.centre[at], full.scale[at], full.tags[ranked] = view.centre, view.scale, view.tags
    full.roles[0, ranked], full.roles[1, listed] = np.sign(view.ranks), 1
    if view.table is not None:
        full.table[:rows, listed] = view.table
    return full, at


def list_few(visited: np.ndarray) -> jax.Array | None:
    """The distinct rows, if they are few. Huge ones fill up, so that tables share programs."""
    if not visited.size or len(group_equal(list(visited[: 64 * _TABLE].T))[1]) > _TABLE:
        return None
    order, firsts = group_equal(list(visited.T))
    if not 2 < len(firsts) <= min(_TABLE, len(visited) / _VISITS):
        return None
    spare, huge = ((0, -len(firsts) % 8), (0, 0)), np.finfo(np.float32).max
    return jnp.asarray(np.pad(visited[order[firsts]], spare, constant_values=huge))


def _are_alike(columns: np.ndarray) -> bool:
    """Whether the entries have about one mean and one deviation."""
    deviations = columns.std(axis=0)
    return bool(max(columns.mean(axis=0).std(), deviations.std()) < 0.1 * deviations.mean())


def _are_singled_out(changes: np.ndarray, actions: np.ndarray) -> bool:
    """Whether actions act on particular entries. A policy must then know which is which."""
    if len(changes) < _SPARE_ROWS:
        return True
    relative, chosen = (
        changes - changes.mean(axis=1, keepdims=True),
        actions.reshape(len(actions), -1),
    )
    relative, chosen = relative - relative.mean(axis=0), chosen - chosen.mean(axis=0)
    return bool(np.any(np.abs(chosen.T @ relative) > 6 * np.sqrt((chosen**2).T @ relative**2)))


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
