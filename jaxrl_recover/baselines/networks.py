"""ReLU networks fitted in the two usual ways: random features, and training with Adam."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.baselines.regression import MAX_FEATURES, ridge_regression
from jaxrl_recover.inputs import as_count, as_flag, check_choice, check_finite, check_positive
from jaxrl_recover.networks.maximize import maximize_network
from jaxrl_recover.networks.model import Network, scale_output
from jaxrl_recover.numerics.arrays import nonzero, rms, unit_rows
from jaxrl_recover.numerics.whitening import Whitening, whiten
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.storage.files import register


@dataclasses.dataclass(frozen=True)
class _ReluBaseline(abc.ABC):
    """Its models are `Network`s with any real v. They are not judged: the status is `UNREFINED`."""

    width: int
    bias: bool = False

    def __post_init__(self) -> None:
        vars(self).update(width=as_count("width", self.width), bias=as_flag("bias", self.bias))

    @property
    def homogeneity(self) -> int | None:
        return None if self.bias else 1

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Network:
        """The zero function, with random rows whose products with `x` have unit RMS."""
        whitening = whiten(x, affine=self.bias)
        return self._network(whitening, self._rows(key, whitening), jnp.zeros(self.width + 1))

    def fit(self, key: jax.Array, x: jax.Array, y: jax.Array, *, method: str, **_: Any) -> Estimate:
        check_choice(f"method for {self}", method, ("auto",))
        scale = nonzero(rms(y))
        return Estimate(scale_output(self._train(key, x, y / scale), scale), converged=None)

    def maximize(
        self, model: Network, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        return maximize_network(model, offset, slope, actions)

    @abc.abstractmethod
    def _train(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Network:
        """From labels of unit RMS."""

    def _rows(self, key: jax.Array, whitening: Whitening) -> jax.Array:
        rows = jax.random.normal(key, (self.width, whitening.size), whitening.scale.dtype)
        if self.bias:  # As large as the rest together, so that kinks spread over the data.
            rows = rows.at[:, -1].multiply((whitening.size - 1) ** 0.5)
        return unit_rows(rows)

    def _network(self, whitening: Whitening, rows: jax.Array, outer: jax.Array) -> Network:
        """`outer` holds v and then c."""
        return Network(outer[:-1], *whitening.to_raw(rows), outer[-1] if self.bias else None)


@dataclasses.dataclass(frozen=True)
class RandomFeatures(_ReluBaseline):
    """Ridge regression on `width` random ReLU units, with a cross-validated penalty.

    Attributes:
        width: The number of features, at most 10,000.
        bias: Whether units have random biases, and the model an offset.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width > MAX_FEATURES:
            raise ValueError(f"width must be at most {MAX_FEATURES:,}, got {self.width:,}")

    def dimension(self, d: int) -> int:
        """The number of coefficients, which d does not change."""
        return self.width + self.bias

    def _train(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Network:
        network = self.init(key, x, y)

        def features(rows: jax.Array) -> jax.Array:
            units = network.act(network.preactivations(rows))
            return jnp.pad(units, ((0, 0), (0, int(self.bias))), constant_values=1)

        outer = ridge_regression(features, x, y)
        return replace(network, v=outer[: self.width], c=outer[-1] if self.bias else None)


@dataclasses.dataclass(frozen=True)
class AdamNetwork(_ReluBaseline):
    """Both layers trained by Adam from a small random start, on whitened inputs.

    With `plan(..., labels="backup")` this is fitted Q-iteration.

    Attributes:
        width: The number of units. Up to 10 have an exact argmax.
        bias: Whether the network has biases and an offset.
        rate: The first learning rate, which falls to 0 along a cosine.
        steps: The number of updates.
        batch_size: Samples an update, drawn with replacement. If there are fewer, it uses all.
        decay: The weight of half the parameters' squared norm, beside half the mean squared error.
    """

    rate: float = 0.02
    steps: int = 2000
    batch_size: int = 256
    decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rate", "decay") if self.decay != 0 else ("rate",):
            check_positive(name, getattr(self, name))
            check_finite(name, getattr(self, name))
        counts = {name: as_count(name, getattr(self, name)) for name in ("steps", "batch_size")}
        vars(self).update(counts, rate=float(self.rate), decay=float(self.decay))

    def dimension(self, d: int) -> int:
        """The number of independent parameters on inputs of length d."""
        return self.width * (as_count("d", d) + self.bias) + self.bias

    def _train(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Network:
        row_key, batch_key = jax.random.split(key)
        whitening = whiten(x, affine=self.bias)
        optimizer = optax.chain(
            optax.add_decayed_weights(self.decay),
            optax.adam(optax.cosine_decay_schedule(self.rate, self.steps)),
        )

        def loss(params: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
            drawn = jax.random.randint(key, (self.batch_size,), 0, len(y))
            at = drawn if len(y) > self.batch_size else slice(None)
            return jnp.mean((self._network(whitening, *params)(x[at]) - y[at]) ** 2) / 2

        def update(index: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            params, moments = state
            gradient = jax.grad(loss)(params, jax.random.fold_in(batch_key, index))
            change, moments = optimizer.update(gradient, moments, params)
            return optax.apply_updates(params, change), moments

        signs = jnp.resize(jnp.array([1, -1], y.dtype), (self.width,))
        start = 0.1 * self._rows(row_key, whitening), 0.1 * jnp.append(signs, 0)
        params, _ = jax.lax.fori_loop(0, self.steps, update, (start, optimizer.init(start)))
        return self._network(whitening, *params)


register(RandomFeatures, "rr.baselines.RandomFeatures")
register(AdamNetwork, "rr.baselines.AdamNetwork")
