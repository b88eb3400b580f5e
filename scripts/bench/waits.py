"""Warm float32 times of the work that users wait for, beside peers and plain gradients."""

import statistics
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common, peers, speed
from scripts.bench.noise import cramer_rao
from scripts.bench.solve_peers import tuned_stopping
from scripts.bench.solve_problems import PROBLEMS

Part = Literal["noisy", "wide", "epsilon", "solve"]
SIGMA, HANDICAP = 0.1, 20  # A peer on wide networks gets this many times our time.


def main(
    parts: Sequence[Part] = ("noisy", "wide", "epsilon", "solve"),
    trials: int = 20,
    peer_trials: int = 2,
    widths: Sequence[int] = (32, 64),
    names: Sequence[str] = ("max_call_5", "lost_sales_2_4", "lost_sales_4_9", "pendulum_5"),
) -> None:
    """Measure and report. `solve` has a tenth of the trials."""
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting("optax")
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)
    if "noisy" in parts:
        noisy(seeds)
    if "wide" in parts:
        common.print_header("k", "Exact", "Seconds", "In gradients", "L-BFGS", "Its best residual")
        for width in widths:
            wide(seeds, width, peer_trials)
    if "epsilon" in parts:
        epsilon(seeds)
    if "solve" in parts:
        common.print_header("Problem", "Method", "Seconds", "From the reference")
        for name in names:
            solve(seeds[: max(trials // 10, 1)], name)


def noisy(seeds: Sequence[int], dim: int = 64, width: int = 4, count: int = 65_536) -> None:
    """The peer starts once, is told the signs, and gives no verdict."""

    def run(seed: int) -> tuple[float, ...]:
        key, teacher, x, y = common.sample_teacher(seed, dim, width, count, "float32")
        y += SIGMA * np.random.default_rng(seed).standard_normal(count, np.float32)
        fit, seconds = common.timed(rr.recover, key, rr.TwoLayer(width), x, y, noisy=True)
        peer = peers.Peer("optax L-BFGS", "told", 10, 10, 0.1, starts=1)
        model, theirs = common.timed(peer, key, teacher.v, x, y)
        bound = cramer_rao(teacher, np.asarray(x, float), np.full(count, SIGMA))
        ratios = (rr.parameter_error(it, teacher) / bound for it in (fit.model, model))
        return seconds, theirs, speed.gradient_seconds(x, y, width), fit.ok, *ratios

    for seed in seeds[:3]:
        run(seed)
    ours, theirs, unit, ok, *ratios = np.transpose([run(seed) for seed in seeds])
    common.print_header("Method", "`ok`", "Seconds", "In gradients", "Over Cramer-Rao", "Worst")
    names = ("`rr.recover`", common.share(ok)), ("L-BFGS, told the signs", "")
    for name, seconds, ratio in zip(names, (ours, theirs), ratios, strict=True):
        times = f"{seconds.mean():.3f}", f"{seconds.mean() / unit.mean():.0f}"
        common.print_row(*name, *times, f"{np.median(ratio):.2f}", f"{ratio.max():.2f}")


def wide(seeds: Sequence[int], width: int, peer_trials: int, dim: int = 256) -> None:
    """The peer has the settings that are best at k = 16, and both ways to get the signs."""
    problem = partial(common.sample_teacher, dim=dim, width=width, count=4 * dim * width)
    limit, rows, tried = common.EXACT_WEIGHT_ERROR["float32"], [], []
    for seed in (0, *seeds):
        key, teacher, x, y = problem(seed, dtype="float32")
        fit, seconds = common.timed(rr.recover, key, rr.TwoLayer(width), x, y)
        exact = fit.ok and rr.parameter_error(fit.model, teacher) < limit
        rows.append((exact, seconds, speed.gradient_seconds(x, y, width)))
    exact, seconds, unit = np.transpose(rows[1:])
    for seed, signs in zip(seeds[:peer_trials], ("guessed", "trained") * peer_trials, strict=False):
        key, teacher, x, y = problem(seed, dtype="float32")
        peer = peers.Peer("optax L-BFGS", signs, 10, 10, 0.1, seconds=HANDICAP * seconds.mean())
        model = peer(key, teacher.v, x, y)
        residual = jnp.linalg.norm(model(x) - y) / jnp.linalg.norm(y)
        tried.append((rr.parameter_error(model, teacher) < limit, float(residual)))
    times = f"{seconds.mean():.1f}", f"{seconds.mean() / unit.mean():.0f}"
    theirs = common.share([it for it, _ in tried]), f"{min((it for _, it in tried), default=1):.2g}"
    common.print_row(width, common.share(exact), *times, *theirs)


def epsilon(seeds: Sequence[int]) -> None:
    """Each seed runs twice, since a later round may compile."""

    def run(seed: int) -> tuple[float, ...]:
        problem = rr.envs.policy_complete_mdp(jax.random.key(-seed))
        best, arguments = float(problem.optimal_return), (problem.simulator, problem.family)
        plan, seconds = common.timed(rr.plan, jax.random.key(seed), *arguments, epsilon=0.02 * best)
        return seconds, int(plan.queries), plan.ok, problem.value(plan.policy) >= 0.98 * best

    seconds, labels, ok, close = np.transpose([list(map(run, seeds)) for _ in range(2)][1])
    common.print_header("Within epsilon", "`ok`", "Mean labels", "Mean seconds", "Median")
    times = f"{seconds.mean():.2f}", f"{np.median(seconds):.2f}"
    common.print_row(common.share(close), common.share(ok), f"{labels.mean():,.0f}", *times)


def solve(seeds: Sequence[int], name: str) -> None:
    benchmark = PROBLEMS[name]()

    def ours(seed: int, **options: int) -> tuple[object]:
        return (rr.solve(jax.random.key(seed), benchmark.simulator, **options).policy,)

    methods = {"`rr.solve`": ours}
    if name.startswith("max_call"):
        methods["With `width=8, budget=8_000_000`"] = partial(ours, width=8, budget=8_000_000)
        methods["Least-squares Monte Carlo"] = tuned_stopping(benchmark)
    for title, method in methods.items():
        runs = [common.timed(method, seed) for seed in (0, *seeds)][1:]
        scores = [float(benchmark.score(it[0], jax.random.key(0)).mean) for it, _ in runs]
        off = (statistics.median(scores) - benchmark.reference) / abs(benchmark.reference)
        common.print_row(
            name, title, f"{statistics.median(it for _, it in runs):.1f}", f"{off:+.2%}"
        )


if __name__ == "__main__":
    tyro.cli(main)
