"""The models of `LowRank` and `Ridge`, and preconditioners for least squares in them.

J^T J is taken as two blocks. That of the coefficients is the Gram matrix of their features. That
of the directions is, as for networks, the Gram matrix of the slopes times the inputs' covariance.
"""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from optax.assignment import hungarian_algorithm

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.inputs import Columns, as_count
from jaxrl_recover.numerics.arrays import Gauged, gram_inverse, nonzero, rms, sign
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.polynomials.forms import (
    Inputs,
    as_rows,
    as_shaped,
    check_comparable,
    exponents,
    linear_forms,
    link,
    link_gradient,
    monomial_count,
    monomials,
    orderings,
    positions,
    substitute,
)
from jaxrl_recover.recovery.columns import HasColumns, by_position
from jaxrl_recover.storage.files import register

Degrees = tuple[int, ...]


@pytree
class PowerSum(Gauged, HasColumns):
    """x -> sum_i weights[i] <directions[i], x>**degrees[i] + constant, on inputs (..., d).

    Attributes:
        weights: The paper's lambda.
        directions: The paper's v, one row a term. They may have any length.
        degrees: k positive integers.
        constant: A scalar, or None.
        columns: The names of the inputs, if it was learned from a data frame.

    Examples:
        >>> float(rr.PowerSum([2], [[1, 1]], degrees=(3,))([1, 2]))
        54.0
    """

    weights: Float[Array, " k"]
    directions: Float[Array, "k d"]
    degrees: Degrees = static()
    constant: Float[Array, ""] | None = None
    columns: Columns | None = static(default=None, kw_only=True)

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

    def __call__(self, x: Inputs) -> Float[Array, "*batch"]:
        terms = powers(linear_forms(self.directions, self.ordered_inputs(x)), self.degrees)
        output = jnp.matmul(terms, self.weights, precision="highest")
        return output if self.constant is None else output + self.constant

    def permuted(self, order: Int[np.ndarray, " d"]) -> Self:
        """Return the same function of inputs that come in this order."""
        return replace(self, directions=self.directions[..., order])

    def normalized(self) -> "PowerSum":
        """Return the same function with directions of unit length. Zero directions stay zero."""
        lengths = rms(self.directions, axis=-1) * self.directions.shape[-1] ** 0.5
        return replace(
            self,
            weights=self.weights * powers(lengths, self.degrees),
            directions=self.directions / nonzero(lengths)[..., None],
        )

    def in_gauge_of(self, reference: Self) -> Self:
        """Return the same function, with directions as long as the reference's."""
        old, new = (nonzero(jnp.sum(model.directions**2, axis=-1)) for model in (self, reference))
        stretches = jnp.sqrt(new / old)
        weights = self.weights / powers(stretches, self.degrees)
        return replace(self, weights=weights, directions=self.directions * stretches[:, None])

    def parameter_error(self, reference: "PowerSum") -> Float[Array, ""]:
        """Return the relative distance between the terms, each a weight times a unit direction.

        Terms of degree 3 and up are matched one to one. Those of degree 1 are compared as their
        sum, and those of degree 2 as their quadratic form, since only these are unique.
        """
        check_comparable(self.directions, reference.directions)
        return _power_sum_error(self, by_position(reference, self.columns))


def as_degrees(degrees: Any) -> Degrees:
    if isinstance(degrees, str) or not isinstance(degrees, Iterable):
        raise TypeError(f"degrees must list each term's degree, such as (3, 3); got {degrees!r}")
    checked = tuple(as_count("each of degrees", degree) for degree in degrees)
    if not checked:
        raise ValueError("degrees must hold at least one degree")
    return checked


def terms_of_degree(degrees: Degrees, degree: int) -> Int[np.ndarray, " terms"]:
    """Return the positions of the terms of one degree."""
    return np.flatnonzero(np.equal(degrees, degree))


def gather_terms(
    model: PowerSum, slots: Int[Array, " m"] | Int[np.ndarray, " m"]
) -> tuple[Float[Array, " m"], Float[Array, "m d"]]:
    """Return the weights and directions at `slots`, with zeros for a slot of -1."""
    return jnp.pad(model.weights, (0, 1))[slots], jnp.pad(model.directions, ((0, 1), (0, 0)))[slots]


def powers(z: Float[Array, "*batch k"], degrees: Degrees) -> Float[Array, "*batch k"]:
    """Return z[..., i] ** degrees[i], by multiplication alone."""
    lowest, *higher = sorted(set(degrees))
    result = z**lowest
    for degree in higher:
        chosen = np.equal(degrees, degree)
        result = jnp.where(chosen, jnp.where(chosen, z, 0) ** degree, result)
    return result


