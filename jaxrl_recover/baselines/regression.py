"""The usual regressions, as families: on all monomials, on random ReLU features, and by Adam."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxrl_recover._jax import PyTree, replace
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.inputs import as_count, as_flag, check_choice, check_memory, check_positive
from jaxrl_recover.networks.maximize import maximize_network
from jaxrl_recover.networks.model import Network, add_offset, scale_output
from jaxrl_recover.numerics.adam import adam
from jaxrl_recover.numerics.arrays import nonzero, rms, unit_rows, zeros_like_result
from jaxrl_recover.numerics.whitening import Whitening, whiten
from jaxrl_recover.polynomials.dense import Polynomial
from jaxrl_recover.polynomials.forms import monomials
from jaxrl_recover.recovery.family import Estimate, Maximum
from jaxrl_recover.storage.files import register

_Features = Callable[[Float[Array, "m d"]], Float[Array, "m size"]]
"""A map from inputs to features, each of about unit RMS."""

_MAX_FEATURES = 10_000  # The solver holds a few square matrices of this size, 0.8 GB each.


@dataclasses.dataclass(frozen=True)
class RidgeSettings:
    """How `ridge_regression` chooses its penalty and bounds its memory."""

    penalties: int = 48  # How many are tried.
    block_entries: int = 2**22  # How many features are held at a time.


_DEFAULTS = RidgeSettings()


@dataclasses.dataclass(frozen=True)
class Lifted(Polynomial):
    """`Polynomial`, fitted by ridge regression and not judged: its status is `UNREFINED`.

    It is exact for a polynomial of its degree, from a few more labels than it has coefficients.
    For a network it is the polynomial stand-in of Huang et al. (Table 1), for any number of labels.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> bool(rr.recover(key, rr.baselines.Lifted(1), x, x[:, 0]).residual < 1e-3)
        True

    References:
        Huang et al. (2021), Table 1.
    """

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n"],
        *,
        method: str,
        **_: object,
    ) -> Estimate:
        """Regress the labels on all monomials, with a cross-validated penalty."""
        check_choice(f"method for {self}", method, ("auto",))
        model = self.init(key, x, y)
        x = x if model.origin is None else x - model.origin
        scale = nonzero(rms(x, axis=0))

        def lift(x: jax.Array) -> jax.Array:
            return monomials(x, self.degree, self.homogeneous)

        coefficients = ridge_regression(lambda rows: lift(rows / scale), x, y) / lift(scale)
        return Estimate(model.with_free_parameters(coefficients), converged=None)


@dataclasses.dataclass(frozen=True)
class _ReluBaseline(abc.ABC):
    """A family of `Network`s with any real v, whose fits have the status `UNREFINED`."""

    width: int
    bias: bool = False

    def __post_init__(self) -> None:
        vars(self).update(width=as_count("width", self.width), bias=as_flag("bias", self.bias))

    @property
    def homogeneity(self) -> int | None:
        return None if self.bias else 1

    @property
    def add_constant(self) -> Callable[[Network, jax.Array], Network] | None:
        return add_offset if self.bias else None

    def init(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]) -> Network:
        """Return the zero function, with random rows whose products with `x` have unit RMS."""
        whitening = whiten(x, affine=self.bias)
        return self._network(
            whitening, self._rows(key, whitening), jnp.zeros(self.width + 1, x.dtype)
        )

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n"],
        *,
        method: str,
        **_: object,
    ) -> Estimate:
        check_choice(f"method for {self}", method, ("auto",))
        scale = nonzero(rms(y))
        return Estimate(scale_output(self._train(key, x, y / scale), scale), converged=None)

    def maximize(
        self,
        model: Network,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        return maximize_network(model, offset, slope, actions)

    @abc.abstractmethod
    def _train(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]) -> Network:
        """Return a network that fits labels of unit RMS."""

    def _rows(self, key: jax.Array, whitening: Whitening) -> Float[Array, "width size"]:
        """Draw a random unit row for each unit, on whitened inputs."""
        rows = jax.random.normal(key, (self.width, whitening.size), whitening.scale.dtype)
        if self.bias:  # As large as the rest together, so that kinks spread over the data.
            rows = rows.at[:, -1].multiply((whitening.size - 1) ** 0.5)
        return unit_rows(rows)

    def _network(
        self,
        whitening: Whitening,
        rows: Float[Array, "width size"],
        outer: Float[Array, " width+1"],
    ) -> Network:
        """Return the network with these whitened rows. `outer` holds v and then c."""
        return Network(outer[:-1], *whitening.to_raw(rows), outer[-1] if self.bias else None)


@dataclasses.dataclass(frozen=True)
class RandomFeatures(_ReluBaseline):
    """Ridge regression on `width` random ReLU units, with a cross-validated penalty.

    Attributes:
        width: The number of features, at most 10,000.
        bias: Whether units have random biases, and the model an offset.

    Examples:
        >>> teacher, x = rr.envs.teacher(key, 4, 2), jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.baselines.RandomFeatures(40), x, teacher(x))
        >>> fit.model.w.shape, bool(fit.residual < 0.5)
        ((40, 4), True)

    References:
        Rahimi and Recht, "Random Features for Large-Scale Kernel Machines" (2007).
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width > _MAX_FEATURES:
            raise ValueError(f"width must be at most {_MAX_FEATURES:,}, got {self.width:,}")

    def dimension(self, d: int) -> int:
        """Return the number of coefficients, which d does not change."""
        return self.width + self.bias

    def _train(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]) -> Network:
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

    Examples:
        >>> teacher, x = rr.envs.teacher(key, 4, 2), jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.baselines.AdamNetwork(6), x, teacher(x))
        >>> fit.model.w.shape, bool(fit.residual < 0.1)
        ((6, 4), True)

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).
    """

    rate: float = 0.02
    steps: int = 2000
    batch_size: int = 256
    decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("rate", "decay") if self.decay != 0 else ("rate",):
            check_positive(name, getattr(self, name), finite=True)
        counts = {name: as_count(name, getattr(self, name)) for name in ("steps", "batch_size")}
        vars(self).update(counts, rate=float(self.rate), decay=float(self.decay))

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters on inputs of length d."""
        return self.width * (as_count("d", d) + self.bias) + self.bias

    def _train(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n"]) -> Network:
        # Its predictions on all samples, and the rows with their gradient and two moments.
        needed = self.width * (len(x) + 4 * x.shape[1]) * x.dtype.itemsize
        check_memory(f"{self} on {len(x):,} samples", needed, "Use fewer units or samples.")
        row_key, batch_key = jax.random.split(key)
        whitening = whiten(x, affine=self.bias)
        schedule = optax.cosine_decay_schedule(self.rate, self.steps)
        optimizer = optax.chain(
            optax.add_decayed_weights(self.decay),
            adam(schedule),
        )

        def loss(params: tuple[jax.Array, jax.Array], key: jax.Array) -> jax.Array:
            drawn = jax.random.randint(key, (self.batch_size,), 0, len(y))
            at = drawn if len(y) > self.batch_size else slice(None)
            return jnp.mean((self._network(whitening, *params)(x[at]) - y[at]) ** 2) / 2

        def update(index: jax.Array, state: PyTree) -> PyTree:
            params, moments = state
            gradient = jax.grad(loss)(params, jax.random.fold_in(batch_key, index))
            change, moments = optimizer.update(gradient, moments, params)
            return optax.apply_updates(params, change), moments

        signs = jnp.resize(jnp.array([1, -1], y.dtype), (self.width,))
        start = 0.1 * self._rows(row_key, whitening), 0.1 * jnp.append(signs, 0)
        params, _ = jax.lax.fori_loop(0, self.steps, update, (start, optimizer.init(start)))
        return self._network(whitening, *params)


def ridge_regression(
    features: _Features,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    settings: RidgeSettings = _DEFAULTS,
) -> Float[Array, " size"]:
    """Return the coefficients under the penalty that generalised cross-validation prefers.

    Penalties run from round-off upwards, so labels that the features span are matched.
    """
    count, size = len(x), jax.eval_shape(features, x[:1]).shape[1]
    rows = min(count, max(settings.block_entries // size, size))
    scale = nonzero(rms(y))
    labels = y / scale

    def moments(block: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        return block.T @ block, labels @ block

    gram, cross = _sum_over_blocks(moments, features, x, labels, rows)
    values, vectors = jnp.linalg.eigh(gram)
    values = jnp.maximum(values, 0)[:, None]
    shares = jnp.geomspace(jnp.finfo(y.dtype).eps, 100, settings.penalties, dtype=y.dtype)
    inverses = 1 / (values + shares * nonzero(values.max()))
    candidates = vectors @ (inverses * (cross @ vectors)[:, None])

    # From the data again, since the moments lose a small residual to cancellation.
    def squared_errors(block: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum((block @ candidates - labels[:, None]) ** 2, axis=0)

    errors = _sum_over_blocks(squared_errors, features, x, labels, rows)
    spare = count - jnp.sum(values * inverses, axis=0)
    # Where any labels can be matched, the score is 0 / 0 at small penalties, and mere chance.
    scores = jnp.where(spare > (0.5 if count > size else 0.2 * count), errors / spare**2, jnp.inf)
    return scale * candidates[:, jnp.argmin(scores)]


def _sum_over_blocks(
    function: Callable[..., PyTree],
    features: _Features,
    x: Float[Array, "n d"],
    y: Float[Array, " n"],
    rows: int,
) -> PyTree:
    """Sum `function(features(x), y)` over blocks of `rows` samples, to bound the memory."""

    def on_block(start: jax.Array) -> PyTree:
        at = start + jnp.arange(rows, dtype=start.dtype)
        counted, at = at < len(x), jnp.minimum(at, len(x) - 1)
        block = jnp.where(counted[:, None], features(x[at]), 0)
        return function(block, jnp.where(counted, y[at], 0))

    def add(index: jax.Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, on_block(index * rows))

    zeros = zeros_like_result(on_block, jnp.int32(0))
    return jax.lax.fori_loop(0, -(-len(x) // rows), add, zeros)


register(Lifted, "rr.baselines.Lifted")
register(RandomFeatures, "rr.baselines.RandomFeatures")
register(AdamNetwork, "rr.baselines.AdamNetwork")
