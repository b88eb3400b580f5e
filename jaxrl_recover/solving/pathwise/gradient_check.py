"""Whether the simulator's gradient tells the truth, tested against paired differences.

Each episode of a batch keeps its noise, and has its raw actions shifted along a line of its own. If
the return is continuous and its gradient right, then across a short interval of that line it rises
at a rate between the slopes at the two ends. A jump, such as a threshold or a rounding makes, rises
ever faster as bisection closes in on it. A slope that is zero, NaN or wrong misses often.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, loop
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.numerics.arrays import choose, is_float
from jaxrl_recover.solving.pathwise.episodes import EpisodeDraws, Window, play
from jaxrl_recover.solving.pathwise.gradients import GradientEstimator
from jaxrl_recover.solving.pathwise.networks import Actor
from jaxrl_recover.solving.pathwise.problem import BLOCK, TrainingProblem

_ACTION_ROUND_OFF = 1e-5  # Lines are stretched until an action's round-off along them is this.
_NUDGE = 1e-3  # A whole action is moved by this much to see whether it is treated apart.
# The soft clip takes these shifts almost to a bound, and onto it, where a fixed cost may end.
_NEAR_BOUND, _ON_BOUND = 1e4, 1e25


class GradientCheck(NamedTuple):
    """The outcome of a test of the gradient.

    Attributes:
        jumps: The return is not continuous in the actions.
        wrong: The gradient is of no use.
        steps: The simulator steps that the test took.
    """

    jumps: Bool[Array, ""]
    wrong: Bool[Array, ""]
    steps: Int[Array, ""]


class _LinePoint(NamedTuple):
    """Each episode's return, and its slope and round-off, at one position on the episode's line."""

    position: Float[Array, " n"]
    value: Float[Array, " n"]
    slope: Float[Array, " n"]
    round_off: Float[Array, " n"]


class _Bisection(NamedTuple):
    """The interval from `low` to `high` on each line, and the next `positions` to play.

    `steepest` is the largest slope so far, or rate of rise across a long interval.
    """

    draws: EpisodeDraws
    positions: Float[Array, " n"]
    lines: Float[Array, "n dim"]
    low: _LinePoint
    high: _LinePoint
    steepest: Float[Array, " n"]
    check: GradientCheck


def check_gradient(
    problem: TrainingProblem, actor: Actor, draws: EpisodeDraws, estimator: GradientEstimator
) -> GradientCheck:
    """Test the gradient that `estimator` gives, around the actor."""

    def evaluate(carry: tuple[int, _Bisection]) -> tuple[int, _Bisection]:
        number, search = carry
        window = play(problem, actor, search.draws)
        gradients = estimator(problem, actor, search.draws, window)
        return number + 1, _bisect(problem, number, search, window, gradients.raw)

    windows, first = problem.spec.gradient_test.windows, _draw_lines(problem, actor, draws)
    return loop(lambda carry: carry[0] < windows, evaluate, (0, first))[1].check


@compiled(level=0)
def _draw_lines(problem: TrainingProblem, actor: Actor, draws: EpisodeDraws) -> _Bisection:
    """Draw the lines. Half move one entry and half move all. Half last one step and half all."""
    (count, dim), settings, dtype = draws.shifts.shape, problem.spec.gradient_test, problem.dtype
    numbers = jnp.arange(count, dtype=jnp.int32)
    drawn = jax.random.uniform(jax.random.wrap_key_data(draws.key), (count, dim + 1), dtype)
    lines, brief = 2 * drawn[:, 1:] - 1, numbers // 2 % 2 == 0
    largest = jnp.abs(lines) == jnp.abs(lines).max(axis=1, keepdims=True)
    axes = jnp.where(largest, jnp.sign(lines), 0)
    lines = jnp.where(numbers[:, None] % 2 == 0, axes, (lines + jnp.sign(lines)) / 2)
    # An entry whose scale has shrunk to its round-off would seem to jump.
    round_off = jnp.finfo(dtype).eps * jnp.abs(actor.outputs.centre) / actor.outputs.scale
    stretch = jnp.where(numbers % 8 < 2, settings.stretch, 1.0)[:, None]
    lines *= jnp.maximum(round_off / _ACTION_ROUND_OFF, 1) * stretch
    start = jnp.where(brief, drawn[:, 0] * (problem.sim.horizon or BLOCK), 0).astype(jnp.int32)
    draws = draws._replace(
        noise_ids=numbers,
        exploration=jnp.zeros_like(draws.exploration),
        shifts=-settings.radius * lines,
        shift_start=start,
        shift_end=jnp.where(brief, start, problem.length),
        rounded=jnp.bool_(False),
    )
    zero, no = jnp.zeros(count, dtype), jnp.bool_(False)
    blank, check = _LinePoint(zero, zero, zero, zero), GradientCheck(no, no, jnp.int32(0))
    return _Bisection(draws, zero - settings.radius, lines, blank, blank, zero, check)


@compiled(level=0)
def _bisect(
    problem: TrainingProblem,
    number: int,
    search: _Bisection,
    window: Window,
    raw_gradients: Float[Array, "T n dim"],
) -> _Bisection:
    """Take in one evaluation: of the two ends, then of middles, and then beside and on a bound."""
    draws, positions, lines, low, high, steepest, (jumps, wrong, steps) = search
    settings, times = problem.spec.gradient_test, problem.times[:, None]
    last_halving, discounts = settings.halvings + 1, problem.discounts(times)
    along = discounts * jnp.sum(raw_gradients * lines, axis=2)
    slopes, rewards = along.sum(axis=0, where=draws.is_shifted(times)), discounts * window.rewards
    round_off = 64 * jnp.finfo(problem.dtype).eps * _at_least_median(jnp.abs(rewards).sum(axis=0))
    point = _LinePoint(positions, rewards.sum(axis=0), slopes, round_off)

    go_left = jnp.abs(_residual(low, point)) > jnp.abs(_residual(point, high))
    is_low, is_high = (number == 0) | (number == last_halving + 1), number == 1
    halving = (number > 1) & (number <= last_halving)
    rises_on_bound = point.value - low.value > (
        4 * jnp.abs(low.slope * low.position)
        + _at_least_median(steepest) / 100
        + point.round_off
        + low.round_off
    )
    low = choose(is_low | (halving & ~go_left), point, low)
    high = choose(is_high | (halving & go_left), point, high)

    length = high.position - low.position
    rate, error = (high.value - low.value) / length, (high.round_off + low.round_off) / length
    miss = jnp.abs(rate - jnp.clip(rate, *jnp.sort(jnp.stack([low.slope, high.slope]), 0))) - error
    is_long = (number > 0) & (number <= settings.coarse_halvings)
    steepest = jnp.maximum(steepest, jnp.abs(slopes))
    steepest = jnp.maximum(steepest, jnp.where(is_long, jnp.abs(rate), 0))
    often = 3 * jnp.sum(miss > steepest / 10) > jnp.sum(steepest > 0)
    wrong |= (number == settings.coarse_halvings + 2) & (often | ~jnp.any(slopes != 0))
    jumps |= (number == last_halving) & jnp.any(miss > 8 * _at_least_median(steepest))
    rises_on_bound &= jnp.isfinite(point.value + low.value)
    jumps |= (number == last_halving + 2) & jnp.any(rises_on_bound)

    positions = jnp.select(
        [number == 0, number == last_halving, number == last_halving + 1],
        [settings.radius, _NEAR_BOUND, _ON_BOUND],
        (low.position + high.position) / 2,
    )
    check = GradientCheck(jumps, wrong, steps + window.count_steps())
    draws = draws._replace(shifts=positions[:, None] * lines)
    return _Bisection(draws, positions, lines, low, high, steepest, check)


@compiled(level=0)
def jumps_at_whole_numbers(problem: TrainingProblem, window: Window) -> Bool[Array, ""]:
    """Return whether a step treats whole actions apart, as `order == 3` does.

    No fraction shows that, so the window's steps are taken again at and near whole actions.
    """
    whole, signature = jnp.round(window.actions), problem.signature
    # Nudges stay within the limits, since they lead towards the action that was taken.
    fractions = window.actions - whole
    inwards = jnp.where(jnp.abs(fractions) > 8 * _NUDGE, jnp.sign(fractions), 0)
    transition = jax.vmap(jax.vmap(split_step(problem.sim, signature).transition, (0, None, 0, 0)))
    levels, states = jax.vmap(problem.level)(problem.times), problem.restore_keys(window.states)

    def outcomes(nudge: jax.Array) -> list[jax.Array]:
        actions = (whole + nudge * inwards).astype(signature.action.dtype)
        leaves = filter(
            is_float, jax.tree.leaves(transition(window.noise, levels, states, actions))
        )
        return [leaf.reshape(*window.running.shape, -1).astype(problem.dtype) for leaf in leaves]

    nudges = _NUDGE * jnp.array([0, 1, 8], problem.dtype)
    at, near, far = jnp.concatenate(jax.vmap(outcomes)(nudges), axis=3)
    round_off = 1e-4 * jnp.abs(at).max(axis=(0, 1))
    sudden = jnp.abs(near - at) > 8 * jnp.abs(far - near) + round_off
    return jnp.sum(sudden.any(axis=2) & window.running) > window.running.sum() // 100


def _at_least_median(sizes: Float[Array, " n"]) -> Float[Array, " n"]:
    """Raise the sizes to their median, since one episode's may be small by chance."""
    return jnp.maximum(sizes, jnp.median(jnp.nan_to_num(sizes)))


def _residual(low: _LinePoint, high: _LinePoint) -> Float[Array, " n"]:
    """Return the rise between two points that the trapezoid rule does not explain."""
    return high.value - low.value - (high.position - low.position) * (low.slope + high.slope) / 2
