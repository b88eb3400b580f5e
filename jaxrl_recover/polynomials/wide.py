"""The search behind `LowRank` and `Ridge`: fit a wider model under weight decay, then narrow it.

A round is a sequence of stages, each one least-squares solve, so the solver is compiled once:

1. Anneal: add small random rows, and fit under falling weight decay.
2. Prune: drop the rows that matter least, refitting, until the model lies in the family.
3. Finish: fit with no decay, then drop every row that the labels turn out not to need.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, unit_rows
from jaxrl_recover.numerics.curve import blank_curve
from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.linearization import linearize, solve_linear
from jaxrl_recover.numerics.whitening import MAX_DENSE_DIM, Whitening, column_moments, whiten
from jaxrl_recover.polynomials.models import gram_solver
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.recovery.rounds import (
    MIN_GAIN,
    Round,
    RoundRules,
    WideModel,
    after_round,
    before_rounds,
    chance_gain,
    run_rounds,
)


@dataclasses.dataclass(frozen=True)
class WideSearchSettings:
    """How hard the search tries.

    Attributes:
        steps: The most Levenberg-Marquardt steps in a stage.
        linear_steps: The most conjugate-gradient steps in each of those.
        finishing_factor: With no decay, a stage may take this many times more of both.
        stall: A stage ends when a step lowers its error by less than this share.
        damping_floor: The least damping of a row, as a share of the decay that suits the residual.
        decays: The weight decay of each annealing stage.
        decay_spread: Each round scales the decays by a random factor within this.
        min_rounds: The rounds that even a large problem may take.
        max_rounds: The rounds that a small problem with few samples may take.
        quick_rounds: Rounds after this many take twice the steps.
        total_entries: The entries of x, summed over rounds. It bounds the time of a large misfit.
        noisy_patience: Noisy labels are never matched, so this many idle rounds end their search.
        removal_share: A row is tried for removal if that costs under this share of the energy.
    """

    steps: int = 15
    linear_steps: int = 10
    finishing_factor: int = 4
    stall: float = 1e-3
    damping_floor: float = 0.5
    decays: tuple[float, ...] = (0.1, 0.03, 0.01)
    decay_spread: float = 3.0
    min_rounds: int = 8
    max_rounds: int = 60
    quick_rounds: int = 4
    total_entries: int = 4_000_000
    noisy_patience: int = 3
    removal_share: float = 0.01

    def round_limit(self, count: int, dim: int, parameters: int) -> int:
        """Return the most rounds. Restarts matter less as the samples outnumber the parameters."""
        useful = 3 * self.max_rounds * parameters // count
        affordable = self.total_entries // (count * dim)
        return max(self.min_rounds, min(self.max_rounds, useful, affordable))


_DEFAULTS = WideSearchSettings()
# Where most labels are equal, their typical size is taken as this share of their RMS.
_LEAST_TYPICAL_SIZE = 0.02
_THIN = 0.1  # As an RMS, on columns of RMS 1.
_MAX_SOLVE_STEPS = 200


class ScaledData(NamedTuple):
    """Samples in the search's own units. The labels given are `centre + scale * y`.

    Attributes:
        weights: For each residual. A polynomial's largest labels would otherwise decide the search.
    """

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    whitening: Whitening
    weights: Float[Array, " n"]
    centre: Float[Array, ""]
    scale: Float[Array, ""]

    def project(self, rows: Float[Array, "m d"]) -> Float[Array, "n m"]:
        """Return the product of each whitened input with each row."""
        return self.whitening.project(self.x, rows)

    def random_rows(self, key: jax.Array, count: int) -> Float[Array, "count d"]:
        """Return whitened rows of about unit length, in the span of the inputs."""
        samples, dim = self.x.shape
        noise = jax.random.normal(key, (samples, count), self.x.dtype)
        return self.whitening.correlate(self.x, noise) * (samples / dim) ** 0.5


def scale_data(x: Float[Array, "n d"], y: Float[Array, " n"], has_constant: bool) -> ScaledData:
    """Return the samples in the search's units. Only a family with a constant centres them."""
    return ScaledData(x, *_standardize(x, y, has_constant))


