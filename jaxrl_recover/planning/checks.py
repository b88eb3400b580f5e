"""Checks around the backward loop: of the simulator before it, and of an online plan after it.

An online level is judged on the features that episodes can reach there. Those are known only once
the earlier levels have run theirs, so its verdict takes a second pass.
"""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree, compiled, is_eager, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.backward import induct_backward
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    live_rows,
    map_states,
    random_actions,
    spread_actions,
)
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import is_float, rms, take, zero_stacks
from jaxrl_recover.planning.backward import (
    Progress,
    Stages,
    Unjudged,
    set_level,
)
from jaxrl_recover.planning.labels import TRAIL_EPISODES, Trail, features_of
from jaxrl_recover.planning.policy import Families, GreedyPolicy, affine_features
from jaxrl_recover.planning.samplers import are_among, draw_query
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.origin import far_mean
from jaxrl_recover.recovery.verdict import (
    Domain,
    default_tolerance,
    excused_error,
    judge,
)
from jaxrl_recover.status import Status, first_status

_QUERIES, _MIN_QUERIES_A_LEVEL = 1024, 16  # That test the simulator's claims.
_PROBES = 16  # On each level, by which a checkpoint knows its simulator.
# For each visited state: a continuous set's random actions, and the most of a finite set's.
_RANDOM_ACTIONS, _LISTED_ACTIONS = 5, 64
_FEW_RETURNS = 30


def check_claims(key: jax.Array, sim: Simulator, dtype: DTypeLike) -> jax.Array:
    """The levels on which the simulator contradicts its description. Eagerly, that is an error."""
    violations, contradicted = _find_violations(key, sim, dtype)
    if not is_eager():
        return contradicted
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
    for levels, message in zip(np.asarray(violations).T, messages, strict=True):
        if levels.any():
            raise ValueError(message.format(np.argmax(levels)))
    return contradicted


def claim_steps(sim: Simulator) -> int:
    """What `check_claims` takes on each level: two actions a query, under two keys."""
    return 0 if sim.stochastic else 4 * _queries_a_level(sim)


