"""The file in which `plan`, `solve` and `sweep` keep their progress."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree
from jaxrl_recover.inputs import as_path
from jaxrl_recover.numerics.arrays import Tree, as_plain_array, restore_like
from jaxrl_recover.storage.files import FORMAT_VERSION, Fields, load, save
from jaxrl_recover.storage.identity import Identity
from jaxrl_recover.storage.migrations import migrate_checkpoint_1, stand_ins

# For each kind of run, what its file calls the position and the work.
_ENTRIES = {
    "planning checkpoint": ("position", "levels"),
    "solving checkpoint": ("position", "levels"),
    "sweep checkpoint": ("stages", "results"),
}

_Position = TypeVar("_Position")


class Checkpoint:
    """A run's identity, its position and its work. With no path, it holds and writes nothing.

    A run must `claim` the file before it writes. One that is refused leaves the file as it was.

    Attributes:
        work: The saved arrays, each under its path, so that a user's class needs no registering.
        work_per_write: Each write is of the whole file, so the next is due only when the run has
            worked this many times as long as the last write took.
    """

    work_per_write: float = 20

    def __init__(self, path: object, kind: str, simulator: object = None) -> None:
        self.path = None if path is None else as_path("checkpoint", path)
        self._kind, self._simulator, self._due = kind, simulator, 0.0
        self._saved = self._read(self.path) if self.path and self.path.exists() else {}
        self.is_version_1 = bool(self._saved) and "software" not in self._saved
        if self.is_version_1:
            self._saved = migrate_checkpoint_1(self._saved)
        self.work: dict[str, np.ndarray] = self._saved.pop(_ENTRIES[kind][1], {})

    @property
    def first_version(self) -> int:
        """Return the format in which the run began, whose work may outlast many rewrites."""
        unrecorded = 1 if self.is_version_1 else 2
        return self._saved.get("first_version", unrecorded) if self._saved else FORMAT_VERSION

    @property
    def is_old_solve(self) -> bool:
        """Return whether `solve` wrote the file in format 2, when it saved other contents."""
        is_solve = self._kind == "solving checkpoint" and bool(self._saved)
        return is_solve and "method" not in self._saved["settings"]

    def entry(self, name: str) -> Any:
        """Return one entry of the file as it was saved, for the reader of an old layout."""
        return self._saved[name]

    def extra(self, name: str, default: Any) -> Any:
        """Return a further entry that `write_leaves` saved, or the default if there is none."""
        return self._saved.get(name, default)

    def forget(self) -> None:
        """Go on as if there were no file. The first write replaces it."""
        self._saved, self.work = {}, {}

    def claim(self, identity: Identity, same_results: Callable[[], bool] | None = None) -> None:
        """Take the file for a run, or raise `ValueError` if a run of another identity made it."""
        if self._saved:
            saved = Identity._make(map(self._saved.get, Identity._fields))
            if difference := identity.difference(saved, same_results):
                self.refuse(f"was made with {difference}")
        self._identity = identity

    def position(self, start: _Position) -> _Position:
        """Return the saved position, an array or a named tuple like `start`, or else `start`."""
        saved = self._saved.get(_ENTRIES[self._kind][0], start)
        return type(start)(**saved) if hasattr(start, "_fields") and saved is not start else saved

    def restore(self, blank: Tree) -> Tree:
        """Return the saved work in the structure of `blank`, or `blank` if none was saved."""
        if not self.work:
            return blank
        work = self.completed(_by_path(blank))
        return jax.tree.map_with_path(
            lambda path, like: _as_kind_of(like, work[jax.tree_util.keystr(path)]), blank
        )

    def completed(self, likes: Mapping[str, np.ndarray | jax.Array]) -> dict[str, np.ndarray]:
        """Return the saved work, with stand-ins for any of these leaves that its format lacked."""
        return stand_ins(likes, self.is_version_1, self.first_version) | self.work

    @property
    def is_due(self) -> bool:
        """Return whether a write would take little time beside the work since the last one."""
        return self.path is not None and time.monotonic() >= self._due

    def write(self, position: object, work: PyTree, *, if_due: bool = False) -> None:
        """Save the run's position and its work. With `if_due`, do so only if a write is due."""
        if self.path is not None:
            self.write_leaves(position, _by_path(work), if_due=if_due)

    def write_leaves(
        self, position: object, leaves: Fields, *, if_due: bool = False, **extras: object
    ) -> None:
        """Save the position, work whose leaves are already listed by path, and further entries."""
        started = time.monotonic()
        if self.path is None or (if_due and not self.is_due):
            return
        position = position._asdict() if hasattr(position, "_asdict") else position
        progress = dict(zip(_ENTRIES[self._kind], (position, leaves), strict=True))
        header = {"kind": self._kind, "first_version": self.first_version}
        save(self.path, {**header, **self._identity._asdict(), **progress, **extras})
        self._due = started + (1 + self.work_per_write) * (time.monotonic() - started)

    def _read(self, path: Path) -> Fields:
        """Return the file's entries on the host, or refuse a file of another kind."""
        try:
            with jax.enable_x64(True):  # A run in float32 must see that the file's was not.
                saved = on_host(load(path, simulator=self._simulator))
        except ValueError as error:
            self.refuse(f"is unusable: {error}")
        if not isinstance(saved, dict) or str(saved.get("kind")) != self._kind:
            self.refuse("holds something else")
        return saved

    def refuse(self, cause: str) -> NoReturn:
        """Raise the `ValueError` that says why this run cannot use the file."""
        raise ValueError(
            f"checkpoint {self.path} {cause}. It is left as it was. "
            "Give another path to start afresh."
        ) from None


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    """Return each leaf of the tree under its path, with random keys as their bits."""
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path): as_plain_array(leaf) if isinstance(leaf, jax.Array) else leaf
        for path, leaf in leaves
    }


def _as_kind_of(like: object, saved: np.ndarray) -> object:
    """Return the saved array on a device if `like` is. Otherwise it keeps 64 bits on the host."""
    return restore_like(jnp.asarray(saved), like) if isinstance(like, jax.Array) else saved


def on_host(tree: PyTree) -> PyTree:
    """Return the tree with NumPy's arrays for JAX's, and with random keys as their bits."""
    return jax.tree.map(
        lambda leaf: np.array(as_plain_array(leaf)) if isinstance(leaf, jax.Array) else leaf, tree
    )
