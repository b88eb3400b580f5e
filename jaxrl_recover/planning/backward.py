"""A plan's stages in the backward loop of Algorithms 1 to 6.

Labels are compiled for the simulator. The fit and the store see none of its code, so they are
compiled for their shapes alone, and the fit is the one that `recover` uses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import branch, compiled, loop, replace
from jaxrl_recover.actions import Unbounded
from jaxrl_recover.extraction.extract import blank_model, extract_and_check
from jaxrl_recover.mdp.backward import Stages
from jaxrl_recover.mdp.simulator import Simulator, find_signature
from jaxrl_recover.numerics.arrays import Tree, flatten_floats, is_float, rms, take, zero_stacks
from jaxrl_recover.planning.labels import (
    KEPT_TRAJECTORIES,
    LabelTrajectories,
    LevelFlags,
    LevelSamples,
    Witness,
    add_visits,
)
from jaxrl_recover.planning.policy import Families, GreedyPolicy, best_action
from jaxrl_recover.planning.samplers import ChosenQueries, Sampling, sample_level
from jaxrl_recover.planning.settings import (
    CheckTuning,
    PlanSettings,
    SamplerTuning,
    compiled_for_size,
)
from jaxrl_recover.planning.support import broad_domain, producible_domain
from jaxrl_recover.recovery.family import Estimate, Model
from jaxrl_recover.recovery.fit import Fit, published
from jaxrl_recover.recovery.heads import Heads
from jaxrl_recover.recovery.noise import Noise, draw_effects, label_responses
from jaxrl_recover.recovery.search import Options, fit_and_judge, fit_unjudged, takes_warm_start
from jaxrl_recover.recovery.verdict import NOT_SUMMED, Domain, default_tolerance
from jaxrl_recover.status import Status


class OnlineEstimate(NamedTuple):
    """An online level's estimate. It is judged once the earlier levels show where it is used."""

    estimate: Estimate
    noise: Noise | None
    x: Float[Array, "*levels n d"]
    y: Float[Array, "*levels n"]

    @property
    def model(self) -> Model:
        return self.estimate.model


class PlannedLevels(NamedTuple):
    """All that the planned levels have produced, stacked by level. Checkpoints hold these names."""

    fits: tuple[Any, ...]  # For each family, a stack of `Fit`, or online of `OnlineEstimate`.
    record: LevelFlags
    steps: Int[Array, " horizon"]
    witnesses: Witness
    visited: LabelTrajectories | None  # Only an online plan has them.

    @property
    def models(self) -> tuple[Model, ...]:
        return tuple(stack.model for stack in self.fits)


def blank_levels(sim: Simulator, settings: PlanSettings) -> PlannedLevels:
    """Return the state of a plan with no level planned.

    This traces each family's fit, so a family that refuses its size does so before any work.
    """
    signature, struct = find_signature(sim, settings.dtype), jax.ShapeDtypeStruct
    number, count, flag = (struct((), dtype) for dtype in (settings.dtype, np.int32, bool))

    def fit_shapes(index: int) -> Fit | OnlineEstimate:
        family, size = settings.families[index], settings.samples[index]
        if settings.design == "chosen":
            model = jax.eval_shape(lambda: blank_model(family, sim.dim, settings.dtype))
            return Fit(model, count, number, count)  # type: ignore[arg-type]
        x, y = struct((size, sim.dim), settings.dtype), struct((size,), settings.dtype)
        key = jax.eval_shape(jax.random.key, 0)
        return _traced_fit.eval_shape(_fitting(sim, settings, index), key, x, y)

    point = struct((sim.dim,), settings.dtype)
    witness = Witness(jax.tree.leaves(signature.state), signature.action, point)  # type: ignore[arg-type]
    visit = LabelTrajectories(signature.state, flag, number) if settings.prefix else None  # type: ignore[arg-type]
    shapes = tuple(map(fit_shapes, range(len(settings.families)))), count, witness
    fits, steps, witnesses = zero_stacks(shapes, sim.horizon)
    record = LevelFlags(*(jax.device_put(np.ones(sim.horizon, bool)) for _ in LevelFlags._fields))
    visited = zero_stacks(visit, sim.horizon, KEPT_TRAJECTORIES)
    return PlannedLevels(fits, record, steps, witnesses, visited)


