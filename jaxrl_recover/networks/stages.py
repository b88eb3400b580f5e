"""The stages of one round of the tuned path: search, prune, orient, polish.

With few samples the third and fourth moments are noise, but the second still leans towards the
true rows. Units that start small in its leading directions turn quickly, and the decay starves
those that find nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import replace
from jaxrl_recover.networks.model import Network, signed_rows
from jaxrl_recover.networks.relaxed import (
    Relaxed,
    Task,
    precondition_network,
    refine_relaxed,
    relaxed_errors,
    unit_mixing,
)
from jaxrl_recover.numerics.arrays import bits, choose, nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.descent import quasi_newton
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.moments import power_iteration
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.recovery.refine import refine, round_off

_POWER_STEPS = 3
# Sizes are relative to the RMS of what is left to explain, so that faint units are found too.
_START_AMPLITUDE = 0.04
_FIRST_DECAY, _LAST_DECAY = 0.08, 0.007
_FIRST_BLUR = 0.35
_CURVATURE_FLOOR = 0.3
_STEP_SIZE = 3.1
_MOMENTUM = 0.76

# Units this well aligned are copies of one true unit, whose row lies between theirs.
_COPY_COSINE = 0.7
# A unit is tried for removal if that costs less than this share of the strongest unit's energy.
_SUSPECT_SHARE = 0.03

_MAX_ENUMERATED = 12
# A unit that stands for a linear term has its kink this many deviations from the inputs' mean.
_FAR_KINK = 10.0


class _Descent(NamedTuple):
    # Balanced form: a unit's amplitude is its entry of `amplitudes` times its row's length.
    params: Relaxed
    velocity: Relaxed
    pace: jax.Array
    best: Relaxed
    best_loss: jax.Array


def search(key: jax.Array, task: Task, model: Relaxed, width: int, steps: jax.Array) -> Relaxed:
    """Add units to `model` up to `width`, aimed at its errors, and fit them all together."""
    errors = relaxed_errors(task, model)
    if task.has_linear_term:
        trend = task.whitening.correlate(task.x, errors[:, None])
        along = task.whitening.project(task.x, trend)[:, 0]
        length = (along @ errors) / nonzero(along @ along)
        model = Relaxed(model.rows, model.amplitudes, model.linear - length * trend)
        errors = errors - length * along
    scale = jnp.maximum(jnp.std(errors), jnp.finfo(errors.dtype).eps)
    wide = _widen(key, task, model, width, -errors / scale, scale)
    return _descend(task, wide, scale, steps)


def _widen(
    key: jax.Array, task: Task, model: Relaxed, width: int, unexplained: jax.Array, scale: jax.Array
) -> Relaxed:
    """Fill the empty and the new slots with small units along the leading eigenvectors."""
    power_key, row_key, amplitude_key = jax.random.split(key, 3)
    size, dtype = task.whitening.size, task.y.dtype
    # An odd function has no second moment, but its magnitude does.
    signal = jnp.tanh(jnp.abs(unexplained) if task.activation.parity < 0 else unexplained)
    operator = Partial(Whitening.second_moment, task.whitening, task.x, signal - signal.mean())
    rank = min(width, size)
    pairs = power_iteration(power_key, operator, size, rank, max_steps=_POWER_STEPS, dtype=dtype)
    rows = jax.random.normal(row_key, (width, size), dtype).at[:rank].set(pairs.vectors.T)
    if task.has_bias:
        rows = rows.at[:, -1].add(0.3 * jax.random.normal(row_key, (width,), dtype))
    amplitudes = 0.3 * jax.random.normal(amplitude_key, (len(model.amplitudes), width), dtype)
    amplitudes = amplitudes.at[-1, :rank].set(sign(pairs.values))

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


def _descend(task: Task, model: Relaxed, scale: jax.Array, steps: jax.Array) -> Relaxed:
    """Heavy-ball descent with falling decay and blur. Long steps help it out of shallow minima."""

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


class _Fold(NamedTuple):
    model: Relaxed
    unit: jax.Array  # The one that is gone.
    share: jax.Array  # The squared error that this adds, over the strongest unit's energy.


class _Attempt(NamedTuple):
    fold: _Fold
    accepted: Solution
    needed: jax.Array  # The units whose removal has been tried and undone.
    go_on: jax.Array


def prune(task: Task, model: Relaxed, width: int) -> Relaxed:
    """Fold away the cheapest units until `width` remain. Rows must have unit length."""
    gram = _feature_gram(task, model)
    pruned = jax.lax.while_loop(
        lambda it: it.active.sum() > width,
        lambda it: _fold_cheapest(it, gram, it.active).model,
        model,
    )
    keep = jnp.argsort(~pruned.active)[:width]
    return Relaxed(pruned.rows[keep], pruned.amplitudes[:, keep], pruned.linear)


def chance_gain(task: Task, width: int) -> float:
    """The factor by which one useless unit, of `width`, can lower the RMS error by chance."""
    size = task.whitening.size
    spare = max(len(task.y) - (width + 1) * size, size)
    return (1 + (3 * size + 15) / spare) ** 0.5


def refine_and_simplify(
    task: Task, model: Relaxed, target: jax.Array, hurry: jax.Array
) -> Solution:
    """Refine, then empty the slots of units that the fit turns out not to need.

    Surplus units can match every label and still be wrong between the samples. In a
    `hurry`, a model whose units all look needed is returned as it is.
    """
    allowance = chance_gain(task, len(model.rows))

    def attempt(state: _Attempt) -> _Attempt:
        solution = refine_relaxed(task, state.fold.model, target)
        no_worse = solution.norm <= jnp.maximum(allowance * state.accepted.norm, target)
        accepted = choose(no_worse, solution, state.accepted)
        needed = state.needed | ~no_worse & (jnp.arange(len(model.rows)) == state.fold.unit)
        kept = accepted.params
        fold = _fold_cheapest(kept, _feature_gram(task, kept), kept.active & ~needed)
        noise_like = fold.share * jnp.var(task.y) < accepted.norm**2 * (allowance**2 - 1)
        return _Attempt(fold, accepted, needed, (fold.share < _SUSPECT_SHARE) | noise_like)

    unrefined = Solution(model, jnp.std(task.y), jnp.int32(0), jnp.bool_(False))
    whole = _Fold(model, jnp.int32(-1), jnp.zeros_like(target))
    first = _Attempt(
        whole, unrefined, jnp.zeros_like(model.active), ~hurry | has_suspect(task, model)
    )
    return jax.lax.while_loop(lambda state: state.go_on, attempt, first).accepted


def has_suspect(task: Task, model: Relaxed) -> jax.Array:
    """Whether some unit is so faint, or so like another, that it may be surplus."""
    return _fold_cheapest(model, _feature_gram(task, model), model.active).share < _SUSPECT_SHARE


def _feature_gram(task: Task, model: Relaxed) -> jax.Array:
    """Covariances of the units' shapes, (shapes, m, m), less what the free terms can absorb."""
    z = task.whitening.project(task.x, model.rows)
    features = jnp.stack(task.shapes(z))
    features = features - features.mean(axis=1, keepdims=True)
    if task.has_linear_term:
        z = z - z.mean(axis=0)
        trend = jnp.sum(features * z, axis=1, keepdims=True) / nonzero(jnp.sum(z**2, axis=0))
        features = features - trend * z
    return jnp.einsum("sni,snj->sij", features, features) / len(z)


