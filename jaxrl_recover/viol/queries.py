"""Real rewards: asking for them, in a compiled loop or from the host, and recording them."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl_recover._jax import PyTree, compiled, is_traced, raises_host_errors, replace
from jaxrl_recover.inputs import as_numbers
from jaxrl_recover.mdp.traced import traced
from jaxrl_recover.status import Status
from jaxrl_recover.viol.results import Run

Reward = Callable[..., ArrayLike]
"""action (d,) -> scalar"""


class Querier(Protocol):
    """A pytree that queries a reward. Its state has `points`, `active` and the `run` so far."""

    def update(self, state: PyTree, rewards: Float[Array, " points"]) -> PyTree:
        """Return the next state, given the rewards of `state.points`."""


@raises_host_errors
def run_queries(querier: Querier, state: PyTree, reward: Reward) -> PyTree:
    """Evaluate the reward wherever `querier` asks, and return its last state.

    A plain function is never traced if that can be avoided: it may use NumPy or count its calls.
    """
    plain = jax.tree_util.all_leaves([reward])
    while plain and not is_traced((querier, state)):
        if not state.active:
            return state
        rewards = [_call_on_host(reward, point) for point in np.array(state.points)]
        if is_traced(rewards):
            break
        state = tell(querier, state, np.asarray(rewards))
    point = jax.ShapeDtypeStruct(state.points.shape[1:], state.points.dtype)
    try:
        fixed = traced("reward", reward, point, differentiated=False)
    except TypeError as error:
        if not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise TypeError(
            "under jit or vmap, or as a Partial, reward must be written in JAX. Pass a plain "
            "function outside them, or use rr.viol.AskTell"
        ) from error
    return _run_compiled(querier, state, fixed)


def tell(querier: Querier, state: PyTree, rewards: Shaped[np.ndarray, " points"]) -> PyTree:
    """Update the state from the host. A reward that overflows is infinite, and stops the run."""
    with np.errstate(over="ignore"):
        rewards = rewards.astype(state.points.dtype)
    return _update(querier, state, rewards)


def blank_run(action: Float[Array, " d"], rounds: int, round_cost: int, status: Status) -> Run:
    """Return a run that has played no round."""
    unknown, zero = jnp.full(rounds, jnp.nan, action.dtype), jnp.int32(0)
    return Run(action, unknown[0], unknown, zero, zero, jnp.int32(status), round_cost)


def record(run: Run, action: Float[Array, " d"], rewards: Float[Array, " points"]) -> Run:
    """Return the run after a round whose first query was `action`. NaN or infinity stops it."""
    finite = jnp.isfinite(rewards).all()
    best = jnp.isfinite(rewards[0]) & ~(rewards[0] < run.reward)
    return replace(
        run,
        action=jnp.where(best, action, run.action),
        reward=jnp.where(best, rewards[0], run.reward),
        rewards=run.rewards.at[run.rounds].set(jnp.where(finite, rewards[0], jnp.nan)),
        rounds=run.rounds + finite.astype(run.rounds.dtype),
        queries=run.queries + len(rewards),
        status=jnp.where(finite, run.status, jnp.int32(Status.NON_FINITE)),
    )


def is_running(run: Run) -> Bool[Array, ""]:
    """Return whether no fault has stopped the run."""
    return (run.status == int(Status.BUDGET_SPENT)) | (run.status == int(Status.UNREFINED))


def has_rounds_left(run: Run) -> Bool[Array, ""]:
    return is_running(run) & (run.rounds < len(run.rewards))


@compiled()
def _update(querier: Querier, state: PyTree, rewards: ArrayLike) -> PyTree:
    return querier.update(state, jnp.asarray(rewards))


def _call_on_host(reward: Reward, point: np.ndarray) -> np.ndarray | jax.Array:
    try:
        return _as_scalar(reward(point))
    except AttributeError as error:
        if isinstance(error.obj, np.ndarray):
            error.add_note("A plain reward gets NumPy arrays. For JAX's, pass jax.jit(reward).")
        raise


@compiled()
def _run_compiled(querier: Querier, state: PyTree, reward: Reward) -> PyTree:
    def evaluate(point: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(jnp.asarray(_as_scalar(reward(point)), point.dtype))

    def ask_once(state: PyTree) -> PyTree:
        return querier.update(state, jax.lax.map(evaluate, state.points))

    return jax.lax.while_loop(lambda state: state.active, ask_once, state)


def _as_scalar(value: object) -> np.ndarray | jax.Array:
    if value is None:
        raise TypeError("reward must return a number, got None")
    array = as_numbers("reward's result", value)
    if array.size != 1:
        raise ValueError(f"reward must return one number for one action, got shape {array.shape}")
    return array.reshape(())
