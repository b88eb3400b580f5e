"""What `restore=True` knows: the states of classic control, toy text and MuJoCo."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.envs.adapters.gym_driver import Driver
from jaxrl_recover.envs.adapters.gym_toy_text import TOY_TEXT

# How many of the state's first entries are angles, which are seen as a cosine and a sine.
_ANGLES = dict(
    CartPoleEnv=0, PendulumEnv=1, MountainCarEnv=0, Continuous_MountainCarEnv=0, AcrobotEnv=2
)
_MOTION = "qpos", "qvel", "act", "mocap_pos", "mocap_quat"
# The contact solver starts from its last answer. Ant and Humanoid read their bodies' positions
# before a step, and those are left from within the last one, so qpos does not give them.
_FIELDS = *_MOTION, "qacc_warmstart", "xpos", "xipos"


def restoring_driver(env: object) -> Driver:
    """Return the driver that knows how to get and set this environment's state."""
    plain = Driver(env, None, None)
    _check_known(plain.env.unwrapped)
    if wrappers := plain.added_wrappers():
        raise ValueError(
            f"restore=True cannot restore the wrapper {wrappers[0]}. Remove it, or "
            "give get_state and set_state."
        )
    if is_toy_text(plain.env.unwrapped):
        return Driver(env, lambda env: state_of(env.unwrapped), _set_number)
    return _MujocoDriver(env) if _is_mujoco(plain.env.unwrapped) else _ClassicDriver(env)


def state_of(env: Any) -> np.ndarray:
    """Return the state of an unwrapped environment that `restore=True` knows."""
    _check_known(env)
    if _is_mujoco(env):
        return np.concatenate([getattr(env.data, name).ravel() for name in _FIELDS])
    return np.array([env.s] if is_toy_text(env) else env.state, float)


def is_toy_text(env: object) -> bool:
    return type(env).__name__ in TOY_TEXT


def is_stock(driver: Driver) -> bool:
    """Return whether it is Gymnasium's own classic control or MuJoCo, with no added wrapper."""
    folders = "gymnasium.envs.classic_control.", "gymnasium.envs.mujoco."
    return type(driver.env.unwrapped).__module__.startswith(folders) and not driver.added_wrappers()


def _is_mujoco(env: object) -> bool:
    """Return whether it is a `MujocoEnv`, by name, since importing that class needs MuJoCo."""
    return any(kind.__name__ == "MujocoEnv" for kind in type(env).__mro__)


def _check_known(env: object) -> None:
    if (name := type(env).__name__) == "BlackjackEnv" or getattr(env, "fickle_passenger", False):
        hidden = "the dealer's card" if name == "BlackjackEnv" else "a fickle passenger's mind"
        raise ValueError(
            f"restore=True cannot serve this {name}: its state holds {hidden}, which is hidden "
            "from a policy. Give get_state and set_state: it then sees only the observation."
        )
    if name not in _ANGLES and not is_toy_text(env) and not _is_mujoco(env):
        raise ValueError(
            "restore=True knows CartPole, Pendulum, MountainCar, MountainCarContinuous, Acrobot, "
            f"Taxi, FrozenLake, CliffWalking and MuJoCo, but env is a {name}. "
            "Give get_state and set_state."
        )


class _MujocoDriver(Driver):
    def __init__(self, env: Any) -> None:
        super().__init__(env, lambda env: state_of(env.unwrapped), self._set_fields)
        self.data = env.unwrapped.data
        self.entries = sum(getattr(self.data, name).size for name in _MOTION)

    def _set_fields(self, env: object, state: np.ndarray) -> None:
        for name in _FIELDS:
            field = getattr(self.data, name)
            field.flat, state = state[: field.size], state[field.size :]


class _ClassicDriver(Driver):
    """A driver for classic control. It skips the wrappers, which only check and count."""

    def __init__(self, env: object) -> None:
        super().__init__(env, state_of, _set_state)
        self.env, self.timers = self.env.unwrapped, []
        self.angles = _ANGLES[type(self.env).__name__]

    def observe(self, vector: jax.Array) -> jax.Array:
        angles, rest = vector[: self.angles], vector[self.angles :]
        return jnp.append(jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1), rest)

    def step_from(
        self, h: int, rngs: Iterable[np.random.Generator], states: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.appends:
            return super().step_from(h, rngs, states, actions)
        # These states need no checks, so the loop holds little but the environment's own step.
        env: Any = self.env
        space, outcomes = env.action_space, []
        chosen = actions.astype(space.dtype).reshape(-1, *space.shape)
        # Python's own numbers are quicker to compute with, and to check for membership.
        rows = zip(states.tolist(), chosen if space.shape else chosen.tolist(), rngs, strict=False)
        for state, action, rng in rows:
            _set_state(env, state)
            env.np_random = rng
            _, reward, terminated, truncated, _ = env.step(action)
            outcomes.append((reward, env.state, terminated or truncated))
        rewards, following, ended = map(np.array, zip(*outcomes, strict=True))
        return rewards, following, ended | (h + 1 == self.time_limit)


def _set_number(env: Any, state: np.ndarray) -> None:
    env.unwrapped.s = int(state[0])


def _set_state(env: Any, state: object) -> None:
    # The second is CartPole's mark that the pole has fallen.
    env.state, env.steps_beyond_terminated = state, None
