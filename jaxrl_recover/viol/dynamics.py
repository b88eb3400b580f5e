"""A ready learner of neural dynamics."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxrl_recover.inputs import as_count, as_dtype
from jaxrl_recover.planning.signature import find_signature
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.viol.gradient import OnlineGradient
from jaxrl_recover.viol.region import check_region

_ADAM = optax.adam(0.01)


def neural_dynamics(
    sim: Simulator,
    *,
    width: int = 32,
    members: int = 4,
    optimizer: optax.GradientTransformation = _ADAM,
    steps: int = 200,
    memory: int = 128,
) -> OnlineGradient:
    """An ensemble of `s' = s + A x + V tanh(W x + b) + c`, with x = (s, a).

    Only the shapes of `sim` are used. States and actions should be of order 1.
    """
    signature = find_signature(sim, as_dtype(None))
    check_region("sim.actions", sim.actions)
    outputs = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
    # The shapes travel as a leaf, so that equal ones share a compilation.
    like = jnp.zeros((as_count("width", width), outputs + signature.action.size), bool)
    draw = Partial(_draw, like, jnp.zeros(outputs, bool))
    return OnlineGradient(Partial(_next_state), draw, optimizer, steps, memory, members)


def _draw(first: jax.Array, output: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
    (width, inputs), (w_key, b_key, v_key) = first.shape, jax.random.split(key, 3)
    return {
        "w": jax.random.normal(w_key, first.shape) / inputs**0.5,
        "b": jax.random.normal(b_key, (width,)) / 2,
        "v": jax.random.normal(v_key, (len(output), width)) / width,
        "a": jnp.zeros((len(output), inputs)),
        "c": jnp.zeros(len(output)),
    }


def _next_state(theta: dict[str, jax.Array], state: State, action: jax.Array) -> Any:
    flat, unravel = ravel_pytree(state)
    x = jnp.concatenate([flat, action])
    hidden = jnp.tanh(theta["w"] @ x + theta["b"])
    return unravel(flat + theta["a"] @ x + theta["v"] @ hidden + theta["c"])
