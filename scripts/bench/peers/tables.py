"""QuantEcon's `DiscreteDP` on the `TABLES` of `solve_problems`, scored as `rr.solve` is.

    pip install quantecon
    python -m scripts.bench.peers.tables

Each of its methods runs in a fresh process, and the quickest that reaches the target is kept. The
time covers writing the model out from its known law, numba's compilation and the solution, and
leaves out imports. It has no long-run criterion, so those problems get a discount of 0.9999.
"""

import json
import math
import os
import signal
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxrl_recover.envs.exact import ExactModel, grid, point_mass_law
from jaxrl_recover.envs.inventory import LostSales
from jaxrl_recover.envs.problem import poisson_sales
from jaxrl_recover.mdp.simulator import Policy, State
from scripts.bench import harness
from scripts.bench.harness import RESULTS, cold, print_header, print_row, timed, write
from scripts.bench.solve_problems import TABLES

LONG_RUN_DISCOUNT = 0.9999
_FINITE = ("backward_induction",)
_ENDLESS = "modified_policy_iteration", "policy_iteration", "value_iteration"


def _lost_sales_table(problem: LostSales) -> ExactModel:
    """With no capacity, stock is cut where a modeller would: 3 deviations above what is needed."""
    start, choices = np.asarray(problem.start), len(problem.simulator.actions.array)
    mean = float(problem.demand)
    needed = mean * (len(start) + 1)
    stock = np.arange((problem.capacity or math.ceil(needed + 3 * math.sqrt(needed))) + 1)
    left = poisson_sales(mean, len(stock))
    kept, queues = left @ stock, choices ** (len(start) - 1)
    costs = float(problem.holding) * kept + float(problem.penalty) * (mean - stock + kept)
    arrived = np.minimum(np.arange(choices)[:, None] + stock, stock[-1])
    shelf = (left @ np.eye(len(stock))[arrived]).transpose(1, 0, 2).reshape(-1, len(stock))
    # The later orders only move up one place.
    law = sparse.kron(sparse.csr_array(shelf), sparse.eye_array(queues), format="csr")
    sizes = len(stock), *[choices] * (len(start) - 1)
    rewards = np.repeat(-costs, queues * choices).reshape(-1, choices)
    first = point_mass_law(np.ravel_multi_index(tuple(start), sizes), len(rewards))
    return ExactModel(grid(*sizes), first, rewards, law)


def _solve(peer: Any, table: ExactModel, discount: float, horizon: int | None, method: str) -> Any:
    """The number of each state's action, (levels, S)."""
    allowed = np.isfinite(table.rewards)
    law = table.law if allowed.all() else table.law[np.flatnonzero(allowed)]
    with warnings.catch_warnings(action="ignore"):  # That no discount needs a horizon.
        model = peer.DiscreteDP(table.rewards[allowed], law, discount, *np.nonzero(allowed))
    if horizon is not None:
        return peer.backward_induction(model, horizon)[1]
    return model.solve(method, max_iter=10**7).sigma[None]


def _as_policy(table: ExactModel, actions: jax.Array, choices: np.ndarray) -> Policy:
    """Every table's states are a grid. A state beyond it acts as the nearest within."""
    states = jax.tree.leaves(table.states)[0].reshape(len(table.start), -1).astype(int)
    low, sizes = states.min(axis=0), tuple(np.ptp(states, axis=0) + 1)

    def act(choices: jax.Array, h: jax.Array, state: State) -> jax.Array:
        place = jnp.ravel(jax.tree.leaves(state)[0]).astype(int) - low
        return actions[choices[h, jnp.ravel_multi_index(tuple(place), sizes, mode="clip")]]

    return jax.tree_util.Partial(act, jnp.asarray(choices))


def measure(name: str, method: str, limit: int, numba_cache: str) -> dict[str, Any]:
    os.environ["NUMBA_CACHE_DIR"] = numba_cache
    from quantecon import markov

    benchmark = TABLES[name]()
    sim, problem = benchmark.simulator, benchmark.problem
    discount = LONG_RUN_DISCOUNT if sim.average else sim.discount
    signal.alarm(limit)  # It ends the process, even within compiled code.
    by_hand = isinstance(problem, LostSales)
    table, building = timed(_lost_sales_table, problem) if by_hand else timed(problem.tabulate)
    choices, solving = timed(_solve, markov, table, discount, sim.horizon, method)
    signal.alarm(0)
    score = benchmark.score(_as_policy(table, sim.actions.array, choices), jax.random.key(0)).mean
    return {
        "problem": name,
        "method": method,
        "discount": discount,
        "states": len(table.start),
        "loss": (benchmark.reference - score) / abs(benchmark.reference),
        "on_target": bool(score >= benchmark.target),
        "seconds": building + solving,
        "model_seconds": building,
    }


def _best(name: str, limit: int) -> dict[str, Any]:
    """Return the best method's record. One is stopped once it is slower than one on target."""
    records = []
    for method in _ENDLESS if TABLES[name]().simulator.horizon is None else _FINITE:
        with tempfile.TemporaryDirectory() as empty:
            try:
                records.append(record := cold(measure, name, method, limit, empty))
            except BrokenProcessPool:  # Its alarm ended it.
                continue
        if record["on_target"]:
            limit = min(limit, math.ceil(record["seconds"]))
    if not records:
        raise SystemExit(f"no method solved {name} in {limit} s. Give a larger --limit.")
    return min(records, key=lambda it: (0 if it["on_target"] else it["loss"], it["seconds"]))


def main(
    names: Sequence[str] = tuple(TABLES),
    limit: int = 120,
    results: Path = RESULTS / "table_peers.json",
) -> None:
    """Measure and report.

    Args:
        names: The problems.
        limit: The seconds after which a method is stopped.
        results: The file to write. Other problems that it holds are kept.
    """
    records = (
        {it["problem"]: it for it in json.loads(results.read_text())} if results.exists() else {}
    )
    print_header("Problem", "States", "Method", "Loss", "Seconds", "Of which the model")
    for name in names:
        best = records[name] = _best(name, limit)
        write(results, json.dumps(list(records.values()), indent=1) + "\n")
        times = (f"{best[it]:.2f}" for it in ("seconds", "model_seconds"))
        print_row(name, f"{best['states']:,}", best["method"], f"{best['loss']:.4%}", *times)


if __name__ == "__main__":
    harness.run(main)
