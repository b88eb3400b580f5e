"""A simulator together with its answer."""

from collections.abc import Callable

import jax

from jaxrl_recover.planning.simulator import Policy, Simulator, State
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.tracing import pytree, static


@pytree
class Problem:
    """Give a learner `simulator` and `family`. The rest is the answer, found without planning.

    Attributes:
        simulator: The problem.
        family: It holds the optimal Q-function of every level.
        q: (h, state, action) -> the optimal Q.
        optimal_policy: (h, state) -> a best action.
        myopic_policy: (h, state) -> the action of the highest immediate reward.
        optimal_return: The expected return of `optimal_policy` from `reset`.
        myopic_return: Likewise for `myopic_policy`.
    """

    simulator: Simulator
    family: Family = static()
    q: Callable[[jax.Array, State, jax.Array], jax.Array]
    optimal_policy: Policy
    myopic_policy: Policy
    optimal_return: jax.Array
    myopic_return: jax.Array
