"""The compiled stages of the bound for finite actions: start paths, and try each action."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.bounds.quasi_random import QuasiRandom, masks
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import Simulator, State, allowed_rows, find_signature
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like
from jaxrl_recover.solving.importance import PERIOD, Proposal


class Expansion(NamedTuple):
    """What each action leads to from each of n states.

    Attributes:
        chosen: The row of the policy's action, or -1 if it is not an action.
        share: The weight of the key that leads on, under a proposal.
        residuals: Estimates of the Bellman residuals.
        variances: Those of a residual's single draws if they are stratified, and otherwise 0.
    """

    value: Float[np.ndarray, " n"]
    chosen: Int[np.ndarray, " n"]
    share: Float[np.ndarray, " n"]
    residuals: Float[np.ndarray, "n actions"]
    variances: Float[np.ndarray, "n actions"]
    allowed: Bool[np.ndarray, "n actions"]
    running: Bool[np.ndarray, "n actions"]
    states: State


@compiled("count", "dtype", level=0)
def draw_starts(
    key: jax.Array, sim: Simulator, first: int, count: int, dtype: np.dtype
) -> tuple[State, Bool[Array, " n"]]:
    """Return the starts of the paths that are numbered from `first`, and which are running."""
    start = begin_at_reset(jax.random.fold_in(key, first), sim, find_signature(sim, dtype), count)
    return jax.tree.map(as_plain_array, start.states), start.running


@compiled("dtype", level=1)
def expand(
    key: jax.Array,
    problem: Relaxation,
    proposal: Proposal | None,
    h: Int[Array, ""],
    path: Int[Array, " n"],
    rare: Bool[Array, " n"],
    states: State,
    draws: Int[Array, ""],
    dtype: np.dtype,
) -> Expansion:
    """Try every action at each state, and estimate its Bellman residual from `draws` draws.

    A path's states and actions share their draws, so most of the error cancels. The draws are
    stratified where the noise allows. Under a proposal, paths that are `rare` go on by a rare key.
    """
    sim, values, policy = problem
    assert isinstance(sim.actions, Finite)
    signature, count, tried = find_signature(sim, dtype), len(path), sim.actions.array
    states = jax.tree.map(restore_like, states, signature.state)
    start = Episodes(states, jnp.zeros(count, dtype), jnp.ones(count, bool), jnp.int32(0))
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.fold_in(key, h)))(path)
    actions = jnp.broadcast_to(tried[:, None], (len(tried), count, *tried.shape[1:]))
    actions = jax.vmap(partial(permitted, sim, h, states))(actions)
    value, ones = values(h, states).astype(dtype), jnp.ones(count, dtype)
    split, fold_in = split_step(sim, signature), jax.vmap(jax.random.fold_in, (0, None))
    if quasi := None if proposal else QuasiRandom.of(split.draw):
        seeds = jax.vmap(quasi.seed)(fold_in(keys, 1))
        on_words = replace(sim, step=lambda words, *at: split.transition(quasi.noise(words), *at))

    def step(draw: jax.Array | int, rare: jax.Array) -> tuple[Episodes, jax.Array]:
        drawn, share = fold_in(keys, draw), ones
        if proposal is not None:
            drawn, share = proposal.draw(drawn, path, rare)
        return jax.vmap(partial(advance, drawn, sim, signature, h, start))(actions), share

    def inner_step(draw: jax.Array) -> tuple[Episodes, jax.Array]:
        if quasi:
            words = seeds.words ^ masks(draw, quasi.size)[seeds.columns]
            return jax.vmap(partial(advance, words, on_words, signature, h, start))(actions), ones
        after, share = step(draw + 1, is_rare := draw % PERIOD == 0)
        if proposal is not None:
            share *= jnp.where(is_rare, float(PERIOD), PERIOD / (PERIOD - 1))
        return after, share

    def following(states: State) -> jax.Array:
        return values(jnp.minimum(h + 1, sim.horizon - 1), states).astype(dtype)

    def add_draw(draw: jax.Array, totals: jax.Array) -> jax.Array:
        after, share = inner_step(draw)
        live = after.running & (h + 1 < sim.horizon)
        if sim.terminal is None:
            later = following(jax.tree.map(lambda it: jax.lax.collapse(it, 0, 2), after.states))
        else:  # An action that always stops needs no values.
            later = jax.lax.map(
                lambda it: jax.lax.cond(it[0].any(), following, lambda _: 0 * value, it[1]),
                (live, after.states),
            )
        later = jnp.where(live, later.reshape(live.shape), 0)
        residuals = share * (after.returns + sim.discount * later - value)
        return totals + jnp.stack([residuals, residuals**2])

    totals = jax.lax.fori_loop(
        jnp.int32(0), draws, add_draw, jnp.zeros((2, len(tried), count), dtype)
    )
    means, squares = totals / jnp.maximum(draws, 1).astype(dtype)
    variances = jnp.fmax(squares - means**2, 0) if quasi else jnp.zeros_like(means)
    (after, share), own = step(0, rare), policy(h, states)
    inside = jax.vmap(sim.actions.contains)(own.astype(jnp.float32))
    means, variances, running, states = jax.tree.map(
        lambda it: as_plain_array(it).swapaxes(0, 1),
        (means, variances, after.running, after.states),
    )
    chosen = jnp.where(inside, jax.vmap(sim.actions.nearest)(own), -1)
    allowed = jax.vmap(partial(allowed_rows, sim, h))(start.states)
    return Expansion._make((value, chosen, share, means, variances, allowed, running, states))
