"""Gradient penalties: a charge for foresight that is linear in the actions (Brown and Smith 2014).

Let G_t be the gradient of a path's return in the action of level t, while the policy answers the
change on later levels. Let m_t be its mean over several futures from the same state, of which the
path's own is one. Other actions are charged `sum_t (G_t - m_t) . u_t`, where u_t is their departure
from the policy, linearised along the path. On level t, u_t is known and the futures are
exchangeable, so the charge has mean zero unless the actions see ahead.

The policy's answer damps the noise in m_t. Where the policy is at a limit it follows that limit,
which puts the limit's price into G_t.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Box
from jaxrl_recover.bounds.antithetic import mirrored
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.mdp.limits import interval
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.rollouts import begin_at_reset, discount_over
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import nonzero, take
from jaxrl_recover.solving.importance import Proposal

_RARE_DRAWS = 0.25  # On a path, under importance sampling.
# Shares of the feasible interval: a nudge, and the distance within which an action is at a limit.
_NUDGE, _NEAR = 0.01, 0.02


class Futures(NamedTuple):
    """The noise of several futures for each of n paths, and each draw's likelihood ratio.

    Both are (H, n, futures, ...). A future keeps its noise whichever level it branches from.
    """

    noise: Noise
    ratios: jax.Array


class PolicyPaths(NamedTuple):
    """The policy's own episodes on n paths, (H, n, ...)."""

    noise: Noise
    ratios: jax.Array
    states: State
    actions: jax.Array
    rewards: jax.Array  # Discounted to level 0.


class Gradients(NamedTuple):
    """Of some futures, in the action that they branch by. All are (H, n, dim) or (H, n, 1)."""

    first: jax.Array  # The first future's.
    total: jax.Array  # Weighted by the likelihood ratios.
    weight: jax.Array

    def joined(self, others: "Gradients") -> "Gradients":
        return Gradients(self.first, self.total + others.total, self.weight + others.weight)

    @property
    def mean(self) -> jax.Array:
        return self.total / nonzero(self.weight)


@compiled("futures", "dtype", level=1)
def draw_futures(
    key: jax.Array,
    sim: Simulator,
    proposal: Proposal | None,
    numbers: np.ndarray,
    futures: int,
    dtype: np.dtype,
) -> Futures:
    """Draw an even number of futures for each path, whose number chooses the proposal's pool.

    With no proposal, they come in antithetic pairs where that is possible.
    """
    draw = split_step(sim, find_signature(sim, dtype)).draw
    shape = sim.horizon, len(numbers), futures
    keys, ratios = jax.random.split(key, math.prod(shape)), jnp.ones(shape, dtype)
    if proposal is not None:
        chance = _RARE_DRAWS / sim.horizon
        coins, picks = jax.vmap(jax.random.split, out_axes=1)(keys)
        rare = jax.vmap(lambda key: jax.random.bernoulli(key, chance))(coins)
        keys, shares = proposal.draw(picks, jnp.broadcast_to(numbers[:, None], shape).ravel(), rare)
        ratios = (shares / jnp.where(rare, chance, 1 - chance)).astype(dtype).reshape(shape)
    if proposal is None and (mirror := mirrored(draw)):
        pairs = zip(jax.vmap(draw)(keys[::2]), jax.vmap(mirror)(keys[::2]), strict=True)
        noise = [jax.lax.collapse(jnp.stack(it, axis=1), 0, 2) for it in pairs]
    else:
        noise = jax.vmap(draw)(keys)
    return Futures([it.reshape(*shape, *it.shape[1:]) for it in noise], ratios)


@compiled("dtype", level=0)
def follow_policy(
    key: jax.Array, problem: Relaxation, futures: Futures, dtype: np.dtype
) -> PolicyPaths:
    """Play the policy from fresh starts, with each path's first future as its own noise."""
    sim, (noise, ratios) = problem.sim, take(futures, np.s_[:, :, 0])
    start = begin_at_reset(key, sim, find_signature(sim, dtype), ratios.shape[1]).states

    def level(states: State, given: PyTree) -> PyTree:
        h, noise = given
        actions = _act(problem, h, states, dtype)
        rewards, following = _step(sim, noise, h, states, actions, dtype)
        return following, (states, actions, rewards)

    return PolicyPaths(noise, ratios, *jax.lax.scan(level, start, (_levels(sim), noise))[1])


