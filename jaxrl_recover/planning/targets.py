"""`epsilon` and `gap`: how many labels to try next, and when to stop."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.actions import Unbounded
from jaxrl_recover.inputs import as_count, check_finite, check_positive
from jaxrl_recover.planning.accuracy import bound_q_error, bound_suboptimality
from jaxrl_recover.planning.policy import stack_by_family
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.settings import MAX_LEVEL_STEPS, Settings
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.status import Status, is_ok
from jaxrl_recover.tracing import is_traced, replace

_DEFAULT_BUDGET_A_LEVEL = 2_000_000
_PATIENCE = 3  # Rounds.


class Target(NamedTuple):
    name: str  # "epsilon" or "gap"
    value: float
    budget: int  # Labels, over all levels and rounds.

    @property
    def allowed_error(self) -> float:
        return self.value / 4 if self.name == "gap" else self.value


def make_target(
    sim: Simulator, samples: Any, method: str, epsilon: Any, gap: Any, budget: Any
) -> Target | None:
    given = {"samples": samples, "epsilon": epsilon, "gap": gap}
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise ValueError(f"give one of samples, epsilon and gap, got {' and '.join(names)}")
    if epsilon is None and gap is None:
        if budget is not None:
            raise ValueError("budget limits a run with epsilon or gap; give one of them")
        return None
    name, value = names[0], given[names[0]]
    check_positive(name, value)
    check_finite(name, value)
    if is_traced(value):
        raise TypeError(f"{name} is driven from the host, so it cannot run under jit or vmap")
    if method != "auto":
        raise ValueError(f'{name} needs standard errors, so method must be "auto", got {method!r}')
    if name == "gap" and isinstance(sim.actions, Unbounded):
        raise ValueError("gap bounds the Q error over all actions, so they cannot be Unbounded")
    if budget is None:
        budget = min(_DEFAULT_BUDGET_A_LEVEL * sim.horizon, MAX_LEVEL_STEPS)
    return Target(name, float(value), as_count("budget", budget, minimum=sim.horizon))


def first_samples(target: Target, sim: Simulator, settings: Settings) -> int:
    count = max(settings.samples)
    if sim.stochastic:
        # Sizes are powers of two, so that runs share their compiled programs.
        parameters = max(family.dimension(sim.dim) for family in settings.families)
        count = 2 ** math.ceil(math.log2(8 * parameters + 64))
    return min(count, target.budget // sim.horizon)


def assess(key: jax.Array, target: Target, plan: Plan) -> Plan:
    """The plan with its error estimate, and with the steps that the estimate took."""
    policy = plan.policy
    if not policy.sim.stochastic:
        return replace(plan, error_estimate=jnp.where(plan.ok, 0, jnp.inf).astype(policy.dtype))
    stacks = stack_by_family([fit.uncertainty for fit in plan.fits], policy.schedule)
    bound = bound_q_error if target.name == "gap" else bound_suboptimality
    error, steps = bound(key, policy, stacks)
    return replace(plan, error_estimate=error, level_steps=plan.level_steps + steps)


def next_samples(
    target: Target, plan: Plan, settings: Settings, rounds: int
) -> tuple[Plan, int | None]:
    """The plan, marked if the budget ends here, and the labels a level for any further round."""
    count, excess = max(settings.samples), _excess(target, plan)
    if (plan.ok and excess <= 1) or _is_hopeless(plan, excess, rounds):
        return plan, None
    # A Q error falls as n^-1/2, and the suboptimality about as its square.
    needed = 1.1 * excess**2 if target.name == "gap" else excess
    largest = 16 if target.name == "gap" else 8
    growth = 2 ** math.ceil(math.log2(np.clip(needed, 2, largest))) if excess < math.inf else 4
    left = (target.budget - int(plan.queries)) // len(plan.fits)
    if (affordable := min(left, settings.max_samples // 2)) > count:
        return plan, min(growth * count, affordable)
    status = jnp.where(is_ok(plan.status), jnp.int32(Status.BUDGET_SPENT), plan.status)
    return replace(plan, status=status), None


def _is_hopeless(plan: Plan, excess: float, rounds: int) -> bool:
    """More labels cure an unlucky search or a noisy fit, but not a family that is too small."""

    def some_level(*statuses: Status) -> bool:
        return bool(np.isin(plan.status, statuses).any())

    if some_level(Status.NON_FINITE, Status.BAD_SIMULATOR):
        return True
    if not plan.policy.sim.stochastic:
        return rounds >= _PATIENCE
    if some_level(Status.UNBOUNDED, Status.UNDERDETERMINED):
        return rounds >= 2 * _PATIENCE
    return some_level(Status.MISFIT) and excess <= 1 and rounds > _PATIENCE


def _excess(target: Target, plan: Plan) -> float:
    error = float(np.asarray(plan.error_estimate))
    return math.inf if math.isnan(error) else error / target.allowed_error
