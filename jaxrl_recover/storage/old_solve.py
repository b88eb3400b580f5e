"""Reading checkpoints of `solve` in format 2, which hold leaves under their paths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.files import Fields
from jaxrl_recover.storage.old_features import likely_features

_MOST_PASSES, _RANKS = 7, 8


class OldSolve(NamedTuple):
    """What the file says of a run."""

    settings: Fields  # The key's bits, the horizon, the discount and the float types.
    levels: int  # Of the episodes, which for an endless problem were cut short.
    entries: int  # Of an observation.
    tried: np.ndarray  # The actions that were scored.
    budget: int | None
    steps: int
    # The rest is about the best policy. There is none until a pass has ended.
    learned: Fields | None  # Its networks, their ranges and its blend, by the policy schema.
    features: list[Fields]  # What its features may have been, likeliest first.
    returns: np.ndarray  # (batches, episodes)
    passes: tuple[int, int]  # Those finished under earlier allowances, and under the last.

    def episode_keys(self, key: jax.Array) -> list[jax.Array]:
        """Return the keys for `reset` and `step` that the first batch of `returns` may have had.

        They depend on the number of passes that were planned, which was not saved.
        """
        (earlier, finished), key = self.passes, jax.random.split(key, 4)[2]
        key = jax.random.fold_in(key, 2**20 + earlier) if earlier else key
        planned = (jax.random.fold_in(key, it) for it in range(max(finished, 1), _MOST_PASSES + 1))
        return [
            jax.random.split(jax.random.split(it, len(self.returns))[0], 4)[:2] for it in planned
        ]


def read_old_solve(store: Checkpoint) -> OldSolve:
    """Return the contents of a store that `is_old_solve`."""
    settings, position = store.entry("settings"), store.entry("position")
    (observations, _, tried), endless = store.entry("answers"), settings["endless"]
    passes = len(position["earlier"]), len(position["values"])
    names = "tags", "centre", "scale", "table"
    arrays = {name: store.work.get(f"['best']['view'].{name}") for name in names}
    return OldSolve(
        settings={
            "key": settings["key"],
            "horizon": None if endless else settings["horizon"],
            "discount": settings["discount"],
            "dtype": settings["dtype"].split()[0],
        },
        levels=settings["horizon"],
        entries=observations.shape[-1],
        tried=tried,
        budget=store.entry("budget"),
        steps=int(position["steps"]),
        learned=_learned(store.work, endless) if any(passes) else None,
        features=likely_features(arrays, observations) if any(passes) else [],
        returns=store.work["['returns']"].reshape(-1, position["batch"]),
        passes=passes,
    )


def swept_policy(leaf: Callable[[str], Any]) -> Fields:
    """Return the learned fields of a policy in a sweep's checkpoint, given its leaves by path.

    Every such policy has all the inputs that any may have, and `roles` says which it uses.
    """
    features = {it: leaf(f"view.{it}") for it in ("tags", "centre", "scale", "table", "roles")}
    every = tuple(range(len(features["tags"])))
    features |= dict.fromkeys(("plain", "angles", "ranked", "listed"), every)
    fields = {"features": features | {"ranks": _RANKS, "labelled": True}, "blend": leaf("blend")}
    return fields | _levels(lambda path: leaf(f"levels.{path}"))


def _learned(work: dict[str, np.ndarray], endless: bool) -> Fields:
    """An endless problem's later levels only led up to its first."""
    levels = _levels(lambda path: work[f"['best']['levels'].{path}"][: 1 if endless else None])
    return levels | {"blend": work["['best']['blend']"]}


def _levels(leaf: Callable[[str], Any]) -> Fields:
    def network(name: str, depth: int) -> Fields:
        hidden = tuple(leaf(f"{name}.layers.hidden[{it}]") for it in range(depth))
        scaling = {it: leaf(f"{name}.{it}") for it in ("offset", "scale", "damping")}
        return {"hidden": hidden, "output": leaf(f"{name}.layers.output"), **scaling}

    return {
        "value": network("value", 2),
        "scores": network("scores", 1),
        **{name: leaf(name) for name in ("bounds", "middle", "spread", "knee")},
    }
