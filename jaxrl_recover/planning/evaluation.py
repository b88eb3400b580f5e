"""`evaluate`: a policy's return, by running it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.host_errors import raises_host_errors
from jaxrl_recover.inputs import as_count, as_dtype, as_key
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin_at_reset,
    in_batches,
)
from jaxrl_recover.planning.signature import LEVEL, conform, find_signature, result_of
from jaxrl_recover.planning.simulator import Policy, Simulator, State, as_policy, check_simulator
from jaxrl_recover.planning.statewise import map_states
from jaxrl_recover.tracing import compiled


class Value(NamedTuple):
    """The mean return of the episodes, and its standard error (NaN for a single episode)."""

    mean: jax.Array
    stderr: jax.Array


@raises_host_errors
def evaluate(key: jax.Array, sim: Simulator, policy: Policy, episodes: int = 1000) -> Value:
    """Run `policy(h, state)` from `sim.reset`, all episodes at once unless it is sequential."""
    check_simulator(sim)
    return _evaluate(as_key(key), sim, as_policy(policy), as_count("episodes", episodes))


@compiled("count")
def _evaluate(key: jax.Array, sim: Simulator, policy: Policy, count: int) -> Value:
    signature = find_signature(sim, as_dtype(None))
    result_of("policy", policy, LEVEL, signature.state)

    def run(key: jax.Array, numbers: jax.Array) -> jax.Array:
        reset_key, step_key = jax.random.split(key)

        def follow(h: jax.Array, episodes: Episodes) -> Episodes:
            def act(state: State) -> jax.Array:
                return conform("policy's action", policy(h, state), signature.action)

            # A user's policy may call out to code that draws its own random numbers.
            actions = map_states(sim, act, episodes, share=False)
            return advance(step_key, sim, signature, h, episodes, actions)

        start = begin_at_reset(reset_key, sim, signature, len(numbers))
        return jax.lax.fori_loop(jnp.int32(0), jnp.int32(sim.horizon), follow, start).returns

    returns = in_batches(key, sim, count, run).ravel()
    # Measured from one episode, equal returns have a mean and an error free of round-off.
    spread = returns - returns[0]
    return Value(returns[0] + spread.mean(), spread.std(ddof=1) / count**0.5)
