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
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, loop, pytree
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.elementwise import slopes
from jaxrl_recover.networks.preconditioners import mean_gram_inverse
from jaxrl_recover.numerics.arrays import choose, masked, nonzero, sign, unit_rows
from jaxrl_recover.numerics.curve import blank_curve
from jaxrl_recover.numerics.least_squares import Solution, least_squares


def has_linear_term(data: NetworkData) -> bool:
    """Return whether the smooth shapes add up to one free linear term, as at degree 1."""
    return data.activation.degree == 1 and data.activation.smooth_part != 0


def shape_scale(data: NetworkData) -> float:
    """Return the factor that gives every shape a slope of unit RMS on a standard Gaussian."""
    degree = data.activation.degree
    return 1 / (degree * math.sqrt(math.prod(range(2 * degree - 3, 0, -2))))


def shapes_of(data: NetworkData, z: jax.Array, blur: jax.Array | None = None) -> list[jax.Array]:
    """Return the kinked shape and then the smooth one, as far as the units have them."""
    activation = data.activation
    shapes = []
    if activation.kinked_part:
        size = jnp.abs(z) if blur is None else jnp.sqrt(z**2 + blur**2)
        shapes.append(size * z ** (activation.degree - 1) * shape_scale(data))
    if activation.smooth_part and not has_linear_term(data):
        shapes.append(z**activation.degree * shape_scale(data))
    return shapes


@pytree
class Relaxed:
    """A relaxed network: whitened `rows`, each shape's `amplitudes`, and any `linear` term.

    A unit whose amplitudes are zero is an empty slot.
    """

    rows: Float[Array, "m size"]
    amplitudes: Float[Array, "shapes m"]
    linear: Float[Array, "terms size"]

    @property
    def active(self) -> Bool[Array, " m"]:
        return jnp.any(self.amplitudes != 0, axis=0)


def empty_relaxed(data: NetworkData, width: int) -> Relaxed:
    size, dtype = data.whitening.size, data.y.dtype
    return Relaxed(
        jnp.zeros((width, size), dtype),
        jnp.zeros((len(shapes_of(data, data.y)), width), dtype),
        jnp.zeros((int(has_linear_term(data)), size), dtype),
    )


def normalized(data: NetworkData, model: Relaxed) -> Relaxed:
    """Return the same function, with rows of unit length."""
    lengths = jnp.linalg.norm(model.rows, axis=1)
    amplitudes = model.amplitudes * lengths**data.activation.degree
    return Relaxed(model.rows / nonzero(lengths)[:, None], amplitudes, model.linear)


def relaxed_errors(
    data: NetworkData, model: Relaxed, blur: Float[Array, ""] | None = None
) -> Float[Array, " n"]:
    """Return the predictions less the labels, centred. `blur` smooths the kinks."""
    terms = _terms(data, model, _preactivations(data, model), blur)
    errors = sum(columns @ weights for columns, weights in terms) - data.y
    return errors - errors.mean()


def refine_relaxed(
    data: NetworkData, model: Relaxed, target: jax.Array, stall: jax.Array
) -> Solution:
    """Refine by least squares, with empty slots kept empty. `norm` is the RMS error."""
    solution = least_squares(
        Partial(_scaled_errors, data),
        model,
        preconditioner=Partial(_precondition, data),
        target=target,
        stall=stall,
        max_steps=60,
        max_linear_steps=100,
    )
    return solution._replace(params=normalized(data, solution.params))


def _preactivations(data: NetworkData, model: Relaxed) -> jax.Array:
    # The linear term rides along as one more row, so that the data are read once.
    return data.project(jnp.vstack([model.rows, model.linear]))


def _terms(
    data: NetworkData, model: Relaxed, z: Float[Array, "n rows"], blur: jax.Array | None = None
) -> list[tuple[jax.Array, jax.Array]]:
    """Return for each shape its columns, and their weights in the prediction."""
    weights = jnp.pad(model.amplitudes, ((0, 0), (0, len(model.linear))), constant_values=1)
    is_unit = jnp.arange(z.shape[1]) < len(model.rows)
    shapes = [jnp.where(is_unit, shape, z) for shape in shapes_of(data, z, blur)]
    return list(zip(shapes, weights, strict=True))


def _scaled_errors(data: NetworkData, model: Relaxed) -> jax.Array:
    return relaxed_errors(data, model) / len(data.y) ** 0.5


def _precondition(data: NetworkData, model: Relaxed) -> Callable[[Relaxed], Relaxed]:
    """Return about the inverse of J^T J / n, with the rows and the amplitudes taken apart."""
    width = len(model.rows)
    z = _preactivations(data, model)

    def outputs(z: jax.Array) -> jax.Array:
        return sum((columns * weights for columns, weights in _terms(data, model, z)), 0 * z)

    row_inverse = mean_gram_inverse(slopes(outputs, z))
    features = jnp.hstack([masked(shape, model.active) for shape in shapes_of(data, z[:, :width])])
    amplitude_inverse = mean_gram_inverse(features - features.mean(axis=0))

    def apply(gradient: Relaxed) -> Relaxed:
        rows = row_inverse @ jnp.vstack([gradient.rows, gradient.linear])
        amplitudes = amplitude_inverse @ masked(gradient.amplitudes, model.active).ravel()
        return Relaxed(rows[:width], amplitudes.reshape(-1, width), rows[width:])

    return apply


class _UnitMerge(NamedTuple):
    model: Relaxed
    unit: Int[Array, ""]  # The one that is gone.
    cost: Float[Array, ""]  # The squared error that this adds.
    share: Float[Array, ""]  # That, over the strongest unit's energy.


