"""How often a certificate is wrong, and how often there is one, when an outcome is rare.

Each year one may take a sure payment or a risk, whose rare loss or prize decides which is better.
All problems are one `Partial` family, so they share their compiled programs.
"""

import collections
import warnings
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench import harness

HORIZON, EPSILON = 3, 0.25
Caller = Literal["solve", "backward", "certify"]


class Risk(NamedTuple):
    """The state is 1 in the year after a delayed outcome, and otherwise 0."""

    chance: float
    size: float  # Of the rare outcome. It is negative for a loss.
    sure: float  # What action 1 pays. Action 0 takes the risk.
    noise: float  # The deviation of a noise in every reward.
    delayed: bool  # The outcome changes the state, and is paid a year later.

    @classmethod
    def random(cls, seed: int) -> "Risk":
        """Chances go from 1e-2 to 1e-5. The wrong action loses 0.5 to 4 a year."""
        rng = np.random.default_rng(seed)
        chance, sign, means = (
            10 ** rng.uniform(-5, -2),
            rng.choice([-1, 1]),
            [1, rng.uniform(1.5, 5)],
        )
        risky, sure = sign * np.array(means if rng.random() < 0.25 else means[::-1])
        return cls(chance, risky / chance, sure, rng.choice([0, 0.5]), rng.random() < 0.3)

    @property
    def simulator(self) -> rr.Simulator:
        step = Partial(_step, *map(jnp.asarray, map(float, self)))
        return rr.Simulator(
            horizon=HORIZON, actions=rr.Finite([0, 1]), step=step, reset=Partial(_start)
        )

    def value(self, actions: np.ndarray | None = None) -> float:
        """Return that of the actions (H, 2) by level and state, or else the optimum."""
        values = np.zeros(2)
        for h in reversed(range(HORIZON)):
            outcome = values[1] - values[0] if self.delayed else self.size
            q = values[0] + np.array([self.chance * outcome, self.sure])
            values = np.array([0, self.size]) + (q.max() if actions is None else q[actions[h]])
        return float(values[0])

    def attempt(self, caller: Caller, seed: int, budget: int | None) -> tuple[bool, float]:
        """Return whether the policy is certified, and its true loss.

        `certify` has no values. It gets the best policy, or every other time the one that would
        be best if the rare outcome never came.
        """
        key, options = jax.random.key(seed), {"epsilon": EPSILON, "budget": budget}
        with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
            if caller == "certify":
                expected = np.full(HORIZON, self.chance * self.size * (seed % 2))
                expected[-1] *= not self.delayed
                policy = Partial(_by_level, jnp.asarray(self.sure > expected, int))
                result = rr.certify(key, self.simulator, policy, **options)
            else:
                method = rr.Backward() if caller == "backward" else None
                result = rr.solve(key, self.simulator, method=method, **options)
                policy = result.policy
        return bool(result.ok), self.value() - self.value(np.asarray(_everywhere(policy)))


def _step(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
    chance, size, sure, noise, delayed, key, _, pending, action = arguments
    luck_key, noise_key = jax.random.split(key)
    struck = jax.random.uniform(luck_key) < chance * (1 - action)  # So no draw alone shows it.
    reward = size * jnp.where(delayed > 0, pending, struck) + sure * action
    return reward + noise * jax.random.normal(noise_key), (struck * delayed).astype(jnp.int32)


def _start(key: jax.Array) -> jax.Array:
    return jnp.int32(0)


def _by_level(actions: jax.Array, h: jax.Array, state: jax.Array) -> jax.Array:
    return actions[h]


@jax.jit
def _everywhere(policy: Partial) -> jax.Array:
    at = jax.vmap(jax.vmap(policy, (None, 0)), (0, None))
    return at(jnp.arange(HORIZON), jnp.arange(2, dtype=jnp.int32))


def main(
    problems: int = 200,
    caller: Caller = "solve",
    budget: int | None = None,
    first_seed: int = harness.FIRST_SEED,
) -> None:
    """Measure and report.

    Args:
        problems: How many.
        caller: `solve` with its defaults, `solve` with `Backward`, or `certify`.
        budget: For each call.
        first_seed: The others follow it.
    """
    rows = collections.defaultdict(list)
    for seed in harness.seeds(problems, first_seed):
        risk = Risk.random(seed)
        (ok, loss), seconds = harness.timed(risk.attempt, caller, seed, budget)
        power = int(np.floor(np.log10(risk.chance)))
        for name in (f"1e{power} to 1e{power + 1}", "All"):
            rows[name].append((ok, loss <= EPSILON, seconds))
    titles = "Chance", "Problems", "Within epsilon", "Of those, certified", "Wrongly certified"
    harness.print_header(*titles, "Median seconds")
    for name, runs in sorted(rows.items()):
        ok, right, seconds = map(np.array, zip(*runs, strict=True))
        counts = len(runs), right.sum(), np.sum(ok & right), np.sum(ok & ~right)
        harness.print_row(name, *counts, f"{np.median(seconds):.1f}")


if __name__ == "__main__":
    harness.run(main)
