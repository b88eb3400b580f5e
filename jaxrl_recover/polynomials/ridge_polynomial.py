"""The model of `Ridge`: any polynomial of a few linear forms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.inputs import as_count
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.polynomials.forms import as_rows, as_shaped, check_comparable, linear_forms
from jaxrl_recover.polynomials.link import link, orderings, positions, substitute
from jaxrl_recover.polynomials.monomials import exponents, monomial_count
from jaxrl_recover.storage import register
from jaxrl_recover.tracing import compiled, pytree, static


@pytree
class RidgePolynomial:
    """x -> q(directions @ x + shift), on inputs (..., d).

    Attributes:
        coefficients: Of q, one for each row of `exponents`: 1, z0, z1, ..., z0 z0, z0 z1, ...
        directions: The paper's U, (k, d).
        degree: Of q.
        shift: (k,), or None. It adds no functions to the family. A recovered model centres q on
            the data with it, so that q loses no digits on inputs far from the origin.
    """

    coefficients: jax.Array
    directions: jax.Array
    degree: int = static()
    shift: jax.Array | None = None

    def __post_init__(self) -> None:
        degree, directions = as_count("degree", self.degree), as_rows("directions", self.directions)
        rank, dtype = len(directions), directions.dtype
        count = monomial_count(rank, degree)
        coefficients = as_shaped("coefficients", self.coefficients, (count,), dtype)
        vars(self).update(coefficients=coefficients, directions=directions, degree=degree)
        if self.shift is not None:
            vars(self)["shift"] = as_shaped("shift", self.shift, (rank,), dtype)

    @property
    def exponents(self) -> np.ndarray:
        """Each coefficient's power of each of the k forms, (C(k + degree, degree), k)."""
        return exponents(self.directions.shape[-2], self.degree)

    def project(self, x: Any) -> jax.Array:
        """The argument of q, (..., k)."""
        z = linear_forms(self.directions, x)
        return z if self.shift is None else z + self.shift

    def __call__(self, x: Any) -> jax.Array:
        z = self.project(x)
        return link(z, self.coefficients.astype(z.dtype), self.degree)

    def parameter_error(self, reference: "RidgePolynomial") -> jax.Array:
        """Relative distance from the reference, as symmetric tensors of every order up to p.

        It does not depend on the basis of the directions, nor on the shift.
        """
        check_comparable(self.directions, reference.directions)
        return _parameter_error(self, reference)


def enlarged(model: RidgePolynomial, rank: int, degree: int) -> RidgePolynomial:
    """The same function, with zeros for the further directions, monomials and any missing shift."""
    missing = (0, rank - len(model.directions))
    slots = positions(np.pad(model.exponents, ((0, 0), missing)), degree)
    coefficients = jnp.zeros(monomial_count(rank, degree), model.coefficients.dtype)
    shift = jnp.zeros_like(model.directions[:, 0]) if model.shift is None else model.shift
    return RidgePolynomial(
        coefficients.at[slots].set(model.coefficients),
        jnp.pad(model.directions, (missing, (0, 0))),
        degree,
        jnp.pad(shift, missing),
    )


@compiled()
def _parameter_error(model: RidgePolynomial, reference: RidgePolynomial) -> jax.Array:
    degree = max(model.degree, reference.degree)
    basis = jnp.linalg.qr(jnp.vstack([model.directions, reference.directions]).T)[0]
    copies = jnp.array(orderings(exponents(basis.shape[1], degree)), basis.dtype)

    def entries(polynomial: RidgePolynomial) -> jax.Array:
        it = enlarged(polynomial, len(polynomial.directions), degree)
        assert it.shift is not None
        return substitute(it.coefficients, degree, it.directions @ basis, it.shift) / copies**0.5

    return rms(entries(model) - entries(reference)) / nonzero(rms(entries(reference)))


register(RidgePolynomial, "rr.RidgePolynomial")