@compiled("has_constant", level=1)
def _standardize(
    x: Float[Array, "n d"], y: Float[Array, " n"], has_constant: bool
) -> tuple[Float[Array, " n"], Whitening, Float[Array, " n"], Float[Array, ""], Float[Array, ""]]:
    """Return every field of `ScaledData` but `x`, which a compiled stage would copy."""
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
def centre_columns(x: Float[Array, "n d"]) -> tuple[Float[Array, "n d"], Float[Array, " d"]]:
    """Return the centred columns and their means. One that is constant to round-off is zero."""
    mean, spread = column_moments(x)
    return jnp.where(spread > 0, x - mean, 0), mean


def null_direction(x: Float[Array, "n d"], needed: Bool[Array, ""]) -> Float[Array, " d"]:
    """Return a linear form that all but vanishes on the rows of `x`, or zeros if there is none.

    A constant model is given this direction, with no weight. With no direction at all, its
    Jacobian would not show the verdict that the inputs miss one.
    """
    sizes = nonzero(rms(x, axis=0))
    if x.shape[1] <= MAX_DENSE_DIM:
        direction = jnp.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))[1][:, 0]
    else:  # What is left of any vector, once the part that the rows see is taken off.
        start = jax.random.normal(jax.random.key(0), sizes.shape, x.dtype)
        seen = linearize(lambda row: x @ (row / sizes), start, lambda _: lambda gradient: gradient)
        steps = jnp.where(needed, _MAX_SOLVE_STEPS, 0)
        fit = solve_linear(seen, seen.value, tolerance=1e-5, max_steps=steps)
        direction = unit_rows(start - fit.solution)
    return jnp.where(rms(x @ (direction / sizes)) < _THIN, direction / sizes, 0)


class Wide(Protocol):
    """A model on whitened inputs, which may hold more rows than its family has.

    Attributes:
        rows: The directions. Unused ones are zero.
        coefficients: The parameters in which the output is linear.
        active: Which rows are in use.
    """

    @property
    def rows(self) -> Float[Array, "m d"]: ...
    @property
    def coefficients(self) -> Float[Array, " c"]: ...
    @property
    def active(self) -> Bool[Array, " m"]: ...

    def output(self, z: Float[Array, "n m"]) -> Float[Array, " n"]:
        """Return the predictions, given the product z of each input with each row."""

    def features(self, z: Float[Array, "n m"]) -> Float[Array, "n c"]:
        """Return the derivatives of the predictions in the coefficients."""

    def slopes(self, z: Float[Array, "n m"]) -> Float[Array, "n m"]:
        """Return the derivatives of the predictions in z."""

    def decay_weights(
        self, error_size: Float[Array, ""]
    ) -> tuple[Float[Array, " m"], Float[Array, " c"]]:
        """Return the weight decay on each row and coefficient that suits an error of this size."""

    def widened(self, fresh: Float[Array, "m d"], error_size: Float[Array, ""]) -> Self:
        """Return the model with every row in use, the new ones taken from `fresh`."""

    def without_weakest_row(self, data: ScaledData) -> tuple[Self, Float[Array, ""]]:
        """Return the model with one row fewer, and about the squared error that this adds."""

    def too_wide(self) -> Bool[Array, ""]:
        """Return whether more rows are in use than the family allows."""


def errors(data: ScaledData, model: Wide) -> Float[Array, " n"]:
    """Return the model's unweighted residuals."""
    return model.output(data.project(model.rows)) - data.y


