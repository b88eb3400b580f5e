"""The online learner over two-layer networks with small l1 norms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_recover.inputs import as_count, as_flag, check_choice, check_positive
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.tracing import pytree, replace, static
from jaxrl_recover.viol.feedback import Feedback, Probes, Replay, check_bandit
from jaxrl_recover.viol.learner import certain
from jaxrl_recover.viol.network_fit import Task, Weights, forward, fresh_units, refit


def logcosh(z: jax.Array) -> jax.Array:
    return jnp.logaddexp(z, -z) - float(np.log(2))


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softplus": jax.nn.softplus,
    "logcosh": logcosh,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


class _Fitted(NamedTuple):
    theta: Weights
    replay: Replay


class _Units(NamedTuple):
    """The data's own origins and scales, in which the fit's constants hold."""

    origin: jax.Array
    length: jax.Array
    level: jax.Array
    height: jax.Array

    def to_fit(self, theta: Weights) -> Weights:
        w, b, v, c = (theta[name] for name in "wbvc")
        c = (c - self.level) / self.height
        return {"w": w * self.length, "b": b + w @ self.origin, "v": v / self.height, "c": c}

    def from_fit(self, theta: Weights) -> Weights:
        w, v, c = theta["w"] / self.length, theta["v"] * self.height, theta["c"] * self.height
        return {"w": w, "b": theta["b"] - w @ self.origin, "v": v, "c": c + self.level}


@pytree
class L1Network:
    """Rewards `v @ activation(w @ a + b) + c`, with those four names as the keys of theta.

    After each round it seeks the network of least l1 norm that explains the rounds so far. The
    rounds needed grow with that norm, and only as log(dim).

    Attributes:
        dim: The length of an action.
        width: The number of hidden units.
        activation: "softplus", "logcosh", "relu", "tanh", or an elementwise JAX function.
        concave: Keep v <= 0. With a convex activation, every local maximum is then global.
        row_norm: A bound on the l1 norm of each row of w, or None.
        output_norm: A bound on the l1 norm of v, or None.
        memory: How many of the latest rounds are fitted. A round's time grows as its square.
    """

    dim: int = static()
    width: int = static()
    activation: str | Callable[[jax.Array], jax.Array] = static(default="softplus")
    concave: bool = static(default=False)
    row_norm: Any = None
    output_norm: Any = None
    memory: int = static(default=128)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update({name: as_count(name, fields[name]) for name in ("dim", "width", "memory")})
        fields["concave"] = as_flag("concave", self.concave)
        if not callable(self.activation):
            check_choice("activation", self.activation, list(_ACTIVATIONS))
        for name in ("row_norm", "output_norm"):
            if fields[name] is not None:
                check_positive(name, fields[name])
        if self.concave and not _is_convex(self._activate):
            raise ValueError(f"concave=True needs a convex activation, got {self.activation!r}")

    def eta(self, theta: Weights, action: jax.Array) -> jax.Array:
        return forward(self._activate, theta, action)

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _Fitted:
        probes = check_bandit(self, example)
        theta = self._constrain(fresh_units(key, jnp.zeros_like(probes.points[0]), self.width))
        return _Fitted(theta, Replay.empty(probes, min(rounds, self.memory)))

    def update(self, key: jax.Array, state: _Fitted, feedback: Feedback) -> _Fitted:
        replay = state.replay.add(feedback)
        units, probes = _find_units(replay), replay.stack
        scaled = replace(
            probes,
            points=(probes.points - units.origin) / units.length,
            rewards=(probes.rewards - units.level) / units.height,
            limits=jax.tree.map(lambda limits: limits / units.height, probes.limits),
        )

        def constrain(theta: Weights) -> Weights:
            return self._constrain(theta, units.length, units.height)

        # The first parameters were drawn before any scale was known.
        start = choose(replay.added == 1, constrain(state.theta), units.to_fit(state.theta))
        theta = refit(key, Task(self._activate, constrain, Replay(scaled, replay.added)), start)
        return _Fitted(units.from_fit(theta), replay)

    def mixture(self, state: _Fitted) -> tuple[jax.Array, Weights]:
        return certain(state.theta)

    def _activate(self, z: jax.Array) -> jax.Array:
        named = isinstance(self.activation, str)
        return (_ACTIVATIONS[self.activation] if named else self.activation)(z)  # type: ignore

    def _constrain(self, theta: Weights, length: Any = 1.0, height: Any = 1.0) -> Weights:
        w, v = theta["w"], -jnp.abs(theta["v"]) if self.concave else theta["v"]
        if self.row_norm is not None:
            w = jax.vmap(_onto_l1_ball, (0, None))(w, self.row_norm * length)
        if self.output_norm is not None:
            v = _onto_l1_ball(v, self.output_norm / height)
        return {**theta, "w": w, "v": v}


def _onto_l1_ball(vector: jax.Array, radius: Any) -> jax.Array:
    return optax.projections.projection_l1_ball(vector, jnp.asarray(radius, vector.dtype))


def _find_units(replay: Replay) -> _Units:
    probes, share = replay.stack, replay.filled / replay.filled.sum()
    share = share.astype(probes.rewards.dtype)
    terms = jax.vmap(Probes.terms)
    moves, slopes = terms(probes, probes.points)[:, 2], terms(probes, probes.rewards)[:, 2]
    length = jnp.sqrt(share @ jnp.mean(moves**2, axis=1))
    level = share @ probes.rewards[:, 1]
    # Slopes vanish at an inner maximum, where the values' range keeps the scale from doing so.
    height = jnp.maximum(rms(slopes * jnp.sqrt(share * len(share))), jnp.ptp(probes.rewards))
    return _Units(share @ probes.points[:, 1], nonzero(length), level, nonzero(height))


def _is_convex(function: Callable[[jax.Array], jax.Array]) -> bool:
    with jax.ensure_compile_time_eval():
        values = np.asarray(function(jnp.linspace(-8, 8, 65)))
    return bool(np.all(np.diff(values, 2) >= -1e-5 * np.abs(values).max()))
