"""The networks, of one hidden layer or two, and the distance between two of them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from optax.assignment import hungarian_algorithm

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.inputs import Columns, as_floats, as_real
from jaxrl_recover.networks.activations import (
    Activation,
    ActivationLike,
    Smooth,
    as_activation,
    as_setting,
    monomial,
)
from jaxrl_recover.numerics.arrays import masked, nonzero, rms, sign
from jaxrl_recover.numerics.chunks import Chunks, by_rows
from jaxrl_recover.recovery.columns import HasColumns, by_position
from jaxrl_recover.storage.files import register


@pytree
class Network(HasColumns):
    """The function x -> v . act(w x + b) + c, on inputs (..., d).

    Attributes:
        v: Outer weights, (k,), or (k, m) for m outputs. A (k, 1) that you give is one of (k,).
            With one output and a homogeneous activation, a recovered network's are +1 or -1.
        w: Inner weights, (k, d), one row a unit.
        b: Biases (k,), or None.
        c: An offset for each output, or None.
        activation: As for `TwoLayer`. A function is kept as it is now, with any constants it reads.
        columns: The names of the inputs, if it was learned from a data frame.

    Examples:
        >>> float(rr.Network(v=[1, -1], w=[[1, 0], [0, 2]])([3, 1]))
        1.0
    """

    v: Float[Array, " k *outputs"]
    w: Float[Array, "k d"]
    b: Float[Array, " k"] | None = None
    c: Float[Array, "*outputs"] | None = None
    activation: ActivationLike = static(default="relu")
    columns: Columns | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        vars(self)["activation"] = as_setting(self.activation)
        w, v = _as_rows(self.w), as_floats("v", self.v)
        outputs = v.shape[1:] if v.ndim == 2 and v.shape[1] > 1 else ()
        vars(self).update(w=w, v=_shaped("v", v, (len(w), *outputs), w))
        for name, shape in (("b", (len(w),)), ("c", outputs)):
            if vars(self)[name] is not None:
                vars(self)[name] = _shaped(name, vars(self)[name], shape, w)

    @property
    def act(self) -> Any:
        return as_activation(self.activation)

    @property
    def is_signed(self) -> bool:
        """Whether the rows can take up the sizes of v, and leave only its signs."""
        return isinstance(self.act, Activation) and self.v.ndim == 1

    def preactivations(self, x: Any) -> Float[Array, "*batch k"]:
        """Return w x + b."""
        return _affine(self.w, self.b, self.ordered_inputs(x))

    def permuted(self, order: np.ndarray) -> Self:
        return replace(self, w=self.w[..., order])

    def __call__(self, x: Any) -> jax.Array:
        output = jnp.matmul(self.act(self.preactivations(x)), self.v, precision="highest")
        return output if self.c is None else output + self.c

    def parameter_error(self, reference: "Network") -> Float[Array, ""]:
        """Return the relative distance from the reference, after the best matching of units."""
        _check_comparable(self, reference)
        reference = by_position(reference, self.columns)
        if self.is_signed and reference.is_signed:
            return _signed_error(self, reference)
        return _matched_error(self, reference)


@pytree
class DeepNetwork(HasColumns):
    """The function x -> top(act(w x + b)), with two hidden layers and one activation.

    Attributes:
        w: The first layer's weights, (k, d), one row a unit.
        b: Its biases, (k,).
        top: The second layer and the outputs, as a `Network` on k inputs.
        columns: The names of the inputs, if it was learned from a data frame.

    Examples:
        >>> top = rr.Network([1, -1], np.eye(2))
        >>> float(rr.DeepNetwork([[1], [2]], [0, 0], top)([3]))
        -3.0
    """

    w: Float[Array, "k d"]
    b: Float[Array, " k"]
    top: Network
    columns: Columns | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        w = _as_rows(self.w)
        if not isinstance(self.top, Network):
            raise TypeError(f"top must be a Network, got {type(self.top).__name__}")
        if self.top.w.shape[1:] != (len(w),):
            raise ValueError(
                f"top must take the first layer's {len(w)} units, but its w is {self.top.w.shape}"
            )
        vars(self).update(w=w, b=_shaped("b", self.b, (len(w),), w))

    @property
    def act(self) -> Any:
        return self.top.act

    def preactivations(self, x: Any) -> Float[Array, "*batch k"]:
        """Return the first layer's w x + b."""
        return _affine(self.w, self.b, self.ordered_inputs(x))

    def permuted(self, order: np.ndarray) -> Self:
        return replace(self, w=self.w[..., order])

    def __call__(self, x: Any) -> jax.Array:
        return self.top(self.act(self.preactivations(x)))

    def parameter_error(self, reference: "DeepNetwork") -> Float[Array, ""]:
        """Return the relative distance from the reference, after matching each layer's units."""
        _check_comparable(self, reference)
        return _deep_error(self, by_position(reference, self.columns))


