"""The dense search's student: a network with spare slots, how it is fitted, and how it is narrowed.

It sees whitened inputs and labels of unit size, with samples as columns. Its shape never changes:
an empty slot is held at zero by a penalty.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import PyTree, compiled, loop, pytree, static
from jaxrl_recover.networks.activations import Activation, ActivationLike, Smooth, as_activation
from jaxrl_recover.networks.settings import StudentSettings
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

_HELD = 1e12
_MAX_LINEAR_INPUTS = 128


class Architecture(NamedTuple):
    """The shape of the network that is sought, and of the student that searches for it."""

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
        """Return the number of the student's hidden weights, on inputs of length `dim`."""
        return sum(a * (b + 1) for a, b in zip(self.slots, (dim, *self.slots), strict=False))

    def has_linear_term(self, dim: int) -> bool:
        """Return whether the student has a free linear term, so that its units need no signs."""
        ramps = len(self.widths) == 1 and self.act.mirror is not None and self.act.mirror.slope
        return bool(ramps) and dim <= _MAX_LINEAR_INPUTS


@pytree
class StudentData:
    """The whitened inputs and scaled labels that a student is fitted to, with its settings."""

    x: Float[Array, "d n"]
    y: Float[Array, "outputs n"]
    weights: Float[Array, " n"]
    floor: Float[Array, ""]  # The error that round-off leaves.
    tolerance: Float[Array, ""]
    architecture: Architecture = static()
    noisy: bool = static()
    settings: StudentSettings = static()

    @property
    def linear_features(self) -> int:
        """The number of features that are inputs, for the free linear term."""
        return len(self.x) * self.architecture.has_linear_term(len(self.x))

    @property
    def features(self) -> int:
        return self.linear_features + self.architecture.slots[-1] + 1

    @property
    def chance_gain(self) -> float:
        """The factor by which one useless unit can lower the error."""
        if not self.noisy:
            return 1.0
        size = len(self.x) + 1 + len(self.y)
        return chance_gain(size, self.y.size - sum(self.architecture.widths) * size)

    @property
    def chance_cost(self) -> float:
        """The cost of removing a useless unit, as a share of the error."""
        return (self.chance_gain**2 - 1) ** 0.5


class Student(NamedTuple):
    layers: Layers
    alive: tuple[jax.Array, ...]  # For each hidden layer.
    relaxed: Bool[Array, ""]  # The constant and any linear term are free, whatever the family has.
    decay: Float[Array, ""]
    damping: Float[Array, ""]
    error: Float[Array, ""]


def empty_student(data: StudentData) -> Student:
    slots, dtype = data.architecture.slots, data.y.dtype
    sizes = zip(slots, (len(data.x), *slots), strict=False)
    hidden = tuple(jnp.zeros((units, inputs + 1), dtype) for units, inputs in sizes)
    layers = Layers(hidden, jnp.zeros((data.features, len(data.y)), dtype))
    alive = tuple(jnp.zeros(units, bool) for units in slots)
    decay, damping, error = jnp.array([data.settings.first_decay, 0.1, 1], dtype)
    return Student(layers, alive, jnp.bool_(True), decay, damping, error)


def _fit(data: StudentData, student: Student, steps: PyTree, enough: jax.Array) -> Student:
    """Fit the student for at most so many steps, or until its error is below `enough`."""
    settings = data.settings
    found = fit_by_projection(
        student.layers.hidden,
        data.x,
        data.y,
        data.weights,
        _penalty(data, student),
        activation=data.architecture.act,
        steps=steps,
        damping=student.damping,
        rows_per_weight=settings.noisy_rows_per_weight if data.noisy else None,
        features=data.features,
        exactness=Exactness(
            settings.stall, enough, *(() if data.architecture.widened else settings.close_solves)
        ),
    )
    return student._replace(layers=found.layers, damping=found.damping, error=found.residual)


