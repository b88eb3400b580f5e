"""From the saved tree of an earlier format to that of the present one.

A migration rewrites JSON nodes and knows no class, so it holds however the classes change.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]
Json: TypeAlias = Any
_Nodes: TypeAlias = dict[str, Json]
_Migration: TypeAlias = Callable[[str, _Nodes, Arrays], Json]
"""(a class's name, its migrated fields, the file's arrays, which it may add to) -> a node"""


def migrate(tree: Json, arrays: Arrays, version: int) -> Json:
    """Return the tree as the present format would hold it. New arrays are added to `arrays`."""
    for target, migration in _MIGRATIONS.items():
        if version < target:
            tree = _rewrite(tree, arrays, migration)
    return tree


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
    """Version 2 saved the classes inside a policy, and its results had no method or doubts."""

    def merged(*parts: str) -> _Nodes:
        """The fields, with the entries of these in their place."""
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


# By the version that each leads to. What version 1 lacks, the classes' defaults supply.
_MIGRATIONS: dict[int, _Migration] = {3: _to_version_3}
