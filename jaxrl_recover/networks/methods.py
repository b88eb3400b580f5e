"""The methods of `recover` for a two-layer network, each put together from the stages."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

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
from jaxrl_recover.networks.pipeline import Pipeline, PipelineResult, run_pipeline
from jaxrl_recover.networks.search import finish, search_network
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.whitening import already_white
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.refine import Samples, refined, relative_residual

_PATIENCE, _NOISY_PATIENCE = 3, 2
_MANY_UNITS = 16  # With more, the pipeline is worth trying only from d k^2 samples.
# With so many noisy labels for each parameter, and in all, the verdict would see a missed unit.
_AMPLE, _LEAST_AMPLE = 64, 4096


@compiled("width", "activation", "method", "noisy", "optimizer", level=1)
def fit_by_moments(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    width: int,
    activation: Activation,
    method: str,
    noisy: bool,
    start: Network | None,
    optimizer: optax.GradientTransformation | None,
) -> Estimate:
    """The methods "moments" and "paper", which take the inputs to be standard Gaussian."""
    scale, dim = nonzero(rms(y)), x.shape[1]
    task, descends = (
        NetworkData(x, y / scale, already_white(dim, x.dtype), activation),
        method == "paper" and not noisy,
    )
    if method == "moments":
        network, history = moment_estimate(key, task, width, start)
    elif descends and start is not None:
        network, history = scale_output(start, 1 / scale), None
    else:
        moments, rows = split_moments(x, task.y), None if start is None else start.w
        network, span = algorithm_7(key, moments, dim, width, activation, y.dtype, rows)
        curved = remove_linear(task, task.y)
        history = stage_history(
            curved, remove_quadratic(x @ span, curved), rms(network(x) - task.y)
        )
    estimate = (
        refined(algorithm_8(task, network, optimizer), history)
        if descends
        else Estimate(network, None, history)
    )
    return estimate._replace(model=scale_output(estimate.model, scale))


def fit_tensor(
    key: jax.Array,
    task: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    rounds: int | None,
    hint: Network | None,
    start: Network | None,
    optimizer: optax.GradientTransformation | None,
) -> Estimate:
    """The pipeline alone. A `start` is refined first, and may leave it nothing to do."""
    settings = Pipeline(width, noisy, _NOISY_PATIENCE if noisy else _PATIENCE, rounds, optimizer)

    def whole() -> Estimate:
        best = run_pipeline(key, task, settings, tolerance, preconditioner, hint)
        found = best.estimate
        if noisy or optimizer is not None or not found.model.is_signed:
            return found
        samples = Samples(task.x, task.y, preconditioner)
        return branch(best.converged, lambda: found, lambda: finish(found, samples))

    if start is None:
        return whole()
    once = settings._replace(rounds=1)
    first = run_pipeline(key, task, once, tolerance, preconditioner, start=start)
    return _or_else(task, first, first.settled, whole, tolerance, noisy)


def fit_auto(
    key: jax.Array,
    task: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    preconditioner: Preconditioner,
    rounds: int | None,
    hint: Network | None,
    hurry: jax.Array | None,
) -> Estimate:
    """The pipeline is the first round wherever it applies, and the search has the others.

    Noisy labels do not show whether it was right, so they need `hurry`: the verdict has the say.
    """
    count, dim = task.x.shape
    needed = width * dim * (1 if width <= _MANY_UNITS else width)
    applies = width <= dim and count >= needed and has_moments(task.activation)
    if not applies or (noisy and hurry is None):
        return search_network(key, task, width, noisy, tolerance, rounds)
    ample = noisy and count >= max(_AMPLE * width * dim, _LEAST_AMPLE)
    settings = Pipeline(
        width, noisy, int(not ample) if noisy else _PATIENCE, 1 if rounds == 1 else None
    )
    first = run_pipeline(key, task, settings, tolerance, preconditioner, hint)
    if rounds == 1:
        return first.estimate

    def search() -> Estimate:
        later = rounds and rounds - 1
        return search_network(key, task, width, noisy, tolerance, later, first.history)

    enough = first.settled if hurry is None else read_flags(first.settled) & hurry
    return _or_else(task, first, enough, search, tolerance, noisy)


def _or_else(
    task: NetworkData,
    first: PipelineResult,
    enough: jax.Array,
    fallback: Callable[[], Estimate],
    tolerance: jax.Array,
    noisy: bool,
) -> Estimate:
    """Return the first estimate if it is `enough`, and else the better of it and the fallback's."""
    return branch(
        enough, lambda: first.estimate, lambda: _better(task, first, fallback(), tolerance, noisy)
    )


@compiled(level=0)
def _better(
    task: NetworkData, first: PipelineResult, second: Estimate, tolerance: jax.Array, noisy: bool
) -> Estimate:
    error = jnp.linalg.norm(relative_residual(task.x, task.y, second.model))
    ours, theirs = (it.model.w.any(axis=1).sum(dtype=error.dtype) for it in (first, second))
    # By a margin, since the fallback has been refined further and pruned with more care.
    charge = jnp.where(noisy, task.chance_gain(len(second.model.v)) ** (ours - theirs + 0.25), 2)
    kept = (charge * first.error < error) & (error > tolerance)
    model, converged = choose(kept, first[:2], second[:2])
    return Estimate(model, converged, second.history)
