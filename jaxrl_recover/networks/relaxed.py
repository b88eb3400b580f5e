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

from jaxrl_recover._jax import compiled, loop, pytree, static
from jaxrl_recover.networks.activations import Activation, slopes
from jaxrl_recover.networks.curvature import mean_gram_inverse
from jaxrl_recover.numerics.arrays import choose, nonzero, regress, rms, sign, unit_rows
from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.trail import blank_trail
from jaxrl_recover.numerics.whitening import Whitening

# Units this well aligned are copies of one true unit, whose row lies between theirs.
_COPY_COSINE = 0.7
# A unit is tried for removal if that costs less than this share of the strongest unit's energy.
_SUSPECT_SHARE = 0.03
_BEYOND_CHANCE = 4


@pytree
class Task:
    """Inputs (n, d), labels (n,), and the activation. The stages take labels of unit RMS."""

    x: jax.Array
    y: jax.Array
    whitening: Whitening
    activation: Activation = static()

    @property
    def has_linear_term(self) -> bool:
        return self.activation.degree == 1 and self.activation.smooth_part != 0

    @property
    def has_bias(self) -> bool:
        return self.whitening.mean is not None

    @property
    def shape_scale(self) -> float:
        """Gives every shape a slope of unit RMS on a standard Gaussian."""
        degree = self.activation.degree
        return 1 / (degree * math.sqrt(math.prod(range(2 * degree - 3, 0, -2))))

    def shapes(self, z: jax.Array, blur: jax.Array | None = None) -> list[jax.Array]:
        """The kinked shape, then the smooth one, as far as units have them."""
        activation = self.activation
        shapes = []
        if activation.kinked_part:
            size = jnp.abs(z) if blur is None else jnp.sqrt(z**2 + blur**2)
            shapes.append(size * z ** (activation.degree - 1) * self.shape_scale)
        if activation.smooth_part and not self.has_linear_term:
            shapes.append(z**activation.degree * self.shape_scale)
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


def empty_relaxed(task: Task, width: int) -> Relaxed:
    size, dtype = task.whitening.size, task.y.dtype
    return Relaxed(
        jnp.zeros((width, size), dtype),
        jnp.zeros((len(task.shapes(task.y)), width), dtype),
        jnp.zeros((int(task.has_linear_term), size), dtype),
    )


def normalized(task: Task, model: Relaxed) -> Relaxed:
    """The same function, with rows of unit length."""
    lengths = jnp.linalg.norm(model.rows, axis=1)
    amplitudes = model.amplitudes * lengths**task.activation.degree
    return Relaxed(model.rows / nonzero(lengths)[:, None], amplitudes, model.linear)


def relaxed_errors(task: Task, model: Relaxed, blur: jax.Array | None = None) -> jax.Array:
    """Predictions less labels, centred."""
    terms = _terms(task, model, _preactivations(task, model), blur)
    errors = sum(columns @ weights for columns, weights in terms) - task.y
    return errors - errors.mean()


def refit_amplitudes(
    task: Task, rows: jax.Array, negligible: jax.Array
) -> tuple[Relaxed, jax.Array]:
    """The best model with these rows, which have unit length or are zero, and its RMS error.

    The linear term lies in their span. A unit that adds a `negligible` amount is left out.
    """
    z = task.whitening.project(task.x, rows)
    features = jnp.hstack(task.shapes(z) + [z] * task.has_linear_term)
    features, labels = features - features.mean(axis=0), task.y - task.y.mean()
    weights = regress(features, labels)
    error, parts = rms(labels - features @ weights), weights.reshape(-1, len(rows))
    count = len(parts) - task.has_linear_term
    sizes = jnp.abs(parts) * rms(features, axis=0).reshape(parts.shape)
    amplitudes = jnp.where(sizes[:count].max(axis=0) > negligible, parts[:count], 0)
    return Relaxed(rows, amplitudes, parts[count:] @ rows), error


def refine_relaxed(task: Task, model: Relaxed, target: jax.Array, stall: jax.Array) -> Solution:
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


def _preactivations(task: Task, model: Relaxed) -> jax.Array:
    # The linear term rides along as one more row, so that the data are read once.
    return task.whitening.project(task.x, jnp.vstack([model.rows, model.linear]))


def _terms(
    task: Task, model: Relaxed, z: jax.Array, blur: jax.Array | None = None
) -> list[tuple[jax.Array, jax.Array]]:
    """For each shape, its columns, (n, m) or (n, m + 1), and their weights in the prediction."""
    weights = jnp.pad(model.amplitudes, ((0, 0), (0, len(model.linear))), constant_values=1)
    is_unit = jnp.arange(z.shape[1]) < len(model.rows)
    shapes = [jnp.where(is_unit, shape, z) for shape in task.shapes(z, blur)]
    return list(zip(shapes, weights, strict=True))


