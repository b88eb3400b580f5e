"""The methods of `recover` for a two-layer network, each put together from the stages."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl_recover._flags import read_flags
from jaxrl_recover._jax import branch, compiled
from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.model import Network, scale_output
from jaxrl_recover.networks.moments import (
    moment_estimate,
    remove_linear,
    remove_quadratic,
    stage_history,
)
from jaxrl_recover.networks.paper import algorithm_7, algorithm_8, has_moments, split_moments
from jaxrl_recover.networks.pipeline import PipelineOptions, PipelineResult, run_pipeline
from jaxrl_recover.networks.search import finish, search_network
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.whitening import already_white
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.refine import Samples, refined, relative_residual


@compiled("width", "activation", "method", "noisy", "optimizer", level=1)
def fit_by_moments(
    key: jax.Array,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    width: int,
    activation: Activation,
    method: str,
    noisy: bool,
    start: Network | None,
    optimizer: optax.GradientTransformation | None,
) -> Estimate:
    """Fit by the method "moments" or "paper", which take the inputs to be standard Gaussian."""
    scale, dim = nonzero(rms(y)), x.shape[1]
    data = NetworkData(x, y / scale, already_white(dim, x.dtype), activation)
    descends = method == "paper" and not noisy
    if method == "moments":
        network, history = moment_estimate(key, data, width, start)
    elif descends and start is not None:
        network, history = scale_output(start, 1 / scale), None
    else:
        moments, rows = split_moments(x, data.y), None if start is None else start.w
        network, span = algorithm_7(key, moments, dim, width, activation, y.dtype, rows)
        curved = remove_linear(data, data.y)
        history = stage_history(
            curved, remove_quadratic(data, x @ span, curved), rms(network(x) - data.y)
        )
    estimate = (
        refined(algorithm_8(data, network, optimizer), history)
        if descends
        else Estimate(network, None, history)
    )
    return estimate._replace(model=scale_output(estimate.model, scale))


def fit_tensor(
    key: jax.Array,
    data: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    rounds: int | None,
    warm_start: Network | None,
    start: Network | None,
    optimizer: optax.GradientTransformation | None,
) -> Estimate:
    """Fit by the pipeline alone. A `start` is refined first, and may leave it nothing to do."""
    settings = data.settings.pipeline
    options = PipelineOptions(
        width, noisy, settings.noisy_patience if noisy else settings.patience, rounds, optimizer
    )

    def whole() -> Estimate:
        best = run_pipeline(key, data, options, tolerance, preconditioner, warm_start)
        found = best.estimate
        if noisy or optimizer is not None or not found.model.is_signed:
            return found
        samples = Samples(data.x, data.y, preconditioner)
        return branch(best.converged, lambda: found, lambda: finish(found, samples))

    if start is None:
        return whole()
    once = options._replace(rounds=1)
    first = run_pipeline(key, data, once, tolerance, preconditioner, start=start)
    return _or_else(data, first, first.settled, whole, tolerance, noisy)


def fit_auto(
    key: jax.Array,
    data: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    rounds: int | None,
    warm_start: Network | None,
    quick: jax.Array | None,
) -> Estimate:
    """Fit by the pipeline wherever it applies, and by the search if that falls short.

    Noisy labels do not show whether the pipeline was right. So the search is skipped on them only
    if `quick`, when the caller will ask for it after a bad verdict.
    """
    settings = data.settings.pipeline
    count, dim = data.x.shape
    needed = width * dim * (1 if width <= settings.many_units else width)
    applies = width <= dim and count >= needed and has_moments(data.activation)
    if not applies or (noisy and quick is None):
        return search_network(key, data, width, noisy, tolerance, rounds)
    ample = noisy and count >= max(settings.ample_per_parameter * width * dim, settings.min_ample)
    options = PipelineOptions(
        width, noisy, int(not ample) if noisy else settings.patience, 1 if rounds == 1 else None
    )
    first = run_pipeline(key, data, options, tolerance, preconditioner, warm_start)
    if rounds == 1:
        return first.estimate

    def search() -> Estimate:
        later = rounds and rounds - 1
        return search_network(key, data, width, noisy, tolerance, later, first.history)

    enough = first.settled if quick is None else read_flags(first.settled) & quick
    return _or_else(data, first, enough, search, tolerance, noisy)


def _or_else(
    data: NetworkData,
    first: PipelineResult,
    enough: jax.Array,
    fallback: Callable[[], Estimate],
    tolerance: jax.Array,
    noisy: bool,
) -> Estimate:
    """Return the first estimate if it is `enough`, and else the better of it and the fallback's."""
    return branch(
        enough, lambda: first.estimate, lambda: _better(data, first, fallback(), tolerance, noisy)
    )


@compiled(level=0)
def _better(
    data: NetworkData, first: PipelineResult, second: Estimate, tolerance: jax.Array, noisy: bool
) -> Estimate:
    """Return the pipeline's estimate if it is clearly better than the fallback's, and else that."""
    error = jnp.linalg.norm(relative_residual(data.x, data.y, second.model))
    ours, theirs = (result.model.w.any(axis=1).sum(dtype=error.dtype) for result in (first, second))
    # By a margin, since the fallback has been refined further and pruned with more care.
    charge = jnp.where(noisy, data.chance_gain(len(second.model.v)) ** (ours - theirs + 0.25), 2)
    kept = (charge * first.error < error) & (error > tolerance)
    model, converged = choose(kept, first[:2], second[:2])
    return Estimate(model, converged, second.history)
