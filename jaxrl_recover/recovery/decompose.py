"""`decompose`: a symmetric tensor as a sum of rank-one terms, refined and judged."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._jax import compiled, is_traced, pytree
from jaxrl_recover._warnings import warn
from jaxrl_recover.inputs import (
    as_count,
    as_key,
    as_numbers,
    check_finite,
    check_memory,
    working_dtype,
)
from jaxrl_recover.numerics.arrays import (
    all_finite,
    choose,
    gram_inverse,
    masked,
    nonzero,
    rms,
    sign,
    unit_rows,
)
from jaxrl_recover.numerics.implicit import differentiable, kinked_norm, require
from jaxrl_recover.numerics.least_squares import follow_minimum, least_squares
from jaxrl_recover.numerics.rank_ones import stiffness
from jaxrl_recover.numerics.tensor import (
    Components,
    check_tensor,
    compose,
    decompose_symmetric,
    most_terms,
    row_powers,
)
from jaxrl_recover.recovery.refine import round_off
from jaxrl_recover.recovery.verdict import default_tolerance
from jaxrl_recover.status import (
    RecoveryError,
    RecoveryWarning,
    Status,
    first_status,
    is_ok,
    summarize,
)
from jaxrl_recover.storage.files import register

# In units of the residual's spectral norm: what a term that only fits noise can explain, and
# how far a term must stand clear of the others to be trusted.
_NOISE_TERM, _SIGNIFICANT_TERM = 2.0, 3.0
_SUSPECT_SIGNIFICANCE = 5.0
_MAX_ASYMMETRY = 0.7
_COPIES = 4  # Of the tensor, held at once.

_REMEDIES = {
    Status.MISFIT: "the residual holds another term. Raise the rank.",
    Status.UNDERDETERMINED: (
        "some term does not stand clear of the residual and of the other terms. The rank may "
        "be too low, the noise too high, or the factors linearly dependent."
    ),
    Status.NOT_CONVERGED: "refinement did not settle. Try another key or another rank.",
    Status.NON_FINITE: "the tensor or its terms hold NaN or infinity.",
}


@pytree
class Decomposition:
    """A tensor as sum_i weights[i] factors[i]^(x order), and the verdict on that sum.

    Attributes:
        weights: (rank,), signed, by falling magnitude. Surplus terms have weight 0.
        factors: (rank, d), with unit rows.
        status: `EXACT`, `NOISY` if every term stands clear of the residual, or a failure.
        residual: Relative to the tensor, in the Frobenius norm.

    Examples:
        >>> tensor = jnp.zeros((3, 3, 3)).at[0, 0, 0].set(2).at[1, 1, 1].set(-1)
        >>> rr.decompose(key, tensor, rank=2).factors.shape
        (2, 3)
    """

    weights: Float[Array, " rank"]
    factors: Float[Array, "rank d"]
    status: Int[Array, ""]
    residual: Float[Array, ""]

    @property
    def ok(self) -> jax.Array:
        return is_ok(self.status)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause and the remedy, unless it is `ok`."""
        if not self.ok.all():
            raise RecoveryError(_describe_failure(self))

    def __repr__(self) -> str:
        return summarize(self, "residual", "weights")


def decompose(
    key: jax.Array, tensor: Shaped[ArrayLike, "d d d *d4"] | Any, rank: int
) -> Decomposition:
    """Decompose a symmetric tensor of order 3 or 4 into at most `rank` terms.

    The factors need not be orthogonal, only linearly independent. At order 4, `rank` may be above
    d and up to d (d - 1) / 2, and then they need not be that either. Noise need not be symmetric.
    It runs under `jit` and `vmap`. Called eagerly, it gives a `RecoveryWarning` if not `ok`.

    `jax.grad` and `jax.jvp` work with respect to the tensor, and surplus terms stay at zero. If it
    is not `ok`, a derivative raises `RecoveryError`, or under `jit` and `vmap` is NaN.

    Examples:
        >>> tensor = jnp.zeros((3, 3, 3)).at[0, 0, 0].set(2).at[1, 1, 1].set(-1)
        >>> [round(abs(it), 3) for it in rr.decompose(key, tensor, rank=2).weights.tolist()]
        [2.0, 1.0]

    References:
        Kuleshov, Chaganty and Liang, "Tensor Factorization via Matrix Factorization" (2015).
    """
    key, rank, tensor = as_key(key), as_count("rank", rank), as_numbers("tensor", tensor)
    check_tensor(tensor, rank)
    dtype, remedy = working_dtype(tensor.dtype), "Project it on a smaller subspace first."
    check_memory(
        f"a tensor of shape {tensor.shape}", _COPIES * tensor.size * dtype.itemsize, remedy
    )
    check_finite("tensor", tensor)
    parts, asymmetry = differentiable(
        functools.partial(_decompose, rank=rank),
        lambda found, _, tensor: (_follow(found[0], tensor), found[1]),
        *(key, jnp.asarray(tensor, dtype)),
        vet=lambda found, *_: require(found[0].ok, lambda: _describe_failure(found[0])),
    )
    if is_traced(parts):
        return parts
    if asymmetry > _MAX_ASYMMETRY:
        raise ValueError(
            f"tensor must be symmetric up to noise, but {asymmetry:.0%} of its norm is not. "
            "If that is noise, average it over the permutations of its axes first."
        )
    if not parts.ok:
        warn(_describe_failure(parts), RecoveryWarning)
    return parts


