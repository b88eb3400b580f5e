"""Removing units from a relaxed network, each by folding it into the unit most like it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.networks.relaxed import Relaxed, Task, refine_relaxed
from jaxrl_recover.numerics.arrays import choose, nonzero, sign, unit_rows
from jaxrl_recover.numerics.local import Solution

# Units this well aligned are copies of one true unit, whose row lies between theirs.
_COPY_COSINE = 0.7
# A unit is tried for removal if that costs less than this share of the strongest unit's energy.
_SUSPECT_SHARE = 0.03


class _Fold(NamedTuple):
    model: Relaxed
    unit: jax.Array  # The one that is gone.
    share: jax.Array  # The squared error that this adds, over the strongest unit's energy.


class _Attempt(NamedTuple):
    fold: _Fold
    accepted: Solution
    needed: jax.Array  # The units whose removal has been tried and undone.
    go_on: jax.Array


def prune(task: Task, model: Relaxed, width: int) -> Relaxed:
    """Fold away the cheapest units until `width` remain. Rows must have unit length."""
    gram = _feature_gram(task, model)
    pruned = jax.lax.while_loop(
        lambda it: it.active.sum() > width,
        lambda it: _fold_cheapest(it, gram, it.active).model,
        model,
    )
    keep = jnp.argsort(~pruned.active)[:width]
    return Relaxed(pruned.rows[keep], pruned.amplitudes[:, keep], pruned.linear)


def chance_gain(task: Task, width: int) -> float:
    """The factor by which one useless unit, of `width`, can lower the RMS error by chance."""
    size = task.whitening.size
    spare = max(len(task.y) - (width + 1) * size, size)
    return (1 + (3 * size + 15) / spare) ** 0.5


def refine_and_simplify(
    task: Task, model: Relaxed, target: jax.Array, hurry: jax.Array
) -> Solution:
    """Refine, then empty the slots of units that the fit turns out not to need.

    Surplus units can match every label and still be wrong between the samples. In a
    `hurry`, a model whose units all look needed is returned as it is.
    """
    allowance = chance_gain(task, len(model.rows))

    def attempt(state: _Attempt) -> _Attempt:
        solution = refine_relaxed(task, state.fold.model, target)
        no_worse = solution.norm <= jnp.maximum(allowance * state.accepted.norm, target)
        accepted = choose(no_worse, solution, state.accepted)
        needed = state.needed | ~no_worse & (jnp.arange(len(model.rows)) == state.fold.unit)
        kept = accepted.params
        fold = _fold_cheapest(kept, _feature_gram(task, kept), kept.active & ~needed)
        noise_like = fold.share * jnp.var(task.y) < accepted.norm**2 * (allowance**2 - 1)
        return _Attempt(fold, accepted, needed, (fold.share < _SUSPECT_SHARE) | noise_like)

    unrefined = Solution(model, jnp.std(task.y), jnp.int32(0), jnp.bool_(False))
    whole = _Fold(model, jnp.int32(-1), jnp.zeros_like(target))
    first = _Attempt(
        whole, unrefined, jnp.zeros_like(model.active), ~hurry | has_suspect(task, model)
    )
    return jax.lax.while_loop(lambda state: state.go_on, attempt, first).accepted


def has_suspect(task: Task, model: Relaxed) -> jax.Array:
    """Whether some unit is so faint, or so like another, that it may be surplus."""
    return _fold_cheapest(model, _feature_gram(task, model), model.active).share < _SUSPECT_SHARE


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
    return _Fold(folded, gone.astype(jnp.int32), costs[heir, gone] / nonzero(strongest))
