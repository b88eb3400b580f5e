"""Random episodes, and the test that `set_state` reproduces each of their steps."""

from typing import NamedTuple

import numpy as np

from jaxrl_recover.envs.adapters.gym_driver import Driver, Outcome

_EPISODES = 3
# Loose enough for a state in float32, and for a solver that starts from its last answer.
_TOLERANCE = 1e-5


class Transition(NamedTuple):
    h: int
    state: np.ndarray
    action: np.ndarray
    seed: int
    outcome: Outcome


def record(driver: Driver, actions: np.ndarray, horizon: int, steps: int) -> list[Transition]:
    """Whole episodes of random rows of `actions`, with no `set_state`: at least `steps` steps."""
    rng = np.random.default_rng(0)
    transitions: list[Transition] = []
    episodes = 0
    while episodes < _EPISODES or len(transitions) < steps:
        state, episodes = driver.reset(rng), episodes + 1
        for h in range(horizon):
            action, seed = rng.choice(actions), len(transitions)
            outcome = driver.step(np.random.default_rng(seed), action)
            transitions.append(Transition(h, state, action, seed, outcome))
            if any(timer._elapsed_steps != h + 1 for timer in driver.timers):
                raise ValueError(
                    "env's TimeLimit must count one step a level: apply it after any wrapper "
                    "that repeats actions, and give gymnasium.make max_episode_steps=-1"
                )
            state = outcome.state
            if outcome.terminated or outcome.truncated:
                break
    return transitions


def check_replay(driver: Driver, transitions: list[Transition]) -> None:
    """Replay backwards, so that whatever `set_state` leaves out has the wrong value."""
    for h, state, action, seed, recorded in reversed(transitions):
        driver.restore(h, state)
        replayed = driver.step(np.random.default_rng(seed), action)
        for name, *pair in zip(Outcome._fields, recorded, replayed, strict=True):
            first, second = map(driver.flat, pair) if name == "observation" else pair
            if not _alike(np.asarray(first, float), np.asarray(second, float)):
                raise ValueError(
                    f"get_state and set_state do not replay: step {h} gave the {name} {first}, "
                    f"and after set_state the same action gave {second}. They must cover all "
                    "that a step depends on, in wrappers too, and set_state must clear any mark "
                    "that an episode has ended (CartPole's steps_beyond_terminated). "
                    "Randomness must come from env.np_random."
                )


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    scale = np.max(np.abs(first), initial=1e-3, where=np.isfinite(first))
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
