"""What the polynomial families share: monomials, linear forms, and a quadratic's exact maximum."""

import functools
import itertools
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Shaped

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import ActionSet, Ball, Box, Unbounded
from jaxrl_recover.inputs import as_floats, as_real
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.numerics.maximize import (
    Quadratic,
    maximize_on_ball,
    maximize_on_box,
    maximize_unbounded,
)
from jaxrl_recover.recovery.family import Maximum, Model

Inputs: TypeAlias = Shaped[ArrayLike, "*batch d"] | Shaped[np.ndarray, "..."] | Any
"""What a model is called on: numbers, or else a record array, a data frame or a dict."""

# By the float type's size: the share of a recovered model's size that may be round-off.
_ROUND_OFF = {4: 4e-6, 8: 1e-12}


def monomial_count(dim: int, degree: int, homogeneous: bool = False) -> int:
    """Return how many monomials in `dim` variables have at most (or exactly) that degree."""
    return math.comb(dim + degree - homogeneous, degree)


@functools.lru_cache(maxsize=32)
def factors(dim: int, degree: int, homogeneous: bool = False) -> Int[np.ndarray, "count degree"]:
    """Return each monomial's factors, as sorted indices into (1, x_1, ..., x_dim)."""
    rows = itertools.combinations_with_replacement(range(homogeneous, dim + 1), degree)
    table = np.array(list(rows), np.int32)
    table.flags.writeable = False
    return table


def exponents(dim: int, degree: int, homogeneous: bool = False) -> Int[np.ndarray, "count dim"]:
    """Return each monomial's power of each variable."""
    table = factors(dim, degree, homogeneous)
    powers = np.zeros((len(table), dim + 1), np.int32)
    np.add.at(powers, (np.arange(len(table))[:, None], table), 1)
    return powers[:, 1:]


def monomials(
    x: Float[Array, "*batch dim"], degree: int, homogeneous: bool = False
) -> Float[Array, "*batch count"]:
    """Return the value of every monomial at `x`."""
    table = factors(x.shape[-1], degree, homogeneous)
    padded = jnp.concatenate([jnp.ones_like(x[..., :1]), x], axis=-1)
    product = jnp.ones((*x.shape[:-1], len(table)), x.dtype)
    for column in table.T:
        product = product * padded[..., column]
    return product


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def link(
    z: Float[Array, "*batch k"], coefficients: Float[Array, " count"], degree: int
) -> Float[Array, "*batch"]:
    """Return q(z), where q is the polynomial with these coefficients."""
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


def link_gradient(
    z: Float[Array, "*batch k"], coefficients: Float[Array, " count"], degree: int
) -> Float[Array, "*batch k"]:
    """Return the gradient at `z` of the polynomial with these coefficients."""
    sources, powers = _derivatives(z.shape[-1], degree)
    derivatives = coefficients[sources] * jnp.array(powers, z.dtype)
    return jnp.matmul(monomials(z, degree - 1), derivatives, precision="highest")


def positions(powers: Int[np.ndarray, "*batch k"], degree: int) -> Int[np.ndarray, "*batch"]:
    """Return where the monomials with these exponents stand among those up to `degree`."""
    rank = powers.shape[-1]
    position = {tuple(row): index for index, row in enumerate(exponents(rank, degree).tolist())}
    found = [position[tuple(row)] for row in powers.reshape(-1, rank).tolist()]
    return np.reshape(found, powers.shape[:-1])


def orderings(powers: Int[np.ndarray, "count k"]) -> Float[np.ndarray, " count"]:
    """Return the multinomial coefficients: the orders in which each monomial can be written."""
    counts = [
        math.factorial(sum(row)) / math.prod(map(math.factorial, row)) for row in powers.tolist()
    ]
    return np.array(counts)


def substitute(
    coefficients: Float[Array, " count"],
    degree: int,
    matrix: Float[Array, "k m"],
    shift: Float[Array, " k"],
) -> Float[Array, " new_count"]:
    """Return the coefficients of t -> q(matrix @ t + shift), for a small `matrix`."""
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


