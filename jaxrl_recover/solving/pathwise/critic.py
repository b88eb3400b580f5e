"""Probes of the actor, which fit the critic and show how long an action's effects last.

A probe's episodes come in threes that share their noise. The first follows the actor. The others
are shifted on one step, in opposite directions, so that their sum cancels most of that noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import returns_to_go
from jaxrl_recover.numerics.arrays import choose, nonzero, take
from jaxrl_recover.solving.pathwise.episodes import BLOCK, EpisodeDraws, TrainingProblem, Window
from jaxrl_recover.solving.pathwise.networks import Actor, Scaling, Weights, clock_of
from jaxrl_recover.solving.pathwise.policy import Critic, excess_of
from jaxrl_recover.solving.pathwise.training import Schedule, Trainee, rate_share

TRIO = 3
_OPTIMISER = optax.scale_by_adam(b2=0.99)
_RATE, _FITS, _ROWS, _RANK = 0.03, 8, 128, 4
_FORGOTTEN = 0.01  # Of a shift's largest effect on the state, at the end of the lookahead.


class CriticState(NamedTuple):
    critic: Critic
    moments: PyTree  # The optimiser's.
    gain: jax.Array  # The long-run reward a step.
    memory: jax.Array  # The share of a shift's effect that is left after the lookahead.
    steps: jax.Array  # Of the simulator.


def first_student(key: jax.Array, task: TrainingProblem, actor: Actor) -> CriticState:
    weights_key, coupling_key = jax.random.split(key)
    (dim, clock), width = actor.weights.gains.shape, len(actor.weights.first)
    zero, entries = jnp.zeros((), task.dtype), 2 * len(actor.inputs.centre)
    critic = Critic(
        Weights.initial(weights_key, entries, clock, width, 2, task.dtype),
        jnp.full((3, dim), -2, task.dtype),
        jax.random.normal(coupling_key, (min(_RANK, dim), dim), task.dtype) / 10,
        Scaling(zero, zero),
        zero,
    )
    # Optax raises a float to its count, which strict promotion refuses for an integer.
    moments = _OPTIMISER.init(critic[:3])._replace(count=zero)
    return CriticState(critic, moments, zero, zero, jnp.int32(0))


@compiled(level=0)
def probe_of(task: TrainingProblem, batch: EpisodeDraws) -> EpisodeDraws:
    """Return a batch of trios. An endless problem's are shifted on their first step."""
    key = jax.random.fold_in(jax.random.wrap_key_data(batch.key), 2**30)
    numbers, (count, dim) = jnp.arange(task.batch, dtype=jnp.int32), batch.shifts.shape
    twins, signs = numbers // TRIO * TRIO, (numbers + 1) % TRIO - 1
    drawn = jax.random.uniform(key, (count, dim + 2), task.dtype)[twins]
    sizes = 0.2 * 20 ** drawn[:, :1] / dim**0.5
    levels = (drawn[:, 1] * (task.sim.horizon or 0)).astype(jnp.int32)
    return batch._replace(
        starts=task.rounded(take(batch.starts, twins), task.dtype),
        key=batch.key ^ jnp.uint32(1),
        twins=twins,
        jitter=jnp.zeros_like(batch.jitter),
        shifts=signs[:, None].astype(task.dtype) * sizes * (2 * drawn[:, 2:] - 1),
        first=levels,
        last=levels,
        rounded=jnp.bool_(True),
    )


