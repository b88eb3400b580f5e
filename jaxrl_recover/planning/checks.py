"""Checks of a simulator before it is planned on: of its claims, and of its identity."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, Shaped

from jaxrl_recover._jax import PyTree, compiled, is_eager
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin, begin_at_reset, random_actions
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import is_float
from jaxrl_recover.planning.policy import affine_features
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.planning.settings import CheckTuning

_FIXED_QUERIES = 16  # A checkpoint holds the simulator's answers to so many on each level.


def check_claims(
    key: Array, sim: Simulator, dtype: DTypeLike, tuning: CheckTuning
) -> Bool[Array, " horizon"]:
    """Return the levels on which the simulator contradicts its description.

    Called eagerly, it raises `ValueError` if there is one.
    """
    violations, contradicted = _find_violations(key, sim, dtype, _queries_a_level(sim, tuning))
    if not is_eager():
        return contradicted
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
    for levels, message in zip(np.asarray(violations).T, messages, strict=True):
        if levels.any():
            raise ValueError(message.format(np.argmax(levels)))
    return contradicted


def claim_steps(sim: Simulator, tuning: CheckTuning) -> int:
    """Return the steps of `check_claims` on each level: two actions a query, under two keys."""
    return 0 if sim.stochastic else 4 * _queries_a_level(sim, tuning)


def _queries_a_level(sim: Simulator, tuning: CheckTuning) -> int:
    return max(tuning.claim_queries // sim.horizon, tuning.min_claim_queries)


@compiled("dtype", "count", level=0)
def _find_violations(
    key: Array, sim: Simulator, dtype: DTypeLike, count: int
) -> tuple[Bool[Array, "horizon claims"], Bool[Array, " horizon"]]:
    """Return whether each claim fails at any of `count` queries a level, and whether any does."""
    signature = find_signature(sim, dtype)

    def on_level(h: Array) -> Array:
        keys = jax.random.split(jax.random.fold_in(key, h), count)
        return jax.vmap(lambda key: _violations_at_query(key, sim, signature, h))(keys).any(axis=0)

    violations = jax.lax.map(on_level, jnp.arange(sim.horizon, dtype=jnp.int32))
    return violations, violations.any(axis=1)


def _violations_at_query(
    key: Array, sim: Simulator, signature: Signature, h: Int[Array, ""]
) -> Bool[Array, " claims"]:
    """Return whether `locate`, `actions`, `affine` and `stochastic` fail at one random query."""
    keys = jax.random.split(key, 4)
    state, action, _, wanted = draw_query(keys[0], sim, signature, h, homogeneous=True)
    other = sim.actions.sample(keys[1], signature.dtype)
    not_inverse = is_random = jnp.bool_(False)
    if wanted is not None:
        round_off = jnp.finfo(wanted.dtype).eps ** 0.5 * jnp.linalg.norm(wanted)
        reached = sim.features(h, state, action).astype(wanted.dtype)
        not_inverse = ~(jnp.linalg.norm(reached - wanted) <= round_off)
    if not sim.stochastic:
        # A loop compiles the step once.
        trials = keys[np.array([2, 3, 2, 3])], jnp.stack([action, action, other, other])
        outcomes = jax.lax.map(lambda trial: sim.step(trial[0], h, state, trial[1]), trials)
        pairs = [(leaf[at], leaf[at + 1]) for leaf in jax.tree.leaves(outcomes) for at in (0, 2)]
        is_random = jnp.stack([_differ(*pair) for pair in pairs]).any()
    not_affine = is_falsely_affine(sim, h, state, other)
    return jnp.stack([not_inverse, ~sim.actions.contains(action), not_affine, is_random])


def is_falsely_affine(
    sim: Simulator, h: Int[Array, ""], state: State, action: Shaped[Array, "*action"]
) -> Bool[Array, ""]:
    """Return whether the features of this action contradict the simulator's `affine=True`."""
    if not sim.affine or isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    expansion = affine_features(sim, h, state, action.dtype)
    return ~expansion.matches(action, sim.features(h, state, action))


def _differ(first: Shaped[Array, "*shape"], second: Shaped[Array, "*shape"]) -> Bool[Array, ""]:
    """Return whether two arrays differ by more than round-off."""
    if not is_float(first):
        return jnp.any(first != second)
    # The order of a sum may vary from call to call. A NaN is reported elsewhere.
    round_off = 64 * jnp.finfo(jnp.result_type(first)).eps * jnp.max(jnp.abs(first), initial=0)
    return jnp.any(jnp.abs(first - second) > round_off)


@compiled("dtype", level=1)
def fixed_answers(sim: Simulator, dtype: DTypeLike) -> PyTree:
    """Return what the simulator does at fixed queries, by which a checkpoint recognises it.

    A simulator that cannot be probed plays fixed episodes instead.
    """
    signature = find_signature(sim, dtype)
    count = 1 if sim.sequential else _FIXED_QUERIES
    reset_key, query_key, step_key = jax.random.split(jax.random.key(0, impl="threefry2x32"), 3)

    def features(h: Array, episodes: Episodes, actions: Array) -> Array:
        """States are compared by their features, since they may also hold a clock or a serial."""
        return jax.vmap(partial(sim.features, h))(episodes.states, actions)

    def level(episodes: Episodes, h: Array) -> tuple[Episodes, PyTree]:
        key = jax.random.fold_in(query_key, h)
        if sim.locate is None and sim.probe is None:
            actions = random_actions(key, sim, signature, count)
        else:
            draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
            states, actions, *_ = jax.vmap(draw)(jax.random.split(key, count))
            episodes = begin(sim, signature, h, states, count)
        x = features(h, episodes, actions)
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (x, after.returns, after.running, features(h, after, actions))

    start = begin_at_reset(reset_key, sim, signature, count)
    first = features(jnp.int32(0), start, random_actions(query_key, sim, signature, count))
    answers = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return first, answers, sim.actions, sim.radius, sim.value_range
