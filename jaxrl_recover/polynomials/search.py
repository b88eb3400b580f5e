"""The search behind `LowRank` and `Ridge`: fit a wider model under weight decay, then narrow it.

A round is a sequence of stages, each one least-squares solve, so the solver is compiled once:

1. Anneal: add small random rows, and fit under falling weight decay.
2. Prune: drop the rows that matter least, refitting, until the model lies in the family.
3. Finish: fit with no decay, then drop every row that the labels turn out not to need.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, rms
from jaxrl_recover.numerics.local import Solution, least_squares
from jaxrl_recover.polynomials.curvature import gram_solver
from jaxrl_recover.polynomials.task import Task
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.tracing import replace

_DECAYS = (0.1, 0.03, 0.01)
_DECAY_SPREAD = 3.0  # Each round scales them by a random factor within this.
_FRESH_LENGTH = 0.3
_LEVENBERG_FLOOR = 0.5
_SEARCH_STEPS, _FINISH_STEPS = 15, 60
_SEARCH_LINEAR_STEPS, _FINISH_LINEAR_STEPS = 10, 40
_MIN_ROUNDS, _MAX_ROUNDS = 8, 60
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 3
# A row is tried for removal if that costs less than this share of the labels' energy.
_SUSPECT_SHARE = 0.01


class Wide(Protocol):
    """A model on whitened inputs, with room for more rows than its family has.

    Attributes:
        rows: The directions, (m, d). Unused ones are zero.
        coefficients: The parameters in which the output is linear.
        active: Which rows are in use, (m,).
    """

    @property
    def rows(self) -> jax.Array: ...
    @property
    def coefficients(self) -> jax.Array: ...
    @property
    def active(self) -> jax.Array: ...

    def output(self, z: jax.Array) -> jax.Array:
        """The predictions (n,) from the rows' values z (n, m)."""

    def features(self, z: jax.Array) -> jax.Array:
        """Their derivatives in the coefficients."""

    def slopes(self, z: jax.Array) -> jax.Array:
        """Their derivatives in z."""

    def stiffness(self, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The weight decay on each row and coefficient that suits a residual of size `level`."""

    def widened(self, fresh: jax.Array, level: jax.Array) -> Self:
        """With every row in use, the new ones taken from `fresh`."""

    def narrowed(self, task: Task) -> tuple[Self, jax.Array]:
        """With one row fewer, and about the squared error that this adds."""

    def too_wide(self) -> jax.Array:
        """Whether it has more rows in use than the family allows."""


_Wide = TypeVar("_Wide", bound=Wide)


class _Stage(NamedTuple):
    start: Wide
    accepted: Solution
    index: jax.Array
    go_on: jax.Array


class _Progress(NamedTuple):
    base: Wide  # What the next round builds on.
    base_error: jax.Array
    best: Solution
    idle: jax.Array  # Rounds since the best improved by more than chance.
    rounds: jax.Array


def search(
    key: jax.Array, task: Task, empty: Wide, parameters: int, noisy: bool, tolerance: jax.Array
) -> Solution:
    """A round builds on the last while that pays, and otherwise starts afresh."""
    count, dim = task.x.shape
    goal = tolerance * task.unit
    # The factor by which one useless row can lower the RMS error by chance.
    chance = (1 + (3 * dim + 15) / max(count - parameters, dim)) ** 0.5
    max_rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, 3 * _MAX_ROUNDS * parameters // count))

    def score(solution: Solution) -> jax.Array:
        """The residual, with a charge for each row, so that none is kept to fit noise."""
        return solution.norm * (chance ** solution.params.active.sum() if noisy else 1)

    def one_round(state: _Progress) -> _Progress:
        level = jnp.minimum(1, 2 * _weighted_error(task, state.base))
        effort = 1 + jnp.minimum(state.rounds, 12) // 3
        round_key = jax.random.fold_in(key, state.rounds)
        solution = _round(round_key, task, state.base, level, effort, chance, goal / 4)
        paid = 1.25 * solution.norm < state.base_error
        base, base_error = choose(paid, (solution.params, solution.norm), (empty, unknown))
        better = (solution.norm <= goal) | (score(solution) < score(state.best))
        idle = jnp.where(min(chance, 1.25) * solution.norm < state.best.norm, 0, state.idle + 1)
        best = choose(better, solution, state.best)
        return _Progress(base, base_error, best, idle, state.rounds + 1)

    def unfinished(state: _Progress) -> jax.Array:
        patient = state.idle < (_NOISY_PATIENCE if noisy else max_rounds)
        return (state.best.norm > goal) & patient & (state.rounds < max_rounds)

    unknown = jnp.full_like(goal, jnp.inf)
    nothing = Solution(empty, rms(task.y), jnp.int32(0), jnp.bool_(True))
    first = _Progress(empty, unknown, nothing, jnp.int32(0), jnp.int32(0))
    return jax.lax.while_loop(unfinished, one_round, first).best


def _round(
    key: jax.Array,
    task: Task,
    base: Wide,
    level: jax.Array,
    effort: jax.Array,
    chance: float,
    goal: jax.Array,
) -> Solution:
    row_key, decay_key = jax.random.split(key)
    dtype = task.y.dtype
    spread = _DECAY_SPREAD ** jax.random.uniform(decay_key, (), dtype, -1, 1)
    decays = spread * jnp.array(_DECAYS, dtype)

    def stage(state: _Stage) -> _Stage:
        annealing = state.index < len(_DECAYS)
        finishing = ~annealing & ~state.start.too_wide()
        decay = jnp.where(finishing, 0, decays[jnp.minimum(state.index, len(_DECAYS) - 1)])
        solution = _solve(task, state.start, decay, level, effort)
        no_worse = finishing & (solution.norm <= jnp.maximum(chance * state.accepted.norm, goal))
        narrower, cost = _prune(task, solution.params)
        suspect = cost < jnp.maximum(
            _SUSPECT_SHARE, chance**2 * _weighted_error(task, solution.params) ** 2
        )
        keep_rows = (state.index + 1 < len(_DECAYS)) | ~finishing & ~solution.params.too_wide()
        return _Stage(
            start=choose(keep_rows, solution.params, narrower),
            accepted=choose(no_worse, solution, state.accepted),
            index=state.index + 1,
            go_on=jnp.where(
                finishing,
                no_worse & suspect & solution.params.active.any(),
                jnp.isfinite(solution.norm),
            ),
        )

    start = base.widened(_FRESH_LENGTH * task.random_rows(row_key, len(base.rows)), level)
    nothing = Solution(base, jnp.array(jnp.inf, dtype), jnp.int32(0), jnp.bool_(False))
    first = _Stage(start, nothing, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda state: state.go_on, stage, first).accepted


def _prune(task: Task, model: _Wide) -> tuple[_Wide, jax.Array]:
    """Drop one row, and then, while the model is too wide, all that cost next to nothing."""
    slight = 0.1 * _weighted_error(task, model) ** 2

    def drop(state: tuple[_Wide, jax.Array, jax.Array]) -> tuple[_Wide, jax.Array, jax.Array]:
        return *state[0].narrowed(task), jnp.bool_(False)

    return jax.lax.while_loop(
        lambda state: state[2] | state[0].too_wide() & (state[1] < slight),
        drop,
        (model, slight, jnp.bool_(True)),
    )[:2]


def _solve(
    task: Task, start: Wide, decay: jax.Array, level: jax.Array, effort: jax.Array
) -> Solution:
    """With no decay it is plain least squares, and its `norm` is the RMS error."""
    plain = decay == 0
    weights = jnp.where(plain, 1, task.weights)
    on_rows, on_coefficients = (decay * part for part in start.stiffness(level))

    def residual(model: Wide) -> jax.Array:
        errors = weights * (model.output(task.project(model.rows)) - task.y) / len(task.y) ** 0.5
        penalties = on_rows[:, None] ** 0.5 * model.rows, on_coefficients**0.5 * model.coefficients
        return jnp.concatenate([errors, *map(jnp.ravel, penalties)])

    def precondition(model: Wide) -> Callable[[Wide], Wide]:
        z = task.project(model.rows)
        # The floor keeps a faint row from leaping while the residual is large.
        error = rms(weights * (model.output(z) - task.y))
        floors = [_LEVENBERG_FLOOR * part for part in model.stiffness(error)]
        mix = gram_solver(weights[:, None] * model.slopes(z), on_rows + floors[0])
        solve = gram_solver(weights[:, None] * model.features(z), on_coefficients + floors[1])
        return lambda gradient: replace(
            gradient,
            rows=mix(gradient.rows) * model.active[:, None],
            coefficients=solve(gradient.coefficients),
        )

    return least_squares(
        residual,
        start,
        preconditioner=precondition,
        target=round_off(task.y.dtype) * task.unit,
        stall=jnp.where(plain, 1e-4, 1e-3).astype(decay.dtype),
        max_steps=effort * jnp.where(plain, _FINISH_STEPS, _SEARCH_STEPS),
        max_linear_steps=jnp.where(plain, effort * _FINISH_LINEAR_STEPS, _SEARCH_LINEAR_STEPS),
    )


def _weighted_error(task: Task, model: Wide) -> jax.Array:
    return rms(task.weights * (model.output(task.project(model.rows)) - task.y))
