"""Linear quadratic regulators, solved by the Riccati recursion."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Real, Shaped

from jaxrl_recover._jax import PyTree, compiled, is_traced, pytree
from jaxrl_recover.actions import ActionSet, Box, Unbounded, cast_inwards
from jaxrl_recover.envs.problem import Problem, checked_action, joined, start_at
from jaxrl_recover.inputs import (
    FloatType,
    Numbers,
    Scalar,
    as_count,
    as_dtype,
    as_floats,
    check_positive,
)
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy
from jaxrl_recover.numerics.arrays import all_finite, nonzero
from jaxrl_recover.polynomials.dense import Polynomial
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.viol.region import Region


class System(NamedTuple):
    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    Q: Float[Array, "n n"]  # Symmetric.
    R: Float[Array, "m m"]  # Symmetric.
    start: Float[Array, " n"]
    noise: Float[Array, ""]  # The deviation of each coordinate of the process noise.


@pytree
class Regulator(Problem):
    """A `Problem` whose optimal action is `-gains[h] @ state`."""

    gains: Float[Array, "H m n"]
    system: System

    def value(self, policy: Policy | Shaped[ArrayLike, "*H m n"] | Numbers) -> Float[Array, ""]:
        """Return the exact expected return of gains, (H, m, n) or (m, n), or of a policy.

        Without noise, a policy `(h, state) -> action` is simply played. Under noise it is read at
        n + 1 states a level and tested at two more, and the value is NaN if it is not affine there.
        """
        if callable(policy) and not self.simulator.stochastic:
            return _play(self.system, as_policy(policy), len(self.gains))
        if callable(policy):
            return _value(
                self.system, *_affine_parts(self.system, as_policy(policy), len(self.gains))
            )
        gains, shape = as_floats("policy", policy).astype(self.gains.dtype), self.gains.shape
        if gains.shape not in (shape, shape[1:]):
            raise ValueError(f"gains must have shape {shape} or {shape[1:]}, got {gains.shape}")
        offsets = jnp.zeros(shape[:2], gains.dtype)
        return _value(self.system, jnp.broadcast_to(gains, shape), offsets)

    def gains_of(self, policy: Policy) -> Float[Array, "H m n"]:
        """Return the gains of an affine policy, such as `plan.policy`, or NaN if it is not one."""
        return _affine_parts(self.system, as_policy(policy), len(self.gains))[0]


def lqr(
    A: Numbers,
    B: Numbers,
    Q: Numbers,
    R: Numbers,
    *,
    horizon: int,
    start: Numbers,
    noise: Scalar = 0.0,
    actions: Region | None = None,
    dtype: FloatType = None,
) -> Regulator:
    """Return the regulator with next state A s + B a + noise and reward -(s.Q s + a.R a).

    Its features are (s, a).

    Args:
        A: (n, n). A number will do for any 1 x 1 matrix.
        B: (n, m), or (n,) for one input.
        Q: (n, n). Only its symmetric part matters.
        R: (m, m), likewise. It may be singular if the cost still has a minimum. Where several
            actions are optimal, `gains` gives one of them.
        horizon: H. There is no cost after the last step.
        start: (n,), the state that `reset` gives.
        noise: The deviation of the Gaussian noise on each coordinate of the next state.
        actions: None is `Unbounded(m)`. A `Ball` or `Box` must have 0 inside it. The answers
            remain those of the unbounded problem, so they hold only where no bound is reached.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> round(float(problem.optimal_return), 3)
        -1.5
    """
    horizon, dtype = as_count("horizon", horizon), as_dtype(dtype)
    system = _checked_system(dict(A=A, B=B, Q=Q, R=R, start=start, noise=noise), dtype)
    inputs = system.B.shape[1]
    actions = Unbounded(inputs) if actions is None else actions
    radius = _inner_radius(actions, inputs)
    stochastic = is_traced(noise) or bool(np.asarray(noise) > 0)
    family = Polynomial(2, homogeneous=not stochastic)
    actions = cast_inwards(actions, dtype)
    problem = _build(system, actions, radius, family, horizon, stochastic)
    if not is_traced(problem) and not all_finite((problem.gains, problem.optimal_return)):
        raise ValueError(
            "the cost has no finite minimum. R must be positive semidefinite, and Q should be; "
            "and a mode that B cannot steer must not overflow."
        )
    return problem


def laplacian(
    horizon: int = 100,
    noise: Scalar = 0.0,
    *,
    start: Numbers = (1, 1, 1),
    actions: Region | None = None,
    dtype: FloatType = None,
) -> Regulator:
    """Return the slightly unstable system of Dean, Mania, Matni, Recht and Tu, as an `lqr`.

    A is 3 x 3, with 1.01 on the diagonal and 0.01 beside it. B = I, Q = 0.001 I and R = I.

    Examples:
        >>> rr.envs.laplacian(horizon=10).gains.shape
        (10, 3, 3)

    References:
        Dean, Mania, Matni, Recht and Tu, "On the Sample Complexity of the Linear Quadratic
        Regulator" (2020).
    """
    identity = np.eye(3)
    A = 1.01 * identity + 0.01 * (np.eye(3, k=1) + np.eye(3, k=-1))
    matrices = A, identity, 0.001 * identity, identity
    return lqr(*matrices, horizon=horizon, start=start, noise=noise, actions=actions, dtype=dtype)


def _checked_system(given: dict[str, Numbers], dtype: DTypeLike) -> System:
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


def _inner_radius(actions: object, inputs: int) -> Scalar:
    """Return how far from 0 every action is allowed, which is how far `locate` works."""
    if not isinstance(actions, Region):
        raise TypeError(f"actions must be Unbounded, Ball, Box or None, got {actions!r}")
    if actions.dim != inputs:
        raise ValueError(f"actions must have length {inputs}, as B has columns; got {actions.dim}")
    if not isinstance(actions, Box):
        return getattr(actions, "radius", math.inf)
    radius = jnp.minimum(-actions.low, actions.high).min()
    check_positive("the distance from 0 to the bounds of actions, which must surround it,", radius)
    return radius


@compiled("family", "horizon", "stochastic")
def _build(
    system: System,
    actions: ActionSet,
    radius: Scalar,
    family: Family,
    horizon: int,
    stochastic: bool,
) -> Regulator:
    """Return the problem. Its gains are NaN up to the last level whose cost has no minimum."""
    gains, hessians, constants, cost = _riccati(system, horizon)
    simulator = Simulator(
        horizon=horizon,
        dim=sum(system.B.shape),
        actions=actions,
        features=Partial(joined),
        step=Partial(_noisy_step if stochastic else _step, system),
        reset=start_at(system.start),
        locate=Partial(_locate, system.start),
        radius=radius,
        affine=True,
        stochastic=stochastic,
    )
    idle = jnp.zeros_like(gains)
    return Regulator(
        simulator,
        family,
        q=Partial(_q, hessians, constants),
        optimal_policy=Partial(_act, actions, gains),
        myopic_policy=Partial(_act, actions, idle),
        optimal_return=-cost,
        myopic_return=_value(system, idle, idle[..., 0]),
        gains=gains,
        system=system,
    )


def _riccati(
    system: System, horizon: int
) -> tuple[Float[Array, "H m n"], Float[Array, "H n+m n+m"], Float[Array, " H"], Float[Array, ""]]:
    """Return the gains, M_h and c_h of -Q*_h = x.M_h x + c_h, and the optimal cost."""
    n = len(system.A)
    dynamics = jnp.hstack([system.A, system.B])
    stage = jax.scipy.linalg.block_diag(system.Q, system.R)

    round_off = 8 * len(stage) * float(jnp.finfo(stage.dtype).eps)
    units = nonzero(jnp.sqrt(jnp.abs(jnp.diag(system.R))))
    definite = jnp.linalg.eigvalsh(system.R / units / units[:, None])[0] > round_off

    def back(later: tuple[jax.Array, ...], _: None) -> PyTree:
        to_go, constant, size = later  # `size` is of the terms that may have cancelled in `to_go`.
        hessian = stage + dynamics.T @ to_go @ dynamics
        constant = constant + system.noise**2 * jnp.trace(to_go)
        factor = jnp.linalg.cholesky(hessian[n:, n:])
        gain = jax.scipy.linalg.cho_solve((factor, True), hessian[n:, :n])
        sizes = jnp.abs(stage) + jnp.abs(dynamics.T) @ size @ jnp.abs(dynamics)
        gain = jnp.where(definite, gain, _singular_gain(hessian, sizes, n, round_off))
        to_go, size = hessian[:n, :n] - hessian[:n, n:] @ gain, jnp.abs(hessian[:n, :n])
        return ((to_go + to_go.T) / 2, constant, size), (gain, hessian, constant)

    last = jnp.zeros_like(system.Q), jnp.zeros_like(system.noise), jnp.zeros_like(system.Q)
    (to_go, constant, _), levels = jax.lax.scan(back, last, length=horizon, reverse=True)
    gains, hessians, constants = levels
    return gains, hessians, constants, system.start @ to_go @ system.start + constant


def _singular_gain(
    hessian: Float[Array, "d d"], sizes: Float[Array, "d d"], n: int, round_off: float
) -> Float[Array, "m n"]:
    """Return the gain where R is singular, or NaN if the cost has no minimum.

    An action that costs nothing and changes nothing is left at 0.
    """
    units = nonzero(jnp.sqrt(jnp.diag(sizes)[n:]))[:, None]
    curvatures, axes = jnp.linalg.eigh(hessian[n:, n:] / units / units.T)
    slopes, curved = axes.T @ (hessian[n:, :n] / units), curvatures[:, None] > round_off
    # In a semidefinite form, a slope is at most the root of the two curvatures that it joins.
    flat = jnp.abs(slopes) <= 2 * jnp.sqrt(round_off * jnp.diag(sizes)[:n])
    gain = axes @ jnp.where(curved, slopes / nonzero(curvatures[:, None]), 0) / units
    return jnp.where((curvatures[0] >= -round_off) & jnp.all(curved | flat), gain, jnp.nan)


@compiled("horizon")
def _play(system: System, policy: Policy, horizon: int) -> Float[Array, ""]:
    """Return the return of the one episode that a policy plays without noise."""
    like = jax.ShapeDtypeStruct(system.B.shape[1:], system.B.dtype)

    def level(state: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _step(system, None, h, state, checked_action(policy, h, state, like))[::-1]

    return jax.lax.scan(level, system.start, jnp.arange(horizon, dtype=jnp.int32))[1].sum()


@compiled()
def _value(
    system: System, gains: Float[Array, "H m n"], offsets: Float[Array, "H m"]
) -> Float[Array, ""]:
    """Return the value of a = offsets[h] - gains[h] s, from the state's mean and covariance."""
    A, B, Q, R, start, noise = system

    def forward(moments: tuple[jax.Array, jax.Array], level: PyTree) -> PyTree:
        (mean, spread), (gain, offset) = moments, level
        action, loop = offset - gain @ mean, A - B @ gain
        cost = mean @ Q @ mean + action @ R @ action + jnp.sum((Q + gain.T @ R @ gain) * spread)
        spread = loop @ spread @ loop.T + noise**2 * jnp.eye(len(A), dtype=A.dtype)
        return (A @ mean + B @ action, spread), cost

    return -jax.lax.scan(forward, (start, jnp.zeros_like(A)), (gains, offsets))[1].sum()


