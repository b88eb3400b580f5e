"""The result of ViOL on an RL problem."""

from typing import Any, ClassVar

import jax

from jaxrl_recover.status import Status
from jaxrl_recover.tracing import pytree
from jaxrl_recover.viol.policy import GaussianPolicy
from jaxrl_recover.viol.run import Judged


@pytree
class PolicyRun(Judged):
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
    """

    policy: GaussianPolicy
    psis: Any
    returns: jax.Array
    errors: jax.Array
    episodes: jax.Array
    steps: jax.Array
    status: jax.Array
    weights: jax.Array | None = None
    theta: Any = None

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
        return self._summary("episodes", "steps", "returns")
