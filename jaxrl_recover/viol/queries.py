"""The one place where a real reward is evaluated: in a compiled loop, or from the host."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import as_pytree, compiled, is_traced, raises_host_errors
from jaxrl_recover.inputs import as_numbers
from jaxrl_recover.viol.region import Reward


class Asker(Protocol):
    """A pytree that wants rewards. Its state has `points` (n, d), and says if it is `asking`."""

    def hear(self, state: Any, rewards: jax.Array) -> Any:
        """The state after the rewards of `state.points`."""


@compiled()
def tell(asker: Asker, state: Any, rewards: jax.Array) -> Any:
    return asker.hear(state, rewards)


@raises_host_errors
def answer(asker: Asker, state: Any, reward: Reward) -> Any:
    """The state once it asks no more.

    A plain function is never traced if that can be avoided: it may use NumPy or count its calls.
    """
    plain = jax.tree_util.all_leaves([reward])
    while plain and not is_traced((asker, state)):
        if not state.asking:
            return state
        points = np.array(state.points)
        rewards = [_call_on_host(reward, point) for point in points]
        if is_traced(rewards):
            break
        state = tell(asker, state, in_type(rewards, points.dtype))
    return _answer_compiled(asker, state, as_pytree(reward))


def _call_on_host(reward: Any, point: np.ndarray) -> Any:
    try:
        return _as_scalar(reward(point))
    except AttributeError as error:
        if isinstance(error.obj, np.ndarray):
            error.add_note("A plain reward gets NumPy arrays. For JAX's, pass jax.jit(reward).")
        raise


def in_type(rewards: Any, dtype: Any) -> Any:
    """What overflows becomes infinite, and stops the run as any infinity does."""
    with np.errstate(over="ignore"):
        return np.asarray(rewards).astype(dtype)


@compiled()
def _answer_compiled(asker: Asker, state: Any, reward: Reward) -> Any:
    def evaluate(point: jax.Array) -> jax.Array:
        try:
            value = reward(point)
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                "under jit or vmap, or as a Partial, reward must be written in JAX. Pass a plain "
                "function outside them, or use rr.viol.AskTell"
            ) from error
        return jax.lax.stop_gradient(jnp.asarray(_as_scalar(value), point.dtype))

    def ask_once(state: Any) -> Any:
        return asker.hear(state, jax.lax.map(evaluate, state.points))

    return jax.lax.while_loop(lambda state: state.asking, ask_once, state)


def _as_scalar(value: Any) -> Any:
    if value is None:
        raise TypeError("reward must return a number, got None")
    value = as_numbers("reward's result", value)
    if value.size != 1:
        raise ValueError(f"reward must return one number for one action, got shape {value.shape}")
    return value.reshape(())
