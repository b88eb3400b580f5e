"""Whether a step has outcomes that are too rare for a batch, and so need importance sampling."""

import jax
import numpy as np

from jaxrl_recover.mdp.rare_outcomes import Situations, search_rare
from jaxrl_recover.numerics.arrays import host_generator, take
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.episodes import Window
from jaxrl_recover.solving.pathwise.problem import TrainingProblem


def find_proposal(
    key: jax.Array, problem: TrainingProblem, window: Window, budget: float
) -> tuple[Proposal | None, int]:
    """Search for rare outcomes at the states and actions of a window, with a share of the budget.

    Return a proposal if they need importance sampling, and the simulator steps that were taken.
    """
    sim, settings, facts = problem.sim, problem.spec.episodes, diagnose(problem.sim, problem.dtype)
    # An adapter's key may not fix its outcome.
    if facts.on_host or not facts.noisy or not settings.rare_share:
        return None, 0
    states, actions, running = jax.device_get((window.states, window.actions, window.running))
    live, rng = np.nonzero(running), host_generator(key)
    levels = live[0].astype(np.int32) * (sim.horizon is not None)
    actions = actions[live].astype(problem.signature.action.dtype)
    situations, limit = (
        Situations(levels, take(states, live), actions),
        settings.rare_share * budget,
    )
    rare = search_rare(rng, sim, problem.signature, situations, settings.rare_steps, limit)
    in_a_batch = rare.pool.weights @ (rare.importance > 0) * len(levels)
    if not 0 < in_a_batch < settings.rare_below:
        return None, rare.steps
    return Proposal.of(rng, rare, problem.dtype, settings.rare_keys), rare.steps
