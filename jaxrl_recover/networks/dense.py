"""The search for networks that moments say little about: wide, smooth, deep or with many outputs.

A student twice as wide is fitted by the dense solver, under a decay that falls with its error.
Its cheapest units are then folded into the others until the family's width is left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.inputs import check_memory
from jaxrl_recover.networks.model import DeepNetwork, Network, padded_parts
from jaxrl_recover.networks.sides import orient
from jaxrl_recover.networks.student import (
    DECAY_SHARE,
    FIRST_DECAY,
    SETTLING_SHARE,
    Architecture,
    Student,
    StudentData,
    anneal,
    empty_student,
    prune,
    settle,
    trim,
)
from jaxrl_recover.numerics.arrays import draw_evenly, masked, nonzero, rms, unit_rows
from jaxrl_recover.numerics.projection import (
    is_iterative,
    predict,
)
from jaxrl_recover.numerics.whitening import Whitening, whiten
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.refine import relative_residual, round_off
from jaxrl_recover.recovery.rounds import (
    Base,
    Round,
    Rules,
    after_round,
    before_rounds,
    least_gain,
    run_rounds,
)

MAX_WIDTH, MAX_DEEP_WEIGHTS = 256, 8192
_MAX_ROUNDS, _PATIENCE, _NOISY_PATIENCE = 8, 3, 1
# Exact labels are searched on so many rows for each of the student's weights, or half if many.
_ROWS_A_WEIGHT, _LEAST_ROWS = 6, 1024
_TAIL = 3  # A row is drawn for the search by this power of its squared length.


class _Frame(NamedTuple):
    """From the search's inputs and labels back to the user's."""

    whitening: Whitening
    centre: jax.Array
    scale: jax.Array


def fit_dense(
    key: jax.Array,
    shape: Architecture,
    x: jax.Array,
    y: jax.Array,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Estimate:
    """For labels (n,) or (n, m). A round builds on the last while that pays."""
    check_dense_size(shape, x, y.size // len(y))
    task, frame, nothing = _begin(shape, whiten(x, affine=shape.bias), x, y, tolerance, noisy)

    def one_round(number: jax.Array, best: Round) -> Round:
        rows, student = _widen(key, number, task, best.carried.model)
        student = anneal(rows, student, DECAY_SHARE, _enough(rows, best.carried.error))
        student = trim(rows, settle(rows, prune(rows, student)))
        if task.line or not shape.bias:
            student = settle(rows, orient(rows, student))
        return _assess(task, frame, best, student, x, y, tolerance)

    rounds = min(search_rounds or _MAX_ROUNDS, _MAX_ROUNDS)
    return run_rounds(one_round, nothing, rounds, least_gain(task.chance_gain, noisy))


def polish_rows(
    shape: Architecture,
    w: jax.Array,
    b: jax.Array,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
) -> Estimate:
    """The network nearest to these units. It has converged only if it matches the labels."""
    shape, whitening = shape._replace(widened=False), whiten(x, affine=shape.bias)
    task, frame, nothing = _begin(shape, whitening, x, y, tolerance, False)
    student = anneal(task, _adopt(task, frame, w, b), SETTLING_SHARE, task.tolerance / 100)
    found = _assess(task, frame, nothing, student, x, y, tolerance)
    return Estimate(found.found.model, found.finished)


def check_dense_size(shape: Architecture, x: jax.Array, outputs: int) -> None:
    count, dim = x.shape
    weights = shape.hidden_weights(dim)
    if max(shape.widths) > MAX_WIDTH:
        raise ValueError(
            f"the limit is {MAX_WIDTH} units a layer for smooth, deep or many-output networks, got "
            f"{max(shape.widths):,}. Use fewer, or rr.solve if a good policy is all that you need."
        )
    dense = not is_iterative(shape.slots, dim)
    if dense and weights > MAX_DEEP_WEIGHTS:
        raise ValueError(
            f"the limit for Deep is {MAX_DEEP_WEIGHTS:,} hidden weights in a student twice as "
            f"wide, got {weights:,}. Use narrower layers or fewer inputs."
        )
    numbers = 4 * min(count, _ROWS_A_WEIGHT * weights) * weights * dense
    numbers += 8 * count * (sum(shape.slots) + outputs) + 3 * count * dim
    task = f"a fit of widths {shape.widths} to {count:,} samples"
    check_memory(task, numbers * x.dtype.itemsize, "Use fewer of either.")


@compiled("shape", "noisy", level=0)
def _begin(
    shape: Architecture,
    whitening: Whitening,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
) -> tuple[StudentData, _Frame, Round]:
    labels, dtype = y.reshape(len(y), -1), y.dtype
    centre = masked(labels.mean(axis=0), shape.bias)
    spreads, size = rms(labels - centre, axis=0), nonzero(rms(labels))
    # A faint output is magnified only so far, since its round-off is too.
    least = jnp.maximum(0.05 * rms(spreads), jnp.finfo(dtype).eps ** 0.5 * size)
    scale = jnp.maximum(spreads, least) * len(spreads) ** 0.5
    unit = jnp.linalg.norm(rms(labels, axis=0) / scale)
    floor, allowed = round_off(dtype) * unit, tolerance * size / scale.max()
    inputs, ones = whitening.apply(x).T, jnp.ones(len(y), dtype)
    task = StudentData(inputs, ((labels - centre) / scale).T, ones, floor, allowed, shape, noisy)
    frame, student = _Frame(whitening, centre, scale), empty_student(task)
    unknown, no = jnp.full_like(size, jnp.inf), jnp.bool_(False)
    constant = Estimate(_as_model(task, frame, student, y.shape[1:]), no, History.blank(dtype))
    hopeless = ~jnp.isfinite(size + inputs.sum())
    return task, frame, before_rounds(constant, unknown, student, hopeless, _PATIENCE)


@compiled(level=0)
def _widen(
    key: jax.Array, number: jax.Array, task: StudentData, base: Student
) -> tuple[StudentData, Student]:
    """The rows to search on, and `base` with new units in its empty slots."""
    shape, dim, building = task.shape, len(task.x), base.alive[-1].any()
    squares = jnp.sum((task.y - predict(base.layers, task.x, shape.act)) ** 2, axis=0)
    misses = squares / nonzero(squares.sum())
    key = jax.random.fold_in(key, number)
    draws = jax.random.normal(key, (sum(shape.slots), max(dim, *shape.slots) + 1), task.y.dtype)
    phase = draws[0, 0] % 1
    # Some rounds try each unit beside its mirror image, and with no terms that the family lacks.
    period, sided = 4 if task.line else 2, shape.act.mirror is None or shape.act.mirror.slope != 0
    mirroring = building & (number % period == period - 1) & sided
    hidden = []
    for layer, (old, alive) in enumerate(zip(base.layers.hidden, base.alive, strict=True)):
        units, inputs = len(old), old.shape[1] - 1
        new, draws = draws[:units, : inputs + 1], draws[units:]
        new = new.at[:, :-1].divide(inputs**0.5).at[:, -1].multiply(shape.bias / 2)
        if layer == 0 and shape.bias:  # A unit that is rarely on shows at a few outlying samples.
            far = task.x[:, draw_evenly(misses, units, phase)].T
            aimed = jnp.column_stack([unit_rows(far), -0.7 * jnp.linalg.norm(far, axis=1)])
            new = jnp.where(building & (jnp.arange(units) % 2 == 0)[:, None], aimed, new)
        turn = jnp.cumsum(~alive) - 1
        mirrored = -old[jnp.argsort(~alive)][turn]
        wanted = mirroring & (turn < alive.sum())
        hidden.append(jnp.where(alive[:, None], old, jnp.where(wanted[:, None], mirrored, new)))
    student = base._replace(
        layers=base.layers._replace(hidden=tuple(hidden)),
        alive=tuple(map(jnp.ones_like, base.alive)),
        relaxed=~mirroring,
        decay=jnp.minimum(FIRST_DECAY, DECAY_SHARE * squares.mean() / sum(shape.widths)),
        damping=jnp.where(building, 1e-3, 0.1).astype(task.y.dtype),
    )
    count = _ROWS_A_WEIGHT * shape.hidden_weights(dim) // (1 + is_iterative(shape.slots, dim))
    count = max(count, _LEAST_ROWS)
    if task.noisy or len(misses) < 1.5 * count:
        return task, student
    # Exact labels hold wherever they lie, so the rows need no weights. Outlying ones tell units
    # apart best, and none is taken for that more than once.
    outlying = jnp.minimum(jnp.mean(task.x**2, axis=0) ** _TAIL, 1e6)
    odds = jnp.minimum((0.2 + outlying) / jnp.sum(0.2 + outlying), 1 / count)
    rows = draw_evenly(odds / odds.sum() + masked(0.2 * misses, building), count, phase)
    return replace(task, x=task.x[:, rows], y=task.y[:, rows], weights=task.weights[rows]), student


@compiled(level=0)
def _enough(task: StudentData, earlier: jax.Array) -> jax.Array:
    """An error at which the student is taken to hold every unit."""
    return jnp.maximum(jnp.minimum(1e-7, 1e-3 * earlier), 4 * task.floor)


@compiled(level=0)
def _adopt(task: StudentData, frame: _Frame, w: jax.Array, b: jax.Array) -> Student:
    empty = empty_student(task)
    rows = empty.layers.hidden[0].at[:, : frame.whitening.size].set(frame.whitening.from_raw(w, b))
    layers, alive = empty.layers._replace(hidden=(rows,)), (w.any(axis=1),)
    return Student(
        layers, alive, jnp.bool_(False), 0 * empty.decay, 1e-6 * empty.damping, empty.error
    )


def _as_model(
    task: StudentData, frame: _Frame, student: Student, outputs: tuple[int, ...]
) -> Network | DeepNetwork:
    shape, (hidden, output) = task.shape, student.layers
    layers: list[PyTree] = []
    inputs: PyTree = np.arange(len(task.x))
    kept_inputs: PyTree = True
    for weights, alive, width in zip(hidden, student.alive, shape.widths, strict=True):
        units = jnp.argsort(~alive)[:width]
        weights = masked(weights[units], alive[units, None])
        layers.append((masked(weights[:, inputs], kept_inputs), weights[:, -1]))
        inputs, kept_inputs = units, alive[units]
    v = masked(output[task.line + inputs], kept_inputs[:, None]) * frame.scale
    c = (frame.centre + output[-1] * frame.scale).reshape(outputs) if shape.bias else None
    first = jnp.column_stack(layers[0]) if shape.bias else layers[0][0]
    layers[0] = frame.whitening.to_raw(first)
    (w, b), (top_w, top_b) = layers[0], layers[-1]
    top = Network(v[:, 0], top_w, top_b, activation=shape.activation)
    top = replace(top, v=v.reshape(len(v), *outputs), c=c)
    v, rows, _ = padded_parts(top, len(v))
    top = replace(top, v=v, w=rows[:, :-1], b=rows[:, -1] if shape.bias else None)
    return top if len(layers) == 1 else DeepNetwork(w, b, top)


@compiled(level=1)
def _assess(
    task: StudentData,
    frame: _Frame,
    best: Round,
    student: Student,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
) -> Round:
    model = _as_model(task, frame, student, y.shape[1:])
    error = jnp.nan_to_num(jnp.linalg.norm(relative_residual(x, y, model)), nan=jnp.inf)
    found = Estimate(model, jnp.bool_(True), best.found.history.with_step("search", error))
    patience = _NOISY_PATIENCE if task.noisy else _PATIENCE
    rules = Rules(tolerance, task.chance_gain, least_gain(task.chance_gain, task.noisy), patience)
    units = jnp.concatenate(student.alive).sum()
    return after_round(rules, best, found, error, units, Base(student, error), empty_student(task))
