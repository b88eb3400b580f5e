"""A stochastic MDP in which only the optimal Q-function is a network, but with a gap."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import StochasticProblem, checked_action, teacher
from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_finite, check_positive
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.networks.model import Network
from jaxrl_recover.numerics.arrays import take, zeros_like_result
from jaxrl_recover.planning.simulator import Policy, Simulator

_STATES, _ACTIONS = 6, 4
_DRAWS = 64


class GapState(NamedTuple):
    decision: jax.Array  # Which decision state, or -1 for a probe state.
    point: jax.Array  # A probe state's features under every action, (d,).


class _World(NamedTuple):
    networks: Network  # A stack of H: the optimal Q-functions.
    table: jax.Array  # The decision states' features, (H, 6, 4, d).
    logits: jax.Array  # L, (6, d)
    later: jax.Array  # V*_{h+1} of each decision state, (H, 6).


def gap_mdp(
    key: jax.Array,
    dim: int = 8,
    width: int = 3,
    horizon: int = 5,
    *,
    gap: float = 0.3,
    dtype: Any = None,
) -> StochasticProblem:
    """Six decision states, with the actions 0 to 3, whose best beats the next by at least `gap`.

    Episodes start in a uniform decision state and move to state j with probability
    softmax(L x)_j. The reward f_h(x) - E[V*_{h+1}] makes a standard teacher f_h the optimal
    Q-function. `locate` gives probe states, which no episode reaches. The instance is redrawn
    until the myopic policy is not optimal, unless the horizon is 1. Algorithm 6 applies.
    """
    sizes = as_count("dim", dim), as_count("width", width), as_count("horizon", horizon)
    check_positive("gap", gap)
    check_finite("gap", gap)
    return _build(as_key(key), gap, *sizes, as_dtype(dtype))


@compiled("dim", "width", "horizon", "dtype")
def _build(
    key: jax.Array, gap: Any, dim: int, width: int, horizon: int, dtype: Any
) -> StochasticProblem:
    gap = jnp.asarray(gap, dtype)

    def redraw(drawn: tuple[int, _World | None]) -> tuple[int, _World]:
        attempt_key = jax.random.fold_in(key, drawn[0])
        return drawn[0] + 1, _draw_world(attempt_key, gap, dim, width, horizon, dtype)

    def too_easy(drawn: tuple[int, _World]) -> jax.Array:
        optimal, myopic = _best_choices(drawn[1])
        return jnp.all(optimal == myopic) & (drawn[0] < _DRAWS)

    # In a world of zeros the myopic policy is optimal, so the loop makes the first draw too.
    _, world = jax.lax.while_loop(too_easy, redraw, zeros_like_result(redraw, (0, None)))
    optimal, myopic = (Partial(_act, choices) for choices in _best_choices(world))
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Finite(jnp.arange(_ACTIONS, dtype=jnp.int32)),
        features=Partial(_features, world.table),
        step=Partial(_step, world),
        reset=Partial(_reset, jnp.zeros(dim, dtype)),
        locate=Partial(_locate),
        stochastic=True,
    )
    return StochasticProblem(
        simulator,
        TwoLayer(width),
        q=Partial(_q, world),
        optimal_policy=optimal,
        myopic_policy=myopic,
        optimal_return=take(world.networks, 0)(world.table[0]).max(axis=1).mean(),
        myopic_return=_policy_return(world, myopic),
        policy_return=Partial(_policy_return, world),
    )


def _draw_world(
    key: jax.Array, gap: jax.Array, dim: int, width: int, horizon: int, dtype: Any
) -> _World:
    level_key, logit_key = jax.random.split(key)

    def level(key: jax.Array) -> tuple[Network, jax.Array, jax.Array]:
        network_key, table_key = jax.random.split(key)
        network = teacher(network_key, dim, width, dtype=dtype)
        rows = jax.random.normal(table_key, (_STATES, _DRAWS, _ACTIONS, dim), dtype)
        values = jnp.sort(network(rows), axis=-1)
        leads = values[..., -1] - values[..., -2]
        # The first draw that leads by enough. Failing that, the best, scaled up until it does.
        kept = jnp.arange(_STATES), jnp.argmax(jnp.minimum(leads, gap), axis=1)
        stretch = jnp.where(leads[kept] < gap, 1.001 * gap / leads[kept], 1)
        table = stretch[:, None, None] * rows[kept]
        return network, table, network(table).max(axis=1)

    networks, table, values = jax.lax.map(level, jax.random.split(level_key, horizon))
    logits = 2 * jax.random.normal(logit_key, (_STATES, dim), dtype) / dim**0.5
    return _World(networks, table, logits, jnp.roll(values, -1, axis=0).at[-1].set(0))


def _outcome(world: _World, h: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The reward and the chance of each next state, for features (..., d)."""
    chances = jax.nn.softmax(x @ world.logits.T)
    return take(world.networks, h)(x) - chances @ world.later[h], chances


def _best_choices(world: _World) -> tuple[jax.Array, jax.Array]:
    """The optimal and the myopic action of each level and decision state, (H, 6)."""

    def on_level(h: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, rewards = take(world.networks, h)(world.table[h]), _outcome(world, h, world.table[h])[0]
        return jnp.argmax(q, axis=1).astype(jnp.int32), jnp.argmax(rewards, 1).astype(jnp.int32)

    return jax.vmap(on_level)(jnp.arange(len(world.table)))


def _policy_return(world: _World, policy: Policy) -> jax.Array:
    """Tabular dynamic programming over the decision states."""
    indices = jnp.arange(_STATES, dtype=jnp.int32)
    states = GapState(indices, jnp.zeros_like(world.logits))

    def back(later: jax.Array, h: jax.Array) -> tuple[jax.Array, None]:
        actions = jax.vmap(lambda state: checked_action(policy, h, state, indices[0]))(states)
        x = jax.vmap(_features, (None, None, 0, 0))(world.table, h, states, actions)
        rewards, chances = _outcome(world, h, x)
        return rewards + chances @ later, None

    levels = jnp.arange(len(world.table), dtype=jnp.int32)
    return jax.lax.scan(back, world.later[-1], levels, reverse=True)[0].mean()


def _features(table: jax.Array, h: Any, state: GapState, action: Any) -> jax.Array:
    # What is not an action has NaN features, where indexing would take the nearest one's.
    listed = table[h, state.decision, jnp.asarray(action, jnp.int32)]
    listed = jnp.where(jnp.any(action == jnp.arange(_ACTIONS)), listed, jnp.nan)
    return jnp.where(state.decision < 0, state.point, listed)


@compiled()
def _step(
    world: _World, key: jax.Array, h: Any, state: GapState, action: jax.Array
) -> tuple[jax.Array, GapState]:
    reward, chances = _outcome(world, h, _features(world.table, h, state, action))
    index = jax.random.choice(key, _STATES, p=chances).astype(jnp.int32)
    return reward, GapState(index, jnp.zeros_like(state.point))


def _reset(origin: jax.Array, key: jax.Array) -> GapState:
    return GapState(jax.random.randint(key, (), 0, _STATES, jnp.int32), origin)


def _locate(h: Any, x: jax.Array) -> tuple[GapState, jax.Array]:
    return GapState(jnp.int32(-1), x), jnp.int32(0)


def _q(world: _World, h: Any, state: GapState, action: Any) -> jax.Array:
    return take(world.networks, h)(_features(world.table, h, state, action))


def _act(choices: jax.Array, h: Any, state: GapState) -> jax.Array:
    return choices[h, state.decision]
