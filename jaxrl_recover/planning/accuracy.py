"""`epsilon` and `gap`: a noisy plan's estimate of its own error, and how many labels to try next.

Each level's fit holds draws of how its parameters might have come out. Taking one draw a level
as the truth gives one value of the error, and the estimate is a high quantile of those.
"""

import math
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._device import memory_limit
from jaxrl_recover._jax import PyTree, compiled, is_traced, replace
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.inputs import as_count, check_finite, check_positive
from jaxrl_recover.mdp.noise import reads_first
from jaxrl_recover.mdp.rare_outcomes import Situations, search_rare
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin_at_reset,
    discount_over,
    map_states,
    permitted,
    random_actions,
)
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, State, find_signature
from jaxrl_recover.mdp.traced import Trace
from jaxrl_recover.numerics.arrays import (
    as_plain_array,
    choose,
    flatten_floats,
    host_generator,
    nonzero,
    take,
)
from jaxrl_recover.planning.policy import GreedyPolicy, stack_by_family
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.settings import MAX_LEVEL_STEPS, AccuracyTuning, PlanSettings
from jaxrl_recover.recovery.family import Model
from jaxrl_recover.recovery.noise import Uncertainty, draw_effects
from jaxrl_recover.recovery.search import Options
from jaxrl_recover.status import Status, is_ok
from jaxrl_recover.storage.identity import fingerprint

_DEFAULT_BUDGET_A_LEVEL = 2_000_000
_WORKING_COPIES = 2  # A round leaves its fit as much memory again as its samples take.

_Uncertainties = tuple[Uncertainty, ...]
"""For each family, the uncertainty of every level."""


class AccuracyTarget(NamedTuple):
    """The accuracy that a plan is asked for."""

    name: str  # "epsilon" or "gap"
    value: float
    budget: int  # The most labels, over all levels and rounds.

    @property
    def allowed_error(self) -> float:
        return self.value / 4 if self.name == "gap" else self.value


def make_target(
    sim: Simulator,
    samples: int | None,
    method: str,
    epsilon: float | None,
    gap: float | None,
    budget: int | None,
) -> AccuracyTarget | None:
    """Check the arguments of `plan`, and return the target that they set, if any."""
    given = {"samples": samples, "epsilon": epsilon, "gap": gap}
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise ValueError(f"give one of samples, epsilon and gap, got {' and '.join(names)}")
    if (value := gap if epsilon is None else epsilon) is None:
        if budget is not None:
            raise ValueError("budget limits a run with epsilon or gap; give one of them")
        return None
    name = names[0]
    check_positive(name, value)
    check_finite(name, value)
    if is_traced(value):
        raise TypeError(f"{name} is driven from the host, so it cannot run under jit or vmap")
    if not Options(method).refines:
        raise ValueError(
            f'{name} needs standard errors, so method must be "auto" or "tensor", got {method!r}'
        )
    if name == "gap" and isinstance(sim.actions, Unbounded):
        raise ValueError("gap bounds the Q error over all actions, so they cannot be Unbounded")
    if budget is None:
        budget = min(_DEFAULT_BUDGET_A_LEVEL * sim.horizon, MAX_LEVEL_STEPS)
    return AccuracyTarget(name, float(value), as_count("budget", budget, minimum=sim.horizon))


