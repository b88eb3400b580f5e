"""A simulator together with its answer, and the parts that the known problems share."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Real, Shaped

from jaxrl_recover._jax import PyTree, compiled, is_traced, pytree, static
from jaxrl_recover.inputs import as_numbers, check_finite
from jaxrl_recover.mdp.simulator import Policy, Reset, Simulator, State, as_policy, conform
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.recovery.family import Family

# A policy is asked about this many states at a time, so that it compiles once.
_CHUNK = 2048


@pytree
class Problem:
    """A simulator with its answer. Give a learner `simulator` and `family`.

    Attributes:
        simulator: The problem.
        family: It holds the optimal Q-function of every level.
        q: (h, state, action) -> the optimal Q.
        optimal_policy: (h, state) -> a best action.
        myopic_policy: (h, state) -> the action of the highest immediate reward.
        optimal_return: The expected return of `optimal_policy` from `reset`.
        myopic_return: Likewise for `myopic_policy`.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> round(float(problem.optimal_return), 3), round(float(problem.myopic_return), 3)
        (-1.5, -2.0)
    """

    simulator: Simulator
    family: Family = static()
    q: Callable[[jax.Array, State, jax.Array], jax.Array]
    optimal_policy: Policy
    myopic_policy: Policy
    optimal_return: Float[Array, ""]
    myopic_return: Float[Array, ""]


@pytree
class StochasticProblem(Problem):
    """A `Problem` with random transitions, in which every policy's return is known."""

    policy_return: Callable[[Policy], jax.Array]

    def value(self, policy: Policy) -> Float[Array, ""]:
        """Return the exact expected return of `policy(h, state)` from `reset`, with no sampling.

        A policy that is a pytree, as `plan.policy` is, is compiled once for all of its shape.
        """
        return _apply(self.policy_return, as_policy(policy))


def start_at(state: State) -> Reset:
    """Return the `reset` that always gives `state`."""
    return Partial(_start, state)


def joined(
    h: ArrayLike, state: Real[Array, " n"], action: Real[Array, " m"]
) -> Real[Array, " n+m"]:
    """Return the features that are the state followed by the action."""
    return jnp.concatenate([state, action])


def checked_action(policy: Policy, h: jax.Array, state: State, like: PyTree) -> jax.Array:
    """Return the policy's action, checked to have the shape and type of `like`."""
    return conform("policy's action", policy(h, state), like)


def as_constant(
    name: str, value: object, length: int | None = None, *, positive: bool = False
) -> Float[np.ndarray, "..."]:
    """Check a problem's constant, and return it in float64. One number may stand for `length`."""
    if is_traced(value):
        raise TypeError(f"{name} must be known: build the problem outside jit and vmap")
    as_numbers(name, value)
    array, shape = np.asarray(value, float), () if length is None else (length,)
    check_finite(name, array)
    if array.shape not in ((), shape):
        wanted = "one number" if length in (None, 1) else f"one number or {length} of them"
        raise ValueError(f"{name} must be {wanted}, got shape {array.shape}")
    if positive and np.any(array <= 0):
        raise ValueError(f"{name} must be positive, got {value}")
    return np.broadcast_to(array, shape)


def poisson_chances(mean: float, length: int) -> Float[np.ndarray, " length"]:
    """Return the chance of each Poisson count below `length`."""
    counts = np.arange(length)
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    return np.exp(counts * math.log(mean) - mean - log_factorials)


def poisson_sales(mean: float, size: int) -> Float[np.ndarray, "size size"]:
    """Return the law of what a Poisson demand leaves, for each stock below `size`."""
    sold = np.arange(size)[:, None] - np.arange(size)
    left = np.where(sold >= 0, poisson_chances(mean, size)[np.abs(sold)], 0)
    left[:, 0] = np.maximum(1 - left[:, 1:].sum(axis=1), 0)
    return left


def chosen_rows(
    policy: Policy, h: int, states: State, actions: Shaped[np.ndarray, "A ..."]
) -> Int[np.ndarray, " n"]:
    """Return the number of the action that `policy` takes, in each of a NumPy batch of states."""
    count, found = len(jax.tree.leaves(states)[0]), []
    for first in range(0, count, _CHUNK):
        rows = np.minimum(first + np.arange(_CHUNK), count - 1)
        found.append(_act(policy, jax.device_put(np.int32(h)), take(states, rows)))
    chosen = np.concatenate(found)[:count]
    if chosen.shape[1:] != actions.shape[1:]:
        wanted = "one number" if actions.ndim == 1 else f"shape {actions.shape[1:]}"
        raise ValueError(f"policy must return {wanted}, got shape {chosen.shape[1:]}")
    matches = (chosen[:, None] == actions).reshape(count, len(actions), -1).all(axis=2)
    if (outside := ~matches.any(axis=1)).any():
        raise ValueError(
            f"policy returns {chosen[outside][0]} at level {h}, which is not in actions"
        )
    return matches.argmax(axis=1).astype(np.int32)


def _start(state: State, key: jax.Array) -> State:
    return state


@compiled()
def _apply(policy_return: Callable[[Policy], jax.Array], policy: Policy) -> jax.Array:
    return policy_return(policy)


@compiled()
def _act(policy: Policy, h: jax.Array, states: State) -> jax.Array:
    return jax.vmap(lambda state: jnp.asarray(policy(h, state)))(states)
