"""Validation rollouts: playing a finished plan from `reset`, to hold it against its Q-functions.

The plan's episodes may go where no query did, and an action that no query tried may pay there.
So there are three phases: the policy's own episodes; trials of other actions at the states that
those visit; and, under noise, many repeats of each level's worst trial. Random shooting then tries
to beat the plan outright.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    random_actions,
    returns_to_go,
)
from jaxrl_recover.mdp.simulator import (
    Signature,
    Simulator,
    State,
    find_signature,
    without_functions,
)
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, take
from jaxrl_recover.numerics.implicit import kinked_norm
from jaxrl_recover.planning.checks import claim_steps
from jaxrl_recover.planning.labels import (
    LevelFlags,
    act_greedily,
    features_of,
    merge_records,
    take_step,
)
from jaxrl_recover.planning.objections import (
    ON_POLICY,
    REPEATS,
    TRIALS,
    BellmanSteps,
    LabelScales,
    find_objections,
    next_level,
    rms_where,
    worst_trials,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.planning.settings import (
    PlanSettings,
    PlanTuning,
    ValidationTuning,
    compiled_for_size,
)
from jaxrl_recover.planning.shooting import shooting_gain
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.origin import far_mean
from jaxrl_recover.recovery.verdict import default_tolerance


class PlanValidation(NamedTuple):
    """What the validation rollouts found."""

    value: Value
    predicted: Float[Array, ""]
    objections: Int[Array, " horizon"]
    steps: Int[Array, " horizon"]  # They include the steps that tested the simulator's claims.
    record: LevelFlags  # It includes the policy's own episodes.


class _ValidationRollouts(NamedTuple):
    """All that the simulator showed, before it is judged."""

    phases: BellmanSteps
    scales: LabelScales
    shooting_gain: Float[Array, ""]
    steps: Int[Array, " horizon"]
    record: LevelFlags


class _PolicyVisits(NamedTuple):
    """States that the policy visited, and the Q of its own action at each."""

    states: State
    running: Bool[Array, "*levels episodes"]
    greedy_q: Float[Array, "*levels episodes"]


class _Interventions(NamedTuple):
    """What the episodes do on the `forced` levels, in place of following the policy."""

    forced: Bool[Array, "*levels"]
    actions: Shaped[Array, "..."]
    visits: _PolicyVisits | None  # Where they do it. Online, it is wherever they have come to.


def validate(
    key: Array,
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    record: LevelFlags,
    settings: PlanSettings,
    online_labels: tuple[Float[Array, "horizon n"], ...] | None,
) -> PlanValidation:
    """Play the validation rollouts, and return the policy's value and any objections.

    `fits` has a stack of H for each family, and so has `online_labels` for an online plan.
    """
    sim, tuning, online = policy.sim, settings.tuning, online_labels is not None
    runs = 1 + (_phase_count(sim) - 1) * (sim.horizon if online else 1)
    small = tuning.is_small(
        sim, runs * sim.horizon * _episode_count(sim, online, tuning.validation)
    )
    play = compiled_for_size(small, _play_validation, "tuning")
    rollouts = play(key, policy, fits, record, online_labels, tuning)
    return _conclude(without_functions(sim), rollouts, settings.labels, tuning.validation)


def replay_value(
    key: Array, policy: GreedyPolicy, record: LevelFlags, settings: PlanSettings
) -> tuple[Value, Float[Array, ""]]:
    """Return the `value` and `predicted` that `validate` gives, by steps that have a gradient."""
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    reset_key, step_key, _ = jax.random.split(jax.random.fold_in(jax.random.split(key, 5)[1], 0), 3)
    count = _episode_count(sim, settings.prefix is not None, settings.tuning.validation)

    def level(episodes: Episodes, h: Array) -> tuple[Episodes, Array]:
        actions, _ = act_greedily(policy, h, episodes, record)
        expected = jax.vmap(partial(policy.predict, h))(episodes.states, actions).mean()
        return advance(step_key, sim, signature, h, episodes, actions, since=0), expected

    start = begin_at_reset(reset_key, sim, signature, count)
    end, expected = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))
    round_off = default_tolerance(policy.dtype) * jnp.linalg.norm(end.returns)
    spread = kinked_norm(end.returns - end.returns.mean(), round_off)
    return Value(end.returns.mean(), spread / (count * (count - 1)) ** 0.5), expected[0]


def validation_bytes(sim: Simulator, signature: Signature, tuning: ValidationTuning) -> int:
    """Return the least memory that validation takes: each state, and its steps in two phases."""
    numbers = 2 * len(BellmanSteps._fields) * signature.dtype.itemsize
    return sim.horizon * _episode_count(sim, True, tuning) * (signature.bytes + numbers)


def _play_validation(
    key: Array,
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    record: LevelFlags,
    online_labels: tuple[Array, ...] | None,
    tuning: PlanTuning,
) -> _ValidationRollouts:
    """Play the phases and the random shooting, and measure the scales of the labels."""
    sim, sizes, online = policy.sim, tuning.validation, online_labels is not None
    signature, keys = find_signature(sim, policy.dtype), jax.random.split(key, 5)
    count = _episode_count(sim, online, sizes)
    phases, starts, steps, record = _play_phases(
        keys[:2], policy, signature, fits, record, count, online
    )
    expected = jnp.where(phases.running[ON_POLICY, 0], phases.q[ON_POLICY, 0], 0)
    gain, shooting_steps = shooting_gain(keys[4], policy, signature, starts, expected, sizes)
    steps += shooting_steps
    if online_labels is not None:
        scales = _scales_of_labels(policy, fits, online_labels)
    else:
        scales, queries = _scales_at_queries(keys[2:4], policy, signature, fits, phases, sizes)
        steps += queries + claim_steps(sim, tuning.checks)
    return _ValidationRollouts(phases, scales, gain, steps, record)


@compiled("labels", "tuning", level=0)
def _conclude(
    sim: Simulator, rollouts: _ValidationRollouts, labels: str, tuning: ValidationTuning
) -> PlanValidation:
    """Judge the rollouts. Simulators of one shape share this program."""
    phases, scales, gain, steps, record = rollouts
    own = take(phases, ON_POLICY)
    value = Value.of(returns_to_go(sim.discount, own.rewards)[0])
    expected = jnp.where(own.running[0], own.q[0], 0)
    objections = find_objections(sim, phases, scales, gain, labels, tuning)
    return PlanValidation(value, expected.mean(), objections, steps, record)


def _play_phases(
    keys: Array,
    policy: GreedyPolicy,
    signature: Signature,
    fits: tuple[Fit, ...],
    record: LevelFlags,
    count: int,
    online: bool,
) -> tuple[BellmanSteps, State, Int[Array, " horizon"], LevelFlags]:
    """Return the stacked phases, the policy's first states, the steps taken, and the record.

    One loop runs all the phases, so the argmax compiles once. A simulator that can be probed makes
    the trials of all levels in one run, from the states that the policy visited. Online, each
    level's trials take a run of whole episodes.
    """
    sim, levels = policy.sim, jnp.arange(policy.sim.horizon, dtype=jnp.int32)
    phases, runs_a_phase = _phase_count(sim), sim.horizon if online else 1
    action_key, run_key = keys
    trial_actions, sources = _trial_actions(action_key, sim, signature, count)

    def intervene(number: Array, phase: Array, seen: BellmanSteps, states: State) -> _Interventions:
        forced = (phase != ON_POLICY) & (levels % runs_a_phase == (number - 1) % runs_a_phase)
        trials = jnp.broadcast_to(jnp.arange(count), (sim.horizon, count))
        if sim.stochastic:
            worst = worst_trials(sim, take(seen, TRIALS))
            trials = jnp.where(phase == REPEATS, worst[:, None], trials)
        actions = trial_actions[levels[:, None], trials]
        if online:
            return _Interventions(forced, actions, None)
        visits = _PolicyVisits(states, seen.running[ON_POLICY], seen.greedy_q[ON_POLICY])
        rows = jax.vmap(_rows_of_live)(visits.running, sources[trials])
        return _Interventions(forced, actions, take(visits, (levels[:, None], rows)))

    def run(number: Array, carry: tuple[BellmanSteps, State, Array, LevelFlags]) -> PyTree:
        seen, states, steps, kept = carry
        phase = (number + runs_a_phase - 1) // runs_a_phase
        interventions = intervene(number, phase, seen, states)
        play = partial(_play_episodes, policy, signature, fits, interventions, record)
        found, visited, records = in_batches(jax.random.fold_in(run_key, number), sim, count, play)
        found, visited = jax.tree.map(_join_episodes, (found, visited))
        in_phase = jnp.arange(phases, dtype=jnp.int32) == phase
        written = in_phase[:, None, None] & (interventions.forced | (phase == ON_POLICY))[:, None]
        states, kept = choose(phase == ON_POLICY, (visited, merge_records(records)), (states, kept))
        steps += found.running.sum(axis=1, dtype=jnp.int32)
        return choose(written, found, seen), states, steps, kept

    zeros = jnp.zeros((phases, sim.horizon, count), signature.dtype)
    blank = BellmanSteps(zeros != 0, *[zeros] * (len(BellmanSteps._fields) - 1))
    kept_levels = 1 if online else sim.horizon
    states = jax.tree.map(
        lambda like: jnp.zeros((kept_levels, count, *like.shape), like.dtype), signature.state
    )
    # Trials can only refute a fit that is ok.
    needed = policy.by_level([stack.ok for stack in fits]).any()
    runs = jnp.where(needed, 1 + (phases - 1) * runs_a_phase, 1).astype(jnp.int32)
    start = blank, states, jnp.zeros(sim.horizon, jnp.int32), record
    seen, states, steps, record = jax.lax.fori_loop(jnp.int32(0), runs, run, start)
    return seen, take(states, 0), steps, record


def _play_episodes(
    policy: GreedyPolicy,
    signature: Signature,
    fits: tuple[Fit, ...],
    interventions: _Interventions,
    record: LevelFlags,
    key: Array,
    numbers: Int[Array, " episodes"],
) -> tuple[BellmanSteps, State, LevelFlags]:
    """Play the episodes with these `numbers`, and return their steps, their states and the record.

    Online, only the first level's states are returned.
    """
    sim = policy.sim
    reset_key, step_key, sign_key = jax.random.split(key, 3)
    signs = jax.random.rademacher(sign_key, (len(numbers), sim.dim), signature.dtype)

    def level(carry: tuple[Episodes, LevelFlags], given: tuple[Array, _Interventions]) -> PyTree:
        (arrived, record), (h, (forced, trial_actions, visits)) = carry, given
        greedy, record = act_greedily(policy, h, arrived, record)
        states, running = arrived.states, arrived.running
        if visits is not None:
            visits = take(visits, numbers)
            states, running = choose(forced, (visits.states, visits.running), (states, running))
        actions = jnp.where(forced, trial_actions[numbers].astype(greedy.dtype), greedy)
        pairs = jax.tree.map(
            lambda *both: jnp.concatenate(both), (arrived.states, greedy), (states, actions)
        )
        x = features_of(policy, h, *pairs).reshape(2, len(numbers), sim.dim)
        (value, q, mirrored_q), (value_stderr, stderr) = policy.for_level(
            h, lambda index: _predict(take(fits[index], h), x, signs)
        )
        greedy_q = value if visits is None else jnp.where(forced, visits.greedy_q, value)
        # A large early reward would round off the later ones. The product keeps a NaN.
        zeros = jnp.where(forced, 0, 0 * arrived.returns)
        episodes = Episodes(states, zeros, running, arrived.steps)
        after, record = take_step(step_key, policy, signature, h, episodes, actions, record)
        on_arrival = (jnp.where(arrived.running, it, 0) for it in (value, value_stderr))
        steps = BellmanSteps(running, after.returns, q, stderr, greedy_q, mirrored_q, *on_arrival)
        return (after, record), (steps, None if visits is None else states)

    start = begin_at_reset(reset_key, sim, signature, len(numbers))
    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    (_, record), (steps, states) = jax.lax.scan(level, (start, record), (levels, interventions))
    if interventions.visits is None:
        states = take(start.states, None)
    # Each level has valued the states that the one before it led to.
    value, stderr = (sim.discount * next_level(it) for it in (steps.next_value, steps.next_stderr))
    return steps._replace(next_value=value, next_stderr=stderr), states, record


def _predict(
    fit: Fit, x: Float[Array, "2 n d"], signs: Float[Array, "n d"]
) -> tuple[Float[Array, "3 n"], Float[Array, "2 n"]]:
    """Return Q at x[0], x[1] and `signs * x[0]`, and its standard errors at the first two."""
    values = jax.vmap(fit.model)(jnp.concatenate([x, signs * x[:1]])).astype(x.dtype)
    if fit.uncertainty is None:
        return values, jnp.zeros_like(values[:2])
    return values, fit.stderr(x.reshape(-1, x.shape[-1])).reshape(2, -1).astype(x.dtype)


def _phase_count(sim: Simulator) -> int:
    return 3 if sim.stochastic else 2


def _episode_count(sim: Simulator, online: bool, tuning: ValidationTuning) -> int:
    """Return the number of episodes in each phase."""
    least = tuning.online_episodes if online else tuning.episodes
    if not isinstance(sim.actions, Finite):
        # Random actions cover a set less evenly than a list does.
        return least.noisy if sim.stochastic or not online else least.deterministic
    options = len(sim.actions.array)
    repeats = max(1, min(least.per_finite_action, tuning.max_repeated_actions // options))
    listed = min(options * repeats, tuning.max_listed_actions)
    return max(least.noisy if sim.stochastic else least.deterministic, listed)


def _trial_actions(
    key: Array, sim: Simulator, signature: Signature, count: int
) -> tuple[Shaped[Array, "horizon trials *action"], Int[Array, " trials"]]:
    """Return each level's trial actions, and the episode at whose state each one is tried."""
    actions, trials = sim.actions, jnp.arange(count)
    if isinstance(actions, Finite) and (options := len(actions.array)) <= count:
        listed = actions.array[trials % options]
        return jnp.broadcast_to(listed, (sim.horizon, *listed.shape)), trials // options
    drawn = random_actions(key, sim, signature, sim.horizon * count)
    if not isinstance(actions, Finite | Unbounded):
        # The best action is often on the boundary, where no random one falls.
        boundary = jax.vmap(actions.project)(drawn + 100 * (drawn - drawn.mean(axis=0)))
        drawn = drawn.at[::4].set(boundary[::4].astype(drawn.dtype))
    return drawn.reshape(sim.horizon, count, *drawn.shape[1:]), trials


