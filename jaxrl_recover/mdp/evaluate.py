"""`evaluate`: a policy's return, by running it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled, is_traced, pytree, raises_host_errors
from jaxrl_recover.actions import Box, Finite, Integers, Unbounded
from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_memory
from jaxrl_recover.mdp.limits import clip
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
    BatchPolicy,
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
from jaxrl_recover.mdp.snapshot import snapshot, snapshot_rule
from jaxrl_recover.numerics.arrays import choose, is_float, rms, take
from jaxrl_recover.storage.files import register

WEIGHT_LEFT, _LONGEST = 1e-6, 20_000_000
_LONG_RUN, _WARM_UP = 10_000, 2_000  # Steps of an episode, and those that its average leaves out.
_AT_ONCE = 4096  # The most states that a policy gets in one batch.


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
    With `average`, it is the mean reward of steps 2,000 to 10,000.
    An action that is outside `sim.actions`, or not allowed, raises `ValueError`, or under `jit`
    and `vmap` gives NaN. If the simulator has `limits`, actions are clipped to them.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> round(float(rr.evaluate(key, problem.simulator, lambda h, state: -state).mean), 3)
        -2.0
    """
    check_simulator(sim)
    key, policy, count = as_key(key), as_policy(policy), as_count("episodes", episodes)
    sim = snapshot(sim, as_dtype(None))
    policy = snapshot_rule("policy", policy, find_signature(sim, as_dtype(None)))
    return _value_of(play(key, sim, policy, count).returns)


_value_of = compiled(level=0)(Value.of)


def episode_length(sim: Simulator) -> int:
    """The most steps that `evaluate` takes in an episode."""
    if sim.horizon is not None:
        return sim.horizon
    if sim.average:
        return _LONG_RUN
    if (length := steps_until(sim, WEIGHT_LEFT)) > _LONGEST:
        raise ValueError(
            f"an endless episode at discount {sim.discount} takes {length:,} steps, and the limit "
            f"is {_LONGEST:,}. Give a lower discount, or a horizon."
        )
    return length


class Played(NamedTuple):
    """What n episodes showed.

    Attributes:
        returns: (n,)
        steps: (H,). The steps that each level took.
        visits: If they were kept: the starts, a level for each episode, and its last live state
            up to that level.
        suspects: With `visits`: for each level, whether a return is NaN or infinite after it, and
            the action of such an episode, or else of the first.
    """

    returns: jax.Array
    steps: jax.Array
    visits: tuple[State, jax.Array, State] | None
    suspects: tuple[jax.Array, jax.Array] | None


def play(
    key: jax.Array, sim: Simulator, policy: Policy, count: int, keep_visits: bool = False
) -> Played:
    """Run `count` episodes. Two policies meet the same starts and noise under the same key."""
    if sim.horizon is None:
        sim = with_horizon(sim, episode_length(sim))
    if sim.limits is not None:
        find_signature(sim, as_dtype(None))  # Outside a trace, its error can show a state.
    played, faults, culprits = _play(key, sim, policy, count, keep_visits)
    if not is_traced(faults) and np.asarray(faults).any():
        h, kind = np.argwhere(np.asarray(faults))[0].tolist()
        state = jax.tree.map(lambda leaf: str(leaf[0]), culprits)
        nothing = nothing_allowed(f"at level {h}, in the state {state!s:.300}", sim)
        raise (nothing, not_an_action(h), not_allowed(h))[kind]
    return played


def not_an_action(h: int) -> ValueError:
    return ValueError(
        f"policy returns an action that is not in actions, at level {h}. "
        "For Finite, return the row and not its index. sim.actions.project gives the nearest."
    )


def not_allowed(h: int) -> ValueError:
    return ValueError(f"policy returns an action that allowed masks, at level {h}")


