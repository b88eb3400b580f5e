"""The search behind `LowRank` and `Ridge`: fit a wider model under weight decay, then narrow it.

A round is a sequence of stages, each one least-squares solve, so the solver is compiled once:

1. Anneal: add small random rows, and fit under falling weight decay.
2. Prune: drop the rows that matter least, refitting, until the model lies in the family.
3. Finish: fit with no decay, then drop every row that the labels turn out not to need.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, unit_rows
from jaxrl_recover.numerics.curve import blank_curve
from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.linearization import linearize, solve_linear
from jaxrl_recover.numerics.whitening import MAX_DENSE_DIM, Whitening, column_moments, whiten
from jaxrl_recover.polynomials.models import gram_solver
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.recovery.rounds import (
    WORTHWHILE,
    Base,
    Round,
    Rules,
    after_round,
    before_rounds,
    chance_gain,
    run_rounds,
)

# Where most labels are equal, their typical size is taken as this share of their RMS.
_LEAST_TYPICAL_SIZE = 0.02
_THIN = 0.1  # As an RMS, on columns of RMS 1.
_MAX_SOLVE_STEPS = 200

_STEPS, _LINEAR_STEPS = 15, 10
_FINISHING_FACTOR = 4  # With no decay, a solve may take this many times more of both.
_STALL = 1e-3
_LEVENBERG_FLOOR = 0.5

_DECAYS = (0.1, 0.03, 0.01)
_DECAY_SPREAD = 3.0  # Each round scales them by a random factor within this.
_MIN_ROUNDS, _MAX_ROUNDS = 8, 60
_QUICK_ROUNDS = 4  # Later ones take twice the steps.
_ENTRIES_IN_ALL_ROUNDS = 4_000_000  # Of x. It bounds the time that a large misfit takes.
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 3
# A row is tried for removal if that costs less than this share of the labels' energy.
_SUSPECT_SHARE = 0.01


class ScaledData(NamedTuple):
    """The labels given are `centre + scale * y`.

    Attributes:
        weights: For each residual. A polynomial's largest labels would otherwise decide the search.
    """

    x: jax.Array
    y: jax.Array
    whitening: Whitening
    weights: jax.Array
    centre: jax.Array
    scale: jax.Array

    def project(self, rows: jax.Array) -> jax.Array:
        return self.whitening.project(self.x, rows)

    def random_rows(self, key: jax.Array, count: int) -> jax.Array:
        """Whitened rows of about unit length, in the span of the inputs."""
        samples, dim = self.x.shape
        noise = jax.random.normal(key, (samples, count), self.x.dtype)
        return self.whitening.correlate(self.x, noise) * (samples / dim) ** 0.5


def make_task(x: jax.Array, y: jax.Array, has_constant: bool) -> ScaledData:
    """The labels are centred only for a family that has a constant."""
    return ScaledData(x, *_standardize(x, y, has_constant))


@compiled("has_constant", level=1)
def _standardize(
    x: jax.Array, y: jax.Array, has_constant: bool
) -> tuple[jax.Array, Whitening, jax.Array, jax.Array, jax.Array]:
    """A task's other fields. A stage that returned `x` would copy it."""
    centre = jnp.median(y) if has_constant else jnp.zeros((), y.dtype)
    typical = jnp.maximum(
        2 * jnp.median(jnp.abs(y - centre)), _LEAST_TYPICAL_SIZE * rms(y - centre)
    )
    scale = nonzero(jnp.maximum(typical, jnp.finfo(y.dtype).eps * jnp.abs(centre)))
    labels = (y - centre) / scale
    weights = (1 + labels**2) ** -0.25
    weights = weights / nonzero(rms(weights * labels))
    return labels, whiten(x, affine=False), weights, centre, scale


