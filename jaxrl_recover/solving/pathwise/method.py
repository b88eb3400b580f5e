"""`Pathwise`: cycles of gradient ascent on a policy, a few updates at each step."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._flags import read_flags
from jaxrl_recover._jax import PyTree, branch, compiled, is_traced, loop, meanwhile, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, check_positive
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy, find_signature
from jaxrl_recover.numerics.arrays import cast_floats, is_float, same_shapes
from jaxrl_recover.solving.method import MethodState, Score, Unsuitable, nothing_to_solve
from jaxrl_recover.solving.pathwise.continuity import examine, jumps_at_whole_numbers
from jaxrl_recover.solving.pathwise.critic import (
    CriticState,
    finished_critic,
    first_student,
    probe_of,
    study,
)
from jaxrl_recover.solving.pathwise.cycles import ROUND, preparation, sized
from jaxrl_recover.solving.pathwise.episodes import (
    EpisodeDraws,
    Shapes,
    TrainingProblem,
    Window,
    play,
)
from jaxrl_recover.solving.pathwise.gradients import (
    Pulls,
    by_differences,
    no_pulls,
    through_simulator,
    towards,
)
from jaxrl_recover.solving.pathwise.networks import Actor
from jaxrl_recover.solving.pathwise.policy import ActorPolicy
from jaxrl_recover.solving.pathwise.progress import Verdict, Work, next_cycle, status, with_findings
from jaxrl_recover.solving.pathwise.rare import propose
from jaxrl_recover.solving.pathwise.training import (
    Schedule,
    Trainee,
    first_trainee,
    update,
)
from jaxrl_recover.solving.policy import Reader, count_entries
from jaxrl_recover.solving.swept import Call, batched

_Pull = Callable[[TrainingProblem, Actor, EpisodeDraws, Window], Pulls]
_SEARCH_SHARE = 0.05  # Of a budget, for the search for rare outcomes.
_IMITATION = 128  # Updates towards a policy that was given.


@dataclasses.dataclass(frozen=True)
class Pathwise:
    """Gradient ascent on a policy through simulated episodes, for continuous actions of any size.

    It trains in cycles, each twice as long as the last, until one gains little. The simulator's
    gradient is tested against paired differences. If it is missing or wrong, those take its place.
    `init` runs on the host, and `step` is a pure function that runs under `jit` and `vmap`.

    Attributes:
        width: The units in each of the two hidden layers.
        batch: The episodes in an update, rounded down to a multiple of 12. None is 36 to 384.
        rate: The first cycle's learning rate. It halves whenever training diverges.
        cycles: The most cycles. The first has 256 updates, if the budget allows.
        tolerance: Training stops when a cycle gains less than this share of the value.
        patience: With no budget, training takes at most this many times a minute or two of work.
        budget: The most simulator steps that the method itself takes. `solve` sets it.
        dtype: float32 or float64. None is the simulator's.

    Examples:
        >>> problem = rr.envs.savings_goal()
        >>> result = rr.solve(key, problem.simulator, method=rr.Pathwise(cycles=2))
        >>> bool(problem.value(result.policy, key).mean > 1.02 * problem.optimal_return)
        True

    References:
        Alvo, Russo and Kanoria, "Neural Inventory Control in Networks via Hindsight
        Differentiable Policy Optimization" (2023).

        Suh, Simchowitz, Zhang and Tedrake, "Do Differentiable Simulators Give Better Policy
        Gradients?" (2022).
    """

    width: int = 32
    batch: int | None = None
    rate: float = 0.07
    cycles: int = 4
    tolerance: float = 1.5e-3
    patience: float = 1.0
    budget: int | None = None
    dtype: FloatType = None

    def __post_init__(self) -> None:
        for name in ("width", "batch", "cycles", "budget"):
            if name in ("width", "cycles") or getattr(self, name) is not None:
                vars(self)[name] = as_count(name, getattr(self, name))
        for name in ("rate", "tolerance", "patience"):
            check_positive(name, getattr(self, name), finite=True)
            vars(self)[name] = float(getattr(self, name))
        as_dtype(self.dtype)

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Scale the network to random episodes, fit it to `start`, and test the gradient."""
        if isinstance(sim.actions, Finite):
            raise Unsuitable("it needs a Box, a Ball or Integers, and Finite actions have no slope")
        dtype = as_dtype(self.dtype)
        entries = count_entries(sim, find_signature(sim, dtype))
        weights = (entries + self.width) * (sim.actions.dim + self.width)
        shapes, allowance = sized(
            sim, Shapes.of(sim, dtype), weights, self.batch, self.budget, self.patience
        )
        task, allowance = (
            TrainingProblem.of(sim, shapes),
            allowance._replace(rate=self.rate, cycles=self.cycles),
        )
        trainee, student = _first(key, task, self.width)
        schedule, batch = preparation(task, ROUND, rate=0, jitter=1, pace=0.7), trainee.batch
        steps = play(task, trainee.actor, batch)
        if not (taken := np.asarray(steps.running).sum(dtype=np.int32)):
            raise nothing_to_solve()
        proposal, searched = propose(key, task, steps, _SEARCH_SHARE * allowance.budget)
        task, taken = replace(task, proposal=proposal), taken + np.int32(searched)

        with meanwhile(partial(study, task, schedule, trainee, student, batch, steps)):
            trainee = _train(task, schedule, trainee, no_pulls, ROUND)
        resumed = isinstance(start, ActorPolicy) and same_shapes(start.actor, trainee.actor)
        if isinstance(start, ActorPolicy) and resumed:
            trainee = trainee._replace(actor=jax.device_put(cast_floats(start.actor, task.dtype)))
        elif start is not None:
            updates = min(_IMITATION, allowance.first // 2)
            schedule = preparation(task, updates, self.rate, jitter=0.2, pace=0.05)
            trainee = _train(task, schedule, trainee, partial(towards, as_policy(start)), updates)

        try:
            slopes: _Pull = through_simulator
            slopes(task, trainee.actor, batch, steps)
        except (ValueError, NotImplementedError):  # A callback, or a loop of no fixed length.
            slopes = no_pulls
        findings = examine(task, trainee.actor, trainee.batch, slopes)
        if task.integers is not None and is_float(task.signature.action):
            apart = jumps_at_whole_numbers(task, steps)
            findings = findings._replace(jumps=findings.jumps | apart, wrong=findings.wrong | apart)
            taken += np.int32(3 * steps.running.size)
        work = Work(
            shapes=shapes,
            proposal=proposal,
            allowance=allowance,
            differentiable=slopes is through_simulator,
            searched=jax.device_put(np.float32(searched)),
            trainee=trainee,
            student=student._replace(steps=jax.device_put(taken)),
            schedule=schedule,
            cycle=jax.device_put(np.int32(resumed)),
            findings=findings,
            jumped=findings.jumps,
            origin=trainee.actor,
            fallback=trainee.actor,
        )
        work = next_cycle(task, work, Verdict(first=True))
        return MethodState(work, int(status(work).steps))

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Take up to 128 updates. At the end of a cycle, test the gradient again."""
        task, verdict = (
            TrainingProblem.of(sim, state.work.shapes, state.work.proposal),
            self._verdict(state.scores),
        )
        begin = partial(next_cycle, task, state.work, verdict)
        work = _rekeyed(key, branch(status(state.work).ready, begin, lambda: state.work))
        slopes = through_simulator if work.differentiable else no_pulls
        differences = read_flags(work.schedule.by_differences)
        settings = (None if is_traced(differences) else bool(differences),)
        trainee, student = batched(Call(_train_rounds, settings, (sim, work)))
        trained = replace(work, trainee=trainee, student=student)

        def tested() -> Work:
            return with_findings(trained, examine(task, trainee.actor, trainee.batch, slopes))

        finished = branch(status(trained).ready, tested, lambda: trained)
        return state._replace(work=finished, **status(finished)._asdict())

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the present actor, with its critic."""
        work, reader = state.work, Reader.of(sim, find_signature(sim, as_dtype(self.dtype)))
        critic = finished_critic(
            TrainingProblem.of(sim, work.shapes), work.trainee.actor, work.student
        )
        return [ActorPolicy(reader, sim.actions, sim.horizon, work.trainee.actor, critic)]

    def _verdict(self, scores: Sequence[Score]) -> Verdict:
        if len(scores) < 2:
            return Verdict()
        last, gain = scores[-1], scores[-1].mean - scores[-2].mean
        # If the best policy is another's, the error of the lead over it says little here.
        noise = 2 * last.stderr * (abs(last.gain - gain) <= last.stderr)
        small = self.tolerance * abs(last.mean) + noise
        return Verdict(False, abs(gain) <= small, gain < -small, -last.gain > abs(gain))


@compiled("width", level=0)
def _first(key: jax.Array, task: TrainingProblem, width: int) -> tuple[Trainee, CriticState]:
    actor_key, critic_key = jax.random.split(key)
    trainee = first_trainee(actor_key, task, width)
    return trainee, first_student(critic_key, task, trainee.actor)


def _train_rounds(
    differences: bool | None, sim: Simulator, work: Work
) -> tuple[Trainee, CriticState]:
    """Train the actor, with a probe for the critic after each round. `differences` may be known."""
    task = TrainingProblem.of(sim, work.shapes, work.proposal)
    slopes = through_simulator if work.differentiable else no_pulls

    def pull(*arguments: PyTree) -> Pulls:
        estimates = [partial(it, *arguments) for it in (by_differences, slopes)]
        if differences is None:
            return branch(work.schedule.by_differences, *estimates)
        return estimates[not differences]()

    def train(carry: tuple[int, Trainee, CriticState]) -> tuple[int, Trainee, CriticState]:
        rounds, trainee, student = carry
        trainee = _train(task, work.schedule, trainee, pull, ROUND)
        probe = probe_of(task, trainee.batch)
        steps = play(task, trainee.actor, probe)
        student, lookahead = study(task, work.schedule, trainee, student, probe, steps)
        return (
            rounds + 1,
            trainee._replace(batch=trainee.batch._replace(lookahead=lookahead)),
            student,
        )

    # Counted beforehand, so that the host need not ask the device after each round.
    left = _rounds_left(work)
    rounds: Any = left if is_traced(left) else int(left)
    return loop(lambda it: it[0] < rounds, train, (0, work.trainee, work.student))[1:]


@compiled(level=0)
def _rounds_left(work: Work) -> jax.Array:
    left = -((work.trainee.updates - work.schedule.updates) // ROUND)
    return jnp.minimum(left, work.allowance.rounds)


def _train(
    task: TrainingProblem, schedule: Schedule, trainee: Trainee, pull: _Pull, updates: int
) -> Trainee:
    def once(carry: tuple[int, Trainee]) -> tuple[int, Trainee]:
        number, trainee = carry
        steps = play(task, trainee.actor, trainee.batch)
        pulls = pull(task, trainee.actor, trainee.batch, steps)
        return number + 1, update(task, schedule, trainee, steps, pulls)

    return loop(lambda it: it[0] < updates, once, (0, trainee))[1]


def _rekeyed(key: jax.Array, work: Work) -> Work:
    batch = work.trainee.batch._replace(key=jax.random.key_data(key))
    return replace(work, trainee=work.trainee._replace(batch=batch))
