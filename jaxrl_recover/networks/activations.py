"""The activations: homogeneous ones such as ReLU, smooth ones such as tanh, and the user's own."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import hermite_e, legendre

from jaxrl_recover.inputs import as_count, as_real
from jaxrl_recover.networks.elementwise import (
    NEAR,
    PROBES,
    Elementwise,
    check_shapes,
    checked_values,
    find_kinks,
    probe,
)
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.storage.files import CODECS, FUNCTIONS, Codec, Fields, register

_RANGE, _PANEL, _NODES = 12, 0.5, 8  # Of the quadrature, in deviations.
_SAVED = slice(0, len(NEAR), 6)  # The probes whose values a file holds.


class Mirror(NamedTuple):
    """How a unit can face the other way: act(z) = sign act(-z) + slope z + offset."""

    sign: int
    slope: float = 0.0
    offset: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """The homogeneous activation that is z^degree for z > 0, and leak * z^degree for z < 0."""

    degree: int
    leak: float

    def __call__(self, z: jax.Array) -> jax.Array:
        z = as_real("z", z)
        # The slope at 0 is 0, so that refinement leaves a zeroed unit at zero.
        below = jnp.where(z < 0, self.leak, 0) if self.leak else 0
        return z**self.degree * jnp.where(z > 0, 1, below).astype(z.dtype)

    def __repr__(self) -> str:
        names = [repr(name) for name, activation in _NAMED.items() if activation == self]
        other = f"monomial({self.degree})" if self.leak == 1 else f"leaky_relu({self.leak})"
        return names[0] if names else other

    @property
    def smooth_part(self) -> float:
        """The coefficient s in act(z) = s z^p + k sign(z) z^p."""
        return (1 + self.leak) / 2

    @property
    def kinked_part(self) -> float:
        """The coefficient k in act(z) = s z^p + k sign(z) z^p."""
        return (1 - self.leak) / 2

    @property
    def kinks(self) -> tuple[float, ...]:
        """The z at which act or one of its derivatives jumps."""
        return (0.0,) if self.kinked_part else ()

    @property
    def parity(self) -> int:
        """1 if act is even, -1 if it is odd, and 0 if it is neither."""
        return round(self.leak) * (-1) ** self.degree if abs(self.leak) == 1 else 0

    @property
    def mirror(self) -> Mirror | None:
        if self.parity:
            return Mirror(self.parity)
        return Mirror(1, slope=1 + self.leak) if self.degree == 1 else None

    def hermite(self, order: int) -> float:
        """Return c_j = E[act(z) He_j(z)] for a standard Gaussian z."""
        return _power_constant(self.degree, self.leak, order)


@dataclasses.dataclass(frozen=True, repr=False)
class Smooth:
    """An activation with a scale of its own, so that a unit's outer weight is a free number."""

    name: str
    function: Callable[[jax.Array], jax.Array]
    mirror: Mirror | None

    degree: ClassVar[None] = None
    kinked_part: ClassVar[float] = 0.0

    def __call__(self, z: jax.Array) -> jax.Array:
        return self.function(as_real("z", z))

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def kinks(self) -> tuple[float, ...]:
        return ()

    def hermite(self, order: int) -> float:
        """Return c_j = E[act(z) He_j(z)] for a standard Gaussian z, or 0 if it is round-off."""
        return _constants(self)[order]


def hermite_constants(
    activation: Callable[[jax.Array], jax.Array], scale: Float[Array, ""], shift: Float[Array, ""]
) -> Float[Array, "5"]:
    """Return E[act(scale z + shift) He_j(z)] for j from 0 to 4, by Gauss-Legendre quadrature.

    One of the panels ends where the activation's argument is 0, since a kink is likeliest there.
    """
    points, shares = legendre.leggauss(_NODES)
    centres = np.arange(-_RANGE, _RANGE, _PANEL) + _PANEL / 2
    z = jnp.asarray(np.ravel(centres[:, None] + _PANEL / 2 * points), scale.dtype)
    z = z + jax.lax.stop_gradient(-shift / nonzero(scale) % _PANEL)
    weights = jnp.asarray(np.tile(shares, len(centres)) * _PANEL / 2, z.dtype)
    density = weights * jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    polynomials = jnp.stack([z**0, z, z**2 - 1, z**3 - 3 * z, z**4 - 6 * z**2 + 3])
    return jnp.sum(polynomials * density * activation(scale * z + shift), axis=1)


