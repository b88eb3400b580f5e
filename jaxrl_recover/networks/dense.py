"""The search for networks that moments say little about: wide, smooth, deep or with many outputs.

A student twice as wide is fitted by the dense solver, under a decay that falls with its error.
Its cheapest units are then folded into the others until the family's width is left. The search
itself sees whitened inputs and labels of unit size, with samples as columns.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, loop, pytree, replace, static
from jaxrl_recover.inputs import check_memory
from jaxrl_recover.networks.activations import Activation, Smooth, as_activation
from jaxrl_recover.networks.model import DeepNetwork, Network, padded_parts
from jaxrl_recover.networks.sides import best_subset
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, unit_rows
from jaxrl_recover.numerics.projection import (
    Exactness,
    Layers,
    Penalty,
    draw_evenly,
    features_of,
    fit_by_projection,
    is_iterative,
    predict,
)
from jaxrl_recover.numerics.whitening import Whitening, whiten
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.recovery.refine import relative_residual, round_off
from jaxrl_recover.recovery.search import Round, run_rounds

MAX_WIDTH, MAX_DEEP_WEIGHTS = 256, 8192
_MAX_ROUNDS, _PATIENCE, _NOISY_PATIENCE = 8, 3, 1
# Exact labels are searched on so many rows for each of the student's weights, or half if many.
_ROWS_A_WEIGHT, _LEAST_ROWS = 6, 1024
_NOISY_ROWS_A_WEIGHT = 6  # For the curvature alone.
_MAX_LINEAR_INPUTS = 128

_STAGE_STEPS, _MAX_STAGES, _IDLE_STAGES, _REFIT_STEPS = 8, 40, 3, 3
_STALL = 3e-3
_CLOSE_SOLVES = 1e-4, 150  # For a start that is nearly right, where restarting them would be slow.
# The first decay, and its later share of the squared error for each unit.
_FIRST_DECAY, _DECAY_SHARE, _SETTLING_SHARE = 1e-4, 0.1, 1e-3
_HELD = 1e12  # A penalty that keeps a weight at zero.
_FAR_KINK = 10.0  # In deviations, for a unit that stands for a linear term.


class Shape(NamedTuple):
    widths: tuple[int, ...]
    activation: str | Activation
    bias: bool
    widened: bool = True

    @property
    def act(self) -> Activation | Smooth:
        return as_activation(self.activation)

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(width + self.widened * max(width, 4) for width in self.widths)

    def hidden_weights(self, dim: int) -> int:
        """The student's."""
        return sum(a * (b + 1) for a, b in zip(self.slots, (dim, *self.slots), strict=False))

    def has_line(self, dim: int) -> bool:
        """Whether the student gets a free linear term, so that its units may face either way."""
        ramps = len(self.widths) == 1 and self.act.mirror is not None and self.act.mirror.slope
        return bool(ramps) and dim <= _MAX_LINEAR_INPUTS


def check_dense_size(shape: Shape, count: int, dim: int, outputs: int, dtype: np.dtype) -> None:
    weights = shape.hidden_weights(dim)
    if max(shape.widths) > MAX_WIDTH:
        raise ValueError(
            f"the limit is {MAX_WIDTH} units a layer for smooth, deep or many-output networks, got "
            f"{max(shape.widths):,}. Use fewer, or rr.solve if a good policy is all that you need."
        )
    dense = not is_iterative(shape.slots, dim)
    if dense and weights > MAX_DEEP_WEIGHTS:
        raise ValueError(
            f"the limit for Deep is {MAX_DEEP_WEIGHTS:,} hidden weights in a student twice as wide, "
            f"got {weights:,}. Use narrower layers or fewer inputs."
        )
    numbers = 4 * min(count, _ROWS_A_WEIGHT * weights) * weights * dense
    numbers += 8 * count * (sum(shape.slots) + outputs) + 3 * count * dim
    task = f"a fit of widths {shape.widths} to {count:,} samples"
    check_memory(task, numbers * dtype.itemsize, "Use fewer of either.")


