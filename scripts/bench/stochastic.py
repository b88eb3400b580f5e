"""Algorithms 2, 3 and 6, error targets, and LQR under process noise."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from tqdm import tqdm

import jaxrl_recover as rr
from scripts.bench import common

Part = Literal["fixed", "epsilon", "gap", "lqr"]
Name = Literal["policy", "bellman"]
PROBLEMS = {
    "policy": ("Policy complete", rr.envs.policy_complete_mdp, "rollout"),
    "bellman": ("Bellman complete", rr.envs.bellman_complete_mdp, "backup"),
}
SAMPLES = (1024, 4096, 16_384)
WIDE_SAMPLES = {"policy": (500_000,), "bellman": (16_384,)}  # For d above 8.
CLOSE = 0.02


def main(
    trials: int = 20,
    first_seed: int = common.FIRST_SEED,
    parts: tuple[Part, ...] = ("fixed", "epsilon", "gap", "lqr"),
    names: tuple[Name, ...] = ("policy", "bellman"),
    dims: tuple[int, ...] = (8, 64),
    samples: tuple[int, ...] = (),
    rho: float = 1.0,
    float64: bool = True,
) -> None:
    """With k = 3 and H = 5. `epsilon` and `gap` run twice as many trials."""
    jax.config.update("jax_enable_x64", float64)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    seeds, more = (range(first_seed, first_seed + count) for count in (trials, 2 * trials))
    if "fixed" in parts:
        titles = "Within 2%", "`ok`", "Median loss", "Worst loss", "Q error"
        common.print_header("MDP", "d", "Labels a level", *titles)
        for name in names:
            for dim in dims:
                fixed(seeds, name, dim, samples or (WIDE_SAMPLES[name] if dim > 8 else SAMPLES))
    if "epsilon" in parts:
        titles = "Mean labels a level", "Within epsilon, by fixed `samples`", "Ratio"
        common.print_header("MDP", "Within epsilon", "`ok`", *titles)
        for name in names:
            epsilon(more, name)
    if "gap" in parts:
        gap(more, rho)
    if "lqr" in parts:
        lqr(seeds)


def solve(seed: int, name: Name, dim: int, **options: Any) -> tuple[Any, rr.Plan, float]:
    """The problem, the plan, and its exact suboptimality relative to the optimum."""
    _, build, labels = PROBLEMS[name]
    problem = build(jax.random.key(-seed), dim)
    if "epsilon" in options:
        options["epsilon"] *= float(problem.optimal_return)
    key = jax.random.key(seed)
    plan = rr.plan(key, problem.simulator, problem.family, labels=labels, **options)
    return problem, plan, float(1 - problem.value(plan.policy) / problem.optimal_return)


@jax.jit
def q_error(problem: Any, plan: rr.Plan) -> jax.Array:
    """The relative RMS error of level 0's Q, on the unit sphere of features."""
    sim = problem.simulator
    x = jax.random.normal(jax.random.key(0), (2000, sim.dim))
    x /= jnp.linalg.norm(x, axis=1, keepdims=True)
    truth = jax.vmap(lambda point: problem.q(0, *sim.locate(0, point)))(x)
    return jnp.linalg.norm(plan.fits[0].model(x) - truth) / jnp.linalg.norm(truth)


def fixed(seeds: Sequence[int], name: Name, dim: int, counts: Sequence[int]) -> None:
    medians = []
    for count in counts:
        runs = [solve(seed, name, dim, samples=count) for seed in tqdm(seeds, disable=None)]
        losses = np.array([loss for *_, loss in runs])
        medians.append(np.median([q_error(problem, plan) for problem, plan, _ in runs]))
        shares = common.share(losses <= CLOSE), common.share([plan.ok for _, plan, _ in runs])
        cells = f"{np.median(losses):.2%}", f"{losses.max():.2%}", f"{medians[-1]:.4f}"
        common.print_row(PROBLEMS[name][0], dim, f"{count:,}", *shares, *cells)
    if len(counts) > 1:
        slope = np.polyfit(np.log(counts), np.log(medians), 1)[0]
        common.print_row(*[""] * 7, f"n^{slope:.2f}")


def epsilon(seeds: Sequence[int], name: Name) -> None:
    runs = [solve(seed, name, 8, epsilon=CLOSE)[1:] for seed in seeds]
    labels = np.mean([plan.queries / len(plan.fits) for plan, _ in runs])
    count, tried = 256, []
    while True:
        close = [solve(seed, name, 8, samples=count)[2] <= CLOSE for seed in seeds]
        tried.append(f"{count:,}: {common.share(close)}")
        if np.mean(close) >= 0.95:
            break
        count *= 2
    shares = [loss <= CLOSE for _, loss in runs], [plan.ok for plan, _ in runs]
    cells = f"{labels:,.0f}", "; ".join(tried[-2:]), f"{labels / count:.1f}"
    common.print_row(PROBLEMS[name][0], *map(common.share, shares), *cells)


@jax.jit
def largest_q_error(problem: Any, plan: rr.Plan) -> jax.Array:
    """Over every level, decision state and action of the gap MDP."""
    sim = problem.simulator
    states = jax.vmap(sim.reset)(jax.random.split(jax.random.key(0), 200))

    def on_level(h: jax.Array) -> jax.Array:
        def error(state: Any, action: jax.Array) -> jax.Array:
            return jnp.abs(plan.q(h, state, action) - problem.q(h, state, action))

        return jax.vmap(jax.vmap(error, (None, 0)), (0, None))(states, sim.actions.array).max()

    return jax.lax.map(on_level, jnp.arange(sim.horizon)).max()


def gap(seeds: Sequence[int], rho: float) -> None:
    rows = []
    for seed in seeds:
        problem = rr.envs.gap_mdp(jax.random.key(-seed), gap=rho)
        plan = rr.plan(jax.random.key(seed), problem.simulator, problem.family, gap=rho)
        loss = problem.optimal_return - problem.value(plan.policy)
        close = largest_q_error(problem, plan) <= rho / 4
        rows.append(
            (
                abs(loss) < 1000 * jnp.finfo(loss.dtype).eps,
                plan.ok,
                close,
                plan.queries / len(plan.fits),
            )
        )
    *flags, labels = np.transpose(rows)
    common.print_header(
        "Exactly optimal", "`ok`", "Q error within gap / 4", "Median labels a level"
    )
    common.print_row(*map(common.share, flags), f"{np.median(labels):,.0f}")


def lqr(seeds: Sequence[int]) -> None:
    problem = rr.envs.laplacian(noise=0.1)
    plans = [
        rr.plan(
            jax.random.key(seed), problem.simulator, problem.family, samples=1000, labels="backup"
        )
        for seed in seeds
    ]
    excess = np.array([problem.value(plan.policy) / problem.optimal_return - 1 for plan in plans])
    common.print_header("Cost within 1%", "`ok`", "Median excess cost", "Worst")
    shares = common.share(excess <= 0.01), common.share([plan.ok for plan in plans])
    common.print_row(*shares, f"{np.median(excess):.2%}", f"{excess.max():.2%}")


if __name__ == "__main__":
    tyro.cli(main)
