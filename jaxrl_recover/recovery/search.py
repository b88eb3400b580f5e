"""The compiled core of `recover`: get an estimate, judge it, and try again where that can help."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import choose, zeros_like_result
from jaxrl_recover.numerics.chunks import scale_rows
from jaxrl_recover.recovery.family import Estimate, Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.noise import Noise, reweight, robust_deviation, tame_outliers
from jaxrl_recover.recovery.refine import family_preconditioner, fit_from_starts, refine
from jaxrl_recover.recovery.verdict import Domain, judge
from jaxrl_recover.status import Status

# Each search after the first sees labels cleaned with the best model so far.
_ROBUST_SEARCHES = 3
# Likewise, but weighted by the noise: a faint part of the model may show only where that is low.
_WEIGHTED_SEARCHES = 3


class Options(NamedTuple):
    method: str = "auto"
    noisy: bool = False
    robust: bool = False
    search_rounds: int | None = None


class _Tries(NamedTuple):
    best: Fit
    weights: jax.Array  # Of the samples, in the last try.
    done: jax.Array


@compiled("family", "options")
def fit_and_judge(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Any = None,
    domain: Domain | None = None,
) -> Fit:
    """`recover`, on arguments that have been checked."""
    degree = getattr(family, "homogeneity", None)
    weighted = options.noisy and options.method == "auto" and degree is not None
    weighted &= not getattr(family, "linear", False)
    searches = _ROBUST_SEARCHES if options.robust else _WEIGHTED_SEARCHES if weighted else 1
    attempts = (start is not None) + searches

    # One key for every verdict, so that trying again is no further chance to pass.
    judge_key = jax.random.split(jax.random.fold_in(key, 0), 3)[2]

    def attempt(index: Any, guess: jax.Array, weights: jax.Array) -> tuple[Fit, jax.Array]:
        fit_key, noise_key, _ = jax.random.split(jax.random.fold_in(key, index), 3)

        def searched() -> Estimate:
            inputs, labels = x, tame_outliers(y, guess) if options.robust else y
            if degree and weighted and not options.robust:
                # For a homogeneous family, scaling a sample is the same as weighting it.
                roots = jnp.sqrt(weights)
                inputs, labels = scale_rows(x, roots ** (1 / degree)), labels * roots
            return _search(fit_key, family, inputs, labels, tolerance, options)

        def warmed() -> Estimate:
            if options.noisy:  # Reweighting refines it.
                return Estimate(start, jnp.bool_(False))
            solution = refine(start, x, y, family_preconditioner(family, x))
            return Estimate(solution.params, solution.converged)

        def searched_instead() -> Estimate:
            if (estimate := searched()).converged is None:
                raise ValueError(f"start needs a family that refines its models, unlike {family}")
            return estimate

        if start is None:
            estimate = searched()
        else:
            estimate = jax.lax.cond(index == 0, warmed, searched_instead)
        estimate, noise = _weigh(noise_key, family, estimate, x, y, options)
        fit = judge(judge_key, family, estimate, x, y, tolerance, noise, domain)
        return fit, weights if noise is None else noise.weights

    even = jnp.ones_like(y)
    if attempts == 1:
        return attempt(0, y, even)[0]

    def badness(fit: Fit) -> jax.Array:
        return robust_deviation(y - fit.model(x)) if options.robust else fit.residual

    def try_again(state: _Tries) -> _Tries:
        best, weights, index = state
        first_guess = jnp.full_like(y, jnp.median(y))
        hints = choose(index > (start is not None), (best.model(x), weights), (first_guess, even))
        fit, weights = attempt(index, *hints)
        keep_old = (
            (index > 0) & ~fit.ok & (badness(best) <= jnp.nan_to_num(badness(fit), nan=jnp.inf))
        )
        return _Tries(choose(keep_old, best, fit), weights, index + 1)

    def unfinished(state: _Tries) -> jax.Array:
        failed = ~state.best.ok & (state.best.status != int(Status.UNREFINED))
        return (state.done == 0) | failed & (state.done < attempts)

    return jax.lax.while_loop(
        unfinished,
        try_again,
        _Tries(*zeros_like_result(attempt, jnp.int32(0), y, even), jnp.int32(0)),
    ).best


def fit_unjudged(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
) -> tuple[Estimate, Noise | None]:
    """One attempt, for a caller that learns only later where the model will be used."""
    fit_key, noise_key = jax.random.split(key)
    estimate = _search(fit_key, family, x, y, tolerance, options)
    return _weigh(noise_key, family, estimate, x, y, options)


def _weigh(
    key: jax.Array, family: Family, estimate: Estimate, x: jax.Array, y: jax.Array, options: Options
) -> tuple[Estimate, Noise | None]:
    if not options.noisy or estimate.converged is None:
        return estimate, None
    return reweight(key, family, estimate.model, x, y, options.robust)


def _search(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
) -> Estimate:
    # What a search cut short leaves unexplained could pass for noise.
    rounds = None if options.noisy else options.search_rounds
    if hasattr(family, "fit"):
        limited = rounds and "search_rounds" in inspect.signature(family.fit).parameters
        limit = {"search_rounds": rounds} if limited else {}
        return family.fit(
            key, x, y, noisy=options.noisy, method=options.method, tolerance=tolerance, **limit
        )
    if options.method != "auto":
        raise ValueError(
            f'method must be "auto" for a family with no `fit`, got {options.method!r}'
        )
    return fit_from_starts(key, family, x, y, tolerance, rounds)