def _queries_a_level(sim: Simulator) -> int:
    return max(_QUERIES // sim.horizon, _MIN_QUERIES_A_LEVEL)


@compiled("dtype", level=1)
def _find_violations(key: jax.Array, sim: Simulator, dtype: DTypeLike) -> tuple[jax.Array, ...]:
    """Whether each claim fails on each level, (H, claims), and whether any does, (H,)."""
    signature = find_signature(sim, dtype)

    def on_level(h: jax.Array) -> jax.Array:
        keys = jax.random.split(jax.random.fold_in(key, h), _queries_a_level(sim))
        return jax.vmap(lambda key: _at_one_query(key, sim, signature, h))(keys).any(axis=0)

    violations = jax.lax.map(on_level, jnp.arange(sim.horizon, dtype=jnp.int32))
    return violations, violations.any(axis=1)


def _at_one_query(key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array) -> jax.Array:
    keys = jax.random.split(key, 4)
    state, action, _, wanted = draw_query(keys[0], sim, signature, h, homogeneous=True)
    other = sim.actions.sample(keys[1], signature.dtype)
    inverse = random = jnp.bool_(False)
    if wanted is not None:
        slack = jnp.finfo(wanted.dtype).eps ** 0.5 * jnp.linalg.norm(wanted)
        inverse = ~(jnp.linalg.norm(sim.features(h, state, action) - wanted) <= slack)
    if not sim.stochastic:
        # In a loop, so that the step is compiled once.
        trials = keys[np.array([2, 3, 2, 3])], jnp.stack([action, action, other, other])
        outcomes = jax.lax.map(lambda trial: sim.step(trial[0], h, state, trial[1]), trials)
        pairs = [(leaf[at], leaf[at + 1]) for leaf in jax.tree.leaves(outcomes) for at in (0, 2)]
        random = jnp.stack([_differ(*pair) for pair in pairs]).any()
    bent = _falsely_affine(sim, h, state, other)
    return jnp.stack([inverse, ~sim.actions.contains(action), bent, random])


def _falsely_affine(sim: Simulator, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
    if not sim.affine or isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    expansion = affine_features(sim, h, state, action.dtype)
    return ~expansion.matches(action, sim.features(h, state, action))


def _differ(first: jax.Array, second: jax.Array) -> jax.Array:
    if not is_float(first):
        return jnp.any(first != second)
    # The order of a sum may vary from call to call. A NaN is reported elsewhere.
    slack = 64 * jnp.finfo(jnp.result_type(first)).eps * jnp.max(jnp.abs(first), initial=0)
    return jnp.any(jnp.abs(first - second) > slack)


@compiled("dtype", level=1)
def fixed_answers(sim: Simulator, dtype: DTypeLike) -> PyTree:
    """What happens on each level at fixed queries, or with none to be had, in fixed episodes."""
    signature = find_signature(sim, dtype)
    count = 1 if sim.sequential else _PROBES
    reset_key, query_key, step_key = jax.random.split(jax.random.key(0, impl="threefry2x32"), 3)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, PyTree]:
        key = jax.random.fold_in(query_key, h)
        if sim.locate is None and sim.probe is None:
            actions = random_actions(key, sim, signature, count)
        else:
            draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
            states, actions, *_ = jax.vmap(draw)(jax.random.split(key, count))
            episodes = begin(sim, signature, h, states, count)
        x = _seen(sim, h, episodes, actions)
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (x, after.returns, after.running, _seen(sim, h, after, actions))

    start = begin_at_reset(reset_key, sim, signature, count)
    first = _seen(sim, jnp.int32(0), start, random_actions(query_key, sim, signature, count))
    answers = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return first, answers, sim.actions, sim.radius, sim.value_range


def _seen(sim: Simulator, h: jax.Array, episodes: Episodes, actions: jax.Array) -> jax.Array:
    """States as their features show them: they may also hold a clock or a serial number."""
    return jax.vmap(partial(sim.features, h))(episodes.states, actions)


class _Reach(NamedTuple):
    """What the episodes that came to a level show of it."""

    inputs: jax.Array  # The features of their greedy actions, and then of others.
    returns: jax.Array  # That followed the greedy actions.
    live: jax.Array
    bent: jax.Array  # `affine` is seen to be false.


class _Case(NamedTuple):
    """All that an online level is judged on."""

    key: jax.Array
    level: Unjudged
    domain: Domain
    reach: _Reach
    summed: jax.Array  # The rewards in each label.


_Verdicts = tuple[tuple[Fit, ...], jax.Array]
"""For each family a stack of H fits, and the levels on which `affine` is seen to be false."""


def judge_online(key: jax.Array, policy: GreedyPolicy, state: Progress) -> _Verdicts:
    def stages(index: int) -> Stages[_Verdicts]:
        family = Families([policy.families[index]])

        def label(_: object, h: jax.Array) -> _Case:
            assert state.visited is not None
            reach = _find_reach(key, policy, h, state.visited)
            return _make_case(key, policy.outline(), h, index, state.fits[index], reach)

        return Stages(
            label, lambda _, h, case: _judge(family, case), partial(_keep_verdict, index=index)
        )

    def fit_shapes(index: int) -> Fit:
        case = jax.eval_shape(partial(stages(index).label, cast(_Verdicts, None)), LEVEL)
        return _traced_judge.eval_shape(Families([policy.families[index]]), case)

    indices = range(len(policy.families))
    shapes = tuple(map(fit_shapes, indices)), jax.ShapeDtypeStruct((), bool)
    blank = zero_stacks(shapes, policy.sim.horizon)
    return induct_backward(list(map(stages, indices)), policy.schedule, blank)


@compiled(level=1)
def _find_reach(key: jax.Array, policy: GreedyPolicy, h: jax.Array, visited: Trail) -> _Reach:
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    live, count, each = visited.running[h], TRAIL_EPISODES, _RANDOM_ACTIONS
    states, running, returns = take(take(visited, h), live_rows(live))
    if isinstance(sim.actions, Finite):
        options = len(sim.actions.array)
        each = max(min(options, _LISTED_ACTIONS), -(-options // count))
    others = spread_actions(_level_keys(key, h)[0], sim, signature, count * each)
    episodes = Episodes(states, returns, running, jnp.int32(0))
    greedy = map_states(sim, lambda state: policy.maximize(h, state).action, episodes)
    rows = jnp.concatenate([jnp.arange(count), jnp.arange(count * each) // each])
    inputs = features_of(policy, h, take(states, rows), jnp.concatenate([greedy, others]))
    bent = jax.vmap(partial(_falsely_affine, sim, h))(states, others[:count])
    return _Reach(inputs, returns, live, live.any() & bent.any())


def _level_keys(key: jax.Array, h: jax.Array) -> jax.Array:
    return jax.random.split(jax.random.fold_in(key, h))


@compiled("index", level=1)
def _make_case(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, index: int, stack: Unjudged, reach: _Reach
) -> _Case:
    (domain_key, judge_key), level, used = _level_keys(key, h), take(stack, h), reach.live.any()
    x, actions = level.x, policy.sim.actions
    # A level that no episode lives to see needs only to match its own samples.
    inputs = jnp.where(used, reach.inputs, x[jnp.arange(len(reach.inputs)) % len(x)])
    sampled, generic = ~used, True
    if isinstance(actions, Finite):
        options = len(actions.array)
        sampled |= (options <= _LISTED_ACTIONS) & are_among(domain_key, inputs, x).all()
        # Theorem 4.9: a curved family can vanish at all but one of finitely many points.
        generic = getattr(policy.families[index], "linear", False) or options <= len(x)
    domain = Domain(inputs, sampled, jnp.bool_(generic))
    return _Case(judge_key, level, domain, reach, policy.sim.horizon - h)


def _judge(family: Families, case: _Case) -> Fit:
    estimate, noise, x, y = case.level
    tolerance = cast(jax.Array, np.asarray(default_tolerance(y.dtype), y.dtype))
    return judge(case.key, family[0], estimate, x, y, tolerance, noise, case.domain, case.summed)


_traced_judge = jax.jit(_judge, static_argnames="family")  # It only remembers the shapes.


@compiled("index", level=0)
def _keep_verdict(
    verdicts: _Verdicts, h: jax.Array, case: _Case, fit: Fit, index: int
) -> _Verdicts:
    (inputs, returns, live, bent), fits = case.reach, list(verdicts[0])
    # Level 0's episodes took a random action there, and not the greedy one.
    refuted = (h > 0) & live.any() & fit.ok
    refuted &= _mispredicts(fit, inputs[:TRAIL_EPISODES], returns, case.level.y, live, case.summed)
    status = first_status((refuted, Status.MISFIT), otherwise=fit.status)
    fits[index] = set_level(fits[index], h, replace(fit, status=status))
    return tuple(fits), verdicts[1].at[h].set(bent)


def _mispredicts(
    fit: Fit,
    x: jax.Array,
    returns: jax.Array,
    labels: jax.Array,
    live: jax.Array,
    summed: jax.Array,
) -> jax.Array:
    """Whether the returns that followed greedy actions at `x` contradict the fit."""
    errors = returns - fit.model(x)
    origin = far_mean(labels[:, None])[0]
    round_off = excused_error(rms(returns - origin) + rms(labels - origin), origin, summed)
    if fit.uncertainty is None:
        return rms(errors) > round_off
    chance = jnp.hypot(
        jnp.maximum(errors.std(), fit.residual * rms(labels)) / jnp.sqrt(live.sum()),
        rms(fit.stderr(x)),
    )
    return (live.sum() >= _FEW_RETURNS) & (jnp.abs(errors.mean()) > 5 * chance + round_off)
