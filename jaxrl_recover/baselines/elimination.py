"""Arm elimination: the best that an online learner can do on the MDPs of Theorem 4.9."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, pytree, raises_host_errors
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import as_count, as_dtype, as_floats, as_key
from jaxrl_recover.planning.episodes import Episodes, advance, begin_at_reset
from jaxrl_recover.planning.simulator import (
    Policy,
    Simulator,
    State,
    check_simulator,
    find_signature,
)


@pytree
class Elimination:
    """What `arm_elimination` found.

    Attributes:
        policy: It plays the best arm seen on each level.
        episodes: How many were run.
        ok: Whether it earned `best_reward` on every level of one episode.
    """

    policy: Policy
    episodes: jax.Array
    ok: jax.Array


class _Search(NamedTuple):
    arms: jax.Array  # The best so far on each level, (H,).
    rewards: jax.Array  # What they earned.
    episodes: jax.Array
    ok: jax.Array  # Of the last episode: an arm's reward may depend on the arms before it.


@raises_host_errors
def arm_elimination(
    key: jax.Array, sim: Simulator, *, best_reward: Any = 1.0, max_episodes: int | None = None
) -> Elimination:
    """Treat each level as a bandit, and try its arms in random order until one earns enough.

    Every episode tries a new arm on every level that is still open. Only `reset` and `step`
    are run. The policy is optimal if a reward depends on the level and the action alone.

    Args:
        key: A JAX random key.
        sim: Deterministic, with `Finite` actions.
        best_reward: The most that one step can earn. An arm that earns less is eliminated.
        max_episodes: None allows one for each arm, which always suffices.
    """
    check_simulator(sim)
    if not isinstance(sim.actions, Finite) or sim.stochastic:
        raise ValueError("sim must be deterministic and have Finite actions")
    best_reward = as_floats("best_reward", best_reward)
    if best_reward.ndim:
        raise ValueError(f"best_reward must be a single number, got shape {best_reward.shape}")
    limit = len(sim.actions.array)
    if max_episodes is not None:
        limit = min(limit, as_count("max_episodes", max_episodes))
    return _eliminate(as_key(key), sim, sim.actions.array, best_reward, limit)


@compiled()
def _eliminate(
    key: jax.Array, sim: Simulator, actions: jax.Array, best_reward: jax.Array, limit: int
) -> Elimination:
    order_key, run_key = jax.random.split(key)
    signature = find_signature(sim, as_dtype(None))
    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    arms = jnp.broadcast_to(jnp.arange(len(actions)), (sim.horizon, len(actions)))
    orders = jax.random.permutation(order_key, arms, axis=1, independent=True)
    slack = 64 * jnp.finfo(signature.dtype).eps * jnp.abs(best_reward)

    def is_open(search: _Search) -> jax.Array:
        return search.rewards < best_reward - slack

    def run_episode(search: _Search) -> _Search:
        reset_key, step_key = jax.random.split(jax.random.fold_in(run_key, search.episodes))
        tried = jnp.where(is_open(search), orders[:, search.episodes], search.arms)

        def play(episode: Episodes, h: jax.Array) -> tuple[Episodes, jax.Array]:
            episode = episode._replace(returns=jnp.zeros_like(episode.returns))
            episode = advance(step_key, sim, signature, h, episode, actions[tried[h], None])
            return episode, episode.returns[0]

        _, rewards = jax.lax.scan(play, begin_at_reset(reset_key, sim, signature, 1), levels)
        kept = jnp.where(rewards > search.rewards, tried, search.arms)
        ok = jnp.all(jnp.abs(rewards - best_reward) <= slack)
        return _Search(kept, jnp.fmax(rewards, search.rewards), search.episodes + 1, ok)

    nothing = jnp.full(sim.horizon, -jnp.inf, signature.dtype)
    start = _Search(orders[:, 0], nothing, jnp.int32(0), jnp.bool_(False))
    search = jax.lax.while_loop(
        lambda search: is_open(search).any() & (search.episodes < limit), run_episode, start
    )
    return Elimination(Partial(_act, actions[search.arms]), search.episodes, search.ok)


def _act(actions: jax.Array, h: Any, state: State) -> jax.Array:
    return actions[h]
