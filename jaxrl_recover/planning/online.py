"""The verdicts on an online plan's levels.

An online level is judged on the features that episodes can reach there. Those are known only once
the earlier levels have run their episodes, so the verdicts take a second pass.
"""

from functools import partial
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.backward import Stages, induct_backward
from jaxrl_recover.mdp.rollouts import Episodes, live_rows, map_states, spread_actions
from jaxrl_recover.mdp.simulator import LEVEL, find_signature
from jaxrl_recover.numerics.arrays import rms, take, zero_stacks
from jaxrl_recover.planning.backward import OnlineEstimate, PlannedLevels, set_level
from jaxrl_recover.planning.checks import is_falsely_affine
from jaxrl_recover.planning.labels import KEPT_TRAJECTORIES, LabelTrajectories, features_of
from jaxrl_recover.planning.policy import Families, GreedyPolicy
from jaxrl_recover.planning.settings import CheckTuning
from jaxrl_recover.planning.support import are_among
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.origin import far_mean
from jaxrl_recover.recovery.verdict import Domain, default_tolerance, excused_error, judge
from jaxrl_recover.status import Status, first_status

_SIGMAS = 5


class _ReachedFeatures(NamedTuple):
    """What the episodes that came to a level show of it."""

    inputs: Float[Array, "m d"]  # The features of their greedy actions, and then of others.
    returns: Float[Array, " episodes"]  # The returns that followed the greedy actions.
    live: Bool[Array, " episodes"]
    not_affine: Bool[Array, ""]  # The simulator's `affine=True` is seen to be false.


class _VerdictInputs(NamedTuple):
    """All that an online level is judged on."""

    key: Array
    level: OnlineEstimate
    domain: Domain
    reached: _ReachedFeatures
    summed: Int[Array, ""]  # The number of rewards in each label.


_Verdicts: TypeAlias = tuple[tuple[Fit, ...], Array]


def judge_online(
    key: Array, policy: GreedyPolicy, state: PlannedLevels, tuning: CheckTuning
) -> _Verdicts:
    """Return a stack of judged fits for each family, and the levels where `affine` is false."""

    def stages(index: int) -> Stages[_Verdicts]:
        family = Families([policy.families[index]])

        def gather(_: object, h: Array) -> _VerdictInputs:
            assert state.visited is not None
            reached = _reached_features(key, policy, h, state.visited, tuning)
            stack = state.fits[index]
            return _verdict_inputs(
                key, policy.without_functions(), h, index, stack, reached, tuning
            )

        store = partial(_store_verdict, index=index, tuning=tuning)
        return Stages(gather, lambda _, h, inputs: _judge(family, inputs), store)

    def fit_shapes(index: int) -> Fit:
        inputs = jax.eval_shape(partial(stages(index).label, cast(_Verdicts, None)), LEVEL)
        return _traced_judge.eval_shape(Families([policy.families[index]]), inputs)

    indices = range(len(policy.families))
    shapes = tuple(map(fit_shapes, indices)), jax.ShapeDtypeStruct((), bool)
    blank = zero_stacks(shapes, policy.sim.horizon)
    return induct_backward(list(map(stages, indices)), policy.schedule, blank)


