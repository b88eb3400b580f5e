"""The specialists beside `rr.solve`: least-squares Monte Carlo, and base-stock policies.

    OPENBLAS_NUM_THREADS=1 python -m scripts.bench.peers.specialists

They are written in NumPy, and judged by the scores of solve_problems.py. Each run is added to
results/solve_peers.json, and runs that are there already are skipped.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover.envs.inventory import LostSales
from jaxrl_recover.envs.options import Market, Option, Put
from jaxrl_recover.mdp.simulator import Policy
from scripts.bench import harness
from scripts.bench.harness import measured
from scripts.bench.peers.records import outcome, record
from scripts.bench.solve_problems import PROBLEMS, VARIANTS, Benchmark

SEEDS = harness.seeds(5)
PATHS, EPISODES = 200_000, 1000

Trainer = Callable[[int], tuple[Policy, int, str]]
"""seed -> (the policy, the simulator steps that it took, its settings in words)"""


class Basis(NamedTuple):
    """The monomials up to `degree` in the `top` highest prices.

    With `by_leader`, which is for assets that differ, the prices stay in their own order and
    there is one regression for each asset that may be the dearest.
    """

    top: int
    degree: int
    by_leader: bool = False

    def __call__(self, xp: Any, moneyness: Any) -> tuple[Any, Any]:
        """The features and the regression's number, from prices over the strike."""
        leader = xp.argmax(moneyness, axis=-1) * self.by_leader
        if self.by_leader:
            kept = moneyness
        elif xp is np:
            kept = np.sort(moneyness)[:, ::-1][:, : self.top]
        else:
            kept = jax.lax.top_k(moneyness, self.top)[0]
        centred, terms = (kept - 1).T, {(): xp.ones_like(kept[..., 0])}
        for degree in range(1, self.degree + 1):
            for term in itertools.combinations_with_replacement(range(self.top), degree):
                terms[term] = terms[term[:-1]] * centred[term[-1]]
        return xp.stack(list(terms.values())).T, leader


def _payoff(xp: Any, market: Market, sign: int, h: Any, prices: Any) -> Any:
    gain = sign * (xp.max(prices, axis=-1) - market.strike)
    return xp.exp(-market.rate * market.interval * h) * xp.maximum(gain, 0)


