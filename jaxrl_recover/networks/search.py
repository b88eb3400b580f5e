"""The search for a network that the pipeline missed: widen, descend, prune, orient, polish.

With few samples the third and fourth moments are noise, but the second still leans towards the
true rows. Units that start small in its leading directions turn quickly, and the decay starves
those that find nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import PyTree, branch, compiled, replace
from jaxrl_recover.networks.curvature import Kronecker
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import conjugate_descent
from jaxrl_recover.networks.model import Network, scale_output, signed_rows
from jaxrl_recover.networks.relaxed import (
    Relaxed,
    empty_relaxed,
    has_linear_term,
    has_suspect,
    normalized,
    prune,
    relaxed_errors,
    shape_scale,
)
from jaxrl_recover.networks.sides import FAR_KINK, best_subset
from jaxrl_recover.numerics.arrays import choose, masked, nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.curve import STEPS, join_curves
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.moments import iterate_from
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.refine import Samples, refine, refined
from jaxrl_recover.recovery.rounds import (
    Base,
    Round,
    Rules,
    after_round,
    before_rounds,
    least_gain,
    run_rounds,
)

_MAX_ROUNDS = 12
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 2
# With this many samples a parameter, one such round is enough if every unit has been found.
_AMPLE = 1000
_MIN_STEPS, _MAX_STEPS = 20, 500

_POWER_STEPS = 3
# Sizes are relative to the RMS of what is left to explain, so that faint units are found too.
_START_AMPLITUDE = 0.04
_FIRST_DECAY, _LAST_DECAY = 0.08, 0.007
_FIRST_BLUR = 0.35
_CURVATURE_FLOOR = 0.3
_STEP_SIZE = 3.1
_MOMENTUM = 0.76


def search_network(
    key: jax.Array,
    task: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    rounds: int | None,
    history: History | None = None,
) -> Estimate:
    """A round builds on the last while that pays, and otherwise starts afresh for longer."""
    labels, scale, nothing = _begin(task, width, noisy, history)
    (count, dim), task = task.x.shape, replace(task, y=labels)
    # The search needs longer as the samples near the number of parameters, and for many units.
    effort = max(1, (4 * width * dim / count) ** 2, width / 8)
    first_steps = min(round(_MIN_STEPS * effort), _MAX_STEPS)

    def one_round(number: jax.Array, best: Round) -> Round:
        hurry = (number == 0) & (not noisy)
        wide, unexplained = widen(key, number, task, best.carried.model)
        wide = descend(task, wide, unexplained, first_steps * (1 + number) ** 2)
        relaxed = prune(task, wide, width, tolerance, hurry)
        solution = polish(task, orient(task, relaxed, tolerance), noisy)
        return _assess(task, best, relaxed, solution, hurry, tolerance, noisy)

    rounds = min(rounds or _MAX_ROUNDS, _MAX_ROUNDS)
    best = run_rounds(one_round, nothing, rounds, least_gain(task.chance_gain(width), noisy))
    return best._replace(model=tidy(task, best.model, tolerance, scale))


def _slots(model: Relaxed) -> int:
    """With the linear term, the search has 2k rows, a size that matrix products like."""
    return max(2 * len(model.rows), 8) - len(model.linear)


@compiled("width", level=0)
def _begin(
    task: NetworkData, width: int, noisy: bool, history: History | None
) -> tuple[jax.Array, jax.Array, Round]:
    """The labels at unit RMS, their scale, and the best network with no units."""
    scale, empty = rms(task.y), empty_relaxed(task, width)
    labels, unknown = task.y / nonzero(scale), jnp.full_like(scale, jnp.inf)
    w, b = task.whitening.to_raw(empty.rows)
    offset = labels.mean() if task.has_bias else None
    network = Network(jnp.ones(width, w.dtype), w, b, offset, task.activation)
    history = History.blank(w.dtype) if history is None else history
    constant, hopeless = Estimate(network, jnp.bool_(False), history), ~jnp.isfinite(scale)
    patience = jnp.where(noisy, _NOISY_PATIENCE, _MAX_ROUNDS)
    return labels, scale, before_rounds(constant, unknown, empty, hopeless, patience)


@compiled("noisy", level=0)
def _assess(
    task: NetworkData,
    best: Round,
    relaxed: Solution,
    solution: Solution,
    hurry: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
) -> Round:
    (count, dim), used = task.x.shape, jnp.any(solution.params.w != 0, axis=1)
    width, chance = len(used), task.chance_gain(len(used))
    ample = used.all() & (noisy and count >= _AMPLE * width * dim)
    patience = jnp.where(ample, 1, _NOISY_PATIENCE if noisy else _MAX_ROUNDS)
    rules = Rules(tolerance, chance if noisy else 1, least_gain(chance, noisy), patience)
    found = refined(solution, best.found.history.with_step("search", solution.norm))
    # A relaxed fit that matches the labels leaves nothing to aim new units at.
    base = Base(relaxed.params, jnp.where(relaxed.norm > tolerance, relaxed.norm, jnp.inf))
    empty = empty_relaxed(task, width)
    outcome = after_round(rules, best, found, solution.norm, used.sum(), base, empty)
    # After a hurried round, a unit that looked needed may have faded or joined another.
    suspect = not noisy and has_suspect(task, _units(task, solution.params))
    return outcome._replace(finished=outcome.finished & ~((relaxed.steps == 0) & hurry & suspect))


def _units(task: NetworkData, network: Network) -> Relaxed:
    """A network's rows and their sizes, which is all that it takes to compare them."""
    empty = empty_relaxed(task, len(network.v))
    rows = task.rows(network)
    return normalized(task, Relaxed(rows, empty.amplitudes + network.v, empty.linear))


