"""`TwoLayer`: the family of two-layer networks, as `recover` and `plan` see it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.extraction.oracle import Oracle, clip_lengths
from jaxrl_recover.extraction.subspace import Structure, extract_by_core, extract_by_sampling
from jaxrl_recover.inputs import as_count, as_flag
from jaxrl_recover.networks.activations import (
    Activation,
    ActivationLike,
    Smooth,
    as_activation,
    as_setting,
    is_user_function,
)
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.dense import MAX_WIDTH, check_dense_size, fit_dense
from jaxrl_recover.networks.hessians import extract_by_hessians
from jaxrl_recover.networks.identifiability import from_kinks, has_spare_unit, is_ambiguous
from jaxrl_recover.networks.maximize import maximize_network
from jaxrl_recover.networks.methods import fit_auto, fit_by_moments, fit_tensor
from jaxrl_recover.networks.model import (
    DeepNetwork,
    Network,
    add_offset,
    count_outputs,
    padded_parts,
    scale_output,
)
from jaxrl_recover.networks.paper import check_moments
from jaxrl_recover.networks.preconditioners import GaussNewton, Kronecker, NetworkPreconditioner
from jaxrl_recover.networks.student import Architecture
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.rank_ones import most_rank_ones
from jaxrl_recover.numerics.tensor import power_sum_dimension
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.search import check_search_size
from jaxrl_recover.storage.files import register

# For each attempt. A kink that inputs of the oracle's scale rarely cross shows from further out.
_QUERY_WIDTHS = (4, 16, 1, 8)
# If a radius allows less than this width, such a kink can matter and still go unseen.
_SAFE_WIDTH = 3
# A kink further than this many deviations from the origin is left on its usual side.
_REACH = 3.0
# Keeps nearly parallel units from sending a point far away.
_RIDGE = 1e-3

_POINTS_PER_KINK = 4
# A kink further than this many deviations from the inputs' mean affects no prediction.
_KINK_REACH = 6.0
_FEW_UNITS = 4  # The search by moments finds so many, even among fewer inputs.
_MANY_WEIGHTS = 4000  # In the dense search's student.
_MANY_INPUTS_PER_UNIT = 8
_MOST_FOR_GAUSS_NEWTON = 1500  # Parameters.


def network_structure(
    width: int, activation: Activation | Smooth, bias: bool, oracle: Oracle, attempt: int
) -> Structure:
    """Return what `extract` may assume of such a network, and how widely it should query."""
    structure = Structure(width, _substitute, _apart_from_kinks if activation.kinks else None)
    if not (activation.kinks and (bias or any(activation.kinks))):
        return structure
    if oracle.typical_length(np.inf) < _SAFE_WIDTH * oracle.typical_length():
        structure = structure._replace(is_complete=_every_kink_is_crossed)
    return structure._replace(width=_QUERY_WIDTHS[attempt])


def _substitute(network: Network, matrix: jax.Array) -> Network:
    return replace(network, w=jnp.matmul(network.w, matrix, precision="highest"))


def _every_kink_is_crossed(network: Network, points: np.ndarray) -> bool:
    z = np.asarray(from_kinks(network, jnp.asarray(points, network.w.dtype)))
    return bool(np.all((z.min(axis=0) < 0) & (z.max(axis=0) > 0)))


def _apart_from_kinks(
    network: Network, points: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return query points no longer than `limit`, and each one's distance from the nearest kink.

    They are the random `points`, the centres of their cells, and the points at which just one
    unit is on. Distances are in deviations of `points`, and count up to 1.
    """
    w = np.tile(np.asarray(network.w, float), (len(network.act.kinks), 1))
    biases = np.asarray(from_kinks(network, jnp.zeros_like(network.w[:1]))[0], float)
    lengths = np.linalg.norm(w, axis=1)
    live, deviation = lengths > 0, np.sqrt(np.mean(points**2))
    normals, offsets = w[live] / lengths[live, None], biases[live] / lengths[live]

    near = np.abs(offsets) < _REACH * deviation
    rows, identity = normals[near], np.eye(near.sum())
    signs = np.vstack([2 * identity - 1, np.sign(points @ rows.T + offsets[near])])
    inverse = np.linalg.solve(rows @ rows.T + _RIDGE * identity, rows)
    centres = clip_lengths((deviation * signs - offsets[near]) @ inverse, limit)
    candidates = np.vstack([centres, points])
    return candidates, np.min(np.abs(candidates @ normals.T + offsets) / deviation, 1, initial=1)


