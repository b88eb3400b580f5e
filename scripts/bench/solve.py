"""`rr.solve` with its defaults on `solve_problems`, beside the best of the recorded peers.

Each seed of each problem runs in a fresh process, so every time includes compilation. Results are
kept as they come, and a second run resumes. With `--limits`, each problem also runs under those
limits on `seconds`, and the report says how often a poor result owns up.
"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.continuous_problems import CHAINS, CONTINUOUS, mean_assets
from scripts.bench.harness import PROGRESS, cold, kept, measured, print_header, print_row, share
from scripts.bench.peers.records import best_peer
from scripts.bench.solve_problems import PROBLEMS, TABLES, VARIANTS

_FIRST_SEED = 6000  # Earlier ones informed the defaults.
BENCHMARKS = TABLES | PROBLEMS | VARIANTS | CHAINS | CONTINUOUS
POOR, GOOD = 0.05, 0.01  # Shares of the reference.
Record = dict[str, Any]


def measure(name: str, seed: int, limit: float | None) -> Record:
    benchmark = BENCHMARKS[name]()
    solve_key, score_key = jax.random.split(jax.random.key(seed))
    result, cost = measured(rr.solve, solve_key, benchmark.simulator, seconds=limit)
    reference = float(benchmark.reference)
    score = float(benchmark.score(result.policy, score_key).mean)
    # Under a policy that was cut short, assets may grow without end.
    saves = name == "savings" and limit is None
    return {
        "score": score,
        "reference": reference,
        "loss": (reference - score) / abs(reference),
        "on_target": bool(score >= benchmark.target),
        "seconds": cost.seconds,
        "core_seconds": cost.core_seconds,
        "steps": result.steps,
        "method": result.method,
        "value": [float(result.value.mean), float(result.value.stderr)],
        "predicted": float(result.predicted),
        "gap": result.gap and float(result.gap.mean) / abs(reference),
        "doubts": int(result.doubt_flags),
    } | ({"assets": mean_assets(benchmark.simulator, result.policy)} if saves else {})


def _run(folder: Path, name: str, seed: int, limit: float | None) -> Record:
    return kept(folder.absolute() / f"{name}.{seed}.{limit}", cold, measure, name, seed, limit)


def _report(name: str, records: list[Record]) -> None:
    def median(field: str) -> float:
        return statistics.median(it[field] for it in records)

    first, worst = records[0], max(records, key=lambda it: it["loss"])
    bounded = all(it["gap"] is not None for it in records)
    print_row(
        *(name, first["method"], f"{first['reference']:.5g}"),
        *(
            f"{median('score'):.5g} ({median('loss'):.4%})",
            f"{worst['score']:.5g} ({worst['loss']:.4%})",
        ),
        *(share([it["on_target"] for it in records]), f"{median('gap'):.4%}" if bounded else ""),
        f"{median('seconds'):.1f} ({max(it['seconds'] for it in records):.1f})",
        *(f"{median('steps') / 1e6:.1f}M", share([it["doubts"] for it in records])),
        best_peer(name, first["reference"]),
    )


def _report_doubts(records: list[Record]) -> None:
    poor = [it["doubts"] or (it["gap"] or 0) > POOR for it in records if it["loss"] > POOR]
    good = [it["doubts"] for it in records if it["loss"] < GOOD]
    print(f"\nOver {POOR:.0%} off, with a doubt or a gap that shows it: {share(poor)}")
    print(f"Under {GOOD:.0%} off, with a doubt: {share(good)}")


def main(
    names: Sequence[str] = tuple(BENCHMARKS),
    seeds: int = 5,
    limits: Sequence[float] = (),
    first_seed: int = _FIRST_SEED,
    folder: Path = PROGRESS / "solve",
) -> None:
    """Measure and report.

    Args:
        names: The problems.
        seeds: How many, for each.
        limits: Short limits in seconds. Each is tried on one seed.
        first_seed: The others follow it.
        folder: Where results are kept as they come.
    """
    scores = "Reference", "Median (loss)", "Worst (loss)", "On target", "Gap"
    print_header("Problem", "Method", *scores, "Seconds (most)", "Steps", "Doubted", "Best peer")
    records, late = [], []
    for name in names:
        records += [_run(folder, name, seed, None) for seed in harness.seeds(seeds, first_seed)]
        if seeds:
            _report(name, records[-seeds:])
        for number, limit in enumerate(limits):
            records.append(_run(folder, name, first_seed + number, limit))
            late.append(records[-1]["seconds"] - limit)
    _report_doubts(records)
    if late:
        print(f"Seconds past the limit: {statistics.median(late):.1f}, and at most {max(late):.1f}")


if __name__ == "__main__":
    harness.run(main)
