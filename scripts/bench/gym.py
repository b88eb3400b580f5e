"""Quadratic plans for Gymnasium's pendulums, judged by the environments' own returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, print_header, print_row, share, timed


@dataclasses.dataclass(frozen=True)
class GymTask:
    name: str
    env: str
    horizon: int
    samples: int
    reach: tuple[float, ...]  # Probes are uniform within these of 0: the state, then the action.
    target: float  # The return that counts as success.
    start: tuple[float, ...] | None = None
    reward: Callable[..., np.ndarray] | None = None
    value_range: tuple[float, float] | None = None
    degree: int = 2
    most_trials: int = 1000  # Fewer for a slow task.


def quadratic_reward(h: int, states: np.ndarray, forces: np.ndarray, _: Any) -> np.ndarray:
    return -(states**2 @ [1, 10, 0.1, 0.1] + 0.01 * forces[:, 0] ** 2)


def get_state(env: Any) -> np.ndarray:
    if env.spec.id == "Pendulum-v1":
        angle, rate = env.unwrapped.state
        return np.array([(angle + np.pi) % (2 * np.pi) - np.pi, rate])
    return env.unwrapped.state_vector()


def set_state(env: Any, state: np.ndarray) -> None:
    if env.spec.id == "Pendulum-v1":
        env.unwrapped.state = state
    else:
        env.unwrapped.set_state(*np.split(state, 2))


BALANCE = GymTask("Pendulum from 0.2 rad", "Pendulum-v1", 100, 200, (0.2, 0.5, 2), -0.35, (0.2, 0))
CART = GymTask(
    "InvertedPendulum, own reward", "InvertedPendulum-v5", 200, 420, (0.5, 0.2, 1, 2, 3), 200
)
SWING = GymTask("Swing-up", "Pendulum-v1", 200, 500, (np.pi, 8, 2), -500, (np.pi, 0), most_trials=3)
TASKS = (
    BALANCE,
    dataclasses.replace(CART, value_range=(0, 200)),
    dataclasses.replace(
        CART,
        name="InvertedPendulum, quadratic reward",
        samples=42,
        reach=(0.1, 0.05, 0.1, 0.1, 0.5),
        reward=quadratic_reward,
    ),
    dataclasses.replace(BALANCE, name="Pendulum from 0.2 rad, few labels", samples=20),
    dataclasses.replace(BALANCE, name="Pendulum from 0.2 rad, wide probes", reach=SWING.reach),
    dataclasses.replace(SWING, value_range=(-3300, 0)),
    dataclasses.replace(SWING, name="Swing-up, degree 4", value_range=(-3300, 0), degree=4),
)


def main(
    trials: int = 20, first_seed: int = FIRST_SEED, only: str = "", dtype: str | None = None
) -> None:
    """Plan with backup labels, then run each policy once in an environment of its own.

    Args:
        trials: Seeds a task. A seed fixes the probes and the judged episode's reset.
        first_seed: The settings were tuned on seeds below the default.
        only: Run the tasks whose names hold this.
        dtype: The adapter's `dtype`.
    """
    titles = (
        "Labels a level",
        "Target",
        "Met",
        "Median return",
        "Worst",
        "`ok`",
        "Predicted",
        "Time",
    )
    print_header("Task", *titles)
    for task in (task for task in TASKS if only in task.name):
        sim = simulator(task, dtype)
        seeds = harness.seeds(min(trials, task.most_trials), first_seed)
        rows = [trial(task, sim, seed) for seed in seeds]
        returns, ok, predicted, seconds = np.transpose(rows)
        print_row(
            task.name,
            task.samples,
            task.target,
            share(returns >= task.target),
            f"{np.median(returns):.4g}",
            f"{returns.min():.4g}",
            share(ok),
            f"{np.median(predicted):.3g}",
            f"{np.median(seconds):.1f} s",
        )
    for task in (BALANCE, SWING):
        idle = real_return(task, lambda h, state: np.zeros(1), first_seed)
        print(f"{task.name}: no torque returns {idle:.4g}")
    print(f"{SWING.name}: energy pumping returns {real_return(SWING, pump, first_seed):.4g}")


def simulator(task: GymTask, dtype: str | None) -> rr.Simulator:
    reach = np.array(task.reach, float)
    return rr.envs.from_gymnasium(
        gymnasium.make(task.env),
        horizon=task.horizon,
        get_state=get_state,
        set_state=set_state,
        reward=task.reward,
        probe_states=rr.Box(-reach[:-1], reach[:-1]),
        probe_actions=rr.Box(-reach[-1], reach[-1]),
        start=task.start,
        value_range=task.value_range,
        dtype=dtype,
    )


def trial(task: GymTask, sim: rr.Simulator, seed: int) -> tuple[float, bool, float, float]:
    key, family = jax.random.key(seed), rr.Polynomial(task.degree)
    plan, seconds = timed(rr.plan, key, sim, family, labels="backup", samples=task.samples)
    start = sim.reset(key)
    predicted = plan.q(0, start, plan.policy(0, start))
    return real_return(task, plan.policy, seed), bool(plan.ok), float(predicted), seconds


def real_return(task: GymTask, policy: Callable[..., Any], seed: int) -> float:
    """One episode through Gymnasium's own interface, on its own reward."""
    with gymnasium.make(task.env) as env:
        env.reset(seed=seed)
        if task.start is not None:
            set_state(env, np.array(task.start))
        total = 0.0
        for h in range(task.horizon):
            action = np.asarray(policy(h, rr.envs.GymState(get_state(env))), np.float32)
            _, reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return total


def pump(h: int, state: rr.envs.GymState) -> np.ndarray:
    """A swing-up to compare with: gain the energy of the top, and balance once near it."""
    angle, rate = state.vector
    if abs(angle) < 0.5:
        return np.clip([-10 * angle - 2 * rate], -2, 2)
    shortfall = 15 * (1 - np.cos(angle)) - rate**2 / 2
    return np.clip([np.copysign(1, rate) * shortfall], -2, 2)


if __name__ == "__main__":
    harness.run(main, packages=("gymnasium", "mujoco"), float64=True)
