"""The tuned fit of a network, in rounds of stages: widen, descend, prune, orient, polish.

With few samples the third and fourth moments are noise, but the second still leans towards the
true rows. Units that start small in its leading directions turn quickly, and the decay starves
those that find nothing.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import PyTree, branch, compiled, is_eager, replace
from jaxrl_recover.networks.curvature import Kronecker, unit_mixing
from jaxrl_recover.networks.model import Network, scale_output, signed_rows
from jaxrl_recover.networks.relaxed import (
    Relaxed,
    Task,
    are_all_needed,
    chance_gain,
    empty_relaxed,
    has_suspect,
    normalized,
    prune,
    refit_amplitudes,
    relaxed_errors,
)
from jaxrl_recover.numerics.arrays import bits, choose, nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.least_squares import Solution, quasi_newton
from jaxrl_recover.numerics.moments import iterate_from
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.refine import Samples, refine, relative_residual, round_off
from jaxrl_recover.recovery.search import Round, run_rounds

_MAX_ROUNDS = 12
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 2
# With this many samples a parameter, one such round is enough if every unit has been found.
_AMPLE = 1000
_MIN_STEPS, _MAX_STEPS = 20, 500
_WORTHWHILE = 1.25  # As a factor on the RMS error.

# Rows for each parameter on which very many are searched first, if exact and if noisy.
_SCOUTED, _LEAST_SCOUTED, _SCOUTING_ROUNDS = {False: 6, True: 32}, 4096, 2
_WORTH_SCOUTING = 2**22  # Entries of x, for exact labels.
# A lead may leave this share of exact labels, and holds if its rows keep this cosine.
_NEAR, _ALIGNED = 0.3, 0.9

_POWER_STEPS = 3
# Sizes are relative to the RMS of what is left to explain, so that faint units are found too.
_START_AMPLITUDE = 0.04
_FIRST_DECAY, _LAST_DECAY = 0.08, 0.007
_FIRST_BLUR = 0.35
_CURVATURE_FLOOR = 0.3
_STEP_SIZE = 3.1
_MOMENTUM = 0.76

_MAX_ENUMERATED = 12
# A unit that stands for a linear term has its kink this many deviations from the inputs' mean.
_FAR_KINK = 10.0


class _Base(NamedTuple):
    """What a round builds on."""

    model: Relaxed
    error: jax.Array


class _Lead(NamedTuple):
    """Another fit's rows, with the amplitudes that suit these labels, in a widened model."""

    model: Relaxed
    followed: jax.Array  # The first round refines it, in place of a descent.
    sure: jax.Array  # None of its units is surplus.


def fit_auto(
    key: jax.Array,
    task: Task,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
    hint: Network | None = None,
    hurry: jax.Array | None = None,
) -> Estimate:
    """A round builds on the last while that pays, and otherwise starts afresh for longer.

    The first follows the `hint`, or else a search on a few of very many rows, if that looks right.
    Noisy labels do not show whether it was, so they need `hurry`: the verdict then has the say.
    """
    labels, scale, nothing = _begin(task, width, noisy)
    task, rounds = replace(task, y=labels), min(search_rounds or _MAX_ROUNDS, _MAX_ROUNDS)
    lead, few = None, _few_rows(task, width, noisy)

    def follow(network: Network) -> _Lead:
        return _lead_from(task, network, tolerance, True if hurry is None else hurry, noisy)

    def scout() -> _Lead:
        assert few is not None
        some = _thinned(task, few)
        return follow(_search(key, some, width, noisy, tolerance, _SCOUTING_ROUNDS, nothing).model)

    if hurry is not None or not noisy:
        lead = None if hint is None else follow(hint)
        if few is not None:
            lead = (
                scout() if (given := lead) is None else branch(given.followed, lambda: given, scout)
            )
    best = _search(key, task, width, noisy, tolerance, rounds, nothing, lead)
    return Estimate(tidy(task, best.model, tolerance, scale), best.converged)


