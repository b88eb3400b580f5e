"""Looking for terms of a higher degree than a polynomial family has.

Their misfit is largest on a few outlying samples, so binned trends take it for uneven noise.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import gram_inverse, nonzero, rms
from jaxrl_recover.numerics.linearization import solve_linear
from jaxrl_recover.numerics.whitening import column_moments
from jaxrl_recover.recovery.family import Family, Model
from jaxrl_recover.recovery.identifiability import model_jacobian

_DIRECTIONS = 3
_POWER_STEPS = 4
_PROBES = 32
_MAX_SAMPLES = 20_000  # With more than this, the binned trends see such terms.
# The Wald statistic for each term. It is about 1 by chance, and up to 4 under very uneven noise.
_CHANCE = 4.5


def has_higher_terms(
    key: jax.Array, family: Family, model: Model, x: jax.Array, residuals: jax.Array
) -> jax.Array:
    """Whether the next two degrees explain the residuals, along a few directions.

    Those are where the model varies most, or where the residuals are largest.
    """
    degree, parameters = getattr(family, "top_degree", None), family.dimension(x.shape[1])
    if degree is None:
        return jnp.bool_(False)
    kept = max(_MAX_SAMPLES, 4 * parameters)
    x, residuals = x[:kept], residuals[:kept]
    direction_key, probe_key = jax.random.split(key)
    mean, spread = column_moments(x)
    standard = (x if getattr(family, "homogeneity", None) else x - mean) / nonzero(spread)
    gradients = jax.grad(lambda x: model(x).sum())(x) * spread

    def terms_along(rows: jax.Array) -> jax.Array:
        z = standard @ _main_directions(direction_key, rows)
        z /= nonzero(rms(z, axis=0))
        return jnp.hstack([_products(z, degree + 1), _products(z, degree + 2)])

    terms = jax.vmap(terms_along)(jnp.stack([gradients, residuals[:, None] * standard]))
    if len(x) < parameters + 2 * terms.shape[-1]:
        return jnp.bool_(False)
    return jax.lax.map(partial(_explain, probe_key, family, model, x, residuals), terms).any()


def _explain(
    key: jax.Array,
    family: Family,
    model: Model,
    x: jax.Array,
    residuals: jax.Array,
    terms: jax.Array,
) -> jax.Array:
    """A Wald test of `terms`, as further features beside the model's Jacobian."""
    count, size = terms.shape
    jacobian = model_jacobian(family, model, x)

    def beyond_the_model(column: jax.Array) -> jax.Array:
        target = column / nonzero(rms(column)) / count**0.5
        return solve_linear(jacobian, target, tolerance=1e-4, max_steps=200).remainder

    probes = jax.random.rademacher(key, (count, _PROBES), x.dtype)
    columns = jax.vmap(beyond_the_model, 1, 1)(jnp.column_stack([terms, residuals, probes]))
    basis = jnp.linalg.qr(columns[:, :size])[0]
    coefficients = basis.T @ columns[:, size:]
    left = columns[:, size:] - basis @ coefficients
    # Each sample's noise is what a fit without it would leave there, which allows for uneven
    # noise. What is left of the probes measures one minus its leverage.
    variances = (left[:, 0] / nonzero(count * jnp.mean(left[:, 1:] ** 2, axis=1))) ** 2
    effect = coefficients[:, 0]
    return effect @ gram_inverse(basis.T * variances @ basis) @ effect > _CHANCE * size


def _main_directions(key: jax.Array, rows: jax.Array) -> jax.Array:
    """The leading right singular vectors, roughly."""
    rows /= nonzero(rms(rows))
    start = jax.random.normal(key, (rows.shape[1], min(_DIRECTIONS, rows.shape[1])), rows.dtype)
    return jax.lax.fori_loop(
        0, _POWER_STEPS, lambda _, block: jnp.linalg.qr(rows.T @ (rows @ block))[0], start
    )


def _products(z: jax.Array, degree: int) -> jax.Array:
    factors = itertools.combinations_with_replacement(range(z.shape[1]), degree)
    return z[:, np.array(list(factors))].prod(axis=-1)