@compiled(level=0)
def _penalty(data: StudentData, student: Student) -> Penalty:
    """Return the weight decay, which also holds empty slots and what the family lacks at zero."""
    dtype, size = data.y.dtype, data.architecture.hidden_weights(len(data.x))
    below, bias = (jnp.ones(len(data.x), bool), *student.alive), data.architecture.bias
    decays = tuple(
        jnp.where(jnp.outer(alive, jnp.append(inputs, bias)), student.decay, _HELD) * size
        for alive, inputs in zip(student.alive, below, strict=False)
    )
    line = jnp.full(data.linear_features, jnp.where(student.relaxed, 0.0, _HELD), dtype)
    units = jnp.where(student.alive[-1], student.decay, _HELD)
    constant = jnp.where(student.relaxed | bias, 0.0, _HELD).astype(dtype)
    zeros = jax.tree.map(jnp.zeros_like, decays)
    return Penalty(jnp.concatenate([line, units, constant[None]]), decays, zeros)


class _AnnealingState(NamedTuple):
    student: Student
    record: jax.Array  # The error when progress was last made.
    idle: jax.Array
    stages: jax.Array
    finished: jax.Array


def anneal(data: StudentData, student: Student, share: float, enough: jax.Array) -> Student:
    """Fit in stages, each under less decay, until the error is small `enough` or stays put."""

    def stage(state: _AnnealingState) -> _AnnealingState:
        fitted = _fit(data, state.student, np.int32(data.settings.stage_steps), enough)
        return _end_stage(data, state._replace(student=fitted), share, enough)

    zero: PyTree = np.int32(0)
    unknown: PyTree = np.asarray(np.inf, data.y.dtype)
    first = _AnnealingState(student, unknown, zero, zero, zero > 0)
    return loop(lambda state: state.finished == np.False_, stage, first).student


@compiled(level=0)
def _end_stage(
    data: StudentData, state: _AnnealingState, share: float, enough: jax.Array
) -> _AnnealingState:
    """Lower the decay after a stage, and decide whether the annealing is finished."""
    settings = data.settings
    student, error = state.student, state.student.error
    gained = error < 0.8 * state.record
    idle, stages = jnp.where(gained, 0, state.idle + 1), state.stages + 1
    decay = jnp.minimum(student.decay / 2, share * error**2 / sum(data.architecture.widths))
    # Near round-off, more stages gain nothing.
    patience = jnp.where((error < 100 * data.floor) | data.noisy, 1, settings.stage_patience)
    finished = ~(error > enough) | (idle >= patience) | (stages >= settings.max_stages)
    student = student._replace(decay=decay, damping=jnp.minimum(student.damping, 0.1))
    return _AnnealingState(student, jnp.where(gained, error, state.record), idle, stages, finished)


def settle(data: StudentData, student: Student) -> Student:
    """Fit the student down to round-off, under much less decay."""
    return anneal(data, _with_less_decay(data, student), data.settings.settling_share, data.floor)


@compiled(level=0)
def _with_less_decay(data: StudentData, student: Student) -> Student:
    settings = data.settings
    return student._replace(decay=student.decay * settings.settling_share / settings.decay_share)


class _Removal(NamedTuple):
    student: Student  # Without its cheapest unit.
    cost: jax.Array  # About the error that this adds. It is infinite if no unit could go.


