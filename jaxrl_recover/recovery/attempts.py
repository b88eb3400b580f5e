"""The compiled core of `recover`: get an estimate, judge it, and try again where that can help."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import choose, zeros_like_result
from jaxrl_recover.recovery.family import Estimate, Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.judge import judge
from jaxrl_recover.recovery.noise import Noise, reweight, robust_deviation, tame_outliers
from jaxrl_recover.recovery.refine import family_preconditioner, fit_from_starts, refine
from jaxrl_recover.tracing import compiled

# Each search after the first sees labels cleaned with the best model so far.
_ROBUST_SEARCHES = 3


class Options(NamedTuple):
    method: str = "auto"
    noisy: bool = False
    robust: bool = False


@compiled("family", "options")
def fit_and_judge(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Any = None,
) -> Fit:
    """`recover`, on arguments that have been checked."""
    attempts = (start is not None) + (_ROBUST_SEARCHES if options.robust else 1)

    def attempt(index: Any, guess: jax.Array) -> Fit:
        fit_key, noise_key, judge_key = jax.random.split(jax.random.fold_in(key, index), 3)

        def searched() -> Estimate:
            labels = tame_outliers(y, guess) if options.robust else y
            return _search(fit_key, family, x, labels, tolerance, options)

        def warmed() -> Estimate:
            if options.noisy:  # Reweighting refines it.
                return Estimate(start, jnp.bool_(False))
            solution = refine(start, x, y, family_preconditioner(family, x))
            return Estimate(solution.params, solution.converged)

        estimate = searched() if start is None else jax.lax.cond(index == 0, warmed, searched)
        estimate, noise = _weigh(noise_key, family, estimate, x, y, options)
        return judge(judge_key, family, estimate, x, y, tolerance, noise)

    if attempts == 1:
        return attempt(0, y)

    def badness(fit: Fit) -> jax.Array:
        return robust_deviation(y - fit.model(x)) if options.robust else fit.residual

    def try_again(state: tuple[Fit, jax.Array]) -> tuple[Fit, jax.Array]:
        best, index = state
        searched_before = index > (start is not None)
        fit = attempt(index, jnp.where(searched_before, best.model(x), jnp.median(y)))
        keep_old = (index > 0) & ~fit.ok & (badness(best) <= badness(fit))
        return choose(keep_old, best, fit), index + 1

    return jax.lax.while_loop(
        lambda state: (state[1] == 0) | ~state[0].ok & (state[1] < attempts),
        try_again,
        (zeros_like_result(attempt, jnp.int32(0), y), jnp.int32(0)),
    )[0]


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
    if hasattr(family, "fit"):
        return family.fit(
            key, x, y, noisy=options.noisy, method=options.method, tolerance=tolerance
        )
    if options.method != "auto":
        raise ValueError(
            f'method must be "auto" for a family with no `fit`, got {options.method!r}'
        )
    return fit_from_starts(key, family, x, y, tolerance)