def first_samples(target: AccuracyTarget, sim: Simulator, settings: PlanSettings) -> int:
    """Return the labels a level for the first round."""
    count = max(settings.samples)
    if sim.stochastic:
        # Sizes are powers of two, so that runs share their compiled programs.
        parameters = max(family.dimension(sim.dim) for family in settings.families)
        count = 2 ** math.ceil(math.log2(8 * parameters + 64))
    return min(count, target.budget // sim.horizon)


def estimate_error(key: Array, target: AccuracyTarget, plan: Plan, tuning: AccuracyTuning) -> Plan:
    """Return the plan with its error estimate, and with the steps that the estimate took."""
    policy = plan.policy
    if not policy.sim.stochastic:
        return replace(plan, error_estimate=jnp.where(plan.ok, 0, jnp.inf).astype(policy.dtype))
    stacks = cast(
        _Uncertainties, stack_by_family([it.uncertainty for it in plan.fits], policy.schedule)
    )
    bound = _bound_q_error if target.name == "gap" else _bound_suboptimality
    error, steps = bound(key, policy, stacks, tuning)
    return replace(plan, error_estimate=error, level_steps=plan.level_steps + steps)


class RareOutcomes(NamedTuple):
    """The chance and the stake of each kind of rare outcome, and the steps that found them."""

    kinds: tuple[tuple[float, float], ...] = ()
    steps: int = 0

    def allow_for(self, plan: Plan, samples: int, tuning: AccuracyTuning) -> Plan:
        """Raise the error estimate to what outcomes that so few labels may miss could cost."""
        if not self.steps:
            return plan
        assert plan.error_estimate is not None
        least = tuning.rare_occurrences
        stakes = [stake for chance, stake in self.kinds if samples * chance < least]
        error = jnp.maximum(plan.error_estimate, len(plan.fits) * max(stakes, default=0))
        steps = plan.level_check_steps + self.steps // len(plan.fits)
        return replace(plan, error_estimate=error, level_check_steps=steps)


def find_rare_outcomes(
    key: Array, sim: Simulator, dtype: np.dtype, tuning: AccuracyTuning
) -> RareOutcomes:
    """Search random episodes for rare outcomes, of which labels that miss them show no sign."""
    signature = find_signature(sim, dtype)
    arguments = jax.eval_shape(jax.random.key, 0), LEVEL, signature.state, signature.action
    if not (sim.stochastic and reads_first(sim.step, *arguments)):
        return RareOutcomes()
    if fingerprint(Trace.of(sim.step, (arguments, {})).jaxpr).calls_host:
        return RareOutcomes()  # An adapter's key may not fix its outcome.
    running, pairs = jax.device_get(_random_pairs(key, sim, dtype, tuning.search_episodes))
    live = np.nonzero(running)
    situations = Situations(live[0].astype(np.int32), *take(pairs, live))
    rare = search_rare(
        host_generator(key), sim, signature, situations, tuning.search_steps, math.inf
    )
    return RareOutcomes(rare.kinds, rare.steps + len(live[0]))


@compiled("dtype", "count", level=0)
def _random_pairs(
    key: Array, sim: Simulator, dtype: np.dtype, count: int
) -> tuple[Bool[Array, "horizon count"], tuple[State, Shaped[Array, "horizon count *action"]]]:
    """Play `count` random episodes. Return where each is running, and its states and actions."""
    signature = find_signature(sim, dtype)
    reset_key, step_key, choice_key = jax.random.split(key, 3)

    def level(episodes: Episodes, h: Array) -> tuple[Episodes, PyTree]:
        drawn = random_actions(jax.random.fold_in(choice_key, h), sim, signature, count)
        actions = permitted(sim, h, episodes.states, drawn)
        seen = episodes.running, (jax.tree.map(as_plain_array, episodes.states), actions)
        return advance(step_key, sim, signature, h, episodes, actions), seen

    start = begin_at_reset(reset_key, sim, signature, count)
    return jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]


