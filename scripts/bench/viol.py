"""ViOL in float32, beside zero-order ascent and UCB, which are tuned here on seeds from 0."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, print_header, print_row, share

Build = Callable[[jax.Array], rr.envs.Bandit]
Method = Callable[..., rr.viol.Run]
Runs = list[tuple[rr.envs.Bandit, rr.viol.Run]]
CLOSE, TUNING_SEEDS = 0.1, range(5)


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
    return count(np.median(found)), count(found.max()), share([run.ok for _, run in runs])


def count(queries: float) -> str:
    return f"{queries:,.0f}" if np.isfinite(queries) else "not reached"


def describe(choice: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in choice.items())


def sparse(
    trials: int = 20, first_seed: int = FIRST_SEED, dims: tuple[int, ...] = (50, 1000, 10_000)
) -> None:
    """Maximise a 3-sparse linear reward."""
    _by_dimension(rr.envs.sparse_bandit, dims, 60, harness.seeds(trials, first_seed))


def concave(
    trials: int = 20, first_seed: int = FIRST_SEED, dims: tuple[int, ...] = (50, 1000)
) -> None:
    """Maximise a concave network."""
    _by_dimension(rr.envs.concave_bandit, dims, 100, harness.seeds(trials, first_seed))


def _by_dimension(problem: Any, dims: Sequence[int], rounds: int, seeds: Sequence[int]) -> None:
    print_header("d", "ViOL", "Worst", "`ok`", "Zero-order", "Ratio", "Tuned to")
    grid = {"rate": (0.25, 0.5, 1, 2, 4, 8), "patience": (0.1, 0.5, 2, np.inf)}
    for dim in dims:
        build, fixed = partial(problem, dim=dim), {"rounds": min(7 * dim, 10_000), "step": 0.002}
        if dim <= 1000:  # The rate is relative to d, so the last choice carries over.
            choice = tune(build, zero_order, grid, **fixed)
        ours = play(seeds, build, viol, rounds=rounds)
        theirs = np.median(costs(play(seeds, build, zero_order, **fixed, **choice)))
        over, theirs = "over " * int(np.isinf(theirs)), min(theirs, 2 * fixed["rounds"])
        cells = over + count(theirs), over + count(theirs / np.median(costs(ours)))
        print_row(f"{dim:,}", *summary(ours), *cells, describe(choice))


def finite(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Count the queries as a finite class of models grows."""
    seeds = harness.seeds(trials, first_seed)
    print_header("Models", "Lock", "Worst", "`ok`", "Lock, per bit", "Linear")
    for bits in (4, 7, 10, 13):
        runs = play(seeds, partial(rr.envs.lock_bandit, bits=bits), viol, rounds=16)
        linear = play(seeds, partial(rr.envs.linear_bandit, models=2**bits), viol, rounds=12)
        cells = f"{np.median(costs(runs)) / bits:.2f}", summary(linear)[0]
        print_row(f"2^{bits}", *summary(runs), *cells)


