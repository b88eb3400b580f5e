"""Checks on a level: the simulator's claims, a doubtful maximum, the features within reach.

Those are known only once the earlier levels have run their episodes, so the verdicts come last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import flatten_floats, is_float, nonzero, rms, take
from jaxrl_recover.planning.episodes import Episodes, live_rows, map_states, spread_actions
from jaxrl_recover.planning.labels import TRAIL_EPISODES, Trail, features_of
from jaxrl_recover.planning.policy import GreedyPolicy, affine_features, best_action
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.planning.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.recovery.family import Estimate, Family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.noise import Noise
from jaxrl_recover.recovery.uncertainty import label_responses
from jaxrl_recover.recovery.verdict import Domain, default_tolerance, judge, promised_error
from jaxrl_recover.status import Status, first_status

_QUERIES, _MIN_QUERIES_A_LEVEL = 1024, 16

# The largest of these draws, so stretched, is about five standard errors.
_DRAWS, _STRETCH = 8, 3

# For each visited state: a continuous set's random actions, and the most of a finite set's.
_RANDOM_ACTIONS, _LISTED_ACTIONS = 5, 64
_FEW_RETURNS = 30


class Violations(NamedTuple):
    """For each claim, whether it was seen to fail on each level, (H,)."""

    inverse: jax.Array
    membership: jax.Array
    affine: jax.Array
    deterministic: jax.Array

    @property
    def by_level(self) -> jax.Array:
        return jnp.stack(self).any(axis=0)


@compiled("dtype")
def find_violations(key: jax.Array, sim: Simulator, dtype: Any) -> Violations:
    signature = find_signature(sim, dtype)
    count = _queries_a_level(sim)

    def on_level(h: jax.Array) -> Violations:
        keys = jax.random.split(jax.random.fold_in(key, h), count)
        found = jax.vmap(lambda key: _at_one_query(key, sim, signature, h))(keys)
        return jax.tree.map(jnp.any, found)

    return jax.lax.map(on_level, jnp.arange(sim.horizon, dtype=jnp.int32))


def claim_steps(sim: Simulator) -> int:
    """What `find_violations` takes on each level: two actions a query, under two keys."""
    return 0 if sim.stochastic else 4 * _queries_a_level(sim)


def _queries_a_level(sim: Simulator) -> int:
    return max(_QUERIES // sim.horizon, _MIN_QUERIES_A_LEVEL)


def raise_violation(violations: Violations, sim: Simulator) -> None:
    source = "locate" if sim.probe is None else "probe"
    remedy = " Set radius, or give probe in its place." if sim.probe is None else ""
    messages = (
        "locate does not invert features: features(h, *locate(h, x)) is not x at level {}. "
        "Correct it, set radius if it holds only near the origin, or give probe in its place.",
        source + " returns an action that is not in actions, at level {}." + remedy,
        "affine=True, but features are not affine in the action at level {}. Pass affine=False.",
        "stochastic=False, but step gives different results for different keys at level {}. "
        "Pass stochastic=True.",
    )
    for levels, message in zip(violations, messages, strict=True):
        if np.any(levels):
            raise ValueError(message.format(np.argmax(levels)))


def falsely_affine(sim: Simulator, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
    if not sim.affine or isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    expansion = affine_features(sim, h, state, action.dtype)
    return ~expansion.matches(action, sim.features(h, state, action))


def _at_one_query(key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array) -> Violations:
    query_key, action_key, *step_keys = jax.random.split(key, 4)
    state, action, _, wanted = draw_query(query_key, sim, signature, h, homogeneous=True)
    other = sim.actions.sample(action_key, signature.dtype)
    inverse = random = jnp.bool_(False)
    if wanted is not None:
        slack = jnp.finfo(wanted.dtype).eps ** 0.5 * jnp.linalg.norm(wanted)
        inverse = ~(jnp.linalg.norm(sim.features(h, state, action) - wanted) <= slack)
    if not sim.stochastic:
        for tried in (action, other):
            outcomes = [jax.tree.leaves(sim.step(key, h, state, tried)) for key in step_keys]
            random |= jnp.stack([_differ(*pair) for pair in zip(*outcomes, strict=True)]).any()
    affine = falsely_affine(sim, h, state, other)
    return Violations(inverse, ~sim.actions.contains(action), affine, random)


def _differ(first: jax.Array, second: jax.Array) -> jax.Array:
    if not is_float(first):
        return jnp.any(first != second)
    # Two compiled copies of one function may round differently. A NaN is reported elsewhere.
    slack = 64 * jnp.finfo(jnp.result_type(first)).eps * jnp.max(jnp.abs(first), initial=0)
    return jnp.any(jnp.abs(first - second) > slack)


Doubts = Callable[[jax.Array], jax.Array]
"""key -> changes of the flattened parameters, one a row, after which a model fits as well."""


def stays_bounded(
    key: jax.Array,
    sim: Simulator,
    family: Family,
    model: Any,
    doubts: Doubts,
    h: jax.Array,
    state: State,
) -> jax.Array:
    """False if the model has a maximum at `state`, and one that fits as well has none."""
    doubt_key, start_key = jax.random.split(key)
    changes = doubts(doubt_key)
    vector, rebuild = flatten_floats(model)

    def bounded(change: jax.Array) -> jax.Array:
        changed = rebuild(vector + change)
        return best_action(start_key, sim, family, vector.dtype, changed, h, state).bounded

    found = jax.vmap(bounded)(jnp.vstack([0 * vector, changes, -changes]))
    return found.all() | ~found[0]


def refitted_residuals(
    key: jax.Array, family: Family, model: Any, x: jax.Array, y: jax.Array
) -> jax.Array:
    """`Doubts` from samples: the response to their residuals, under random signs."""
    sizes = jnp.maximum(jnp.abs(y - model(x)), jnp.finfo(y.dtype).eps * rms(y))
    signs = jax.random.rademacher(key, (_DRAWS, len(y)), y.dtype)
    return label_responses(family, model, x, _STRETCH * sizes * signs)


def jittered_parameters(key: jax.Array, fit: Fit) -> jax.Array:
    """`Doubts` with no samples at hand: each array of parameters is off by the residual."""
    error = jnp.fmax(fit.residual, jnp.finfo(fit.residual.dtype).eps)
    sizes, _ = flatten_floats(
        jax.tree.map(lambda it: jnp.full_like(it, rms(it)) if is_float(it) else it, fit.model)
    )
    return _STRETCH * error * sizes * jax.random.normal(key, (_DRAWS, len(sizes)), sizes.dtype)


class Unjudged(NamedTuple):
    """A level's estimate, with what is needed to judge it later."""

    estimate: Estimate
    noise: Noise | None
    x: jax.Array
    y: jax.Array

    @property
    def model(self) -> Any:
        return self.estimate.model