def _search(
    key: jax.Array,
    task: Task,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    rounds: int,
    nothing: Round,
    lead: _Lead | None = None,
) -> Estimate:
    count, dim = task.x.shape
    # The search needs longer as the samples near the number of parameters, and for many units.
    effort = max(1, (4 * width * dim / count) ** 2, width / 8)
    first_steps, no = min(round(_MIN_STEPS * effort), _MAX_STEPS), np.False_
    led: PyTree = no if lead is None else np.asarray(lead.followed) if is_eager() else lead.followed

    def one_round(number: jax.Array, best: Round) -> Round:
        hurry, following = (number == 0) & (not noisy), (number == 0) & led

        def descended() -> tuple[Relaxed, jax.Array]:
            wide, unexplained = widen(key, number, task, best.carried.model)
            steps = first_steps * (1 + number - led) ** 2
            return descend(task, wide, unexplained, steps), jax.device_put(no)

        wide, sure = (
            descended()
            if lead is None
            else branch(following, lambda: (lead.model, lead.sure), descended)
        )
        relaxed = prune(task, wide, width, tolerance, hurry, sure)
        solution = polish(task, orient(task, relaxed, tolerance), noisy)
        start = _Lead(wide, following, sure)
        return _assess(task, best.carried, start, relaxed, solution, hurry, tolerance, noisy)

    return run_rounds(one_round, nothing, rounds + led, _worthwhile(task, width, noisy))


def _few_rows(task: Task, width: int, noisy: bool) -> int | None:
    """How many to search on first, if that saves more than it takes to compile."""
    count = max(_SCOUTED[noisy] * width * task.whitening.size, _LEAST_SCOUTED)
    large = noisy or math.prod(task.x.shape) >= _WORTH_SCOUTING
    return count if large and len(task.y) >= 4 * count and not isinstance(task.x, Chunks) else None


@compiled("count", level=0)
def _thinned(task: Task, count: int) -> Task:
    rows = np.sort(np.random.default_rng(0).choice(len(task.y), count, replace=False))
    return replace(task, x=task.x[rows], y=task.y[rows])


@compiled("noisy", level=1)
def _lead_from(
    task: Task, network: Network, tolerance: jax.Array, allowed: jax.Array | bool, noisy: bool
) -> _Lead:
    model, error = refit_amplitudes(task, _units(task, network).rows, tolerance)
    extra = _slots(model) - len(model.rows)
    rows, amplitudes = jnp.pad(model.rows, ((0, extra), (0, 0))), model.amplitudes
    wide = Relaxed(rows, jnp.pad(amplitudes, ((0, 0), (0, extra))), model.linear)
    if noisy:
        followed, sure = model.active.all(), are_all_needed(task, model, error)
    else:  # Its units were all needed where they came from, so they are if they need not move.
        followed, sure = error < _NEAR * jnp.std(task.y), error <= tolerance
    return _Lead(wide, allowed & followed, sure)


def _slots(model: Relaxed) -> int:
    """With the linear term, the search has 2k rows, a size that matrix products like."""
    return max(2 * len(model.rows), 8) - len(model.linear)


@compiled("width", level=0)
def _begin(task: Task, width: int, noisy: bool) -> tuple[jax.Array, jax.Array, Round]:
    """The labels at unit RMS, their scale, and the best network with no units."""
    scale, empty = rms(task.y), empty_relaxed(task, width)
    labels, unknown, no = task.y / nonzero(scale), jnp.full_like(scale, jnp.inf), jnp.bool_(False)
    w, b = task.whitening.to_raw(empty.rows)
    offset = labels.mean() if task.has_bias else None
    constant = Estimate(Network(jnp.ones(width, w.dtype), w, b, offset, task.activation), no)
    hopeless, base = ~jnp.isfinite(scale), _Base(empty, unknown)
    patience = jnp.where(noisy, jnp.int32(_NOISY_PATIENCE), _MAX_ROUNDS)
    return labels, scale, Round(constant, unknown, unknown, no, hopeless, patience, base)


