"""The stages of a two-layer network's recovery, as pure functions that jit and vmap.

`method="tensor"` is `find_span`, `find_directions`, `signs_and_norms` and `local_step` in turn.
They rest on `hermite_moment`, `power_iteration` and the decomposition in `rr.numerics`. All but the
local step take the inputs `x` (n, d) to be standard Gaussian. The labels `y` are (n,), and the
network has k units.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.inputs import Numbers, Scalar, as_count, as_flag, as_key, as_real, check_aligned
from jaxrl_recover.networks import activations, moments, paper, pipeline
from jaxrl_recover.networks.activations import Activation, ActivationLike, as_activation, as_setting
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.networks.model import Network, scale_output
from jaxrl_recover.numerics.arrays import cast_floats, nonzero, rms, unit_rows
from jaxrl_recover.numerics.least_squares import Solution
from jaxrl_recover.numerics.whitening import already_white

__all__ = [  # noqa: RUF022 (They are in the order of their use.)
    "hermite_constants",
    "remove_orders",
    "find_span",
    "find_directions",
    "signs_and_norms",
    "local_step",
    "algorithm_7",
    "signs_and_norms_by_moments",
    "algorithm_8",
]


def hermite_constants(
    activation: ActivationLike, scale: Scalar = 1, shift: Scalar = 0
) -> Float[Array, "5"]:
    """Return c_j = E[act(scale z + shift) He_j(z)] for j from 0 to 4, by quadrature.

    A unit `v act(w.x + b)` adds `v c_j u^(x j)` to the labels' moment of order j, where `scale` is
    the length of w, u is its direction and `shift` is b.

    Examples:
        >>> [round(abs(it), 3) for it in rr.stages.hermite_constants(jax.nn.relu).tolist()]
        [0.399, 0.5, 0.399, 0.0, 0.399]
    """
    scale, shift = _shaped("scale", scale), _shaped("shift", shift)
    return _constants(as_activation(activation), scale, shift.astype(scale.dtype))


_constants = compiled("activation")(activations.hermite_constants)


def remove_orders(
    x: Shaped[ArrayLike, "n d"] | Numbers, y: Shaped[ArrayLike, " n"] | Numbers, highest: int
) -> Float[Array, " n"]:
    """Return the labels less their Hermite orders up to `highest`, which is 1 or 2.

    That leaves the higher moments as they were, and takes away most of their variance. Order 2
    costs n d^2, so give it the inputs within the span, `x @ span`.

    Examples:
        >>> x = jax.random.normal(key, (4000, 2))
        >>> bool(rr.stages.remove_orders(x, 1 + x[:, 0] + x[:, 0] * x[:, 1], 2).std() < 0.05)
        True
    """
    if as_count("highest", highest) > 2:
        raise ValueError(f"highest must be 1 or 2, got {highest}")
    data, scale = _scaled_data(x, y, "relu")
    return scale * _remove_orders(data, highest)


@compiled("highest")
def _remove_orders(data: NetworkData, highest: int) -> jax.Array:
    curved = moments.remove_linear(data, data.y)
    return curved if highest == 1 else moments.remove_quadratic(data, data.x, curved)


def find_span(
    key: jax.Array,
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    width: int,
    activation: ActivationLike = "relu",
    *,
    start: Shaped[ArrayLike, "k d"] | Numbers | None = None,
) -> Float[Array, "d k"]:
    """Return an orthonormal basis of the rows' span, as columns, by power iteration.

    The matrix is the second moment of the labels, less their linear part and squashed by tanh. For
    an odd activation it is that of their magnitude. The iteration begins from the rows `start`
    (k, d), if they are given. These are lines 4 to 19 of Algorithm 7.

    Examples:
        >>> teacher, x = rr.envs.teacher(key, 4, 2), jax.random.normal(key, (4000, 4))
        >>> span = rr.stages.find_span(key, x, teacher(x), 2)
        >>> span.shape, bool(abs(teacher.w - teacher.w @ span @ span.T).max() < 0.1)
        ((4, 2), True)
    """
    data, _ = _scaled_data(x, y, activation)
    width = _as_width(width, data)
    rows = None if start is None else _shaped("start", start, width, data.x.shape[1], like=data.y)
    return _find_span(as_key(key), data, width, rows)


@compiled("width")
def _find_span(key: jax.Array, data: NetworkData, width: int, start: jax.Array | None) -> jax.Array:
    return moments.find_span(key, data, moments.remove_linear(data, data.y), width, start).T


def find_directions(
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    span: Shaped[ArrayLike, "d k"] | Numbers,
    activation: ActivationLike = "relu",
) -> Float[Array, "k d"]:
    """Return the rows' directions, up to sign, within the span of orthonormal columns.

    They jointly diagonalise the second moment and the slices of the third or fourth. This is the
    tensor decomposition of Algorithm 7.

    Examples:
        >>> teacher, x = rr.Network([1, 1], [[1, 0], [0.6, 0.8]]), jax.random.normal(key, (4000, 2))
        >>> directions = rr.stages.find_directions(x, teacher(x), jnp.eye(2))
        >>> bool(abs(directions @ teacher.w.T).max(axis=0).min() > 0.98)
        True
    """
    data, _ = _scaled_data(x, y, activation)
    paper.check_moments(data.activation)
    return _find_directions(data, _shaped("span", span, data.x.shape[1], "k", like=data.y))


@compiled()
def _find_directions(data: NetworkData, span: jax.Array) -> jax.Array:
    return moments.find_directions(data, moments.remove_linear(data, data.y), span.T)[0]


def signs_and_norms(
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    directions: Shaped[ArrayLike, "k d"] | Numbers,
    activation: ActivationLike = "relu",
) -> Network:
    """Return the network whose rows lie along the `directions`, each with either sign.

    A homogeneous unit's side and size are found by regression. Another unit gets the length whose
    Hermite constants match the labels' along its direction, and then its v by regression.

    Examples:
        >>> x = jax.random.normal(key, (80, 2))
        >>> network = rr.stages.signs_and_norms(x, -3 * jax.nn.relu(-x[:, 0]), [[1, 0]])
        >>> int(network.v[0]), round(float(network.w[0, 0]), 3)
        (-1, -3.0)
    """
    data, scale = _scaled_data(x, y, activation)
    directions = _shaped("directions", directions, "k", data.x.shape[1], like=data.y)
    return replace(_signs_and_norms(data, directions, scale), activation=as_setting(activation))


@compiled()
def _signs_and_norms(data: NetworkData, directions: jax.Array, scale: jax.Array) -> Network:
    return scale_output(moments.signs_and_norms(data, unit_rows(directions))[0], scale)


def local_step(
    network: Network,
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    optimizer: optax.GradientTransformation | None = None,
    *,
    noisy: bool = False,
) -> Solution:
    """Refine a network by least squares, on any inputs. `norm` is the relative residual.

    Args:
        network: The start, with one output. A homogeneous unit keeps the sign of its v.
        x: Inputs.
        y: Labels.
        optimizer: Any of optax, with or without a line search. It sees half the mean squared error,
            on whitened inputs and labels of unit RMS, for up to 10,000 steps. The default is
            preconditioned conjugate gradients, or Levenberg-Marquardt for smooth units.
        noisy: Whether the default should go on while it gains one sample's squared error. It
            otherwise stops when six steps gain less than a tenth.

    Examples:
        >>> import optax
        >>> x, start = jax.random.normal(key, (80, 2)), rr.Network([1], [[1, 1]])
        >>> solution = rr.stages.local_step(start, x, jax.nn.relu(x[:, 0]), optax.lbfgs())
        >>> solution.params.w.shape, bool(solution.norm < 1e-4)
        ((1, 2), True)
    """
    data, scale, start, family = _local_problem(network, x, y, optimizer)
    preconditioner = family.preconditioner(data.x)
    data = replace(data, whitening=preconditioner.whitening)
    solution = pipeline.local_step(data, start, as_flag("noisy", noisy), optimizer, preconditioner)
    return solution._replace(params=scale_output(solution.params, scale))


def algorithm_7(
    key: jax.Array,
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    width: int,
    activation: ActivationLike = "relu",
) -> Network:
    """Return the estimate of Algorithm 7 as printed, for a homogeneous activation.

    Each of its four moments has a quarter of the samples, and is contracted with a random vector.

    Examples:
        >>> x = jax.random.normal(key, (4000, 4))
        >>> rr.stages.algorithm_7(key, x, rr.envs.teacher(key, 4, 2)(x), 2).w.shape
        (2, 4)
    """
    data, scale = _scaled_data(x, y, _homogeneous(activation))
    sizes = data.x.shape[1], _as_width(width, data)
    parts = paper.split_moments(data.x, data.y)
    network, _ = paper.algorithm_7(as_key(key), parts, *sizes, data.activation, data.y.dtype)
    return replace(scale_output(network, scale), activation=as_setting(activation))


def signs_and_norms_by_moments(
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    span: Shaped[ArrayLike, "d k"] | Numbers,
    factors: Shaped[ArrayLike, "k k"] | Numbers,
    alpha: Shaped[ArrayLike, " d"] | Numbers,
    activation: ActivationLike = "relu",
) -> Network:
    """Return the network of lines 21 to 34 of Algorithm 7, for a homogeneous activation.

    It solves two linear systems in the moments, each from half of the samples.

    Args:
        x: Inputs.
        y: Labels.
        span: An orthonormal basis of the rows' span.
        factors: The rows' directions in that basis, up to sign.
        alpha: The unit vector with which the higher moments are contracted.
        activation: As for `TwoLayer`.

    Examples:
        >>> x = jax.random.normal(key, (4000, 2))
        >>> y, span = -3 * jax.nn.relu(-x[:, 0]), jnp.eye(2, 1)
        >>> network = rr.stages.signs_and_norms_by_moments(x, y, span, [[1]], [0.6, 0.8])
        >>> int(network.v[0]), round(float(network.w[0, 0]))
        (-1, -3)
    """
    data, scale = _scaled_data(x, y, _homogeneous(activation))
    shaped, dim = partial(_shaped, like=data.y), data.x.shape[1]
    span, alpha = shaped("span", span, dim, "k"), shaped("alpha", alpha, dim)
    network = _by_moments(data, span, shaped("factors", factors, *span.shape[1:] * 2), alpha)
    return replace(scale_output(network, scale), activation=as_setting(activation))


@compiled()
def _by_moments(
    data: NetworkData, span: jax.Array, factors: jax.Array, alpha: jax.Array
) -> Network:
    first, second = paper.split_moments(data.x, data.y, 2)
    return paper.solve_signs_and_norms(first, second, span, factors, alpha, data.activation)


def algorithm_8(
    network: Network,
    x: Shaped[ArrayLike, "n d"] | Numbers,
    y: Shaped[ArrayLike, " n"] | Numbers,
    optimizer: optax.GradientTransformation | None = None,
) -> Solution:
    """Refine w by the gradient descent of Algorithm 8, with Polyak's step or an `optimizer`.

    The labels must be exact, and the activation homogeneous. `norm` is the relative residual.

    Examples:
        >>> x, start = jax.random.normal(key, (80, 2)), rr.Network([1], [[1, 1]])
        >>> bool(rr.stages.algorithm_8(start, x, jax.nn.relu(x[:, 0])).norm < 1e-4)
        True
    """
    data, scale, start, family = _local_problem(network, x, y, optimizer)
    _homogeneous(network.activation)
    if family.bias:
        raise ValueError("network must have no biases for Algorithm 8. Use local_step.")
    solution = paper.algorithm_8(data, start, optimizer)
    return solution._replace(params=scale_output(solution.params, scale))


def _scaled_data(
    x: Numbers, y: Numbers, activation: ActivationLike
) -> tuple[NetworkData, jax.Array]:
    """Check the samples, and return them with labels of unit RMS, and the labels' scale."""
    check_aligned(x=x, y=y)
    x = _shaped("x", x, "n", "d")
    y = _shaped("y", y, len(x), like=x)
    scale = nonzero(rms(y))
    return NetworkData(
        x, y / scale, already_white(x.shape[1], x.dtype), as_activation(activation)
    ), scale


