"""The core of `recover`: get an estimate, judge it, and try again where that can help."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import PyTree, branch, compiled, is_eager, meanwhile, replace
from jaxrl_recover.inputs import check_memory
from jaxrl_recover.numerics.arrays import (
    cast_floats,
    nonzero,
    rms,
    zero_stacks,
    zeros_like_result,
)
from jaxrl_recover.numerics.chunks import scale_rows
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model, in_stages
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.heads import Headed, Heads, stack, unheaded
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.noise import (
    NOISE_DEFAULTS,
    Noise,
    reweight,
    robust_deviation,
    shrink_outliers,
)
from jaxrl_recover.recovery.origin import Origin, centre_labels, shift_model
from jaxrl_recover.recovery.refine import (
    Samples,
    attainable,
    has_raw_offsets,
    prepare,
    refine,
    refined,
)
from jaxrl_recover.recovery.rounds import Round, run_rounds
from jaxrl_recover.recovery.verdict import NOT_SUMMED, Domain, judge_samples
from jaxrl_recover.recovery.weights import Multiplicities
from jaxrl_recover.status import Status

MAX_UNITS = 4096


@dataclasses.dataclass(frozen=True)
class RestartSettings:
    """How often a fit is tried again after a bad verdict.

    Attributes:
        max_starts: The most starts for a family that has no `fit` of its own.
        robust_searches: The most searches under the robust loss. Each after the first sees labels
            that were cleaned with the best model so far.
        weighted_searches: The most searches on noisy labels. Each after the first is weighted by
            the noise, since a faint part of the model may show only where that is low.
    """

    max_starts: int = 20
    robust_searches: int = 3
    weighted_searches: int = 3


def check_search_size(what: str, units: int, x: jax.Array | None = None) -> None:
    """Refuse a model with more units or terms than a search can hold. It tries twice as many."""
    slots, remedy = 2 * units, "Use fewer: `select` finds the least that explain the labels."
    if units > MAX_UNITS:
        raise ValueError(
            f"the limit is {MAX_UNITS:,} {what}, got {units:,}: a search would invert matrices of "
            f"{4 * slots**2 / 1e9:,.1f} GB or more. {remedy}"
        )
    if x is not None:
        needed = 2 * slots * (sum(x.shape) + slots) * x.dtype.itemsize
        work = f"a fit of {units:,} {what} to {len(x):,} samples"
        check_memory(work, needed, "Use fewer of either.", devices=jax.device_count())


class Options(NamedTuple):
    """The choices that are fixed when a fit is compiled."""

    method: str = "auto"
    noisy: bool = False
    robust: bool = False
    search_rounds: int | None = None
    reports_outliers: bool = False  # A planner wants the mean, outliers or not.
    optimizer: optax.GradientTransformation | None = None
    restarts: RestartSettings = RestartSettings()

    @property
    def refines(self) -> bool:
        """Whether the fit is refined under noise too, and so has standard errors."""
        return self.method in ("auto", "tensor")


@in_stages("options")
def fit_and_judge(
    key: jax.Array,
    family: Family,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    tolerance: jax.Array,
    options: Options,
    start: Model | None = None,
    domain: Domain | None = None,
    warm_start: Model | None = None,
    summed: ArrayLike = NOT_SUMMED,
    weights: Multiplicities | None = None,
) -> Fit:
    """Fit a family to checked samples, and judge the fit. This is the core of `recover`.

    `warm_start` is a model of similar labels, whose rows the family's `fit` may reuse. In a plan,
    each label is a sum of `summed` rewards, and the model must be right only on its `domain`.
    """
    y, origin = centre_labels(family, y, summed)
    start = None if start is None else shift_model(family, start, origin, -1)
    hooks, samples = Hooks(family), _prepare(family, x, y, options)._replace(weights=weights)
    # The paper's methods take the start themselves, unless only the verdict can tell if it fails.
    judged = options.method == "auto" or (options.refines and options.noisy)
    start, method_start = (start, None) if judged else (None, start)
    weighted = options.noisy and options.refines and hooks.homogeneity is not None
    weighted &= not hooks.linear
    searches = options.restarts.weighted_searches if weighted else 1
    if options.robust:
        searches = options.restarts.robust_searches
    first_search = int(start is not None)
    takes_quick = "quick" in _fit_parameters(family)
    may_skip_search = options.noisy and options.method == "auto" and takes_quick
    searches += may_skip_search and searches == 1

    def refine_start() -> Estimate:
        if options.noisy:  # Reweighting refines it.
            return Estimate(start, jnp.bool_(False), History.blank(y.dtype))
        return refined(refine(start, samples))

    def search_once(key: jax.Array, has_earlier_fit: jax.Array, best: Round) -> Estimate:
        seen = samples
        if options.robust:
            model = None if best.found is None else best.found.model
            seen = samples._replace(y=_cleaned(model, has_earlier_fit, x, y))
        elif weighted and best.found is not None:
            seen = Samples(*_weighted(best.carried, has_earlier_fit, x, y, hooks.homogeneity), None)
        offered = {
            "warm_start": warm_start,
            "quick": ~has_earlier_fit if may_skip_search else None,
            "start": method_start,
        }
        estimate = _search(key, family, seen, tolerance, origin, options, **offered)
        if start is not None and estimate.converged is None:
            raise ValueError(f"start needs a family that refines its models, unlike {family}")
        blank = History.blank(y.dtype)
        return estimate._replace(history=blank) if estimate.history is None else estimate

    def attempt(number: jax.Array, best: Round) -> tuple[Fit, Noise | None]:
        fit_key, noise_key, judge_key = _keys(key, number)
        search = partial(search_once, fit_key, number > first_search, best)
        with _compiling_verdict(judge_key, family, samples, tolerance, origin, options, domain):
            estimate = search() if start is None else branch(number == 0, refine_start, search)
        estimate, noise = _refine_weighted(noise_key, family, estimate, samples, options)
        case = estimate, samples, tolerance, origin, noise, domain, options.reports_outliers
        return judge_samples(judge_key, family, *case), noise

    def one_round(number: jax.Array, best: Round) -> Round:
        fit, noise = attempt(number, best)
        return _assess(fit, noise, number, x, y, options.robust)

    zero: PyTree = np.int32(0)
    unknown: PyTree = None
    nothing = Round(None, unknown, unknown, unknown, finished=zero > 0)
    if first_search + searches == 1:
        fit = attempt(zero, nothing)[0]
    else:
        if not is_eager():  # A `lax` loop must know its state's shapes beforehand.
            nothing = zeros_like_result(lambda: one_round(zero, nothing))
        fit = run_rounds(one_round, nothing, first_search + searches)
    if weights is not None:
        fit = _without_copies(fit, samples, origin)
    return replace(fit, model=shift_model(family, fit.model, origin, 1))


@compiled(level=1)
def _without_copies(fit: Fit, samples: Samples, origin: Origin) -> Fit:
    """Return the fit with its weighted residual, and with no copy among its queries."""
    x, y, _, weights = samples
    assert weights is not None
    roots = jnp.sqrt(weights.of_originals)
    labels = y + jnp.resize(origin.offsets, y.shape)
    residual = rms(roots * (fit.model(x) - y)) / nonzero(rms(roots * labels))
    return replace(fit, residual=residual, queries=weights.original.sum(dtype=jnp.int32))


def fit_outputs(
    key: jax.Array,
    family: Family,
    x: Float[Array, "n d"],
    y: Float[Array, " n *outputs"],
    tolerance: jax.Array,
    options: Options,
    start: Model | None = None,
    weights: Multiplicities | None = None,
) -> Fit:
    """Fit and judge a family with one output or with several."""
    if (outputs := Hooks(family).outputs) is None:
        # To share a program with the planners, the call must have the same form as theirs.
        named: PyTree = {} if weights is None else {"weights": weights}
        given = start, None, None, NOT_SUMMED
        return fit_and_judge(key, family, x, y, tolerance, options, *given, **named)
    start = None if start is None else Headed(start)
    weights = None if weights is None else weights.repeated(outputs)
    fit = fit_and_judge(
        key, Heads(family), *stack(x, y), tolerance, options, start, weights=weights
    )
    return replace(unheaded(fit), queries=fit.queries // outputs)


@in_stages("options")
def fit_unjudged(
    key: jax.Array,
    family: Family,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    tolerance: jax.Array,
    options: Options,
    summed: ArrayLike = NOT_SUMMED,
) -> tuple[Estimate, Noise | None]:
    """Make one attempt at a fit, for a caller that learns only later where it will be used."""
    (fit_key, noise_key), (y, origin) = _split_key(key), centre_labels(family, y, summed)
    samples = _prepare(family, x, y, options) if options.noisy else Samples(x, y, None)
    estimate = _search(fit_key, family, samples, tolerance, origin, options)
    estimate, noise = _refine_weighted(noise_key, family, estimate, samples, options)
    return Estimate(shift_model(family, estimate.model, origin, 1), estimate.converged), noise


def _compiling_verdict(
    key: jax.Array,
    family: Family,
    samples: Samples,
    tolerance: jax.Array,
    origin: Origin,
    options: Options,
    domain: Domain | None,
) -> AbstractContextManager[None]:
    """Return a context beside which another thread compiles the verdict, on a shape's first fit.

    Tracing the search leaves the other cores idle, and the verdict is a third of the compiling.
    """
    x, y, *_ = samples
    plain = is_eager() and isinstance(x, jax.Array) and len(x.devices()) == 1
    if not plain or not options.refines or next(_fit_counter(family, x.shape, x.dtype)):
        return nullcontext()

    def judge_zeros() -> Fit:
        zeros = zero_stacks(jax.eval_shape(family.init, key, x, y))
        estimate = Estimate(zeros, jax.device_put(np.True_), History.blank(y.dtype))
        return judge_samples(key, family, estimate, samples, tolerance, origin, None, domain)

    return meanwhile(judge_zeros)


@lru_cache(maxsize=1024, typed=True)
def _fit_counter(family: Family, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[int]:
    """Return a counter of the fits that were begun with this family on this shape."""
    return itertools.count()


def _prepare(family: Family, x: jax.Array, y: jax.Array, options: Options) -> Samples:
    """Return the samples, with a preconditioner unless the method neither refines nor tests."""
    judged = options.refines or (options.method == "paper" and not options.noisy)
    return prepare(family, x, y) if judged or not Hooks(family).staged else Samples(x, y, None)


@compiled(level=0)
def _keys(key: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the keys of a round's fit, noise estimate and verdict.

    Every round's verdict has the same key, so that trying again is no further chance to pass.
    """
    split = jax.vmap(lambda index: jax.random.split(jax.random.fold_in(key, index), 3))
    own, first = split(jnp.stack([number, 0 * number]))
    return own[0], own[1], first[2]


