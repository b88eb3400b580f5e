"""The peers' runs on the problems of `solve`. They are slow, so their results are committed."""

import json
import statistics
from collections.abc import Callable
from typing import Any

from scripts.bench.harness import RESULTS, Cost, write

PATH = RESULTS / "solve_peers.json"
_GYMNASIUM = {
    "pendulum_box": "Pendulum-v1",
    "mountain_car": "MountainCar-v0",
    "acrobot": "Acrobot-v1",
    "cartpole": "CartPole-v1",
}


def record(problem: str, method: str, seed: int, run: Callable[[], dict[str, Any]]) -> None:
    """Add `run()` to the results, unless that run is there already."""
    name = dict(problem=problem, method=method, seed=seed)
    if not any(name.items() <= row.items() for row in _read()):
        row = name | run()
        print(row, flush=True)
        rows = sorted([*_read(), row], key=lambda row: [row[field] for field in name])
        write(PATH, "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def outcome(mean: float, stderr: float, steps: int, cost: Cost, notes: str) -> dict[str, Any]:
    """Return what is recorded of one run. On a shared core, only its CPU seconds mean anything."""
    score = dict(mean=round(float(mean), 4), stderr=round(float(stderr), 4), steps=steps)
    times = dict(wall_seconds=round(cost.seconds, 2), cpu_seconds=round(cost.core_seconds, 2))
    return dict(**score, **times, notes=notes)


def best_peer(problem: str, reference: float) -> str:
    """Return the loss, CPU seconds and name of the method with the highest median return."""
    rows = [row for row in _read() if row["problem"] == _GYMNASIUM.get(problem, problem)]

    def median(method: str, field: str = "mean") -> float:
        return statistics.median(row[field] for row in rows if row["method"] == method)

    if not rows:
        return ""
    best = max(sorted({row["method"] for row in rows}), key=median)
    short = best.replace("least-squares Monte Carlo", "LSM").removeprefix("Stable-Baselines3 ")
    loss = (reference - median(best)) / abs(reference)
    return f"{loss:.2%} in {median(best, 'cpu_seconds'):.1f} s, {short}"


def _read() -> list[dict[str, Any]]:
    return json.loads(PATH.read_text()) if PATH.exists() else []
