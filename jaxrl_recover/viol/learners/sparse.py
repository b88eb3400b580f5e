"""Sparse linear rewards, by greedy least squares on the rounds so far."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from jaxrl_recover._jax import PyTree, pytree, static
from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.inputs import as_count
from jaxrl_recover.numerics.arrays import choose, gram_inverse, nonzero, regress, rms, unit_rows
from jaxrl_recover.viol.feedback import Feedback, Probes, ReplayBuffer, as_probes
from jaxrl_recover.viol.learners import point_mass
from jaxrl_recover.viol.region import centre


class _Equations(NamedTuple):
    """design @ w + constant * c = target, for each term of the loss."""

    design: Float[Array, "equations d"]
    constant: Float[Array, " equations"]
    target: Float[Array, " equations"]
    limits: Float[Array, " equations"] | None


class _SparseState(NamedTuple):
    theta: dict[str, jax.Array]
    support: Int[Array, " sparsity"]
    replay: ReplayBuffer


@pytree
class SparseLinear:
    """Rewards `theta["w"] @ a + theta["c"]`, in which at most `sparsity` entries of w are not 0.

    It needs about `sparsity * log(dim)` rounds, and remembers four times as many.

    Attributes:
        dim: The length of an action.
        sparsity: The most entries of w that are not 0.
        swaps: How many exchanges of one entry for another may improve each greedy fit.

    Examples:
        >>> learner = rr.viol.SparseLinear(dim=20, sparsity=3)
        >>> run = rr.viol.bandit(key, lambda a: a[7], learner, rr.Ball(20), rounds=30)
        >>> int(run.action.argmax())
        7

    References:
        Dong, Yang and Ma (2021).
    """

    dim: int = static()
    sparsity: int = static()
    swaps: int = static(default=8, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        sizes = {name: as_count(name, getattr(self, name)) for name in ("dim", "sparsity")}
        vars(self).update(sizes, swaps=as_count("swaps", self.swaps, 0))
        if self.sparsity > self.dim:
            raise ValueError(f"sparsity must be at most dim = {self.dim}, got {self.sparsity}")

    def eta(
        self, theta: dict[str, jax.Array], action: Real[Array, "*batch d"]
    ) -> Float[Array, "*batch"]:
        return jnp.sum(theta["w"] * action, axis=-1) + theta["c"]

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _SparseState:
        equations = _equations(as_probes(example, self, self.dim))
        memory = 16 + math.ceil(4 * self.sparsity * math.log(2 * self.dim / self.sparsity))
        zeros = jnp.zeros_like(equations.design[0])
        support = jnp.arange(self.sparsity, dtype=jnp.int32)
        replay = ReplayBuffer.empty(equations, min(rounds, memory))
        return _SparseState({"w": zeros, "c": zeros[0]}, support, replay)

    def update(self, key: jax.Array, state: _SparseState, feedback: Feedback) -> _SparseState:
        replay = state.replay.add(_equations(as_probes(feedback, self, self.dim)))
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), replay.stack)
        used = jnp.repeat(replay.filled, len(rows.target) // len(replay.filled))
        theta, support = _fit(rows, used, state.support, self.swaps)
        if rows.limits is not None:
            # A clipped term is constant, so the fit is repeated without it.
            errors = rows.design @ theta["w"] + rows.constant * theta["c"] - rows.target
            theta, support = _fit(
                rows, used & (jnp.abs(errors) <= rows.limits), support, self.swaps
            )
        return _SparseState(theta, support, replay)

    def mixture(self, state: _SparseState) -> tuple[jax.Array, dict[str, jax.Array]]:
        return point_mass(state.theta)

    def maximize(self, state: _SparseState, actions: Ball | Box) -> Float[Array, " d"]:
        """Return the action of the highest reward under the present fit."""
        w = state.theta["w"]
        if isinstance(actions, Ball):
            return actions.radius * unit_rows(w / nonzero(jnp.abs(w).max()))
        return jnp.select([w > 0, w < 0], [actions.high, actions.low], centre(actions, w.dtype))


def _equations(probes: Probes) -> _Equations:
    """Return a round's terms as linear equations in w and c."""
    parts = probes.points, jnp.ones_like(probes.rewards), probes.rewards
    # The value at a_{t-1} is a round old, and a linear model has no curvature to match.
    equations = _Equations._make([*map(probes.terms, parts), probes.limits])
    return jax.tree.map(lambda leaf: leaf[1:4], equations)


