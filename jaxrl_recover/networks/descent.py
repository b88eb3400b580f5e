"""The local step: descent on a network's weights from an estimate that is near the answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, compiled, replace
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.elementwise import slopes
from jaxrl_recover.networks.model import Network
from jaxrl_recover.networks.preconditioners import (
    RowPreconditioner,
    full_preconditioner,
    is_small,
    span_preconditioner,
)
from jaxrl_recover.numerics.arrays import choose, nonzero
from jaxrl_recover.numerics.curve import blank_curve, extend_curve
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.recovery.refine import round_off

_NEAR_ROUND_OFF = 16  # Slow steps there are the labels' own round-off, and get little patience.
_STATIONARY = 1e-3  # The cosine between the errors and the change that the gradient makes in them.


class _Convergence(NamedTuple):
    norm: Float[Array, ""]
    record: Float[Array, ""]  # The norm when progress was last made.
    idle: Int[Array, ""]  # Steps since then.
    steps: Int[Array, ""]
    curve: Float[Array, " slots"]

    @classmethod
    def begin(cls, norm: jax.Array) -> "_Convergence":
        zero = jnp.int32(0)
        return cls(norm, norm, zero, zero, extend_curve(blank_curve(norm.dtype), 0, norm))

    def after(self, norm: jax.Array, progress: jax.Array | float) -> "_Convergence":
        gained, steps = norm < progress * self.record, self.steps + 1
        record, idle = jnp.where(gained, norm, self.record), jnp.where(gained, 0, self.idle + 1)
        return _Convergence(norm, record, idle, steps, extend_curve(self.curve, steps, norm))

    def goes_on(self, patience: jax.Array | int, max_steps: jax.Array | int) -> jax.Array:
        unfinished = self.norm > round_off(self.norm.dtype)
        patience = jnp.where(
            self.norm < _NEAR_ROUND_OFF * round_off(self.norm.dtype), 1 + patience // 6, patience
        )
        return unfinished & (self.idle < patience) & (self.steps < max_steps)


class _DescentState(NamedTuple):
    change: Float[Array, "k size"]  # Of the whitened rows.
    z: Float[Array, "n k"]  # The preactivations there.
    errors: Float[Array, " n"]
    direction: Float[Array, "k size"]
    gradient: Float[Array, "k size"]
    energy: Float[
        Array, ""
    ]  # Of that gradient under the preconditioner. Infinity restarts the momentum.
    progress: _Convergence


@compiled(level=1)
def conjugate_descent(data: NetworkData, network: Network, noisy: ArrayLike) -> Solution:
    """Move the rows by nonlinear conjugate gradients, with v fixed. `norm` is the RMS error.

    Preactivations are linear in the rows, so a step reads the inputs twice, as one gradient does,
    and its line search does not read them at all. It stops at round-off, or as soon as it is slow.
    Under noise, that is when it gains less than one sample's squared error.
    """
    settings = data.settings.descent
    count, dtype, v, start = len(data.y), data.y.dtype, network.v, data.rows(network)
    progress_share = jnp.where(
        noisy, 1 - max(0.5 / count, round_off(dtype)), settings.progress
    ).astype(dtype)
    patience = jnp.where(noisy, settings.noisy_patience, settings.patience)

    def centred(values: jax.Array) -> jax.Array:
        return values - values.mean() if data.has_bias else values

    def errors_at(z: jax.Array) -> jax.Array:
        return centred(data.activation(z) @ v - data.y)

    def step(precondition: RowPreconditioner, state: _DescentState) -> _DescentState:
        z, errors, gains = state.z, state.errors, slopes(data.activation, state.z)
        gradient = v[:, None] * data.whitening.correlate(data.x, gains * errors[:, None])
        descent = precondition(gradient)
        momentum = jnp.maximum(jnp.vdot(descent, gradient - state.gradient) / state.energy, 0)
        direction = momentum * state.direction - descent
        moves = data.project(direction)
        image = centred((gains * moves) @ v)

        def attempt(length: jax.Array, tries: jax.Array) -> PyTree:
            found = errors_at(z + length * moves)
            return length, found, jnp.sqrt(found @ found / count), tries + 1

        # The first length to be tried is Gauss and Newton's.
        longest, before = -(errors @ image) / nonzero(image @ image), state.progress.norm
        length, found, norm, _ = jax.lax.while_loop(
            lambda last: ~(last[2] < before) & (last[3] < settings.backtracks),
            lambda last: attempt(last[0] / 4, last[3]),
            attempt(longest, jnp.int32(0)),
        )
        better = norm < before
        return _DescentState(
            jnp.where(better, state.change + length * direction, state.change),
            jnp.where(better, z + length * moves, z),
            jnp.where(better, found, errors),
            direction,
            gradient,
            jnp.where(better, jnp.vdot(descent, gradient), jnp.inf),
            state.progress.after(jnp.where(better, norm, before), progress_share),
        )

    def with_new_preconditioner(state: _DescentState) -> _DescentState:
        gains = v * slopes(data.activation, state.z)
        if is_small(data.x, network):
            precondition = full_preconditioner(gains, data.x, data.whitening)
        else:
            precondition = span_preconditioner(gains, state.z, start + state.change, data.has_bias)
        end = jnp.minimum(2 * state.progress.steps + settings.first_steps, settings.max_steps)
        return jax.lax.while_loop(
            lambda current: current.progress.goes_on(patience, end),
            lambda current: step(precondition, current),
            state,
        )

    z, zeros = network.preactivations(data.x), jnp.zeros_like(start)
    errors = errors_at(z)
    progress = _Convergence.begin(jnp.sqrt(errors @ errors / count))
    final = jax.lax.while_loop(
        lambda current: current.progress.goes_on(patience, settings.max_steps),
        with_new_preconditioner,
        _DescentState(zeros, z, errors, zeros, zeros, jnp.array(jnp.inf, dtype), progress),
    )
    network = _moved(data, network, final.change)
    if data.has_bias:
        network = replace(network, c=jnp.mean(data.y - data.activation(final.z) @ v))
    norm, _, _, steps, curve = final.progress
    return Solution(network, norm, steps, norm <= round_off(dtype), curve)


def _moved(data: NetworkData, network: Network, change: Float[Array, "k size"]) -> Network:
    """Return the network after this change of its whitened rows."""
    w, b = jax.tree.map(jnp.add, (network.w, network.b), data.whitening.to_raw(change))
    return replace(network, w=w, b=b)


class _OptimizerState(NamedTuple):
    params: PyTree
    state: optax.OptState
    best: PyTree
    lowest: jax.Array
    progress: _Convergence


@compiled("optimizer", level=1)
def optax_descent(
    data: NetworkData, network: Network, optimizer: optax.GradientTransformation
) -> Solution:
    """Minimise half the mean squared error with an optimiser, and return the best point seen.

    It moves the whitened rows, any offset, and a v that is not of signs. It has converged at
    round-off or at a stationary point.
    """
    settings = data.settings.descent
    optimizer, start = optax.with_extra_args_support(optimizer), data.rows(network)

    def model(params: PyTree) -> Network:
        rows, v, c = params
        return replace(_moved(data, network, rows - start), v=network.v if v is None else v, c=c)

    def errors(params: PyTree) -> jax.Array:
        return (model(params)(data.x) - data.y) / len(data.y) ** 0.5

    def loss(params: PyTree) -> jax.Array:
        return jnp.sum(errors(params) ** 2) / 2

    def step(now: _OptimizerState) -> _OptimizerState:
        value, gradient = jax.value_and_grad(loss)(now.params)
        extras = {"value": value, "grad": gradient, "value_fn": loss}
        updates, state = optimizer.update(gradient, now.state, now.params, **extras)
        norm = jnp.sqrt(2 * value)
        best, lowest = choose(norm < now.lowest, (now.params, norm), (now.best, now.lowest))
        params = optax.apply_updates(now.params, updates)
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, now.state)
        return _OptimizerState(
            params, state, best, lowest, now.progress.after(norm, settings.optimizer_progress)
        )

    params = start, None if network.is_signed else network.v, network.c
    unknown = jnp.array(jnp.inf, data.y.dtype)
    progress = _Convergence.begin(unknown)._replace(steps=jnp.int32(-1))
    final = jax.lax.while_loop(
        lambda current: current.progress.goes_on(
            settings.optimizer_patience, settings.optimizer_steps
        ),
        step,
        _OptimizerState(
            params, jax.tree.map(jnp.asarray, optimizer.init(params)), params, unknown, progress
        ),
    )
    remainder, image = jax.jvp(errors, (final.best,), (jax.grad(loss)(final.best),))
    stationary = remainder @ image <= _STATIONARY * final.lowest * jnp.linalg.norm(image)
    converged = stationary | (final.lowest <= round_off(unknown.dtype))
    steps, curve = final.progress.steps, final.progress.curve
    return Solution(model(final.best), final.lowest, steps, converged, curve)
