"""Labels for every tried action at a level's states: a reward, plus the next level's value."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, concurrently
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin, permitted, stuck
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import Tree, draw_evenly, nonzero, take
from jaxrl_recover.solving.backward.lattice import Extent, Lattice, fill_lattice
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.values import Labels
from jaxrl_recover.solving.diagnose import count_threads

# States that share their random keys. Drawing often costs more than all else in a step.
SHARING = 8
_PIECES = 8  # Of a label's draws, which may run side by side.
_EMPHASIS = 2  # A state that the value misses by the mean is 1 + this times as likely a sample.


class Cost(NamedTuple):
    steps: jax.Array  # For each tried action.
    finite: jax.Array  # For each tried action, whether all its rewards and next states were.


class Outcomes(NamedTuple):
    """Where each action leads when it is held for each span, with leading axes (spans, K)."""

    rewards: jax.Array  # (..., n)
    x: jax.Array  # (..., inputs, n)
    running: jax.Array  # (..., n)


class Transitions(NamedTuple):
    """A deterministic simulator's. They serve every level on which it behaves the same."""

    x: jax.Array
    running: jax.Array
    outcomes: Outcomes


def label_devices(sim: Simulator) -> list[Any]:
    """Those that share a level's states. A caller who chose a default device keeps to it."""
    alone = sim.default_budget or jax.config.values["jax_default_device"] is not None
    devices = jax.local_devices()[: 1 if alone else SHARING]
    return devices[: 2 ** (len(devices).bit_length() - 1)]


def over_devices(
    stage: Callable[..., Tree],
    key: jax.Array,
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    states: State,
    *others: PyTree,
) -> Tree:
    """The stage, with `states` sharded if there are several devices. Its result is on one."""
    if len(devices := label_devices(sim)) == 1:
        return stage(key, sim, policy, h, states, *others)
    mesh = jax.sharding.Mesh(np.array(devices), ("states",))
    *shared, others = jax.device_put(
        (key, sim, policy, h, others), jax.NamedSharding(mesh, jax.P())
    )
    states = jax.device_put(states, jax.NamedSharding(mesh, jax.P("states")))
    return jax.device_put(jax.device_get(stage(*shared, states, *others)))


def label_by_draws(
    key: jax.Array,
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    states: State,
    draws: int,
    lattice: Lattice | None = None,
) -> tuple[Labels, Cost]:
    """The mean of `draws` labels. All actions get the same keys, so their differences are sharp.

    An empty `lattice` is filled around the first two draws, and serves the others.
    """

    def add_up(edges: np.ndarray) -> list[tuple[jax.Array, Extent | None]]:
        piece = partial(over_devices, _sum_of_draws, key, sim, policy, h, states, lattice)
        # Programs that span devices must start in one order on all of them.
        threads = count_threads(sim) if len(label_devices(sim)) == 1 else 1
        return concurrently(piece, itertools.pairwise(edges.astype(np.int32)), threads)

    first = []
    if lattice is not None and draws > 2:
        first = add_up(np.arange(3))
        uses = (draws - 2) * first[0][0].size
        lattice = fill_lattice(lattice, policy, h + 1, [it for _, it in first if it], uses)
    # The pieces are the same on every machine, and so is the round-off of their sum.
    totals = [it for it, _ in first + add_up(np.linspace(len(first), draws, _PIECES + 1))]
    return _mean_of_draws(sim, policy, h, states, totals, draws)


@compiled()
def _sum_of_draws(
    key: jax.Array,
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    states: State,
    lattice: Lattice | None,
    span: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, Extent | None]:
    """With a `lattice`, also the extent of the last draw that left it."""
    start = _begin(sim, policy, h, states)
    actions = _permitted(sim, policy, h, start)

    def label(after: Episodes) -> jax.Array:
        return _returns(policy, h, 1, _outcome(policy, h + 1, after))

    def add_draw(draw: jax.Array, carry: PyTree) -> PyTree:
        total, extent = carry
        after = _step_all(jax.random.fold_in(key, draw), sim, policy, h, h, actions, start)
        if lattice is None:
            return total + jax.lax.map(label, after), None
        see = partial(policy.reader.observations, jnp.minimum(h + 1, policy.depth - 1))
        values, inside = lattice.look_up(jax.vmap(see)(after.states))
        later = policy.discount * jnp.where(after.running, values, 0)

        def by_network() -> PyTree:
            seen = jax.vmap(see)(after.states)
            return total + jax.lax.map(label, after), Extent.of(seen, after.running)

        listed = jnp.all(inside | ~after.running)
        return jax.lax.cond(listed, lambda: (total + after.returns + later, extent), by_network)

    unknown = lattice and Extent(*[jnp.full_like(lattice.low, jnp.nan)] * 3)
    return jax.lax.fori_loop(*span, add_draw, (start.returns, unknown))


@compiled()
def _mean_of_draws(
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    states: State,
    totals: list[jax.Array],
    draws: int,
) -> tuple[Labels, Cost]:
    live, returns = _begin(sim, policy, h, states).running[0], jnp.stack(totals).sum(axis=0) / draws
    labels = Labels(policy.inputs(h, states), returns[None], live.astype(returns.dtype))
    return labels, Cost(
        jnp.full(len(returns), live.sum()) * draws, jnp.isfinite(returns).all(axis=1)
    )


