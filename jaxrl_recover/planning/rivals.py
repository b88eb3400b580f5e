"""Random episodes that try to earn more than a plan's Q says can be earned.

One that does shows the plan to be wrong, however far from the policy its reward lies.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin_at_reset,
    map_states,
    random_actions,
)
from jaxrl_recover.mdp.simulator import Signature, State
from jaxrl_recover.planning.policy import GreedyPolicy

# Over a long horizon chance earns little, so the steps are capped.
_MOST_STEPS, _FEWEST_EPISODES = 4096, 16
_SIGMAS = 5


def rival_lead(
    key: jax.Array, policy: GreedyPolicy, signature: Signature, count: int
) -> tuple[jax.Array, jax.Array]:
    """How far the best of up to `count` is surely ahead, and their steps on each level.

    Under noise, the luckiest one's actions are played as many times again.
    """
    sim, levels = policy.sim, jnp.arange(policy.sim.horizon, dtype=jnp.int32)
    if sim.sequential or not isinstance(sim.actions, Finite):
        return jnp.array(-jnp.inf, signature.dtype), jnp.zeros_like(levels)
    count = min(count, max(_MOST_STEPS // sim.horizon, _FEWEST_EPISODES))

    def value(state: State) -> jax.Array:
        return policy.predict(levels[0], state, policy.maximize(levels[0], state).action)

    def play(actions: jax.Array, key: jax.Array) -> tuple[jax.Array, PyTree]:
        reset_key, step_key = jax.random.split(key)

        def step(episodes: Episodes, h: jax.Array) -> tuple[Episodes, jax.Array]:
            after = advance(step_key, sim, signature, h, episodes, actions[h], since=0)
            return after, after.steps - episodes.steps

        start = begin_at_reset(reset_key, sim, signature, count)
        end, steps = jax.lax.scan(step, start, levels)
        leads = end.returns - map_states(sim, value, start).astype(signature.dtype)
        return jnp.broadcast_to(actions[:, jnp.argmax(leads), None], actions.shape), (leads, steps)

    action_key, play_key = jax.random.split(key)
    draw = jax.vmap(partial(random_actions, sim=sim, signature=signature, count=count))
    actions = draw(jax.random.split(action_key, sim.horizon))
    _, (leads, steps) = jax.lax.scan(play, actions, jax.random.split(play_key, 1 + sim.stochastic))
    repeated = Value.of(leads[-1])
    lead = repeated.mean - _SIGMAS * repeated.stderr if sim.stochastic else leads.max()
    return lead, steps.sum(axis=0, dtype=jnp.int32)
