"""The results of `bandit`, of `rl` and of the baselines that they are compared with."""

from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, is_traced, pytree, static
from jaxrl_recover._warnings import warn
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.status import RecoveryError, RecoveryWarning, Status, is_ok, summarize
from jaxrl_recover.storage.files import register
from jaxrl_recover.viol.learners import Theta
from jaxrl_recover.viol.policy import GaussianPolicy


class _HasStatus:
    """A result with a `status`, and a message for each way to fail."""

    status: Int[Array, "*batch"]
    _MESSAGES: ClassVar[dict[Status, str]]

    @property
    def ok(self) -> jax.Array:
        """Return whether real queries confirmed a local maximum."""
        return is_ok(self.status)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause and the remedy, unless every run is `ok`."""
        if failure := self._failure():
            raise RecoveryError(failure)

    def _failure(self) -> str | None:
        """Return why the first run that is not `ok` failed, or None if all are."""
        failed = np.argwhere(~np.asarray(self.ok))
        if not len(failed):
            return None
        index = tuple(failed[0].tolist())
        status = Status(int(self.status[index]))
        prefix = f"{len(failed)} of {self.status.size} runs are not ok, first at {index}. "
        return f"{prefix if index else ''}{status.name}: {self._MESSAGES[status]}"


@pytree
class Run(_HasStatus):
    """What a bandit algorithm found. Under `vmap`, every array has the batch axis.

    Attributes:
        action: The best of the rounds' actions. At best it is a local maximum.
        reward: Its real reward.
        rewards: The real reward of each round's action, and NaN after the run has stopped.
        rounds: How many rounds were completed.
        queries: How often the reward was evaluated, probes and the final check included.
        status: An int32 array of `Status` values.
        round_cost: The queries in one round.
        weights: The learner's last mixture.
        theta: The parameters with the most weight in it.

    Examples:
        >>> problem = rr.envs.sparse_bandit(key, dim=20)
        >>> run = rr.viol.bandit(key, problem.reward, problem.learner, problem.actions, rounds=30)
        >>> run.action.shape, run.rewards.shape
        ((20,), (30,))
    """

    action: Float[Array, "*batch d"]
    reward: Float[Array, "*batch"]
    rewards: Float[Array, "*batch rounds"]
    rounds: Int[Array, "*batch"]
    queries: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    round_cost: int = static()
    weights: Float[Array, "*batch models"] | None = None
    theta: Theta = None

    _MESSAGES: ClassVar = {
        Status.UNREFINED: "this baseline does not check its answer.",
        Status.MISFIT: (
            "the learner's model does not predict the real rewards around the action, so no "
            "maximum is confirmed. Run more rounds, with curvature=True if this may be a saddle. "
            "If that fails, the class does not hold the reward, or the reward is noisy."
        ),
        Status.UNDERDETERMINED: (
            "the rewards seen differ by too little, beside their round-off, to show a slope or a "
            "curvature. Try another start, a larger step or float64, or subtract their offset."
        ),
        Status.NOT_CONVERGED: (
            "the learner's parameters or weights became NaN or infinite, which stopped the run. "
            "Lower its learning rate, and see that eta is finite on the whole action set."
        ),
        Status.NON_FINITE: (
            "a reward was NaN or infinite, which stopped the run. The history so far is "
            "run.rewards[:run.rounds]. Keep the action set to where the reward is defined."
        ),
        Status.UNBOUNDED: (
            "the actions grew without limit, which stopped the run. Bound them with Ball or Box."
        ),
        Status.BUDGET_SPENT: (
            "the rounds ended before a local maximum was confirmed. Run more; the check needs 8."
        ),
    }

    def queries_to_reach(self, reward: Numbers) -> Float[Array, "..."]:
        """Return the queries up to the end of the first round that earned `reward`, or infinity."""
        reached = self.rewards >= jnp.asarray(reward, self.rewards.dtype)[..., None]
        queries = self.round_cost * (reached.argmax(-1) + 1)
        return jnp.where(reached.any(-1), queries.astype(float), jnp.inf)

    def __repr__(self) -> str:
        return summarize(self, "reward", "rounds", "queries", "action")


@pytree
class PolicyRun(_HasStatus):
    """What `rl` learned. Under `vmap`, every array has the batch axis.

    Attributes:
        policy: The last policy. At best it is a local maximum.
        psis: The policy's parameters after each episode, stacked on axis 0.
        returns: The real return of each episode, and NaN after the run has stopped.
        errors: The mixture's error on each episode before the learner saw it, relative to the
            effect of the policy's noise: the larger of the next states' and the rewards'.
        episodes: How many were completed.
        steps: How many real steps were taken.
        status: An int32 array of `Status` values.
        weights: The learner's last mixture.
        theta: The parameters with the most weight in it.

    Examples:
        >>> problem = rr.envs.hill_mdp(key, dim=4, models=10)
        >>> sim, learner, policy = problem.simulator, problem.learner, problem.policy
        >>> run = rr.viol.rl(key, sim, learner, policy, reward=problem.reward, episodes=8)
        >>> run.returns.shape, run.psis.shape
        ((8,), (8, 5, 4))
    """

    policy: GaussianPolicy
    psis: PyTree
    returns: Float[Array, "*batch episodes"]
    errors: Float[Array, "*batch episodes"]
    episodes: Int[Array, "*batch"]
    steps: Int[Array, "*batch"]
    status: Int[Array, "*batch"]
    weights: Float[Array, "*batch models"] | None = None
    theta: Theta = None

    _MESSAGES: ClassVar = {
        Status.MISFIT: (
            "the model did not predict the last real episodes to within tolerance (see "
            "run.errors), so no maximum is confirmed. Run more episodes, enlarge the class, or "
            "see that reward is the simulator's own."
        ),
        Status.NOT_CONVERGED: (
            "the learner or the virtual return became NaN or infinite, which stopped the run. "
            "Lower the learning rate, or bound the policy's parameters with project."
        ),
        Status.NON_FINITE: (
            "a real action, reward or state was NaN or infinite, which stopped the run. The "
            "history so far is run.returns[:run.episodes]."
        ),
        Status.BUDGET_SPENT: "the episodes ended before the policy had settled. Run more.",
    }

    def __repr__(self) -> str:
        return summarize(self, "episodes", "steps", "returns")


_Result = TypeVar("_Result", Run, PolicyRun)


def warn_unless_ok(result: _Result) -> _Result:
    """Return `result`, after a warning if an eager run has failed."""
    judged = not is_traced(result) and int(result.status) != Status.UNREFINED
    if judged and (failure := result._failure()):
        warn(failure, RecoveryWarning)
    return result


register(Run, "rr.viol.Run")
