"""One level of a plan: label it under the later levels' policy, recover its Q, and store it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.extraction.extract import blank_model, extract_and_check
from jaxrl_recover.extraction.oracle import Oracle, shortened
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.backward import Stages
from jaxrl_recover.planning.checks import (
    Doubts,
    Unjudged,
    add_visits,
    jittered_parameters,
    refitted_residuals,
    stays_bounded,
)
from jaxrl_recover.planning.labels import (
    TRAIL_EPISODES,
    Record,
    Samples,
    Trail,
    Witness,
    features_of,
    first_witness,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.samplers import (
    label_queries,
    locate_query,
    probe_domain,
    sample_by_episodes,
    sample_by_probes,
)
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.simulator import Simulator, find_signature
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.search import Options, fit_and_judge, fit_unjudged
from jaxrl_recover.recovery.uncertainty import draw_effects, label_responses
from jaxrl_recover.recovery.verdict import Domain, default_tolerance

# Any number of queries is a sum of these, so none is padding and few programs are compiled.
_BATCH_SIZES = (256, 16, 1)


class Progress(NamedTuple):
    """Everything that the planned levels have produced. Each array's first axis is the level."""

    fits: tuple[Any, ...]  # For each family, a stack of `Fit`, or online of `Unjudged`.
    record: Record
    steps: jax.Array
    witnesses: Witness
    visited: Trail | None  # Online only.


def greedy_policy(
    key: jax.Array, sim: Simulator, state: Progress, settings: Settings
) -> GreedyPolicy:
    models = tuple(stack.model for stack in state.fits)
    key = jax.random.bits(key, (2,), jnp.uint32)
    return GreedyPolicy(sim, models, key, settings.families, settings.schedule, settings.dtype)


def policy_so_far(policy: GreedyPolicy, state: Progress) -> GreedyPolicy:
    return replace(policy, models=tuple(stack.model for stack in state.fits))


@compiled("settings")
def nothing_planned(sim: Simulator, settings: Settings) -> Progress:
    signature = find_signature(sim, settings.dtype)

    def zeros(tree: Any, *axes: int) -> Any:
        return jax.tree.map(lambda it: jnp.zeros((sim.horizon, *axes, *it.shape), it.dtype), tree)

    def fit_shapes(index: int) -> Any:
        if settings.design == "chosen":
            model = blank_model(settings.families[index], sim.dim, settings.dtype)
            return Fit(model, jnp.int32(0), jnp.zeros((), settings.dtype), jnp.int32(0))

        def fit(key: jax.Array, x: jax.Array) -> Any:
            return _fit(key, settings, index, sim.stochastic, x, x[:, 0])

        x = jax.ShapeDtypeStruct((settings.samples[index], sim.dim), settings.dtype)
        return jax.eval_shape(fit, jax.random.key(0), x)

    fits = zeros(tuple(map(fit_shapes, range(len(settings.families)))))
    point = jax.ShapeDtypeStruct((sim.dim,), settings.dtype)
    witnesses = zeros(Witness(jax.tree.leaves(signature.state), signature.action, point))  # type: ignore[arg-type]
    visited = zeros(
        Trail(signature.state, jnp.bool_(False), jnp.zeros((), settings.dtype)), TRAIL_EPISODES
    )
    record = Record(*jnp.ones((len(Record._fields), sim.horizon), bool))
    return Progress(
        fits, record, zeros(jnp.int32(0)), witnesses, visited if settings.prefix else None
    )


class Labelled(NamedTuple):
    """One level's samples, and what else its fit and its store need."""

    samples: Samples
    domain: Domain | None
    visited: Trail | None
    fit_key: jax.Array
    doubt_key: jax.Array


