"""Nonlinear least squares.

`levenberg_marquardt` is the one damped loop, and its callers bring the linear algebra.
`least_squares` brings conjugate gradients, which need only products with the Jacobian.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree, as_pytree, compiled, is_traced
from jaxrl_recover.numerics.arrays import (
    choose,
    fixed_probes,
    flatten_floats,
    nonzero,
    rms,
    zeros_like_result,
)
from jaxrl_recover.numerics.curve import blank_curve, extend_curve
from jaxrl_recover.numerics.implicit import (
    closure_converted,
    differentiable,
    is_closed,
    kinked_norm,
    require,
    root,
    undefined,
)
from jaxrl_recover.numerics.krylov import solve_newton
from jaxrl_recover.numerics.linearization import (
    Preconditioner,
    linearize,
    solve_at_fit,
    solve_linear,
)

_SINGULAR = (
    "The residual's Jacobian is singular at this minimum, or too ill conditioned for the float "
    "type. Use more residuals, a preconditioner or float64."
)


Residual = Callable[[PyTree], jax.Array]
"""Maps a pytree of parameters to the array whose norm is to be made small."""


@dataclasses.dataclass(frozen=True)
class DampingSettings:
    """The tuning of the matrix-free Levenberg-Marquardt method.

    Attributes:
        first_damping: The damping of the first step.
        backoff: A failed step multiplies the damping by this, and each further one by twice more.
        loosest_solve: The relative accuracy of the first linear solve, and the least of any.
        tightest_solve: The most accuracy that is asked of a linear solve.
        round_off_zone: Within this many times the target, a step must halve the norm to go on.
    """

    first_damping: float = 1e-2
    backoff: float = 4
    loosest_solve: float = 0.1
    tightest_solve: float = 1e-5
    round_off_zone: float = 4


_DEFAULTS = DampingSettings()


class Solution(NamedTuple):
    """The best `params` found, their residual's `norm`, and whether the solver `converged`.

    `curve` has the norm after each step, in the slots of `rr.History`.

    Examples:
        >>> solution = rr.numerics.least_squares(lambda p: p**2 - 4, jnp.ones(1))
        >>> bool(solution.converged), bool(solution.norm < 1e-5)
        (True, True)
    """

    params: PyTree
    norm: Float[Array, ""]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    curve: Float[Array, " slots"] | None = None


class Iterate(NamedTuple):
    """The state of `levenberg_marquardt`. `notes` holds any state of the caller's own."""

    point: PyTree
    loss: Float[Array, ""]
    damping: Float[Array, ""]
    notes: PyTree = None
    steps: jax.Array | int = 0


class Trial(NamedTuple):
    """The point that one damped step leads to, with any `notes` for adapting the damping."""

    point: PyTree
    loss: Float[Array, ""]
    notes: PyTree = None


def levenberg_marquardt(
    approximate: Callable[[Iterate], Callable[[jax.Array], Trial]],
    adapt: Callable[[Iterate, Trial], tuple[jax.Array, PyTree]],
    first: Iterate,
    *,
    max_steps: jax.Array | int,
    stop: Callable[[Iterate], jax.Array] = lambda state: jnp.bool_(False),
    tries: int = 1,
    backoff: float = 4.0,
) -> Iterate:
    """Take damped steps, and keep those that lower the loss.

    Args:
        approximate: Linearises at an iterate, and returns the map from a damping to its trial.
        adapt: The next damping and notes, from a trial and the iterate that it set out from.
            That iterate holds the trial's own damping.
        first: The start, with its loss.
        max_steps: The most linearisations.
        stop: Whether to end sooner.
        tries: The most dampings to try on one linearisation, until one lowers the loss.
        backoff: Each of those is this many times the last.
    """

    def step(state: Iterate) -> Iterate:
        propose = approximate(state)

        def retry(last: tuple[Trial, jax.Array, jax.Array]) -> tuple[Trial, jax.Array, jax.Array]:
            damping = jnp.where(last[2] > 0, backoff * last[1], last[1])
            return propose(damping), damping, last[2] + 1

        if tries == 1:
            trial, damping = propose(state.damping), state.damping
        else:
            trial, damping, _ = jax.lax.while_loop(
                lambda last: (last[2] == 0) | ~(last[0].loss < state.loss) & (last[2] < tries),
                retry,
                (zeros_like_result(propose, state.damping), state.damping, jnp.int32(0)),
            )
        kept = choose(trial.loss < state.loss, (trial.point, trial.loss), (state.point, state.loss))
        return Iterate(*kept, *adapt(state._replace(damping=damping), trial), state.steps + 1)

    first = first._replace(steps=jnp.int32(first.steps))
    return jax.lax.while_loop(lambda state: (state.steps < max_steps) & ~stop(state), step, first)


class _Control(NamedTuple):
    backoff: jax.Array  # Multiplies the damping if the next step fails.
    accuracy: jax.Array  # Asked of the next linear solve.
    stalled: jax.Array
    no_gradient: jax.Array  # The gradient is not finite, so no step can be found.
    curve: jax.Array


