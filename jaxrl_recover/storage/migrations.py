"""From what an earlier format saved to what the present one would hold.

A migration rewrites JSON nodes and knows no class, so it holds however the classes change.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]
Json: TypeAlias = Any
_Nodes: TypeAlias = dict[str, Json]
_Migration: TypeAlias = Callable[[str, _Nodes, Arrays], Json]
"""Takes a class's name, its migrated fields and the file's arrays, and returns the class's node."""

# The leaves that checkpoints of format 1 lack. Zeros stand for a polynomial with no centred form.
_CENTRED_FORM_LEAVES = re.compile(r"\.(origin|centred)$")
_PLAN_LEAVES = re.compile(r"\.(value\.(mean|stderr)|predicted|objections|level_check_steps)$")
# The leaves that results of `solve` lack before format 3, and their stand-ins.
_SOLVE_LEAVES = {"doubt_flags": 0, "smallest_chance": np.nan}


def migrate(tree: Json, arrays: Arrays, version: int) -> Json:
    """Return the tree as the present format would hold it. New arrays are added to `arrays`."""
    for target, migration in _MIGRATIONS.items():
        if version < target:
            tree = _rewrite(tree, arrays, migration)
    return tree


def migrate_checkpoint_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a checkpoint in format 1, with the run's identity in its later form.

    In that format a sweep's settings held its operations, and a plan's held its budget.
    """
    if "run" in saved:
        return saved | {"settings": saved["run"], "answers": (), "operations": []}
    settings = {"design": "random"} | saved["settings"]
    if settings["design"] == "chosen":
        return saved | {"settings": settings, "budget": max(settings["samples"])}
    return saved | {"settings": settings, "budget": (settings["target"] or {}).pop("budget", None)}


def stand_ins(likes: Mapping[str, Any], is_version_1: bool, first_version: int) -> Arrays:
    """Return an array for each of these leaves, given by path, that an old checkpoint lacks."""
    arrays = {}
    for path, like in likes.items():
        if is_version_1 and (_CENTRED_FORM_LEAVES.search(path) or _PLAN_LEAVES.search(path)):
            unmeasured = _PLAN_LEAVES.search(path) and like.dtype.kind == "f"
            arrays[path] = np.full(like.shape, np.nan if unmeasured else 0, like.dtype)
        elif first_version < 3 and (field := path.rpartition(".")[2]) in _SOLVE_LEAVES:
            arrays[path] = np.full(like.shape, _SOLVE_LEAVES[field], like.dtype)
    return arrays


def _rewrite(node: Json, arrays: Arrays, migration: _Migration) -> Json:
    """Apply `migration` to each class node, the innermost first."""

    def entries(items: _Nodes) -> _Nodes:
        return {key: _rewrite(item, arrays, migration) for key, item in items.items()}

    match node:
        case {"tuple": items} | {"list": items}:
            return {kind: [_rewrite(item, arrays, migration) for item in items] for kind in node}
        case {"dict": items}:
            return {"dict": entries(items)}
        case {"class": name, "fields": fields}:
            return migration(name, entries(fields), arrays)
    return node


def _to_version_3(name: str, fields: _Nodes, arrays: Arrays) -> Json:
    """Migrate one class's node from version 2.

    That version saved the classes inside a policy, and its results had no method or doubts.
    """

    def merged(*parts: str) -> _Nodes:
        """Return the fields, with each of these parts replaced by its own entries."""
        inner = {key: node for part in parts for key, node in fields[part]["dict"].items()}
        return {key: node for key, node in fields.items() if key not in parts} | inner

    match name:
        case "rr.View" | "rr.Choices" | "rr.Level" | "rr.Layers" | "rr.Coverage":
            return {"dict": fields}
        case "rr.Regressor":
            return {"dict": merged("layers")}
        case "rr.NetworkPolicy":
            fields["features"] = fields.pop("view")
            fields = merged("choices", "levels")
        case "rr.LoggedPolicy":
            fields["features"] = fields.pop("view")
            fields = merged("support")
        case "rr.Reader":
            fields["observes"] = True  # It took whatever `observe` was given to `load`.
        case "rr.SolveResult" | "rr.LoggedResult":
            fields["method"] = "Backward" if name == "rr.SolveResult" else "solve_logged"
            fields["doubt_flags"] = _full_like(fields["status"], np.int32(0), arrays)
    if name in ("rr.Certificate", "rr.SolveResult", "rr.LoggedResult"):
        fields["smallest_chance"] = _full_like(fields["status"], np.float32(np.nan), arrays)
    return {"class": name, "fields": fields}


def _full_like(node: Json, value: np.generic, arrays: Arrays) -> Json:
    """Return a node of this value, which has an entry for each result if these are stacked."""
    match node:
        case {"array": name}:
            arrays[new := str(len(arrays))] = np.full(arrays[name].shape, value)
            return {"array": new}
    return value.item()


# Each stands under the version that it leads to. The classes' defaults supply what version 1 lacks.
_MIGRATIONS: dict[int, _Migration] = {3: _to_version_3}
