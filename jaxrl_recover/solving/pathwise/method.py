"""`Pathwise`: cycles of gradient ascent on a policy, a few updates at each step."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxrl_recover._flags import read_flags
from jaxrl_recover._jax import PyTree, branch, compiled, is_traced, loop, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, check_positive
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy, find_signature
from jaxrl_recover.numerics.arrays import cast_floats, is_float, same_shapes
from jaxrl_recover.solving.method import MethodState, Score, Unsuitable, nothing_to_solve
from jaxrl_recover.solving.pathwise.actor import ActorState, init_actor, update_actor
from jaxrl_recover.solving.pathwise.critic import (
    CriticState,
    draw_probe,
    init_critic,
    policy_critic,
    update_critic,
)
from jaxrl_recover.solving.pathwise.cycles import (
    CycleSchedule,
    TrainingBudget,
    choose_sizes,
    pretraining_schedule,
)
from jaxrl_recover.solving.pathwise.episodes import play
from jaxrl_recover.solving.pathwise.gradient_check import check_gradient, jumps_at_whole_numbers
from jaxrl_recover.solving.pathwise.gradients import (
    ActionGradients,
    GradientEstimator,
    difference_gradients,
    imitation_gradients,
    pathwise_gradients,
    zero_gradients,
)
from jaxrl_recover.solving.pathwise.policy import ActorPolicy
from jaxrl_recover.solving.pathwise.problem import TrainingProblem, TrainingSpec
from jaxrl_recover.solving.pathwise.progress import (
    CycleOutcome,
    PathwiseState,
    cycle_status,
    next_cycle,
    record_check,
)
from jaxrl_recover.solving.pathwise.rare import find_proposal
from jaxrl_recover.solving.pathwise.settings import (
    ActorUpdate,
    CriticUpdate,
    EpisodeSampling,
    GradientTest,
    Sizing,
)
from jaxrl_recover.solving.policy import Reader, count_entries
from jaxrl_recover.solving.swept import Call, batched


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
        sizing: The part that chooses the sizes of batches and the lengths of cycles.
        episodes: The part that decides where episodes start and end, and samples rare outcomes.
        actor: The part that clips the gradient, and rolls training back if it diverges.
        critic: The part that fits the estimate of Q.
        gradient_test: The part that tests the simulator's gradient.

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
    sizing: Sizing = dataclasses.field(default_factory=Sizing)
    episodes: EpisodeSampling = dataclasses.field(default_factory=EpisodeSampling)
    actor: ActorUpdate = dataclasses.field(default_factory=ActorUpdate)
    critic: CriticUpdate = dataclasses.field(default_factory=CriticUpdate)
    gradient_test: GradientTest = dataclasses.field(default_factory=GradientTest)

    def __post_init__(self) -> None:
        for name in ("width", "batch", "cycles", "budget"):
            if name in ("width", "cycles") or getattr(self, name) is not None:
                vars(self)[name] = as_count(name, getattr(self, name))
        for name in ("rate", "tolerance", "patience"):
            check_positive(name, getattr(self, name), finite=True)
            vars(self)[name] = float(getattr(self, name))
        as_dtype(self.dtype)
        for field in dataclasses.fields(Pathwise):
            kind, part = field.default_factory, getattr(self, field.name)
            if isinstance(kind, type) and not isinstance(part, kind):
                raise TypeError(
                    f"{field.name} must be made by dataclasses.replace(rr.Pathwise()."
                    f"{field.name}, ...), got {part!r:.200}"
                )

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Scale the network to random episodes, fit it to `start`, and test the gradient."""
        problem, budget = self._sized(sim)
        state, critic_state = _init_networks(key, problem, self.width)
        pilot_draws, pilot = state.draws, play(problem, state.actor, state.draws)
        if not (steps := np.asarray(pilot.running).sum(dtype=np.int32)):
            raise nothing_to_solve()
        proposal, search_steps = find_proposal(key, problem, pilot, budget.hard_limit)
        problem, steps = replace(problem, proposal=proposal), steps + np.int32(search_steps)

        updates = budget.probe_period
        schedule = pretraining_schedule(problem, updates, rate=0, exploration=1, scaling_rate=0.7)
        state = _train(problem, schedule, state, zero_gradients, updates)
        resumed = isinstance(start, ActorPolicy) and same_shapes(start.actor, state.actor)
        if isinstance(start, ActorPolicy) and resumed:
            state = state._replace(actor=jax.device_put(cast_floats(start.actor, problem.dtype)))
        elif start is not None:
            updates = min(self.sizing.imitation, budget.first_cycle // 2)
            schedule = pretraining_schedule(problem, updates, self.rate, 0.2, scaling_rate=0.05)
            imitate = partial(imitation_gradients, as_policy(start))
            state = _train(problem, schedule, state, imitate, updates)

        try:
            estimator: GradientEstimator = pathwise_gradients
            estimator(problem, state.actor, pilot_draws, pilot)
        except (ValueError, NotImplementedError):  # A callback, or a loop of no fixed length.
            estimator = zero_gradients
        check = check_gradient(problem, state.actor, state.draws, estimator)
        if problem.integers is not None and is_float(problem.signature.action):
            jumps = jumps_at_whole_numbers(problem, pilot)
            check = check._replace(jumps=check.jumps | jumps, wrong=check.wrong | jumps)
            steps += np.int32(3 * pilot.running.size)
        run = PathwiseState(
            spec=problem.spec,
            proposal=proposal,
            budget=budget,
            differentiable=estimator is pathwise_gradients,
            search_steps=jax.device_put(np.float32(search_steps)),
            actor_state=state,
            critic_state=critic_state._replace(steps=jax.device_put(steps)),
            schedule=schedule,
            cycle=jax.device_put(np.int32(resumed)),
            check=check,
            jumped_at_first=check.jumps,
            initial_actor=state.actor,
            previous_actor=state.actor,
        )
        run = next_cycle(problem, run, CycleOutcome(first=True))
        return MethodState(run, int(cycle_status(run).steps))

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Take up to 128 updates. At the end of a cycle, test the gradient again."""
        problem = TrainingProblem.of(sim, state.work.spec, state.work.proposal)
        begin = partial(next_cycle, problem, state.work, self._outcome(state.scores))
        run = _with_key(key, branch(cycle_status(state.work).ready, begin, lambda: state.work))
        differences = read_flags(run.schedule.by_differences)
        settings = (None if is_traced(differences) else bool(differences),)
        actor_state, critic_state = batched(Call(_train_rounds, settings, (sim, run)))
        trained = replace(run, actor_state=actor_state, critic_state=critic_state)

        def tested() -> PathwiseState:
            estimator = pathwise_gradients if run.differentiable else zero_gradients
            check = check_gradient(problem, actor_state.actor, actor_state.draws, estimator)
            return record_check(trained, check)

        finished = branch(cycle_status(trained).ready, tested, lambda: trained)
        return state._replace(work=finished, **cycle_status(finished)._asdict())

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the present actor, with its critic."""
        run, reader = state.work, Reader.of(sim, find_signature(sim, as_dtype(self.dtype)))
        actor = run.actor_state.actor
        critic = policy_critic(TrainingProblem.of(sim, run.spec), actor, run.critic_state)
        return [ActorPolicy(reader, sim.actions, sim.horizon, actor, critic)]

    def _sized(self, sim: Simulator) -> tuple[TrainingProblem, TrainingBudget]:
        """Return the problem to train on, with this method's settings, and its training budget."""
        if isinstance(sim.actions, Finite):
            raise Unsuitable("it needs a Box, a Ball or Integers, and Finite actions have no slope")
        dtype = as_dtype(self.dtype)
        entries = count_entries(sim, find_signature(sim, dtype))
        weights = (entries + self.width) * (sim.actions.dim + self.width)
        spec = dataclasses.replace(
            TrainingSpec.of(sim, dtype),
            episodes=self.episodes,
            actor=self.actor,
            critic=self.critic,
            gradient_test=self.gradient_test,
        )
        spec, budget = choose_sizes(
            sim, spec, self.sizing, weights, self.batch, self.budget, self.patience
        )
        return TrainingProblem.of(sim, spec), budget._replace(rate=self.rate, cycles=self.cycles)

    def _outcome(self, scores: Sequence[Score]) -> CycleOutcome:
        """Compare the last cycle's score with that of the cycle before it."""
        if len(scores) < 2:
            return CycleOutcome()
        last, gain = scores[-1], scores[-1].mean - scores[-2].mean
        # If the best policy is another's, the error of the lead over it says little here.
        noise = 2 * last.stderr * (abs(last.gain - gain) <= last.stderr)
        small = self.tolerance * abs(last.mean) + noise
        return CycleOutcome(False, abs(gain) <= small, gain < -small, -last.gain > abs(gain))


@compiled("width", level=0)
def _init_networks(
    key: jax.Array, problem: TrainingProblem, width: int
) -> tuple[ActorState, CriticState]:
    actor_key, critic_key = jax.random.split(key)
    state = init_actor(actor_key, problem, width)
    return state, init_critic(critic_key, problem, state.actor)


def _train_rounds(
    differences: bool | None, sim: Simulator, run: PathwiseState
) -> tuple[ActorState, CriticState]:
    """Train the actor for one step of the method, and fit the critic to a probe after each round.

    `differences` is the schedule's `by_differences`, or None if that is traced.
    """
    problem, schedule = TrainingProblem.of(sim, run.spec, run.proposal), run.schedule
    through_simulator = pathwise_gradients if run.differentiable else zero_gradients

    def estimator(*arguments: PyTree) -> ActionGradients:
        estimates = [partial(it, *arguments) for it in (difference_gradients, through_simulator)]
        if differences is None:
            return branch(schedule.by_differences, *estimates)
        return estimates[not differences]()

    def one_round(
        carry: tuple[int, ActorState, CriticState],
    ) -> tuple[int, ActorState, CriticState]:
        number, state, critic_state = carry
        state = _train(problem, schedule, state, estimator, run.budget.probe_period)
        probe = draw_probe(problem, state.draws)
        window = play(problem, state.actor, probe)
        critic_state, lookahead = update_critic(
            problem, schedule, state, critic_state, probe, window
        )
        state = state._replace(draws=state.draws._replace(lookahead=lookahead))
        return number + 1, state, critic_state

    # Counted beforehand, so that the host need not ask the device after each round.
    left = _rounds_left(run)
    rounds: Any = left if is_traced(left) else int(left)
    first = 0, run.actor_state, run.critic_state
    return loop(lambda carry: carry[0] < rounds, one_round, first)[1:]


@compiled(level=0)
def _rounds_left(run: PathwiseState) -> Int[Array, ""]:
    left = -((run.actor_state.updates - run.schedule.updates) // run.budget.probe_period)
    return jnp.minimum(left, run.budget.rounds)


def _train(
    problem: TrainingProblem,
    schedule: CycleSchedule,
    state: ActorState,
    estimator: GradientEstimator,
    updates: int,
) -> ActorState:
    """Update the actor so many times, each on a new batch of episodes."""

    def once(carry: tuple[int, ActorState]) -> tuple[int, ActorState]:
        number, state = carry
        window = play(problem, state.actor, state.draws)
        gradients = estimator(problem, state.actor, state.draws, window)
        return number + 1, update_actor(problem, schedule, state, window, gradients)

    return loop(lambda carry: carry[0] < updates, once, (0, state))[1]


def _with_key(key: jax.Array, run: PathwiseState) -> PathwiseState:
    draws = run.actor_state.draws._replace(key=jax.random.key_data(key))
    return replace(run, actor_state=run.actor_state._replace(draws=draws))