def least_squares(
    residual: Residual,
    start: PyTree,
    *,
    preconditioner: Preconditioner | None = None,
    target: jax.Array | float = 0.0,
    stall: jax.Array | float = 1e-6,
    max_steps: jax.Array | int = 100,
    max_linear_steps: jax.Array | int = 200,
) -> Solution:
    """Minimise |residual(params)| near `start`, using only products with J and J^T.

    `jax.grad` and `jax.jvp` work with respect to whatever `residual` holds or closes over, by the
    implicit function theorem. Parameters that the residual leaves open change as little as they
    can. Unless it converged, a derivative raises `RecoveryError`, or under `jit` is NaN.

    Args:
        residual: As a `jax.tree_util.Partial`, new data need no recompilation.
        start: Any pytree. Its float leaves are optimised and the rest are kept.
        preconditioner: `params -> (gradient -> step)`, roughly the inverse of J^T J. It is
            also the metric of the damping. The default scales J's columns to equal length.
        target: Stop when the norm is this small, or is near it and has ceased to halve.
        stall: Stop when a step promises less than this fraction of the squared norm.
        max_steps: Stop here at the latest, with `converged` false.
        max_linear_steps: The most conjugate-gradient steps inside each step.

    Examples:
        >>> solution = rr.numerics.least_squares(lambda p: p**2 - 4, jnp.ones(1))
        >>> round(float(solution.params[0]), 3)
        2.0

    References:
        Marquardt, "An Algorithm for Least-Squares Estimation of Nonlinear Parameters" (1963).
    """
    scaler = None if preconditioner is None else _converted(as_pytree(preconditioner), start)
    return at_minimum(minimise, residual, start, scaler, target, stall, max_steps, max_linear_steps)


@compiled("reverse", "settings")
def minimise(
    residual: Residual,
    start: PyTree,
    preconditioner: Preconditioner | None,
    target: jax.Array | float,
    stall: jax.Array | float,
    max_steps: jax.Array | int,
    max_linear_steps: jax.Array | int,
    reverse: bool = False,
    settings: DampingSettings = _DEFAULTS,
) -> Solution:
    """Run the iteration of `least_squares`, with no rule for derivatives."""
    vector, rebuild = flatten_floats(start)
    if vector.size == 0:
        raise TypeError("start must hold floats: integer leaves are kept fixed")

    # Squares of tiny or huge residuals leave the float type. A power of two changes no digit, and
    # a given preconditioner sets the scale itself.
    unit = jnp.ones((), vector.dtype)
    if preconditioner is None:
        size = jax.lax.stop_gradient(rms(residual(start).astype(vector.dtype)))
        unit = jnp.ldexp(unit, jnp.frexp(size)[1] - 1)
    target = target / unit
    stall = jnp.maximum(stall, jnp.finfo(vector.dtype).eps)  # A smaller gain is round-off.

    def flat_residual(params: PyTree) -> jax.Array:
        return residual(params).ravel().astype(vector.dtype) / unit

    def approximate(state: Iterate) -> Callable[[jax.Array], Trial]:
        jacobian = linearize(flat_residual, rebuild(state.point), preconditioner, reverse)
        # A unit target keeps the solve clear of underflow as the residual vanishes.
        goal, accuracy = -jacobian.value / state.loss, state.notes.accuracy
        has_gradient = jnp.isfinite(jacobian.backward(goal)).all()

        def propose(damping: jax.Array) -> Trial:
            linear = solve_linear(
                jacobian, goal, tolerance=accuracy, max_steps=max_linear_steps, damping=damping
            )
            point = state.point + state.loss * linear.solution
            promised = (goal - linear.remainder) @ (goal + linear.remainder)
            promised = jnp.where(has_gradient, promised, -jnp.inf)
            return Trial(point, jnp.linalg.norm(flat_residual(rebuild(point))), promised)

        return propose

    def adapt(state: Iterate, trial: Trial) -> tuple[jax.Array, _Control]:
        (backoff, accuracy, *_), promised = state.notes, trial.notes
        better, gained = trial.loss < state.loss, 1 - (trial.loss / state.loss) ** 2
        quality = gained / nonzero(promised)
        # A small gain that came just as promised suggests that the linear solve stopped too soon.
        undersolved = (jnp.abs(quality - 1) < 0.05) & (gained < 0.3)
        exhausted = (promised <= stall) & ~(undersolved & (accuracy > 2 * settings.tightest_solve))
        at_round_off = (trial.loss < settings.round_off_zone * target) & (gained < 0.75)
        accuracy = jnp.where(undersolved, accuracy / 10, accuracy * 3)
        relief = jnp.maximum(0.1, 1 - (2 * jnp.clip(quality, 0, 1) - 1) ** 3)
        raised = jnp.maximum(state.damping, 1e-6) * backoff
        return jnp.where(better, state.damping * relief, raised), _Control(
            backoff=jnp.where(better, settings.backoff, 2 * backoff),
            accuracy=jnp.clip(accuracy, settings.tightest_solve, settings.loosest_solve),
            stalled=exhausted | at_round_off | (state.damping > 1e12),
            no_gradient=promised == -jnp.inf,
            curve=extend_curve(state.notes.curve, state.steps, state.loss),
        )

    def settled(state: Iterate) -> jax.Array:
        return state.notes.stalled | (state.loss <= target)

    damping, backoff, accuracy = jnp.array(
        [settings.first_damping, settings.backoff, settings.loosest_solve], vector.dtype
    )
    norm, no = jnp.linalg.norm(flat_residual(start)), jnp.bool_(False)
    control = _Control(backoff, accuracy, no, no, blank_curve(vector.dtype))
    final = levenberg_marquardt(
        approximate,
        adapt,
        Iterate(vector, norm, damping, control),
        max_steps=max_steps,
        stop=lambda state: settled(state) | state.notes.no_gradient | ~jnp.isfinite(state.loss),
    )
    converged = settled(final) & ~final.notes.no_gradient
    steps, curve = jnp.int32(final.steps), extend_curve(final.notes.curve, final.steps, final.loss)
    return Solution(rebuild(final.point), unit * final.loss, steps, converged, unit * curve)


