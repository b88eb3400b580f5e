"""Resuming a sweep file of format 1 whose function plans or evaluates.

Those operations are not what they were in format 1, so the file's digest cannot recognise the
function. Its results can: a few finished problems are run again, and must come out as saved.
"""

import re
from collections.abc import Callable
from typing import Any

import jax.extend
import numpy as np

from jaxrl_recover.batches.program import Program
from jaxrl_recover.recovery.judge import promised_error

_CHANGED_PROGRAMS = ("rehearse", "_evaluate")
_GAINED_BY_PLANS = re.compile(r"\.(value\.(mean|stderr)|predicted|objections|level_check_steps)$")
_REPLAYS = 3

Leaves = dict[str, np.ndarray]
"""Each leaf of the results under its path, with one entry a problem."""
Replay = Callable[[int], list[np.ndarray]]
"""A problem's number -> whether it is solved, and its result's leaves."""


def migrate(
    saved: Leaves, blank: Leaves, finished: np.ndarray, solved: bool, program: Program, run: Replay
) -> Leaves | None:
    """`saved` with the leaves of `blank`, or None if another function made it.

    `finished` lists problems that may be run again, and `solved` is the file's verdict on them.
    """
    gained = {name: leaf for name, leaf in blank.items() if name not in saved}
    if not (
        _calls(program.operations.jaxpr, _CHANGED_PROGRAMS)
        and all(_GAINED_BY_PLANS.search(name) for name in gained)
        and all(name in blank and _alike(leaf, blank[name]) for name, leaf in saved.items())
    ):
        return None
    spread = np.linspace(0, len(finished) - 1, min(_REPLAYS, len(finished))).astype(int)
    for index in finished[spread]:
        ok, *leaves = run(index)
        found = dict(zip(blank, leaves, strict=True))
        # A plan that was ok may not be now, and whatever reports its verdict then differs.
        names = [name for name in saved if ok == solved or found[name].dtype.kind == "f"]
        if not all(_agree(name, np.asarray(saved[name][index]), found[name]) for name in names):
            return None
    unknown = {
        name: np.full_like(leaf, np.nan if leaf.dtype.kind == "f" else 0)
        for name, leaf in gained.items()
    }
    return saved | unknown


def _calls(jaxpr: Any, names: tuple[str, ...]) -> bool:
    return any(
        equation.params.get("name") in names
        or any(_calls(inner, names) for inner in jax.extend.core.jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _agree(name: str, old: np.ndarray, new: np.ndarray) -> bool:
    """Up to the round-off of another chunk size or machine."""
    if old.dtype.kind != "f":
        return np.array_equal(old, new)
    if ".uncertainty" in name:  # It comes from solves that stop far short of round-off.
        return True
    if ".model" in name:  # Round-off can reorder a network's units, and flip their signs.
        old, new = (np.sort(np.abs(leaf), axis=None) for leaf in (old, new))
    size = np.max(np.abs(old), initial=1, where=np.isfinite(old))
    slack = promised_error(np.result_type(old, np.float32)) * size
    return np.allclose(old, new, rtol=0, atol=slack, equal_nan=True)