def _worthwhile(task: Task, width: int, noisy: bool) -> float:
    return min(chance_gain(task, width), _WORTHWHILE) if noisy else _WORTHWHILE


@compiled("noisy", level=0)
def _assess(
    task: Task,
    base: _Base,
    start: _Lead,
    relaxed: Solution,
    solution: Solution,
    hurry: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
) -> Round:
    (count, dim), used = task.x.shape, jnp.any(solution.params.w != 0, axis=1)
    width, matched = len(used), solution.norm <= tolerance
    paid = (_worthwhile(task, width, noisy) * relaxed.norm < base.error) & (
        relaxed.norm > tolerance
    )
    # After a hurried round, a unit that looked needed may have faded or joined another.
    suspect = not noisy and has_suspect(task, _units(task, solution.params))
    cosines = jnp.abs(_units(task, solution.params).rows @ start.model.rows.T).max(axis=1)
    confirmed = noisy & start.followed & jnp.all(cosines > _ALIGNED)
    afresh = _Base(empty_relaxed(task, width), jnp.full_like(base.error, jnp.inf))
    patience = jnp.int32(_NOISY_PATIENCE if noisy else _MAX_ROUNDS)
    return Round(
        Estimate(solution.params, solution.converged),
        solution.norm,
        # A charge for each unit, so that none is kept to fit noise.
        score=solution.norm * (chance_gain(task, width) if noisy else 1) ** used.sum(),
        prevails=matched,
        finished=confirmed | matched & ~((relaxed.steps == 0) & hurry & suspect & ~start.sure),
        patience=jnp.where(used.all() & (noisy and count >= _AMPLE * width * dim), 1, patience),
        carried=choose(paid, _Base(relaxed.params, relaxed.norm), afresh),
    )


def _units(task: Task, network: Network) -> Relaxed:
    """A network's rows and their sizes, which is all that it takes to compare them."""
    empty = empty_relaxed(task, len(network.v))
    rows = task.whitening.from_raw(network.w, network.b)
    return normalized(task, Relaxed(rows, empty.amplitudes + network.v, empty.linear))


class _Descent(NamedTuple):
    # Balanced form: a unit's amplitude is its entry of `amplitudes` times its row's length.
    params: Relaxed
    velocity: Relaxed
    pace: jax.Array
    best: Relaxed
    best_loss: jax.Array


@compiled(level=0)
def widen(
    key: jax.Array, number: jax.Array, task: Task, model: Relaxed
) -> tuple[Relaxed, jax.Array]:
    """`model` with about as many slots again, all aimed at its errors, and those errors' size."""
    width, errors = _slots(model), relaxed_errors(task, model)
    if task.has_linear_term:
        trend = task.whitening.correlate(task.x, errors[:, None])
        along = task.whitening.project(task.x, trend)[:, 0]
        length = (along @ errors) / nonzero(along @ along)
        model = Relaxed(model.rows, model.amplitudes, model.linear - length * trend)
        errors = errors - length * along
    scale = jnp.maximum(jnp.std(errors), jnp.finfo(errors.dtype).eps)
    key = jax.random.fold_in(key, number)
    return _add_units(key, task, model, width, -errors / scale, scale), scale