def random_stages(
    key: jax.Array, blank: GreedyPolicy, settings: Settings, index: int
) -> Stages[Progress]:
    """The programs for the levels of the family at `index`. Each serves all of those levels."""
    sim, family = blank.sim, settings.families[index]
    # An indicator equals its square, so Gaussian inputs would find no polynomial determined.
    listed = sim.probe is not None and isinstance(sim.actions, Finite)
    sampling = _Sampling(
        settings.samples[index],
        getattr(family, "homogeneity", None),
        listed and getattr(family, "linear", False),
        settings.labels,
        settings.prefix,
    )

    def label(state: Progress, h: jax.Array) -> Labelled:
        return _label(key, policy_so_far(blank, state), h, state.record, state.visited, sampling)

    def fit(state: Progress, h: jax.Array, data: Labelled) -> Any:
        x, y = data.samples.x, data.samples.labels.values
        return _fit(data.fit_key, settings, index, sim.stochastic, x, y, data.domain)

    def store(state: Progress, h: jax.Array, data: Labelled, fit: Any) -> Progress:
        return _store(policy_so_far(blank, state), h, state, data, fit, index)

    return Stages(label, fit, store)


class _Sampling(NamedTuple):
    """All that labelling takes from the settings, so that families alike in it share a program."""

    size: int
    homogeneity: int | None
    listed: bool  # The fit is judged only on the values that a finite action can give.
    labels: str
    prefix: str | None


@compiled("sampling")
def _label(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    record: Record,
    visited: Trail | None,
    sampling: _Sampling,
) -> Labelled:
    label_key, fit_key, domain_key, doubt_key = jax.random.split(jax.random.fold_in(key, h), 4)
    signature = find_signature(policy.sim, policy.dtype)
    where = label_key, policy, signature, h, sampling.size
    if visited is None:
        data = sample_by_probes(*where, sampling.homogeneity, sampling.labels, record)
    else:
        data = sample_by_episodes(*where, sampling.prefix == "random", record)
        assert data.labels.trail is not None
        visited = add_visits(visited, data.labels.trail, h)
    domain = probe_domain(domain_key, policy, signature, h, data.x) if sampling.listed else None
    data = data._replace(labels=data.labels._replace(trail=None))
    return Labelled(data, domain, visited, fit_key, doubt_key)


def _fit(
    key: jax.Array,
    settings: Settings,
    index: int,
    noisy: bool,
    x: jax.Array,
    y: jax.Array,
    domain: Domain | None = None,
) -> Any:
    """It sees nothing of the simulator, so it is compiled once for each family and shape."""
    tolerance: Any = np.asarray(default_tolerance(y.dtype), y.dtype)
    family = settings.families[index]
    options = Options(settings.method, noisy, search_rounds=settings.search_rounds)
    # JAX reuses the trace that `nothing_planned` made only under the same precision.
    with jax.default_matmul_precision("highest"):
        if settings.prefix is None:
            return fit_and_judge(key, family, x, y, tolerance, options, domain=domain)
        return Unjudged(*_fit_unjudged(key, family, x, y, tolerance, options), x, y)


_fit_unjudged = compiled("family", "options")(fit_unjudged)


@compiled("index")
def _store(
    policy: GreedyPolicy, h: jax.Array, state: Progress, data: Labelled, fit: Any, index: int
) -> Progress:
    family, (x, labels, witness) = policy.families[index], data.samples
    if labels.successors is not None and fit.uncertainty is not None:
        fit = _inherit_errors(policy, state.fits, h, family, fit, data.samples)
    doubts = partial(refitted_residuals, family=family, model=fit.model, x=x, y=labels.values)
    state = state._replace(record=labels.record, visited=data.visited)
    return with_level(data.doubt_key, policy, h, state, index, fit, labels.steps, witness, doubts)


def with_level(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    state: Progress,
    index: int,
    fit: Any,
    steps: jax.Array,
    witness: Witness,
    doubts: Doubts,
) -> Progress:
    """`state` with level h filled in, by a fit of the family at `index`."""
    sim, record, fits = policy.sim, state.record, list(state.fits)
    if isinstance(sim.actions, Unbounded):
        structure = jax.tree.structure(find_signature(sim, policy.dtype).state)
        at = jax.tree.unflatten(structure, witness.state)
        bounded = stays_bounded(key, sim, policy.families[index], fit.model, doubts, h, at)
        record = record._replace(bounded=record.bounded.at[h].min(bounded))
    fits[index], steps, witnesses = jax.tree.map(
        lambda stack, leaf: stack.at[h].set(leaf),
        (fits[index], state.steps, state.witnesses),
        (fit, steps, witness),
    )
    return Progress(tuple(fits), record, steps, witnesses, state.visited)


