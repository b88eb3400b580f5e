"""Certified gaps, wrong certificates on random tables, and endless problems.

Every run is of `rr.solve` with its defaults. A named problem's has a fresh process, so its time
includes compilation. Results are kept as they come, and a second run resumes.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.decisions import Growth, Table
from scripts.bench.harness import cold, kept, measured, print_header, print_row, timed

TABLE_SHARE = 0.02  # Of the range from the worst policy's return to the best one's.
# Each problem, and the gap to certify as a share of its known value. None asks for no certificate.
PROBLEMS: dict[str, tuple[Callable[[], Any], float | None]] = {
    **{f"max_call_{dim}": (partial(rr.envs.max_call, dim), 0.004) for dim in (5, 50)},
    **{f"put_{spot}": (partial(rr.envs.bermudan_put, spot), 0.004) for spot in (36, 40, 44)},
    "lost_sales_12": (partial(rr.envs.lost_sales, horizon=12), 0.015),
    **{
        f"{name}_{discount}": (partial(build, discount=discount), None)
        for name, build in (
            ("lost_sales", partial(rr.envs.lost_sales, horizon=None)),
            ("growth", Growth),
        )
        for discount in (0.95, 0.99)
    },
}


def _solve_named(name: str, seed: int) -> dict[str, float]:
    build, share = PROBLEMS[name]
    problem = build()
    exact = hasattr(problem, "value")
    known = float(problem.optimal_return if exact else problem.lower)
    epsilon = share and share * abs(known)
    result, cost = measured(rr.solve, jax.random.key(seed), problem.simulator, epsilon=epsilon)
    bound, gap = (np.nan if it is None else float(it.mean) for it in (result.bound, result.gap))
    loss = known - problem.value(result.policy) if exact else np.nan
    shares = {"gap": 100 * gap / abs(known), "loss": 100 * loss / abs(known)}
    found = {"value": float(result.value.mean), "bound": bound, "certified": bool(result.ok)}
    return {
        "known": known,
        **found,
        **shares,
        "seconds": cost.seconds,
        "core_seconds": cost.core_seconds,
    }


def _solve_table(seed: int) -> dict[str, float]:
    table = Table.random(seed)
    best = table.values()[0, 0]
    epsilon = TABLE_SHARE * (best - table.values(worst=True)[0, 0])
    result, seconds = timed(rr.solve, jax.random.key(seed), table.simulator, epsilon=epsilon)
    loss = (best - table.values(result.policy)[0, 0]) / epsilon
    below = result.bound is not None and result.bound.mean + 2 * result.bound.stderr < best
    return {"certified": bool(result.ok), "loss": loss, "below": bool(below), "seconds": seconds}


def main(names: Sequence[str] = tuple(PROBLEMS), seeds: int = 3, tables: int = 500) -> None:
    """Measure and report.

    Args:
        names: The named problems.
        seeds: How many, for each.
        tables: Random tables of 20 states, 4 actions and 8 levels.
    """
    titles = "Gap, %", "Worst true loss, %", "Certified", "Seconds", "Core seconds"
    print_header("Problem", "Known", "Value", "Bound", *titles)
    for name in names:
        runs = [
            kept(f"certify/{name}.{seed}", cold, _solve_named, name, seed)
            for seed in harness.seeds(seeds)
        ]
        middle = {it: statistics.median(run[it] for run in runs) for it in runs[0]}
        print_row(
            name,
            *(f"{middle[it]:.5g}" for it in ("known", "value", "bound")),
            *(f"{middle['gap']:.2f}", f"{max(run['loss'] for run in runs):.2f}"),
            harness.share([run["certified"] for run in runs]),
            *(f"{middle[it]:.0f}" for it in ("seconds", "core_seconds")),
        )
    runs = [kept(f"certify/table.{seed}", _solve_table, seed) for seed in harness.seeds(tables)]
    if runs:
        certified = [run for run in runs if run["certified"]]
        print(
            f"Of {tables} tables, {len(certified)} were certified, "
            f"{sum(run['loss'] > 1 for run in certified)} of them wrongly. The largest loss was "
            f"{max(run['loss'] for run in runs):.2f} epsilon. {sum(run['below'] for run in runs)} "
            "bounds were over two standard errors below the optimum. The median time was "
            f"{statistics.median(run['seconds'] for run in runs):.1f} s."
        )


if __name__ == "__main__":
    harness.run(main)
