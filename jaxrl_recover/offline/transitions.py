"""A user's log, checked and turned into arrays."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import is_traced
from jaxrl_recover.inputs import (
    Columns,
    Numbers,
    as_numbers,
    check_aligned,
    column_names,
    match_columns,
    would_wrap,
)

MAX_ACTIONS, _FEWEST_ROWS = 64, 100


class Transitions(NamedTuple):
    """A log as the networks see it. Its rows run along each array's last axis."""

    x: Any
    rows: Any  # Of the actions.
    cells: Any  # The nearest anchor to x.
    rewards: Any
    weights: Any  # Of the next state: the discount, or 0 if it is terminal.
    following: Any
    following_cells: Any
    leaving: Any  # The chance that the log knows nothing of what follows.


class LoggedStarts(NamedTuple):
    """The states from which a value is wanted."""

    x: np.ndarray
    cells: np.ndarray
    far: np.ndarray  # Whether the log has no state nearby.


def read_log(**columns: Any) -> tuple[np.ndarray, ...]:
    """Observations as (n, m) floats, the actions as they are, and the others as (n,)."""
    if is_traced(list(columns.values())):
        raise TypeError("solve_logged is driven from the host, so it cannot run under jit or vmap")
    given, names = dict(columns), column_names(columns["observations"])
    # The next observations may have names of their own, and are then read by position.
    if names and set(names) <= set(column_names(given["next_observations"]) or ()):
        for name in ("observations", "next_observations"):
            given[name] = match_columns(name, given[name], names)
    with jax.enable_x64(True):  # A list of floats keeps the digits that tell actions apart.
        arrays = {name: np.atleast_1d(as_numbers(name, it)) for name, it in given.items()}
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{name} {len(it):,}" for name, it in arrays.items())
        raise ValueError(f"the log's parts must have the same number of rows, got {lengths}")
    if (count := len(arrays["rewards"])) < _FEWEST_ROWS:
        raise ValueError(f"the log must have at least {_FEWEST_ROWS} rows, got {count}")
    for name, array in arrays.items():
        if name != "observations":
            check_aligned(observations=columns["observations"], **{name: columns[name]})
        if (bad := np.flatnonzero(~np.isfinite(array).reshape(count, -1).all(axis=1))).size:
            raise ValueError(
                f"{name} holds NaN or infinity in {len(bad):,} row(s), first in row {bad[0]}"
            )
    seen, taken, earned, after, ended = (it.reshape(count, -1) for it in arrays.values())
    if seen.shape != after.shape:
        raise ValueError(f"next_observations must have shape {seen.shape}, got {after.shape}")
    if earned.shape[1] != 1 or ended.shape[1] != 1:
        raise ValueError("rewards and terminals must each hold one number a row")
    if (bad := np.flatnonzero(~np.isin(ended, (0, 1)))).size:
        raise ValueError(f"terminals must be true or false, got {ended[bad[0], 0]} in row {bad[0]}")
    taken = taken[:, 0] if taken.shape[1] == 1 else taken
    return seen.astype(float), taken, earned[:, 0], after.astype(float), ended[:, 0] == 1


def episode_starts(seen: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(n,). Whether each row begins an episode. All do if the rows are not in order."""
    begins = np.append(True, (seen[1:] != after[:-1]).any(axis=1))
    return begins if begins.mean() < 0.6 else np.ones_like(begins)


def as_starts(starts: Numbers, entries: int, columns: Columns | None) -> np.ndarray:
    """(n, entries)"""
    if entries > 1 or not hasattr(starts, "name"):  # Else it is a series with a start in each row.
        starts = match_columns("starts", starts, columns)
    array = np.asarray(as_numbers("starts", starts), float)
    fits = array.shape[-1:] == (entries,) or entries == 1
    if not (fits and array.size and np.isfinite(array).all()):
        raise ValueError(f"starts must be finite rows of {entries} number(s), got {array.shape}")
    return array.reshape(-1, entries)


def list_actions(taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the different actions, in a type that keeps them apart, and each row's number."""
    listed, rows = np.unique(taken, axis=0, return_inverse=True)
    if len(listed) > MAX_ACTIONS:
        raise ValueError(
            f"actions may take up to {MAX_ACTIONS} different values, got {len(listed):,}. "
            "Round continuous ones to a grid."
        )
    rounded = listed.astype(jax.dtypes.canonicalize_dtype(listed.dtype))
    if (listed % 1 == 0).all() and (rounded != listed).any() and np.abs(listed).max() < 2**31:
        listed = listed.astype(np.int32)
    elif would_wrap(listed) or len(np.unique(rounded, axis=0)) < len(listed):
        raise ValueError(
            "actions has values that 32 bits cannot hold or tell apart. Number them from 0, or "
            'call jax.config.update("jax_enable_x64", True) first.'
        )
    return listed, rows.ravel().astype(np.int32)
