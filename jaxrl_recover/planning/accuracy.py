"""A noisy plan's own estimate of its error, at 95% confidence.

Each level's fit holds draws of how its parameters might have come out. Taking one draw a level
as the truth gives one value of the error, and the estimate is a high quantile of those.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import Finite
from jaxrl_recover.numerics.arrays import choose, flatten_floats, take
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin_at_reset,
    random_actions,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.signature import Signature, find_signature
from jaxrl_recover.planning.simulator import State
from jaxrl_recover.planning.statewise import map_states
from jaxrl_recover.recovery.uncertainty import Uncertainty, draw_effects
from jaxrl_recover.tracing import compiled, replace

_REGRET_EPISODES, _GAP_EPISODES, _GAP_ACTIONS = 32, 512, 32
# The draws are linearised. From few labels, a network's true regret can exceed theirs.
_REGRET_MARGIN = 2
Stacks = tuple[Uncertainty, ...]
"""For each family, the uncertainty of every level."""


@compiled()
def bound_suboptimality(
    key: jax.Array, policy: GreedyPolicy, stacks: Stacks
) -> tuple[jax.Array, jax.Array]:
    """By the performance difference lemma: what a draw's best actions gain over the policy's.

    Also returns the simulator steps that this took on each level.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)

    def under_draw(draw: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset_key, step_key = jax.random.split(jax.random.fold_in(key, draw))
        models = map(partial(_perturbed, draw), policy.models, stacks)
        truth = replace(policy, models=tuple(models))

        def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, tuple[jax.Array, ...]]:
            def gain(state: State) -> tuple[jax.Array, jax.Array]:
                best, ours = truth.maximize(h, state), policy.maximize(h, state).action
                lead = truth.predict(h, state, best.action) - truth.predict(h, state, ours)
                return best.action, jnp.where(best.bounded, jnp.maximum(lead, 0), jnp.inf)

            actions, gains = map_states(sim, gain, episodes)
            after = advance(step_key, sim, signature, h, episodes, actions)
            return after, (
                jnp.where(episodes.running, gains, 0).mean(),
                after.steps - episodes.steps,
            )

        start = begin_at_reset(reset_key, sim, signature, _REGRET_EPISODES)
        gains, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
        return gains.sum(), steps

    regrets, steps = jax.lax.map(under_draw, jnp.arange(stacks[0].draws.shape[1]))
    return _REGRET_MARGIN * _upper_quantile(regrets), steps.sum(axis=0, dtype=jnp.int32)


@compiled()
def bound_q_error(
    key: jax.Array, policy: GreedyPolicy, stacks: Stacks
) -> tuple[jax.Array, jax.Array]:
    """The largest Q error over all levels and actions, at states reached from `reset`.

    Also returns the simulator steps that this took on each level.
    """
    sim = policy.sim
    signature = find_signature(sim, policy.dtype)
    reset_key, step_key, choice_key = jax.random.split(key, 3)
    # From greedy episodes to wholly random ones.
    exploration = jnp.linspace(-0.25, 1.25, _GAP_EPISODES)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, tuple[jax.Array, ...]]:
        coin_key, random_key, spread_key = jax.random.split(jax.random.fold_in(choice_key, h), 3)
        options = _all_actions(spread_key, policy, signature)

        def largest_errors(state: State) -> jax.Array:
            x = jax.vmap(partial(sim.features, h, state))(options).astype(policy.dtype)

            def under(index: int) -> jax.Array:
                uncertainty = take(stacks[index], h)
                effects = draw_effects(policy.model(index, h), uncertainty, x)
                return jnp.hypot(jnp.abs(effects).max(axis=1), 2 * uncertainty.floor)

            return policy.for_level(h, under)

        errors = map_states(sim, largest_errors, episodes)
        errors = jnp.where(episodes.running[:, None], errors, 0).max(axis=0)
        actions = jax.vmap(choose)(
            jax.random.uniform(coin_key, exploration.shape) < exploration,
            random_actions(random_key, sim, signature, _GAP_EPISODES),
            map_states(sim, partial(policy.maximize, h), episodes).action,
        )
        after = advance(step_key, sim, signature, h, episodes, actions)
        return after, (errors, after.steps - episodes.steps)

    start = begin_at_reset(reset_key, sim, signature, _GAP_EPISODES)
    errors, steps = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[1]
    return _upper_quantile(errors.max(axis=0)), steps


def _perturbed(draw: jax.Array, models: Any, stack: Uncertainty) -> Any:
    def one(model: Any, change: jax.Array) -> Any:
        vector, rebuild = flatten_floats(model)
        return rebuild(vector + change)

    return jax.vmap(one)(models, stack.draws[:, draw])


def _all_actions(key: jax.Array, policy: GreedyPolicy, signature: Signature) -> jax.Array:
    """A finite set's rows, or random points and the same pushed out to the boundary."""
    actions = policy.sim.actions
    if isinstance(actions, Finite):
        return actions.array
    inside = random_actions(key, policy.sim, signature, _GAP_ACTIONS)
    outside = jax.vmap(actions.project)(inside + 100 * (inside - inside.mean(axis=0)))
    return jnp.concatenate([inside, outside.astype(inside.dtype)])


def _upper_quantile(values: jax.Array) -> jax.Array:
    """One more draw would exceed the second largest of 64 with probability 2 / 65."""
    return jnp.sort(values)[-2]
