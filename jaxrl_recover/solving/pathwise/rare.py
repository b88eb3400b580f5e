"""Whether a step has outcomes that are too rare for a batch, and so need importance sampling."""

import jax
import numpy as np

from jaxrl_recover.mdp.rare_outcomes import Situations, search_rare
from jaxrl_recover.numerics.arrays import host_generator, take
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.episodes import TrainingProblem, Window

_SEARCH_STEPS, _KEYS = 2**21, 2**12
_OFTEN = 8  # Outcomes in a batch, from which plain draws serve as well.


def propose(
    key: jax.Array, task: TrainingProblem, steps: Window, most: float
) -> tuple[Proposal | None, int]:
    """Search at the states and actions of `steps`. Also return the steps taken, at most `most`."""
    facts = diagnose(task.sim, task.dtype)
    if facts.on_host or not facts.noisy:  # An adapter's key may not fix its outcome.
        return None, 0
    states, actions, running = jax.device_get((steps.states, steps.actions, steps.running))
    live, rng = np.nonzero(running), host_generator(key)
    levels = live[0].astype(np.int32) * (task.sim.horizon is not None)
    actions = actions[live].astype(task.signature.action.dtype)
    situations = Situations(levels, take(states, live), actions)
    rare = search_rare(rng, task.sim, task.signature, situations, _SEARCH_STEPS, most)
    wanted = 0 < rare.pool.weights @ (rare.importance > 0) * len(levels) < _OFTEN
    return Proposal.of(rng, rare, task.dtype, _KEYS) if wanted else None, rare.steps
