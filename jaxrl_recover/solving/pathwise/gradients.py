"""Gradients in each raw action: through the simulator, by differences, or towards an expert."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import returns_to_go
from jaxrl_recover.mdp.simulator import Policy
from jaxrl_recover.numerics.arrays import is_float, take
from jaxrl_recover.solving.pathwise.episodes import (
    EpisodeDraws,
    Window,
    make_step,
    shared_lookahead,
)
from jaxrl_recover.solving.pathwise.networks import Actor
from jaxrl_recover.solving.pathwise.problem import TrainingProblem

GROUP = 4  # For differences, so many episodes share their noise and differ by exploration alone.
_LARGEST = 1e30  # A larger slope counts as one that is not finite.


class ActionGradients(NamedTuple):
    """The gradient of each step's own discounted return.

    Attributes:
        raw: The gradient in that step's raw action.
        softness: The gradient in the actor's softness, summed over the steps that are learned from.
    """

    raw: Float[Array, "T n dim"]
    softness: Float[Array, "dim 1"]


GradientEstimator = Callable[[TrainingProblem, Actor, EpisodeDraws, Window], ActionGradients]
"""Gives the gradients of a window that the actor played with these draws."""


@compiled(level=1)
def pathwise_gradients(
    problem: TrainingProblem, actor: Actor, draws: EpisodeDraws, window: Window
) -> ActionGradients:
    """Carry the return's gradient in the state, the costate, from the last step to the first.

    Each step is computed again from its stored state, which is faster than keeping all that
    `jax.grad` would, and lets the window's length be traced. A slope that is not finite counts as
    zero, so that one episode cannot spoil the others' gradient.
    """
    step, structure = make_step(problem, draws), jax.tree.structure(problem.signature.state)
    last = problem.window_steps(shared_lookahead(draws.lookahead)) - 1

    def float_leaves(states: PyTree) -> list[jax.Array | None]:
        return [leaf if is_float(leaf) else None for leaf in jax.tree.leaves(states)]

    def step_back(number: jax.Array, carry: PyTree) -> PyTree:
        (costates, gradients), t = carry, jnp.int32(last - number)
        now = take(window, t)
        stored = jax.tree.leaves(problem.restore_keys(now.states))

        def outcomes(floats: PyTree, offsets: jax.Array, softness: jax.Array) -> PyTree:
            leaves = [old if new is None else new for new, old in zip(floats, stored, strict=True)]
            states, varied = (
                jax.tree.unflatten(structure, leaves),
                actor._replace(softness=softness),
            )
            (rewards, next_states), _ = step(varied, t, states, now.noise, offsets)
            return rewards, float_leaves(next_states)

        def masked(slopes: jax.Array) -> jax.Array:
            running = now.running.reshape(-1, *[1] * (slopes.ndim - 1))
            return jnp.where(running & (jnp.abs(slopes) < _LARGEST), slopes, 0)

        # With a softness for each episode, one whose slope is not finite can be left out.
        softness = jnp.broadcast_to(actor.softness, (len(actor.softness), problem.batch_size))
        point = float_leaves(stored), draws.offsets(t, now.perturbations), softness
        costates, raw, softness = jax.vjp(outcomes, *point)[1]((now.weights, costates))
        costates, raw, softness = jax.tree.map(masked, (costates, raw, softness.T))
        softness = problem.step_weights(draws.lookahead, t) * softness.sum(axis=0)[:, None]
        gradients = ActionGradients(gradients.raw.at[t].set(raw), gradients.softness + softness)
        return jax.tree.map(lambda costate: problem.sim.discount * costate, costates), gradients

    like = (
        float_leaves(take(window.states, 0)),
        ActionGradients(window.perturbations, actor.softness),
    )
    zeros = jax.tree.map(jnp.zeros_like, like)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(last + 1), step_back, zeros)[1]


@compiled(level=1)
def difference_gradients(
    problem: TrainingProblem, actor: Actor, draws: EpisodeDraws, window: Window
) -> ActionGradients:
    """Return the score-function estimate, with the mean return of each group as its baseline.

    Up to a constant factor it is unbiased for the return under exploration, whatever the simulator
    does with an action.
    """
    returns = returns_to_go(problem.sim.discount, window.rewards).reshape(problem.length, -1, GROUP)
    finite = jnp.isfinite(returns)
    worst = jnp.min(returns, axis=2, keepdims=True, where=finite, initial=jnp.inf)
    returns = jnp.where(finite, returns, jnp.where(finite.any(2, keepdims=True), worst, 0))
    advantages = (returns - returns.mean(axis=2, keepdims=True)).reshape(problem.length, -1)
    advantages = jnp.where(window.running, advantages, 0)
    raw = advantages[..., None] * window.perturbations / draws.exploration
    return ActionGradients(raw, jnp.zeros_like(actor.softness))


@compiled(level=1)
def imitation_gradients(
    expert: Policy, problem: TrainingProblem, actor: Actor, draws: EpisodeDraws, window: Window
) -> ActionGradients:
    """Return gradients that lead to the actions of `expert`, which takes the unrelaxed states."""

    def act(t: jax.Array, states: PyTree) -> jax.Array:
        states = problem.restore_keys(problem.round_states(states, int))
        return jax.vmap(partial(expert, problem.level(t)))(states)

    targets = jax.vmap(act)(problem.times, window.states).astype(problem.dtype)
    raw = jnp.clip((targets - window.actions) / actor.outputs.scale, -3, 3)
    return ActionGradients(jnp.nan_to_num(raw), jnp.zeros_like(actor.softness))


@compiled(level=0)
def zero_gradients(
    problem: TrainingProblem, actor: Actor, draws: EpisodeDraws, window: Window
) -> ActionGradients:
    """Return zeros, for updates that only adapt the scales or a simulator with no gradient."""
    return jax.tree.map(jnp.zeros_like, ActionGradients(window.perturbations, actor.softness))