@functools.lru_cache(maxsize=256)
def _constants(activation: Smooth) -> tuple[float, ...]:
    found = probe(lambda z: hermite_constants(activation, *jnp.array([1, 0], z.dtype)))
    return tuple(np.where(abs(found) < 1e-9 * abs(found).max(), 0, found).tolist())


_RAMP = Mirror(1, slope=1)
_SMOOTH = (
    Smooth("tanh", jnp.tanh, Mirror(-1)),
    Smooth("sigmoid", jax.nn.sigmoid, Mirror(-1, offset=1)),
    Smooth("softplus", jax.nn.softplus, _RAMP),
    Smooth("gelu", jax.nn.gelu, _RAMP),
    Smooth("gelu_exact", partial(jax.nn.gelu, approximate=False), _RAMP),
    Smooth("silu", jax.nn.silu, _RAMP),
)
_NAMED: dict[str, Activation | Smooth] = {
    "relu": Activation(1, 0),
    "squared_relu": Activation(2, 0),
    "abs": Activation(1, -1),
    **{smooth.name: smooth for smooth in _SMOOTH},
}


def leaky_relu(slope: float) -> Activation:
    """Return the activation that is z for z > 0, and slope * z below.

    Examples:
        >>> float(rr.Network([1], [[1]], activation=rr.leaky_relu(0.25))([-2]))
        -0.5
    """
    if not isinstance(slope, numbers.Real):
        raise TypeError(f"slope must be a number, got {slope!r}")
    if not -1 <= slope < 1:
        raise ValueError(f"slope must be at least -1 and below 1 (1 is linear), got {slope}")
    return Activation(1, float(slope))