def _add_units(
    key: jax.Array, task: Task, model: Relaxed, width: int, unexplained: jax.Array, scale: jax.Array
) -> Relaxed:
    """Fill the empty and the new slots with small units along the leading eigenvectors."""
    size, dtype, shapes = task.whitening.size, task.y.dtype, len(model.amplitudes)
    # One draw for all, since each costs as much to compile as the rest of this.
    draws = jax.random.normal(key, (width, 2 * size + shapes + 1), dtype)
    start, rows, amplitudes, shifts = jnp.split(draws, [size, 2 * size, 2 * size + shapes], axis=1)
    # An odd function has no second moment, but its magnitude does.
    signal = jnp.tanh(jnp.abs(unexplained) if task.activation.parity < 0 else unexplained)
    operator = Partial(Whitening.second_moment, task.whitening, task.x, signal - signal.mean())
    rank = min(width, size)
    pairs = iterate_from(operator, start[:rank].T[None], 0.0, _POWER_STEPS)
    rows = rows.at[:rank].set(pairs.vectors.T)
    if task.has_bias:
        rows = rows.at[:, -1].add(0.3 * shifts[:, 0])
    amplitudes = (0.3 * amplitudes.T).at[-1, :rank].set(sign(pairs.values))

    extra = width - len(model.rows)
    kept = jnp.pad(model.active, (0, extra))
    turn = jnp.cumsum(~kept) - 1
    return Relaxed(
        jnp.where(kept[:, None], jnp.pad(model.rows, ((0, extra), (0, 0))), unit_rows(rows)[turn]),
        jnp.where(
            kept,
            jnp.pad(model.amplitudes, ((0, 0), (0, extra))),
            _START_AMPLITUDE * scale * amplitudes[:, turn],
        ),
        model.linear,
    )


@compiled(level=1)
def descend(task: Task, model: Relaxed, scale: jax.Array, steps: jax.Array) -> Relaxed:
    """Heavy-ball descent with falling decay and blur. Long steps help it out of shallow minima."""
    steps = jnp.minimum(steps, _MAX_STEPS)

    def unbalanced(params: Relaxed) -> Relaxed:
        lengths = jnp.sqrt(jnp.sum(params.rows**2, axis=1) + 1e-12 * scale)
        return Relaxed(params.rows / lengths[:, None], params.amplitudes * lengths, params.linear)

    def loss(params: Relaxed, blur: jax.Array) -> jax.Array:
        return 0.5 * jnp.mean(relaxed_errors(task, unbalanced(params), blur) ** 2)

    # Blur distorts the units that are already fitted, which must not drown what they missed.
    first_blur = _FIRST_BLUR * scale / jnp.maximum(scale, jnp.abs(model.amplitudes).max())

    def step(index: jax.Array, state: _Descent) -> _Descent:
        params = state.params
        progress = (index / steps).astype(scale.dtype)
        decay = scale * _FIRST_DECAY * (_LAST_DECAY / _FIRST_DECAY) ** progress
        value, gradient = jax.value_and_grad(loss)(params, first_blur * (1 - progress))
        mass = jnp.sum(params.rows**2, axis=1) + jnp.sum(params.amplitudes**2, axis=0)
        rate = state.pace * _STEP_SIZE / (mass + _CURVATURE_FLOOR * scale)
        velocity = Relaxed(
            _MOMENTUM * state.velocity.rows - rate[:, None] * (gradient.rows + decay * params.rows),
            _MOMENTUM * state.velocity.amplitudes
            - rate * (gradient.amplitudes + decay * params.amplitudes),
            -state.pace * gradient.linear,
        )
        best, best_loss = choose(
            value < state.best_loss, (params, value), (state.best, state.best_loss)
        )
        onward = _Descent(
            jax.tree.map(jnp.add, params, velocity), velocity, state.pace, best, best_loss
        )
        retreat = _Descent(best, rest, state.pace / 2, best, best_loss)
        return choose(value < 2 * jnp.maximum(scale**2, best_loss), onward, retreat)

    lengths = jnp.sqrt(rms(model.amplitudes, axis=0))
    start = Relaxed(model.rows * lengths[:, None], model.amplitudes / lengths, model.linear)
    rest = jax.tree.map(jnp.zeros_like, start)
    first = _Descent(start, rest, jnp.ones_like(scale), start, jnp.full_like(scale, jnp.inf))
    return unbalanced(jax.lax.fori_loop(0, steps, step, first).params)


