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

from jaxrl_recover._jax import branch, compiled, loop, replace
from jaxrl_recover.actions import Unbounded
from jaxrl_recover.extraction.extract import blank_model, extract_and_check
from jaxrl_recover.mdp.backward import Stages
from jaxrl_recover.mdp.simulator import Signature, Simulator, find_signature
from jaxrl_recover.numerics.arrays import Tree, flatten_floats, is_float, rms, take, zero_stacks
from jaxrl_recover.planning.labels import (
    TRAIL_EPISODES,
    LevelSamples,
    Record,
    Trail,
    Witness,
    add_visits,
)
from jaxrl_recover.planning.policy import Families, GreedyPolicy, best_action
from jaxrl_recover.planning.samplers import (
    ChosenQueries,
    probe_domain,
    producible_domain,
    sample_by_episodes,
    sample_by_probes,
)
from jaxrl_recover.recovery.family import Estimate, Model
from jaxrl_recover.recovery.fit import Fit, published
from jaxrl_recover.recovery.heads import Heads
from jaxrl_recover.recovery.noise import Noise, draw_effects, label_responses
from jaxrl_recover.recovery.search import Options, fit_and_judge, fit_unjudged, takes_hint
from jaxrl_recover.recovery.verdict import NOT_SUMMED, Domain, default_tolerance
from jaxrl_recover.status import Status

# A level's steps are counted in int32, over rounds that at least double.
MAX_LEVEL_STEPS = 2**30
# Of the changes that test an unbounded maximum. The largest, so stretched, is 5 standard errors.
_DRAWS, _STRETCH = 8, 3


class Settings(NamedTuple):
    """The choices that fix a plan, checked and hashable."""

    families: Families  # The distinct ones.
    schedule: tuple[int, ...]  # Each level's index into them.
    samples: tuple[int, ...]  # For each family. With chosen queries, the most that it may use.
    dtype: np.dtype
    method: str = "auto"
    labels: str = "rollout"
    prefix: str | None = None  # Online, how a level is reached: "fixed" or "random" actions.
    design: str = "random"
    search_rounds: int | None = None
    traced: bool = False  # A derivative may be taken, so fits keep what it needs.

    def with_samples(self, count: int) -> "Settings":
        return self._replace(samples=(count,) * len(self.families))

    def label_bytes(self, sim: Simulator, signature: Signature) -> int:
        """The least memory that each label of a level takes. Online, all levels' are kept."""
        copies = 2 * (sim.horizon if self.prefix else 1)
        return 2 * signature.bytes + copies * (sim.dim + 1) * self.dtype.itemsize

    @property
    def max_samples(self) -> int:
        return MAX_LEVEL_STEPS // (1 if self.labels == "backup" else len(self.schedule))


class Unjudged(NamedTuple):
    """An online level's estimate. It is judged once the earlier levels show where it is used."""

    estimate: Estimate
    noise: Noise | None
    x: jax.Array
    y: jax.Array

    @property
    def model(self) -> Model:
        return self.estimate.model


class Progress(NamedTuple):
    """Everything that the planned levels have produced. Each array's first axis is the level."""

    fits: tuple[Any, ...]  # For each family, a stack of `Fit`, or online of `Unjudged`.
    record: Record
    steps: jax.Array
    witnesses: Witness
    visited: Trail | None  # Online only.

    @property
    def models(self) -> tuple[Model, ...]:
        return tuple(stack.model for stack in self.fits)


def nothing_planned(sim: Simulator, settings: Settings) -> Progress:
    """It traces each family's fit, so one that refuses its size does so before any work."""
    signature, struct = find_signature(sim, settings.dtype), jax.ShapeDtypeStruct
    number, count, flag = (struct((), dtype) for dtype in (settings.dtype, np.int32, bool))

    def fit_shapes(index: int) -> Fit | Unjudged:
        family, size = settings.families[index], settings.samples[index]
        if settings.design == "chosen":
            model = jax.eval_shape(lambda: blank_model(family, sim.dim, settings.dtype))
            return Fit(model, count, number, count)  # type: ignore[arg-type]
        x, y = struct((size, sim.dim), settings.dtype), struct((size,), settings.dtype)
        key = jax.eval_shape(jax.random.key, 0)
        return _traced_fit.eval_shape(_fitting(sim, settings, index), key, x, y)

    point = struct((sim.dim,), settings.dtype)
    witness = Witness(jax.tree.leaves(signature.state), signature.action, point)  # type: ignore[arg-type]
    visit = Trail(signature.state, flag, number) if settings.prefix else None  # type: ignore[arg-type]
    shapes = tuple(map(fit_shapes, range(len(settings.families)))), count, witness
    fits, steps, witnesses = zero_stacks(shapes, sim.horizon)
    record = Record(*(jax.device_put(np.ones(sim.horizon, bool)) for _ in Record._fields))
    return Progress(fits, record, steps, witnesses, zero_stacks(visit, sim.horizon, TRAIL_EPISODES))