def _fold_cheapest(model: Relaxed, gram: jax.Array, candidates: jax.Array) -> _Fold:
    """Remove the candidate that costs least. With no candidate, the share is infinite."""
    rows, amplitudes, active = model.rows, model.amplitudes, model.active
    energy = jnp.diagonal(gram, axis1=1, axis2=2)
    others = active[:, None] & ~jnp.eye(len(rows), dtype=bool)
    # transfer[s, i, j]: the amplitude that unit i takes over for each unit of j's.
    transfer = jnp.where(others & (gram**2 > 0), gram / nonzero(energy)[:, :, None], 0)
    transfer = jnp.where(jnp.abs(transfer) < 10, transfer, 0)
    costs = jnp.sum(amplitudes[:, None] ** 2 * (energy[:, None] - transfer * gram), axis=0)
    costs = jnp.where(candidates, jnp.nan_to_num(costs), jnp.inf)
    heir, gone = jnp.unravel_index(jnp.argmin(costs), costs.shape)

    inherited = transfer[:, heir, gone] * amplitudes[:, gone]
    cosine = rows[heir] @ rows[gone]
    pull = jnp.maximum(inherited @ amplitudes[:, heir], 0) * (jnp.abs(cosine) > _COPY_COSINE)
    weight = amplitudes[:, heir] @ amplitudes[:, heir]
    merged = unit_rows(rows[heir] + pull / nonzero(weight) * sign(cosine) * rows[gone])
    folded = Relaxed(
        rows.at[heir].set(merged),
        amplitudes.at[:, heir].add(inherited).at[:, gone].set(0),
        model.linear,
    )
    strongest = jnp.max(jnp.sum(amplitudes**2 * energy, axis=0))
    return _Fold(folded, gone.astype(jnp.int32), costs[heir, gone] / nonzero(strongest))


def orient(task: Task, model: Relaxed, negligible: jax.Array) -> Network:
    """The network of the same width that is closest to `model`, whose rows have unit length.

    Empty slots take up any smooth part above `negligible` (an RMS) that the units leave over.
    """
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


def polish(task: Task, network: Network) -> Solution:
    """L-BFGS while it is quick, then Levenberg-Marquardt for whatever is ill-conditioned.

    A Gauss-Newton step gains only about one digit when samples cross kinks, and starts its
    linear solve from nothing each time. L-BFGS gets as far in half the passes over the data.
    """
    root = jnp.linalg.cholesky(unit_mixing(task.x, network))
    moved = Partial(_moved, task, network, root)
    still = (
        jnp.zeros((len(root), task.whitening.size), root.dtype),
        jax.tree.map(jnp.zeros_like, network.c),
    )
    quick = quasi_newton(Partial(_errors, task, moved), still, target=round_off(root.dtype))
    preconditioner = Partial(precondition_network, task.whitening, task.x)
    return refine(moved(quick.params), task.x, task.y, preconditioner, stall=1e-4, max_steps=60)


def tidy(task: Task, network: Network, tolerance: jax.Array) -> Network:
    """Clear away what polishing can leave of a surplus unit, if the labels stay matched.

    Units that add less than `tolerance` are zeroed. At degree 1, units that are on for the same
    samples add up to one, and the strongest takes them over.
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
    return choose(rms(tidied(task.x) - task.y) <= tolerance, tidied, network)


def _moved(
    task: Task, network: Network, root: jax.Array, change: tuple[jax.Array, jax.Array | None]
) -> Network:
    """The network after a change in coordinates where the curvature is near the identity."""
    w, b = task.whitening.to_raw(root @ change[0])
    w, b, c = jax.tree.map(jnp.add, (network.w, network.b, network.c), (w, b, change[1]))
    return replace(network, w=w, b=b, c=c)


def _errors(task: Task, moved: Partial, change: tuple[jax.Array, jax.Array | None]) -> jax.Array:
    return (moved(change)(task.x) - task.y) / len(task.y) ** 0.5
