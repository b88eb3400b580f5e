"""One update of the actor: a step of the optimiser, the scales that follow it, the next batch."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Ball, Box, Integers
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, take, zeros_like_result
from jaxrl_recover.solving.pathwise.cycles import CycleSchedule
from jaxrl_recover.solving.pathwise.episodes import EpisodeDraws, Window, shared_lookahead
from jaxrl_recover.solving.pathwise.gradients import GROUP, ActionGradients
from jaxrl_recover.solving.pathwise.networks import HARD, Actor, Scaling, Weights, level_features
from jaxrl_recover.solving.pathwise.problem import BLOCK, TrainingProblem
from jaxrl_recover.solving.pathwise.settings import ActorUpdate
from jaxrl_recover.solving.pathwise.soap import scale_by_soap

_OPTIMISER = scale_by_soap()


class Rollback(NamedTuple):
    """What shows that training has diverged, and the actor that it then returns to.

    Attributes:
        running_mean: A running mean of the batches' rewards.
        best_mean: The highest running mean in this cycle, which `best_actor` earned.
        threshold: A batch whose mean reward is below this is bad.
        bad_batches: The number of bad batches in a row.
        rate_scale: A factor of the learning rate, which each rollback halves.
    """

    running_mean: Float[Array, ""]
    best_mean: Float[Array, ""]
    threshold: Float[Array, ""]
    best_actor: Actor
    bad_batches: Int[Array, ""]
    rate_scale: Float[Array, ""]


class GradientNorm(NamedTuple):
    """The gradient's usual norm, which is 0 at first, and the multiple at which it is clipped."""

    usual: Float[Array, ""]
    clip: Float[Array, ""]


class ActorState(NamedTuple):
    """All that passes from one update of the actor to the next.

    Attributes:
        draws: What decides the next batch of episodes.
        updates: The updates so far in this cycle.
        steps: The simulator steps that the updates of all cycles have taken.
    """

    actor: Actor
    optimiser: optax.OptState
    norm: GradientNorm
    rollback: Rollback
    draws: EpisodeDraws
    updates: Int[Array, ""]
    steps: Int[Array, ""]


class _BatchMoments(NamedTuple):
    """Weighted sums of a batch's standardised inputs and actions, and of their squares.

    `widening` is the gain from spreading each entry of the action, in standard errors.
    """

    weight: Float[Array, ""]
    inputs: Float[Array, "2 entries"]
    actions: Float[Array, "2 dim"]
    widening: Float[Array, " dim"]


def init_actor(key: jax.Array, problem: TrainingProblem, width: int) -> ActorState:
    """Return an actor that takes the middle of the actions, and a batch that explores around it."""
    weights_key, start_key, draws_key = jax.random.split(key, 3)
    dtype, count, (dim,) = problem.dtype, problem.batch_size, problem.signature.action.shape
    features = len(level_features(jnp.int32(0), problem.sim.horizon, dtype))
    starts = problem.reset(start_key)
    centre = jnp.nan_to_num(problem.observe(problem.restore_keys(starts)).mean(axis=0))
    weights = Weights.initial(weights_key, len(centre), features, width, dim, dtype)
    inputs = Scaling(centre, jnp.where(centre == 0, 1, jnp.abs(centre)))
    actor = Actor(weights, jnp.zeros((dim, 1), dtype), inputs, _action_scaling(problem))
    zero, none = jnp.zeros((), dtype), jnp.int32(0)
    draws = EpisodeDraws(
        starts=starts,
        key=jax.random.key_data(draws_key),
        noise_ids=jnp.arange(count, dtype=jnp.int32),
        lookahead=jnp.int32(min(2, problem.spec.blocks)),
        cutoff=jnp.int32(problem.length),
        exploration=zero + 1,
        shifts=jnp.zeros((count, dim), dtype),
        shift_start=jnp.zeros(count, jnp.int32),
        shift_end=jnp.zeros(count, jnp.int32),
        rounded=jnp.bool_(False),
    )
    rollback = Rollback(zero, zero, zero, actor, none, zero + 1)
    optimiser = _OPTIMISER.init((weights, actor.softness))
    return ActorState(actor, optimiser, GradientNorm(zero, zero), rollback, draws, none, none)


