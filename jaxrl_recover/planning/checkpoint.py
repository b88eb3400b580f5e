"""A run's progress on disk, with enough about the run to refuse another's."""

import os
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxrl_recover.inputs import as_path
from jaxrl_recover.numerics.arrays import Tree, as_plain_array, restore_like
from jaxrl_recover.planning.fingerprint import fixed_answers, same_answers
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.planning.targets import Target
from jaxrl_recover.storage import load, save

Place = TypeVar("Place")

_KIND = "planning checkpoint"
_PLAIN_SETTINGS = ("design", "method", "labels", "prefix", "samples", "search_rounds")
_UNSTATED = {"design": "random"}  # What a file means by leaving a setting out.


class Position(NamedTuple):
    """How far a plan has come."""

    rounds: int  # Finished ones.
    samples: tuple[int, ...]  # Of the present round.
    done: int  # Its planned levels.
    queries: Any  # What the finished rounds spent on each level.
    steps: Any


class Checkpoint:
    """`settings` name the run, and `answers` are arrays that stand for its simulator."""

    def __init__(
        self, path: str | os.PathLike[str], kind: str, settings: dict[str, Any], answers: Any
    ) -> None:
        self._path, self._kind, self._settings = as_path("checkpoint", path), kind, settings
        self._answers = jax.tree.leaves(answers)
        self._saved = self._read() if self._path.exists() else None

    def position(self, otherwise: Place) -> Place:
        """The saved position, as the same kind of named tuple."""
        return otherwise if self._saved is None else type(otherwise)(**self._saved["position"])

    def restore(self, empty: Tree) -> Tree:
        """The saved levels, once: later rounds start from `empty`."""
        saved, self._saved = self._saved, None
        if saved is None:
            return empty
        return jax.tree.map_with_path(
            lambda path, like: restore_like(saved["levels"][jax.tree_util.keystr(path)], like),
            empty,
        )

    def write(self, position: Any, state: Any) -> None:
        # By their paths, so that a user's model needs no registering.
        leaves = jax.tree.leaves_with_path(state)
        contents = {
            "kind": self._kind,
            "settings": self._settings,
            "answers": self._answers,
            "position": position._asdict(),
            "levels": {jax.tree_util.keystr(path): as_plain_array(leaf) for path, leaf in leaves},
        }
        save(self._path, contents)

    def _read(self) -> dict[str, Any]:
        remedy = "It is left as it was. Give another path to start afresh."
        try:
            saved = load(self._path)
        except ValueError as error:
            raise ValueError(f"checkpoint {self._path} is unusable: {error}. {remedy}") from None
        if not isinstance(saved, dict) or str(saved.get("kind")) != self._kind:
            raise ValueError(f"checkpoint {self._path} holds something else. {remedy}")
        for name, ours in self._settings.items():
            if (theirs := saved["settings"].get(name, _UNSTATED.get(name))) != ours:
                raise ValueError(
                    f"checkpoint {self._path} was made with other settings: "
                    f"{name} was {theirs}, and is now {ours}. {remedy}"
                )
        if not same_answers(saved["answers"], self._answers):
            raise ValueError(
                f"checkpoint {self._path} was made with another simulator: "
                f"this one answers fixed probes differently. {remedy}"
            )
        return saved


def plan_checkpoint(
    path: str | os.PathLike[str],
    key: jax.Array,
    sim: Simulator,
    settings: Settings,
    target: Target | None,
) -> Checkpoint:
    described = _describe(key, sim, settings, target)
    return Checkpoint(path, _KIND, described, fixed_answers(sim, settings.dtype))


def _describe(
    key: jax.Array, sim: Simulator, settings: Settings, target: Target | None
) -> dict[str, Any]:
    names = [_name(family) for family in settings.families]
    return {
        "key": as_plain_array(key).tolist(),
        **{name: getattr(sim, name) for name in ("horizon", "dim", "affine", "stochastic")},
        "family": names[0] if len(names) == 1 else [names[index] for index in settings.schedule],
        "target": None if target is None else target._asdict(),
        "dtype": np.dtype(settings.dtype).name,
        **{name: getattr(settings, name) for name in _PLAIN_SETTINGS},
    }


def _name(family: Any) -> str:
    """The default `repr` holds an address, which differs from one process to the next."""
    if type(family).__repr__ is object.__repr__:
        return f"{type(family).__qualname__}({getattr(family, '__dict__', '')})"
    return repr(family)
