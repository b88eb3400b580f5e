"""A network from its labels' Hermite moments: Algorithm 7 of Huang et al., with less variance.

As printed, it contracts the moments with a random vector that is nearly orthogonal to some row,
and spends a quarter of the samples on each step. Here every step has all the samples, the moments
are whole, and the lower orders, which only add variance, are first removed from the labels.

Directions and spans are in the data's whitened coordinates, one a row.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrl_recover.networks.activations import Activation, hermite_constants
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.model import Network, signed_rows
from jaxrl_recover.numerics.arrays import (
    choose,
    fixed_probes,
    masked,
    nonzero,
    regress,
    sign,
    unit_rows,
)
from jaxrl_recover.numerics.curve import extend_curve
from jaxrl_recover.numerics.moments import hermite_moment
from jaxrl_recover.numerics.tensor import joint_diagonalize
from jaxrl_recover.recovery.history import STAGES, History

# Where a smooth unit is looked for: the length of its whitened row, and its bias for each length.
_SCALES, _SHIFTS = np.geomspace(0.3, 3, 11), np.linspace(-1.5, 1.5, 7)


def moment_estimate(
    key: jax.Array,
    data: NetworkData,
    width: int,
    start: Network | None = None,
    warm_start: Network | None = None,
) -> tuple[Network, History]:
    """Return the unrefined network, and what each stage leaves of labels of unit RMS.

    The power iteration begins from the rows of `start`. Those of `warm_start` take the place of the
    decomposition's, if they explain the labels better.
    """
    curved = remove_linear(data, data.y)
    span = find_span(key, data, curved, width, None if start is None else data.rows(start))
    directions, rest = find_directions(data, curved, span)
    if warm_start is None:
        network, error = signs_and_norms(data, directions)
    else:
        both = jnp.stack([directions, data.directions(warm_start)])
        networks, errors = jax.lax.map(Partial(signs_and_norms, data), both)
        network = jax.tree.map(
            lambda leaf: choose(errors[1] < errors[0], leaf[1], leaf[0]), networks
        )
        error = jnp.nanmin(errors)
    return network, stage_history(curved, rest, error)


def stage_history(
    curved: Float[Array, " n"], rest: Float[Array, " n"], error: Float[Array, ""]
) -> History:
    """Return the history of the first three stages, from what each leaves of the labels."""
    residuals = jnp.stack([jnp.std(curved), jnp.std(rest), error])
    residuals = jnp.pad(residuals, (0, len(STAGES) - len(residuals)), constant_values=jnp.nan)
    return History(extend_curve(History.blank(error.dtype).residuals, 0, residuals[:, None]))


def remove_linear(data: NetworkData, y: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return `y` less its mean and its trend along its first moment."""
    y = y - y.mean()
    return _subtract(y, data.project(data.whitening.correlate(data.x, y[:, None]))[:, 0])