@compiled(level=0)
def _remove_cheapest(data: StudentData, student: Student, surplus_only: bool) -> _Removal:
    """Remove the cheapest unit, and pass its outgoing weights to the units that best mimic it."""
    (hidden, output), act, costs, candidates = student.layers, data.architecture.act, [], []
    penalty, root = _penalty(data, student), data.x.shape[1] ** 0.5
    widths = data.architecture.widths
    for layer, (alive, width) in enumerate(zip(student.alive, widths, strict=True)):
        if layer == len(hidden) - 1:
            first, outgoing, ridge, reach = data.linear_features, output, penalty.ridge, 1.0
        else:
            first, outgoing = 0, hidden[layer + 1].T
            ridge = jnp.append(jnp.where(alive, student.decay, _HELD), 0)
            reach = jnp.linalg.norm(output[:-1], axis=1)
        features = features_of(hidden[: layer + 1], data.x, act, len(outgoing)) / root
        shift = jnp.diag(jnp.sqrt(ridge + round_off(output.dtype) ** 2))
        upper = jnp.linalg.qr(jnp.vstack([features.T, shift]), mode="r")
        inverse = jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))
        lengths = jnp.linalg.norm(inverse, axis=1)
        cost = (jnp.linalg.norm(outgoing * reach, axis=1) / lengths)[first:-1]
        if act.kinked_part:  # Two kinks with no sample between them merge, after a refit.
            signs = jnp.where(features[first:-1] > 0, 1, -1) * alive[:, None].astype(cost.dtype)
            twinned = jnp.sum(jnp.abs(signs @ signs.T) == signs.shape[1], axis=1) > 1
            cost *= jnp.where(twinned, data.settings.twin_discount, 1)
        cost = jnp.where(
            alive & ((alive.sum() > width) | ~jnp.asarray(surplus_only)), cost, jnp.inf
        )
        unit = jnp.argmin(cost)
        row = first + unit
        shares = inverse @ (inverse[row] / lengths[row]) / lengths[row]
        outgoing = (outgoing - jnp.outer(shares, outgoing[row])).at[row].set(0)
        stack = [*hidden, output.T]
        stack[layer : layer + 2] = stack[layer].at[unit].set(0), outgoing.T
        survivors = (*student.alive[:layer], alive.at[unit].set(False), *student.alive[layer + 1 :])
        candidates.append(
            student._replace(layers=Layers(tuple(stack[:-1]), stack[-1].T), alive=survivors)
        )
        costs.append(cost[unit])
    best = _Removal(candidates[0], costs[0])
    for other in map(_Removal, candidates[1:], costs[1:]):
        best = choose(~(other.cost >= best.cost), other, best)
    return best


def prune(data: StudentData, student: Student) -> Student:
    """Remove units one at a time until the student has the family's widths."""

    def step(state: tuple[Student, jax.Array]) -> tuple[Student, jax.Array]:
        smaller, steps = _remove_surplus(data, state[0])
        return _fit(data, smaller, steps, data.floor), state[1] - 1

    surplus: PyTree = np.int32(sum(data.architecture.slots) - sum(data.architecture.widths))
    return loop(lambda state: state[1] > 0, step, (student, surplus))[0]


@compiled(level=0)
def _remove_surplus(data: StudentData, student: Student) -> tuple[Student, jax.Array]:
    """Remove the cheapest surplus unit, and return the steps that it takes to make up for it."""
    smaller, cost = _remove_cheapest(data, student, True)
    free = cost < jnp.maximum(student.error * (data.chance_cost if data.noisy else 1), 1e-6)
    return smaller, jnp.where(free, 0, data.settings.refit_steps).astype(jnp.int32)


def trim(data: StudentData, student: Student) -> Student:
    """Empty the slots of units that the fit turns out not to need."""

    def attempt(
        state: tuple[Student, Student, jax.Array],
    ) -> tuple[Student, Student, jax.Array]:
        kept, smaller, _ = state
        refitted = _fit(data, smaller, np.int32(data.settings.stage_steps), data.floor)
        return _try_fewer(data, kept, refitted)

    return loop(lambda state: state[2], attempt, _try_fewer(data, student, student))[0]


@compiled(level=0)
def _try_fewer(data: StudentData, old: Student, new: Student) -> tuple[Student, Student, jax.Array]:
    """Return the student to keep, the next and smaller one to try, and whether to try it."""
    allowed = jnp.maximum(data.chance_gain * old.error, data.tolerance / 4)
    kept = choose(new.error <= allowed, new, old)
    smaller, cost = _remove_cheapest(data, kept, False)
    faint = jnp.maximum(jnp.maximum(data.tolerance**0.5, 1e-3), 3 * kept.error * data.chance_cost)
    smaller = smaller._replace(damping=jnp.full_like(cost, 1e-6))
    return kept, smaller, (new.error <= allowed) & (cost < faint)
