"""The paper's pipeline: moments, power iteration, decomposition and the local step.

A faint unit does not show in the labels' moments beside strong ones, and a row may come out facing
the wrong way. Both show in the residual's. So a round that falls short is followed by deflation:
the least useful unit gives way to the leading direction of the residual's second moment.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_recover._jax import branch, compiled, replace
from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import conjugate_descent, optax_descent
from jaxrl_recover.networks.model import Network, scale_output
from jaxrl_recover.networks.moments import (
    find_span,
    moment_estimate,
    remove_linear,
    signs_and_norms,
)
from jaxrl_recover.numerics.arrays import (
    choose,
    gram_inverse,
    masked,
    nonzero,
    regress,
    rms,
    unit_rows,
)
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.refine import Samples, refine
from jaxrl_recover.recovery.rounds import Round, run_rounds

_SPARE_ROUNDS = 5  # Beside one for each unit.
_NEWS = 1.1  # As a factor on the RMS error.
# A unit is redundant if the others explain all but this share of its variance.
_DISTINCT = 1e-3
_ALIGNED, _CLEARLY_ALIGNED = 0.5, 0.7  # Cosines of the residual's trend with the units to turn.
_TURNED = 0.5  # Their least share of that trend, beside the largest.
_BEYOND_CHANCE, _BEYOND_TOLERANCE = 4, 10


class Pipeline(NamedTuple):
    """Its settings.

    Attributes:
        width: The number of units.
        noisy: Whether the labels carry noise.
        patience: So many rounds in a row that find nothing new end it. With 0, a fit to noisy
            labels ends as soon as every unit is needed.
        rounds: The most rounds, or None for a few more than there are units.
        optimizer: For the local step, in place of the default.
    """

    width: int
    noisy: bool
    patience: int
    rounds: int | None = None
    optimizer: optax.GradientTransformation | None = None


class PipelineResult(NamedTuple):
    """An estimate's fields, in the labels' own units, and its relative `error`.

    It is `settled` if it has no redundant unit and matches the labels, or under noise if every
    one of its units is needed by far.
    """

    model: Network
    converged: jax.Array
    history: History
    error: jax.Array
    settled: jax.Array

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.model, self.converged, self.history)


class _Base(NamedTuple):
    """What the next round starts from."""

    network: Network
    weakest: jax.Array  # Marks the unit that gives way.
    surplus: jax.Array  # Nothing takes its place.


def run_pipeline(
    key: jax.Array,
    task: NetworkData,
    settings: Pipeline,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    hint: Network | None = None,
    start: Network | None = None,
) -> PipelineResult:
    """Return the best of the rounds.

    The first refines `start`, or else the moment estimate, with the rows of `hint` if they fit.
    """
    labels, scale, nothing = _first_estimate(key, task, settings.width, hint, start)
    task = replace(task, y=labels)
    nothing = nothing._replace(finished=cast(jax.Array, np.False_))  # So the host need not ask.

    def one_round(number: jax.Array, best: Round) -> Round:
        base = best.carried
        first = branch(number == 0, lambda: base.network, lambda: _deflate(key, number, task, base))
        solution = local_step(task, first, settings.noisy, settings.optimizer, preconditioner)
        flags = settings.noisy, settings.patience
        return _assess_units(task, number, best.found.history, solution, scale, tolerance, *flags)

    rounds = settings.rounds or settings.width + _SPARE_ROUNDS
    news = min(task.chance_gain(settings.width) ** 0.125, _NEWS) if settings.noisy else _NEWS
    return run_rounds(one_round, nothing, rounds, news)


def local_step(
    task: NetworkData,
    network: Network,
    noisy: bool,
    optimizer: optax.GradientTransformation | None,
    preconditioner: Preconditioner,
) -> Solution:
    """Refine a network. Smooth units overlap too much for anything but Levenberg-Marquardt."""
    if optimizer is not None:
        return optax_descent(task, network, optimizer)
    if network.is_signed:
        return conjugate_descent(task, network, np.bool_(noisy))
    return refine(network, Samples(task.x, task.y, preconditioner), stall=1e-5)


@compiled("width", level=1)
def _first_estimate(
    key: jax.Array, task: NetworkData, width: int, hint: Network | None, start: Network | None
) -> tuple[jax.Array, jax.Array, Round]:
    """Return the labels at unit RMS, their scale, and the first network to refine as a round."""
    scale = nonzero(rms(task.y))
    task = replace(task, y=task.y / scale)
    if start is None:
        network, history = moment_estimate(key, task, width, hint=hint)
    else:
        network, history = scale_output(start, 1 / scale), History.blank(scale.dtype)
    unknown, no = jnp.full_like(scale, jnp.inf), jnp.bool_(False)
    found = PipelineResult(network, no, history, unknown, no)
    base = _Base(network, jnp.zeros(width, bool), no)
    return task.y, scale, Round(found, unknown, unknown, no, no, jnp.int32(1), base)


@compiled(level=1)
def _deflate(key: jax.Array, number: jax.Array, task: NetworkData, base: _Base) -> Network:
    """Return the next round's start. Some rounds turn units round, if the residual calls for it."""
    network, directions = base.network, task.directions(base.network)
    errors, key = task.y - network(task.x), jax.random.fold_in(key, number)
    new = jnp.where(base.surplus, 0, find_span(key, task, remove_linear(task, errors), 1))
    replaced = signs_and_norms(task, jnp.where(base.weakest[:, None], new, directions))[0]
    act = task.activation
    if not (act.degree in (1, None) and act.hermite(1) and act.hermite(2)):
        return replaced
    # A ramp that faces the wrong way leaves a trend against its row. The other units take up so
    # much of it that regression would not turn the unit.
    dim = task.x.shape[1]
    trend = task.whitening.correlate(task.x, (errors - errors.mean())[:, None])[0, :dim]
    ramps = network.v[:, None] * task.rows(network)[:, :dim]
    against = -regress(ramps.T, trend)
    pulls = against * jnp.linalg.norm(ramps, axis=1)
    turned = (pulls > _TURNED * pulls.max()) & (against > 0)
    cosine = -unit_rows(masked(against, turned) @ ramps) @ unit_rows(trend)
    sides = jnp.where(turned, -1, 1)
    w, b = sides[:, None] * network.w, None if network.b is None else sides * network.b
    turn = jnp.where(
        number % 2 == 0, cosine > _ALIGNED, (number == 1) & (cosine > _CLEARLY_ALIGNED)
    )
    return choose(turn & ~base.surplus, replace(network, w=w, b=b), replaced)


