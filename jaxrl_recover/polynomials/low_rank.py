"""`LowRank`: sums of a few powers of linear forms, as `recover` and `plan` see them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.extraction.oracle import Oracle
from jaxrl_recover.extraction.subspace import Structure, extract_by_core
from jaxrl_recover.inputs import as_count, as_flag, check_choice
from jaxrl_recover.numerics.arrays import gram_inverse, nonzero, sign, unit_rows
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.tensor import power_sum_dimension
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.polynomials.forms import maximize_polynomial, substituted
from jaxrl_recover.polynomials.models import (
    Degrees,
    PowerSum,
    as_degrees,
    gather_terms,
    power_slopes,
    powers,
    precondition_power_sum,
    terms_of_degree,
)
from jaxrl_recover.polynomials.wide import (
    ScaledData,
    centre_columns,
    null_direction,
    scale_data,
    search,
)
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.refine import refined
from jaxrl_recover.recovery.search import check_search_size
from jaxrl_recover.storage.files import register


@pytree
class WidePowers:
    """sum_j signs[j] <rows[j], x>**degrees[j], plus the constant if `coefficients` holds one.

    Attributes:
        signs: Integers: +1, -1, or 0 for a term not in use.
        wanted: The family's degrees.
        fresh_length: The length of a new row, beside one whose term is as large as the error.
    """

    rows: Float[Array, "m d"]
    coefficients: Float[Array, " c"]
    signs: Int[Array, " m"]
    wanted: Degrees = static()
    degrees: Degrees = static()
    fresh_length: float = static(default=0.3)

    @property
    def active(self) -> Bool[Array, " m"]:
        return self.signs != 0

    def output(self, z: Float[Array, "n m"]) -> Float[Array, " n"]:
        return powers(z, self.degrees) @ self.signs.astype(z.dtype) + self.coefficients.sum()

    def features(self, z: Float[Array, "n m"]) -> Float[Array, "n c"]:
        return jnp.ones((len(z), len(self.coefficients)), z.dtype)

    def slopes(self, z: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return power_slopes(z, self.degrees) * self.signs.astype(z.dtype)

    def decay_weights(
        self, error_size: Float[Array, ""]
    ) -> tuple[Float[Array, " m"], Float[Array, " c"]]:
        return (error_size / nonzero(self._roots(error_size))) ** 2, jnp.zeros_like(
            self.coefficients
        )

    def widened(self, fresh: Float[Array, "m d"], error_size: Float[Array, ""]) -> "WidePowers":
        lengths = self.fresh_length * self._roots(error_size)
        rows = jnp.where(self.active[:, None], self.rows, lengths[:, None] * fresh)
        turns = jnp.cumsum(~self.active, dtype=jnp.int32) % 2
        return replace(self, rows=rows, signs=jnp.where(self.active, self.signs, 2 * turns - 1))

    def without_weakest_row(self, data: ScaledData) -> tuple["WidePowers", jax.Array]:
        """Drop the term that the others can best replace, and refit their weights."""
        weights, directions = self._terms()
        z = data.project(directions)
        columns = data.weights[:, None] * jnp.hstack([powers(z, self.degrees), self.features(z)])
        width = len(weights)
        inverse = gram_inverse(columns.T @ columns / len(z))[:width]
        candidates = self.active & (self._surplus() | ~self.too_wide())
        costs = jnp.nan_to_num(weights**2 / jnp.diag(inverse), nan=0)
        weakest = jnp.argmin(jnp.where(candidates, costs, jnp.inf))
        change = -weights[weakest] * inverse[weakest] / inverse[weakest, weakest]
        active = self.active.at[weakest].set(False)
        weights = jnp.where(active, weights + change[:width], 0)
        pruned = replace(
            self,
            rows=self._roots(jnp.abs(weights))[:, None] * directions,
            coefficients=self.coefficients + change[width:],
            signs=jnp.where(active, sign(weights), 0).astype(jnp.int32),
        )
        return pruned, costs[weakest]

    def too_wide(self) -> Bool[Array, ""]:
        return self._surplus().any()

    @compiled(level=1)
    def to_model(self, data: ScaledData) -> PowerSum:
        """Return the terms in use, strongest first within each degree, with unit directions."""
        weights, rows = self._terms()
        directions, _ = data.whitening.to_raw(rows)
        wide = PowerSum(data.scale * weights, directions, self.degrees).normalized()
        chosen = jnp.full(len(self.wanted), -1)
        for degree in set(self.wanted):
            slots, places = (
                terms_of_degree(self.degrees, degree),
                terms_of_degree(self.wanted, degree),
            )
            order = jnp.argsort(-jnp.abs(wide.weights[slots]))[: len(places)]
            chosen = chosen.at[places[: len(slots)]].set(jnp.asarray(slots)[order])
        weights, directions = gather_terms(wide, chosen)
        has_constant = len(self.coefficients) > 0
        inputs = centre_columns(data.x)[0] if has_constant else data.x
        thin = unit_rows(null_direction(inputs, ~self.active.any()))
        directions = directions.at[0].add(jnp.where(self.active.any(), 0, thin))
        constant = data.centre + data.scale * self.coefficients[0] if has_constant else None
        return PowerSum(weights, directions, self.wanted, constant)

    def _terms(self) -> tuple[Float[Array, " m"], Float[Array, "m d"]]:
        """Return each term's weight and unit direction."""
        weights = powers(jnp.linalg.norm(self.rows, axis=1), self.degrees)
        weights = weights * self.signs.astype(weights.dtype)
        return _diagonalized(weights, unit_rows(self.rows), self.degrees, self.active)

    def _roots(self, values: jax.Array) -> jax.Array:
        return values ** jnp.array(1 / np.array(self.degrees), self.rows.dtype)

    def _surplus(self) -> Bool[Array, " m"]:
        """Return for each term whether its degree has more in use than the family allows."""
        same = np.equal.outer(self.degrees, self.degrees)
        allowed = np.equal.outer(self.degrees, self.wanted).sum(axis=1)
        return jnp.sum(same & self.active, axis=1) > allowed


