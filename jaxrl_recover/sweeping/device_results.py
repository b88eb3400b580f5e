"""The progress of a sweep whose function is traced, and so runs as one program on a device.

A checkpoint knows the function by its operations. If a new release has changed those, a few
finished problems are solved again, and must agree with their saved results.
"""

import enum
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxrl_recover._jax import PyTree
from jaxrl_recover.numerics.arrays import restore_like
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.files import Fields
from jaxrl_recover.storage.identity import Identity, digest_arrays, software
from jaxrl_recover.sweeping.agreement import agree, sample_to_rerun, warn_unrepeatable
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import ChunkHandler, Program

_COUPLED = "random draws depended on its chunks, so its results"

Rerun = Callable[[np.ndarray, ChunkHandler], None]
"""Solves the problems with these numbers again."""


class Stage(enum.IntEnum):
    """How far a problem has come. The numbers are saved."""

    NEW = 0
    UNFINISHED = 1  # A capped search did not solve it.
    SOLVED = 2
    FAILED = 3


class DeviceResults:
    """Holds each problem's stage, and each leaf of the results with one entry a problem."""

    def __init__(
        self, program: Program, problems: Problems, store: Checkpoint, rerun: Rerun
    ) -> None:
        self.stages = store.position(np.full(problems.count, Stage.NEW, np.int32))
        self._result, self._store = program.result, store
        names = [jax.tree_util.keystr(at) for at, _ in jax.tree.leaves_with_path(program.result)]
        self._leaves = {
            name: np.zeros((problems.count, *like.shape), like.dtype)
            for name, like in zip(names, program.outputs[1:], strict=True)
        }
        same_shapes, self._unsaved = self._adopt(store.completed(self._leaves)), not store.work
        if store.path is not None:
            identity = _identify(program, problems, names)
            coupled = store.first_version == 1 and program.operations.fingerprint.coupled
            repeats = functools.cache(lambda: same_shapes and self._is_recognised(rerun, coupled))
            store.claim(identity, repeats)
            # The operations leave out the code behind a callback.
            if store.work and program.operations.fingerprint.calls_host and not repeats():
                store.refuse("was made with another function: its code on the host has changed")
        self.write()  # A path that cannot be written fails before the work.

    def record(
        self, indices: Int[np.ndarray, " n"], outputs: list[np.ndarray], otherwise: Stage
    ) -> None:
        """Keep a chunk's outputs. Its problems that are not solved reach the stage `otherwise`."""
        solved, *leaves = outputs
        for stack, leaf in zip(self._leaves.values(), leaves, strict=True):
            stack[indices] = leaf
        # Last, so that an interruption leaves no half-written result marked as done.
        self.stages[indices] = np.where(solved, Stage.SOLVED, otherwise)
        self._unsaved = True
        self.write(if_due=True)

    def write(self, if_due: bool = False) -> None:
        """Write the checkpoint if it lacks any result, or with `if_due` only now and then."""
        if self._unsaved:
            stacks = jax.tree.unflatten(jax.tree.structure(self._result), self._leaves.values())
            self._store.write(self.stages, stacks, if_due=if_due)
            self._unsaved = if_due

    def stacked(self) -> PyTree:
        """Return the function's results, with one entry a problem in each leaf."""
        return self._assemble(list(self._leaves.values()))

    def export(self) -> Fields:
        """Return what another process needs, to `merge` this one's work."""
        begun = self.stages != Stage.NEW
        return {"stages": self.stages, "leaves": [stack[begun] for stack in self._leaves.values()]}

    def merge(self, exported: Fields) -> None:
        """Take in the problems on which another process has come further."""
        stages = exported["stages"]
        further = (stages > self.stages) & (self.stages < Stage.SOLVED)
        for stack, theirs in zip(self._leaves.values(), exported["leaves"], strict=True):
            stack[further] = theirs[further[stages != Stage.NEW]]
        self.stages[further], self._unsaved = stages[further], True

    def _assemble(self, leaves: list[np.ndarray]) -> PyTree:
        likes, structure = jax.tree.flatten(self._result)
        return jax.tree.unflatten(structure, map(restore_like, map(jnp.asarray, leaves), likes))

    def _adopt(self, saved: dict[str, np.ndarray]) -> bool:
        """Take the saved leaves, if they have the names, shapes and types of this function's."""
        # Format 2 kept no history of a fit.
        histories = [name for name in self._leaves if name.endswith(".history.residuals")]
        saved = {name: np.full_like(self._leaves[name], np.nan) for name in histories} | saved
        ours, theirs = (
            {name: (leaf.shape, leaf.dtype) for name, leaf in leaves.items()}
            for leaves in (self._leaves, saved)
        )
        if ours == theirs:
            self._leaves |= saved
        return ours == theirs

    def _is_recognised(self, rerun: Rerun, coupled: bool) -> bool:
        """Return whether a few finished problems come out as they were saved.

        If their draws were `coupled` to their chunks they cannot, and pass with a warning.
        """
        # A search that failed is the more likely to end elsewhere under other round-off.
        stage = Stage.SOLVED if np.any(self.stages == Stage.SOLVED) else Stage.FAILED
        finished, agreed, flipped = np.flatnonzero(self.stages == stage), [], []

        def compare(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
            for index, solved, *leaves in zip(indices, *outputs, strict=True):
                saved = self._assemble([stack[index] for stack in self._leaves.values()])
                found = self._assemble(leaves)
                agreed.append(agree(saved, found))
                flipped.append(not agreed[-1] and solved != (stage == Stage.SOLVED))

        rerun(sample_to_rerun(finished), compare)
        self._unsaved = True  # Written anew, the file will be recognised at once.
        # A close search may now go the other way, but most may not.
        repeated = sum(agreed) + sum(flipped) == len(agreed) and sum(agreed) >= sum(flipped)
        if coupled and not repeated:
            warn_unrepeatable(_COUPLED)
        return repeated or coupled


def _identify(program: Program, problems: Problems, names: list[str]) -> Identity:
    operations = [program.operations.fingerprint.digest, digest_arrays(program.constants), *names]
    return problems.identity(operations, software())