def set_level(stacks: Tree, h: jax.Array, level: Tree) -> Tree:
    return jax.tree.map(lambda stack, leaf: stack.at[h].set(leaf), stacks, level)


class _Labelled(NamedTuple):
    """One level's samples, and what else its fit and its store need."""

    samples: LevelSamples
    domain: Domain | None
    visited: Trail | None
    fit_key: jax.Array
    doubt_key: jax.Array


class _LevelFit(NamedTuple):
    fit: Any  # A `Fit`, or online an `Unjudged`.
    steps: jax.Array


def random_stages(
    key: jax.Array, blank: GreedyPolicy, settings: Settings, index: int
) -> Stages[Progress]:
    """For the levels of the family at `index`. Each program serves all of those levels."""
    sim, family = blank.sim, settings.families[index]
    sampling = _sampling(sim, settings, index)

    def label(state: Progress, h: jax.Array) -> _Labelled:
        policy = replace(blank, models=state.models)
        return _label(key, policy, h, state.record, state.visited, sampling)

    def fit(state: Progress, h: jax.Array, data: _Labelled) -> _LevelFit:
        x, labels, _ = data.samples
        hint = (
            _neighbour(state.fits[index], h) if takes_hint(family) and not sampling.prefix else None
        )
        fitting, summed = _fitting(sim, settings, index), np.int32(sim.horizon) - h
        fit_on = partial(_fit, fitting, data.fit_key, x, labels.values, hint, summed=summed)
        if data.domain is None:
            return _LevelFit(fit_on(None), labels.steps)
        return _fit_where_needed(fit_on, blank, h, data, fit_at(state.fits[index], h))

    def store(state: Progress, h: jax.Array, data: _Labelled, fitted: _LevelFit) -> Progress:
        (x, labels, witness), (fit, steps) = data.samples, fitted
        if labels.successors is not None and fit.uncertainty is not None:
            fit = _inherit_errors(blank.outline(), state.fits, h, index, fit, data.samples)
        state = state._replace(record=labels.record, visited=data.visited)
        if isinstance(sim.actions, Unbounded):
            doubts = _refit(data.doubt_key, Families([family]), fit.model, x, labels.values)
            state = _test_maximum(data.doubt_key, blank, h, state, index, fit, doubts, witness)
        return _store(state, h, index, fit, steps, witness)

    return Stages(label, fit, store)


def chosen_stages(
    key: jax.Array, blank: GreedyPolicy, settings: Settings, index: int
) -> Stages[Progress]:
    """Likewise, but only on the host: labels are drawn as the fit asks for them."""

    def label(state: Progress, h: jax.Array) -> ChosenQueries:
        policy = replace(blank, models=state.models)
        return ChosenQueries(key, policy, h, state.record, settings.labels, settings.samples[index])

    def fit(state: Progress, h: jax.Array, data: ChosenQueries) -> Fit:
        return extract_and_check(data.fit_key, settings.families[index], data.oracle)

    def store(state: Progress, h: jax.Array, data: ChosenQueries, fit: Fit) -> Progress:
        sampled = data.record.sampled.at[h].set(data.steps > 0 or data.oracle.queries == 0)
        state, witness = (
            state._replace(record=data.record._replace(sampled=sampled)),
            data.witness(),
        )
        if isinstance(blank.sim.actions, Unbounded):
            doubts = _jitter(data.doubt_key, fit)
            state = _test_maximum(data.doubt_key, blank, h, state, index, fit, doubts, witness)
        return _store(state, h, index, fit, cast(jax.Array, np.int32(data.steps)), witness)

    return Stages(label, fit, store)


class _Sampling(NamedTuple):
    """All that labelling takes from the settings, so that families alike in it share a program."""

    size: int
    homogeneity: int | None
    narrowed: bool  # The fit may be judged on fewer inputs than all.
    labels: str
    prefix: str | None
    every_action: bool


