"""First calls: each in a fresh process, with no compilation cache, beside the peer."""

import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, cold, measured, print_header, print_row, share
from scripts.bench.peers.optimisers import Peer
from scripts.bench.teachers import is_exact

_DIM, _WIDTH = 256, 8
_MAPS = Path("/proc/self/maps")
# Near what `speed` tunes it to. The first answer's time hardly depends on that.
_PEER = Peer("optax L-BFGS", "guessed", setting=10, window=10, start_scale=0.1)

Figures = dict[str, Any]


def main(trials: int = 5, seed: int = FIRST_SEED) -> None:
    """Report medians over `trials` processes a row."""
    # The cases take each seed in turn, so that a slow spell of the machine hits all.
    runs = [{name: cold(CASES[name], it) for name in CASES} for it in harness.seeds(trials, seed)]

    def median(name: str, figure: str) -> float:
        return statistics.median(run[name][figure] for run in runs)

    print_header("First call", "Exact", "Seconds", "Core seconds", "Programs", "Memory maps")
    for name in CASES:
        times = (f"{median(name, it):.1f}" for it in ("seconds", "core"))
        counts = (f"{median(name, it):,.0f}" for it in ("programs", "maps"))
        print_row(name, share([run[name]["exact"] for run in runs]), *times, *counts)
    ours, peer, *_, second = CASES
    wall, core = (median(ours, it) / median(peer, it) for it in ("seconds", "core"))
    print(f"\nrecover over L-BFGS: {wall:.1f} in seconds, {core:.1f} in core seconds")
    print("The second plan compiled:", ", ".join(runs[0][second]["names"]))


def measure(call: Callable[[], Any], is_right: Callable[[Any], Any]) -> Figures:
    """Return what `call` costs, from tracing to its answer. Checking the answer is not counted."""
    before = count_maps()
    result, cost = measured(call)
    spent = {"seconds": cost.seconds, "core": cost.core_seconds, "maps": count_maps() - before}
    programs = {"programs": len(cost.programs), "names": cost.programs}
    return spent | programs | {"exact": bool(is_right(result))}


def count_maps() -> int:
    """Each compiled program holds some, and Linux allows a process 65,530."""
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def network(learn: Callable[..., rr.Network], seed: int) -> Figures:
    """The teacher is made in NumPy, so that nothing is compiled or imported beforehand."""
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(rows, _WIDTH)))[0] for rows in (_WIDTH, _DIM))
    v, w = rng.choice([-1.0, 1.0], _WIDTH), left * np.linspace(1, 2, _WIDTH) @ right.T
    x = rng.normal(size=(4 * _DIM * _WIDTH, _DIM))
    y = np.maximum(x @ w.T, 0) @ v
    v, w, x, y = (jax.device_put(it.astype("float32")) for it in (v, w, x, y))
    key = jax.random.key(seed)
    return measure(lambda: learn(key, v, x, y), lambda model: is_exact(model, rr.Network(v, w)))


def recover_network(key: jax.Array, _: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
    return rr.recover(key, rr.TwoLayer(_WIDTH), x, y).model


def polynomial(seed: int) -> Figures:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(50_000, 5)).astype("float32")
    y = ((x @ rng.normal(size=(5, 3)) + 1).prod(axis=1)).astype("float32")
    key = jax.random.key(seed)
    return measure(lambda: rr.recover(key, rr.Polynomial(3), x, y), lambda fit: fit.ok)


def plan(seed: int, earlier: int) -> Figures:
    """A plan on a simulator with functions of its own, after `earlier` of the same shape."""
    problem, key = rr.envs.budget_mdp(jax.random.key(seed)), jax.random.key(seed + 1)

    def new_simulator() -> rr.Simulator:
        return dataclasses.replace(problem.simulator, step=lambda *it: problem.simulator.step(*it))

    plans = [rr.plan(key, new_simulator(), problem.family) for _ in range(earlier)]
    sim = new_simulator()
    return measure(
        lambda: rr.plan(key, sim, problem.family), lambda last: all(it.ok for it in [*plans, last])
    )


CASES: dict[str, Callable[[int], Figures]] = {
    "`rr.recover`, d = 256, k = 8": partial(network, recover_network),
    "optax L-BFGS, on the same data": partial(network, _PEER),
    "`rr.recover` of `Polynomial(3)`, d = 5, n = 50,000": polynomial,
    "`rr.plan` on `budget_mdp`": partial(plan, earlier=0),
    "`rr.plan` on a second simulator of that shape": partial(plan, earlier=1),
}

if __name__ == "__main__":
    harness.run(main, packages=("optax",))