@compiled(level=1)
def study(
    task: TrainingProblem,
    schedule: Schedule,
    trainee: Trainee,
    student: CriticState,
    probe: EpisodeDraws,
    steps: Window,
) -> tuple[CriticState, jax.Array]:
    """Take a few steps of the critic on one probe. Also return the next lookahead.

    That grows while a shift's effects outlast it, and shrinks once they are long gone.
    """
    actor, share = trainee.actor, rate_share(schedule, trainee.updates - 1)
    returns, gain = _returns(task, probe, steps)
    returns /= jnp.roll(steps.weights, 1, axis=0).at[0].set(1)
    sound = steps.running & jnp.isfinite(returns)
    returns = jnp.where(sound, returns, 0)

    def inputs(times: jax.Array, episodes: jax.Array) -> tuple[jax.Array, jax.Array]:
        states = task.restored(take(steps.states, (times[:, None], episodes[:, None])))
        x = actor.standardise(jax.vmap(task.observe)(states, times)[:, 0])
        return jnp.clip(jnp.nan_to_num(x), -1e3, 1e3), clock_of(times, task.sim.horizon, task.dtype)

    # One row in eight is a start, whose value is the prediction that users see.
    drawn = jax.random.uniform(jax.random.wrap_key_data(probe.key), (2, _FITS * _ROWS))
    episodes = (drawn[0] * (task.batch // TRIO)).astype(jnp.int32) * TRIO
    lasted = jnp.minimum(sound.sum(axis=0, dtype=jnp.int32), task.learned(probe.lookahead))[
        episodes
    ]
    times = (drawn[1] * lasted.astype(drawn.dtype)).astype(jnp.int32).at[::8].set(0)
    targets, counted = returns[times, episodes], sound[times, episodes]

    own = jnp.arange(0, task.batch, TRIO)
    levels, others = probe.first[own], own + jnp.array([[1], [2]])
    at, actions = inputs(levels, own), jnp.nan_to_num(steps.actions[levels, own])
    distances = jnp.nan_to_num(steps.actions[levels, others] - actions) / actor.outputs.scale
    excess = excess_of(actor, actor.weights(*at), actions)
    paired = sound[levels, own] & sound[levels, others].all(axis=0)
    costs = jnp.where(paired, jnp.sum(returns[levels, own] - returns[levels, others], axis=0), 0)
    critic = _in_units(student.critic, targets, counted, costs, share)

    def loss(trained: PyTree, rows: PyTree) -> jax.Array:
        trial, (x, clock, wanted, kept) = Critic._make((*trained, *critic[3:])), rows
        values, sizes = trial.outputs(*map(jnp.vstack, zip((x, clock), at, strict=True)))
        errors = values[:_ROWS] - (wanted - critic.values.centre) / critic.values.scale
        found = sizes[_ROWS:] * trial.cost(distances, excess).sum(axis=0)
        misses = optax.huber_loss(jnp.where(paired, found, 0), costs / critic.unit, delta=10)
        return jnp.mean(jnp.where(kept, errors**2, 0)) + 0.01 * misses.mean()

    def fit(carry: PyTree, rows: PyTree) -> PyTree:
        gradient = jax.tree.map(jnp.nan_to_num, jax.grad(loss)(carry[0], rows))
        moves, moments = _OPTIMISER.update(optax.tree.clip(gradient, -1e3, 1e3), carry[1])
        return (optax.tree.add_scale(carry[0], -_RATE * share, moves), moments), None

    rows = *inputs(times, episodes), targets, counted
    rows = jax.tree.map(lambda it: it.reshape(_FITS, _ROWS, *it.shape[1:]), rows)
    trained, moments = jax.lax.scan(fit, (critic[:3], student.moments), rows)[0]
    gain = jnp.where(
        student.critic.unit > 0, student.gain + (gain - student.gain) * share**3 / 2, gain
    )
    memory = student.memory if task.sim.horizon else _memory(task, actor, probe, steps)
    taken = student.steps + steps.running.sum(dtype=jnp.int32)
    change = jnp.select([memory > _FORGOTTEN, memory < _FORGOTTEN / 3], [1, -1]).astype(jnp.int32)
    lookahead = jnp.clip(probe.lookahead + change, min(2, task.blocks), schedule.longest)
    return CriticState(
        Critic._make((*trained, *critic[3:])), moments, gain, memory, taken
    ), lookahead


def _returns(
    task: TrainingProblem, probe: EpisodeDraws, steps: Window
) -> tuple[jax.Array, jax.Array]:
    """Return each step's return, (T, n), and the mean reward of a late step.

    After an endless problem's window, episodes are taken to earn that mean for as long as they
    last. With `average` a return is relative to it.
    """
    sim, window, times = task.sim, task.window(probe.lookahead), task.times[:, None]
    late = steps.running & (times >= window // 2) & (jnp.arange(task.batch) % TRIO == 0)
    gain = jnp.nan_to_num(
        jnp.sum(steps.rewards, where=late) / nonzero(steps.weights.sum(where=late))
    )
    if sim.horizon is not None:
        return returns_to_go(sim.discount, steps.rewards), gain
    lasting = steps.running[window - 1]
    if sim.average:
        return returns_to_go(1.0, steps.rewards - gain * steps.weights), gain
    ended = jnp.sum(steps.running[window // 2] & ~lasting, dtype=task.dtype)
    ends = ended / nonzero(TRIO * late.sum(dtype=task.dtype))
    kept = sim.discount * (1 - ends)
    tail = jnp.where(lasting, steps.weights[window - 1] * gain * kept, 0)
    tail /= 1 - sim.discount + sim.discount * ends
    return returns_to_go(sim.discount, steps.rewards.at[window - 1].add(tail)), gain


def _in_units(
    critic: Critic, targets: jax.Array, counted: jax.Array, costs: jax.Array, share: jax.Array
) -> Critic:
    """Let the critic's units follow its targets, which change much as the actor learns."""
    old, count = critic.values, nonzero(counted.sum(dtype=targets.dtype))
    mean = jnp.sum(targets, where=counted) / count
    spread = jnp.sum(jnp.abs(targets - mean), where=counted) / count + 1e-3 * jnp.abs(mean)
    found = Scaling(mean, nonzero(spread)), nonzero(jnp.abs(costs).mean() + 1e-4 * spread)
    # If the returns have changed tenfold, what was learned is of no use in its old units.
    distance = jnp.abs(mean - old.centre) / found[0].scale
    stale = (distance > 10) | ~(jnp.abs(jnp.log(found[0].scale / old.scale)) < 2.3)
    pace = share / 4
    values = Scaling(
        old.centre + pace * (mean - old.centre), old.scale * (found[0].scale / old.scale) ** pace
    )
    values, unit = choose(stale, found, (values, critic.unit + pace * (found[1] - critic.unit)))
    return critic._replace(values=values, unit=unit)


def _memory(task: TrainingProblem, actor: Actor, probe: EpisodeDraws, steps: Window) -> jax.Array:
    times = jnp.maximum(jnp.arange(0, task.length, BLOCK), 1)
    x = jax.vmap(task.observe)(task.restored(take(steps.states, times)))
    apart = jnp.abs(x[:, 1::TRIO] - x[:, 2::TRIO]) / actor.inputs.scale
    apart = jnp.where(steps.running[times, ::TRIO], apart.sum(axis=2), 0)
    effects = jnp.nan_to_num(apart).mean(axis=1) * task.sim.discount ** times.astype(task.dtype)
    return effects[probe.lookahead] / nonzero(effects.max())


@compiled(level=0)
def finished_critic(task: TrainingProblem, actor: Actor, student: CriticState) -> Critic:
    """With `average` values are relative, and the starts' is made the long-run reward a step."""
    critic = student.critic
    if not task.sim.average:
        return critic
    x = actor.standardise(task.observe(task.restored(task.reset(jax.random.key(0)))))
    start = critic.outputs(x, clock_of(jnp.int32(0), None, task.dtype))[0].mean()
    scale = critic.values.scale
    return critic._replace(values=Scaling(student.gain - scale * start, scale))
