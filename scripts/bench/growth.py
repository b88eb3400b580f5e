"""How warm time and peak memory grow at ten times the samples, the horizon or the actions.

Each size has a process of its own. Its memory is the whole peak, less that after the imports.
"""

import json
import resource
import subprocess
import sys
import warnings
from typing import Literal

import jax
import jax.numpy as jnp
import tyro

import jaxrl_recover as rr
from scripts.bench import common

Call = Literal["solve", "plan"]
BASES = {
    "solve": {"samples": 2048, "horizon": 10, "actions": 8},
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


def measure(call: Call, samples: int, horizon: int, actions: int) -> tuple[float, float]:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    sim, key, before = simulator(horizon, actions), jax.random.key(common.FIRST_SEED), peak()

    def run() -> object:
        if call == "solve":
            return rr.solve(key, sim, width=16, samples=samples)
        return rr.plan(key, sim, rr.Polynomial(2), samples=samples, labels="backup")

    return [common.timed(run)[1] for _ in range(2)][1], peak() - before


def main(here: tuple[Call, int, int, int] | None = None) -> None:
    """Measure and report. With `here`, measure only that call and those sizes."""
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    if here is not None:
        print(json.dumps(measure(*here)))
        return

    def afresh(call: str, sizes: dict[str, int]) -> list[float]:
        command = sys.executable, "-m", "scripts.bench.growth", "--here", call
        return json.loads(subprocess.check_output([*command, *map(str, sizes.values())]))

    common.print_setting()
    common.print_header(
        "Call", "Seconds", "MB", *(f"10 x {it}: time, memory" for it in BASES["plan"])
    )
    for call, base in BASES.items():
        seconds, memory = afresh(call, base)
        grown = [afresh(call, base | {name: 10 * size}) for name, size in base.items()]
        ratios = (f"{time / seconds:.1f}, {peak / memory:.1f}" for time, peak in grown)
        common.print_row(f"`{call}`", f"{seconds:.2f}", f"{memory:.0f}", *ratios)


if __name__ == "__main__":
    tyro.cli(main)
