"""Fitting a small dense network: Levenberg-Marquardt with variable projection.

The output weights are a ridge regression on the features, so only the hidden weights are iterated
(Golub and Pereyra 1973, with Kaufman's Jacobian). Samples are columns, which a CPU runs faster.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import choose, nonzero

Activation = Callable[[jax.Array], jax.Array]
Hidden = tuple[jax.Array, ...]
"""For each hidden layer, (units, inputs + 1), with the biases in the last column."""

_BLOCK = 2048  # Samples whose Jacobian is held at once.
_TRIES = 4  # Dampings tried on one normal matrix.
_BACKOFF, _RELIEF = 5, 2.5


class Layers(NamedTuple):
    """A network whose outputs read every hidden layer, the inputs and a constant."""

    hidden: Hidden
    output: jax.Array  # (features, outputs)


class Penalty(NamedTuple):
    """`ridge * |output|^2 + decay * mean((hidden - anchor)^2)`."""

    ridge: jax.Array | float
    decay: jax.Array | float
    anchor: Hidden


class Projected(NamedTuple):
    layers: Layers
    damping: jax.Array  # For the next call to start from.
    residual: jax.Array  # The weighted root mean square of the errors' norms.


class _Point(NamedTuple):
    """Hidden weights, and the regression on the features that they give."""

    vector: jax.Array
    factor: jax.Array  # Cholesky's, of the features' Gram matrix and the ridge.
    output: jax.Array
    errors: jax.Array
    loss: jax.Array


def random_hidden(
    key: jax.Array, inputs: int, widths: tuple[int, ...], dtype: jnp.dtype, gain: float = 2.0
) -> Hidden:
    """Units that bend all over inputs of unit variance."""
    layers = []
    for part, width in zip(jax.random.split(key, len(widths)), widths, strict=True):
        weights = jax.random.normal(part, (width, inputs + 1), dtype)
        layers.append(weights.at[:, :-1].multiply(gain / inputs**0.5))
        inputs, gain = width, 1.0
    return tuple(layers)


def predict(layers: Layers, x: jax.Array, activation: Activation) -> jax.Array:
    """(inputs, n) -> (outputs, n)"""
    total, start = layers.output[-1][:, None], 0
    for block in _activities(layers.hidden, x, activation):
        total, start = (
            total + layers.output[start : start + len(block)].T @ block,
            start + len(block),
        )
    return total


@compiled("activation")
def fit_by_projection(
    start: Hidden,
    x: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    penalty: Penalty,
    *,
    activation: Activation,
    steps: jax.Array | int,
    damping: jax.Array | float = 1e-2,
) -> Projected:
    """Minimise the weighted mean of |y - network(x)|^2, plus the penalty.

    With p hidden weights a step costs n p^2. That does not grow with the outputs if there is one
    hidden layer, and is paid for each output if there are more. No step raises the loss.

    Args:
        start: The hidden weights to start from.
        x: (inputs, n), of about unit variance.
        y: (outputs, n), of about unit size.
        weights: (n,), not negative.
        penalty: In float32 the ridge must be at least about 1e-5.
        steps: With 0, only the output weights are fitted.
    """
    roots = jnp.sqrt(weights / nonzero(weights.sum()))
    anchor, unravel = ravel_pytree(penalty.anchor)
    decay, identity = penalty.decay / len(anchor), jnp.eye(len(anchor), dtype=x.dtype)
    floor = 8 * jnp.finfo(x.dtype).eps

    def regress(vector: jax.Array) -> _Point:
        features = _features(unravel(vector), x, activation) * roots
        gram = features @ features.T
        # Round-off in the Gram matrix must not make it indefinite.
        ridge = jnp.maximum(penalty.ridge, floor * jnp.trace(gram))
        factor = jnp.linalg.cholesky(gram + ridge * jnp.eye(len(gram), dtype=x.dtype))
        output = cho_solve((factor, True), features @ (y * roots).T)
        errors = y * roots - output.T @ features
        loss = jnp.sum(errors**2) + penalty.ridge * jnp.sum(output**2)
        return _Point(
            vector, factor, output, errors, loss + decay * jnp.sum((vector - anchor) ** 2)
        )

    def step(_: jax.Array, state: tuple[_Point, jax.Array]) -> tuple[_Point, jax.Array]:
        point, damping = state
        hidden = unravel(point.vector)
        normal, slope = _normal_equations(hidden, point, x, roots, penalty.ridge, activation)
        slope -= decay * (point.vector - anchor)
        size = jnp.trace(normal) / len(normal)

        def attempt(trial: tuple[_Point, jax.Array]) -> tuple[_Point, jax.Array]:
            shift = decay + damping * _BACKOFF ** trial[1] * size
            factor = jnp.linalg.cholesky(normal + shift.astype(x.dtype) * identity)
            return regress(point.vector + cho_solve((factor, True), slope)), trial[1] + 1

        def failing(trial: tuple[_Point, jax.Array]) -> jax.Array:
            return ~(trial[0].loss < point.loss) & (trial[1] < _TRIES)

        found, tries = jax.lax.while_loop(failing, attempt, (point, jnp.int32(0)))
        damping = jnp.clip(damping * _BACKOFF ** (tries - 1) / _RELIEF, floor, 1e3)
        return choose(found.loss < point.loss, found, point), damping

    first = regress(ravel_pytree(start)[0]), jnp.asarray(damping, x.dtype)
    point, last_damping = jax.lax.fori_loop(0, steps, step, first)
    layers = Layers(unravel(point.vector), point.output)
    return Projected(layers, last_damping, jnp.linalg.norm(point.errors))


def _activities(hidden: Hidden, x: jax.Array, activation: Activation) -> list[jax.Array]:
    """The inputs, and then each hidden layer's values."""
    blocks = [x]
    for weights in hidden:
        blocks.append(activation(weights[:, :-1] @ blocks[-1] + weights[:, -1:]))
    return blocks


