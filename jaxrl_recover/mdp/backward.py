"""The one backward loop: label, fit and store each level, from the last to the first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jaxrl_recover._jax import is_eager, loop
from jaxrl_recover.numerics.arrays import Tree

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
    title: str | None = None,
    after_level: Callable[[Levels, int], None] = lambda levels, done: None,
) -> Levels:
    """Run `stages[schedule[h]]` on each level before the last `done`, from last to first.

    Called eagerly, the loop is on the host: it shows a bar if there is a `title`, and calls
    `after_level` with the number of levels done.
    """
    horizon, eager = len(schedule), is_eager()

    def next_level(carry: tuple[jax.Array, Levels]) -> tuple[jax.Array, Levels]:
        done, levels = carry
        h = horizon - 1 - done

        def run(index: int) -> Levels:
            label, fit, store = stages[index]
            data = label(levels, h)
            return store(levels, h, data, fit(levels, h, data))

        after = for_level(schedule, h, run)
        if eager:
            after_level(jax.block_until_ready(after), int(done) + 1)
            bar.update()
        return done + 1, after

    hidden = title is None or not eager
    start = cast(jax.Array, np.int32(done)), levels  # The host counts without compiling.
    with tqdm(desc=title, total=horizon, initial=done, unit="level", disable=hidden) as bar:
        return loop(lambda carry: carry[0] < horizon, next_level, start)[1]


def for_level(schedule: Sequence[int], h: jax.Array, function: Callable[[int], Tree]) -> Tree:
    """`function(schedule[h])`, where `h` may be traced."""
    if not any(schedule):
        return function(0)
    if is_eager():
        return function(schedule[int(h)])
    branches = [partial(function, index) for index in range(max(schedule) + 1)]
    return jax.lax.switch(jnp.asarray(schedule)[h], branches)