def translate(
    coefficients: Float[Array, "*batch count"], degree: int, step: Float[Array, " dim"]
) -> Float[Array, "*batch count"]:
    """Return the coefficients of t -> q(t + step), by Taylor's series."""
    sources, powers = _derivatives(len(step), degree)
    weights = step * powers.astype(step.dtype)

    def horner(done: jax.Array, total: jax.Array) -> jax.Array:
        slope = jnp.sum(total[..., sources] * weights, axis=-1) / (degree - done).astype(step.dtype)
        padding = [(0, 0)] * (total.ndim - 1) + [(0, total.shape[-1] - len(sources))]
        return coefficients + jnp.pad(slope, padding)

    return jax.lax.fori_loop(0, degree, horner, coefficients)


@functools.lru_cache(maxsize=32)
def _derivatives(
    dim: int, degree: int
) -> tuple[Int[np.ndarray, "lower dim"], Int[np.ndarray, "lower dim"]]:
    """Return the position and power of each variable times each monomial below `degree`."""
    position = {tuple(row): index for index, row in enumerate(factors(dim, degree).tolist())}
    lower, variables = factors(dim, degree - 1).tolist(), range(1, dim + 1)
    sources = [
        [position[tuple(sorted([*row, variable]))] for variable in variables] for row in lower
    ]
    return np.array(sources, np.int32), exponents(dim, degree - 1) + 1


def as_rows(name: str, value: object) -> Float[Array, "k d"]:
    rows = as_floats(name, value)
    if rows.ndim != 2 or 0 in rows.shape:
        raise ValueError(f"{name} must have shape (k, d), one row a direction, got {rows.shape}")
    return rows


def as_shaped(name: str, value: object, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    array = as_floats(name, value).astype(dtype)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def linear_forms(rows: Float[Array, "k d"], x: Inputs) -> Float[Array, "*batch k"]:
    """Check a user's inputs, and return their product with each row."""
    x = as_real("x", x, rows.dtype)
    if rows.ndim != 2:
        raise ValueError("this model is a batch of polynomials: call it under jax.vmap")
    if x.shape[-1:] != rows.shape[1:]:
        raise ValueError(f"x must have shape (..., {rows.shape[1]}), got {x.shape}")
    return jnp.matmul(x, rows.T, precision="highest")


def substituted(model: Model, matrix: Float[Array, "m d"]) -> Model:
    """Return the model x -> model(matrix @ x)."""
    return replace(model, directions=jnp.matmul(model.directions, matrix, precision="highest"))


def check_comparable(rows: jax.Array, reference_rows: jax.Array) -> None:
    if rows.ndim != 2 or rows.shape[1:] != reference_rows.shape[1:]:
        raise ValueError(
            "model and reference must be single polynomials on inputs of one length, "
            f"got directions of shapes {rows.shape} and {reference_rows.shape}"
        )


@compiled("degree")
def maximize_polynomial(
    model: Model,
    degree: int,
    offset: Float[Array, " d"],
    slope: Float[Array, "d m"],
    actions: ActionSet,
) -> Maximum | None:
    """Maximise `model(offset + slope @ action)`, or return None if the degree needs ascent."""
    if degree > 2:
        return None
    gradient, curve = jax.linearize(jax.grad(model), offset)
    hessian = jax.vmap(curve)(slope.T) @ slope
    quadratic = Quadratic(gradient @ slope, (hessian + hessian.T) / 2)
    finite = jnp.isfinite(quadratic.gradient).all() & jnp.isfinite(hessian).all()
    if isinstance(actions, Ball):
        return Maximum(maximize_on_ball(quadratic, actions.radius), finite, jnp.bool_(True))
    if isinstance(actions, Box):
        action, proved = maximize_on_box(quadratic, actions.low, actions.high)
        return Maximum(action, proved & finite, jnp.bool_(True))
    if not isinstance(actions, Unbounded):
        return None
    # In units that move the features by 1, so that one threshold serves every coordinate.
    units = 1 / nonzero(jnp.linalg.norm(slope, axis=0))
    scaled = Quadratic(quadratic.gradient * units, quadratic.hessian * units * units[:, None])
    # Where Q ignores an action, the recovered slope and curvature are round-off of the rest.
    across = jnp.cos(jnp.arange(len(offset), dtype=offset.dtype))
    size = jnp.abs(model(0 * offset)) + jnp.max(jnp.abs(gradient) + jnp.abs(curve(across)))
    point, bounded = maximize_unbounded(scaled, _ROUND_OFF[offset.dtype.itemsize] * size)
    return Maximum(units * point, bounded & finite, bounded | ~finite)
