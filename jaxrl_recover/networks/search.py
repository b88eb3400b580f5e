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
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree, branch, compiled, replace
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import conjugate_descent
from jaxrl_recover.networks.model import Network, scale_output, signed_rows
from jaxrl_recover.networks.preconditioners import Kronecker
from jaxrl_recover.networks.relaxed import (
    Relaxed,
    empty_relaxed,
    has_linear_term,
    may_have_surplus,
    normalized,
    prune,
    relaxed_errors,
    shape_scale,
)
from jaxrl_recover.networks.signs import FAR_KINK, best_subset
from jaxrl_recover.numerics.arrays import choose, masked, nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.curve import STEPS, join_curves
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.moments import iterate_from
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.refine import Samples, refine, refined
from jaxrl_recover.recovery.rounds import (
    Round,
    RoundRules,
    WideModel,
    after_round,
    before_rounds,
    required_gain,
    run_rounds,
)


def search_network(
    key: jax.Array,
    data: NetworkData,
    width: int,
    noisy: bool,
    tolerance: jax.Array,
    rounds: int | None,
    history: History | None = None,
) -> Estimate:
    """Search by widening and pruning. A round builds on the last if that improved.

    Otherwise it starts afresh, and descends for longer.
    """
    settings = data.settings.search
    labels, scale, nothing = _begin(data, width, noisy, history)
    (count, dim), data = data.x.shape, replace(data, y=labels)
    # The search needs longer as the samples near the number of parameters, and for many units.
    effort = max(1, (4 * width * dim / count) ** 2, width / 8)
    first_steps = min(round(settings.min_steps * effort), settings.max_steps)

    def one_round(number: jax.Array, best: Round) -> Round:
        quick = (number == 0) & (not noisy)
        wide, unexplained = widen(key, number, data, best.carried.model)
        wide = descend(data, wide, unexplained, first_steps * (1 + number) ** 2)
        relaxed = prune(data, wide, width, tolerance, quick)
        solution = polish(data, orient(data, relaxed, tolerance), noisy)
        return _assess(data, best, relaxed, solution, quick, tolerance, noisy)

    rounds = min(rounds or settings.max_rounds, settings.max_rounds)
    best = run_rounds(one_round, nothing, rounds, required_gain(data.chance_gain(width), noisy))
    return best._replace(model=remove_remnants(data, best.model, tolerance, scale))


def _slots(model: Relaxed) -> int:
    """Return the wide model's width. With the linear term it has 2k rows, a quick size."""
    return max(2 * len(model.rows), 8) - len(model.linear)


@compiled("width", level=0)
def _begin(
    data: NetworkData, width: int, noisy: bool, history: History | None
) -> tuple[Float[Array, " n"], Float[Array, ""], Round]:
    """Return the labels at unit RMS, their scale, and the best network with no units as a round."""
    settings = data.settings.search
    scale, empty = rms(data.y), empty_relaxed(data, width)
    labels, unknown = data.y / nonzero(scale), jnp.full_like(scale, jnp.inf)
    w, b = data.whitening.to_raw(empty.rows)
    offset = labels.mean() if data.has_bias else None
    network = Network(jnp.ones(width, w.dtype), w, b, offset, data.activation)
    history = History.blank(w.dtype) if history is None else history
    constant, non_finite = Estimate(network, jnp.bool_(False), history), ~jnp.isfinite(scale)
    patience = jnp.where(noisy, settings.noisy_patience, settings.max_rounds)
    return labels, scale, before_rounds(constant, unknown, empty, non_finite, patience)


@compiled("noisy", level=0)
def _assess(
    data: NetworkData,
    best: Round,
    relaxed: Solution,
    solution: Solution,
    quick: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
) -> Round:
    """Return a round's outcome, from its relaxed fit and its polished network."""
    settings = data.settings.search
    (count, dim), used = data.x.shape, jnp.any(solution.params.w != 0, axis=1)
    width, chance = len(used), data.chance_gain(len(used))
    ample = used.all() & (noisy and count >= settings.ample_per_parameter * width * dim)
    patience = jnp.where(ample, 1, settings.noisy_patience if noisy else settings.max_rounds)
    rules = RoundRules(tolerance, chance if noisy else 1, required_gain(chance, noisy), patience)
    found = refined(solution, best.found.history.with_step("search", solution.norm))
    # A relaxed fit that matches the labels leaves nothing to aim new units at.
    base = WideModel(relaxed.params, jnp.where(relaxed.norm > tolerance, relaxed.norm, jnp.inf))
    empty = empty_relaxed(data, width)
    outcome = after_round(rules, best, found, solution.norm, used.sum(), base, empty)
    # After a quick round, a unit that looked needed may have faded or joined another.
    suspect = not noisy and may_have_surplus(data, _units(data, solution.params))
    return outcome._replace(finished=outcome.finished & ~((relaxed.steps == 0) & quick & suspect))