def _sampling(sim: Simulator, settings: Settings, index: int) -> _Sampling:
    family = settings.families[index]
    return _Sampling(
        settings.samples[index],
        getattr(family, "homogeneity", None),
        sim.probe is not None and getattr(family, "linear", False),
        settings.labels,
        settings.prefix,
        isinstance(family, Heads),
    )


def level_samples(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    record: Record,
    settings: Settings,
    index: int,
) -> LevelSamples:
    """Return the samples that `random_stages` fits level h to, under the family at `index`."""
    sampling = _sampling(policy.sim, settings, index)
    return _sample(_level_keys(key, h)[0], policy, h, record, sampling)


def _level_keys(key: jax.Array, h: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, h), 4)


def _sample(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, record: Record, sampling: _Sampling
) -> LevelSamples:
    where = key, policy, find_signature(policy.sim, policy.dtype), h, sampling.size
    if sampling.prefix is not None:
        return sample_by_episodes(*where, sampling.prefix == "random", record)
    return sample_by_probes(
        *where, sampling.homogeneity, sampling.labels, record, sampling.every_action
    )


@compiled("sampling", level=1)
def _label(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    record: Record,
    visited: Trail | None,
    sampling: _Sampling,
) -> _Labelled:
    label_key, fit_key, domain_key, doubt_key = _level_keys(key, h)
    data, domain = _sample(label_key, policy, h, record, sampling), None
    if visited is not None:
        assert data.labels.trail is not None
        visited = add_visits(visited, data.labels.trail, h)
    if sampling.narrowed:
        signature = find_signature(policy.sim, policy.dtype)
        domain = probe_domain(domain_key, policy, signature, h, data.x)
    data = data._replace(labels=data.labels._replace(trail=None))
    return _Labelled(data, domain, visited, fit_key, doubt_key)


class _Fitting(NamedTuple):
    family: Families  # Just the one.
    options: Options
    judged: bool
    traced: bool


def _fitting(sim: Simulator, settings: Settings, index: int) -> _Fitting:
    options = Options(settings.method, sim.stochastic, search_rounds=settings.search_rounds)
    return _Fitting(
        Families([settings.families[index]]), options, settings.prefix is None, settings.traced
    )


def _fit(
    fitting: _Fitting,
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    hint: Model | None = None,
    domain: Domain | None = None,
    summed: ArrayLike = NOT_SUMMED,
) -> Fit | Unjudged:
    (family,), options, judged, traced = fitting
    tolerance = cast(jax.Array, np.asarray(default_tolerance(y.dtype), y.dtype))
    if judged:
        fit = fit_and_judge(key, family, x, y, tolerance, options, None, domain, hint, summed)
        return replace(fit if traced else published(fit), history=None)
    estimate, noise = fit_unjudged(key, family, x, y, tolerance, options, summed)
    return Unjudged(
        estimate, noise if traced or noise is None else noise._replace(strata=None), x, y
    )


_traced_fit = jax.jit(_fit, static_argnames="fitting")  # Never compiled: it remembers the shapes.


def _fit_where_needed(
    fit_on: Callable[[Domain], Fit | Unjudged],
    policy: GreedyPolicy,
    h: jax.Array,
    data: _Labelled,
    blank: Fit,
) -> _LevelFit:
    """If the samples leave Q open at some inputs, see whether the simulator can produce any."""
    (x, labels, _), broad = data.samples, cast(Domain, data.domain)

    def narrow() -> tuple[Domain, jax.Array]:
        domain, steps = producible_domain(data.doubt_key, policy, h, x, len(broad.inputs))
        return domain, labels.steps + steps

    def attempt(carry: tuple[_LevelFit, jax.Array]) -> tuple[_LevelFit, jax.Array]:
        domain, steps = branch(carry[1] == 0, lambda: (broad, labels.steps), narrow)
        return _LevelFit(fit_on(domain), steps), carry[1] + 1

    def unfinished(carry: tuple[_LevelFit, jax.Array]) -> jax.Array:
        return _needs_attempt(carry[1], carry[0].fit.status, labels.record.sampled, h)

    # One loop for both attempts, so that under `jit` the fit is compiled once.
    return loop(
        unfinished, attempt, (_LevelFit(blank, labels.steps), cast(jax.Array, np.int32(0)))
    )[0]


