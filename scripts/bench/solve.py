"""`rr.solve` with its defaults on `solve_problems`, beside the best of the recorded peers.

Each problem runs in a fresh process, so the time of its first seed includes compilation. Results
are kept as they come, and a second run resumes.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import tyro

import jaxrl_recover as rr
from scripts.bench.common import print_header, print_row, print_setting, timed
from scripts.bench.solve_peers_rl import RESULTS as PEERS
from scripts.bench.solve_problems import PROBLEMS, VARIANTS

KEPT = Path("results/.progress/solve")
FIRST_SEED = 4000  # Earlier ones informed the defaults.
BENCHMARKS = PROBLEMS | VARIANTS
_GYMNASIUM = {
    "pendulum_box": "Pendulum-v1",
    "mountain_car": "MountainCar-v0",
    "acrobot": "Acrobot-v1",
    "cartpole": "CartPole-v1",
}


def _path(kept: Path, name: str, seed: int) -> Path:
    return kept / f"{name}.{seed}.json"


def measure(kept: Path, name: str, seeds: Sequence[int]) -> None:
    benchmark = BENCHMARKS[name]()
    for seed in seeds:
        solve_key, score_key = jax.random.split(jax.random.key(seed))
        result, seconds = timed(rr.solve, solve_key, benchmark.simulator)
        score = benchmark.score(result.policy, score_key)
        record = {
            "score": float(score.mean),
            "stderr": float(score.stderr),
            "reference": float(benchmark.reference),
            "target": float(benchmark.target),
            "seconds": seconds,
            "compiled": seed == seeds[0],
            "cores": len(os.sched_getaffinity(0)),
            "steps": result.steps,
            "value": float(result.value.mean),
            "predicted": float(result.predicted),
        }
        _path(kept, name, seed).write_text(json.dumps(record))


def best_peer(name: str, reference: float) -> str:
    """The method with the highest median return, and its CPU seconds."""
    rows = [
        it for it in json.loads(PEERS.read_text()) if it["problem"] == _GYMNASIUM.get(name, name)
    ]

    def median(method: str, field: str = "mean") -> float:
        return statistics.median(it[field] for it in rows if it["method"] == method)

    if not rows:
        return ""
    best = max(sorted({it["method"] for it in rows}), key=median)
    short = best.replace("least-squares Monte Carlo", "LSM").removeprefix("Stable-Baselines3 ")
    off = (median(best) - reference) / abs(reference)
    return f"{off:+.2%} in {median(best, 'cpu_seconds'):.1f} s, {short}"


def _report(name: str, records: list[dict[str, Any]]) -> None:
    scores, first = [it["score"] for it in records], records[0]

    def shown(score: float) -> str:
        return f"{(score - first['reference']) / abs(first['reference']):+.2%}"

    met = sum(score >= first["target"] for score in scores)
    steps = statistics.median(it["steps"] for it in records)
    print_row(
        *(name, f"{first['reference']:.5g}", shown(statistics.median(scores)), shown(min(scores))),
        *(f"{met}/{len(scores)}", f"{first['seconds']:.0f}", f"{steps / 1e6:.0f}M"),
        best_peer(name, first["reference"]),
    )


def main(
    names: Sequence[str] = tuple(BENCHMARKS), seeds: int = 5, kept: Path = KEPT, here: bool = False
) -> None:
    """Measure and report.

    Args:
        names: The problems.
        seeds: How many, for each.
        kept: Where results are kept as they come.
        here: Measure in this process, and print nothing.
    """
    kept.mkdir(parents=True, exist_ok=True)
    wanted = range(FIRST_SEED, FIRST_SEED + seeds)
    if not here:
        print_setting()
        scores = "Reference", "Median", "Worst", "On target"
        print_header("Problem", *scores, "Seconds", "Steps", "Best peer")
    for name in names:
        missing = [seed for seed in wanted if not _path(kept, name, seed).exists()]
        if missing and here:
            measure(kept, name, missing)
        elif missing:
            flags = ["--names", name, "--seeds", str(seeds), "--kept", str(kept), "--here"]
            subprocess.run([sys.executable, "-m", "scripts.bench.solve", *flags], check=True)
        if not here:
            _report(name, [json.loads(_path(kept, name, seed).read_text()) for seed in wanted])


if __name__ == "__main__":
    tyro.cli(main)