@compiled("tuning", level=1)
def _reached_features(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    visited: LabelTrajectories,
    tuning: CheckTuning,
) -> _ReachedFeatures:
    """Return the features of greedy and other actions, at the states visited on level h."""
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    live, count, each = visited.running[h], KEPT_TRAJECTORIES, tuning.random_actions
    states, running, returns = take(take(visited, h), live_rows(live))
    if isinstance(sim.actions, Finite):
        options = len(sim.actions.array)
        each = max(min(options, tuning.max_listed_actions), -(-options // count))
    others = spread_actions(_level_keys(key, h)[0], sim, signature, count * each)
    episodes = Episodes(states, returns, running, jnp.int32(0))
    greedy = map_states(sim, lambda state: policy.maximize(h, state).action, episodes)
    rows = jnp.concatenate([jnp.arange(count), jnp.arange(count * each) // each])
    inputs = features_of(policy, h, take(states, rows), jnp.concatenate([greedy, others]))
    not_affine = jax.vmap(partial(is_falsely_affine, sim, h))(states, others[:count])
    return _ReachedFeatures(inputs, returns, live, live.any() & not_affine.any())


def _level_keys(key: Array, h: Int[Array, ""]) -> Array:
    return jax.random.split(jax.random.fold_in(key, h))


@compiled("index", "tuning", level=1)
def _verdict_inputs(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    index: int,
    stack: OnlineEstimate,
    reached: _ReachedFeatures,
    tuning: CheckTuning,
) -> _VerdictInputs:
    """Return level h's estimate, with the domain on which it must be determined."""
    (domain_key, judge_key), level, used = _level_keys(key, h), take(stack, h), reached.live.any()
    x, actions = level.x, policy.sim.actions
    # A level that no episode lives to see needs only to match its own samples.
    inputs = jnp.where(used, reached.inputs, x[jnp.arange(len(reached.inputs)) % len(x)])
    sampled, generic = ~used, True
    if isinstance(actions, Finite):
        options = len(actions.array)
        sampled |= (options <= tuning.max_listed_actions) & are_among(domain_key, inputs, x).all()
        # Theorem 4.9: a curved family can vanish at all but one of finitely many points.
        generic = getattr(policy.families[index], "linear", False) or options <= len(x)
    domain = Domain(inputs, sampled, jnp.bool_(generic))
    return _VerdictInputs(judge_key, level, domain, reached, policy.sim.horizon - h)


def _judge(family: Families, inputs: _VerdictInputs) -> Fit:
    key, (estimate, noise, x, y), domain, _, summed = inputs
    tolerance = cast(Array, np.asarray(default_tolerance(y.dtype), y.dtype))
    return judge(key, family[0], estimate, x, y, tolerance, noise, domain, summed)


_traced_judge = jax.jit(_judge, static_argnames="family")  # It only remembers the shapes.


@compiled("index", "tuning", level=0)
def _store_verdict(
    verdicts: _Verdicts,
    h: Int[Array, ""],
    inputs: _VerdictInputs,
    fit: Fit,
    index: int,
    tuning: CheckTuning,
) -> _Verdicts:
    """Store level h's fit, as a `MISFIT` if the episodes that came there contradict it."""
    reached, fits = inputs.reached, list(verdicts[0])
    # Level 0's episodes took a random action there, and not the greedy one.
    refuted = (h > 0) & reached.live.any() & fit.ok & _mispredicts(fit, inputs, tuning)
    status = first_status((refuted, Status.MISFIT), otherwise=fit.status)
    fits[index] = set_level(fits[index], h, replace(fit, status=status))
    return tuple(fits), verdicts[1].at[h].set(reached.not_affine)


def _mispredicts(fit: Fit, inputs: _VerdictInputs, tuning: CheckTuning) -> Bool[Array, ""]:
    """Return whether the returns that followed the greedy actions contradict the fit."""
    (features, returns, live, _), labels = inputs.reached, inputs.level.y
    x = features[:KEPT_TRAJECTORIES]
    errors, origin = returns - fit.model(x), far_mean(labels[:, None])[0]
    round_off = excused_error(rms(returns - origin) + rms(labels - origin), origin, inputs.summed)
    if fit.uncertainty is None:
        return rms(errors) > round_off
    count, deviation = (
        live.sum(dtype=x.dtype),
        jnp.maximum(errors.std(), fit.residual * rms(labels)),
    )
    stderr = jnp.hypot(deviation / jnp.sqrt(count), rms(fit.stderr(x)))
    return (count >= tuning.min_returns) & (jnp.abs(errors.mean()) > _SIGMAS * stderr + round_off)
