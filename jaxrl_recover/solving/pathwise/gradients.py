"""Where each proposal should move: by the simulator's gradient, by differences, or to a guide."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import returns_to_go
from jaxrl_recover.mdp.simulator import Policy
from jaxrl_recover.numerics.arrays import is_float, take
from jaxrl_recover.solving.pathwise.episodes import (
    EpisodeDraws,
    TrainingProblem,
    Window,
    moves_at,
    stepper,
)
from jaxrl_recover.solving.pathwise.networks import Actor

GROUP = 4  # Episodes that share their noise, and differ by their jitter alone.
_LARGEST = 1e30


class Pulls(NamedTuple):
    """The gradient of each step's own discounted return."""

    proposals: jax.Array  # (T, n, dim)
    softness: jax.Array  # (dim, 1), summed over the steps that are learned from.


@compiled(level=1)
def through_simulator(
    task: TrainingProblem, actor: Actor, batch: EpisodeDraws, steps: Window
) -> Pulls:
    """Carry the return's gradient in the state, the costate, from the last step to the first.

    Each step is computed again from its stored state, which is faster than keeping all that
    `jax.grad` would, and lets the window's length be traced. A slope that is not finite counts as
    zero, so that one episode cannot spoil the others' gradient.
    """
    step = stepper(task, batch)
    structure, last = jax.tree.structure(task.signature.state), task.window(batch.lookahead) - 1

    def floats(states: PyTree) -> list[jax.Array | None]:
        return [it if is_float(it) else None for it in jax.tree.leaves(states)]

    def retreat(number: jax.Array, carry: PyTree) -> PyTree:
        (costates, pulls), t = carry, jnp.int32(last - number)
        now = take(steps, t)
        fixed = jax.tree.leaves(task.restored(now.states))

        def function(varied: PyTree, moves: jax.Array, softness: jax.Array) -> PyTree:
            states = jax.tree.unflatten(
                structure, [b if a is None else a for a, b in zip(varied, fixed, strict=True)]
            )
            own = actor._replace(softness=softness)
            (rewards, following), _ = step(own, t, states, now.noise, moves)
            return rewards, floats(following)

        # With a softness for each episode, one that is not finite can be left out.
        softness = jnp.broadcast_to(actor.softness, (*actor.softness.shape[:1], task.batch))
        at = floats(fixed), moves_at(batch, t, now.jitters), softness
        earlier, moves, softness = jax.vjp(function, *at)[1]((now.weights, costates))
        earlier, moves, softness = jax.tree.map(
            lambda it: jnp.where(
                now.running.reshape(-1, *[1] * (it.ndim - 1)) & (jnp.abs(it) < _LARGEST), it, 0
            ),
            (earlier, moves, softness.T),
        )
        softness = task.weights(batch.lookahead, t) * softness.sum(axis=0)[:, None]
        pulls = Pulls(pulls.proposals.at[t].set(moves), pulls.softness + softness)
        return jax.tree.map(lambda it: task.sim.discount * it, earlier), pulls

    first = jax.tree.map(
        jnp.zeros_like, (floats(take(steps.states, 0)), Pulls(steps.jitters, actor.softness))
    )
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(last + 1), retreat, first)[1]


@compiled(level=1)
def by_differences(
    task: TrainingProblem, actor: Actor, batch: EpisodeDraws, steps: Window
) -> Pulls:
    """Pull each proposal towards its jitter, as far as that did better than the rest of its group.

    It is unbiased for the return under jitter, whatever the simulator does with an action.
    """
    returns = returns_to_go(task.sim.discount, steps.rewards).reshape(task.length, -1, GROUP)
    finite = jnp.isfinite(returns)
    worst = jnp.min(returns, axis=2, keepdims=True, where=finite, initial=jnp.inf)
    returns = jnp.where(finite, returns, jnp.where(finite.any(2, keepdims=True), worst, 0))
    leads = (returns - returns.mean(axis=2, keepdims=True)).reshape(task.length, -1)
    pulls = jnp.where(steps.running, leads, 0)[..., None] * steps.jitters / batch.jitter
    return Pulls(pulls, jnp.zeros_like(actor.softness))


@compiled(level=1)
def towards(
    guide: Policy, task: TrainingProblem, actor: Actor, batch: EpisodeDraws, steps: Window
) -> Pulls:
    """Pull each proposal towards the action of `guide`, which takes the problem's own states."""

    def act(t: jax.Array, states: PyTree) -> jax.Array:
        return jax.vmap(partial(guide, task.level(t)))(task.restored(task.rounded(states, int)))

    wanted = jax.vmap(act)(task.times, steps.states).astype(task.dtype)
    pulls = jnp.clip((wanted - steps.actions) / actor.outputs.scale, -3, 3)
    return Pulls(jnp.nan_to_num(pulls), jnp.zeros_like(actor.softness))


@compiled(level=0)
def no_pulls(task: TrainingProblem, actor: Actor, batch: EpisodeDraws, steps: Window) -> Pulls:
    return jax.tree.map(jnp.zeros_like, Pulls(steps.jitters, actor.softness))