def next_samples(
    target: AccuracyTarget, plan: Plan, settings: PlanSettings, rounds: int
) -> tuple[Plan, int | None]:
    """Return the plan, marked if the budget is spent, and the labels a level of any next round."""
    count, excess = max(settings.samples), _excess(target, plan)
    patience = settings.tuning.accuracy.patience
    if (plan.ok and excess <= 1) or _is_hopeless(plan, excess, rounds, patience):
        return plan, None
    # A Q error falls as n^-1/2, and the suboptimality about as its square.
    needed = 1.1 * excess**2 if target.name == "gap" else excess
    largest = 16 if target.name == "gap" else 8
    growth = 2 ** math.ceil(math.log2(np.clip(needed, 2, largest))) if excess < math.inf else 4
    left = (target.budget - int(plan.queries)) // len(plan.fits)
    each = settings.label_bytes(plan.policy.sim, find_signature(plan.policy.sim, settings.dtype))
    fitting = memory_limit() // (_WORKING_COPIES * each)
    if (affordable := min(left, settings.max_samples // 2, fitting)) > count:
        return plan, min(growth * count, affordable)
    status = jnp.where(is_ok(plan.status), jnp.int32(Status.BUDGET_SPENT), plan.status)
    return replace(plan, status=status), None


def _is_hopeless(plan: Plan, excess: float, rounds: int, patience: int) -> bool:
    """Return whether more labels cannot help, as when the family is too small."""

    def some_level(*statuses: Status) -> bool:
        return bool(np.isin(plan.status, statuses).any())

    if some_level(Status.NON_FINITE, Status.BAD_SIMULATOR):
        return True
    if not plan.policy.sim.stochastic:
        return rounds >= patience
    if some_level(Status.UNBOUNDED, Status.UNDERDETERMINED):
        return rounds >= 2 * patience
    return some_level(Status.MISFIT) and excess <= 1 and rounds > patience


def _excess(target: AccuracyTarget, plan: Plan) -> float:
    """Return the estimated error as a multiple of the error that the target allows."""
    error = float(np.asarray(plan.error_estimate))
    return math.inf if math.isnan(error) else error / target.allowed_error


@compiled("tuning")
def _bound_suboptimality(
    key: Array, policy: GreedyPolicy, stacks: _Uncertainties, tuning: AccuracyTuning
) -> tuple[Float[Array, ""], Int[Array, " horizon"]]:
    """Return a bound on the policy's suboptimality, and the simulator steps on each level.

    By the performance difference lemma, it is what a draw's best actions gain over the policy's.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)
    floors = policy.by_level([stack.floor for stack in stacks])

    def under_draw(draw: Array) -> tuple[Array, Array]:
        reset_key, step_key, other_key = jax.random.split(jax.random.fold_in(key, draw), 3)
        models = map(partial(_perturbed, draw), policy.models, stacks)
        truth = replace(policy, models=tuple(models))
        # Under one vmap, the argmax is compiled once.
        both = jax.tree.map(lambda *pair: jnp.stack(pair), truth.models, policy.models)

        def level(episodes: Episodes, h: Array) -> tuple[Episodes, tuple[Array, ...]]:
            others = random_actions(
                jax.random.fold_in(other_key, h), sim, signature, tuning.regret_actions
            )

            def gain(state: State) -> tuple[Array, Array]:
                found = jax.vmap(lambda it: replace(policy, models=it).maximize(h, state))(both)
                best = take(found, 0)
                tried = jnp.concatenate([found.action, others.astype(found.action.dtype)])
                values = jax.vmap(partial(truth.predict, h, state))(tried)
                # No draw moves a zeroed unit. It matters most where Q is otherwise flat.
                hidden = floors[h] ** 2 / nonzero(floors[h] + jnp.ptp(values))
                advantage = jnp.maximum(values[0] - values[1], 0) + hidden
                return best.action, jnp.where(best.bounded, advantage, jnp.inf)

            actions, gains = map_states(sim, gain, episodes)
            after = advance(step_key, sim, signature, h, episodes, actions)
            return after, (
                jnp.where(episodes.running, gains, 0).mean() * discount_over(sim, h, gains.dtype),
                after.steps - episodes.steps,
            )

        start = begin_at_reset(reset_key, sim, signature, tuning.regret_episodes)
        gains, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
        return gains.sum(), steps

    regrets, steps = jax.lax.map(under_draw, jnp.arange(stacks[0].draws.shape[1]))
    return tuning.regret_margin * _upper_quantile(regrets), steps.sum(axis=0, dtype=jnp.int32)


@compiled("tuning")
def _bound_q_error(
    key: Array, policy: GreedyPolicy, stacks: _Uncertainties, tuning: AccuracyTuning
) -> tuple[Float[Array, ""], Int[Array, " horizon"]]:
    """Return a bound on the Q error, and the simulator steps on each level.

    The bound is over all levels and actions, at states that are reached from `reset`.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)
    reset_key, step_key, choice_key = jax.random.split(key, 3)
    # The exploration rates run from greedy episodes to wholly random ones.
    exploration = jnp.linspace(-0.25, 1.25, tuning.gap_episodes)

    def level(episodes: Episodes, h: Array) -> tuple[Episodes, tuple[Array, ...]]:
        coin_key, random_key, spread_key = jax.random.split(jax.random.fold_in(choice_key, h), 3)
        options = _covering_actions(spread_key, sim, signature, tuning.gap_actions)

        def largest_errors(state: State) -> Array:
            x = jax.vmap(partial(sim.features, h, state))(options).astype(policy.dtype)

            def under(index: int) -> Array:
                uncertainty = take(stacks[index], h)
                effects = draw_effects(policy.model(index, h), uncertainty, x)
                return jnp.hypot(jnp.abs(effects).max(axis=1), 2 * uncertainty.floor)

            return policy.for_level(h, under)

        errors = map_states(sim, largest_errors, episodes)
        errors = jnp.where(episodes.running[:, None], errors, 0).max(axis=0)
        actions = jax.vmap(choose)(
            jax.random.uniform(coin_key, exploration.shape) < exploration,
            random_actions(random_key, sim, signature, tuning.gap_episodes),
            map_states(sim, partial(policy.maximize, h), episodes).action,
        )
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (errors, after.steps - episodes.steps)

    start = begin_at_reset(reset_key, sim, signature, tuning.gap_episodes)
    errors, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return _upper_quantile(errors.max(axis=0)), steps


def _perturbed(draw: Int[Array, ""], models: Model, stack: Uncertainty) -> Model:
    """Return every level's model as it is under one draw of its uncertainty."""

    def one(model: Model, change: Array) -> Model:
        vector, rebuild = flatten_floats(model)
        return rebuild(vector + change)

    return jax.vmap(one)(models, stack.draws[:, draw])


def _covering_actions(
    key: Array, sim: Simulator, signature: Signature, count: int
) -> Shaped[Array, " n *action"]:
    """Return a finite set's rows, or `count` random actions and the same on the boundary."""
    actions = sim.actions
    if isinstance(actions, Finite):
        return actions.array
    inside = random_actions(key, sim, signature, count)
    outside = jax.vmap(actions.project)(inside + 100 * (inside - inside.mean(axis=0)))
    return jnp.concatenate([inside, outside.astype(inside.dtype)])


def _upper_quantile(values: Float[Array, " draws"]) -> Float[Array, ""]:
    """Return the second largest. Of 64 draws, one more would exceed it with probability 2 / 65."""
    return jnp.sort(values)[-2]
