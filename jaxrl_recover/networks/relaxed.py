"""A relaxation of the network in which a unit has no orientation: its fit, and its pruning.

Every activation is a mix of a kinked shape, sign(z) z^p, and a smooth one, z^p. Giving each
shape its own amplitude removes the local minima in which a row points backwards. At degree 1
the smooth shapes add up to one free linear term. A constant is always free: residuals are
centred.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, loop, pytree
from jaxrl_recover.networks.curvature import mean_gram_inverse
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.elementwise import slopes
from jaxrl_recover.numerics.arrays import choose, masked, nonzero, sign, unit_rows
from jaxrl_recover.numerics.curve import blank_curve
from jaxrl_recover.numerics.least_squares import Solution, least_squares

# Units this well aligned are copies of one true unit, whose row lies between theirs.
_COPY_COSINE = 0.7
# A unit is tried for removal if that costs less than this share of the strongest unit's energy.
_SUSPECT_SHARE = 0.03


def has_linear_term(task: NetworkData) -> bool:
    return task.activation.degree == 1 and task.activation.smooth_part != 0


def shape_scale(task: NetworkData) -> float:
    """Gives every shape a slope of unit RMS on a standard Gaussian."""
    degree = task.activation.degree
    return 1 / (degree * math.sqrt(math.prod(range(2 * degree - 3, 0, -2))))


def shapes_of(task: NetworkData, z: jax.Array, blur: jax.Array | None = None) -> list[jax.Array]:
    """The kinked shape, then the smooth one, as far as units have them."""
    activation = task.activation
    shapes = []
    if activation.kinked_part:
        size = jnp.abs(z) if blur is None else jnp.sqrt(z**2 + blur**2)
        shapes.append(size * z ** (activation.degree - 1) * shape_scale(task))
    if activation.smooth_part and not has_linear_term(task):
        shapes.append(z**activation.degree * shape_scale(task))
    return shapes


@pytree
class Relaxed:
    """Whitened `rows` (m, D), `amplitudes` (shapes, m), and `linear` (1, D) or (0, D).

    A unit whose amplitudes are zero is an empty slot.
    """

    rows: jax.Array
    amplitudes: jax.Array
    linear: jax.Array

    @property
    def active(self) -> jax.Array:
        return jnp.any(self.amplitudes != 0, axis=0)


def empty_relaxed(task: NetworkData, width: int) -> Relaxed:
    size, dtype = task.whitening.size, task.y.dtype
    return Relaxed(
        jnp.zeros((width, size), dtype),
        jnp.zeros((len(shapes_of(task, task.y)), width), dtype),
        jnp.zeros((int(has_linear_term(task)), size), dtype),
    )


def normalized(task: NetworkData, model: Relaxed) -> Relaxed:
    """The same function, with rows of unit length."""
    lengths = jnp.linalg.norm(model.rows, axis=1)
    amplitudes = model.amplitudes * lengths**task.activation.degree
    return Relaxed(model.rows / nonzero(lengths)[:, None], amplitudes, model.linear)


def relaxed_errors(task: NetworkData, model: Relaxed, blur: jax.Array | None = None) -> jax.Array:
    """Predictions less labels, centred."""
    terms = _terms(task, model, _preactivations(task, model), blur)
    errors = sum(columns @ weights for columns, weights in terms) - task.y
    return errors - errors.mean()


def refine_relaxed(
    task: NetworkData, model: Relaxed, target: jax.Array, stall: jax.Array
) -> Solution:
    """The nearest least-squares fit, with empty slots kept empty. `norm` is the RMS error."""
    solution = least_squares(
        Partial(_scaled_errors, task),
        model,
        preconditioner=Partial(_precondition, task),
        target=target,
        stall=stall,
        max_steps=60,
        max_linear_steps=100,
    )
    return solution._replace(params=normalized(task, solution.params))


def _preactivations(task: NetworkData, model: Relaxed) -> jax.Array:
    # The linear term rides along as one more row, so that the data are read once.
    return task.project(jnp.vstack([model.rows, model.linear]))


def _terms(
    task: NetworkData, model: Relaxed, z: jax.Array, blur: jax.Array | None = None
) -> list[tuple[jax.Array, jax.Array]]:
    """For each shape, its columns, (n, m) or (n, m + 1), and their weights in the prediction."""
    weights = jnp.pad(model.amplitudes, ((0, 0), (0, len(model.linear))), constant_values=1)
    is_unit = jnp.arange(z.shape[1]) < len(model.rows)
    shapes = [jnp.where(is_unit, shape, z) for shape in shapes_of(task, z, blur)]
    return list(zip(shapes, weights, strict=True))


def _scaled_errors(task: NetworkData, model: Relaxed) -> jax.Array:
    return relaxed_errors(task, model) / len(task.y) ** 0.5


def _precondition(task: NetworkData, model: Relaxed) -> Callable[[Relaxed], Relaxed]:
    width = len(model.rows)
    z = _preactivations(task, model)

    def outputs(z: jax.Array) -> jax.Array:
        return sum((columns * weights for columns, weights in _terms(task, model, z)), 0 * z)

    row_mixing = mean_gram_inverse(slopes(outputs, z))
    features = jnp.hstack([masked(shape, model.active) for shape in shapes_of(task, z[:, :width])])
    amplitude_mixing = mean_gram_inverse(features - features.mean(axis=0))

    def apply(gradient: Relaxed) -> Relaxed:
        rows = row_mixing @ jnp.vstack([gradient.rows, gradient.linear])
        amplitudes = amplitude_mixing @ masked(gradient.amplitudes, model.active).ravel()
        return Relaxed(rows[:width], amplitudes.reshape(-1, width), rows[width:])

    return apply


class _UnitMerge(NamedTuple):
    model: Relaxed
    unit: jax.Array  # The one that is gone.
    cost: jax.Array  # The squared error that this adds.
    share: jax.Array  # That, over the strongest unit's energy.


class _Attempt(NamedTuple):
    fold: _UnitMerge
    accepted: Solution
    needed: jax.Array  # The units whose removal has been tried and undone.
    go_on: jax.Array


def prune(
    task: NetworkData, model: Relaxed, width: int, tolerance: jax.Array, hurry: jax.Array
) -> Solution:
    """Narrow to `width`, refine, and empty the slots of units that the fit turns out not to need.

    Surplus units can match every label and still be wrong between the samples. In a
    `hurry`, a model whose units all look needed is not refined.
    """
    first = _narrow(task, model, width, hurry)
    return loop(lambda state: state.go_on, partial(_simplify, task, tolerance), first).accepted


@compiled("width", level=0)
def _narrow(task: NetworkData, model: Relaxed, width: int, hurry: jax.Array) -> _Attempt:
    """Fold away the cheapest units until `width` remain. Rows must have unit length."""
    gram = _feature_gram(task, model)
    model = jax.lax.while_loop(
        lambda it: it.active.sum() > width,
        lambda it: _fold_cheapest(it, gram, it.active).model,
        model,
    )
    keep = jnp.argsort(~model.active)[:width]
    model = Relaxed(model.rows[keep], model.amplitudes[:, keep], model.linear)
    unrefined = Solution(
        model, jnp.std(task.y), jnp.int32(0), jnp.bool_(False), blank_curve(task.y.dtype)
    )
    whole = _UnitMerge(model, jnp.int32(-1), *jnp.zeros(2, task.y.dtype))
    go_on = ~hurry | has_suspect(task, model)
    return _Attempt(whole, unrefined, jnp.zeros(width, bool), go_on)


@compiled(level=1)
def _simplify(task: NetworkData, tolerance: jax.Array, state: _Attempt) -> _Attempt:
    """Refine the latest fold, keep it if it is no worse, and choose the next."""
    width, target = len(state.needed), tolerance / 4
    allowance = task.chance_gain(width)
    # Small gains do not lead back to an exact fit.
    stall = jnp.where(state.accepted.norm <= tolerance, 0.01, 1e-4).astype(task.y.dtype)
    solution = refine_relaxed(task, state.fold.model, target, stall)
    no_worse = solution.norm <= jnp.maximum(allowance * state.accepted.norm, target)
    accepted = choose(no_worse, solution, state.accepted)
    needed = state.needed | ~no_worse & (jnp.arange(width, dtype=jnp.int32) == state.fold.unit)
    kept = accepted.params
    fold = _fold_cheapest(kept, _feature_gram(task, kept), kept.active & ~needed)
    noise_like = fold.share * jnp.var(task.y) < accepted.norm**2 * (allowance**2 - 1)
    return _Attempt(fold, accepted, needed, (fold.share < _SUSPECT_SHARE) | noise_like)


@compiled()
def has_suspect(task: NetworkData, model: Relaxed) -> jax.Array:
    """Whether some unit is so faint, or so like another, that it may be surplus."""
    return _fold_cheapest(model, _feature_gram(task, model), model.active).share < _SUSPECT_SHARE


def _feature_gram(task: NetworkData, model: Relaxed) -> jax.Array:
    """Covariances of the units' shapes, (shapes, m, m), less what the free terms can absorb."""
    z = task.project(model.rows)
    features = jnp.stack(shapes_of(task, z))
    features = features - features.mean(axis=1, keepdims=True)
    if has_linear_term(task):
        z = z - z.mean(axis=0)
        trend = jnp.sum(features * z, axis=1, keepdims=True) / nonzero(jnp.sum(z**2, axis=0))
        features = features - trend * z
    return jnp.einsum("sni,snj->sij", features, features) / len(z)


def _fold_cheapest(model: Relaxed, gram: jax.Array, candidates: jax.Array) -> _UnitMerge:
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
    pull = masked(jnp.maximum(inherited @ amplitudes[:, heir], 0), jnp.abs(cosine) > _COPY_COSINE)
    weight = amplitudes[:, heir] @ amplitudes[:, heir]
    merged = unit_rows(rows[heir] + pull / nonzero(weight) * sign(cosine) * rows[gone])
    folded = Relaxed(
        rows.at[heir].set(merged),
        amplitudes.at[:, heir].add(inherited).at[:, gone].set(0),
        model.linear,
    )
    strongest = jnp.max(jnp.sum(amplitudes**2 * energy, axis=0))
    cost = costs[heir, gone]
    return _UnitMerge(folded, gone.astype(jnp.int32), cost, cost / nonzero(strongest))
