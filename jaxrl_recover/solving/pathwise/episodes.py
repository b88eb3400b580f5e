"""Episodes under an actor, kept whole so that they can be differentiated.

An endless problem is played in windows. Actions in a window's first half are learned from, and
its second half shows their consequences. That half's length, the lookahead, may change from call
to call with no new compilation, since blocks of steps beyond it are skipped.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.limits import clip
from jaxrl_recover.mdp.noise import Noise, split_step
from jaxrl_recover.mdp.simulator import State
from jaxrl_recover.numerics.arrays import as_plain_array, choose, is_float, zeros_like_result
from jaxrl_recover.solving.pathwise.networks import Actor, level_features
from jaxrl_recover.solving.pathwise.policy import to_actions
from jaxrl_recover.solving.pathwise.problem import BLOCK, TrainingProblem


class EpisodeDraws(NamedTuple):
    """Everything but the actor that decides a batch of episodes.

    Attributes:
        key: The bits of the key that draws the simulator's noise and the exploration.
        noise_ids: Episodes with equal numbers here meet the same noise in the simulator.
        lookahead: Half of an endless problem's window, in blocks.
        cutoff: Episodes are truncated after this many steps.
        exploration: The deviation of the independent noise on every raw action.
        shifts: They are added to the raw actions, from step `shift_start` to `shift_end` inclusive.
        rounded: Integer actions are rounded, as they are when the policy acts.
    """

    starts: State
    key: UInt32[Array, " bits"]
    noise_ids: Int[Array, " n"]
    lookahead: Int[Array, ""]
    cutoff: Int[Array, ""]
    exploration: Float[Array, ""]
    shifts: Float[Array, "n dim"]
    shift_start: Int[Array, " n"]
    shift_end: Int[Array, " n"]
    rounded: Bool[Array, ""]

    def is_shifted(self, t: Int[Array, "..."]) -> Bool[Array, "... n"]:
        """Return whether each episode's raw action is shifted at step t."""
        return (self.shift_start <= t) & (t <= self.shift_end)

    def offsets(
        self, t: Int[Array, ""], perturbations: Float[Array, "n dim"]
    ) -> Float[Array, "n dim"]:
        """Return what is added to the raw actions of step t: the exploration and the shifts."""
        shifts = jnp.where(self.is_shifted(t)[:, None], self.shifts, 0)
        return self.exploration * perturbations + shifts


class Window(NamedTuple):
    """The stored steps of a batch of episodes. Steps beyond the present window hold zeros.

    Attributes:
        perturbations: The standard normal draws of the exploration.
        rewards: The simulator's rewards times the `weights`.
        weights: The importance weight of the episode up to and including each step.
    """

    states: State
    running: Bool[Array, "T n"]
    noise: Noise
    perturbations: Float[Array, "T n dim"]
    actions: Float[Array, "T n dim"]
    rewards: Float[Array, "T n"]
    weights: Float[Array, "T n"]

    def count_steps(self) -> Int[Array, ""]:
        """Return the simulator steps that the episodes took."""
        return self.running.sum(dtype=jnp.int32)


@custom_vmap
def shared_lookahead(lookahead: Int[Array, ""]) -> Int[Array, ""]:
    """Return the lookahead, or under `vmap` the longest of the batch, as the bound of a loop.

    If a loop's bound differed within a batch, each of its turns would copy every stored step.
    """
    return lookahead


@shared_lookahead.def_vmap
def _longest_lookahead(count: int, mapped: PyTree, lookaheads: jax.Array) -> tuple[jax.Array, bool]:
    return shared_lookahead(lookaheads.max()), False


def make_step(problem: TrainingProblem, draws: EpisodeDraws) -> Callable[..., PyTree]:
    """Return the function (actor, t, states, noise, offsets) -> (rewards, next states), actions."""
    sim, signature = problem.sim, problem.signature
    transition = jax.vmap(split_step(sim, signature).transition, (0, None, 0, 0))

    def step(actor: Actor, t: jax.Array, states: State, noise: Noise, offsets: jax.Array) -> PyTree:
        h = problem.level(t)
        x = actor.standardise(problem.observe(states, t))
        raw = actor.weights(x, level_features(h, sim.horizon, problem.dtype)) + offsets
        # A clip that is sharper than the exploration would hide raw actions beyond a limit from it.
        least = jnp.log(jnp.where(draws.rounded, 0, draws.exploration))
        actor = actor._replace(softness=jnp.logaddexp(actor.softness, least))
        actions = to_actions(actor, sim.actions, sim.limits, h, states, raw)
        if problem.integers is not None:
            to_limits = jax.vmap(partial(clip, problem.integers, sim.limits, h))
            whole = to_limits(states, jnp.round(actions)).astype(actions.dtype)
            actions = jnp.where(draws.rounded | (not is_float(signature.action)), whole, actions)
        return transition(noise, h, states, actions.astype(signature.action.dtype)), actions

    return step