def restart_from(state: ActorState, actor: Actor) -> ActorState:
    """Return the state with another actor, and an optimiser that has seen nothing."""
    zero = jnp.zeros_like(state.rollback.rate_scale)
    return state._replace(
        actor=actor,
        optimiser=_OPTIMISER.init((actor.weights, actor.softness)),
        norm=GradientNorm(zero, zero),
        rollback=state.rollback._replace(rate_scale=zero + 1),
        updates=jnp.int32(0),
    )


def _action_scaling(problem: TrainingProblem) -> Scaling:
    """Return the middle of the actions and a quarter of their range, or 0 and 1 without one."""
    actions, dtype = problem.sim.actions, problem.dtype
    zero = jnp.zeros(problem.signature.action.shape, dtype)
    if isinstance(actions, Box | Integers):
        low, high = actions.low.astype(dtype), actions.high.astype(dtype)
        return Scaling((low + high) / 2, nonzero(high - low) / 4)
    radius = jnp.asarray(actions.radius, dtype) if isinstance(actions, Ball) else None
    return Scaling(zero, zero + (1 if radius is None else radius / len(zero) ** 0.5 / 2))


@compiled(level=1)
def update_actor(
    problem: TrainingProblem,
    schedule: CycleSchedule,
    state: ActorState,
    window: Window,
    gradients: ActionGradients,
) -> ActorState:
    """Take one step along the gradients of a window, and draw the next batch."""
    actor, settings = state.actor, problem.spec.actor
    penalty = settings.saturation_penalty * (state.draws.exploration - schedule.final_exploration)
    gradient, moments = _backpropagate(problem, state, window, gradients.raw, penalty)
    gradient, norm = _clip_gradient(settings, (gradient, gradients.softness), state.norm)
    direction, optimiser = _OPTIMISER.update(gradient, state.optimiser)
    rate = schedule.rate * state.rollback.rate_scale
    step, softness_step = optax.tree.scale(
        rate * schedule.rate_share(state.updates, settings.warm_up), direction
    )
    # The last layers move the actions directly, and at the full rate would make them swing.
    step = step._replace(output=step.output / 2, linear=step.linear / 2)
    weights, softness = optax.apply_updates((actor.weights, actor.softness), (step, softness_step))
    softness = jnp.where(actor.softness > HARD, jnp.clip(softness, HARD + 1, 1), HARD)
    actor = actor._replace(weights=weights, softness=softness)
    rescaling = (schedule.elapsed(state.updates) < schedule.scaling_share) & (moments.weight > 0)
    actor = choose(rescaling, _rescale(problem, schedule, actor, moments), actor)

    rollback, diverged = watch_rewards(problem, schedule, state, window)
    return ActorState(
        actor=choose(diverged, rollback.best_actor, actor),
        optimiser=optimiser,
        norm=norm,
        rollback=rollback,
        draws=_next_draws(problem, schedule, state, window, restart=diverged),
        updates=state.updates + 1,
        steps=state.steps + window.count_steps(),
    )


def _backpropagate(
    problem: TrainingProblem,
    state: ActorState,
    window: Window,
    raw_gradients: Float[Array, "T n dim"],
    penalty: Float[Array, ""],
) -> tuple[Weights, _BatchMoments]:
    """Return the gradient in the actor's weights, and the moments of the window's episodes."""
    actor, lookahead, horizon = state.actor, state.draws.lookahead, problem.sim.horizon
    length, outlier_clip = horizon or BLOCK, problem.spec.actor.outlier_clip

    def of_block(number: jax.Array | int) -> tuple[Weights, _BatchMoments]:
        times = number * length + jnp.arange(length, dtype=jnp.int32)
        cut = partial(jax.lax.dynamic_slice_in_dim, start_index=times[0], slice_size=length)
        block, slopes = jax.tree.map(cut, (window, raw_gradients))
        x = actor.standardise(jax.vmap(problem.observe)(problem.restore_keys(block.states), times))
        actions = (block.actions - actor.outputs.centre) / actor.outputs.scale
        valid = block.running & jnp.isfinite(x.sum(axis=2) + actions.sum(axis=2))
        x, actions, slopes = (
            jax.lax.collapse(jnp.where(valid[..., None], values, 0), 0, 2)
            for values in (x, actions, slopes)
        )
        weights = jnp.where(valid, problem.step_weights(lookahead, times)[:, None], 0).ravel()
        features = level_features(times.repeat(problem.batch_size), horizon, problem.dtype)
        raw, pull_back = jax.vjp(lambda network: network(x, features), actor.weights)
        widening = weights[:, None] * slopes * actions
        widening = widening / nonzero(jnp.abs(widening).max(axis=0))
        widening = widening.sum(axis=0) / nonzero(jnp.sqrt(jnp.sum(widening**2, axis=0)))
        # A raw action far beyond its limits gets almost no gradient, so at first it is drawn back.
        excess = (raw - actions) - jnp.clip(raw - actions, -1, 1)
        slopes -= penalty * rms(slopes, axis=0) * excess

        def sums(values: jax.Array) -> jax.Array:
            values = jnp.clip(values, -outlier_clip, outlier_clip)
            return jnp.stack([weights @ values, weights @ values**2])

        moments = _BatchMoments(weights.sum(), sums(x), sums(actions), widening)
        return pull_back(weights[:, None] * slopes)[0], moments

    def add_block(number: jax.Array, total: PyTree) -> PyTree:
        return choose(number < lookahead, optax.tree.add(total, of_block(number)), total)

    if horizon is not None:
        return of_block(0)
    zeros = zeros_like_result(lambda: of_block(0))
    return jax.lax.fori_loop(jnp.int32(0), shared_lookahead(lookahead), add_block, zeros)