@compiled(level=1)
def _assess_units(
    task: NetworkData,
    number: jax.Array,
    history: History,
    solution: Solution,
    scale: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
    patience: int,
) -> Round:
    network = solution.params
    width, used, z = len(network.v), network.w.any(axis=1), network.preactivations(task.x)
    units = task.activation(z)
    errors = units @ network.v - task.y + (0 if network.c is None else network.c)
    error = jnp.nan_to_num(jnp.sqrt(errors @ errors / len(errors)), nan=jnp.inf)
    matched, chance = error <= tolerance, task.chance_gain(width)

    variances, own = _own_variances(task, z, units)
    costs, by_chance = own * network.v**2, error**2 * (chance**2 - 1)
    copied = (own < _DISTINCT * variances) & isinstance(task.activation, Activation)
    if task.activation.kinked_part:
        # Two kinks can act as one, if the samples between them are too few to fix a row.
        between = (len(z) - jnp.abs(jnp.sign(z).T @ jnp.sign(z))) / 2
        copied |= jnp.sum(between < min(task.whitening.size, len(z) / 8), axis=1) > 1
    faint = jnp.where(matched, (_BEYOND_TOLERANCE * tolerance) ** 2, by_chance / 2)
    redundant = used & (copied & matched | (costs < faint)) & (matched | noisy)
    surplus = redundant.any()
    suspect = jnp.where(surplus, redundant, copied | ~used)
    weakest = jnp.argmin(jnp.where(suspect.any() & ~suspect, jnp.inf, costs))
    needed = noisy & jnp.all(~copied & (costs > _BEYOND_CHANCE * by_chance))
    settled = jnp.where(matched, ~surplus, needed)

    # A charge for each unit, so that none is kept to fit noise or round-off.
    spare = (width - used.sum()).astype(error.dtype)
    score = jnp.where(matched, tolerance / 2**spare, error / jnp.where(noisy, chance**spare, 1))
    history = history.with_stage("refinement", solution.curve)
    history = choose(number > 0, history.with_step("deflation", error), history)
    return Round(
        PipelineResult(
            scale_output(network, scale), solution.converged | matched, history, error, settled
        ),
        score,
        score,
        prevails=(number == 0) | matched & settled,
        finished=settled & (matched | (patience == 0)) | ~jnp.isfinite(scale),
        patience=jnp.maximum(patience, 1).astype(jnp.int32),
        carried=_Base(network, jnp.arange(width) == weakest, surplus),
    )


def _own_variances(
    task: NetworkData, z: jax.Array, units: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each unit's variance, and the part that the others cannot explain, facing any way."""
    activation, width = task.activation, z.shape[1]
    sided = isinstance(activation, Activation) and not activation.parity
    features = jnp.hstack([units, z**activation.degree]) if sided else units
    features = features - features.mean(axis=0)
    gram = features.T @ features / len(z)
    variances = jnp.diag(gram)[:width]
    return variances, jnp.minimum(1 / jnp.diag(gram_inverse(gram))[:width], variances)
