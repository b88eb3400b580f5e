"""A user's log, checked and turned into arrays."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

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
_MOST_JUMPS = 0.6  # Rows are in order if fewer than this share start away from where the last led.


class Log(NamedTuple):
    """A user's transitions, checked."""

    observations: Float[np.ndarray, "n m"]
    actions: Shaped[np.ndarray, "n ..."]
    rewards: Shaped[np.ndarray, " n"]
    next_observations: Float[np.ndarray, "n m"]
    terminals: Bool[np.ndarray, " n"]


class Transitions(NamedTuple):
    """A log as the networks see it, in NumPy or in JAX."""

    x: Float[Array, "inputs n"] | Any
    action_index: Int[Array, " n"] | Any
    cells: Int[Array, " n"] | Any  # The number of the nearest anchor.
    rewards: Float[Array, " n"] | Any
    discounts: Float[Array, " n"] | Any  # The discount, or 0 if the next state is terminal.
    following: Float[Array, "inputs n"] | Any
    following_cells: Int[Array, " n"] | Any  # The number of the nearest anchor.
    exit_chance: Float[Array, " n"] | Any  # That the log knows nothing of what follows.


class LoggedStarts(NamedTuple):
    """The states from which a value is wanted."""

    x: Float[np.ndarray, "inputs n"]
    cells: Int[np.ndarray, " n"]
    far: Bool[np.ndarray, " n"]  # Whether the log has no state nearby.


def read_log(**columns: Any) -> Log:
    """Check the five parts of a user's log, and return them as arrays."""
    if is_traced(list(columns.values())):
        raise TypeError("solve_logged is driven from the host, so it cannot run under jit or vmap")
    given, names = dict(columns), column_names(columns["observations"])
    # The next observations may have names of their own, and are then read by position.
    if names and set(names) <= set(column_names(given["next_observations"]) or ()):
        for name in ("observations", "next_observations"):
            given[name] = match_columns(name, given[name], names)
    with jax.enable_x64(True):  # A list of floats keeps the digits that tell actions apart.
        arrays = {name: np.atleast_1d(as_numbers(name, part)) for name, part in given.items()}
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{name} {len(part):,}" for name, part in arrays.items())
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
    seen, taken, earned, after, ended = (part.reshape(count, -1) for part in arrays.values())
    if seen.shape != after.shape:
        raise ValueError(f"next_observations must have shape {seen.shape}, got {after.shape}")
    if earned.shape[1] != 1 or ended.shape[1] != 1:
        raise ValueError("rewards and terminals must each hold one number a row")
    if (bad := np.flatnonzero(~np.isin(ended, (0, 1)))).size:
        raise ValueError(f"terminals must be true or false, got {ended[bad[0], 0]} in row {bad[0]}")
    taken = taken[:, 0] if taken.shape[1] == 1 else taken
    return Log(seen.astype(float), taken, earned[:, 0], after.astype(float), ended[:, 0] == 1)


def episode_starts(log: Log) -> Bool[np.ndarray, " n"]:
    """Return whether each row begins an episode. All do if the rows are not in order.

    A row after a terminal one always does: many logs give the next start as its next observation.
    """
    ended = log.terminals[:-1]
    jumps = (log.observations[1:] != log.next_observations[:-1]).any(axis=1)
    in_order = jumps[~ended].sum() < _MOST_JUMPS * np.sum(~ended)
    return np.append(True, jumps | ended | (not in_order))


def as_starts(
    starts: Numbers, entries: int, columns: Columns | None
) -> Float[np.ndarray, "n entries"]:
    """Check the user's start observations, and return one a row."""
    if entries > 1 or not hasattr(starts, "name"):  # Else it is a series with a start in each row.
        starts = match_columns("starts", starts, columns)
    array = np.asarray(as_numbers("starts", starts), float)
    fits = array.shape[-1:] == (entries,) or entries == 1
    if not (fits and array.size and np.isfinite(array).all()):
        raise ValueError(f"starts must be finite rows of {entries} number(s), got {array.shape}")
    return array.reshape(-1, entries)


def list_actions(
    taken: Shaped[np.ndarray, "n ..."],
) -> tuple[Shaped[np.ndarray, "K ..."], Int[np.ndarray, " n"]]:
    """Return the different actions, in a type that keeps them apart, and each row's number."""
    listed, index = np.unique(taken, axis=0, return_inverse=True)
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
    return listed, index.ravel().astype(np.int32)
