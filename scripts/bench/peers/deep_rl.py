"""Stable-Baselines3 on the classic-control problems, with the settings of RL Zoo 2.9.2.

Give it an environment of its own:

    python -m venv .venv-peers
    .venv-peers/bin/pip install --editable . torch==2.13.0 stable-baselines3==2.9.2
    .venv-peers/bin/python -m scripts.bench.peers.deep_rl

Each run is added to results/solve_peers.json, and runs that are there already are skipped.
"""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from scripts.bench import grid_dp, harness
from scripts.bench.harness import measured
from scripts.bench.peers.records import outcome, record

SEED, EPISODES = 1000, 200

# (environment, algorithm) -> the steps, the copies of the environment, and the model's settings.
RUNS: dict[tuple[str, str], tuple[int, int, dict[str, Any]]] = {
    ("CartPole-v1", "PPO"): (
        100_000,
        8,
        dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
        | dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left),
    ),
    ("Pendulum-v1", "PPO"): (
        100_000,
        4,
        dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
    ),
    ("MountainCar-v0", "DQN"): (
        120_000,
        1,
        dict(learning_rate=4e-3, batch_size=128, buffer_size=10_000, learning_starts=1000)
        | dict(gamma=0.98, target_update_interval=600, train_freq=16, gradient_steps=8)
        | dict(exploration_fraction=0.2, exploration_final_eps=0.07)
        | dict(policy_kwargs=dict(net_arch=[256, 256])),
    ),
    ("Acrobot-v1", "PPO"): (1_000_000, 16, dict(n_steps=256, n_epochs=4, gae_lambda=0.94)),
    ("MountainCar-v0", "PPO"): (1_000_000, 16, dict(n_steps=16, n_epochs=4, gae_lambda=0.98)),
    ("Pendulum-v1", "TD3"): (
        20_000,
        1,
        dict(learning_rate=1e-3, buffer_size=200_000, learning_starts=10_000, gamma=0.98)
        | dict(policy_kwargs=dict(net_arch=[400, 300])),
    ),
}
NORMALIZED = {("Acrobot-v1", "PPO"), ("MountainCar-v0", "PPO")}


def train(name: str, algorithm: str) -> dict[str, Any]:
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.env_util import make_vec_env
    from stable_baselines3.noise import NormalActionNoise
    from stable_baselines3.vec_env import VecNormalize

    torch.set_num_threads(1)
    steps, copies, settings = RUNS[name, algorithm]
    env = make_vec_env(name, copies, seed=SEED)
    normalized = (name, algorithm) in NORMALIZED
    if normalized:
        env = VecNormalize(env)
    if algorithm == "TD3":
        settings = settings | dict(action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)))
    model = getattr(sb3, algorithm)("MlpPolicy", env, seed=SEED, device="cpu", **settings)
    _, cost = measured(model.learn, steps)

    def act(observations: np.ndarray) -> np.ndarray:
        seen = env.normalize_obs(observations) if normalized else observations
        return model.predict(seen, deterministic=True)[0]

    returns = play(name, act)
    packages = ("stable-baselines3", "torch", "gymnasium")
    notes = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    stderr = returns.std(ddof=1) / len(returns) ** 0.5
    return outcome(returns.mean(), stderr, model.num_timesteps, cost, notes)


def play(name: str, act: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The returns of fresh episodes. Pendulum's start where those of grid DP do."""
    import gymnasium

    starts = grid_dp.starts(grid_dp.Pendulum()) if name == "Pendulum-v1" else None
    envs = [gymnasium.make(name) for _ in range(EPISODES if starts is None else len(starts))]
    seen = np.stack([env.reset(seed=10 * SEED + row)[0] for row, env in enumerate(envs)])
    for row, start in enumerate(() if starts is None else starts):
        envs[row].unwrapped.state = start
        seen[row] = np.cos(start[0]), np.sin(start[0]), start[1]
    returns, running = np.zeros(len(envs)), np.ones(len(envs), bool)
    while running.any():
        for row, action in zip(np.flatnonzero(running), act(seen[running]), strict=True):
            seen[row], reward, terminated, truncated, _ = envs[row].step(action)
            returns[row] += reward
            running[row] = not (terminated or truncated)
    return returns


def main() -> None:
    for run in RUNS:
        record(run[0], f"Stable-Baselines3 {run[1]}", SEED, lambda run=run: train(*run))


if __name__ == "__main__":
    harness.run(main)