@compiled(level=0)
def _needs_attempt(
    done: jax.Array, status: jax.Array, sampled: jax.Array, h: jax.Array
) -> jax.Array:
    return (done == 0) | (done == 1) & sampled[h] & (status == int(Status.UNDERDETERMINED))


@compiled(level=0)
def fit_at(stack: Fit, h: ArrayLike) -> Fit:
    return take(stack, h)


@compiled(level=0)
def _neighbour(stack: Fit, h: jax.Array) -> Model:
    """Level h's model from an earlier round if there was one, and else the next level's."""
    following = jnp.minimum(h + 1, len(stack.queries) - 1)
    return take(stack.model, jnp.where(stack.queries[h] > 0, h, following))


@compiled("index", level=0)
def _store(
    state: Progress,
    h: jax.Array,
    index: int,
    fit: Fit | Unjudged,
    steps: jax.Array,
    witness: Witness,
) -> Progress:
    """`state` with level h filled in, by a fit of the family at `index`."""
    fits = list(state.fits)
    stacks = fits[index], state.steps, state.witnesses
    fits[index], counts, witnesses = set_level(stacks, h, (fit, steps, witness))
    return state._replace(fits=tuple(fits), steps=counts, witnesses=witnesses)


@compiled("index", level=1)
def _inherit_errors(
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    h: jax.Array,
    index: int,
    fit: Fit,
    data: LevelSamples,
) -> Fit:
    """Backup labels carry the next level's error, and so must this level's standard errors."""
    assert fit.uncertainty is not None
    family = policy.families[index]
    # That error is a smooth function of the query, so some of the samples tell enough of it.
    count = 2000 + 20 * family.dimension(policy.sim.dim)
    x, (after, weights) = take((data.x, data.labels.successors), slice(count))  # type: ignore[misc]
    level = jnp.minimum(h + 1, policy.sim.horizon - 1)

    def effects(index: int) -> jax.Array:
        following = take(fits[index], level)
        assert following.uncertainty is not None
        return draw_effects(following.model, following.uncertainty, after)

    errors = jnp.where(weights > 0, weights * policy.for_level(level, effects), 0)
    draws = fit.uncertainty.draws + label_responses(family, fit.model, x, errors)
    return replace(fit, uncertainty=replace(fit.uncertainty, draws=draws))


@compiled("index", level=0)
def _test_maximum(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    state: Progress,
    index: int,
    fit: Fit | Unjudged,
    doubts: jax.Array,
    witness: Witness,
) -> Progress:
    """Note if the fit has a maximum at the witness, and a model that fits as well has none.

    `doubts` are the changes of the flattened parameters, one a row, that give such models.
    """
    sim, family, start_key = policy.sim, policy.families[index], jax.random.split(key)[1]
    structure = jax.tree.structure(find_signature(sim, policy.dtype).state)
    at, (vector, rebuild) = jax.tree.unflatten(structure, witness.state), flatten_floats(fit.model)

    def has_maximum(change: jax.Array) -> jax.Array:
        changed = rebuild(vector + change)
        return best_action(start_key, sim, family, vector.dtype, changed, h, at).bounded

    found = jax.vmap(has_maximum)(jnp.vstack([0 * vector, doubts, -doubts]))
    bounded = state.record.bounded.at[h].min(found.all() | ~found[0])
    return state._replace(record=state.record._replace(bounded=bounded))


@compiled("family", level=1)
def _refit(key: jax.Array, family: Families, model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    """Doubts from samples: the response to their residuals, under random signs."""
    sizes = jnp.maximum(jnp.abs(y - model(x)), jnp.finfo(y.dtype).eps * rms(y))
    signs = jax.random.rademacher(jax.random.split(key)[0], (_DRAWS, len(y)), y.dtype)
    return label_responses(family[0], model, x, _STRETCH * sizes * signs)


@compiled(level=0)
def _jitter(key: jax.Array, fit: Fit) -> jax.Array:
    """Doubts with no samples at hand: each array of parameters is off by the residual."""
    error = jnp.fmax(fit.residual, jnp.finfo(fit.residual.dtype).eps)
    sizes, _ = flatten_floats(
        jax.tree.map(lambda it: jnp.full_like(it, rms(it)) if is_float(it) else it, fit.model)
    )
    draws = jax.random.normal(jax.random.split(key)[0], (_DRAWS, len(sizes)), sizes.dtype)
    return _STRETCH * error * sizes * draws
