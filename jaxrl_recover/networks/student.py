"""The dense search's student: a network with spare slots, how it is fitted, and how it is narrowed.

It sees whitened inputs and labels of unit size, with samples as columns. Its shape never changes:
an empty slot is held at zero by a penalty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, loop, pytree, static
from jaxrl_recover.networks.activations import Activation, ActivationLike, Smooth, as_activation
from jaxrl_recover.numerics.arrays import choose
from jaxrl_recover.numerics.projection import (
    Exactness,
    Layers,
    Penalty,
    features_of,
    fit_by_projection,
)
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.recovery.rounds import chance_gain

# The first decay, and its later share of the squared error for each unit.
FIRST_DECAY, DECAY_SHARE, SETTLING_SHARE = 1e-4, 0.1, 1e-3
_HELD = 1e12
_MAX_LINEAR_INPUTS = 128
_NOISY_ROWS_A_WEIGHT = 6  # For the curvature alone.
_STAGE_STEPS, _MAX_STAGES, _IDLE_STAGES, _REFIT_STEPS = 8, 40, 3, 3
_STALL, _TWIN_DISCOUNT = 3e-3, 1e-4
_CLOSE_SOLVES = 1e-4, 150  # For a start that is nearly right, where restarting them would be slow.


class Architecture(NamedTuple):
    widths: tuple[int, ...]
    activation: ActivationLike
    bias: bool
    widened: bool = True  # The student has spare slots.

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


@pytree
class StudentData:
    x: jax.Array  # (d, n)
    y: jax.Array  # (m, n)
    weights: jax.Array
    floor: jax.Array  # The error that round-off leaves.
    tolerance: jax.Array
    shape: Architecture = static()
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
        return chance_gain(size, self.y.size - sum(self.shape.widths) * size)

    @property
    def chance_cost(self) -> float:
        """What the loss of such a unit costs, as a share of the error."""
        return (self.chance_gain**2 - 1) ** 0.5


class Student(NamedTuple):
    layers: Layers
    alive: tuple[jax.Array, ...]  # For each hidden layer.
    relaxed: jax.Array  # The constant and any linear term are free, whatever the family has.
    decay: jax.Array
    damping: jax.Array
    error: jax.Array


def empty_student(task: StudentData) -> Student:
    slots, dtype = task.shape.slots, task.y.dtype
    sizes = zip(slots, (len(task.x), *slots), strict=False)
    hidden = tuple(jnp.zeros((units, inputs + 1), dtype) for units, inputs in sizes)
    layers = Layers(hidden, jnp.zeros((task.features, len(task.y)), dtype))
    alive = tuple(jnp.zeros(units, bool) for units in slots)
    return Student(layers, alive, jnp.bool_(True), *jnp.array([FIRST_DECAY, 0.1, 1], dtype))


def _fit(task: StudentData, student: Student, steps: PyTree, enough: jax.Array) -> Student:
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
def _penalty(task: StudentData, student: Student) -> Penalty:
    """Empty slots, and whatever the family lacks, are held at zero."""
    dtype, size = task.y.dtype, task.shape.hidden_weights(len(task.x))
    below = (jnp.ones(len(task.x), bool), *student.alive)
    decays = tuple(
        jnp.where(jnp.outer(alive, jnp.append(inputs, task.shape.bias)), student.decay, _HELD)
        * size
        for alive, inputs in zip(student.alive, below, strict=False)
    )
    line = jnp.full(task.line, jnp.where(student.relaxed, 0.0, _HELD), dtype)
    units = jnp.where(student.alive[-1], student.decay, _HELD)
    constant = jnp.where(student.relaxed | task.shape.bias, 0.0, _HELD).astype(dtype)
    zeros = jax.tree.map(jnp.zeros_like, decays)
    return Penalty(jnp.concatenate([line, units, constant[None]]), decays, zeros)


class _Annealing(NamedTuple):
    student: Student
    mark: jax.Array  # The error when progress was last made.
    idle: jax.Array
    stages: jax.Array
    finished: jax.Array


def anneal(task: StudentData, student: Student, share: float, enough: jax.Array) -> Student:
    """Fit in stages, each under less decay, until the error is small `enough` or stays put."""

    def stage(state: _Annealing) -> _Annealing:
        fitted = _fit(task, state.student, np.int32(_STAGE_STEPS), enough)
        return _review(task, state._replace(student=fitted), share, enough)

    zero: PyTree = np.int32(0)
    unknown: PyTree = np.asarray(np.inf, task.y.dtype)
    first = _Annealing(student, unknown, zero, zero, zero > 0)
    return loop(lambda state: state.finished == np.False_, stage, first).student


@compiled(level=0)
def _review(task: StudentData, state: _Annealing, share: float, enough: jax.Array) -> _Annealing:
    student, error = state.student, state.student.error
    gained = error < 0.8 * state.mark
    idle, stages = jnp.where(gained, 0, state.idle + 1), state.stages + 1
    decay = jnp.minimum(student.decay / 2, share * error**2 / sum(task.shape.widths))
    # Near round-off, more stages gain nothing.
    patience = jnp.where((error < 100 * task.floor) | task.noisy, 1, _IDLE_STAGES)
    finished = ~(error > enough) | (idle >= patience) | (stages >= _MAX_STAGES)
    student = student._replace(decay=decay, damping=jnp.minimum(student.damping, 0.1))
    return _Annealing(student, jnp.where(gained, error, state.mark), idle, stages, finished)


def settle(task: StudentData, student: Student) -> Student:
    return anneal(task, _unburdened(student), SETTLING_SHARE, task.floor)


@compiled(level=0)
def _unburdened(student: Student) -> Student:
    return student._replace(decay=student.decay * SETTLING_SHARE / DECAY_SHARE)


class _Pruning(NamedTuple):
    student: Student  # Without its cheapest unit.
    cost: jax.Array  # About the error that this adds. It is infinite if no unit could go.


@compiled(level=0)
def _fold(task: StudentData, student: Student, surplus_only: bool) -> _Pruning:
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
        shift = jnp.diag(jnp.sqrt(ridge + round_off(output.dtype) ** 2))
        upper = jnp.linalg.qr(jnp.vstack([features.T, shift]), mode="r")
        inverse = jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
        lengths = jnp.linalg.norm(inverse, axis=1)
        cost = (jnp.linalg.norm(outgoing * reach, axis=1) / lengths)[first:-1]
        if act.kinked_part:  # Two kinks with no sample between them merge, after a refit.
            sides = jnp.where(features[first:-1] > 0, 1, -1) * alive[:, None].astype(cost.dtype)
            twinned = jnp.sum(jnp.abs(sides @ sides.T) == sides.shape[1], axis=1) > 1
            cost *= jnp.where(twinned, _TWIN_DISCOUNT, 1)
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
    best = _Pruning(folded[0], costs[0])
    for other in map(_Pruning, folded[1:], costs[1:]):
        best = choose(~(other.cost >= best.cost), other, best)
    return best


def prune(task: StudentData, student: Student) -> Student:
    """Down to the family's widths."""

    def step(state: tuple[Student, jax.Array]) -> tuple[Student, jax.Array]:
        folded, steps = _fold_surplus(task, state[0])
        return _fit(task, folded, steps, task.floor), state[1] - 1

    surplus: PyTree = np.int32(sum(task.shape.slots) - sum(task.shape.widths))
    return loop(lambda state: state[1] > 0, step, (student, surplus))[0]


