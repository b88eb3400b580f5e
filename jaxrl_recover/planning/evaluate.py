"""`evaluate`: a policy's return, by running it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, is_traced, pytree, raises_host_errors
from jaxrl_recover.actions import Unbounded
from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_memory
from jaxrl_recover.numerics.arrays import rms
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin_at_reset,
    in_batches,
    map_states,
)
from jaxrl_recover.planning.simulator import (
    LEVEL,
    Policy,
    Simulator,
    State,
    as_policy,
    check_simulator,
    conform,
    find_signature,
    result_of,
)
from jaxrl_recover.storage.files import register


@pytree
class Value:
    """The mean return of the episodes, and its standard error (NaN for a single episode)."""

    mean: jax.Array
    stderr: jax.Array

    @classmethod
    def of(cls, returns: jax.Array) -> "Value":
        """From each episode's return, (episodes,)."""
        # Measured from one episode, equal returns have a mean and an error free of round-off.
        offsets = returns - returns[0]
        shift = jnp.sum(offsets / len(returns))  # Neither this nor `rms` overflows on the way.
        return cls(returns[0] + shift, rms(offsets - shift) / (len(returns) - 1) ** 0.5)


@raises_host_errors
def evaluate(key: jax.Array, sim: Simulator, policy: Policy, episodes: int = 1000) -> Value:
    """Run `policy(h, state)` from `sim.reset`, all episodes at once unless it is sequential.

    An action outside `sim.actions` raises `ValueError`, or under `jit` and `vmap` gives NaN.
    """
    check_simulator(sim)
    value, strayed = _evaluate(as_key(key), sim, as_policy(policy), as_count("episodes", episodes))
    if not is_traced(strayed) and np.asarray(strayed).any():
        raise ValueError(
            f"policy returns an action that is not in actions, at level {np.argmax(strayed)}. "
            "For Finite, return the row and not its index. sim.actions.project gives the nearest."
        )
    return value


@compiled("count")
def _evaluate(
    key: jax.Array, sim: Simulator, policy: Policy, count: int
) -> tuple[Value, jax.Array]:
    signature = find_signature(sim, as_dtype(None))
    held = 2 * signature.dtype.itemsize + (0 if sim.sequential else 2 * signature.bytes)
    check_memory(f"a batch of {count:,} episodes", count * held, "Give fewer episodes.")
    result_of("policy", policy, LEVEL, signature.state)

    def run(key: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset_key, step_key = jax.random.split(key)

        def follow(episodes: Episodes, h: jax.Array) -> tuple[Episodes, jax.Array]:
            def act(state: State) -> tuple[jax.Array, jax.Array]:
                action = conform("policy's action", policy(h, state), signature.action)
                return action, _is_outside(sim, action)

            # A user's policy may call out to code that draws its own random numbers.
            actions, outside = map_states(sim, act, episodes, share=False)
            strayed = jnp.any(outside & episodes.running)
            return advance(step_key, sim, signature, h, episodes, actions), strayed

        start = begin_at_reset(reset_key, sim, signature, len(numbers))
        end, strayed = jax.lax.scan(follow, start, jnp.arange(sim.horizon, dtype=jnp.int32))
        return end.returns, strayed

    returns, strayed = in_batches(key, sim, count, run)
    return Value.of(jnp.where(strayed.any(), jnp.nan, returns.ravel())), strayed.any(axis=0)


def _is_outside(sim: Simulator, action: jax.Array) -> jax.Array:
    """Beyond the round-off of a float32 policy. A failed plan's NaN shows in its return."""
    if isinstance(sim.actions, Unbounded):
        return jnp.bool_(False)
    inside = sim.actions.contains(jnp.asarray(action, jnp.float32))
    return jnp.isfinite(action).all() & ~inside


register(Value, "rr.Value")
