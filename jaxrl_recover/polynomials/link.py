"""The polynomial q of a ridge function q(U x), as coefficients of `monomials`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.polynomials.monomials import exponents, factors, monomials


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def link(z: jax.Array, coefficients: jax.Array, degree: int) -> jax.Array:
    """q(z), (...) from (..., k)."""
    return jnp.matmul(monomials(z, degree), coefficients, precision="highest")


@link.defjvp
def _link_change(
    degree: int, point: tuple[jax.Array, jax.Array], change: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Differentiating through `monomials` would put a slow scatter in every product with J^T.
    (z, coefficients), (z_change, coefficient_change) = point, change
    direct = jnp.matmul(monomials(z, degree), coefficient_change, precision="highest")
    through_z = jnp.sum(link_gradient(z, coefficients, degree) * z_change, axis=-1)
    return link(z, coefficients, degree), direct + through_z


def link_gradient(z: jax.Array, coefficients: jax.Array, degree: int) -> jax.Array:
    """The gradient of q, (..., k)."""
    lower = exponents(z.shape[-1], degree - 1)
    raised = lower[:, None] + np.eye(z.shape[-1], dtype=lower.dtype)
    derivatives = coefficients[positions(raised, degree)] * jnp.array(lower + 1, z.dtype)
    return jnp.matmul(monomials(z, degree - 1), derivatives, precision="highest")


def positions(powers: np.ndarray, degree: int) -> np.ndarray:
    """Where the monomials with these exponents (..., k) stand among those up to `degree`."""
    rank = powers.shape[-1]
    position = {tuple(row): index for index, row in enumerate(exponents(rank, degree).tolist())}
    found = [position[tuple(row)] for row in powers.reshape(-1, rank).tolist()]
    return np.reshape(found, powers.shape[:-1])


def orderings(powers: np.ndarray) -> np.ndarray:
    """In how many orders each monomial's factors can be written: multinomial coefficients."""
    counts = [
        math.factorial(sum(row)) / math.prod(map(math.factorial, row)) for row in powers.tolist()
    ]
    return np.array(counts)


def substitute(
    coefficients: jax.Array, degree: int, matrix: jax.Array, shift: jax.Array
) -> jax.Array:
    """The coefficients of t -> q(matrix @ t + shift), for a small `matrix` (k, m)."""
    rank, size = matrix.shape
    # Row 0 is the constant 1, as in `factors`.
    forms = jnp.vstack(
        [jnp.eye(1, size + 1, dtype=matrix.dtype), jnp.column_stack([shift, matrix])]
    )
    products = coefficients[:, None]
    for done, column in enumerate(factors(rank, degree).T):
        steps = np.eye(size + 1, dtype=np.int32)[:, 1:]
        targets = positions(exponents(size, done)[:, None] + steps, done + 1)
        terms = products[:, :, None] * forms[column][:, None]
        products = jnp.zeros((len(terms), targets.max() + 1), terms.dtype).at[:, targets].add(terms)
    return products.sum(axis=0)