@compiled("wanted", "constant", level=0)
def empty_powers(data: ScaledData, wanted: Degrees, constant: bool) -> WidePowers:
    """Return a model with no term in use, wide enough for all of `wanted` in either sign.

    Linear terms add up, so they need one row.
    """
    degrees: Degrees = ()
    for degree in sorted(set(wanted)):
        count = wanted.count(degree)
        degrees += (degree,) * {1: 1, 2: 2 * count + 2}.get(degree, 2 * count + 4)
    rows = jnp.zeros((len(degrees), data.x.shape[1]), data.x.dtype)
    signs = jnp.zeros(len(degrees), jnp.int32)
    return WidePowers(rows, jnp.zeros(int(constant), rows.dtype), signs, wanted, degrees)


def _diagonalized(
    weights: Float[Array, " m"],
    directions: Float[Array, "m d"],
    degrees: Degrees,
    active: Bool[Array, " m"],
) -> tuple[Float[Array, " m"], Float[Array, "m d"]]:
    """Return the same sum, with its quadratic terms as eigenvectors in the slots in use."""
    slots = terms_of_degree(degrees, 2)
    if not len(slots):
        return weights, directions
    basis, coordinates = jnp.linalg.qr(directions[slots].T)
    values, vectors = jnp.linalg.eigh(coordinates * weights[slots] @ coordinates.T)
    order = jnp.argsort(-jnp.abs(values))
    places = jnp.asarray(slots)[jnp.argsort(~active[slots])[: len(values)]]
    weights = weights.at[slots].set(0).at[places].set(values[order])
    directions = directions.at[slots].set(0).at[places].set((basis @ vectors).T[order])
    mask = active.astype(weights.dtype)
    return weights * mask, directions * mask[:, None]


