"""First calls: each in a fresh process, with no compilation cache, beside the peer."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, peers

_DIM, _WIDTH = 256, 8
_MAPS = Path("/proc/self/maps")
# Near what `speed` tunes it to. The first answer's time hardly depends on that.
_PEER = peers.Peer("optax L-BFGS", "guessed", setting=10, window=10, start_scale=0.1)

Figures = dict[str, Any]


def main(trials: int = 5, case: str | None = None, seed: int = common.FIRST_SEED) -> None:
    """Medians over `trials` processes a row. With `case`, measure that one in this process."""
    if case is not None:
        print(json.dumps(CASES[case](seed)))
        return
    common.print_setting("optax")
    # The cases take each seed in turn, so that a slow spell of the machine hits all.
    runs = [{name: in_fresh_process(name, seed + i) for name in CASES} for i in range(trials)]

    def median(name: str, figure: str) -> float:
        return statistics.median(run[name][figure] for run in runs)

    common.print_header("First call", "Exact", "Seconds", "Core seconds", "Programs", "Memory maps")
    for name in CASES:
        times = (f"{median(name, it):.1f}" for it in ("seconds", "core"))
        counts = (f"{median(name, it):,.0f}" for it in ("programs", "maps"))
        common.print_row(name, common.share([run[name]["exact"] for run in runs]), *times, *counts)
    ours, peer, *_, second = CASES
    wall, core = (median(ours, it) / median(peer, it) for it in ("seconds", "core"))
    print(f"\nrecover over L-BFGS: {wall:.1f} in seconds, {core:.1f} in core seconds")
    print("The second plan compiled:", ", ".join(runs[0][second]["names"]))


def in_fresh_process(case: str, seed: int) -> Figures:
    command = [sys.executable, "-m", "scripts.bench.cold", "--case", case, "--seed", str(seed)]
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(printed)


def measure(call: Callable[[], Any], is_exact: Callable[[Any], Any]) -> Figures:
    """What `call` costs, from tracing to its answer. Checking the answer is not counted."""
    maps, core = count_maps(), time.process_time()
    with common.compilations() as names:
        result, seconds = common.timed(call)
    spent = {"seconds": seconds, "core": time.process_time() - core, "maps": count_maps() - maps}
    return {**spent, "programs": len(names), "names": names, "exact": bool(is_exact(result))}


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
    key, limit = jax.random.key(seed), common.EXACT_WEIGHT_ERROR["float32"]
    return measure(
        lambda: learn(key, v, x, y), lambda it: rr.parameter_error(it, rr.Network(v, w)) < limit
    )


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
    "`rr.recover`, d = 256, k = 8": lambda seed: network(recover_network, seed),
    "optax L-BFGS, on the same data": lambda seed: network(_PEER, seed),
    "`rr.recover` of `Polynomial(3)`, d = 5, n = 50,000": polynomial,
    "`rr.plan` on `budget_mdp`": lambda seed: plan(seed, earlier=0),
    "`rr.plan` on a second simulator of that shape": lambda seed: plan(seed, earlier=1),
}

if __name__ == "__main__":
    tyro.cli(main)
