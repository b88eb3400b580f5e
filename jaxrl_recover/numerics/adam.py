"""Optax's Adam, in a form that runs under strict dtype promotion."""

import jax.numpy as jnp
import optax


def adam(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Return `optax.adam(rate)` with a float count, since it raises a float to that power."""
    plain = optax.adam(rate)

    def init(params: optax.Params) -> optax.OptState:
        return optax.tree.set(plain.init(params), count=jnp.zeros((), jnp.float32))

    return optax.GradientTransformation(init, plain.update)
