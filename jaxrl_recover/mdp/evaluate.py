"""`evaluate`: a policy's return, by running it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, is_traced, pytree, raises_host_errors
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_memory
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin_at_reset,
    in_batches,
    map_states,
    permitted,
    stuck,
)
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    Policy,
    Simulator,
    State,
    allowed_rows,
    as_policy,
    check_simulator,
    conform,
    find_signature,
    nothing_allowed,
    result_of,
    steps_until,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import rms
from jaxrl_recover.storage.files import register

_WEIGHT_LEFT, _LONGEST = 1e-6, 20_000_000


@pytree
class Value:
    """The mean return of the episodes, and its standard error (NaN for a single episode).

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> value = rr.evaluate(key, problem.simulator, problem.optimal_policy)
        >>> round(float(value.mean), 3), round(float(value.stderr), 3)
        (-1.5, 0.0)
    """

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

    The return is discounted. An endless one is cut off where a millionth of its weight is left.
    An action that is outside `sim.actions`, or not allowed, raises `ValueError`, or under `jit`
    and `vmap` gives NaN.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> round(float(rr.evaluate(key, problem.simulator, lambda h, state: -state).mean), 3)
        -2.0
    """
    check_simulator(sim)
    return run_episodes(as_key(key), sim, as_policy(policy), as_count("episodes", episodes))[0]


def episode_length(sim: Simulator) -> int:
    """The most steps that `evaluate` takes in an episode."""
    if sim.horizon is not None:
        return sim.horizon
    if (length := steps_until(sim, _WEIGHT_LEFT)) > _LONGEST:
        raise ValueError(
            f"an endless episode at discount {sim.discount} takes {length:,} steps, and the limit "
            f"is {_LONGEST:,}. Give a lower discount, or a horizon."
        )
    return length


def run_episodes(
    key: jax.Array, sim: Simulator, policy: Policy, count: int
) -> tuple[Value, jax.Array]:
    """And the steps that each level took."""
    if sim.horizon is None:
        sim = with_horizon(sim, episode_length(sim))
    value, steps, faults = _evaluate(key, sim, policy, count)
    if not is_traced(faults) and np.asarray(faults).any():
        h, kind = np.argwhere(np.asarray(faults))[0].tolist()
        raise (nothing_allowed(f"at level {h}"), not_an_action(h), not_allowed(h))[kind]
    return value, steps


def not_an_action(h: int) -> ValueError:
    return ValueError(
        f"policy returns an action that is not in actions, at level {h}. "
        "For Finite, return the row and not its index. sim.actions.project gives the nearest."
    )


def not_allowed(h: int) -> ValueError:
    return ValueError(f"policy returns an action that allowed masks, at level {h}")


@compiled("count")
def _evaluate(
    key: jax.Array, sim: Simulator, policy: Policy, count: int
) -> tuple[Value, jax.Array, jax.Array]:
    signature = find_signature(sim, as_dtype(None))
    held = 2 * signature.dtype.itemsize + (0 if sim.sequential else 2 * signature.bytes)
    check_memory(f"a batch of {count:,} episodes", count * held, "Give fewer episodes.")
    result_of("policy", policy, LEVEL, signature.state)

    def run(key: jax.Array, numbers: jax.Array) -> PyTree:
        reset_key, step_key = jax.random.split(key)

        def follow(episodes: Episodes, h: jax.Array) -> tuple[Episodes, PyTree]:
            def act(state: State) -> tuple[jax.Array, jax.Array]:
                action = conform("policy's action", policy(h, state), signature.action)
                return action, jnp.stack(
                    [_is_outside(sim, action), _is_masked(sim, h, state, action)]
                )

            # A user's policy may call out to code that draws its own random numbers.
            actions, strayed = map_states(sim, act, episodes, share=False)
            faults = (
                jnp.column_stack([stuck(sim, h, episodes), strayed]) & episodes.running[:, None]
            )
            actions = permitted(sim, h, episodes.states, actions)
            after = advance(step_key, sim, signature, h, episodes, actions, since=0)
            # Where nothing ends, XLA would take seconds to add these up while it compiles.
            running, faults = jax.lax.optimization_barrier((episodes.running, faults))
            return after, (running.sum(dtype=jnp.int32), faults.any(axis=0))

        start = begin_at_reset(reset_key, sim, signature, len(numbers))
        end, levels = jax.lax.scan(follow, start, jnp.arange(sim.horizon, dtype=jnp.int32))
        return end.returns, *levels

    returns, steps, faults = in_batches(key, sim, count, run)
    value = Value.of(jnp.where(faults.any(), jnp.nan, returns.ravel()))
    return value, steps.sum(axis=0), faults.any(axis=0)


def _is_masked(sim: Simulator, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
    if sim.allowed is None or not isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    return ~allowed_rows(sim, h, state)[sim.actions.nearest(action)]


def _is_outside(sim: Simulator, action: jax.Array) -> jax.Array:
    """Beyond the round-off of a float32 policy. A failed plan's NaN shows in its return."""
    if isinstance(sim.actions, Unbounded):
        return jnp.bool_(False)
    inside = sim.actions.contains(jnp.asarray(action, jnp.float32))
    return jnp.isfinite(action).all() & ~inside


register(Value, "rr.Value")