def set_level(stacks: Tree, h: Int[Array, ""], level: Tree) -> Tree:
    """Return the stacks with `level` in place of their entry h."""
    return jax.tree.map(lambda stack, leaf: stack.at[h].set(leaf), stacks, level)


class _LabelledLevel(NamedTuple):
    """One level's samples, and what else its fit and its store need."""

    samples: LevelSamples
    domain: Domain | None
    visited: LabelTrajectories | None
    fit_key: Array
    check_key: Array


class _LevelFit(NamedTuple):
    fit: Any  # A `Fit`, or online an `OnlineEstimate`.
    steps: Int[Array, ""]


def random_stages(
    key: Array, blank: GreedyPolicy, settings: PlanSettings, index: int
) -> Stages[PlannedLevels]:
    """Return the stages that plan, from random queries, every level of the family at `index`.

    `blank` is the policy with no level planned.
    """
    sim, family, tuning = blank.sim, settings.families[index], settings.tuning
    sampling = _sampling(settings, index)
    # A linear fit to probes may be judged on only the inputs that the simulator can produce.
    with_domain = sim.probe is not None and getattr(family, "linear", False)
    small = tuning.is_small(sim, sampling.size * sim.horizon * settings.max_label_steps)
    label_level = compiled_for_size(small, _label, "sampling", "with_domain")

    def label(state: PlannedLevels, h: Array) -> _LabelledLevel:
        policy = replace(blank, models=state.models)
        return label_level(key, policy, h, state.record, state.visited, sampling, with_domain)

    def fit(state: PlannedLevels, h: Array, data: _LabelledLevel) -> _LevelFit:
        (x, labels, _), stack = data.samples, state.fits[index]
        start = _warm_start(stack, h) if takes_warm_start(family) and not sampling.prefix else None
        fitting, summed = _fitting(sim, settings, index), np.int32(sim.horizon) - h
        fit_on = partial(_fit, fitting, data.fit_key, x, labels.values, start, summed=summed)
        if data.domain is None:
            return _LevelFit(fit_on(None), labels.steps)
        return _fit_on_support(fit_on, blank, h, data, fit_at(stack, h), tuning.sampler)

    def store(
        state: PlannedLevels, h: Array, data: _LabelledLevel, fitted: _LevelFit
    ) -> PlannedLevels:
        (x, labels, witness), (fit, steps), key = data.samples, fitted, data.check_key
        if labels.successors is not None and fit.uncertainty is not None:
            fit = _inherit_errors(
                blank.without_functions(), state.fits, h, index, fit, data.samples
            )
        state = state._replace(record=labels.record, visited=data.visited)
        if isinstance(sim.actions, Unbounded):
            changes = _bootstrap(
                key, Families([family]), fit.model, x, labels.values, tuning.checks
            )
            state = _test_maximum(key, blank, h, state, index, fit, changes, witness)
        return _store(state, h, index, fit, steps, witness)

    return Stages(label, fit, store)


def chosen_stages(
    key: Array, blank: GreedyPolicy, settings: PlanSettings, index: int
) -> Stages[PlannedLevels]:
    """Return the stages that plan, from chosen queries, every level of the family at `index`.

    They run only on the host, since labels are drawn as the fit asks for them.
    """

    def label(state: PlannedLevels, h: Array) -> ChosenQueries:
        policy = replace(blank, models=state.models)
        return ChosenQueries(key, policy, h, state.record, _sampling(settings, index))

    def fit(state: PlannedLevels, h: Array, data: ChosenQueries) -> Fit:
        return extract_and_check(data.fit_key, settings.families[index], data.oracle)

    def store(state: PlannedLevels, h: Array, data: ChosenQueries, fit: Fit) -> PlannedLevels:
        sampled = data.record.sampled.at[h].set(data.steps > 0 or data.oracle.queries == 0)
        state = state._replace(record=data.record._replace(sampled=sampled))
        witness = data.witness()
        if isinstance(blank.sim.actions, Unbounded):
            changes = _jitter(data.check_key, fit, settings.tuning.checks)
            state = _test_maximum(data.check_key, blank, h, state, index, fit, changes, witness)
        return _store(state, h, index, fit, cast(Array, np.int32(data.steps)), witness)

    return Stages(label, fit, store)


def _sampling(settings: PlanSettings, index: int) -> Sampling:
    family = settings.families[index]
    return Sampling(
        settings.samples[index],
        getattr(family, "homogeneity", None),
        settings.labels,
        settings.prefix,
        isinstance(family, Heads),
        settings.tuning.sampler,
    )


