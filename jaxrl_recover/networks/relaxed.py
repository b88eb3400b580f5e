"""A relaxation of the network in which a unit has no orientation.

The block of J^T J / n for units i and j is mean(g_i g_j x x^T), with g the units' slopes. It is
close to mean(g_i g_j) times the inputs' covariance, a Kronecker product that is cheap to invert
and that absorbs faint units, nearly parallel units and badly scaled inputs alike.

Every activation is a mix of a kinked shape, sign(z) z^p, and a smooth one, z^p. Giving each
shape its own amplitude removes the local minima in which a row points backwards. At degree 1
the smooth shapes add up to one free linear term. A constant is always free: residuals are
centred.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.networks.model import Activation, Network
from jaxrl_recover.numerics.arrays import gram_inverse, nonzero
from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.whitening import Whitening

_RIDGE = 1e-4


def slopes(function: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
    """The derivative of an entrywise function."""
    return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def mean_gram_inverse(columns: jax.Array) -> jax.Array:
    return gram_inverse(columns.T @ columns / len(columns), _RIDGE)


def unit_mixing(x: jax.Array, network: Network) -> jax.Array:
    """The inverse of mean(g_i g_j), (k, k)."""
    return mean_gram_inverse(network.v * slopes(network.act, network.preactivations(x)))


def precondition_network(
    whitening: Whitening, x: jax.Array, network: Network
) -> Callable[[Network], Network]:
    """Gradient to step. The step in v is zero, which keeps it at +1 or -1."""
    mixing = unit_mixing(x, network)

    def apply(gradient: Network) -> Network:
        w, b = whitening.to_raw(mixing @ whitening.pull_back(gradient.w, gradient.b))
        return replace(gradient, v=jnp.zeros_like(gradient.v), w=w, b=b)

    return apply


@pytree
class Task:
    """Inputs (n, d), labels (n,) of unit RMS, and the activation to fit them with."""

    x: jax.Array
    y: jax.Array
    whitening: Whitening
    activation: Activation = static()

    @property
    def has_linear_term(self) -> bool:
        return self.activation.degree == 1 and self.activation.smooth_part != 0

    @property
    def has_bias(self) -> bool:
        return self.whitening.mean is not None

    @property
    def shape_scale(self) -> float:
        """Gives every shape a slope of unit RMS on a standard Gaussian."""
        degree = self.activation.degree
        return 1 / (degree * math.sqrt(math.prod(range(2 * degree - 3, 0, -2))))

    def shapes(self, z: jax.Array, blur: jax.Array | None = None) -> list[jax.Array]:
        """The kinked shape, then the smooth one, as far as units have them."""
        activation = self.activation
        shapes = []
        if activation.kinked_part:
            size = jnp.abs(z) if blur is None else jnp.sqrt(z**2 + blur**2)
            shapes.append(size * z ** (activation.degree - 1) * self.shape_scale)
        if activation.smooth_part and not self.has_linear_term:
            shapes.append(z**activation.degree * self.shape_scale)
        return shapes


@pytree
class Relaxed:
    """Whitened `rows` (m, D), `amplitudes` (shapes, m), and `linear` (1, D) or (0, D).

    A unit whose amplitudes are zero is an empty slot.
    """

    rows: jax.Array
    amplitudes: jax.Array
    linear: jax.Array

    @property
    def active(self) -> jax.Array:
        return jnp.any(self.amplitudes != 0, axis=0)


def empty_relaxed(task: Task, width: int) -> Relaxed:
    size, dtype = task.whitening.size, task.y.dtype
    return Relaxed(
        jnp.zeros((width, size), dtype),
        jnp.zeros((len(task.shapes(task.y)), width), dtype),
        jnp.zeros((int(task.has_linear_term), size), dtype),
    )


def normalized(task: Task, model: Relaxed) -> Relaxed:
    """The same function, with rows of unit length."""
    lengths = jnp.linalg.norm(model.rows, axis=1)
    amplitudes = model.amplitudes * lengths**task.activation.degree
    return Relaxed(model.rows / nonzero(lengths)[:, None], amplitudes, model.linear)


def relaxed_errors(task: Task, model: Relaxed, blur: jax.Array | None = None) -> jax.Array:
    """Predictions less labels, centred."""
    terms = _terms(task, model, _preactivations(task, model), blur)
    errors = sum(columns @ weights for columns, weights in terms) - task.y
    return errors - errors.mean()


def refine_relaxed(task: Task, model: Relaxed, target: jax.Array) -> Solution:
    """The nearest least-squares fit, with empty slots kept empty. `norm` is the RMS error."""
    solution = least_squares(
        Partial(_scaled_errors, task),
        model,
        preconditioner=Partial(_precondition, task),
        target=target,
        stall=1e-4,
        max_steps=60,
        max_linear_steps=100,
    )
    return solution._replace(params=normalized(task, solution.params))


def _preactivations(task: Task, model: Relaxed) -> jax.Array:
    # The linear term rides along as one more row, so that the data are read once.
    return task.whitening.project(task.x, jnp.vstack([model.rows, model.linear]))


def _terms(
    task: Task, model: Relaxed, z: jax.Array, blur: jax.Array | None = None
) -> list[tuple[jax.Array, jax.Array]]:
    """For each shape, its columns, (n, m) or (n, m + 1), and their weights in the prediction."""
    weights = jnp.pad(model.amplitudes, ((0, 0), (0, len(model.linear))), constant_values=1)
    is_unit = jnp.arange(z.shape[1]) < len(model.rows)
    shapes = [jnp.where(is_unit, shape, z) for shape in task.shapes(z, blur)]
    return list(zip(shapes, weights, strict=True))


def _scaled_errors(task: Task, model: Relaxed) -> jax.Array:
    return relaxed_errors(task, model) / len(task.y) ** 0.5


def _precondition(task: Task, model: Relaxed) -> Callable[[Relaxed], Relaxed]:
    width = len(model.rows)
    z = _preactivations(task, model)

    def outputs(z: jax.Array) -> jax.Array:
        return sum((columns * weights for columns, weights in _terms(task, model, z)), 0 * z)

    row_mixing = mean_gram_inverse(slopes(outputs, z))
    features = jnp.hstack([shape * model.active for shape in task.shapes(z[:, :width])])
    amplitude_mixing = mean_gram_inverse(features - features.mean(axis=0))

    def apply(gradient: Relaxed) -> Relaxed:
        rows = row_mixing @ jnp.vstack([gradient.rows, gradient.linear])
        amplitudes = amplitude_mixing @ (gradient.amplitudes * model.active).ravel()
        return Relaxed(rows[:width], amplitudes.reshape(-1, width), rows[width:])

    return apply