@dataclasses.dataclass(frozen=True)
class LowRank:
    """Polynomials sum_i lambda_i <v_i, x>**degrees[i], the paper's Example 4.3.

    Its models are `PowerSum`s. Terms that the data do not need come back with weight zero.

    Attributes:
        degrees: One for each term, such as (4, 4, 2). The signs of lambda need not be known.
        constant: Whether a constant is added.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.LowRank((3,)), x, 2 * x[:, 0] ** 3)
        >>> round(float(fit.model([2, 0, 0, 0])), 2)
        16.0

    References:
        Huang et al. (2021), Example 4.3.
    """

    degrees: Sequence[int]
    constant: bool = False
    staged: ClassVar[bool] = True

    def __post_init__(self) -> None:
        constant = as_flag("constant", self.constant)
        vars(self).update(degrees=as_degrees(self.degrees), constant=constant)

    @property
    def top_degree(self) -> int:
        return max(self.degrees)

    @property
    def homogeneity(self) -> int | None:
        return self.degrees[0] if len(set(self.degrees)) == 1 and not self.constant else None

    @property
    def add_constant(self) -> Callable[[PowerSum, jax.Array], PowerSum] | None:
        return _add_constant if self.constant else None

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters on inputs of length d."""
        d = as_count("d", d)
        parts = (power_sum_dimension(d, p, self.degrees.count(p)) for p in set(self.degrees))
        return sum(parts) + self.constant

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Return twice the number of parameters, as in Algorithm 4."""
        return 2 * self.dimension(d)

    def init(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]) -> PowerSum:
        """Return a random model of about the labels' scale."""
        check_search_size("terms", len(self.degrees), x)
        data, count = scale_data(x, y, self.constant), len(self.degrees)
        directions, _ = data.whitening.to_raw(data.random_rows(key, count))
        weights = data.scale / count * jnp.where(jnp.arange(count) % 2, -1, 1).astype(x.dtype)
        constant = data.centre if self.constant else None
        return PowerSum(weights, directions, tuple(self.degrees), constant)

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
        """Fit more terms than the family has under weight decay, and then prune them."""
        check_choice(f"method for {self}", method, ("auto",))
        check_search_size("terms", len(self.degrees), x)
        data = scale_data(x, y, self.constant)
        empty = empty_powers(data, tuple(self.degrees), self.constant)
        parameters = self.dimension(x.shape[1])
        solution = search(key, data, empty, parameters, noisy, tolerance, search_rounds)
        return refined(solution)._replace(model=solution.params.to_model(data))

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        """Recover the oracle on a small subspace, and extend it by chosen queries."""
        check_search_size("terms", len(self.degrees))
        structure = Structure(len(self.degrees), substituted)
        estimate = extract_by_core(key, self, oracle, attempt, structure)
        return estimate._replace(model=estimate.model.normalized())

    def adopt(self, model: PowerSum) -> PowerSum:
        """Return the same function in this family, with zeros for the terms that it lacks."""
        if not isinstance(model, PowerSum):
            raise TypeError(f"start must be a PowerSum, got {type(model).__name__}")
        check_search_size("terms", len(self.degrees))
        degrees, has_constant = tuple(self.degrees), model.constant is not None
        surplus = any(model.degrees.count(p) > degrees.count(p) for p in model.degrees)
        if surplus or has_constant > self.constant or model.directions.ndim != 2:
            raise ValueError(
                f"start must be one model within {self}, but has degrees {model.degrees}, "
                f"directions of shape {model.directions.shape} and constant={has_constant}"
            )
        sources = np.full(len(degrees), -1)
        for degree in set(model.degrees):
            slots = terms_of_degree(model.degrees, degree)
            sources[terms_of_degree(degrees, degree)[: len(slots)]] = slots
        weights, directions = gather_terms(model, sources)
        missing = jnp.zeros((), weights.dtype) if self.constant else None
        return PowerSum(weights, directions, degrees, model.constant if has_constant else missing)

    def preconditioner(self, x: Float[Array, "n d"]) -> Preconditioner:
        return Partial(precondition_power_sum, whiten(x, affine=False), x)

    def maximize(
        self,
        model: PowerSum,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        """Return the best action for `model(offset + slope @ action)`, or None above degree 2."""
        return maximize_polynomial(model, self.top_degree, offset, slope, actions)


def _add_constant(model: PowerSum, constant: jax.Array) -> PowerSum:
    assert model.constant is not None
    return replace(model, constant=model.constant + constant)


register(LowRank, "rr.LowRank")