def power_slopes(z: Float[Array, "*batch k"], degrees: Degrees) -> Float[Array, "*batch k"]:
    """Return the derivative of z[..., i] ** degrees[i]."""
    return jnp.array(degrees, z.dtype) * powers(z, tuple(degree - 1 for degree in degrees))


@compiled()
def _power_sum_error(model: PowerSum, reference: PowerSum) -> Float[Array, ""]:
    pair = model.normalized(), reference.normalized()
    constants = [
        jnp.zeros((), side.weights.dtype) if side.constant is None else side.constant
        for side in pair
    ]
    scale = nonzero(rms(jnp.append(pair[1].weights, constants[1])))
    error, size = ((constants[0] - constants[1]) / scale) ** 2, (constants[1] / scale) ** 2
    for degree in sorted({*model.degrees, *reference.degrees}):
        count = max(side.degrees.count(degree) for side in pair)
        (a, u), (b, v) = (_padded_terms(side, degree, count) for side in pair)
        distance = _form_distance if degree <= 2 else _matching_distance
        error += distance(a / scale, u, b / scale, v, degree)
        size += distance(0 * a, u, b / scale, v, degree)
    return jnp.sqrt(error / nonzero(size))


def _padded_terms(
    model: PowerSum, degree: int, count: int
) -> tuple[Float[Array, " count"], Float[Array, "count d"]]:
    """Return the weights and directions of one degree, padded with zeros to `count` terms."""
    slots = terms_of_degree(model.degrees, degree)
    return gather_terms(model, np.pad(slots, (0, count - len(slots)), constant_values=-1))


def _form_distance(
    a: Float[Array, " k"],
    u: Float[Array, "k d"],
    b: Float[Array, " k"],
    v: Float[Array, "k d"],
    degree: int,
) -> Float[Array, ""]:
    """Return the squared distance between two linear or quadratic forms, (a, u) and (b, v)."""
    coordinates, weights = jnp.linalg.qr(jnp.vstack([u, v]).T, mode="r"), jnp.append(a, -b)
    form = coordinates @ weights if degree == 1 else coordinates * weights @ coordinates.T
    return jnp.sum(form**2)


def _matching_distance(
    a: Float[Array, " k"],
    u: Float[Array, "k d"],
    b: Float[Array, " k"],
    v: Float[Array, "k d"],
    degree: int,
) -> Float[Array, ""]:
    """Return the squared distance between the terms (a, u) and (b, v), as best matched."""
    ours, theirs = a[:, None, None] * u[:, None], b[:, None] * v
    costs = jnp.sum((ours - theirs) ** 2, axis=-1)
    if degree % 2 == 0:
        costs = jnp.minimum(costs, jnp.sum((ours + theirs) ** 2, axis=-1))
        costs = jnp.where(sign(a)[:, None] == sign(b), costs, a[:, None] ** 2 + b**2)
    return costs[hungarian_algorithm(jnp.nan_to_num(costs))].sum()


register(PowerSum, "rr.PowerSum")


@pytree
class RidgePolynomial(HasColumns):
    """x -> q(directions @ x + shift), on inputs (..., d).

    Attributes:
        coefficients: Of q, one for each row of `exponents`: 1, z0, z1, ..., z0 z0, z0 z1, ...
        directions: The paper's U.
        degree: Of q.
        shift: It may be None, and adds no functions to the family. A recovered model centres q on
            the data with it, so that q loses no digits on inputs far from the origin.
        columns: The names of the inputs, if it was learned from a data frame.

    Examples:
        >>> float(rr.RidgePolynomial([1, 0, 2], [[1, 1]], degree=2)([1, 2]))
        19.0
    """

    coefficients: Float[Array, " count"]
    directions: Float[Array, "k d"]
    degree: int = static()
    shift: Float[Array, " k"] | None = None
    columns: Columns | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        degree, directions = as_count("degree", self.degree), as_rows("directions", self.directions)
        rank, dtype = len(directions), directions.dtype
        count = monomial_count(rank, degree)
        coefficients = as_shaped("coefficients", self.coefficients, (count,), dtype)
        vars(self).update(coefficients=coefficients, directions=directions, degree=degree)
        if self.shift is not None:
            vars(self)["shift"] = as_shaped("shift", self.shift, (rank,), dtype)

    @property
    def exponents(self) -> Int[np.ndarray, "count k"]:
        """Return each monomial's power of each of the k linear forms."""
        return exponents(self.directions.shape[-2], self.degree)

    def permuted(self, order: Int[np.ndarray, " d"]) -> Self:
        """Return the same function of inputs that come in this order."""
        return replace(self, directions=self.directions[..., order])

    def project(self, x: Inputs) -> Float[Array, "*batch k"]:
        """Return the argument of q, which is directions @ x + shift."""
        z = linear_forms(self.directions, self.ordered_inputs(x))
        return z if self.shift is None else z + self.shift

    def __call__(self, x: Inputs) -> Float[Array, "*batch"]:
        z = self.project(x)
        return link(z, self.coefficients.astype(z.dtype), self.degree)

    def parameter_error(self, reference: "RidgePolynomial") -> Float[Array, ""]:
        """Return the relative distance between the symmetric tensors of every order.

        It does not depend on the basis of the directions, nor on the shift.
        """
        check_comparable(self.directions, reference.directions)
        return _ridge_error(self, by_position(reference, self.columns))


