"""Samples as the search for a structured polynomial sees them: standardised and weighted."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.whitening import Whitening, column_moments, whiten

# Where most labels are equal, their typical size is taken as this share of their RMS.
_LEAST_TYPICAL_SIZE = 0.02
_THIN = 0.1  # As an RMS, on columns of RMS 1.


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


def thin_direction(x: jax.Array) -> jax.Array:
    """A linear form that all but vanishes on the rows of `x`, or zeros if there is none.

    A constant model is given this direction, with no weight. With no direction at all, its
    Jacobian would not show the judge that the inputs miss one.
    """
    sizes = nonzero(rms(x, axis=0))
    values, vectors = jnp.linalg.eigh((x / sizes).T @ (x / sizes) / len(x))
    return jnp.where(values[0] < _THIN**2, vectors[:, 0] / sizes, 0)
