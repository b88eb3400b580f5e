"""The online learner over two-layer networks with small l1 norms.

The objective is |residual| + penalty (|w|_1 + 2 |v|^2), on data of unit scale. As in the
square-root lasso, the penalty biases no exact fit. Each step is Gauss-Newton's, with |w|_1
replaced by the quadratic that touches it, and is solved in the space of the equations.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.inputs import Scalar, as_count, as_flag, check_choice, check_positive
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, take, unit_rows
from jaxrl_recover.numerics.least_squares import Iterate, Trial, levenberg_marquardt
from jaxrl_recover.viol.feedback import Feedback, Probes, ReplayBuffer, as_probes
from jaxrl_recover.viol.learners import point_mass

Weights = dict[str, jax.Array]
"""w (k, d), b (k,), v (k,) and c (), of v . act(w a + b) + c"""
Activation = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class L1Settings:
    """How `L1Network` refits after each round.

    Attributes:
        penalty: The weight of the norms beside the residual, on data of unit scale.
        output_cost: The weight of |v|^2 / 2 beside |w|_1.
        wide_steps: Gauss-Newton steps over all inputs.
        narrow_steps: Steps of each descent over the inputs that matter most.
        restarts: How many of those descents start from fresh units.
        inputs_per_unit: How many inputs they use, for each unit.
    """

    penalty: float = 0.01
    output_cost: float = 4.0
    wide_steps: int = 6
    narrow_steps: int = 25
    restarts: int = 3
    inputs_per_unit: int = 8


def logcosh(z: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    return jnp.logaddexp(z, -z) - float(np.log(2))


_ACTIVATIONS: dict[str, Activation] = {
    "softplus": jax.nn.softplus,
    "logcosh": logcosh,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


class _NetworkState(NamedTuple):
    theta: Weights
    replay: ReplayBuffer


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
        settings: The penalty and the steps of each refit. They seldom need changing.

    Examples:
        >>> learner = rr.viol.L1Network(dim=2, width=1, activation="relu")
        >>> theta = {"v": jnp.ones(1), "w": jnp.ones((1, 2)), "b": jnp.zeros(1), "c": 0.5}
        >>> float(learner.eta(theta, jnp.ones(2)))
        2.5

    References:
        Dong, Yang and Ma (2021).
    """

    dim: int = static()
    width: int = static()
    activation: str | Activation = static(default="softplus")
    concave: bool = static(default=False)
    row_norm: Scalar | None = None
    output_norm: Scalar | None = None
    memory: int = static(default=128)
    settings: L1Settings = static(default=L1Settings(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update({name: as_count(name, fields[name]) for name in ("dim", "width", "memory")})
        fields["concave"] = as_flag("concave", self.concave)
        if not callable(self.activation):
            check_choice("activation", self.activation, list(_ACTIVATIONS))
        for name in ("row_norm", "output_norm"):
            if fields[name] is not None:
                check_positive(name, fields[name])
        if self.concave and not _is_convex(self._act):
            raise ValueError(f"concave=True needs a convex activation, got {self.activation!r}")

    def eta(self, theta: Weights, action: Real[Array, "*batch d"]) -> Float[Array, "*batch"]:
        return self._act(action @ theta["w"].T + theta["b"]) @ theta["v"] + theta["c"]

    def init(self, key: jax.Array, example: Feedback, rounds: int) -> _NetworkState:
        probes = as_probes(example, self, self.dim)
        theta = self._constrain(_fresh_units(key, jnp.zeros_like(probes.points[0]), self.width))
        return _NetworkState(theta, ReplayBuffer.empty(probes, min(rounds, self.memory)))

    def update(self, key: jax.Array, state: _NetworkState, feedback: Feedback) -> _NetworkState:
        replay = state.replay.add(feedback)
        scales, probes = _normalization(replay), replay.stack
        scaled = replace(
            probes,
            points=(probes.points - scales.origin) / scales.length,
            rewards=(probes.rewards - scales.offset) / scales.height,
            limits=jax.tree.map(lambda limits: limits / scales.height, probes.limits),
        )

        def constrain(theta: Weights) -> Weights:
            return self._constrain(theta, scales.length, scales.height)

        # The first parameters were drawn before any scale was known.
        start = choose(replay.added == 1, constrain(state.theta), scales.to_fit(state.theta))
        theta = _refit(key, _FitProblem(self, constrain, ReplayBuffer(scaled, replay.added)), start)
        return _NetworkState(scales.from_fit(theta), replay)

    def mixture(self, state: _NetworkState) -> tuple[jax.Array, Weights]:
        return point_mass(state.theta)

    @property
    def _act(self) -> Activation:
        return self.activation if callable(self.activation) else _ACTIVATIONS[self.activation]

    def _constrain(self, theta: Weights, length: Scalar = 1.0, height: Scalar = 1.0) -> Weights:
        """Project the weights on the norm bounds, in units of this length and height."""
        w, v = theta["w"], -jnp.abs(theta["v"]) if self.concave else theta["v"]
        if self.row_norm is not None:
            w = jax.vmap(_onto_l1_ball, (0, None))(w, jnp.asarray(self.row_norm, w.dtype) * length)
        if self.output_norm is not None:
            v = _onto_l1_ball(v, jnp.asarray(self.output_norm, v.dtype) / height)
        return {**theta, "w": w, "v": v}


class _Normalization(NamedTuple):
    """The data's own origins and scales, in which the fit's constants hold."""

    origin: Float[Array, " d"]
    length: Float[Array, ""]
    offset: Float[Array, ""]
    height: Float[Array, ""]

    def to_fit(self, theta: Weights) -> Weights:
        w, b, v, c = (theta[name] for name in "wbvc")
        c = (c - self.offset) / self.height
        return {"w": w * self.length, "b": b + w @ self.origin, "v": v / self.height, "c": c}

    def from_fit(self, theta: Weights) -> Weights:
        w, v, c = theta["w"] / self.length, theta["v"] * self.height, theta["c"] * self.height
        return {"w": w, "b": theta["b"] - w @ self.origin, "v": v, "c": c + self.offset}


def _normalization(replay: ReplayBuffer) -> _Normalization:
    """Return the origin and the scale of the remembered actions, and of their rewards."""
    probes, filled = replay.stack, replay.filled.astype(replay.stack.rewards.dtype)
    share = filled / filled.sum()
    terms = jax.vmap(Probes.terms)
    moves, slopes = terms(probes, probes.points)[:, 2], terms(probes, probes.rewards)[:, 2]
    length = jnp.sqrt(share @ jnp.mean(moves**2, axis=1))
    offset = share @ probes.rewards[:, 1]
    # Slopes vanish at an inner maximum, where the values' range keeps the scale from doing so.
    height = jnp.maximum(rms(slopes * jnp.sqrt(share * len(share))), jnp.ptp(probes.rewards))
    return _Normalization(share @ probes.points[:, 1], nonzero(length), offset, nonzero(height))


class _FitProblem(NamedTuple):
    """The remembered rounds, in the fit's units, as equations in a network's weights."""

    network: L1Network
    constrain: Callable[[Weights], Weights]
    replay: ReplayBuffer

    def terms(self, values: Float[Array, "rounds points ..."]) -> Float[Array, "equations ..."]:
        """Turn values at all remembered points into the terms of the loss."""
        # The value at a_{t-1} is the last round's value at a_t.
        terms = jax.vmap(Probes.terms)(self.replay.stack, values)[:, 1:]
        terms *= jnp.expand_dims(self.replay.filled, range(1, terms.ndim)).astype(terms.dtype)
        return terms.reshape(-1, *terms.shape[2:])

    def residuals(self, theta: Weights) -> Float[Array, " equations"]:
        return self.replay.residuals(lambda a: self.network.eta(theta, a))[:, 1:].ravel()

    def jacobian(self, theta: Weights) -> Float[Array, "equations weights"]:
        """Return the residuals' Jacobian, with columns in the order of `ravel_pytree(theta)`."""
        points = self.replay.stack.points
        inputs = points @ theta["w"].T + theta["b"]
        units, slopes = jax.jvp(self.network._act, (inputs,), (jnp.ones_like(inputs),))
        gains, ones = slopes * theta["v"], jnp.ones_like(units[..., :1])
        outer = (gains[..., None] * points[..., None, :]).reshape(*points.shape[:2], -1)
        jacobian = self.terms(jnp.concatenate([gains, ones, units, outer], axis=-1))
        if (limits := self.replay.stack.limits) is None:
            return jacobian
        unclipped = jnp.abs(self.residuals(theta)) < limits[:, 1:].ravel()
        return jacobian * unclipped[:, None].astype(jacobian.dtype)

    def objective(self, theta: Weights) -> Float[Array, ""]:
        settings = self.network.settings
        size = jnp.abs(theta["w"]).sum() + settings.output_cost * theta["v"] @ theta["v"] / 2
        return jnp.linalg.norm(self.residuals(theta)) + settings.penalty * size

    def on_inputs(self, columns: Int[Array, " inputs"]) -> "_FitProblem":
        """Return the same problem on these entries of the action alone."""
        stack = replace(self.replay.stack, points=self.replay.stack.points[..., columns])
        return self._replace(replay=self.replay._replace(stack=stack))


def _refit(key: jax.Array, problem: _FitProblem, theta: Weights) -> Weights:
    """Descend over all inputs, and then try fresh units on the inputs that matter most."""
    settings = problem.network.settings
    theta = _descend(problem, theta, settings.wide_steps)
    width, dim = theta["w"].shape
    importance = jnp.abs(theta["v"]) @ jnp.abs(theta["w"])
    importance, columns = jax.lax.top_k(importance, min(settings.inputs_per_unit * width, dim))
    narrow = problem.on_inputs(columns)
    keys = jax.random.split(key, settings.restarts)
    starts = jax.vmap(lambda key: problem.constrain(_fresh_units(key, importance, width)))(keys)
    kept = {**theta, "w": theta["w"][:, columns]}
    starts = jax.tree.map(lambda new, old: jnp.concatenate([new, old[None]]), starts, kept)
    found = jax.lax.map(lambda start: _descend(narrow, start, settings.narrow_steps), starts)
    best = take(found, jnp.argmin(jnp.nan_to_num(jax.vmap(narrow.objective)(found), nan=jnp.inf)))
    best["w"] = jnp.zeros_like(theta["w"]).at[:, columns].set(best["w"])
    return choose(problem.objective(best) < problem.objective(theta), best, theta)


def _fresh_units(key: jax.Array, importance: Float[Array, " d"], width: int) -> Weights:
    """Draw a network whose weights on each input are in proportion to its importance."""
    w_key, b_key, v_key = jax.random.split(key, 3)
    dtype = importance.dtype
    w = jax.random.normal(w_key, (width, len(importance)), dtype) * unit_rows(importance)
    b = jax.random.normal(b_key, (width,), dtype)
    v = jax.random.rademacher(v_key, (width,), dtype) / 2
    return {"w": w, "b": b, "v": v, "c": jnp.zeros((), dtype)}


def _descend(problem: _FitProblem, theta: Weights, steps: int) -> Weights:
    """Lower the objective by at most `steps` damped Gauss-Newton steps."""

    def propose(theta: Weights, damping: jax.Array) -> Trial:
        trial = problem.constrain(_step(problem, theta, damping))
        return Trial(trial, problem.objective(trial))

    def adapt(state: Iterate, trial: Trial) -> tuple[jax.Array, None]:
        return jnp.where(trial.loss < state.loss, state.damping / 3, state.damping * 6), None

    first = Iterate(theta, problem.objective(theta), jnp.full_like(theta["c"], 0.1))
    return levenberg_marquardt(
        lambda state: partial(propose, state.point), adapt, first, max_steps=steps
    ).point


def _step(problem: _FitProblem, theta: Weights, damping: Float[Array, ""]) -> Weights:
    """Return the weights after one damped Gauss-Newton step, solved in the equations' space."""
    w, v, settings = theta["w"], theta["v"], problem.network.settings
    residuals, jacobian = problem.residuals(theta), problem.jacobian(theta)
    # An input that one unit uses is cheap for the others, so that it can move between them.
    sizes = jnp.sqrt((w**2 + jnp.mean(w**2, axis=0)) / 2) + 0.01 / w.shape[1]
    ones, zeros = (jax.tree.map(fill, theta) for fill in (jnp.ones_like, jnp.zeros_like))
    variances, unravel = ravel_pytree({**ones, "w": sizes, "v": ones["v"] / settings.output_cost})
    shrinkage = (
        ravel_pytree({**zeros, "w": w, "v": v})[0] * settings.penalty / (settings.penalty + damping)
    )
    kernel = (jacobian * variances) @ jacobian.T
    ridge = (settings.penalty + damping) * jnp.linalg.norm(residuals)
    ridge += 8 * jnp.finfo(w.dtype).eps * jnp.trace(kernel)
    factor = jax.scipy.linalg.cho_factor(kernel + ridge * jnp.eye(len(kernel), dtype=w.dtype))
    duals = jax.scipy.linalg.cho_solve(factor, residuals - jacobian @ shrinkage)
    return jax.tree.map(jnp.subtract, theta, unravel(shrinkage + variances * (duals @ jacobian)))


def _onto_l1_ball(vector: Float[Array, " n"], radius: Scalar) -> Float[Array, " n"]:
    return optax.projections.projection_l1_ball(vector, jnp.asarray(radius, vector.dtype))


def _is_convex(function: Activation) -> bool:
    with jax.ensure_compile_time_eval():
        values = np.asarray(function(jnp.linspace(-8, 8, 65)))
    return bool(np.all(np.diff(values, 2) >= -1e-5 * np.abs(values).max()))
