"""`Polynomial`: every monomial up to a degree, found by linear least squares."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, compiled, pytree, replace, static
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.inputs import Columns, as_count, as_flag, as_floats, as_real, check_choice
from jaxrl_recover.numerics.arrays import Reparametrised, nonzero, rms
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.whitening import column_moments
from jaxrl_recover.polynomials.forms import (
    Inputs,
    as_shaped,
    exponents,
    factors,
    maximize_polynomial,
    monomial_count,
    monomials,
    translate,
)
from jaxrl_recover.recovery.columns import HasColumns, by_position
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.refine import Samples, refine, refined
from jaxrl_recover.storage.files import CODECS, Codec, Fields, plain_fields, register

MAX_COEFFICIENTS = 10_000
"""The solver holds a few square matrices of this size, 0.8 GB each in float64."""
_CHUNK_ENTRIES = 2**22


@pytree
class DensePolynomial(Reparametrised, HasColumns):
    """x -> sum_j coefficients[j] prod_i x_i ** exponents[j, i], on inputs (..., dim).

    The monomials run by degree, then as x0 x0, x0 x1, ..., x1 x1, ...

    Attributes:
        origin: A point amid the data. None if `homogeneous`.
        centred: The coefficients of the same function in x - origin. Far from zero they keep
            digits that `coefficients` cannot. They are used only while the two agree to
            round-off, so a model whose `coefficients` are changed follows those.
        columns: The names of the inputs, if it was learned from a data frame.

    Examples:
        >>> float(rr.DensePolynomial([1, 0, 2], dim=1, degree=2)([3]))  # 1 + 2 x^2
        19.0
    """

    coefficients: Float[Array, " D"]
    dim: int = static()
    degree: int = static()
    homogeneous: bool = static(default=False)
    origin: Float[Array, " d"] | None = None
    centred: Float[Array, " D"] | None = None
    columns: Columns | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        family = Polynomial(self.degree, self.homogeneous)
        coefficients, dim = as_floats("coefficients", self.coefficients), as_count("dim", self.dim)
        if coefficients.shape != (count := family.dimension(dim),):
            raise ValueError(
                f"coefficients must have shape ({count},), one a monomial, got {coefficients.shape}"
            )
        vars(self).update(vars(family), coefficients=coefficients, dim=dim)
        for name, shape in (("origin", (dim,)), ("centred", (count,))):
            given = np.zeros(shape) if (value := getattr(self, name)) is None else value
            kept = None if self.homogeneous else as_shaped(name, given, shape, coefficients.dtype)
            vars(self)[name] = kept

    @property
    def exponents(self) -> Int[np.ndarray, "D d"]:
        """Return each monomial's power of each input."""
        return exponents(self.dim, self.degree, self.homogeneous)

    def __call__(self, x: Inputs) -> Float[Array, "*batch"]:
        x = as_real("x", self.ordered_inputs(x), self.coefficients.dtype)
        if self.coefficients.ndim != 1:
            raise ValueError("this model is a batch of polynomials: call it under jax.vmap")
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"x must have shape (..., {self.dim}), got {x.shape}")
        origin, coefficients = self.about_origin()
        x = x.astype(jnp.result_type(x, coefficients))
        x = x if origin is None else x - origin
        # As a bilinear form in monomials of half the degree, so that no n x D array exists.
        half = self.degree // 2
        left, right = (monomials(x, part, self.homogeneous) for part in (self.degree - half, half))
        slots = _half_positions(self.dim, self.degree, self.homogeneous)
        form = jnp.zeros((left.shape[-1], right.shape[-1]), coefficients.dtype)
        form = form.at[slots].set(coefficients, unique_indices=True)
        return jnp.sum(jnp.matmul(left, form, precision="highest") * right, axis=-1)

    def permuted(self, order: Int[np.ndarray, " d"]) -> Self:
        """Return the same function of inputs that come in this order."""
        slot_of = {row.tobytes(): slot for slot, row in enumerate(self.exponents[:, order])}
        slots = np.array([slot_of[row.tobytes()] for row in self.exponents])
        moved = jax.tree.map(lambda leaf: leaf[..., slots], (self.coefficients, self.centred))
        origin = None if self.origin is None else self.origin[..., order]
        return dataclasses.replace(self, coefficients=moved[0], centred=moved[1], origin=origin)

    def about_origin(self) -> tuple[Float[Array, " d"] | None, Float[Array, "*batch D"]]:
        """Return the origin and the coefficients by which the model is evaluated."""
        if self.origin is None or self.centred is None:
            return None, self.coefficients
        if "_about_origin" in vars(self):
            return vars(self)["_about_origin"]
        return _consistent_form(self.coefficients, self.centred, self.origin, self.degree)

    def free_parameters(self) -> Float[Array, "*batch D"]:
        return self.about_origin()[1]

    def with_free_parameters(self, values: Float[Array, "*batch D"]) -> Self:
        origin, _ = self.about_origin()
        if origin is None:
            return replace(self, coefficients=values)
        raw = translate(values, self.degree, -origin)
        # Kept beside the leaves, so that derivatives do not pass through the raw monomials.
        return replace(
            self, coefficients=raw, origin=origin, centred=values, _about_origin=(origin, values)
        )

    def parameter_error(self, reference: "DensePolynomial") -> Float[Array, ""]:
        """Return the distance between the coefficients, relative to the reference's."""
        kinds = [(model.dim, model.degree, model.homogeneous) for model in (self, reference)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"model and reference differ in (dim, degree, homogeneous): {kinds}")
        reference = by_position(reference, self.columns)
        return rms(self.coefficients - reference.coefficients) / nonzero(
            rms(reference.coefficients)
        )