@compiled(level=0)
def _fold_surplus(task: StudentData, student: Student) -> tuple[Student, jax.Array]:
    """And the steps that it takes to make up for that unit."""
    folded, cost = _fold(task, student, True)
    free = cost < jnp.maximum(student.error * (task.chance_cost if task.noisy else 1), 1e-6)
    return folded, jnp.where(free, 0, _REFIT_STEPS).astype(jnp.int32)


def trim(task: StudentData, student: Student) -> Student:
    """Empty the slots of units that the fit turns out not to need."""

    def attempt(
        state: tuple[Student, Student, jax.Array],
    ) -> tuple[Student, Student, jax.Array]:
        return _try_fewer(task, state[0], _fit(task, state[1], np.int32(_STAGE_STEPS), task.floor))

    return loop(lambda state: state[2], attempt, _try_fewer(task, student, student))[0]


@compiled(level=0)
def _try_fewer(task: StudentData, old: Student, new: Student) -> tuple[Student, Student, jax.Array]:
    """The student to keep, the next to try, and whether to try it."""
    allowed = jnp.maximum(task.chance_gain * old.error, task.tolerance / 4)
    kept = choose(new.error <= allowed, new, old)
    folded, cost = _fold(task, kept, False)
    faint = jnp.maximum(jnp.maximum(task.tolerance**0.5, 1e-3), 3 * kept.error * task.chance_cost)
    folded = folded._replace(damping=jnp.full_like(cost, 1e-6))
    return kept, folded, (new.error <= allowed) & (cost < faint)
