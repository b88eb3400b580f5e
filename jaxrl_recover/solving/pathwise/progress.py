"""All that a run carries, and how it passes from one cycle to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.numerics.arrays import choose
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.importance import Proposal
from jaxrl_recover.solving.pathwise.continuity import GradientCheck
from jaxrl_recover.solving.pathwise.critic import CriticState
from jaxrl_recover.solving.pathwise.cycles import Allowance, schedule_of
from jaxrl_recover.solving.pathwise.episodes import Shapes, TrainingProblem
from jaxrl_recover.solving.pathwise.networks import HARD, Actor
from jaxrl_recover.solving.pathwise.training import Schedule, Trainee, grouped, restarted

_REMEMBERED = 0.2  # The share of a shift's effect that may outlast the longest lookahead.


@pytree
class Work:
    shapes: Shapes
    proposal: Proposal | None
    allowance: Allowance = static()
    differentiable: bool = static()
    searched: jax.Array  # Steps that sought rare outcomes. They come on top of the allowance's.
    trainee: Trainee
    student: CriticState
    schedule: Schedule
    cycle: jax.Array
    findings: GradientCheck
    jumped: jax.Array  # In the first test of the gradient.
    origin: Actor  # Where training began.
    fallback: Actor  # Where this cycle began.

    @property
    def steps(self) -> jax.Array:
        return self.trainee.steps + self.student.steps + self.findings.steps


class Verdict(NamedTuple):
    """On the cycle that has just ended."""

    first: jax.Array | bool = False  # There was none.
    settled: jax.Array | bool = False
    worse: jax.Array | bool = False
    trailing: jax.Array | bool = False  # It is further behind the best policy than it gained.


class CycleStatus(NamedTuple):
    ready: jax.Array  # The cycle has ended.
    done: jax.Array  # There is no further cycle.
    share: jax.Array
    steps: jax.Array
    doubt_flags: jax.Array


@compiled(level=0)
def next_cycle(task: TrainingProblem, work: Work, verdict: Verdict) -> Work:
    """Begin the next cycle. One with no updates is the end.

    A gradient that leaves out jumps gets up to three cycles, since the jumps may not matter.
    Differences then start afresh.
    """
    (first, stalled, worse, trailing), (jumps, wrong, _) = map(jnp.asarray, verdict), work.findings
    trainee, allowance, cycle = work.trainee, work.allowance, work.cycle + jnp.where(first, 0, 1)
    allowance = allowance._replace(steps=float(allowance.steps) + work.searched.astype(float))
    differing = work.schedule.by_differences  # Its cycles are twice as long, and one fewer.
    settled = (stalled | trailing & differing) & (cycle >= jnp.where(jumps | differing, 2, 3))
    settled |= cycle >= allowance.cycles - differing.astype(jnp.int32)
    spent = work.steps.astype(float) > jnp.minimum(allowance.steps, float(allowance.budget)) / 3
    switch = (wrong | jumps & (settled | spent | (cycle >= 3))) & ~differing
    cycle, differences = jnp.where(switch & ~first, 0, cycle), switch | differing

    # Differences learn no softness, and a jump may lie on the very bound.
    softness = jnp.full_like(work.origin.softness, jnp.where(jumps, HARD, -1.0))
    actor = choose(switch, work.origin._replace(softness=softness), work.origin)
    trainee = choose(switch | first, restarted(trainee, actor), trainee)
    back = worse & (cycle >= 2)
    arguments = cycle, differences, work.steps, trainee.batch.lookahead, stalled
    schedule = schedule_of(task, allowance, *arguments)
    trainee = trainee._replace(
        actor=choose(back, work.fallback, trainee.actor),
        guard=trainee.guard._replace(caution=trainee.guard.caution**0.5 / jnp.where(back, 2, 1)),
        batch=grouped(schedule, trainee.batch, schedule.jitter),
        updates=jnp.int32(0),
    )
    schedule = schedule._replace(updates=jnp.where(switch | first | ~settled, schedule.updates, 0))
    return replace(work, trainee=trainee, schedule=schedule, cycle=cycle, fallback=trainee.actor)


@compiled(level=0)
def with_findings(work: Work, new: GradientCheck) -> Work:
    """Take in a later test of the gradient.

    A trained actor may sit where every slope is zero, so only its jumps count. One that is
    unstable may seem to have some, so they count only until the next test.
    """
    old = work.findings
    jumps = work.jumped | new.jumps | (old.jumps & work.schedule.by_differences)
    return replace(work, findings=GradientCheck(jumps, old.wrong, old.steps + new.steps))


@compiled(level=0)
def status(work: Work) -> CycleStatus:
    schedule, trainee = work.schedule, work.trainee
    training, done = trainee.updates < schedule.updates, schedule.updates == 0
    length = (
        2 ** work.cycle.astype(jnp.float32)
        * (1 + trainee.updates / jnp.maximum(schedule.updates, 1))
        - 1
    )
    short = (work.student.memory > _REMEMBERED) & (trainee.batch.lookahead >= schedule.longest)
    doubts = jnp.where(work.findings.jumps, int(Doubt.JUMPS), 0)
    doubts |= jnp.where(short, int(Doubt.SHORT_SIGHTED), 0)
    share = length / (2**work.allowance.cycles - 1)
    return CycleStatus(~training & ~done, done, share, work.steps, doubts)
