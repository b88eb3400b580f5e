"""`Ridge`: polynomials of a few linear forms, as `recover` and `plan` see them."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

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
from jaxrl_recover.polynomials.wide import ScaledData, centred, make_task, search, thin_direction
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.refine import refined
from jaxrl_recover.storage.files import register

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

    def narrowed(self, task: ScaledData) -> tuple["WideRidge", jax.Array]:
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

    @compiled(level=1)
    def to_model(self, task: ScaledData, mean: jax.Array) -> RidgePolynomial:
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


@compiled("rank", "degree", level=0)
def empty_ridge(task: ScaledData, rank: int, degree: int) -> WideRidge:
    dim, dtype = task.x.shape[1], task.x.dtype
    width = min(rank + _SPARE_ROWS, dim)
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
        """The number of independent parameters on inputs of length d."""
        d = as_count("d", d)
        rank = 1 if self.degree == 1 else min(self.rank, d)
        return monomial_count(rank, self.degree) + rank * (d - rank)

    def default_samples(self, d: int, method: str = "auto") -> int:
        """2D, as in Algorithm 4."""
        return 2 * self.dimension(d)

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> RidgePolynomial:
        """A random model of about the labels' scale."""
        (task, mean), (row_key, link_key) = self._task(x, y), jax.random.split(key)
        directions, _ = task.whitening.to_raw(task.random_rows(row_key, self.rank))
        count = monomial_count(self.rank, self.degree)
        coefficients = task.scale / count * jax.random.normal(link_key, (count,), x.dtype)
        coefficients = coefficients.at[0].set(task.centre)
        return RidgePolynomial(coefficients, directions, self.degree, -directions @ mean)

    def fit(
        self,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array,
        *,
        noisy: bool,
        method: str,
        tolerance: jax.Array,
        search_rounds: int | None = None,
    ) -> Estimate:
        check_choice(f"method for {self}", method, ("auto",))
        task, mean = self._task(x, y)
        empty = empty_ridge(task, self.rank, self.degree)
        parameters = self.dimension(x.shape[1])
        solution = search(key, task, empty, parameters, noisy, tolerance, search_rounds)
        return refined(solution)._replace(model=solution.params.to_model(task, mean))

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        return extract_by_core(key, self, oracle, attempt, Structure(self.rank, substituted))

    def adopt(self, model: RidgePolynomial) -> RidgePolynomial:
        """The same function as a member of this family, with zeros for what it lacks."""
        if not isinstance(model, RidgePolynomial):
            raise TypeError(f"start must be a RidgePolynomial, got {type(model).__name__}")
        shape = model.directions.shape
        if len(shape) != 2 or shape[0] > self.rank or model.degree > self.degree:
            raise ValueError(
                f"start must be one model within {self}, but has directions of shape {shape} "
                f"and degree {model.degree}"
            )
        return enlarged(model, self.rank, self.degree)

    def preconditioner(self, x: jax.Array) -> Preconditioner:
        return Partial(precondition_ridge, whiten(x, affine=True), x)

    def maximize(
        self, model: RidgePolynomial, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        return maximize_polynomial(model, self.top_degree, offset, slope, actions)

    def _task(self, x: jax.Array, y: jax.Array) -> tuple[ScaledData, jax.Array]:
        """The samples with the inputs' mean taken off, and that mean."""
        if (count := monomial_count(self.rank, self.degree)) > MAX_LINK_COEFFICIENTS:
            raise ValueError(
                f"q in {self} has {count:,} coefficients, and the limit is "
                f"{MAX_LINK_COEFFICIENTS:,}. Lower the rank or the degree, or use LowRank."
            )
        inputs, mean = centred(x)
        return make_task(inputs, y, has_constant=True), mean


register(Ridge, "rr.Ridge")
