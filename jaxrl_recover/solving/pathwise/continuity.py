"""Whether the simulator's gradient tells the truth, tested against paired differences.

Each episode of a batch keeps its noise, and has its proposals shifted along a line of its own. If
the return is continuous and its gradient right, then across a short interval of that line it rises
at a rate between the slopes at the two ends. A jump, such as a threshold or a rounding makes, rises
ever faster as bisection closes in on it. A slope that is zero, NaN or wrong misses often.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled, loop
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.numerics.arrays import choose, is_float
from jaxrl_recover.solving.pathwise.episodes import (
    BLOCK,
    EpisodeDraws,
    TrainingProblem,
    Window,
    is_shifted,
    play,
)
from jaxrl_recover.solving.pathwise.gradients import Pulls
from jaxrl_recover.solving.pathwise.networks import Actor

_REACH, _HALVINGS, _COARSE = 3.0, 13, 6
_WIDE = 4  # A quarter of the lines are this much longer, and at first cross the whole Box.
_GRAIN = 1e-5  # The most that an action's round-off may be, in the units of a place.
_NUDGE = 1e-3  # Of a whole number.
# Shifts that the soft clip takes almost to a bound, and onto it, where a fixed cost may end.
_NEAR_BOUND, _ON_BOUND = 1e4, 1e25
WINDOWS = _HALVINGS + 4


class GradientCheck(NamedTuple):
    jumps: jax.Array  # The return is not continuous in the actions.
    wrong: jax.Array  # The gradient is of no use.
    steps: jax.Array


class _LinePoint(NamedTuple):
    """Each episode at one place on its line. All are (n,)."""

    place: jax.Array
    value: jax.Array
    slope: jax.Array
    round_off: jax.Array


class _Bisection(NamedTuple):
    batch: EpisodeDraws  # The next to play.
    places: jax.Array  # Its places.
    lines: jax.Array  # (n, dim)
    low: _LinePoint
    high: _LinePoint
    steepest: jax.Array  # (n,). Of the slopes, and of the rates over long intervals.
    findings: GradientCheck


def examine(
    task: TrainingProblem,
    actor: Actor,
    batch: EpisodeDraws,
    pull: Callable[[TrainingProblem, Actor, EpisodeDraws, Window], Pulls],
) -> GradientCheck:
    """Test the gradient that `pull` gives, around the actor."""

    def evaluate(carry: tuple[int, _Bisection]) -> tuple[int, _Bisection]:
        number, search = carry
        steps = play(task, actor, search.batch)
        pulls = pull(task, actor, search.batch, steps)
        return number + 1, _advance(task, number, search, steps, pulls.proposals)

    return loop(lambda it: it[0] < WINDOWS, evaluate, (0, _begin(task, actor, batch)))[1].findings


@compiled(level=0)
def _begin(task: TrainingProblem, actor: Actor, batch: EpisodeDraws) -> _Bisection:
    """Half of the lines move one entry, and half move all. Half last one step, and half all."""
    (count, dim), numbers = batch.shifts.shape, jnp.arange(task.batch, dtype=jnp.int32)
    drawn = jax.random.uniform(jax.random.wrap_key_data(batch.key), (count, dim + 1), task.dtype)
    lines, brief = 2 * drawn[:, 1:] - 1, numbers // 2 % 2 == 0
    largest = jnp.abs(lines) == jnp.abs(lines).max(axis=1, keepdims=True)
    axes = jnp.where(largest, jnp.sign(lines), 0)
    lines = jnp.where(numbers[:, None] % 2 == 0, axes, (lines + jnp.sign(lines)) / 2)
    # An entry whose scale has shrunk to its round-off would seem to jump.
    grain = jnp.finfo(task.dtype).eps * jnp.abs(actor.outputs.centre) / actor.outputs.scale
    lines *= jnp.maximum(grain / _GRAIN, 1) * jnp.where(numbers % 8 < 2, _WIDE, 1)[:, None]
    first = jnp.where(brief, drawn[:, 0] * (task.sim.horizon or BLOCK), 0).astype(jnp.int32)
    batch = batch._replace(
        twins=numbers,
        jitter=jnp.zeros_like(batch.jitter),
        shifts=-_REACH * lines,
        first=first,
        last=jnp.where(brief, first, task.length),
        rounded=jnp.bool_(False),
    )
    zero, no = jnp.zeros(count, task.dtype), jnp.bool_(False)
    blank = _LinePoint(zero, zero, zero, zero)
    return _Bisection(
        batch, zero - _REACH, lines, blank, blank, zero, GradientCheck(no, no, jnp.int32(0))
    )


@compiled(level=0)
def _advance(
    task: TrainingProblem, number: int, search: _Bisection, steps: Window, pulls: jax.Array
) -> _Bisection:
    """Take in one evaluation: of the two ends, then of middles, and then beside and on a bound."""
    batch, places, lines, low, high, steepest, (jumps, wrong, taken) = search
    times = task.times[:, None]
    weights = task.sim.discount ** times.astype(task.dtype)
    slopes = jnp.sum(weights * jnp.sum(pulls * lines, axis=2), 0, where=is_shifted(batch, times))
    rewards, slack = weights * steps.rewards, 64 * jnp.finfo(task.dtype).eps
    round_off = slack * _at_least_usual(jnp.abs(rewards).sum(axis=0))
    point = _LinePoint(places, rewards.sum(axis=0), slopes, round_off)

    left = jnp.abs(_residual(low, point)) > jnp.abs(_residual(point, high))
    first, second = (number == 0) | (number == _HALVINGS + 2), number == 1
    halving = (number > 1) & (number <= _HALVINGS + 1)
    on_bound = point.value - low.value > (
        4 * jnp.abs(low.slope * low.place)
        + _at_least_usual(steepest) / 100
        + point.round_off
        + low.round_off
    )
    low = choose(first | (halving & ~left), point, low)
    high = choose(second | (halving & left), point, high)

    rate, error = (
        it / (high.place - low.place)
        for it in (high.value - low.value, high.round_off + low.round_off)
    )
    miss = jnp.abs(rate - jnp.clip(rate, *jnp.sort(jnp.stack([low.slope, high.slope]), 0))) - error
    steepest = jnp.maximum(steepest, jnp.abs(slopes))
    steepest = jnp.maximum(
        steepest, jnp.where((number > 0) & (number <= _COARSE), jnp.abs(rate), 0)
    )
    missed = (3 * jnp.sum(miss > steepest / 10) > jnp.sum(steepest > 0)) | ~jnp.any(slopes != 0)
    wrong |= (number == _COARSE + 2) & missed
    jumps |= (number == _HALVINGS + 1) & jnp.any(miss > 8 * _at_least_usual(steepest))
    jumps |= (number == _HALVINGS + 3) & jnp.any(on_bound & jnp.isfinite(point.value + low.value))

    places = jnp.select(
        [number == 0, number == _HALVINGS + 1, number == _HALVINGS + 2],
        [_REACH, _NEAR_BOUND, _ON_BOUND],
        (low.place + high.place) / 2,
    )
    findings = GradientCheck(jumps, wrong, taken + steps.running.sum(dtype=jnp.int32))
    batch = batch._replace(shifts=places[:, None] * lines)
    return _Bisection(batch, places, lines, low, high, steepest, findings)


@compiled(level=0)
def jumps_at_whole_numbers(task: TrainingProblem, steps: Window) -> jax.Array:
    """Whether a step treats whole actions apart, as `order == 3` does. No fraction shows that."""
    whole = jnp.round(steps.actions)
    # Nudges stay within the limits, since they lead towards the action that was taken.
    inwards = jnp.where(
        jnp.abs(steps.actions - whole) > 8 * _NUDGE, jnp.sign(steps.actions - whole), 0
    )
    transition = jax.vmap(split_step(task.sim, task.signature).transition, (0, None, 0, 0))
    levels = task.times * int(task.sim.horizon is not None)

    def outcomes(nudge: jax.Array) -> list[jax.Array]:
        actions = (whole + nudge * inwards).astype(task.signature.action.dtype)
        found = jax.vmap(transition)(steps.noise, levels, task.restored(steps.states), actions)
        leaves = filter(is_float, jax.tree.leaves(found))
        return [it.reshape(*steps.running.shape, -1).astype(task.dtype) for it in leaves]

    nudges = _NUDGE * jnp.array([0, 1, 8], task.dtype)
    at, near, far = jnp.concatenate(jax.vmap(outcomes)(nudges), axis=3)
    round_off = 1e-4 * jnp.abs(at).max(axis=(0, 1))
    sudden = jnp.abs(near - at) > 8 * jnp.abs(far - near) + round_off
    return jnp.sum(sudden.any(axis=2) & steps.running) > steps.running.sum() // 100


def _at_least_usual(sizes: jax.Array) -> jax.Array:
    """An episode's own may be small by chance, and the simulator's round-off is not."""
    return jnp.maximum(sizes, jnp.median(jnp.nan_to_num(sizes)))


def _residual(low: _LinePoint, high: _LinePoint) -> jax.Array:
    """Return the rise that the trapezoid rule does not explain."""
    return high.value - low.value - (high.place - low.place) * (low.slope + high.slope) / 2