def _local_problem(
    network: Network, x: Numbers, y: Numbers, optimizer: object
) -> tuple[NetworkData, jax.Array, Network, TwoLayer]:
    """Check a local step's arguments. Return the data, their scale, the start and its family."""
    if not isinstance(network, Network) or network.v.ndim != 1:
        raise TypeError(f"network must be one Network with one output, got {network!r}")
    if not isinstance(optimizer, optax.GradientTransformation | None):
        raise TypeError(
            f"optimizer must be one of optax, such as optax.adam(0.01), got {optimizer!r}"
        )
    x = _shaped("x", network.ordered_inputs(x), "n", network.w.shape[1])
    data, scale = _scaled_data(x, y, network.activation)
    family = TwoLayer(
        len(network.v), network.activation, network.b is not None or network.c is not None
    )
    return data, scale, scale_output(cast_floats(family.adopt(network), x.dtype), 1 / scale), family


def _shaped(
    name: str, value: object, *shape: int | str, like: jax.Array | None = None
) -> jax.Array:
    """Return floats of this shape, in which a letter stands for any length."""
    array = as_real(name, value)
    fits = (
        size == wanted or isinstance(wanted, str)
        for size, wanted in zip(array.shape, shape, strict=True)
    )
    if array.ndim != len(shape) or not all(fits) or 0 in array.shape:
        raise ValueError(
            f"{name} must have shape ({', '.join(map(str, shape))}), got {array.shape}"
        )
    return array if like is None else jnp.asarray(array, like.dtype)


def _as_width(width: int, data: NetworkData) -> int:
    if as_count("width", width) > data.x.shape[1]:
        raise ValueError(f"width must be at most d = {data.x.shape[1]}, got {width}")
    return int(width)


def _homogeneous(activation: ActivationLike) -> Activation:
    if not isinstance(found := as_activation(activation), Activation):
        raise ValueError(f"activation must be homogeneous, as ReLU is, got {found}")
    return found