def add_visits(visited: Trail, trail: Trail, h: jax.Array) -> Trail:
    """Each level keeps states from all the levels before it, in equal shares."""
    horizon, count = trail.running.shape
    levels, slots = jnp.arange(horizon)[:, None], jnp.arange(TRAIL_EPISODES)
    trail = jax.tree.map(lambda leaf: leaf[:, slots % count], trail)
    owned = (slots * levels // TRAIL_EPISODES == h) | ~visited.running
    taken = owned & trail.running & ((levels > h) | (h == 0))

    def merge(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(taken, range(2, old.ndim)), new, old)

    return jax.tree.map(merge, visited, trail)


def _visitors(visited: Trail, h: Any) -> Episodes:
    """The live states met on level h, with the returns that followed them."""
    states, running, returns = take(take(visited, h), live_rows(visited.running[h]))
    return Episodes(states, returns, running, jnp.int32(0))


@compiled("index")
def judge_levels(
    key: jax.Array, policy: GreedyPolicy, stack: Unjudged, visited: Trail, index: int
) -> tuple[Fit, jax.Array]:
    """The fits of the levels that use one family, and where `affine` is seen to be false.

    Both are stacks of H, in which levels of another family repeat this one's first fit.
    """
    sim, family = policy.sim, policy.families[index]
    signature = find_signature(sim, policy.dtype)
    tolerance = jnp.asarray(default_tolerance(policy.dtype), policy.dtype)

    def judge_level(h: jax.Array) -> tuple[Fit, jax.Array]:
        domain_key, judge_key = jax.random.split(jax.random.fold_in(key, h))
        estimate, noise, x, y = take(stack, h)
        episodes = _visitors(visited, h)
        inputs, bent = _reachable_features(domain_key, policy, signature, h, episodes)
        used = episodes.running.any()
        # A level that no episode lives to see needs only to match its own samples.
        inputs = jnp.where(used, inputs, x[jnp.arange(len(inputs)) % len(x)])
        sampled, generic = ~used, True
        if isinstance(sim.actions, Finite):
            options = len(sim.actions.array)
            sampled |= (options <= _LISTED_ACTIONS) & _all_among(domain_key, inputs, x)
            # Theorem 4.9: a curved family can vanish at all but one of finitely many points.
            generic = getattr(family, "linear", False) or options <= len(x)
        domain = Domain(inputs, sampled, jnp.bool_(generic))
        fit = judge(judge_key, family, estimate, x, y, tolerance, noise, domain)
        # Level 0's episodes took a random action there, and not the greedy one.
        refuted = (h > 0) & used & fit.ok
        refuted &= _mispredicts(
            fit, inputs[:TRAIL_EPISODES], episodes.returns, y, visited.running[h]
        )
        status = first_status((refuted, Status.MISFIT), otherwise=fit.status)
        return replace(fit, status=status), used & bent

    levels = [h for h, chosen in enumerate(policy.schedule) if chosen == index]
    fits, bent = jax.lax.map(judge_level, jnp.array(levels, jnp.int32))
    rows = jnp.array([levels.index(h) if h in levels else 0 for h in range(sim.horizon)])
    return take(fits, rows), bent[rows] & (jnp.asarray(policy.schedule) == index)


def _mispredicts(
    fit: Fit, x: jax.Array, returns: jax.Array, labels: jax.Array, live: jax.Array
) -> jax.Array:
    """Whether the returns that followed greedy actions at `x` contradict the fit."""
    errors = returns - fit.model(x)
    round_off = promised_error(x.dtype) * (rms(returns) + rms(labels))
    if fit.uncertainty is None:
        return rms(errors) > round_off
    chance = jnp.hypot(
        jnp.maximum(errors.std(), fit.residual * rms(labels)) / jnp.sqrt(live.sum()),
        rms(fit.stderr(x)),
    )
    return (live.sum() >= _FEW_RETURNS) & (jnp.abs(errors.mean()) > 5 * chance + round_off)


def _reachable_features(
    key: jax.Array, policy: GreedyPolicy, signature: Signature, h: jax.Array, episodes: Episodes
) -> tuple[jax.Array, jax.Array]:
    """The features of the greedy action and of others at each state, and whether any is bent."""
    sim, count, each = policy.sim, len(episodes.running), _RANDOM_ACTIONS
    if isinstance(sim.actions, Finite):
        options = len(sim.actions.array)
        each = max(min(options, _LISTED_ACTIONS), -(-options // count))
    others = spread_actions(key, sim, signature, count * each)
    greedy = map_states(sim, lambda state: policy.maximize(h, state).action, episodes)
    rows = jnp.concatenate([jnp.arange(count), jnp.arange(count * each) // each])
    inputs = features_of(policy, h, take(episodes.states, rows), jnp.concatenate([greedy, others]))
    bent = jax.vmap(lambda *pair: falsely_affine(sim, h, *pair))(episodes.states, others[:count])
    return inputs, bent.any()


def _all_among(key: jax.Array, points: jax.Array, x: jax.Array) -> jax.Array:
    """Whether each point is a row of `x`, up to round-off."""
    scale = nonzero(rms(x, axis=0))
    direction = jax.random.normal(key, scale.shape, x.dtype) / scale
    order = jnp.argsort(x @ direction)
    after = jnp.searchsorted((x @ direction)[order], points @ direction)
    neighbours = x[order[jnp.clip(after + jnp.array([[-1], [0]]), 0, len(x) - 1)]]
    close = jnp.abs(neighbours - points) <= 16 * jnp.finfo(x.dtype).eps * jnp.abs(points)
    return close.all(axis=-1).any(axis=0).all()
