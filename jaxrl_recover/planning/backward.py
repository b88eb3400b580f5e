"""The one backward loop, of Algorithms 1 to 6 and of `solve`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from tqdm import tqdm

Levels = TypeVar("Levels")


class Stages(NamedTuple, Generic[Levels]):
    """The three programs of one level. `Levels` is all that the later levels have produced."""

    label: Callable[[Levels, jax.Array], Any]  # (levels, h) -> data
    fit: Callable[[Levels, jax.Array, Any], Any]  # (levels, h, data) -> model
    store: Callable[[Levels, jax.Array, Any, Any], Levels]  # (levels, h, data, model) -> levels


def induct_backward(
    stages: Sequence[Stages[Levels]],
    schedule: Sequence[int],
    levels: Levels,
    *,
    done: int = 0,
    traced: bool = False,
    title: str | None = None,
    after_level: Callable[[Levels, int], None] = lambda levels, done: None,
) -> Levels:
    """Run `stages[schedule[h]]` on each level before the last `done`, from last to first.

    Unless `traced`, the loop is on the host: it shows a bar if there is a `title`, and calls
    `after_level` with the number of levels done.
    """
    horizon = len(schedule)

    def run(chosen: Stages[Levels], levels: Levels, h: jax.Array) -> Levels:
        data = chosen.label(levels, h)
        return chosen.store(levels, h, data, chosen.fit(levels, h, data))

    def next_level(done: jax.Array, levels: Levels) -> Levels:
        h = jnp.asarray(horizon - 1 - done, jnp.int32)
        branches = [partial(run, chosen) for chosen in stages]
        return jax.lax.switch(jnp.asarray(schedule)[h], branches, levels, h)

    if traced:
        return jax.lax.fori_loop(done, horizon, next_level, levels)
    bar = {"total": horizon, "initial": done, "unit": "level", "disable": title is None}
    for h in tqdm(reversed(range(horizon - done)), title, **bar):
        levels = jax.block_until_ready(run(stages[schedule[h]], levels, jnp.int32(h)))
        after_level(levels, horizon - h)
    return levels
