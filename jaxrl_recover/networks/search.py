"""The global search: surplus units started from the second moment, then weight decay.

With few samples the third and fourth moments are noise, but the second still leans towards the
true rows. Units that start small in its leading directions turn quickly, and the decay starves
those that find nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.networks.relaxed import Relaxed, Task, relaxed_errors
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, sign, unit_rows
from jaxrl_recover.numerics.power import power_iteration
from jaxrl_recover.numerics.whitening import Whitening

_POWER_STEPS = 3
# Sizes are relative to the RMS of what is left to explain, so that faint units are found too.
_START_AMPLITUDE = 0.04
_FIRST_DECAY, _LAST_DECAY = 0.08, 0.007
_FIRST_BLUR = 0.35
_CURVATURE_FLOOR = 0.3
_STEP_SIZE = 3.1
_MOMENTUM = 0.76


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
