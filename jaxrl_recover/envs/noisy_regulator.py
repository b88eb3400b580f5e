"""A random linear system of any size, with a quadratic cost and a random start."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover.actions import Box
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_key
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.numerics.arrays import host_generator

_NOISE, _LEAST_BOUND, _DEVIATIONS = 0.5, 4.0, 6


def noisy_lqr(
    key: jax.Array, states: int, inputs: int, *, horizon: int = 30, dtype: FloatType = None
) -> PairedProblem:
    """Return the problem with the next state A x + B u + noise, and the reward -(|x|^2 + |u|^2).

    A is standard normal, divided by its spectral radius. B is normal, with a variance of one over
    `states`. The start is standard normal, and the noise has deviation 0.5. The `Box` reaches to 4,
    or to six deviations of the optimal action, so the Riccati recursion gives the answer.

    Args:
        key: It draws A and B.
        states: The length of x.
        inputs: The length of u.
        horizon: H. There is no cost after the last step.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> rr.envs.noisy_lqr(key, 8, 2, horizon=1).optimal_return
        -8.0
    """
    rng, horizon, dtype = host_generator(as_key(key)), as_count("horizon", horizon), as_dtype(dtype)
    n, m = as_count("states", states), as_count("inputs", inputs)
    A, B = rng.normal(size=(n, n)), rng.normal(size=(n, m)) / n**0.5
    A /= np.abs(np.linalg.eigvals(A)).max()

    gains: list[np.ndarray] = []
    P, cost = np.zeros((n, n)), 0.0
    for _ in range(horizon):
        cost += _NOISE**2 * np.trace(P)
        gains.insert(0, np.linalg.solve(np.eye(m) + B.T @ P @ B, B.T @ P @ A))
        P = np.eye(n) + A.T @ P @ (A - B @ gains[0])
        P = (P + P.T) / 2
    covariance, bound = np.eye(n), _LEAST_BOUND
    for gain in gains:
        bound = max(bound, _DEVIATIONS * np.sum(gain @ covariance * gain, axis=1).max() ** 0.5)
        covariance = (A - B @ gain) @ covariance @ (A - B @ gain).T + _NOISE**2 * np.eye(n)

    high = jnp.full(m, bound, dtype)
    simulator = Simulator(
        horizon=horizon,
        actions=Box(-high, high),
        step=Partial(_step, jnp.asarray(A, dtype), jnp.asarray(B, dtype)),
        reset=Partial(_reset, jnp.ones(n, dtype)),
        stochastic=True,
        concave=True,
    )
    policy = Partial(_act, jnp.asarray(np.stack(gains), dtype), high)
    return PairedProblem(simulator, -float(cost + np.trace(P)), policy)


def _reset(deviations: Float[Array, " n"], key: jax.Array) -> Float[Array, " n"]:
    return deviations * jax.random.normal(key, deviations.shape, deviations.dtype)


def _step(
    A: Float[Array, "n n"],
    B: Float[Array, "n m"],
    key: jax.Array,
    h: jax.Array,
    x: Real[Array, " n"],
    u: Real[Array, " m"],
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    noise = _NOISE * jax.random.normal(key, x.shape, x.dtype)
    return -jnp.sum(x**2) - jnp.sum(u**2), x @ A.T + u @ B.T + noise


def _act(
    gains: Float[Array, "H m n"], high: Float[Array, " m"], h: jax.Array, x: Real[Array, " n"]
) -> Float[Array, " m"]:
    return jnp.clip(-gains[h] @ x, -high, high)