class _PruningState(NamedTuple):
    merge: _UnitMerge
    accepted: Solution
    needed: Bool[Array, " k"]  # The units whose removal has been tried and undone.
    go_on: Bool[Array, ""]


def prune(
    data: NetworkData, model: Relaxed, width: int, tolerance: jax.Array, quick: jax.Array
) -> Solution:
    """Narrow to `width`, refine, and empty the slots of units that the fit turns out not to need.

    Surplus units can match every label and still be wrong between the samples. If `quick`, a model
    whose units all look needed is not refined.
    """
    first = _narrow(data, model, width, quick)
    return loop(lambda state: state.go_on, partial(_simplify, data, tolerance), first).accepted


@compiled("width", level=0)
def _narrow(data: NetworkData, model: Relaxed, width: int, quick: jax.Array) -> _PruningState:
    """Merge away the cheapest units until `width` remain. Rows must have unit length."""
    gram = _feature_gram(data, model)
    model = jax.lax.while_loop(
        lambda wide: wide.active.sum() > width,
        lambda wide: _merge_cheapest(data, wide, gram, wide.active).model,
        model,
    )
    keep = jnp.argsort(~model.active)[:width]
    model = Relaxed(model.rows[keep], model.amplitudes[:, keep], model.linear)
    unrefined = Solution(
        model, jnp.std(data.y), jnp.int32(0), jnp.bool_(False), blank_curve(data.y.dtype)
    )
    whole = _UnitMerge(model, jnp.int32(-1), *jnp.zeros(2, data.y.dtype))
    go_on = ~quick | may_have_surplus(data, model)
    return _PruningState(whole, unrefined, jnp.zeros(width, bool), go_on)


@compiled(level=1)
def _simplify(data: NetworkData, tolerance: jax.Array, state: _PruningState) -> _PruningState:
    """Refine the latest merge, keep it if it is no worse, and choose the next."""
    width, target = len(state.needed), tolerance / 4
    allowance = data.chance_gain(width)
    # Small gains do not lead back to an exact fit.
    stall = jnp.where(state.accepted.norm <= tolerance, 0.01, 1e-4).astype(data.y.dtype)
    solution = refine_relaxed(data, state.merge.model, target, stall)
    no_worse = solution.norm <= jnp.maximum(allowance * state.accepted.norm, target)
    accepted = choose(no_worse, solution, state.accepted)
    needed = state.needed | ~no_worse & (jnp.arange(width, dtype=jnp.int32) == state.merge.unit)
    kept = accepted.params
    merge = _merge_cheapest(data, kept, _feature_gram(data, kept), kept.active & ~needed)
    noise_like = merge.share * jnp.var(data.y) < accepted.norm**2 * (allowance**2 - 1)
    return _PruningState(
        merge, accepted, needed, (merge.share < data.settings.search.prune_share) | noise_like
    )


@compiled()
def may_have_surplus(data: NetworkData, model: Relaxed) -> Bool[Array, ""]:
    """Return whether some unit is so faint, or so like another, that it may be surplus."""
    return (
        _merge_cheapest(data, model, _feature_gram(data, model), model.active).share
        < data.settings.search.prune_share
    )


def _feature_gram(data: NetworkData, model: Relaxed) -> Float[Array, "shapes m m"]:
    """Return the covariances of the units' shapes, less what the free terms can absorb."""
    z = data.project(model.rows)
    features = jnp.stack(shapes_of(data, z))
    features = features - features.mean(axis=1, keepdims=True)
    if has_linear_term(data):
        z = z - z.mean(axis=0)
        trend = jnp.sum(features * z, axis=1, keepdims=True) / nonzero(jnp.sum(z**2, axis=0))
        features = features - trend * z
    return jnp.einsum("sni,snj->sij", features, features) / len(z)


def _merge_cheapest(
    data: NetworkData,
    model: Relaxed,
    gram: Float[Array, "shapes m m"],
    candidates: Bool[Array, " m"],
) -> _UnitMerge:
    """Merge the cheapest candidate into another unit. With no candidate, the share is infinite."""
    rows, amplitudes, active = model.rows, model.amplitudes, model.active
    energy = jnp.diagonal(gram, axis1=1, axis2=2)
    others = active[:, None] & ~jnp.eye(len(rows), dtype=bool)
    # transfer[s, i, j]: the amplitude that unit i takes over for each unit of j's.
    transfer = jnp.where(others & (gram**2 > 0), gram / nonzero(energy)[:, :, None], 0)
    transfer = jnp.where(jnp.abs(transfer) < 10, transfer, 0)
    costs = jnp.sum(amplitudes[:, None] ** 2 * (energy[:, None] - transfer * gram), axis=0)
    costs = jnp.where(candidates, jnp.nan_to_num(costs), jnp.inf)
    receiver, removed = jnp.unravel_index(jnp.argmin(costs), costs.shape)

    inherited = transfer[:, receiver, removed] * amplitudes[:, removed]
    cosine = rows[receiver] @ rows[removed]
    pull = masked(
        jnp.maximum(inherited @ amplitudes[:, receiver], 0),
        jnp.abs(cosine) > data.settings.search.merge_cosine,
    )
    weight = amplitudes[:, receiver] @ amplitudes[:, receiver]
    merged = unit_rows(rows[receiver] + pull / nonzero(weight) * sign(cosine) * rows[removed])
    smaller = Relaxed(
        rows.at[receiver].set(merged),
        amplitudes.at[:, receiver].add(inherited).at[:, removed].set(0),
        model.linear,
    )
    strongest = jnp.max(jnp.sum(amplitudes**2 * energy, axis=0))
    cost = costs[receiver, removed]
    return _UnitMerge(smaller, removed.astype(jnp.int32), cost, cost / nonzero(strongest))
