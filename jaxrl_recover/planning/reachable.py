"""Judging an online level on the features that can be reached there.

Those are known only once the earlier levels have run their episodes, so the verdicts come last.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import nonzero, rms, take
from jaxrl_recover.planning.claims import falsely_affine
from jaxrl_recover.planning.episodes import Episodes, live_rows, spread_actions
from jaxrl_recover.planning.labels import TRAIL_EPISODES, Trail, features_of
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.signature import Signature, find_signature
from jaxrl_recover.planning.statewise import map_states
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.judge import Domain, default_tolerance, judge, promised_error
from jaxrl_recover.recovery.noise import Noise
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.tracing import compiled, replace

# For each visited state: a continuous set's random actions, and the most of a finite set's.
_RANDOM_ACTIONS, _LISTED_ACTIONS = 5, 64
_FEW_RETURNS = 30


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