@compiled(level=0)
def _split_key(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))


@compiled(level=1)
def _cleaned(
    model: Model | None,
    has_earlier_fit: Bool[Array, ""],
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
) -> Float[Array, " n"]:
    """Return the labels with outliers drawn in to an earlier model, or else to their median."""
    guess = jnp.full_like(y, jnp.median(y))
    return shrink_outliers(
        y, guess if model is None else jnp.where(has_earlier_fit, model(x), guess)
    )


@compiled("degree", level=1)
def _weighted(
    weights: Float[Array, " n"],
    has_earlier_fit: jax.Array,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    degree: PyTree,
) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    """Return the samples scaled by their weights, which for a homogeneous family weights them."""
    roots = jnp.sqrt(jnp.where(has_earlier_fit, weights, 1))
    return scale_rows(x, roots ** (1 / degree)), y * roots


@compiled("robust", level=1)
def _assess(
    fit: Fit, noise: Noise | None, number: jax.Array, x: jax.Array, y: jax.Array, robust: bool
) -> Round:
    """Return a judged fit as a round, which ends the attempts if the fit is `ok`."""
    error = robust_deviation(y - fit.model(x)) if robust else fit.residual
    return Round(
        fit,
        error,
        score=jnp.nan_to_num(error, nan=jnp.inf),
        overrides=fit.ok | (number == 0),
        finished=fit.ok | (fit.status == int(Status.UNREFINED)),
        carried=jnp.ones_like(y) if noise is None else noise.weights,
    )