def level_samples(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    record: LevelFlags,
    settings: PlanSettings,
    index: int,
) -> LevelSamples:
    """Return the samples that `random_stages` fits level h to, under the family at `index`."""
    return sample_level(_level_keys(key, h)[0], policy, h, record, _sampling(settings, index))


def _level_keys(key: Array, h: Int[Array, ""]) -> Array:
    return jax.random.split(jax.random.fold_in(key, h), 4)


def _label(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    record: LevelFlags,
    visited: LabelTrajectories | None,
    sampling: Sampling,
    with_domain: bool,
) -> _LabelledLevel:
    """Draw and label level h's samples, and add their trajectories to any `visited`."""
    label_key, fit_key, domain_key, check_key = _level_keys(key, h)
    data = sample_level(label_key, policy, h, record, sampling)
    if visited is not None:
        assert data.labels.trajectories is not None
        visited = add_visits(visited, data.labels.trajectories, h)
    domain = broad_domain(domain_key, policy, h, data.x, sampling.tuning) if with_domain else None
    data = data._replace(labels=data.labels._replace(trajectories=None))
    return _LabelledLevel(data, domain, visited, fit_key, check_key)


class _Fitting(NamedTuple):
    """All that a level's fit takes from the settings."""

    family: Families  # It holds just the one.
    options: Options
    judged: bool
    traced: bool


def _fitting(sim: Simulator, settings: PlanSettings, index: int) -> _Fitting:
    options = Options(settings.method, sim.stochastic, search_rounds=settings.search_rounds)
    family = Families([settings.families[index]])
    return _Fitting(family, options, settings.prefix is None, settings.traced)


def _fit(
    fitting: _Fitting,
    key: Array,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    warm_start: Model | None = None,
    domain: Domain | None = None,
    summed: ArrayLike = NOT_SUMMED,
) -> Fit | OnlineEstimate:
    """Fit one level, whose labels are each a sum of `summed` rewards."""
    (family,), options, judged, traced = fitting
    tolerance = cast(Array, np.asarray(default_tolerance(y.dtype), y.dtype))
    if judged:
        fit = fit_and_judge(key, family, x, y, tolerance, options, None, domain, warm_start, summed)
        return replace(fit if traced else published(fit), history=None)
    estimate, noise = fit_unjudged(key, family, x, y, tolerance, options, summed)
    if noise is not None and not traced:
        noise = noise._replace(strata=None)
    return OnlineEstimate(estimate, noise, x, y)


_traced_fit = jax.jit(_fit, static_argnames="fitting")  # Never compiled: it remembers the shapes.


def _fit_on_support(
    fit_on: Callable[[Domain], Fit | OnlineEstimate],
    policy: GreedyPolicy,
    h: Int[Array, ""],
    data: _LabelledLevel,
    blank: Fit,
    tuning: SamplerTuning,
) -> _LevelFit:
    """Fit a level. If that leaves Q open somewhere, judge it again on inputs that can occur."""
    (x, labels, _), broad = data.samples, cast(Domain, data.domain)

    def narrow() -> tuple[Domain, Array]:
        domain, steps = producible_domain(data.check_key, policy, h, x, len(broad.inputs), tuning)
        return domain, labels.steps + steps

    def attempt(carry: tuple[_LevelFit, Array]) -> tuple[_LevelFit, Array]:
        domain, steps = branch(carry[1] == 0, lambda: (broad, labels.steps), narrow)
        return _LevelFit(fit_on(domain), steps), carry[1] + 1

    def unfinished(carry: tuple[_LevelFit, Array]) -> Array:
        return _needs_attempt(carry[1], carry[0].fit.status, labels.record.sampled, h)

    # One loop makes both attempts, so that under `jit` the fit is compiled once.
    return loop(unfinished, attempt, (_LevelFit(blank, labels.steps), cast(Array, np.int32(0))))[0]


@compiled(level=0)
def _needs_attempt(
    done: Int[Array, ""],
    status: Int[Array, ""],
    sampled: Bool[Array, " horizon"],
    h: Int[Array, ""],
) -> Bool[Array, ""]:
    return (done == 0) | (done == 1) & sampled[h] & (status == int(Status.UNDERDETERMINED))


@compiled(level=0)
def fit_at(stack: Fit, h: Int[ArrayLike, ""]) -> Fit:
    """Return level h of a stack of fits."""
    return take(stack, h)


