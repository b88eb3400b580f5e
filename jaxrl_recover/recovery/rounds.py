"""Searches that restart, and the rules that all widen-and-prune searches share.

A search is a function of one round, which `run_rounds` drives. An eager call runs the rounds on the
host, so a later round's stages compile only when a problem reaches them. Under `jit` and `vmap` the
same code is a `lax` loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._flags import read_flags
from jaxrl_recover._jax import PyTree, compiled, is_eager, loop
from jaxrl_recover.numerics.arrays import choose

MIN_GAIN = 1.25  # As a factor on the RMS error.


class Round(NamedTuple):
    """The outcome of one round of a search.

    Attributes:
        found: Its answer.
        error: Of the answer. A round is idle unless this falls well below the best's.
        score: The answer with the lowest is the best, unless a later one `overrides`.
        overrides: The answer takes the best's place, whatever its score.
        finished: No further round is needed.
        patience: While this answer is the best, so many idle rounds in a row end the search.
        carried: What the next round builds on.
    """

    found: PyTree
    error: Float[Array, ""]
    score: Float[Array, ""]
    overrides: Bool[Array, ""]
    finished: Bool[Array, ""]
    patience: Int[Array, ""] | None = None
    carried: PyTree = None


class _RoundsState(NamedTuple):
    best: Round  # With the latest round's `finished` and `carried`.
    idle: jax.Array
    number: jax.Array


def run_rounds(
    one_round: Callable[[jax.Array, Round], Round],
    nothing: Round,
    limit: ArrayLike,
    min_gain: float = 1.0,
) -> PyTree:
    """Return the best answer of at most `limit` rounds.

    Args:
        one_round: Takes its number, and the best round so far with what the latest carried.
        nothing: Stands for the best until a round beats it. On the host its answer may be None,
            if the first round is sure to prevail.
        min_gain: The factor by which a round must lower the best error, not to be idle.
    """

    def step(state: _RoundsState) -> _RoundsState:
        latest = one_round(state.number, state.best)
        if is_eager():
            latest = read_flags(latest)
            if state.best.found is None or (latest.overrides and latest.finished):
                return _RoundsState(latest, state.idle, state.number + 1)
        return _RoundsState(*_record(state.best, latest, state.idle, min_gain), state.number + 1)

    def unfinished(state: _RoundsState) -> jax.Array:
        return ~read_flags(state.best.finished) & (state.number < limit)

    zero: PyTree = np.int32(0)  # On the host, NumPy counts with nothing to compile.
    return loop(unfinished, step, _RoundsState(nothing, zero, zero)).best.found


@compiled(level=0)
def _record(
    best: Round, latest: Round, idle: jax.Array, min_gain: float
) -> tuple[Round, jax.Array]:
    """Return the better of two rounds, and how many rounds in a row have made no progress."""
    idle = jnp.where(min_gain * latest.error < best.error, 0, idle + 1)
    kept = choose(latest.overrides | (latest.score < best.score), latest, best)
    found: PyTree = kept.found
    if hasattr(found, "_replace") and getattr(found, "history", None) is not None:
        # Rounds that were not kept are part of the history too.
        steps = found.history.curve("refinement")
        history = latest.found.history.with_stage("refinement", steps)
        kept = kept._replace(found=found._replace(history=history))
    finished = latest.finished | (kept.patience is not None and idle >= kept.patience)
    return kept._replace(finished=finished, carried=latest.carried), idle


class WideModel(NamedTuple):
    """The wide model that a round builds on. With an infinite error, it starts afresh."""

    model: PyTree
    error: Float[Array, ""]


class RoundRules(NamedTuple):
    """How a widen-and-prune search weighs its rounds.

    Attributes:
        goal: The error that counts as a match.
        charge: The factor on the error for each unit, so that none is kept to fit noise.
        min_gain: The factor by which a round must lower its base's error, to be built on.
        patience: As in `Round`.
    """

    goal: jax.Array
    charge: ArrayLike
    min_gain: ArrayLike
    patience: ArrayLike


def chance_gain(size: int, spare: int) -> float:
    """Return the factor by which a useless unit of `size` weights can lower the RMS error.

    There are `spare` more labels than parameters.
    """
    return (1 + (3 * size + 15) / max(spare, size)) ** 0.5


def required_gain(chance: float, noisy: bool) -> float:
    """Return the factor by which the error must fall, for a round to have found something."""
    return min(chance, MIN_GAIN) if noisy else MIN_GAIN


def before_rounds(
    found: PyTree, error: jax.Array, empty: PyTree, finished: jax.Array, patience: ArrayLike
) -> Round:
    """Return the round whose answer has no units, which stands until another round beats it."""
    afresh = WideModel(empty, jnp.full_like(error, jnp.inf))
    return Round(found, error, error, jnp.bool_(False), finished, jnp.int32(patience), afresh)


def after_round(
    rules: RoundRules,
    best: Round,
    found: PyTree,
    error: jax.Array,
    units: jax.Array,
    base: WideModel,
    empty: PyTree,
) -> Round:
    """Return a round's outcome. The next builds on `base` if that improved, else on `empty`."""
    improved, matched = rules.min_gain * base.error < best.carried.error, error <= rules.goal
    return Round(
        found,
        error,
        score=error * rules.charge ** units.astype(error.dtype),
        overrides=matched,
        finished=matched,
        patience=jnp.int32(rules.patience),
        carried=choose(improved, base, WideModel(empty, jnp.full_like(error, jnp.inf))),
    )