def _refine_weighted(
    key: jax.Array, family: Family, estimate: Estimate, samples: Samples, options: Options
) -> tuple[Estimate, Noise | None]:
    """Refine an estimate under the estimated noise or the given weights, if there are any."""
    if estimate.converged is None:
        return estimate, None
    if options.noisy:
        return reweight(key, family, estimate, samples, options.robust, NOISE_DEFAULTS)
    if samples.weights is None:
        return estimate, None
    # Weights matter to exact labels only if these cannot be matched.
    solution = refine(estimate.model, samples, samples.weights.of_originals, stall=1e-12)
    return Estimate(solution.params, solution.converged, estimate.history), None


def _search(
    key: jax.Array,
    family: Family,
    samples: Samples,
    tolerance: jax.Array,
    origin: Origin,
    options: Options,
    **offered: PyTree,
) -> Estimate:
    """Return an estimate from the family's own `fit`, or else from many refined starts.

    `offered` holds optional arguments of `fit`, of which it is given those that it names.
    """
    restarts = options.restarts
    # What a search cut short leaves unexplained could pass for noise.
    rounds = None if options.noisy else options.search_rounds
    x, y, preconditioner, _ = samples
    if has_raw_offsets(family) and not options.noisy:
        tolerance = attainable(tolerance, x)
    tolerance = _allowance(origin, tolerance)
    if (fit := Hooks(family).fit) is not None:
        offered |= {"search_rounds": rounds, "preconditioner": preconditioner}
        offered["optimizer"], taken = options.optimizer, _fit_parameters(family)
        for name in {"start", "optimizer"} - taken:
            if offered.get(name) is not None:
                raise ValueError(f"{family} takes no {name} with method={options.method!r}")
        extras = {
            name: value for name, value in offered.items() if value is not None and name in taken
        }
        return fit(
            key, x, y, noisy=options.noisy, method=options.method, tolerance=tolerance, **extras
        )
    if options.method != "auto":
        raise ValueError(
            f'method must be "auto" for a family with no `fit`, got {options.method!r}'
        )
    samples = prepare(family, x, y) if preconditioner is None else samples
    return _fit_from_starts(
        key, family, samples, tolerance, min(restarts.max_starts, rounds or restarts.max_starts)
    )


