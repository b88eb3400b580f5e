"""Samples as the search for a structured polynomial sees them: standardised and weighted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms, unit_rows
from jaxrl_recover.numerics.linearization import linearize, solve_linear
from jaxrl_recover.numerics.whitening import MAX_DENSE_DIM, Whitening, column_moments, whiten

# Where most labels are equal, their typical size is taken as this share of their RMS.
_LEAST_TYPICAL_SIZE = 0.02
_THIN = 0.1  # As an RMS, on columns of RMS 1.
_MAX_SOLVE_STEPS = 200


class Task(NamedTuple):
    """The labels given are `centre + scale * y`.

    Attributes:
        weights: For each residual. A polynomial's largest labels would otherwise decide the search.
    """

    x: jax.Array
    y: jax.Array
    whitening: Whitening
    weights: jax.Array
    centre: jax.Array
    scale: jax.Array

    def project(self, rows: jax.Array) -> jax.Array:
        return self.whitening.project(self.x, rows)

    def random_rows(self, key: jax.Array, count: int) -> jax.Array:
        """Whitened rows of about unit length, in the span of the inputs."""
        samples, dim = self.x.shape
        noise = jax.random.normal(key, (samples, count), self.x.dtype)
        return self.whitening.correlate(self.x, noise) * (samples / dim) ** 0.5


def make_task(x: jax.Array, y: jax.Array, has_constant: bool) -> Task:
    """The labels are centred only for a family that has a constant."""
    centre = jnp.median(y) if has_constant else jnp.zeros((), y.dtype)
    typical = jnp.maximum(
        2 * jnp.median(jnp.abs(y - centre)), _LEAST_TYPICAL_SIZE * rms(y - centre)
    )
    scale = nonzero(jnp.maximum(typical, jnp.finfo(y.dtype).eps * jnp.abs(centre)))
    labels = (y - centre) / scale
    weights = (1 + labels**2) ** -0.25
    weights = weights / nonzero(rms(weights * labels))
    return Task(x, labels, whiten(x, affine=False), weights, centre, scale)


def centred(x: jax.Array) -> jax.Array:
    """Each column less its mean. One that is constant to round-off becomes exactly zero."""
    mean, spread = column_moments(x)
    return jnp.where(spread > 0, x - mean, 0)


def thin_direction(x: jax.Array, needed: jax.Array) -> jax.Array:
    """A linear form that all but vanishes on the rows of `x`, or zeros if there is none.

    A constant model is given this direction, with no weight. With no direction at all, its
    Jacobian would not show the judge that the inputs miss one.
    """
    sizes = nonzero(rms(x, axis=0))
    if x.shape[1] <= MAX_DENSE_DIM:
        direction = jnp.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))[1][:, 0]
    else:  # What is left of any vector, once the part that the rows see is taken off.
        start = jax.random.normal(jax.random.key(0), sizes.shape, x.dtype)
        seen = linearize(lambda it: x @ (it / sizes), start, lambda _: lambda gradient: gradient)
        steps = jnp.where(needed, _MAX_SOLVE_STEPS, 0)
        fit = solve_linear(seen, seen.value, tolerance=1e-5, max_steps=steps)
        direction = unit_rows(start - fit.solution)
    return jnp.where(rms(x @ (direction / sizes)) < _THIN, direction / sizes, 0)
