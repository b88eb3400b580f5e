"""What pilot rollouts show about a simulator: its noise, which levels are alike, its symmetries."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.scenarios import merge_equal
from jaxrl_recover.solving.backward.model import BatchedSimulator, Step, join
from jaxrl_recover.solving.backward.states import Trajectories, thin
from jaxrl_recover.solving.diagnose import Facts
from jaxrl_recover.solving.method import nothing_to_solve
from jaxrl_recover.solving.policy import observation

_SHORT_HORIZON = 8  # Below it, levels have little to gain from being alike.


class Pilot(NamedTuple):
    """What the pilot rollouts showed."""

    noisy: bool  # Steps depend on their keys.
    clocked: bool  # A state tells its level, so it is of no use on another.
    stationary: bool  # Nearly all levels are alike.
    usual: Bool[np.ndarray, " H"]  # The levels that are like most others.
    proved: bool  # That was read from the simulator's operations, and not just tested.


def examine(
    rng: np.random.Generator, model: BatchedSimulator, facts: Facts, trajectories: Trajectories
) -> Pilot:
    """Find the facts. A host's simulator is replayed, for two batches of steps a level."""
    sim, running = model.sim, trajectories.running
    if not running.any():
        raise nothing_to_solve()
    noisy, kinds = model.noise.outcomes != 1, np.zeros(sim.horizon, int)
    if facts.on_host:
        noisy, kinds = _replay(rng, model, trajectories)
    elif facts.timed:
        kinds = level_kinds(sim, model.signature.dtype)
    usual = (kinds == np.bincount(kinds).argmax()) | model.endless
    states = jax.tree.leaves(take(trajectories.states, np.s_[:, : max(model.batch, 4)]))
    entries = np.concatenate([it.reshape(*it.shape[:2], -1) for it in states], 2, dtype=float)
    clocked = not model.endless and bool(clocks(entries, running[:, : entries.shape[1]]).any())
    stationary = not clocked and np.sum(~usual) <= sim.horizon // _SHORT_HORIZON
    stationary = bool(stationary and sim.horizon >= _SHORT_HORIZON)
    return Pilot(noisy, clocked, stationary, usual, model.endless or not facts.on_host)


def clocks(
    entries: Float[np.ndarray, "H n m"], running: Bool[np.ndarray, "H n"]
) -> Bool[np.ndarray, " m"]:
    """Return which entries are the same within each level, but not across."""
    low = entries.min(1, initial=np.inf, where=running[..., None])
    high = entries.max(1, initial=-np.inf, where=running[..., None])
    return (low >= high).all(axis=0) & (low.min(axis=0) < high.max(axis=0))


def level_kinds(sim: Simulator, dtype: np.dtype) -> Int[np.ndarray, " H"]:
    """Number the levels, so that two which share a number behave alike in every state.

    They do if all that the simulator computes from the level alone, such as `h == 7`, is equal.
    """
    parts = [np.asarray(it) for it in _from_the_level(sim, dtype)]
    return merge_equal(parts) if parts else np.zeros(sim.horizon, int)


@compiled("dtype", level=0)
def _from_the_level(sim: Simulator, dtype: np.dtype) -> list[jax.Array]:
    # `split_step` sets apart what follows from the key alone, so here the key carries the level.
    def step(key: jax.Array, _: jax.Array, state: State, action: jax.Array) -> PyTree:
        h = jax.random.key_data(key)[0].astype(jnp.int32)
        reward, following = sim.step(jax.random.key(0), h, state, action)
        for at in ((h, state), (jnp.minimum(h + 1, sim.horizon - 1), following)):
            tests = [test(*at) for test in (sim.terminal, sim.allowed) if test is not None]
            tests += map(jnp.asarray, sim.limits(*at) if sim.limits else ())
            read = [*tests, observation(sim.observe, *at, dtype)]
            reward = jnp.asarray(reward, dtype) + sum(jnp.sum(part, dtype=dtype) for part in read)
        return reward, following

    def at_level(h: jax.Array) -> list[jax.Array]:
        bits = jnp.full_like(jax.random.key_data(jax.random.key(0)), h)
        return draw(jax.random.wrap_key_data(bits))

    draw = split_step(replace(sim, step=step), find_signature(sim, dtype)).draw
    return jax.vmap(at_level)(jnp.arange(sim.horizon))


def _replay(
    rng: np.random.Generator, model: BatchedSimulator, trajectories: Trajectories
) -> tuple[bool, np.ndarray]:
    """Step one varied batch on every level. Return whether it is noisy, and the levels' kinds."""
    live = np.nonzero(trajectories.running)
    rows = take(live, thin(rng, trajectories.observations[live].T, model.batch, 1.0))
    batch = take((trajectories.states, trajectories.actions, trajectories.running), rows)

    def answers(noise: list[np.ndarray], h: int) -> np.ndarray:
        return _as_rows(model.step(noise, h, *batch)).ravel()

    noise, levels = model.noise.draw(rng, model.batch), range(model.sim.horizon)
    first = np.stack([answers(noise, h) for h in levels])
    noisy = model.sim.stochastic or not all(
        np.array_equal(first[h], answers(model.noise.draw(rng, model.batch), h), equal_nan=True)
        for h in levels
    )
    kinds = merge_equal([first])
    kinds[-1] = len(kinds)  # A final payoff may fall on states that were not tried.
    return noisy, kinds


