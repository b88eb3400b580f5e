"""Probes of the actor, which fit the critic and show how long an action's effects last.

A probe's episodes come in triples that share their noise. The first follows the actor. The others
are shifted on one step, in opposite directions, so that their sum cancels most of that noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import returns_to_go
from jaxrl_recover.numerics.arrays import choose, nonzero, take
from jaxrl_recover.solving.pathwise.actor import ActorState
from jaxrl_recover.solving.pathwise.cycles import CycleSchedule
from jaxrl_recover.solving.pathwise.episodes import EpisodeDraws, Window
from jaxrl_recover.solving.pathwise.networks import Actor, Scaling, Weights, level_features
from jaxrl_recover.solving.pathwise.policy import Critic, clipped_distance
from jaxrl_recover.solving.pathwise.problem import BLOCK, TrainingProblem

_TRIPLE = 3
_OPTIMISER = optax.scale_by_adam(b2=0.99)


class CriticState(NamedTuple):
    """All that passes from one update of the critic to the next.

    Attributes:
        gain: The long-run reward of a step.
        lasting_effect: The share of a shift's effect on the state that outlasts the lookahead.
        steps: The simulator steps that the probes have taken.
    """

    critic: Critic
    optimiser: optax.OptState
    gain: Float[Array, ""]
    lasting_effect: Float[Array, ""]
    steps: Int[Array, ""]


def init_critic(key: jax.Array, problem: TrainingProblem, actor: Actor) -> CriticState:
    """Return an untrained critic that is as wide as the actor."""
    weights_key, coupling_key = jax.random.split(key)
    (dim, features), width = actor.weights.gains.shape, len(actor.weights.first)
    dtype, rank = problem.dtype, min(problem.spec.critic.rank, dim)
    zero, entries = jnp.zeros((), dtype), 2 * len(actor.inputs.centre)
    critic = Critic(
        weights=Weights.initial(weights_key, entries, features, width, 2, dtype),
        terms=jnp.full((3, dim), -2, dtype),
        coupling=jax.random.normal(coupling_key, (rank, dim), dtype) / 10,
        values=Scaling(zero, zero),
        unit=zero,
    )
    # Optax raises a float to its count, which strict promotion refuses for an integer.
    optimiser = _OPTIMISER.init(critic[:3])._replace(count=zero)
    return CriticState(critic, optimiser, zero, zero, jnp.int32(0))


@compiled(level=0)
def draw_probe(problem: TrainingProblem, draws: EpisodeDraws) -> EpisodeDraws:
    """Return a batch of triples. Those of an endless problem are shifted on their first step."""
    key = jax.random.fold_in(jax.random.wrap_key_data(draws.key), 2**30)
    numbers, (count, dim) = jnp.arange(problem.batch_size, dtype=jnp.int32), draws.shifts.shape
    ids, signs = numbers // _TRIPLE * _TRIPLE, (numbers + 1) % _TRIPLE - 1
    drawn = jax.random.uniform(key, (count, dim + 2), problem.dtype)[ids]
    sizes = 0.2 * 20 ** drawn[:, :1] / dim**0.5
    levels = (drawn[:, 1] * (problem.sim.horizon or 0)).astype(jnp.int32)
    return draws._replace(
        starts=problem.round_states(take(draws.starts, ids), problem.dtype),
        key=draws.key ^ jnp.uint32(1),
        noise_ids=ids,
        exploration=jnp.zeros_like(draws.exploration),
        shifts=signs[:, None].astype(problem.dtype) * sizes * (2 * drawn[:, 2:] - 1),
        shift_start=levels,
        shift_end=levels,
        rounded=jnp.bool_(True),
    )


@compiled(level=1)
def update_critic(
    problem: TrainingProblem,
    schedule: CycleSchedule,
    actor_state: ActorState,
    state: CriticState,
    probe: EpisodeDraws,
    window: Window,
) -> tuple[CriticState, Int[Array, ""]]:
    """Take a few steps of the critic on the window of one probe. Also return the next lookahead.

    The lookahead grows while a shift's effects outlast it, and shrinks once they are long gone.
    """
    actor, settings, horizon = actor_state.actor, problem.spec.critic, problem.sim.horizon
    rate_share = schedule.rate_share(actor_state.updates - 1, problem.spec.actor.warm_up)
    returns, gain = _returns(problem, probe, window)
    returns /= jnp.roll(window.weights, 1, axis=0).at[0].set(1)
    valid = window.running & jnp.isfinite(returns)
    returns = jnp.where(valid, returns, 0)

    def inputs(times: jax.Array, episodes: jax.Array) -> tuple[jax.Array, jax.Array]:
        states = problem.restore_keys(take(window.states, (times[:, None], episodes[:, None])))
        x = actor.standardise(jax.vmap(problem.observe)(states, times)[:, 0])
        return jnp.clip(jnp.nan_to_num(x), -1e3, 1e3), level_features(times, horizon, problem.dtype)

    # The value is fitted on unshifted episodes. One row in eight is a start, which users see.
    key, rows = jax.random.wrap_key_data(probe.key), settings.rows
    drawn = jax.random.uniform(key, (2, settings.steps * rows))
    episodes = (drawn[0] * (problem.batch_size // _TRIPLE)).astype(jnp.int32) * _TRIPLE
    lengths = valid.sum(axis=0, dtype=jnp.int32)
    lengths = jnp.minimum(lengths, problem.learned_steps(probe.lookahead))[episodes]
    times = (drawn[1] * lengths.astype(drawn.dtype)).astype(jnp.int32).at[::8].set(0)
    targets, counted = returns[times, episodes], valid[times, episodes]

    # The cost of leaving the actor's action is fitted on what each triple's shifts lost.
    plain = jnp.arange(0, problem.batch_size, _TRIPLE)
    levels, shifted = probe.shift_start[plain], plain + jnp.array([[1], [2]])
    at_shifts, actions = inputs(levels, plain), jnp.nan_to_num(window.actions[levels, plain])
    distances = jnp.nan_to_num(window.actions[levels, shifted] - actions) / actor.outputs.scale
    clipped = clipped_distance(actor, actor.weights(*at_shifts), actions)
    paired = valid[levels, plain] & valid[levels, shifted].all(axis=0)
    costs = jnp.where(paired, jnp.sum(returns[levels, plain] - returns[levels, shifted], axis=0), 0)
    critic = _rescale(state.critic, targets, counted, costs, rate_share)

    def with_parameters(parameters: PyTree) -> Critic:
        return Critic._make((*parameters, *critic[3:]))

    def loss(parameters: PyTree, minibatch: PyTree) -> jax.Array:
        trial, (x, features, wanted, kept) = with_parameters(parameters), minibatch
        values, sizes = trial.outputs(*map(jnp.vstack, zip((x, features), at_shifts, strict=True)))
        errors = values[:rows] - (wanted - critic.values.centre) / critic.values.scale
        predicted = jnp.where(paired, sizes[rows:] * trial.cost(distances, clipped).sum(axis=0), 0)
        cost_errors = optax.huber_loss(predicted, costs / critic.unit, delta=10)
        return jnp.mean(jnp.where(kept, errors**2, 0)) + 0.01 * cost_errors.mean()

    def descend(carry: PyTree, minibatch: PyTree) -> PyTree:
        parameters, optimiser = carry
        gradient = jax.tree.map(jnp.nan_to_num, jax.grad(loss)(parameters, minibatch))
        direction, optimiser = _OPTIMISER.update(optax.tree.clip(gradient, -1e3, 1e3), optimiser)
        parameters = optax.tree.add_scale(parameters, -settings.rate * rate_share, direction)
        return (parameters, optimiser), None

    minibatches = [
        column.reshape(settings.steps, rows, *column.shape[1:])
        for column in (*inputs(times, episodes), targets, counted)
    ]
    parameters, optimiser = jax.lax.scan(descend, (critic[:3], state.optimiser), minibatches)[0]
    smoothed = state.gain + (gain - state.gain) * rate_share**3 / 2
    gain = jnp.where(state.critic.unit > 0, smoothed, gain)
    effect = state.lasting_effect if horizon else _lasting_effect(problem, actor, probe, window)
    too_short, too_long = effect > settings.effect_tolerance, effect < settings.effect_tolerance / 3
    lookahead = probe.lookahead + too_short.astype(jnp.int32) - too_long.astype(jnp.int32)
    lookahead = jnp.clip(lookahead, min(2, problem.spec.blocks), schedule.longest_lookahead)
    steps = state.steps + window.count_steps()
    return CriticState(with_parameters(parameters), optimiser, gain, effect, steps), lookahead


def _returns(
    problem: TrainingProblem, probe: EpisodeDraws, window: Window
) -> tuple[Float[Array, "T n"], Float[Array, ""]]:
    """Return each step's return, and the gain, which is the mean reward of a late step.

    After an endless problem's window, episodes are taken to earn the gain for as long as they
    last. With `average`, a return is relative to the gain.
    """
    sim, steps = problem.sim, problem.window_steps(probe.lookahead)
    unshifted = jnp.arange(problem.batch_size) % _TRIPLE == 0
    late = window.running & (problem.times[:, None] >= steps // 2) & unshifted
    gain = jnp.nan_to_num(window.rewards.sum(where=late) / nonzero(window.weights.sum(where=late)))
    if sim.horizon is not None:
        return returns_to_go(sim.discount, window.rewards), gain
    if sim.average:
        return returns_to_go(1.0, window.rewards - gain * window.weights), gain
    lasting = window.running[steps - 1]
    ended = jnp.sum(window.running[steps // 2] & ~lasting, dtype=problem.dtype)
    hazard = ended / nonzero(_TRIPLE * late.sum(dtype=problem.dtype))
    tail = jnp.where(lasting, window.weights[steps - 1] * gain * (sim.discount * (1 - hazard)), 0)
    tail /= 1 - sim.discount + sim.discount * hazard
    return returns_to_go(sim.discount, window.rewards.at[steps - 1].add(tail)), gain


def _rescale(
    critic: Critic,
    targets: Float[Array, " rows"],
    counted: Bool[Array, " rows"],
    costs: Float[Array, " triples"],
    rate_share: Float[Array, ""],
) -> Critic:
    """Let the critic's units follow its targets, which change much as the actor learns."""
    old, count = critic.values, nonzero(counted.sum(dtype=targets.dtype))
    mean = jnp.sum(targets, where=counted) / count
    spread = jnp.sum(jnp.abs(targets - mean), where=counted) / count + 1e-3 * jnp.abs(mean)
    new, unit = Scaling(mean, nonzero(spread)), nonzero(jnp.abs(costs).mean() + 1e-4 * spread)
    # If the returns have changed tenfold, what was learned is of no use in its old units.
    distance, ratio = jnp.abs(mean - old.centre) / new.scale, new.scale / old.scale
    stale = (distance > 10) | ~(jnp.abs(jnp.log(ratio)) < 2.3)
    rate = rate_share / 4
    moved = Scaling(old.centre + rate * (mean - old.centre), old.scale * ratio**rate)
    values, unit = choose(stale, (new, unit), (moved, critic.unit + rate * (unit - critic.unit)))
    return critic._replace(values=values, unit=unit)


