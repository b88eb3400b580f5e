"""The benchmarks of `solve` with continuous actions, each scored against its known best policy."""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.mdp.simulator import Policy
from scripts.bench.solve_problems import Benchmark, Score


def paired(
    build: Callable[[], PairedProblem], share: float, seconds: float, episodes: int
) -> Benchmark:
    problem = build()

    def score(policy: Policy, key: jax.Array) -> Score:
        value = problem.value(policy, key, episodes)
        return Score(float(value.mean), float(value.stderr))

    best = problem.optimal_return
    return Benchmark(problem.simulator, score, best, best - share * abs(best), seconds, problem)


def hedging() -> Benchmark:
    """A score is minus the indifference price."""
    utility = paired(rr.envs.hedging, 0, 30, 2**16)

    def score(policy: Policy, key: jax.Array) -> Score:
        mean, stderr = utility.score(policy, key)
        return Score(-2 * math.log(-mean), -2 * stderr / mean)

    best = -2 * math.log(-utility.reference)
    return Benchmark(utility.simulator, score, best, 1.01 * best, 30, utility.problem)


def mean_assets(sim: rr.Simulator, policy: Policy) -> float:
    """Return what the savings problem's household keeps, in the long run."""

    def step(key: jax.Array, h: jax.Array, state: jax.Array, eaten: jax.Array) -> tuple:
        return state[0] - eaten[0], sim.step(key, h, state, eaten)[1]

    kept = rr.Simulator(
        average=True, actions=sim.actions, step=step, reset=sim.reset, limits=sim.limits
    )
    return float(np.asarray(rr.evaluate(jax.random.key(0), kept, policy, 64).mean))


def _lqr(states: int, inputs: int) -> PairedProblem:
    return rr.envs.noisy_lqr(jax.random.key(5000), states, inputs)


def _chain(lead: int, backlog: int) -> Benchmark:
    return paired(partial(rr.envs.serial_chain, (lead, 3, 4, 2), backlog=backlog), 0.003, 45, 64)


CHAINS: dict[str, Callable[[], Benchmark]] = {
    f"chain_{lead}_{backlog}": partial(_chain, lead, backlog)
    for lead in (1, 2, 3, 4)
    for backlog in (4, 9, 19, 39)
}
CONTINUOUS: dict[str, Callable[[], Benchmark]] = {
    "chain_integers": partial(
        paired, partial(rr.envs.serial_chain, demand="poisson"), 0.01, 60, 64
    ),
    "cross_dock_10": partial(paired, rr.envs.cross_dock, 0.002, 45, 32),
    "cross_dock_50": partial(paired, partial(rr.envs.cross_dock, 50), 0.005, 120, 16),
    "lqr_100": partial(paired, partial(_lqr, 100, 25), 0.005, 45, 512),
    "lqr_1000": partial(paired, partial(_lqr, 1000, 100), 0.02, 300, 128),
    "savings": partial(paired, rr.envs.savings, 0.001, 30, 2048),
    "hedging": hedging,
    "battery": partial(paired, rr.envs.battery, 0.003, 30, 2**14),
    "battery_clipped": partial(paired, partial(rr.envs.battery, limits=False), 0.003, 30, 2**14),
    "goal": partial(paired, rr.envs.savings_goal, 0.005, 30, 1),
}