def _with_ones(*blocks: jax.Array) -> jax.Array:
    return jnp.concatenate([*blocks, jnp.ones_like(blocks[0][:1])])


def _features(hidden: Hidden, x: jax.Array, activation: Activation) -> jax.Array:
    return _with_ones(*_activities(hidden, x, activation))


def _jacobian(hidden: Hidden, reads: jax.Array, x: jax.Array, activation: Activation) -> jax.Array:
    """Of `reads @ features` in the hidden weights, (p, n)."""
    blocks, end = _activities(hidden, x, activation), len(reads) - 1
    rows: list[jax.Array] = []
    above: jax.Array | float = 0.0
    for weights, inputs in reversed(list(zip(hidden, map(_with_ones, blocks), strict=False))):
        sums = weights @ inputs
        slopes = jax.jvp(activation, (sums,), (jnp.ones_like(sums),))[1]
        effect = slopes * (reads[end - len(weights) : end, None] + above)
        rows.insert(0, (effect[:, None] * inputs).reshape(weights.size, -1))
        above, end = weights[:, :-1].T @ effect, end - len(weights)
    return jnp.concatenate(rows)


def _normal_equations(
    hidden: Hidden,
    point: _Point,
    x: jax.Array,
    roots: jax.Array,
    ridge: jax.Array | float,
    activation: Activation,
) -> tuple[jax.Array, jax.Array]:
    """J^T J and J^T r, for the part J of the Jacobian that the output weights cannot absorb."""
    count = -(-len(roots) // _BLOCK)

    def in_blocks(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, ((0, 0), (0, -len(roots) % count)))
        return padded.reshape(len(array), count, -1).swapaxes(0, 1)

    def summed(term: Callable[..., jax.Array], reads: jax.Array, rows: int) -> jax.Array:
        def add(total: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            x, roots, errors = block
            features = _features(hidden, x, activation) * roots
            return total + term(
                features, _jacobian(hidden, reads, x, activation) * roots, errors
            ), None

        blocks = tuple(map(in_blocks, (x, roots[None], point.errors)))
        return jax.lax.scan(add, jnp.zeros((rows, len(point.vector)), x.dtype), blocks)[0]

    def along(reads: jax.Array) -> tuple[jax.Array, jax.Array]:
        def overlaps(features: jax.Array, jacobian: jax.Array, errors: jax.Array) -> jax.Array:
            return jnp.concatenate([features, errors]) @ jacobian.T

        products = summed(overlaps, reads, len(reads) + len(point.errors))
        absorbed = cho_solve((point.factor, True), products[: len(reads)])

        # Subtracting before squaring keeps the matrix semidefinite in float32.
        def squares(features: jax.Array, jacobian: jax.Array, errors: jax.Array) -> jax.Array:
            rest = jacobian - absorbed.T @ features
            return rest @ rest.T

        normal = summed(squares, reads, len(point.vector)) + ridge * absorbed.T @ absorbed
        return normal, products[len(reads) :]

    if len(hidden) > 1:
        normals, slopes = jax.lax.map(along, point.output.T)
        return normals.sum(axis=0), jnp.einsum("oop->p", slopes)
    # Each output's Jacobian is this one, with a unit's rows times that unit's output weight.
    normal, slopes = along(jnp.ones_like(point.output[:, 0]))
    scales = jnp.repeat(point.output[len(x) : -1], len(x) + 1, axis=0)
    return normal * (scales @ scales.T), jnp.sum(scales * slopes.T, axis=1)
