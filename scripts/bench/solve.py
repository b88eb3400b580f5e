"""`rr.solve` with its defaults on every problem of `solve_problems`.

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
from scripts.bench.solve_problems import PROBLEMS, VARIANTS

KEPT = Path("results/.progress/solve")
FIRST_SEED = 4000  # Earlier ones informed the defaults.
BENCHMARKS = PROBLEMS | VARIANTS


def _path(name: str, seed: int) -> Path:
    return KEPT / f"{name}.{seed}.json"


def measure(name: str, seeds: Sequence[int]) -> None:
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
        _path(name, seed).write_text(json.dumps(record))


def _report(name: str, records: list[dict[str, Any]]) -> None:
    scores, first = [it["score"] for it in records], records[0]

    def shown(score: float) -> str:
        return f"{score:.5g} ({100 * (score - first['reference']) / abs(first['reference']):+.2f}%)"

    met = sum(score >= first["target"] for score in scores)
    steps = statistics.median(it["steps"] for it in records)
    print_row(
        *(name, f"{first['reference']:.5g}", shown(statistics.median(scores)), shown(min(scores))),
        *(f"{met}/{len(scores)}", f"{first['seconds']:.0f}", f"{steps / 1e6:.1f}M"),
    )


def main(names: Sequence[str] = tuple(BENCHMARKS), seeds: int = 5, here: bool = False) -> None:
    """Measure and report.

    Args:
        names: The problems.
        seeds: How many, for each.
        here: Measure in this process, and print nothing.
    """
    KEPT.mkdir(parents=True, exist_ok=True)
    wanted = range(FIRST_SEED, FIRST_SEED + seeds)
    if not here:
        print_setting()
        print_header("Problem", "Reference", "Median", "Worst", "On target", "Seconds", "Steps")
    for name in names:
        missing = [seed for seed in wanted if not _path(name, seed).exists()]
        if missing and here:
            measure(name, missing)
        elif missing:
            flags = ["--names", name, "--seeds", str(seeds), "--here"]
            subprocess.run([sys.executable, "-m", "scripts.bench.solve", *flags], check=True)
        if not here:
            _report(name, [json.loads(_path(name, seed).read_text()) for seed in wanted])


if __name__ == "__main__":
    tyro.cli(main)
