"""Dynamic programming on a grid, for deterministic problems whose state is two numbers.

The reference is the return of the grid's policy on the true dynamics, so some policy attains it.
"""

import dataclasses
import hashlib
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from scripts.bench.harness import kept

STARTS = 1000


@dataclasses.dataclass(frozen=True)
class Pendulum:
    """Gymnasium's swing-up. `torques` evenly spaced ones, or None for all within the limit."""

    mass: float = 1.0
    length: float = 1.0
    gravity: float = 10.0
    limit: float = 2.0
    torques: int | None = None
    horizon: int = 200

    bounds = (np.pi, 8.0)
    start_bounds = (np.pi, 1.0)
    periodic = True
    points = 721

    def step(self, xp: Any, angle: Any, speed: Any, torque: Any) -> tuple[Any, Any, Any]:
        """The reward, the angle (not wrapped) and the speed. `xp` is NumPy or JAX's."""
        cost = wrap(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
        push = 1.5 * self.gravity * xp.sin(angle) + 3 * torque / (self.mass * self.length)
        speed = xp.clip(speed + 0.05 * push / self.length, -8, 8)
        return -cost, angle + 0.05 * speed, speed

    def actions(self, count: int) -> np.ndarray:
        return np.linspace(-self.limit, self.limit, self.torques or count)


@dataclasses.dataclass(frozen=True)
class DoubleIntegrator:
    """A mass on a line, to be brought to rest at 0 by a bounded force, at a quadratic cost."""

    limit: float = 0.6
    horizon: int = 50

    bounds = (3.5, 2.0)
    start_bounds = (2.0, 1.0)
    periodic = False
    points = 481

    def step(self, xp: Any, position: Any, speed: Any, force: Any) -> tuple[Any, Any, Any]:
        cost = position**2 + 0.1 * speed**2 + 0.1 * force**2
        return -cost, position + 0.1 * speed + 0.005 * force, speed + 0.1 * force

    def actions(self, count: int) -> np.ndarray:
        return np.linspace(-self.limit, self.limit, count)


System = Pendulum | DoubleIntegrator


def wrap(angle: Any) -> Any:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def starts(system: System) -> np.ndarray:
    """The (STARTS, 2) states on which every method is scored, drawn as `reset` draws them."""
    return np.random.default_rng(1000).uniform(-1, 1, (STARTS, 2)) * system.start_bounds


def reference(system: System) -> dict[str, float]:
    """`played` is the mean return, `predicted` the grid's own, `binding` the share at the limit."""
    points = system.points
    # The digest changes with the dynamics and the starts too, so no stale answer is read.
    sample = np.array(system.step(np, *starts(system).T, 0.5)).round(6)
    digest = hashlib.sha256(f"{system} {system.bounds} {points}".encode() + sample.tobytes())
    return kept(
        f"grid_dp/{digest.hexdigest()[:16]}", lambda: _play(system, _values(system, points))
    )


def _interpolation(system: System, points: int, first: np.ndarray, second: np.ndarray) -> Any:
    """The sparse matrix that takes values on the grid to values at these states."""
    first = wrap(first) if system.periodic else first
    states = np.column_stack([it.ravel() for it in np.broadcast_arrays(first, second)])
    places = (np.clip(states / system.bounds, -1, 1) + 1) * (points - 1) / 2
    cells = np.minimum(places.astype(np.int32), points - 2)
    u, v = (places - cells).astype(np.float32).T
    weights = np.column_stack([(1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v])
    corners = (cells[:, :1] * points + cells[:, 1:]) + np.int32([0, 1, points, points + 1])
    rows = 4 * np.arange(len(states) + 1, dtype=np.int32)
    return csr_array((weights.ravel(), corners.ravel(), rows), (len(states), points**2))


def _values(system: System, points: int) -> list[np.ndarray]:
    """The value of each level, and of the end."""
    grid = np.meshgrid(*(np.linspace(-it, it, points) for it in system.bounds), indexing="ij")
    moves = []
    for action in system.actions(21):
        reward, *following = system.step(np, *grid, action)
        moves.append((np.float32(reward.ravel()), _interpolation(system, points, *following)))
    values = [np.zeros(points**2, np.float32)]
    for _ in range(system.horizon):
        best = np.full_like(values[0], -np.inf)
        for reward, matrix in moves:
            np.maximum(best, reward + matrix @ values[0], out=best)
        values.insert(0, best)
    return values


def _play(system: System, values: list[np.ndarray]) -> dict[str, float]:
    points, actions = round(len(values[0]) ** 0.5), system.actions(201)
    state, returns, binding = tuple(starts(system).T), np.zeros(STARTS), []
    predicted = _interpolation(system, points, *state) @ values[0]
    for ahead in values[1:]:
        rewards, *following = system.step(np, *(it[:, None] for it in state), actions)
        q = rewards + (_interpolation(system, points, *following) @ ahead).reshape(rewards.shape)
        chosen = actions[q.argmax(axis=1)]
        reward, *state = system.step(np, *state, chosen)
        returns += reward
        binding.append(np.mean(np.abs(chosen) == system.limit))
    found = dict(played=returns, predicted=predicted, binding=binding)
    return {name: float(np.mean(value)) for name, value in found.items()}
