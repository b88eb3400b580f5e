"""A run's progress on disk, with enough about the run to refuse another's."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled
from jaxrl_recover.inputs import as_path
from jaxrl_recover.numerics.arrays import Tree, as_plain_array, restore_like
from jaxrl_recover.planning.accuracy import Target
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    random_actions,
)
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.simulator import Simulator, find_signature
from jaxrl_recover.storage.files import load, save

_PROBES = 16

_KIND = "planning checkpoint"
_PLAIN_SETTINGS = ("design", "method", "labels", "prefix", "samples", "search_rounds")
_UNSTATED = {"design": "random"}  # What a file means by leaving a setting out.


@compiled("dtype")
def fixed_answers(sim: Simulator, dtype: Any) -> Any:
    """What happens on each level at fixed queries, or with none to be had, in fixed episodes."""
    signature = find_signature(sim, dtype)
    count = 1 if sim.sequential else _PROBES
    reset_key, query_key, step_key = jax.random.split(jax.random.key(0, impl="threefry2x32"), 3)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, Any]:
        key = jax.random.fold_in(query_key, h)
        if sim.locate is None and sim.probe is None:
            actions = random_actions(key, sim, signature, count)
        else:
            draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
            states, actions, *_ = jax.vmap(draw)(jax.random.split(key, count))
            episodes = begin(sim, signature, h, states, count)
        x = _seen(sim, h, episodes, actions)
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (x, after.returns, after.running, _seen(sim, h, after, actions))

    start = begin_at_reset(reset_key, sim, signature, count)
    first = _seen(sim, jnp.int32(0), start, random_actions(query_key, sim, signature, count))
    answers = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return first, answers, sim.actions, sim.radius, sim.value_range


def _seen(sim: Simulator, h: jax.Array, episodes: Episodes, actions: jax.Array) -> jax.Array:
    """States as their features show them: they may also hold a clock or a serial number."""
    return jax.vmap(partial(sim.features, h))(episodes.states, actions)


def same_answers(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of arrays agree up to the round-off of another machine."""

    def agree(one: np.ndarray, other: np.ndarray) -> bool:
        if one.shape != other.shape or one.dtype.kind != "f" or other.dtype.kind != "f":
            return np.array_equal(one, other)
        slack = max(np.finfo(array.dtype).eps for array in (one, other)) ** 0.75
        size = np.max(np.abs(one), initial=0, where=np.isfinite(one))
        return np.allclose(one, other, rtol=0, atol=slack * size, equal_nan=True)

    pairs = zip(map(np.asarray, first), map(np.asarray, second), strict=False)
    return len(first) == len(second) and all(agree(*pair) for pair in pairs)


Place = TypeVar("Place")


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
