"""Gradient penalties: a charge for foresight that is linear in the actions (Brown and Smith 2014).

Let G_t be the gradient of a path's return in the action of level t, while the policy answers the
change on later levels. Let m_t be its mean over several futures from the same state, of which the
path's own is one. Other actions are charged `sum_t (G_t - m_t) . u_t`, where u_t is their departure
from the policy, linearised along the path. On level t, u_t is known and the futures are
exchangeable, so the charge has mean zero unless the actions see ahead. The same holds for a charge
on the departure of that level's state.

The policy's answer damps the noise in m_t. Where the policy is at a limit it follows that limit,
which puts the limit's price into G_t.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Box
from jaxrl_recover.bounds.mixture import Mixture
from jaxrl_recover.bounds.quasi_random import QuasiRandom, Seed, masks
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.mdp.limits import interval
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.rollouts import begin_at_reset, discount_over
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import take

AT_LIMIT = 0.02  # An action within this share of its interval from a limit is taken to follow it.


class Futures(NamedTuple):
    """The noise of several futures for each path, and each draw's likelihood ratio.

    A future keeps its noise whichever level it branches from.
    """

    noise: Noise  # Its leading axes are those of `ratios`.
    ratios: Float[Array, "horizon paths futures"]


class PolicyPaths(NamedTuple):
    """The policy's own episodes. The leading axes of every array are the level and the path."""

    noise: Noise
    ratios: Float[Array, " horizon *paths"]
    states: State
    actions: Float[Array, "horizon *paths dim"]
    rewards: Float[Array, " horizon *paths"]  # Discounted to level 0.
    limits: Float[Array, "horizon *paths 2 dim"] | None  # The low and the high one, in a `Box`.


class Gradients(NamedTuple):
    """The gradients of futures' returns on the level that they branch from.

    The entries are the action's, and then the floats of the state.
    """

    each: Float[Array, "horizon paths futures entries"]
    weights: Float[Array, "horizon paths futures"]  # Likelihood ratios from that level on.
    totals: Float[Array, "horizon paths dim+1"]  # Weighted sums for the action, and the weight.


@compiled("futures", "dtype", level=1)
def draw_futures(
    key: jax.Array,
    sim: Simulator,
    proposal: Mixture | None,
    numbers: Int[np.ndarray, " paths"],
    first: np.int32,
    futures: int,
    dtype: np.dtype,
) -> Futures:
    """Draw each path's futures from number `first` on. A path's number chooses its pool of keys.

    One key's futures are stratified together, unless some draw is out of reach.
    """
    draw = split_step(sim, find_signature(sim, dtype)).draw
    shape, wanted = (sim.horizon, len(numbers), futures), jnp.arange(futures, dtype=jnp.int32)
    ratios, keys = jnp.ones(shape, dtype), jax.random.split(key, shape[:2])

    def stratified(seed: Callable[[jax.Array], Seed], size: int) -> jax.Array:
        def masked(seeds: Seed, table: jax.Array) -> jax.Array:
            return (seeds.words ^ table[:, seeds.columns]).swapaxes(0, 1)

        table = jax.vmap(partial(masks, columns=sim.horizon * size))(first + wanted)
        seeds = jax.vmap(jax.vmap(seed))(keys)
        return jax.vmap(masked, (0, 1))(seeds, table.reshape(futures, -1, size)).reshape(-1, size)

    if proposal is not None:
        words = stratified(lambda key: Seed(jax.random.bits(key, (1,), jnp.uint32), wanted[:1]), 1)
        picked, ratios = proposal.pick(
            words[:, 0], jnp.broadcast_to(numbers[:, None], shape).ravel()
        )
        noise, ratios = jax.vmap(draw)(picked), ratios.reshape(shape)
    elif quasi := QuasiRandom.of(draw):
        noise = jax.vmap(quasi.noise)(stratified(quasi.seed, quasi.size))
    else:
        noise = jax.vmap(draw)(jax.random.split(jax.random.fold_in(key, first), math.prod(shape)))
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
        actions, limits = _act(problem, h, states, dtype), _limits(sim, h, states, dtype)
        rewards, following = _step(sim, noise, h, states, actions, dtype)
        return following, (states, actions, rewards, limits and jnp.stack(limits, axis=1))

    return PolicyPaths(noise, ratios, *jax.lax.scan(level, start, (_levels(sim), noise))[1])