def beside_kinks(model: Network | DeepNetwork, x: Float[Array, "n d"]) -> Float[Array, "m d"]:
    """Return points just either side of each kink, where two nearly parallel units differ."""
    z, rows = from_kinks(model, x), jnp.tile(model.w, (len(model.act.kinks), 1))
    spread = rms(z - z.mean(axis=0), axis=0)
    in_reach = jnp.abs(z.mean(axis=0)) < _KINK_REACH * spread
    # Moving along this row changes the unit by one, and each input in its own scale.
    scales = rms(x - x.mean(axis=0), axis=0)
    moves = rows * scales / nonzero(spread)[:, None]
    moves = moves * scales / nonzero(jnp.sum(moves**2, axis=1) * spread)[:, None]
    margin = jnp.finfo(x.dtype).eps ** 0.5 * jnp.array([1, -1], x.dtype)[:, None, None]
    shifts = jnp.where(in_reach, margin * spread - z[:_POINTS_PER_KINK], 0)
    return (x[:_POINTS_PER_KINK, None] + shifts[..., None] * moves).reshape(-1, x.shape[1])


def keep_activation(family: Any) -> None:
    """Replace a family's activation by its setting, and note a function to read again later."""
    if is_user_function(family.activation):
        vars(family)["_functions"] = {"activation": family.activation}
    vars(family)["activation"] = as_setting(family.activation)


def refuse_moments(method: str, *needs: tuple[bool, str]) -> None:
    """Raise `ValueError` for a moment method, with the first of its needs that is not met."""
    for broken, cause in needs:
        if broken and method != "auto":
            raise ValueError(f'method={method!r} needs {cause}. Use method="auto".')


