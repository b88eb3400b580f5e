"""A sum of powers with spare terms of both signs, as the search holds it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import gram_inverse, nonzero, sign, unit_rows
from jaxrl_recover.polynomials.power_sum import (
    Degrees,
    PowerSum,
    gather_terms,
    power_slopes,
    powers,
    slots_of,
)
from jaxrl_recover.polynomials.task import Task, centred, thin_direction
from jaxrl_recover.tracing import pytree, replace, static

_FRESH_LENGTH = 0.3


@pytree
class WidePowers:
    """sum_j signs[j] <rows[j], x>**degrees[j], plus the constant if `coefficients` holds one.

    Attributes:
        signs: Integers: +1, -1, or 0 for a term not in use.
        wanted: The family's degrees.
    """

    rows: jax.Array
    coefficients: jax.Array
    signs: jax.Array
    wanted: Degrees = static()
    degrees: Degrees = static()

    @property
    def active(self) -> jax.Array:
        return self.signs != 0

    def output(self, z: jax.Array) -> jax.Array:
        return powers(z, self.degrees) @ self.signs.astype(z.dtype) + self.coefficients.sum()

    def features(self, z: jax.Array) -> jax.Array:
        return jnp.ones((len(z), len(self.coefficients)), z.dtype)

    def slopes(self, z: jax.Array) -> jax.Array:
        return power_slopes(z, self.degrees) * self.signs.astype(z.dtype)

    def stiffness(self, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (level / nonzero(self._roots(level))) ** 2, jnp.zeros_like(self.coefficients)

    def widened(self, fresh: jax.Array, level: jax.Array) -> "WidePowers":
        lengths = _FRESH_LENGTH * self._roots(level)
        rows = jnp.where(self.active[:, None], self.rows, lengths[:, None] * fresh)
        turns = jnp.cumsum(~self.active, dtype=jnp.int32) % 2
        return replace(self, rows=rows, signs=jnp.where(self.active, self.signs, 2 * turns - 1))

    def narrowed(self, task: Task) -> tuple["WidePowers", jax.Array]:
        """Drop the term that the others can best stand in for, and let them."""
        weights, directions = self._terms()
        z = task.project(directions)
        columns = task.weights[:, None] * jnp.hstack([powers(z, self.degrees), self.features(z)])
        width = len(weights)
        inverse = gram_inverse(columns.T @ columns / len(z))[:width]
        candidates = self.active & (self._crowded() | ~self.too_wide())
        costs = jnp.nan_to_num(weights**2 / jnp.diag(inverse), nan=0)
        gone = jnp.argmin(jnp.where(candidates, costs, jnp.inf))
        change = -weights[gone] * inverse[gone] / inverse[gone, gone]
        active = self.active.at[gone].set(False)
        weights = jnp.where(active, weights + change[:width], 0)
        narrower = replace(
            self,
            rows=self._roots(jnp.abs(weights))[:, None] * directions,
            coefficients=self.coefficients + change[width:],
            signs=jnp.where(active, sign(weights), 0).astype(jnp.int32),
        )
        return narrower, costs[gone]

    def too_wide(self) -> jax.Array:
        return self._crowded().any()

    def to_model(self, task: Task) -> PowerSum:
        """The terms in use, strongest first within each degree, with unit directions."""
        weights, rows = self._terms()
        directions, _ = task.whitening.to_raw(rows)
        wide = PowerSum(task.scale * weights, directions, self.degrees).normalized()
        chosen = jnp.full(len(self.wanted), -1)
        for degree in set(self.wanted):
            slots, places = slots_of(self.degrees, degree), slots_of(self.wanted, degree)
            order = jnp.argsort(-jnp.abs(wide.weights[slots]))[: len(places)]
            chosen = chosen.at[places[: len(slots)]].set(jnp.asarray(slots)[order])
        weights, directions = gather_terms(wide, chosen)
        has_constant = len(self.coefficients) > 0
        inputs = centred(task.x) if has_constant else task.x
        thin = unit_rows(thin_direction(inputs, ~self.active.any()))
        directions = directions.at[0].add(jnp.where(self.active.any(), 0, thin))
        constant = task.centre + task.scale * self.coefficients[0] if has_constant else None
        return PowerSum(weights, directions, self.wanted, constant)

    def _terms(self) -> tuple[jax.Array, jax.Array]:
        """Weights and unit directions."""
        weights = powers(jnp.linalg.norm(self.rows, axis=1), self.degrees)
        weights = weights * self.signs.astype(weights.dtype)
        return _diagonalized(weights, unit_rows(self.rows), self.degrees, self.active)

    def _roots(self, values: jax.Array) -> jax.Array:
        return values ** jnp.array(1 / np.array(self.degrees), self.rows.dtype)

    def _crowded(self) -> jax.Array:
        """For each term, whether its degree has more terms in use than the family allows."""
        same = np.equal.outer(self.degrees, self.degrees)
        allowed = np.equal.outer(self.degrees, self.wanted).sum(axis=1)
        return jnp.sum(same & self.active, axis=1) > allowed


def empty_powers(task: Task, wanted: Degrees, constant: bool) -> WidePowers:
    """No terms in use, and room for all of `wanted` to have either sign. Linear terms add up."""
    degrees: Degrees = ()
    for degree in sorted(set(wanted)):
        count = wanted.count(degree)
        degrees += (degree,) * {1: 1, 2: 2 * count + 2}.get(degree, 2 * count + 4)
    rows = jnp.zeros((len(degrees), task.x.shape[1]), task.x.dtype)
    signs = jnp.zeros(len(degrees), jnp.int32)
    return WidePowers(rows, jnp.zeros(int(constant), rows.dtype), signs, wanted, degrees)


def _diagonalized(
    weights: jax.Array, directions: jax.Array, degrees: Degrees, active: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same sum, with its quadratic terms as eigenvectors, in the slots that are in use."""
    slots = slots_of(degrees, 2)
    if not len(slots):
        return weights, directions
    basis, coordinates = jnp.linalg.qr(directions[slots].T)
    values, vectors = jnp.linalg.eigh(coordinates * weights[slots] @ coordinates.T)
    order = jnp.argsort(-jnp.abs(values))
    places = jnp.asarray(slots)[jnp.argsort(~active[slots])[: len(values)]]
    weights = weights.at[slots].set(0).at[places].set(values[order])
    directions = directions.at[slots].set(0).at[places].set((basis @ vectors).T[order])
    return weights * active, directions * active[:, None]
