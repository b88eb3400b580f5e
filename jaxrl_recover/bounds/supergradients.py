"""A correction of gradient penalties at kinks, which chooses each future's supergradient.

The mean gradient m of a level's futures is not quite 0, from their noise and the policy's error.
Where the return is piecewise linear, foresight then gains m times a distance that may span the
whole box. So the action is nudged up m, and each future takes a share of the change in its
gradient, such that the mean becomes 0. The rule treats all futures alike, so the charge on the
path's own change, less the mean change, has mean zero too.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.bounds.penalties import AT_LIMIT, Gradients
from jaxrl_recover.numerics.arrays import nonzero

_ByAction = Float[np.ndarray, "horizon paths dim"]


def nudges_up(
    actions: _ByAction,
    limits: Float[np.ndarray, "horizon paths 2 dim"],
    mean: _ByAction,
    share: float,
) -> tuple[_ByAction, _ByAction]:
    """Return moves up the mean gradient by a share of each interval, and the intervals' widths.

    An entry that rightly pushes against its limit is given a width of 0.
    """
    low, high = limits[:, :, 0], limits[:, :, 1]
    room, widths = np.where(mean > 0, high - actions, actions - low), high - low
    widths = np.where(room > AT_LIMIT * widths, widths, 0)
    return np.sign(mean) * np.minimum(share * widths, room), widths


@compiled("iterations", "ridge", level=1)
def corrections(
    here: Sequence[Gradients],
    nudged: Sequence[Gradients],
    mean: _ByAction,
    widths: _ByAction,
    iterations: int = 60,
    ridge: float = 1e-3,
) -> Float[Array, "horizon paths entries"]:
    """Return the charges to add, from the same futures' gradients without and with the nudges."""
    before, after = (jnp.concatenate([it.each for it in calls], 2) for calls in (here, nudged))
    weights = jnp.concatenate([it.weights for it in here], axis=2)
    weights /= nonzero(weights.sum(axis=2, keepdims=True))
    # A nudge may lead a future out of the domain of its rewards.
    changes = jnp.where(jnp.isfinite(after - before).all(3, keepdims=True), after - before, 0)

    def one(changes: jax.Array, weights: jax.Array, mean: PyTree, widths: PyTree) -> PyTree:
        effects = widths * changes[:, : len(mean)]
        taken = _shares(effects, weights, widths * mean, iterations, ridge)[:, None] * changes
        return taken[0] - weights @ taken

    return jax.vmap(jax.vmap(one))(changes, weights, mean, widths)


def _shares(
    changes: Float[Array, "futures dim"],
    weights: Float[Array, " futures"],
    mean: Float[Array, " dim"],
    iterations: int,
    ridge: float,
) -> Float[Array, " futures"]:
    """Return small shares in [0, 1] for which the mean of `shares * changes` cancels `mean`.

    This is accelerated ascent on the dual of that least-squares problem.
    """
    norms = jnp.linalg.norm(changes, axis=1, keepdims=True)
    unit = nonzero(jnp.sqrt(weights @ norms**2))
    # Futures with large changes get no larger shares, since heavy tails would then dominate.
    directions, weighted = changes / (norms + unit / 3), weights[:, None] * changes / unit
    curvature = directions.T @ weighted
    damping = ridge * nonzero(jnp.trace(curvature)) / len(mean)
    inverse = jnp.linalg.inv(curvature + damping * jnp.eye(len(mean), dtype=mean.dtype))

    def iterate(carry: PyTree, momentum: jax.Array) -> PyTree:
        ahead = carry[0] + momentum * (carry[0] - carry[1])
        left = jnp.clip(directions @ ahead, 0, 1) @ weighted + mean / unit + damping * ahead
        return (ahead - inverse @ left, carry[0]), None

    numbers = jnp.arange(iterations, dtype=mean.dtype)
    multipliers = jax.lax.scan(iterate, (0 * mean, 0 * mean), numbers / (numbers + 3))[0][0]
    return jnp.nan_to_num(jnp.clip(directions @ multipliers, 0, 1))
