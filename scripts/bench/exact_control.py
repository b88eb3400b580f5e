"""Algorithms 4 and 5: LQR, the online MDP, and both sides of Theorem 4.9."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common

Part = Literal["lqr", "online", "hard"]
HARD_SIZES = ((2, 8), (2, 24), (2, 48), (3, 8), (3, 16), (3, 24))
backup = partial(rr.plan, labels="backup")


def main(
    trials: int = 20,
    first_seed: int = common.FIRST_SEED,
    parts: tuple[Part, ...] = ("lqr", "online", "hard"),
) -> None:
    """In float64, with each planner's default number of labels unless the row gives one."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    for part in parts:
        {"lqr": lqr, "online": online, "hard": hard}[part](range(first_seed, first_seed + trials))


def random_system(seed: int, states: int = 20, inputs: int = 5, horizon: int = 100) -> Any:
    """Unstable, with spectral radius 1.2, and controllable with probability 1."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(states, states)), rng.normal(size=(states, inputs))
    a *= 1.2 / np.abs(np.linalg.eigvals(a)).max()
    start = rng.normal(size=states)
    return rr.envs.lqr(a, b, np.eye(states), np.eye(inputs), horizon=horizon, start=start)


def lqr(seeds: Sequence[int]) -> None:
    exploring = partial(rr.plan_online, explore_prefix=True)
    common.print_header("System", "Planner", "Labels / DH", "`ok`", "Gain error", "Cost error")
    for system, build, name, planner in (
        ("Laplacian", lambda _: rr.envs.laplacian(), "Algorithm 4", backup),
        ("20 states, 5 inputs", random_system, "Algorithm 4", backup),
        ("Laplacian", lambda _: rr.envs.laplacian(), "Algorithm 5", rr.plan_online),
        ("Laplacian", lambda _: rr.envs.laplacian(), "`explore_prefix`", exploring),
    ):
        rows = []
        for seed in seeds:
            problem = build(seed)
            plan, labels, loss = solve(seed, problem, planner)
            gain_error = np.abs(problem.gains_of(plan.policy) - problem.gains).max()
            rows.append((labels, plan.ok, gain_error, loss))
        labels, ok, gains, losses = np.transpose(rows)
        # Online, level 0 has one state, which leaves its gain open.
        gain = f"{gains.max():.1e}" if planner is backup else ""
        cells = f"{labels.max():g}", common.share(ok), gain, f"{losses.max():.1e}"
        common.print_row(system, name, *cells)


def online(seeds: Sequence[int]) -> None:
    common.print_header("Degree, d", "Family", "Planner", "Labels / DH", "`ok`", "Return error")
    for degree, dim, family, name, planner in (
        (2, 5, rr.Polynomial(2), "`plan_online`", rr.plan_online),
        (4, 32, rr.LowRank((4, 4, 4)), "`plan_online`", rr.plan_online),
        (4, 32, rr.LowRank((4, 4, 4)), "`plan`", backup),
    ):
        rows = []
        for seed in seeds:
            problem = rr.envs.online_mdp(jax.random.key(-seed), dim, degree=degree)
            plan, labels, loss = solve(seed, problem, planner, family)
            rows.append((labels, plan.ok, loss))
        labels, ok, losses = np.transpose(rows)
        cells = f"{labels.max():g}", common.share(ok), f"{losses.max():.1e}"
        common.print_row(f"{degree}, {dim}", f"`{family}`", name, *cells)


def hard(seeds: Sequence[int]) -> None:
    titles = "Labels a level", "Optimal and `ok`", "Online `ok`", "C(d, p)", "Elimination episodes"
    common.print_header("p, d", *titles)
    for degree, dim in HARD_SIZES:
        family = rr.Ridge(degree, degree)
        samples, rows = degree * family.dimension(dim), []
        for seed in seeds:
            problem = rr.envs.hard_mdp(jax.random.key(-seed), dim, degree)
            plan, _, loss = solve(seed, problem, partial(backup, samples=samples))
            key, sim = jax.random.key(seed), problem.simulator
            # With as many episodes as arms, the search is simply exhaustive.
            fewer = min(samples, math.comb(dim, degree) - 1)
            from_episodes = rr.plan_online(key, sim, family, samples=fewer)
            elimination = rr.baselines.arm_elimination(key, sim)
            rows.append((plan.ok & (loss < 1e-9), from_episodes.ok, elimination.episodes))
        solved, online_ok, episodes = np.transpose(rows)
        shares = common.share(solved), common.share(online_ok)
        counts = f"{math.comb(dim, degree):,}", f"{episodes.mean():,.0f}"
        common.print_row(f"{degree}, {dim}", samples, *shares, *counts)


def solve(
    seed: int, problem: rr.envs.Problem, planner: Callable[..., rr.Plan], family: Any = None
) -> tuple[rr.Plan, float, float]:
    """The plan, its labels over DH, and its return's distance from the optimum."""
    key, sim, family = jax.random.key(seed), problem.simulator, family or problem.family
    plan = planner(key, sim, family)
    value = rr.evaluate(key, sim, plan.policy, episodes=1).mean
    labels = plan.queries / (family.dimension(sim.dim) * sim.horizon)
    return plan, labels, abs(float(value - problem.optimal_return))


if __name__ == "__main__":
    tyro.cli(main)