def needle(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Maximise a reward whose global maximum is hidden in a needle."""
    seeds = harness.seeds(trials, first_seed)
    titles = "UCB", "Ratio", "ViOL finds the needle", "UCB finds it", "UCB's queries to it"
    print_header("d", "ViOL", "Worst", "`ok`", *titles, "Tuned to")
    choice = tune(rr.envs.needle_bandit, ucb, {"tolerance": (1e-4, 1e-2, 0.1, 1)}, 0.9, rounds=1100)
    for dim in (50, 1000):
        build = partial(rr.envs.needle_bandit, dim=dim)
        ours = play(seeds, build, viol, rounds=10)
        theirs = play(seeds, build, ucb, rounds=1100, **choice)
        median = np.median(costs(theirs, 0.9))
        found = [share(np.isfinite(costs(runs))) for runs in (ours, theirs)]
        cells = count(median), f"{median / np.median(costs(ours, 0.9)):.0f}", *found
        last = count(np.median(costs(theirs))), describe(choice)
        print_row(f"{dim:,}", *summary(ours, 0.9), *cells, *last)


def flat(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Maximise a reward that is flat almost everywhere."""
    seeds = harness.seeds(trials, first_seed)
    print_header("Models", "ViOL", "`ok`", "Zero-order", "UCB", "UCB's queries, given more")
    for models in (1000, 4000):
        build = partial(rr.envs.flat_bandit, models=models)
        ours, blind = (play(seeds, build, method, rounds=50) for method in (viol, zero_order))
        optimist = costs(play(seeds, build, ucb, rounds=models), 0.05)
        shares = [share(c <= 100) for c in (costs(ours, 0.05), costs(blind, 0.05), optimist)]
        cells = shares[0], summary(ours, 0.05)[2], *shares[1:], count(np.median(optimist))
        print_row(f"{models:,}", *cells)


def weighted(key: jax.Array, problem: Any, rate: float, **options: Any) -> rr.viol.Run:
    learner = rr.viol.ExponentialWeights(problem.learner.eta, problem.learner.thetas, rate)
    return rr.viol.bandit(key, problem.reward, learner, problem.actions, **options)


@partial(jax.jit, static_argnames=("rounds", "curvature"))
def descending(key: jax.Array, problem: Any, rate: float, **options: Any) -> rr.viol.Run:
    key, theta_key = jax.random.split(key)
    theta = 0.1 * problem.actions.sample(theta_key)
    learner = rr.viol.OnlineGradient(problem.learner.eta, theta, optax.sgd(rate), steps=20)
    return rr.viol.bandit(key, problem.reward, learner, problem.actions, **options)


def saddle(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Leave a saddle, with and without queries for curvature."""
    seeds = harness.seeds(trials, first_seed)
    print_header("Learner", "d", "Curvature", "Queries", "Worst", "`ok`", "Setting")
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
        print_row(name, dim, "yes" if curvature else "no", *summary(runs), setting)


def verdict(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Judge runs that are cut short, or whose reward has a dense tail that the class lacks."""
    seeds = harness.seeds(trials, first_seed)
    print_header("Actions", "Runs", "Over 5% short", "`ok`", "Worst shortfall when `ok`")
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
        print_row(type(actions).__name__, len(rows), *cells)


def rl(trials: int = 20, first_seed: int = FIRST_SEED, episodes: int = 15) -> None:
    """Run ViOL on `hill_mdp`, beside the same planner given the true dynamics."""
    titles = "Episodes", "Worst", "First return", "Last", "True model", "Gap closed", "Least"
    print_header("Learner", "d", *titles, "`ok`")
    for name, dim in (("1,000 models", 50), ("1,000 models", 1000), ("Neural", 4), ("Neural", 16)):
        seeds = harness.seeds(trials, first_seed)
        rows = [_rl_trial(seed, dim, name == "Neural", episodes) for seed in seeds]
        needed, first, last, best, ok = np.transpose(rows)
        closed = (last - first) / (best - first)
        cells = count(np.median(needed)), count(needed.max())
        returns = [f"{np.median(values):.3f}" for values in (first, last, best)]
        shares = f"{np.median(closed):.1%}", f"{closed.min():.1%}", share(ok)
        print_row(name, f"{dim:,}", *cells, *returns, *shares)


def _rl_trial(seed: int, dim: int, neural: bool, episodes: int) -> tuple[Any, ...]:
    """Return the episodes to come close, the first, last and best returns, and the verdict."""
    key, problem_key = jax.random.split(jax.random.key(seed))
    problem = rr.envs.hill_mdp(problem_key, dim)
    sim, policy = problem.simulator, problem.policy
    learner = rr.viol.neural_dynamics(sim) if neural else problem.learner
    run = rr.viol.rl(key, sim, learner, policy, reward=problem.reward, episodes=episodes)
    informed = rr.viol.rl(key, sim, problem.true_learner, policy, reward=problem.reward, episodes=3)
    values, best = jax.vmap(problem.value)(run.psis), problem.value(informed.policy.psi)
    close = np.flatnonzero(values >= best - CLOSE)
    needed = close[0] + 1 if len(close) else np.inf
    return needed, problem.value(policy.psi), values[-1], best, run.ok


if __name__ == "__main__":
    harness.run(sparse, concave, finite, needle, flat, saddle, verdict, rl)