def _units(data: NetworkData, network: Network) -> Relaxed:
    """Return a network's rows and their sizes as a relaxed model, so that they can be compared."""
    empty = empty_relaxed(data, len(network.v))
    rows = data.rows(network)
    return normalized(data, Relaxed(rows, empty.amplitudes + network.v, empty.linear))


class _MomentumState(NamedTuple):
    # Balanced form: a unit's amplitude is its entry of `amplitudes` times its row's length.
    params: Relaxed
    velocity: Relaxed
    step_scale: jax.Array
    best: Relaxed
    best_loss: jax.Array


@compiled(level=0)
def widen(
    key: jax.Array, number: jax.Array, data: NetworkData, model: Relaxed
) -> tuple[Relaxed, Float[Array, ""]]:
    """Return the model with about twice the units, aimed at its errors, and the errors' size."""
    width, errors = _slots(model), relaxed_errors(data, model)
    if has_linear_term(data):
        trend = data.whitening.correlate(data.x, errors[:, None])
        along = data.project(trend)[:, 0]
        length = (along @ errors) / nonzero(along @ along)
        model = Relaxed(model.rows, model.amplitudes, model.linear - length * trend)
        errors = errors - length * along
    scale = jnp.maximum(jnp.std(errors), jnp.finfo(errors.dtype).eps)
    key = jax.random.fold_in(key, number)
    return _add_units(key, data, model, width, -errors / scale, scale), scale


def _add_units(
    key: jax.Array,
    data: NetworkData,
    model: Relaxed,
    width: int,
    unexplained: Float[Array, " n"],
    scale: Float[Array, ""],
) -> Relaxed:
    """Fill the empty and the new slots with small units along the leading eigenvectors."""
    settings = data.settings.search
    size, dtype, shapes = data.whitening.size, data.y.dtype, len(model.amplitudes)
    # One draw for all, since each costs as much to compile as the rest of this.
    draws = jax.random.normal(key, (width, 2 * size + shapes + 1), dtype)
    start, rows, amplitudes, shifts = jnp.split(draws, [size, 2 * size, 2 * size + shapes], axis=1)
    # An odd function has no second moment, but its magnitude does.
    signal = jnp.tanh(jnp.abs(unexplained) if data.activation.parity < 0 else unexplained)
    operator = Partial(Whitening.second_moment, data.whitening, data.x, signal - signal.mean())
    rank = min(width, size)
    pairs = iterate_from(operator, start[:rank].T[None], 0.0, settings.power_steps)
    rows = rows.at[:rank].set(pairs.vectors.T)
    if data.has_bias:
        rows = rows.at[:, -1].add(0.3 * shifts[:, 0])
    amplitudes = (0.3 * amplitudes.T).at[-1, :rank].set(sign(pairs.values))

    extra = width - len(model.rows)
    kept = jnp.pad(model.active, (0, extra))
    vacancy = jnp.cumsum(~kept) - 1
    return Relaxed(
        jnp.where(
            kept[:, None], jnp.pad(model.rows, ((0, extra), (0, 0))), unit_rows(rows)[vacancy]
        ),
        jnp.where(
            kept,
            jnp.pad(model.amplitudes, ((0, 0), (0, extra))),
            settings.start_amplitude * scale * amplitudes[:, vacancy],
        ),
        model.linear,
    )


