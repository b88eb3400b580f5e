"""A simulator together with its answer."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl_recover.planning.signature import conform
from jaxrl_recover.planning.simulator import Policy, Simulator, State, as_policy
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.tracing import compiled, pytree, static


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


@pytree
class StochasticProblem(Problem):
    """A `Problem` with random transitions, in which every policy's return is known."""

    policy_return: Callable[[Policy], jax.Array]

    def value(self, policy: Policy) -> jax.Array:
        """The exact expected return of `policy(h, state)` from `reset`, with no sampling.

        A policy that is a pytree, as `plan.policy` is, is compiled once for all of its shape.
        """
        return _apply(self.policy_return, as_policy(policy))


def checked_action(policy: Policy, h: jax.Array, state: State, like: Any) -> jax.Array:
    return conform("policy's action", policy(h, state), like)


@compiled()
def _apply(policy_return: Callable[[Policy], jax.Array], policy: Policy) -> jax.Array:
    return policy_return(policy)
