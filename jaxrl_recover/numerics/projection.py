"""Fitting a small dense network: Levenberg-Marquardt with variable projection.

The output weights are a ridge regression on the features, so only the hidden weights are iterated
(Golub and Pereyra 1973, with Kaufman's Jacobian). Samples are columns, which a CPU runs faster.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import choose, draw_evenly, masked, nonzero
from jaxrl_recover.numerics.implicit import VectorMap
from jaxrl_recover.numerics.least_squares import Iterate, Trial, levenberg_marquardt

Activation = Callable[[jax.Array], jax.Array]
Hidden = tuple[jax.Array, ...]
"""For each hidden layer, (units, inputs + 1), with the biases in the last column."""

_GOLDEN = 0.618034  # Its multiples spread evenly, so successive steps draw different samples.
_RIDGE_GROWTH = 5  # After each Cholesky factorisation that fails.


@dataclasses.dataclass(frozen=True)
class ProjectionSettings:
    """The tuning of `fit_by_projection`.

    Attributes:
        tries: The most dampings that are tried on one normal matrix.
        backoff: Each of those dampings is this many times the last.
        relief: After a step, the damping is divided by this.
        exact_relief: That divisor in an exact fit.
        corrections: The most further steps that an exact fit takes with one Jacobian.
        correction_gain: They go on while each brings the loss below this share of what it was.
    """

    tries: int = 4
    backoff: float = 5
    relief: float = 2.5
    exact_relief: float = 4
    corrections: int = 4
    correction_gain: float = 0.99


_DEFAULTS = ProjectionSettings()


class Layers(NamedTuple):
    """A network whose outputs read every hidden layer, the inputs and a constant.

    With fewer rows of `output`, they leave out the inputs, and then the earlier layers.
    """

    hidden: Hidden
    output: Float[Array, "features outputs"]


class Penalty(NamedTuple):
    """The penalty `ridge * |output|^2 + decay * mean((hidden - anchor)^2)`.

    For an exact fit they may have an entry for each feature and each hidden weight. A huge entry
    turns its feature off, or holds its weight still.
    """

    ridge: jax.Array | float
    decay: jax.Array | float | Hidden
    anchor: Hidden


class Exactness(NamedTuple):
    """The stopping rules of a fit that is meant to reach round-off."""

    stall: jax.Array | float  # A step changed the loss by less than this share.
    target: jax.Array | float  # The residual is below this.
    # For each solve by conjugate gradients: by how much its error is to fall, and its most steps.
    accuracy: jax.Array | float = 0.03
    iterations: jax.Array | int = 20


class Projected(NamedTuple):
    layers: Layers
    damping: Float[Array, ""]  # For the next call to start from.
    residual: Float[Array, ""]  # The weighted root mean square of the errors' norms.


class _RidgeRegression(NamedTuple):
    features: Float[Array, "features n"]
    factor: Float[Array, "features features"]

    def coefficients(
        self, y: Float[Array, "outputs n"], pull: jax.Array | float = 0.0
    ) -> Float[Array, "features outputs"]:
        """Return the ridge coefficients. `pull` is the ridge's gradient at those found earlier."""
        return cho_solve((self.factor, True), self.features @ y.T - pull)

    def remainder(
        self, y: Float[Array, "outputs n"], pull: jax.Array | float = 0.0
    ) -> Float[Array, "outputs n"]:
        """Return the part of `y` that the regression leaves unexplained."""
        return y - self.coefficients(y, pull).T @ self.features


class _ProjectedPoint(NamedTuple):
    """Hidden weights, and the regression on the features that they give."""

    vector: jax.Array
    output: jax.Array
    errors: jax.Array
    regression: _RidgeRegression | None  # Only an exact fit needs it again.


def random_hidden(
    key: jax.Array, inputs: int, widths: tuple[int, ...], dtype: jnp.dtype, gain: float = 2.0
) -> Hidden:
    """Draw hidden units that bend all over the range of inputs of unit variance."""
    layers = []
    for part, width in zip(jax.random.split(key, len(widths)), widths, strict=True):
        weights = jax.random.normal(part, (width, inputs + 1), dtype)
        layers.append(weights.at[:, :-1].multiply(gain / inputs**0.5))
        inputs, gain = width, 1.0
    return tuple(layers)


def is_iterative(widths: tuple[int, ...], inputs: int) -> bool:
    """Return whether an exact fit of this shape uses conjugate gradients and no normal matrix.

    Among few inputs the units overlap, and conjugate gradients are slow.
    """
    return len(widths) == 1 and widths[0] * (inputs + 1) > (500 if inputs >= 12 else 2000)


