"""Which methods `solve` tries. This is the one place that knows which suits what."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxrl_recover.actions import Finite, Integers, Unbounded
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.solving.backward.method import Backward
from jaxrl_recover.solving.concavity import seems_concave, why_no_concave_bound
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.method import Method
from jaxrl_recover.solving.pathwise.method import Pathwise
from jaxrl_recover.solving.tabular.method import Tabular

# `Backward` tries actions all over their set, which takes seconds only up to these sizes.
_FEW_ENTRIES, _FEW_INTEGERS = 3, 64
_TRIAL = 0.3  # The patience of `Pathwise` when `Backward` is sure to follow.
_TRIED_ENTRIES = 60  # Beyond them, the most entries times levels for which it is a second opinion.


class Choice(NamedTuple):
    """A later method is tried if an earlier one is unsuitable or in doubt, or if both contest."""

    methods: Sequence[Method]
    contestants: int = 1
    steps: int = 0  # That the choice took.


def choose(key: jax.Array, sim: Simulator, facts: Facts, budget: int | None) -> Choice:
    actions = sim.actions
    gradients: list[Method] = [Pathwise(), Backward()]
    if isinstance(actions, Finite):
        return Choice([Tabular(), Backward()])
    if isinstance(actions, Integers):
        if actions.size <= _FEW_INTEGERS:
            return Choice([Tabular(), Backward(), Pathwise()])
        return Choice([Tabular(), *gradients[: 1 + (actions.size <= 4 * _FEW_INTEGERS)]])
    if isinstance(actions, Unbounded):
        return Choice([Pathwise()])
    if sim.average or actions.dim > _FEW_ENTRIES:
        short = sim.horizon is not None and actions.dim * sim.horizon <= _TRIED_ENTRIES
        return Choice(gradients[: 1 + short])
    if facts.on_host:  # Without gradients, `Backward` needs far fewer steps.
        return Choice([Backward(), Pathwise()])
    # Gradient ascent finds the best policy of a concave problem, and may miss any other's.
    if sim.concave and not why_no_concave_bound(sim, facts):  # `solve` has tested the claim.
        return Choice(gradients)
    concave, steps = seems_concave(key, sim, facts.signature, budget and budget // 50)
    if concave:
        return Choice(gradients, 1, steps)
    return Choice([Pathwise(patience=_TRIAL), Backward()], 2, steps)