@compiled("dtype", level=1)
def branch_gradients(
    problem: Relaxation, own: PolicyPaths, futures: Futures, dtype: np.dtype
) -> Gradients:
    """Branch from every level's state by its action, and let the policy go on in each future."""
    sim, (_, count, each) = problem.sim, futures.ratios.shape
    noise = [jax.lax.collapse(it, 1, 3) for it in futures.noise]

    def total(chosen: jax.Array, first: jax.Array, starts: State) -> jax.Array:
        def advance(carry: PyTree, h: jax.Array, noise: Noise) -> PyTree:
            states, returns = carry
            actions = jnp.where(h == first, chosen, _act(problem, h, states, dtype))
            rewards, states = _step(sim, noise, h, states, actions, dtype)
            return states, returns + rewards.sum()

        @partial(jax.checkpoint, prevent_cse=False)
        def level(carry: PyTree, given: PyTree) -> PyTree:
            return jax.lax.cond(given[0] < first, lambda it, *_: it, advance, carry, *given), None

        return jax.lax.scan(level, (starts, jnp.zeros((), dtype)), (_levels(sim), noise))[0][1]

    def at_level(given: PyTree) -> Gradients:
        h, weights, (actions, states) = given
        actions, states = jax.tree.map(lambda it: jnp.repeat(it, each, axis=0), (actions, states))
        found = jax.grad(total)(actions, h, states).reshape(count, each, -1)
        return Gradients(found[:, 0], jnp.sum(weights * found, axis=1), weights.sum(axis=1))

    weights = jax.lax.cumprod(futures.ratios, axis=0, reverse=True)[..., None]
    return jax.lax.map(at_level, (_levels(sim), weights, (own.actions, own.states)))


@compiled(level=0)
def nudged(sim: Simulator, own: PolicyPaths, here: Gradients) -> PolicyPaths:
    """Move each action a little way up its mean gradient, and leave the states as they are."""
    assert isinstance(sim.actions, Box)
    between = jax.vmap(jax.vmap(partial(interval, sim.actions, sim.limits), (None, 0)))
    low, high = between(_levels(sim), own.states)
    moves = _NUDGE * (high - low) * jnp.sign(here.mean)
    actions = jnp.clip(own.actions + moves, low, high)
    return own._replace(actions=actions.astype(own.actions.dtype))


@compiled("dtype", level=0)
def prices(
    problem: Relaxation, own: PolicyPaths, here: Gradients, there: Gradients, dtype: np.dtype
) -> jax.Array:
    """Return the charge for each unit by which an action exceeds the policy's, (H, n, dim).

    A policy may rightly aim at a kink, such as one of a few demands. The gradient on neither side
    of it has a mean of 0, but a supergradient between them does. So G mixes the gradients `here`
    and at the nudged actions `there`, to bring m near 0. That treats all futures alike.
    """
    sim = problem.sim

    def level(states: State, given: PyTree) -> PyTree:
        h, noise, actions = given
        departures = actions - _act(problem, h, states, dtype)
        return _step(sim, noise, h, states, actions, dtype)[1], departures

    def departures(actions: jax.Array) -> jax.Array:
        return jax.lax.scan(level, take(own.states, 0), (_levels(sim), own.noise, actions))[1]

    fall = here.mean - there.mean
    share = jnp.where(fall == 0, 0, jnp.clip(here.mean / nonzero(fall), 0, 1))
    surprises = (1 - share) * (here.first - here.mean) + share * (there.first - there.mean)
    return jax.vjp(departures, own.actions)[1](surprises)[0]


def _levels(sim: Simulator) -> jax.Array:
    return jnp.arange(sim.horizon, dtype=jnp.int32)


def _act(problem: Relaxation, h: jax.Array, states: State, dtype: np.dtype) -> jax.Array:
    """Return the policy's actions within their limits. One near a limit has that limit's slope."""
    sim, actions = problem.sim, problem.policy(h, states).astype(dtype)
    if not isinstance(sim.actions, Box):
        return actions
    low, high = jax.vmap(partial(interval, sim.actions, sim.limits, h))(states)
    near, fixed = _NEAR * (high - low), jax.lax.stop_gradient
    followed = jnp.where(actions >= high - near, high, actions)
    followed = jnp.where(actions <= low + near, low, followed)
    return (fixed(jnp.clip(actions, low, high)) + (followed - fixed(followed))).astype(dtype)


def _step(
    sim: Simulator, noise: Noise, h: jax.Array, states: State, actions: jax.Array, dtype: np.dtype
) -> tuple[jax.Array, State]:
    """Return the rewards, discounted to level 0, and the next states."""
    transition = split_step(sim, find_signature(sim, dtype)).transition
    rewards, states = jax.vmap(transition, (0, None, 0, 0))(noise, h, states, actions)
    return discount_over(sim, h, dtype) * rewards.astype(dtype), states