@compiled(level=1)
def play(problem: TrainingProblem, actor: Actor, draws: EpisodeDraws) -> Window:
    """Play one window of a batch of episodes."""
    sim, count, step = problem.sim, problem.batch_size, make_step(problem, draws)
    draw, key = split_step(sim, problem.signature).draw, jax.random.wrap_key_data(draws.key)

    def advance(carry: PyTree, inputs: PyTree) -> PyTree:
        (states, running), (t, noise, perturbations) = carry, inputs
        offsets = draws.offsets(t, perturbations)
        (rewards, next_states), actions = step(actor, t, states, noise, offsets)
        stored = jax.tree.map(as_plain_array, states), running, actions, rewards
        if sim.terminal is not None:
            next_states = jax.vmap(choose)(running, next_states, states)
            running &= ~problem.is_terminal(next_states, jnp.minimum(t + 1, problem.length - 1))
        return (next_states, running & (t + 1 < draws.cutoff)), stored

    def run(carry: PyTree, times: jax.Array) -> tuple[PyTree, Window]:
        # Drawing for all steps at once is several times faster than drawing at each.
        noise_key, exploration_key = jax.random.split(jax.random.fold_in(key, times[0]))
        keys = jax.random.split(noise_key, (len(times), count))[:, draws.noise_ids]
        keys, weights = _importance_sample(problem, draws, keys, carry[1])
        noise, shape = jax.vmap(jax.vmap(draw))(keys), (len(times), *draws.shifts.shape)
        perturbations = jax.lax.cond(
            draws.exploration > 0,
            lambda: jax.random.normal(exploration_key, shape, problem.dtype),
            lambda: jnp.zeros(shape, problem.dtype),
        )
        end, stored = jax.lax.scan(advance, carry[0], (times, noise, perturbations))
        states, running, actions, rewards = stored
        rewards = jnp.where(running, weights * rewards, 0)
        window = Window(states, running, noise, perturbations, actions, rewards, weights)
        return (end, weights[-1]), window

    def run_block(number: jax.Array, carry: PyTree) -> PyTree:
        times = number * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        end, block = run(carry[0], times)
        block = choose(number < 2 * draws.lookahead, block, jax.tree.map(jnp.zeros_like, block))
        store = partial(jax.lax.dynamic_update_slice_in_dim, start_index=times[0], axis=0)
        return end, jax.tree.map(store, carry[1], block)

    starts = problem.restore_keys(draws.starts)
    first = (starts, ~problem.is_terminal(starts)), jnp.ones(count, problem.dtype)
    if sim.horizon is not None:
        return run(first, problem.times)[1]
    blank = zeros_like_result(lambda: run(first, problem.times)[1])
    blocks = 2 * shared_lookahead(draws.lookahead)
    return jax.lax.fori_loop(jnp.int32(0), blocks, run_block, (first, blank))[1]


def _importance_sample(
    problem: TrainingProblem,
    draws: EpisodeDraws,
    keys: Key[Array, "T n"],
    weights: Float[Array, " n"],
) -> tuple[Key[Array, "T n"], Float[Array, "T n"]]:
    """Return the keys to step with, and the episodes' importance weights after each step."""
    if problem.proposal is None:
        return keys, jnp.ones(keys.shape, problem.dtype)
    steps = jnp.asarray(problem.window_steps(draws.lookahead), problem.dtype)
    chance, paths = problem.spec.episodes.rare_draws / steps, jnp.tile(draws.noise_ids, len(keys))
    drawn, ratios = problem.proposal.draw_mixed(keys.ravel(), paths, chance)
    return drawn.reshape(keys.shape), weights * jnp.cumprod(ratios.reshape(keys.shape), axis=0)