def is_periodic(
    rng: np.random.Generator,
    model: BatchedSimulator,
    trajectories: Trajectories,
    entries: tuple[int, ...],
) -> bool:
    """Return whether adding whole turns to these entries of the observation changes nothing."""
    turns = 2 * np.pi * rng.choice([-1, 0, 1], (model.batch, len(entries)))
    turns[:, 0] += 2 * np.pi * ~turns.any(axis=1)

    def on_circle(angles: np.ndarray) -> np.ndarray:
        return np.cos(angles) + 1j * np.sin(angles)

    return _commutes(rng, model, trajectories, entries, lambda it: it + turns, on_circle)


def is_symmetric(
    rng: np.random.Generator,
    model: BatchedSimulator,
    trajectories: Trajectories,
    entries: tuple[int, ...],
) -> bool:
    """Return whether the order of these entries of the observation does not matter.

    Noise with one number for each entry is permuted with them, and that must not change its law.
    """

    def permuted(array: np.ndarray) -> np.ndarray:
        if array.size != len(array) * len(entries):
            return array
        rows = array.reshape(len(array), -1)
        return np.take_along_axis(rows, np.resize(orders, rows.shape), 1).reshape(array.shape)

    orders = rng.permuted(np.tile(np.arange(len(entries)), (max(model.batch, 64), 1)), axis=1)
    if pool := take(model.noise.plain, slice(2**16)):
        one, other = _as_rows(pool), _as_rows(list(map(permuted, pool)))
        centre, scale = one.mean(axis=0), one.std(axis=0) + 1e-30
        one, other = (np.c_[np.ones(len(it)), (it - centre) / scale] for it in (one, other))
        if np.abs(one.T @ one - other.T @ other).max() > 8 * len(one) ** 0.5:
            return False
    return _commutes(rng, model, trajectories, entries, permuted, np.asarray, permuted)


def _commutes(
    rng: np.random.Generator,
    model: BatchedSimulator,
    trajectories: Trajectories,
    entries: tuple[int, ...],
    move: Callable[[np.ndarray], np.ndarray],
    canonical: Callable[[np.ndarray], np.ndarray],
    move_noise: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> bool:
    """Return whether moving and then stepping equals stepping and then moving, on every level.

    `move` and `canonical` map the entries, (n, entries). Two results agree if their canonical
    forms do. The actions are drawn from all that are tried. It takes two batches of steps a level.
    """
    places = _places_in_state(trajectories, entries)
    if not places:
        return False

    def mapped(function: Callable[..., np.ndarray], rows: np.ndarray, groups: PyTree) -> np.ndarray:
        found = rows.astype(function(rows[:, groups[0]]).dtype)
        for columns in groups:
            found[:, columns] = function(rows[:, columns])
        return found

    def outcome(step: Step, first: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        seen = (_as_rows(step.observations), [list(entries)]), (_as_rows(step.following), places)
        parts = [mapped(lambda it: canonical(first(it)), *it) for it in seen]
        others = _as_rows((step.running, step.masks, step.rewards, step.continuing))
        return np.where(step.running[:, None], np.hstack([*parts, others]), 0)

    pairs, tried = [], np.asarray(model.choices.tried)
    for h in range(model.sim.horizon):
        states, running = take((trajectories.states, trajectories.running), np.s_[h, : model.batch])
        noise, actions = model.noise.draw(rng, model.batch), rng.choice(tried, model.batch)
        moved = _as_states(mapped(move, _as_rows(states), places), states)
        plain = model.step(noise, h, states, actions, running)
        other = model.step(list(map(move_noise, noise)), h, moved, actions, running)
        pairs.append((outcome(plain, move), outcome(other, np.asarray)))
    expected, found = join(pairs, np.concatenate)
    round_off = 64 * np.finfo(model.signature.dtype).eps * np.abs(expected).max(axis=0)
    return bool(np.all(np.abs(found - expected) <= 1e-3 * expected.std(axis=0) + round_off))


def _places_in_state(trajectories: Trajectories, entries: tuple[int, ...]) -> list[list[int]]:
    """Return the first and the last columns of the state that equal each entry, or nothing."""
    live = np.nonzero(trajectories.running)
    rows = take(live, np.linspace(0, len(live[0]) - 1, 256).astype(int))
    seen = trajectories.observations[rows]
    columns = _as_rows(take(trajectories.states, rows)).astype(seen.dtype).T
    matches = [np.flatnonzero((columns == seen[:, it]).all(axis=1)) for it in entries]
    return [[it[end] for it in matches] for end in (0, -1)] if all(map(len, matches)) else []


def _as_rows(tree: PyTree) -> Float[np.ndarray, "n m"]:
    """Return all the numbers of a batch side by side."""
    leaves = [it.reshape(len(it), -1) for it in jax.tree.leaves(tree)]
    return np.concatenate(leaves, axis=1, dtype=float)


def _as_states(rows: np.ndarray, like: State) -> State:
    """Undo `_as_rows`."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(rows, np.cumsum([it[0].size for it in leaves])[:-1], axis=1)
    restored = (a.reshape(b.shape).astype(b.dtype) for a, b in zip(parts, leaves, strict=True))
    return jax.tree.unflatten(structure, restored)