def _clip_gradient(
    settings: ActorUpdate, gradient: PyTree, norm: GradientNorm
) -> tuple[PyTree, GradientNorm]:
    """Return the clipped gradient in units of the usual norm, and the new norm.

    Early gradients may be many orders of magnitude above later ones, and a few explode. Large ones
    that keep coming are those of a rare outcome, and belong in the mean, so they raise the clip.
    """
    gradient = jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), gradient)
    size = rms(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)]))
    usual = jnp.where(norm.usual > 0, norm.usual, size)
    clip = jnp.clip(norm.clip, settings.least_clip, settings.most_clip)
    unit = nonzero(jnp.maximum(usual, size / clip))
    change = jnp.where(size > 0, jnp.clip(size / unit, 0.01, settings.least_clip) ** 0.05, 1)
    clip *= jnp.where(size > clip * usual, 2.0, 0.998).astype(clip.dtype)
    return jax.tree.map(lambda leaf: leaf / unit, gradient), GradientNorm(usual * change, clip)


def _rescale(
    problem: TrainingProblem, schedule: CycleSchedule, actor: Actor, moments: _BatchMoments
) -> Actor:
    """Let the scales follow the episodes, so that a step's size suits any units and any bounds.

    The weights stay, so the network sharpens as its episodes narrow.
    """
    means = jax.tree.map(lambda total: total / nonzero(moments.weight), moments)
    old, rate, learning = actor.outputs, schedule.scaling_rate, schedule.rate > 0
    mean, square = means.inputs
    constant = square - mean**2 <= 1e-5 * square
    inputs = actor.inputs.moved_towards(mean, jnp.where(constant, 1, square), rate)
    # Actions that vary little may not have been learned yet, so the return decides on narrowing.
    mean, square = means.actions
    wanted = jnp.maximum(square, square**0.1) * jnp.exp(2 * jnp.clip(moments.widening / 4, -1, 1))
    centre, scale = old.moved_towards(mean, jnp.where(learning, wanted, square), rate)
    scale = jnp.maximum(scale, 1e-6 * _action_scaling(problem).scale)
    # Before training, the raw actions move with the centre, to what the limits let through.
    kept, outputs = Scaling(jnp.where(learning, old.centre, centre), scale), Scaling(centre, scale)
    return Actor(actor.weights.rescaled(kept, outputs), actor.softness, inputs, outputs)


