"""The last step of a round: from a nearly right network to round-off."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.networks.curvature import precondition_network, unit_mixing
from jaxrl_recover.networks.model import Network
from jaxrl_recover.networks.relaxed import Task
from jaxrl_recover.numerics.arrays import choose, rms
from jaxrl_recover.numerics.descent import quasi_newton
from jaxrl_recover.numerics.local import Solution
from jaxrl_recover.recovery.refine import refine, round_off
from jaxrl_recover.tracing import replace


def polish(task: Task, network: Network) -> Solution:
    """L-BFGS while it is quick, then Levenberg-Marquardt for whatever is ill-conditioned.

    A Gauss-Newton step gains only about one digit when samples cross kinks, and starts its
    linear solve from nothing each time. L-BFGS gets as far in half the passes over the data.
    """
    root = jnp.linalg.cholesky(unit_mixing(task.x, network))
    moved = Partial(_moved, task, network, root)
    still = (
        jnp.zeros((len(root), task.whitening.size), root.dtype),
        jax.tree.map(jnp.zeros_like, network.c),
    )
    quick = quasi_newton(Partial(_errors, task, moved), still, target=round_off(root.dtype))
    preconditioner = Partial(precondition_network, task.whitening, task.x)
    return refine(moved(quick.params), task.x, task.y, preconditioner, stall=1e-4, max_steps=60)


def tidy(task: Task, network: Network, tolerance: jax.Array) -> Network:
    """Clear away what polishing can leave of a surplus unit, if the labels stay matched.

    Units that add less than `tolerance` are zeroed. At degree 1, units that are on for the same
    samples add up to one, and the strongest takes them over.
    """
    z = network.preactivations(task.x)
    strength = jnp.sqrt(jnp.mean(network.act(z) ** 2, axis=0))
    units = jnp.arange(len(strength))
    heirs = units
    if network.act.degree == 1:
        on = (z > 0).astype(z.dtype)
        disagreements = on.T @ (1 - on)
        same = disagreements + disagreements.T == 0
        heirs = jnp.argmax(jnp.where(same, strength, -1), axis=1)
    takes = (units[:, None] == heirs) & (strength[:, None] > tolerance)
    mixing = jnp.where(takes, jnp.outer(network.v, network.v), 0)
    w, b = jax.tree.map(lambda part: mixing @ part, (network.w, network.b))
    tidied = replace(network, w=w, b=b)
    return choose(rms(tidied(task.x) - task.y) <= tolerance, tidied, network)


def _moved(
    task: Task, network: Network, root: jax.Array, change: tuple[jax.Array, jax.Array | None]
) -> Network:
    """The network after a change in coordinates where the curvature is near the identity."""
    w, b = task.whitening.to_raw(root @ change[0])
    w, b, c = jax.tree.map(jnp.add, (network.w, network.b, network.c), (w, b, change[1]))
    return replace(network, w=w, b=b, c=c)


def _errors(task: Task, moved: Partial, change: tuple[jax.Array, jax.Array | None]) -> jax.Array:
    return (moved(change)(task.x) - task.y) / len(task.y) ** 0.5
