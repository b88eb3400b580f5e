"""Certificates for continuous actions: named concave problems, and random scenario trees.

Every run is of `rr.solve` with an `epsilon` and a budget, and with no other setting. A named
problem's has a fresh process, so its time includes compilation. The trees share their programs.
Results are kept as they come, and a second run resumes.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence

import jax

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.concave_problems import Stocks, box_lqr, liquidation, reservoirs
from scripts.bench.harness import cold, kept, measured, print_header, print_row, share

FIRST_SEED = 7000  # The bound was tuned on seeds below this.
TREE_SHARE = 0.02  # Of the optimal cost.


def _chain() -> rr.Simulator:
    return dataclasses.replace(rr.envs.serial_chain().simulator, average=False, horizon=30)


# Each problem, about the size of its optimal return, and the share of that to certify.
PROBLEMS: dict[str, tuple[Callable[[], rr.Simulator], float, float]] = {
    "box_lqr": (box_lqr, 340, 0.01),
    "lqr_100": (lambda: rr.envs.noisy_lqr(jax.random.key(0), 100, 25).simulator, 2343, 0.02),
    "hedging": (lambda: rr.envs.hedging().simulator, 11.1, 0.03),
    "battery": (lambda: rr.envs.battery().simulator, 263.7, 0.03),
    "chain": (_chain, 445, 0.05),
    "reservoirs": (reservoirs, 150, 0.02),
    "liquidation": (liquidation, 10, 0.02),
}


def _solve(
    seed: int, sim: rr.Simulator, size: float, wanted: float, budget: int
) -> tuple[rr.SolveResult, dict[str, float]]:
    result, cost = measured(
        rr.solve, jax.random.key(seed), sim, epsilon=wanted * size, budget=budget
    )
    gap = math.inf if result.gap is None else 100 * float(result.gap.mean) / size
    found = {"value": float(result.value.mean), "gap": gap, "certified": bool(result.ok)}
    costs = {"steps": int(result.steps), "seconds": cost.seconds, "cpu": cost.core_seconds}
    return result, found | costs


def _solve_named(name: str, seed: int, budget: int) -> dict[str, float]:
    build, size, wanted = PROBLEMS[name]
    return _solve(seed, build(), size, wanted, budget)[1]


def _solve_tree(seed: int, budget: int) -> dict[str, float]:
    tree = Stocks.random(seed)
    best = tree.optimum()
    result, found = _solve(seed, tree.simulator, -best, TREE_SHARE, budget)
    below = result.bound is not None and result.bound.mean + 2 * result.bound.stderr < best
    return found | {"loss": 100 * (tree.value(result.policy) / best - 1), "below": bool(below)}


def main(
    names: Sequence[str] = tuple(PROBLEMS),
    seeds: int = 3,
    trees: int = 200,
    budget: int = 4 * 10**8,
    tree_budget: int = 3 * 10**7,
    first_seed: int = FIRST_SEED,
) -> None:
    """Measure and report.

    Args:
        names: The named problems.
        seeds: How many, for each.
        trees: Random problems of two stocks, with 3 levels and 8 outcomes on each.
        budget: Of each named problem.
        tree_budget: Of each tree.
        first_seed: Of the runs, and of the trees.
    """
    titles = "Epsilon, %", "Value", "Gap, %", "Certified", "Steps", "Seconds", "Core seconds"
    print_header("Problem", *titles)
    for name in names:
        runs = [
            kept(f"certify/{name}.{budget}.{seed}", cold, _solve_named, name, seed, budget)
            for seed in harness.seeds(seeds, first_seed)
        ]
        middle = {it: statistics.median(run[it] for run in runs) for it in runs[0]}
        print_row(
            name,
            *(f"{100 * PROBLEMS[name][2]:g}", f"{middle['value']:.5g}", f"{middle['gap']:.2f}"),
            share([run["certified"] for run in runs]),
            *(f"{middle[it]:,.0f}" for it in ("steps", "seconds", "cpu")),
        )
    runs = [
        kept(f"certify/tree.{tree_budget}.{seed}", _solve_tree, seed, tree_budget)
        for seed in harness.seeds(trees, first_seed)
    ]
    if runs:
        certified = [run for run in runs if run["certified"]]
        middle = {it: statistics.median(run[it] for run in runs) for it in ("gap", "cpu")}
        print(
            f"Of {trees} trees, {len(certified)} were certified to {TREE_SHARE:.0%}, "
            f"{sum(run['loss'] > 100 * TREE_SHARE for run in certified)} of them wrongly. The "
            f"median gap was {middle['gap']:.2f}%, and the largest loss "
            f"{max(run['loss'] for run in runs):.2f}%. {sum(run['below'] for run in runs)} bounds "
            "were over two standard errors below the optimum. The median run took "
            f"{middle['cpu']:.1f} core seconds."
        )


if __name__ == "__main__":
    harness.run(main)