def _scaled_errors(task: Task, model: Relaxed) -> jax.Array:
    return relaxed_errors(task, model) / len(task.y) ** 0.5


def _precondition(task: Task, model: Relaxed) -> Callable[[Relaxed], Relaxed]:
    width = len(model.rows)
    z = _preactivations(task, model)

    def outputs(z: jax.Array) -> jax.Array:
        return sum((columns * weights for columns, weights in _terms(task, model, z)), 0 * z)

    row_mixing = mean_gram_inverse(slopes(outputs, z))
    features = jnp.hstack([shape * model.active for shape in task.shapes(z[:, :width])])
    amplitude_mixing = mean_gram_inverse(features - features.mean(axis=0))

    def apply(gradient: Relaxed) -> Relaxed:
        rows = row_mixing @ jnp.vstack([gradient.rows, gradient.linear])
        amplitudes = amplitude_mixing @ (gradient.amplitudes * model.active).ravel()
        return Relaxed(rows[:width], amplitudes.reshape(-1, width), rows[width:])

    return apply


class _Fold(NamedTuple):
    model: Relaxed
    unit: jax.Array  # The one that is gone.
    cost: jax.Array  # The squared error that this adds.
    share: jax.Array  # That, over the strongest unit's energy.


class _Attempt(NamedTuple):
    fold: _Fold
    accepted: Solution
    needed: jax.Array  # The units whose removal has been tried and undone.
    go_on: jax.Array


def chance_gain(task: Task, width: int) -> float:
    """The factor by which one useless unit, of `width`, can lower the RMS error by chance."""
    size = task.whitening.size
    spare = max(len(task.y) - (width + 1) * size, size)
    return (1 + (3 * size + 15) / spare) ** 0.5


def prune(
    task: Task, model: Relaxed, width: int, tolerance: jax.Array, hurry: jax.Array, sure: jax.Array
) -> Solution:
    """Narrow to `width`, refine, and empty the slots of units that the fit turns out not to need.

    Surplus units can match every label and still be wrong between the samples. In a
    `hurry`, a model whose units all look needed is not refined. Nor is one that is `sure`.
    """
    first = _narrow(task, model, width, hurry, sure)
    return loop(lambda state: state.go_on, partial(_simplify, task, tolerance), first).accepted


@compiled("width", level=0)
def _narrow(task: Task, model: Relaxed, width: int, hurry: jax.Array, sure: jax.Array) -> _Attempt:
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
        model, jnp.std(task.y), jnp.int32(0), jnp.bool_(False), blank_trail(task.y.dtype)
    )
    whole = _Fold(model, jnp.int32(-1), *jnp.zeros(2, task.y.dtype))
    go_on = ~sure & (~hurry | has_suspect(task, model))
    return _Attempt(whole, unrefined, jnp.zeros(width, bool), go_on)


@compiled(level=1)
def _simplify(task: Task, tolerance: jax.Array, state: _Attempt) -> _Attempt:
    """Refine the latest fold, keep it if it is no worse, and choose the next."""
    width, target = len(state.needed), tolerance / 4
    allowance = chance_gain(task, width)
    # Small gains do not lead back to an exact fit.
    stall = jnp.where(state.accepted.norm <= tolerance, 0.01, 1e-4).astype(task.y.dtype)
    solution = refine_relaxed(task, state.fold.model, target, stall)
    no_worse = solution.norm <= jnp.maximum(allowance * state.accepted.norm, target)
    accepted = choose(no_worse, solution, state.accepted)
    needed = state.needed | ~no_worse & (jnp.arange(width) == state.fold.unit)
    kept = accepted.params
    fold = _fold_cheapest(kept, _feature_gram(task, kept), kept.active & ~needed)
    noise_like = fold.share * jnp.var(task.y) < accepted.norm**2 * (allowance**2 - 1)
    return _Attempt(fold, accepted, needed, (fold.share < _SUSPECT_SHARE) | noise_like)


@compiled()
def has_suspect(task: Task, model: Relaxed) -> jax.Array:
    """Whether some unit is so faint, or so like another, that it may be surplus."""
    return _fold_cheapest(model, _feature_gram(task, model), model.active).share < _SUSPECT_SHARE


def are_all_needed(task: Task, model: Relaxed, error: jax.Array) -> jax.Array:
    """Whether losing any unit would raise a noisy fit's `error` by far more than chance does."""
    fold = _fold_cheapest(model, _feature_gram(task, model), model.active)
    return fold.cost > _BEYOND_CHANCE * error**2 * (chance_gain(task, len(model.rows)) ** 2 - 1)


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
    cost = costs[heir, gone]
    return _Fold(folded, gone.astype(jnp.int32), cost, cost / nonzero(strongest))