@compiled(level=1)
def centred(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column less its mean, and the means. One that is constant to round-off becomes zero."""
    mean, spread = column_moments(x)
    return jnp.where(spread > 0, x - mean, 0), mean


def thin_direction(x: jax.Array, needed: jax.Array) -> jax.Array:
    """A linear form that all but vanishes on the rows of `x`, or zeros if there is none.

    A constant model is given this direction, with no weight. With no direction at all, its
    Jacobian would not show the judge that the inputs miss one.
    """
    sizes = nonzero(rms(x, axis=0))
    if x.shape[1] <= MAX_DENSE_DIM:
        direction = jnp.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))[1][:, 0]
    else:  # What is left of any vector, once the part that the rows see is taken off.
        start = jax.random.normal(jax.random.key(0), sizes.shape, x.dtype)
        seen = linearize(lambda it: x @ (it / sizes), start, lambda _: lambda gradient: gradient)
        steps = jnp.where(needed, _MAX_SOLVE_STEPS, 0)
        fit = solve_linear(seen, seen.value, tolerance=1e-5, max_steps=steps)
        direction = unit_rows(start - fit.solution)
    return jnp.where(rms(x @ (direction / sizes)) < _THIN, direction / sizes, 0)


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

    def narrowed(self, task: ScaledData) -> tuple[Self, jax.Array]:
        """With one row fewer, and about the squared error that this adds."""

    def too_wide(self) -> jax.Array:
        """Whether it has more rows in use than the family allows."""


def errors(task: ScaledData, model: Wide) -> jax.Array:
    return model.output(task.project(model.rows)) - task.y


def solve(
    task: ScaledData, start: Wide, decay: jax.Array, level: jax.Array, effort: jax.Array
) -> Solution:
    """Weighted least squares under weight decay. Its `norm` is the plain RMS error."""
    weights = task.weights[:, None]
    on_rows, on_coefficients = (decay * part for part in start.stiffness(level))

    def residual(model: Wide) -> jax.Array:
        misfit = task.weights * errors(task, model) / len(task.y) ** 0.5
        penalties = on_rows[:, None] ** 0.5 * model.rows, on_coefficients**0.5 * model.coefficients
        return jnp.concatenate([misfit, *map(jnp.ravel, penalties)])

    def precondition(model: Wide) -> Callable[[Wide], Wide]:
        z = task.project(model.rows)
        # The floor keeps a faint row from leaping while the residual is large.
        error = rms(task.weights * (model.output(z) - task.y))
        floors = [_LEVENBERG_FLOOR * part for part in model.stiffness(error)]
        mix = gram_solver(weights * model.slopes(z), on_rows + floors[0])
        combine = gram_solver(weights * model.features(z), on_coefficients + floors[1])
        return lambda gradient: replace(
            gradient,
            rows=mix(gradient.rows) * model.active[:, None],
            coefficients=combine(gradient.coefficients),
        )

    patience = jnp.where(decay == 0, _FINISHING_FACTOR * effort, 1)
    solution = least_squares(
        residual,
        start,
        preconditioner=precondition,
        target=round_off(task.y.dtype) * rms(task.weights * (task.y + task.centre / task.scale)),
        stall=_STALL,
        max_steps=_STEPS * jnp.maximum(patience, effort),
        max_linear_steps=_LINEAR_STEPS * patience,
    )
    return solution._replace(norm=rms(errors(task, solution.params)))


_Wide = TypeVar("_Wide", bound=Wide)


class _Limits(NamedTuple):
    goal: jax.Array  # The RMS error that counts as a match.
    chance: jax.Array  # The factor by which one useless row can lower the RMS error.
    noisy: jax.Array


class _Restart(NamedTuple):
    start: Wide
    accepted: Solution
    number: jax.Array
    go_on: jax.Array


def search(
    key: jax.Array,
    task: ScaledData,
    empty: Wide,
    parameters: int,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Solution:
    """A round builds on the last while that pays, and otherwise starts afresh."""
    count, dim = task.x.shape
    chance = chance_gain(dim, count - parameters)
    # Restarts matter less as the samples outnumber the parameters.
    affordable = min(3 * _MAX_ROUNDS * parameters // count, _ENTRIES_IN_ALL_ROUNDS // task.x.size)
    max_rounds = max(_MIN_ROUNDS, min(_MAX_ROUNDS, affordable))
    max_rounds = min(max_rounds, search_rounds or max_rounds)
    patience = _NOISY_PATIENCE if noisy else max_rounds
    limits, nothing = _begin(task, empty, tolerance, chance, noisy, patience)
    one_round = partial(_one_round, key, task, limits, nothing)
    return run_rounds(one_round, nothing, max_rounds, min(chance, WORTHWHILE))


@compiled(level=0)
def _begin(
    task: ScaledData, empty: Wide, tolerance: jax.Array, chance: float, noisy: bool, patience: int
) -> tuple[_Limits, Round]:
    goal, error = tolerance * rms(task.y + task.centre / task.scale), rms(task.y)
    constant = Solution(empty, error, jnp.int32(0), jnp.bool_(True), blank_curve(error.dtype))
    nothing = before_rounds(constant, error, empty, ~(error > goal), patience)
    return _Limits(goal, jnp.asarray(chance, goal.dtype), jnp.bool_(noisy)), nothing


@compiled(level=1)
def _one_round(
    key: jax.Array,
    task: ScaledData,
    limits: _Limits,
    nothing: Round,
    number: jax.Array,
    best: Round,
) -> Round:
    solution = _anneal(key, task, best.carried.model, number, limits)
    model, error = solution.params, solution.norm
    assert nothing.patience is not None
    charge = jnp.where(limits.noisy, limits.chance, 1)
    rules, empty = Rules(limits.goal, charge, WORTHWHILE, nothing.patience), nothing.carried.model
    return after_round(rules, best, solution, error, model.active.sum(), Base(model, error), empty)


def _anneal(
    key: jax.Array, task: ScaledData, base: Wide, number: jax.Array, limits: _Limits
) -> Solution:
    row_key, decay_key = jax.random.split(jax.random.fold_in(key, number))
    dtype = task.y.dtype
    spread = _DECAY_SPREAD ** jax.random.uniform(decay_key, (), dtype, -1, 1)
    decays = spread * jnp.array(_DECAYS, dtype)
    # New rows and the decay take the scale of what is left to explain, so faint terms are found.
    level = jnp.minimum(1, 2 * rms(task.weights * errors(task, base)))
    effort = 1 + (number >= _QUICK_ROUNDS).astype(jnp.int32)
    # The weights bias a fit that cannot match the labels, so some rounds finish without them.
    unweighted = limits.noisy | (number % 3 == 2)

    def stage(state: _Restart) -> _Restart:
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
        return _Restart(
            start=choose(keep_rows, model, narrower),
            accepted=choose(no_worse, solution, state.accepted),
            number=state.number + 1,
            go_on=jnp.where(finishing, no_worse & suspect, jnp.isfinite(solution.norm)),
        )

    start = base.widened(task.random_rows(row_key, len(base.rows)), level)
    nothing = Solution(
        base, jnp.array(jnp.inf, dtype), jnp.int32(0), jnp.bool_(False), blank_curve(dtype)
    )
    first = _Restart(start, nothing, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda state: state.go_on, stage, first).accepted


def _prune(task: ScaledData, model: _Wide, slight: jax.Array) -> tuple[_Wide, jax.Array]:
    """Drop one row, and go on while the model is too wide and the last cost was `slight`."""

    def drop(state: tuple[_Wide, jax.Array, jax.Array]) -> tuple[_Wide, jax.Array, jax.Array]:
        narrower, cost = state[0].narrowed(task)
        return narrower, cost, narrower.too_wide() & (cost < slight)

    return jax.lax.while_loop(lambda state: state[2], drop, (model, slight, jnp.bool_(True)))[:2]
