"""How warm time and peak memory grow at ten times one size, and how long a decision takes.

Each size has a process of its own. Its memory is the whole peak, less that after the imports.
"""

import json
import resource
import statistics
import subprocess
import sys
import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import tyro

import jaxrl_recover as rr
from scripts.bench import common

Call = Literal["solve", "pathwise", "plan"]
_DECISIONS = 4096
BASES = {
    "solve": {"samples": 2048, "horizon": 10, "actions": 8},
    "pathwise": {"states": 20, "horizon": 20, "actions": 4},
    "plan": {"samples": 16_384, "horizon": 20, "actions": 30},
}


def simulator(horizon: int, actions: int) -> rr.Simulator:
    """A noisy regulator, with a grid of pushes."""

    def step(key: jax.Array, h: jax.Array, x: jax.Array, push: jax.Array) -> tuple:
        return -(x @ x) - push**2, 0.7 * x + push + 0.1 * jax.random.normal(key, (2,))

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (2,))

    pushes = rr.Finite(jnp.linspace(-1, 1, actions))
    return rr.Simulator(
        horizon=horizon,
        actions=pushes,
        step=step,
        reset=reset,
        features=lambda h, x, push: jnp.append(x, push),
        probe=lambda key, h: (reset(key), pushes.sample(jax.random.fold_in(key, 1))),
        stochastic=True,
    )


def measure(call: Call, size: int, horizon: int, actions: int) -> tuple[float, float, float]:
    """Return the seconds, the megabytes, and the microseconds a state of a batch of decisions."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    sim, key, before = simulator(horizon, actions), jax.random.key(common.FIRST_SEED), peak()

    if call == "pathwise":
        sim = rr.envs.noisy_lqr(key, size, actions, horizon=horizon).simulator

    def run() -> Any:
        if call == "pathwise":
            return rr.solve(key, sim, method=rr.Pathwise(cycles=2))
        if call == "solve":
            return rr.solve(key, sim, width=16, samples=size)
        return rr.plan(key, sim, rr.Polynomial(2), samples=size, labels="backup")

    result, seconds = [common.timed(run) for _ in range(2)][1]
    memory, states = peak() - before, jax.vmap(sim.reset)(jax.random.split(key, _DECISIONS))
    decide = jax.jit(jax.vmap(result.policy, (None, 0)))
    waits = [common.timed(decide, 0, states)[1] for _ in range(9)]
    return seconds, memory, 1e6 * statistics.median(waits) / _DECISIONS


def main(
    calls: Sequence[Call] = get_args(Call), here: tuple[Call, int, int, int] | None = None
) -> None:
    """Measure and report. With `here`, measure only that call and those sizes."""
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    if here is not None:
        print(json.dumps(measure(*here)))
        return

    def afresh(call: str, sizes: dict[str, int]) -> list[float]:
        command = sys.executable, "-m", "scripts.bench.growth", "--here", call
        return json.loads(subprocess.check_output([*command, *map(str, sizes.values())]))

    common.print_setting()
    sizes = (f"10 x {it}: time, memory" for it in ("samples or states", "horizon", "actions"))
    common.print_header("Call", "Seconds", "MB", *sizes, "Microseconds a decision")
    for call in calls:
        base = BASES[call]
        seconds, memory, wait = afresh(call, base)
        grown = [afresh(call, base | {name: 10 * size}) for name, size in base.items()]
        ratios = (f"{time / seconds:.1f}, {peak / memory:.1f}" for time, peak, _ in grown)
        common.print_row(f"`{call}`", f"{seconds:.2f}", f"{memory:.0f}", *ratios, f"{wait:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
