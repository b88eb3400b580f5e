"""The search behind `LowRank` and `Ridge`: fit a wider model under weight decay, then narrow it.

A round is a sequence of stages, each one least-squares solve, so the solver is compiled once:

1. Anneal: add small random rows, and fit under falling weight decay.
2. Prune: drop the rows that matter least, refitting, until the model lies in the family.
3. Finish: fit with no decay, then drop every row that the labels turn out not to need.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, rms
from jaxrl_recover.numerics.local import Solution
from jaxrl_recover.polynomials.task import Task
from jaxrl_recover.polynomials.wide import Wide, errors, solve

_DECAYS = (0.1, 0.03, 0.01)
_DECAY_SPREAD = 3.0  # Each round scales them by a random factor within this.
_MIN_ROUNDS, _MAX_ROUNDS = 8, 60
_QUICK_ROUNDS = 4  # Later ones take twice the steps.
_ENTRIES_IN_ALL_ROUNDS = 4_000_000  # Of x. It bounds the time that a large misfit takes.
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 3
_WORTHWHILE = 1.25  # As a factor on the RMS error.
# A row is tried for removal if that costs less than this share of the labels' energy.
_SUSPECT_SHARE = 0.01

_Wide = TypeVar("_Wide", bound=Wide)


class _Limits(NamedTuple):
    goal: jax.Array  # The RMS error that counts as a match.
    chance: float  # The factor by which one useless row can lower the RMS error.
    noisy: bool


class _Stage(NamedTuple):
    start: Wide
    accepted: Solution
    number: jax.Array
    go_on: jax.Array


class _Progress(NamedTuple):
    base: Wide  # What the next round builds on.
    base_error: jax.Array
    best: Solution
    idle: jax.Array  # Rounds since the best improved by more than chance.
    rounds: jax.Array


def search(
    key: jax.Array,
    task: Task,
    empty: Wide,
    parameters: int,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Solution:
    """A round builds on the last while that pays, and otherwise starts afresh."""
    count, dim = task.x.shape
    goal = tolerance * rms(task.y + task.centre / task.scale)
    chance = (1 + (3 * dim + 15) / max(count - parameters, dim)) ** 0.5
    limits = _Limits(goal, chance, noisy)
    # Restarts matter less as the samples outnumber the parameters.
    affordable = min(3 * _MAX_ROUNDS * parameters // count, _ENTRIES_IN_ALL_ROUNDS // task.x.size)
    max_rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, affordable))
    max_rounds = min(max_rounds, search_rounds or max_rounds)

    def score(solution: Solution) -> jax.Array:
        """The residual, with a charge for each row, so that none is kept to fit noise."""
        return solution.norm * (chance ** solution.params.active.sum() if noisy else 1)

    def one_round(state: _Progress) -> _Progress:
        solution = _round(key, task, state.base, state.rounds, limits)
        paid = _WORTHWHILE * solution.norm < state.base_error
        base, base_error = choose(paid, (solution.params, solution.norm), (empty, unknown))
        better = (solution.norm <= goal) | (score(solution) < score(state.best))
        news = min(chance, _WORTHWHILE) * solution.norm < state.best.norm
        best, idle = choose(better, solution, state.best), jnp.where(news, 0, state.idle + 1)
        return _Progress(base, base_error, best, idle, state.rounds + 1)

    def unfinished(state: _Progress) -> jax.Array:
        patient = state.idle < (_NOISY_PATIENCE if noisy else max_rounds)
        return (state.best.norm > goal) & patient & (state.rounds < max_rounds)

    unknown = jnp.full_like(goal, jnp.inf)
    nothing = Solution(empty, rms(task.y), jnp.int32(0), jnp.bool_(True))
    first = _Progress(empty, unknown, nothing, jnp.int32(0), jnp.int32(0))
    return jax.lax.while_loop(unfinished, one_round, first).best


def _round(key: jax.Array, task: Task, base: Wide, number: jax.Array, limits: _Limits) -> Solution:
    row_key, decay_key = jax.random.split(jax.random.fold_in(key, number))
    dtype = task.y.dtype
    spread = _DECAY_SPREAD ** jax.random.uniform(decay_key, (), dtype, -1, 1)
    decays = spread * jnp.array(_DECAYS, dtype)
    # New rows and the decay take the scale of what is left to explain, so faint terms are found.
    level = jnp.minimum(1, 2 * rms(task.weights * errors(task, base)))
    effort = 1 + (number >= _QUICK_ROUNDS).astype(jnp.int32)
    # The weights bias a fit that cannot match the labels, so some rounds finish without them.
    unweighted = limits.noisy | (number % 3 == 2)

    def stage(state: _Stage) -> _Stage:
        finishing = (state.number >= len(_DECAYS)) & ~state.start.too_wide()
        decay = jnp.where(finishing, 0, decays[jnp.minimum(state.number, len(_DECAYS) - 1)])
        weights = jnp.where(finishing & unweighted, 1, task.weights)
        solution = solve(task._replace(weights=weights), state.start, decay, level, effort)
        model = solution.params
        allowed = jnp.maximum(limits.chance * state.accepted.norm, limits.goal / 4)
        no_worse = finishing & (solution.norm <= allowed)
        energy = rms(task.weights * errors(task, model)) ** 2
        narrower, cost = _prune(task, model, energy / 10)
        suspect = model.active.any() & (cost < _SUSPECT_SHARE + limits.chance**2 * energy)
        keep_rows = (state.number + 1 < len(_DECAYS)) | ~finishing & ~model.too_wide()
        return _Stage(
            start=choose(keep_rows, model, narrower),
            accepted=choose(no_worse, solution, state.accepted),
            number=state.number + 1,
            go_on=jnp.where(finishing, no_worse & suspect, jnp.isfinite(solution.norm)),
        )

    start = base.widened(task.random_rows(row_key, len(base.rows)), level)
    nothing = Solution(base, jnp.array(jnp.inf, dtype), jnp.int32(0), jnp.bool_(False))
    first = _Stage(start, nothing, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda state: state.go_on, stage, first).accepted


def _prune(task: Task, model: _Wide, slight: jax.Array) -> tuple[_Wide, jax.Array]:
    """Drop one row, and go on while the model is too wide and the last cost was `slight`."""

    def drop(state: tuple[_Wide, jax.Array, jax.Array]) -> tuple[_Wide, jax.Array, jax.Array]:
        narrower, cost = state[0].narrowed(task)
        return narrower, cost, narrower.too_wide() & (cost < slight)

    return jax.lax.while_loop(lambda state: state[2], drop, (model, slight, jnp.bool_(True)))[:2]
