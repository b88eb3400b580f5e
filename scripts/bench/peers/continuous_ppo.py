"""Rejax's PPO on three of `continuous_problems`, with ten times the time that `solve` takes.

    pip install rejax
    python -m scripts.bench.peers.continuous_ppo

Each of `SETTINGS` gets a tenth of that time on another seed, and the best then runs in full. PPO
sees the state and the level, both normalised. Its action is a place within the limits, and its
policy is scored without its noise. Training can diverge, so the best of ten stages is kept.
Each result is added to results/solve_peers.json.
"""

import importlib.metadata
import itertools
import time
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from gymnax.environments import spaces
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.mdp.limits import interval
from jaxrl_recover.mdp.simulator import Policy
from scripts.bench import harness
from scripts.bench.continuous_problems import CHAINS, CONTINUOUS
from scripts.bench.harness import measured
from scripts.bench.peers.records import outcome, record

SEED, OUR_SECONDS = 6000, 25
SETTINGS = [
    dict(learning_rate=rate, gae_lambda=trace)
    for rate, trace in itertools.product((1e-4, 5e-4), (0.8, 0.95))
]
_ENDLESS = 96  # An episode's steps, with no horizon. In longer ones a poor policy drifts far.


class Environment:
    """A simulator as Rejax wants it: it counts its levels, and resets itself."""

    default_params = types.SimpleNamespace(max_steps_in_episode=_ENDLESS)

    def __init__(self, sim: rr.Simulator) -> None:
        self.sim = sim

    def __deepcopy__(self, memo: dict) -> "Environment":
        return self

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (self.sim.actions.dim,))

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, self.reset(jax.random.key(0), params)[0].shape)

    def observe(self, h: jax.Array, state: Any) -> jax.Array:
        return jnp.append(ravel_pytree(state)[0], h * bool(self.sim.horizon))

    def place(self, h: jax.Array, state: Any, action: jax.Array) -> jax.Array:
        low, high = interval(self.sim.actions, self.sim.limits, h, state)
        return jnp.clip(low + (action + 1) / 2 * (high - low), low, high)

    def reset(self, key: jax.Array, params: Any) -> tuple:
        state = jnp.int32(0), self.sim.reset(key)
        return self.observe(*state), state

    def step(self, key: jax.Array, carried: tuple, action: jax.Array, params: Any) -> tuple:
        (h, state), (step_key, reset_key) = carried, jax.random.split(key)
        reward, following = self.sim.step(step_key, h, state, self.place(h, state, action))
        done, fresh = h + 1 == (self.sim.horizon or _ENDLESS), self.reset(reset_key, params)[1]
        carried = jax.tree.map(lambda a, b: jnp.where(done, a, b), fresh, (h + 1, following))
        return self.observe(*carried), carried, reward, done, {}


def train(sim: rr.Simulator, seed: int, seconds: float, settings: dict) -> tuple[Policy, int]:
    """Return the policy and its steps, after so many CPU seconds. The rate falls linearly."""
    import rejax

    env = Environment(sim)
    ppo = rejax.PPO.create(
        **dict(env=env, env_params=None, num_envs=128, num_steps=48, num_minibatches=8),
        **dict(num_epochs=4, ent_coef=0.0, gamma=0.98 if sim.average else sim.discount),
        **dict(normalize_observations=True, normalize_rewards=True, max_grad_norm=0.5, **settings),
    )

    @jax.jit
    def iterate(state: Any, share: float) -> Any:
        own = state.actor_ts.tx
        scaled = optax.GradientTransformation(
            own.init, lambda *it: (lambda u, s: (optax.tree.scale(share, u), s))(*own.update(*it))
        )

        def using(state: Any, tx: Any) -> Any:
            actor, critic = (it.replace(tx=tx) for it in (state.actor_ts, state.critic_ts))
            return state.replace(actor_ts=actor, critic_ts=critic)

        return using(ppo.train_iteration(using(state, scaled)), own)

    state = iterate(iterate(ppo.init_state(jax.random.key(seed)), 1.0), 1.0)
    started, stages = time.process_time(), {}
    while (left := 1 - (time.process_time() - started) / seconds) > 0:
        state = stages[int(10 * left)] = jax.block_until_ready(iterate(state, left))

    def act(state: Any, h: jax.Array, own: Any) -> jax.Array:
        seen = ppo.normalize_obs(state.obs_rms_state, env.observe(h, own))[None]
        mean = ppo.actor.apply(state.actor_ts.params, seen, method="_action_dist").mean()
        return env.place(h, own, mean[0])

    def worth(policy: Policy) -> float:
        return rr.evaluate(jax.random.key(1), sim, policy, 16 if sim.average else 4096).mean

    return max((Partial(act, it) for it in stages.values()), key=worth), int(state.global_step)


def _run(name: str) -> dict[str, Any]:
    benchmark = (CHAINS | CONTINUOUS)[name]()

    def tuned(settings: dict) -> float:
        policy = train(benchmark.simulator, 0, OUR_SECONDS, settings)[0]
        print(name, settings, score := benchmark.score(policy, jax.random.key(0)).mean, flush=True)
        return score

    best = max(SETTINGS, key=tuned)
    (policy, steps), cost = measured(train, benchmark.simulator, SEED, 10 * OUR_SECONDS, best)
    mean, stderr = benchmark.score(policy, jax.random.key(SEED))
    notes = f"rejax {importlib.metadata.version('rejax')}, {best}"
    return outcome(mean, stderr, steps, cost, notes)


def main(names: Sequence[str] = ("chain_4_9", "hedging", "battery")) -> None:
    for name in names:
        record(name, "Rejax PPO", SEED, lambda name=name: _run(name))


if __name__ == "__main__":
    harness.run(main)
