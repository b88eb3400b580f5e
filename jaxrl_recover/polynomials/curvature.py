"""Preconditioners for least squares in a polynomial of a few linear forms.

J^T J is taken as two blocks. That of the coefficients is the Gram matrix of their features. That
of the directions is, as for networks, the Gram matrix of the slopes times the inputs' covariance.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import gram_inverse, nonzero, rms
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.polynomials.link import link_gradient
from jaxrl_recover.polynomials.monomials import monomials
from jaxrl_recover.polynomials.power_sum import PowerSum, power_slopes, powers
from jaxrl_recover.polynomials.ridge_polynomial import RidgePolynomial
from jaxrl_recover.tracing import replace


def gram_solver(
    columns: jax.Array, stiffness: jax.Array | float = 0.0
) -> Callable[[jax.Array], jax.Array]:
    """Applies the inverse of mean(c c^T) + diag(stiffness) along the first axis of an array."""
    # Scaling first keeps the squares of high powers within float32.
    sizes = nonzero(jnp.hypot(rms(columns, axis=0), jnp.sqrt(stiffness)))
    scaled = columns / sizes
    gram = scaled.T @ scaled / len(columns) + jnp.diag((jnp.sqrt(stiffness) / sizes) ** 2)
    inverse = gram_inverse(gram, float(jnp.finfo(columns.dtype).eps) ** 0.5)
    return lambda values: ((values.T / sizes) @ inverse / sizes).T


def precondition_power_sum(
    whitening: Whitening, x: jax.Array, model: PowerSum
) -> Callable[[PowerSum], PowerSum]:
    z = x @ model.directions.T
    terms = powers(z, model.degrees)
    if model.constant is not None:
        terms = jnp.column_stack([terms, jnp.ones_like(x[:, 0])])
    solve_terms = gram_solver(terms)
    mix = gram_solver(model.weights * power_slopes(z, model.degrees))

    def apply(gradient: PowerSum) -> PowerSum:
        directions, _ = whitening.to_raw(mix(whitening.pull_back(gradient.directions, None)))
        if gradient.constant is None:
            return replace(gradient, weights=solve_terms(gradient.weights), directions=directions)
        linear = solve_terms(jnp.append(gradient.weights, gradient.constant))
        return replace(gradient, weights=linear[:-1], directions=directions, constant=linear[-1])

    return apply


def precondition_ridge(
    whitening: Whitening, x: jax.Array, model: RidgePolynomial
) -> Callable[[RidgePolynomial], RidgePolynomial]:
    z = model.project(x)
    solve_terms = gram_solver(monomials(z, model.degree))
    mix = gram_solver(link_gradient(z, model.coefficients, model.degree))

    def apply(gradient: RidgePolynomial) -> RidgePolynomial:
        shift = jnp.zeros_like(z[0]) if gradient.shift is None else gradient.shift
        rows = mix(whitening.pull_back(gradient.directions, shift))
        # The shift only follows the directions, so that q stays centred where it is.
        directions, moved = whitening.to_raw(rows.at[:, -1].set(0))
        return replace(
            gradient,
            coefficients=solve_terms(gradient.coefficients),
            directions=directions,
            shift=None if gradient.shift is None else moved,
        )

    return apply
