"""Gymnasium's classic-control environments, whose states the adapter knows how to restore."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.envs.adapters.gym_driver import Driver

# How many of the state's first entries are angles, which are seen as a cosine and a sine.
_ANGLES = dict(
    CartPoleEnv=0, PendulumEnv=1, MountainCarEnv=0, Continuous_MountainCarEnv=0, AcrobotEnv=2
)


class ClassicDriver(Driver):
    """It steps the environment without its wrappers, which only check and count."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, _get_state, _set_state)
        from gymnasium import wrappers
        from gymnasium.envs import classic_control

        angles = {getattr(classic_control, name): count for name, count in _ANGLES.items()}
        self.env, self.timers = env.unwrapped, []
        if type(self.env) not in angles:
            raise ValueError(
                "restore=True knows CartPole, Pendulum, MountainCar, MountainCarContinuous and "
                f"Acrobot, but env is a {type(self.env).__name__}. Give get_state and set_state."
            )
        for kind in map(type, self.layers):
            if kind not in (
                wrappers.TimeLimit,
                wrappers.OrderEnforcing,
                wrappers.PassiveEnvChecker,
            ):
                raise ValueError(
                    f"restore=True cannot restore the wrapper {kind.__name__}. Remove it, or "
                    "give get_state and set_state."
                )
        self.angles = angles[type(self.env)]

    def observe(self, vector: jax.Array) -> jax.Array:
        angles, rest = vector[: self.angles], vector[self.angles :]
        return jnp.append(jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1), rest)

    def step_from(
        self, h: int, rngs: Iterable[np.random.Generator], states: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        # These states need no checks, so the loop holds little but the environment's own step.
        env: Any = self.env
        space, outcomes = env.action_space, []
        chosen = actions.astype(space.dtype).reshape(-1, *space.shape)
        # Python's own numbers are quicker to compute with, and to check for membership.
        rows = zip(states.tolist(), chosen if space.shape else chosen.tolist(), rngs, strict=False)
        for state, action, rng in rows:
            _set_state(env, state)
            env.np_random = rng
            _, reward, terminated, _, _ = env.step(action)
            outcomes.append((reward, env.state, terminated))
        rewards, following, ended = map(np.array, zip(*outcomes, strict=True))
        return rewards, following, ended | (h + 1 == self.time_limit)


def _get_state(env: Any) -> np.ndarray:
    return np.array(env.state, float)


def _set_state(env: Any, state: Any) -> None:
    # The second is CartPole's mark that the pole has fallen.
    env.state, env.steps_beyond_terminated = state, None
