"""The model of `LowRank`: a weighted sum of powers of linear forms."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax.assignment import hungarian_algorithm

from jaxrl_recover.inputs import as_count
from jaxrl_recover.numerics.arrays import nonzero, rms, sign
from jaxrl_recover.polynomials.forms import as_rows, as_shaped, check_comparable, linear_forms
from jaxrl_recover.storage import register
from jaxrl_recover.tracing import compiled, pytree, replace, static

Degrees = tuple[int, ...]


@pytree
class PowerSum:
    """x -> sum_i weights[i] <directions[i], x>**degrees[i] + constant, on inputs (..., d).

    Attributes:
        weights: The paper's lambda, (k,).
        directions: The paper's v, (k, d), one row a term. They may have any length.
        degrees: k positive integers.
        constant: A scalar, or None.
    """

    weights: jax.Array
    directions: jax.Array
    degrees: Degrees = static()
    constant: jax.Array | None = None

    def __post_init__(self) -> None:
        degrees, directions = as_degrees(self.degrees), as_rows("directions", self.directions)
        if len(degrees) != len(directions):
            raise ValueError(
                f"degrees must have one entry for each of the {len(directions)} directions, "
                f"got {degrees}"
            )
        weights = as_shaped("weights", self.weights, (len(degrees),), directions.dtype)
        vars(self).update(weights=weights, directions=directions, degrees=degrees)
        if self.constant is not None:
            vars(self)["constant"] = as_shaped("constant", self.constant, (), directions.dtype)

    def __call__(self, x: Any) -> jax.Array:
        terms = powers(linear_forms(self.directions, x), self.degrees)
        output = jnp.matmul(terms, self.weights, precision="highest")
        return output if self.constant is None else output + self.constant

    def normalized(self) -> "PowerSum":
        """The same function with directions of unit length. Zero directions stay zero."""
        lengths = rms(self.directions, axis=-1) * self.directions.shape[-1] ** 0.5
        return replace(
            self,
            weights=self.weights * powers(lengths, self.degrees),
            directions=self.directions / nonzero(lengths)[..., None],
        )

    def parameter_error(self, reference: "PowerSum") -> jax.Array:
        """Relative distance from the reference's terms, each a weight times a unit direction.

        Terms of degree 3 and up are matched one to one. Those of degree 1 are compared as their
        sum, and those of degree 2 as their quadratic form, since only these are unique.
        """
        check_comparable(self.directions, reference.directions)
        return _parameter_error(self, reference)


def as_degrees(degrees: Any) -> Degrees:
    if isinstance(degrees, str) or not isinstance(degrees, Iterable):
        raise TypeError(f"degrees must list each term's degree, such as (3, 3); got {degrees!r}")
    checked = tuple(as_count("each of degrees", degree) for degree in degrees)
    if not checked:
        raise ValueError("degrees must hold at least one degree")
    return checked


def slots_of(degrees: Degrees, degree: int) -> np.ndarray:
    """The positions of the terms of one degree."""
    return np.flatnonzero(np.equal(degrees, degree))


def gather_terms(model: PowerSum, slots: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The weights and directions at `slots`, with zeros for a slot of -1."""
    return jnp.pad(model.weights, (0, 1))[slots], jnp.pad(model.directions, ((0, 1), (0, 0)))[slots]


def powers(z: jax.Array, degrees: Degrees) -> jax.Array:
    """z[..., i] ** degrees[i], by multiplication alone."""
    lowest, *higher = sorted(set(degrees))
    result = z**lowest
    for degree in higher:
        chosen = np.equal(degrees, degree)
        result = jnp.where(chosen, jnp.where(chosen, z, 0) ** degree, result)
    return result


def power_slopes(z: jax.Array, degrees: Degrees) -> jax.Array:
    """The derivative of `powers`."""
    return jnp.array(degrees, z.dtype) * powers(z, tuple(degree - 1 for degree in degrees))


@compiled()
def _parameter_error(model: PowerSum, reference: PowerSum) -> jax.Array:
    pair = model.normalized(), reference.normalized()
    constants = [
        jnp.zeros((), it.weights.dtype) if it.constant is None else it.constant for it in pair
    ]
    scale = nonzero(rms(jnp.append(pair[1].weights, constants[1])))
    error, size = ((constants[0] - constants[1]) / scale) ** 2, (constants[1] / scale) ** 2
    for degree in sorted({*model.degrees, *reference.degrees}):
        count = max(it.degrees.count(degree) for it in pair)
        (a, u), (b, v) = (_padded_terms(it, degree, count) for it in pair)
        distance = _form_distance if degree <= 2 else _matching_distance
        error += distance(a / scale, u, b / scale, v, degree)
        size += distance(0 * a, u, b / scale, v, degree)
    return jnp.sqrt(error / nonzero(size))


def _padded_terms(model: PowerSum, degree: int, count: int) -> tuple[jax.Array, jax.Array]:
    slots = slots_of(model.degrees, degree)
    return gather_terms(model, np.pad(slots, (0, count - len(slots)), constant_values=-1))


def _form_distance(
    a: jax.Array, u: jax.Array, b: jax.Array, v: jax.Array, degree: int
) -> jax.Array:
    """Squared, between two linear or quadratic forms, in a basis of all their directions."""
    coordinates, weights = jnp.linalg.qr(jnp.vstack([u, v]).T, mode="r"), jnp.append(a, -b)
    form = coordinates @ weights if degree == 1 else coordinates * weights @ coordinates.T
    return jnp.sum(form**2)


def _matching_distance(
    a: jax.Array, u: jax.Array, b: jax.Array, v: jax.Array, degree: int
) -> jax.Array:
    """Squared, between two sets of terms under the best matching."""
    ours, theirs = a[:, None, None] * u[:, None], b[:, None] * v
    costs = jnp.sum((ours - theirs) ** 2, axis=-1)
    if degree % 2 == 0:
        costs = jnp.minimum(costs, jnp.sum((ours + theirs) ** 2, axis=-1))
        costs = jnp.where(sign(a)[:, None] == sign(b), costs, a[:, None] ** 2 + b**2)
    return costs[hungarian_algorithm(jnp.nan_to_num(costs))].sum()


register(PowerSum, "rr.PowerSum")
