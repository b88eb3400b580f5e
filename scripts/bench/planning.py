"""How close plans come to the known answers, in float64, by default from the default labels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, print_header, print_row, share

HARD_SIZES = ((2, 8), (2, 24), (2, 48), (3, 8), (3, 16), (3, 24))
backup = partial(rr.plan, labels="backup")


def networks(
    trials: int = 10, horizon: int = 10, dims: tuple[int, ...] = (8, 128), width: int = 3
) -> None:
    """Plan both deterministic MDPs whose Q-functions are networks."""
    print_header("MDP", "d", "k", "Labels a level", "`ok`", "Worst return error", "Worst Q error")
    for build in (rr.envs.budget_mdp, rr.envs.tanh_mdp):
        for dim in dims:
            rows = []
            for seed in harness.seeds(trials):
                problem_key, plan_key, test_key = jax.random.split(jax.random.key(seed), 3)
                problem = build(problem_key, dim, width, horizon)
                plan = rr.plan(plan_key, problem.simulator, problem.family)
                value = rr.evaluate(test_key, problem.simulator, plan.policy, episodes=1).mean
                gap = abs(value / problem.optimal_return - 1)
                rows.append((plan.ok, gap, worst_q_error(test_key, problem, plan)))
            ok, gaps, errors = np.transpose(rows)
            print_row(
                f"`{build.__name__}`",
                dim,
                width,
                plan.queries // horizon,
                share(ok),
                f"{gaps.max():.0e}",
                f"{errors.max():.0e}",
            )


@jax.jit
def worst_q_error(key: jax.Array, problem: rr.envs.Problem, plan: rr.Plan) -> jax.Array:
    """Return the worst level's relative RMS error, on 1,000 Gaussian features within the radius."""
    sim = problem.simulator
    x = jax.random.normal(key, (1000, sim.dim))
    x /= jnp.maximum(1, jnp.linalg.norm(x, axis=1, keepdims=True) / sim.radius)

    def on_level(h: jax.Array) -> jax.Array:
        pairs = jax.vmap(sim.locate, (None, 0))(h, x)
        found, truth = (jax.vmap(q, (None, 0, 0))(h, *pairs) for q in (plan.q, problem.q))
        return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)

    return jax.lax.map(on_level, jnp.arange(sim.horizon)).max()


def random_system(seed: int, states: int = 20, inputs: int = 5, horizon: int = 100) -> Any:
    """Return a regulator with spectral radius 1.2, which is controllable with probability 1."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(states, states)), rng.normal(size=(states, inputs))
    a *= 1.2 / np.abs(np.linalg.eigvals(a)).max()
    start = rng.normal(size=states)
    return rr.envs.lqr(a, b, np.eye(states), np.eye(inputs), horizon=horizon, start=start)


def lqr(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Plan regulators with H = 100, by Algorithms 4 and 5."""
    seeds = harness.seeds(trials, first_seed)
    exploring = partial(rr.plan_online, explore_prefix=True)
    print_header("System", "Planner", "Labels / DH", "`ok`", "Gain error", "Cost error")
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
        cells = f"{labels.max():g}", share(ok), gain, f"{losses.max():.1e}"
        print_row(system, name, *cells)


def online(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Plan the online MDP, from episodes and from a simulator."""
    seeds = harness.seeds(trials, first_seed)
    print_header("Degree, d", "Family", "Planner", "Labels / DH", "`ok`", "Return error")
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
        cells = f"{labels.max():g}", share(ok), f"{losses.max():.1e}"
        print_row(f"{degree}, {dim}", f"`{family}`", name, *cells)


def hard(
    trials: int = 20, first_seed: int = FIRST_SEED, sizes: tuple[tuple[int, int], ...] = HARD_SIZES
) -> None:
    """Test both sides of Theorem 4.9, at each (p, d) of `sizes`."""
    seeds = harness.seeds(trials, first_seed)
    titles = "Labels a level", "Optimal and `ok`", "Online `ok`", "C(d, p)", "Elimination episodes"
    print_header("p, d", *titles)
    for degree, dim in sizes:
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
        shares = share(solved), share(online_ok)
        counts = f"{math.comb(dim, degree):,}", f"{episodes.mean():,.0f}"
        print_row(f"{degree}, {dim}", samples, *shares, *counts)


def solve(
    seed: int, problem: rr.envs.Problem, planner: Callable[..., rr.Plan], family: Any = None
) -> tuple[rr.Plan, float, float]:
    """Return the plan, its labels over DH, and its return's distance from the optimum."""
    key, sim, family = jax.random.key(seed), problem.simulator, family or problem.family
    plan = planner(key, sim, family)
    value = rr.evaluate(key, sim, plan.policy, episodes=1).mean
    labels = plan.queries / (family.dimension(sim.dim) * sim.horizon)
    return plan, labels, abs(float(value - problem.optimal_return))


@jax.jit
def largest_q_error(problem: Any, plan: rr.Plan) -> jax.Array:
    """Return the largest error over every level, decision state and action of the gap MDP."""
    sim = problem.simulator
    states = jax.vmap(sim.reset)(jax.random.split(jax.random.key(0), 200))

    def on_level(h: jax.Array) -> jax.Array:
        def error(state: Any, action: jax.Array) -> jax.Array:
            return jnp.abs(plan.q(h, state, action) - problem.q(h, state, action))

        return jax.vmap(jax.vmap(error, (None, 0)), (0, None))(states, sim.actions.array).max()

    return jax.lax.map(on_level, jnp.arange(sim.horizon)).max()


def gap(trials: int = 40, first_seed: int = FIRST_SEED, rho: float = 1.0) -> None:
    """Plan `gap_mdp`, whose gap is `rho`, by Algorithm 6."""
    seeds = harness.seeds(trials, first_seed)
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
    print_header("Exactly optimal", "`ok`", "Q error within gap / 4", "Median labels a level")
    print_row(*map(share, flags), f"{np.median(labels):,.0f}")


def noisy_lqr(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Plan the Laplacian system under process noise, from 1,000 backup labels a level."""
    seeds = harness.seeds(trials, first_seed)
    problem = rr.envs.laplacian(noise=0.1)
    plans = [
        rr.plan(
            jax.random.key(seed), problem.simulator, problem.family, samples=1000, labels="backup"
        )
        for seed in seeds
    ]
    excess = np.array([problem.value(plan.policy) / problem.optimal_return - 1 for plan in plans])
    print_header("Cost within 1%", "`ok`", "Median excess cost", "Worst")
    shares = share(excess <= 0.01), share([plan.ok for plan in plans])
    print_row(*shares, f"{np.median(excess):.2%}", f"{excess.max():.2%}")


if __name__ == "__main__":
    harness.run(networks, lqr, online, hard, gap, noisy_lqr, float64=True)
