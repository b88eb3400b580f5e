"""`solve` on many problems under `sweep`, beside its first call on one."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench.harness import FIRST_SEED, Cost, measured, print_header, print_row, run

_PRICES, _DAYS, _HORIZON = np.arange(1.0, 9.0), 12, 10


def pricing(seats: jax.Array, scale: jax.Array) -> rr.Simulator:
    """Up to four buyers come each day, and each buys with a chance that falls with the price."""

    def step(key: jax.Array, day: jax.Array, left: jax.Array, price: jax.Array) -> tuple:
        buyers = jnp.sum(jax.random.uniform(key, (4,)) < jnp.exp(-price / scale))
        return price * jnp.minimum(buyers, left), left - jnp.minimum(buyers, left)

    return rr.Simulator(horizon=_DAYS, actions=rr.Finite(_PRICES), step=step, reset=lambda _: seats)


def pricing_loss(policy: Any, seats: int, scale: float) -> float:
    """Return the policy's share of loss, by exact dynamic programming."""
    chance, left = np.exp(-_PRICES / scale)[:, None], np.arange(seats + 1)
    chances = [1, 4, 6, 4, 1] * chance ** np.arange(5) * (1 - chance) ** np.arange(4, -1, -1)
    sold, best, own = np.minimum(np.arange(5), left[:, None]), 0.0 * left, 0.0 * left

    def q(later: np.ndarray) -> np.ndarray:
        return (sold @ chances.T) * _PRICES + later[left[:, None] - sold] @ chances.T

    for day in reversed(range(_DAYS)):
        taken = np.searchsorted(_PRICES, jax.vmap(partial(policy, day))(left))
        best, own = q(best).max(axis=1), q(own)[left, taken]
    return 1 - own[-1] / best[-1]


def steering(pull: jax.Array, effort: jax.Array) -> rr.Simulator:
    """Four places drift apart, and each can be pushed back."""

    def step(key: jax.Array, h: jax.Array, x: jax.Array, u: jax.Array) -> tuple:
        return -(x @ x + effort * u @ u), pull * x + u + 0.3 * jax.random.normal(key, (4,))

    reset = partial(jax.random.normal, shape=(4,))
    return rr.Simulator(
        horizon=_HORIZON, actions=rr.Box(-6 * np.ones(4), 6), step=step, reset=reset
    )


def steering_loss(policy: Any, pull: float, effort: float) -> float:
    """Return the policy's share of loss from Riccati's policy, on the same episodes."""
    gains, cost = [], 0.0
    for _ in range(_HORIZON):
        gains.insert(0, pull * cost / (effort + cost))
        cost = 1 + pull * cost * (pull - gains[0])
    best = jax.tree_util.Partial(_linear, jnp.array(gains))
    sim, key = steering(jnp.asarray(pull), jnp.asarray(effort)), jax.random.key(0)
    ours, theirs = (rr.evaluate(key, sim, each, 4096).mean for each in (policy, best))
    return float(ours / theirs - 1)


def _linear(gains: jax.Array, h: jax.Array, x: jax.Array) -> jax.Array:
    return -gains[h] * x


def _cells(cost: Cost, problems: int = 1) -> list[str | int]:
    times = cost.seconds, cost.core_seconds, cost.core_seconds / problems
    return [*(f"{time:.1f}" for time in times), len(cost.programs)]


def main(
    part: Literal["tables", "pathwise"] = "tables",
    count: int | None = None,
    chunk: int | None = None,
) -> None:
    """Time the first problem alone, cold and warm, and then all of them under `sweep`.

    The sweep finds the programs of the first call, so add that for a sweep in a fresh process.
    """
    rng, tables = np.random.default_rng(FIRST_SEED), part == "tables"
    count = count or (20 if tables else 32)
    make, loss = (pricing, pricing_loss) if tables else (steering, steering_loss)
    first = rng.integers(5, 30, count) if tables else rng.uniform(0.8, 1.2, count)
    parameters = first, rng.uniform(2, 6, count) if tables else rng.uniform(0.3, 3, count)
    arrays = list(map(jnp.asarray, parameters))
    keys = jax.random.split(jax.random.key(FIRST_SEED), count)

    def solve(key: jax.Array, *entries: jax.Array) -> rr.SolveResult:
        return rr.solve(key, make(*entries))

    print_header("Call", "Seconds", "Core seconds", "Each", "Programs compiled", "Worst loss")
    for name in ("The first problem alone", "The same, warm"):
        result, cost = measured(solve, keys[0], *(array[0] for array in arrays))
        own_loss = loss(result.policy, *(values[0] for values in parameters))
        print_row(name, *_cells(cost), f"{own_loss:.3%}")
    results, cost = measured(rr.sweep, keys, solve, *arrays, chunk=chunk)
    worst = max(map(loss, results.policy.policies, *parameters))
    print_row(f"`sweep` of {count}, by {results.method}", *_cells(cost, count), f"{worst:.3%}")
    print(f"\nThe sweep compiled: {', '.join(cost.programs) or 'nothing'}.")


if __name__ == "__main__":
    run(main)