@compiled(level=1)
def descend(
    data: NetworkData, model: Relaxed, scale: Float[Array, ""], steps: jax.Array
) -> Relaxed:
    """Run heavy-ball descent with falling decay and blur. Long steps escape shallow minima."""
    settings = data.settings.search
    steps = jnp.minimum(steps, settings.max_steps)

    def unbalanced(params: Relaxed) -> Relaxed:
        lengths = jnp.sqrt(jnp.sum(params.rows**2, axis=1) + 1e-12 * scale)
        return Relaxed(params.rows / lengths[:, None], params.amplitudes * lengths, params.linear)

    def loss(params: Relaxed, blur: jax.Array) -> jax.Array:
        return 0.5 * jnp.mean(relaxed_errors(data, unbalanced(params), blur) ** 2)

    # Blur distorts the units that are already fitted, which must not drown what they missed.
    first_blur = settings.first_blur * scale / jnp.maximum(scale, jnp.abs(model.amplitudes).max())

    def step(index: jax.Array, state: _MomentumState) -> _MomentumState:
        params = state.params
        progress = (index / steps).astype(scale.dtype)
        fall = (settings.last_decay / settings.first_decay) ** progress
        decay = scale * settings.first_decay * fall
        value, gradient = jax.value_and_grad(loss)(params, first_blur * (1 - progress))
        mass = jnp.sum(params.rows**2, axis=1) + jnp.sum(params.amplitudes**2, axis=0)
        rate = state.step_scale * settings.step_size / (mass + settings.curvature_floor * scale)
        velocity = Relaxed(
            settings.momentum * state.velocity.rows
            - rate[:, None] * (gradient.rows + decay * params.rows),
            settings.momentum * state.velocity.amplitudes
            - rate * (gradient.amplitudes + decay * params.amplitudes),
            -state.step_scale * gradient.linear,
        )
        best, best_loss = choose(
            value < state.best_loss, (params, value), (state.best, state.best_loss)
        )
        onward = _MomentumState(
            jax.tree.map(jnp.add, params, velocity), velocity, state.step_scale, best, best_loss
        )
        retreat = _MomentumState(best, rest, state.step_scale / 2, best, best_loss)
        return choose(value < 2 * jnp.maximum(scale**2, best_loss), onward, retreat)

    lengths = jnp.sqrt(rms(model.amplitudes, axis=0))
    start = Relaxed(model.rows * lengths[:, None], model.amplitudes / lengths, model.linear)
    rest = jax.tree.map(jnp.zeros_like, start)
    first = _MomentumState(start, rest, jnp.ones_like(scale), start, jnp.full_like(scale, jnp.inf))
    return unbalanced(jax.lax.fori_loop(0, steps, step, first).params)


@compiled(level=0)
def orient(data: NetworkData, relaxed: Solution, tolerance: jax.Array) -> Network:
    """Return the network that is closest to a relaxed fit whose rows have unit length.

    Empty slots take up any smooth part that the units leave over, unless it is negligible.
    """
    model, chance = relaxed.params, 4 * ((data.whitening.size + 5) / len(data.y)) ** 0.5
    negligible = jnp.maximum(10 * tolerance, chance * relaxed.norm)
    activation = data.activation
    amplitudes, rows = model.amplitudes[0] * shape_scale(data), model.rows
    if activation.parity:
        amplitudes = amplitudes / (activation.kinked_part or activation.smooth_part)
    else:
        amplitudes, rows = _choose_signs(data, model, negligible)
    v, rows = signed_rows(amplitudes, rows, activation)
    w, b = data.whitening.to_raw(rows)
    network = Network(v, w, b, activation=activation)
    return replace(network, c=jnp.mean(data.y - network(data.x))) if data.has_bias else network


def _choose_signs(
    data: NetworkData, model: Relaxed, negligible: Float[Array, ""]
) -> tuple[Float[Array, " k"], Float[Array, "k size"]]:
    """Return the amplitudes and the signed rows of the units.

    Flipping a unit changes the relative sign of its kinked part and its smooth part.
    """
    activation, rows = data.activation, model.rows
    z = data.project(jnp.vstack([rows, model.linear]))
    powers = z**activation.degree
    powers = powers - powers.mean(axis=0)
    features = masked(activation.smooth_part * powers[:, : len(rows)], model.active)
    kinked = model.amplitudes[0] * shape_scale(data) / activation.kinked_part
    if has_linear_term(data):
        smooth = powers[:, -1]
    else:
        smooth = powers @ (model.amplitudes[1] * shape_scale(data))

    system = jnp.column_stack([2 * features * kinked, features @ kinked - smooth])
    # A root of the Gram matrix poses the same problem, and gathers no sharded rows.
    values, vectors = jnp.linalg.eigh(system.T @ system)
    root = (vectors * jnp.sqrt(jnp.maximum(values, 0))).T
    flipped = best_subset(root[:, :-1], root[:, -1])
    signs = jnp.where(flipped, -1, 1).astype(kinked.dtype)
    leftover = smooth - features @ (signs * kinked)
    # With both orientations present, a unit's amplitudes differ by `kinked` and add up to this.
    total = signs * kinked + regress(features, leftover)
    signs = sign(total * kinked)
    main, opposite = (total + signs * kinked) / 2, (total - signs * kinked) / 2
    mirror = (-1.0) ** activation.degree
    facing = signs[:, None] * rows

    strength = jnp.abs(opposite) * rms(features, axis=0)
    order = jnp.argsort(-strength)
    wanted = strength[order] > negligible
    extra = (
        jnp.where(wanted, jnp.where(signs > 0, mirror, 1.0)[order] * opposite[order], 0),
        -facing[order],
    )
    if has_linear_term(data):
        unexplained = rms(smooth - features @ total) > negligible
        free = jnp.sum(~model.active)
        as_line = (unexplained | (wanted.sum() > free)) & (free >= (1 if data.has_bias else 2))
        line = model.linear[0] - activation.smooth_part * (signs * kinked) @ rows
        extra = choose(as_line, _linear_units(data, line, len(rows)), extra)
        main = jnp.where(as_line, signs * kinked, main)

    vacancy = jnp.cumsum(~model.active) - 1
    return (
        jnp.where(model.active, jnp.where(signs > 0, 1.0, mirror) * main, extra[0][vacancy]),
        jnp.where(model.active[:, None], facing, extra[1][vacancy]),
    )