@pytree
class _Task:
    x: jax.Array  # (d, n)
    y: jax.Array  # (m, n)
    weights: jax.Array
    floor: jax.Array  # The error that round-off leaves.
    tolerance: jax.Array
    shape: Shape = static()
    noisy: bool = static()

    @property
    def line(self) -> int:
        """How many of the features are inputs."""
        return len(self.x) * self.shape.has_line(len(self.x))

    @property
    def features(self) -> int:
        return self.line + self.shape.slots[-1] + 1

    @property
    def chance_gain(self) -> float:
        """The factor by which one useless unit can lower the error."""
        if not self.noisy:
            return 1.0
        size = len(self.x) + 1 + len(self.y)
        return (1 + (3 * size + 15) / max(self.y.size - sum(self.shape.widths) * size, size)) ** 0.5


class _Frame(NamedTuple):
    """From the search's inputs and labels back to the user's."""

    whitening: Whitening
    centre: jax.Array
    scale: jax.Array


class _Student(NamedTuple):
    layers: Layers
    alive: tuple[jax.Array, ...]  # For each hidden layer.
    relaxed: jax.Array  # The constant and any linear term are free, whatever the family has.
    decay: jax.Array
    damping: jax.Array
    error: jax.Array


class _Base(NamedTuple):
    """What a round builds on."""

    student: _Student
    error: jax.Array


