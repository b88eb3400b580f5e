"""From a relaxed fit to a network: which way each unit faces is read off the smooth part."""

import jax
import jax.numpy as jnp

from jaxrl_recover.networks.model import Network, signed_rows
from jaxrl_recover.networks.relaxed import Relaxed, Task
from jaxrl_recover.numerics.arrays import bits, choose, regress, rms, sign
from jaxrl_recover.tracing import replace

_MAX_ENUMERATED = 12
# A unit that stands for a linear term has its kink this many deviations from the inputs' mean.
_FAR_KINK = 10.0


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
