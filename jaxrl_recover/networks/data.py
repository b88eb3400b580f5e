"""What the stages of a network's recovery work on."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network
from jaxrl_recover.networks.settings import NETWORK_DEFAULTS, NetworkSettings
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.numerics.whitening import Whitening
from jaxrl_recover.recovery.rounds import chance_gain


@pytree
class NetworkData:
    """The samples, the activation and the settings. The stages take labels of unit RMS."""

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    whitening: Whitening
    activation: Any = static()
    settings: NetworkSettings = static(default=NETWORK_DEFAULTS)

    @property
    def has_bias(self) -> bool:
        return self.whitening.mean is not None

    def project(self, rows: Float[Array, "m size"]) -> Float[Array, "n m"]:
        """Return the products of the whitened inputs with the rows."""
        return self.whitening.project(self.x, rows)

    def rows(self, network: Network) -> Float[Array, "k size"]:
        """Return the network's rows on the whitened inputs."""
        return self.whitening.from_raw(network.w, network.b)

    def through_mean(self, weights: Float[Array, "m d"]) -> Float[Array, "m size"]:
        """Return whitened weights as rows, with a bias of 0 if there are biases."""
        return jnp.pad(weights, ((0, 0), (0, int(self.has_bias))))

    def directions(self, network: Network) -> Float[Array, "k size"]:
        """Return a network's rows with weights of unit length. Only a kink keeps its offset."""
        rows, dim = self.rows(network), self.x.shape[1]
        rows = rows / nonzero(jnp.linalg.norm(rows[:, :dim], axis=1, keepdims=True))
        return rows if isinstance(self.activation, Activation) else self.through_mean(rows[:, :dim])

    def chance_gain(self, width: int) -> float:
        """Return the factor by which one useless unit, of `width`, can lower the RMS error."""
        size = self.whitening.size
        return chance_gain(size, len(self.y) - (width + 1) * size)
