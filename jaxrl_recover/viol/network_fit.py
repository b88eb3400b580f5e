"""Fitting a two-layer network to probes, with few inputs in use.

The objective is |residual| + penalty (|w|_1 + 2 |v|^2), on data of unit scale. As in the
square-root lasso, the penalty biases no exact fit. Each step is Gauss-Newton's, with |w|_1
replaced by the quadratic that touches it, and is solved in the space of the equations.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl_recover.numerics.arrays import choose, take, unit_rows
from jaxrl_recover.tracing import replace
from jaxrl_recover.viol.feedback import Probes, Replay

Weights = dict[str, jax.Array]
"""w (k, d), b (k,), v (k,) and c (), of v . act(w a + b) + c"""
Activation = Callable[[jax.Array], jax.Array]

_PENALTY, _OUTPUT_COST = 0.01, 4.0
_WIDE_STEPS, _NARROW_STEPS, _RESTARTS, _INPUTS_A_UNIT = 6, 25, 3, 8


def forward(activation: Activation, theta: Weights, action: jax.Array) -> jax.Array:
    return activation(action @ theta["w"].T + theta["b"]) @ theta["v"] + theta["c"]


class Task(NamedTuple):
    activation: Activation
    constrain: Callable[[Weights], Weights]
    replay: Replay

    def terms(self, values: jax.Array) -> jax.Array:
        """Values at all remembered points, (rounds, points, ...), as (equations, ...)."""
        # The value at a_{t-1} is the last round's value at a_t.
        terms = jax.vmap(Probes.terms)(self.replay.stack, values)[:, 1:]
        terms *= jnp.expand_dims(self.replay.filled, range(1, terms.ndim))
        return terms.reshape(-1, *terms.shape[2:])

    def residuals(self, theta: Weights) -> jax.Array:
        return self.replay.residuals(lambda a: forward(self.activation, theta, a))[:, 1:].ravel()

    def jacobian(self, theta: Weights) -> jax.Array:
        """Of the residuals, with columns in the order of `ravel_pytree(theta)`."""
        points = self.replay.stack.points
        inputs = points @ theta["w"].T + theta["b"]
        units, slopes = jax.jvp(self.activation, (inputs,), (jnp.ones_like(inputs),))
        gains, ones = slopes * theta["v"], jnp.ones_like(units[..., :1])
        outer = (gains[..., None] * points[..., None, :]).reshape(*points.shape[:2], -1)
        jacobian = self.terms(jnp.concatenate([gains, ones, units, outer], axis=-1))
        if (limits := self.replay.stack.limits) is None:
            return jacobian
        return jacobian * (jnp.abs(self.residuals(theta)) < limits[:, 1:].ravel())[:, None]

    def objective(self, theta: Weights) -> jax.Array:
        size = jnp.abs(theta["w"]).sum() + _OUTPUT_COST * theta["v"] @ theta["v"] / 2
        return jnp.linalg.norm(self.residuals(theta)) + _PENALTY * size

    def on_inputs(self, columns: jax.Array) -> "Task":
        stack = replace(self.replay.stack, points=self.replay.stack.points[..., columns])
        return self._replace(replay=self.replay._replace(stack=stack))


def refit(key: jax.Array, task: Task, theta: Weights) -> Weights:
    """Descend over all inputs, and then try fresh units on the inputs that matter most."""
    theta = _descend(task, theta, _WIDE_STEPS)
    width, dim = theta["w"].shape
    importance = jnp.abs(theta["v"]) @ jnp.abs(theta["w"])
    importance, columns = jax.lax.top_k(importance, min(_INPUTS_A_UNIT * width, dim))
    narrow = task.on_inputs(columns)
    keys = jax.random.split(key, _RESTARTS)
    starts = jax.vmap(lambda key: task.constrain(fresh_units(key, importance, width)))(keys)
    kept = {**theta, "w": theta["w"][:, columns]}
    starts = jax.tree.map(lambda new, old: jnp.concatenate([new, old[None]]), starts, kept)
    found = jax.lax.map(lambda start: _descend(narrow, start, _NARROW_STEPS), starts)
    best = take(found, jnp.argmin(jnp.nan_to_num(jax.vmap(narrow.objective)(found), nan=jnp.inf)))
    best["w"] = jnp.zeros_like(theta["w"]).at[:, columns].set(best["w"])
    return choose(task.objective(best) < task.objective(theta), best, theta)


def fresh_units(key: jax.Array, importance: jax.Array, width: int) -> Weights:
    w_key, b_key, v_key = jax.random.split(key, 3)
    dtype = importance.dtype
    w = jax.random.normal(w_key, (width, len(importance)), dtype) * unit_rows(importance)
    b = jax.random.normal(b_key, (width,), dtype)
    v = jax.random.rademacher(v_key, (width,), dtype) / 2
    return {"w": w, "b": b, "v": v, "c": jnp.zeros((), dtype)}


def _descend(task: Task, theta: Weights, steps: int) -> Weights:
    def attempt(_: int, carried: tuple[Weights, jax.Array]) -> tuple[Weights, jax.Array]:
        theta, damping = carried
        trial = task.constrain(_step(task, theta, damping))
        better = task.objective(trial) < task.objective(theta)
        return choose(better, trial, theta), jnp.where(better, damping / 3, damping * 6)

    return jax.lax.fori_loop(0, steps, attempt, (theta, jnp.full_like(theta["c"], 0.1)))[0]


def _step(task: Task, theta: Weights, damping: jax.Array) -> Weights:
    w, v = theta["w"], theta["v"]
    residuals, jacobian = task.residuals(theta), task.jacobian(theta)
    # An input that one unit uses is cheap for the others, so that it can move between them.
    sizes = jnp.sqrt((w**2 + jnp.mean(w**2, axis=0)) / 2) + 0.01 / w.shape[1]
    ones, zeros = (jax.tree.map(fill, theta) for fill in (jnp.ones_like, jnp.zeros_like))
    freedom, unravel = ravel_pytree({**ones, "w": sizes, "v": ones["v"] / _OUTPUT_COST})
    pull = ravel_pytree({**zeros, "w": w, "v": v})[0] * _PENALTY / (_PENALTY + damping)
    kernel = (jacobian * freedom) @ jacobian.T
    ridge = (_PENALTY + damping) * jnp.linalg.norm(residuals)
    ridge += 8 * jnp.finfo(w.dtype).eps * jnp.trace(kernel)
    factor = jax.scipy.linalg.cho_factor(kernel + ridge * jnp.eye(len(kernel), dtype=w.dtype))
    duals = jax.scipy.linalg.cho_solve(factor, residuals - jacobian @ pull)
    return jax.tree.map(jnp.subtract, theta, unravel(pull + freedom * (duals @ jacobian)))
