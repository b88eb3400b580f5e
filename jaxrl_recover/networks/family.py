"""`TwoLayer`: the family of two-layer networks, as `recover` and `plan` see it."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.actions import ActionSet
from jaxrl_recover.inputs import as_count, as_flag
from jaxrl_recover.networks.activations import Activation, as_activation
from jaxrl_recover.networks.auto import fit_auto
from jaxrl_recover.networks.curvature import precondition_network
from jaxrl_recover.networks.maximize import maximize_network
from jaxrl_recover.networks.model import Network, padded_parts, scale_output
from jaxrl_recover.networks.moments import moment_estimate
from jaxrl_recover.networks.paper import algorithm_7, algorithm_8, split_moments
from jaxrl_recover.networks.queries import network_structure
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.waring import power_sum_dimension
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.recovery.core import extract_by_core
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.recovery.oracle import Oracle
from jaxrl_recover.storage import register
from jaxrl_recover.tracing import replace

_POINTS_PER_KINK = 4
# A kink further than this many deviations from the inputs' mean affects no prediction.
_KINK_REACH = 6.0


@dataclasses.dataclass(frozen=True)
class TwoLayer:
    """Networks v . act(w x), or v . act(w x + b) + c with `bias`, with v in {-1, +1}^width.

    Attributes:
        width: The number of units, k. Units that the data do not need come back as zero rows.
        activation: "relu", "squared_relu", "abs", `leaky_relu(slope)` or `monomial(p)`.
        bias: Whether the network has biases b and an offset c.
    """

    width: int
    activation: str | Activation = "relu"
    bias: bool = False

    def __post_init__(self) -> None:
        as_activation(self.activation)
        vars(self).update(width=as_count("width", self.width), bias=as_flag("bias", self.bias))

    reads_chunks: ClassVar[bool] = True

    @property
    def act(self) -> Activation:
        return as_activation(self.activation)

    @property
    def homogeneity(self) -> int | None:
        return None if self.bias else self.act.degree

    def dimension(self, d: int) -> int:
        """The number of independent parameters on inputs of length d."""
        d = as_count("d", d)
        size, act = d + self.bias, self.act
        count = self.width * size + self.bias
        if act.kinked_part:
            return min(count, 1 if act.parity else 2) if size == 1 else count
        if act.degree == 2:
            rank = min(self.width, d)
            return rank * size - math.comb(rank, 2) + self.bias
        count = power_sum_dimension(size, act.degree, self.width) + self.bias
        return min(count, math.comb(size + act.degree - 1, act.degree))

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Enough samples for an exact recovery of a reasonably conditioned network."""
        if method == "auto":
            return 3 * (self.act.degree + 1) * self.dimension(d) + 200
        return 10_000 * self.dimension(d)

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Network:
        """A random network of about the labels' scale."""
        whitening = whiten(x, affine=self.bias)
        shape = (self.width, whitening.size)
        w, b = whitening.to_raw(jax.random.normal(key, shape, x.dtype) / math.prod(shape) ** 0.5)
        v = jnp.where(jnp.arange(self.width) % 2, -1, 1)
        network = Network(v, w, b, jnp.zeros(()) if self.bias else None, self.activation)
        return scale_output(network, nonzero(rms(y)))

    def fit(
        self,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array,
        *,
        noisy: bool,
        method: str,
        tolerance: jax.Array,
        search_rounds: int | None = None,
    ) -> Estimate:
        if method == "auto":
            shape = self.width, self.act, self.bias
            estimate = fit_auto(key, x, y, *shape, noisy, tolerance, search_rounds)
        else:
            estimate = self._fit_by_moments(key, x, y, noisy, method)
        return estimate._replace(model=replace(estimate.model, activation=self.activation))

    def _fit_by_moments(
        self, key: jax.Array, x: jax.Array, y: jax.Array, noisy: bool, method: str
    ) -> Estimate:
        count, dim = x.shape
        for broken, cause in (
            (self.bias, "bias=False, since biases change the moments"),
            (self.width > dim, f"a width of at most d = {dim}, got {self.width}"),
            (count < 4, f"at least 4 samples, got {count}"),
        ):
            if broken:
                raise ValueError(f'method={method!r} needs {cause}. Use method="auto".')
        scale = nonzero(rms(y))
        if method == "moments":
            network = moment_estimate(key, x, y / scale, self.width, self.act)
        else:
            moments = split_moments(x, y / scale)
            network = algorithm_7(key, moments, dim, self.width, self.act, y.dtype)
        network = scale_output(network, scale)
        if method == "paper" and not noisy:
            return algorithm_8(network, x, y)
        return Estimate(network, converged=None)

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        structure = network_structure(self.width, self.act, self.bias, oracle, attempt)
        return extract_by_core(key, self, oracle, attempt, structure)

    def adopt(self, model: Network) -> Network:
        """The same function as a member of this family: v of +1 or -1, and zeros for the rest."""
        if not isinstance(model, Network):
            raise TypeError(f"start must be a Network, got {type(model).__name__}")
        has_bias = model.b is not None or model.c is not None
        if (
            model.act != self.act
            or model.w.ndim != 2
            or len(model.w) > self.width
            or has_bias > self.bias
        ):
            raise ValueError(
                f"start must fit within {self}, but has w of shape {model.w.shape}, "
                f"activation {model.act} and bias={has_bias}"
            )
        v, rows, c = padded_parts(model, self.width)
        b, offset = (rows[:, -1], c) if self.bias else (None, None)
        return Network(v, rows[:, :-1], b, offset, self.activation)

    def preconditioner(self, x: jax.Array) -> Preconditioner:
        # Too few rows to fit by, as the verdict's fresh inputs are, need no accurate solve.
        rough = len(x) <= self.dimension(x.shape[1])
        return Partial(precondition_network, whiten(x, affine=self.bias, rough=rough), x)

    def stress_points(self, model: Network, x: jax.Array) -> jax.Array:
        """Points just either side of each kink, where two nearly parallel units differ."""
        z = model.preactivations(x)
        spread = rms(z - z.mean(axis=0), axis=0)
        in_reach = jnp.abs(z.mean(axis=0)) < _KINK_REACH * spread
        # Moving along this row changes the unit by one, and each input in its own scale.
        scales = rms(x - x.mean(axis=0), axis=0)
        moves = model.w * scales / nonzero(spread)[:, None]
        moves = moves * scales / nonzero(jnp.sum(moves**2, axis=1) * spread)[:, None]
        margin = jnp.finfo(x.dtype).eps ** 0.5 * jnp.array([1, -1], x.dtype)[:, None, None]
        shifts = jnp.where(in_reach, margin * spread - z[:_POINTS_PER_KINK], 0)
        return (x[:_POINTS_PER_KINK, None] + shifts[..., None] * moves).reshape(-1, x.shape[1])

    def maximize(
        self, model: Network, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        return maximize_network(model, offset, slope, actions)

    def parameter_error(self, model: Network, reference: Network) -> jax.Array:
        return model.parameter_error(reference)


register(TwoLayer, "rr.TwoLayer")
