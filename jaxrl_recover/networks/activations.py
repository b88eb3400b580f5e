"""The activations: positively homogeneous ones, such as ReLU, and smooth ones, such as tanh."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import hermite_e, legendre

from jaxrl_recover.inputs import as_count, as_real
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.storage.files import register

_REACH, _PANEL, _NODES = 12, 0.5, 8  # Of the quadrature, in deviations.


class Mirror(NamedTuple):
    """How a unit can face the other way: act(z) = sign act(-z) + slope z + offset."""

    sign: int
    slope: float = 0.0
    offset: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class Activation:
    """z^degree for z > 0, and leak * z^degree for z < 0."""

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
        """s in act(z) = s z^p + k sign(z) z^p."""
        return (1 + self.leak) / 2

    @property
    def kinked_part(self) -> float:
        """k in act(z) = s z^p + k sign(z) z^p."""
        return (1 - self.leak) / 2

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
        """c_j = E[act(z) He_j(z)] for a standard Gaussian z."""
        coefficients = hermite_e.herme2poly([0] * order + [1])
        right = sum(c * _half_moment(self.degree + power) for power, c in enumerate(coefficients))
        value = float(right * (1 + self.leak * (-1) ** (self.degree + order)))
        return 0.0 if abs(value) < 1e-12 * _half_moment(self.degree + order) else value


@dataclasses.dataclass(frozen=True, repr=False)
class Smooth:
    """An activation with a scale of its own, so that a unit's outer weight is a free number."""

    name: str
    function: Callable[[jax.Array], jax.Array]
    mirror: Mirror

    degree: ClassVar[None] = None
    kinked_part: ClassVar[float] = 0.0

    def __call__(self, z: jax.Array) -> jax.Array:
        return self.function(as_real("z", z))

    def __repr__(self) -> str:
        return repr(self.name)

    def hermite(self, order: int) -> float:
        """c_j = E[act(z) He_j(z)] for a standard Gaussian z, and 0 if it is round-off."""
        return _constants(self)[order]


def hermite_constants(
    activation: Callable[[jax.Array], jax.Array], scale: jax.Array, shift: jax.Array
) -> jax.Array:
    """Return E[act(scale z + shift) He_j(z)] for j from 0 to 4, by Gauss-Legendre quadrature.

    One of the panels ends where the activation's argument is 0, since a kink is likeliest there.
    """
    points, weights = legendre.leggauss(_NODES)
    centres = np.arange(-_REACH, _REACH, _PANEL) + _PANEL / 2
    z = jnp.asarray(np.ravel(centres[:, None] + _PANEL / 2 * points), scale.dtype)
    z += jax.lax.stop_gradient(-shift / nonzero(scale) % _PANEL)
    weights = jnp.asarray(np.tile(weights, len(centres)) * _PANEL / 2, z.dtype)
    density = weights * jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    polynomials = jnp.stack([z**0, z, z**2 - 1, z**3 - 3 * z, z**4 - 6 * z**2 + 3])
    return jnp.sum(polynomials * density * activation(scale * z + shift), axis=1)


@functools.lru_cache(maxsize=256)
def _constants(activation: Smooth) -> tuple[float, ...]:
    with jax.ensure_compile_time_eval():
        scale, shift = (jax.device_put(np.float32(it)) for it in (1, 0))
        found = np.asarray(jax.jit(partial(hermite_constants, activation))(scale, shift), float)
    return tuple(np.where(abs(found) < 1e-5 * abs(found[1:]).max(), 0, found).tolist())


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
    **{it.name: it for it in _SMOOTH},
}


def leaky_relu(slope: float) -> Activation:
    """z for z > 0, and slope * z below.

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
    """z^p, for p of at least 2.

    Examples:
        >>> float(rr.Network([1], [[1]], activation=rr.monomial(3))([-2]))
        -8.0
    """
    return Activation(as_count("p", p, minimum=2), 1)


def as_activation(activation: str | Activation) -> Activation | Smooth:
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    raise ValueError(
        f"activation must be {', '.join(map(repr, _NAMED))}, leaky_relu(slope) or monomial(p); "
        f"got {activation!r}"
    )


def slopes(function: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
    """The derivative of an entrywise function."""
    return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]


def _half_moment(power: int) -> float:
    """E[z^power; z > 0] for a standard Gaussian z."""
    return 2 ** (power / 2 - 1) * math.gamma((power + 1) / 2) / math.sqrt(math.pi)


register(Activation, "rr.Activation")