class _MomentumState(NamedTuple):
    # Balanced form: a unit's amplitude is its entry of `amplitudes` times its row's length.
    params: Relaxed
    velocity: Relaxed
    pace: jax.Array
    best: Relaxed
    best_loss: jax.Array


@compiled(level=0)
def widen(
    key: jax.Array, number: jax.Array, task: NetworkData, model: Relaxed
) -> tuple[Relaxed, jax.Array]:
    """`model` with about as many slots again, all aimed at its errors, and those errors' size."""
    width, errors = _slots(model), relaxed_errors(task, model)
    if has_linear_term(task):
        trend = task.whitening.correlate(task.x, errors[:, None])
        along = task.project(trend)[:, 0]
        length = (along @ errors) / nonzero(along @ along)
        model = Relaxed(model.rows, model.amplitudes, model.linear - length * trend)
        errors = errors - length * along
    scale = jnp.maximum(jnp.std(errors), jnp.finfo(errors.dtype).eps)
    key = jax.random.fold_in(key, number)
    return _add_units(key, task, model, width, -errors / scale, scale), scale


def _add_units(
    key: jax.Array,
    task: NetworkData,
    model: Relaxed,
    width: int,
    unexplained: jax.Array,
    scale: jax.Array,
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
def descend(task: NetworkData, model: Relaxed, scale: jax.Array, steps: jax.Array) -> Relaxed:
    """Heavy-ball descent with falling decay and blur. Long steps help it out of shallow minima."""
    steps = jnp.minimum(steps, _MAX_STEPS)

    def unbalanced(params: Relaxed) -> Relaxed:
        lengths = jnp.sqrt(jnp.sum(params.rows**2, axis=1) + 1e-12 * scale)
        return Relaxed(params.rows / lengths[:, None], params.amplitudes * lengths, params.linear)

    def loss(params: Relaxed, blur: jax.Array) -> jax.Array:
        return 0.5 * jnp.mean(relaxed_errors(task, unbalanced(params), blur) ** 2)

    # Blur distorts the units that are already fitted, which must not drown what they missed.
    first_blur = _FIRST_BLUR * scale / jnp.maximum(scale, jnp.abs(model.amplitudes).max())

    def step(index: jax.Array, state: _MomentumState) -> _MomentumState:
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
        onward = _MomentumState(
            jax.tree.map(jnp.add, params, velocity), velocity, state.pace, best, best_loss
        )
        retreat = _MomentumState(best, rest, state.pace / 2, best, best_loss)
        return choose(value < 2 * jnp.maximum(scale**2, best_loss), onward, retreat)

    lengths = jnp.sqrt(rms(model.amplitudes, axis=0))
    start = Relaxed(model.rows * lengths[:, None], model.amplitudes / lengths, model.linear)
    rest = jax.tree.map(jnp.zeros_like, start)
    first = _MomentumState(start, rest, jnp.ones_like(scale), start, jnp.full_like(scale, jnp.inf))
    return unbalanced(jax.lax.fori_loop(0, steps, step, first).params)


@compiled(level=0)
def orient(task: NetworkData, relaxed: Solution, tolerance: jax.Array) -> Network:
    """The network of the same width that is closest to a relaxed fit with rows of unit length.

    Empty slots take up any smooth part that the units leave over, unless it is negligible.
    """
    model, chance = relaxed.params, 4 * ((task.whitening.size + 5) / len(task.y)) ** 0.5
    negligible = jnp.maximum(10 * tolerance, chance * relaxed.norm)
    activation = task.activation
    amplitudes, rows = model.amplitudes[0] * shape_scale(task), model.rows
    if activation.parity:
        amplitudes = amplitudes / (activation.kinked_part or activation.smooth_part)
    else:
        amplitudes, rows = _choose_sides(task, model, negligible)
    v, rows = signed_rows(amplitudes, rows, activation)
    w, b = task.whitening.to_raw(rows)
    network = Network(v, w, b, activation=activation)
    return replace(network, c=jnp.mean(task.y - network(task.x))) if task.has_bias else network


def _choose_sides(
    task: NetworkData, model: Relaxed, negligible: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Amplitudes and rows. Turning a unit round changes the relative sign of its two parts."""
    activation, rows = task.activation, model.rows
    z = task.project(jnp.vstack([rows, model.linear]))
    powers = z**activation.degree
    powers = powers - powers.mean(axis=0)
    features = masked(activation.smooth_part * powers[:, : len(rows)], model.active)
    kinked = model.amplitudes[0] * shape_scale(task) / activation.kinked_part
    if has_linear_term(task):
        smooth = powers[:, -1]
    else:
        smooth = powers @ (model.amplitudes[1] * shape_scale(task))

    system = jnp.column_stack([2 * features * kinked, features @ kinked - smooth])
    # A root of the Gram matrix poses the same problem, and gathers no sharded rows.
    values, vectors = jnp.linalg.eigh(system.T @ system)
    root = (vectors * jnp.sqrt(jnp.maximum(values, 0))).T
    turns = best_subset(root[:, :-1], root[:, -1])
    sides = jnp.where(turns, -1, 1).astype(kinked.dtype)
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
        jnp.where(wanted, jnp.where(sides > 0, mirror, 1.0)[order] * opposite[order], 0),
        -facing[order],
    )
    if has_linear_term(task):
        unexplained = rms(smooth - features @ total) > negligible
        free = jnp.sum(~model.active)
        as_line = (unexplained | (wanted.sum() > free)) & (free >= (1 if task.has_bias else 2))
        line = model.linear[0] - activation.smooth_part * (sides * kinked) @ rows
        extra = choose(as_line, _linear_units(task, line, len(rows)), extra)
        main = jnp.where(as_line, sides * kinked, main)

    turn = jnp.cumsum(~model.active) - 1
    return (
        jnp.where(model.active, jnp.where(sides > 0, 1.0, mirror) * main, extra[0][turn]),
        jnp.where(model.active[:, None], facing, extra[1][turn]),
    )


def _linear_units(task: NetworkData, line: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """A linear function as one unit that is always on or, without biases, as an opposite pair."""
    if task.has_bias:
        line = line.at[-1].set(0)
        reach = jnp.max(jnp.abs(task.project(line[None])))
        rows = line.at[-1].set(jnp.maximum(FAR_KINK * jnp.linalg.norm(line), 2 * reach))[None]
        amplitudes = jnp.ones(1, line.dtype)
    else:
        rows = jnp.stack([line, -line])
        amplitudes = jnp.array([1, -1], line.dtype) / (2 * task.activation.smooth_part)
    return (
        jnp.pad(amplitudes, (0, width))[:width],
        jnp.pad(rows, ((0, width), (0, 0)))[:width],
    )


def polish(task: NetworkData, network: Network, noisy: bool) -> Solution:
    """Conjugate gradients while they are quick, then Levenberg-Marquardt for what is left.

    A Gauss-Newton step gains only about one digit when samples cross kinks, and starts its
    linear solve from nothing each time.
    """
    samples = Samples(task.x, task.y, Kronecker(task.whitening, task.x))
    if noisy:  # One digit is then all that there is to gain.
        return refine(network, samples, stall=1e-4, max_steps=60)
    quick = conjugate_descent(task, network, np.False_)
    return branch(
        quick.converged, lambda: quick, lambda: _go_on(quick.params, quick.curve, samples)
    )


def _go_on(network: Network, curve: jax.Array | None, samples: Samples) -> Solution:
    last = refine(network, samples, stall=1e-4, max_steps=60)
    return last._replace(curve=_joined(curve, last.curve))


def finish(estimate: Estimate, samples: Samples) -> Estimate:
    """Return the estimate after Levenberg-Marquardt has gone on from its refinement."""
    assert estimate.history is not None
    curve = estimate.history.curve("refinement")
    return refined(_go_on(estimate.model, curve, samples), estimate.history)


@compiled(level=0)
def _joined(first: PyTree, second: PyTree) -> jax.Array:
    return join_curves(
        first, jnp.max(jnp.where(jnp.isnan(first), 0, STEPS.astype(np.int32))), second
    )


@compiled(level=0)
def tidy(task: NetworkData, network: Network, tolerance: jax.Array, scale: jax.Array) -> Network:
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