@dataclasses.dataclass(frozen=True)
class TwoLayer:
    """Networks v . act(w x), or v . act(w x + b) + c with `bias`.

    Attributes:
        width: The number of units, k. Those not needed come back as zero rows.
        activation: Homogeneous ones are "relu", "squared_relu", "abs", `leaky_relu(slope)` and
            `monomial(p)`. With one output, their v is +1 or -1. Smooth ones are "tanh", "sigmoid",
            "softplus", "silu", "gelu" (the tanh form, as in JAX and Flax) and "gelu_exact".
            Any elementwise JAX function may be given. One that equals any of those, such as
            `jax.nn.relu`, becomes it, and another has free v and is saved by `register`.
        bias: Whether the network has biases b and an offset c.
        outputs: m, for labels (n, m) and a v of (k, m). None is for labels (n,).

    Examples:
        >>> rr.TwoLayer(3).dimension(10), rr.TwoLayer(3, "tanh", bias=True).dimension(10)
        (30, 37)

    References:
        Zhong, Song, Jain, Bartlett and Dhillon, "Recovery Guarantees for One-hidden-layer Neural
        Networks" (2017).
    """

    width: int
    activation: ActivationLike = "relu"
    bias: bool = False
    outputs: int | None = None

    def __post_init__(self) -> None:
        keep_activation(self)
        vars(self).update(width=as_count("width", self.width), bias=as_flag("bias", self.bias))
        if self.outputs is not None:
            vars(self)["outputs"] = as_count("outputs", self.outputs)

    def __repr__(self) -> str:
        """Return the text by which checkpoints know a family. It shows `outputs` only if set."""
        shown = "width", "activation", "bias", *(["outputs"] if self.outputs else [])
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__qualname__}({settings})"

    staged: ClassVar[bool] = True

    @property
    def act(self) -> Any:
        return as_activation(self.activation)

    @property
    def _is_signed(self) -> bool:
        return isinstance(self.act, Activation) and self.outputs is None

    @property
    def _architecture(self) -> Architecture:
        return Architecture((self.width,), self.activation, self.bias)

    @property
    def reads_chunks(self) -> bool:
        return self._is_signed

    @property
    def ill_conditioned(self) -> bool:
        return not (self._is_signed or self.act.kinked_part)

    @property
    def homogeneity(self) -> int | None:
        return None if self.bias else self.act.degree

    @property
    def add_constant(self) -> Callable[[Network, jax.Array], Network] | None:
        return add_offset if self.bias else None

    def _is_dense(self, d: int) -> bool:
        """Return whether the dense search is the one for this shape."""
        few_weights = self._architecture.hidden_weights(d) <= _MANY_WEIGHTS
        wide = self.width > max(d, _FEW_UNITS) and few_weights
        return not self._is_signed or (wide and self.act.degree == 1 and self.width <= MAX_WIDTH)

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters on inputs of length d."""
        d, outputs = as_count("d", d), self.outputs or 1
        size, act = d + self.bias, self.act
        if isinstance(act, Smooth) or outputs > 1:
            return self.width * (size + outputs - isinstance(act, Activation)) + self.bias * outputs
        count = self.width * size + self.bias
        if act.kinked_part:
            return min(count, 1 if act.parity else 2) if size == 1 else count
        if act.degree == 2:
            rank = min(self.width, d)
            return rank * size - math.comb(rank, 2) + self.bias
        count = power_sum_dimension(size, act.degree, self.width) + self.bias
        return min(count, math.comb(size + act.degree - 1, act.degree))

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Return enough samples for an exact recovery of a reasonably conditioned network."""
        if method in ("paper", "moments"):
            return 10_000 * self.dimension(d)
        if not self._is_signed:
            return (30 if self.width > d else 10) * self.dimension(d) // (self.outputs or 1) + 200
        # The pipeline alone has no search to fall back on.
        return (3 if method == "auto" else 5) * (self.act.degree + 1) * self.dimension(d) + 200

    def init(
        self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n *outputs"]
    ) -> Network:
        """Return a random network of about the labels' scale."""
        self._check_size(x)
        whitening = whiten(x, affine=self.bias)
        shape = (self.width, whitening.size)
        w, b = whitening.to_raw(jax.random.normal(key, shape, x.dtype) / math.prod(shape) ** 0.5)
        v = jnp.where(jnp.arange(self.width) % 2, -1, 1)
        network = Network(v, w, b, jnp.zeros(()) if self.bias else None, self.activation)
        if self.outputs is not None:
            v = jnp.cos(jnp.outer(jnp.arange(self.width), jnp.arange(1, self.outputs + 1)))
            c = jnp.zeros(self.outputs, x.dtype) if self.bias else None
            network = replace(network, v=v.astype(x.dtype), c=c)
        return scale_output(network, nonzero(rms(y)))

    def _check_size(self, x: jax.Array) -> None:
        check_search_size("units", self.width, x)
        if not self._is_signed:
            check_dense_size(self._architecture, x, self.outputs or 1)

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n *outputs"],
        *,
        noisy: bool,
        method: str,
        tolerance: jax.Array,
        search_rounds: int | None = None,
        preconditioner: Preconditioner | None = None,
        warm_start: Network | None = None,
        quick: jax.Array | None = None,
        start: Network | None = None,
        optimizer: optax.GradientTransformation | None = None,
    ) -> Estimate:
        check_search_size("units", self.width, x if method in ("auto", "tensor") else None)
        self._check_method(method, *x.shape)
        if method == "auto" and self._is_dense(x.shape[1]) and not isinstance(x, Chunks):
            return fit_dense(key, self._architecture, x, y, noisy, tolerance, search_rounds)
        # The stages know an activation by what it is, and not by the name that it was given.
        warm_start, start = (
            model and replace(model, activation=self.act) for model in (warm_start, start)
        )
        if method in ("paper", "moments"):
            arguments = self.width, self.act, method, noisy, start, optimizer
            estimate = fit_by_moments(key, x, y, *arguments)
        else:
            if not isinstance(preconditioner, NetworkPreconditioner) or len(x) <= self.dimension(
                x.shape[1]
            ):
                preconditioner = Kronecker(whiten(x, affine=self.bias), x)
            data = NetworkData(x, y, preconditioner.whitening, self.act)
            shared = key, data, self.width, noisy, tolerance, preconditioner, search_rounds
            if method == "auto":
                estimate = fit_auto(*shared, warm_start, quick)
            else:
                estimate = fit_tensor(*shared, warm_start, start, optimizer)
        return estimate._replace(model=replace(estimate.model, activation=self.activation))

    def _check_method(self, method: str, count: int, dim: int) -> None:
        unrefined = method != "tensor"
        refuse_moments(
            method,
            (self.outputs is not None, "one output"),
            (unrefined and not self._is_signed, 'a homogeneous activation, unlike "tensor"'),
            (unrefined and self.bias, "bias=False, since biases change the moments"),
            (self.width > dim, f"a width of at most d = {dim}, got {self.width}"),
            (count < 4, f"at least 4 samples, got {count}"),
        )
        if method != "auto":
            check_moments(self.act)

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        check_search_size("units", self.width)
        structure = network_structure(self.width, self.act, self.bias, oracle, attempt)
        if self.outputs is not None:
            return extract_by_sampling(key, self, oracle, attempt, structure)
        odd = (
            isinstance(self.act, Smooth)
            and self.act.mirror is not None
            and self.act.mirror.sign < 0
        )
        large = self._architecture.hidden_weights(oracle.dim) > _MANY_WEIGHTS
        if odd and large and oracle.dim <= 2 * self.width <= most_rank_ones(oracle.dim):
            return extract_by_hessians(key, self._architecture, oracle, attempt)
        return extract_by_core(key, self, oracle, attempt, structure)

    def adopt(self, model: Network) -> Network:
        """Return the same function in this family, with zeros for the units that it lacks."""
        if not isinstance(model, Network):
            raise TypeError(f"start must be a Network, got {type(model).__name__}")
        check_search_size("units", self.width)
        has_bias = model.b is not None or model.c is not None
        if (
            model.act != self.act
            or model.w.ndim != 2
            or len(model.w) > self.width
            or has_bias > self.bias
            or count_outputs(model) != (self.outputs or 1)
        ):
            raise ValueError(
                f"start must fit within {self}, but has w of shape {model.w.shape}, "
                f"v of shape {model.v.shape}, activation {model.act} and bias={has_bias}"
            )
        outputs = () if self.outputs is None else (self.outputs,)
        v, rows, c = padded_parts(replace(model, v=model.v.reshape(-1, *outputs)), self.width)
        b, offset = (rows[:, -1], c.reshape(outputs)) if self.bias else (None, None)
        return replace(model, v=v, w=rows[:, :-1], b=b, c=offset, activation=self.activation)

    def preconditioner(self, x: Float[Array, "n d"]) -> NetworkPreconditioner:
        # Too few rows to fit by, as the verdict's fresh inputs are, need no accurate solve.
        size = self.dimension(x.shape[1])
        whole = self.ill_conditioned and size <= _MOST_FOR_GAUSS_NEWTON
        whitening = whiten(x, affine=self.bias, rough=len(x) <= size)
        return GaussNewton(whitening, x) if whole else Kronecker(whitening, x)

    def stress_points(self, model: Network, x: Float[Array, "n d"]) -> Float[Array, "m d"]:
        return beside_kinks(model, x) if self.act.kinks else x[:0]

    def has_redundancy(self, model: Network, x: Float[Array, "n d"]) -> Bool[Array, ""]:
        return has_spare_unit(model, x) if self.act.kinks else jnp.bool_(False)

    def is_ambiguous(
        self,
        key: jax.Array,
        model: Network,
        x: Float[Array, "n d"],
        fresh: Float[Array, "m d"],
        needed: Bool[Array, ""],
    ) -> Bool[Array, ""]:
        return is_ambiguous(key, model, x, fresh, needed) if self.act.kinks else needed

    def maximize(
        self,
        model: Network,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        return maximize_network(model, offset, slope, actions)

    def core(self, model: Network) -> tuple[jax.Array, Network] | None:
        width, dim = model.w.shape
        inner = replace(model, w=jnp.eye(width, dtype=model.w.dtype))
        return (model.w, inner) if dim >= _MANY_INPUTS_PER_UNIT * width else None

    def parameter_error(self, model: Network, reference: Network) -> jax.Array:
        return model.parameter_error(reference)


register(TwoLayer, "rr.TwoLayer")
