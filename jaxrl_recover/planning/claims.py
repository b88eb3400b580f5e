"""Testing what a simulator claims about itself, at random queries on every level."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import is_float
from jaxrl_recover.planning.argmax import affine_features
from jaxrl_recover.planning.probes import draw_query
from jaxrl_recover.planning.signature import Signature, find_signature
from jaxrl_recover.planning.simulator import Simulator, State
from jaxrl_recover.tracing import compiled

_QUERIES, _MIN_QUERIES_A_LEVEL = 1024, 16


class Violations(NamedTuple):
    """For each claim, whether it was seen to fail on each level, (H,)."""

    inverse: jax.Array
    membership: jax.Array
    affine: jax.Array
    deterministic: jax.Array

    @property
    def by_level(self) -> jax.Array:
        return jnp.stack(self).any(axis=0)


@compiled("dtype")
def find_violations(key: jax.Array, sim: Simulator, dtype: Any) -> Violations:
    signature = find_signature(sim, dtype)
    count = _queries_a_level(sim)

    def on_level(h: jax.Array) -> Violations:
        keys = jax.random.split(jax.random.fold_in(key, h), count)
        found = jax.vmap(lambda key: _at_one_query(key, sim, signature, h))(keys)
        return jax.tree.map(jnp.any, found)

    return jax.lax.map(on_level, jnp.arange(sim.horizon, dtype=jnp.int32))


def claim_steps(sim: Simulator) -> int:
    """What `find_violations` takes on each level: two actions a query, under two keys."""
    return 0 if sim.stochastic else 4 * _queries_a_level(sim)


def _queries_a_level(sim: Simulator) -> int:
    return max(_QUERIES // sim.horizon, _MIN_QUERIES_A_LEVEL)


def raise_violation(violations: Violations, sim: Simulator) -> None:
    source = "locate" if sim.probe is None else "probe"
    remedy = " Set radius, or give probe in its place." if sim.probe is None else ""
    messages = (
        "locate does not invert features: features(h, *locate(h, x)) is not x at level {}. "
        "Correct it, set radius if it holds only near the origin, or give probe in its place.",
        source + " returns an action that is not in actions, at level {}." + remedy,
        "affine=True, but features are not affine in the action at level {}. Pass affine=False.",
        "stochastic=False, but step gives different results for different keys at level {}. "
        "Pass stochastic=True.",
    )
    for levels, message in zip(violations, messages, strict=True):
        if np.any(levels):
            raise ValueError(message.format(np.argmax(levels)))


def falsely_affine(sim: Simulator, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
    if not sim.affine or isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    expansion = affine_features(sim, h, state, action.dtype)
    return ~expansion.matches(action, sim.features(h, state, action))


def _at_one_query(key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array) -> Violations:
    query_key, action_key, *step_keys = jax.random.split(key, 4)
    state, action, _, wanted = draw_query(query_key, sim, signature, h, homogeneous=True)
    other = sim.actions.sample(action_key, signature.dtype)
    inverse = random = jnp.bool_(False)
    if wanted is not None:
        slack = jnp.finfo(wanted.dtype).eps ** 0.5 * jnp.linalg.norm(wanted)
        inverse = ~(jnp.linalg.norm(sim.features(h, state, action) - wanted) <= slack)
    if not sim.stochastic:
        for tried in (action, other):
            outcomes = [jax.tree.leaves(sim.step(key, h, state, tried)) for key in step_keys]
            random |= jnp.stack([_differ(*pair) for pair in zip(*outcomes, strict=True)]).any()
    affine = falsely_affine(sim, h, state, other)
    return Violations(inverse, ~sim.actions.contains(action), affine, random)


def _differ(first: jax.Array, second: jax.Array) -> jax.Array:
    if not is_float(first):
        return jnp.any(first != second)
    # Two compiled copies of one function may round differently. A NaN is reported elsewhere.
    slack = 64 * jnp.finfo(jnp.result_type(first)).eps * jnp.max(jnp.abs(first), initial=0)
    return jnp.any(jnp.abs(first - second) > slack)
