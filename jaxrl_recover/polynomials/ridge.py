"""`Ridge`: polynomials of a few linear forms, as `recover` and `plan` see them."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.extraction.oracle import Oracle
from jaxrl_recover.extraction.subspace import Structure, extract_by_core
from jaxrl_recover.inputs import as_count, check_choice
from jaxrl_recover.numerics.arrays import regress
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.polynomials.forms import (
    exponents,
    link,
    link_gradient,
    maximize_polynomial,
    monomial_count,
    monomials,
    orderings,
    positions,
    substituted,
)
from jaxrl_recover.polynomials.models import RidgePolynomial, enlarged, precondition_ridge
from jaxrl_recover.polynomials.wide import (
    ScaledData,
    centre_columns,
    null_direction,
    scale_data,
    search,
)
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.refine import refined
from jaxrl_recover.storage.files import register


@pytree
class WideRidge:
    """q(rows @ x). The rows in use come first.

    Attributes:
        rank: The most rows that the family allows.
    """

    rows: Float[Array, "m d"]
    coefficients: Float[Array, " c"]
    active: Bool[Array, " m"]
    rank: int = static()
    degree: int = static()

    def output(self, z: Float[Array, "n m"]) -> Float[Array, " n"]:
        return link(z, self.coefficients, self.degree)

    def features(self, z: Float[Array, "n m"]) -> Float[Array, "n c"]:
        return monomials(z, self.degree)

    def slopes(self, z: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return link_gradient(z, self.coefficients, self.degree)

    def decay_weights(
        self, error_size: Float[Array, ""]
    ) -> tuple[Float[Array, " m"], Float[Array, " c"]]:
        """Penalise the rows, and the norm of q's tensors, which no rotation of them changes."""
        copies = jnp.array(orderings(exponents(len(self.rows), self.degree)), error_size.dtype)
        decay = error_size**1.5
        return jnp.full(len(self.rows), decay), (decay / copies).at[0].set(0)

    def widened(self, fresh: Float[Array, "m d"], error_size: Float[Array, ""]) -> "WideRidge":
        rows = jnp.where(self.active[:, None], self.rows, error_size**0.25 * fresh)
        return replace(self, rows=rows, active=jnp.ones_like(self.active))

    def without_weakest_row(self, data: ScaledData) -> tuple["WideRidge", jax.Array]:
        """Drop the direction in which the function varies least, and refit q."""
        basis, coordinates = jnp.linalg.qr(self.rows.T)
        gradients = data.weights[:, None] * self.slopes(data.project(self.rows)) @ coordinates.T
        variation = gradients.T @ gradients / len(gradients)
        # Directions not in use get a negative variation, which puts them last.
        unused = jnp.diag(~self.active).astype(variation.dtype)
        energies, rotation = jnp.linalg.eigh(variation - unused * (1 + variation.max()))
        kept = jnp.maximum(self.active.sum() - 1, 0)
        active = jnp.arange(len(self.rows)) < kept
        rows = (basis @ rotation[:, ::-1]).T * active[:, None].astype(basis.dtype)
        features = data.weights[:, None] * self.features(data.project(rows))
        coefficients = regress(features, data.weights * data.y)
        pruned = replace(self, rows=rows, coefficients=coefficients, active=active)
        return pruned, energies[::-1][kept]

    def too_wide(self) -> Bool[Array, ""]:
        return self.active.sum() > self.rank

    @compiled(level=1)
    def to_model(self, data: ScaledData, mean: Float[Array, " d"]) -> RidgePolynomial:
        """Return the model as a function of the inputs before their `mean` was taken off."""
        rank = min(self.rank, len(self.rows))
        powers = exponents(len(self.rows), self.degree)
        powers = powers[powers[:, rank:].sum(axis=1) == 0]
        coefficients = data.scale * self.coefficients[positions(powers, self.degree)]
        directions, _ = data.whitening.to_raw(self.rows[:rank])
        thin = null_direction(data.x, ~self.active[0])
        directions = directions.at[0].set(jnp.where(self.active[0], directions[0], thin))
        model = RidgePolynomial(
            coefficients.at[0].add(data.centre), directions, self.degree, -directions @ mean
        )
        return enlarged(model, self.rank, self.degree)


@compiled("rank", "degree", "spare_rows", level=0)
def empty_ridge(data: ScaledData, rank: int, degree: int, spare_rows: int = 2) -> WideRidge:
    """Return a model with no row in use, and `spare_rows` more of them than the family has."""
    dim, dtype = data.x.shape[1], data.x.dtype
    width = min(rank + spare_rows, dim)
    coefficients = jnp.zeros(monomial_count(width, degree), dtype)
    return WideRidge(
        jnp.zeros((width, dim), dtype), coefficients, jnp.zeros(width, bool), rank, degree
    )