def _lasting_effect(
    problem: TrainingProblem, actor: Actor, probe: EpisodeDraws, window: Window
) -> Float[Array, ""]:
    """Return the share of the shifts' largest effect on the state that outlasts the lookahead."""
    times = jnp.maximum(jnp.arange(0, problem.length, BLOCK), 1)
    x = jax.vmap(problem.observe)(problem.restore_keys(take(window.states, times)))
    apart = jnp.abs(x[:, 1::_TRIPLE] - x[:, 2::_TRIPLE]) / actor.inputs.scale
    apart = jnp.where(window.running[times, ::_TRIPLE], apart.sum(axis=2), 0)
    effects = jnp.nan_to_num(apart).mean(axis=1) * problem.discounts(times)
    return effects[probe.lookahead] / nonzero(effects.max())


@compiled(level=0)
def policy_critic(problem: TrainingProblem, actor: Actor, state: CriticState) -> Critic:
    """Return the critic for a policy. With `average`, its mean at the starts is made the gain."""
    critic = state.critic
    if not problem.sim.average:
        return critic
    x = actor.standardise(problem.observe(problem.restore_keys(problem.reset(jax.random.key(0)))))
    start = critic.outputs(x, level_features(jnp.int32(0), None, problem.dtype))[0].mean()
    scale = critic.values.scale
    return critic._replace(values=Scaling(state.gain - scale * start, scale))