def _as_rows(w: Any) -> jax.Array:
    w = as_floats("w", w)
    if w.ndim != 2 or 0 in w.shape:
        raise ValueError(f"w must have shape (k, d), one row a unit, got {w.shape}")
    return w


def _shaped(name: str, value: Any, shape: tuple[int, ...], w: jax.Array) -> jax.Array:
    value = as_floats(name, value).astype(w.dtype)
    if value.shape not in (shape, (*shape, 1)):
        raise ValueError(f"{name} must have shape {shape} to match w, got {value.shape}")
    return value.reshape(shape)


def _affine(w: jax.Array, b: jax.Array | None, x: Any) -> jax.Array:
    x = x if isinstance(x, Chunks) else as_real("x", x, w.dtype)
    if w.ndim != 2:
        raise ValueError("this model is a batch of networks: call it under jax.vmap")
    if x.shape[-1:] != w.shape[1:]:
        raise ValueError(f"x must have shape (..., {w.shape[1]}), got {x.shape}")
    z = by_rows(lambda x: jnp.matmul(x, w.T, precision="highest"), x)
    return z if b is None else z + b


def _check_comparable(model: Network | DeepNetwork, reference: Network | DeepNetwork) -> None:
    if model.act != reference.act:
        raise ValueError(f"model has activation {model.act}, but reference has {reference.act}")
    if model.w.ndim != 2 or model.w.shape[1:] != reference.w.shape[1:]:
        raise ValueError(
            "model and reference must be single networks on inputs of one length, "
            f"got w of shapes {model.w.shape} and {reference.w.shape}"
        )
    ours, theirs = (count_outputs(network) for network in (model, reference))
    if ours != theirs:
        raise ValueError(f"model has {ours} outputs, but reference has {theirs}")


def count_outputs(network: Network | DeepNetwork) -> int:
    v = network.v if isinstance(network, Network) else network.top.v
    return v.size // len(v)


def add_offset(network: Network, constant: jax.Array) -> Network:
    """Return the network plus a constant for each output. It must have an offset `c`."""
    assert network.c is not None
    return replace(network, c=network.c + constant)


def scale_output(network: Network, factor: jax.Array) -> Network:
    """Return the network times a positive factor. A v of signs is unchanged."""
    c = None if network.c is None else factor * network.c
    if not network.is_signed:
        return replace(network, v=factor * network.v, c=c)
    inner = factor ** (1 / network.act.degree)
    return replace(
        network, w=inner * network.w, b=None if network.b is None else inner * network.b, c=c
    )


def signed_rows(
    amplitudes: Float[Array, " k"], rows: Float[Array, "k size"], activation: Activation
) -> tuple[Float[Array, " k"], Float[Array, "k size"]]:
    """Move the sizes of the outer weights into the rows, leaving +1 or -1."""
    return sign(amplitudes), jnp.abs(amplitudes[:, None]) ** (1 / activation.degree) * rows


def padded_parts(
    network: Network, width: int
) -> tuple[Float[Array, " width *outputs"], Float[Array, "width size"], jax.Array]:
    """Return v, the rows (w, b) and the offset, with zero units added up to `width`.

    For a homogeneous activation, each unit's v has length 1, unless it is one of several zeros.
    """
    v, missing = network.v, width - len(network.w)
    rows = jnp.column_stack(
        [network.w, jnp.zeros(len(v), v.dtype) if network.b is None else network.b]
    )
    if network.is_signed:
        v, rows = signed_rows(v, rows, network.act)
    elif isinstance(network.act, Activation):
        sizes = rms(v, axis=1)[:, None] * v.shape[1] ** 0.5
        v, rows = v / nonzero(sizes), sizes ** (1 / network.act.degree) * rows
    c = jnp.zeros(v.shape[1:], rows.dtype) if network.c is None else network.c
    spare = jnp.full((missing, *v.shape[1:]), int(network.is_signed), v.dtype)
    return jnp.concatenate([v, spare]), jnp.pad(rows, ((0, missing), (0, 0))), c