MAX_LINK_COEFFICIENTS = 1000
"""Every step of the search inverts a square matrix a few times this size."""


@dataclasses.dataclass(frozen=True)
class Ridge:
    """Polynomials q(U x), the paper's Example 4.4. Its models are `RidgePolynomial`s.

    Attributes:
        rank: The number of rows of U. Rows that the data do not need come back as zeros.
        degree: q has every monomial up to this degree, the constant included.

    Examples:
        >>> rr.Ridge(rank=2, degree=3).dimension(100)  # 10 coefficients and 196 angles
        206

    References:
        Huang et al. (2021), Example 4.4.
    """

    rank: int
    degree: int
    staged: ClassVar[bool] = True

    def __post_init__(self) -> None:
        vars(self).update(rank=as_count("rank", self.rank), degree=as_count("degree", self.degree))

    @property
    def top_degree(self) -> int:
        return self.degree

    @property
    def homogeneity(self) -> None:
        return None

    def add_constant(self, model: RidgePolynomial, constant: jax.Array) -> RidgePolynomial:
        return replace(model, coefficients=model.coefficients.at[0].add(constant))

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters on inputs of length d."""
        d = as_count("d", d)
        rank = 1 if self.degree == 1 else min(self.rank, d)
        return monomial_count(rank, self.degree) + rank * (d - rank)

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Return twice the number of parameters, as in Algorithm 4."""
        return 2 * self.dimension(d)

    def init(
        self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]
    ) -> RidgePolynomial:
        """Return a random model of about the labels' scale."""
        (data, mean), (row_key, link_key) = self._scaled_data(x, y), jax.random.split(key)
        directions, _ = data.whitening.to_raw(data.random_rows(row_key, self.rank))
        count = monomial_count(self.rank, self.degree)
        coefficients = data.scale / count * jax.random.normal(link_key, (count,), x.dtype)
        coefficients = coefficients.at[0].set(data.centre)
        return RidgePolynomial(coefficients, directions, self.degree, -directions @ mean)

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n"],
        *,
        noisy: bool,
        method: str,
        tolerance: Float[Array, ""],
        search_rounds: int | None = None,
    ) -> Estimate:
        """Fit more directions than the family has under weight decay, and then prune them."""
        check_choice(f"method for {self}", method, ("auto",))
        data, mean = self._scaled_data(x, y)
        empty = empty_ridge(data, self.rank, self.degree)
        parameters = self.dimension(x.shape[1])
        solution = search(key, data, empty, parameters, noisy, tolerance, search_rounds)
        return refined(solution)._replace(model=solution.params.to_model(data, mean))

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        """Recover the oracle on a small subspace, and extend it by chosen queries."""
        return extract_by_core(key, self, oracle, attempt, Structure(self.rank, substituted))

    def adopt(self, model: RidgePolynomial) -> RidgePolynomial:
        """Return the same function in this family, with zeros for what it lacks."""
        if not isinstance(model, RidgePolynomial):
            raise TypeError(f"start must be a RidgePolynomial, got {type(model).__name__}")
        shape = model.directions.shape
        if len(shape) != 2 or shape[0] > self.rank or model.degree > self.degree:
            raise ValueError(
                f"start must be one model within {self}, but has directions of shape {shape} "
                f"and degree {model.degree}"
            )
        return enlarged(model, self.rank, self.degree)

    def preconditioner(self, x: Float[Array, "n d"]) -> Preconditioner:
        return Partial(precondition_ridge, whiten(x, affine=True), x)

    def maximize(
        self,
        model: RidgePolynomial,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        """Return the best action for `model(offset + slope @ action)`, or None above degree 2."""
        return maximize_polynomial(model, self.top_degree, offset, slope, actions)

    def _scaled_data(
        self, x: Float[Array, "n d"], y: Float[Array, " n"]
    ) -> tuple[ScaledData, Float[Array, " d"]]:
        """Return the samples with the inputs' mean taken off, and that mean."""
        if (count := monomial_count(self.rank, self.degree)) > MAX_LINK_COEFFICIENTS:
            raise ValueError(
                f"q in {self} has {count:,} coefficients, and the limit is "
                f"{MAX_LINK_COEFFICIENTS:,}. Lower the rank or the degree, or use LowRank."
            )
        inputs, mean = centre_columns(x)
        return scale_data(inputs, y, has_constant=True), mean


register(Ridge, "rr.Ridge")
