"""The monomials of a vector, in one order: by degree, then as 00, 01, 02, 11, 12, 22."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np


def monomial_count(dim: int, degree: int, homogeneous: bool = False) -> int:
    """How many monomials in `dim` variables have at most (or exactly) that degree."""
    return math.comb(dim + degree - homogeneous, degree)


@functools.lru_cache(maxsize=32)
def factors(dim: int, degree: int, homogeneous: bool = False) -> np.ndarray:
    """Each monomial's factors, (count, degree), as sorted indices into (1, x_1, ..., x_dim)."""
    rows = itertools.combinations_with_replacement(range(homogeneous, dim + 1), degree)
    table = np.array(list(rows), np.int32)
    table.flags.writeable = False
    return table


def exponents(dim: int, degree: int, homogeneous: bool = False) -> np.ndarray:
    """Each monomial's power of each variable, (count, dim)."""
    table = factors(dim, degree, homogeneous)
    powers = np.zeros((len(table), dim + 1), np.int32)
    np.add.at(powers, (np.arange(len(table))[:, None], table), 1)
    return powers[:, 1:]


def monomials(x: jax.Array, degree: int, homogeneous: bool = False) -> jax.Array:
    """(..., count) from (..., dim)."""
    table = factors(x.shape[-1], degree, homogeneous)
    padded = jnp.concatenate([jnp.ones_like(x[..., :1]), x], axis=-1)
    product = jnp.ones((*x.shape[:-1], len(table)), x.dtype)
    for column in table.T:
        product = product * padded[..., column]
    return product