def least_squares_monte_carlo(option: Option, basis: Basis, seed: int) -> tuple[Policy, int, str]:
    """Longstaff and Schwartz's method, on antithetic paths that are in the money."""
    market = Market(*(np.asarray(it) for it in option.market))
    dim, dates, sign = len(market.spot), option.simulator.horizon - 1, _sign(option)
    spread = market.volatility * np.sqrt(market.interval)
    noise = np.random.default_rng(seed).standard_normal((dates, PATHS // 2, dim), np.float32)
    moves = np.concatenate([noise, -noise], axis=1) * spread
    moves += (market.rate - market.dividend) * market.interval - spread**2 / 2
    paths = [np.broadcast_to(market.spot, (PATHS, dim)), *market.spot * np.exp(moves.cumsum(0))]

    size = basis(np, paths[0][:1])[0].shape[1]
    weights = np.zeros((dates + 1, dim if basis.by_leader else 1, size))
    cash = _payoff(np, market, sign, dates, paths[dates]).astype(float)
    for h in range(dates - 1, -1, -1):
        paid = _payoff(np, market, sign, h, paths[h])
        live = np.flatnonzero(paid > 0)
        features, leaders = basis(np, paths[h][live].astype(float) / market.strike)
        for leader in np.unique(leaders):
            chosen = leaders == leader if basis.by_leader else slice(None)
            x, rows = features[chosen], live[chosen]
            weights[h, leader] = np.linalg.lstsq(x.T @ x, x.T @ cash[rows], rcond=1e-13)[0]
            cash[rows] = np.where(paid[rows] > x @ weights[h, leader], paid[rows], cash[rows])
    policy = Partial(_stopping_rule(basis, sign), option.market, jnp.asarray(weights))
    return policy, PATHS * dates, f"{basis}, {PATHS} paths"


def _sign(option: Option) -> int:
    return -1 if isinstance(option, Put) else 1


@functools.cache  # One function for all seeds, so that its score compiles once.
def _stopping_rule(basis: Basis, sign: int) -> Callable[..., jax.Array]:
    def policy(market: Market, weights: jax.Array, h: jax.Array, state: Any) -> jax.Array:
        features, leader = basis(jnp, state.prices / market.strike)
        held = (weights[h] @ features)[leader]
        return jnp.int32(_payoff(jnp, market, sign, h, state.prices) > jnp.maximum(held, 0))

    return policy


def _candidates(option: Option) -> list[Basis]:
    dim = len(option.market.spot)
    if np.ptp(option.market.volatility) > 0:
        return [Basis(dim, degree, by_leader=True) for degree in (2, 3, 4)]
    if dim <= 2:
        return [Basis(dim, degree) for degree in (3, 4, 5, 6)]
    return [Basis(3, 3), Basis(3, 4), Basis(min(dim, 6), 2), Basis(5, 3)]


def tuned_stopping(benchmark: Benchmark) -> Trainer:
    """The basis is chosen on seed 0, and the time of that choice is not counted."""

    def quality(basis: Basis) -> float:
        policy = least_squares_monte_carlo(benchmark.problem, basis, 0)[0]
        return benchmark.score(policy, jax.random.key(0)).mean

    best = max(_candidates(benchmark.problem), key=quality)
    return functools.partial(least_squares_monte_carlo, benchmark.problem, best)


def base_stock(problem: LostSales, capped: bool, seed: int) -> tuple[Policy, int, str]:
    """Order up to a level, and if `capped` no more than a cap: the best on common demands."""
    sim, start, mean = problem.simulator, np.asarray(problem.start), float(problem.demand)
    largest, usual = len(sim.actions.array) - 1, mean * (len(start) + 1)
    levels = np.arange(max(int(usual - 2 * usual**0.5), 0), int(usual + 4 * usual**0.5))
    caps = np.arange(int(mean) - 1, largest + 1) if capped else [largest]
    level, cap = (it.reshape(-1, 1) for it in np.meshgrid(levels, caps))
    state = [np.full((len(level), EPISODES), entry) for entry in start]
    costs = np.zeros(len(level))
    for demand in np.random.default_rng(seed).poisson(mean, (sim.horizon, EPISODES)):
        stock, *queue = *state, np.clip(level - sum(state), 0, cap)
        kept = np.maximum(stock - demand, 0)
        costs += float(problem.holding) * kept.sum(axis=1)
        costs += float(problem.penalty) * (demand - stock + kept).sum(axis=1)
        state = [kept + queue[0], *queue[1:]]
    best = int(level[costs.argmin(), 0]), int(cap[costs.argmin(), 0])
    steps = len(level) * EPISODES * sim.horizon
    return Partial(_order_up_to, *best), steps, f"level {best[0]}, cap {best[1]}"


def _order_up_to(level: int, cap: int, h: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.clip(level - state.sum(), 0, cap)


def _methods(name: str) -> dict[str, Callable[[Benchmark], Trainer]]:
    if name.startswith(("max_call", "put")):
        return {"least-squares Monte Carlo": tuned_stopping}
    if name.startswith("lost_sales"):
        return {
            "base stock": lambda it: functools.partial(base_stock, it.problem, False),
            "capped base stock": lambda it: functools.partial(base_stock, it.problem, True),
        }
    return {}


def measure(name: str, method: str, build: Callable[[], Benchmark]) -> None:
    # Only a run that is still missing pays for tuning.
    trainer = functools.cache(lambda: _methods(name)[method](build()))

    def run(seed: int) -> dict[str, Any]:
        (policy, steps, notes), cost = measured(trainer(), seed)
        return outcome(*build().score(policy, jax.random.key(seed)), steps, cost, notes)

    for seed in SEEDS:
        record(name, method, seed, functools.partial(run, seed))


def main() -> None:
    for name, build in (PROBLEMS | VARIANTS).items():
        once = functools.cache(build)
        for method in _methods(name):
            measure(name, method, once)


if __name__ == "__main__":
    harness.run(main)