def _describe_failure(parts: Decomposition) -> str:
    first = jnp.argmin(parts.ok.ravel())
    status = Status(int(parts.status.ravel()[first]))
    residual = float(parts.residual.ravel()[first])
    return f"{status.name}: {_REMEDIES[status]} (relative residual {residual:.2g})"


class _Terms(NamedTuple):
    weights: Float[Array, " rank"]
    factors: Float[Array, "rank d"]
    spectral: Float[Array, ""]  # The norm of the residual, unfolded to a matrix.
    frobenius: Float[Array, ""]
    converged: Bool[Array, ""]


@compiled("rank")
def _decompose(key: jax.Array, given: jax.Array, rank: int) -> tuple[Decomposition, jax.Array]:
    """Return the judged decomposition, and the share of the tensor's norm that is asymmetric."""
    scale = nonzero(rms(given)) * given.size**0.5
    given = given / scale
    orders = list(itertools.permutations(range(given.ndim)))
    tensor = functools.reduce(jnp.add, (given.transpose(axes) for axes in orders)) / len(orders)
    asymmetry = jnp.linalg.norm(given - tensor)
    tolerance = default_tolerance(given.dtype)

    terms = _drop_surplus(tensor, decompose_symmetric(key, tensor, rank))
    residual = jnp.hypot(terms.frobenius, asymmetry)
    exact = terms.frobenius <= tolerance
    # Noise spreads over all d directions of the unfolding, and a missing term fills one.
    lopsided = terms.spectral**2 > min(0.95, 4 / len(given)) * terms.frobenius**2
    most = len(given) if rank <= len(given) else most_terms(given)
    status = first_status(
        (~all_finite((given, terms)), Status.NON_FINITE),
        (asymmetry > _MAX_ASYMMETRY, Status.MISFIT),
        (~exact & lopsided & (jnp.count_nonzero(terms.weights) < most), Status.MISFIT),
        (jnp.any(_significance(terms) < 1), Status.UNDERDETERMINED),
        (residual <= tolerance, Status.EXACT),
        (terms.converged, Status.NOISY),
        otherwise=Status.NOT_CONVERGED,
    )
    order = jnp.argsort(-jnp.abs(terms.weights))
    return Decomposition(
        scale * terms.weights[order], terms.factors[order], status, residual
    ), asymmetry


@compiled()
def _follow(parts: Decomposition, given: jax.Array) -> Decomposition:
    """Return the terms as a function of the tensor. Its asymmetric part moves none of them."""
    scale = nonzero(rms(jax.lax.stop_gradient(given))) * given.size**0.5
    tensor, order, signs = given / scale, given.ndim, sign(parts.weights)
    used = parts.weights[:, None] != 0
    rows = jnp.abs(parts.weights[:, None] / scale) ** (1 / order) * parts.factors
    errors = Partial(_errors, tensor, signs)
    rows = follow_minimum(errors, rows, Partial(_precondition, tensor, signs))
    residual = kinked_norm(errors(rows), default_tolerance(given.dtype)) / jnp.linalg.norm(tensor)
    rows = jnp.where(used, rows, 1)
    weights = masked(scale, used[:, 0]) * signs * jnp.linalg.norm(rows, axis=1) ** order
    return Decomposition(weights, unit_rows(rows), parts.status, residual)


