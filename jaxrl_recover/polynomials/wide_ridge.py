"""A ridge polynomial with spare directions, as the search holds it."""

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import regress
from jaxrl_recover.polynomials.link import link, link_gradient, orderings, positions
from jaxrl_recover.polynomials.monomials import exponents, monomial_count, monomials
from jaxrl_recover.polynomials.ridge_polynomial import RidgePolynomial, enlarged
from jaxrl_recover.polynomials.task import Task, thin_direction
from jaxrl_recover.tracing import pytree, replace, static

_SPARE_ROWS = 2


@pytree
class WideRidge:
    """q(rows @ x). The rows in use come first.

    Attributes:
        rank: The family's.
    """

    rows: jax.Array
    coefficients: jax.Array
    active: jax.Array
    rank: int = static()
    degree: int = static()

    def output(self, z: jax.Array) -> jax.Array:
        return link(z, self.coefficients, self.degree)

    def features(self, z: jax.Array) -> jax.Array:
        return monomials(z, self.degree)

    def slopes(self, z: jax.Array) -> jax.Array:
        return link_gradient(z, self.coefficients, self.degree)

    def stiffness(self, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """On q it is the norm of its symmetric tensors, which no rotation of the rows changes."""
        copies = jnp.array(orderings(exponents(len(self.rows), self.degree)), level.dtype)
        decay = level**1.5
        return jnp.full(len(self.rows), decay), (decay / copies).at[0].set(0)

    def widened(self, fresh: jax.Array, level: jax.Array) -> "WideRidge":
        rows = jnp.where(self.active[:, None], self.rows, level**0.25 * fresh)
        return replace(self, rows=rows, active=jnp.ones_like(self.active))

    def narrowed(self, task: Task) -> tuple["WideRidge", jax.Array]:
        """Drop the direction in which the function varies least, and refit q."""
        basis, coordinates = jnp.linalg.qr(self.rows.T)
        gradients = task.weights[:, None] * self.slopes(task.project(self.rows)) @ coordinates.T
        variation = gradients.T @ gradients / len(gradients)
        # Directions not in use get a negative variation, which puts them last.
        energies, turn = jnp.linalg.eigh(variation - jnp.diag(~self.active) * (1 + variation.max()))
        kept = jnp.maximum(self.active.sum() - 1, 0)
        active = jnp.arange(len(self.rows)) < kept
        rows = (basis @ turn[:, ::-1]).T * active[:, None]
        features = task.weights[:, None] * self.features(task.project(rows))
        coefficients = regress(features, task.weights * task.y)
        narrower = replace(self, rows=rows, coefficients=coefficients, active=active)
        return narrower, energies[::-1][kept]

    def too_wide(self) -> jax.Array:
        return self.active.sum() > self.rank

    def to_model(self, task: Task, mean: jax.Array) -> RidgePolynomial:
        """As a function of the inputs before their `mean` was taken off."""
        rank = min(self.rank, len(self.rows))
        powers = exponents(len(self.rows), self.degree)
        powers = powers[powers[:, rank:].sum(axis=1) == 0]
        coefficients = task.scale * self.coefficients[positions(powers, self.degree)]
        directions, _ = task.whitening.to_raw(self.rows[:rank])
        thin = thin_direction(task.x, ~self.active[0])
        directions = directions.at[0].set(jnp.where(self.active[0], directions[0], thin))
        model = RidgePolynomial(
            coefficients.at[0].add(task.centre), directions, self.degree, -directions @ mean
        )
        return enlarged(model, self.rank, self.degree)


def empty_ridge(task: Task, rank: int, degree: int) -> WideRidge:
    dim, dtype = task.x.shape[1], task.x.dtype
    width = min(rank + _SPARE_ROWS, dim)
    coefficients = jnp.zeros(monomial_count(width, degree), dtype)
    return WideRidge(
        jnp.zeros((width, dim), dtype), coefficients, jnp.zeros(width, bool), rank, degree
    )
