"""What random episodes show about a simulator: its randomness, its clocks, what to look at."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import Episodes, advance, permitted
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    Signature,
    Simulator,
    allowed_rows,
    find_signature,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.features import Features, Moves, choose_view
from jaxrl_recover.solving.backward.states import Player, Trajectories
from jaxrl_recover.solving.policy import observation
from jaxrl_recover.storage.identity import digest_arrays, fingerprint, same_answers

SURVEY_BATCHES, REPLAYS = 4, 4
_FEW_ENTRIES = 20
_SHORT_HORIZON = 8  # Below it, levels have little to gain from being alike.

_Answers: TypeAlias = tuple[PyTree, ...]
"""Rewards, whether episodes go on, the observations before and after, and the masks."""


class Pilot(NamedTuple):
    noisy: bool  # Steps depend on their keys, whatever the simulator says.
    clocked: bool  # A state tells its level, so it is no use on another.
    stationary: bool  # All levels but the last behave alike.
    whole: bool  # Observations are a few whole numbers.
    view: Features

    @property
    def steady(self) -> bool:
        """Whether one set of transitions serves all levels but the last."""
        return self.stationary and not self.noisy


def survey(key: jax.Array, player: Player, trail: Trajectories) -> Pilot:
    """From a trail of random episodes, of which one batch is replayed."""
    sim, running = player.sim, np.asarray(trail.running)
    if not running.any():
        raise ValueError("every state that reset gives is terminal, so there is nothing to solve")
    first, entries = _first_batch(trail, player.batch)
    clocked = bool(_clocks(np.asarray(entries), running[:, : player.batch]).any())

    def replay(key: jax.Array, levels: np.ndarray) -> _Answers:
        player.steps += int(running[:, : player.batch].sum())
        return jax.device_get(_replay(key, sim, first, levels))

    levels, (one, other) = np.arange(sim.horizon, dtype=np.int32), jax.random.split(key)
    answers = replay(one, levels)
    noisy = _is_noisy(sim, player.signature, answers, partial(replay, levels=levels), one, other)
    stationary = not clocked and sim.horizon >= _SHORT_HORIZON
    stationary = stationary and _agree(*take((answers, replay(one, 0 * levels)), slice(-1)))
    seen, actions, rewards = map(np.asarray, (trail.observations, trail.actions, trail.rewards))
    varying = (np.ptp(seen[running], axis=0) > 0) & ~_clocks(seen, running)
    h = np.flatnonzero(running.any(axis=1))[-1]
    final = take(Moves(seen, actions, rewards), (h, running[h]))
    earned, going_on, before, after, _ = take(answers, slice(-1))
    moves = Moves(before, actions[:-1, : player.batch], earned, after - before)
    view = choose_view(seen[running], varying, final, take(moves, going_on))
    whole = seen.shape[-1] <= _FEW_ENTRIES and not np.any(seen[running] % 1)
    return Pilot(noisy, clocked, stationary, whole, view)


def depends_on_key(
    key: jax.Array, sim: Simulator, signature: Signature, count: int
) -> tuple[bool, int]:
    """As the survey finds it, but from `count` episodes. Also the steps that this took."""
    sim = with_horizon(sim, _SHORT_HORIZON) if sim.horizon is None else sim
    player = Player(sim, signature, make_choices(sim.actions, signature.dtype), count, False)
    explore_key, one, other = jax.random.split(key, 3)
    trail, levels = player.explore(explore_key, None, 1, 1.0, True), np.arange(sim.horizon)

    def replay(key: jax.Array) -> _Answers:
        return jax.device_get(_replay(key, sim, trail, levels.astype(np.int32)))

    return _is_noisy(sim, signature, replay(one), replay, one, other), 4 * player.steps


def _is_noisy(
    sim: Simulator,
    signature: Signature,
    answers: _Answers,
    replay: Callable[[jax.Array], _Answers],
    one: jax.Array,
    other: jax.Array,
) -> bool:
    """`answers` are those to the key `one`. Randomness from anywhere else raises an error."""

    def traced() -> tuple[str, str]:
        step = jax.make_jaxpr(lambda *arguments: sim.step(*arguments))
        found = step(one, LEVEL, signature.state, signature.action)
        return fingerprint(found.jaxpr).digest, digest_arrays(found.consts)

    again = jax.tree.leaves(replay(one))
    if traced() != traced() or not same_answers(jax.tree.leaves(answers), again):
        raise ValueError(
            "step gives different results for the same key, so its randomness does not come from "
            "its key. Draw from the key alone, by jax.random, or in an adapter from its rng."
        )
    return sim.stochastic or not _agree(answers, replay(other))


@compiled("count")
def _first_batch(trail: Trajectories, count: int) -> tuple[Trajectories, jax.Array]:
    """And the entries of its states, which may hold more than is observed."""
    first = take(trail, np.s_[:, :count])
    entries = partial(observation, None, jnp.int32(0), dtype=trail.rewards.dtype)
    return first, jax.vmap(jax.vmap(entries))(first.states)


@compiled()
def _replay(key: jax.Array, sim: Simulator, trail: Trajectories, levels: np.ndarray) -> _Answers:
    """The answers to each level's states and actions, when they are posed on `levels`."""
    dtype = trail.rewards.dtype
    see = jax.vmap(partial(observation, sim.observe, dtype=dtype), (None, 0))

    def answer(row: tuple[jax.Array, Trajectories]) -> _Answers:
        h, step = row
        start = Episodes(step.states, jnp.zeros_like(step.rewards), step.running, jnp.int32(0))
        actions = permitted(sim, h, step.states, step.actions)
        after = advance(key, sim, find_signature(sim, dtype), h, start, actions)
        masks = (
            None if sim.allowed is None else jax.vmap(partial(allowed_rows, sim, h))(step.states)
        )
        following = see(jnp.minimum(h + 1, sim.horizon - 1), after.states)
        return after.returns, after.running, see(h, step.states), following, masks

    return jax.lax.map(answer, (levels, trail))


def _agree(first: _Answers, second: _Answers) -> bool:
    """One program gave both, so round-off is no excuse."""
    return jax.tree.all(jax.tree.map(partial(np.array_equal, equal_nan=True), first, second))


def _clocks(entries: np.ndarray, running: np.ndarray) -> np.ndarray:
    """Which entries of (H, episodes, m) are the same within each level, and not across them."""
    live = running[..., None]
    low, high = (
        entries.min(1, initial=np.inf, where=live),
        entries.max(1, initial=-np.inf, where=live),
    )
    return (low >= high).all(axis=0) & (low.min(axis=0) < high.max(axis=0))
