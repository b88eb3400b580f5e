"""A problem with continuous actions, whose policies are scored against a known one."""

import dataclasses
from collections.abc import Callable

import jax

from jaxrl_recover.inputs import as_count, as_key
from jaxrl_recover.mdp.evaluate import Value, play
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy


@dataclasses.dataclass(frozen=True)
class PairedProblem:
    """A simulator with its answer, which was found without the library's solvers.

    Attributes:
        simulator: The problem.
        optimal_return: The expected return of `optimal_policy`.
        optimal_policy: (h, state) -> a best action.
        relaxation: If the optimum is not known, an easier problem with the same noise. The
            policy and the return are then that problem's, and the return is an upper bound.
        exact_value: A policy's expected return, if that can be found without sampling.
    """

    simulator: Simulator
    optimal_return: float
    optimal_policy: Policy
    relaxation: Simulator | None = None
    exact_value: Callable[[Policy], jax.Array] | None = None

    def value(self, policy: Policy, key: jax.Array, episodes: int = 1000) -> Value:
        """Return the policy's value, from its paired difference with `optimal_policy`.

        Near the optimum, that has a far smaller error than `rr.evaluate`.
        """
        key, policy, episodes = as_key(key), as_policy(policy), as_count("episodes", episodes)
        if self.exact_value is not None:
            return Value(mean := self.exact_value(policy), 0 * mean)
        best = play(key, self.relaxation or self.simulator, self.optimal_policy, episodes)
        difference = Value.of(play(key, self.simulator, policy, episodes).returns - best.returns)
        return Value(self.optimal_return + difference.mean, difference.stderr)
