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
from jaxrl_recover.planning.backward import MAX_LEVEL_STEPS, Settings
from jaxrl_recover.planning.policy import GreedyPolicy, stack_by_family
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.family import Model
from jaxrl_recover.recovery.noise import Uncertainty, draw_effects
from jaxrl_recover.recovery.search import Options
from jaxrl_recover.status import Status, is_ok
from jaxrl_recover.storage.identity import fingerprint

_REGRET_EPISODES, _GAP_EPISODES, _GAP_ACTIONS = 32, 512, 32
_OTHER_ACTIONS = 8  # They show how much Q varies at a state.
# The draws are linearised. From few labels, a network's true regret can exceed theirs.
_REGRET_MARGIN = 2

_DEFAULT_BUDGET_A_LEVEL = 2_000_000
_PATIENCE = 3  # Rounds.
_WORKING_COPIES = 2  # A round leaves its fit as much memory again as its samples take.
_SEARCH_STEPS, _SEARCH_EPISODES = 2**20, 32  # For rare outcomes.
_MEETINGS = 16  # Of a rare outcome in a level's labels, if all were at pairs that can give it.

_Stacks = tuple[Uncertainty, ...]
"""For each family, the uncertainty of every level."""


class Target(NamedTuple):
    name: str  # "epsilon" or "gap"
    value: float
    budget: int  # Labels, over all levels and rounds.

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
) -> Target | None:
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
    if not Options(method).tuned:
        raise ValueError(
            f'{name} needs standard errors, so method must be "auto" or "tensor", got {method!r}'
        )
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
    stacks = cast(_Stacks, stack_by_family([it.uncertainty for it in plan.fits], policy.schedule))
    bound = _bound_q_error if target.name == "gap" else _bound_suboptimality
    error, steps = bound(key, policy, stacks)
    return replace(plan, error_estimate=error, level_steps=plan.level_steps + steps)


class RareOutcomes(NamedTuple):
    """The `kinds` of `RareDraws`, and the steps that the search for them took."""

    kinds: tuple[tuple[float, float], ...] = ()
    steps: int = 0

    def allow_for(self, plan: Plan, samples: int) -> Plan:
        """Raise the error estimate to what outcomes that so few labels may miss could cost."""
        if not self.steps:
            return plan
        assert plan.error_estimate is not None and plan.level_check_steps is not None
        stakes = [stake for chance, stake in self.kinds if samples * chance < _MEETINGS]
        error = jnp.maximum(plan.error_estimate, len(plan.fits) * max(stakes, default=0))
        steps = plan.level_check_steps + self.steps // len(plan.fits)
        return replace(plan, error_estimate=error, level_check_steps=steps)


def seek_rare_outcomes(key: jax.Array, sim: Simulator, dtype: np.dtype) -> RareOutcomes:
    """Search along random episodes. Labels that miss an outcome show no sign of it."""
    signature = find_signature(sim, dtype)
    arguments = jax.eval_shape(jax.random.key, 0), LEVEL, signature.state, signature.action
    if not (sim.stochastic and reads_first(sim.step, *arguments)):
        return RareOutcomes()
    if fingerprint(Trace.of(sim.step, (arguments, {})).jaxpr).calls_host:
        return RareOutcomes()  # An adapter's key may not fix its outcome.
    running, pairs = jax.device_get(_random_pairs(key, sim, dtype))
    live = np.nonzero(running)
    situations = Situations(live[0].astype(np.int32), *take(pairs, live))
    rare = search_rare(host_generator(key), sim, signature, situations, _SEARCH_STEPS, math.inf)
    return RareOutcomes(rare.kinds, rare.steps + len(live[0]))