@compiled("dtype", level=1)
def branch_gradients(
    problem: Relaxation,
    own: PolicyPaths,
    futures: Futures,
    nudges: Float[np.ndarray, "horizon paths dim"] | None,
    dtype: np.dtype,
) -> Gradients:
    """Branch from every level's state, and let the policy go on in each future.

    With `nudges`, the first action is moved by them, and the policy answers by its linearisation
    along the same future without the nudge. The gradient then changes only as the return's does.
    """
    sim, (_, count, each) = problem.sim, futures.ratios.shape
    noise = [jax.lax.collapse(it, 1, 3) for it in futures.noise]

    def total(moves: jax.Array, floats: list[jax.Array], first: jax.Array, starts: State) -> PyTree:
        def advance(carry: PyTree, h: jax.Array, noise: Noise) -> PyTree:
            (states, unnudged, returns), act = carry, partial(_act, problem, h, dtype=dtype)
            if nudges is None:
                actions = act(states)
            else:
                usual, actions = _linearised(act, unnudged, states)
                unnudged = _step(sim, noise, h, unnudged, usual, dtype)[1]
            actions += jnp.where(h == first, moves, 0)
            rewards, states = _step(sim, noise, h, states, actions, dtype)
            return states, unnudged, returns + rewards.sum()

        @partial(jax.checkpoint, prevent_cse=False)
        def level(carry: PyTree, given: PyTree) -> PyTree:
            return jax.lax.cond(given[0] < first, lambda it, *_: it, advance, carry, *given), None

        start = _with_floats(starts, floats), None if nudges is None else starts
        return jax.lax.scan(level, (*start, jnp.zeros((), dtype)), (_levels(sim), noise))[0][2]

    def at_level(given: PyTree) -> jax.Array:
        h, branches = given
        moves, states = jax.tree.map(lambda it: jnp.repeat(it, each, axis=0), branches)
        found = jax.grad(total, (0, 1))(moves, _floats(states), h, states)
        return _side_by_side(found, dtype).reshape(count, each, -1)

    moves = jnp.zeros_like(own.actions) if nudges is None else nudges
    found = jax.lax.map(at_level, (_levels(sim), (moves, own.states)))
    weights = jax.lax.cumprod(futures.ratios, axis=0, reverse=True)[..., None]
    terms = jnp.concatenate([weights * found[..., : moves.shape[2]], weights], axis=3)
    return Gradients(found, weights[..., 0], terms.sum(axis=2))


@compiled("dtype", level=0)
def action_prices(
    problem: Relaxation,
    own: PolicyPaths,
    charges: Float[np.ndarray, "horizon paths entries"],
    dtype: np.dtype,
) -> Float[Array, "horizon paths dim"]:
    """Restate charges on departures from the policy and its states as charges on the actions."""
    sim = problem.sim

    def level(states: State, given: PyTree) -> PyTree:
        h, noise, actions = given
        departures = actions - _act(problem, h, states, dtype), _floats(states)
        return _step(sim, noise, h, states, actions, dtype)[1], _side_by_side(departures, dtype)

    def departures(actions: jax.Array) -> jax.Array:
        return jax.lax.scan(level, take(own.states, 0), (_levels(sim), own.noise, actions))[1]

    return jax.vjp(departures, own.actions)[1](charges)[0]


def _levels(sim: Simulator) -> Int[Array, " horizon"]:
    return jnp.arange(sim.horizon, dtype=jnp.int32)


def _floats(states: State) -> list[jax.Array]:
    return [it for it in jax.tree.leaves(states) if jnp.issubdtype(it.dtype, jnp.floating)]


def _with_floats(states: State, floats: list[jax.Array]) -> State:
    """Return the states with these arrays in place of their floats."""
    given = iter(floats)
    return jax.tree.map(
        lambda it: next(given) if jnp.issubdtype(it.dtype, jnp.floating) else it, states
    )


def _side_by_side(batches: PyTree, dtype: np.dtype) -> Float[Array, "n entries"]:
    return jnp.hstack([jax.vmap(jnp.ravel)(it).astype(dtype) for it in jax.tree.leaves(batches)])


def _linearised(
    act: Callable[[State], jax.Array], origins: State, states: State
) -> tuple[Float[Array, "n dim"], Float[Array, "n dim"]]:
    """Return the actions at `origins`, and what the linearisation there gives at `states`."""
    floats = _floats(origins)
    offsets = jax.tree.map(jnp.subtract, _floats(states), floats)
    actions, changes = jax.jvp(lambda it: act(_with_floats(origins, it)), [floats], [offsets])
    return actions, actions + changes


def _limits(sim: Simulator, h: jax.Array, states: State, dtype: np.dtype) -> list[jax.Array] | None:
    """Return the lowest and the highest action at each state, or None for a `Ball`."""
    if not isinstance(sim.actions, Box):
        return None
    found = jax.vmap(partial(interval, sim.actions, sim.limits, h))(states)
    return [it.astype(dtype) for it in found]


def _act(
    problem: Relaxation, h: jax.Array, states: State, dtype: np.dtype
) -> Float[Array, "n dim"]:
    """Return the policy's actions within their limits. One near a limit has that limit's slope."""
    actions = problem.policy(h, states).astype(dtype)
    if (limits := _limits(problem.sim, h, states, dtype)) is None:
        return actions
    low, high = limits
    near, fixed = AT_LIMIT * (high - low), jax.lax.stop_gradient
    followed = jnp.where(actions >= high - near, high, actions)
    followed = jnp.where(actions <= low + near, low, followed)
    return fixed(jnp.clip(actions, low, high)) + (followed - fixed(followed))


def _step(
    sim: Simulator,
    noise: Noise,
    h: jax.Array,
    states: State,
    actions: Float[Array, "n dim"],
    dtype: np.dtype,
) -> tuple[Float[Array, " n"], State]:
    """Return the rewards, discounted to level 0, and the next states."""
    transition = split_step(sim, find_signature(sim, dtype)).transition
    rewards, states = jax.vmap(transition, (0, None, 0, 0))(noise, h, states, actions)
    return discount_over(sim, h, dtype) * rewards.astype(dtype), states