def predict(
    layers: Layers, x: Float[Array, "inputs n"], activation: Activation
) -> Float[Array, "outputs n"]:
    """Return the network's outputs, with samples as columns."""
    total, start = layers.output[-1][:, None], 0
    for block in _last_blocks(_activities(layers.hidden, x, activation), len(layers.output)):
        total += layers.output[start : start + len(block)].T @ block
        start += len(block)
    return total


@compiled("activation", "rows_per_weight", "features", "settings")
def fit_by_projection(
    start: Hidden,
    x: Float[Array, "inputs n"],
    y: Float[Array, "outputs n"],
    weights: Float[Array, " n"],
    penalty: Penalty,
    *,
    activation: Activation,
    steps: jax.Array | int,
    damping: jax.Array | float = 1e-2,
    rows_per_weight: int | None = None,
    features: int | None = None,
    exactness: Exactness | None = None,
    settings: ProjectionSettings = _DEFAULTS,
) -> Projected:
    """Minimise the weighted mean of |y - network(x)|^2, plus the penalty.

    With p hidden weights a step costs about n p^2, for each output if there is more than one
    hidden layer. An exact fit of one large layer uses conjugate gradients, at n p for each of
    their steps. No step raises the loss.

    Args:
        start: The hidden weights to start from.
        x: Inputs as columns, of about unit variance.
        y: Labels as columns, of about unit size.
        weights: The samples' weights, which are not negative.
        penalty: In float32 the ridge must be at least about 1e-5, unless the fit is exact.
        steps: With 0, only the output weights are fitted.
        rows_per_weight: Estimate the curvature from this many samples for each hidden weight, so
            that a step costs about n p + p^3. Convergence to an exact fit is then only linear.
        features: The rows of `Layers.output`, if the outputs are not to read everything.
        exactness: Regress by QR, and correct each step for the bend of the valley that it follows.
        settings: The tuning of the damping and of those corrections.
    """
    roots, exact = jnp.sqrt(weights / nonzero(weights.sum())), exactness is not None
    anchor, unravel = ravel_pytree(penalty.anchor)
    decay = jnp.broadcast_to(ravel_pytree(penalty.decay)[0] / len(anchor), anchor.shape)
    ridge = jnp.asarray(penalty.ridge)[..., None]
    floor = (1 if exact else 8) * jnp.finfo(x.dtype).eps
    count = len(weights) if rows_per_weight is None else rows_per_weight * len(anchor)

    def regression(hidden: Hidden, x: jax.Array, roots: jax.Array) -> _RidgeRegression:
        columns = features_of(hidden, x, activation, features) * roots
        return _RidgeRegression(
            columns, (_qr_factor if exact else _gram_factor)(columns, penalty.ridge)
        )

    def regress(vector: jax.Array) -> Trial:
        fitted = regression(unravel(vector), x, roots)
        output = fitted.coefficients(y * roots)
        errors = y * roots - output.T @ fitted.features
        if exact:  # The normal equations lose digits, which a second pass restores.
            output += fitted.coefficients(errors, ridge * output)
            errors = y * roots - output.T @ fitted.features
        loss = jnp.sum(errors**2) + jnp.sum(ridge * output**2) + decay @ (vector - anchor) ** 2
        return Trial(_ProjectedPoint(vector, output, errors, fitted if exact else None), loss)

    def approximate(state: Iterate) -> Callable[[jax.Array], Trial]:
        point, phase = state.point, jnp.asarray(state.steps + 1, float) * _GOLDEN % 1
        layers = Layers(unravel(point.vector), point.output)

        def fitted(vector: jax.Array) -> jax.Array:
            return predict(Layers(unravel(vector), point.output), x, activation) * roots

        push = jax.linearize(fitted, point.vector)[1]
        pull = jax.linear_transpose(push, point.vector)
        if exactness and is_iterative(tuple(map(len, start)), len(x)):

            def normal_times(change: jax.Array) -> jax.Array:
                return pull(point.regression.remainder(push(change)))[0]

            solver = _iterative_solver(normal_times, layers, x, roots, decay, activation, exactness)
        else:
            normal = _normal_matrix(
                layers, x, roots**2, ridge, count, phase, activation, regression
            )
            solver = partial(_dense_solver, normal, decay)

        def propose(damping: jax.Array) -> Trial:
            solve = solver(damping)

            def step_from(at: _ProjectedPoint) -> Trial:
                errors = at.errors
                if exact:
                    errors = point.regression.remainder(errors, ridge * at.output)
                return regress(at.vector + solve(pull(errors)[0] - decay * (at.vector - anchor)))

            if exactness is None:
                return step_from(point)
            return _corrected(step_from, Trial(point, state.loss), exactness.target**2, settings)

        return propose

    def relieve(state: Iterate, trial: Trial) -> tuple[jax.Array, jax.Array]:
        relief = settings.exact_relief if exact else settings.relief
        return jnp.clip(state.damping / relief, floor, 1e3), jnp.abs(1 - trial.loss / state.loss)

    def settled(state: Iterate) -> jax.Array:
        if exactness is None:
            return jnp.bool_(False)
        residual = jnp.linalg.norm(state.point.errors)
        return (state.notes < exactness.stall) | ~(residual > exactness.target)

    point, loss, _ = regress(ravel_pytree(start)[0])
    first = Iterate(point, loss, jnp.asarray(damping, x.dtype), jnp.ones_like(loss))
    last = levenberg_marquardt(
        approximate,
        relieve,
        first,
        max_steps=steps,
        stop=settled,
        tries=settings.tries,
        backoff=settings.backoff,
    )
    layers = Layers(unravel(last.point.vector), last.point.output)
    return Projected(layers, last.damping, jnp.linalg.norm(last.point.errors))


