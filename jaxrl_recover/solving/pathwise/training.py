"""One update of the actor: a step of the optimiser, the scales that follow it, the next batch."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Ball, Box, Integers
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, take, zeros_like_result
from jaxrl_recover.solving.pathwise.episodes import BLOCK, EpisodeDraws, TrainingProblem, Window
from jaxrl_recover.solving.pathwise.gradients import GROUP, Pulls
from jaxrl_recover.solving.pathwise.networks import HARD, Actor, Scaling, Weights, clock_of
from jaxrl_recover.solving.pathwise.soap import scale_by_soap

_OPTIMISER = scale_by_soap()
_RESTRAINT = 0.8  # Of the usual pull, for each unit of jitter that has yet to fade.
_WARM_UP = 16  # Updates.
_CLIPS = 3, 3000  # The least and the most, in times the usual norm of a gradient.
_FADED = 0.7  # The share of a cycle after which the jitter has fallen to its last value.
_RESTARTS = 1 / 8  # The least share of endless episodes that start again after a window.
_OUTLIER, _LOST = 5, 20  # Deviations: the most that counts in a scale, and where episodes restart.
_EXPLOSION = 100  # The growth of the rewards' size, as time doubles, that shows instability.
_RELAPSES = 6  # Bad batches in a row, after which training goes back and halves its rate.


class Schedule(NamedTuple):
    """Of one cycle, over which the rate falls to zero."""

    updates: jax.Array
    rate: jax.Array
    jitter: jax.Array  # At the start.
    last_jitter: jax.Array
    following: jax.Array  # The share of the cycle in which the scales follow the episodes.
    pace: jax.Array  # At which they do.
    longest: jax.Array  # The longest lookahead, in blocks.
    by_differences: jax.Array
    guarded: jax.Array  # Training goes back if the rewards collapse.
    trained: jax.Array  # There has been an earlier cycle.


class Guard(NamedTuple):
    """What training goes back to if it diverges."""

    recent: jax.Array  # A running mean of the batches' rewards.
    best: jax.Array  # Its highest value in this cycle.
    floor: jax.Array  # A batch below this is bad.
    saved: Actor  # As it was then.
    relapses: jax.Array
    caution: jax.Array  # A factor of the rate.


class Norm(NamedTuple):
    """Of the gradient."""

    usual: jax.Array  # It is 0 before the first.
    clip: jax.Array  # In times that.


class Trainee(NamedTuple):
    actor: Actor
    moments: PyTree  # The optimiser's.
    norm: Norm
    guard: Guard
    batch: EpisodeDraws  # The next one.
    updates: jax.Array  # In this cycle.
    steps: jax.Array  # Of the simulator.


class _Visits(NamedTuple):
    """Weighted sums of standardised values, and of their squares."""

    weight: jax.Array
    inputs: jax.Array  # (2, entries)
    actions: jax.Array  # (2, dim)
    spread: jax.Array  # (dim,). The gain from spreading each entry, in standard errors.


def first_trainee(key: jax.Array, task: TrainingProblem, width: int) -> Trainee:
    """Return an actor that proposes the middle of the actions, and a batch that jitters them."""
    weights_key, start_key, batch_key = jax.random.split(key, 3)
    dtype, count, (dim,) = task.dtype, task.batch, task.signature.action.shape
    clock, starts = len(clock_of(jnp.int32(0), task.sim.horizon, dtype)), task.reset(start_key)
    centre = jnp.nan_to_num(task.observe(task.restored(starts)).mean(axis=0))
    weights = Weights.initial(weights_key, len(centre), clock, width, dim, dtype)
    inputs = Scaling(centre, jnp.where(centre == 0, 1, jnp.abs(centre)))
    actor = Actor(weights, jnp.zeros((dim, 1), dtype), inputs, _frame(task))
    zero, none = jnp.zeros((), dtype), jnp.int32(0)
    batch = EpisodeDraws(
        starts=starts,
        key=jax.random.key_data(batch_key),
        twins=jnp.arange(count, dtype=jnp.int32),
        lookahead=jnp.int32(min(2, task.blocks)),
        reach=jnp.int32(task.length),
        jitter=zero + 1,
        shifts=jnp.zeros((count, dim), dtype),
        first=jnp.zeros(count, jnp.int32),
        last=jnp.zeros(count, jnp.int32),
        rounded=jnp.bool_(False),
    )
    guard = Guard(zero, zero, zero, actor, none, zero + 1)
    moments = _OPTIMISER.init((weights, actor.softness))
    return Trainee(actor, moments, Norm(zero, zero), guard, batch, none, none)


def restarted(trainee: Trainee, actor: Actor) -> Trainee:
    """Return the trainee with another actor, and an optimiser that has seen nothing."""
    moments, zero = _OPTIMISER.init((actor.weights, actor.softness)), 0 * trainee.guard.caution
    guard = trainee.guard._replace(caution=zero + 1)
    return trainee._replace(
        actor=actor, moments=moments, norm=Norm(zero, zero), guard=guard, updates=jnp.int32(0)
    )


def _frame(task: TrainingProblem) -> Scaling:
    """Return the middle of the actions and a quarter of their range, or 0 and 1 without one."""
    actions, zero = task.sim.actions, jnp.zeros(task.signature.action.shape, task.dtype)
    if isinstance(actions, Box | Integers):
        low, high = actions.low.astype(task.dtype), actions.high.astype(task.dtype)
        return Scaling((low + high) / 2, nonzero(high - low) / 4)
    scale = actions.radius / len(zero) ** 0.5 / 2 if isinstance(actions, Ball) else 1
    return Scaling(zero, (zero + scale).astype(task.dtype))


def _elapsed(schedule: Schedule, trainee: Trainee) -> jax.Array:
    """Return the share of the cycle that has passed."""
    return (trainee.updates / schedule.updates).astype(schedule.rate.dtype)


def rate_share(schedule: Schedule, updates: jax.Array) -> jax.Array:
    """Return the share of its peak that the rate has, after so many updates of a cycle."""
    share = jnp.minimum((updates + 1) / _WARM_UP, 1 - updates / schedule.updates)
    return jnp.maximum(share, 0).astype(schedule.rate.dtype)


@compiled(level=1)
def update(
    task: TrainingProblem, schedule: Schedule, trainee: Trainee, steps: Window, pulls: Pulls
) -> Trainee:
    """Take one step along `pulls`, which come from `steps`, and draw the next batch."""
    actor, moments, norm, guard, batch, updates, taken = trainee
    restraint = _RESTRAINT * (batch.jitter - schedule.last_jitter)
    gradient, visits = _gather(task, actor, batch, steps, pulls.proposals, restraint)
    gradient, norm = _normalised((gradient, pulls.softness), norm)
    moves, moments = _OPTIMISER.update(gradient, moments)
    moves = optax.tree.scale(schedule.rate * guard.caution * rate_share(schedule, updates), moves)
    # The last layers move the actions directly, and at the full rate would make them swing.
    moves = moves[0]._replace(output=moves[0].output / 2, linear=moves[0].linear / 2), moves[1]
    weights, softness = optax.apply_updates((actor.weights, actor.softness), moves)
    moved = actor._replace(
        weights=weights,
        softness=jnp.where(actor.softness > HARD, jnp.clip(softness, HARD + 1, 1), HARD),
    )
    following = (_elapsed(schedule, trainee) < schedule.following) & (visits.weight > 0)
    moved = choose(following, _rescaled(task, moved, visits, schedule), moved)

    guard = _watched(task, trainee, steps)
    back = schedule.guarded & (guard.relapses >= _RELAPSES)
    moved, later = (
        choose(back, guard.saved, moved),
        _next_batch(task, schedule, trainee, steps, back),
    )
    caution = jnp.where(back, jnp.maximum(guard.caution / 2, 1 / 16), guard.caution)
    floor = jnp.where(
        back, 2 * guard.floor - guard.best, guard.floor
    )  # The best may have been luck.
    guard = guard._replace(
        relapses=jnp.where(back, 0, guard.relapses), caution=caution, floor=floor
    )
    taken += steps.running.sum(dtype=jnp.int32)
    return Trainee(moved, moments, norm, guard, later, updates + 1, taken)


def _gather(
    task: TrainingProblem,
    actor: Actor,
    batch: EpisodeDraws,
    steps: Window,
    pulls: jax.Array,
    restraint: jax.Array,
) -> tuple[Weights, _Visits]:
    """Return the gradient of `sum(pulls * proposals)` in the weights, and where episodes went."""
    length = task.sim.horizon or BLOCK

    def of_block(number: jax.Array | int) -> tuple[Weights, _Visits]:
        times = number * length + jnp.arange(length, dtype=jnp.int32)
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=times[0], slice_size=length)
        own, pulled = jax.tree.map(part, (steps, pulls))
        x = actor.standardise(jax.vmap(task.observe)(task.restored(own.states), times))
        actions = (own.actions - actor.outputs.centre) / actor.outputs.scale
        counted = own.running & jnp.isfinite(x.sum(axis=2) + actions.sum(axis=2))
        x, actions, pulled = (
            jax.lax.collapse(jnp.where(counted[..., None], it, 0), 0, 2)
            for it in (x, actions, pulled)
        )
        weights = jnp.where(counted, task.weights(batch.lookahead, times)[:, None], 0).ravel()
        clock = clock_of(times.repeat(task.batch), task.sim.horizon, task.dtype)
        proposals, pull_back = jax.vjp(lambda it: it(x, clock), actor.weights)
        spread = weights[:, None] * pulled * actions
        spread = spread / nonzero(jnp.abs(spread).max(axis=0))
        spread = spread.sum(axis=0) / nonzero(jnp.sqrt(jnp.sum(spread**2, axis=0)))
        # A proposal far beyond its limits gets almost no gradient, so at first it is drawn back.
        beyond = (proposals - actions) - jnp.clip(proposals - actions, -1, 1)
        pulled -= restraint * rms(pulled, axis=0) * beyond
        visits = _Visits(weights.sum(), _sums(weights, x), _sums(weights, actions), spread)
        return pull_back(weights[:, None] * pulled)[0], visits

    def add(number: jax.Array, total: PyTree) -> PyTree:
        return optax.tree.add(total, of_block(number))

    if task.sim.horizon is not None:
        return of_block(0)
    return jax.lax.fori_loop(0, batch.lookahead, add, zeros_like_result(lambda: of_block(0)))


def _sums(weights: jax.Array, values: jax.Array) -> jax.Array:
    values = jnp.clip(values, -_OUTLIER, _OUTLIER)
    return jnp.stack([weights @ values, weights @ values**2])


def _normalised(gradient: PyTree, norm: Norm) -> tuple[PyTree, Norm]:
    """Return the clipped gradient in units of the usual norm, and the new norm.

    Early gradients may be many orders of magnitude above later ones, and a few explode. Large ones
    that keep coming are those of a rare outcome, and belong in the mean, so they raise the clip.
    """
    gradient = jax.tree.map(lambda it: jnp.where(jnp.isfinite(it), it, 0), gradient)
    size = rms(jnp.concatenate([it.ravel() for it in jax.tree.leaves(gradient)]))
    usual, clip = jnp.where(norm.usual > 0, norm.usual, size), jnp.clip(norm.clip, *_CLIPS)
    unit = nonzero(jnp.maximum(usual, size / clip))
    following = jnp.where(size > 0, jnp.clip(size / unit, 0.01, _CLIPS[0]) ** 0.05, 1)
    clip *= jnp.where(size > clip * usual, 2.0, 0.998).astype(clip.dtype)
    return jax.tree.map(lambda it: it / unit, gradient), Norm(usual * following, clip)


def _rescaled(task: TrainingProblem, actor: Actor, visits: _Visits, schedule: Schedule) -> Actor:
    """Let the scales follow the episodes, so that a step's size suits any units and any bounds.

    The weights stay, so the network sharpens as its episodes narrow.
    """
    means, old = jax.tree.map(lambda it: it / nonzero(visits.weight), visits), actor.outputs
    mean, square = means.inputs
    constant = square - mean**2 <= 1e-5 * square
    inputs = actor.inputs.following(mean, jnp.where(constant, 1, square), schedule.pace)
    # Actions that vary little may not have been learned yet, so the return decides on narrowing.
    mean, square = means.actions
    wanted = jnp.maximum(square, square**0.1) * jnp.exp(2 * jnp.clip(visits.spread / 4, -1, 1))
    centre, scale = old.following(mean, jnp.where(schedule.rate > 0, wanted, square), schedule.pace)
    scale = jnp.maximum(scale, 1e-6 * _frame(task).scale)
    # Before training, the proposals move with the centre, to what the limits let through.
    kept = Scaling(jnp.where(schedule.rate > 0, old.centre, centre), scale)
    outputs = Scaling(centre, scale)
    return Actor(actor.weights.rescaled(kept, outputs), actor.softness, inputs, outputs)


def _watched(task: TrainingProblem, trainee: Trainee, steps: Window) -> Guard:
    """Return the guard, after it has seen the rewards of one more batch."""
    guard, batch, times = trainee.guard, trainee.batch, task.times
    weights = jnp.where(
        times < task.window(batch.lookahead), task.sim.discount ** times.astype(task.dtype), 0
    )
    rewards = weights @ steps.rewards / weights.sum()
    mean = jnp.nan_to_num(rewards.mean(), nan=-jnp.inf)
    first = (trainee.updates < _WARM_UP // 2) | (batch.reach < task.window(batch.lookahead))
    recent = jnp.where(first, mean, 0.8 * guard.recent + 0.2 * jnp.maximum(mean, guard.floor))
    floor = jnp.nan_to_num(recent - 2 * rewards.std() - jnp.abs(recent) / 10, nan=-jnp.inf)
    record = guard._replace(best=recent, floor=floor, saved=trainee.actor)
    guard = choose(first | (recent > guard.best), record, guard)
    return guard._replace(
        recent=recent, relapses=jnp.where(mean < guard.floor, guard.relapses + 1, 0)
    )


def _next_batch(
    task: TrainingProblem, schedule: Schedule, trainee: Trainee, steps: Window, restart: jax.Array
) -> EpisodeDraws:
    """An endless problem goes on from the middle of the last window, or now and then restarts."""
    batch = trainee.batch
    key, start_key, restart_key = jax.random.split(jax.random.wrap_key_data(batch.key), 3)
    starts = task.reset(start_key)
    if task.sim.horizon is None:
        middle, running = take((steps.states, steps.running), half := task.learned(batch.lookahead))
        lasting = jnp.minimum(task.weights(batch.lookahead, half - 1), 1 - _RESTARTS)
        # An untrained actor drifts ever further, to states that say nothing about good ones.
        trust = jnp.where(schedule.trained, 1, jnp.clip(2 * _elapsed(schedule, trainee) - 1, 0, 1))
        lasting = jnp.where(restart, 0, lasting * trust)
        x = trainee.actor.standardise(task.observe(task.restored(middle)))
        going = jax.random.bernoulli(restart_key, lasting, running.shape) & running
        starts = jax.vmap(choose)(going & jnp.all(jnp.abs(x) < _LOST, axis=1), middle, starts)
    fading = jnp.maximum(1 - _elapsed(schedule, trainee) / _FADED, 0)
    jitter = schedule.last_jitter + (schedule.jitter - schedule.last_jitter) * fading
    reach = _next_reach(task, schedule, trainee, steps)
    batch = batch._replace(starts=starts, key=jax.random.key_data(key), reach=reach)
    return grouped(schedule, batch, jitter)


def _next_reach(
    task: TrainingProblem, schedule: Schedule, trainee: Trainee, steps: Window
) -> jax.Array:
    """Return where the next episodes end. Those of an unstable system are cut short at first.

    Until the actor steadies it, its late steps would drown the early ones, or overflow.
    """
    sizes, times = jnp.abs(steps.rewards).mean(axis=1), task.times
    earlier = jax.lax.cummax(sizes)[times // 2]
    exploding = (sizes > _EXPLOSION * earlier) & (sizes < 10 * jnp.roll(sizes, 1)) & (earlier > 0)
    longer = trainee.batch.reach.astype(task.dtype) * 1.02 + 1
    reach = jnp.where(exploding.any(), (exploding.argmax() // 2).astype(task.dtype), longer)
    least = jnp.where(schedule.trained, 1, 4 * _elapsed(schedule, trainee) - 2) * task.length
    return jnp.minimum(jnp.maximum(reach, jnp.maximum(least, 4)), task.length).astype(jnp.int32)


def grouped(schedule: Schedule, batch: EpisodeDraws, jitter: jax.Array) -> EpisodeDraws:
    """Return the batch as the schedule's estimate of the gradient needs it."""
    numbers = jnp.arange(len(batch.twins), dtype=jnp.int32)
    twins = jnp.where(schedule.by_differences, numbers // GROUP * GROUP, numbers)
    starts, rounded = take(batch.starts, twins), schedule.by_differences
    return batch._replace(starts=starts, twins=twins, jitter=jitter, rounded=rounded)
