"""The paper's pipeline: moments, power iteration, decomposition and the local step.

A faint unit does not show in the labels' moments beside strong ones, and a row may come out with
the wrong sign. Both show in the residual's. So a round that falls short is followed by deflation:
the least useful unit gives way to the leading direction of the residual's second moment.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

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


class PipelineOptions(NamedTuple):
    """What one run of the pipeline is asked to do.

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
    converged: Bool[Array, ""]
    history: History
    error: Float[Array, ""]
    settled: Bool[Array, ""]

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.model, self.converged, self.history)


class _DeflationStart(NamedTuple):
    """What the next round starts from."""

    network: Network
    weakest: Bool[Array, " k"]  # Marks the unit that gives way.
    surplus: Bool[Array, ""]  # Nothing takes its place.


def run_pipeline(
    key: jax.Array,
    data: NetworkData,
    options: PipelineOptions,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    warm_start: Network | None = None,
    start: Network | None = None,
) -> PipelineResult:
    """Run the pipeline and its rounds of deflation, and return the best round's network.

    The first round refines `start`, or else the moment estimate. That estimate takes the rows of
    `warm_start` if they explain the labels better.
    """
    settings = data.settings.pipeline
    labels, scale, nothing = _first_estimate(key, data, options.width, warm_start, start)
    data = replace(data, y=labels)
    nothing = nothing._replace(finished=cast(jax.Array, np.False_))  # So the host need not ask.

    def one_round(number: jax.Array, best: Round) -> Round:
        base = best.carried
        first = branch(number == 0, lambda: base.network, lambda: _deflate(key, number, data, base))
        solution = local_step(data, first, options.noisy, options.optimizer, preconditioner)
        flags = options.noisy, options.patience
        return _assess_units(data, number, best.found.history, solution, scale, tolerance, *flags)

    rounds = options.rounds or options.width + settings.extra_rounds
    min_gain = settings.min_gain
    if options.noisy:
        min_gain = min(data.chance_gain(options.width) ** 0.125, min_gain)
    return run_rounds(one_round, nothing, rounds, min_gain)


def local_step(
    data: NetworkData,
    network: Network,
    noisy: bool,
    optimizer: optax.GradientTransformation | None,
    preconditioner: Preconditioner,
) -> Solution:
    """Refine a network. Smooth units overlap too much for anything but Levenberg-Marquardt."""
    if optimizer is not None:
        return optax_descent(data, network, optimizer)
    if network.is_signed:
        return conjugate_descent(data, network, np.bool_(noisy))
    return refine(network, Samples(data.x, data.y, preconditioner), stall=1e-5)


@compiled("width", level=1)
def _first_estimate(
    key: jax.Array, data: NetworkData, width: int, warm_start: Network | None, start: Network | None
) -> tuple[Float[Array, " n"], Float[Array, ""], Round]:
    """Return the labels at unit RMS, their scale, and the first network to refine as a round."""
    scale = nonzero(rms(data.y))
    data = replace(data, y=data.y / scale)
    if start is None:
        network, history = moment_estimate(key, data, width, warm_start=warm_start)
    else:
        network, history = scale_output(start, 1 / scale), History.blank(scale.dtype)
    unknown, no = jnp.full_like(scale, jnp.inf), jnp.bool_(False)
    found = PipelineResult(network, no, history, unknown, no)
    base = _DeflationStart(network, jnp.zeros(width, bool), no)
    return data.y, scale, Round(found, unknown, unknown, no, no, jnp.int32(1), base)