def solve(
    data: ScaledData,
    start: Wide,
    decay: Float[Array, ""],
    error_size: Float[Array, ""],
    step_factor: Int[Array, ""],
    settings: WideSearchSettings,
) -> Solution:
    """Solve weighted least squares under weight decay. The `norm` is the plain RMS error."""
    weights = data.weights[:, None]
    on_rows, on_coefficients = (decay * part for part in start.decay_weights(error_size))

    def residual(model: Wide) -> jax.Array:
        misfit = data.weights * errors(data, model) / len(data.y) ** 0.5
        penalties = on_rows[:, None] ** 0.5 * model.rows, on_coefficients**0.5 * model.coefficients
        return jnp.concatenate([misfit, *map(jnp.ravel, penalties)])

    def precondition(model: Wide) -> Callable[[Wide], Wide]:
        z = data.project(model.rows)
        # The floor keeps a faint row from leaping while the residual is large.
        error = rms(data.weights * (model.output(z) - data.y))
        floors = [settings.damping_floor * part for part in model.decay_weights(error)]
        mix = gram_solver(weights * model.slopes(z), on_rows + floors[0])
        combine = gram_solver(weights * model.features(z), on_coefficients + floors[1])
        return lambda gradient: replace(
            gradient,
            rows=mix(gradient.rows) * model.active[:, None].astype(z.dtype),
            coefficients=combine(gradient.coefficients),
        )

    linear_factor = jnp.where(decay == 0, settings.finishing_factor * step_factor, 1)
    solution = least_squares(
        residual,
        start,
        preconditioner=precondition,
        target=round_off(data.y.dtype) * rms(data.weights * (data.y + data.centre / data.scale)),
        stall=settings.stall,
        max_steps=settings.steps * jnp.maximum(linear_factor, step_factor),
        max_linear_steps=settings.linear_steps * linear_factor,
    )
    return solution._replace(norm=rms(errors(data, solution.params)))


_Wide = TypeVar("_Wide", bound=Wide)


class _Targets(NamedTuple):
    goal: Float[Array, ""]  # The RMS error that counts as a match.
    chance: Float[Array, ""]  # The factor by which one useless row can lower the RMS error.
    noisy: Bool[Array, ""]


class _AnnealState(NamedTuple):
    start: Wide
    accepted: Solution
    number: Int[Array, ""]
    unfinished: Bool[Array, ""]


def search(
    key: jax.Array,
    data: ScaledData,
    empty: Wide,
    parameters: int,
    noisy: bool,
    tolerance: Float[Array, ""],
    search_rounds: int | None = None,
    settings: WideSearchSettings = _DEFAULTS,
) -> Solution:
    """Return the best fit of several rounds. Each builds on the last while that pays."""
    count, dim = data.x.shape
    chance = chance_gain(dim, count - parameters)
    max_rounds = settings.round_limit(count, dim, parameters)
    max_rounds = min(max_rounds, search_rounds or max_rounds)
    patience = settings.noisy_patience if noisy else max_rounds
    targets, constant_round = _begin(data, empty, tolerance, chance, noisy, patience)
    one_round = partial(_one_round, key, data, targets, constant_round, settings=settings)
    return run_rounds(one_round, constant_round, max_rounds, min(chance, MIN_GAIN))


@compiled(level=0)
def _begin(
    data: ScaledData,
    empty: Wide,
    tolerance: Float[Array, ""],
    chance: float,
    noisy: bool,
    patience: int,
) -> tuple[_Targets, Round]:
    """Return the targets of a search, and the constant fit that its rounds must beat."""
    goal, error = tolerance * rms(data.y + data.centre / data.scale), rms(data.y)
    constant = Solution(empty, error, jnp.int32(0), jnp.bool_(True), blank_curve(error.dtype))
    constant_round = before_rounds(constant, error, empty, ~(error > goal), patience)
    return _Targets(goal, jnp.asarray(chance, goal.dtype), jnp.bool_(noisy)), constant_round


