"""What the search needs from a model with spare rows, and the one solve that fits it."""

from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import rms
from jaxrl_recover.numerics.local import Solution, least_squares
from jaxrl_recover.polynomials.curvature import gram_solver
from jaxrl_recover.polynomials.task import Task
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.tracing import replace

_STEPS, _LINEAR_STEPS = 15, 10
_FINISHING_FACTOR = 4  # With no decay, a solve may take this many times more of both.
_STALL = 1e-3
_LEVENBERG_FLOOR = 0.5


class Wide(Protocol):
    """A model on whitened inputs, with room for more rows than its family has.

    Attributes:
        rows: The directions, (m, d). Unused ones are zero.
        coefficients: The parameters in which the output is linear.
        active: Which rows are in use, (m,).
    """

    @property
    def rows(self) -> jax.Array: ...
    @property
    def coefficients(self) -> jax.Array: ...
    @property
    def active(self) -> jax.Array: ...

    def output(self, z: jax.Array) -> jax.Array:
        """The predictions (n,) from the rows' values z (n, m)."""

    def features(self, z: jax.Array) -> jax.Array:
        """Their derivatives in the coefficients."""

    def slopes(self, z: jax.Array) -> jax.Array:
        """Their derivatives in z."""

    def stiffness(self, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The weight decay on each row and coefficient that suits a residual of size `level`."""

    def widened(self, fresh: jax.Array, level: jax.Array) -> Self:
        """With every row in use, the new ones taken from `fresh`."""

    def narrowed(self, task: Task) -> tuple[Self, jax.Array]:
        """With one row fewer, and about the squared error that this adds."""

    def too_wide(self) -> jax.Array:
        """Whether it has more rows in use than the family allows."""


def errors(task: Task, model: Wide) -> jax.Array:
    return model.output(task.project(model.rows)) - task.y


def solve(
    task: Task, start: Wide, decay: jax.Array, level: jax.Array, effort: jax.Array
) -> Solution:
    """Weighted least squares under weight decay. Its `norm` is the plain RMS error."""
    weights = task.weights[:, None]
    on_rows, on_coefficients = (decay * part for part in start.stiffness(level))

    def residual(model: Wide) -> jax.Array:
        misfit = task.weights * errors(task, model) / len(task.y) ** 0.5
        penalties = on_rows[:, None] ** 0.5 * model.rows, on_coefficients**0.5 * model.coefficients
        return jnp.concatenate([misfit, *map(jnp.ravel, penalties)])

    def precondition(model: Wide) -> Callable[[Wide], Wide]:
        z = task.project(model.rows)
        # The floor keeps a faint row from leaping while the residual is large.
        error = rms(task.weights * (model.output(z) - task.y))
        floors = [_LEVENBERG_FLOOR * part for part in model.stiffness(error)]
        mix = gram_solver(weights * model.slopes(z), on_rows + floors[0])
        combine = gram_solver(weights * model.features(z), on_coefficients + floors[1])
        return lambda gradient: replace(
            gradient,
            rows=mix(gradient.rows) * model.active[:, None],
            coefficients=combine(gradient.coefficients),
        )

    patience = jnp.where(decay == 0, _FINISHING_FACTOR * effort, 1)
    solution = least_squares(
        residual,
        start,
        preconditioner=precondition,
        target=round_off(task.y.dtype) * rms(task.weights * (task.y + task.centre / task.scale)),
        stall=_STALL,
        max_steps=_STEPS * jnp.maximum(patience, effort),
        max_linear_steps=_LINEAR_STEPS * patience,
    )
    return solution._replace(norm=rms(errors(task, solution.params)))
