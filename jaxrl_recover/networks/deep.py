"""`Deep`: the family of networks with two hidden layers."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import replace
from jaxrl_recover.inputs import as_count
from jaxrl_recover.networks.activations import ActivationLike, as_activation
from jaxrl_recover.networks.dense import check_dense_size, fit_dense
from jaxrl_recover.networks.family import TwoLayer, beside_kinks, keep_activation, refuse_moments
from jaxrl_recover.networks.identifiability import has_spare_unit
from jaxrl_recover.networks.model import DeepNetwork, add_offset
from jaxrl_recover.networks.preconditioners import GaussNewton
from jaxrl_recover.networks.student import Architecture
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.storage.files import register


@dataclasses.dataclass(frozen=True)
class Deep:
    """Networks v . act(w2 act(w1 x + b1) + b2) + c. Its models are `DeepNetwork`s.

    Attributes:
        widths: The units of the two hidden layers. Those not needed come back as zeros.
        activation: A smooth one as for `TwoLayer`, or "relu", "abs" or `leaky_relu(slope)`.
        outputs: m, for labels (n, m). None is for labels (n,).

    Examples:
        >>> rr.Deep((8, 4)).dimension(3)  # 8 * 4 + 4 * 9 + 5
        73
    """

    widths: Sequence[int]
    activation: ActivationLike = "tanh"
    outputs: int | None = None

    staged: ClassVar[bool] = True
    ill_conditioned: ClassVar[bool] = True

    def __post_init__(self) -> None:
        widths = tuple(self.widths) if isinstance(self.widths, Iterable) else (self.widths,)
        if len(widths) != 2:
            raise ValueError(
                f"widths must be those of two hidden layers, got {self.widths!r}. "
                "For one, use TwoLayer(width, activation, bias=True)."
            )
        keep_activation(self)
        if as_activation(self.activation).degree not in (None, 1):
            raise ValueError(
                f"activation must be smooth or piecewise linear, got {self.activation!r}. "
                "For a polynomial, use Polynomial or Ridge."
            )
        vars(self)["widths"] = tuple(as_count("widths", width) for width in widths)
        vars(self)["outputs"] = self._top.outputs

    @property
    def _top(self) -> TwoLayer:
        return TwoLayer(self.widths[1], self.activation, True, self.outputs)

    @property
    def _architecture(self) -> Architecture:
        return Architecture(tuple(self.widths), self.activation, True)

    def add_constant(self, model: DeepNetwork, constant: jax.Array) -> DeepNetwork:
        return replace(model, top=add_offset(model.top, constant))

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters on inputs of length d."""
        scalable = self._top.act.degree is not None
        return self.widths[0] * (as_count("d", d) + 1 - scalable) + self._top.dimension(
            self.widths[0]
        )

    def default_samples(self, d: int, method: str = "auto") -> int:
        return 40 * self.dimension(d) // (self.outputs or 1) + 200

    def init(
        self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n *outputs"]
    ) -> DeepNetwork:
        """Return a random network of about the labels' scale."""
        check_dense_size(self._architecture, x, self.outputs or 1)
        first_key, top_key = jax.random.split(key)
        whitening = whiten(x, affine=True)
        rows = jax.random.normal(first_key, (self.widths[0], whitening.size), x.dtype)
        w, b = whitening.to_raw(rows / whitening.size**0.5)
        assert b is not None
        return DeepNetwork(w, b, self._top.init(top_key, self._top.act(x @ w.T + b), y))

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
    ) -> Estimate:
        refuse_moments(method, (True, "one hidden layer"))
        return fit_dense(key, self._architecture, x, y, noisy, tolerance, search_rounds)

    def adopt(self, model: DeepNetwork) -> DeepNetwork:
        """Return the same function in this family, with zeros for the units that it lacks."""
        if not isinstance(model, DeepNetwork):
            raise TypeError(f"start must be a DeepNetwork, got {type(model).__name__}")
        missing = max(self.widths[0] - len(model.w), 0)
        top = self._top.adopt(replace(model.top, w=jnp.pad(model.top.w, ((0, 0), (0, missing)))))
        return DeepNetwork(
            jnp.pad(model.w, ((0, missing), (0, 0))), jnp.pad(model.b, (0, missing)), top
        )

    def preconditioner(self, x: jax.Array) -> Preconditioner:
        check_dense_size(self._architecture, x, 1)
        return GaussNewton(whiten(x, affine=True), x)

    def stress_points(self, model: DeepNetwork, x: Float[Array, "n d"]) -> Float[Array, "m d"]:
        return beside_kinks(model, x) if model.act.kinks else x[:0]

    def has_redundancy(self, model: DeepNetwork, x: Float[Array, "n d"]) -> Bool[Array, ""]:
        """Return whether a kinked unit is spare. It could hide in too many places to try."""
        if not model.act.kinks:
            return jnp.bool_(False)
        hidden = model.act(model.preactivations(x))
        return has_spare_unit(model, x) | has_spare_unit(model.top, hidden)


register(Deep, "rr.Deep")
