"""All that a run carries, and how it passes from one cycle to the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.numerics.arrays import choose
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.actor import ActorState, for_estimator, restart_from
from jaxrl_recover.solving.pathwise.critic import CriticState
from jaxrl_recover.solving.pathwise.cycles import CycleSchedule, TrainingBudget, cycle_schedule
from jaxrl_recover.solving.pathwise.gradient_check import GradientCheck
from jaxrl_recover.solving.pathwise.networks import HARD, Actor
from jaxrl_recover.solving.pathwise.problem import TrainingProblem, TrainingSpec


@pytree
class PathwiseState:
    """The state of a run of `Pathwise`.

    Attributes:
        differentiable: JAX can differentiate the simulator.
        search_steps: The steps that sought rare outcomes, which come on top of the soft limit.
        check: What the tests of the gradient have found so far.
        jumped_at_first: The first test of the gradient found jumps.
        initial_actor: The actor with which training began.
        previous_actor: The actor with which this cycle began.
    """

    spec: TrainingSpec
    proposal: Proposal | None
    budget: TrainingBudget = static()
    differentiable: bool = static()
    search_steps: Float[Array, ""]
    actor_state: ActorState
    critic_state: CriticState
    schedule: CycleSchedule
    cycle: Int[Array, ""]
    check: GradientCheck
    jumped_at_first: Bool[Array, ""]
    initial_actor: Actor
    previous_actor: Actor

    @property
    def steps(self) -> Int[Array, ""]:
        """The simulator steps that the run has taken."""
        return self.actor_state.steps + self.critic_state.steps + self.check.steps


class CycleOutcome(NamedTuple):
    """How the policy of the cycle that has just ended compares with earlier ones.

    Attributes:
        first: No cycle has been run yet.
        stalled: The cycle changed the return too little to tell.
        worse: The cycle clearly lowered the return.
        trailing: The policy is further behind the best policy than the cycle gained.
    """

    first: Bool[Array, ""] | bool = False
    stalled: Bool[Array, ""] | bool = False
    worse: Bool[Array, ""] | bool = False
    trailing: Bool[Array, ""] | bool = False


class CycleStatus(NamedTuple):
    """The fields of `MethodState` that a run reports. It is `ready` when a cycle has ended."""

    ready: Bool[Array, ""]
    done: Bool[Array, ""]
    share: Float[Array, ""]
    steps: Int[Array, ""]
    doubt_flags: Int[Array, ""]


@compiled(level=0)
def next_cycle(
    problem: TrainingProblem, run: PathwiseState, outcome: CycleOutcome
) -> PathwiseState:
    """Begin the next cycle. One with no updates is the end.

    A gradient that leaves out jumps gets up to three cycles, since the jumps may not matter.
    Differences then start afresh.
    """
    (first, stalled, worse, trailing), (jumps, wrong, _) = map(jnp.asarray, outcome), run.check
    state, budget, cycle = run.actor_state, run.budget, run.cycle + jnp.where(first, 0, 1)
    budget = budget._replace(soft_limit=float(budget.soft_limit) + run.search_steps.astype(float))
    differences = run.schedule.by_differences  # Their cycles are twice as long, and one fewer.
    converged = (stalled | trailing & differences) & (cycle >= jnp.where(jumps | differences, 2, 3))
    converged |= cycle >= budget.cycles - differences.astype(jnp.int32)
    spent = run.steps.astype(float) > jnp.minimum(budget.soft_limit, float(budget.hard_limit)) / 3
    switch = (wrong | jumps & (converged | spent | (cycle >= 3))) & ~differences
    cycle, differences = jnp.where(switch & ~first, 0, cycle), switch | differences

    # Differences learn no softness, and a jump may lie on the very bound.
    softness = jnp.full_like(run.initial_actor.softness, jnp.where(jumps, HARD, -1.0))
    actor = choose(switch, run.initial_actor._replace(softness=softness), run.initial_actor)
    state = choose(switch | first, restart_from(state, actor), state)
    undo = worse & (cycle >= 2)
    schedule = cycle_schedule(
        problem, budget, cycle, differences, run.steps, state.draws.lookahead, stalled
    )
    rate_scale = state.rollback.rate_scale**0.5 / jnp.where(undo, 2, 1)
    state = state._replace(
        actor=choose(undo, run.previous_actor, state.actor),
        rollback=state.rollback._replace(rate_scale=rate_scale),
        draws=for_estimator(schedule, state.draws, schedule.exploration),
        updates=jnp.int32(0),
    )
    schedule = schedule._replace(
        updates=jnp.where(switch | first | ~converged, schedule.updates, 0)
    )
    return replace(
        run, actor_state=state, schedule=schedule, cycle=cycle, previous_actor=state.actor
    )


@compiled(level=0)
def record_check(run: PathwiseState, new: GradientCheck) -> PathwiseState:
    """Take in a later test of the gradient.

    A trained actor may sit where every slope is zero, so only its jumps count. One that is
    unstable may seem to have jumps, so they count only until the next test.
    """
    old = run.check
    jumps = run.jumped_at_first | new.jumps | (old.jumps & run.schedule.by_differences)
    return replace(run, check=GradientCheck(jumps, old.wrong, old.steps + new.steps))


@compiled(level=0)
def cycle_status(run: PathwiseState) -> CycleStatus:
    """Return how far the run has come, and its doubts."""
    schedule, updates = run.schedule, run.actor_state.updates
    training, done = updates < schedule.updates, schedule.updates == 0
    length = 2 ** run.cycle.astype(jnp.float32) * (1 + updates / jnp.maximum(schedule.updates, 1))
    share = (length - 1) / (2**run.budget.cycles - 1)
    short_sighted = run.critic_state.lasting_effect > run.spec.critic.effect_doubt
    short_sighted &= run.actor_state.draws.lookahead >= schedule.longest_lookahead
    doubts = jnp.where(run.check.jumps, int(Doubt.JUMPS), 0)
    doubts |= jnp.where(short_sighted, int(Doubt.SHORT_SIGHTED), 0)
    return CycleStatus(~training & ~done, done, share, run.steps, doubts)