@compiled("spans")
def try_actions(
    key: jax.Array,
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    states: State,
    spans: tuple[int, ...],
) -> tuple[Transitions, Cost]:
    """Hold each action for the longest span, or to the horizon."""
    start = _begin(sim, policy, h, states)

    def hold(episodes: Episodes, level: jax.Array) -> tuple[Episodes, Outcomes]:
        actions = _permitted(sim, policy, jnp.minimum(level, sim.horizon - 1), episodes)
        step = partial(_step_all, key, sim, policy, level, h, actions)
        after = jax.lax.cond(level < sim.horizon, step, lambda it: it, episodes)
        return after, jax.vmap(partial(_outcome, policy, level + 1))(after)

    end, outcomes = jax.lax.scan(hold, start, h + jnp.arange(max(spans), dtype=jnp.int32))
    outcomes = take(outcomes, jnp.array(spans) - 1)
    finite = jnp.isfinite(outcomes.rewards).all(axis=(0, 2))
    return Transitions(policy.inputs(h, states), start.running[0], outcomes), Cost(
        end.steps, finite
    )


@compiled("spans", "count")
def label_by_transitions(
    key: jax.Array,
    policy: NetworkPolicy,
    h: jax.Array,
    transitions: Transitions,
    spans: tuple[int, ...],
    count: int,
) -> Labels:
    """At `count` of the states: more often where the next level's value fits this one's least."""
    x, running, outcomes = transitions

    def returns_of(span: int, outcomes: Outcomes) -> jax.Array:
        return jax.lax.map(partial(_returns, policy, h, span), outcomes)

    returns, weights = returns_of(1, take(outcomes, 0)), running.astype(x.dtype)
    if count < len(running):
        misses = returns.max(axis=0) - _worth(policy, h + 1, x)
        misses = jnp.abs(misses - misses.mean())
        odds = 1 + _EMPHASIS * misses / nonzero(misses.mean())
        rows = draw_evenly(odds, count, jax.random.uniform(key))
        x, returns, weights, outcomes = take((x, returns, weights / odds, outcomes), (..., rows))
    held = [
        jnp.where(h + span < policy.depth, returns_of(span, take(outcomes, index)), returns)
        for index, span in enumerate(spans)
        if index
    ]
    return Labels(x, jnp.stack([returns, *held]), weights)


def _begin(sim: Simulator, policy: NetworkPolicy, h: jax.Array, states: State) -> Episodes:
    """The same episodes for each tried action, on a new first axis."""
    signature = find_signature(sim, policy.view.centre.dtype)
    start = begin(sim, signature, h, states, len(jax.tree.leaves(states)[0]))
    start, count = (
        start._replace(running=start.running & ~stuck(sim, h, start)),
        len(policy.choices.tried),
    )
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), start)


def _permitted(
    sim: Simulator, policy: NetworkPolicy, h: jax.Array, episodes: Episodes
) -> jax.Array:
    """(K, n, ...), or (K, 1, ...) with no mask. A masked action's label is its neighbour's."""
    actions = policy.choices.tried[:, None]
    if sim.allowed is None:
        return actions
    actions = jnp.repeat(actions, episodes.running.shape[1], axis=1)
    return jax.vmap(partial(permitted, sim, h))(episodes.states, actions)


def _step_all(
    key: jax.Array,
    sim: Simulator,
    policy: NetworkPolicy,
    h: jax.Array,
    since: jax.Array,
    actions: jax.Array,
    episodes: Episodes,
) -> Episodes:
    signature = find_signature(sim, policy.view.centre.dtype)
    count = episodes.running.shape[1] // SHARING

    def group(part: tuple[State, jax.Array, jax.Array], actions: jax.Array) -> Episodes:
        return advance(key, sim, signature, h, Episodes(*part, jnp.int32(0)), actions, since)

    def under(actions: jax.Array, episodes: Episodes) -> Episodes:
        parts = episodes[:3], jnp.broadcast_to(actions, (SHARING * count, *actions.shape[1:]))
        parts = jax.tree.map(lambda it: it.reshape(SHARING, count, *it.shape[1:]), parts)
        after = jax.vmap(group)(*parts)
        states, returns, running = jax.tree.map(
            lambda it: it.reshape(SHARING * count, *it.shape[2:]), after[:3]
        )
        return Episodes(states, returns, running, episodes.steps + after.steps.sum(dtype=jnp.int32))

    return jax.vmap(under)(actions, episodes)


def _outcome(policy: NetworkPolicy, h: jax.Array, after: Episodes) -> Outcomes:
    x = policy.inputs(jnp.minimum(h, policy.depth - 1), after.states)
    # A state that is not finite shows in its reward, where it is looked for.
    sound = jnp.isfinite(x).all(axis=0) | ~after.running | (h >= policy.depth)
    return Outcomes(jnp.where(sound, after.returns, jnp.nan), x, after.running)


def _returns(policy: NetworkPolicy, h: jax.Array, span: int, outcomes: Outcomes) -> jax.Array:
    later = jnp.where(outcomes.running, _worth(policy, h + span, outcomes.x), 0)
    return outcomes.rewards + policy.discount**span * later


def _worth(policy: NetworkPolicy, h: jax.Array, x: jax.Array) -> jax.Array:
    level = take(policy.levels, jnp.minimum(h, policy.depth - 1))
    return jnp.where(h < policy.depth, level.worth(x), 0)