_allowance = compiled(level=0)(Origin.allowance)


def takes_warm_start(family: Family) -> bool:
    """Return whether the family's `fit` can use a `warm_start`."""
    return "warm_start" in _fit_parameters(family)


@lru_cache(maxsize=64, typed=True)
def _fit_parameters(family: Family) -> frozenset[str]:
    """Return the names of the parameters of the family's `fit`."""
    fit = Hooks(family).fit
    return frozenset(() if fit is None else inspect.signature(fit).parameters)


@compiled("family", "starts", level=1)
def _fit_from_starts(
    key: jax.Array, family: Family, samples: Samples, tolerance: jax.Array, starts: int
) -> Estimate:
    """Refine `family.init` from new keys until the labels are matched, and keep the best."""
    x, y, *_ = samples
    first = family.init(key, x, y)
    if not callable(first) or jax.tree_util.all_leaves([first]):
        raise TypeError(f"family.init must return a callable pytree, got {type(first).__name__}")
    if (shape := jnp.shape(first(x))) != y.shape:
        raise ValueError(f"family.init's model must map inputs {x.shape} to {y.shape}, got {shape}")

    def outcome(estimate: Estimate, norm: jax.Array) -> Round:
        return Round(estimate, norm, norm, jnp.bool_(False), norm <= tolerance)

    def one_round(number: jax.Array, _: Round) -> Round:
        # In the first model's structure, since `init` may wrap a new function each time.
        leaves = jax.tree.leaves(family.init(jax.random.fold_in(key, number), x, y))
        start = jax.tree.unflatten(jax.tree.structure(first), leaves)
        solution = refine(cast_floats(start, y.dtype), samples)
        return outcome(refined(solution), solution.norm)

    unrefined = Estimate(cast_floats(first, y.dtype), jnp.bool_(False), History.blank(y.dtype))
    nothing = outcome(unrefined, jnp.array(jnp.inf, y.dtype))
    return run_rounds(one_round, nothing, starts)