@compiled()
def _signed_error(model: Network, reference: Network) -> Float[Array, ""]:
    """Return the relative distance between two networks whose outer weights are signs."""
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


@compiled()
def _matched_error(model: Network, reference: Network) -> jax.Array:
    squares, size = _matched_squares(model, reference)
    return jnp.sqrt(squares / nonzero(size))


def _matched_squares(
    model: Network, reference: Network
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return the squared distance after matching units, and the reference's squared norm."""
    width, act = max(len(model.w), len(reference.w)), model.act

    def parts(network: Network) -> tuple[jax.Array, jax.Array, jax.Array]:
        v, rows, c = padded_parts(replace(network, v=network.v.reshape(len(network.w), -1)), width)
        # The offset takes the units' values at 0, which flipping one then leaves alone.
        c = c + act(jnp.zeros((), v.dtype)) * v.sum(axis=0)
        v, rows = masked(v, rows.any(axis=1)[:, None]), masked(rows, v.any(axis=1)[:, None])
        if isinstance(act, Activation):
            v *= jnp.linalg.norm(rows, axis=1, keepdims=True)
        return v, rows, c

    (v, rows, c), (true_v, true_rows, true_c) = parts(model), parts(reference)
    units, true_units = jnp.hstack([v, rows]), jnp.hstack([true_v, true_rows])
    flipped = jnp.hstack([_flip_sign(act) * v, -rows]) if _flip_sign(act) else units
    squares = _match(units, flipped, true_units)[2] + jnp.sum((c - true_c) ** 2)
    return squares, jnp.sum(true_units**2) + jnp.sum(true_c**2)


def _flip_sign(act: Activation | Smooth) -> int:
    """Return what v is multiplied by when a row is negated, or 0 if that changes the function."""
    return act.mirror.sign if act.mirror and not act.mirror.slope else 0


def _match(
    units: Float[Array, "k size"],
    flipped: Float[Array, "k size"],
    true_units: Float[Array, "k size"],
) -> tuple[Int[Array, " k"], Bool[Array, " k"], Float[Array, ""]]:
    """Return each true unit's match, whether that match is flipped, and the squared distance."""
    costs = jnp.stack(
        [
            jnp.sum((true_units[:, None] - candidates) ** 2, axis=-1)
            for candidates in (units, flipped)
        ]
    )
    pairs = hungarian_algorithm(jnp.nan_to_num(costs.min(axis=0)))
    order = jnp.zeros_like(pairs[1]).at[pairs[0]].set(pairs[1])
    chosen = costs[:, jnp.arange(len(order)), order]
    return order, chosen[1] < chosen[0], chosen.min(axis=0).sum()


@compiled()
def _deep_error(model: DeepNetwork, reference: DeepNetwork) -> Float[Array, ""]:
    """Return the relative distance between deep networks, matching the first layer first."""
    width, act = max(len(model.w), len(reference.w)), model.act

    def parts(network: DeepNetwork) -> tuple[jax.Array, Network]:
        top = network.top
        first = replace(top, v=top.w.T, w=network.w, b=network.b, c=None)
        v, rows, _ = padded_parts(first, width)
        if isinstance(act, Activation):  # Rows of unit length do not depend on the later layers.
            lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
            v, rows = v * lengths**act.degree, rows / nonzero(lengths)
        return masked(rows, v.any(axis=1)[:, None]), replace(top, w=v.T)

    (rows, top), (true_rows, true_top) = parts(model), parts(reference)
    order, flipped, squares = _match(rows, -rows if _flip_sign(act) else rows, true_rows)
    w = top.w[:, order]
    shift = (act.mirror.offset if act.mirror else 0) * jnp.sum(masked(w, flipped), axis=1)
    b = shift if top.b is None else top.b + shift
    top = replace(top, w=jnp.where(flipped, _flip_sign(act) * w, w), b=b)
    above, size = _matched_squares(top, true_top)
    return jnp.sqrt((squares + above) / nonzero(jnp.sum(true_rows**2) + size))


register(Network, "rr.Network")
register(DeepNetwork, "rr.DeepNetwork")