def _converted(preconditioner: Preconditioner, start: PyTree) -> Preconditioner:
    """Closure-convert a preconditioner in two stages, so that it is still set up once a step."""
    if is_closed(preconditioner):
        return preconditioner

    def set_up(params: PyTree) -> PyTree:
        return closure_converted(preconditioner(params), params)

    converted = closure_converted(set_up, start)
    return converted if is_traced(converted) else preconditioner


def at_minimum(
    solve: Callable[..., Solution],
    residual: Residual,
    start: PyTree,
    preconditioner: Preconditioner | None,
    *settings: jax.Array | float,
) -> Solution:
    """Return what `solve` makes of the other arguments, with the derivatives of a minimum."""

    def vet(solution: Solution, arguments: tuple[PyTree, ...], _: PyTree) -> jax.Array:
        converged = require(solution.converged, lambda: "The solver did not converge.")
        seen = _is_regular(arguments[0], solution.params, arguments[2])
        return converged & require(seen, lambda: _SINGULAR)

    arguments = closure_converted(residual, start), start, preconditioner, *settings
    return differentiable(solve, lambda *it: _follow(*it[:4]), *arguments, vet=vet)


def follow_minimum(
    residual: Residual, params: PyTree, preconditioner: Preconditioner | None
) -> PyTree:
    """Return `params`, which minimise the residual's norm, as a function of the residual's leaves.

    If `params` move too, the result keeps the part of that move which the residual cannot see.
    """
    vector, rebuild = flatten_floats(params)
    solver = Partial(solve_at_fit, residual, params, preconditioner)
    return rebuild(vector + root(Partial(_gradient, residual, params), 0 * vector, solver))


def _gradient(residual: Residual, params: PyTree, change: Float[Array, " D"]) -> Float[Array, " D"]:
    """Return the gradient of half the squared residual, at the parameters plus `change`."""
    vector, rebuild = flatten_floats(params)
    return jax.grad(lambda point: jnp.sum(residual(rebuild(point)) ** 2) / 2)(vector + change)


@compiled()
def _follow(
    solution: Solution, residual: Residual, start: PyTree, preconditioner: Preconditioner | None
) -> Solution:
    """Return the solution as a function of the residual's leaves and of the start."""
    (vector, rebuild), origin = flatten_floats(solution.params), flatten_floats(start)[0]
    carried = rebuild(vector + (origin - jax.lax.stop_gradient(origin)))
    params = follow_minimum(residual, carried, preconditioner)
    terms = jax.jvp(lambda point: residual(rebuild(point)), (vector,), (vector,))[1]
    round_off = jnp.finfo(vector.dtype).eps ** 0.7 * jnp.linalg.norm(terms.ravel())
    curve = undefined(solution.curve, params)
    return solution._replace(
        params=params, norm=kinked_norm(residual(params), round_off), curve=curve
    )


@compiled()
def _is_regular(
    residual: Residual, params: PyTree, preconditioner: Preconditioner | None
) -> Bool[Array, ""]:
    """Return whether the Hessian is invertible in the directions that J sees, and else flat."""
    vector, _ = flatten_floats(params)
    scaled = linearize(
        lambda point: residual(point).ravel().astype(vector.dtype), params, preconditioner
    )
    hessian = jax.linearize(partial(_gradient, residual, params), 0 * vector)[1]
    wanted = hessian(fixed_probes(vector.shape, vector.dtype))
    found = hessian(solve_newton(*scaled[1:], hessian, wanted))
    return rms(found - wanted) <= 0.03 * rms(wanted)
