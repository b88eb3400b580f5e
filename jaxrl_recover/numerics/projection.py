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
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.numerics.least_squares import Iterate, Trial, levenberg_marquardt

Activation = Callable[[jax.Array], jax.Array]
Hidden = tuple[jax.Array, ...]
"""For each hidden layer, (units, inputs + 1), with the biases in the last column."""

_GOLDEN = 0.618034  # Its multiples spread evenly, so successive steps draw different samples.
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
    output: jax.Array
    errors: jax.Array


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


@compiled("activation", "rows_per_weight")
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
    rows_per_weight: int | None = None,
) -> Projected:
    """Minimise the weighted mean of |y - network(x)|^2, plus the penalty.

    With p hidden weights a step costs about n p^2, for each output if there is more than one
    hidden layer. No step raises the loss.

    Args:
        start: The hidden weights to start from.
        x: (inputs, n), of about unit variance.
        y: (outputs, n), of about unit size.
        weights: (n,), not negative.
        penalty: In float32 the ridge must be at least about 1e-5.
        steps: With 0, only the output weights are fitted.
        rows_per_weight: Estimate the curvature from this many samples for each hidden weight, so
            that a step costs about n p + p^3. Convergence to an exact fit is then only linear.
    """
    roots = jnp.sqrt(weights / nonzero(weights.sum()))
    anchor, unravel = ravel_pytree(penalty.anchor)
    decay, identity = penalty.decay / len(anchor), jnp.eye(len(anchor), dtype=x.dtype)
    floor = 8 * jnp.finfo(x.dtype).eps
    count = len(weights) if rows_per_weight is None else rows_per_weight * len(anchor)

    def regress(vector: jax.Array) -> Trial:
        features = features_of(unravel(vector), x, activation) * roots
        output = _ridge_regression(features, y * roots, penalty.ridge)
        errors = y * roots - output.T @ features
        loss = jnp.sum(errors**2) + penalty.ridge * jnp.sum(output**2)
        return Trial(_Point(vector, output, errors), loss + decay * jnp.sum((vector - anchor) ** 2))

    def approximate(state: Iterate) -> Callable[[jax.Array], Trial]:
        point, phase = state.point, jnp.asarray(state.steps + 1) * _GOLDEN % 1

        def overlap(vector: jax.Array) -> jax.Array:
            found = predict(Layers(unravel(vector), point.output), x, activation)
            return jnp.sum(found * roots * point.errors)

        slope = jax.grad(overlap)(point.vector) - decay * (point.vector - anchor)
        layers = Layers(unravel(point.vector), point.output)
        normal = _normal_matrix(layers, x, roots**2, penalty.ridge, count, phase, activation)
        size = jnp.trace(normal) / len(normal)

        def propose(damping: jax.Array) -> Trial:
            shift = (decay + damping * size).astype(x.dtype)
            factor = jnp.linalg.cholesky(normal + shift * identity)
            return regress(point.vector + cho_solve((factor, True), slope))

        return propose

    def relieve(state: Iterate, trial: Trial) -> tuple[jax.Array, None]:
        return jnp.clip(state.damping / _RELIEF, floor, 1e3), None

    first = Iterate(*regress(ravel_pytree(start)[0])[:2], jnp.asarray(damping, x.dtype))
    last = levenberg_marquardt(
        approximate, relieve, first, max_steps=steps, tries=_TRIES, backoff=_BACKOFF
    )
    layers = Layers(unravel(last.point.vector), last.point.output)
    return Projected(layers, last.damping, jnp.linalg.norm(last.point.errors))


def _activities(hidden: Hidden, x: jax.Array, activation: Activation) -> list[jax.Array]:
    """The inputs, and then each hidden layer's values."""
    blocks = [x]
    for weights in hidden:
        blocks.append(activation(weights[:, :-1] @ blocks[-1] + weights[:, -1:]))
    return blocks


def _with_ones(*blocks: jax.Array) -> jax.Array:
    return jnp.concatenate([*blocks, jnp.ones_like(blocks[0][:1])])


def features_of(hidden: Hidden, x: jax.Array, activation: Activation) -> jax.Array:
    return _with_ones(*_activities(hidden, x, activation))


