"""A depot that holds no stock and supplies many stores, with Federgruen and Zipkin's bound."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import Box, Unbounded
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.envs.problem import as_constant, start_at
from jaxrl_recover.inputs import FloatType, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Simulator

Stocks = tuple[jax.Array, jax.Array]

_MEANS = (3.743, 4.750, 4.555, 3.801, 6.852, 3.425, 2.598, 7.266, 5.902, 4.933)
_DEVIATIONS = (1.765, 2.124, 1.622, 1.405, 1.714, 1.590, 0.879, 2.701, 2.127, 2.391)
_DEPOT_LEAD, _CORRELATION = 3, 0.5


def cross_dock(
    stores: int = 10, *, lead: int = 6, backlog: float = 4.0, dtype: FloatType = None
) -> PairedProblem:
    """Return a depot that passes all that arrives to its stores.

    A return is minus the long-run cost a store.

    The state is the depot's pipeline, (3,), and the stores' stock and pipelines, (lead, stores).
    An action is the depot's order, up to three times the mean total demand, and then a weight
    from 0 to 1 for each store's share. Demands are normal, and each pair is correlated by 0.5.
    `optimal_return` is an upper bound: it is the optimum if shares may be negative.

    Args:
        stores: Ten different ones are repeated to this number.
        lead: The periods from the depot to a store.
        backlog: The cost of each unit that is owed. A unit in stock costs 1.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.cross_dock().optimal_return, 3)
        -7.546

    References:
        Federgruen and Zipkin, "Approximations of Dynamic, Multilocation Production and Inventory
        Problems" (1984).

        Alvo, Russo and Kanoria, "Neural Inventory Control in Networks via Hindsight
        Differentiable Policy Optimization" (2023), for the stores' demands.
    """
    stores, lead, dtype = as_count("stores", stores), as_count("lead", lead), as_dtype(dtype)
    penalty = float(as_constant("backlog", backlog, positive=True))
    means, deviations = np.resize(_MEANS, stores), np.resize(_DEVIATIONS, stores)
    total = _CORRELATION * deviations.sum() ** 2 + (1 - _CORRELATION) * deviations @ deviations
    spread = np.sqrt(_DEPOT_LEAD * total + (lead + 1) * deviations.sum() ** 2)
    quantile = statistics.NormalDist().inv_cdf(penalty / (penalty + 1))
    bound = (penalty + 1) * statistics.NormalDist().pdf(quantile) * spread / stores
    level = (_DEPOT_LEAD + lead + 1) * means.sum() + quantile * spread

    law = jnp.asarray(means, dtype), jnp.asarray(deviations, dtype)
    high = jnp.array([3 * means.sum(), *np.ones(stores)], dtype)
    simulator = Simulator(
        average=True,
        actions=Box(0 * high, high),
        step=Partial(_step, *law, jnp.asarray(penalty, dtype)),
        reset=start_at((jnp.full(_DEPOT_LEAD, law[0].sum()), jnp.tile(law[0], (lead, 1)))),
        stochastic=True,
    )
    policy = Partial(_balanced, *law, jnp.asarray(level, dtype))
    relaxation = replace(simulator, actions=Unbounded(stores + 1))
    return PairedProblem(simulator, -float(bound), policy, relaxation)


def _step(
    means: Float[Array, " stores"],
    deviations: Float[Array, " stores"],
    penalty: Float[Array, ""],
    key: jax.Array,
    h: jax.Array,
    state: Stocks,
    action: Real[Array, " stores+1"],
) -> tuple[Float[Array, ""], Stocks]:
    (depot, stores), weights = state, action[1:] + 1e-12  # Weights of zero share equally.
    normal = jax.random.normal(key, (len(means) + 1,), means.dtype)
    shock = _CORRELATION**0.5 * normal[0] + (1 - _CORRELATION) ** 0.5 * normal[1:]
    left = stores[0] - means - deviations * shock
    queues = jnp.vstack([stores[1:], depot[0] * weights / weights.sum()])
    following = jnp.append(depot[1:], action[0]), queues.at[0].add(left)
    return -jnp.maximum(left, -penalty * left).mean(), following


def _balanced(
    means: Float[Array, " stores"],
    deviations: Float[Array, " stores"],
    level: Float[Array, ""],
    h: jax.Array,
    state: Stocks,
) -> Float[Array, " stores+1"]:
    """Order up to `level`, and bring all stores to one quantile of their demands."""
    depot, stores = state
    excess = stores.sum(axis=0) - (len(stores) + 1) * means
    shipments = (depot[0] + excess.sum()) * deviations / deviations.sum() - excess
    return jnp.append(level - depot.sum() - stores.sum(), shipments)
