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
from jaxrl_recover.solving.settings import DriverSettings
from jaxrl_recover.solving.tabular.method import Tabular

_DEFAULTS = DriverSettings()


class Choice(NamedTuple):
    """The methods to try, in order. A later one runs if an earlier one is unsuitable or in doubt.

    Attributes:
        always_tried: This many of the first methods all run, however well one of them ends.
        steps: The simulator steps that the choice took.
    """

    methods: Sequence[Method]
    always_tried: int = 1
    steps: int = 0


def choose(
    key: jax.Array,
    sim: Simulator,
    facts: Facts,
    budget: int | None,
    settings: DriverSettings = _DEFAULTS,
) -> Choice:
    """Return the methods that suit the simulator's actions, horizon and concavity."""
    actions = sim.actions
    if isinstance(actions, Finite):
        return Choice([Tabular(), Backward()])
    if isinstance(actions, Integers):
        if actions.size <= settings.few_integers:
            return Choice([Tabular(), Backward(), Pathwise()])
        if actions.size <= 4 * settings.few_integers:
            return Choice([Tabular(), Pathwise(), Backward()])
        return Choice([Tabular(), Pathwise()])
    if isinstance(actions, Unbounded):
        return Choice([Pathwise()])
    if sim.average or actions.dim > settings.few_action_entries:
        is_small = sim.horizon is not None and actions.dim * sim.horizon <= settings.fallback_size
        return Choice([Pathwise(), Backward()] if is_small else [Pathwise()])
    if facts.on_host:  # Without gradients, `Backward` needs far fewer steps.
        return Choice([Backward(), Pathwise()])
    # Gradient ascent finds the best policy of a concave problem, and may miss any other's.
    if sim.concave and not why_no_concave_bound(sim, facts):  # `solve` has tested the claim.
        return Choice([Pathwise(), Backward()])
    concave, steps = seems_concave(key, sim, facts.signature, budget and budget // 50)
    if concave:
        return Choice([Pathwise(), Backward()], 1, steps)
    return Choice([Pathwise(patience=settings.trial_patience), Backward()], 2, steps)
