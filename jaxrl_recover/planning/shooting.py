"""Random shooting: sequences of actions that try to earn more than a plan's Q says can be earned.

One that does shows the plan to be wrong, however far from the policy its reward lies. Independent
draws seldom keep to one course or reach a corner, so half of the sequences are made to.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real, Shaped

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import Ball, Box, Finite, Integers, Unbounded
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    map_states,
    random_actions,
    spread_actions,
)
from jaxrl_recover.mdp.simulator import Signature, Simulator, State
from jaxrl_recover.numerics.arrays import take, unit_rows
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.settings import ValidationTuning

_SIGMAS = 5


def shooting_gain(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    starts: State,
    values: Float[Array, " episodes"],
    tuning: ValidationTuning,
) -> tuple[Float[Array, ""], Int[Array, " horizon"]]:
    """Return how much more than Q the best sequence surely earns, and the steps on each level.

    The sequences begin at the policy's own `starts`, to which its Q gave these `values`. Under
    noise, the luckiest sequence is played again as many times as there are sequences.
    """
    sim, levels = policy.sim, jnp.arange(policy.sim.horizon, dtype=jnp.int32)
    count = len(values) * (1 if sim.sequential else 4)  # A sequential one plays them in turn.
    count = min(count, max(tuning.shooting_steps // sim.horizon, tuning.min_sequences))

    def value(state: State) -> Array:
        return policy.predict(levels[0], state, policy.maximize(levels[0], state).action)

    def start_episodes(key: Array, numbers: Array) -> tuple[Episodes, Array]:
        if sim.sequential:  # Its state cannot be set.
            start = begin_at_reset(key, sim, signature, len(numbers))
            return start, jnp.where(start.running, map_states(sim, value, start), 0)
        states, expected = take((starts, values), numbers % len(values))
        return begin(sim, signature, levels[0], states, len(numbers)), expected

    def play(actions: Array, key: Array, numbers: Array) -> PyTree:
        reset_key, step_key = jax.random.split(key)

        def step(episodes: Episodes, h: Array) -> tuple[Episodes, Array]:
            after = advance(step_key, sim, signature, h, episodes, actions[h][numbers], since=0)
            return after, after.steps - episodes.steps

        start, expected = start_episodes(reset_key, numbers)
        end, steps = jax.lax.scan(step, start, levels)
        return end.returns - expected.astype(signature.dtype), steps

    def play_all(actions: Array, key: Array) -> tuple[Array, PyTree]:
        gains, steps = in_batches(key, sim, 2 * count, partial(play, actions))
        # Wild actions can make a sound simulator overflow.
        gains = jnp.where(jnp.isfinite(gains), gains, -jnp.inf).ravel()
        return jnp.broadcast_to(actions[:, jnp.argmax(gains), None], actions.shape), (gains, steps)

    action_key, play_key = jax.random.split(key)
    actions = shooting_sequences(action_key, sim, signature, count)
    keys = jax.random.split(play_key, 1 + sim.stochastic)
    _, (gains, steps) = jax.lax.scan(play_all, actions, keys)
    repeated = Value.of(gains[-1])
    gain = repeated.mean - _SIGMAS * repeated.stderr if sim.stochastic else gains.max()
    return gain, steps.sum(axis=(0, 1), dtype=jnp.int32)


def shooting_sequences(
    key: Array, sim: Simulator, signature: Signature, count: int
) -> Shaped[Array, "horizon sequences *action"]:
    """Return `count` random sequences, and `count` that are constant, switched or bang-bang."""
    drawn = random_actions(key, sim, signature, (sim.horizon + 1) * count)
    drawn = drawn.reshape(sim.horizon + 1, count, *drawn.shape[1:])
    if isinstance(sim.actions, Finite):
        constants = spread_actions(key, sim, signature, count)
        corners = np.arange(min(count, len(sim.actions.array)))
    else:
        assert not isinstance(sim.actions, Integers)  # The planners refuse them.
        extremes = _extreme_actions(sim.actions, count // 4).astype(drawn.dtype)
        constants, corners = jnp.concatenate([extremes, drawn[-1]]), np.arange(len(extremes))
    return jnp.concatenate([drawn[:-1], constants[_patterns(sim.horizon, count, corners)]], axis=1)


def _patterns(
    horizon: int, count: int, corners: Int[np.ndarray, " corners"]
) -> Int[np.ndarray, "horizon count"]:
    """Return which of the constant actions each sequence takes on each level.

    They are always the same, and so compile no code.
    """
    rng, levels, quarter = np.random.default_rng(0), np.arange(horizon)[:, None], count // 4
    constant = np.tile(np.arange(count - 2 * quarter), (horizon, 1))
    # The first few corners come up most often, and so do switches on the last level.
    odds = 1 / (1 + corners)
    switch = np.minimum(rng.integers(1, horizon + horizon // 2 + 1, quarter), horizon - 1)
    before, after = rng.choice(corners, (2, quarter), p=odds / odds.sum())
    bang_bang = rng.choice(corners, (horizon, quarter))
    return np.hstack([constant, np.where(levels < switch, before, after), bang_bang])


def _extreme_actions(actions: Box | Ball | Unbounded, most: int) -> Real[Array, "n m"]:
    """Return up to `most` actions: corners, the centre and the middles of faces."""
    dim = actions.dim
    ones, axes = np.ones((1, dim)), np.eye(min(dim, most), dim)
    if dim < most.bit_length():
        corners = 2.0 * (np.arange(2**dim)[:, None] >> np.arange(dim) & 1) - 1
    else:
        corners = np.random.default_rng(0).choice([-1.0, 1.0], (most, dim))
    signs = np.vstack([ones, -ones, 0 * ones, 2 * axes - 1, axes, -axes, 1 - 2 * axes, corners])
    signs = signs[np.sort(np.unique(signs, axis=0, return_index=True)[1])][:most]
    if isinstance(actions, Box):
        low, high = (jnp.asarray(end, float) for end in (actions.low, actions.high))
        middle = low / 2 + high / 2
        return jnp.where(signs > 0, high, jnp.where(signs < 0, low, middle))
    points = jnp.asarray(signs)
    if isinstance(actions, Ball):
        return jnp.asarray(actions.radius, points.dtype) * unit_rows(points)
    return points
