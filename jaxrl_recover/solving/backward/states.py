"""Where the states come from: episodes that stray from a policy, thinned where they crowd."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, concurrently
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    permitted,
    random_actions,
    returns_to_go,
    stuck,
)
from jaxrl_recover.mdp.simulator import (
    BatchPolicy,
    Policy,
    Signature,
    Simulator,
    State,
    conform,
    find_signature,
    nothing_allowed,
)
from jaxrl_recover.numerics.arrays import choose, take
from jaxrl_recover.solving.backward.choices import Choices
from jaxrl_recover.solving.backward.labels import Cost
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.diagnose import count_threads
from jaxrl_recover.solving.policy import observation

_PROBED_EPISODES, _PROBES_AN_EPISODE = 4, 4
_LONGEST_DETOUR = 10  # Steps, on average, for which a policy is left.
_HASHES = 2**20
_RESOLUTIONS = [2 ** (it / 2) for it in range(-4, 11)]  # Cells to a unit of the inputs.


class Trajectories(NamedTuple):
    """Episodes side by side, (H, episodes, ...). Each level holds what preceded its step."""

    states: State
    observations: jax.Array
    running: jax.Array
    actions: jax.Array
    rewards: jax.Array
    finite: jax.Array  # The observation, and the step's reward.
    stuck: jax.Array  # No action was allowed.


class _Walk(NamedTuple):
    episodes: Episodes
    held: jax.Array  # Random actions.
    straying: jax.Array


@compiled("count", "dtype")
def play(
    key: jax.Array,
    sim: Simulator,
    choices: Choices,
    policy: Policy | None,
    stray: jax.Array | float,
    refill: jax.Array | bool,
    count: int,
    dtype: np.dtype,
) -> Trajectories:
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

    def level(walk: _Walk, h: jax.Array) -> tuple[_Walk, Trajectories]:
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
            actions = jax.vmap(choose)(straying, held, _act(policy, h, episodes.states, held))
        actions = permitted(sim, h, episodes.states, actions)
        after = advance(step_key, sim, signature, h, episodes, actions)
        seen = see(h, episodes.states)
        finite = jnp.isfinite(after.returns) & (jnp.isfinite(seen).all(1) | ~episodes.running)
        outcome = after.returns, finite, stuck(sim, h, episodes)
        trail = Trajectories(episodes.states, seen, episodes.running, actions, *outcome)
        rows = _survivors(keys[3], after.running & finite, refill)
        states, running, held = take((after.states, after.running & finite, held), rows)
        return _Walk(episodes._replace(states=states, running=running), held, straying), trail

    start = begin_at_reset(reset_key, sim, signature, count)
    held = jnp.zeros((count, *choices.tried.shape[1:]), choices.tried.dtype)
    walk = _Walk(start, held, jnp.zeros(count, bool))
    return jax.lax.scan(level, walk, jnp.arange(horizon, dtype=jnp.int32))[1]


def _act(policy: Policy, h: jax.Array, states: State, like: jax.Array) -> jax.Array:
    if isinstance(policy, BatchPolicy):
        return policy.actions(h, states).astype(like.dtype)
    return jax.vmap(lambda it: conform("policy's action", policy(h, it), like[0]))(states)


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
    kept = min(count, x.shape[1])

    def cells_at(resolution: float) -> np.ndarray:
        corners = np.floor(x * resolution).astype(np.int64)
        return np.einsum("i,in->n", factors, corners) % (_HASHES - 3)

    def occupied(resolution: float) -> int:
        return int(np.count_nonzero(np.bincount(cells_at(resolution))))

    cells = cells_at(_RESOLUTIONS[bisect.bisect_left(_RESOLUTIONS[:-1], kept / 4, key=occupied)])
    crowding = power * np.log(np.bincount(cells)[cells]) - rng.gumbel(size=len(cells))
    return np.resize(rng.permutation(np.argpartition(crowding, kept - 1)[:kept]), count)


@compiled("borrowed")
def level_states(
    key: jax.Array, h: jax.Array, own: State, running: jax.Array, pool: State, borrowed: int
) -> State:
    """Level h's own states and `borrowed` more. The pool also stands in for ended ones."""
    size, count = len(jax.tree.leaves(pool)[0]), running.shape[1]
    others = take(pool, jax.random.randint(key, (count + borrowed,), 0, size))
    mine = jax.vmap(choose)(running[h], take(own, h), take(others, slice(count)))
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b[count:]]), mine, others)