def watch_rewards(
    problem: TrainingProblem, schedule: CycleSchedule, state: ActorState, window: Window
) -> tuple[Rollback, Bool[Array, ""]]:
    """Take in the rewards of one more batch. Also return whether training should roll back."""
    old, settings = state.rollback, problem.spec.actor
    times, steps = problem.times, problem.window_steps(state.draws.lookahead)
    weights = jnp.where(times < steps, problem.discounts(times), 0)
    rewards = weights @ window.rewards / weights.sum()
    mean = jnp.nan_to_num(rewards.mean(), nan=-jnp.inf)
    early = (state.updates < settings.warm_up // 2) | (state.draws.cutoff < steps)
    recent = jnp.where(early, mean, 0.8 * old.running_mean + 0.2 * jnp.maximum(mean, old.threshold))
    threshold = jnp.nan_to_num(recent - 2 * rewards.std() - jnp.abs(recent) / 10, nan=-jnp.inf)
    record = old._replace(best_mean=recent, threshold=threshold, best_actor=state.actor)
    new = choose(early | (recent > old.best_mean), record, old)
    bad_batches = jnp.where(mean < new.threshold, new.bad_batches + 1, 0)
    new = new._replace(running_mean=recent, bad_batches=bad_batches)
    if settings.rollback_after is None:
        return new, jnp.bool_(False)
    diverged = schedule.may_roll_back & (bad_batches >= settings.rollback_after)
    after_rollback = new._replace(
        threshold=2 * new.threshold - new.best_mean,  # The best may have been luck.
        bad_batches=jnp.int32(0),
        rate_scale=jnp.maximum(new.rate_scale / 2, 1 / 16),
    )
    return choose(diverged, after_rollback, new), diverged


def _next_draws(
    problem: TrainingProblem,
    schedule: CycleSchedule,
    state: ActorState,
    window: Window,
    restart: Bool[Array, ""],
) -> EpisodeDraws:
    """Draw the next batch. Endless episodes mostly go on from the middle of the last window."""
    draws, settings, elapsed = state.draws, problem.spec.episodes, schedule.elapsed(state.updates)
    key, start_key, restart_key = jax.random.split(jax.random.wrap_key_data(draws.key), 3)
    starts = problem.reset(start_key)
    if problem.sim.horizon is None:
        half = problem.learned_steps(draws.lookahead)
        middle, running = take((window.states, window.running), half)
        chance = problem.step_weights(draws.lookahead, jnp.asarray(half - 1))
        chance = jnp.minimum(chance, 1 - settings.restart_rate)
        # An untrained actor drifts ever further, to states that say nothing about good ones.
        chance *= jnp.where(schedule.trained, 1, jnp.clip(2 * elapsed - 1, 0, 1))
        going_on = jax.random.bernoulli(restart_key, chance, running.shape) & running & ~restart
        x = state.actor.standardise(problem.observe(problem.restore_keys(middle)))
        going_on &= jnp.all(jnp.abs(x) < settings.restart_distance, axis=1)
        starts = jax.vmap(choose)(going_on, middle, starts)
    left = jnp.maximum(1 - elapsed / settings.exploration_decay, 0)
    final, cutoff = (
        schedule.final_exploration,
        next_cutoff(problem, schedule, state, window.rewards),
    )
    draws = draws._replace(starts=starts, key=jax.random.key_data(key), cutoff=cutoff)
    return for_estimator(schedule, draws, final + (schedule.exploration - final) * left)


def next_cutoff(
    problem: TrainingProblem,
    schedule: CycleSchedule,
    state: ActorState,
    rewards: Float[Array, "T n"],
) -> Int[Array, ""]:
    """Return where the next episodes end. Those of an unstable system are truncated at first.

    Until the actor steadies the system, its late steps would drown the early ones, or overflow.
    """
    sizes = jnp.abs(rewards).mean(axis=1)
    earlier = jax.lax.cummax(sizes)[problem.times // 2]
    exploding = (sizes > problem.spec.episodes.truncation_growth * earlier) & (earlier > 0)
    exploding &= sizes < 10 * jnp.roll(sizes, 1)
    longer = state.draws.cutoff.astype(problem.dtype) * 1.02 + 1
    cutoff = jnp.where(exploding.any(), (exploding.argmax() // 2).astype(problem.dtype), longer)
    least = jnp.where(schedule.trained, 1, 4 * schedule.elapsed(state.updates) - 2) * problem.length
    return jnp.minimum(jnp.maximum(cutoff, jnp.maximum(least, 4)), problem.length).astype(jnp.int32)


def for_estimator(
    schedule: CycleSchedule, draws: EpisodeDraws, exploration: Float[Array, ""]
) -> EpisodeDraws:
    """Return the draws with this exploration, and in groups if differences are to be taken."""
    numbers = jnp.arange(len(draws.noise_ids), dtype=jnp.int32)
    ids = jnp.where(schedule.by_differences, numbers // GROUP * GROUP, numbers)
    starts, rounded = take(draws.starts, ids), schedule.by_differences
    return draws._replace(starts=starts, noise_ids=ids, exploration=exploration, rounded=rounded)