@compiled(level=0)
def orient(task: Task, relaxed: Solution, tolerance: jax.Array) -> Network:
    """The network of the same width that is closest to a relaxed fit with rows of unit length.

    Empty slots take up any smooth part that the units leave over, unless it is negligible.
    """
    model, chance = relaxed.params, 4 * ((task.whitening.size + 5) / len(task.y)) ** 0.5
    negligible = jnp.maximum(10 * tolerance, chance * relaxed.norm)
    activation = task.activation
    amplitudes, rows = model.amplitudes[0] * task.shape_scale, model.rows
    if activation.parity:
        amplitudes = amplitudes / (activation.kinked_part or activation.smooth_part)
    else:
        amplitudes, rows = _choose_sides(task, model, negligible)
    v, rows = signed_rows(amplitudes, rows, activation)
    w, b = task.whitening.to_raw(rows)
    network = Network(v, w, b, activation=activation)
    return replace(network, c=jnp.mean(task.y - network(task.x))) if task.has_bias else network


def _choose_sides(task: Task, model: Relaxed, negligible: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Amplitudes and rows. Turning a unit round changes the relative sign of its two parts."""
    activation, rows = task.activation, model.rows
    z = task.whitening.project(task.x, jnp.vstack([rows, model.linear]))
    powers = z**activation.degree
    powers = powers - powers.mean(axis=0)
    features = activation.smooth_part * powers[:, : len(rows)] * model.active
    kinked = model.amplitudes[0] * task.shape_scale / activation.kinked_part
    if task.has_linear_term:
        smooth = powers[:, -1]
    else:
        smooth = powers @ (model.amplitudes[1] * task.shape_scale)

    sides = _best_signs(features * kinked, smooth)
    leftover = smooth - features @ (sides * kinked)
    # With both orientations present, a unit's amplitudes differ by `kinked` and add up to this.
    total = sides * kinked + regress(features, leftover)
    sides = sign(total * kinked)
    main, opposite = (total + sides * kinked) / 2, (total - sides * kinked) / 2
    mirror = (-1.0) ** activation.degree
    facing = sides[:, None] * rows

    strength = jnp.abs(opposite) * rms(features, axis=0)
    order = jnp.argsort(-strength)
    wanted = strength[order] > negligible
    extra = (
        jnp.where(wanted, jnp.where(sides > 0, mirror, 1)[order] * opposite[order], 0),
        -facing[order],
    )
    if task.has_linear_term:
        unexplained = rms(smooth - features @ total) > negligible
        free = jnp.sum(~model.active)
        as_line = (unexplained | (wanted.sum() > free)) & (free >= (1 if task.has_bias else 2))
        line = model.linear[0] - activation.smooth_part * (sides * kinked) @ rows
        extra = choose(as_line, _linear_units(task, line, len(rows)), extra)
        main = jnp.where(as_line, sides * kinked, main)

    turn = jnp.cumsum(~model.active) - 1
    return (
        jnp.where(model.active, jnp.where(sides > 0, 1, mirror) * main, extra[0][turn]),
        jnp.where(model.active[:, None], facing, extra[1][turn]),
    )


def _best_signs(columns: jax.Array, target: jax.Array) -> jax.Array:
    """The signs s that bring `columns @ s` closest to `target`."""
    width = columns.shape[1]
    rounded = sign(regress(columns, target))
    if width > _MAX_ENUMERATED:
        return rounded
    # Rounding fails when the columns are dependent, as with more units than inputs.
    changes = jnp.where(bits(jnp.arange(2**width), width), -2 * rounded, 0)
    pull = (target - columns @ rounded) @ columns
    gains = 2 * changes @ pull - jnp.sum((changes @ (columns.T @ columns)) * changes, axis=1)
    return rounded + changes[jnp.argmax(gains)]


def _linear_units(task: Task, line: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """A linear function as one unit that is always on or, without biases, as an opposite pair."""
    if task.has_bias:
        line = line.at[-1].set(0)
        reach = jnp.max(jnp.abs(task.whitening.project(task.x, line[None])))
        rows = line.at[-1].set(jnp.maximum(_FAR_KINK * jnp.linalg.norm(line), 2 * reach))[None]
        amplitudes = jnp.ones(1, line.dtype)
    else:
        rows = jnp.stack([line, -line])
        amplitudes = jnp.array([1, -1], line.dtype) / (2 * task.activation.smooth_part)
    return (
        jnp.pad(amplitudes, (0, width))[:width],
        jnp.pad(rows, ((0, width), (0, 0)))[:width],
    )


def polish(task: Task, network: Network, noisy: bool) -> Solution:
    """L-BFGS while it is quick, then Levenberg-Marquardt for whatever is ill-conditioned.

    A Gauss-Newton step gains only about one digit when samples cross kinks, and starts its
    linear solve from nothing each time. L-BFGS gets as far in half the passes over the data.
    """
    samples = Samples(task.x, task.y, Kronecker(task.whitening, task.x))
    if noisy:  # One digit is then all that there is to gain.
        return refine(network, samples, stall=1e-4, max_steps=60)
    quick = _polish_quickly(task, network)
    return branch(
        quick.converged,
        lambda: quick,
        lambda: refine(quick.params, samples, stall=1e-4, max_steps=60),
    )


@compiled(level=1)
def _polish_quickly(task: Task, network: Network) -> Solution:
    """It has converged only if the residual is at round-off."""
    root = jnp.linalg.cholesky(unit_mixing(task.x, network))
    moved = Partial(_moved, task, network, root)
    still = (
        jnp.zeros((len(root), task.whitening.size), root.dtype),
        jax.tree.map(jnp.zeros_like, network.c),
    )
    quick = quasi_newton(Partial(_errors, task, moved), still, target=round_off(root.dtype))
    network = moved(quick.params)
    norm = jnp.linalg.norm(relative_residual(task.x, task.y, network))
    return Solution(network, norm, jnp.int32(0), norm <= round_off(norm.dtype), quick.trail)


@compiled(level=0)
def tidy(task: Task, network: Network, tolerance: jax.Array, scale: jax.Array) -> Network:
    """Clear away what polishing can leave of a surplus unit, if the labels stay matched.

    Units that add less than `tolerance` are zeroed. At degree 1, units that are on for the same
    samples add up to one, and the strongest takes them over. The result is in the labels'
    own `scale`.
    """
    z = network.preactivations(task.x)
    strength = jnp.sqrt(jnp.mean(network.act(z) ** 2, axis=0))
    units = jnp.arange(len(strength))
    heirs = units
    if network.act.degree == 1:
        on = (z > 0).astype(z.dtype)
        disagreements = on.T @ (1 - on)
        same = disagreements + disagreements.T == 0
        heirs = jnp.argmax(jnp.where(same, strength, -1), axis=1)
    takes = (units[:, None] == heirs) & (strength[:, None] > tolerance)
    mixing = jnp.where(takes, jnp.outer(network.v, network.v), 0)
    w, b = jax.tree.map(lambda part: mixing @ part, (network.w, network.b))
    tidied = replace(network, w=w, b=b)
    return scale_output(choose(rms(tidied(task.x) - task.y) <= tolerance, tidied, network), scale)


def _moved(
    task: Task, network: Network, root: jax.Array, change: tuple[jax.Array, jax.Array | None]
) -> Network:
    """The network after a change in coordinates where the curvature is near the identity."""
    w, b = task.whitening.to_raw(root @ change[0])
    w, b, c = jax.tree.map(jnp.add, (network.w, network.b, network.c), (w, b, change[1]))
    return replace(network, w=w, b=b, c=c)


def _errors(task: Task, moved: Partial, change: tuple[jax.Array, jax.Array | None]) -> jax.Array:
    return (moved(change)(task.x) - task.y) / len(task.y) ** 0.5