@dataclasses.dataclass
class Player:
    """Episodes run in batches of one size, so that they share one program."""

    sim: Simulator
    signature: Signature
    choices: Choices
    batch: int
    endless: bool  # `sim` is the first steps of an endless problem.
    steps: int = 0

    def explore(
        self, key: jax.Array, policy: Policy | None, batches: int, stray: float, refill: bool
    ) -> Trajectories:
        return _side_by_side(self._play(key, [policy], batches, stray, refill))

    def returns(
        self, key: jax.Array, policies: Sequence[NetworkPolicy], batches: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of paired episodes, (policies, episodes), and what each policy's value expected."""
        pairs = self._play(key, policies, batches, 0.0, False, _earned)
        earned, expected = np.concatenate(pairs, axis=1).reshape(2, len(policies), -1)
        return earned, expected

    def count(self, h: int, cost: Cost) -> None:
        self.steps += int(np.sum(np.asarray(cost.steps), dtype=np.int64))
        if not np.all(finite := np.asarray(cost.finite)):
            raise _not_finite(
                f"near level {h}, for the action {self.choices.tried[finite.argmin()]}"
            )

    def _play(
        self,
        key: jax.Array,
        policies: Sequence[Policy | None],
        batches: int,
        stray: float,
        refill: bool,
        keep: Callable[..., PyTree] = lambda policy, trail: trail,
    ) -> list[PyTree]:
        """What `keep` takes from each batch of each policy."""

        def one(job: tuple[Policy | None, jax.Array]) -> tuple[PyTree, int]:
            (policy, key), dtype = job, self.signature.dtype
            trail = play(key, self.sim, self.choices, policy, stray, refill, self.batch, dtype)
            _check(trail)
            return keep(policy, trail), int(np.count_nonzero(trail.running))

        jobs = itertools.product(policies, jax.random.split(key, batches))
        played = concurrently(one, jobs, count_threads(self.sim))
        self.steps += sum(steps for _, steps in played)
        return [kept for kept, _ in played]


def _check(trail: Trajectories) -> None:
    if np.any(flags := np.asarray(trail.stuck)):
        at = tuple(np.argwhere(flags)[0].tolist())
        state = jax.tree.map(str, take(trail.states, at))
        raise nothing_allowed(f"at level {at[0]}, in the state {state!s:.300}")
    if not np.all(finite := np.asarray(trail.finite)):
        at = tuple(np.argwhere(~finite)[0].tolist())
        state, action = jax.tree.map(str, take((trail.states, trail.actions), at))
        raise _not_finite(f"at level {at[0]}, for the action {action} in the state {state!s:.300}")


def _not_finite(where: str) -> ValueError:
    return ValueError(
        f"a reward from step, a state or its observation is NaN or infinite {where}. "
        "solve tries every action in every state that it can reach: clip the state, "
        "mark such states terminal, mask the action with allowed, or give a finite penalty."
    )


@compiled(level=0)
def with_random_episodes(guided: Trajectories, random: Trajectories) -> Trajectories:
    """A policy that stops never shows what lies beyond, and the bound needs values there."""
    return _side_by_side([guided, take(random, np.s_[:, ::2])])


@compiled(level=0)
def _side_by_side(trails: list[Trajectories]) -> Trajectories:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *trails)


@compiled(level=1)
def _earned(policy: NetworkPolicy, trail: Trajectories) -> jax.Array:
    expected = take(policy.levels, 0).worth(policy.view(trail.observations[0]))
    earned = returns_to_go(policy.discount, trail.rewards)[0]
    return jnp.stack([earned, jnp.where(trail.running[0], expected, 0)])