def enlarged(model: RidgePolynomial, rank: int, degree: int) -> RidgePolynomial:
    """Return the same function at this rank and degree, with zeros for what it lacks."""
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
def _ridge_error(model: RidgePolynomial, reference: RidgePolynomial) -> Float[Array, ""]:
    degree = max(model.degree, reference.degree)
    basis = jnp.linalg.qr(jnp.vstack([model.directions, reference.directions]).T)[0]
    copies = jnp.array(orderings(exponents(basis.shape[1], degree)), basis.dtype)

    def entries(polynomial: RidgePolynomial) -> jax.Array:
        padded = enlarged(polynomial, len(polynomial.directions), degree)
        assert padded.shift is not None
        rows = padded.directions @ basis
        return substitute(padded.coefficients, degree, rows, padded.shift) / copies**0.5

    return rms(entries(model) - entries(reference)) / nonzero(rms(entries(reference)))


register(RidgePolynomial, "rr.RidgePolynomial")


def gram_solver(
    columns: Float[Array, "n k"], ridge: Float[Array, "#k"] | Float[Array, ""] | float = 0.0
) -> Callable[[jax.Array], jax.Array]:
    """Return a function that applies the inverse of mean(c c^T) + diag(ridge) on axis 0."""
    # Scaling first keeps the squares of high powers within float32.
    sizes = nonzero(jnp.hypot(rms(columns, axis=0), jnp.sqrt(ridge)))
    scaled = columns / sizes
    gram = scaled.T @ scaled / len(columns) + jnp.diag((jnp.sqrt(ridge) / sizes) ** 2)
    inverse = gram_inverse(gram, float(jnp.finfo(columns.dtype).eps) ** 0.5)
    return lambda values: ((values.T / sizes) @ inverse / sizes).T


def precondition_power_sum(
    whitening: Whitening, x: Float[Array, "n d"], model: PowerSum
) -> Callable[[PowerSum], PowerSum]:
    """Return `gradient -> step` for least squares in a `PowerSum`."""
    z = x @ model.directions.T
    terms = powers(z, model.degrees)
    if model.constant is not None:
        terms = jnp.column_stack([terms, jnp.ones_like(x[:, 0])])
    solve_terms = gram_solver(terms)
    mix = gram_solver(model.weights * power_slopes(z, model.degrees))

    def apply(gradient: PowerSum) -> PowerSum:
        directions, _ = whitening.to_raw(mix(whitening.pull_back(gradient.directions, None)))
        if gradient.constant is None:
            return replace(gradient, weights=solve_terms(gradient.weights), directions=directions)
        linear = solve_terms(jnp.append(gradient.weights, gradient.constant))
        return replace(gradient, weights=linear[:-1], directions=directions, constant=linear[-1])

    return apply


def precondition_ridge(
    whitening: Whitening, x: Float[Array, "n d"], model: RidgePolynomial
) -> Callable[[RidgePolynomial], RidgePolynomial]:
    """Return `gradient -> step` for least squares in a `RidgePolynomial`."""
    z = model.project(x)
    solve_terms = gram_solver(monomials(z, model.degree))
    mix = gram_solver(link_gradient(z, model.coefficients, model.degree))

    def apply(gradient: RidgePolynomial) -> RidgePolynomial:
        shift = jnp.zeros_like(z[0]) if gradient.shift is None else gradient.shift
        rows = mix(whitening.pull_back(gradient.directions, shift))
        # The shift only follows the directions, so that q stays centred where it is.
        directions, moved = whitening.to_raw(rows.at[:, -1].set(0))
        return replace(
            gradient,
            coefficients=solve_terms(gradient.coefficients),
            directions=directions,
            shift=None if gradient.shift is None else moved,
        )

    return apply