def _rows_of_live(live: Bool[Array, " n"], ranks: Int[Array, " m"]) -> Int[Array, " m"]:
    """Return the rows of the live episodes that have these ranks, modulo their number."""
    rows = jnp.searchsorted(jnp.cumsum(live), ranks % nonzero(live.sum()), side="right")
    return jnp.minimum(rows, len(live) - 1)


def _join_episodes(
    leaf: Shaped[Array, "batches horizon size *rest"],
) -> Shaped[Array, "horizon episodes *rest"]:
    batches, horizon, size, *rest = leaf.shape
    return leaf.swapaxes(0, 1).reshape(horizon, batches * size, *rest)


def _scales_at_queries(
    keys: Array,
    policy: GreedyPolicy,
    signature: Signature,
    fits: tuple[Fit, ...],
    phases: BellmanSteps,
    tuning: ValidationTuning,
) -> tuple[LabelScales, Int[Array, " horizon"]]:
    """Return the scales of the labels at fresh queries, and the steps that measuring them took.

    Q may be near 0 where the policy goes, so its size is not taken from there alone.
    """
    sim, (query_key, step_key) = policy.sim, keys
    count = tuning.episodes.noisy if sim.stochastic else tuning.episodes.deterministic

    def measure(h: Array) -> tuple[Array, Array, Array]:
        draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
        states, actions, *_ = jax.vmap(draw)(jax.random.split(query_key, count))
        x = features_of(policy, h, states, actions)
        values = policy.for_level(h, lambda index: policy.model(index, h)(x).astype(x.dtype))
        start = begin(sim, signature, h, states, count)
        after = advance(step_key, sim, signature, h, start, actions)
        return values, after.returns, after.steps

    values, rewards, steps = jax.lax.map(measure, jnp.arange(sim.horizon, dtype=jnp.int32))
    residual = policy.by_level([stack.residual for stack in fits])
    noise = rms(values, axis=1) * residual / jnp.sqrt(nonzero(jnp.maximum(1 - residual**2, 0)))
    origin = far_mean(values.T)
    size = rms(values - origin[:, None], axis=1)
    size += rms_where(phases.mirrored_q[ON_POLICY] - origin[:, None], phases.running[ON_POLICY])
    spread = rms(rewards - rewards.mean(axis=1, keepdims=True)) * sim.horizon**0.5
    return LabelScales(origin, size, noise, jnp.nan_to_num(spread)), steps


def _scales_of_labels(
    policy: GreedyPolicy, fits: tuple[Fit, ...], labels: tuple[Array, ...]
) -> LabelScales:
    """Return the scales of an online plan's own labels, of which each family has a stack."""
    origin = policy.by_level([far_mean(y.T) for y in labels])
    size = policy.by_level([rms(y - far_mean(y.T)[:, None], axis=1) for y in labels])
    spread = policy.by_level([y.std(axis=1) for y in labels]).max()
    residual = policy.by_level([stack.residual for stack in fits])
    return LabelScales(origin, size, jnp.hypot(origin, size) * residual, jnp.nan_to_num(spread))