@compiled("count", "keep_visits", level=1)
def _play(
    key: jax.Array, sim: Simulator, policy: Policy, count: int, keep_visits: bool
) -> tuple[Played, jax.Array, State]:
    """Also return, for each level, whether an episode was stuck, left the set or broke a mask.

    The last result is a batch whose first state is the first in which an episode was stuck.
    """
    signature = find_signature(sim, as_dtype(None))
    held = 2 * signature.dtype.itemsize + (0 if sim.sequential else 2 * signature.bytes)
    check_memory(f"a batch of {count:,} episodes", count * held, "Give fewer episodes.")
    result_of("policy", policy, LEVEL, signature.state)
    as_action = partial(conform, "policy's action", like=signature.action)

    def act(h: jax.Array, episodes: Episodes) -> tuple[jax.Array, jax.Array]:
        def checked(state: State, action: jax.Array) -> tuple[jax.Array, jax.Array]:
            action = as_action(action)
            if sim.limits is not None and isinstance(sim.actions, Box | Integers):
                action = clip(sim.actions, sim.limits, h, state, action)
            return action, jnp.stack([_is_outside(sim, action), _is_masked(sim, h, state, action)])

        if isinstance(policy, BatchPolicy) and count <= _AT_ONCE:
            return jax.vmap(checked)(episodes.states, policy.actions(h, episodes.states))
        # A user's policy may call out to code that draws its own random numbers.
        return map_states(sim, lambda it: checked(it, policy(h, it)), episodes, share=False)

    def run(key: jax.Array, numbers: jax.Array) -> PyTree:
        reset_key, step_key = jax.random.split(key)
        levels = (numbers * (sim.horizon / count)).astype(jnp.int32)

        def follow(carry: PyTree, h: jax.Array) -> tuple[PyTree, PyTree]:
            episodes, visited, (found, culprit) = carry
            actions, strayed = act(h, episodes)
            faults = (
                jnp.column_stack([stuck(sim, h, episodes), strayed]) & episodes.running[:, None]
            )
            if sim.allowed or sim.limits:
                culprit = choose(found, culprit, take(episodes.states, faults[:, 0].argmax()))
                found |= faults[:, 0].any()
            if keep_visits:
                visited = jax.vmap(choose)(
                    episodes.running & (h <= levels), episodes.states, visited
                )
            if sim.average:
                episodes = episodes._replace(returns=jnp.where(h == _WARM_UP, 0, episodes.returns))
            if sim.allowed is not None:
                actions = permitted(sim, h, episodes.states, actions)
            after = advance(step_key, sim, signature, h, episodes, actions, since=0)
            # Where nothing ends, XLA would take seconds to add these up while it compiles.
            running, faults = jax.lax.optimization_barrier((episodes.running, faults))
            broken = ~jnp.isfinite(after.returns)
            suspect = (broken.any(), actions[broken.argmax()]) if keep_visits else None
            counts = running.sum(dtype=jnp.int32), faults.any(axis=0), suspect
            return (after, visited, (found, culprit)), counts

        start = begin_at_reset(reset_key, sim, signature, len(numbers))
        first = start, start.states if keep_visits else None, (False, take(start.states, 0))
        (end, visited, (_, culprit)), counts = jax.lax.scan(
            follow, first, jnp.arange(sim.horizon, dtype=jnp.int32)
        )
        return (
            end.returns,
            culprit,
            *counts,
            (start.states, levels, visited) if keep_visits else None,
        )

    returns, culprits, steps, faults, *kept = in_batches(key, sim, count, run)
    returns = returns.ravel() / (sim.horizon - _WARM_UP if sim.average else 1)
    suspects, visits = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), kept)
    returns = jnp.where(faults.any(), jnp.nan, returns)
    culprits = take(culprits, faults[..., 0].T.argmax()[None] % len(faults))
    return Played(returns, steps.sum(axis=0), visits, suspects), faults.any(axis=0), culprits


def _is_masked(sim: Simulator, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
    if sim.allowed is None or not isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    return ~allowed_rows(sim, h, state)[sim.actions.nearest(action)]


def _is_outside(sim: Simulator, action: jax.Array) -> jax.Array:
    """Beyond the round-off of a float32 policy. A failed plan's NaN shows in its return."""
    if isinstance(sim.actions, Unbounded):
        return jnp.bool_(False)
    inside = sim.actions.contains(action.astype(jnp.float32) if is_float(action) else action)
    return jnp.isfinite(action).all() & ~inside


register(Value, "rr.Value")
