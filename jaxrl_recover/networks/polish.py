"""The last step of a round: from a nearly right network to round-off."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.networks.curvature import precondition_network, unit_mixing
from jaxrl_recover.networks.model import Network
from jaxrl_recover.networks.relaxed import Task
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


def _moved(
    task: Task, network: Network, root: jax.Array, change: tuple[jax.Array, jax.Array | None]
) -> Network:
    """The network after a change in coordinates where the curvature is near the identity."""
    w, b = task.whitening.to_raw(root @ change[0])
    w, b, c = jax.tree.map(jnp.add, (network.w, network.b, network.c), (w, b, change[1]))
    return replace(network, w=w, b=b, c=c)


def _errors(task: Task, moved: Partial, change: tuple[jax.Array, jax.Array | None]) -> jax.Array:
    return (moved(change)(task.x) - task.y) / len(task.y) ** 0.5
