"""Stopping a run just after a checkpoint, and comparing what follows."""

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.storage import checkpoint


def assert_same(plan, other):
    for leaves in zip(*map(jax.tree.leaves, (plan, other)), strict=True):
        np.testing.assert_array_equal(*leaves)


def count_writes(monkeypatch, stop_after=None):
    levels = []

    def save(path, contents):
        rr.save(path, contents)
        levels.append(contents["position"]["done"])
        if len(levels) == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "save", save)
    return levels
