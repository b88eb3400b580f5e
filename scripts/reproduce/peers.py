"""Plain networks as a careful user trains them: restarts, weight decay, and Adam or L-BFGS."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax

import jaxrl_recover as rr
from jaxrl_recover.numerics.arrays import take

RESTARTS, LBFGS_STEPS = 4, 300


@dataclasses.dataclass(frozen=True)
class Trained(rr.baselines.AdamNetwork):
    """The best of several runs, by the objective that they minimise.

    Attributes:
        prior: The weight decay times the labels a dimension, so one value serves every size.
    """

    optimizer: Literal["Adam", "L-BFGS"] = "Adam"
    prior: float = 0.0

    def _train(self, key: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
        decay, scale = self.prior * x.shape[1] / len(y), jnp.sqrt(jnp.mean(x**2))

        def objective(network: rr.Network) -> jax.Array:
            size = jnp.sum(network.v**2) + jnp.sum((scale * network.w) ** 2)
            return (jnp.mean((network(x) - y) ** 2) + decay * size) / 2

        def by_adam(key: jax.Array) -> rr.Network:
            adam = rr.baselines.AdamNetwork(self.width, rate=self.rate, decay=decay)
            return adam._train(key, x, y)

        def by_lbfgs(key: jax.Array) -> rr.Network:
            solver = optax.lbfgs()
            signs = jnp.resize(jnp.array([0.3, -0.3]), (self.width,))
            rows = jax.random.normal(key, (self.width, x.shape[1])) / x.shape[1] ** 0.5

            def loss(params: tuple[jax.Array, jax.Array]) -> jax.Array:
                return objective(rr.Network(params[0], params[1] / scale))

            def step(carry: tuple) -> tuple:
                params, state, _ = carry
                value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
                change, state = solver.update(
                    grad, state, params, value=value, grad=grad, value_fn=loss
                )
                return optax.apply_updates(params, change), state, value

            def unfinished(carry: tuple) -> jax.Array:
                count, value = (
                    optax.tree_utils.tree_get(carry[1], it) for it in ("count", "value")
                )
                return (count == 0) | (count < LBFGS_STEPS) & (value < (1 - 1e-7) * carry[2])

            start = signs, 0.3 * rows
            v, w = jax.lax.while_loop(unfinished, step, (start, solver.init(start), jnp.inf))[0]
            return rr.Network(v, w / scale)

        keys = jax.random.split(key, RESTARTS)
        runs = jax.vmap(by_adam)(keys) if self.optimizer == "Adam" else jax.lax.map(by_lbfgs, keys)
        return take(runs, jnp.nanargmin(jax.vmap(objective)(runs)))
