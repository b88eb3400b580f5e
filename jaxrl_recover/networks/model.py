"""The two-layer network, and its positively homogeneous activations."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from numpy.polynomial import hermite_e
from optax.assignment import hungarian_algorithm

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.inputs import as_count, as_floats, as_real
from jaxrl_recover.numerics.arrays import nonzero, rms, sign
from jaxrl_recover.numerics.chunks import Chunks, by_rows
from jaxrl_recover.storage.files import register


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

    def hermite(self, order: int) -> float:
        """c_j = E[act(z) He_j(z)] for a standard Gaussian z."""
        coefficients = hermite_e.herme2poly([0] * order + [1])
        right = sum(c * _half_moment(self.degree + power) for power, c in enumerate(coefficients))
        value = float(right * (1 + self.leak * (-1) ** (self.degree + order)))
        return 0.0 if abs(value) < 1e-12 * _half_moment(self.degree + order) else value

    def first_order(self, *orders: int) -> int | None:
        """The first of `orders` whose Hermite constant is not zero."""
        return next((order for order in orders if self.hermite(order)), None)


_NAMED = {"relu": Activation(1, 0), "squared_relu": Activation(2, 0), "abs": Activation(1, -1)}


def leaky_relu(slope: float) -> Activation:
    """z for z > 0, and slope * z below."""
    if not isinstance(slope, numbers.Real):
        raise TypeError(f"slope must be a number, got {slope!r}")
    if not -1 <= slope < 1:
        raise ValueError(f"slope must be at least -1 and below 1 (1 is linear), got {slope}")
    return Activation(1, float(slope))


def monomial(p: int) -> Activation:
    """z^p, for p of at least 2."""
    return Activation(as_count("p", p, minimum=2), 1)


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str) and activation in _NAMED:
        return _NAMED[activation]
    raise ValueError(
        f"activation must be {', '.join(map(repr, _NAMED))}, leaky_relu(slope) or monomial(p); "
        f"got {activation!r}"
    )


def _half_moment(power: int) -> float:
    """E[z^power; z > 0] for a standard Gaussian z."""
    return 2 ** (power / 2 - 1) * math.gamma((power + 1) / 2) / math.sqrt(math.pi)


register(Activation, "rr.Activation")


@pytree
class Network:
    """x -> v . act(w x + b) + c, on inputs (..., d).

    Attributes:
        v: Outer weights, (k,). A recovered network's are +1 or -1.
        w: Inner weights, (k, d), one row a unit.
        b: Biases (k,), or None.
        c: A scalar offset, or None.
        activation: "relu", "squared_relu", "abs", `leaky_relu(slope)` or `monomial(p)`.
    """

    v: jax.Array
    w: jax.Array
    b: jax.Array | None = None
    c: jax.Array | None = None
    activation: str | Activation = static(default="relu")

    def __post_init__(self) -> None:
        as_activation(self.activation)
        w = as_floats("w", self.w)
        if w.ndim != 2 or 0 in w.shape:
            raise ValueError(f"w must have shape (k, d), one row a unit, got {w.shape}")
        vars(self)["w"] = w
        for name, shape in (("v", (len(w),)), ("b", (len(w),)), ("c", ())):
            if name != "v" and vars(self)[name] is None:
                continue
            value = as_floats(name, vars(self)[name]).astype(w.dtype)
            if value.shape not in (shape, (*shape, 1)):
                raise ValueError(f"{name} must have shape {shape} to match w, got {value.shape}")
            vars(self)[name] = value.reshape(shape)

    @property
    def act(self) -> Activation:
        return as_activation(self.activation)

    def preactivations(self, x: Any) -> jax.Array:
        """w x + b, (..., k)."""
        x = x if isinstance(x, Chunks) else as_real("x", x, self.w.dtype)
        if self.w.ndim != 2:
            raise ValueError("this model is a batch of networks: call it under jax.vmap")
        if x.shape[-1:] != self.w.shape[1:]:
            raise ValueError(f"x must have shape (..., {self.w.shape[1]}), got {x.shape}")
        z = by_rows(lambda x: jnp.matmul(x, self.w.T, precision="highest"), x)
        return z if self.b is None else z + self.b

    def __call__(self, x: Any) -> jax.Array:
        output = jnp.matmul(self.act(self.preactivations(x)), self.v, precision="highest")
        return output if self.c is None else output + self.c

    def parameter_error(self, reference: "Network") -> jax.Array:
        """Relative distance of (w, b, c) from the reference's, after the best matching of units."""
        if self.act != reference.act:
            raise ValueError(f"model has activation {self.act}, but reference has {reference.act}")
        if self.w.ndim != 2 or self.w.shape[1:] != reference.w.shape[1:]:
            raise ValueError(
                "model and reference must be single networks on inputs of one length, "
                f"got w of shapes {self.w.shape} and {reference.w.shape}"
            )
        return _parameter_error(self, reference)


def scale_output(network: Network, factor: jax.Array) -> Network:
    """The network times a positive factor, with v unchanged."""
    inner = factor ** (1 / network.act.degree)
    b = None if network.b is None else inner * network.b
    c = None if network.c is None else factor * network.c
    return replace(network, w=inner * network.w, b=b, c=c)


def signed_rows(
    amplitudes: jax.Array, rows: jax.Array, activation: Activation
) -> tuple[jax.Array, jax.Array]:
    """Move the sizes of the outer weights into the rows, leaving +1 or -1."""
    return sign(amplitudes), jnp.abs(amplitudes[:, None]) ** (1 / activation.degree) * rows


@compiled()
def _parameter_error(model: Network, reference: Network) -> jax.Array:
    width = max(len(model.w), len(reference.w))
    (v, rows, c), (true_v, true_rows, true_c) = (
        padded_parts(net, width) for net in (model, reference)
    )
    scale = nonzero(rms(true_rows))
    rows, true_rows = rows / scale, true_rows / scale
    c, true_c = c / scale**model.act.degree, true_c / scale**model.act.degree
    if model.act == monomial(2):
        # Only the quadratic form is unique: its rows can be rotated, and c traded with b.
        form, true_form = (
            ((r.T * signs) @ r).at[-1, -1].add(offset)
            for signs, r, offset in ((v, rows, c), (true_v, true_rows, true_c))
        )
        return jnp.linalg.norm(form - true_form) / nonzero(jnp.linalg.norm(true_form))

    def costs(signs: jax.Array, candidates: jax.Array) -> jax.Array:
        matched = jnp.sum((candidates[:, None] - true_rows) ** 2, axis=-1)
        unrelated = jnp.sum(candidates**2, axis=1)[:, None] + jnp.sum(true_rows**2, axis=1)
        return jnp.where(signs[:, None] == true_v, matched, unrelated)

    cost = costs(v, rows)
    if model.act.parity:
        cost = jnp.minimum(cost, costs(model.act.parity * v, -rows))
    error = cost[hungarian_algorithm(jnp.nan_to_num(cost))].sum() + (c - true_c) ** 2
    return jnp.sqrt(error / nonzero(jnp.sum(true_rows**2) + true_c**2))


def padded_parts(network: Network, width: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Signs, rows (w, b) and offset, with zero units added up to `width`."""
    b = jnp.zeros_like(network.v) if network.b is None else network.b
    v, rows = signed_rows(network.v, jnp.column_stack([network.w, b]), network.act)
    missing = width - len(v)
    c = jnp.zeros((), rows.dtype) if network.c is None else network.c
    return jnp.pad(v, (0, missing), constant_values=1), jnp.pad(rows, ((0, missing), (0, 0))), c


register(Network, "rr.Network")
