"""Seconds per exact recovery, beside general-purpose optimisers that are tuned in the same run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, peers

Learner = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], rr.Network]


def main(dim: int = 256, width: int = 8, trials: int = 40, tuning_trials: int = 12) -> None:
    """Time float32 recovery of standard ReLU teachers from 4dk samples."""
    common.print_setting("optax", "optimistix")
    problem = partial(
        common.sample_teacher, dim=dim, width=width, count=4 * dim * width, dtype="float32"
    )

    def run(learner: Learner, seeds: Sequence[int], limit: float = math.inf) -> tuple[float, int]:
        """Total seconds and successes. It gives up once the seconds pass `limit`."""
        total, successes = 0.0, 0
        for seed in seeds:
            key, teacher, x, y = problem(seed)
            model, seconds = common.timed(learner, key, teacher.v, x, y)
            total += seconds
            successes += rr.parameter_error(model, teacher) < common.EXACT_WEIGHT_ERROR["float32"]
            if total > limit:
                break
        return total, int(successes)

    def tuned(optimiser: str) -> peers.Peer:
        lowest = math.inf

        def cost(peer: peers.Peer) -> float:
            nonlocal lowest
            run(dataclasses.replace(peer, window=0), [0])  # Compiles it.
            total, successes = run(peer, range(tuning_trials), lowest * tuning_trials)
            each = total / successes if successes else math.inf
            lowest = min(lowest, each)
            return each

        return peers.tune(optimiser, cost)

    def ours(key: jax.Array, _: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
        return rr.recover(key, rr.TwoLayer(width), x, y).model

    learners: dict[str, Learner] = {"`rr.recover`": ours}
    for optimiser in peers.OPTIMISERS:
        learners[optimiser] = tuned(optimiser)
        print(learners[optimiser], flush=True)
    told = dataclasses.replace(learners["optax L-BFGS"], signs="told")
    learners["optax L-BFGS, told the teacher's signs"] = told

    jax.clear_caches()
    run(lambda key, v, x, y: rr.Network(v, x[:width]), [0])  # Compiles what all share.
    compiling = [run(learner, [0])[0] - run(learner, [0])[0] for learner in learners.values()]
    # Every learner takes each problem in turn, so that a slow spell of the machine hits all.
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)
    totals = np.sum([[run(learner, [seed]) for learner in learners.values()] for seed in seeds], 0)
    common.print_header("Method", "Exact", "Seconds per exact recovery", "Compile seconds")
    for name, (seconds, successes), first in zip(learners, totals, compiling, strict=True):
        each = seconds / successes if successes else math.inf
        common.print_row(name, f"{successes:.0f}/{trials}", f"{each:.3f}", f"{first:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