def fit_dense(
    key: jax.Array,
    shape: Shape,
    x: jax.Array,
    y: jax.Array,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Estimate:
    """For labels (n,) or (n, m). A round builds on the last while that pays."""
    check_dense_size(shape, *x.shape, y.size // len(y), y.dtype)
    task, frame, nothing = _begin(shape, whiten(x, affine=shape.bias), x, y, tolerance, noisy)

    def one_round(number: jax.Array, best: Round) -> Round:
        rows, student = _widen(key, number, task, best.carried.student)
        student = _anneal(rows, student, _DECAY_SHARE, _enough(rows, best.carried.error))
        student = _trim(rows, _settle(rows, _prune(rows, student)))
        if task.line or not shape.bias:
            student = _settle(rows, _orient(rows, student))
        return _assess(task, frame, best.carried, student, x, y, tolerance)

    news = min(task.chance_gain, 1.25) if noisy else 1.25
    return run_rounds(one_round, nothing, min(search_rounds or _MAX_ROUNDS, _MAX_ROUNDS), news)


def polish_rows(
    shape: Shape, w: jax.Array, b: jax.Array, x: jax.Array, y: jax.Array, tolerance: jax.Array
) -> Estimate:
    """The network nearest to these units. It has converged only if it matches the labels."""
    shape, whitening = shape._replace(widened=False), whiten(x, affine=shape.bias)
    task, frame, nothing = _begin(shape, whitening, x, y, tolerance, False)
    student = _anneal(task, _adopt(task, frame, w, b), _SETTLING_SHARE, task.tolerance / 100)
    found = _assess(task, frame, nothing.carried, student, x, y, tolerance)
    return found.found._replace(converged=found.finished)


@compiled(level=0)
def _adopt(task: _Task, frame: _Frame, w: jax.Array, b: jax.Array) -> _Student:
    empty = _empty(task)
    rows = empty.layers.hidden[0].at[:, : frame.whitening.size].set(frame.whitening.from_raw(w, b))
    layers, alive = empty.layers._replace(hidden=(rows,)), (w.any(axis=1),)
    return _Student(
        layers, alive, jnp.bool_(False), 0 * empty.decay, 1e-6 * empty.damping, empty.error
    )


@compiled("shape", "noisy", level=0)
def _begin(
    shape: Shape,
    whitening: Whitening,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
) -> tuple[_Task, _Frame, Round]:
    labels, dtype = y.reshape(len(y), -1), y.dtype
    centre = labels.mean(axis=0) * shape.bias
    spreads, size = rms(labels - centre, axis=0), nonzero(rms(labels))
    # A faint output is magnified only so far, since its round-off is too.
    least = jnp.maximum(0.05 * rms(spreads), jnp.finfo(dtype).eps ** 0.5 * size)
    scale = jnp.maximum(spreads, least) * len(spreads) ** 0.5
    unit = jnp.linalg.norm(rms(labels, axis=0) / scale)
    floor, allowed = round_off(dtype) * unit, tolerance * size / scale.max()
    inputs, ones = whitening.apply(x).T, jnp.ones(len(y), dtype)
    task = _Task(inputs, ((labels - centre) / scale).T, ones, floor, allowed, shape, noisy)
    frame, student = _Frame(whitening, centre, scale), _empty(task)
    unknown, no = jnp.full_like(size, jnp.inf), jnp.bool_(False)
    constant = Estimate(_as_model(task, frame, student, y.shape[1:]), no)
    patience, hopeless = jnp.int32(_PATIENCE), ~jnp.isfinite(size + inputs.sum())
    return (
        task,
        frame,
        Round(constant, unknown, unknown, no, hopeless, patience, _Base(student, unknown)),
    )


def _empty(task: _Task) -> _Student:
    slots, dtype = task.shape.slots, task.y.dtype
    sizes = zip(slots, (len(task.x), *slots), strict=False)
    hidden = tuple(jnp.zeros((units, inputs + 1), dtype) for units, inputs in sizes)
    layers = Layers(hidden, jnp.zeros((task.features, len(task.y)), dtype))
    alive = tuple(jnp.zeros(units, bool) for units in slots)
    return _Student(layers, alive, jnp.bool_(True), *jnp.array([_FIRST_DECAY, 0.1, 1], dtype))


@compiled(level=0)
def _widen(
    key: jax.Array, number: jax.Array, task: _Task, base: _Student
) -> tuple[_Task, _Student]:
    """The rows to search on, and `base` with new units in its empty slots."""
    shape, dim, building = task.shape, len(task.x), base.alive[-1].any()
    squares = jnp.sum((task.y - predict(base.layers, task.x, shape.act)) ** 2, axis=0)
    misses = squares / nonzero(squares.sum())
    key = jax.random.fold_in(key, number)
    draws = jax.random.normal(key, (sum(shape.slots), max(dim, *shape.slots) + 1), task.y.dtype)
    phase = draws[0, 0] % 1
    # Every other round mirrors the units, and leaves the student no terms that the family lacks.
    mirroring = (
        building & (number % 2 == 1) & (shape.act.mirror is None or shape.act.mirror.slope != 0)
    )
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
        wanted = mirroring & (turn < alive.sum()) & ~task.shape.has_line(dim) | mirroring & (
            turn < alive.sum()
        ) & (number % 4 == 3)
        hidden.append(jnp.where(alive[:, None], old, jnp.where(wanted[:, None], mirrored, new)))
    student = base._replace(
        layers=base.layers._replace(hidden=tuple(hidden)),
        alive=tuple(map(jnp.ones_like, base.alive)),
        relaxed=~(mirroring & (number % 4 == 3)),
        decay=jnp.minimum(_FIRST_DECAY, _DECAY_SHARE * squares.mean() / sum(shape.widths)),
        damping=jnp.where(building, 1e-3, 0.1).astype(task.y.dtype),
    )
    count = _ROWS_A_WEIGHT * shape.hidden_weights(dim) // (1 + is_iterative(shape.slots, dim))
    count = max(count, _LEAST_ROWS)
    if task.noisy or len(misses) < 1.5 * count:
        return task, student
    # Exact labels hold wherever they lie, so the rows need no weights.
    rows = draw_evenly(1 / len(misses) + building * 0.2 * misses, count, phase)
    return replace(task, x=task.x[:, rows], y=task.y[:, rows], weights=task.weights[rows]), student


def _fit(task: _Task, student: _Student, steps: PyTree, enough: jax.Array) -> _Student:
    found = fit_by_projection(
        student.layers.hidden,
        task.x,
        task.y,
        task.weights,
        _penalty(task, student),
        activation=task.shape.act,
        steps=steps,
        damping=student.damping,
        rows_per_weight=_NOISY_ROWS_A_WEIGHT if task.noisy else None,
        features=task.features,
        exactness=Exactness(_STALL, enough, *(() if task.shape.widened else _CLOSE_SOLVES)),
    )
    return student._replace(layers=found.layers, damping=found.damping, error=found.residual)


@compiled(level=0)
def _penalty(task: _Task, student: _Student) -> Penalty:
    """Empty slots, and whatever the family lacks, are held at zero."""
    dtype, size = task.y.dtype, task.shape.hidden_weights(len(task.x))
    below = (jnp.ones(len(task.x), bool), *student.alive)
    decays = tuple(
        jnp.where(jnp.outer(alive, jnp.append(inputs, task.shape.bias)), student.decay, _HELD)
        * size
        for alive, inputs in zip(student.alive, below, strict=False)
    )
    line = jnp.full(task.line, jnp.where(student.relaxed, 0, _HELD), dtype)
    units = jnp.where(student.alive[-1], student.decay, _HELD)
    constant = jnp.where(student.relaxed | task.shape.bias, 0, _HELD).astype(dtype)
    zeros = jax.tree.map(jnp.zeros_like, decays)
    return Penalty(jnp.concatenate([line, units, constant[None]]), decays, zeros)


class _Annealing(NamedTuple):
    student: _Student
    mark: jax.Array  # The error when progress was last made.
    idle: jax.Array
    stages: jax.Array
    finished: jax.Array


def _anneal(task: _Task, student: _Student, share: float, enough: jax.Array) -> _Student:
    """Fit in stages, each under less decay, until the error is small `enough` or stays put."""

    def stage(state: _Annealing) -> _Annealing:
        return _review(
            task,
            state._replace(student=_fit(task, state.student, np.int32(_STAGE_STEPS), enough)),
            share,
            enough,
        )

    zero: PyTree = np.int32(0)
    first = _Annealing(student, np.asarray(np.inf, task.y.dtype), zero, zero, zero > 0)
    return loop(lambda state: state.finished == np.False_, stage, first).student


@compiled(level=0)
def _review(task: _Task, state: _Annealing, share: float, enough: jax.Array) -> _Annealing:
    student, error = state.student, state.student.error
    gained = error < 0.8 * state.mark
    idle, stages = jnp.where(gained, 0, state.idle + 1), state.stages + 1
    decay = jnp.minimum(student.decay / 2, share * error**2 / sum(task.shape.widths))
    # Near round-off, more stages gain nothing.
    patience = jnp.where((error < 100 * task.floor) | task.noisy, 1, _IDLE_STAGES)
    finished = ~(error > enough) | (idle >= patience) | (stages >= _MAX_STAGES)
    student = student._replace(decay=decay, damping=jnp.minimum(student.damping, 0.1))
    return _Annealing(student, jnp.where(gained, error, state.mark), idle, stages, finished)


@compiled(level=0)
def _enough(task: _Task, earlier: jax.Array) -> jax.Array:
    """An error at which the student is taken to hold every unit."""
    return jnp.maximum(jnp.minimum(1e-7, 1e-3 * earlier), 4 * task.floor)


def _settle(task: _Task, student: _Student) -> _Student:
    return _anneal(task, _unburdened(student), _SETTLING_SHARE, task.floor)


@compiled(level=0)
def _unburdened(student: _Student) -> _Student:
    return student._replace(decay=student.decay * _SETTLING_SHARE / _DECAY_SHARE)


class _Fold(NamedTuple):
    student: _Student  # Without its cheapest unit.
    cost: jax.Array  # About the error that this adds. It is infinite if no unit could go.


@compiled(level=0)
def _fold(task: _Task, student: _Student, surplus_only: bool) -> _Fold:
    """A unit's outgoing weights pass to the regression of its values on those of the others."""
    (hidden, output), act, costs, folded = student.layers, task.shape.act, [], []
    penalty, root = _penalty(task, student), task.x.shape[1] ** 0.5
    for layer, (alive, width) in enumerate(zip(student.alive, task.shape.widths, strict=True)):
        if layer == len(hidden) - 1:
            first, outgoing, ridge, reach = task.line, output, penalty.ridge, 1.0
        else:
            first, outgoing = 0, hidden[layer + 1].T
            ridge = jnp.append(jnp.where(alive, student.decay, _HELD), 0)
            reach = jnp.linalg.norm(output[:-1], axis=1)
        features = features_of(hidden[: layer + 1], task.x, act, len(outgoing)) / root
        shift = jnp.diag(jnp.sqrt(ridge + round_off(ridge.dtype) ** 2))
        upper = jnp.linalg.qr(jnp.vstack([features.T, shift]), mode="r")
        inverse = jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
        lengths = jnp.linalg.norm(inverse, axis=1)
        cost = (jnp.linalg.norm(outgoing * reach, axis=1) / lengths)[first:-1]
        cost = jnp.where(
            alive & ((alive.sum() > width) | ~jnp.asarray(surplus_only)), cost, jnp.inf
        )
        unit = jnp.argmin(cost)
        row = first + unit
        shares = inverse @ (inverse[row] / lengths[row]) / lengths[row]
        outgoing = (outgoing - jnp.outer(shares, outgoing[row])).at[row].set(0)
        stack = [*hidden, output.T]
        stack[layer : layer + 2] = stack[layer].at[unit].set(0), outgoing.T
        left = (*student.alive[:layer], alive.at[unit].set(False), *student.alive[layer + 1 :])
        folded.append(student._replace(layers=Layers(tuple(stack[:-1]), stack[-1].T), alive=left))
        costs.append(cost[unit])
    best = _Fold(folded[0], costs[0])
    for other in map(_Fold, folded[1:], costs[1:]):
        best = choose(~(other.cost >= best.cost), other, best)
    return best


def _prune(task: _Task, student: _Student) -> _Student:
    """Down to the family's widths."""

    def step(state: tuple[_Student, jax.Array]) -> tuple[_Student, jax.Array]:
        folded, steps = _fold_surplus(task, state[0])
        return _fit(task, folded, steps, task.floor), state[1] - 1

    surplus: PyTree = np.int32(sum(task.shape.slots) - sum(task.shape.widths))
    return loop(lambda state: state[1] > 0, step, (student, surplus))[0]


@compiled(level=0)
def _fold_surplus(task: _Task, student: _Student) -> tuple[_Student, jax.Array]:
    """And the steps that it takes to make up for that unit."""
    folded, cost = _fold(task, student, True)
    free = cost < jnp.maximum(
        student.error * (task.chance_gain**2 - 1) ** 0.5 if task.noisy else student.error, 1e-6
    )
    return folded, jnp.where(free, 0, _REFIT_STEPS).astype(jnp.int32)


def _trim(task: _Task, student: _Student) -> _Student:
    """Empty the slots of units that the fit turns out not to need."""

    def attempt(
        state: tuple[_Student, _Student, jax.Array],
    ) -> tuple[_Student, _Student, jax.Array]:
        return _try_fewer(task, state[0], _fit(task, state[1], np.int32(_STAGE_STEPS), task.floor))

    return loop(lambda state: state[2], attempt, _try_fewer(task, student, student))[0]


@compiled(level=0)
def _try_fewer(task: _Task, old: _Student, new: _Student) -> tuple[_Student, _Student, jax.Array]:
    """The student to keep, the next to try, and whether to try it."""
    allowed = jnp.maximum(task.chance_gain * old.error, task.tolerance / 4)
    kept = choose(new.error <= allowed, new, old)
    folded, cost = _fold(task, kept, False)
    faint = jnp.maximum(task.tolerance**0.5, 3 * kept.error * (task.chance_gain**2 - 1) ** 0.5)
    return (
        kept,
        folded._replace(damping=jnp.full_like(cost, 1e-6)),
        (new.error <= allowed) & (cost < faint),
    )


@compiled(level=0)
def _orient(task: _Task, student: _Student) -> _Student:
    """Turn the units that leave no free term over. Empty slots take up what is left of a line."""
    student, mirror = student._replace(relaxed=jnp.bool_(False)), task.shape.act.mirror
    ((rows,), output), (alive,), line = student.layers, student.alive, task.line
    if mirror is None or not (line or mirror.offset):
        return student
    reads = output[line:-1] * alive[:, None]
    order = jnp.argsort(~alive)[: task.shape.widths[0]]
    # What each unit adds to the free terms when it is turned, and what those must lose.
    changes = mirror.slope * rows[:, :line] if line else jnp.full_like(rows[:, :1], mirror.offset)
    changes = changes[:, :, None] * reads[:, None]
    free = output[:line] if line else output[-1:]
    chosen = best_subset(changes[order].reshape(len(order), -1).T, -free.ravel())
    turned = jnp.zeros_like(alive).at[order].set(chosen) & alive
    rows = jnp.where(turned[:, None], -rows, rows)
    if line and task.shape.bias and task.shape.act.kinked_part:
        left, sizes, _ = jnp.linalg.svd(
            free + jnp.tensordot(turned, changes, 1), full_matrices=False
        )
        chance = 4 * student.error * (free.size / task.y.size) ** 0.5
        wanted = jnp.minimum(
            jnp.sum(sizes > jnp.maximum(task.tolerance, chance)), len(order) - alive.sum()
        )
        turn = jnp.cumsum(~alive) - 1
        reach = jnp.maximum(_FAR_KINK, 2 * jnp.abs(left.T @ task.x).max(axis=1))
        always_on = jnp.column_stack([left.T, reach])[turn.clip(max=len(sizes) - 1)]
        added = ~alive & (turn < wanted)
        rows, alive = jnp.where(added[:, None], always_on, rows), alive | added
    return student._replace(layers=Layers((rows,), output), alive=(alive,))


def _as_model(
    task: _Task, frame: _Frame, student: _Student, outputs: tuple[int, ...]
) -> Network | DeepNetwork:
    shape, (hidden, output) = task.shape, student.layers
    layers, inputs = [], np.arange(len(task.x))
    kept_inputs: PyTree = True
    for weights, alive, width in zip(hidden, student.alive, shape.widths, strict=True):
        units = jnp.argsort(~alive)[:width]
        weights = weights[units] * alive[units, None]
        layers.append((weights[:, inputs] * kept_inputs, weights[:, -1]))
        inputs, kept_inputs = units, alive[units]
    v = output[task.line + inputs] * kept_inputs[:, None] * frame.scale
    c = (frame.centre + output[-1] * frame.scale).reshape(outputs) if shape.bias else None
    first = jnp.column_stack(layers[0]) if shape.bias else layers[0][0]
    layers[0] = frame.whitening.to_raw(first)
    top = Network(v[:, 0], *layers[-1], activation=shape.activation)
    top = replace(top, v=v.reshape(len(v), *outputs), c=c)
    v, rows, _ = padded_parts(top, len(v))
    top = replace(top, v=v, w=rows[:, :-1], b=rows[:, -1] if shape.bias else None)
    return top if len(layers) == 1 else DeepNetwork(*layers[0], top)


@compiled(level=1)
def _assess(
    task: _Task,
    frame: _Frame,
    base: _Base,
    student: _Student,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
) -> Round:
    model = _as_model(task, frame, student, y.shape[1:])
    error = jnp.nan_to_num(jnp.linalg.norm(relative_residual(x, y, model)), nan=jnp.inf)
    paid = (min(task.chance_gain, 1.25) if task.noisy else 1.25) * error < base.error
    afresh = _Base(_empty(task), jnp.full_like(error, jnp.inf))
    return Round(
        Estimate(model, jnp.bool_(True)),
        error,
        # A charge for each unit, so that none is kept to fit noise.
        score=error * task.chance_gain ** sum(alive.sum() for alive in student.alive),
        prevails=error <= tolerance,
        finished=error <= tolerance,
        patience=jnp.int32(_NOISY_PATIENCE if task.noisy else _PATIENCE),
        carried=choose(paid, _Base(student, error), afresh),
    )
