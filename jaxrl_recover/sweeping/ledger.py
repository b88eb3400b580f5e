"""A sweep's results so far, and how a checkpoint's results vouch for its function."""

import enum
import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_recover._jax import PyTree
from jaxrl_recover.numerics.arrays import restore_like
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.decompose import Decomposition
from jaxrl_recover.recovery.family import parameter_error
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.verdict import promised_error
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.status import Status
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity, digest_arrays, software
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import Keep, Program
from jaxrl_recover.viol.results import PolicyRun, Run

_REPLAYS, _EARLY_EPISODES = 4, 3
# Solvers stop short of round-off on noisy labels: by up to this share of the residual.
_SHARE_OF_RESIDUAL = 0.1
_LOOSE = 1e-3  # Likewise, where no residual is at hand.
_LEARNED = 0.02  # Two runs of `solve` may differ by this share of their value.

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
            identity, excuse = _identify(program, problems, names), _excuse(store, program)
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
        finished, agreed, flipped, conflicts = self.at(stage), [], [], []

        def compare(indices: np.ndarray, outputs: list[np.ndarray]) -> None:
            for index, solved, *leaves in zip(indices, *outputs, strict=True):
                saved = self._assemble([stack[index] for stack in self._leaves.values()])
                found = self._assemble(leaves)
                agreed.append(_agree(saved, found))
                conflicts.append(_conflict(saved, found))
                flipped.append(not agreed[-1] and solved != (stage == Stage.SOLVED))

        spread = np.linspace(0, len(finished) - 1, min(_REPLAYS, len(finished))).astype(int)
        replay(finished[spread], compare)
        self._unsaved = True  # Written anew, the file will be recognised at once.
        # A close search may now go the other way, but most may not.
        repeated = sum(agreed) + sum(flipped) == len(agreed) and sum(agreed) >= sum(flipped)
        return not any(conflicts) and (repeated or _trust(excuse))


def _excuse(store: Checkpoint, program: Program) -> str | None:
    """Return why no replay may repeat the file's results, if there is a reason."""
    if store.first_version < 3 and program.operations.hosted:
        return "results come from an earlier solve, which found other policies, so they"
    if store.first_version == 1 and program.operations.fingerprint.coupled:
        return "random draws depended on its chunks, so its results"
    return None


def _trust(excuse: str | None) -> bool:
    if excuse is not None:
        warnings.warn(
            f"the checkpoint's {excuse} cannot be repeated. They are kept, since its keys, its "
            "arguments and the shapes of its results are this sweep's. If the function has "
            "changed, give another path.",
            stacklevel=9,
        )
    return excuse is not None


def _identify(program: Program, problems: Problems, names: list[str]) -> Identity:
    keys, *arguments = problems.defining
    settings = {"keys": digest_arrays([keys]), "arguments": digest_arrays(arguments)}
    operations = [program.operations.fingerprint.digest, digest_arrays(program.constants), *names]
    return Identity({"count": problems.count, **settings}, (), None, operations, software())


def _agree(saved: PyTree, found: PyTree) -> bool:
    """Whether two results say the same, though another search may have reached them."""

    def is_whole(node: object) -> bool:
        known = isinstance(node, Plan | Fit | Decomposition | Run | PolicyRun | Certificate)
        return known or hasattr(node, "parameter_error")

    def same(old: PyTree, new: PyTree) -> bool:
        if isinstance(new, Plan):  # A later release may check the same fits more strictly.
            return _agree(old.fits, new.fits)
        if isinstance(new, Fit | Decomposition) and not (_has_answer(old) and _has_answer(new)):
            return _has_answer(old) == _has_answer(new)  # A failed search may end anywhere.
        if isinstance(new, Fit):
            error = parameter_error(new.model, old.model)
            return bool((error <= _slack(old.residual)) & (old.queries == new.queries))
        if isinstance(new, Decomposition):  # It does not say which order its tensor had.
            slack = _slack(old.residual)
            return any(_close(_form(old, order), _form(new, order), slack) for order in (3, 4))
        if isinstance(new, Certificate):  # Another policy may be as good.
            chance = 4 * np.nan_to_num(np.hypot(old.value.stderr, new.value.stderr))
            return bool(np.isclose(old.value.mean, new.value.mean, _LEARNED, chance))
        if isinstance(new, Run):  # Round-off changes the way there.
            return _close(old.reward, new.reward, _LOOSE)
        if isinstance(new, PolicyRun):  # It grows from one episode to the next.
            return _close(old.returns[:_EARLY_EPISODES], new.returns[:_EARLY_EPISODES], _LOOSE)
        if is_whole(new):
            return bool(parameter_error(new, old) <= _LOOSE)
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return bool(jnp.all(old == new))
        return _close(old, new, promised_error(jnp.promote_types(new.real.dtype, jnp.float32)))

    return all(map(same, *(jax.tree.leaves(it, is_whole) for it in (saved, found))))


def _conflict(saved: PyTree, found: PyTree) -> bool:
    """Whether two results of `solve` must be of different problems, however each was found."""

    def exceeds(result: SolveResult, other: SolveResult) -> bool:
        if other.bound is None:
            return False
        chance = 4 * np.nan_to_num(np.hypot(result.value.stderr, other.bound.stderr))
        slack = chance + _LEARNED * np.abs(result.value.mean) + _LOOSE
        return bool(np.any(result.value.mean > other.bound.mean + slack))

    def differ(old: PyTree, new: PyTree) -> bool:
        if not isinstance(new, SolveResult):
            return False
        same_actions = _agree(old.policy.action_set, new.policy.action_set)
        return exceeds(old, new) or exceeds(new, old) or not same_actions

    parts = (
        jax.tree.leaves(it, lambda node: isinstance(node, SolveResult)) for it in (saved, found)
    )
    return any(map(differ, *parts))


def _has_answer(result: Fit | Decomposition) -> bool:
    return bool(result.ok) or int(result.status) == Status.UNREFINED


def _slack(residual: jax.Array) -> float:
    return promised_error(residual.dtype) + _SHARE_OF_RESIDUAL * float(residual)


def _form(parts: Decomposition, order: int) -> np.ndarray:
    """The tensor's values at fixed points, which do not depend on the order of the terms."""
    weights, factors = np.asarray(parts.weights), np.asarray(parts.factors)
    points = np.random.default_rng(0).normal(size=(factors.shape[1], 16))
    return weights @ (factors @ points) ** order


def _close(old: ArrayLike, new: ArrayLike, slack: float) -> bool:
    """Sizes below 1 count as 1, since an error near round-off has no digits in common."""
    old, new = np.asarray(old), np.asarray(new)
    size = np.max(np.abs(old), initial=1, where=np.isfinite(old))
    return np.allclose(old, new, rtol=0, atol=slack * size, equal_nan=True)
