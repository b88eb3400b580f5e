"""A sweep's results so far, and how a checkpoint's results vouch for its function."""

import enum
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree
from jaxrl_recover.numerics.arrays import restore_like
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.files import Fields
from jaxrl_recover.storage.identity import Identity, digest_arrays, software
from jaxrl_recover.sweeping.agreement import agree, spread, trust
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Keep, Program

_COUPLED = "random draws depended on its chunks, so its results"

Replay = Callable[[np.ndarray, Keep], None]
"""Solves the problems with these numbers again."""


class Stage(enum.IntEnum):
    """How far a problem has come. The numbers are saved."""

    NEW = 0
    UNFINISHED = 1  # A capped search did not solve it.
    SOLVED = 2
    FAILED = 3


class Ledger:
    """Each problem's stage, and each leaf of the results with one entry a problem."""

    def __init__(
        self, program: Program, problems: Problems, store: Checkpoint, replay: Replay
    ) -> None:
        self.stages = store.position(np.full(problems.count, Stage.NEW, np.int32))
        self._result, self._store = program.result, store
        names = [jax.tree_util.keystr(at) for at, _ in jax.tree.leaves_with_path(program.result)]
        self._leaves = {
            name: np.zeros((problems.count, *like.shape), like.dtype)
            for name, like in zip(names, program.outputs[1:], strict=True)
        }
        fitting, self._unsaved = self._adopt(store.completed(self._leaves)), not store.work
        if store.path is not None:
            identity = _identify(program, problems, names)
            mixed = store.first_version == 1 and program.operations.fingerprint.coupled
            excuse = _COUPLED if mixed else None
            repeats = functools.cache(lambda: fitting and self._is_recognised(replay, excuse))
            store.claim(identity, repeats)
            # The operations leave out the code behind a callback.
            if store.work and program.operations.fingerprint.calls_host and not repeats():
                store.refuse("was made with another function: its code on the host has changed")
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
        self.write(if_due=True)

    def write(self, if_due: bool = False) -> None:
        if self._unsaved:
            stacks = jax.tree.unflatten(jax.tree.structure(self._result), self._leaves.values())
            self._store.write(self.stages, stacks, if_due=if_due)
            self._unsaved = if_due

    def results(self) -> PyTree:
        return self._assemble(list(self._leaves.values()))

    def findings(self) -> Fields:
        """Return what another process needs, to `merge` this one's work."""
        begun = self.stages != Stage.NEW
        return {"stages": self.stages, "leaves": [it[begun] for it in self._leaves.values()]}

    def merge(self, findings: Fields) -> None:
        stages = findings["stages"]
        further = (stages > self.stages) & (self.stages < Stage.SOLVED)
        for stack, theirs in zip(self._leaves.values(), findings["leaves"], strict=True):
            stack[further] = theirs[further[stages != Stage.NEW]]
        self.stages[further], self._unsaved = stages[further], True

    def _assemble(self, leaves: list[np.ndarray]) -> PyTree:
        likes, structure = jax.tree.flatten(self._result)
        return jax.tree.unflatten(structure, map(restore_like, map(jnp.asarray, leaves), likes))

    def _adopt(self, saved: dict[str, np.ndarray]) -> bool:
        """Take the saved leaves, if they have the names, shapes and types of this function's."""
        # Format 2 kept no history of a fit.
        histories = (it for it in self._leaves.items() if it[0].endswith(".history.residuals"))
        saved = {name: np.full_like(leaf, np.nan) for name, leaf in histories} | saved
        ours, theirs = (
            {name: (leaf.shape, leaf.dtype) for name, leaf in leaves.items()}
            for leaves in (self._leaves, saved)
        )
        if ours == theirs:
            self._leaves |= saved
        return ours == theirs

    def _is_recognised(self, replay: Replay, excuse: str | None) -> bool:
        """Whether a few finished problems come out as they were saved, or have an excuse not to."""
        # A search that failed is the more likely to end elsewhere under other round-off.
        stage = Stage.SOLVED if len(self.at(Stage.SOLVED)) else Stage.FAILED
        finished, agreed, flipped = self.at(stage), [], []

        def compare(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
            for index, solved, *leaves in zip(indices, *outputs, strict=True):
                saved = self._assemble([stack[index] for stack in self._leaves.values()])
                found = self._assemble(leaves)
                agreed.append(agree(saved, found))
                flipped.append(not agreed[-1] and solved != (stage == Stage.SOLVED))

        replay(spread(finished), compare)
        self._unsaved = True  # Written anew, the file will be recognised at once.
        # A close search may now go the other way, but most may not.
        repeated = sum(agreed) + sum(flipped) == len(agreed) and sum(agreed) >= sum(flipped)
        return repeated or trust(excuse, stacklevel=10)


def _identify(program: Program, problems: Problems, names: list[str]) -> Identity:
    operations = [program.operations.fingerprint.digest, digest_arrays(program.constants), *names]
    return problems.identity(operations, software())