@compiled("horizon")
def _affine_parts(
    system: System, policy: Policy, horizon: int
) -> tuple[Float[Array, "H m n"], Float[Array, "H m"]]:
    """Return a policy's gains and offsets. The gains are NaN where it is not affine."""
    (n, m), dtype = system.B.shape, system.B.dtype
    tests = jnp.stack([system.start, -jnp.linspace(2, 3, n, dtype=dtype)])
    states = jnp.vstack([jnp.zeros(n, dtype), jnp.eye(n, dtype=dtype), tests])
    like = jax.ShapeDtypeStruct((m,), dtype)

    def on_level(level: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h, weights = level
        actions = jax.vmap(lambda state: checked_action(policy, h, state, like))(states)
        offset, slopes = actions[0], actions[1:-2] - actions[0]
        error = jnp.abs(offset + tests @ slopes - actions[-2:]).max()
        # Where the state costs far more than the action, round-off in Q moves its maximum further.
        imbalance = jnp.fmax(1, weights.max() / nonzero(weights[n:, n:].max())) ** 0.5
        affine = error <= jnp.finfo(dtype).eps ** 0.5 * (imbalance + jnp.abs(actions).max())
        return jnp.where(affine, -slopes.T, jnp.nan), offset

    hessians = _riccati(system, horizon)[1]
    return jax.lax.map(on_level, (jnp.arange(horizon, dtype=jnp.int32), jnp.abs(hessians)))


@compiled()
def _step(
    system: System,
    key: jax.Array | None,
    h: ArrayLike,
    state: Real[Array, " n"],
    action: Real[Array, " m"],
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    cost = state @ system.Q @ state + action @ system.R @ action
    return -cost, system.A @ state + system.B @ action


def _noisy_step(
    system: System, key: jax.Array, h: ArrayLike, state: jax.Array, action: jax.Array
) -> tuple[jax.Array, jax.Array]:
    reward, mean = _step(system, key, h, state, action)
    return reward, mean + system.noise * jax.random.normal(key, mean.shape, mean.dtype)


def _locate(start: jax.Array, h: ArrayLike, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x[: len(start)], x[len(start) :]


@compiled()
def _q(
    hessians: Float[Array, "H d d"],
    constants: Float[Array, " H"],
    h: ArrayLike,
    state: jax.Array,
    action: jax.Array,
) -> Float[Array, ""]:
    x = joined(h, state, action)
    return -(x @ hessians[h] @ x + constants[h])


@compiled()
def _act(
    actions: ActionSet, gains: Float[Array, "H m n"], h: ArrayLike, state: Real[Array, " n"]
) -> Float[Array, " m"]:
    return actions.project(-gains[h] @ state)
