"""The activations: positively homogeneous ones, such as ReLU, and smooth ones, such as tanh."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from numpy.polynomial import hermite_e

from jaxrl_recover.inputs import as_count, as_real
from jaxrl_recover.storage.files import register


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

    def first_order(self, *orders: int) -> int | None:
        """The first of `orders` whose Hermite constant is not zero."""
        return next((order for order in orders if self.hermite(order)), None)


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
