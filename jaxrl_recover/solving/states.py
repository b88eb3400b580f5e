"""Where the states come from: episodes that stray from a policy, thinned where they crowd."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import choose, take
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    random_actions,
)
from jaxrl_recover.planning.signature import Signature, conform, find_signature
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.solving.choices import Choices
from jaxrl_recover.solving.policy import NetworkPolicy
from jaxrl_recover.solving.view import observation
from jaxrl_recover.tracing import compiled

_PROBED_EPISODES, _PROBES_AN_EPISODE = 4, 4
_LONGEST_DETOUR = 10  # Steps, on average, for which a policy is left.
_HASHES = 2**20


class Trail(NamedTuple):
    """Episodes side by side, (H, episodes, ...). Each level holds what preceded its step."""

    states: State
    observations: jax.Array
    running: jax.Array
    actions: jax.Array
    rewards: jax.Array
    finite: jax.Array  # The observation, and the step's reward.


class _Walk(NamedTuple):
    episodes: Episodes
    held: jax.Array  # Random actions.
    straying: jax.Array


@compiled("count", "dtype")
def play(
    key: jax.Array,
    sim: Simulator,
    choices: Choices,
    policy: NetworkPolicy | None,
    stray: jax.Array | float,
    refill: jax.Array | bool,
    count: int,
    dtype: Any,
) -> Trail:
    """Episodes from `reset`. With no policy, every action is random.

    Otherwise the share of an episode's actions that are random is between 0 and `stray`. A random
    action is kept for a while, since one drawn afresh at every step goes nowhere. With `refill`,
    an episode that ends is replaced by a copy of another.
    """
    signature, horizon = find_signature(sim, dtype), sim.horizon
    reset_key, step_key, pace_key, walk_key = jax.random.split(key, 4)
    see = jax.vmap(partial(observation, sim.observe, dtype=dtype), (None, 0))
    longest = max(horizon / 4 if policy is None else min(horizon / 16, _LONGEST_DETOUR), 1)
    pace = longest ** -jax.random.uniform(pace_key, (count,))
    chances = stray * jnp.linspace(0, 1, count) ** 2

    def level(walk: _Walk, h: jax.Array) -> tuple[_Walk, Trail]:
        keys = jax.random.split(jax.random.fold_in(walk_key, h), 4)
        coins = jax.random.uniform(keys[0], (3, count))
        renew = (coins[0] < pace) | (h == 0)
        held = jax.vmap(choose)(renew, _random(keys[1], sim, signature, choices, count), walk.held)
        straying, episodes = jnp.where(renew, coins[1] < chances, walk.straying), walk.episodes
        if sim.probe is not None:
            jump = (coins[2] < _PROBES_AN_EPISODE / horizon) | (h == 0)
            jump &= (stray > 0) & (jnp.arange(count) % _PROBED_EPISODES == 1)
            episodes = _probed(keys[2], sim, signature, h, episodes, jump)
        actions = held
        if policy is not None:
            actions = jax.vmap(choose)(straying, held, policy.actions(h, episodes.states))
        after = advance(step_key, sim, signature, h, episodes, actions)
        seen = see(h, episodes.states)
        finite = jnp.isfinite(after.returns) & (jnp.isfinite(seen).all(1) | ~episodes.running)
        trail = Trail(episodes.states, seen, episodes.running, actions, after.returns, finite)
        rows = _survivors(keys[3], after.running & finite, refill)
        states, running, held = take((after.states, after.running & finite, held), rows)
        return _Walk(episodes._replace(states=states, running=running), held, straying), trail

    start = begin_at_reset(reset_key, sim, signature, count)
    held = jnp.zeros((count, *choices.tried.shape[1:]), choices.tried.dtype)
    walk = _Walk(start, held, jnp.zeros(count, bool))
    return jax.lax.scan(level, walk, jnp.arange(horizon, dtype=jnp.int32))[1]


def _random(
    key: jax.Array, sim: Simulator, signature: Signature, choices: Choices, count: int
) -> jax.Array:
    """Half of a continuous set's are tried actions, which include its extremes."""
    listed_key, uniform_key = jax.random.split(key)
    uniform = random_actions(uniform_key, sim, signature, count)
    if isinstance(sim.actions, Finite):
        return uniform
    index = jax.random.randint(listed_key, (count,), -len(choices.tried), len(choices.tried))
    return jnp.where(index[:, None] < 0, uniform, choices.tried[index])


def _probed(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: jax.Array,
    episodes: Episodes,
    jump: jax.Array,
) -> Episodes:
    def probe(key: jax.Array) -> State:
        assert sim.probe is not None
        return conform("state", sim.probe(key, h)[0], signature.state)

    found = begin(sim, signature, h, jax.vmap(probe)(jax.random.split(key, len(jump))), len(jump))
    jump &= found.running
    states = jax.vmap(choose)(jump, found.states, episodes.states)
    return episodes._replace(states=states, running=episodes.running | jump)


def _survivors(key: jax.Array, running: jax.Array, refill: jax.Array | bool) -> jax.Array:
    """Each episode's own number, or if it ended and is refilled, that of one that did not."""
    ranks = jax.random.randint(key, running.shape, 0, jnp.maximum(running.sum(), 1))
    others = jnp.nonzero(running, size=len(running))[0][ranks]
    return jnp.where(refill & ~running & running.any(), others, jnp.arange(len(running)))


def thin(rng: np.random.Generator, x: np.ndarray, count: int, power: float) -> np.ndarray:
    """The numbers of `count` columns of x. Their odds fall as this power of their cell's count."""
    factors = rng.integers(1, 2**31, len(x))
    for resolution in 2.0 ** np.arange(-2, 5.5, 0.5):
        cells = factors @ np.floor(x * resolution).astype(np.int64) % (_HASHES - 3)
        counts = np.bincount(cells)
        if np.count_nonzero(counts) >= min(count, len(cells)) / 4:
            break
    crowding = power * np.log(counts[cells]) - rng.gumbel(size=len(cells))
    return np.resize(rng.permutation(np.argsort(crowding)[:count]), count)


@compiled("borrowed")
def level_states(
    key: jax.Array, h: jax.Array, own: State, running: jax.Array, pool: State, borrowed: int
) -> State:
    """Level h's own states and `borrowed` more. The pool also stands in for ended ones."""
    size, count = len(jax.tree.leaves(pool)[0]), running.shape[1]
    others = take(pool, jax.random.randint(key, (count + borrowed,), 0, size))
    mine = jax.vmap(choose)(running[h], take(own, h), take(others, slice(count)))
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[count:]]), mine, others)