def _significance(terms: _Terms) -> Float[Array, " rank"]:
    """Return how well each term stands out from the residual and the others. From 1 up, it does."""
    used, dtype = terms.weights != 0, terms.weights.dtype
    separation = _separation(masked(terms.factors, used[:, None]), used)
    significance = jnp.abs(terms.weights) * separation / (_SIGNIFICANT_TERM * _noise_level(terms))
    independence = separation / default_tolerance(dtype) ** 0.5
    return jnp.where(used, jnp.minimum(significance, independence), jnp.inf)


def _separation(
    factors: Float[Array, "rank d"], used: Bool[Array, " rank"]
) -> Float[Array, " rank"]:
    """Return each factor's distance from the span of the others, or above rank d, its square's."""
    rank, dim = factors.shape
    overlaps = (factors @ factors.T) ** (1 if rank <= dim else 2)
    overlaps += jnp.diag(~used).astype(overlaps.dtype)
    apart = jnp.diag(gram_inverse(overlaps)) ** -0.5
    if rank <= dim:
        return apart
    # Independent squares may still slide within their span, as those of three in a plane do.
    values, vectors = jnp.linalg.eigh(overlaps)
    basis = (vectors / jnp.sqrt(jnp.maximum(values, round_off(values.dtype)))).T @ row_powers(
        factors, 2
    )
    least = jnp.linalg.eigvalsh(stiffness(basis.reshape(rank, dim, dim), factors))[:, 0]
    return jnp.minimum(apart, jnp.sqrt(jnp.maximum(least, 0)))


def _noise_level(terms: _Terms) -> jax.Array:
    return jnp.maximum(terms.spectral, 25 * round_off(terms.weights.dtype))


def _drop_surplus(tensor: jax.Array, start: Components) -> _Terms:
    """Refine, then zero the least clear term for as long as only noise is lost by it."""

    def attempt(state: tuple[_Terms, jax.Array, jax.Array]) -> tuple[_Terms, jax.Array, jax.Array]:
        old, weights, _ = state
        new = _refine(tensor, weights, old.factors)
        no_worse = ~(new.frobenius > jnp.hypot(old.frobenius, _NOISE_TERM * _noise_level(old)))
        kept = choose(no_worse, new, old)
        significance = _significance(kept)
        # Where no term stands out, they are all kept as the best that was found.
        stands_out = jnp.abs(kept.weights).max() > 2 * _SIGNIFICANT_TERM * _noise_level(kept)
        doubtful = (significance.min() < _SUSPECT_SIGNIFICANCE) | ~kept.converged
        go_on = no_worse & stands_out & doubtful
        return kept, kept.weights.at[jnp.argmin(significance)].set(0), go_on

    unknown = jnp.array(jnp.inf, tensor.dtype)
    first = _Terms(start.weights, start.factors, unknown, unknown, jnp.bool_(False))
    return jax.lax.while_loop(
        lambda state: state[2], attempt, (first, start.weights, jnp.bool_(True))
    )[0]


def _refine(
    tensor: jax.Array, weights: Float[Array, " rank"], factors: Float[Array, "rank d"]
) -> _Terms:
    """Return the nearest least-squares fit. Terms of weight 0 stay at 0."""
    order, signs = tensor.ndim, sign(weights)
    solution = least_squares(
        Partial(_errors, tensor, signs),
        jnp.abs(weights[:, None]) ** (1 / order) * factors,
        preconditioner=Partial(_precondition, tensor, signs),
        target=round_off(tensor.dtype),
        max_steps=200,
    )
    lengths = jnp.linalg.norm(solution.params, axis=1)
    unfolded = _errors(tensor, signs, solution.params).reshape(len(tensor), -1)
    spectral = jnp.sqrt(jnp.linalg.eigvalsh(unfolded @ unfolded.T)[-1])
    factors = jnp.where(lengths[:, None] > 0, unit_rows(solution.params), factors)
    return _Terms(signs * lengths**order, factors, spectral, solution.norm, solution.converged)


def _errors(tensor: jax.Array, signs: jax.Array, rows: jax.Array) -> jax.Array:
    return compose(signs, rows, tensor.ndim) - tensor


def _precondition(
    tensor: jax.Array, signs: Float[Array, " rank"], rows: Float[Array, "rank d"]
) -> Callable[[jax.Array], jax.Array]:
    """Return the inverse normal matrix of alternating least squares, as a map on gradients.

    That matrix is J^T J off the factors' span.
    """
    order = tensor.ndim
    mixing = gram_inverse(order * jnp.outer(signs, signs) * (rows @ rows.T) ** (order - 1), 1e-6)
    return lambda gradient: mixing @ gradient


register(Decomposition, "rr.Decomposition")
