"""Warm float32 times, beside general-purpose optimisers that are tuned in the same run."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, measured, print_header, print_row, share, timed
from scripts.bench.noise import cramer_rao
from scripts.bench.peers import optimisers
from scripts.bench.teachers import EXACT_WEIGHT_ERROR, is_exact, sample_teacher

Learner = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], rr.Network]
_GRADIENTS = 50
_NOISE = 0.1
_HANDICAP = 20  # A peer on wide networks gets this many times our time.


def exact(
    dim: int = 256, widths: tuple[int, ...] = (8, 16), trials: int = 20, tuning_trials: int = 6
) -> None:
    """Time the recovery of standard ReLU teachers from 4dk samples.

    Above width 8 the peers are slow: there are half the trials, and only the best of them, L-BFGS.
    """
    for width in widths:
        slow = width > 8
        names = list(optimisers.OPTIMISERS)[: 1 if slow else None]
        _compare(dim, width, -(-trials // (1 + slow)), -(-tuning_trials // (1 + slow)), names)


def _compare(dim: int, width: int, trials: int, tuning_trials: int, names: list[str]) -> None:
    attempt = partial(run_on_teachers, dim, width)

    def ours(key: jax.Array, _: jax.Array, x: jax.Array, y: jax.Array) -> rr.Network:
        return rr.recover(key, rr.TwoLayer(width), x, y).model

    learners: dict[str, Learner] = {"`rr.recover`": ours}
    for optimiser in names:
        learners[optimiser] = tuned(optimiser, dim, width, tuning_trials)
        print(learners[optimiser], flush=True)
    told = dataclasses.replace(learners["optax L-BFGS"], signs="told")
    learners["optax L-BFGS, told the teacher's signs"] = told

    learners["gradients"] = plain_gradients

    for learner in learners.values():
        attempt(learner, [0])  # Compiles it.
    # Every learner takes each problem in turn, so that a slow spell of the machine hits all.
    seeds = harness.seeds(trials)
    attempt(ours, seeds)  # A fallback compiles when a problem first reaches it.
    totals = np.sum(
        [[attempt(learner, [seed]) for learner in learners.values()] for seed in seeds], 0
    )
    *rows, (_, (gradient_seconds, _)) = zip(learners, totals, strict=True)
    unit = gradient_seconds / trials / _GRADIENTS
    print_header("k", "Method", "Exact", "Seconds per exact recovery", "In gradients")
    for name, (seconds, successes) in rows:
        each = seconds / successes if successes else math.inf
        cells = f"{each:.3f}", f"{each / unit:,.0f}"
        print_row(width, name, f"{successes:.0f}/{trials}", *cells)


def noisy(trials: int = 20, dim: int = 64, width: int = 4, count: int = 65_536) -> None:
    """Time a noisy fit. The peer starts once, is told the signs, and gives no verdict."""
    seeds = harness.seeds(trials)

    def attempt(seed: int) -> tuple[float, ...]:
        key, teacher, x, y = sample_teacher(seed, dim, width, count, "float32")
        y += _NOISE * np.random.default_rng(seed).standard_normal(count, np.float32)
        fit, seconds = timed(rr.recover, key, rr.TwoLayer(width), x, y, noisy=True)
        peer = optimisers.Peer("optax L-BFGS", "told", 10, 10, 0.1, starts=1)
        model, theirs = timed(peer, key, teacher.v, x, y)
        bound = cramer_rao(teacher, np.asarray(x, float), np.full(count, _NOISE))
        ratios = (rr.parameter_error(it, teacher) / bound for it in (fit.model, model))
        return seconds, theirs, gradient_seconds(x, y, width), fit.ok, *ratios

    for seed in seeds[:3]:
        attempt(seed)
    ours, theirs, unit, ok, *ratios = np.transpose([attempt(seed) for seed in seeds])
    print_header("Method", "`ok`", "Seconds", "In gradients", "Over Cramer-Rao", "Worst")
    names = ("`rr.recover`", share(ok)), ("L-BFGS, told the signs", "")
    for name, seconds, ratio in zip(names, (ours, theirs), ratios, strict=True):
        times = f"{seconds.mean():.3f}", f"{seconds.mean() / unit.mean():.0f}"
        print_row(*name, *times, f"{np.median(ratio):.2f}", f"{ratio.max():.2f}")


def wide(
    widths: tuple[int, ...] = (32, 64), trials: int = 20, peer_trials: int = 2, dim: int = 256
) -> None:
    """Time wide networks. The peer has the best settings at k = 16, and both ways to get signs."""
    print_header("k", "Exact", "Seconds", "In gradients", "L-BFGS", "Its best residual")
    seeds = harness.seeds(trials)
    for width in widths:
        problem = partial(sample_teacher, dim=dim, width=width, count=4 * dim * width)
        rows, solved, residuals = [], [], []
        for seed in (0, *seeds):  # Seed 0 compiles.
            key, teacher, x, y = problem(seed, dtype="float32")
            fit, seconds = timed(rr.recover, key, rr.TwoLayer(width), x, y)
            found = fit.ok and is_exact(fit.model, teacher)
            rows.append((found, seconds, gradient_seconds(x, y, width)))
        found, seconds, unit = np.transpose(rows[1:])
        for seed, signs in zip(seeds[:peer_trials], itertools.cycle(("guessed", "trained"))):
            key, teacher, x, y = problem(seed, dtype="float32")
            limit = _HANDICAP * seconds.mean()
            peer = optimisers.Peer("optax L-BFGS", signs, 10, 10, 0.1, seconds=limit)
            model = peer(key, teacher.v, x, y)
            solved.append(is_exact(model, teacher))
            residuals.append(float(jnp.linalg.norm(model(x) - y) / jnp.linalg.norm(y)))
        times = f"{seconds.mean():.1f}", f"{seconds.mean() / unit.mean():.0f}"
        print_row(width, share(found), *times, share(solved), f"{min(residuals, default=1):.2g}")


def batches(
    count: int = 256,
    dim: int = 32,
    width: int = 4,
    chunks: tuple[int, ...] = (16,),
    trials: int = 5,
    peers: tuple[str, ...] = ("optax L-BFGS",),
    peer_chunks: tuple[int, ...] = (4, 16, 64),
    loop: bool = True,
) -> None:
    """Time many small recoveries: `sweep` beside a Python loop, and beside vmapped optimisers.

    The methods take turns within each trial. A peer is tuned on other problems, one at a time,
    and then gets a row for each of `peer_chunks`.
    """
    sizes = {"dim": dim, "width": width, "count": 4 * dim * width, "dtype": "float32"}
    seeds = FIRST_SEED + jnp.arange(count)
    keys, teachers, xs, ys = jax.jit(jax.vmap(partial(sample_teacher, **sizes)))(seeds)
    family = rr.TwoLayer(width)
    # The loop is timed neither for slicing its problems nor for stacking its fits.
    singles = list(zip(keys, xs, ys, strict=True)) if loop else []
    sweep = partial(rr.sweep, keys, rr.recover, family, xs, ys)
    methods: dict[str, Callable] = {
        "Python loop over `rr.recover`": lambda: [rr.recover(k, family, *xy) for k, *xy in singles],
        "`rr.sweep`": sweep,
    }
    methods = dict(list(methods.items())[not loop :])
    methods |= {f"`rr.sweep`, `chunk={it}`": partial(sweep, chunk=it) for it in chunks}
    for optimiser in peers:
        print(peer := tuned(optimiser, dim, width, 24), flush=True)
        for chunk in peer_chunks:
            name = f"{optimiser}, vmapped by {chunk}"
            methods[name] = partial(peer.batched, keys, width, xs, ys, chunk)

    first = {name: timed(method) for name, method in methods.items()}
    costs = [[measured(method)[1] for method in methods.values()] for _ in range(trials)]
    times = np.array([[(cost.seconds, cost.core_seconds) for cost in row] for row in costs])
    print_header(
        "Method",
        "Exact",
        "Marked `ok`",
        "Median ms a problem",
        "Range",
        "CPU ms a problem",
        "First call, seconds",
    )
    for (name, (fits, first_call)), (wall, cpu) in zip(
        first.items(), 1000 * times.transpose(1, 2, 0) / count, strict=True
    ):
        if isinstance(fits, list):
            fits = jax.tree.map(lambda *leaves: np.stack(leaves), *fits)
        errors = jax.vmap(rr.parameter_error)(getattr(fits, "model", fits), teachers)
        print_row(
            name,
            share(np.asarray(errors) < EXACT_WEIGHT_ERROR["float32"]),
            share(np.asarray(fits.ok)) if isinstance(fits, rr.Fit) else "",
            f"{np.median(wall):.2f}",
            f"{wall.min():.2f} to {wall.max():.2f}",
            f"{np.median(cpu):.2f}",
            f"{first_call:.1f}",
        )


def epsilon(trials: int = 10) -> None:
    """Time a plan to within 2%. Each seed runs twice, since a later round may compile."""
    seeds = harness.seeds(trials)

    def attempt(seed: int) -> tuple[float, ...]:
        problem = rr.envs.policy_complete_mdp(jax.random.key(-seed))
        best, arguments = float(problem.optimal_return), (problem.simulator, problem.family)
        plan, seconds = timed(rr.plan, jax.random.key(seed), *arguments, epsilon=0.02 * best)
        return seconds, int(plan.queries), plan.ok, problem.value(plan.policy) >= 0.98 * best

    seconds, labels, ok, close = np.transpose([list(map(attempt, seeds)) for _ in range(2)][1])
    print_header("Within epsilon", "`ok`", "Mean labels", "Mean seconds", "Median")
    times = f"{seconds.mean():.2f}", f"{np.median(seconds):.2f}"
    print_row(share(close), share(ok), f"{labels.mean():,.0f}", *times)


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
    return timed(plain_gradients, *arguments)[1] / _GRADIENTS


def run_on_teachers(
    dim: int, width: int, learner: Learner, seeds: Sequence[int], limit: float = math.inf
) -> tuple[float, int]:
    """Return the total seconds and the successes. It gives up once the seconds pass `limit`."""
    total, successes = 0.0, 0
    for seed in seeds:
        key, teacher, x, y = sample_teacher(seed, dim, width, 4 * dim * width, "float32")
        model, seconds = timed(learner, key, teacher.v, x, y)
        total += seconds
        successes += is_exact(model, teacher)
        if total > limit:
            break
    return total, int(successes)


def tuned(optimiser: str, dim: int, width: int, trials: int) -> optimisers.Peer:
    """Return the peer with the fewest seconds for a success, on seeds that are not reported."""
    attempt, lowest = partial(run_on_teachers, dim, width), math.inf

    def cost(peer: optimisers.Peer) -> float:
        nonlocal lowest
        attempt(dataclasses.replace(peer, window=0), [0])  # Compiles it.
        total, successes = attempt(peer, range(trials), lowest * trials)
        each = total / successes if successes else math.inf
        lowest = min(lowest, each)
        return each

    return optimisers.tune(optimiser, cost)


if __name__ == "__main__":
    harness.run(exact, noisy, wide, batches, epsilon, packages=("optax", "optimistix"))