@compiled("degree", level=0)
def _consistent_form(
    coefficients: Float[Array, " D"],
    centred: Float[Array, " D"],
    origin: Float[Array, " d"],
    degree: int,
) -> tuple[Float[Array, " d"], Float[Array, " D"]]:
    """Return the origin and `centred` if they match `coefficients`, or else zero and those."""

    @jax.custom_jvp
    def form(raw: jax.Array, centred: jax.Array, origin: jax.Array) -> tuple[jax.Array, jax.Array]:
        expand = jax.vmap(translate, (0, None, 0))
        both = jnp.stack([centred, jnp.abs(centred)]), jnp.stack([-origin, jnp.abs(origin)])
        expanded, sizes = expand(both[0], degree, both[1])
        round_off = 4 * degree * (len(origin) + 2) * jnp.finfo(raw.dtype).eps * sizes
        agree = jnp.all(jnp.abs(raw - expanded) <= round_off) & jnp.any(origin != 0)
        return jnp.where(agree, origin, 0), jnp.where(agree, centred, raw)

    @form.defjvp
    def _(point: PyTree, change: PyTree) -> PyTree:
        used, values = form(*point)
        return (used, values), (jnp.zeros_like(used), translate(change[0], degree, used))

    return form(coefficients, centred, origin)


