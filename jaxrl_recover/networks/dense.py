"""The search for networks that moments say little about: wide, smooth, deep or with many outputs.

A student twice as wide is fitted by the dense solver, under a decay that falls with its error.
Its cheapest units are then merged into the others until the family's width is left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.inputs import check_memory
from jaxrl_recover.networks.model import DeepNetwork, Network, padded_parts
from jaxrl_recover.networks.settings import STUDENT_DEFAULTS, StudentSettings
from jaxrl_recover.networks.signs import orient
from jaxrl_recover.networks.student import (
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
    Round,
    RoundRules,
    WideModel,
    after_round,
    before_rounds,
    required_gain,
    run_rounds,
)

MAX_WIDTH, MAX_DEEP_WEIGHTS = 256, 8192


class _Standardization(NamedTuple):
    """The map from the search's inputs and labels back to the user's."""

    whitening: Whitening
    centre: Float[Array, " outputs"]
    scale: Float[Array, " outputs"]


def fit_dense(
    key: jax.Array,
    architecture: Architecture,
    x: Float[Array, "n d"],
    y: Float[Array, " n *outputs"],
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
    settings: StudentSettings = STUDENT_DEFAULTS,
) -> Estimate:
    """Search for a network by widening and pruning. A round builds on the last if that improved."""
    check_dense_size(architecture, x, y.size // len(y))
    whitening = whiten(x, affine=architecture.bias)
    data, scaling, nothing = _begin(architecture, whitening, x, y, tolerance, noisy, settings)

    def one_round(number: jax.Array, best: Round) -> Round:
        rows, student = _widen(key, number, data, best.carried.model)
        student = anneal(
            rows, student, settings.decay_share, _target_error(rows, best.carried.error)
        )
        student = trim(rows, settle(rows, prune(rows, student)))
        if data.linear_features or not architecture.bias:
            student = settle(rows, orient(rows, student))
        return _assess(data, scaling, best, student, x, y, tolerance)

    rounds = min(search_rounds or settings.max_rounds, settings.max_rounds)
    return run_rounds(one_round, nothing, rounds, required_gain(data.chance_gain, noisy))


def polish_rows(
    architecture: Architecture,
    w: Float[Array, "k d"],
    b: Float[Array, " k"],
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    tolerance: jax.Array,
) -> Estimate:
    """Return the network nearest to these units. It has converged only if it matches the labels."""
    architecture = architecture._replace(widened=False)
    whitening = whiten(x, affine=architecture.bias)
    data, scaling, nothing = _begin(
        architecture, whitening, x, y, tolerance, False, STUDENT_DEFAULTS
    )
    student = anneal(
        data, _adopt(data, scaling, w, b), data.settings.settling_share, data.tolerance / 100
    )
    found = _assess(data, scaling, nothing, student, x, y, tolerance)
    return Estimate(found.found.model, found.finished)


def check_dense_size(architecture: Architecture, x: jax.Array, outputs: int) -> None:
    """Refuse a network that is too large for the dense search, or for the memory."""
    count, dim = x.shape
    weights = architecture.hidden_weights(dim)
    if max(architecture.widths) > MAX_WIDTH:
        raise ValueError(
            f"the limit is {MAX_WIDTH} units a layer for smooth, deep or many-output networks, got "
            f"{max(architecture.widths):,}. Use fewer, or rr.solve if a good policy is all that "
            "you need."
        )
    dense = not is_iterative(architecture.slots, dim)
    if dense and weights > MAX_DEEP_WEIGHTS:
        raise ValueError(
            f"the limit for Deep is {MAX_DEEP_WEIGHTS:,} hidden weights in a student twice as "
            f"wide, got {weights:,}. Use narrower layers or fewer inputs."
        )
    numbers = 4 * min(count, STUDENT_DEFAULTS.rows_per_weight * weights) * weights * dense
    numbers += 8 * count * (sum(architecture.slots) + outputs) + 3 * count * dim
    what = f"a fit of widths {architecture.widths} to {count:,} samples"
    check_memory(what, numbers * x.dtype.itemsize, "Use fewer of either.")


@compiled("architecture", "noisy", "settings", level=0)
def _begin(
    architecture: Architecture,
    whitening: Whitening,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    noisy: bool,
    settings: StudentSettings,
) -> tuple[StudentData, _Standardization, Round]:
    """Return the scaled samples, the way back from them, and the round that has no units."""
    labels, dtype = y.reshape(len(y), -1), y.dtype
    centre = masked(labels.mean(axis=0), architecture.bias)
    spreads, size = rms(labels - centre, axis=0), nonzero(rms(labels))
    # A faint output is magnified only so far, since its round-off is too.
    least = jnp.maximum(0.05 * rms(spreads), jnp.finfo(dtype).eps ** 0.5 * size)
    scale = jnp.maximum(spreads, least) * len(spreads) ** 0.5
    unit = jnp.linalg.norm(rms(labels, axis=0) / scale)
    floor, allowed = round_off(dtype) * unit, tolerance * size / scale.max()
    inputs, ones = whitening.apply(x).T, jnp.ones(len(y), dtype)
    targets = ((labels - centre) / scale).T
    data = StudentData(inputs, targets, ones, floor, allowed, architecture, noisy, settings)
    scaling, student = _Standardization(whitening, centre, scale), empty_student(data)
    unknown, no = jnp.full_like(size, jnp.inf), jnp.bool_(False)
    constant = Estimate(_as_model(data, scaling, student, y.shape[1:]), no, History.blank(dtype))
    non_finite = ~jnp.isfinite(size + inputs.sum())
    return data, scaling, before_rounds(constant, unknown, student, non_finite, settings.patience)


@compiled(level=0)
def _widen(
    key: jax.Array, number: jax.Array, data: StudentData, base: Student
) -> tuple[StudentData, Student]:
    """Return the rows to search on, and `base` with new units in its empty slots."""
    settings = data.settings
    architecture, dim, building = data.architecture, len(data.x), base.alive[-1].any()
    squares = jnp.sum((data.y - predict(base.layers, data.x, architecture.act)) ** 2, axis=0)
    error_shares = squares / nonzero(squares.sum())
    key = jax.random.fold_in(key, number)
    draws = jax.random.normal(
        key, (sum(architecture.slots), max(dim, *architecture.slots) + 1), data.y.dtype
    )
    phase = draws[0, 0] % 1
    # Some rounds try each unit beside its mirror image, and with no terms that the family lacks.
    period, mirror = 4 if data.linear_features else 2, architecture.act.mirror
    has_sign = mirror is None or mirror.slope != 0
    mirroring = building & (number % period == period - 1) & has_sign
    hidden = []
    for layer, (old, alive) in enumerate(zip(base.layers.hidden, base.alive, strict=True)):
        units, inputs = len(old), old.shape[1] - 1
        new, draws = draws[:units, : inputs + 1], draws[units:]
        new = new.at[:, :-1].divide(inputs**0.5).at[:, -1].multiply(architecture.bias / 2)
        if (
            layer == 0 and architecture.bias
        ):  # A unit that is rarely on shows at a few outlying samples.
            far = data.x[:, draw_evenly(error_shares, units, phase)].T
            aimed = jnp.column_stack([unit_rows(far), -0.7 * jnp.linalg.norm(far, axis=1)])
            new = jnp.where(building & (jnp.arange(units) % 2 == 0)[:, None], aimed, new)
        vacancy = jnp.cumsum(~alive) - 1
        mirrored = -old[jnp.argsort(~alive)][vacancy]
        wanted = mirroring & (vacancy < alive.sum())
        hidden.append(jnp.where(alive[:, None], old, jnp.where(wanted[:, None], mirrored, new)))
    student = base._replace(
        layers=base.layers._replace(hidden=tuple(hidden)),
        alive=tuple(map(jnp.ones_like, base.alive)),
        relaxed=~mirroring,
        decay=jnp.minimum(
            settings.first_decay, settings.decay_share * squares.mean() / sum(architecture.widths)
        ),
        damping=jnp.where(building, 1e-3, 0.1).astype(data.y.dtype),
    )
    count = settings.rows_per_weight * architecture.hidden_weights(dim)
    count = max(count // (1 + is_iterative(architecture.slots, dim)), settings.min_rows)
    if data.noisy or len(error_shares) < 1.5 * count:
        return data, student
    # Exact labels hold wherever they lie, so the rows need no weights. Outlying ones tell units
    # apart best, and none is taken for that more than once.
    outlying = jnp.minimum(jnp.mean(data.x**2, axis=0) ** settings.tail_power, 1e6)
    odds = jnp.minimum((0.2 + outlying) / jnp.sum(0.2 + outlying), 1 / count)
    rows = draw_evenly(odds / odds.sum() + masked(0.2 * error_shares, building), count, phase)
    return replace(data, x=data.x[:, rows], y=data.y[:, rows], weights=data.weights[rows]), student


@compiled(level=0)
def _target_error(data: StudentData, earlier: Float[Array, ""]) -> Float[Array, ""]:
    """Return the error at which the student is taken to hold every unit."""
    return jnp.maximum(jnp.minimum(1e-7, 1e-3 * earlier), 4 * data.floor)


@compiled(level=0)
def _adopt(
    data: StudentData, scaling: _Standardization, w: Float[Array, "k d"], b: Float[Array, " k"]
) -> Student:
    """Return a student that has these units."""
    empty = empty_student(data)
    whitening = scaling.whitening
    rows = empty.layers.hidden[0].at[:, : whitening.size].set(whitening.from_raw(w, b))
    layers, alive = empty.layers._replace(hidden=(rows,)), (w.any(axis=1),)
    return Student(
        layers, alive, jnp.bool_(False), 0 * empty.decay, 1e-6 * empty.damping, empty.error
    )


def _as_model(
    data: StudentData, scaling: _Standardization, student: Student, outputs: tuple[int, ...]
) -> Network | DeepNetwork:
    """Return the student's live units as a network on the user's inputs and labels."""
    architecture, (hidden, output) = data.architecture, student.layers
    layers: list[PyTree] = []
    inputs: PyTree = np.arange(len(data.x))
    kept_inputs: PyTree = True
    for weights, alive, width in zip(hidden, student.alive, architecture.widths, strict=True):
        units = jnp.argsort(~alive)[:width]
        weights = masked(weights[units], alive[units, None])
        layers.append((masked(weights[:, inputs], kept_inputs), weights[:, -1]))
        inputs, kept_inputs = units, alive[units]
    v = masked(output[data.linear_features + inputs], kept_inputs[:, None]) * scaling.scale
    c = None
    if architecture.bias:
        c = (scaling.centre + output[-1] * scaling.scale).reshape(outputs)
    first = jnp.column_stack(layers[0]) if architecture.bias else layers[0][0]
    layers[0] = scaling.whitening.to_raw(first)
    (w, b), (top_w, top_b) = layers[0], layers[-1]
    top = Network(v[:, 0], top_w, top_b, activation=architecture.activation)
    top = replace(top, v=v.reshape(len(v), *outputs), c=c)
    v, rows, _ = padded_parts(top, len(v))
    top = replace(top, v=v, w=rows[:, :-1], b=rows[:, -1] if architecture.bias else None)
    return top if len(layers) == 1 else DeepNetwork(w, b, top)


@compiled(level=1)
def _assess(
    data: StudentData,
    scaling: _Standardization,
    best: Round,
    student: Student,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
) -> Round:
    """Return a round's outcome, from its student's error on all the samples."""
    settings = data.settings
    model = _as_model(data, scaling, student, y.shape[1:])
    error = jnp.nan_to_num(jnp.linalg.norm(relative_residual(x, y, model)), nan=jnp.inf)
    found = Estimate(model, jnp.bool_(True), best.found.history.with_step("search", error))
    patience = settings.noisy_patience if data.noisy else settings.patience
    rules = RoundRules(
        tolerance, data.chance_gain, required_gain(data.chance_gain, data.noisy), patience
    )
    units = jnp.concatenate(student.alive).sum()
    return after_round(
        rules, best, found, error, units, WideModel(student, error), empty_student(data)
    )