def _fit(
    rows: _Equations, used: Bool[Array, " equations"], previous: Int[Array, " sparsity"], swaps: int
) -> tuple[dict[str, jax.Array], Int[Array, " sparsity"]]:
    """Return the fit and its support: the better of a greedy one and the last, after swaps."""
    mask = used.astype(rows.target.dtype)
    design, constant, target = rows.design * mask[:, None], rows.constant * mask, rows.target * mask
    means = [constant @ part / constant.sum() for part in (design, target)]
    design, target = design - jnp.outer(constant, means[0]), target - constant * means[1]
    lengths, size = nonzero(jnp.linalg.norm(design, axis=0)), nonzero(rms(target))
    design, target = design / lengths, target / size

    def improve(support: jax.Array) -> tuple[jax.Array, jax.Array]:
        if len(support) < design.shape[1]:
            support = jax.lax.fori_loop(
                0, swaps, lambda _, old: _swap(design, target, old), support
            )
        chosen = design[:, support]
        return support, jnp.sum((target - chosen @ regress(chosen, target)) ** 2)

    fresh = _grow(design, target, len(previous))
    supports, errors = jax.vmap(improve)(jnp.stack([previous, fresh]))
    support = choose(errors[1] < errors[0], supports[1], supports[0])
    weights = regress(design[:, support], target)
    # What is round-off must be 0, or on a box it would send its coordinate to a bound.
    weights = jnp.where(jnp.abs(weights) > 64 * jnp.finfo(weights.dtype).eps, weights, 0)
    w = jnp.zeros_like(lengths).at[support].set(weights) * size / lengths
    return {"w": w, "c": means[1] - means[0] @ w}, support


def _gains(
    correlations: Float[Array, "*batch"], off_span: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Return what each unit column would take off the squared error.

    `off_span` is the squared length of its part outside the span of the chosen columns.
    """
    floor = jnp.finfo(off_span.dtype).eps ** 0.75
    return jnp.where(off_span > floor, correlations**2 / jnp.maximum(off_span, floor), 0)


def _grow(
    design: Float[Array, "equations d"], target: Float[Array, " equations"], count: int
) -> Int[Array, " count"]:
    """Return a support by orthogonal least squares, which adds the best column `count` times."""

    def add(state: PyTree, _: None) -> tuple[PyTree, jax.Array]:
        rest, taken = state
        gains = _gains(target @ rest, jnp.sum(rest**2, axis=0))
        best = jnp.argmax(jnp.where(taken, -1, gains)).astype(jnp.int32)
        direction = unit_rows(rest[:, best])
        return (rest - jnp.outer(direction, direction @ rest), taken.at[best].set(True)), best

    return jax.lax.scan(add, (design, jnp.zeros(design.shape[1], bool)), length=count)[1]


def _swap(
    design: Float[Array, "equations d"],
    target: Float[Array, " equations"],
    support: Int[Array, " sparsity"],
) -> Int[Array, " sparsity"]:
    """Return the support after the best exchange of one column, if any helps."""
    chosen = design[:, support]
    duals = gram_inverse(chosen.T @ chosen) @ chosen.T
    residual = target - chosen @ (duals @ target)
    off_span = jnp.sum((design - chosen @ (duals @ design)) ** 2, axis=0)
    # Dropping column i frees one direction, that of its dual vector.
    freed = unit_rows(duals)
    lost, overlap = (freed @ target)[:, None], freed @ design
    gains = _gains(residual @ design + lost * overlap, off_span + overlap**2) - lost**2
    gains = gains.at[:, support].set(0)
    out, new = jnp.unravel_index(jnp.argmax(gains), gains.shape)
    helps = gains[out, new] > 1e-3 * (residual @ residual)
    return jnp.where(helps, support.at[out].set(new.astype(support.dtype)), support)