@compiled(level=1)
def _deflate(
    key: jax.Array, number: jax.Array, data: NetworkData, base: _DeflationStart
) -> Network:
    """Return the next round's start, in which the weakest unit is replaced or some are flipped."""
    settings = data.settings.pipeline
    network, directions = base.network, data.directions(base.network)
    errors, key = data.y - network(data.x), jax.random.fold_in(key, number)
    new = jnp.where(base.surplus, 0, find_span(key, data, remove_linear(data, errors), 1))
    replaced = signs_and_norms(data, jnp.where(base.weakest[:, None], new, directions))[0]
    act = data.activation
    if not (act.degree in (1, None) and act.hermite(1) and act.hermite(2)):
        return replaced
    # A ramp with the wrong sign leaves a trend against its row. The other units take up so
    # much of it that regression would not flip the unit.
    dim = data.x.shape[1]
    trend = data.whitening.correlate(data.x, (errors - errors.mean())[:, None])[0, :dim]
    ramps = network.v[:, None] * data.rows(network)[:, :dim]
    against = -regress(ramps.T, trend)
    pulls = against * jnp.linalg.norm(ramps, axis=1)
    flipped = (pulls > settings.flip_share * pulls.max()) & (against > 0)
    cosine = -unit_rows(masked(against, flipped) @ ramps) @ unit_rows(trend)
    signs = jnp.where(flipped, -1, 1)
    w, b = signs[:, None] * network.w, None if network.b is None else signs * network.b
    flip = jnp.where(
        number % 2 == 0,
        cosine > settings.flip_cosine,
        (number == 1) & (cosine > settings.first_flip_cosine),
    )
    return choose(flip & ~base.surplus, replace(network, w=w, b=b), replaced)


@compiled(level=1)
def _assess_units(
    data: NetworkData,
    number: jax.Array,
    history: History,
    solution: Solution,
    scale: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
    patience: int,
) -> Round:
    """Return a round's outcome: its error, whether every unit is needed, and which is weakest."""
    settings = data.settings.pipeline
    network = solution.params
    width, used, z = len(network.v), network.w.any(axis=1), network.preactivations(data.x)
    units = data.activation(z)
    errors = units @ network.v - data.y + (0 if network.c is None else network.c)
    error = jnp.nan_to_num(jnp.sqrt(errors @ errors / len(errors)), nan=jnp.inf)
    matched, chance = error <= tolerance, data.chance_gain(width)

    variances, own = _own_variances(data, z, units)
    costs, by_chance = own * network.v**2, error**2 * (chance**2 - 1)
    homogeneous = isinstance(data.activation, Activation)
    duplicate = (own < settings.duplicate_share * variances) & homogeneous
    if data.activation.kinked_part:
        # Two kinks can act as one, if the samples between them are too few to fix a row.
        between = (len(z) - jnp.abs(jnp.sign(z).T @ jnp.sign(z))) / 2
        duplicate |= jnp.sum(between < min(data.whitening.size, len(z) / 8), axis=1) > 1
    faint = jnp.where(matched, (settings.tolerance_margin * tolerance) ** 2, by_chance / 2)
    redundant = used & (duplicate & matched | (costs < faint)) & (matched | noisy)
    surplus = redundant.any()
    suspect = jnp.where(surplus, redundant, duplicate | ~used)
    weakest = jnp.argmin(jnp.where(suspect.any() & ~suspect, jnp.inf, costs))
    needed = noisy & jnp.all(~duplicate & (costs > settings.noise_margin * by_chance))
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
        overrides=(number == 0) | matched & settled,
        finished=settled & (matched | (patience == 0)) | ~jnp.isfinite(scale),
        patience=jnp.maximum(patience, 1).astype(jnp.int32),
        carried=_DeflationStart(network, jnp.arange(width) == weakest, surplus),
    )


def _own_variances(
    data: NetworkData, z: Float[Array, "n k"], units: Float[Array, "n k"]
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """Return each unit's variance, and the part that the others cannot explain with any signs."""
    activation, width = data.activation, z.shape[1]
    has_sign = isinstance(activation, Activation) and not activation.parity
    features = jnp.hstack([units, z**activation.degree]) if has_sign else units
    features = features - features.mean(axis=0)
    gram = features.T @ features / len(z)
    variances = jnp.diag(gram)[:width]
    return variances, jnp.minimum(1 / jnp.diag(gram_inverse(gram))[:width], variances)
