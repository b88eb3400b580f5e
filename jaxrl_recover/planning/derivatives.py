"""How a plan moves with its simulator's parameters.

The backward pass is run again on the same random draws, with each level's fit and each argmax
followed from its known answer.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxrl_recover._jax import Anew, PyTree, compiled, is_eager, replace, reversible
from jaxrl_recover.mdp.simulator import Simulator, find_signature
from jaxrl_recover.mdp.snapshot import calls
from jaxrl_recover.mdp.traced import Lift, traced
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.implicit import require, undefined
from jaxrl_recover.planning.backward import level_samples, set_level
from jaxrl_recover.planning.jumps import dynamics, has_jump
from jaxrl_recover.planning.labels import LevelFlags
from jaxrl_recover.planning.policy import stack_by_family
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.settings import PlanSettings
from jaxrl_recover.planning.validation import replay_value
from jaxrl_recover.recovery.derivatives import follow_fit
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.heads import unheaded

_JUMPS = (
    "A random outcome jumps as a parameter changes, as bernoulli(key, p) does with p. A derivative "
    "holds the draws fixed, and would miss that. Make the outcome continuous, return its "
    "expectation, or take finite differences."
)


def with_closures_as_leaves(sim: Simulator, dtype: np.dtype) -> Simulator:
    """Return a snapshot whose leaves hold the traced values that its functions close over."""
    if is_eager():
        return sim
    lifted = {
        name: traced(name, partial(function), *arguments, lift=Lift.ARRAYS)
        for name, (function, arguments) in calls(sim, find_signature(sim, dtype)).items()
        if isinstance(getattr(function, "func", None), Anew)
    }
    return replace(sim, **lifted)


@compiled("settings")
def follow_plan(
    plan: Plan, sim: Simulator, level_key: Array, validation_key: Array, settings: PlanSettings
) -> Plan:
    """Return the plan, which holds no simulator, as a function of the leaves of `sim`."""
    policy, schedule = replace(plan.policy, sim=sim), settings.schedule
    stacks = stack_by_family([replace(fit, model=None) for fit in plan.fits], schedule)
    known = [replace(it, model=model) for it, model in zip(stacks, policy.models, strict=True)]
    record = LevelFlags(*[jnp.ones(sim.horizon, bool)] * len(LevelFlags._fields))

    @jax.checkpoint  # Otherwise a gradient would hold every level's episodes at once.
    def level(models: PyTree, h: Array) -> tuple[PyTree, PyTree]:
        def under(index: int) -> tuple[PyTree, PyTree]:
            later = replace(policy, models=models)
            x, labels, witness = level_samples(level_key, later, h, record, settings, index)
            fit = follow_fit(settings.families[index], take(known[index], h), x, labels.values)
            stack = set_level(models[index], h, fit.model)
            return (*models[:index], stack, *models[index + 1 :]), (fit.residual, witness)

        return policy.for_level(h, under)

    with reversible():
        levels = jnp.arange(sim.horizon, dtype=jnp.int32)
        models, (residuals, witnesses) = jax.lax.scan(level, policy.models, levels, reverse=True)
        value, predicted = replay_value(
            validation_key, replace(policy, models=models), record, settings
        )
    errors = undefined([fit.uncertainty for fit in plan.fits], models)
    fits = tuple(
        unheaded(Fit(take(models[index], h), fit.status, residuals[h], fit.queries, errors[h]))
        for h, (index, fit) in enumerate(zip(schedule, plan.fits, strict=True))
    )
    policy = replace(plan.policy, models=models)
    return replace(
        plan, policy=policy, fits=fits, witnesses=witnesses, value=value, predicted=predicted
    )


def has_derivative(plan: Plan, sim: Simulator, moving: Simulator) -> Bool[Array, ""]:
    """Return whether the plan has a derivative in the leaves that `moving` marks.

    If it is known already to have none, this raises `RecoveryError`.
    """
    if sim.sequential:
        raise TypeError("a sequential simulator's episodes cannot be replayed for a derivative")
    plan = replace(plan, policy=replace(plan.policy, sim=sim))
    sound = require(plan.ok, lambda: describe_failure(plan))
    marks = tuple(jax.tree.leaves(dynamics(moving)))
    if any(marks if sim.stochastic else jax.tree.leaves(moving.reset)):
        sound &= require(~has_jump(sim, marks, plan.policy.dtype), lambda: _JUMPS)
    return sound