@compiled("dtype", level=0)
def _random_pairs(
    key: jax.Array, sim: Simulator, dtype: np.dtype
) -> tuple[jax.Array, tuple[State, jax.Array]]:
    """For each level and episode: whether it is running, and its state and action."""
    signature, (reset_key, step_key, choice_key) = (
        find_signature(sim, dtype),
        jax.random.split(key, 3),
    )

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, PyTree]:
        drawn = random_actions(jax.random.fold_in(choice_key, h), sim, signature, _SEARCH_EPISODES)
        actions = permitted(sim, h, episodes.states, drawn)
        seen = episodes.running, (jax.tree.map(as_plain_array, episodes.states), actions)
        return advance(step_key, sim, signature, h, episodes, actions), seen

    start = begin_at_reset(reset_key, sim, signature, _SEARCH_EPISODES)
    return jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]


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
    each = settings.label_bytes(plan.policy.sim, find_signature(plan.policy.sim, settings.dtype))
    room = memory_limit() // (_WORKING_COPIES * each)
    if (affordable := min(left, settings.max_samples // 2, room)) > count:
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


@compiled()
def _bound_suboptimality(
    key: jax.Array, policy: GreedyPolicy, stacks: _Stacks
) -> tuple[jax.Array, jax.Array]:
    """By the performance difference lemma: what a draw's best actions gain over the policy's.

    Also returns the simulator steps that this took on each level.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)
    floors = policy.by_level([stack.floor for stack in stacks])

    def under_draw(draw: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset_key, step_key, other_key = jax.random.split(jax.random.fold_in(key, draw), 3)
        models = map(partial(_perturbed, draw), policy.models, stacks)
        truth = replace(policy, models=tuple(models))
        # Under one vmap, the argmax is compiled once.
        both = jax.tree.map(lambda *pair: jnp.stack(pair), truth.models, policy.models)

        def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, tuple[jax.Array, ...]]:
            others = random_actions(
                jax.random.fold_in(other_key, h), sim, signature, _OTHER_ACTIONS
            )

            def gain(state: State) -> tuple[jax.Array, jax.Array]:
                found = jax.vmap(lambda it: replace(policy, models=it).maximize(h, state))(both)
                best = take(found, 0)
                tried = jnp.concatenate([found.action, others.astype(found.action.dtype)])
                values = jax.vmap(partial(truth.predict, h, state))(tried)
                # No draw moves a zeroed unit. It matters most where Q is otherwise flat.
                hidden = floors[h] ** 2 / nonzero(floors[h] + jnp.ptp(values))
                lead = jnp.maximum(values[0] - values[1], 0) + hidden
                return best.action, jnp.where(best.bounded, lead, jnp.inf)

            actions, gains = map_states(sim, gain, episodes)
            after = advance(step_key, sim, signature, h, episodes, actions)
            return after, (
                jnp.where(episodes.running, gains, 0).mean() * discount_over(sim, h, gains.dtype),
                after.steps - episodes.steps,
            )

        start = begin_at_reset(reset_key, sim, signature, _REGRET_EPISODES)
        gains, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
        return gains.sum(), steps

    regrets, steps = jax.lax.map(under_draw, jnp.arange(stacks[0].draws.shape[1]))
    return _REGRET_MARGIN * _upper_quantile(regrets), steps.sum(axis=0, dtype=jnp.int32)


@compiled()
def _bound_q_error(
    key: jax.Array, policy: GreedyPolicy, stacks: _Stacks
) -> tuple[jax.Array, jax.Array]:
    """The largest Q error over all levels and actions, at states reached from `reset`.

    Also returns the simulator steps that this took on each level.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)
    reset_key, step_key, choice_key = jax.random.split(key, 3)
    # From greedy episodes to wholly random ones.
    exploration = jnp.linspace(-0.25, 1.25, _GAP_EPISODES)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, tuple[jax.Array, ...]]:
        coin_key, random_key, spread_key = jax.random.split(jax.random.fold_in(choice_key, h), 3)
        options = _all_actions(spread_key, policy, signature)

        def largest_errors(state: State) -> jax.Array:
            x = jax.vmap(partial(sim.features, h, state))(options).astype(policy.dtype)

            def under(index: int) -> jax.Array:
                uncertainty = take(stacks[index], h)
                effects = draw_effects(policy.model(index, h), uncertainty, x)
                return jnp.hypot(jnp.abs(effects).max(axis=1), 2 * uncertainty.floor)

            return policy.for_level(h, under)

        errors = map_states(sim, largest_errors, episodes)
        errors = jnp.where(episodes.running[:, None], errors, 0).max(axis=0)
        actions = jax.vmap(choose)(
            jax.random.uniform(coin_key, exploration.shape) < exploration,
            random_actions(random_key, sim, signature, _GAP_EPISODES),
            map_states(sim, partial(policy.maximize, h), episodes).action,
        )
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (errors, after.steps - episodes.steps)

    start = begin_at_reset(reset_key, sim, signature, _GAP_EPISODES)
    errors, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return _upper_quantile(errors.max(axis=0)), steps


def _perturbed(draw: jax.Array, models: Model, stack: Uncertainty) -> Model:
    def one(model: Model, change: jax.Array) -> Model:
        vector, rebuild = flatten_floats(model)
        return rebuild(vector + change)

    return jax.vmap(one)(models, stack.draws[:, draw])


def _all_actions(key: jax.Array, policy: GreedyPolicy, signature: Signature) -> jax.Array:
    """A finite set's rows, or random points and the same pushed out to the boundary."""
    actions = policy.sim.actions
    if isinstance(actions, Finite):
        return actions.array
    inside = random_actions(key, policy.sim, signature, _GAP_ACTIONS)
    outside = jax.vmap(actions.project)(inside + 100 * (inside - inside.mean(axis=0)))
    return jnp.concatenate([inside, outside.astype(inside.dtype)])


def _upper_quantile(values: jax.Array) -> jax.Array:
    """One more draw would exceed the second largest of 64 with probability 2 / 65."""
    return jnp.sort(values)[-2]