def _inherit_errors(
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    h: jax.Array,
    family: Family,
    fit: Fit,
    data: Samples,
) -> Fit:
    """Backup labels carry the next level's error, and so must this level's standard errors."""
    assert fit.uncertainty is not None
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


def check_choosable(sim: Simulator, method: str, has_target: bool) -> None:
    for broken, cause in (
        (
            sim.stochastic,
            "exact labels, but the simulator is stochastic: differences magnify noise",
        ),
        (sim.locate is None, "the simulator's locate, to reach the features that it chooses"),
        (method != "auto", f'method="auto", got {method!r}'),
        (has_target, "no epsilon or gap, since its labels are exact"),
    ):
        if broken:
            raise ValueError(f'design="chosen" needs {cause}. Use design="random".')


def chosen_stages(
    key: jax.Array, blank: GreedyPolicy, settings: Settings, index: int
) -> Stages[Progress]:
    """They run on the host, and labels are drawn only as the fit asks for them."""

    def label(state: Progress, h: jax.Array) -> _Labeller:
        return _Labeller(key, policy_so_far(blank, state), h, state.record, settings, index)

    def fit(state: Progress, h: jax.Array, data: _Labeller) -> Fit:
        return extract_and_check(data.fit_key, settings.families[index], data.oracle)

    def store(state: Progress, h: jax.Array, data: _Labeller, fit: Fit) -> Progress:
        sampled = data.record.sampled.at[h].set(data.steps > 0 or data.oracle.queries == 0)
        state = state._replace(record=data.record._replace(sampled=sampled))
        direction = np.sin(np.arange(1.0, blank.sim.dim + 1))[None]
        point = shortened(direction, data.oracle.typical_length()).astype(settings.dtype)
        return _finish(data.finish_key, data.policy, h, state, index, fit, data.steps, point)

    return Stages(label, fit, store)


class _Labeller:
    """Level h as an oracle, with the steps and the record of all that it has been asked."""

    def __init__(
        self,
        key: jax.Array,
        policy: GreedyPolicy,
        h: jax.Array,
        record: Record,
        settings: Settings,
        index: int,
    ) -> None:
        self._key, self.fit_key, self.finish_key = jax.random.split(jax.random.fold_in(key, h), 3)
        self._h, self._kind = h, settings.labels
        self.policy, self.record, self.steps = policy, record, 0
        sim, most = policy.sim, settings.samples[index]
        self.oracle = Oracle(self._answer, sim.dim, settings.dtype, 1.0, float(sim.radius), most)

    def _answer(self, x: np.ndarray) -> np.ndarray:
        values = []
        while len(x):
            size = next(size for size in _BATCH_SIZES if size <= len(x))
            where = self._key, self.policy, self._h
            batch, used, self.record = _answer(*where, x[:size], self.record, self._kind)
            x, self.steps = x[size:], self.steps + int(used)
            values.append(np.asarray(batch))
        return np.concatenate(values)


@compiled("kind")
def _answer(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, x: Any, record: Record, kind: str
) -> tuple[jax.Array, jax.Array, Record]:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = jax.vmap(partial(locate_query, policy.sim, signature, h))(x)
    labels = label_queries(key, policy, signature, h, states, actions, kind, record)
    return labels.values, labels.steps, labels.record


@compiled("index")
def _finish(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    state: Progress,
    index: int,
    fit: Fit,
    steps: Any,
    x: Any,
) -> Progress:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = jax.vmap(partial(locate_query, policy.sim, signature, h))(x)
    witness = first_witness(states, actions, features_of(policy, h, states, actions))
    doubts = partial(jittered_parameters, fit=fit)
    return with_level(key, policy, h, state, index, fit, jnp.int32(steps), witness, doubts)
