"""One pass of `solve`: its states, and the label, fit and store programs of its backward loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.mdp.backward import Stages
from jaxrl_recover.mdp.simulator import State
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.labels import (
    Transitions,
    label_by_draws,
    label_by_transitions,
    over_devices,
    try_actions,
)
from jaxrl_recover.solving.backward.lattice import empty_lattice
from jaxrl_recover.solving.backward.pilot import Pilot
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.sizes import Sizes
from jaxrl_recover.solving.backward.states import Player, Trajectories, level_states, thin
from jaxrl_recover.solving.backward.values import Labels, Level, Style, blank_level, fit_level
from jaxrl_recover.solving.policy import Reader

_FIRST_STEPS = 12  # The last level starts from random weights, and the others from their successor.
_SOLVER_STEPS = 200  # For each network in a pass.
_SLOWEST_PACE, _FASTEST_PACE = 0.3, 5  # Solver steps a level.
_MEMORY, _SETTLING_LEVELS = 0.9, 30
_LONG_HORIZON = 100
_SCALING_STATES = 2**14
_WORTH_TABULATING = 10**8  # Steps of all labels. With fewer, compiling costs more than it saves.
_AGREEMENT = 0.02  # Passes agree if they differ by this share of the returns' standard deviation.


def choose_style(found: Pilot, horizon: int, passes: int, values: Sequence[float]) -> Style:
    """For the pass after those that earned `values`."""
    if found.noisy:  # The highest of noisy labels is biased, and so are compressed ones.
        memory = _MEMORY * found.stationary
        return Style(follows=True, caution=0.0, memory=memory, penalty=1e-5, spread=20.0, far=3.0)
    # No one style suits every problem, so each has a pass. The better of the last two has the rest.
    memory = _MEMORY * (horizon >= _LONG_HORIZON)
    wary = Style(follows=False, caution=0.3, memory=0.0, penalty=1e-4, spread=1.0, far=30.0)
    sober = wary._replace(follows=True, caution=0.1, memory=memory)
    bold = wary._replace(caution=0.0, memory=memory * found.stationary)
    if len(values) >= 4:
        return sober if values[2] > values[3] else bold
    orders = [bold], [wary, bold], [wary, sober, bold], [wary, bold, sober, bold]
    return orders[min(passes, 4) - 1][len(values)]


def unguided_passes(found: Pilot, passes: int) -> int:
    """Those on random episodes. Near a wary policy, a bold pass would not find the shortcuts."""
    return 1 if found.noisy or passes < 4 else 2


def passes_agree(values: Sequence[float], returns: np.ndarray) -> bool:
    """Whether the last three do, once every style has had its turn. If not, luck has a part."""
    return len(values) > 4 and bool(np.ptp(values[-3:]) <= _AGREEMENT * returns.std())


def blank_policy(
    key: jax.Array, player: Player, view: Features, sizes: Sizes, precision: np.dtype
) -> NetworkPolicy:
    sim, reader = player.sim, Reader.of(player.sim, player.signature)
    heads, dtype = len(sizes.spans) * len(player.choices.tried), player.signature.dtype
    blank = blank_level(key, len(view.centre), heads, sizes.width, dtype, precision)
    levels = jax.tree.map(lambda it: jnp.asarray(np.tile(it, (sim.horizon, *[1] * it.ndim))), blank)
    blend = np.array(sizes.blends[0], dtype)
    return NetworkPolicy(
        reader, view, player.choices, levels, jnp.asarray(blend), sim.discount, player.endless
    )


class Ground(NamedTuple):
    """The states of one pass."""

    view: Features
    pool: State
    own: State  # (H, n, ...)
    running: jax.Array
    reach: int  # Few episodes outlive this level.


def lay_ground(
    key: jax.Array, trail: Trajectories, view: Features, sizes: Sizes, guided: bool
) -> Ground:
    """What random episodes rarely find may be the goal, so theirs are thinned the most."""
    running = np.asarray(trail.running)
    seen = np.asarray(trail.observations).reshape(running.size, -1)
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (2,), jnp.uint32)))
    live = np.flatnonzero(running)  # They are picked out on the host, so that shapes stay fixed.
    x = np.asarray(_inputs(view.scaled_for(seen[rng.choice(live, _SCALING_STATES)]), seen))
    rows = live[thin(rng, x[:, live], sizes.pool, 0.5 if guided else 1.0)]
    at = np.unravel_index(rows, running.shape)
    count = sizes.samples - sizes.borrowed
    own = np.arange(count) * running.shape[1] // max(count, 1)
    reach = int(1.5 * np.count_nonzero(running.mean(axis=1) > 0.1))
    pool, states, alive = _gather(trail, at, own)
    return Ground(view.scaled_for(seen[rows]), pool, states, alive, reach)


_inputs = compiled(level=1)(Features.__call__)


@compiled(level=0)
def _gather(
    trail: Trajectories, pooled: tuple[jax.Array, ...], own: jax.Array
) -> tuple[State, ...]:
    return take(trail.states, pooled), *take((trail.states, trail.running), np.s_[:, own])


def make_stages(
    key: jax.Array,
    player: Player,
    found: Pilot,
    sizes: Sizes,
    draws: int,
    style: Style,
    ground: Ground,
    policy: NetworkPolicy,
) -> Stages[Level]:
    """The programs that fill in the levels of a blank `policy`."""
    sim, last = player.sim, player.sim.horizon - 1
    blank, stored = _successor(policy.levels, jnp.int32(0)), None

    work = sum(sizes.draws) * sizes.samples * len(player.choices.tried) * sim.horizon
    tabulated = found.whole and work >= _WORTH_TABULATING
    lattice = empty_lattice(policy.reader.entries, policy.reader.dtype) if tabulated else None

    def transitions_at(h: int, states: State, policy: NetworkPolicy = policy) -> Transitions:
        stage = partial(try_actions, spans=sizes.spans)
        transitions, cost = over_devices(stage, key, sim, policy, jnp.int32(h), states)
        player.count(h, cost)
        return transitions

    if found.steady:
        stored = transitions_at(0, ground.pool)
        # A rare reward that depends on the level may have escaped the survey.
        others = [transitions_at(h, ground.pool) for h in (last // 2, last - 1) if sizes.rechecks]
        if any(np.any(it.outcomes.rewards[0] != stored.outcomes.rewards[0]) for it in others):
            stored = None

    def label(levels: Level, h: jax.Array) -> Labels:
        state_key, label_key = _keys_for(key, h)
        later, transitions, states = replace(policy, levels=levels), stored, ground.pool
        if not found.steady:
            states = level_states(state_key, h, ground.own, ground.running, states, sizes.borrowed)
        if found.noisy:
            labels, cost = label_by_draws(label_key, sim, later, h, states, draws, lattice)
            player.count(int(h), cost)
            return labels
        if transitions is None or int(h) == last:
            transitions = transitions_at(int(h), states, later)
        return label_by_transitions(label_key, later, h, transitions, sizes.spans, sizes.samples)

    def fit(levels: Level, h: jax.Array, labels: Labels) -> Level:
        level, start = int(h), _successor(levels, h)
        pace = _SOLVER_STEPS / min(ground.reach, sim.horizon) if level < ground.reach else 0
        pace = np.clip(pace, _SLOWEST_PACE, _FASTEST_PACE)
        steps = math.ceil((level + 1) * pace) - math.ceil(level * pace)
        steps += _FIRST_STEPS * (level == last)
        # Near the horizon, each level's policy differs from the next one's.
        now = style._replace(memory=style.memory * min((last - level) / _SETTLING_LEVELS, 1.0))
        return fit_level(start, blank, player.choices, labels, steps, now)

    return Stages(label, fit, lambda levels, h, labels, level: _store(levels, h, level))


@compiled(level=0)
def _keys_for(key: jax.Array, h: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(jax.random.fold_in(key, h)))


@compiled(level=0)
def _successor(levels: Level, h: jax.Array) -> Level:
    return take(levels, jnp.minimum(h + 1, len(levels.knee) - 1))


@partial(jax.jit, donate_argnums=0)  # A copy at each level would be quadratic in the horizon.
def _store(levels: Level, h: jax.Array, level: Level) -> Level:
    return jax.tree.map(lambda stack, leaf: stack.at[h].set(leaf), levels, level)