def _ridge_regression(features: jax.Array, y: jax.Array, ridge: jax.Array | float) -> jax.Array:
    """(features, n), (outputs, n) -> (features, outputs)"""
    gram = features @ features.T
    size = jnp.trace(gram)

    # Round-off can make the Gram matrix indefinite, and adds up where samples repeat.
    def factorise(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shifted = gram + state[1] * jnp.eye(len(gram), dtype=gram.dtype)
        return jnp.linalg.cholesky(shifted), _BACKOFF * state[1]

    least = jnp.maximum(ridge, 8 * jnp.finfo(gram.dtype).eps * size)
    factor, _ = jax.lax.while_loop(
        lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < jnp.maximum(size, 2 * least)),
        factorise,
        (jnp.full_like(gram, jnp.nan), least),
    )
    return cho_solve((factor, True), features @ y.T)


def _sensitivities(
    hidden: Hidden, reads: jax.Array, x: jax.Array, activation: Activation
) -> list[tuple[jax.Array, jax.Array]]:
    """For each layer, its inputs and the derivatives of `reads @ features` in its units' sums."""
    blocks, end = _activities(hidden, x, activation), len(reads) - 1
    pairs: list[tuple[jax.Array, jax.Array]] = []
    above: jax.Array | float = 0.0
    for weights, inputs in reversed(list(zip(hidden, blocks, strict=False))):
        sums = weights[:, :-1] @ inputs + weights[:, -1:]
        slopes = jax.jvp(activation, (sums,), (jnp.ones_like(sums),))[1]
        effect = slopes * (reads[end - len(weights) : end, None] + above)
        pairs.insert(0, (_with_ones(inputs), effect))
        above, end = weights[:, :-1].T @ effect, end - len(weights)
    return pairs


def _normal_matrix(
    layers: Layers,
    x: jax.Array,
    shares: jax.Array,
    ridge: jax.Array | float,
    count: int,
    phase: jax.Array,
    activation: Activation,
) -> jax.Array:
    """J^T J, for the part J of the Jacobian that the output weights cannot absorb."""
    hidden = layers.hidden

    def telling_samples(reads: jax.Array) -> tuple[jax.Array, jax.Array]:
        """And their shares. A few samples beside a cliff may hold most of the curvature."""
        if 2 * count > len(shares):
            return x, shares
        pairs = _sensitivities(hidden, reads, x, activation)
        steepness = shares * sum(jnp.sum(a**2, axis=0) * jnp.sum(b**2, axis=0) for a, b in pairs)
        odds = shares + steepness / nonzero(steepness.sum())
        rows = draw_evenly(odds, count, phase)
        return x[:, rows], shares[rows] / nonzero(odds[rows]) * odds.sum() / count

    def along(reads: jax.Array) -> jax.Array:
        x, shares = telling_samples(reads)
        pairs = _sensitivities(hidden, reads, x, activation)
        rows = [(effect[:, None] * inputs).reshape(-1, len(shares)) for inputs, effect in pairs]
        jacobian = jnp.concatenate(rows) * jnp.sqrt(shares)
        features = features_of(hidden, x, activation) * jnp.sqrt(shares)
        absorbed = _ridge_regression(features, jacobian, ridge)
        # Subtracting before squaring keeps the matrix semidefinite in float32.
        rest = jacobian - absorbed.T @ features
        return rest @ rest.T + ridge * absorbed.T @ absorbed

    if len(hidden) > 1:
        return jax.lax.map(along, layers.output.T).sum(axis=0)
    # Each output's Jacobian is this one, with a unit's rows times that unit's output weight.
    sizes = jnp.linalg.norm(layers.output, axis=1)
    scales = (layers.output / nonzero(sizes)[:, None])[len(x) : -1]
    scales = jnp.repeat(scales, len(x) + 1, axis=0)
    return along(sizes) * (scales @ scales.T)


def draw_evenly(odds: jax.Array, count: int, phase: jax.Array) -> jax.Array:
    """`count` indices in proportion to `odds`, by systematic sampling. `phase` is in [0, 1)."""
    totals = jnp.cumsum(odds)
    places = ((jnp.arange(count) + phase) / count).astype(odds.dtype) * totals[-1]
    return jnp.searchsorted(totals, places).clip(max=len(odds) - 1)