@compiled("settings", level=1)
def _one_round(
    key: jax.Array,
    data: ScaledData,
    targets: _Targets,
    constant_round: Round,
    number: Int[Array, ""],
    best: Round,
    settings: WideSearchSettings,
) -> Round:
    """Anneal from the model that the last round carried, and score the result."""
    solution = _anneal(key, data, best.carried.model, number, targets, settings)
    model, error = solution.params, solution.norm
    assert constant_round.patience is not None
    charge = jnp.where(targets.noisy, targets.chance, 1)
    rules, empty = (
        RoundRules(targets.goal, charge, MIN_GAIN, constant_round.patience),
        constant_round.carried.model,
    )
    return after_round(
        rules, best, solution, error, model.active.sum(), WideModel(model, error), empty
    )


def _anneal(
    key: jax.Array,
    data: ScaledData,
    base: Wide,
    number: Int[Array, ""],
    targets: _Targets,
    settings: WideSearchSettings,
) -> Solution:
    """Widen `base`, and then anneal, prune and finish it. Return the last accepted solution."""
    row_key, decay_key = jax.random.split(jax.random.fold_in(key, number))
    dtype = data.y.dtype
    spread = settings.decay_spread ** jax.random.uniform(decay_key, (), dtype, -1, 1)
    decays = spread * jnp.array(settings.decays, dtype)
    # New rows and the decay take the scale of what is left to explain, so faint terms are found.
    error_size = jnp.minimum(1, 2 * rms(data.weights * errors(data, base)))
    step_factor = 1 + (number >= settings.quick_rounds).astype(jnp.int32)
    # The weights bias a fit that cannot match the labels, so some rounds finish without them.
    unweighted = targets.noisy | (number % 3 == 2)

    def stage(state: _AnnealState) -> _AnnealState:
        finishing = (state.number >= len(decays)) & ~state.start.too_wide()
        decay = jnp.where(finishing, 0, decays[jnp.minimum(state.number, len(decays) - 1)])
        weights = jnp.where(finishing & unweighted, 1, data.weights)
        solution = solve(
            data._replace(weights=weights), state.start, decay, error_size, step_factor, settings
        )
        model = solution.params
        allowed = jnp.maximum(targets.chance * state.accepted.norm, targets.goal / 4)
        no_worse = finishing & (solution.norm <= allowed)
        energy = rms(data.weights * errors(data, model)) ** 2
        pruned, cost = _prune(data, model, energy / 10)
        removable = model.active.any() & (
            cost < settings.removal_share + targets.chance**2 * energy
        )
        keep_rows = (state.number + 1 < len(decays)) | ~finishing & ~model.too_wide()
        return _AnnealState(
            start=choose(keep_rows, model, pruned),
            accepted=choose(no_worse, solution, state.accepted),
            number=state.number + 1,
            unfinished=jnp.where(finishing, no_worse & removable, jnp.isfinite(solution.norm)),
        )

    start = base.widened(data.random_rows(row_key, len(base.rows)), error_size)
    unsolved = Solution(
        base, jnp.array(jnp.inf, dtype), jnp.int32(0), jnp.bool_(False), blank_curve(dtype)
    )
    first = _AnnealState(start, unsolved, jnp.int32(0), jnp.bool_(True))
    return jax.lax.while_loop(lambda state: state.unfinished, stage, first).accepted


def _prune(
    data: ScaledData, model: _Wide, negligible: Float[Array, ""]
) -> tuple[_Wide, Float[Array, ""]]:
    """Drop one row, and go on while the model is too wide and the last cost was `negligible`."""

    def drop(state: tuple[_Wide, jax.Array, jax.Array]) -> tuple[_Wide, jax.Array, jax.Array]:
        pruned, cost = state[0].without_weakest_row(data)
        return pruned, cost, pruned.too_wide() & (cost < negligible)

    return jax.lax.while_loop(lambda state: state[2], drop, (model, negligible, jnp.bool_(True)))[
        :2
    ]
