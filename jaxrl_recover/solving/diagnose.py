"""What a simulator's traced operations, and a few steps, show about it."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.noise import HOST_DRAWS, reads_first
from jaxrl_recover.mdp.outside_randomness import outside_randomness
from jaxrl_recover.mdp.rollouts import advance, begin_at_reset, permitted, random_actions
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, find_signature, with_horizon
from jaxrl_recover.mdp.traced import Trace
from jaxrl_recover.numerics.arrays import as_plain_array
from jaxrl_recover.storage.identity import fingerprint, same_answers

_REPLAYED_LEVELS, _TIMED_SECONDS = 8, 0.01


class Facts(NamedTuple):
    """A function that runs on the host may use all of its arguments, so it counts as doing so."""

    signature: Signature
    noisy: bool  # `step` uses its key.
    random_start: bool  # `reset` uses its key.
    timed: bool  # `step`, `terminal`, `allowed` or `limits` uses the level.
    on_host: bool  # `step` calls out of JAX.


def diagnose(sim: Simulator, dtype: np.dtype) -> Facts:
    """Read the facts from traced operations."""
    signature, key = find_signature(sim, dtype), jax.eval_shape(jax.random.key, 0)
    state, action = signature.state, signature.action
    if not any(leaf.size for leaf in jax.tree.leaves(state)):
        raise ValueError("reset must return a state that holds a number. If none is needed, use 0.")

    def at_level(h: jax.Array, key: jax.Array, state: PyTree, action: jax.Array) -> PyTree:
        tests: list[Callable[..., PyTree]] = [
            it for it in (sim.terminal, sim.allowed, sim.limits) if it
        ]
        return sim.step(key, h, state, action), [test(h, state) for test in tests]

    step = Trace.of(sim.step, ((key, LEVEL, state, action), {}))
    return Facts(
        signature,
        noisy=reads_first(sim.step, key, LEVEL, state, action),
        random_start=reads_first(sim.reset, key),
        timed=sim.horizon is not None and reads_first(at_level, LEVEL, key, state, action),
        on_host=fingerprint(step.jaxpr).calls_host,
    )


def replay(key: jax.Array, sim: Simulator, facts: Facts, count: int) -> tuple[Facts, int]:
    """Test a host's `step` on `count` short episodes. Return the facts, and the steps taken."""
    if not facts.on_host:
        return facts, 0
    run = partial(short_episodes, key, sim=sim, dtype=facts.signature.dtype, count=count)
    draws = HOST_DRAWS.count
    (steps, *first), (_, *again), (more, *other) = (
        jax.device_get(run(np.int32(it))) for it in (0, 0, 1)
    )
    if not same_answers(first, again):
        raise outside_randomness("step or reset")
    # A draw that changed nothing here may yet decide a rare outcome.
    noisy = sim.stochastic or HOST_DRAWS.count > draws or not same_answers(first, other)
    return facts._replace(noisy=noisy), 2 * int(steps) + int(more)


def steps_a_second(key: jax.Array, sim: Simulator, facts: Facts, most: float) -> tuple[float, int]:
    """Time a host's `step` on ever larger batches. Return its rate, and the steps taken."""
    taken = 0
    for count in (4, 64, 1024, 16_384):
        run = partial(short_episodes, key, np.int32(0), sim, facts.signature.dtype, count)
        steps = int(run()[0])  # It compiles.
        started = time.perf_counter()
        jax.block_until_ready(run())
        seconds, taken = time.perf_counter() - started, taken + 2 * steps
        if seconds > _TIMED_SECONDS:
            return max(steps, 1) / seconds, taken
        if 16 * taken > most:
            break
    return math.inf, taken


@compiled("dtype", "count", level=1)
def short_episodes(
    key: jax.Array, variant: np.int32, sim: Simulator, dtype: np.dtype, count: int
) -> list[jax.Array]:
    """Return the steps taken, and then the rewards and states of a few levels of random actions.

    `variant` changes the keys of the steps alone. The levels are spread over the horizon.
    """
    sim = with_horizon(sim, _REPLAYED_LEVELS) if sim.horizon is None else sim
    signature, (start_key, action_key, step_key) = (
        find_signature(sim, dtype),
        jax.random.split(key, 3),
    )

    def level(episodes: PyTree, h: PyTree) -> PyTree:
        actions = random_actions(jax.random.fold_in(action_key, h), sim, signature, count)
        actions = permitted(sim, h, episodes.states, actions)
        after = advance(jax.random.fold_in(step_key, variant), sim, signature, h, episodes, actions)
        return after._replace(returns=episodes.returns), (after.returns, after.states)

    levels = np.linspace(0, sim.horizon - 1, min(sim.horizon, _REPLAYED_LEVELS)).astype(np.int32)
    end, seen = jax.lax.scan(level, begin_at_reset(start_key, sim, signature, count), levels)
    return [end.steps, *map(as_plain_array, jax.tree.leaves(seen))]
