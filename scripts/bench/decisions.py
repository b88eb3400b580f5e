"""Problems with exact answers, for the certificates and discounting of `rr.solve`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import Policy


class Table(NamedTuple):
    """A Markov decision process whose state is a number, and which starts at 0."""

    rewards: np.ndarray  # (S, A)
    moves: np.ndarray  # (S, A, S)
    horizon: int | None
    discount: float = 1.0
    allowed: np.ndarray | None = None  # (S, A)

    @classmethod
    def random(cls, seed: int, states: int = 20, actions: int = 4, horizon: int = 8) -> "Table":
        rng = np.random.default_rng(seed)
        moves = rng.dirichlet(np.full(states, 0.2), (states, actions))
        return cls(rng.uniform(size=(states, actions)), moves, horizon)

    @property
    def simulator(self) -> rr.Simulator:
        tables = map(jnp.asarray, (self.rewards.tolist(), self.moves.cumsum(axis=2).tolist()))
        return rr.Simulator(
            horizon=self.horizon,
            actions=rr.Finite(range(self.rewards.shape[1])),
            step=Partial(_table_step, *tables),
            reset=Partial(_at_zero),
            allowed=None if self.allowed is None else Partial(_row, jnp.asarray(self.allowed)),
            discount=self.discount,
        )

    def values(self, policy: Policy | None = None, worst: bool = False) -> np.ndarray:
        """By dynamic programming, (levels, S): the policy's, or else the best or the worst."""
        states, found = np.arange(len(self.rewards)), [np.zeros(len(self.rewards))]
        levels = np.arange(self.horizon or int(30 / (1 - self.discount)))
        chosen = None if policy is None else np.asarray(_everywhere(policy, levels, states))
        for h in levels[::-1]:
            q = self.rewards + self.discount * self.moves @ found[0]
            q = q if self.allowed is None else np.where(self.allowed, q, np.nan)
            extreme = np.nanmin(q, axis=1) if worst else np.nanmax(q, axis=1)
            found.insert(0, extreme if chosen is None else q[states, chosen[h]])
        return np.array(found[:-1])


@jax.jit
def _everywhere(policy: Policy, levels: jax.Array, states: jax.Array) -> jax.Array:
    return jax.vmap(jax.vmap(policy, (None, 0)), (0, None))(levels, states)


def _table_step(
    rewards: jax.Array, totals: jax.Array, key: jax.Array, h: jax.Array, s: jax.Array, a: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return rewards[s, a], jnp.sum(jax.random.uniform(key) > totals[s, a, :-1], dtype=jnp.int32)


def _at_zero(key: jax.Array) -> jax.Array:
    return jnp.int32(0)


def _row(table: jax.Array, h: jax.Array, state: jax.Array) -> jax.Array:
    return table[state]


class Growth(NamedTuple):
    """Brock and Mirman's economy: log utility, and output k^alpha times a lognormal shock.

    The state is the output, and the action the share of it that is saved. The best share is
    alpha times the discount.
    """

    discount: float
    alpha: float = 0.36
    shock: float = 0.1
    start: float = 0.5

    @property
    def simulator(self) -> rr.Simulator:
        def step(key: jax.Array, h: jax.Array, output: jax.Array, saved: jax.Array) -> tuple:
            luck = jnp.exp(self.shock * jax.random.normal(key))
            return jnp.log((1 - saved[0]) * output), luck * (saved[0] * output) ** self.alpha

        return rr.Simulator(
            actions=rr.Box(0.01, 0.99),
            step=step,
            reset=lambda key: self.start,
            discount=self.discount,
        )

    @property
    def optimal_return(self) -> float:
        share = self.alpha * self.discount
        constant = np.log(1 - share) + share / (1 - share) * np.log(share)
        return float(constant / (1 - self.discount) + np.log(self.start) / (1 - share))

    def value(self, policy: Policy) -> float:
        """The optimum, less what the policy loses to the best share on the same shocks."""
        sim, best = self.simulator, jnp.array([self.alpha * self.discount])
        own, optimal = (
            rr.evaluate(jax.random.key(0), sim, it, 512).mean for it in (policy, lambda h, s: best)
        )
        return self.optimal_return + float(own - optimal)
