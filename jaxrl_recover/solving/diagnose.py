"""What a simulator's traced operations, and a few steps, show about it."""

import math
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.noise import HOST_DRAWS, reads_first
from jaxrl_recover.mdp.outside_randomness import outside_randomness
from jaxrl_recover.mdp.rollouts import advance, begin_at_reset, permitted, random_actions
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, find_signature, with_horizon
from jaxrl_recover.mdp.traced import Trace
from jaxrl_recover.numerics.arrays import as_plain_array
from jaxrl_recover.storage.identity import fingerprint, same_answers

_REPLAYED_LEVELS = 8
_MIN_TIMED_SECONDS = 0.01  # A shorter timing would be mostly overhead.


class Facts(NamedTuple):
    """What a simulator depends on. A function on the host counts as using all of its arguments.

    Attributes:
        noisy: `step` uses its key.
        random_start: `reset` uses its key.
        timed: `step`, `terminal`, `allowed` or `limits` uses the level.
        on_host: `step` calls out of JAX.
    """

    signature: Signature
    noisy: bool
    random_start: bool
    timed: bool
    on_host: bool


def diagnose(sim: Simulator, dtype: np.dtype) -> Facts:
    """Return the facts that the simulator's traced operations show."""
    signature, key = find_signature(sim, dtype), jax.eval_shape(jax.random.key, 0)
    state, action = signature.state, signature.action
    if not any(leaf.size for leaf in jax.tree.leaves(state)):
        raise ValueError("reset must return a state that holds a number. If none is needed, use 0.")

    def at_level(h: Int[Array, ""], key: jax.Array, state: PyTree, action: jax.Array) -> PyTree:
        hooks: tuple[Any, ...] = sim.terminal, sim.allowed, sim.limits
        return sim.step(key, h, state, action), [hook(h, state) for hook in hooks if hook]

    step = Trace.of(sim.step, ((key, LEVEL, state, action), {}))
    return Facts(
        signature,
        noisy=reads_first(sim.step, key, LEVEL, state, action),
        random_start=reads_first(sim.reset, key),
        timed=sim.horizon is not None and reads_first(at_level, LEVEL, key, state, action),
        on_host=fingerprint(step.jaxpr).calls_host,
    )


def replay(key: jax.Array, sim: Simulator, facts: Facts, count: int) -> tuple[Facts, int]:
    """Check that a host's `step` is reproducible, and find whether it is noisy.

    Return the corrected facts, and the steps that `count` short episodes took for this.
    """
    if not facts.on_host:
        return facts, 0
    run = partial(short_episodes, key, sim=sim, dtype=facts.signature.dtype, count=count)
    draws = HOST_DRAWS.count
    (steps, *first), (_, *again), (other_steps, *other) = (
        jax.device_get(run(np.int32(variant))) for variant in (0, 0, 1)
    )
    if not same_answers(first, again):
        raise outside_randomness("step or reset")
    # A draw that changed nothing here may yet decide a rare outcome.
    noisy = sim.stochastic or HOST_DRAWS.count > draws or not same_answers(first, other)
    return facts._replace(noisy=noisy), 2 * int(steps) + int(other_steps)


def steps_per_second(
    key: jax.Array, sim: Simulator, facts: Facts, max_steps: float
) -> tuple[float, int]:
    """Time a host's `step` on ever larger batches. Return its rate, and the steps taken."""
    taken = 0
    for count in (4, 64, 1024, 16_384):
        run = partial(short_episodes, key, np.int32(0), sim, facts.signature.dtype, count)
        steps = int(run()[0])  # It compiles.
        started = time.perf_counter()
        jax.block_until_ready(run())
        seconds, taken = time.perf_counter() - started, taken + 2 * steps
        if seconds > _MIN_TIMED_SECONDS:
            return max(steps, 1) / seconds, taken
        if 16 * taken > max_steps:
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
    signature = find_signature(sim, dtype)
    start_key, action_key, step_key = jax.random.split(key, 3)

    def level(episodes: PyTree, h: PyTree) -> PyTree:
        actions = random_actions(jax.random.fold_in(action_key, h), sim, signature, count)
        actions = permitted(sim, h, episodes.states, actions)
        after = advance(jax.random.fold_in(step_key, variant), sim, signature, h, episodes, actions)
        return after._replace(returns=episodes.returns), (after.returns, after.states)

    levels = np.linspace(0, sim.horizon - 1, min(sim.horizon, _REPLAYED_LEVELS)).astype(np.int32)
    end, seen = jax.lax.scan(level, begin_at_reset(start_key, sim, signature, count), levels)
    return [end.steps, *map(as_plain_array, jax.tree.leaves(seen))]
