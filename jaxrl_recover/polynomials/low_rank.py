"""`LowRank`: sums of a few powers of linear forms, as `recover` and `plan` see them."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover.actions import ActionSet
from jaxrl_recover.inputs import as_count, as_flag, check_choice
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.waring import power_sum_dimension
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.polynomials.curvature import precondition_power_sum
from jaxrl_recover.polynomials.forms import substituted
from jaxrl_recover.polynomials.maximize import maximize_polynomial
from jaxrl_recover.polynomials.power_sum import PowerSum, as_degrees, gather_terms, slots_of
from jaxrl_recover.polynomials.search import search
from jaxrl_recover.polynomials.task import make_task
from jaxrl_recover.polynomials.wide_powers import empty_powers
from jaxrl_recover.recovery.core import Structure, extract_by_core
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.oracle import Oracle
from jaxrl_recover.storage import register


@dataclasses.dataclass(frozen=True)
class LowRank:
    """Polynomials sum_i lambda_i <v_i, x>**degrees[i], the paper's Example 4.3.

    Its models are `PowerSum`s. Terms that the data do not need come back with weight zero.

    Attributes:
        degrees: One for each term, such as (4, 4, 2). The signs of lambda need not be known.
        constant: Whether a constant is added.
    """

    degrees: Sequence[int]
    constant: bool = False

    def __post_init__(self) -> None:
        constant = as_flag("constant", self.constant)
        vars(self).update(degrees=as_degrees(self.degrees), constant=constant)

    @property
    def top_degree(self) -> int:
        return max(self.degrees)

    @property
    def homogeneity(self) -> int | None:
        return self.degrees[0] if len(set(self.degrees)) == 1 and not self.constant else None

    def dimension(self, d: int) -> int:
        """The number of independent parameters on inputs of length d."""
        d = as_count("d", d)
        parts = (power_sum_dimension(d, p, self.degrees.count(p)) for p in set(self.degrees))
        return sum(parts) + self.constant

    def default_samples(self, d: int, method: str = "auto") -> int:
        """2D, as in Algorithm 4."""
        return 2 * self.dimension(d)

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> PowerSum:
        """A random model of about the labels' scale."""
        task, count = make_task(x, y, self.constant), len(self.degrees)
        directions, _ = task.whitening.to_raw(task.random_rows(key, count))
        weights = task.scale / count * jnp.where(jnp.arange(count) % 2, -1, 1).astype(x.dtype)
        constant = task.centre if self.constant else None
        return PowerSum(weights, directions, tuple(self.degrees), constant)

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
        task = make_task(x, y, self.constant)
        empty = empty_powers(task, tuple(self.degrees), self.constant)
        parameters = self.dimension(x.shape[1])
        solution = search(key, task, empty, parameters, noisy, tolerance, search_rounds)
        return Estimate(solution.params.to_model(task), solution.converged)

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        structure = Structure(len(self.degrees), substituted)
        estimate = extract_by_core(key, self, oracle, attempt, structure)
        return estimate._replace(model=estimate.model.normalized())

    def adopt(self, model: PowerSum) -> PowerSum:
        """The same function as a member of this family, with zeros for the terms that it lacks."""
        if not isinstance(model, PowerSum):
            raise TypeError(f"start must be a PowerSum, got {type(model).__name__}")
        degrees, has_constant = tuple(self.degrees), model.constant is not None
        crowded = any(model.degrees.count(p) > degrees.count(p) for p in model.degrees)
        if crowded or has_constant > self.constant or model.directions.ndim != 2:
            raise ValueError(
                f"start must be one model within {self}, but has degrees {model.degrees}, "
                f"directions of shape {model.directions.shape} and constant={has_constant}"
            )
        sources = np.full(len(degrees), -1)
        for degree in set(model.degrees):
            slots = slots_of(model.degrees, degree)
            sources[slots_of(degrees, degree)[: len(slots)]] = slots
        weights, directions = gather_terms(model, sources)
        missing = jnp.zeros((), weights.dtype) if self.constant else None
        return PowerSum(weights, directions, degrees, model.constant if has_constant else missing)

    def preconditioner(self, x: jax.Array) -> Preconditioner:
        return Partial(precondition_power_sum, whiten(x, affine=False), x)

    def maximize(
        self, model: PowerSum, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        return maximize_polynomial(model, self.top_degree, offset, slope, actions)


register(LowRank, "rr.LowRank")