def remove_quadratic(
    data: NetworkData, inner: Float[Array, "n k"], y: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return `y` less most of its regression on the quadratics of a few white columns."""

    def one_pass(_: jax.Array, rest: jax.Array) -> jax.Array:
        # Projections on Hermite polynomials, which are orthogonal but for the sampling error.
        form = (inner.T @ (rest[:, None] * inner)) / 2
        return _subtract(
            rest, ((inner @ form) * inner) @ jnp.ones_like(form[0]) + inner @ (rest @ inner)
        )

    return jax.lax.fori_loop(0, data.settings.moments.quadratic_passes, one_pass, y)


def _subtract(y: Float[Array, " n"], part: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return `y` less its regression on one centred column."""
    part = part - part.mean()
    return y - part * (part @ y) / nonzero(part @ part)


def find_span(
    key: jax.Array,
    data: NetworkData,
    curved: Float[Array, " n"],
    rank: int,
    start: Float[Array, "rank size"] | None = None,
) -> Float[Array, "rank size"]:
    """Return the `rank` leading eigenvectors of the second moment, by block power iteration.

    Any function of the labels has its moments in the rows' span, so they are squashed first, which
    cuts the variance. The block has spare columns, since few samples leave no gap after the last.
    """
    settings = data.settings.moments
    dim = data.x.shape[1]
    # An odd function has no second moment, but its magnitude does.
    signal = curved if data.activation.hermite(2) else jnp.abs(curved) - jnp.abs(curved).mean()
    signal = jnp.tanh(signal / nonzero(settings.squash * jnp.std(signal)))
    columns = min(max(2 * rank, settings.min_columns), dim)
    block = jax.random.uniform(key, (columns, dim), signal.dtype, -1, 1)
    if start is not None:
        given = jnp.pad(start[:, :dim], ((0, columns - len(start)), (0, 0)))
        block = jnp.where(given.any(axis=1, keepdims=True), given, block)
    signal -= signal.mean()

    def step(_: jax.Array, last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis = jnp.linalg.qr(last[1])[0]
        rows = data.through_mean(basis.T)
        return basis, data.whitening.second_moment(data.x, signal, rows.T)[:dim]

    steps = settings.power_steps if columns < dim else 1
    basis, image = jax.lax.fori_loop(0, steps, step, (block.T, block.T))
    values, vectors = jnp.linalg.eigh(basis.T @ image)
    leading = vectors[:, jax.lax.top_k(jnp.abs(values), rank)[1]]
    span = data.through_mean(jnp.linalg.qr(image @ leading)[0].T)
    if data.activation.hermite(2) or data.has_bias:
        return span
    return jax.lax.fori_loop(
        0, settings.power_steps, lambda _, span: _third_step(data, curved, span), span
    )


def _third_step(
    data: NetworkData, curved: Float[Array, " n"], span: Float[Array, "k size"]
) -> Float[Array, "k size"]:
    """Return the span after a power step on the third moment, M_3(I, V, V) times its own core."""
    inner = data.project(span)
    core = hermite_moment(inner, curved, None, None, None)
    forms = jnp.einsum("na,nb,abc->nc", inner, inner, core) - jnp.einsum("aac->c", core)
    return jnp.linalg.qr(data.whitening.correlate(data.x, curved[:, None] * forms).T)[0].T


def find_directions(
    data: NetworkData, curved: Float[Array, " n"], span: Float[Array, "k size"]
) -> tuple[Float[Array, "k size"], Float[Array, " n"]]:
    """Return unit rows that diagonalise the moments in the span, and `curved` less its second.

    The second moment has the least noise, and the higher ones fix the rotation that it leaves free.
    """
    settings = data.settings.moments
    width, activation, inner = len(span), data.activation, data.project(span)
    rest = remove_quadratic(data, inner, curved)
    probes = None
    if width > settings.max_slices:
        probes = unit_rows(fixed_probes((settings.max_slices, width), inner.dtype)).T
    slices = []
    for order, labels in ((2, curved), (3, rest), (4, rest)):
        if activation.hermite(order) or data.has_bias:
            moment = hermite_moment(inner, labels, *[probes] * (order - 2), None, None)
            slices.append(moment.reshape(-1, width, width) / math.factorial(order - 2) ** 0.5)
    identity = jnp.eye(width, dtype=inner.dtype)
    duals = joint_diagonalize(jnp.concatenate(slices), identity, settings.sweeps)
    factors = unit_rows(jnp.linalg.inv(duals).T)
    return jnp.where(jnp.isfinite(factors).all(), factors, identity) @ span, rest


def signs_and_norms(
    data: NetworkData, directions: Float[Array, "k size"]
) -> tuple[Network, Float[Array, ""]]:
    """Return the best network whose rows lie along these directions, and its RMS error."""
    activation, z = data.activation, data.project(directions)
    scales, shifts = jnp.ones_like(z[0]), jnp.zeros_like(z[0])
    if not isinstance(activation, Activation):
        scales, shifts = _match_constants(data, z)
    elif not activation.parity:
        # Turning a unit round changes the relative sign of its even and odd parts.
        powers = z**activation.degree
        parts = _regress_with_constant(jnp.hstack([jnp.sign(z) * powers, powers]), data.y).reshape(
            2, -1
        )
        scales = sign(parts[0] * parts[1])
    rows = scales[:, None] * directions
    if data.has_bias:
        rows = rows.at[:, -1].add(shifts)
    units = masked(activation(scales * z + shifts), directions.any(axis=1))
    v = (_regress_with_constant if data.has_bias else regress)(units, data.y)
    errors = data.y - units @ v
    c = errors.mean() if data.has_bias else None
    if isinstance(activation, Activation):
        v, rows = signed_rows(v, rows, activation)
    w, b = data.whitening.to_raw(rows)
    error = jnp.std(errors) if data.has_bias else jnp.sqrt(jnp.mean(errors**2))
    return Network(v, w, b, c, activation), error


def _regress_with_constant(
    features: Float[Array, "n m"], y: Float[Array, " n"]
) -> Float[Array, " m"]:
    """Return the least-squares coefficients of the features, beside a free constant."""
    return regress(features - features.mean(axis=0), y)


def _match_constants(
    data: NetworkData, z: Float[Array, "n k"]
) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
    """Return for each unit the scale and shift whose Hermite constants match the labels' best."""
    polynomials = jnp.hstack([z, z**2 - 1, z**3 - 3 * z, z**4 - 6 * z**2 + 3])
    norms = jnp.array([math.factorial(order) ** 0.5 for order in range(1, 5)], z.dtype)
    measured = _regress_with_constant(polynomials, data.y).reshape(4, -1).T * norms
    scales, shifts = np.meshgrid([*_SCALES, *-_SCALES], _SHIFTS if data.has_bias else 0)
    scales, shifts = (jnp.asarray(grid.ravel(), z.dtype) for grid in (scales, shifts * abs(scales)))
    expected = jax.vmap(partial(hermite_constants, data.activation))(scales, shifts)[:, 1:] / norms
    best = jnp.argmax(jnp.abs(measured @ jnp.nan_to_num(unit_rows(expected)).T), axis=1)
    return scales[best], shifts[best]
