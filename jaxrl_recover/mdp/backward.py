"""The one backward loop: label, fit and store each level, from the last to the first."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from tqdm import tqdm

from jaxrl_recover._flags import run_ahead
from jaxrl_recover._jax import is_eager
from jaxrl_recover.numerics.arrays import Tree

Levels = TypeVar("Levels")
_WORTH_GUESSING = 8  # Levels. A wrong guess wastes the work of two.


class Stages(NamedTuple, Generic[Levels]):
    """The three programs that solve one level. `Levels` holds all that later levels produced."""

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
    pure: bool = False,
) -> Levels:
    """Run `stages[schedule[h]]` on each level before the last `done`, from last to first.

    Called eagerly, the loop is on the host: it shows a bar if there is a `title`, and calls
    `after_level` with the number of levels done. If the stages are `pure`, so that nobody sees
    them run, the host keeps a level ahead of the device.
    """
    horizon = len(schedule)

    def next_level(done: Any, levels: Levels) -> Levels:
        h = np.int32(horizon - 1) - done  # The host counts without compiling.

        def run(index: int) -> Levels:
            label, fit, store = stages[index]
            data = label(levels, h)
            return store(levels, h, data, fit(levels, h, data))

        return for_level(schedule, h, run)

    def in_turn(levels: Levels, numbers: range) -> Iterator[tuple[int, Levels]]:
        for number in numbers:
            yield number, (levels := jax.block_until_ready(next_level(number, levels)))

    if not is_eager():
        return jax.lax.while_loop(
            lambda carry: carry[0] < horizon,
            lambda carry: (carry[0] + 1, next_level(*carry)),
            (np.int32(done), levels),
        )[1]
    ahead = pure and horizon - done >= _WORTH_GUESSING
    finished = (partial(run_ahead, next_level) if ahead else in_turn)(levels, range(done, horizon))
    with tqdm(desc=title, total=horizon, initial=done, unit="level", disable=not title) as bar:
        for number, levels in finished:
            after_level(levels, number + 1)
            bar.update()
    return levels


def for_level(schedule: Sequence[int], h: Int[Array, ""], function: Callable[[int], Tree]) -> Tree:
    """Return `function(schedule[h])`, where `h` may be traced."""
    if not any(schedule):
        return function(0)
    if is_eager():
        return function(schedule[int(h)])
    branches = [partial(function, index) for index in range(max(schedule) + 1)]
    return jax.lax.switch(jnp.asarray(schedule)[h], branches)