def _corrected(
    step_from: Callable[[_ProjectedPoint], Trial],
    start: Trial,
    enough: jax.Array | float,
    settings: ProjectionSettings,
) -> Trial:
    """Take a step, and more with the same Jacobian while they help, as geodesic acceleration."""

    def again(state: tuple[Trial, jax.Array, jax.Array]) -> tuple[Trial, jax.Array, jax.Array]:
        best, _, done = state
        trial = step_from(best.point)
        kept = choose((done == 0) | (trial.loss < best.loss), trial, best)
        improved = (done == 0) | (trial.loss < settings.correction_gain * best.loss)
        return kept, improved & ~(kept.loss < enough), done + 1

    first = start, jnp.bool_(True), jnp.int32(0)
    return jax.lax.while_loop(
        lambda state: state[1] & (state[2] <= settings.corrections), again, first
    )[0]


def _dense_solver(
    normal: Float[Array, "p p"], decay: Float[Array, " p"], damping: jax.Array
) -> VectorMap:
    """Return the solver of the damped normal equations, by a Cholesky factorisation."""
    shift = (decay + damping * jnp.trace(normal) / len(normal)).astype(normal.dtype)
    return partial(cho_solve, (jnp.linalg.cholesky(normal + jnp.diag(shift)), True))


def _iterative_solver(
    normal_times: VectorMap,
    layers: Layers,
    x: Float[Array, "inputs n"],
    roots: Float[Array, " n"],
    decay: Float[Array, " p"],
    activation: Activation,
    exactness: Exactness,
) -> Callable[[jax.Array], VectorMap]:
    """Return the map from a damping to a conjugate-gradient solver of the normal equations.

    On white inputs, each input's block of the normal matrix is near the Gram matrix of the units'
    slopes, which serves as the preconditioner.
    """
    ((hidden,), output), (_, _, accuracy, iterations) = layers, exactness
    sums = hidden[:, :-1] @ x + hidden[:, -1:]
    slopes = jax.jvp(activation, (sums,), (jnp.ones_like(sums),))[1] * roots
    if len(output) > len(hidden) + 1:  # The inputs' own weights absorb the mean slopes.
        slopes -= jnp.outer(slopes @ roots, roots)
    outgoing = output[-1 - len(hidden) : -1]
    values, vectors = jnp.linalg.eigh((slopes @ slopes.T) * (outgoing @ outgoing.T))
    free = decay < decay.min() + values.max()  # The rest are held still.

    def at(damping: jax.Array) -> VectorMap:
        shift = damping * values.mean()
        inverse = vectors / (jnp.abs(values) + decay.min() + shift) @ vectors.T

        def precondition(gradient: jax.Array) -> jax.Array:
            return masked((inverse @ masked(gradient, free).reshape(hidden.shape)).ravel(), free)

        def damped(change: jax.Array) -> jax.Array:
            return normal_times(change) + (decay + shift) * change

        return lambda slope: cg(
            damped, masked(slope, free), tol=accuracy, maxiter=iterations, M=precondition
        )[0]

    return at


def _activities(
    hidden: Hidden, x: Float[Array, "inputs n"], activation: Activation
) -> list[jax.Array]:
    """Return the inputs, and then each hidden layer's values."""
    blocks = [x]
    for weights in hidden:
        blocks.append(activation(weights[:, :-1] @ blocks[-1] + weights[:, -1:]))
    return blocks


def _with_ones(*blocks: jax.Array) -> jax.Array:
    return jnp.concatenate([*blocks, jnp.ones_like(blocks[0][:1])])


def _last_blocks(blocks: list[jax.Array], features: int | None) -> list[jax.Array]:
    """Return the last blocks, which with a constant make up so many features."""
    while features is not None and sum(map(len, blocks)) >= features:
        blocks = blocks[1:]
    return blocks