def _round_origin(x: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Return a round number near the mean of each off-centre column, and zero for the rest."""
    mean, spread = column_moments(x)
    grid = jnp.ldexp(jnp.ones_like(spread), jnp.frexp(spread)[1] - 3)
    return jnp.where((spread > 0) & (jnp.abs(mean) > spread), grid * jnp.round(mean / grid), 0)


@functools.lru_cache(maxsize=32)
def _half_positions(dim: int, degree: int, homogeneous: bool) -> tuple[np.ndarray, ...]:
    """Return where each monomial's two halves stand among the monomials of their degrees."""

    def positions(part: np.ndarray) -> np.ndarray:
        table = factors(dim, part.shape[1], homogeneous)
        position = {row.tobytes(): index for index, row in enumerate(table)}
        return np.array([position[row.tobytes()] for row in part], np.int32)

    halves = np.split(factors(dim, degree, homogeneous), [degree - degree // 2], axis=1)
    return tuple(map(positions, halves))


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """The polynomials of at most `degree`, or with `homogeneous` of exactly that degree.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.Polynomial(2), x, x[:, 0] * x[:, 1])
        >>> round(float(fit.model([2, 3, 0, 0])), 3)
        6.0
    """

    degree: int
    homogeneous: bool = False
    linear: ClassVar[bool] = True
    staged: ClassVar[bool] = True

    def __post_init__(self) -> None:
        homogeneous = as_flag("homogeneous", self.homogeneous)
        vars(self).update(degree=as_count("degree", self.degree), homogeneous=homogeneous)

    @property
    def homogeneity(self) -> int | None:
        return self.degree if self.homogeneous else None

    @property
    def add_constant(self) -> Callable[[DensePolynomial, jax.Array], DensePolynomial] | None:
        return None if self.homogeneous else _add_constant

    def dimension(self, d: int) -> int:
        """Return the number of coefficients on inputs of length d."""
        return monomial_count(as_count("d", d), self.degree, self.homogeneous)

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Return twice the number of coefficients, as in Algorithm 4."""
        return 2 * self._size_within_limit(d)

    @compiled("self", level=0)
    def init(
        self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]
    ) -> DensePolynomial:
        """Return the zero polynomial, centred on `x`."""
        zeros = jnp.zeros(self._size_within_limit(x.shape[1]), x.dtype)
        return DensePolynomial(zeros, x.shape[1], self.degree, self.homogeneous, _round_origin(x))

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n"],
        *,
        noisy: bool,
        method: str,
        tolerance: Float[Array, ""],
        preconditioner: Preconditioner | None = None,
    ) -> Estimate:
        """Solve the normal equations, and correct the answer until its residual is round-off."""
        check_choice(f"method for {self}", method, ("auto",))
        samples = Samples(x, y, preconditioner or self.preconditioner(x))
        return refined(refine(self.init(key, x, y), samples, stall=1e-12))

    @compiled("self", level=1)
    def preconditioner(self, x: Float[Array, "n d"]) -> Preconditioner:
        """Return the inverse Gram matrix of the monomials, as a preconditioner."""
        self._size_within_limit(x.shape[1])
        origin = None if self.homogeneous else _round_origin(x)
        x = x if origin is None else x - origin
        scale = nonzero(rms(x, axis=0))
        gram = self._gram(x / scale)
        lengths = nonzero(jnp.sqrt(jnp.diag(gram)))
        identity = jnp.eye(len(gram), dtype=x.dtype)
        ridge = 8 * len(gram) * jnp.finfo(x.dtype).eps
        factor = jnp.linalg.cholesky(gram / lengths / lengths[:, None] + ridge * identity)
        inverse = jax.scipy.linalg.solve_triangular(factor, identity, lower=True)
        sizes = lengths * monomials(scale, self.degree, self.homogeneous)
        return Partial(_precondition, inverse / sizes, origin)

    def maximize(
        self,
        model: DensePolynomial,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        """Return the best action for `model(offset + slope @ action)`, or None above degree 2."""
        origin, coefficients = model.about_origin()
        plain = replace(model, coefficients=coefficients, origin=None, centred=None)
        offset = offset if origin is None else offset - origin
        return maximize_polynomial(plain, self.degree, offset, slope, actions)

    def _gram(self, x: Float[Array, "n d"]) -> Float[Array, "D D"]:
        """Return the mean outer product of the monomials, a chunk of rows at a time."""
        count, size = len(x), self.dimension(x.shape[1])
        rows = min(count, max(_CHUNK_ENTRIES // size, size))

        def add_chunk(index: jax.Array, total: jax.Array) -> jax.Array:
            at = index * rows + jnp.arange(rows)
            block = monomials(x[jnp.minimum(at, count - 1)], self.degree, self.homogeneous)
            block = jnp.where(at[:, None] < count, block, 0)
            return total + block.T @ block

        zeros = jnp.zeros((size, size), x.dtype)
        return jax.lax.fori_loop(0, -(-count // rows), add_chunk, zeros) / count

    def _size_within_limit(self, d: int) -> int:
        if (size := self.dimension(d)) > MAX_COEFFICIENTS:
            raise ValueError(
                f"{self} has {size:,} coefficients on inputs of length {d}, and the limit is "
                f"{MAX_COEFFICIENTS:,}. Use a structured family: LowRank or Ridge."
            )
        return size


def _add_constant(model: DensePolynomial, constant: jax.Array) -> DensePolynomial:
    return model.with_free_parameters(model.free_parameters().at[0].add(constant))


def _precondition(
    root: Float[Array, "D D"], origin: Float[Array, " d"] | None, model: DensePolynomial
) -> Callable[[DensePolynomial], DensePolynomial]:
    """Return `gradient -> step`, given a root of the inverse Gram matrix about `origin`.

    That origin need not be the model's own.
    """
    own, _ = model.about_origin()
    if origin is not None and own is not None:
        shift = own - origin
        root = jax.lax.cond(shift.any(), lambda: translate(root, model.degree, shift), lambda: root)
    return lambda gradient: gradient.with_free_parameters(root @ gradient.free_parameters() @ root)


def _from_fields(fields: Fields, _: object) -> DensePolynomial:
    """Rebuild a saved model, unchecked since it may be a batch. Format 1 has no centred form."""
    if "origin" not in fields and not fields["homogeneous"]:
        raw = fields["coefficients"]
        origin = jnp.zeros((*raw.shape[:-1], fields["dim"]), raw.dtype)
        fields = fields | {"origin": origin, "centred": jnp.zeros_like(raw)}
    return replace(object.__new__(DensePolynomial), **fields)


CODECS["rr.DensePolynomial"] = Codec(DensePolynomial, plain_fields, _from_fields)
register(Polynomial, "rr.Polynomial")
