"""The criss-cross queueing network, for the long run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.exact import (
    ExactModel,
    TableProblem,
    check_table,
    grid,
    point_mass_law,
    sparse_law,
)
from jaxrl_recover.envs.problem import as_constant, start_at
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Simulator


def criss_cross(
    arrival: float = 0.6, *, service: Numbers = (2, 1), cap: int = 30, dtype: FloatType = None
) -> TableProblem:
    """Return three queues at two servers. A return is minus the long-run mean number of jobs.

    Classes 1 and 3 share the first server. Class 1 then becomes class 2, at the second. The state
    is the jobs of each class, from zeros. The first server idles on action 0, serves class 1 on
    action 1, and class 3 on action 2. A step is one event of the uniformised chain.

    Args:
        arrival: The rate at which each of classes 1 and 3 arrives.
        service: The rates of the two servers.
        cap: A queue of this length turns arrivals away, and holds up the server that feeds it.
            The answers are those of the capped problem, so raise it with `arrival`.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.criss_cross(0.3, cap=10).optimal_return, 3)
        -0.843

    References:
        Dai and Gluzman, "Queueing Network Controls via Deep Reinforcement Learning" (2022).
    """
    arrivals = [as_constant("arrival", arrival, positive=True)] * 2
    rates = np.append(arrivals, as_constant("service", service, 2, positive=True))
    cap, chances = as_count("cap", cap), rates / rates.sum()
    simulator = Simulator(
        average=True,
        actions=Finite(jnp.arange(3, dtype=np.int32)),
        step=Partial(_step, jnp.int32(cap), jnp.asarray(chances, as_dtype(dtype))),
        reset=start_at(jnp.zeros(3, jnp.int32)),
        stochastic=True,
    )
    return TableProblem(simulator, partial(_tabulate, cap, chances))


# What each of the four events does to the queues, under each action: (3, 4, 3).
_CHANGES = np.array(
    [[(1, 0, 0), (0, 0, 1), served, (0, -1, 0)] for served in [(0, 0, 0), (-1, 1, 0), (0, 0, -1)]],
    np.int32,
)


def _step(
    cap: Int[Array, ""],
    chances: Float[Array, "4"],
    key: jax.Array,
    h: jax.Array,
    jobs: Real[Array, "3"],
    action: jax.Array,
) -> tuple[Float[Array, ""], Real[Array, "3"]]:
    event = jax.random.choice(key, len(chances), p=chances)
    following = jobs + jnp.asarray(_CHANGES)[action, event]
    possible = jnp.all((following >= 0) & (following <= cap))
    return -jobs.sum().astype(chances.dtype), jnp.where(possible, following, jobs)


def _tabulate(cap: int, chances: Float[np.ndarray, "4"]) -> ExactModel:
    check_table((cap + 1) ** 3 * _CHANGES.size, "a lower cap")
    states = grid(*[cap + 1] * 3)
    changed = states[:, None, None] + _CHANGES
    possible = ((changed >= 0) & (changed <= cap)).all(axis=3)
    shifts = _CHANGES @ (cap + 1) ** np.arange(2, -1, -1)
    following = np.arange(len(states))[:, None, None] + possible * shifts
    rewards = np.tile(-states.sum(axis=1, dtype=float)[:, None], 3)
    return ExactModel(
        states, point_mass_law(0, len(states)), rewards, sparse_law(following, chances)
    )
