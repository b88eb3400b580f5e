"""Seconds per exact recovery, beside general-purpose optimisers that are tuned in the same run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, peers

Learner = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], rr.Network]
_GRADIENTS = 50


def main(
    dim: int = 256, widths: tuple[int, ...] = (8, 16), trials: int = 20, tuning_trials: int = 6
) -> None:
    """Time float32 recovery of standard ReLU teachers from 4dk samples.

    Above width 8 the peers are slow: there are half the trials, and only the best of them, L-BFGS.
    """
    common.print_setting("optax", "optimistix")
    for width in widths:
        wide = width > 8
        optimisers = list(peers.OPTIMISERS)[: 1 if wide else None]
        compare(dim, width, -(-trials // (1 + wide)), -(-tuning_trials // (1 + wide)), optimisers)


@jax.jit
@jax.default_matmul_precision("highest")
def plain_gradients(key: jax.Array, v: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
    """The unit of work: the squared loss's gradient in w, taken in a compiled loop."""

    def loss(w: jax.Array) -> jax.Array:
        return jnp.mean((jax.nn.relu(x @ w.T) @ v - y) ** 2)

    start = x[: len(v)] / x.shape[1]
    w = jax.lax.fori_loop(0, _GRADIENTS, lambda _, w: w - 0.1 * jax.grad(loss)(w), start)
    return rr.Network(v, w)


def gradient_seconds(x: jax.Array, y: jax.Array, width: int) -> float:
    arguments = jax.random.key(0), jnp.ones(width, x.dtype), x, y
    return common.timed(plain_gradients, *arguments)[1] / _GRADIENTS


def run_on_teachers(
    dim: int, width: int, learner: Learner, seeds: Sequence[int], limit: float = math.inf
) -> tuple[float, int]:
    """Return the total seconds and the successes. It gives up once the seconds pass `limit`."""
    total, successes = 0.0, 0
    for seed in seeds:
        key, teacher, x, y = common.sample_teacher(seed, dim, width, 4 * dim * width, "float32")
        model, seconds = common.timed(learner, key, teacher.v, x, y)
        total += seconds
        successes += rr.parameter_error(model, teacher) < common.EXACT_WEIGHT_ERROR["float32"]
        if total > limit:
            break
    return total, int(successes)


def tuned(optimiser: str, dim: int, width: int, trials: int) -> peers.Peer:
    """Return the peer with the fewest seconds for a success, on seeds that are not reported."""
    run, lowest = partial(run_on_teachers, dim, width), math.inf

    def cost(peer: peers.Peer) -> float:
        nonlocal lowest
        run(dataclasses.replace(peer, window=0), [0])  # Compiles it.
        total, successes = run(peer, range(trials), lowest * trials)
        each = total / successes if successes else math.inf
        lowest = min(lowest, each)
        return each

    return peers.tune(optimiser, cost)


def compare(dim: int, width: int, trials: int, tuning_trials: int, optimisers: list[str]) -> None:
    run = partial(run_on_teachers, dim, width)

    def ours(key: jax.Array, _: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
        return rr.recover(key, rr.TwoLayer(width), x, y).model

    learners: dict[str, Learner] = {"`rr.recover`": ours}
    for optimiser in optimisers:
        learners[optimiser] = tuned(optimiser, dim, width, tuning_trials)
        print(learners[optimiser], flush=True)
    told = dataclasses.replace(learners["optax L-BFGS"], signs="told")
    learners["optax L-BFGS, told the teacher's signs"] = told

    learners["gradients"] = plain_gradients

    for learner in learners.values():
        run(learner, [0])  # Compiles it.
    # Every learner takes each problem in turn, so that a slow spell of the machine hits all.
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)
    run(ours, seeds)  # A fallback compiles when a problem first reaches it.
    totals = np.sum([[run(learner, [seed]) for learner in learners.values()] for seed in seeds], 0)
    *rows, (_, (gradient_seconds, _)) = zip(learners, totals, strict=True)
    unit = gradient_seconds / trials / _GRADIENTS
    common.print_header("k", "Method", "Exact", "Seconds per exact recovery", "In gradients")
    for name, (seconds, successes) in rows:
        each = seconds / successes if successes else math.inf
        cells = f"{each:.3f}", f"{each / unit:,.0f}"
        common.print_row(width, name, f"{successes:.0f}/{trials}", *cells)


if __name__ == "__main__":
    tyro.cli(main)