def monomial(p: int) -> Activation:
    """Return the activation z^p, for p of at least 2.

    Examples:
        >>> float(rr.Network([1], [[1]], activation=rr.monomial(3))([-2]))
        -8.0
    """
    return Activation(as_count("p", p, minimum=2), 1)


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(Smooth):
    """A user's function that is none of the built-in ones, as it was when it was given."""

    name: str = dataclasses.field(compare=False)
    function: Elementwise

    def __repr__(self) -> str:
        """Return a name with a digest of the code, by which checkpoints know a family."""
        return f"<{self.name} {self.function.digest[:12]}>"

    @property
    def kinks(self) -> tuple[float, ...]:
        return find_kinks(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_activation, (self.function.function,)


ActivationLike: TypeAlias = str | Callable[[jax.Array], jax.Array]
"""A name, `leaky_relu(slope)`, `monomial(p)`, or any elementwise JAX function."""


def as_activation(activation: ActivationLike) -> Activation | Smooth:
    """Return the activation object that a name or a function stands for."""
    setting = as_setting(activation)
    return _NAMED[setting] if isinstance(setting, str) else setting


def as_setting(activation: ActivationLike) -> str | Activation | Smooth:
    """Return what a family or a model keeps. A function that equals a built-in becomes it."""
    if isinstance(activation, Activation | Smooth) or (
        isinstance(activation, str) and activation in _NAMED
    ):
        return activation
    if not callable(activation):
        raise ValueError(
            f"activation must be {', '.join(map(repr, _NAMED))}, leaky_relu(slope), monomial(p) "
            f"or an elementwise JAX function; got {activation!r}"
        )
    for name, function in (
        ("relu", jax.nn.relu),
        *((smooth.name, smooth.function) for smooth in _SMOOTH),
    ):
        if activation is function:
            return name
    check_shapes(activation)
    code = Elementwise(activation)
    values = checked_values(code)
    name = getattr(activation, "__name__", type(activation).__name__)
    return _built_in(values) or Custom(name, code, _mirror(values[: len(NEAR)]))


def _built_in(values: np.ndarray) -> str | Activation | None:
    """Return the built-in activation that has these values at `PROBES`, if there is one."""
    candidates: list[tuple[Any, np.ndarray]] = []
    doubled, below = (float(values[z == PROBES][0]) for z in (2, -1))
    if 1.5 < doubled < 2**32:
        degree = round(math.log2(doubled))
        power = Activation(degree, below * (-1) ** degree + 0.0)
        names = [name for name, known in _NAMED.items() if known == power]
        if names or (-1 <= power.leak < 1 if degree == 1 else power.leak == 1):
            expected = PROBES**degree * np.where(PROBES > 0, 1, power.leak)
            candidates.append((names[0] if names else power, expected))
    candidates += zip((smooth.name for smooth in _SMOOTH), _smooth_values(), strict=True)
    equal = (known for known, wanted in candidates if np.allclose(values, wanted, 1e-12, 1e-14))
    return next(equal, None)


@functools.cache
def _smooth_values() -> np.ndarray:
    return probe(lambda z: [smooth(z) for smooth in _SMOOTH])


def _mirror(values: np.ndarray) -> Mirror | None:
    """Return how the function with these values at `NEAR` can face the other way, if it can."""
    for sign in (-1, 1):
        gap = values - sign * values[::-1]
        middle, size = gap[len(gap) // 2], np.abs(values).max()
        slope = (gap[-1] - middle) / NEAR[-1]
        if np.abs(gap - slope * NEAR - middle).max() <= 1e-12 * size:
            return Mirror(
                sign, *(float(term) * (abs(term) > 1e-12 * size) for term in (slope, middle))
            )
    return None


def is_user_function(activation: ActivationLike) -> bool:
    """Return whether it is a user's own function, which may read a constant that changes."""
    return callable(activation) and not isinstance(activation, Activation | Smooth)


@functools.lru_cache(maxsize=256)
def _power_constant(degree: int, leak: float, order: int) -> float:
    """Return a Hermite constant of a homogeneous activation, in closed form."""
    coefficients = hermite_e.herme2poly([0] * order + [1])
    right = sum(c * _half_moment(degree + power) for power, c in enumerate(coefficients))
    value = float(right * (1 + leak * (-1) ** (degree + order)))
    return 0.0 if abs(value) < 1e-12 * _half_moment(degree + order) else value


def _half_moment(power: int) -> float:
    """Return E[z^power; z > 0] for a standard Gaussian z."""
    return 2 ** (power / 2 - 1) * math.gamma((power + 1) / 2) / math.sqrt(math.pi)


def _to_fields(activation: Custom) -> Fields:
    """Return a function's registered name, and values by which to know it again, for a file."""
    for name, function in FUNCTIONS.items():
        with contextlib.suppress(ValueError, TypeError):  # It may have ceased to be an activation.
            if as_activation(function) == activation:
                return {
                    "name": name,
                    "values": checked_values(activation.function)[_SAVED].tolist(),
                }
    raise TypeError(
        f"cannot save the activation {activation.name}, since a file holds no code. Call "
        "rr.register(function, name) first, with any constants that it reads as they were"
    )


def _from_fields(fields: Fields, _: object) -> Activation | Smooth:
    if (name := fields["name"]) not in FUNCTIONS:
        raise ValueError(
            f"the file holds the activation {name!r}: call rr.register(function, {name!r}) first"
        )
    values = checked_values(Elementwise(FUNCTIONS[name]))[_SAVED]
    if not np.allclose(values, fields["values"], rtol=1e-6, atol=1e-9):
        raise ValueError(f"the function registered as {name!r} is not the one that was saved")
    return as_activation(FUNCTIONS[name])


register(Activation, "rr.Activation")
CODECS["rr.Function"] = Codec(Custom, _to_fields, _from_fields)