def features_of(
    hidden: Hidden, x: Float[Array, "inputs n"], activation: Activation, count: int | None = None
) -> Float[Array, "features n"]:
    """Return the last `count` rows of the inputs, the hidden values and a constant, stacked."""
    return _with_ones(*_last_blocks(_activities(hidden, x, activation), count))


def _qr_factor(
    features: Float[Array, "features n"], ridge: jax.Array | float
) -> Float[Array, "features features"]:
    """Return a triangular factor of the Gram matrix with the ridge, accurately, by QR."""
    least = (4 * jnp.finfo(features.dtype).eps) ** 2 * jnp.sum(features**2)
    shift = jnp.sqrt(ridge + least) * jnp.eye(len(features), dtype=features.dtype)
    return jnp.linalg.qr(jnp.hstack([features, shift]).T, mode="r").T


def _gram_factor(
    features: Float[Array, "features n"], ridge: jax.Array | float
) -> Float[Array, "features features"]:
    """Return the lower Cholesky factor of the features' Gram matrix with the ridge."""
    gram = features @ features.T
    size = jnp.trace(gram)

    # Round-off can make the Gram matrix indefinite, and adds up where samples repeat.
    def factorise(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shifted = gram + state[1] * jnp.eye(len(gram), dtype=gram.dtype)
        return jnp.linalg.cholesky(shifted), _RIDGE_GROWTH * state[1]

    least = jnp.maximum(ridge, 8 * jnp.finfo(gram.dtype).eps * size)
    factor, _ = jax.lax.while_loop(
        lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < jnp.maximum(size, 2 * least)),
        factorise,
        (jnp.full_like(gram, jnp.nan), least),
    )
    return factor


def _sensitivities(
    hidden: Hidden,
    outgoing: Float[Array, " features"],
    x: Float[Array, "inputs n"],
    activation: Activation,
) -> list[tuple[jax.Array, jax.Array]]:
    """Return each layer's inputs, and the slopes of `outgoing @ features` in its units' sums."""
    blocks, end = _activities(hidden, x, activation), len(outgoing) - 1
    pairs: list[tuple[jax.Array, jax.Array]] = []
    above: jax.Array | float = 0.0
    for weights, inputs in reversed(list(zip(hidden, blocks, strict=False))):
        sums = weights[:, :-1] @ inputs + weights[:, -1:]
        slopes = jax.jvp(activation, (sums,), (jnp.ones_like(sums),))[1]
        effect = slopes * (above + (outgoing[end - len(weights) : end, None] if end else 0))
        pairs.insert(0, (_with_ones(inputs), effect))
        above, end = weights[:, :-1].T @ effect, max(end - len(weights), 0)
    return pairs


def _normal_matrix(
    layers: Layers,
    x: Float[Array, "inputs n"],
    shares: Float[Array, " n"],
    ridge: jax.Array,
    count: int,
    phase: jax.Array,
    activation: Activation,
    regression: Callable[[Hidden, jax.Array, jax.Array], _RidgeRegression],
) -> Float[Array, "p p"]:
    """Return J^T J, for the part J of the Jacobian that the output weights cannot absorb."""
    hidden = layers.hidden

    def importance_sample(outgoing: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return an importance sample and its weights. Few samples may hold most curvature."""
        if 2 * count > len(shares):
            return x, shares
        pairs = _sensitivities(hidden, outgoing, x, activation)
        steepness = shares * sum(jnp.sum(a**2, axis=0) * jnp.sum(b**2, axis=0) for a, b in pairs)
        odds = shares + steepness / nonzero(steepness.sum())
        rows = draw_evenly(odds, count, phase)
        return x[:, rows], shares[rows] / nonzero(odds[rows]) * odds.sum() / count

    def along(outgoing: jax.Array) -> jax.Array:
        x, shares = importance_sample(outgoing)
        pairs = _sensitivities(hidden, outgoing, x, activation)
        rows = [(effect[:, None] * inputs).reshape(-1, len(shares)) for inputs, effect in pairs]
        jacobian = jnp.concatenate(rows) * jnp.sqrt(shares)
        fitted = regression(hidden, x, jnp.sqrt(shares))
        absorbed = fitted.coefficients(jacobian)
        # Subtracting before squaring keeps the matrix semidefinite in float32.
        rest = jacobian - absorbed.T @ fitted.features
        return rest @ rest.T + (ridge * absorbed).T @ absorbed

    if len(hidden) > 1:
        return jax.lax.map(along, layers.output.T).sum(axis=0)
    # Each output's Jacobian is this one, with a unit's rows times that unit's output weight.
    sizes = jnp.linalg.norm(layers.output, axis=1)
    scales = (layers.output / nonzero(sizes)[:, None])[-1 - len(hidden[0]) : -1]
    scales = jnp.repeat(scales, len(x) + 1, axis=0)
    return along(sizes) * (scales @ scales.T)
