"""ViOL on bandits, beside zero-order ascent and UCB. Peers are tuned here, on seeds from 0."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench import common

Part = Literal["sparse", "concave", "finite", "needle", "flat", "saddle", "verdict"]
Build = Callable[[jax.Array], rr.envs.Bandit]
Method = Callable[..., rr.viol.Run]
Runs = list[tuple[rr.envs.Bandit, rr.viol.Run]]
CLOSE, TUNING_SEEDS = 0.1, range(5)


def main(
    trials: int = 20,
    first_seed: int = common.FIRST_SEED,
    parts: tuple[Part, ...] = get_args(Part),
    float64: bool = False,
) -> None:
    jax.config.update("jax_enable_x64", float64)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    seeds = range(first_seed, first_seed + trials)
    jobs = {
        "sparse": partial(dimensions, rr.envs.sparse_bandit, (50, 1000, 10_000), 60),
        "concave": partial(dimensions, rr.envs.concave_bandit, (50, 1000), 100),
        "finite": finite,
        "needle": needle,
        "flat": flat,
        "saddle": saddle,
        "verdict": verdict,
    }
    for part in parts:
        jobs[part](seeds)


def viol(key: jax.Array, problem: rr.envs.Bandit, **options: Any) -> rr.viol.Run:
    return rr.viol.bandit(key, problem.reward, problem.learner, problem.actions, **options)


def zero_order(key: jax.Array, problem: rr.envs.Bandit, **options: Any) -> rr.viol.Run:
    return rr.baselines.zero_order_ascent(key, problem.reward, problem.actions, **options)


def ucb(key: jax.Array, problem: Any, **options: Any) -> rr.viol.Run:
    known = problem.learner.eta, problem.learner.thetas, problem.actions
    return rr.baselines.model_ucb(key, problem.reward, *known, argmax=problem.argmax, **options)


def play(seeds: Sequence[int], build: Build, method: Method, **options: Any) -> Runs:
    pairs = [jax.random.split(jax.random.key(seed)) for seed in seeds]
    problems = [(key, build(problem_key)) for key, problem_key in pairs]
    return [(problem, method(key, problem, **options)) for key, problem in problems]


def costs(runs: Runs, level: float | None = None) -> np.ndarray:
    """Queries to reach `level`, or to come close to the optimum."""
    return np.array([run.queries_to_reach(level or p.optimum - CLOSE) for p, run in runs])


def tune(
    build: Build, method: Method, grid: dict[str, Sequence[float]], level: Any = None, **fixed: Any
) -> dict[str, float]:
    def cost(choice: dict[str, float]) -> tuple[float, float]:
        found = costs(play(TUNING_SEEDS, build, method, **fixed, **choice), level)
        return np.median(found), found.mean()

    choices = [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]
    return min(choices, key=cost)


def summary(runs: Runs, level: float | None = None) -> tuple[str, str, str]:
    """The median and the worst cost, and how many are `ok`. None of those may be short."""
    found = costs(runs, level)
    assert all(np.isfinite(cost) or not run.ok for cost, (_, run) in zip(found, runs, strict=True))
    return count(np.median(found)), count(found.max()), common.share([run.ok for _, run in runs])


def count(queries: float) -> str:
    return f"{queries:,.0f}" if np.isfinite(queries) else "not reached"


def describe(choice: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in choice.items())


def dimensions(problem: Any, dims: Sequence[int], rounds: int, seeds: Sequence[int]) -> None:
    common.print_header("d", "ViOL", "Worst", "`ok`", "Zero-order", "Ratio", "Tuned to")
    grid = {"rate": (0.25, 0.5, 1, 2, 4, 8), "patience": (0.1, 0.5, 2, np.inf)}
    for dim in dims:
        build, fixed = partial(problem, dim=dim), {"rounds": min(7 * dim, 10_000), "step": 0.002}
        if dim <= 1000:  # The rate is relative to d, so the last choice carries over.
            choice = tune(build, zero_order, grid, **fixed)
        ours = play(seeds, build, viol, rounds=rounds)
        theirs = np.median(costs(play(seeds, build, zero_order, **fixed, **choice)))
        over, theirs = "over " * int(np.isinf(theirs)), min(theirs, 2 * fixed["rounds"])
        cells = over + count(theirs), over + count(theirs / np.median(costs(ours)))
        common.print_row(f"{dim:,}", *summary(ours), *cells, describe(choice))


def finite(seeds: Sequence[int]) -> None:
    common.print_header("Models", "Lock", "Worst", "`ok`", "Lock, per bit", "Linear")
    for bits in (4, 7, 10, 13):
        runs = play(seeds, partial(rr.envs.lock_bandit, bits=bits), viol, rounds=16)
        linear = play(seeds, partial(rr.envs.linear_bandit, models=2**bits), viol, rounds=12)
        cells = f"{np.median(costs(runs)) / bits:.2f}", summary(linear)[0]
        common.print_row(f"2^{bits}", *summary(runs), *cells)


def needle(seeds: Sequence[int]) -> None:
    titles = "UCB", "Ratio", "ViOL finds the needle", "UCB finds it", "UCB's queries to it"
    common.print_header("d", "ViOL", "Worst", "`ok`", *titles, "Tuned to")
    choice = tune(rr.envs.needle_bandit, ucb, {"tolerance": (1e-4, 1e-2, 0.1, 1)}, 0.9, rounds=1100)
    for dim in (50, 1000):
        build = partial(rr.envs.needle_bandit, dim=dim)
        ours = play(seeds, build, viol, rounds=10)
        theirs = play(seeds, build, ucb, rounds=1100, **choice)
        median = np.median(costs(theirs, 0.9))
        found = [common.share(np.isfinite(costs(runs))) for runs in (ours, theirs)]
        cells = count(median), f"{median / np.median(costs(ours, 0.9)):.0f}", *found
        last = count(np.median(costs(theirs))), describe(choice)
        common.print_row(f"{dim:,}", *summary(ours, 0.9), *cells, *last)


def flat(seeds: Sequence[int]) -> None:
    common.print_header("Models", "ViOL", "`ok`", "Zero-order", "UCB", "UCB's queries, given more")
    for models in (1000, 4000):
        build = partial(rr.envs.flat_bandit, models=models)
        ours, blind = (play(seeds, build, method, rounds=50) for method in (viol, zero_order))
        optimist = costs(play(seeds, build, ucb, rounds=models), 0.05)
        shares = [common.share(c <= 100) for c in (costs(ours, 0.05), costs(blind, 0.05), optimist)]
        cells = shares[0], summary(ours, 0.05)[2], *shares[1:], count(np.median(optimist))
        common.print_row(f"{models:,}", *cells)


def weighted(key: jax.Array, problem: Any, rate: float, **options: Any) -> rr.viol.Run:
    learner = rr.viol.ExponentialWeights(problem.learner.eta, problem.learner.thetas, rate)
    return rr.viol.bandit(key, problem.reward, learner, problem.actions, **options)


@partial(jax.jit, static_argnames=("rounds", "curvature"))
def descending(key: jax.Array, problem: Any, rate: float, **options: Any) -> rr.viol.Run:
    key, theta_key = jax.random.split(key)
    theta = 0.1 * problem.actions.sample(theta_key)
    learner = rr.viol.OnlineGradient(problem.learner.eta, theta, optax.sgd(rate), steps=20)
    return rr.viol.bandit(key, problem.reward, learner, problem.actions, **options)


def saddle(seeds: Sequence[int]) -> None:
    common.print_header("Learner", "d", "Curvature", "Queries", "Worst", "`ok`", "Setting")
    cases = [
        ("Gradient descent", 10, descending, 1e-4 * 10 ** (np.arange(9) / 2), 400),
        ("Exponential weights", 50, weighted, (10,), 400),
        ("Exponential weights", 50, weighted, 10.0 ** np.arange(1, 8), 20),
    ]
    for (name, dim, method, rates, rounds), curvature in itertools.product(cases, (True, False)):
        build = partial(rr.envs.saddle_bandit, dim=dim)
        options = {"rounds": min(rounds, 50) if curvature else rounds, "curvature": curvature}
        grid, tuned = {"rate": [float(rate) for rate in rates]}, len(rates) > 1
        choice = tune(build, method, grid, **options) if tuned else {"rate": grid["rate"][0]}
        runs = play(seeds, build, method, **options, **choice)
        setting = f"{'tuned' if tuned else 'default'} {describe(choice)}"
        common.print_row(name, dim, "yes" if curvature else "no", *summary(runs), setting)


def verdict(seeds: Sequence[int]) -> None:
    """Sparse rewards with a dense tail that the learner's class lacks, and runs cut short."""
    common.print_header("Actions", "Runs", "Over 5% short", "`ok`", "Worst shortfall when `ok`")
    dim = 200
    for actions, order in ((rr.Ball(dim), 2), (rr.Box(-jnp.ones(dim), 1), 1)):
        rows = []
        for seed, tail, rounds in itertools.product(seeds, np.logspace(-6, -1, 16), (8, 40)):
            key, problem_key, tail_key = jax.random.split(jax.random.key(seed), 3)
            problem = rr.envs.sparse_bandit(problem_key, dim)
            theta = problem.best_action + tail * jax.random.normal(tail_key, (dim,))
            run = rr.viol.bandit(
                key, Partial(jnp.dot, theta), problem.learner, actions, rounds=rounds
            )
            rows.append((1 - run.reward / np.linalg.norm(theta, order), run.ok))
        short, ok = np.transpose(rows)
        cells = np.sum(short > 0.05), int(ok.sum()), f"{short[ok > 0].max():.2%}"
        common.print_row(type(actions).__name__, len(rows), *cells)


if __name__ == "__main__":
    tyro.cli(main)
