"""A sweep's results so far, on the host and on disk.

Those operations are not what they were in format 1, so the file's digest cannot recognise the
function. Its results can: a few finished problems are run again, and must come out as saved.
"""

import enum
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import restore_like
from jaxrl_recover.recovery.verdict import promised_error
from jaxrl_recover.storage.files import FORMAT_VERSION, load, save
from jaxrl_recover.storage.identity import digest_arrays
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Program

_CHANGED_PROGRAMS = ("rehearse", "_evaluate")
_REPLAYS = 3

_KIND = "sweep checkpoint"
_REMEDY = "It is left as it was. Give another path to start afresh."
_DIFFERENCES = {
    "count": "another number of problems",
    "keys": "other keys",
    "arguments": "other arguments",
    "function": "another function, float type, or version of JAX or jaxrl_recover",
}
# Each write is of the whole file, so writes are spaced to take a small share of the time.
_PAUSE_PER_WRITE_SECOND = 20

_GAINED_BY_PLANS = re.compile(r"\.(value\.(mean|stderr)|predicted|objections|level_check_steps)$")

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


class Stage(enum.IntEnum):
    """How far a problem has come. The numbers are saved."""

    NEW = 0
    UNFINISHED = 1  # A capped search did not solve it.
    SOLVED = 2
    FAILED = 3


class Ledger:
    def __init__(
        self, program: Program, problems: Problems, path: Path | None, replay: Replay
    ) -> None:
        self.stages = np.full(problems.count, Stage.NEW, np.int32)
        self._result, self._path = program.result, path
        # By their paths, so that a user's result needs no registering.
        names = [jax.tree_util.keystr(at) for at, _ in jax.tree.leaves_with_path(program.result)]
        self._leaves = {
            name: np.zeros((problems.count, *like.shape), like.dtype)
            for name, like in zip(names, program.outputs[1:], strict=True)
        }
        self._unsaved, self._next_write = True, 0.0
        if path is not None:
            self._run = _describe(program, problems, names)
            if path.exists():
                self._read(path, program, replay)
            self.write()  # A path that cannot be written fails before the work.

    def at(self, *stages: Stage) -> np.ndarray:
        return np.flatnonzero(np.isin(self.stages, stages))

    def record(self, indices: np.ndarray, outputs: list[np.ndarray], otherwise: Stage) -> None:
        solved, *leaves = outputs
        for stack, leaf in zip(self._leaves.values(), leaves, strict=True):
            stack[indices] = leaf
        # Last, so that an interruption leaves no half-written result marked as done.
        self.stages[indices] = np.where(solved, Stage.SOLVED, otherwise)
        self._unsaved = True
        if time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        if self._path is None or not self._unsaved:
            return
        started = time.monotonic()
        contents = {"kind": _KIND, "run": self._run, "stages": self.stages, "results": self._leaves}
        save(self._path, contents)
        ended = time.monotonic()
        self._unsaved, self._next_write = False, ended + _PAUSE_PER_WRITE_SECOND * (ended - started)

    def results(self) -> Any:
        likes, structure = jax.tree.flatten(self._result)
        leaves = map(jnp.asarray, self._leaves.values())
        return jax.tree.unflatten(structure, map(restore_like, leaves, likes))

    def _read(self, path: Path, program: Program, replay: Replay) -> None:
        try:
            saved = load(path)
        except ValueError as error:
            raise ValueError(f"checkpoint {path} is unusable: {error}. {_REMEDY}") from None
        if not isinstance(saved, dict) or str(saved.get("kind")) != _KIND:
            raise ValueError(f"checkpoint {path} holds something else. {_REMEDY}")
        differing = [name for name in _DIFFERENCES if saved["run"][name] != self._run[name]]
        stages, results = np.asarray(saved["stages"]), saved["results"]
        if differing == ["function"] and "version" not in saved["run"]:
            # A search that failed is the more likely to end elsewhere under other round-off.
            solved = bool(np.any(stages == Stage.SOLVED))
            finished = np.flatnonzero(stages == (Stage.SOLVED if solved else Stage.FAILED))
            results = migrate(results, self._leaves, finished, solved, program, replay)
        elif differing:
            results = None
        if results is None:
            difference = _DIFFERENCES[differing[0]]
            raise ValueError(f"checkpoint {path} was made with {difference}. {_REMEDY}")
        self.stages[:] = stages
        for name, stack in self._leaves.items():
            stack[:] = results[name]
        self._unsaved = bool(differing)  # A migrated file is written anew, and recognised at once.


def _describe(program: Program, problems: Problems, names: list[str]) -> dict[str, Any]:
    keys, *arguments = problems.arrays
    return {
        "version": FORMAT_VERSION,
        "count": problems.count,
        "keys": digest_arrays([keys]),
        "arguments": digest_arrays(arguments),
        "function": [program.operations.identity.digest, digest_arrays(program.constants), names],
    }