@compiled(level=0)
def _warm_start(stack: Fit, h: Int[Array, ""]) -> Model:
    """Return level h's model from an earlier round if there was one, and else the next level's."""
    following = jnp.minimum(h + 1, len(stack.queries) - 1)
    return take(stack.model, jnp.where(stack.queries[h] > 0, h, following))


@compiled("index", level=0)
def _store(
    state: PlannedLevels,
    h: Int[Array, ""],
    index: int,
    fit: Fit | OnlineEstimate,
    steps: Int[Array, ""],
    witness: Witness,
) -> PlannedLevels:
    """Return `state` with level h filled in, by a fit of the family at `index`."""
    fits = list(state.fits)
    stacks = fits[index], state.steps, state.witnesses
    fits[index], counts, witnesses = set_level(stacks, h, (fit, steps, witness))
    return state._replace(fits=tuple(fits), steps=counts, witnesses=witnesses)


@compiled("index", level=1)
def _inherit_errors(
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    h: Int[Array, ""],
    index: int,
    fit: Fit,
    data: LevelSamples,
) -> Fit:
    """Add to a fit's standard errors the next level's, which its backup labels carry."""
    assert fit.uncertainty is not None
    family = policy.families[index]
    # That error is a smooth function of the query, so some of the samples tell enough of it.
    count = 2000 + 20 * family.dimension(policy.sim.dim)
    x, (after, weights) = take((data.x, data.labels.successors), slice(count))  # type: ignore[misc]
    level = jnp.minimum(h + 1, policy.sim.horizon - 1)

    def effects(index: int) -> Array:
        following = take(fits[index], level)
        assert following.uncertainty is not None
        return draw_effects(following.model, following.uncertainty, after)

    errors = jnp.where(weights > 0, weights * policy.for_level(level, effects), 0)
    draws = fit.uncertainty.draws + label_responses(family, fit.model, x, errors)
    return replace(fit, uncertainty=replace(fit.uncertainty, draws=draws))


@compiled("index", level=0)
def _test_maximum(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    state: PlannedLevels,
    index: int,
    fit: Fit | OnlineEstimate,
    changes: Float[Array, "draws parameters"],
    witness: Witness,
) -> PlannedLevels:
    """Record level h as unbounded if its maximum at the witness rests only on the fit's error.

    Each row of `changes`, added to or taken from the parameters, gives a model that fits as well.
    """
    sim, family, start_key = policy.sim, policy.families[index], jax.random.split(key)[1]
    structure = jax.tree.structure(find_signature(sim, policy.dtype).state)
    at, (vector, rebuild) = jax.tree.unflatten(structure, witness.state), flatten_floats(fit.model)

    def has_maximum(change: Array) -> Array:
        changed = rebuild(vector + change)
        return best_action(start_key, sim, family, vector.dtype, changed, h, at).bounded

    found = jax.vmap(has_maximum)(jnp.vstack([0 * vector, changes, -changes]))
    bounded = state.record.bounded.at[h].min(found.all() | ~found[0])
    return state._replace(record=state.record._replace(bounded=bounded))


@compiled("family", "tuning", level=1)
def _bootstrap(
    key: Array,
    family: Families,
    model: Model,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    tuning: CheckTuning,
) -> Float[Array, "draws parameters"]:
    """Return the parameters' responses to the residuals under random signs (a wild bootstrap)."""
    sizes = jnp.maximum(jnp.abs(y - model(x)), jnp.finfo(y.dtype).eps * rms(y))
    signs = jax.random.rademacher(jax.random.split(key)[0], (tuning.perturbations, len(y)), y.dtype)
    return label_responses(family[0], model, x, tuning.perturbation_scale * sizes * signs)


@compiled("tuning", level=0)
def _jitter(key: Array, fit: Fit, tuning: CheckTuning) -> Float[Array, "draws parameters"]:
    """Return random changes of the parameters, as large beside each array as the fit's residual."""
    error = jnp.fmax(fit.residual, jnp.finfo(fit.residual.dtype).eps)
    sizes, _ = flatten_floats(
        jax.tree.map(lambda it: jnp.full_like(it, rms(it)) if is_float(it) else it, fit.model)
    )
    shape = tuning.perturbations, len(sizes)
    draws = jax.random.normal(jax.random.split(key)[0], shape, sizes.dtype)
    return tuning.perturbation_scale * error * sizes * draws