def _linear_units(
    data: NetworkData, line: Float[Array, " size"], width: int
) -> tuple[Float[Array, " width"], Float[Array, "width size"]]:
    """Return a linear function as a unit that is always on or, without biases, an opposite pair."""
    if data.has_bias:
        line = line.at[-1].set(0)
        reach = jnp.max(jnp.abs(data.project(line[None])))
        rows = line.at[-1].set(jnp.maximum(FAR_KINK * jnp.linalg.norm(line), 2 * reach))[None]
        amplitudes = jnp.ones(1, line.dtype)
    else:
        rows = jnp.stack([line, -line])
        amplitudes = jnp.array([1, -1], line.dtype) / (2 * data.activation.smooth_part)
    return (
        jnp.pad(amplitudes, (0, width))[:width],
        jnp.pad(rows, ((0, width), (0, 0)))[:width],
    )


def polish(data: NetworkData, network: Network, noisy: bool) -> Solution:
    """Refine by conjugate gradients while they are quick, and then by Levenberg-Marquardt.

    A Gauss-Newton step gains only about one digit when samples cross kinks, and starts its
    linear solve from nothing each time.
    """
    samples = Samples(data.x, data.y, Kronecker(data.whitening, data.x))
    if noisy:  # One digit is then all that there is to gain.
        return refine(network, samples, stall=1e-4, max_steps=60)
    quick = conjugate_descent(data, network, np.False_)
    return branch(
        quick.converged,
        lambda: quick,
        lambda: _continue_refining(quick.params, quick.curve, samples),
    )


def _continue_refining(
    network: Network, curve: Float[Array, " slots"] | None, samples: Samples
) -> Solution:
    """Refine by Levenberg-Marquardt, and add its steps to the curve of the earlier ones."""
    last = refine(network, samples, stall=1e-4, max_steps=60)
    return last._replace(curve=_joined(curve, last.curve))


def finish(estimate: Estimate, samples: Samples) -> Estimate:
    """Return the estimate after Levenberg-Marquardt has gone on from its refinement."""
    assert estimate.history is not None
    curve = estimate.history.curve("refinement")
    return refined(_continue_refining(estimate.model, curve, samples), estimate.history)


@compiled(level=0)
def _joined(first: PyTree, second: PyTree) -> jax.Array:
    return join_curves(
        first, jnp.max(jnp.where(jnp.isnan(first), 0, STEPS.astype(np.int32))), second
    )


@compiled(level=0)
def remove_remnants(
    data: NetworkData, network: Network, tolerance: jax.Array, scale: jax.Array
) -> Network:
    """Clear away what polishing can leave of a surplus unit, if the labels stay matched.

    Units that add less than `tolerance` are zeroed. At degree 1, units that are on for the same
    samples add up to one, and the strongest takes them over. The result is in the labels'
    own `scale`.
    """
    z = network.preactivations(data.x)
    strength = jnp.sqrt(jnp.mean(network.act(z) ** 2, axis=0))
    units = jnp.arange(len(strength))
    receivers = units
    if network.act.degree == 1:
        on = (z > 0).astype(z.dtype)
        disagreements = on.T @ (1 - on)
        same = disagreements + disagreements.T == 0
        receivers = jnp.argmax(jnp.where(same, strength, -1), axis=1)
    takes = (units[:, None] == receivers) & (strength[:, None] > tolerance)
    mixing = jnp.where(takes, jnp.outer(network.v, network.v), 0)
    w, b = jax.tree.map(lambda part: mixing @ part, (network.w, network.b))
    tidied = replace(network, w=w, b=b)
    return scale_output(choose(rms(tidied(data.x) - data.y) <= tolerance, tidied, network), scale)
