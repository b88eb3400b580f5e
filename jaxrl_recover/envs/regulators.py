"""Linear quadratic regulators: from any matrices, and the Laplacian system."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.actions import Ball, Box, Unbounded
from jaxrl_recover.envs.riccati import Regulator, System, build_regulator
from jaxrl_recover.inputs import as_count, as_dtype, as_floats, check_positive
from jaxrl_recover.numerics.arrays import all_finite, cast_floats
from jaxrl_recover.polynomials.dense import Polynomial
from jaxrl_recover.tracing import is_traced


def lqr(
    A: Any,
    B: Any,
    Q: Any,
    R: Any,
    *,
    horizon: int,
    start: Any,
    noise: Any = 0.0,
    actions: Unbounded | Ball | Box | None = None,
    dtype: Any = None,
) -> Regulator:
    """The next state is A s + B a + noise, the reward -(s.Q s + a.R a), and the features (s, a).

    Args:
        A: (n, n). A number will do for any 1 x 1 matrix.
        B: (n, m), or (n,) for one input.
        Q: (n, n). Only its symmetric part matters.
        R: (m, m), likewise. It must be positive definite.
        horizon: H. There is no cost after the last step.
        start: (n,), the state that `reset` gives.
        noise: The deviation of the Gaussian noise on each coordinate of the next state.
        actions: None is `Unbounded(m)`. A `Ball` or `Box` must have 0 inside it. The answers
            remain those of the unbounded problem, so they hold only where no bound is reached.
        dtype: float32 or float64. None is JAX's default.
    """
    horizon, dtype = as_count("horizon", horizon), as_dtype(dtype)
    system = _checked_system(dict(A=A, B=B, Q=Q, R=R, start=start, noise=noise), dtype)
    inputs = system.B.shape[1]
    actions = Unbounded(inputs) if actions is None else actions
    radius = _inner_radius(actions, inputs)
    stochastic = is_traced(noise) or bool(np.asarray(noise) > 0)
    family = Polynomial(2, homogeneous=not stochastic)
    actions = cast_floats(actions, dtype)
    problem = build_regulator(system, actions, radius, family, horizon, stochastic)
    if not is_traced(problem) and not all_finite((problem.gains, problem.optimal_return)):
        raise ValueError(
            "the cost has no finite, unique minimum. R must be positive definite; Q should be "
            "positive semidefinite; and a mode that B cannot steer must not overflow."
        )
    return problem


def laplacian(
    horizon: int = 100,
    noise: Any = 0.0,
    *,
    start: Any = (1, 1, 1),
    actions: Unbounded | Ball | Box | None = None,
    dtype: Any = None,
) -> Regulator:
    """The slightly unstable system of Dean, Mania, Matni, Recht and Tu, as an `lqr`.

    A is 3 x 3, with 1.01 on the diagonal and 0.01 beside it. B = I, Q = 0.001 I and R = I.
    """
    identity = np.eye(3)
    A = 1.01 * identity + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))
    options = dict(start=start, noise=noise, actions=actions, dtype=dtype)
    return lqr(A, identity, 0.001 * identity, identity, horizon=horizon, **options)


def _checked_system(given: dict[str, Any], dtype: Any) -> System:
    arrays = {name: as_floats(name, value).astype(dtype) for name, value in given.items()}
    n = len(jnp.atleast_2d(arrays["A"]))
    m = arrays["B"].shape[1] if arrays["B"].ndim == 2 else 1
    if 0 in (n, m):
        raise ValueError(f"A and B must not be empty, got {n} states and {m} inputs")
    shapes = dict(A=(n, n), B=(n, m), Q=(n, n), R=(m, m), start=(n,), noise=())
    for name, shape in shapes.items():
        found = arrays[name].shape
        # Trailing axes of length 1 may be left out.
        if found + (1,) * (len(shape) - len(found)) != shape:
            raise ValueError(f"{name} must have shape {shape}, got {found}")
        arrays[name] = arrays[name].reshape(shape)
    if not is_traced(given["noise"]) and np.asarray(given["noise"]) < 0:
        raise ValueError(f"noise must not be negative, got {given['noise']}")
    arrays.update({name: (arrays[name] + arrays[name].T) / 2 for name in "QR"})
    return System(**arrays)


def _inner_radius(actions: Any, inputs: int) -> jax.Array | float:
    """How far from 0 every action is allowed, which is how far `locate` works."""
    if not isinstance(actions, Unbounded | Ball | Box):
        raise TypeError(f"actions must be Unbounded, Ball, Box or None, got {actions!r}")
    if actions.dim != inputs:
        raise ValueError(f"actions must have length {inputs}, as B has columns; got {actions.dim}")
    if not isinstance(actions, Box):
        return getattr(actions, "radius", math.inf)
    radius = jnp.minimum(-actions.low, actions.high).min()
    check_positive("the distance from 0 to the bounds of actions, which must surround it,", radius)
    return radius
